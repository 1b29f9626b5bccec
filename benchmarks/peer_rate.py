"""A dataset's samples a second in LeRobot's DataLoader, with the best of 0, 2 and 4 workers: ROOT WINDOWS

The root may hold videos, Lance tables, or what `roboshard lerobot` wrote.
"""

import sys
import time

import torchcodec.decoders  # noqa: F401 - fails without FFmpeg's libraries, where LeRobot would use a slower decoder
from lerobot.datasets.dataset_metadata import LeRobotDatasetMetadata
from lerobot.datasets.factory import resolve_delta_timestamps
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.policies.factory import make_policy_config
from torch.utils.data import DataLoader

import roboshard.loaders.integrations.lerobot  # noqa: F401

LEAST_SECONDS = 5


def open_dataset(root, windows):
    """`windows` is a policy, whose own are taken, or a number of actions."""
    meta = LeRobotDatasetMetadata("local/x", root=root)
    if windows.isdigit():
        deltas = {"action": [step / meta.fps for step in range(int(windows))]}
    else:
        deltas = resolve_delta_timestamps(make_policy_config(windows, device="cpu"), meta)
    return LeRobotDataset("local/x", root=root, delta_timestamps=deltas, return_uint8=True, video_backend="torchcodec")


def rate(dataset, workers):
    """Over whole shuffled epochs, after a first one."""
    spawned = {"multiprocessing_context": "spawn", "persistent_workers": True} if workers else {}
    loader = DataLoader(dataset, batch_size=32, shuffle=True, num_workers=workers, **spawned)
    for _ in loader:
        pass
    start, samples = time.perf_counter(), 0
    while time.perf_counter() - start < LEAST_SECONDS:
        samples += sum(len(batch["action"]) for batch in loader)
    return samples / (time.perf_counter() - start)


if __name__ == "__main__":
    print(max(rate(open_dataset(*sys.argv[1:]), workers) for workers in (0, 2, 4)))
