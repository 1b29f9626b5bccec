"""`roboshard build --config` and `build_dataloader`, on a training YAML."""

import shutil

import numpy as np
import pytest
import torch
import yaml

from roboshard import ConfigError, SourceError, StoreError, pipeline
from roboshard.cli.main import main
from roboshard.loaders import Preprocessor, build_dataloader
from roboshard.store import load_version
from roboshard.train.demo.record import record
from testkit import rlds
from testkit.recordings import Recording, shown
from testkit.support import ROOT, build, joined, read_all
from tests import reference

BATCH = {"batch_size": 4}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def config(arm_recording, rover):
    datasets = [
        {"name": "kitchen", "dir": str(arm_recording.root), "weight": 3, "camera_keys": arm_recording.keys[::-1]},
        {"name": "yard", "dir": rover.store},
    ]
    data = {"datasets": datasets, "image_size": "32x64", "val_ratio": 0.1, "domain_randomization": False}
    data |= {"max_cache_episodes": 8, "num_workers": 1, "pin_memory": True, "samples_per_epoch": 200}
    return {"seed": 3, "training": {"batch_size": 10, "lr": 1e-4}, "model": {"action_chunk_size": 4}, "data": data}


def built(config):
    pipeline.build_datasets(config, workers=1, progress=False)
    return build_dataloader(config)


@pytest.mark.slow
def test_the_command_builds_what_the_call_finds(config, tmp_path, arm_recording, capsys):
    (tmp_path / "train.yaml").write_text(yaml.safe_dump(config))
    assert main(["build", "--config", "train.yaml", "--workers", "1"]) == 0
    assert capsys.readouterr().out == f"./shards/kitchen@{load_version('shards/kitchen').id}\n"
    train, val = build_dataloader("train.yaml")
    batches = list(train)
    assert (len(train), len(train.dataset), train.batch_size) == (20, 200, 10)
    assert [name for batch in batches for name in batch["dataset_name"]].count("kitchen") == 150
    for batch in (*batches, *val):
        assert batch["action_chunk"].shape[1:] == (4, 5)
        assert all(type(batch[key]) is list for key in ("image", "instruction", "frame_index", "episode_index"))
        for index, name in enumerate(batch["dataset_name"]):
            row, stats = int(batch["raw_action"][index, 0]), train.dataset.per_dataset_stats[name]
            pictures = [shown(np.asarray(image)) for image in batch["image"][index]]
            assert pictures == ([(row, 1), (row, 0)] if name == "kitchen" else [(row, 0), (row, 0)])
            assert batch["image_mask"][index].tolist() == [True, name == "kitchen"]
            for key in ("action", "state"):
                expected = reference.z_score(
                    batch[f"raw_{key}"][index].numpy(), {"mean": stats[f"{key}_mean"], "std": stats[f"{key}_std"]}
                )
                np.testing.assert_allclose(
                    batch[key][index], np.clip(expected, -1, 1) if key == "state" else expected, atol=1e-6
                )
    steps = [
        {step for b in loader for step in zip(b["dataset_name"], b["episode_index"], strict=True)}
        for loader in (train, val)
    ]
    assert (len(steps[0] | steps[1]), steps[0] & steps[1]) == (9, set())


def test_a_robot_gets_the_clipped_and_truncated_state_of_a_batch(arm, arm_recording):
    data = {"datasets": [{"name": "arm", "dir": arm.store}], "state_dim": 2, "truncate": True}
    loader, _ = build_dataloader({"data": data, "training": {"batch_size": 32}})
    batch, robot = next(iter(loader)), loader.preprocessor()
    pictures = dict.fromkeys(("front", "wrist"), np.zeros((32, 64, 3), np.uint8))
    states = [robot(pictures, arm_recording.state[int(row)])["state"].tolist() for row in batch["raw_action"][:, 0]]
    assert (states, np.max(states)) == (batch["state"].tolist(), 1)
    with pytest.raises(ConfigError, match="Give one observation"):
        robot(pictures, arm_recording.state[:1])


