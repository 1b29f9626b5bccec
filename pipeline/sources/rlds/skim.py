"""*Skims* an RLDS record: fetches its numbers and text, and jumps over its pictures.

A build reads every episode's numbers before it reads any pictures. Skimming saves it from downloading a remote dataset
twice. It works on protobuf's wire format, in which each member of a message is a tag byte, a length (as a varint) and
that many bytes. A tf.train.Example nests its members like this:

    Example
      Features                  member 1
        Entry, for each field   member 1, repeated
          key                   member 1
          Feature               member 2
            BytesList           member 1, if the field holds pictures
              each picture      member 1, repeated
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from roboshard.pipeline.sources.base import BadEpisode

ReadBytes = Callable[[int, int], bytes]  # reads from the record, given a start and a count of bytes

_MEMBER_1 = 0x0A  # the tag of member 1
_MEMBER_2 = 0x12
_MAX_HEADER_BYTES = 6  # a tag, and a length of under 2 GiB
_MAX_KEY_BYTES = 4096

# A varint has 7 bits of the number in each byte, lowest first. Every byte but the last has its top bit set.
_VARINT_BITS = 0x7F
_VARINT_CONTINUES = 0x80


@dataclass(frozen=True)
class _Member:
    """Where one member of a message lies, as offsets in the record."""

    tag_offset: int
    start: int  # of its content, after the tag and the length
    stop: int


def _find_member(read: ReadBytes, offset: int, limit: int, tag: int) -> _Member:
    """Read the header of the member at `offset`, which must have this tag and must end by `limit`."""
    header = read(offset, min(_MAX_HEADER_BYTES, limit - offset))
    length = 0
    for index, byte in enumerate(header[1:]):
        length |= (byte & _VARINT_BITS) << (7 * index)
        if not byte & _VARINT_CONTINUES:
            length_bytes = index + 1
            start = offset + 1 + length_bytes
            if header[0] == tag and start + length <= limit:
                return _Member(offset, start, start + length)
            break
    raise BadEpisode("damaged record", "it is not laid out as TensorFlow writes records")


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > _VARINT_BITS:
        encoded.append((number & _VARINT_BITS) | _VARINT_CONTINUES)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def _may_be_one_picture_repeated(read: ReadBytes, key: _Member, entry: _Member) -> bool:
    """Whether a field's size is a multiple of its first picture's. A missing camera repeats one black picture."""
    feature = _find_member(read, key.stop, entry.stop, _MEMBER_2)
    pictures = _find_member(read, feature.start, feature.stop, _MEMBER_1)
    first = _find_member(read, pictures.start, pictures.stop, _MEMBER_1)
    return (pictures.stop - pictures.start) % (first.stop - first.tag_offset) == 0


def without_pictures(
    length: int, read: ReadBytes, cameras: Collection[str], unused: Collection[str]
) -> tuple[bytes, set[str]]:
    """Copy a serialized Example, without reading some of its fields.

    Args:
        length: The record's length in bytes.
        read: Reads from the record, given a start and a count of bytes.
        cameras: The keys of fields of image files. Each is left out unless it may be one picture repeated, since the
            caller must then look whether that picture is black.
        unused: The keys of fields that are always left out.

    Returns:
        A serialized Example with the other fields, and the keys of those that were left out.

    Raises:
        BadEpisode: If the record is not laid out as expected. It must then be read whole to tell if it is damaged.
    """
    features = _find_member(read, 0, length, _MEMBER_1)
    kept = []
    left_out = set()
    offset = features.start
    while offset < length:
        entry = _find_member(read, offset, features.stop, _MEMBER_1)
        key = _find_member(read, entry.start, min(entry.stop, entry.start + _MAX_KEY_BYTES), _MEMBER_1)
        name = read(key.start, key.stop - key.start).decode(errors="replace")
        if name in unused or (name in cameras and not _may_be_one_picture_repeated(read, key, entry)):
            left_out.add(name)
        else:
            kept.append(read(entry.tag_offset, entry.stop - entry.tag_offset))
        offset = entry.stop
    entries = b"".join(kept)
    return bytes([_MEMBER_1]) + _varint(len(entries)) + entries, left_out
