"""Importing this package registers roboshard's reader with LeRobot, so that a `LeRobotDataset` can read a store.

`lerobot-train` imports it when given `--dataset.discover_packages_path=roboshard.loaders.integrations.lerobot`.
See docs/how-to/lerobot.md.
"""

from lerobot.datasets.storage import register_dataset_reader

from roboshard.loaders.integrations.lerobot_folder.pointer import STORAGE_FORMAT

register_dataset_reader(STORAGE_FORMAT, f"{__name__}.reader")
