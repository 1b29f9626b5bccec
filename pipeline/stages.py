"""Running the stages of a build, in order:

1. gather: read and check the numbers of every source's episodes, merge them, and apply the edits;
2. plan: choose the splits, measure the statistics, and assign the steps to shards;
3. write: decode the pictures and write the shards, and then any layer of latents;
4. finalize: write the tables, publish the version and move its tag.

A dry run stops after the plan. `build.py` has the public function, which parses the settings and calls this module.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from roboshard.cli.progress import Reporting, format_bytes
from roboshard.disk import temporary_file
from roboshard.errors import ConfigError, SourceError
from roboshard.pipeline import inventory
from roboshard.pipeline.append import Append
from roboshard.pipeline.cameras import is_called
from roboshard.pipeline.context import Context
from roboshard.pipeline.destination import Destination, leaked_episodes, refuse_leak
from roboshard.pipeline.executors import Executor, open_executor
from roboshard.pipeline.executors.base import attempt
from roboshard.pipeline.faults import SkimmedEpisodesAreBad
from roboshard.pipeline.finalize import finalize
from roboshard.pipeline.gather.episodes import GatheredEpisodes, gather
from roboshard.pipeline.gather.matching import align_with_first
from roboshard.pipeline.outcome import Built, Estimate
from roboshard.pipeline.plan.planner import BuildPlan, make_plan
from roboshard.pipeline.recipe import Recipe
from roboshard.pipeline.request import BuildRequest, flags_to_record, merge_flags
from roboshard.pipeline.schema import resolve_schema
from roboshard.pipeline.sources import CameraInfo, Source, SourceOptions, open_source
from roboshard.pipeline.sources.stored import StoredSource
from roboshard.pipeline.spool import Spool
from roboshard.pipeline.write.estimate import estimate_build
from roboshard.pipeline.write.sharding import Sharder, Written
from roboshard.store import LATEST, Store, load_version, scans
from roboshard.store.episode_ranges import Ranges
from roboshard.store.marks import Marks
from roboshard.store.recipes import Flags

if TYPE_CHECKING:
    from roboshard.pipeline.latents.layer import LayerBuilder

_log = logging.getLogger("roboshard")


def run_request(request: BuildRequest, progress: Reporting) -> Built | Estimate:
    """Start the workers, open the request's sources, and build them."""
    recipe = request.recipe
    is_merge = len(request.sources) > 1
    log_filter = _log_each_message_once() if is_merge else contextlib.nullcontext()
    # The executor is opened first, so that its workers start up while the sources are opened.
    with open_executor(recipe.workers, recipe.ray) as executor, log_filter:
        sources = [_open_source(location, recipe, is_merge) for location in request.sources]
        if isinstance(sources[0], StoredSource) and not recipe.append_to:
            # A build from a version keeps that version's settings, but for those that are given.
            recipe = Recipe.parse(merge_flags(sources[0].recipe(), request.flags))
        recipe.check_codec()
        return run_build(sources, request.store, recipe, executor, progress, flags_to_record(recipe, request.flags))


def run_build(
    sources: Sequence[Source], store: str, recipe: Recipe, executor: Executor, progress: Reporting, flags: Flags
) -> Built | Estimate:
    """Build a version from sources that are open.

    Args:
        sources: The datasets to read, in the order in which they are merged.
        store: The folder or URL to write to.
        recipe: The complete settings, including any that come from a version.
        executor: Runs the tasks.
        progress: Whether to show progress, or a function that receives it.
        flags: The settings to record beside the version. They have no effect on the build.
    """
    with (
        _open_destination(Store.to_write(store), sources, recipe) as destination,
        _open_contexts(sources, destination, recipe, executor, progress) as contexts,
    ):
        layer = _open_layer_builder(contexts, destination)
        # Ray's nodes show that they can see the store by finding the lease in it.
        lease = destination.lease() if recipe.ray and not recipe.dry_run else None
        executor.check_access([source.storage for source in sources], lease)
        never_skim: frozenset[int] = frozenset()
        while True:
            try:
                return _run_stages(contexts, destination, layer, store, flags)
            except SkimmedEpisodesAreBad as error:
                # These episodes were scanned without their checksums. The stages run again, and read them whole.
                _log.info("Planning again, since episodes %s cannot be read.", Ranges.of(error.episodes))
                never_skim |= error.episodes
                contexts = [replace(context, never_skim=never_skim) for context in contexts]


