"""Runs: their folders, stopping, resuming and ranks."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from itertools import islice
from unittest import mock

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from roboshard import ConfigError, DamagedError
from roboshard.cli.main import main
from roboshard.train import fit, load_policy
from roboshard.train.loop import world
from roboshard.train.loop.config import TrainConfig
from roboshard.train.loop.data import TrainingData
from roboshard.train.loop.learner import DivergedError, learning_rate
from roboshard.train.loop.plan import make_plan
from roboshard.train.loop.trainer import Trainer
from roboshard.train.runs.folder import Run
from testkit.support import ROOT, build, command, flip_byte, free_port, metrics, read_all
from tests.train.runs import COUNTING, EXACT, RESTLESS, SMALL, flags, status, two_ranks, weights

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def finished(arm, tmp_path_factory):
    return fit(arm, tmp_path_factory.mktemp("runs") / "done", policy=RESTLESS, save_freq=2, **SMALL).run


def assert_close_metrics(run, other_run):
    actual = np.array(metrics(run, *EXACT), float)
    expected = np.array(metrics(other_run, *EXACT), float)
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


def test_the_defaults():
    config = TrainConfig.parse({})
    assert (config.batch_size, config.steps, config.seed, config.num_workers) == (16, 20_000, 1000, 4)
    assert (config.eval_freq, config.log_freq, config.save_checkpoint, config.save_freq) == (1000, 100, True, 5000)


@pytest.mark.slow
def test_a_run_folder_from_a_yaml_file_and_flags(arm, tmp_path, capsys):
    run = tmp_path / "my run"
    (tmp_path / "train.yaml").write_text(f"refs: [{arm.store}]\nsize: tiny\nbatch-size: 4\nsteps: 99\nlog_freq: 2\n")
    assert main(["train", *flags(config=tmp_path / "train.yaml", output=run, steps=5, save_freq=3, eval_freq=4)]) == 0
    assert capsys.readouterr().out == f"{run}@5\n"
    config = json.loads((run / "config.json").read_text())
    assert (config["refs"], config["settings"]["job_name"]) == ([arm.ref], "act")
    rows = metrics(run)
    assert [(row["step"], "val_loss" in row) for row in rows] == [(2, False), (4, True), (5, True)]
    assert all(row["samples_per_s"] > 0 and 0 < row["data_wait"] < 1 for row in rows)
    drawn = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in drawn] == [(r["step"], pytest.approx(r["loss"])) for r in rows]
    assert sorted(os.listdir(run / "checkpoints")) == ["00000003", "00000005"]
    assert {path.suffix for path in run.glob("checkpoints/*/*")} == {".json", ".safetensors"}
    assert status(run)["state"] == "finished"


@pytest.mark.slow
def test_checkpoints_can_be_turned_off(arm, tmp_path):
    assert main(["train", arm.ref, *flags(output=tmp_path, policy=COUNTING, save_checkpoint="false", **SMALL)]) == 0
    with pytest.raises(ConfigError, match="has no checkpoint"):
        load_policy(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["act", "flow"])
def test_a_branch_repeats_the_losses_and_weights_bit_for_bit(arm, tmp_path, policy):
    whole = fit(arm, tmp_path / "whole", policy=policy, augment=True, save_freq=3, **SMALL | {"log_freq": 2}).run
    branch = fit(resume=f"{whole}@3", output=tmp_path / "branch").run
    assert metrics(branch, *EXACT) == metrics(whole, *EXACT)
    torch.testing.assert_close(weights(branch, 6), weights(whole, 6), rtol=0, atol=0)


@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit_on_its_pinned_version(arm, arm_recording, finished, tmp_path):
    store, run = shutil.copytree(arm.store, tmp_path / "arm"), tmp_path / "run"
    arguments = command("train", store, *flags(output=run, policy=RESTLESS, save_freq=2, **SMALL))
    killed = subprocess.run(arguments, env=os.environ | {"SIGNAL_AT": "SIGKILL:6"}, cwd=ROOT, capture_output=True)
    assert (killed.returncode, Run(run).steps(), len(metrics(run))) == (-signal.SIGKILL, [2, 4], 5)
    with open(run / "metrics.jsonl", "a") as file:
        file.write('{"step": 6, "lo')
    (run / "checkpoints/.draft").mkdir()
    build(arm_recording, store, chunk=2)  # moves the tag
    assert fit(resume=run).finished
    assert metrics(run, *EXACT) == metrics(finished, *EXACT)
    assert len(os.listdir(run / "checkpoints")) == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_saves_and_exits(arm, finished, tmp_path, monkeypatch, name):
    monkeypatch.setenv("SIGNAL_AT", f"{name}:1")
    with pytest.raises(SystemExit, match="143"):
        main(["train", arm.ref, *flags(output=tmp_path, policy=RESTLESS, **SMALL)])
    assert (status(tmp_path)["state"], Run(tmp_path).steps()) == ("stopped", [1])
    assert main(["train", "--resume", str(tmp_path)]) == 0
    assert metrics(tmp_path, *EXACT) == metrics(finished, *EXACT)


@pytest.mark.slow
def test_two_ranks_match_one_with_twice_the_batch(arm, tmp_path):
    torchrun = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {free_port()} --nproc-per-node 2"
    arguments = [sys.executable, *torchrun.split(), "-m", "roboshard", "train", arm.ref]
    arguments += flags(output=tmp_path / "two", policy="flow", **SMALL)
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=240)
    assert (done.returncode, done.stdout) == (0, f"{tmp_path}/two@6\n"), done.stderr
    one = fit(arm, tmp_path / "one", policy="flow", **SMALL | {"batch_size": 8}).run
    assert_close_metrics(tmp_path / "two", one)


@pytest.mark.slow
def test_a_signal_to_one_rank_stops_both_and_one_process_goes_on(arm, tmp_path):
    done = two_ranks(arm.ref, *flags(output=tmp_path, policy=RESTLESS, **SMALL), SIGNAL_AT="SIGTERM:2")
    assert (done.returncode, status(tmp_path)["state"], Run(tmp_path).steps()) == (143, "stopped", [2])
    assert "Traceback" not in done.stderr
    fit(resume=tmp_path, batch_size=8)
    assert json.loads((tmp_path / "checkpoints/00000006/checkpoint.json").read_text())["loader"]["position"] == 48


@pytest.mark.slow
def test_the_tasks_of_an_srun_step_train_together(arm, tmp_path):
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.[1-2],other", "SLURM_JOB_ID": "7"}
    step |= {"SLURM_STEP_ID": "0", "MASTER_PORT": str(free_port())}
    arguments = command("train", arm.ref, *flags(output=tmp_path, policy=COUNTING, **SMALL))
    environments = (os.environ | step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01")
    tasks = [subprocess.Popen(arguments, env=own, cwd=ROOT, stdout=subprocess.PIPE, text=True) for own in environments]
    try:
        assert [task.communicate(timeout=240)[0] for task in tasks] == [f"{tmp_path}@6\n", ""]
    finally:
        for task in tasks:
            task.kill()
    assert json.loads((tmp_path / "checkpoints/00000006/checkpoint.json").read_text())["loader"]["position"] == 48


@pytest.mark.slow
def test_ranks_that_seldom_log_stop_at_the_same_step(arm, tmp_path):
    options = SMALL | {"log_freq": 100, "eval_freq": 0}
    done = two_ranks(arm.ref, *flags(output=tmp_path, policy=RESTLESS, **options), SIGNAL_AT="SIGTERM:2")
    assert (done.returncode, Run(tmp_path).steps()) == (143, [3]), done.stderr
    assert json.loads((tmp_path / "checkpoints/00000003/checkpoint.json").read_text())["window"]["steps"] == 3


@pytest.mark.slow
def test_a_failing_rank_ends_all_ranks_with_its_own_error(arm, tmp_path):
    done = two_ranks(arm.ref, *flags(output=tmp_path, policy="tests.policies:Failing", **SMALL))
    assert (done.returncode, "error: rank 1's own error" in done.stderr) == (1, True), done.stderr


def test_a_world_size_of_1_does_not_change_which_gpus_are_used(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert (world.is_launched(), world.gpu_numbers(None)) == (False, [0])
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("RANK", "0")
    assert (world.is_launched(), world.gpu_numbers(None)) == (True, [0, 1, 2, 3])


@pytest.mark.slow
def test_each_gpus_process_gets_the_settings_as_they_were_given(run, arm, rover, tmp_path, monkeypatch):
    (tmp_path / "run.yaml").write_text(
        json.dumps({"refs": {arm.ref: 1, rover.ref: 900}, "output": str(tmp_path / "a")})
    )
    launches = []
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("roboshard.train.loop.world.gpu_numbers", lambda _: [0, 1])
        patch.setattr("roboshard.train.loop.world.launch", lambda count, arguments: launches.append(arguments))
        run("train", "--config", tmp_path / "run.yaml", *flags(**SMALL | {"steps": 1}))
    assert run(*launches[0])[0] == 0
    assert json.loads((tmp_path / "a/config.json").read_text())["settings"]["weights"] == [1, 900]


@pytest.mark.slow
def test_a_branch_that_died_before_it_saved_resumes_from_its_origin(arm, tmp_path):
    cameras = {"only": {arm.store: "wrist"}}
    first = fit(arm.store, tmp_path / "a", cameras=cameras, relative={"a": 0}, **SMALL | {"steps": 2}).run
    expected = metrics(fit(resume=first, output=tmp_path / "b", steps=4, save_checkpoint=False).run, *EXACT)
    assert metrics(fit(resume=tmp_path / "b").run, *EXACT) == expected
    assert json.loads((tmp_path / "b/config.json").read_text())["resumed_from"] == f"{first}@2"


@pytest.mark.slow
def test_accumulation_matches_a_larger_batch(arm, tmp_path):
    whole = fit(arm, tmp_path / "whole", grad_accumulation=1, **SMALL | {"batch_size": 8}).run
    halves = fit(arm, tmp_path / "halves", grad_accumulation=2, **SMALL | {"batch_size": 4}).run
    assert_close_metrics(whole, halves)


def test_a_loss_that_is_not_finite_names_its_samples_and_saves_no_harm(arm, tmp_path):
    with pytest.raises(DivergedError, match=r"on 1 of 4 samples: arm episode 4 frame 7\."):
        fit(arm, tmp_path, policy="tests.policies:Fragile", save_freq=1, **SMALL | {"steps": 30, "eval_freq": 0})
    assert "episode 4 frame 7" in status(tmp_path)["error"]
    assert all(value.isfinite().all() for value in weights(tmp_path, Run(tmp_path).steps()[-1]).values())


@pytest.mark.slow
def test_a_bad_step_that_is_noticed_late_changes_no_weight_and_is_the_one_named(arm, tmp_path):
    options = SMALL | {"policy": "tests.policies:Fragile", "steps": 30, "eval_freq": 0}
    with pytest.raises(DivergedError) as at_once:
        fit(arm, tmp_path / "a", save_freq=1, **options)
    plan = make_plan({"refs": arm, "output": tmp_path / "b", **options, "log_freq": 100})
    alone = world.World(CPU)
    with contextlib.closing(TrainingData(plan, alone)) as data, pytest.raises(DivergedError) as late:
        trainer = Trainer(plan, alone, data)
        trainer.run(None, lambda: False)
    good = Run(tmp_path / "a").steps()[-1]
    assert str(late.value) == str(at_once.value)
    assert trainer.learner.step == good
    assert data.samples_seen == 4 * (good + 2)  # The bad step and the one after it had both taken a batch.
    torch.testing.assert_close(dict(trainer.policy.state_dict()), weights(tmp_path / "a", good), rtol=0, atol=0)


@pytest.mark.slow
def test_a_mixtures_shares_and_its_validation_in_recorded_units(arm, rover, tmp_path):
    options = SMALL | {"batch_size": 100, "steps": 20, "log_freq": 20, "eval_freq": 20}
    (row,) = metrics(fit({arm: 1, rover: 3}, tmp_path, policy=COUNTING, **options).run)
    assert row["second"] == pytest.approx(0.75, abs=0.03)
    errors, frames = [], []
    for name, ref in (("arm", arm), ("rover", rover)):
        held_out, robot = read_all(ref, split="val"), load_policy(tmp_path, dataset=name)
        varies = robot.preprocessor.action.vector("scale") != 0
        for step, state in enumerate(held_out["raw_state"]):
            images = dict.fromkeys(("front", "wrist", "hand"), np.zeros((4, 4, 3), np.uint8))
            truth = held_out["raw_action"][step:]
            guess = robot.chunk({"images": images, "state": state, "instruction": ""})[: len(truth)]
            errors += list((abs(guess - truth) * varies).ravel())
        frames += list(held_out["frame_index"])
    assert (row["val_action_error"], row["val_loss"]) == pytest.approx((np.mean(errors), np.mean(frames)), rel=1e-5)
    with pytest.raises(ConfigError, match="Choose from: arm, rover"):
        load_policy(tmp_path)


@pytest.mark.slow
def test_ensembling_and_playing_chunks(arm, tmp_path):
    fit(arm, tmp_path, policy=COUNTING, normalize="none", chunk=3, **SMALL)
    images = dict.fromkeys(("front", "wrist"), np.zeros((90, 70, 3), np.uint8))

    def actions(robot):
        robot.reset()
        return [robot({"images": images, "state": [x, 0, 0], "instruction": "go"})[0] for x in (0, 10, 20, 30)]

    assert actions(load_policy(tmp_path, action_steps=2)) == [0, 1, 20, 21]
    halving = load_policy(tmp_path, ensemble=np.log(2))
    expected = [0, (1 + 10 / 2) / 1.5, (2 + 11 / 2 + 20 / 4) / 1.75, (12 + 21 / 2 + 30 / 4) / 1.75]
    assert actions(halving) == actions(halving) == pytest.approx(expected)
    with pytest.raises(ConfigError, match="dictionaries with"):
        halving({"images": images})


def test_a_relative_cache_dir_is_the_same_folder_on_every_machine(arm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert make_plan({"refs": arm, "output": "run", "cache_dir": "cache"}).config.cache_dir == str(tmp_path / "cache")


def test_the_schedule():
    cosine = TrainConfig(lr=1.0, steps=104, warmup_steps=4)
    assert [learning_rate(cosine, step) for step in (1, 4, 5, 55, 104)] == pytest.approx(
        [0.25, 1, 1, 0.505, 0.01], 0.03
    )
    assert learning_rate(TrainConfig(lr=2.0, lr_schedule="constant", warmup_steps=0), 9999) == 2


def test_nothing_in_a_run_is_overwritten_or_quietly_changed(arm, rover, finished):
    before = {path: path.read_bytes() for path in finished.rglob("*") if path.is_file()}
    for options, message in [
        ({"refs": arm, "output": finished}, "holds a run"),
        ({"resume": f"{finished}@2"}, "Give a new --output"),
        ({"resume": f"{finished}@3"}, "Choose from: 2, 4, 6"),
        ({"resume": finished, "seed": 1}, "--seed was 1000"),
        ({"resume": finished, "steps": 5}, "past --steps 5"),
        ({"resume": finished, "refs": rover}, "trained on"),
    ]:
        with pytest.raises(ConfigError, match=message):
            fit(**options)
    with Run(finished).held(), pytest.raises(ConfigError, match="Another process"):
        fit(resume=finished, steps=7)
    assert before == {path: path.read_bytes() for path in finished.rglob("*") if path.is_file()}


def test_a_damaged_or_newer_checkpoint_is_refused(finished, tmp_path):
    copy = shutil.copytree(finished / "checkpoints/00000006", tmp_path / "copy")
    (copy / "optimizer.safetensors").unlink()
    assert load_policy(copy).model.calls == 6
    flip_byte(copy / "model.safetensors", -1)
    with pytest.raises(DamagedError, match=r"model\.safetensors"):
        load_policy(copy)
    (copy / "checkpoint.json").write_text('{"format": 3}')
    with pytest.raises(ConfigError, match="has format 3"):
        load_policy(copy)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": "atc"}, "Did you mean 'act'"),
        ({"policy": "os:system"}, "no subclass of Policy"),
        ({"stpes": 3}, "Did you mean '--steps'"),
        ({"batch_size": 0}, "--batch-size must be"),
        ({"weights": "1,2"}, "2 numbers for 1 datasets"),
        ({"gpus": "1000"}, "`none` uses the CPU"),
        ({"policy": "flow", "observe": "latents"}, "has no clip layer"),
        ({"backbone_weights": __file__}, "not a safetensors file"),
    ],
)
def test_a_wrong_setting_is_one_message_and_leaves_no_run(arm, tmp_path, capsys, options, message):
    assert main(["train", arm.ref, *flags(output=tmp_path / "run", size="tiny", **options)]) != 0
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_samples_noise_follows_its_position_in_the_interleaved_order(arm, tmp_path):
    def seeds(batch_size, rank, ranks, state=None):
        plan = make_plan({"refs": arm, "output": tmp_path, **SMALL, "order": "interleaved", "batch_size": batch_size})
        with mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(ranks)):
            data = TrainingData(plan, world.World(CPU, rank, ranks))
        with contextlib.closing(data):
            state = state or data.loader.state_dict()
            data.loader.load_state_dict(state)
            batches = list(islice(data.batches(), 2))
        row_by_seed = {}
        for batch in batches:
            for seed, row in zip(batch["seed"], batch["raw_action"][:, 0], strict=True):
                row_by_seed[int(seed)] = int(row)
        return state, row_by_seed

    state, alone = seeds(6, 0, 1)
    assert len(alone) == 12
    assert seeds(3, 0, 2, state)[1] | seeds(3, 1, 2, state)[1] == alone


def test_a_local_run_records_the_global_order_and_a_resume_keeps_it(finished):
    assert json.loads((finished / "config.json").read_text())["settings"]["order"] == "global"
    with pytest.raises(ConfigError, match="--order was global, and --resume cannot change it"):
        fit(resume=finished, order="interleaved", steps=7)
