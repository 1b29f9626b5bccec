"""A run whose data, disk or machines fail."""

import os
import subprocess
import sys

import pytest
import torch

from roboshard import RoboshardError, StorageError
from roboshard.loaders import ShardLoader
from roboshard.train import fit
from roboshard.train.runs.folder import Run
from testkit import local_ray
from testkit.support import ROOT, command, metrics, wait_until
from tests.train.runs import EXACT, RESTLESS, SMALL, flags, status, two_ranks, weights

pytestmark = pytest.mark.slow

SELDOM = SMALL | {"log_freq": 100, "eval_freq": 0, "steps": 8}


def fail_after(count):
    """What a loader does once its keys have expired."""
    whole = ShardLoader.__iter__

    def batches(loader):
        for taken, batch in enumerate(whole(loader)):
            if taken == count:
                raise StorageError("The keys have expired.")
            yield batch

    return batches


def test_when_the_data_fails_the_run_saves_first_and_resumes_exactly(arm, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RoboshardError, match=r"expired\.\nStep 5 was saved first"):
        patch.setattr(ShardLoader, "__iter__", fail_after(5))
        fit(arm, tmp_path / "run", policy=RESTLESS, **SELDOM)
    assert (status(tmp_path / "run")["state"], Run(tmp_path / "run").steps()) == ("failed", [5])
    resumed = fit(resume=tmp_path / "run").run
    whole = fit(arm, tmp_path / "whole", policy=RESTLESS, **SELDOM).run
    assert metrics(resumed, *EXACT) == metrics(whole, *EXACT)
    torch.testing.assert_close(weights(resumed, 8), weights(whole, 8), rtol=0, atol=0)


def test_when_one_ranks_data_fails_the_other_saves(arm, tmp_path):
    (tmp_path / "expiring.py").write_text(
        "import os\nfrom tests.policies import Restless\n"
        "from tests.train.test_failures import ShardLoader, fail_after\n"
        "if os.environ['RANK'] == '1':\n    ShardLoader.__iter__ = fail_after(5)\n"
    )
    options = flags(output=tmp_path / "run", policy="expiring:Restless", **SELDOM)
    done = two_ranks(arm.ref, *options, PYTHONPATH=f"{tmp_path}:{ROOT}")
    assert (done.returncode, "expired.\nStep 5 was saved first" in done.stderr) == (1, True), done.stderr
    assert Run(tmp_path / "run").steps() == [5]


def test_a_disk_that_fills_between_checkpoints_is_named_and_the_run_has_failed(arm, tmp_path):
    arguments = command("train", arm, *flags(output=tmp_path, policy="tests.policies:Filling", save_freq=2, **SMALL))
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (done.returncode, f"error: Cannot write to {tmp_path}" in done.stderr) == (1, True), done.stderr
    assert "Traceback" not in done.stderr
    assert (status(tmp_path)["state"], Run(tmp_path).steps()) == ("failed", [2])


def test_a_ray_run_that_is_preempted_loses_a_node_and_is_stopped_ends_as_one_left_alone(arm, tmp_path, monkeypatch):
    monkeypatch.setenv("GATES", str(tmp_path))
    options = SMALL | {"policy": "tests.policies:Gated", "save_freq": 2, "steps": 10, "eval_freq": 0}
    assert two_ranks(arm.ref, *flags(output=tmp_path / "alone", **options)).returncode == 0
    run, log = tmp_path / "run", tmp_path / "job.log"
    for step in "357":
        (tmp_path / step).touch()

    def at(step, job):
        wait_until(lambda: (tmp_path / f"{step}.reached").exists() or job.poll() is not None, 180)
        assert job.poll() is None, log.read_text()

    with local_ray.nodes() as (environment, order), log.open("w") as output:
        order("add")
        arguments = [sys.executable, "jobs/train.py", arm.ref, *flags(output=run, ranks=2, **options)]
        job = subprocess.Popen(arguments, env=environment, cwd=ROOT, stdout=output, stderr=output)
        try:
            for step, failure in ((3, "preempt"), (5, "kill")):
                at(step, job)
                order(failure)
                os.remove(tmp_path / str(step))
                order("add")
            at(7, job)
        finally:
            job.kill()  # as Ray does 3 s after a job is stopped
        wait_until(Run(run).stop_request.exists)
        os.remove(tmp_path / "7")
        wait_until(lambda: status(run)["state"] == "stopped")
    assert Run(run).steps()[-1] == status(run)["step"] < 10
    assert two_ranks("--resume", run).returncode == 0
    assert metrics(run, *EXACT) == metrics(tmp_path / "alone", *EXACT)
    torch.testing.assert_close(weights(run, 10), weights(tmp_path / "alone", 10), rtol=0, atol=0)
