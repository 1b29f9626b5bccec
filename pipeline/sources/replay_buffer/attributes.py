"""Reads the attributes of a ReplayBuffer's root group.

A buffer that roboshard exported has an attribute named "roboshard", with what a plain buffer cannot say. Building from
the export then gives the same data again.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from roboshard.errors import SourceError
from roboshard.pipeline.sources.json_files import read_object
from roboshard.store.storage import Storage

FORMAT = 1  # the version of what roboshard's export adds to a buffer
INSTRUCTION = "instruction_index"  # an export's array with each step's index into `ExportAttributes.instructions`


@dataclass(frozen=True)
class ExportAttributes:
    """The attribute "roboshard". A buffer that another program wrote gets the defaults.

    Attributes:
        format: `FORMAT`, or 0 if the buffer is no export.
        fps: Steps per second.
        names: For an array's name, the names of its dimensions.
        exempt: The indices of the action's dimensions that are never normalized.
        instructions: The texts of the instructions.
        taken: The records of how a preset converted the columns, as in `Description.taken`.
        millimetres: The names of the arrays that hold depth in millimetres.
    """

    format: int = 0
    fps: Annotated[float, msgspec.Meta(gt=0, lt=1e6)] | None = None
    names: dict[str, tuple[str, ...]] = field(default_factory=dict)
    exempt: tuple[int, ...] = ()
    instructions: tuple[str, ...] = ()
    taken: tuple[dict[str, Any], ...] = ()
    millimetres: tuple[str, ...] = ()


def read_root_attributes(storage: Storage, root: str) -> dict[str, Any]:
    """The attributes of the group whose files have the prefix `root`, in Zarr's format 2 or 3."""
    format_2_file = storage.stat(f"{root}.zattrs")
    if format_2_file:
        return read_object(storage, format_2_file)
    format_3_file = storage.stat(f"{root}zarr.json")
    attributes = read_object(storage, format_3_file).get("attributes") if format_3_file else None
    return attributes if isinstance(attributes, dict) else {}


def parse_export_attributes(root_attributes: dict[str, Any]) -> ExportAttributes:
    """Take the attribute "roboshard" from a root group's attributes.

    Raises:
        SourceError: If it is malformed, or is of another format.
    """
    raw = root_attributes.get("roboshard", {})
    if isinstance(raw, dict) and raw.get("format", FORMAT) != FORMAT:
        raise SourceError(f"This export has format {raw['format']}, and this roboshard reads up to {FORMAT}.")
    try:
        return msgspec.convert(raw, ExportAttributes)
    except msgspec.ValidationError as error:
        raise SourceError(f"The attribute roboshard in .zattrs is wrong: {error}.") from None
