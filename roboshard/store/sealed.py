"""JSON records that carry their own checksum, in a "sha256" key. To seal a record is to serialize it so.

Most files in a store are checked against a hash in a manifest. This is for the few that no manifest names, such as
provenance records and reviewers' marks.
"""

import hashlib
import json
from typing import Any, TypeVar

import msgspec

from roboshard.errors import StoreError

Record = TypeVar("Record")


def seal(record: object) -> bytes:
    """Serialize a dataclass or a dict as JSON with a checksum. The record must have an integer field `format`."""
    fields = msgspec.to_builtins(record)
    digest = hashlib.sha256(json.dumps(fields).encode()).hexdigest()
    return json.dumps(fields | {"sha256": digest}, indent=1).encode()


def unseal(data: bytes, kind: type[Record], newest: int, url: str) -> Record | None:
    """Verify and parse what `seal` wrote.

    Args:
        data: The file's content.
        kind: The dataclass to parse it as.
        newest: The highest `format` that the caller understands.
        url: Where the file is, for messages.

    Returns:
        The record, or None if any byte has changed or it is not such a record.

    Raises:
        StoreError: The record is intact, but its format is newer than `newest`.
    """
    try:
        fields: dict[str, Any] = dict(json.loads(data))
        del fields["sha256"]
        if seal(fields) != data:
            return None
        if fields["format"] > newest:
            raise StoreError(f"{url} has format {fields['format']}, and this roboshard reads up to {newest}.")
        return msgspec.convert(fields, kind)
    except (ValueError, TypeError, KeyError, RecursionError, msgspec.ValidationError):
        return None
