"""Reads one Zarr array from any storage, and guards against what the zarr library would otherwise do silently.

Left to itself, zarr reads a lost chunk as zeros, and runs whichever codec the metadata names, even pickle. So zarr gets
no access to the storage. It is given a dictionary that fetches each file on demand and raises for a missing one, and
only arrays with known codecs are opened.
"""

import json
import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import zarr
from zarr.core.buffer.cpu import Buffer
from zarr.storage import MemoryStore

from roboshard.errors import NotFoundError, RoboshardError, SourceError, summary
from roboshard.format.npy import Array
from roboshard.pipeline.sources.base import MAX_CHUNK_BYTES, NUMERIC_KINDS, BadEpisode
from roboshard.store.storage import FileInfo, Storage

METADATA_FILES = (".zarray", "zarr.json")  # describe an array in Zarr's format 2, and in format 3

_TEXT_KINDS = "SUT"  # NumPy's `dtype.kind` for bytes, str, and strings of variable length
_MAX_CHUNK_FILE_BYTES = 2 * MAX_CHUNK_BYTES  # a codec can make data larger
_SAFE_CODECS = {"blosc", "zstd", "lz4", "zlib", "gzip", "bz2", "lzma"}
_SAFE_CODECS |= {"delta", "shuffle", "bytes", "transpose", "crc32c", "sharding_indexed", "vlen-utf8"}
# UMI and Diffusion Policy compress pictures with these, in format 2. The metadata names them "imagecodecs_jpeg" etc.
_PICTURE_CODECS = ("jpegxl", "jpeg2k", "jpeg", "png", "webp")


def _codec_names(metadata: dict[str, Any]) -> set[str]:
    """Every codec that an array's metadata names. Codecs nest, so the JSON is searched as text."""
    sections = [metadata.get(key) for key in ("compressor", "filters", "codecs", "storage_transformers")]
    names = re.findall(r'"(?:id|name)": "([^"]*)"', json.dumps(sections))
    return {name.removeprefix("numcodecs.") for name in names}


def _picture_codec(metadata: dict[str, Any]) -> str | None:
    """Which of `_PICTURE_CODECS` an array is compressed with, if any."""
    compressor = metadata.get("compressor")
    if not isinstance(compressor, dict) or metadata.get("order") != "C":
        return None
    return next((codec for codec in _PICTURE_CODECS if compressor.get("id") == f"imagecodecs_{codec}"), None)


def _picture_decoder(codec: str, path: str) -> Any:
    try:
        import imagecodecs
    except ImportError:
        raise SourceError(f"{path} is stored as {codec}. To read it, run `pip install imagecodecs`") from None
    return getattr(imagecodecs, f"{codec}_decode")


class _LazyFiles(dict[str, Buffer]):
    """The dictionary behind zarr's MemoryStore. It stays empty, and fetches each file when zarr asks for it.

    Attributes:
        read_error: The OSError of a failed read, by which it can be told from an OSError that a codec raised.
    """

    def __init__(self, array: "ZarrArray", listed_chunks: Iterable[FileInfo] = ()) -> None:
        self._array = array
        self._listed_chunks = {file.path: file for file in listed_chunks}
        self.read_error: OSError | None = None

    def __missing__(self, key: str) -> Buffer:
        array = self._array
        if key == array.metadata_name:
            return Buffer.from_bytes(array.metadata_json)
        if key in (*METADATA_FILES, ".zattrs"):
            raise KeyError(key)
        path = f"{array.path}/{key}"
        try:
            if path in self._listed_chunks:
                data = array.storage.read_unchanged(self._listed_chunks[path], _MAX_CHUNK_FILE_BYTES)
            else:
                data = array.storage.read(path, _MAX_CHUNK_FILE_BYTES)
        except NotFoundError:
            if array.may_be_sparse:
                raise KeyError(key) from None  # zarr then fills the chunk in
            detail = f"{path} does not exist; if its writer left out zeros, pass --absent-chunks zeros"
            raise BadEpisode("missing data file", detail) from None
        except OSError as error:
            self.read_error = error
            raise
        return Buffer.from_bytes(array.decode_picture_chunk(data))


