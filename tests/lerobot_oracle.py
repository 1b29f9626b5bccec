"""Run by the peers' Python: saves what LeRobot's own reader gives. lerobot_oracle.py ROOT OUT.npz EVERY"""

import sys

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

root, out, every = sys.argv[1:]
fps = LeRobotDataset("local/x", root=root, video_backend="pyav").fps
window = {"action": [step / fps for step in range(16)]}
dataset = LeRobotDataset("local/x", root=root, delta_timestamps=window, return_uint8=True, video_backend="pyav")
starts = [episode["dataset_from_index"] for episode in dataset.meta.episodes]
rows = sorted({*range(0, len(dataset), int(every)), *starts, *((start - 1) % len(dataset) for start in starts)})
items = [dataset[row] for row in rows]
np.savez(
    out,
    rows=rows,
    image=[[item[key].numpy() for key in dataset.meta.camera_keys] for item in items],
    task=[item["task"] for item in items],
    **{key: [item[key].numpy() for item in items] for key in ("action", "action_is_pad")},
)
