"""Reads parquet files within a memory limit, and converts their Arrow columns to NumPy.

Writers choose many Arrow types for the same thing (lists, fixed-size lists, extension types, dictionaries), and the
conversions here accept them all. pyarrow has no type hints, so its objects are typed as Any.
"""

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
from roboshard.pipeline.sources.parquet_size import leaf_indices, size_over_limit
from roboshard.store.storage import FileInfo, Storage
from roboshard.store.storage.ranges import Span
from roboshard.transforms.chunking import Ints

MAX_DECODED_BYTES = 4 << 30  # of the columns that are read from one file, not counting pictures
_BATCH_ROWS = 8192
_PICTURE_BATCH_ROWS = 16


class Parquet(pq.ParquetFile):  # type: ignore[misc]
    """A parquet file that verifies page checksums, and keeps the `stream` that it reads from."""

    def __init__(self, stream: SourceFile, **options: Any) -> None:
        super().__init__(stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True, **options)
        self.stream = stream


@contextlib.contextmanager
def open_parquet(storage: Storage, file: FileInfo) -> Iterator[Parquet]:
    """Open a parquet file. Any damage that is met inside the `with` block is raised as BadEpisode."""
    # pyarrow reports damaged pages as OSError. SourceFile knows whether a read really failed.
    data_errors = (pa.ArrowException, OSError, UnicodeDecodeError)
    with SourceFile(storage, file) as stream, stream.decoding("unreadable parquet", *data_errors):
        yield Parquet(stream)


def read_columns(parquet: Parquet, names: Iterable[str], file: FileInfo, limit: int = MAX_DECODED_BYTES) -> Any:
    """Read whole columns.

    Args:
        parquet: The open file.
        names: The columns to read. Those that the file does not have are left out.
        file: Names the file in errors.
        limit: The most bytes that the columns may take once decoded.

    Returns:
        An Arrow table.

    Raises:
        BadEpisode: If the columns would exceed the limit.
    """
    present = set(parquet.schema_arrow.names)
    wanted = [name for name in dict.fromkeys(names) if name in present]
    reopen = partial(Parquet, parquet.stream, metadata=parquet.metadata)
    size = size_over_limit(limit, parquet, wanted, reopen)
    if size:
        problem = f"{file.path} would decode to {size:,} bytes or more"
        raise BadEpisode("file too large", f"{problem}, and the limit is {limit:,}")
    parquet.stream.preload(_byte_ranges(parquet, wanted))
    # Columns are selected by index, since pyarrow takes a name as a prefix too: "action" would bring "action.x" along.
    # They are read in batches, since decoding all rows at once would take three times their size in memory.
    row_groups = range(parquet.num_row_groups)
    leaves = leaf_indices(parquet, wanted)
    batches = list(parquet.reader.iter_batches(_BATCH_ROWS, row_groups, leaves, use_threads=False))
    table = pa.Table.from_batches(batches) if batches else parquet.schema_arrow.empty_table()
    return table.select(wanted).combine_chunks()


def release_memory() -> None:
    """Return Arrow's freed memory to the system. Otherwise Arrow keeps it, and NumPy cannot use it."""
    pa.default_memory_pool().release_unused()


def _byte_ranges(parquet: Parquet, names: list[str]) -> Iterator[Span]:
    """The (start, stop) in the file of these columns' data, for each row group."""
    metadata = parquet.metadata
    for leaf in leaf_indices(parquet, names):
        for group in range(metadata.num_row_groups):
            chunk = metadata.row_group(group).column(leaf)
            start = chunk.data_page_offset
            if chunk.dictionary_page_offset:
                start = min(start, chunk.dictionary_page_offset)
            yield start, start + chunk.total_compressed_size


def read_cells(storage: Storage, file: FileInfo, column: str, rows: Iterable[int]) -> Generator[Any, None, None]:
    """Read one column at some rows, holding only a few rows in memory. This is for columns of pictures.

    Args:
        storage: Where the file is.
        file: The parquet file.
        column: The column's name.
        rows: Row numbers in the file. Any order works, and ascending is fastest.

    Yields:
        Each row's value: an array for numbers or nested lists of them, and otherwise a Python object.

    Raises:
        BadEpisode: If the file is damaged, or lacks the column or a row.
    """
    with open_parquet(storage, file) as parquet:
        if column not in parquet.schema_arrow.names:
            raise BadEpisode("missing column", f"{file.path} has no column {column!r}")
        group_sizes = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
        group_starts = np.cumsum([0, *group_sizes])
        group_stop = 0  # the row after the row group that is being read
        batches: Iterator[Any] = iter(())  # the rest of that group
        batch: Any = []
        batch_start = 0
        for row in rows:
            if not batch_start <= row < group_stop:  # batches only go forward, so start the row's group afresh
                if row >= group_starts[-1]:
                    raise BadEpisode("no rows", f"{file.path} has no row {row}")
                group = int(np.searchsorted(group_starts, row, side="right")) - 1
                group_stop = group_starts[group + 1]
                batches = parquet.iter_batches(
                    _PICTURE_BATCH_ROWS, row_groups=[group], columns=[column], use_threads=False
                )
                batch = []
                batch_start = int(group_starts[group])
            while row >= batch_start + len(batch):
                batch_start += len(batch)
                batch = next(batches).column(column)
            cell = batch.slice(row - batch_start, 1)
            yield _cell_to_array(cell, f"{column} in {file.path}") if is_numeric(cell.type) else cell[0].as_py()


