"""A peer's samples a second in its second shuffled epoch, with the best of 0, 2 and 4 workers: PEER ROOT FPS"""

import sys
import time

from torch.utils.data import DataLoader


def open_dataset(peer, root, fps):
    options = {"root": root, "delta_timestamps": {"action": [step / fps for step in range(16)]}, "return_uint8": True}
    if peer == "lance":
        from lerobot_lancedb import LanceDBDataset

        return LanceDBDataset(**options)
    import torchcodec.decoders  # noqa: F401 - fails without FFmpeg's libraries, where LeRobot would use a slower decoder
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    return LeRobotDataset("local/x", video_backend="torchcodec", **options)


def rate(dataset, workers):
    spawned = {"multiprocessing_context": "spawn", "persistent_workers": True} if workers else {}
    loader = DataLoader(dataset, batch_size=32, shuffle=True, num_workers=workers, **spawned)
    for _ in range(2):
        start = time.perf_counter()
        samples = sum(len(batch["action"]) for batch in loader)
    return samples / (time.perf_counter() - start)


if __name__ == "__main__":
    peer, root, fps = sys.argv[1:]
    print(max(rate(open_dataset(peer, root, float(fps)), workers) for workers in (0, 2, 4)))
