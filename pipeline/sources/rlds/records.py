"""Files of records: TFRecord, whose framing and checksums are checked here, and ArrayRecord."""

import contextlib
import struct
from collections.abc import Callable

import google_crc32c

from roboshard.pipeline.sources.base import BadEpisode
from roboshard.pipeline.sources.files import SourceFile
from roboshard.store.storage import FileInfo, Storage

MAX_RECORD_BYTES = 2**31 - 1  # protobuf's own limit
_HEAD = struct.Struct("<QI")  # the payload's length, and the checksum of that
_TAIL = 4  # bytes: the payload's checksum
_SHORTEST_HOP = 16 << 10  # bytes that a skim fetches at a time
_LONGEST_HOP = 256 << 10


def masked_crc(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return int((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class TFRecordFile:
    """There is no index, so a record is found by hopping from one length to the next."""

    def __init__(self, storage: Storage, file: FileInfo) -> None:
        self.info = file
        self._stream = SourceFile(storage, file)
        self._offsets = [0]
        self.close = self._stream.close

    def _cut(self, record: int) -> BadEpisode:
        return BadEpisode("cut file", f"{self.info.path} ends at byte {self.info.size:,}, in or before record {record}")

    def _bytes(self, offset: int, count: int, record: int) -> bytes:
        if offset + count > self.info.size:
            raise self._cut(record)
        pieces = []
        with self._stream.decoding("unreadable record"):
            self._stream.seek(offset)
            while count and (piece := self._stream.read(count)):
                pieces.append(piece)
                count -= len(piece)
        return b"".join(pieces)

    def _length(self, offset: int, record: int) -> int:
        head = self._bytes(offset, _HEAD.size, record)
        length, checksum = _HEAD.unpack(head)
        if masked_crc(head[:8]) != checksum:
            pointer = "; the file is a Git LFS pointer" if head.startswith(b"version http") else ""
            raise BadEpisode(
                "damaged record", f"the length of record {record} of {self.info.path} fails its CRC{pointer}"
            )
        if length > MAX_RECORD_BYTES:
            raise BadEpisode("record too large", f"record {record} of {self.info.path} is over the limit of 2 GiB")
        return int(length)

    def locate(self, record: int) -> int:
        """Where a record starts, or after the last one where the file should end."""
        while len(self._offsets) <= record:
            offset = self._offsets[-1]
            self._offsets.append(offset + _HEAD.size + self._length(offset, len(self._offsets) - 1) + _TAIL)
        return self._offsets[record]

    def ends_after(self, record: int) -> bool:
        return self.locate(record + 1) == self.info.size

    def unchecked(self, record: int) -> tuple[int, Callable[[int, int], bytes]]:
        """For a skim: a record's length, and a function that reads from it, given a start and a count."""
        self._stream.read_ahead(_SHORTEST_HOP)
        offset = self.locate(record)
        length = self._length(offset, record)
        if offset + _HEAD.size + length + _TAIL > self.info.size:
            raise self._cut(record)
        # Enough for the numbers between two cameras to take a request or two.
        self._stream.read_ahead(min(max(length // 64, _SHORTEST_HOP), _LONGEST_HOP))
        self._note_end(record, offset, length)
        return length, lambda start, count: self._bytes(offset + _HEAD.size + start, count, record)

    def read(self, record: int, offset: int) -> bytes:
        length = self._length(offset, record)
        payload = self._bytes(offset + _HEAD.size, length, record)
        if masked_crc(payload) != int.from_bytes(self._bytes(offset + _HEAD.size + length, _TAIL, record), "little"):
            raise BadEpisode("damaged record", f"record {record} of {self.info.path} fails its CRC")
        self._note_end(record, offset, length)
        return payload

    def _note_end(self, record: int, offset: int, length: int) -> None:
        if offset == self._offsets[-1] and record == len(self._offsets) - 1:
            self._offsets.append(offset + _HEAD.size + length + _TAIL)


class ArrayRecordFile:
    """Its library checks the hashes. It opens only paths, so a remote file is first copied to this machine."""

    def __init__(self, storage: Storage, file: FileInfo) -> None:
        from array_record.python.array_record_module import ArrayRecordReader

        self.info = file
        with contextlib.ExitStack() as stack:
            self._path = stack.enter_context(storage.on_disk(file))
            self._reader = ArrayRecordReader(self._path, "readahead_buffer_size:0,max_parallelism:0")
            self.close = stack.pop_all().close

    def locate(self, record: int) -> int:
        return record

    def ends_after(self, record: int) -> bool:
        return bool(self._reader.num_records() == record + 1)

    def read(self, record: int, offset: int) -> bytes:
        try:
            return bytes(self._reader.read([record])[0])
        except (RuntimeError, ValueError, IndexError) as error:
            if "Input/output error" in str(error) or "read() failed" in str(error):
                raise OSError(str(error)) from None
            found = " ".join(str(error).replace(self._path, "").split())[:200]
            raise BadEpisode(
                "damaged record", f"record {record} of {self.info.path} cannot be read ({found})"
            ) from None


RECORD_FILES: dict[str, type[TFRecordFile | ArrayRecordFile]] = {
    "tfrecord": TFRecordFile,
    "array_record": ArrayRecordFile,
}