def test_a_store_that_was_built_from_other_settings_is_noticed(arm_recording, tmp_path):
    def config(**entry):
        data = {"datasets": [{"name": "a", "dir": str(arm_recording.root)} | entry], "shard_root": str(tmp_path)}
        return {"data": data | {"image_size": 16}, "training": {"batch_size": 2}}

    pipeline.build_datasets(config(camera_keys=["wrist"]), workers=1)
    with pytest.raises(ConfigError, match="built with another camera_keys"):
        build_dataloader(config(camera_keys=["wrist", "front"]))
    with pytest.raises(ConfigError, match="built with another camera_keys"):
        build_dataloader(config())


@pytest.mark.parametrize("by_config", [True, False])
def test_shards_of_another_or_a_grown_folder_are_refused(tmp_path, by_config):
    def config(folder):
        return {"data_dir": str(tmp_path / folder), "data": {"image_size": 16}, "training": {"batch_size": 2}}

    def samples(folder):
        return len(build_dataloader(config(folder))[0].dataset)

    Recording(tmp_path / "monday/arm", (4, 5))
    Recording(tmp_path / "tuesday/arm", (5, 4))
    if by_config:
        built(config("monday/arm"))
        shutil.copytree(tmp_path / "monday", tmp_path / "copy", copy_function=shutil.copyfile)
        assert samples("copy/arm") == 9
    else:
        build(tmp_path / "monday/arm", "shards/arm", image_size=16, val_ratio=0)
    assert samples("monday/arm") == samples("not/on/this/machine/arm") == 9
    with pytest.raises(ConfigError, match="tuesday/arm does not hold the data"):
        samples("tuesday/arm")
    (tmp_path / "monday/arm").rename(tmp_path / "gone")
    (tmp_path / "tuesday/arm").rename(tmp_path / "monday/arm")  # with its old times
    with pytest.raises(ConfigError, match="monday/arm does not hold the data"):
        samples("monday/arm")
    Recording(tmp_path / "monday/arm", (4, 5, 6))
    with pytest.raises(ConfigError, match="monday/arm does not hold the data"):
        samples("monday/arm")
    assert len(built(config("monday/arm"))[0].dataset) == 15


@pytest.mark.slow
def test_a_stores_held_out_episodes_come_in_the_validation_loader_and_a_cap_must_be_asked_for(arm):
    train, val = build_dataloader({"data_dir": arm.ref, "data": {"max_frames_per_episode": 2}, "training": BATCH})
    assert (len(train.dataset), {number for batch in val for number in batch["episode_index"]}) == (79, {3})


def test_the_statistics_undo_a_gripper_and_a_constant_dimension(tmp_path, store):
    gripper = [[step, 0.25, 2 * step, 0, 0, 0, 1 - 2 * (step > 0)] for step in range(4)]
    source = rlds.write(tmp_path / "source", "libero_10", rlds.LIBERO, train=[[{"length": 4, "action": gripper}]])
    train, _ = build_dataloader({"data_dir": build(source, store).store, "training": BATCH})
    (batch,), stats = train, train.dataset.per_dataset_stats["store"]
    assert (stats["action_mean"][[1, 6]].tolist(), stats["action_std"][[1, 6]].tolist()) == ([0.25, 0], [1, 1])
    np.testing.assert_allclose(
        (batch["raw_action"].numpy() - stats["action_mean"]) / stats["action_std"], batch["action"]
    )
    np.testing.assert_allclose(train.dataset.action_std, stats["action_std"])


def test_a_robot_repeats_the_first_camera_as_batches_do(config):
    picture = np.full((32, 64, 3), 9, np.uint8)
    built(config)[0].preprocessor("yard").save("robot.json")
    sample = Preprocessor.load("robot.json")({"hand": picture}, np.zeros(4))
    assert (sample["image"].min(), sample["image_mask"].tolist()) == (9, [True, False])


def test_pooled_statistics_are_those_of_all_training_steps(config, arm_recording, rover_recording):
    config["data"] |= {"val_ratio": 0, "action_dim": 6}
    train, val = built(config)
    assert len(val.dataset) == 5  # which the rover's store holds out
    both = np.concatenate([arm_recording.action[:, :4], rover_recording.action[:18]])
    np.testing.assert_allclose(
        train.dataset.action_mean, [*both.mean(0), arm_recording.action[:, 4].mean(), 0], rtol=1e-5
    )
    np.testing.assert_allclose(
        train.dataset.action_std, [*both.std(0)[:3], 1, arm_recording.action[:, 4].std(), 1], rtol=1e-5
    )
    assert train.dataset.state_mean.shape == train.dataset.state_std.shape == (4,)


