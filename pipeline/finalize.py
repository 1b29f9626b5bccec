"""A build's last stage, once its shards are in the store: write the tables, publish the manifest and move the tag.

The tables are the index of the samples, the episode table, and the tracks, which are arrays with one row for each step.
The manifest names the shards and the tables, and its hash is the version's id. So it holds only what the data depends
on. When, where and from which folders the version was built goes into a separate record, the provenance.
"""

import contextlib
import platform
from collections.abc import Iterator
from datetime import datetime, timezone
from functools import partial
from importlib import metadata
from typing import Any

import numpy as np

from roboshard.format.index import EPISODE, index_dtype
from roboshard.format.manifest import FORMAT, SPLITS, Exclusion, Manifest, Table, canonical_json, parse_manifest
from roboshard.format.npy import Array
from roboshard.pipeline.destination import Destination
from roboshard.pipeline.gather.episodes import GatheredEpisodes
from roboshard.pipeline.plan.planner import BuildPlan
from roboshard.pipeline.presets.poses import POSES
from roboshard.pipeline.recipe import Recipe
from roboshard.pipeline.request import flags_for_like
from roboshard.pipeline.schema import Schema
from roboshard.pipeline.sources import Description
from roboshard.pipeline.sources.base import TRACKS
from roboshard.pipeline.sources.stored import StoredSource
from roboshard.pipeline.spool import Spool
from roboshard.pipeline.write.sharding import Written, index_rows
from roboshard.store import Store
from roboshard.store.episode_ranges import Ranges
from roboshard.store.identity import encode_originals
from roboshard.store.lineage import keeps_recorded_size
from roboshard.store.marks import Marks
from roboshard.store.objects import write_object, write_table
from roboshard.store.provenance import Provenance
from roboshard.store.recipes import Flags
from roboshard.store.storage import Storage
from roboshard.store.version import Version


def finalize(gathered: GatheredEpisodes, destination: Destination, written: Written, flags: Flags) -> str:
    """Publish the version, and return its id.

    Args:
        gathered: The build's sources and edits.
        destination: The store and the tag, and for an append the version that is extended.
        written: The shards, and the plan that they follow.
        flags: The build's settings, as they are recorded in the provenance.
    """
    manifest = destination.write_tables(partial(_write_tables, gathered, written))
    manifest_bytes = manifest.to_bytes()
    parse_manifest(manifest_bytes, "What this source describes")  # never publish what a reader would refuse
    # The marks are checked again, since someone may have marked episodes as held out while the shards were written.
    destination.check_marks(gathered.context, written.plan, Marks.load(destination.storage))
    provenance = _make_provenance(gathered, destination, written.plan, flags)
    id = destination.store.publish(manifest_bytes, provenance, destination.lease())
    destination.move_tag(id)
    return id


def _write_tables(gathered: GatheredEpisodes, written: Written, storage: Storage) -> Manifest:
    """Write the tables of the build's own episodes to `storage`, and return the manifest that describes them."""
    context = gathered.context
    plan = written.plan
    format = plan.format
    texts = plan.instructions()

    layers = {kind: write_layer_tables(storage) for kind, write_layer_tables in written.layers.items()}
    index = _write_index(written, context.spool, storage)
    episode_table = write_table(storage, EPISODE, (len(plan.episodes),), [_episode_rows(plan)])
    tracks = {name: _write_track(name, plan, context.spool, storage) for name in gathered.dimensions}
    tracks["instruction"] = _write_instruction_track(texts, plan, context.spool, storage)

    recipe = _required_recipe_entries(context.recipe, context.schema, plan)
    recipe |= _optional_recipe_entries(context.recipe, context.description, plan)
    recipe |= _correction_entries(gathered, plan)
    # A version keeps format 1, which older releases can read, unless it uses something that they would misread.
    needs_latest_format = bool(format.depth) or any(layer.frame_step > 1 for layer in layers.values())
    return Manifest(
        format=FORMAT if needs_latest_format else 1,
        source_format=_source_format(gathered),
        fps=context.schema.fps,
        recipe=recipe,
        cameras=format.cameras,
        codec=format.codec,
        resize=format.resize,
        chunk=format.chunk,
        state=format.state,
        action=format.action,
        forced_splits=plan.forced_splits,
        exclusions=tuple(Exclusion(number, fault.reason) for number, fault in sorted(plan.faults.items())),
        shards=tuple(entry.shard for entry in written.frames),
        index=index,
        episodes=episode_table,
        tracks=tracks,
        instructions=write_object(storage, [canonical_json(texts)], "json"),
        layers=layers,
        depth=format.depth,
    )


