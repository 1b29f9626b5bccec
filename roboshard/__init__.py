"""Turns robot episodes into shards of pre-decoded samples, loads those in batches, and trains policies on them.

`build` writes a dataset into a store (a folder or a bucket) as an immutable version. `ShardLoader` and `ShardDataset`
read a version, `fit` trains on it, and `Preprocessor` and `load_policy` bring the result to a robot.
"""

from typing import TYPE_CHECKING

from roboshard.errors import ConfigError, DamagedError, RoboshardError, SourceError, StorageError, StoreError
from roboshard.lazy import lazy_names

__all__ = [
    "Augment",
    "ConfigError",
    "DamagedError",
    "Policy",
    "Preprocessor",
    "RoboshardError",
    "ShardDataset",
    "ShardLoader",
    "SourceError",
    "StorageError",
    "StoreError",
    "build",
    "build_dataloader",
    "build_datasets",
    "fit",
    "load_policy",
    "open_version",
]

if TYPE_CHECKING:
    from roboshard.loaders import Augment, Preprocessor, ShardDataset, ShardLoader, build_dataloader
    from roboshard.pipeline import build, build_datasets
    from roboshard.store.description import open_version
    from roboshard.train import Policy, fit, load_policy
else:
    # Each name is imported on first use, so that a user of the loader need not install the pipeline's libraries.
    __getattr__ = lazy_names(
        __name__,
        {
            "Augment": ".loaders",
            "Policy": ".train",
            "Preprocessor": ".loaders",
            "ShardDataset": ".loaders",
            "ShardLoader": ".loaders",
            "build": ".pipeline",
            "build_dataloader": ".loaders",
            "build_datasets": ".pipeline",
            "fit": ".train",
            "load_policy": ".train",
            "open_version": ".store.description",
        },
    )
