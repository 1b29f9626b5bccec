"""Stores in LeRobot: the folder, the items beside LeRobot's own, and its trainer."""

import json
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

from testkit import peers, servers
from testkit.recordings import Recording
from testkit.support import LEROBOT, build, needs_lerobot, needs_shared
from tests import reference

SCRIPT = Path(__file__).with_name("in_lerobot.py")


@pytest.fixture
def in_lerobot(tmp_path):
    def call(function, **arguments):
        return json.loads(peers.run(SCRIPT, function, json.dumps(arguments, default=str), cache=tmp_path / "hub"))

    return call


@pytest.fixture(scope="module")
def gaps(arm_recording, tmp_path_factory):
    """Episodes 0, 2, 4 and 5, and 3 held out."""
    return build(arm_recording, tmp_path_factory.mktemp("stores") / "gaps", exclude=1, val_episodes=3, extra="force")


def meta(folder, name):
    return json.loads((folder / f"meta/{name}.json").read_text())


def test_the_folder_has_the_sources_names_and_numbering_and_exact_statistics(run, gaps, arm_recording, tmp_path):
    folder = tmp_path / "a folder"
    status, printed, _ = run("lerobot", gaps.store, folder)
    assert status == 0
    assert f"the 4 train episodes of {gaps.ref}; --split all adds the other 1" in printed
    assert shlex.split(printed.splitlines()[-1])[-1] == f"--dataset.root={folder}"
    assert sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) < 20_000

    features = meta(folder, "info")["features"]
    assert features["observation.images.wrist"]["shape"] == [32, 64, 3]
    assert (features["action"]["names"], features["observation.state"]["names"]) == (list("abcde"), None)
    episodes = pq.read_table(folder / "meta/episodes/chunk-000/file-000.parquet").to_pydict()
    assert episodes["length"] == [9, 0, 3, 12, 30, 17]
    assert episodes["tasks"][4] == list(dict.fromkeys(arm_recording.instructions[44:74]))

    rows, stats = arm_recording.rows(0, 2, 4, 5), meta(folder, "stats")
    columns = {"action": arm_recording.action[rows], "force": [[row / 4, -1] for row in rows]}
    for key, values in columns.items():
        wanted = reference.statistics(values) | {"q10": np.quantile(values, 0.1, axis=0), "count": [len(rows)]}
        for name, figures in wanted.items():
            assert stats[key][name] == pytest.approx(list(figures), abs=1e-5), (key, name)
    assert np.shape(stats["observation.images.front"]["std"]) == (3, 1, 1)
    assert "is not empty" in run("lerobot", gaps, folder)[2]


def test_resized_pictures_are_refused_unless_the_robot_resizes(run, arm_recording, store, tmp_path):
    small = build(arm_recording, store, episodes=0, image_size=16)
    status, _, error = run("lerobot", small, tmp_path / "folder")
    assert status == 2
    assert "built at 16x16 by stretch" in error
    assert "--image-size native" in error
    assert not (tmp_path / "folder").exists()
    assert run("lerobot", small, tmp_path / "folder", "--robot-resizes")[0] == 0


def test_a_version_made_from_a_native_one_is_native_without_it(run, arm_recording, store, tmp_path):
    derived = build(build(arm_recording, store, episodes="0:2", val_ratio=0).ref, tmp_path / "derived", exclude=1)
    assert run("copy", derived, tmp_path / "copy")[0] == 0
    shutil.rmtree(store)
    assert run("lerobot", f"{tmp_path}/copy@{derived.id}", tmp_path / "folder", "--split", "all")[0] == 0


def test_a_camera_that_an_episode_lacks_is_refused_and_can_be_left_out(run, tmp_path, store):
    recording = Recording(tmp_path / "source", version=2)
    recording.video(1, 2).unlink()
    built = build(recording, store, allow_missing_video=True, val_ratio=0)
    assert "Episodes 2 of store have no pictures from wrist" in run("lerobot", built, tmp_path / "folder")[2]
    assert run("lerobot", built, tmp_path / "folder", "--cameras", "front")[0] == 0
    assert "observation.images.wrist" not in meta(tmp_path / "folder", "info")["features"]


@pytest.mark.extras
def test_open_x_gets_lerobots_names_and_its_recorded_gripper(run, tmp_path, store):
    from testkit import rlds

    steps = {"length": 4, "action": [[step] * 6 + [gripper] for step, gripper in enumerate([-1, 1, 1, 1])]}
    built = build(rlds.write(tmp_path / "libero_goal", "libero_goal", rlds.LIBERO, train=[[steps]]), store)
    assert run("lerobot", built, tmp_path / "folder")[0] == 0
    stats = meta(tmp_path / "folder", "stats")
    assert {"observation.images.image", "observation.images.wrist_image", "observation.state"} <= stats.keys()
    assert [stats["action"][name][6] for name in ("min", "mean", "max")] == [-1, 0.5, 1]


@pytest.mark.slow
@pytest.mark.extras
@needs_lerobot
@needs_shared
@pytest.mark.parametrize(
    ("name", "extra", "episodes", "every", "items"),
    [
        ("barcode-v30", [], None, 1, 85 + 8),
        ("droid-layout-v30", ["action.joint_velocity", "is_last", "discount"], [9, 2, 4], 61, 20),
    ],
)
def test_items_equal_lerobots_own(run, in_lerobot, tmp_path, store, name, extra, episodes, every, items):
    built = build(LEROBOT / name, store, extra=extra)
    assert run("lerobot", built, tmp_path / "folder", "--split", "all")[0] == 0
    result = in_lerobot("compare", source=LEROBOT / name, root=tmp_path / "folder", episodes=episodes, every=every)
    assert result["items"] >= items
    assert {"action", "observation.state", "timestamp", "index", "episode_index", *extra} <= set(result["keys"])
    assert result["picture_error"] < 8


