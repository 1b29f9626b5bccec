"""Parquet files and Arrow columns, in the many types that writers choose for the same thing."""

import contextlib
from collections.abc import Generator, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from roboshard.format.manifest import MAX_WIDTH
from roboshard.format.npy import Array
from roboshard.pipeline.sources.base import BadEpisode
from roboshard.pipeline.sources.files import SourceFile
from roboshard.pipeline.sources.parquet_size import leaves, size_past
from roboshard.store.storage import FileInfo, Storage
from roboshard.store.storage.ranges import Span
from roboshard.transforms.chunking import Ints

MAX_DECODED_BYTES = 4 << 30  # of the columns that are read from one file, pictures aside
_ROWS_AT_ONCE = 8192


class Parquet(pq.ParquetFile):  # type: ignore[misc]
    def __init__(self, stream: SourceFile, **options: Any) -> None:
        super().__init__(stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True, **options)
        self.stream = stream


@contextlib.contextmanager
def open_parquet(storage: Storage, file: FileInfo) -> Iterator[Any]:
    # pyarrow reports damaged pages as OSError. SourceFile knows whether a read really failed.
    errors = (pa.ArrowException, OSError, UnicodeDecodeError)
    with SourceFile(storage, file) as stream, stream.decoding("unreadable parquet", *errors):
        yield Parquet(stream)


def read_columns(parquet: Any, names: Iterable[str], file: FileInfo, limit: int = MAX_DECODED_BYTES) -> Any:
    """A table of those of the columns that the file has."""
    present = set(parquet.schema_arrow.names)
    wanted = [name for name in dict.fromkeys(names) if name in present]
    if size := size_past(limit, parquet, wanted, partial(Parquet, parquet.stream, metadata=parquet.metadata)):
        found = f"{file.path} would decode to {size:,} bytes or more"
        raise BadEpisode("file too large", f"{found}, and the limit is {limit:,}")
    parquet.stream.preload(_spans(parquet, wanted))
    # By position, since a name is also taken as a prefix: "action" would bring "action.x" along.
    # And in batches, since decoding all rows at once would take three times their size.
    groups = range(parquet.num_row_groups)
    batches = list(parquet.reader.iter_batches(_ROWS_AT_ONCE, groups, leaves(parquet, wanted), use_threads=False))
    table = pa.Table.from_batches(batches) if batches else parquet.schema_arrow.empty_table()
    return table.select(wanted).combine_chunks()


def release_memory() -> None:
    """Arrow keeps what it has freed, where NumPy cannot use it."""
    pa.default_memory_pool().release_unused()


def _spans(parquet: Any, names: list[str]) -> Iterator[Span]:
    """Where these columns lie in each row group."""
    metadata = parquet.metadata
    for at in leaves(parquet, names):
        for group in range(metadata.num_row_groups):
            chunk = metadata.row_group(group).column(at)
            start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
            yield start, start + chunk.total_compressed_size


def cells(storage: Storage, file: FileInfo, column: str, rows: Iterable[int]) -> Generator[Any, None, None]:
    """One column's values at these rows, holding only a few in memory. Lists of numbers come as arrays."""
    with open_parquet(storage, file) as parquet:
        if column not in parquet.schema_arrow.names:
            raise BadEpisode("missing column", f"{file.path} has no column {column!r}")
        starts = np.cumsum([0, *(parquet.metadata.row_group(i).num_rows for i in range(parquet.num_row_groups))])
        values: Any = []
        batches, first, group = iter(()), 0, -1
        for row in rows:
            if row < first or row >= starts[group + 1]:
                if row >= starts[-1]:
                    raise BadEpisode("no rows", f"{file.path} has no row {row}")
                group = int(np.searchsorted(starts, row, side="right")) - 1
                batches = parquet.iter_batches(16, row_groups=[group], columns=[column], use_threads=False)
                values, first = [], int(starts[group])
            while row >= first + len(values):
                first += len(values)
                values = next(batches).column(column)
            cell = values.slice(row - first, 1)
            yield _nested(cell, f"{column} in {file.path}") if is_numeric(cell.type) else cell[0].as_py()


def _nested(cell: Any, where: str) -> Array:
    """One row's nested lists."""
    array = cell.storage if isinstance(cell, pa.ExtensionArray) else cell
    shape = []
    while _is_list(array.type):
        lengths = np.unique(_plain(array.value_lengths().fill_null(0)))
        if len(lengths) != 1:
            raise BadEpisode("uneven vectors", f"{where} has lists of unequal lengths")
        shape.append(int(lengths[0]))
        array = array.flatten()
    return _plain(array).reshape(shape)


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _innermost(kind: Any) -> Any:
    while _is_list(kind) or pa.types.is_dictionary(kind) or isinstance(kind, pa.BaseExtensionType):
        kind = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind.value_type
    return kind


def is_text(kind: Any) -> bool:
    kind = _innermost(kind)
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))


def is_numeric(kind: Any) -> bool:
    kind = _innermost(kind)
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def is_image(kind: Any) -> bool:
    """As Hugging Face's datasets stores one."""
    return bool(pa.types.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"})


def to_texts(column: Any) -> Array:
    """(rows,) of str. A null is the empty text, and a list of texts is joined."""
    values = column.to_pylist()
    return np.array(["\n".join(filter(None, v)) if isinstance(v, list) else v or "" for v in values], object)


def to_numbers(column: Any, where: str) -> Array:
    """(rows, width) from scalars, lists or nested lists. A null number becomes NaN."""
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    rows = len(array)
    if not is_numeric(array.type):
        raise BadEpisode("wrong column type", f"{where} holds {array.type}, where numbers are needed")
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    while _is_list(array.type):
        if array.null_count:
            raise BadEpisode("missing values", f"{where} is null in {array.null_count} of {rows} rows")
        if not pa.types.is_fixed_size_list(array.type):
            widths = np.diff(_plain(array.offsets))
            if len(widths) and widths.min() != widths.max():
                raise BadEpisode("uneven vectors", f"{where} has from {widths.min()} to {widths.max()} values a row")
        array = array.flatten()
    if len(array) > rows * MAX_WIDTH:
        raise BadEpisode("vector too wide", f"{where} has {len(array) // rows} values a row; the limit is {MAX_WIDTH}")
    return _plain(array.cast(pa.float64()) if array.null_count else array).reshape(rows, len(array) // max(rows, 1))


def _plain(array: Any) -> Array:
    """Through DLPack where it can be, since `to_numpy` imports pandas if that is installed, in every worker."""
    if array.null_count or not len(array):
        return np.asarray(array.to_numpy(zero_copy_only=False))
    if pa.types.is_boolean(array.type):
        return np.from_dlpack(array.cast(pa.uint8())).view(bool)
    return np.from_dlpack(array)


def to_integers(values: Array, where: str) -> Ints:
    """(rows,) from (rows, 1) of integers, or of doubles that hold them."""
    whole = values.dtype.kind != "f" or bool(((abs(values) < 2**53) & (values == np.floor(values))).all())
    if not whole or values.size != len(values):
        raise BadEpisode("wrong column type", f"{where} must hold one whole number in every row")
    return values.reshape(-1).astype(np.int64)
