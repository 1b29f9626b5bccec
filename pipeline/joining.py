"""The tables of two versions, one after the other, for an append."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from roboshard.errors import ConfigError
from roboshard.format.manifest import Layer, Manifest, Table, TextEmbeddings, canonical_json
from roboshard.format.npy import Array
from roboshard.format.tables import MappedTable
from roboshard.store.episode_ranges import Ranges
from roboshard.store.objects import write_object, write_table
from roboshard.store.version import Version

_ROWS_AT_ONCE = 1 << 16

_log = logging.getLogger("roboshard")


def _pieces(table: MappedTable) -> Iterator[Array]:
    return (table.span(start, start + _ROWS_AT_ONCE) for start in range(0, len(table), _ROWS_AT_ONCE))


def _moved(rows: Array, **amounts: int) -> Array:
    rows = rows.copy()
    for field, amount in amounts.items():
        rows[field] += amount
    return rows


def _track(name: str, parts: tuple[Version, Version]) -> Table:
    """Where one side lacks the track it is NaN, for unknown."""
    tables = [part.track(name) if name in part.manifest.tracks else None for part in parts]
    there = [table for table in tables if table is not None]
    if len(widths := {table.shape[1:] for table in there}) > 1:
        raise ConfigError(f"The track {name!r} has another width in the new episodes.")
    dtype, width = there[0].dtype, widths.pop()
    if len(there) < 2 or there[1].dtype != dtype:
        dtype = np.dtype("<f4")
    if len(there) < 2:
        _log.warning("The %s episodes have no %s, so it is NaN in them.", "old" if tables[0] is None else "new", name)
    pieces = (
        [np.broadcast_to(np.float32("nan"), (part.samples, *width))] if table is None else _pieces(table)
        for part, table in zip(parts, tables, strict=True)
    )
    return write_table(parts[0].storage, dtype, (sum(p.samples for p in parts), *width), chain.from_iterable(pieces))


def _index(base: Version, old: MappedTable, new: MappedTable, shards: int) -> Table:
    """`shards` is how many the old index points into."""
    rows = (_moved(piece, shard=shards, episode=len(base.episodes)) for piece in _pieces(new))
    return write_table(base.storage, old.dtype, (len(old) + len(new),), chain(_pieces(old), rows))


def _embeddings(parts: tuple[Version, Version], kind: str, texts: list[str]) -> TextEmbeddings | None:
    """In the order of the joined instructions. One that both sides have keeps its old embedding."""
    first = parts[0].layer(kind).text
    if first is None or first.prompt:
        return first
    spans: dict[str, tuple[MappedTable, int, int]] = {}
    for part in reversed(parts):
        own = part.layer(kind).text
        assert own
        starts = part.table(own.starts).span(0, len(part.instructions()) + 1).tolist()
        for place, text in enumerate(part.instructions()):
            spans[text] = (part.table(own.tokens), starts[place], starts[place + 1])
    ordered = [spans[text] for text in texts]
    starts = np.cumsum([0, *(stop - start for _, start, stop in ordered)])
    tokens = (table.span(start, stop) for table, start, stop in ordered)
    storage, old = parts[0].storage, parts[0].table(first.tokens)
    return replace(
        first,
        tokens=write_table(storage, old.dtype, (int(starts[-1]), old.shape[1]), tokens),
        starts=write_table(storage, np.dtype("<i8"), starts.shape, [starts]),
    )


def _layer(parts: tuple[Version, Version], kind: str, texts: list[str]) -> Layer:
    old, new = (part.layer(kind) for part in parts)
    index = _index(parts[0], parts[0].table(old.index), parts[1].table(new.index), len(old.shards))
    return replace(old, shards=old.shards + new.shards, index=index, text=_embeddings(parts, kind, texts))


def join(base: Version, added: Version) -> Manifest:
    """The tables of both, written to the store of `base`. Its shards and those of `added` are there already."""
    storage, old, new, parts = base.storage, base.manifest, added.manifest, (base, added)
    shape, texts = (base.samples + added.samples,), sorted({*base.instructions(), *added.instructions()})
    places = {text: place for place, text in enumerate(texts)}
    numbering = [np.array([places[text] for text in part.instructions()]) for part in parts]
    said = (
        own[piece] for own, part in zip(numbering, parts, strict=True) for piece in _pieces(part.track("instruction"))
    )
    episodes = np.concatenate([base.episodes, _moved(added.episodes, start=base.samples)])
    appended = {"to": base.id, "episodes": str(Ranges.of(added.episodes["number"])), "recipe": new.recipe}
    return replace(
        old,
        recipe=old.recipe | {"appended": [*old.recipe.get("appended", ()), appended]},
        state=new.state,  # the same, but for a constant dimension that has begun to move
        action=new.action,
        exclusions=old.exclusions + new.exclusions,
        shards=old.shards + new.shards,
        index=_index(base, base.index, added.index, len(old.shards)),
        episodes=write_table(storage, episodes.dtype, episodes.shape, [episodes]),
        tracks={name: _track(name, parts) for name in old.tracks | new.tracks if name != "instruction"}
        | {"instruction": write_table(storage, np.dtype("<u4"), shape, said)},
        instructions=write_object(storage, [canonical_json(texts)], "json"),
        layers={kind: _layer(parts, kind, texts) for kind in old.layers},
    )