def _write_index(written: Written, spool: Spool, storage: Storage) -> Table:
    plan = written.plan
    field_count = len(plan.format.fields)
    rows = index_rows(plan, written.frames, spool, field_count) if written.frames else _index_rows_without_shards(plan)
    return write_table(storage, index_dtype(field_count), (plan.samples,), rows)


def _index_rows_without_shards(plan: BuildPlan) -> Iterator[Array]:
    """Yield the index of a version that has latents alone. Its rows have an episode and a frame, and no byte range."""
    for episode_index, episode in enumerate(plan.episodes.values()):
        rows = np.zeros(episode.length, index_dtype(0))
        rows["episode"] = episode_index
        rows["frame"] = episode.first_frame + np.arange(episode.length)
        yield rows


def _episode_rows(plan: BuildPlan) -> Array:
    rows = []
    start = 0  # the episode's first row in the index and in the tracks
    for number, episode in plan.episodes.items():
        split_index = SPLITS.index(plan.splits[number])
        rows.append((number, start, episode.length, episode.first_frame, split_index, episode.source.uid))
        start += episode.length
    return np.array(rows, EPISODE)


def _write_track(name: str, plan: BuildPlan, spool: Spool, storage: Storage) -> Table:
    handles = [episode.tracks[name] for episode in plan.episodes.values()]
    dtype = np.result_type(*{handle.dtype for handle in handles})
    shape = (plan.samples, *handles[0].shape[1:])
    return write_table(storage, dtype, shape, (spool.fetch(handle) for handle in handles))


def _write_instruction_track(texts: list[str], plan: BuildPlan, spool: Spool, storage: Storage) -> Table:
    """Write each step's position in `texts`. In the spool, it has a position in its own episode's instructions."""
    position_by_text = {text: position for position, text in enumerate(texts)}

    def renumbered() -> Iterator[Array]:
        for episode in plan.episodes.values():
            new_positions = np.array([position_by_text[text] for text in episode.texts])
            yield new_positions[spool.fetch(episode.tracks["instruction"])]

    return write_table(storage, np.dtype("<u4"), (plan.samples,), renumbered())


def _source_format(gathered: GatheredEpisodes) -> str:
    """Join the names of the sources' formats.

    If a source is a version, its format, which ends in " shards", comes last. By that ending, readers tell that the
    pictures may have been resized before.
    """
    formats = dict.fromkeys(context.description.format for context in gathered.contexts)
    return " + ".join(sorted(formats, key=lambda name: name.endswith(" shards")))


def _required_recipe_entries(recipe: Recipe, schema: Schema, plan: BuildPlan) -> dict[str, Any]:
    """Return the settings that every manifest records, with their defaults spelled out."""
    return {
        "image_size": recipe.image_size,
        "resize": recipe.resize,
        "codec": recipe.codec,
        "chunk": recipe.chunk,
        "shard_mb": recipe.shard_mb,
        "val_ratio": recipe.ratio,
        "episodes": _ranges_as_text(recipe.episodes),
        "exclude": _ranges_as_text(recipe.exclude),
        "val_episodes": _ranges_as_text(recipe.val_episodes),
        "allow_missing_video": schema.allow_missing_video,
        "bgr": schema.bgr,
        "cameras": list(schema.cameras),
        "state": schema.track_columns["state"],
        "action": schema.track_columns["action"],
        "extra": [name for name in schema.track_columns if name not in (*TRACKS, POSES)],
        "instruction": schema.instruction,
        "normalize": plan.format.action.method,
        "transforms": [transform.record() for transform in schema.transforms],
    }


