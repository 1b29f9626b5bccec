"""A build's last stage: the tables, the manifest that names them, and the tag."""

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
from roboshard.pipeline.asking import for_a_recording
from roboshard.pipeline.destination import Destination
from roboshard.pipeline.gather.episodes import Gathered
from roboshard.pipeline.plan.planner import Plan
from roboshard.pipeline.presets.poses import POSES
from roboshard.pipeline.recipe import Recipe
from roboshard.pipeline.schema import Schema
from roboshard.pipeline.sources import Description
from roboshard.pipeline.sources.base import TRACKS
from roboshard.pipeline.sources.stored import StoredSource
from roboshard.pipeline.write.sharding import Written, index_rows
from roboshard.store import Store
from roboshard.store.identity import encode_originals
from roboshard.store.lineage import keeps_recorded_size
from roboshard.store.marks import Marks
from roboshard.store.objects import write_object, write_table
from roboshard.store.provenance import Provenance
from roboshard.store.recipes import Flags
from roboshard.store.storage import Storage
from roboshard.store.version import Version


def finalize(gathered: Gathered, destination: Destination, written: Written, flags: Flags) -> str:
    """Publish the version, and return its id. `flags` are those that the build was given."""
    data = destination.manifest(partial(_write_tables, gathered, written)).to_bytes()
    parse_manifest(data, "What this source describes")  # never publish what a reader would refuse
    marks = Marks.load(destination.storage)  # someone may have been marking
    destination.check_marks(gathered.context, written.plan, marks)
    id = destination.store.publish(data, _provenance(gathered, destination, written.plan, flags), destination.lease())
    destination.move_tag(id)
    return id


