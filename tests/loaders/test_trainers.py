"""Several ranks, other trainers, and the robot's side."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from roboshard import ConfigError
from roboshard.loaders import Preprocessor, ShardLoader
from testkit.support import LEROBOT, ROOT, build, free_port, needs_shared, python, read_all, rows_of
from tests import reference

RANK = """
import json, os, sys
import torch, torch.distributed as distributed
from roboshard.loaders import ShardLoader
from roboshard import ConfigError

folder, same, other = sys.argv[1:]
rank, report = int(os.environ["RANK"]), {"errors": [], "rows": []}
for grouped in (False, True):
    if grouped:
        distributed.init_process_group("gloo")
    try:
        ShardLoader(other if rank else same, 4)
    except ConfigError as error:
        report["errors"].append(str(error))
for batch in ShardLoader(same, 12):
    real = batch["sample_mask"].sum()
    distributed.all_reduce(real)  # hangs if a rank has a step more
    report["rows"].append(batch["raw_action"][batch["sample_mask"], 0].int().tolist())
json.dump(report, open(f"{folder}/{rank}.json", "w"))
distributed.destroy_process_group()
"""


def run(*arguments, **variables):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | variables
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=180, env=environment
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def torchrun(*arguments, **variables):
    launch = ("--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port())
    return run("-m", "torch.distributed.run", *launch, *arguments, **variables)


@pytest.mark.slow
def test_two_ranks_share_an_uneven_epoch_and_notice_other_versions(arm, rover, tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    torchrun(tmp_path / "rank.py", tmp_path, arm.ref, rover.ref)
    reports = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    steps = list(zip(*(report["rows"] for report in reports), strict=True))
    assert list(map(len, steps[-1])) == [7, 0]
    with ShardLoader(arm, 50) as alone:
        assert [row for step in steps for rows in step for row in rows] == rows_of(alone)
    for report in reports:
        assert [arm.id in error and rover.id in error for error in report["errors"]] == [True, True]


def test_ranks_come_from_the_environment_unless_given(arm, monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    loaders = (ShardLoader(arm, 5), ShardLoader(arm, 5, world_size=1), ShardLoader(arm, 5, rank=1, world_size=2))
    assert [(loader.rank, loader.world_size, len(loader)) for loader in loaders] == [(2, 4, 4), (0, 1, 16), (1, 2, 8)]


def test_the_tasks_of_an_srun_step_are_ranks_and_a_batch_script_is_not(arm, monkeypatch):
    def rank_and_world_size():
        loader = ShardLoader(arm, 5)
        return loader.rank, loader.world_size

    for variables, expected in [
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, (0, 1)),
        ({"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8", "WORLD_SIZE": "1"}, (5, 8)),
        ({"RANK": "21", "WORLD_SIZE": "64"}, (21, 64)),  # torchrun, under srun
    ]:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        assert rank_and_world_size() == expected
    monkeypatch.delenv("RANK")
    monkeypatch.delenv("WORLD_SIZE")
    monkeypatch.setenv("SLURM_PTY_PORT", "1")
    monkeypatch.setattr(os, "isatty", lambda _: True)
    assert rank_and_world_size() == (0, 1)  # typed into `srun --pty bash`


@pytest.mark.slow
def test_a_first_look_costs_no_sample(arm):
    with ShardLoader(arm, 8) as plain, ShardLoader(arm, 8) as loader:
        whole, second = rows_of(plain), rows_of(plain)
        next(iter(loader))
        assert rows_of([next(iter(loader))]) == whole[:8]
        assert rows_of(loader) == second  # only the first look is free
        for turn in (lambda: None, lambda: loader.set_epoch(0)):
            loader.load_state_dict(plain.state_dict() | {"epoch": 0, "position": 24})
            next(iter(loader))
            turn()
            assert rows_of(loader) == whole[24:]


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["roboshard", "lerobot"])
def test_a_saved_preprocessor_has_the_history_keys_and_adapters_of_the_batch(arm, arm_recording, tmp_path, keys):
    adapters = {"state_adapter": lambda state, name: state[:2] * len(name), "action_adapter": lambda a, _: a[::2] + 1}
    options, path = {"history": 2, "keys": keys, "normalize": "mean_std", **adapters}, tmp_path / "robot.json"
    data, images = read_all(arm, **options), read_all(arm)["image"].transpose(0, 1, 3, 4, 2)
    ShardLoader(arm, 1, **options).preprocessor().save(path)
    with pytest.raises(ConfigError, match="had a state_adapter"):
        Preprocessor.load(path)
    robot, past = Preprocessor.load(path, **adapters), []
    for row in range(4):
        observation = (dict(zip(("front", "wrist"), images[row], strict=True)), arm_recording.state[row])
        sample = robot(*observation, history=past)
        assert ("observation.state_is_pad" if keys == "lerobot" else "image_history") in sample
        for key, value in sample.items():
            np.testing.assert_allclose(value, data[key][row], atol=1e-7, err_msg=key)
        past.append(observation)
    chunk = data["action" if keys == "lerobot" else "action_chunk"][9]
    assert np.array_equal(robot.normalize_action(arm_recording.action[9:25]), chunk)
    with pytest.raises(ConfigError, match="Pass history="):
        robot(*observation)


def losses(output):
    return [float(loss) for loss in re.findall(r"^step \d+ loss (\S+)", output, re.MULTILINE)]


@pytest.mark.slow
@pytest.mark.parametrize(("example", "stops"), [("train_lightning.py", (3, 10, 13)), ("train_accelerate.py", (7, 13))])
@pytest.mark.extras
def test_an_example_learns_and_resumes_exactly(arm, tmp_path, example, stops):
    script = ROOT / "examples" / example
    whole = losses(run(script, arm.ref, tmp_path / "whole", 13))
    assert len(whole) == 13
    assert np.mean(whole[-5:]) < np.mean(whole[:5])
    assert [loss for stop in stops for loss in losses(run(script, arm.ref, tmp_path / "parts", stop))] == whole


@pytest.mark.slow
@pytest.mark.extras
def test_the_accelerate_example_on_two_ranks(arm, tmp_path):
    output = torchrun(ROOT / "examples/train_accelerate.py", arm.ref, tmp_path, 4, ACCELERATE_USE_CPU="true")
    assert len(losses(output)) == 4
    state = json.loads((tmp_path / "progress.json").read_text())["loader"]
    assert (state["epoch"], state["position"]) == (1, 32)


def test_the_preprocessor_gives_what_the_loader_does_and_undoes_it(arm, rover, arm_recording, tmp_path):
    options = {
        "cameras": ["wrist", "hand", "front"],
        "action_dim": 8,
        "relative": {"arm": [0]},
        "normalize": "quantile",
    }
    data = read_all({arm: 91, rover: 23}, **options)
    ShardLoader({arm: 1, rover: 1}, 4, **options).preprocessor("arm").save(tmp_path / "robot.json")
    robot = Preprocessor.load(tmp_path / "robot.json")
    wrist, _, front = data["image"][12].transpose(0, 2, 3, 1)
    observed = robot({"observation.images.front": Image.fromarray(front), "wrist": wrist}, arm_recording.state[12])
    for key, value in observed.items():
        assert np.array_equal(value, data[key][12]), key
    chunk = arm_recording.action[12:28]
    assert np.array_equal(robot.normalize_action(chunk, arm_recording.state[12]), data["action_chunk"][12])
    np.testing.assert_allclose(
        robot.denormalize_action(data["action_chunk"][12], arm_recording.state[12]), chunk, atol=1e-5
    )
    for mistake, message in (
        (lambda: robot({"wrist": wrist}, [0, 0, 0]), "no picture for the camera 'front'"),
        (lambda: robot({"wrist": wrist / 255, "front": front}, [0, 0, 0]), "must be uint8"),
        (lambda: robot({"wrist": wrist, "front": front}, [0]), "must have 3 values"),
        (lambda: robot.denormalize_action(chunk), "relative: pass the state"),
    ):
        with pytest.raises(ConfigError, match=message):
            mistake()


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("resize", ["stretch", "pad", "crop"])
def test_the_preprocessors_resize_matches_the_builds_on_real_pictures(store, resize):
    built = build(LEROBOT / "cr5-v21", store, image_size=224, resize=resize, episodes=0)
    frame = next(next(reference.episodes(LEROBOT / "cr5-v21"))[3]["top"])
    camera = frame.reformat(format="rgb24", interpolation=0xC0002).to_ndarray()  # the build's flags, at full size
    ours = ShardLoader(built, 1).preprocessor()({"top": camera}, np.zeros(6))["image"]
    assert abs(ours.astype(int) - read_all(built, max_steps_per_episode=1)["image"][0]).mean() < 2


ROBOT = """
import sys
before = set(sys.modules)
import numpy as np
from roboshard.loaders import Preprocessor
image = np.zeros((480, 640, 3), np.uint8)
assert Preprocessor.load(sys.argv[1])({"front": image, "wrist": image}, [0, 0, 0])["image"].shape == (2, 3, 32, 64)
new = set(sys.modules) - before
print(*{name.split(".")[0] for name in new if "site-packages" in str(sys.modules[name])})
"""


def test_a_robot_needs_numpy_and_pillow_alone(arm, tmp_path):
    ShardLoader(arm, 1).preprocessor().save(tmp_path / "robot.json")
    assert set(python(ROBOT, tmp_path / "robot.json").split()) == {"numpy", "PIL"}


@pytest.mark.parametrize(
    ("text", "message"), [('{"format": 3}', "has format 3"), ('{"format": 1}', "not a saved"), ("[", "not a saved")]
)
def test_a_file_that_is_no_preprocessor(tmp_path, text, message):
    (tmp_path / "robot.json").write_text(text)
    with pytest.raises(ConfigError, match=message):
        Preprocessor.load(tmp_path / "robot.json")