def _ranges_as_text(ranges: Ranges | None) -> str | None:
    return None if ranges is None else str(ranges)


def _optional_recipe_entries(recipe: Recipe, description: Description, plan: BuildPlan) -> dict[str, Any]:
    """Return the settings that are recorded only if they are used, so that they change no other version's id."""
    action_columns = {name.partition("[")[0] for name in plan.format.action.names}  # "rotation[2]" is of "rotation"
    entries = {
        # If the source is a version: what its preset did to the action's columns, which a robot has to undo.
        "inherited": [take for take in description.taken if take.get("into") in action_columns],
        "intrinsics": recipe.intrinsics,
        **recipe.jpeg.changed(),
        "depth": [camera.name for camera in plan.format.depth],
        "depth_units": plan.format.depth_units,
        "upside_down": plan.format.upside_down,
    }
    return {key: value for key, value in entries.items() if value}


def _correction_entries(gathered: GatheredEpisodes, plan: BuildPlan) -> dict[str, Any]:
    """Return the edits, and the identities that the changed and the dropped episodes were recorded with, if any."""
    spool = gathered.context.spool
    changed = [episode.identity(spool) for episode in plan.episodes.values() if episode.original]
    entries = {
        "edits": [edit.record() for edit in gathered.edits],
        "trim_idle": gathered.context.recipe.trim_idle,
        "originals": encode_originals(changed + gathered.dropped),
    }
    return {key: value for key, value in entries.items() if value}


def _make_provenance(gathered: GatheredEpisodes, destination: Destination, plan: BuildPlan, flags: Flags) -> Provenance:
    first = gathered.context
    locations = [context.location for context in gathered.contexts]
    single_location = locations[0] if len(locations) == 1 else ""
    source_version = first.source.version if isinstance(first.source, StoredSource) else None
    has_recorded_size = False
    if single_location and source_version:
        has_recorded_size = keeps_recorded_size(source_version, plan.format.cameras + plan.format.depth)
    colour_keys = [camera.key for camera in first.description.cameras if camera.has_files and camera.is_colour]
    if "stats_from" in flags:  # it may have been given as a tag, which can move
        flags = flags | {"stats_from": str(destination.stats_version)}
    return Provenance(
        created=datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
        host=platform.node(),
        libraries=_library_versions(),
        source=single_location,
        stats_from=str(destination.stats_version) if destination.stats_version else None,
        preset=first.schema.preset or first.description.preset,
        skipped={str(number): str(fault) for number, fault in sorted(plan.faults.items())},
        unused_cameras=[key for key in colour_keys if key not in first.schema.camera_keys],
        has_recorded_size=has_recorded_size,
        origins=gathered.origins.spans,
        robot_types=_robot_types(gathered, destination.base),
        flags={"source": single_location or locations, **flags},
        like=flags_for_like(flags, destination.base, source_version),
    )


def _library_versions() -> dict[str, str]:
    """Return the installed versions of the libraries that can change the stored bytes."""
    versions = {}
    for name in ("roboshard", "av", "numpy", "numcodecs", "simplejpeg"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _robot_types(gathered: GatheredEpisodes, base: Version | None) -> list[str]:
    """List the robots that the recordings name, including the recordings behind the base and any source version."""
    versions = [base] if base else []
    versions += [context.source.version for context in gathered.contexts if isinstance(context.source, StoredSource)]
    names = []
    for version in versions:
        names += Store(version.storage).provenance(version.id).robot_types
    names += [context.description.robot_type for context in gathered.contexts]
    return [name for name in dict.fromkeys(names) if name]