@pytest.mark.slow
def test_tensors_for_a_model_without_a_processor_and_no_augmentation_in_validation(arm):
    config = {"data_dir": arm.ref, "training": {"batch_size": 100}, "model": {"use_processor": False}}
    train, val = build_dataloader(
        config | {"data": {"val_ratio": 0.1, "action_normalize": False, "state_normalize": False}}
    )

    def changed(loader):
        (batch,) = loader
        assert torch.equal(batch["action"], batch["raw_action"])
        assert torch.equal(batch["state"], batch["raw_state"])
        pixels = read_all(arm)["image"][batch["raw_action"][:, 0].int()].reshape(-1, 3, 32, 64) / 255
        expected = (pixels - np.reshape([0.485, 0.456, 0.406], (3, 1, 1))) / np.reshape(
            [0.229, 0.224, 0.225], (3, 1, 1)
        )
        return (abs(batch["image"].numpy() - expected).max(axis=(1, 2, 3)) > 1e-5).mean()

    assert changed(val) == 0
    assert changed(train) == pytest.approx(1 - 0.5 * 0.7, abs=0.12)


def test_adapters_get_the_datasets_name_and_come_before_statistics(config):
    config["data"] |= {"action_adapter": lambda action, name: action[:2] + 100 * len(name), "val_ratio": 0}
    config["data"] |= {"frame_sampling": "uniform", "max_frames_per_episode": 2, "samples_per_epoch": None}
    train, _ = built(config)
    assert train.dataset.per_dataset_stats["kitchen"]["action_mean"][0] == 745
    assert train.dataset.per_dataset_stats["yard"]["action_mean"][0] == 408.5
    assert len(train.dataset) == 2 * (6 + 2)


@pytest.mark.slow
def test_a_missing_video_is_an_error_unless_allowed_and_then_black_and_masked(recording):
    recording.video(1, 1).unlink()
    config = {"data_dir": recording.root, "training": {"batch_size": 8}, "data": {"image_size": 16}}
    with pytest.raises(SourceError, match="episode 3: missing video"):
        built(config)
    config["data"]["dummy_image_on_missing_video"] = True
    data = joined(built(config)[0])
    assert np.array_equal(data["image_mask"][:, 1], data["episode_index"] != 3)
    assert np.array_equal(data["image"][:, 1].any(axis=(1, 2, 3)), data["episode_index"] != 3)
    del config["data"]["dummy_image_on_missing_video"]
    with pytest.raises(ConfigError, match="another dummy_image_on_missing_video"):
        build_dataloader(config)


def test_a_dataset_that_is_missing_is_an_error(config):
    with pytest.raises(
        StoreError, match=r"'kitchen' has not been built into ./shards/kitchen. Run `roboshard build --config"
    ):
        build_dataloader(config)
    config["data"]["datasets"][0]["dir"] = "nowhere"
    with pytest.raises(SourceError, match="no dataset at"):
        built(config)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action_dim": 3}, "set truncate to true"),
        ({"image_size": 64}, "built with another image_size"),
        ({"val_ratio": 0}, "built with another val_ratio"),
        ({"val_ration": 0.5}, "Did you mean 'val_ratio'"),
        ({"action_chunk_size": 8}, "Make them agree"),
        ({"frame_sampling": "random"}, "Choose from: uniform, all"),
        ({"action_adapter": "my.module"}, "must be a function"),
        ({"datasets": [{"name": "../up", "dir": "x"}]}, "cannot name a folder"),
        ({"datasets": [{"name": "a", "dir": "x"}, {"name": "a", "dir": "y"}]}, "twice"),
        ({"datasets": [{"name": "a"}]}, "has no dir"),
    ],
)
def test_a_wrong_configuration(config, change, message):
    pipeline.build_datasets(config, workers=1, progress=False)
    config["data"] |= change
    with pytest.raises(ConfigError, match=message):
        build_dataloader(config)


@pytest.mark.slow
def test_the_example_file(tmp_path):
    record(tmp_path / "roboshard-demo/lerobot", 6)
    train, val = built(ROOT / "examples/training.yaml")
    assert [next(iter(loader))["image"][0][1].size for loader in (train, val)] == [(64, 64)] * 2
