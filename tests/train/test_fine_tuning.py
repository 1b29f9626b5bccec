"""What people ask of a second run: --init, --ema, --keep-last, the loader's options and --wandb."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from roboshard import ConfigError
from roboshard.train import fit, load_policy
from roboshard.train.runs.folder import Run, find_checkpoint
from testkit.support import ROOT, command, metrics, read_all
from tests.train.runs import COUNTING, EXACT, RESTLESS, SMALL, flags, weights

AFFINE = "tests.policies:Affine"


def averages(run, step):
    return load_file(run / f"checkpoints/{step:08d}/ema.safetensors")


@pytest.mark.slow
def test_a_fine_tuned_run_starts_from_a_lower_loss_and_names_its_new_layers(arm, rover, tmp_path, caplog):
    options = SMALL | {"eval_freq": 0, "batch_size": 8}
    first = fit(arm, tmp_path / "first", episodes=[0, 1, 2], **options | {"steps": 40}).run
    fresh = fit(arm, tmp_path / "fresh", episodes=[4, 5], **options | {"steps": 1}).run
    tuned = fit(arm, tmp_path / "tuned", episodes=[4, 5], init=first, **options | {"steps": 1}).run
    assert metrics(tuned)[0]["loss"] < 0.5 * metrics(fresh)[0]["loss"]
    moments = load_file(tuned / "checkpoints/00000001/optimizer.safetensors")
    assert {int(count) for name, count in moments.items() if name.endswith("/step")} == {1}
    assert "made anew" not in caplog.text

    other = fit(rover, tmp_path / "other", init=f"{first}@40", **options | {"steps": 1, "lr": 0}).run
    (anew,) = [message for message in caplog.messages if "made anew" in message]
    before, after = weights(first, 40), weights(other, 1)
    changed = {name.rpartition(".")[0] or name for name in after if not torch.equal(after[name], before[name])}
    assert "action_head" in changed
    assert changed <= set(anew.rstrip(".").partition(": ")[2].split(", "))
    with pytest.raises(ConfigError, match="no weight in"):
        fit(arm, tmp_path / "unfit", init=first, policy=AFFINE, **options)


@pytest.mark.slow
def test_the_average_is_validated_deployed_and_resumed_exactly(arm, tmp_path):
    options = SMALL | {"policy": RESTLESS, "save_freq": 1}
    whole = fit(arm, tmp_path / "whole", ema=0.3, **options).run
    plain = fit(arm, tmp_path / "plain", **options).run
    branch = fit(resume=f"{whole}@3", output=tmp_path / "branch").run
    assert metrics(branch, *EXACT) == metrics(whole, *EXACT)
    torch.testing.assert_close(averages(branch, 6), averages(whole, 6), rtol=0, atol=0)
    torch.testing.assert_close(weights(whole, 6), weights(plain, 6), rtol=0, atol=0)
    assert metrics(whole)[-1]["val_loss"] != metrics(plain)[-1]["val_loss"]
    expected = {name: 0.3 * old + 0.7 * weights(whole, 6)[name] for name, old in averages(whole, 5).items()}
    torch.testing.assert_close(averages(whole, 6), expected)
    torch.testing.assert_close(dict(load_policy(whole).model.named_parameters()), expected)


@pytest.mark.slow
def test_keep_last_also_keeps_the_best_which_may_be_of_a_step_that_would_not_save(arm, tmp_path, monkeypatch):
    errors = iter([5.0, 2.0, 3.0, 4.0])
    monkeypatch.setattr("roboshard.train.loop.trainer.validate", lambda *_: {"val_action_error": next(errors)})
    fit(arm, tmp_path, policy=AFFINE, keep_last=2, save_freq=4, **SMALL | {"steps": 12})
    assert Run(tmp_path).steps() == [6, 8, 12]
    assert find_checkpoint(f"{tmp_path}@best").name == "00000006"


@pytest.mark.slow
def test_the_loaders_options_come_from_flags_and_yaml_and_a_resume_keeps_them(run, arm, rover, tmp_path):
    (tmp_path / "run.yaml").write_text(
        f"refs: [{arm.store}, {rover.store}]\n"
        "episodes: {arm: [2], rover: [0]}\n"
        "relative: {arm: {0: 0}, rover: false}\n"
        "augment: {brightness: 0.5}\n"
    )
    options = SMALL | {"policy": COUNTING, "batch_size": 50, "steps": 3, "output": tmp_path / "run"}
    assert run("train", "--config", tmp_path / "run.yaml", "--action-dim", 8, *flags(**options))[0] == 0
    row = metrics(tmp_path / "run")[-1]
    robots = [load_policy(tmp_path / "run", dataset=name) for name in (0, 1)]
    assert row["loss"] <= 6  # which is a mean of frame numbers, and the longer episodes are left out
    assert (row["val_loss/arm"], row["val_loss/rover"]) == pytest.approx((5.5, 2))
    assert [robot.model.spec.action_dim for robot in robots] == [8, 8]
    assert [bool(robot.preprocessor.relative) for robot in robots] == [True, False]
    settings = json.loads((tmp_path / "run/config.json").read_text())["settings"]
    assert settings["weights"] == [3, 7]
    assert float(settings["loader"]["augment_brightness"]) == 0.5
    assert run("train", "--resume", tmp_path / "run", "--steps", 4)[0] == 0
    assert "--action-dim was 8" in run("train", "--resume", tmp_path / "run", "--action-dim", 9)[2]
    assert "--stride was not set" in run("train", "--resume", tmp_path / "run", "--stride", 2)[2]


@pytest.mark.slow
def test_a_policy_with_windows_remembers_on_the_robot_what_it_saw_in_training(run, arm, tmp_path):
    options = SMALL | {"windows": "{state: [-2, 0]}", "output": tmp_path}
    assert "would not look at what --windows adds" in run("train", arm, *flags(**options))[2]
    assert run("train", arm, *flags(policy="tests.policies:Remembering", **options))[0] == 0
    robot = load_policy(tmp_path, action_steps=1)
    raw = read_all(arm, episodes=[0])["raw_state"]
    with torch.no_grad():
        seen = torch.tensor(read_all(arm, episodes=[0], windows={"state": [-2, 0]})["state_window"])
        expected = robot.preprocessor.denormalize_action(robot.model.predict({"state_window": seen})[:, 0].numpy())
    images = dict.fromkeys(("front", "wrist"), np.zeros((4, 4, 3), np.uint8))
    actions = [robot({"images": images, "state": state, "instruction": ""}) for state in raw]
    np.testing.assert_allclose(actions, expected, atol=1e-4)
    assert load_policy(fit(arm, tmp_path / "tuned", init=tmp_path, steps=1, num_workers=1).run).history_steps == 2


@pytest.mark.slow
def test_a_requeued_job_and_a_moved_store_resume_and_fine_tuning_stays_relative(run, arm, tmp_path, caplog):
    store, options = shutil.copytree(arm.store, tmp_path / "arm"), SMALL | {"policy": AFFINE, "steps": 2}
    selection = {"statistics": store, "stride": 2, "episodes": {str(store): "0:2"}}
    first = fit(store, tmp_path / "first", **selection, **options).run
    again = flags(**selection | {"episodes": json.dumps(selection["episodes"])}, **options | {"steps": 3})
    assert run("train", store, "--resume", first, *again)[0] == 0
    assert fit(store.rename(tmp_path / "moved"), resume=first, steps=4).finished
    first = fit(arm, tmp_path / "relative", relative={0: 0}, **options).run
    assert load_policy(fit(arm, tmp_path / "same", init=first, **options).run).preprocessor.relative == ((0, 0),)
    fit(arm, tmp_path / "absolute", init=first, relative=False, **options)
    assert "were relative, and these are not" in caplog.text


@pytest.mark.slow
def test_wandb_gets_the_version_ids_and_the_figures_offline(arm, tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    nowhere = "http://127.0.0.1:9"
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_X_DISABLE_STATS": "true"}
    offline |= {"WANDB_X_DISABLE_META": "true", "HOME": str(tmp_path)}
    offline |= dict.fromkeys(("WANDB_BASE_URL", "HTTP_PROXY", "HTTPS_PROXY"), nowhere)
    arguments = command("train", arm, *flags(output=tmp_path / "run", policy=AFFINE, wandb="robots", **SMALL))
    done = subprocess.run(arguments, env=os.environ | offline, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, f"{tmp_path}/run@6\n"), done.stderr

    # The file has a header of 7 bytes. Each record follows a checksum (4 bytes), its length (2) and its type (1).
    # These few records all fit into the file's first block.
    log = next(tmp_path.glob("run/wandb/offline-run-*/*.wandb")).read_bytes()
    offset = 7
    records = []
    while offset < len(log):
        length = int.from_bytes(log[offset + 4 : offset + 6], "little")
        records.append(Record.FromString(log[offset + 7 : offset + 7 + length]))
        offset += 7 + length
    (started,) = [record.run for record in records if record.HasField("run")]
    config = {item.key: json.loads(item.value_json) for item in started.config.update}
    assert (started.project, config["version_ids"]) == ("robots", [arm.id])
    items = [item for record in records for item in record.history.item]
    losses = [json.loads(item.value_json) for item in items if "loss" in (item.key, *item.nested_key)]
    assert losses == [row["loss"] for row in metrics(tmp_path / "run")]