def _provenance(gathered: Gathered, destination: Destination, plan: Plan, flags: Flags) -> Provenance:
    libraries = {}
    for name in ("roboshard", "av", "numpy", "numcodecs", "simplejpeg"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            libraries[name] = metadata.version(name)
    context, base = gathered.context, destination.base
    locations = [each.location for each in gathered.contexts]
    versions = [each.source.version for each in gathered.contexts if isinstance(each.source, StoredSource)]
    parent = context.source.version if isinstance(context.source, StoredSource) else None
    colour_cameras = (camera.key for camera in context.description.cameras if camera.has_files and camera.is_colour)
    stored = plan.format.cameras + plan.format.depth
    source = locations[0] if len(locations) == 1 else ""
    if "stats_from" in flags:  # by its id, since a tag moves
        flags = flags | {"stats_from": str(destination.pinned)}
    return Provenance(
        created=datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
        host=platform.node(),
        libraries=libraries,
        source=source,
        stats_from=str(destination.pinned) if destination.pinned else None,
        preset=context.schema.preset or context.description.preset,
        skipped={str(number): str(fault) for number, fault in sorted(plan.faults.items())},
        unused_cameras=[key for key in colour_cameras if key not in context.schema.keys],
        has_recorded_size=bool(source and parent and keeps_recorded_size(parent, stored)),
        origins=gathered.origins.spans,
        robot_types=_robot_types(gathered, [base, *versions] if base else versions),
        flags={"source": source or locations, **flags},
        like=for_a_recording(flags, base or parent, is_source=parent is not None),
    )


def _robot_types(gathered: Gathered, earlier: list[Version]) -> list[str]:
    inherited = [name for version in earlier for name in Store(version.storage).provenance(version.id).robot_types]
    own = [context.description.robot_type for context in gathered.contexts]
    return list(dict.fromkeys(filter(None, inherited + own)))


def _source_format(gathered: Gathered) -> str:
    """It ends in "shards" if any source is a version, whose pictures may have been resized before."""
    formats = dict.fromkeys(context.description.format for context in gathered.contexts)
    return " + ".join(sorted(formats, key=lambda name: name.endswith(" shards")))


def _write_tables(gathered: Gathered, written: Written, storage: Storage) -> Manifest:
    context = gathered.context
    description, schema, recipe, spool = context.description, context.schema, context.recipe, context.spool
    plan, made = written.plan, written.frames
    episodes = list(plan.episodes.values())
    samples = plan.samples
    texts = plan.instructions()
    numbering = {text: number for number, text in enumerate(texts)}

    def track(name: str) -> Table:
        dtype = np.result_type(*{episode.tracks[name].dtype for episode in episodes})
        shape = (samples, *episodes[0].tracks[name].shape[1:])
        return write_table(storage, dtype, shape, (spool.fetch(episode.tracks[name]) for episode in episodes))

    said = (np.array([numbering[text] for text in e.texts])[spool.fetch(e.tracks["instruction"])] for e in episodes)
    format = plan.format
    rows = index_rows(plan, made, spool, len(format.fields)) if made else _bare_rows(plan)
    layers = {kind: write_layer(storage) for kind, write_layer in written.layers.items()}
    return Manifest(
        format=FORMAT if format.depth or any(layer.frame_step > 1 for layer in layers.values()) else 1,
        source_format=_source_format(gathered),
        fps=schema.fps,
        recipe=_recorded(recipe, schema, plan)
        | _only_if_used(recipe, description, plan)
        | _corrections(gathered, plan),
        cameras=format.cameras,
        codec=format.codec,
        resize=format.resize,
        chunk=format.chunk,
        state=format.state,
        action=format.action,
        forced_splits=plan.forced_splits,
        exclusions=tuple(Exclusion(number, fault.reason) for number, fault in sorted(plan.faults.items())),
        shards=tuple(entry.shard for entry in made),
        index=write_table(storage, index_dtype(len(format.fields)), (samples,), rows),
        episodes=write_table(storage, EPISODE, (len(episodes),), [_episode_rows(plan)]),
        tracks={name: track(name) for name in gathered.dimensions}
        | {"instruction": write_table(storage, np.dtype("<u4"), (samples,), said)},
        instructions=write_object(storage, [canonical_json(texts)], "json"),
        layers=layers,
        depth=format.depth,
    )


def _recorded(recipe: Recipe, schema: Schema, plan: Plan) -> dict[str, Any]:
    """The settings that shape the data, with defaults spelled out. Where and how the build ran is not among them."""
    spans = {key: getattr(recipe, key) for key in ("episodes", "exclude", "val_episodes")}
    return {
        **{key: getattr(recipe, key) for key in ("image_size", "resize", "codec", "chunk", "shard_mb")},
        "val_ratio": recipe.ratio,
        **{key: value and str(value) for key, value in spans.items()},
        "allow_missing_video": schema.allow_missing_video,
        "bgr": schema.bgr,
        "cameras": list(schema.cameras),
        "state": schema.vectors["state"],
        "action": schema.vectors["action"],
        "extra": [name for name in schema.vectors if name not in (*TRACKS, POSES)],
        "instruction": schema.instruction,
        "normalize": plan.format.action.method,
        "transforms": [transform.record() for transform in schema.transforms],
    }


def _only_if_used(recipe: Recipe, description: Description, plan: Plan) -> dict[str, Any]:
    """Records that the ids of other recipes do not depend on."""
    columns = {name.partition("[")[0] for name in plan.format.action.names}
    inherited = [taken for taken in description.taken if taken.get("into") in columns]
    records = {"inherited": inherited, "intrinsics": recipe.intrinsics, **recipe.jpeg.changed()}
    records |= {"depth": [camera.name for camera in plan.format.depth], "depth_units": plan.format.depth_units}
    records["upside_down"] = plan.format.upside_down
    return {key: value for key, value in records.items() if value}


def _corrections(gathered: Gathered, plan: Plan) -> dict[str, Any]:
    """Likewise absent from a recipe that has none."""
    spool = gathered.context.spool
    changed = [episode.identity(spool) for episode in plan.episodes.values() if episode.original]
    records = {
        "edits": [edit.record() for edit in gathered.edits],
        "trim_idle": gathered.context.recipe.trim_idle,
        "originals": encode_originals(changed + gathered.dropped),
    }
    return {key: value for key, value in records.items() if value}


def _episode_rows(plan: Plan) -> Array:
    splits = {number: SPLITS.index(split) for number, split in plan.splits.items()}
    rows = np.array(
        [(number, 0, e.length, e.first_frame, splits[number], e.source.uid) for number, e in plan.episodes.items()],
        EPISODE,
    )
    rows["start"] = np.cumsum(rows["length"]) - rows["length"]
    return rows


def _bare_rows(plan: Plan) -> Iterator[Array]:
    """The index of a version that has a layer alone: episodes and frames, and no ranges."""
    for row, episode in enumerate(plan.episodes.values()):
        rows = np.zeros(episode.length, index_dtype(0))
        rows["episode"], rows["frame"] = row, episode.first_frame + np.arange(episode.length)
        yield rows
