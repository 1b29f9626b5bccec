"""`roboshard openpi`, against a stand-in that calls its loader as openpi's scripts do, since pip cannot install it."""

import json
import os
import pickle
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest

from roboshard import ConfigError
from roboshard.loaders.integrations.openpi import OpenpiDataset
from roboshard.store import load_version
from testkit.recordings import Recording, shown_in
from testkit.support import build, command
from tests import reference
from tests.loaders.integrations import openpi_stand_in
from tests.loaders.integrations.openpi_stand_in import ALOHA


def dataset(ref, structure, windowed, prompt=True):
    repack = SimpleNamespace(inputs=[SimpleNamespace(structure=structure)])
    config = SimpleNamespace(action_sequence_keys=[windowed], prompt_from_task=prompt, repack_transforms=repack)
    return OpenpiDataset(load_version(ref), "train", config, horizon=50, reads_pictures=True)


@pytest.fixture
def launch(tmp_path):
    openpi_stand_in.write(tmp_path / "src", tmp_path)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "src")}, "timeout": 120}
    return lambda *words: subprocess.run(command("openpi", *words), capture_output=True, text=True, **options)


def test_items_are_raw_absolute_and_unpadded_under_the_sources_names(arm, arm_recording):
    items = pickle.loads(pickle.dumps(dataset(arm, ALOHA | {"prompt": "prompt", "force": "force"}, "action")))
    rows = arm_recording.rows(0, 1, 2, 4, 5)
    assert len(items) == len(rows)
    for index, row in enumerate(rows):
        item = items[np.int64(index)]
        episode, frame = arm_recording.action[row, 1:3].astype(int)
        chunk, is_pad = reference.chunk(arm_recording.action[arm_recording.rows(episode)], frame, 50)
        assert np.array_equal(item["action"], chunk)
        assert np.array_equal(item["action_is_pad"], is_pad)
        assert np.array_equal(item["observation.state"], arm_recording.state[row])
        assert (item["prompt"], item["force"].tolist()) == (arm_recording.instructions[row], [row / 4, -1])
        assert (shown_in(item["observation.images.wrist"]), item["observation.images.wrist"].dtype) == ((row, 1), "u1")
        assert "observation.images.front" not in item
        item["action"] -= 1  # as DeltaActions does, which must change no later item
        item["observation.state"] -= 1
    with pytest.raises(IndexError):
        items[len(rows)]


def test_without_prompt_from_task_a_configurations_default_prompt_applies(arm):
    assert "prompt" not in dataset(arm, ALOHA, "action", prompt=False)[0]


@pytest.mark.parametrize("origin", ["recording", "version", "lost version"])
def test_joined_columns_come_apart_again(arm_recording, store, tmp_path, origin):
    built = build(arm_recording, store, state="force,next.reward,observation.state", episodes=0)
    if origin != "recording":
        built = build(built.ref, tmp_path / "derived", codec="zstd")
    if origin == "lost version":
        shutil.rmtree(store)
    item = dataset(built, {name: name for name in ("force", "next.reward", "observation.state", "state")}, "actions")[8]
    assert (item["force"].tolist(), item["next.reward"].tolist()) == ([2, -1], 1)
    assert np.array_equal(item["observation.state"], arm_recording.state[8])
    assert item["state"].tolist() == [2, -1, 1, *arm_recording.state[8]]


def test_a_columns_name_never_means_the_vector_that_it_was_joined_into(recording, store):
    recording.edit_info(lambda info: info["features"]["observation.state"].update(names=["x", "y", "z"]))
    repack = {"state": "observation.state"}
    built = build(recording, store, state="force,observation.state", episodes=0)
    assert np.array_equal(dataset(built, repack, "action")[3]["observation.state"], recording.state[3])
    with pytest.raises(ConfigError, match=r"reads 'observation\.state', which"):
        dataset(build(recording, store, state="action,observation.state", episodes=0), repack, "actions")


@pytest.mark.extras
def test_open_x_fits_the_stock_libero_configuration_with_its_recorded_gripper(tmp_path, store):
    from testkit import rlds

    actions = [[step] * 6 + [gripper] for step, gripper in enumerate([-1, 1, 1, -1])]
    source = rlds.write(
        tmp_path / "libero_goal", "libero_goal", rlds.LIBERO, train=[[{"length": 4, "action": actions}]]
    )
    names = ("image", "wrist_image", "state", "actions", "prompt")
    item = dataset(build(source, store), dict(zip(names, names, strict=True)), "actions")[0]
    assert item["actions"][:4].tolist() == actions
    assert (item["state"].shape, item["image"].shape[0], item["wrist_image"].shape[0]) == ((8,), 3, 3)


def test_a_key_or_a_camera_that_is_lacking_is_named(arm, tmp_path, store):
    with pytest.raises(
        ConfigError, match=r"reads 'observation\.images\.wirst'.*Did you mean 'observation\.images\.wrist'"
    ):
        dataset(arm, {"image": "observation.images.wirst"}, "action")
    recording = Recording(tmp_path / "source", version=2)
    recording.video(1, 2).unlink()
    built = build(recording, store, allow_missing_video=True, val_ratio=0)
    assert len(dataset(built, {"image": "front"}, "action")) == 44
    with pytest.raises(ConfigError, match="Episodes 2 of store have no pictures from wrist"):
        dataset(built, ALOHA, "action")


@pytest.mark.parametrize(
    "recipe", [{"resize": "stretch"}, {"resize": "crop"}, {"resize": "pad", "image_size": "16x24"}]
)
def test_pictures_that_openpis_server_would_not_give_are_refused(run, arm_recording, store, recipe):
    built = build(arm_recording, store, episodes=0, **{"image_size": 16} | recipe)
    status, _, error = run("openpi", built, "--", __file__)
    assert status == 2
    assert "Build with --resize pad" in error


@pytest.mark.slow
def test_a_script_gets_the_store_and_its_own_arguments(launch, arm):
    arguments = ["pi0_aloha", "--split", "x", "--", "--help"]
    done = launch(arm.store, "--", "train.py", *arguments)
    assert json.loads(done.stdout) == [arguments, 79, [1, 2, 3], True], done.stderr
    assert f"the 5 train episodes of {arm.ref}" in done.stderr
    assert json.loads(launch("--split", "all", arm, "--", "train.py").stdout)[1] == 91


@pytest.mark.slow
def test_the_statistics_script_reads_no_shard(launch, arm_recording, store):
    padded = build(arm_recording, store, episodes=0, image_size=16, resize="pad")
    shutil.rmtree(store / "shards")
    assert json.loads(launch(padded, "--", "compute_norm_stats.py").stdout) == [[], 9, [1, 2, 3], False]
    assert "is missing" in launch(padded, "--", "train.py").stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--", "train.py", "rlds"], "has an rlds_data_dir"),
        (["--", "train.py", "idle"], "never asked openpi's data loader for a dataset"),
        (["--", "python", "train.py"], "There is no script python"),
        (["train.py"], "Put -- before the script"),
        ([], "Name openpi's script after --"),
    ],
)
def test_a_run_that_would_not_read_the_store_fails(launch, arm, words, message):
    done = launch(arm, *words)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
