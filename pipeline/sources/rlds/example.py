"""Parses one RLDS record, which is a tf.train.Example that holds a whole episode.

An Example maps each field's key to one flat list of bytes, floats or integers, with all steps laid end to end. The
dataset's schema (a `RecordField` for each field) says how to cut that list into steps.
"""

import zlib
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from roboshard.format.manifest import MAX_WIDTH
from roboshard.format.npy import Array
from roboshard.pipeline.sources.base import BadEpisode
from roboshard.pipeline.sources.rlds.features import RecordField
from roboshard.transforms.geometry import MAX_SIDE

_MAX_PICTURE_VALUES = 4 * MAX_SIDE**2  # four channels of the largest picture

_Proto = descriptor_pb2.FieldDescriptorProto


class _ProtoField(NamedTuple):
    name: str
    type: Any  # one of protobuf's scalar types, or the name of another message
    repeated: bool = False


# The messages of a tf.train.Example. Only the fields' types and order matter on the wire, so the names are shorter.
_MESSAGES = {
    "Bytes": [_ProtoField("value", _Proto.TYPE_BYTES, repeated=True)],
    "Floats": [_ProtoField("value", _Proto.TYPE_FLOAT, repeated=True)],
    "Integers": [_ProtoField("value", _Proto.TYPE_INT64, repeated=True)],
    "Feature": [_ProtoField("bytes", "Bytes"), _ProtoField("floats", "Floats"), _ProtoField("integers", "Integers")],
    "Entry": [_ProtoField("key", _Proto.TYPE_STRING), _ProtoField("value", "Feature")],
    "Features": [_ProtoField("entries", "Entry", repeated=True)],
    "Example": [_ProtoField("features", "Features")],
}


@cache
def _example_class() -> Any:
    """Build the protobuf class from `_MESSAGES`. Importing a package that has it would take seconds in every worker."""
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        declared = file.message_type.add(name=name)
        for number, field in enumerate(fields, 1):
            label = _Proto.LABEL_REPEATED if field.repeated else _Proto.LABEL_OPTIONAL
            added = declared.field.add(name=field.name, number=number, label=label)
            if isinstance(field.type, str):
                added.type = _Proto.TYPE_MESSAGE
                added.type_name = f".{field.type}"
            else:
                added.type = field.type
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


class Example:
    """One parsed episode. Its methods raise BadEpisode for a field that is missing or malformed.

    Args:
        payload: The record's bytes.
        where: Names the record in errors.

    Raises:
        BadEpisode: If the bytes are not a tf.train.Example.
    """

    def __init__(self, payload: bytes, where: str) -> None:
        self.where = where
        try:
            entries = _example_class().FromString(payload).features.entries
            self._features = {entry.key: entry.value for entry in entries}
        except message.DecodeError:
            raise BadEpisode("damaged record", f"{where} is not a tf.train.Example") from None

    def count_steps(self, field: RecordField) -> int:
        """How many steps a field has. A field of the whole episode has one."""
        if field.ragged:
            return len(self._row_lengths(field))
        values_per_step = field.size if field.is_plain_numbers else 1
        steps, remainder = divmod(len(self._flat_values(field)), values_per_step)
        if remainder:
            raise BadEpisode("uneven vectors", f"{field.key} in {self.where} is not a whole number of steps")
        return steps

    def image_file(self, field: RecordField, step: int) -> bytes:
        """One step of a field whose steps are image files."""
        return bytes(self._flat_values(field)[step])

    def tensor(self, field: RecordField, step: int) -> Array:
        """One step of a field of numbers, in its own shape and dtype. This is for tensors of pixels."""
        values = self._flat_values(field)
        dtype = np.dtype(field.dtype)
        shape = [side or -1 for side in field.shape]
        if shape.count(-1) > 1:  # one open side can be inferred. With more, the record has each step's shape
            rank = len(shape)
            shape = self._feature(f"{field.key}/shape").integers.value[step * rank : (step + 1) * rank]
        try:
            if field.encoding == "none":
                return np.array(values[step * field.size : (step + 1) * field.size]).astype(dtype).reshape(shape)
            return _decode_buffer(values[step], field, _MAX_PICTURE_VALUES).reshape(shape)
        except (zlib.error, ValueError, IndexError):
            raise self._malformed(field) from None

    def steps(self, field: RecordField) -> Sequence[Array] | Array:
        """Each step's numbers or texts as a flat array. They may differ in length."""
        values = self._flat_values(field)
        if field.encoding != "none":
            try:
                # `column` refuses a step that is wider than MAX_WIDTH, so one more value is all that it needs to see.
                return [_decode_buffer(buffer, field, MAX_WIDTH + 1) for buffer in values]
            except (zlib.error, ValueError):
                raise self._malformed(field) from None
        if field.kind == "text":
            flat = np.array([value.decode(errors="replace").rstrip("\0") for value in values], object)
        else:
            flat = np.array(values).astype(field.dtype)
        if not field.ragged:
            return flat.reshape(self.count_steps(field), field.size)
        lengths = np.array(self._row_lengths(field), np.int64) * field.size
        if (lengths < 0).any() or lengths.sum() != len(flat):
            raise self._malformed(field)
        return np.split(flat, np.cumsum(lengths)[:-1])

    def column(self, field: RecordField) -> Array:
        """A field as (steps, width) of numbers, or as (steps,) of str with each step's texts joined by newlines."""
        steps = self.steps(field)
        if field.kind == "text":
            return np.array(["\n".join(texts) for texts in steps], object)
        expected_width = field.width or len(steps[0])
        widths = {expected_width, *map(len, steps)}
        if max(widths) > MAX_WIDTH:
            raise BadEpisode("vector too wide", f"{field.key} has over {MAX_WIDTH} values a step, which is the limit")
        if len(widths) > 1:
            detail = f"{field.key} in {self.where} has from {min(widths)} to {max(widths)} values a step"
            raise BadEpisode("uneven vectors", detail)
        return np.asarray(steps)

    def _feature(self, key: str) -> Any:
        if key not in self._features:
            raise BadEpisode("missing column", f"{self.where} has no {key}")
        return self._features[key]

    def _flat_values(self, field: RecordField) -> Any:
        """The protobuf list with all of a field's values."""
        # tensorflow-datasets stores a tensor of varying shape as several features, one of which has the values.
        key = field.key
        if field.kind in ("number", "text"):
            if field.ragged:
                key += "/ragged_flat_values"
            elif field.shape.count(None) > 1:
                key += "/value"
        feature = self._feature(key)
        if not field.is_plain_numbers:
            return feature.bytes.value
        return feature.floats.value if field.dtype.startswith(("float", "bfloat")) else feature.integers.value

    def _row_lengths(self, field: RecordField) -> Any:
        """How many items each step of a ragged field has."""
        return self._feature(f"{field.key}/ragged_row_lengths_0").integers.value

    def _malformed(self, field: RecordField) -> BadEpisode:
        return BadEpisode("damaged record", f"{field.key} in {self.where} is malformed")


def _decode_buffer(buffer: bytes, field: RecordField, max_values: int) -> Array:
    """One step of a field that stores raw buffers, as a flat array. Decompression stops after `max_values` values."""
    dtype = np.dtype(field.dtype)
    if field.encoding == "zlib":
        buffer = zlib.decompressobj().decompress(buffer, max_values * dtype.itemsize)
    return np.frombuffer(buffer, dtype)