def _run_stages(
    contexts: list[Context], destination: Destination, layer: "LayerBuilder | None", store: str, flags: Flags
) -> Built | Estimate:
    is_dry_run = contexts[0].recipe.dry_run
    size_before = 0 if is_dry_run else destination.store.size()

    gathered = gather(contexts, destination.base, destination.stats_version)
    if not gathered.episodes:
        return _result_of_empty_append(gathered, destination, store)
    for context in gathered.contexts:
        inventory.log_summary(context.inventory, context.schema)

    plan = make_plan(gathered, destination.stats_version)
    destination.check_plan(gathered.context, plan)
    _check_source_versions(gathered, plan, layer)
    if is_dry_run:
        return _estimate(gathered.context, destination, plan, layer)
    _check_marks(gathered, destination, plan)

    written = _write_shards(gathered.context, destination, plan, layer)

    id = finalize(gathered, destination, written, flags)
    # The store caches the bytes that were scanned of a remote source. Those cover neighbouring episodes too, and data
    # that the user left out must leave no trace in the store. So the cache stays only if everything was built.
    has_everything = len(written.plan.episodes) == gathered.listed_count and not gathered.edits
    scans.keep_only(destination.storage, gathered.cache_keys if has_everything else ())
    return _report_built(store, id, written, growth=destination.store.size() - size_before)


