"""Run by the peers' Python: in_lerobot.py FUNCTION ARGUMENTS-AS-JSON. It prints the result as JSON."""

import json
import sys

import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torch.nn.functional import avg_pool2d


def register():
    import roboshard.loaders.integrations.lerobot  # noqa: F401


def compare(source, root, episodes, every):
    """Hold a store's items against those of its source. Returns what was compared, and the pictures' worst error.

    The two decoders fill in colour differently, so that error is of 8x8 blocks. One wrong bit of a barcode is over 200.
    """
    register()
    meta = LeRobotDataset("local/x", root=source, video_backend="pyav").meta
    first, *others = meta.camera_keys
    offsets = {"action": range(-1, 63), "observation.state": [-3, 0, 2], first: [-1, 0, 7], others[0]: [2]}
    offsets |= {"reward": [0, 1]} if "reward" in meta.features else {}
    keys, errors, count = set(), [], 0
    for windows in (offsets, {}):
        deltas = {key: [offset / meta.fps for offset in own] for key, own in windows.items()}
        options = {"delta_timestamps": deltas or None, "return_uint8": bool(windows), "episodes": episodes}
        theirs = LeRobotDataset("local/x", root=source, video_backend="pyav", **options)
        ours = LeRobotDataset("local/x", root=root, **options)
        assert (len(ours), ours.num_episodes) == (len(theirs), theirs.num_episodes)
        frames = np.array(theirs.hf_dataset.data.column("frame_index"))
        starts = np.flatnonzero(frames == 0)
        ends = {*starts.tolist(), *((starts - 1) % len(theirs)).tolist()}
        indices = sorted({*range(0, len(theirs), every), *ends} if windows else ends)
        for index, item in zip(indices, ours.__getitems__(indices), strict=True):
            wanted = theirs[index]
            assert item.pop("task") == wanted["task"] == ours.meta.tasks.index[int(item.pop("task_index"))]
            assert {key for key in wanted if key.endswith("_is_pad")} <= item.keys()
            for key in item.keys() & wanted.keys():
                own, other = item[key], wanted[key]
                assert (own.shape, own.dtype) == (other.shape, other.dtype), key
                if key in meta.camera_keys:
                    scale = 1 if windows else 255
                    errors.append(float(avg_pool2d(own.float() - other.float(), 8).abs().max()) * scale)
                else:
                    assert torch.equal(own, other), key
                keys.add(key)
            count += 1
    return {"keys": sorted(keys), "items": count, "picture_error": max(errors)}


def sampled(root, choices):
    """For each list of episodes, the (episode, frame, action's row) that the trainer's sampler gives, or the error."""
    register()
    from lerobot.datasets.sampler import EpisodeAwareSampler

    results = []
    for episodes in choices:
        try:
            dataset = LeRobotDataset("local/x", root=root, episodes=episodes, image_transforms=torch.zeros_like)
        except ValueError as error:
            results.append(str(error))
            continue
        bounds = (dataset.meta.episodes[f"dataset_{end}_index"] for end in ("from", "to"))
        sampler = EpisodeAwareSampler(
            *bounds, dataset.episodes, drop_n_last_frames=1, absolute_to_relative_idx=dataset.absolute_to_relative_idx
        )
        items = [dataset[index] for index in sampler]
        assert not any(item[key].any() for item in items for key in dataset.meta.camera_keys)
        results.append(
            [[int(item["episode_index"]), int(item["frame_index"]), int(item["action"][0])] for item in items]
        )
    return results


def relative_statistics(source, features, chunk, exclude):
    from lerobot.datasets.compute_stats import compute_relative_action_stats

    dataset = LeRobotDataset("local/x", root=source, video_backend="pyav")
    stats = compute_relative_action_stats(dataset.hf_dataset, features, chunk, exclude)
    return {name: stats[name].tolist() for name in ("mean", "std", "min", "max")}


def act(checkpoints):
    """With roboshard out of reach: each policy's action for a full-size observation."""
    sys.modules["roboshard"] = None
    from lerobot.configs import PreTrainedConfig
    from lerobot.policies.factory import get_policy_class, make_pre_post_processors

    actions = []
    for folder in checkpoints:
        config = PreTrainedConfig.from_pretrained(folder)
        policy = get_policy_class(config.type).from_pretrained(folder, strict=True)
        before, after = make_pre_post_processors(config, pretrained_path=folder)
        observation = {key: torch.rand(feature.shape) for key, feature in config.input_features.items()}
        shapes = {key: list(value.shape) for key, value in observation.items()}
        actions.append({"shapes": shapes, "action": after(policy.select_action(before(observation)))[0].tolist()})
    return actions


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
