"""A build from start to finish: scan, plan, write, finalize."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, overload

from roboshard.cli.progress import Reporting, format_bytes
from roboshard.config import settings
from roboshard.disk import temporary_file
from roboshard.errors import ConfigError
from roboshard.pipeline import inventory
from roboshard.pipeline.appending import Append
from roboshard.pipeline.context import Context
from roboshard.pipeline.destination import Destination, leaked, refuse_leak
from roboshard.pipeline.executors import Executor, open_executor
from roboshard.pipeline.executors.base import attempt
from roboshard.pipeline.faults import SkimmedFaults
from roboshard.pipeline.finalize import finalize
from roboshard.pipeline.outcome import Built, Estimate
from roboshard.pipeline.plan.planner import Plan, make_plan
from roboshard.pipeline.recipe import Recipe
from roboshard.pipeline.scan import scan
from roboshard.pipeline.schema import resolve
from roboshard.pipeline.sources import Source, SourceOptions, open_source
from roboshard.pipeline.sources.stored import StoredSource
from roboshard.pipeline.spool import Spool
from roboshard.pipeline.write.estimate import estimate
from roboshard.pipeline.write.sharding import Sharder, Written
from roboshard.store import LATEST, Store, load_version, scans
from roboshard.store.episode_ranges import Ranges
from roboshard.store.marks import Marks
from roboshard.yaml_file import read_flags

if TYPE_CHECKING:
    from roboshard.pipeline.latents.layer import LayerBuilder

Location = str | os.PathLike[str] | None

_log = logging.getLogger("roboshard")


@overload
def build(source: Location = None, store: Location = None, *, dry_run: Literal[True], **options: Any) -> Estimate: ...
@overload
def build(source: Location = None, store: Location = None, **options: Any) -> Built: ...
def build(
    source: Location = None,
    store: Location = None,
    *,
    config: Location = None,
    progress: Reporting = True,
    **options: Any,
) -> Built | Estimate:
    """Turn a dataset into a version in a store. Running an interrupted build again finishes it.

    Args:
        source: The dataset's folder or URL, or a version as STORE@ID.
        store: The folder or URL to write to.
        config: A YAML file with any of the other arguments, which those that are given override.
        progress: Whether to show progress on standard error, or a function to call with (stage, done, total).
        **options: The flags of `roboshard build`, with underscores: `image_size=(180, 320)`, `episodes="0:10"`.

    Returns:
        The published version, or with `dry_run=True` an estimate of its size and time.
    """
    given = read_flags(config, ["source", "store", *settings.keys(Recipe)]) if config else {}
    for key, value in {"source": source, "store": store, **options}.items():
        if value is not None or key not in given:
            given[key] = value
    places = {key: given.pop(key) for key in ("source", "store")}
    recipe = Recipe.parse(given)
    if recipe.append_to:
        base = load_version(recipe.append_to)
        inherited = base.manifest.shape() | {"val_ratio": base.manifest.recipe.get("val_ratio")}
        recipe = _recipe_over(inherited, given | {"append_to": base})
    if missing := [key.upper() for key, value in places.items() if value is None]:
        raise ConfigError(f"Give a {' and a '.join(missing)}, as arguments or as keys of the --config file.")
    source, store = (settings.text(key.upper(), value) for key, value in places.items())
    Store.to_write(store)  # refuses a wrong one before a large source is listed

    with open_executor(recipe.workers, recipe.ray) as executor:  # first, so that workers start during the listing
        opened = attempt(partial(open_source, source), SourceOptions.of(recipe))
        if isinstance(opened, StoredSource) and not recipe.append_to:
            opened = StoredSource(opened.version, keep_splits=recipe.val_ratio is None)
            recipe = _recipe_over(opened.recipe(), given)
        recipe.check_codec()
        return run_build(opened, store, recipe, executor, progress)


def run_build(source: Source, store: str, recipe: Recipe, executor: Executor, progress: Reporting) -> Built | Estimate:
    """The stages of a build, for a source that is open and a recipe that is complete."""
    with (
        _open_destination(Store.to_write(store), source, recipe) as destination,
        _open_context(source, destination, recipe, executor, progress) as context,
    ):
        layer = _open_layer(context)
        _check_access(context, destination)
        inventory.warn_of_pictures(context.inventory)

        while True:
            try:
                return _run_stages(context, destination, layer, store)
            except SkimmedFaults as faults:
                _log.info("Planning again, since episodes %s cannot be read.", Ranges.of(faults.episodes))
                context = replace(context, read_whole=faults.episodes.union(context.read_whole or ()))


def _run_stages(
    context: Context, destination: Destination, layer: "LayerBuilder | None", store: str
) -> Built | Estimate:
    found = scan(context)
    context = found.context
    inventory.summarize(context.inventory, context.schema)

    plan = make_plan(context, found.kept, found.faults, destination.pinned)
    _check_plan(context, destination, plan, layer)
    if context.recipe.dry_run:
        return _estimate(context, plan, layer)
    _check_marks(context, destination, plan)

    written = _write(context, destination, plan, layer)

    id = finalize(context, destination, written)
    # What was saved of the source holds its neighbours too, and an episode that is left out must leave no trace.
    is_whole = len(written.plan.episodes) == found.listed
    scans.keep_only(destination.storage, found.saved if is_whole else ())
    return _report(store, id, written)


def _recipe_over(inherited: dict[str, Any], given: Mapping[str, Any]) -> Recipe:
    if given.get("codec") and Recipe.parse({"codec": given["codec"]}).codec != "jpeg":
        inherited = {key: value for key, value in inherited.items() if not key.startswith("jpeg_")}
    return Recipe.parse(inherited | {key: value for key, value in given.items() if value is not None})


def _open_destination(store: Store, source: Source, recipe: Recipe) -> Destination:
    if recipe.append_to:
        return Append(store, recipe.tag or LATEST, load_version(recipe.append_to))
    # A part or another size of a store's own version does not take `latest` from it.
    is_own = isinstance(source, StoredSource) and source.storage.location == store.storage.location
    tag = recipe.tag or (None if is_own else LATEST)
    return Destination(store, tag, load_version(recipe.stats_from) if recipe.stats_from else None)


@contextlib.contextmanager
def _open_context(
    source: Source, destination: Destination, recipe: Recipe, executor: Executor, progress: Reporting
) -> Iterator[Context]:
    description = source.describe()
    recipe = destination.choose_columns(recipe, description)
    schema = resolve(recipe, description)
    if not recipe.dry_run:
        destination.storage.sweep()  # before the spool needs room
    with temporary_file() if recipe.dry_run else destination.storage.scratch() as file:
        saved_in = None if recipe.dry_run else destination.storage
        yield Context(source, description, recipe, schema, executor, Spool(file), progress, saved_in, frozenset())


def _open_layer(context: Context) -> "LayerBuilder | None":
    if not context.recipe.latents:
        return None
    from roboshard.pipeline.latents.layer import LayerBuilder  # torch takes seconds to import

    return LayerBuilder.open(context.recipe, context.schema)


def _check_access(context: Context, destination: Destination) -> None:
    """Ray's nodes show that they see the store by finding the lease in it."""
    is_written_by_ray = context.recipe.ray and not context.recipe.dry_run
    context.executor.check_access(context.source.storage, destination.lease() if is_written_by_ray else None)