def _cell_to_array(cell: Any, where: str) -> Array:
    """Convert an Arrow array of one row to a NumPy array with one dimension for each level of lists."""
    array = cell.storage if isinstance(cell, pa.ExtensionArray) else cell
    shape = []
    while _is_list(array.type):
        lengths = np.unique(_to_numpy(array.value_lengths().fill_null(0)))
        if len(lengths) != 1:
            raise BadEpisode("uneven vectors", f"{where} has lists of unequal lengths")
        shape.append(int(lengths[0]))
        array = array.flatten()
    return _to_numpy(array).reshape(shape)


def _is_list(arrow_type: Any) -> bool:
    return bool(
        pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type) or pa.types.is_fixed_size_list(arrow_type)
    )


def _value_type(arrow_type: Any) -> Any:
    """The type of the values inside any lists, dictionaries and extension types."""
    if isinstance(arrow_type, pa.BaseExtensionType):
        return _value_type(arrow_type.storage_type)
    if _is_list(arrow_type) or pa.types.is_dictionary(arrow_type):
        return _value_type(arrow_type.value_type)
    return arrow_type


def is_text(arrow_type: Any) -> bool:
    """Whether a column of this type holds texts, or lists of them."""
    inner = _value_type(arrow_type)
    return bool(pa.types.is_string(inner) or pa.types.is_large_string(inner) or pa.types.is_string_view(inner))


def is_numeric(arrow_type: Any) -> bool:
    """Whether a column of this type holds numbers or booleans, or lists of them."""
    inner = _value_type(arrow_type)
    return bool(pa.types.is_integer(inner) or pa.types.is_floating(inner) or pa.types.is_boolean(inner))


def is_image(arrow_type: Any) -> bool:
    """Whether this is the struct in which Hugging Face's `datasets` library stores an image."""
    return bool(pa.types.is_struct(arrow_type) and {field.name for field in arrow_type} == {"bytes", "path"})


def to_texts(column: Any) -> Array:
    """Convert an Arrow column to (rows,) of str. A null becomes "", and a list of texts is joined with newlines."""
    texts = []
    for value in column.to_pylist():
        if isinstance(value, list):
            texts.append("\n".join(filter(None, value)))
        else:
            texts.append(value or "")
    return np.array(texts, object)


def to_numbers(column: Any, where: str) -> Array:
    """Convert an Arrow column of scalars, lists or nested lists to an array of shape (rows, width).

    The column's dtype is kept, unless a number is null. Then the result is float64, with NaN for the null.

    Raises:
        BadEpisode: If the column holds no numbers, a list is null, or the rows differ in width or are too wide. The
            message begins with `where`.
    """
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    rows = len(array)
    if not is_numeric(array.type):
        raise BadEpisode("wrong column type", f"{where} holds {array.type}, where numbers are needed")
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    while _is_list(array.type):
        if array.null_count:
            raise BadEpisode("missing values", f"{where} is null in {array.null_count} of {rows} rows")
        if not pa.types.is_fixed_size_list(array.type):
            widths = np.diff(_to_numpy(array.offsets))
            if len(widths) and widths.min() != widths.max():
                raise BadEpisode("uneven vectors", f"{where} has from {widths.min()} to {widths.max()} values a row")
        array = array.flatten()
    width = len(array) // max(rows, 1)
    if len(array) > rows * MAX_WIDTH:
        raise BadEpisode("vector too wide", f"{where} has {width} values a row; the limit is {MAX_WIDTH}")
    if array.null_count:
        array = array.cast(pa.float64())
    return _to_numpy(array).reshape(rows, width)


def _to_numpy(array: Any) -> Array:
    """Convert a flat Arrow array, by DLPack where possible: `to_numpy` would import pandas in every worker."""
    if array.null_count or not len(array):
        return np.asarray(array.to_numpy(zero_copy_only=False))
    if pa.types.is_boolean(array.type):  # Arrow packs booleans into bits, which DLPack cannot describe
        return np.from_dlpack(array.cast(pa.uint8())).view(bool)
    return np.from_dlpack(array)


def to_integers(values: Array, where: str) -> Ints:
    """Convert (rows, 1) of integers, or of floats that are whole numbers, to (rows,) of int64.

    Raises:
        BadEpisode: If a row holds anything else. The message begins with `where`.
    """
    are_whole = True
    if values.dtype.kind == "f":  # above 2**53 a float cannot hold every whole number
        are_whole = bool(((abs(values) < 2**53) & (values == np.floor(values))).all())
    if not are_whole or values.size != len(values):
        raise BadEpisode("wrong column type", f"{where} must hold one whole number in every row")
    return values.reshape(-1).astype(np.int64)
