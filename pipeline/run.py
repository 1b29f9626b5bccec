"""A build from start to finish."""

import contextlib
import logging
import platform
import tempfile
from datetime import UTC, datetime
from functools import partial
from importlib import metadata
from typing import Any

from pipeline.estimate import check_room, estimate
from pipeline.executors import Executor
from pipeline.outcome import Built, Estimate
from pipeline.plan import make_plan
from pipeline.publish import write_objects
from pipeline.recipe import Recipe
from pipeline.schema import resolve
from pipeline.sharding import Sharder
from pipeline.sources import open_source
from pipeline.spool import Spool
from pipeline.survey import survey
from roboshard.progress import format_bytes
from roboshard.storage import LocalStorage
from roboshard.store import Store, open_version

_log = logging.getLogger("roboshard")


def run_build(
    source_location: str, store_location: str, recipe: Recipe, executor: Executor, shown: bool
) -> Built | Estimate:
    store = Store(store_location)
    storage = store.storage
    pinned = open_version(recipe.stats_from) if recipe.stats_from else None
    with contextlib.ExitStack() as stack:
        if isinstance(storage, LocalStorage) and not recipe.dry_run:
            storage.sweep()
            stack.callback(storage.sweep)
        source = open_source(source_location)
        description = source.describe()
        schema = resolve(recipe, description)
        executor.check_access(source.storage, None if recipe.dry_run else storage)
        spool = Spool(stack.enter_context((tempfile.TemporaryFile if recipe.dry_run else storage.scratch)()))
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