def _check_plan(context: Context, destination: Destination, plan: Plan, layer: "LayerBuilder | None") -> None:
    destination.check_plan(context, plan)
    layer_cameras = layer.plan(plan).format.cameras if layer else ()
    if isinstance(context.source, StoredSource):
        context.source.check_resize([*plan.format.cameras, *plan.format.depth, *layer_cameras], context.recipe.resize)
        if context.source.version.manifest.layers and not layer:
            _log.warning("The latents of %s are not carried over. --latents encodes them anew.", context.source.version)


def _check_marks(context: Context, destination: Destination, plan: Plan) -> None:
    destination.check_marks(context, plan, Marks.load(destination.storage, migrate=True))
    if isinstance(context.source, StoredSource):
        refuse_leak(leaked(context, plan, Marks.load(context.source.storage)), context.source.storage)


def _estimate(context: Context, plan: Plan, layer: "LayerBuilder | None") -> Estimate:
    frames = replace(estimate(context.source, plan, context.executor.slots), inventory=context.inventory)
    if not layer:
        return frames
    layer_plan = layer.plan(plan)
    return replace(frames, layer_bytes=layer.bytes(layer_plan, layer_plan.shards))


def _write(context: Context, destination: Destination, plan: Plan, layer: "LayerBuilder | None") -> Written:
    destination.begin()
    sharder = Sharder(
        context.source,
        destination.storage,
        context.executor,
        context.spool,
        skip_bad=context.recipe.on_bad_episode == "skip",
        progress=context.progress,
        measured=destination.pinned is None,
    )
    frames = sharder.write_frames(plan)
    return layer.write(sharder, frames) if layer else frames


def _report(store: str, id: str, written: Written) -> Built:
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
    )
    for number in built.skipped:
        _log.warning("Skipped episode %d: %s.", number, plan.faults[number])
    counts = f"{built.samples:,} samples from {built.episodes:,} episodes, {format_bytes(built.bytes)}"
    _log.info("%s: %d shards written, %d reused.", counts, built.shards_written, built.shards_reused)
    return built
