"""Makes the bytes of a shard's tar members, in the USTAR format.

Times and owners are zero, so that equal data gives equal shards. The standard `tarfile` can write the same bytes, but
takes ten times as long for each member.
"""

BLOCK = 512  # A header is one block, and a member's content is padded to whole blocks.
END = bytes(2 * BLOCK)  # the marker that ends an archive
MAX_NAME = 100
_MAX_SIZE = 8**11 - 1  # what eleven octal digits hold, which is just under 8 GiB

# A header's fields are name, mode, owner, group, size, time, checksum, and then some that never vary here. Its numbers
# are written in octal.
_MODE_AND_OWNERS = b"0000444\0" + b"0000000\0" + b"0000000\0"
_TIME = b"00000000000\0"
_OFFSET_AFTER_CHECKSUM = 156
_REGULAR_FILE = b"0"
_NO_LINK_NAME = bytes(100)
_MAGIC_AND_VERSION = b"ustar\0" + b"00"
_AFTER_CHECKSUM = (_REGULAR_FILE + _NO_LINK_NAME + _MAGIC_AND_VERSION).ljust(BLOCK - _OFFSET_AFTER_CHECKSUM, b"\0")
# The checksum is the sum of the header's bytes, in which its own field counts as eight spaces.
_SUM_OF_FIXED_FIELDS = sum(_MODE_AND_OWNERS + _TIME + b" " * 8 + _AFTER_CHECKSUM)


def header(name: str, size: int) -> bytes:
    """Return the header block of a read-only file that has `size` bytes. The name must be ASCII."""
    name_field = name.encode("ascii")
    if len(name_field) > MAX_NAME:
        raise ValueError(f"the member name {name!r} is longer than {MAX_NAME} characters")
    if size > _MAX_SIZE:
        raise ValueError(f"the member {name!r} has {size:,} bytes, and a tar header holds at most {_MAX_SIZE:,}")
    size_field = b"%011o\0" % size
    checksum = b"%06o\0 " % (_SUM_OF_FIXED_FIELDS + sum(name_field) + sum(size_field))
    return name_field.ljust(MAX_NAME, b"\0") + _MODE_AND_OWNERS + size_field + _TIME + checksum + _AFTER_CHECKSUM


def padding(size: int) -> bytes:
    """Return the zeros that fill up the last block after `size` bytes of content."""
    return bytes(-size % BLOCK)


def member(name: str, data: bytes) -> bytes:
    """Return a whole member: its header, its content and its padding."""
    return header(name, len(data)) + data + padding(len(data))


def member_size(size: int) -> int:
    """Return the bytes that a whole member takes up if its content has `size` bytes."""
    padding_size = -size % BLOCK
    return BLOCK + size + padding_size
