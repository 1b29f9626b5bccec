"""Reads single records from the two kinds of file that RLDS uses: TFRecord and ArrayRecord.

Both classes have the same methods. A record is known by its number in the file, and by the *offset* that `locate`
returns for that number. A worker that is given the offset can read the record without searching for it.
"""

import contextlib
import struct
from collections.abc import Callable

import google_crc32c

from roboshard.pipeline.sources.base import BadEpisode
from roboshard.pipeline.sources.files import SourceFile
from roboshard.store.storage import FileInfo, Storage

MAX_RECORD_BYTES = 2**31 - 1  # protobuf's own limit

# In a TFRecord file, each record is a header, a payload and a footer.
_HEADER = struct.Struct("<QI")  # the payload's length, and the checksum of that length
_LENGTH_BYTES = 8
_FOOTER_BYTES = 4  # the payload's checksum

# How many bytes a remote file fetches past each read, when only parts of a record are read.
_MIN_READ_AHEAD = 16 << 10
_MAX_READ_AHEAD = 256 << 10


def masked_crc(data: bytes) -> int:
    """TFRecord's checksum: a CRC-32C, rotated right by 15 bits, plus a constant."""
    crc = google_crc32c.value(data)
    return int((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _record_end(offset: int, payload_length: int) -> int:
    return offset + _HEADER.size + payload_length + _FOOTER_BYTES


class TFRecordFile:
    """An open TFRecord file, which `close()` closes. Its methods raise BadEpisode if it is cut short or damaged.

    The file has no index, so a record is found by jumping from each header to the next.
    """

    def __init__(self, storage: Storage, file: FileInfo) -> None:
        self.info = file
        self._stream = SourceFile(storage, file)
        self._offsets = [0]  # of the records that have been found so far
        self.close = self._stream.close

    def locate(self, record: int) -> int:
        """The byte at which a record starts. For the number after the last record, where the file should end."""
        while len(self._offsets) <= record:
            last_known = len(self._offsets) - 1
            offset = self._offsets[last_known]
            self._offsets.append(_record_end(offset, self._payload_length(last_known, offset)))
        return self._offsets[record]

    def ends_after(self, record: int) -> bool:
        """Whether this record is the last thing in the file."""
        return self.locate(record + 1) == self.info.size

    def read(self, record: int, offset: int) -> bytes:
        """Read a record's payload, and verify its checksum."""
        length = self._payload_length(record, offset)
        payload_start = offset + _HEADER.size
        payload = self._read_bytes(payload_start, length, record)
        footer = self._read_bytes(payload_start + length, _FOOTER_BYTES, record)
        if masked_crc(payload) != int.from_bytes(footer, "little"):
            raise BadEpisode("damaged record", f"record {record} of {self.info.path} fails its CRC")
        self._remember_next_offset(record, offset, length)
        return payload

    def open_unverified(self, record: int) -> tuple[int, Callable[[int, int], bytes]]:
        """Prepare to read only parts of a record, whose checksum then cannot be verified.

        Returns:
            The payload's length, and a function that reads from the payload, given a start and a count of bytes.
        """
        self._stream.read_ahead(_MIN_READ_AHEAD)
        offset = self.locate(record)
        length = self._payload_length(record, offset)
        if _record_end(offset, length) > self.info.size:
            raise self._cut_short(record)
        # A 64th of the record is enough to fetch the numbers between two cameras in one or two requests.
        self._stream.read_ahead(min(max(length // 64, _MIN_READ_AHEAD), _MAX_READ_AHEAD))
        self._remember_next_offset(record, offset, length)
        return length, lambda start, count: self._read_bytes(offset + _HEADER.size + start, count, record)

    def _payload_length(self, record: int, offset: int) -> int:
        header = self._read_bytes(offset, _HEADER.size, record)
        length, checksum = _HEADER.unpack(header)
        if masked_crc(header[:_LENGTH_BYTES]) != checksum:
            detail = f"the length of record {record} of {self.info.path} fails its CRC"
            if header.startswith(b"version http"):
                detail += "; the file is a Git LFS pointer"
            raise BadEpisode("damaged record", detail)
        if length > MAX_RECORD_BYTES:
            raise BadEpisode("record too large", f"record {record} of {self.info.path} is over the limit of 2 GiB")
        return int(length)

    def _read_bytes(self, offset: int, count: int, record: int) -> bytes:
        if offset + count > self.info.size:
            raise self._cut_short(record)
        pieces = []
        with self._stream.decoding("unreadable record"):
            self._stream.seek(offset)
            while count:
                piece = self._stream.read(count)
                if not piece:
                    break
                pieces.append(piece)
                count -= len(piece)
        return b"".join(pieces)

    def _cut_short(self, record: int) -> BadEpisode:
        return BadEpisode("cut file", f"{self.info.path} ends at byte {self.info.size:,}, in or before record {record}")

    def _remember_next_offset(self, record: int, offset: int, length: int) -> None:
        """If this is the last record that has been found, save `locate` from reading its header again."""
        if offset == self._offsets[-1] and record == len(self._offsets) - 1:
            self._offsets.append(_record_end(offset, length))


class ArrayRecordFile:
    """An open ArrayRecord file, which `close()` closes.

    Its library verifies the checksums. That library opens only paths, so a remote file is first copied to local disk.
    """

    def __init__(self, storage: Storage, file: FileInfo) -> None:
        from array_record.python.array_record_module import ArrayRecordReader

        self.info = file
        with contextlib.ExitStack() as stack:
            self._path = stack.enter_context(storage.on_disk(file))
            self._reader = ArrayRecordReader(self._path, "readahead_buffer_size:0,max_parallelism:0")
            self.close = stack.pop_all().close

    def locate(self, record: int) -> int:
        """The file has an index, so a record's number serves as its offset."""
        return record

    def ends_after(self, record: int) -> bool:
        """Whether this record is the last in the file."""
        return bool(self._reader.num_records() == record + 1)

    def read(self, record: int, offset: int) -> bytes:
        """Read a record's payload. Raises BadEpisode if it is missing or damaged."""
        try:
            return bytes(self._reader.read([record])[0])
        except (RuntimeError, ValueError, IndexError) as error:
            message = str(error)
            # Only the library's message tells a failing disk from damaged data.
            if "Input/output error" in message or "read() failed" in message:
                raise OSError(message) from None
            cause = " ".join(message.replace(self._path, "").split())[:200]
            detail = f"record {record} of {self.info.path} cannot be read ({cause})"
            raise BadEpisode("damaged record", detail) from None


# By the `fileFormat` in dataset_info.json.
RECORD_FILES: dict[str, type[TFRecordFile | ArrayRecordFile]] = {
    "tfrecord": TFRecordFile,
    "array_record": ArrayRecordFile,
}