class ZarrArray:
    """An array whose first axis is the steps. It holds no data and no open file, so it is small when pickled.

    Args:
        storage: Where the array is.
        file: Its .zarray or zarr.json.
        metadata: The JSON in that file.

    Attributes:
        path: The array's folder in the storage.
        shape: Its shape.
        dtype: Its dtype.
        is_text: Whether it holds text. Otherwise it holds numbers.
        chunk_steps: How many steps are in each of its files.
        may_be_sparse: Set this to read a missing chunk as the array's fill value. Otherwise that is a BadEpisode.

    Raises:
        SourceError: If the metadata is malformed, or has an unknown codec, an unusable dtype or oversized chunks.
    """

    def __init__(self, storage: Storage, file: FileInfo, metadata: dict[str, Any]) -> None:
        self.storage = storage
        self.may_be_sparse = False
        self.path, _, self.metadata_name = file.path.rpartition("/")
        self._picture_codec = _picture_codec(metadata)
        if self._picture_codec:
            _picture_decoder(self._picture_codec, self.path)  # fails early if imagecodecs is not installed
            metadata = metadata | {"compressor": None}  # zarr gets chunks that `decode_picture_chunk` has decoded
        self.metadata_json = json.dumps(metadata).encode()
        unknown_codecs = _codec_names(metadata) - _SAFE_CODECS
        if unknown_codecs:
            known = ", ".join([*sorted(_SAFE_CODECS), *(f"imagecodecs_{codec}" for codec in _PICTURE_CODECS)])
            raise SourceError(f"{self.path} uses the codec {min(unknown_codecs)!r}; roboshard reads {known}")
        try:
            array = self._open(_LazyFiles(self))
            self.shape = array.shape
            self.dtype = array.dtype
            # With Zarr's own sharding, one file holds many small chunks. Here that whole file counts as one chunk.
            self._chunk_shape: tuple[int, ...] = array.shards or array.chunks
        except Exception as error:  # zarr raises whatever its parsing runs into
            raise SourceError(f"{file.path} does not describe an array ({summary(error)})") from None
        if not self.shape or self.dtype.kind not in NUMERIC_KINDS + _TEXT_KINDS:
            raise SourceError(f"{self.path} is {self.dtype} {self.shape}, where steps of numbers or text are needed")
        if not 0 < math.prod(self._chunk_shape) * self.dtype.itemsize <= MAX_CHUNK_BYTES:
            problem = f"{self.path} has chunks of {self._chunk_shape}"
            raise SourceError(f"{problem}, and the limit is {MAX_CHUNK_BYTES:,} bytes")
        self.chunk_steps = self._chunk_shape[0]
        self.is_text = self.dtype.kind in _TEXT_KINDS

    @property
    def width(self) -> int:
        """The number of values in one step."""
        return int(math.prod(self.shape[1:]))

    def decode_picture_chunk(self, data: bytes) -> bytes:
        """Decode a chunk's file if the array has a picture codec. Any other is returned as it is, for zarr."""
        if not self._picture_codec:
            return data
        # The buffer has the declared size, so a file that claims to be a larger picture fails and takes no memory.
        buffer = np.empty([side for side in self._chunk_shape if side > 1], self.dtype)
        pixels = _picture_decoder(self._picture_codec, self.path)(data, out=buffer)
        return bytes(pixels.reshape(self._chunk_shape).data)

    def _open(self, files: Any) -> Any:
        store = MemoryStore(files, read_only=True)
        return zarr.open_array(store, mode="r", zarr_format=2 if self.metadata_name == ".zarray" else 3)

    def read(self, start: int, stop: int, listed_chunks: Iterable[FileInfo] = ()) -> Array:
        """Read `array[start:stop]`.

        Args:
            start: The first step.
            stop: The step after the last.
            listed_chunks: Chunk files as they were listed earlier. Reading one that has changed since is an error.

        Raises:
            BadEpisode: If the array is too short, or a chunk is missing or damaged.
        """
        if stop > self.shape[0]:
            detail = f"{self.path} has {self.shape[0]:,} steps, and the episode ends at {stop:,}"
            raise BadEpisode("wrong length", detail)
        files = _LazyFiles(self, listed_chunks)
        try:
            values: Array = self._open(files)[start:stop]
        except (RoboshardError, MemoryError):
            raise
        except Exception as error:  # each codec has errors of its own, and some are OSErrors
            if error is files.read_error:
                raise
            detail = f"a chunk of {self.path} near step {start:,} is damaged ({summary(error)[:200]})"
            raise BadEpisode("unreadable chunk", detail) from None
        return values
