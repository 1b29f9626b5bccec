"""Reads stores as shuffled batches."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from loaders.augment import Augment
    from loaders.config_loader import build_dataloader
    from loaders.dataset import ShardDataset
    from loaders.loader import ShardLoader
    from loaders.preprocessor import Preprocessor

__all__ = ["Augment", "Preprocessor", "ShardDataset", "ShardLoader", "build_dataloader"]

# Loaded on first use: a robot has only NumPy and Pillow for its Preprocessor.
_MODULES = {
    "Augment": "augment",
    "Preprocessor": "preprocessor",
    "ShardDataset": "dataset",
    "ShardLoader": "loader",
    "build_dataloader": "config_loader",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'loaders' has no attribute {name!r}")
    return getattr(import_module(f"loaders.{_MODULES[name]}"), name)
