"""A build from start to finish: gather, plan, write, finalize."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, overload

from roboshard.cli.progress import Reporting, format_bytes
from roboshard.disk import temporary_file
from roboshard.errors import ConfigError, SourceError
from roboshard.pipeline import inventory
from roboshard.pipeline.appending import Append
from roboshard.pipeline.asking import Request, as_flags, over
from roboshard.pipeline.cameras import is_called
from roboshard.pipeline.context import Context
from roboshard.pipeline.destination import Destination, leaked, refuse_leak
from roboshard.pipeline.executors import Executor, open_executor
from roboshard.pipeline.executors.base import attempt
from roboshard.pipeline.faults import SkimmedFaults
from roboshard.pipeline.finalize import finalize
from roboshard.pipeline.gather.episodes import Gathered, gather
from roboshard.pipeline.gather.matching import aligned
from roboshard.pipeline.outcome import Built, Estimate
from roboshard.pipeline.plan.planner import Plan, make_plan
from roboshard.pipeline.recipe import Recipe
from roboshard.pipeline.schema import resolve
from roboshard.pipeline.sources import Source, SourceOptions, open_source
from roboshard.pipeline.sources.stored import StoredSource
from roboshard.pipeline.spool import Spool
from roboshard.pipeline.write.estimate import estimate
from roboshard.pipeline.write.sharding import Sharder, Written
from roboshard.store import LATEST, Store, load_version, scans
from roboshard.store.episode_ranges import Ranges
from roboshard.store.marks import Marks
from roboshard.store.recipes import Flags

if TYPE_CHECKING:
    from roboshard.pipeline.latents.layer import LayerBuilder

Location = str | os.PathLike[str] | None
Sources = Location | Sequence[str | os.PathLike[str]]

_log = logging.getLogger("roboshard")


@overload
def build(source: Sources = None, store: Location = None, *, dry_run: Literal[True], **options: Any) -> Estimate: ...
@overload
def build(source: Sources = None, store: Location = None, **options: Any) -> Built: ...
def build(
    source: Sources = None,
    store: Location = None,
    *,
    config: Location = None,
    progress: Reporting = True,
    **options: Any,
) -> Built | Estimate:
    """Turn datasets into a version in a store. Running an interrupted build again finishes it.

    Args:
        source: The dataset's folder or URL, or a version as STORE@ID. A list of them is merged, in that order.
        store: The folder or URL to write to.
        config: A YAML file with any of the other arguments, which those that are given override.
        progress: Whether to show progress on standard error, or a function to call with (stage, done, total).
        **options: The flags of `roboshard build`, with underscores: `image_size=(180, 320)`, `episodes="0:10"`.

    Returns:
        The published version, or with `dry_run=True` an estimate of its size and time.
    """
    request = Request.of(config, {"source": source, "store": store, **options})
    recipe = request.recipe
    # The executor is first, so that workers start during the listing.
    with open_executor(recipe.workers, recipe.ray) as executor, _merging(len(request.sources) > 1):
        sources = [_open_source(location, recipe, len(request.sources) > 1) for location in request.sources]
        if isinstance(sources[0], StoredSource) and not recipe.append_to:
            recipe = Recipe.parse(over(sources[0].recipe(), request.given))
        recipe.check_codec()
        return run_build(sources, request.store, recipe, executor, progress, as_flags(recipe, request.given))


def run_build(
    sources: Sequence[Source], store: str, recipe: Recipe, executor: Executor, progress: Reporting, flags: Flags
) -> Built | Estimate:
    """The stages of a build, for sources that are open and a recipe that is complete. `flags` are for the record."""
    with (
        _open_destination(Store.to_write(store), sources, recipe) as destination,
        _open_contexts(sources, destination, recipe, executor, progress) as contexts,
    ):
        layer = _open_layer(contexts, destination)
        _check_access(contexts, destination)
        while True:
            try:
                return _run_stages(contexts, destination, layer, store, flags)
            except SkimmedFaults as faults:
                _log.info("Planning again, since episodes %s cannot be read.", Ranges.of(faults.episodes))
                whole = faults.episodes.union(contexts[0].read_whole or ())
                contexts = [replace(context, read_whole=whole) for context in contexts]


def _run_stages(
    contexts: list[Context], destination: Destination, layer: "LayerBuilder | None", store: str, flags: Flags
) -> Built | Estimate:
    is_dry = contexts[0].recipe.dry_run
    size_before = 0 if is_dry else destination.store.size()

    gathered = gather(contexts, destination.base, destination.pinned)
    if not gathered.kept:
        return _nothing_new(gathered, destination, store)
    for context in gathered.contexts:
        inventory.summarize(context.inventory, context.schema)

    plan = make_plan(gathered, destination.pinned)
    _check_plan(gathered, destination, plan, layer)
    if is_dry:
        return _estimate(gathered.context, destination, plan, layer)
    _check_marks(gathered, destination, plan)

    written = _write(gathered.context, destination, plan, layer)

    id = finalize(gathered, destination, written, flags)
    # What was saved of a source holds its neighbours too, and an episode that is left out must leave no trace.
    is_whole = len(written.plan.episodes) == gathered.listed and not gathered.edits
    scans.keep_only(destination.storage, gathered.saved if is_whole else ())
    return _report(store, id, written, destination.store.size() - size_before)


@contextlib.contextmanager
def _merging(is_merge: bool) -> Iterator[None]:
    """A hundred folders of one robot would each give the same remarks."""
    said = set()

    def is_new(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        is_repeat = is_merge and message in said
        said.add(message)
        return not is_repeat

    _log.addFilter(is_new)
    try:
        yield
    finally:
        _log.removeFilter(is_new)


@contextlib.contextmanager
def _naming(location: str, is_merge: bool) -> Iterator[None]:
    """Among several sources, say which one an error is about."""
    try:
        yield
    except (ConfigError, SourceError) as error:
        if is_merge and location not in str(error):
            raise (ConfigError if isinstance(error, ConfigError) else SourceError)(f"{location}: {error}") from None
        raise


def _open_source(location: str, recipe: Recipe, is_merge: bool) -> Source:
    with _naming(location, is_merge):
        source = attempt(partial(open_source, location), SourceOptions.of(recipe))
    if isinstance(source, StoredSource) and not recipe.append_to:
        return StoredSource(source.version, keep_splits=recipe.val_ratio is None)
    return source


def _open_destination(store: Store, sources: Sequence[Source], recipe: Recipe) -> Destination:
    if recipe.append_to:
        return Append(store, recipe.tag or LATEST, load_version(recipe.append_to))
    # A part or another size of a store's own version does not take `latest` from it.
    is_own = all(isinstance(each, StoredSource) and each.storage.location == store.storage.location for each in sources)
    tag = recipe.tag or (None if is_own else LATEST)
    return Destination(store, tag, load_version(recipe.stats_from) if recipe.stats_from else None)


@contextlib.contextmanager
def _open_contexts(
    sources: Sequence[Source], destination: Destination, recipe: Recipe, executor: Executor, progress: Reporting
) -> Iterator[list[Context]]:
    """One for each source, with their cameras in the first one's order."""
    resolved = []
    for source in sources:
        description = source.describe()
        with _naming(source.storage.location, len(sources) > 1):
            own = destination.choose_columns(recipe, description, source.storage.location)
            resolved.append((source, description, own, resolve(own, description)))
    for name in recipe.rename_camera:
        if not any(is_called(camera, name) for _, description, _, _ in resolved for camera in description.cameras):
            _log.warning("--rename-camera names %s, which no source has.", name)
    if not recipe.dry_run:
        destination.storage.sweep()  # before the spool needs room
    with temporary_file() if recipe.dry_run else destination.storage.scratch() as file:
        spool = Spool(file)
        saved_in = None if recipe.dry_run else destination.storage
        first, *others = (Context(*own, executor, spool, progress, saved_in, frozenset()) for own in resolved)
        contexts = [first, *(aligned(context, first) for context in others)]
        for context in contexts:
            inventory.warn_of_pictures(context.inventory)
        yield contexts


