"""How much memory parquet columns would take, found without taking it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

_ROWS = 16  # that are decoded at a time, where a text may be stored as a change to the one before


def leaves(parquet: Any, names: Iterable[str]) -> list[int]:
    """The positions of the stored columns that make up these. A list or a struct has its values further down."""
    wanted = set(names)
    return [at for at, path in enumerate(parquet.reader.column_paths) if path[0] in wanted]


def size_past(limit: int, parquet: Any, names: Iterable[str], reopen: Callable[..., Any]) -> int | None:
    """A size over the limit that these columns reach, if they do. `reopen` gives the file with other options."""
    metadata = parquet.metadata
    size, texts = 0, []
    for at in leaves(parquet, names):
        leaf = parquet.schema.column(at)
        for group in range(metadata.num_row_groups):
            chunk = metadata.row_group(group).column(at)
            # A run of equal values takes no room in the file, so they are counted too.
            size += max(chunk.total_uncompressed_size, max(8, leaf.length) * chunk.num_values)
            if leaf.physical_type == "BYTE_ARRAY":
                texts.append((group, chunk))
    if size > limit:
        return size
    # A text that repeats is stored once, and the footer tells only that it is no longer than its chunk.
    if size + sum(chunk.num_values * chunk.total_uncompressed_size for _, chunk in texts) > limit:
        size -= sum(chunk.total_uncompressed_size for _, chunk in texts)
        for group, chunk in texts:
            for piece in _pieces(reopen, group, chunk):
                if (size := size + _text_bytes(piece)) > limit:
                    return size
    return None


def _pieces(reopen: Callable[..., Any], group: int, chunk: Any) -> Iterator[Any]:
    """A chunk's values, in forms that take little memory."""
    path = [chunk.path_in_schema]
    if any(encoding.startswith("DELTA") for encoding in chunk.encodings):  # pyarrow makes no dictionary of these
        for batch in reopen().iter_batches(_ROWS, [group], path, use_threads=False):
            yield from batch.columns
    else:
        for column in reopen(read_dictionary=path).read_row_group(group, path, use_threads=False).columns:
            yield from column.chunks


def _text_bytes(array: Any) -> int:
    if isinstance(array, pa.ExtensionArray):
        return _text_bytes(array.storage)
    if isinstance(array, pa.StructArray):
        return sum(map(_text_bytes, array.flatten()))
    if isinstance(array, pa.DictionaryArray):
        return int(pc.sum(pc.binary_length(array.dictionary).take(array.indices), min_count=0).as_py())
    return _text_bytes(array.values) if pa.types.is_nested(array.type) else int(array.nbytes)
