"""A build from start to finish."""

import contextlib
import logging
import os
import platform
import tempfile
from datetime import UTC, datetime
from functools import partial
from importlib import metadata
from typing import Any, Literal, overload

from pipeline.config import read_recipe
from pipeline.outcome import Built, Estimate
from pipeline.recipe import Recipe
from roboshard import settings
from roboshard.errors import ConfigError
from roboshard.progress import format_bytes
from roboshard.storage import LocalStorage
from roboshard.store import Store, open_version

Location = str | os.PathLike[str] | None

_log = logging.getLogger("roboshard")


@overload
def build(source: Location = None, store: Location = None, *, dry_run: Literal[True], **options: Any) -> Estimate: ...
@overload
def build(source: Location = None, store: Location = None, **options: Any) -> Built: ...
def build(
    source: Location = None, store: Location = None, *, config: Location = None, progress: bool = True, **options: Any
) -> Built | Estimate:
    """Turn the dataset at `source` into a version in `store`.

    `options` are the flags of `roboshard build`, with underscores: `image_size=(180, 320)`, `cameras=["wrist"]`,
    `episodes="0:10"`. They override the YAML file `config`. Running an interrupted build again finishes it.
    """
    given = read_recipe(config) if config else {}
    for key, value in {"source": source, "store": store, **options}.items():
        if value is not None or key not in given:
            given[key] = value
    places = {key: given.pop(key) for key in ("source", "store")}
    recipe = Recipe.parse(given)
    if missing := [key.upper() for key, value in places.items() if value is None]:
        raise ConfigError(f"Give a {' and a '.join(missing)}, as arguments or as keys of the --config file.")
    return _build(settings.text("SOURCE", places["source"]), settings.text("STORE", places["store"]), recipe, progress)


def _build(source_location: str, store_location: str, recipe: Recipe, shown: bool) -> Built | Estimate:
    # Imported here, so that `roboshard --help` works without the pipeline extra.
    from pipeline.estimate import check_room, estimate
    from pipeline.executors import open_executor
    from pipeline.plan import make_plan
    from pipeline.publish import write_objects
    from pipeline.schema import resolve
    from pipeline.sharding import Sharder
    from pipeline.sources import open_source
    from pipeline.spool import Spool
    from pipeline.survey import survey

    store = Store(store_location)
    storage = store.storage
    pinned = open_version(recipe.stats_from) if recipe.stats_from else None
    with contextlib.ExitStack() as stack:
        if isinstance(storage, LocalStorage) and not recipe.dry_run:
            storage.sweep()
            stack.callback(storage.sweep)
        executor = stack.enter_context(open_executor(recipe.workers, recipe.ray))
        source = open_source(source_location)
        description = source.describe()
        schema = resolve(recipe, description)
        executor.check_access(source.storage, None if recipe.dry_run else storage)
        spool = Spool(stack.enter_context(tempfile.TemporaryFile() if recipe.dry_run else storage.scratch()))
        episodes, faults = survey(source, schema, recipe, executor, spool, shown)
        plan = make_plan(
            source, description, schema, recipe, pinned.manifest if pinned else None, episodes, faults, spool
        )
        if recipe.dry_run:
            return estimate(source, plan, executor.slots)
        sharder = Sharder(source, storage, executor, spool, recipe.on_bad_episode == "skip", shown)
        plan, made = sharder.run(plan, partial(check_room, source, storage, plan))
        manifest = write_objects(storage, description, schema, recipe, plan, made, spool)

    skipped = {number: str(fault) for number, fault in sorted(plan.faults.items())}
    for number, fault in skipped.items():
        _log.warning("Skipped episode %d: %s.", number, fault)
    provenance = _provenance() | {"source": source.storage.location, "stats_from": pinned and str(pinned)}
    id = store.publish(manifest, provenance | {"preset": recipe.preset, "skipped": skipped}, recipe.tag)
    samples, size = sum(shard.samples for shard in manifest.shards), sum(shard.size for shard in manifest.shards)
    reused = sum(entry.reused for entry in made)
    counts = f"{samples:,} samples from {len(plan.episodes):,} episodes, {format_bytes(size)}"
    _log.info("%s: %d shards written, %d reused.", counts, len(made) - reused, reused)
    store_name = store_location.rstrip("/")
    return Built(store_name, id, len(plan.episodes), samples, size, len(made) - reused, reused, tuple(skipped))


def _provenance() -> dict[str, Any]:
    libraries = {}
    for name in ("roboshard", "av", "numpy", "numcodecs", "simplejpeg"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            libraries[name] = metadata.version(name)
    created = datetime.now(UTC).isoformat(timespec="milliseconds")
    return {"format": 1, "created": created, "host": platform.node(), "libraries": libraries}