def _open_layer(contexts: list[Context], destination: Destination) -> "LayerBuilder | None":
    if not contexts[0].recipe.latents:
        return None
    from roboshard.pipeline.latents.layer import LayerBuilder  # torch takes seconds to import

    return LayerBuilder.open(contexts, destination.base)


def _check_access(contexts: list[Context], destination: Destination) -> None:
    """Ray's nodes show that they see the store by finding the lease in it."""
    recipe, executor = contexts[0].recipe, contexts[0].executor
    lease = destination.lease() if recipe.ray and not recipe.dry_run else None
    executor.check_access([context.source.storage for context in contexts], lease)


def _versions(gathered: Gathered) -> Iterator[tuple[Context, StoredSource]]:
    return ((context, context.source) for context in gathered.contexts if isinstance(context.source, StoredSource))


def _check_plan(gathered: Gathered, destination: Destination, plan: Plan, layer: "LayerBuilder | None") -> None:
    destination.check_plan(gathered.context, plan)
    recipe = gathered.context.recipe
    cameras = [*plan.format.cameras, *plan.format.depth, *(layer.plan(plan).format.cameras if layer else ())]
    for context, source in _versions(gathered):
        keys = dict(zip(gathered.context.schema.keys, context.schema.keys, strict=True))
        source.check_resize([replace(camera, key=keys[camera.key]) for camera in cameras], recipe.resize)
        if context.description.has_poses and context.schema.pose_method == "measured":
            source.check_poses(recipe.trim_idle or any(edit.start for edit in gathered.edits), recipe.max_frames)
        if source.version.manifest.layers and not layer:
            _log.warning("The latents of %s are not carried over. --latents encodes them anew.", source.version)


