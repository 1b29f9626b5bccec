"""Concatenating the tables of two versions, which is the last step of an append.

The tables are the index, which says where each sample lies in the shards; the episode table; and the tracks, which are
arrays with one row for each step, such as the state. They are copied a part at a time, so that memory stays small.
No shard is read or written.
"""

import logging
from collections.abc import Iterable, Iterator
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


def concatenate_versions(base: Version, added: Version) -> Manifest:
    """Write tables with the episodes of `base` and then those of `added`, and return the manifest that describes them.

    Args:
        base: The version that is extended. The tables are written to its store.
        added: The new episodes. Its own tables may be anywhere, but its shards must be in the store of `base`.

    Raises:
        ConfigError: A track has another width in the new episodes.
    """
    old = base.manifest
    new = added.manifest
    texts = sorted({*base.instructions(), *added.instructions()})
    index = _concatenate_index(base, base.index, added.index, len(old.shards))
    episodes = np.concatenate([base.episodes, _add_to_fields(added.episodes, start=base.samples)])
    episode_table = write_table(base.storage, episodes.dtype, episodes.shape, [episodes])
    tracks = {name: _concatenate_track(base, added, name) for name in old.tracks | new.tracks if name != "instruction"}
    tracks["instruction"] = _concatenate_instruction_track(base, added, texts)
    append_record = {"to": base.id, "episodes": str(Ranges.of(added.episodes["number"])), "recipe": new.recipe}
    return replace(
        old,
        recipe=old.recipe | {"appended": [*old.recipe.get("appended", ()), append_record]},
        # The new statistics are the old ones, except in a dimension that was constant and has begun to move.
        state=new.state,
        action=new.action,
        exclusions=old.exclusions + new.exclusions,
        shards=old.shards + new.shards,
        index=index,
        episodes=episode_table,
        tracks=tracks,
        instructions=write_object(base.storage, [canonical_json(texts)], "json"),
        layers={kind: _concatenate_layer(base, added, kind, texts) for kind in old.layers},
    )


def _read_in_parts(table: MappedTable) -> Iterator[Array]:
    return (table.span(start, start + _ROWS_AT_ONCE) for start in range(0, len(table), _ROWS_AT_ONCE))


def _add_to_fields(rows: Array, **amounts: int) -> Array:
    """Return a copy of a structured array, with an amount added to each of the named fields."""
    rows = rows.copy()
    for field, amount in amounts.items():
        rows[field] += amount
    return rows


def _concatenate_index(base: Version, old: MappedTable, new: MappedTable, old_shard_count: int) -> Table:
    """An index row refers to its shard and its episode by position, so the new rows must count on from the old."""
    new_rows = (_add_to_fields(rows, shard=old_shard_count, episode=len(base.episodes)) for rows in _read_in_parts(new))
    return write_table(base.storage, old.dtype, (len(old) + len(new),), chain(_read_in_parts(old), new_rows))


def _concatenate_track(base: Version, added: Version, name: str) -> Table:
    """If only one version has the track, it is NaN in the other. Then, or if the dtypes differ, it becomes float32."""
    tables = [version.track(name) for version in (base, added) if name in version.manifest.tracks]
    row_shape = tables[0].shape[1:]
    if tables[-1].shape[1:] != row_shape:
        raise ConfigError(f"The track {name!r} has another width in the new episodes.")
    dtype = np.dtype("<f4")
    if len(tables) == 2 and tables[0].dtype == tables[1].dtype:
        dtype = tables[0].dtype

    parts: list[Iterable[Array]] = []
    for label, version in (("old", base), ("new", added)):
        if name in version.manifest.tracks:
            parts.append(_read_in_parts(version.track(name)))
        else:
            _log.warning("The %s episodes have no %s, so it is NaN in them.", label, name)
            parts.append([np.broadcast_to(np.float32("nan"), (version.samples, *row_shape))])
    return write_table(base.storage, dtype, (base.samples + added.samples, *row_shape), chain.from_iterable(parts))


def _concatenate_instruction_track(base: Version, added: Version, texts: list[str]) -> Table:
    """This track holds positions in a version's list of instructions. They become positions in the joint `texts`."""
    position_by_text = {text: position for position, text in enumerate(texts)}

    def renumbered() -> Iterator[Array]:
        for version in (base, added):
            new_positions = np.array([position_by_text[text] for text in version.instructions()])
            for old_positions in _read_in_parts(version.track("instruction")):
                yield new_positions[old_positions]

    return write_table(base.storage, np.dtype("<u4"), (base.samples + added.samples,), renumbered())


def _concatenate_layer(base: Version, added: Version, kind: str, texts: list[str]) -> Layer:
    """Concatenate a layer of latents, which has its own shards and its own index."""
    old = base.layer(kind)
    new = added.layer(kind)
    index = _concatenate_index(base, base.table(old.index), added.table(new.index), len(old.shards))
    embeddings = _merge_text_embeddings(base, added, kind, texts)
    return replace(old, shards=old.shards + new.shards, index=index, text=embeddings)


def _merge_text_embeddings(base: Version, added: Version, kind: str, texts: list[str]) -> TextEmbeddings | None:
    """Write an embedding for each of `texts`, in order. An instruction that both versions have keeps its old one."""
    old = base.layer(kind).text
    if old is None or old.prompt:  # a prompt has one embedding, which stands for all instructions
        return old

    # For each text, the table of token embeddings that has it, and its first row and its end row there.
    locations: dict[str, tuple[MappedTable, int, int]] = {}
    for version in (added, base):  # the base comes last, so that its entries replace the others
        embeddings = version.layer(kind).text
        assert embeddings
        instructions = version.instructions()
        starts = version.table(embeddings.starts).span(0, len(instructions) + 1).tolist()
        for position, text in enumerate(instructions):
            locations[text] = (version.table(embeddings.tokens), starts[position], starts[position + 1])

    ordered = [locations[text] for text in texts]
    token_counts = [stop - start for _, start, stop in ordered]
    new_starts = np.cumsum([0, *token_counts])
    old_tokens = base.table(old.tokens)
    shape = (sum(token_counts), old_tokens.shape[1])
    tokens = (table.span(start, stop) for table, start, stop in ordered)
    return replace(
        old,
        tokens=write_table(base.storage, old_tokens.dtype, shape, tokens),
        starts=write_table(base.storage, np.dtype("<i8"), new_starts.shape, [new_starts]),
    )
