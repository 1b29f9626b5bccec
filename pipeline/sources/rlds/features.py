"""Reads an RLDS dataset's schema, features.json, into a flat list of fields.

tensorflow-datasets parses the file, in the driver (the main process) only. Workers get the plain `RecordField`s, and so
need not import that slow library.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from roboshard.errors import SourceError

MAX_DEPTH = 64  # of nesting in the JSON
_TFDS_FEATURE_MODULES = "tensorflow_datasets.core.features."
_TEXT_KINDS = "OSU"  # NumPy's `dtype.kind` for objects, bytes and str


@dataclass(frozen=True)
class RecordField:
    """One field that every record (episode) of the dataset has.

    Attributes:
        key: Its key in a record, such as "steps/observation/image".
        kind: "number", "text", "image", "video" for pictures that are not one per step, or "other" for anything else
            that cannot be read.
        dtype: NumPy's name for the dtype of a number or an image.
        shape: The shape of one step, with None for a side that varies.
        encoding: "none" if numbers are stored one by one. With "bytes" or "zlib", each step is one raw buffer.
        ragged: Whether each step is a list, of any length, of items that have `shape`.
    """

    key: str
    kind: str
    dtype: str = ""
    shape: tuple[int | None, ...] = ()
    encoding: str = "none"
    ragged: bool = False

    @property
    def width(self) -> int | None:
        """The number of values in a step, or None if that varies."""
        return None if self.ragged or None in self.shape else self.size

    @property
    def size(self) -> int:
        """The number of values in `shape`, counting a side that varies as 1."""
        return math.prod(side or 1 for side in self.shape)

    @property
    def per_step(self) -> bool:
        """Whether it has a value for each step. Otherwise it has one for the whole episode."""
        return self.key.startswith("steps/")

    @property
    def is_plain_numbers(self) -> bool:
        """Whether a record stores it as a list of numbers. Every other field is a list of byte strings."""
        return self.kind == "number" and self.encoding == "none"


def read_fields(schema: dict[str, Any]) -> dict[str, RecordField]:
    """Flatten a schema.

    Args:
        schema: The JSON in features.json.

    Returns:
        The fields by name, which is the key without "steps/". Those of the whole episode come first.

    Raises:
        SourceError: If the schema is malformed, has no steps, or names a class from outside tensorflow-datasets.
    """
    _check_class_names(schema)
    from tensorflow_datasets.core import features as tfds

    try:
        fields = list(_flatten(tfds, tfds.FeatureConnector.from_json(schema), key=""))
    except Exception as error:  # the library raises whatever its parsing runs into
        raise SourceError(f"features.json is not a schema that can be read: {str(error)[:300]}") from None
    if not any(field.per_step for field in fields):
        raise SourceError("features.json has no steps, so this is not an RLDS dataset.")
    fields.sort(key=lambda field: (field.per_step, field.key))
    return {field.key.removeprefix("steps/"): field for field in fields}


def _check_class_names(value: Any, depth: int = 0) -> None:
    """tensorflow-datasets imports whichever module a schema names, and a dataset must not choose code to run."""
    if depth > MAX_DEPTH:
        raise SourceError(f"features.json nests deeper than {MAX_DEPTH} levels.")
    children = []
    if isinstance(value, list):
        children = value
    elif isinstance(value, dict):
        children = list(value.values())
        for key in ("pythonClassName", "python_class_name", "type"):
            name = value.get(key)
            if isinstance(name, str) and not name.startswith(_TFDS_FEATURE_MODULES):
                problem = f"features.json names the class {name!r}"
                raise SourceError(f"{problem}, which is not one of tensorflow-datasets' own.")
    for child in children:
        _check_class_names(child, depth + 1)


def _flatten(tfds: Any, feature: Any, key: str) -> Iterator[RecordField]:
    """Yield the fields in the `feature` at `key`. `tfds` is the lazily imported module with the feature classes."""
    if isinstance(feature, tfds.FeaturesDict):
        for name, child in feature.items():
            yield from _flatten(tfds, child, f"{key}/{name}".removeprefix("/"))
    elif isinstance(feature, tfds.Sequence):
        for field in _flatten(tfds, feature.feature, key):
            yield field if key == "steps" else _inside_sequence(field, is_in_step=key.startswith("steps/"))
    elif isinstance(feature, tfds.Image):
        yield RecordField(key, "image", np.dtype(feature.np_dtype).name, tuple(feature.shape))
    elif isinstance(feature, tfds.Tensor):
        yield _tensor_field(feature, key)
    else:
        yield RecordField(key, "other")


def _inside_sequence(field: RecordField, is_in_step: bool) -> RecordField:
    """What a field becomes inside a sequence other than the steps. Only a step's list of plain values is readable."""
    is_plain = field.kind in ("number", "text") and field.encoding == "none" and not field.ragged
    if is_in_step and is_plain:
        return replace(field, ragged=True)
    return RecordField(field.key, "video" if field.kind in ("image", "video") else "other")


def _tensor_field(tensor: Any, key: str) -> RecordField:
    dtype = np.dtype(tensor.np_dtype)
    shape = tuple(tensor.shape)
    encoding = (getattr(tensor.to_json_content(), "encoding", "") or "none").lower()
    if dtype.kind in _TEXT_KINDS:
        is_one_text = all(side == 1 for side in shape)
        return RecordField(key, "text" if is_one_text else "other")
    # If steps vary in size and are not stored as separate buffers, nothing says where each one ends.
    can_be_cut_into_steps = None not in shape or encoding != "none"
    return RecordField(key, "number" if can_be_cut_into_steps else "other", dtype.name, shape, encoding)
