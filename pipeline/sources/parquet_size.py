"""Finds out whether parquet columns would exceed a memory limit, without decoding them whole.

A file of a few kilobytes can decode to gigabytes, so `parquet.read_columns` asks here first. In parquet's terms, a
*leaf* is a stored column of plain values (a list or a struct is made of leaves), and a *chunk* is the part of one leaf
that lies in one row group.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

_MIN_VALUE_BYTES = 8  # that each decoded value is assumed to take
_DELTA_BATCH_ROWS = 16  # are decoded at a time from a chunk that may store each text as a change to the one before


def leaf_indices(parquet: Any, names: Iterable[str]) -> list[int]:
    """The indices of the leaves that make up the named columns."""
    wanted = set(names)
    return [index for index, path in enumerate(parquet.reader.column_paths) if path[0] in wanted]


def size_over_limit(limit: int, parquet: Any, names: Iterable[str], reopen: Callable[..., Any]) -> int | None:
    """Check the decoded size of some columns against a limit.

    Args:
        limit: In bytes.
        parquet: The open `ParquetFile`.
        names: The columns' names.
        reopen: Opens the same file again, with the `ParquetFile` options that it is given.

    Returns:
        None if the columns fit. Otherwise a size over the limit that they reach; their full size may be larger still.
    """
    metadata = parquet.metadata
    size = 0
    text_chunks = []
    for index in leaf_indices(parquet, names):
        leaf = parquet.schema.column(index)
        value_bytes = max(_MIN_VALUE_BYTES, leaf.length)
        for group in range(metadata.num_row_groups):
            chunk = metadata.row_group(group).column(index)
            # A run of equal values takes almost no room in the file, so the number of values counts too.
            size += max(chunk.total_uncompressed_size, value_bytes * chunk.num_values)
            if leaf.physical_type == "BYTE_ARRAY":
                text_chunks.append((group, chunk))
    if size > limit:
        return size

    # A repeated text is stored once, and the footer tells only that no text is longer than its whole chunk.
    worst_case = size + sum(chunk.num_values * chunk.total_uncompressed_size for _, chunk in text_chunks)
    if worst_case <= limit:
        return None

    # The footer does not settle it, so replace the texts' stored size with their measured size.
    size -= sum(chunk.total_uncompressed_size for _, chunk in text_chunks)
    for group, chunk in text_chunks:
        for array in _compact_arrays(reopen, group, chunk):
            size += _decoded_text_bytes(array)
            if size > limit:
                return size
    return None


def _compact_arrays(reopen: Callable[..., Any], group: int, chunk: Any) -> Iterator[Any]:
    """A chunk's texts as Arrow arrays that take little memory: dictionary-encoded, or else a few rows at a time."""
    columns = [chunk.path_in_schema]
    if any(encoding.startswith("DELTA") for encoding in chunk.encodings):  # pyarrow makes no dictionary of these
        for batch in reopen().iter_batches(_DELTA_BATCH_ROWS, [group], columns, use_threads=False):
            yield from batch.columns
    else:
        table = reopen(read_dictionary=columns).read_row_group(group, columns, use_threads=False)
        for column in table.columns:
            yield from column.chunks


def _decoded_text_bytes(array: Any) -> int:
    """The bytes that an Arrow array's texts take if every repeat is written out."""
    if isinstance(array, pa.ExtensionArray):
        return _decoded_text_bytes(array.storage)
    if isinstance(array, pa.StructArray):
        return sum(map(_decoded_text_bytes, array.flatten()))
    if isinstance(array, pa.DictionaryArray):
        lengths = pc.binary_length(array.dictionary).take(array.indices)
        return int(pc.sum(lengths, min_count=0).as_py())
    if pa.types.is_nested(array.type):
        return _decoded_text_bytes(array.values)
    return int(array.nbytes)
