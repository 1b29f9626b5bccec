"""Finds the built version of each dataset in a training YAML, for `build_dataloader`, and refuses one that is stale.

The YAML names a dataset by its source folder, `dir`. `roboshard build --config` builds that into a store under
`data.shard_root`. If the YAML or the source has changed since, training would silently use the old data.
"""

import re
from datetime import datetime

from roboshard.config.training import DatasetEntry, TrainingConfig
from roboshard.errors import ConfigError, DamagedError, StoreError
from roboshard.store import Store, lineage, load_version
from roboshard.store.fingerprint import fingerprint, sampled
from roboshard.store.provenance import Provenance
from roboshard.store.version import Version

_REBUILD = "Run `roboshard build --config FILE` with this configuration."


def open_configured_version(config: TrainingConfig, entry: DatasetEntry) -> Version:
    """Open the version that one entry of `data.datasets` stands for. A `dir` that is itself a store is not checked.

    Raises:
        StoreError: The dataset has not been built.
        ConfigError: It was built with other settings, or from other data.
    """
    if entry.is_store:
        return load_version(entry.dir)
    store = config.store(entry)
    try:
        version = load_version(store)
    except DamagedError:  # a kind of StoreError, whose own message says what to do
        raise
    except StoreError:
        raise StoreError(f"The dataset {entry.name!r} has not been built into {store}. {_REBUILD}") from None

    provenance = Store(version.storage.location).provenance(version.id)
    changed_keys = _changed_keys(config, entry, version, provenance)
    if changed_keys:
        raise ConfigError(f"The dataset {entry.name!r} was built with another {' and '.join(changed_keys)}. {_REBUILD}")
    if not _is_source_unchanged(config, entry, provenance):
        raise ConfigError(f"{entry.dir} does not hold the data that {version} was built from. {_REBUILD}")
    return version


def _changed_keys(config: TrainingConfig, entry: DatasetEntry, version: Version, provenance: Provenance) -> list[str]:
    """List the YAML's keys whose present values the version does not satisfy."""
    manifest = version.manifest
    changed = []
    if not _has_requested_cameras(entry, version, provenance):
        changed.append("camera_keys")
    if manifest.recipe["val_ratio"] != config.data.val_ratio:
        changed.append("val_ratio")
    if any((camera.height, camera.width) != config.data.image_size for camera in manifest.cameras):
        changed.append("image_size")
    if manifest.recipe["allow_missing_video"] and not config.data.dummy_image_on_missing_video:
        changed.append("dummy_image_on_missing_video")
    return changed


def _has_requested_cameras(entry: DatasetEntry, version: Version, provenance: Provenance) -> bool:
    """Whether the version has the cameras in `camera_keys`, or if that is unset, a build's default cameras."""
    if entry.camera_keys is not None:
        built_names = {name for camera in version.manifest.cameras for name in (camera.name, camera.key)}
        return built_names.issuperset(entry.camera_keys)
    if not provenance.unused_cameras:
        return True
    if provenance.default_cameras is not None:  # only `build --config` records this
        return provenance.default_cameras
    # The default is all cameras, unless the build used a preset for the dataset, which leaves some out.
    return bool(provenance.preset or lineage.taken(version))


def _is_source_unchanged(config: TrainingConfig, entry: DatasetEntry, provenance: Provenance) -> bool:
    """Whether `dir` holds what the version was built from. A `dir` that this machine cannot see is taken on trust."""
    if entry.dir.startswith("hf://") and provenance.source.startswith("hf://"):
        return _without_revision(entry.dir).rstrip("/") == _without_revision(provenance.source)
    source = config.source(entry)
    if not source:
        return True
    storage, files = source
    if provenance.fingerprints:
        return fingerprint(storage, files) in provenance.fingerprints

    # Only `build --config` takes a fingerprint. After any other build, it must be the same folder, unmodified since.
    if not provenance.created or not storage.is_at(provenance.source):
        return False
    last_modified = storage.last_change([file.path for file in sampled(files)])
    return last_modified <= datetime.fromisoformat(provenance.created).timestamp()


def _without_revision(hub_url: str) -> str:
    return re.sub("@[^/]*", "", hub_url)