def _check_marks(gathered: Gathered, destination: Destination, plan: Plan) -> None:
    destination.check_marks(gathered.context, plan, Marks.load(destination.storage, migrate=True))
    for context, source in _versions(gathered):
        refuse_leak(leaked(context, plan, Marks.load(source.storage)), source.storage)


def _estimate(context: Context, destination: Destination, plan: Plan, layer: "LayerBuilder | None") -> Estimate:
    frames = replace(estimate(plan, destination.storage, context.executor.slots), inventory=context.inventory)
    if not layer:
        return frames
    layer_plan = layer.plan(plan)
    seconds = layer.seconds(layer_plan) / (context.recipe.gpus or 1)
    size = layer.bytes(layer_plan, layer_plan.shards)
    return replace(frames, seconds=frames.seconds + seconds, layer_bytes=size, layer_seconds=seconds)


def _write(context: Context, destination: Destination, plan: Plan, layer: "LayerBuilder | None") -> Written:
    destination.begin()
    sharder = Sharder(
        destination.storage,
        context.executor,
        context.spool,
        skip_bad=context.recipe.on_bad_episode == "skip",
        progress=context.progress,
        measured=destination.pinned is None,
    )
    frames = sharder.write_frames(plan)
    return layer.write(sharder, frames) if layer else frames


def _nothing_new(gathered: Gathered, destination: Destination, store: str) -> Built | Estimate:
    assert destination.base
    _log.info("There is no new episode, so the version stays as it is.")
    if gathered.context.recipe.dry_run:
        return Estimate(0, 0, 0, {}, 0.0, gathered.context.executor.slots)
    return Built(store.rstrip("/"), destination.base.id, 0, 0, 0, 0, 0, tuple(sorted(gathered.faults)))


def _report(store: str, id: str, written: Written, growth: int) -> Built:
    plan = written.plan
    shards = written.frames + written.latents
    reused = sum(entry.reused for entry in shards)
    built = Built(
        store=store.rstrip("/"),
        id=id,
        episodes=len(plan.episodes),
        samples=plan.samples,
        bytes=sum(entry.shard.size for entry in shards),
        shards_written=len(shards) - reused,
        shards_reused=reused,
        skipped=tuple(sorted(plan.faults)),
        growth=max(growth, 0),
    )
    for number in built.skipped:
        _log.warning("Skipped episode %d%s: %s.", number, plan.origins.aside(number), plan.faults[number])
    counts = f"{built.samples:,} samples from {built.episodes:,} episodes, {format_bytes(built.bytes)}"
    _log.info("%s: %d shards written, %d reused.", counts, built.shards_written, built.shards_reused)
    _log.info("With its tables, the store grew by %s.", format_bytes(built.growth))
    return built