@contextlib.contextmanager
def _log_each_message_once() -> Iterator[None]:
    """Drop repeated log messages. In a merge of many folders from one robot, each would give the same remarks."""
    logged = set()

    def is_new(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if message in logged:
            return False
        logged.add(message)
        return True

    _log.addFilter(is_new)
    try:
        yield
    finally:
        _log.removeFilter(is_new)


@contextlib.contextmanager
def _name_source_in_errors(location: str, is_merge: bool) -> Iterator[None]:
    """In a merge, put the source's location in front of an error's message, unless the message has it already."""
    try:
        yield
    except (ConfigError, SourceError) as error:
        if not is_merge or location in str(error):
            raise
        error_type = ConfigError if isinstance(error, ConfigError) else SourceError
        raise error_type(f"{location}: {error}") from None


def _open_source(location: str, recipe: Recipe, is_merge: bool) -> Source:
    with _name_source_in_errors(location, is_merge):
        source = attempt(partial(open_source, location), SourceOptions.of(recipe))
    if isinstance(source, StoredSource) and not recipe.append_to:
        return StoredSource(source.version, keep_splits=recipe.val_ratio is None)
    return source


def _open_destination(store: Store, sources: Sequence[Source], recipe: Recipe) -> Destination:
    if recipe.append_to:
        return Append(store, recipe.tag or LATEST, load_version(recipe.append_to))
    # A subset or a resized copy of the store's own versions must not take the tag `latest` away from them.
    is_from_same_store = all(
        isinstance(source, StoredSource) and source.storage.location == store.storage.location for source in sources
    )
    default_tag = None if is_from_same_store else LATEST
    stats_version = load_version(recipe.stats_from) if recipe.stats_from else None
    return Destination(store, recipe.tag or default_tag, stats_version)


@contextlib.contextmanager
def _open_contexts(
    sources: Sequence[Source], destination: Destination, recipe: Recipe, executor: Executor, progress: Reporting
) -> Iterator[list[Context]]:
    """Decide what is taken from each source, and open the spool, the temporary file that they share."""
    # Every source is checked before the spool is opened, so that a wrong setting leaves nothing in the store.
    resolved = []
    cameras: list[CameraInfo] = []
    for source in sources:
        description = source.describe()
        with _name_source_in_errors(source.storage.location, is_merge=len(sources) > 1):
            source_recipe = destination.adapt_recipe(recipe, description, source.storage.location)
            schema = resolve_schema(source_recipe, description)
        resolved.append((source, description, source_recipe, schema))
        cameras += description.cameras
    for name in recipe.rename_camera:
        if not any(is_called(camera, name) for camera in cameras):
            _log.warning("--rename-camera names %s, which no source has.", name)

    scan_cache = None if recipe.dry_run else destination.storage
    if not recipe.dry_run:
        destination.storage.sweep()  # deletes what killed builds left half written, before the spool needs the room
    spool_file = temporary_file() if recipe.dry_run else destination.storage.scratch()
    with spool_file as file:
        spool = Spool(file)
        contexts: list[Context] = []
        for source, description, source_recipe, schema in resolved:
            context = Context(
                source,
                description,
                source_recipe,
                schema,
                executor,
                spool,
                progress,
                scan_cache,
                never_skim=frozenset(),
            )
            contexts.append(align_with_first(context, contexts[0]) if contexts else context)
        for context in contexts:
            inventory.warn_about_unused_data(context.inventory)
        yield contexts


def _open_layer_builder(contexts: list[Context], destination: Destination) -> "LayerBuilder | None":
    """Return what encodes the latents, or None if the build has none."""
    if not contexts[0].recipe.latents:
        return None
    from roboshard.pipeline.latents.layer import LayerBuilder  # it imports torch, which takes seconds

    return LayerBuilder.open(contexts, destination.base)


def _check_source_versions(gathered: GatheredEpisodes, plan: BuildPlan, layer: "LayerBuilder | None") -> None:
    """Check that each source which is a version still has what the plan needs, since it may be cropped or cut."""
    recipe = gathered.context.recipe
    cameras = [*plan.format.cameras, *plan.format.depth]
    if layer:
        cameras += layer.plan(plan).format.cameras
    for context in gathered.contexts:
        source = context.source
        if not isinstance(source, StoredSource):
            continue
        # The plan knows cameras by their keys in the first source.
        source_keys = dict(zip(gathered.context.schema.camera_keys, context.schema.camera_keys, strict=True))
        source.check_resize([replace(camera, key=source_keys[camera.key]) for camera in cameras], recipe.resize)
        if context.description.has_poses and context.schema.pose_method == "measured":
            cuts_a_start = recipe.trim_idle or any(edit.start for edit in gathered.edits)
            source.check_poses(cuts_a_start, recipe.max_frames)
        if source.version.manifest.layers and not layer:
            _log.warning("The latents of %s are not carried over. --latents encodes them anew.", source.version)


def _check_marks(gathered: GatheredEpisodes, destination: Destination, plan: BuildPlan) -> None:
    """Refuse to train on an episode that is marked as held out, in the destination or in a source version's store."""
    destination.check_marks(gathered.context, plan, Marks.load(destination.storage, migrate=True))
    for context in gathered.contexts:
        if isinstance(context.source, StoredSource):
            storage = context.source.storage
            refuse_leak(leaked_episodes(context, plan, Marks.load(storage)), storage)


def _estimate(context: Context, destination: Destination, plan: BuildPlan, layer: "LayerBuilder | None") -> Estimate:
    estimate = estimate_build(plan, destination.storage, context.executor.slots)
    estimate = replace(estimate, inventory=context.inventory)
    if not layer:
        return estimate
    layer_plan = layer.plan(plan)
    layer_seconds = layer.seconds(layer_plan) / (context.recipe.gpus or 1)
    return replace(
        estimate,
        seconds=estimate.seconds + layer_seconds,
        layer_bytes=layer.bytes(layer_plan, layer_plan.shards),
        layer_seconds=layer_seconds,
    )


def _write_shards(context: Context, destination: Destination, plan: BuildPlan, layer: "LayerBuilder | None") -> Written:
    destination.begin()
    sharder = Sharder(
        destination.storage,
        context.executor,
        context.spool,
        skip_bad=context.recipe.on_bad_episode == "skip",
        progress=context.progress,
        measures_statistics=destination.stats_version is None,
    )
    written = sharder.write_frames(plan)
    return layer.write(sharder, written) if layer else written


def _result_of_empty_append(gathered: GatheredEpisodes, destination: Destination, store: str) -> Built | Estimate:
    assert destination.base
    _log.info("There is no new episode, so the version stays as it is.")
    if gathered.context.recipe.dry_run:
        return Estimate(episodes=0, samples=0, shards=0, bytes={}, seconds=0.0, workers=gathered.context.executor.slots)
    return Built(
        store=store.rstrip("/"),
        id=destination.base.id,
        episodes=0,
        samples=0,
        bytes=0,
        shards_written=0,
        shards_reused=0,
        skipped=tuple(sorted(gathered.faults)),
    )


def _report_built(store: str, id: str, written: Written, growth: int) -> Built:
    """Log what was built, and return it."""
    plan = written.plan
    shards = written.frames + written.latents
    reused_count = sum(entry.reused for entry in shards)
    built = Built(
        store=store.rstrip("/"),
        id=id,
        episodes=len(plan.episodes),
        samples=plan.samples,
        bytes=sum(entry.shard.size for entry in shards),
        shards_written=len(shards) - reused_count,
        shards_reused=reused_count,
        skipped=tuple(sorted(plan.faults)),
        growth=max(growth, 0),
    )
    for number in built.skipped:
        _log.warning("Skipped episode %d%s: %s.", number, plan.origins.parenthesis(number), plan.faults[number])
    counts = f"{built.samples:,} samples from {built.episodes:,} episodes, {format_bytes(built.bytes)}"
    _log.info("%s: %d shards written, %d reused.", counts, built.shards_written, built.shards_reused)
    _log.info("With its tables, the store grew by %s.", format_bytes(built.growth))
    return built
