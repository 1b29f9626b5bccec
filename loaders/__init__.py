"""Reads stores as shuffled batches for training. Start at `ShardLoader`, in `loader.py`."""

from typing import TYPE_CHECKING

from roboshard.lazy import lazy_names

__all__ = ["Augment", "Preprocessor", "ShardDataset", "ShardLoader", "build_dataloader"]

if TYPE_CHECKING:
    from roboshard.loaders.augment import Augment
    from roboshard.loaders.dataset import ShardDataset
    from roboshard.loaders.integrations.config_loader import build_dataloader
    from roboshard.loaders.loader import ShardLoader
    from roboshard.loaders.preprocessor import Preprocessor
else:
    # Each name is imported on first use, so that a robot with only NumPy and Pillow can import `Preprocessor`.
    __getattr__ = lazy_names(
        __name__,
        {
            "Augment": ".augment",
            "Preprocessor": ".preprocessor",
            "ShardDataset": ".dataset",
            "ShardLoader": ".loader",
            "build_dataloader": ".integrations.config_loader",
        },
    )