@pytest.mark.peers
@needs_lerobot
@needs_shared
def test_every_item_of_droids_layout_equals_lerobots_own(run, in_lerobot, tmp_path, store):
    source = LEROBOT / "droid-layout-v30"
    assert run("lerobot", build(source, store), tmp_path / "folder", "--split", "all")[0] == 0
    result = in_lerobot("compare", source=source, root=tmp_path / "folder", episodes=None, every=1)
    assert result["items"] == 1805 + 20
    assert result["picture_error"] < 8


@pytest.mark.slow
@pytest.mark.extras
@needs_lerobot
def test_episodes_are_the_sources_and_held_out_ones_are_not_read_unasked(in_lerobot, gaps, arm_recording):
    def steps(*episodes):
        rows = [row for episode in episodes for row in arm_recording.rows(episode)[:-1]]
        return arm_recording.action[rows][:, [1, 2, 0]].tolist()

    choices = [None, [5, 2], [0, 1, 2, 3, 4], []]
    unasked, chosen, absent, empty = in_lerobot("sampled", root=f"file://{gaps.ref}", choices=choices)
    assert (unasked, chosen) == (steps(0, 2, 4, 5), steps(2, 5))
    assert "1 are not in the version and 3 are not in its train split" in absent
    assert "--dataset.exclude_episodes='[1, 3]'" in absent
    assert "leave no episode" in empty


@pytest.mark.peers
@needs_lerobot
@needs_shared
def test_statistics_of_relative_actions_are_lerobots(run, in_lerobot, tmp_path, store):
    source, flags = LEROBOT / "g1-v30", ("--relative-chunk", 10, "--relative-exclude", "Wrist")
    assert run("lerobot", build(source, store, cameras="none", val_ratio=0), tmp_path / "folder", *flags)[0] == 0
    ours = meta(tmp_path / "folder", "stats")["action"]
    features = meta(tmp_path / "folder", "info")["features"]  # which a policy gets; the source's names are nested
    theirs = in_lerobot("relative_statistics", source=source, features=features, chunk=10, exclude=["Wrist"])
    for name, figures in theirs.items():
        assert ours[name] == pytest.approx(figures, abs=2e-3), name


POLICIES = {
    "act": {"chunk_size": 8, "n_action_steps": 8, "dim_model": 32, "n_heads": 2, "dim_feedforward": 64}
    | {"n_encoder_layers": 1, "n_vae_encoder_layers": 1},
    "diffusion": {"horizon": 8, "n_action_steps": 4, "drop_n_last_frames": 2, "down_dims": "[16,32]"}
    | {"num_inference_steps": 2, "use_separate_rgb_encoder_per_camera": "false"},
}


@pytest.mark.peers
@needs_lerobot
@pytest.mark.parametrize("root_kind", ["folder", "s3"])
@pytest.mark.parametrize("policy", POLICIES)
def test_lerobot_train_trains_resumes_and_saves_a_plain_checkpoint(run, in_lerobot, gaps, tmp_path, policy, root_kind):
    def train(*flags):
        command = [peers.PYTHON.with_name(program), discover, *map(str, flags)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr[-3000:]
        assert f"Reading 4 of the 5 episodes of {location}@{gaps.id}" in done.stderr

    def weights(name):
        return load_file(tmp_path / name / "checkpoints/000004/pretrained_model/model.safetensors")

    program, discover, repo, root = shlex.split(run("lerobot", gaps, tmp_path / "folder")[1].splitlines()[-1])
    settings = POLICIES[policy] | {"type": policy, "device": "cpu", "push_to_hub": "false"}
    flags = [f"--policy.{key}={value}" for key, value in (settings | {"pretrained_backbone_weights": "null"}).items()]
    flags += [repo, "--trackio.enable=false", "--batch_size=4", "--steps=4", "--save_freq=2"]
    with servers.moto("robots") as s3:
        environment = peers.environment(tmp_path / "hub") | servers.s3_variables(s3) | {"AWS_ALLOW_HTTP": "true"}
        location = gaps.store
        if root_kind == "s3":
            servers.upload(s3, gaps.store, "gaps")
            location, root = "s3://robots/gaps", f"--dataset.root=s3://robots/gaps@{gaps.id[:12]}"
        train(*flags, root, f"--num_workers={int(root_kind == 's3')}", f"--output_dir={tmp_path}/whole")
        halfway = tmp_path / "whole/checkpoints/000002/pretrained_model/train_config.json"
        train(f"--config_path={halfway}", "--resume=true", f"--output_dir={tmp_path}/resumed")

    whole, resumed = weights("whole"), weights("resumed")
    for name, values in whole.items():
        np.testing.assert_allclose(resumed[name], values, atol=1e-6, err_msg=name)
    (acted,) = in_lerobot("act", checkpoints=[tmp_path / "resumed/checkpoints/000004/pretrained_model"])
    assert acted["shapes"]["observation.images.front"] == [3, 32, 64]
    assert len(acted["action"]) == 5
    assert acted["action"][3] == pytest.approx(7, abs=1e-3)  # the recorded constant, by the store's statistics
