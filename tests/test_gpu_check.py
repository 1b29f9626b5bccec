"""`make gpu-check`, which here runs on the CPU, and compiling for a GPU without one."""

import os
import subprocess
import sys

import pytest

from testkit.support import ROOT

pytestmark = pytest.mark.slow

NOT_INSTALLED = ("ray", "polars", "av", "loky", "tensorflow_datasets", "zarr")
WITH_A_BROKEN_WARP = """
import runpy, torch
from roboshard.loaders.batching import device_augment

device_augment._warp = lambda pixels, _: torch.randint_like(pixels, 256)
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""


def test_it_passes_without_the_pipelines_libraries_and_says_that_there_is_no_gpu(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({NOT_INSTALLED}))")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    arguments = ["make", "--silent", "gpu-check", f"PYTHON={sys.executable}"]
    done = subprocess.run(arguments, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("No GPU")
    for policy in ("act, batch 8", "flow, batch 8", "act, batch 8, --compile", "flow, batch 8, --compile"):
        for check in ("learns", "resumes", "a step", "data_wait"):
            assert f"| {policy}: {check} |" in done.stdout
    assert "| JPEG of" in done.stdout
    assert "| Wan, " in done.stdout


def test_it_takes_a_users_store_and_fails_on_pictures_that_differ(arm):
    def check(*arguments):
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        return subprocess.run([sys.executable, *arguments], env=environment, cwd=ROOT, capture_output=True, text=True)

    sound = check("-m", "benchmarks.gpu", arm.ref, "--only", "augment", "jpeg")
    assert sound.returncode == 0, sound.stdout + sound.stderr
    assert "JPEG was not timed: the store is raw." in sound.stdout
    broken = check("-c", WITH_A_BROKEN_WARP, arm.ref, "--only", "augment")
    assert broken.returncode == 1
    assert "MISSED" in broken.stdout, broken.stderr


@pytest.mark.parametrize("policy", ["act", "flow"])
def test_a_policy_compiles_for_an_h100(policy):
    pytest.importorskip("triton", reason="this build of torch has no Triton")
    arguments = [sys.executable, "-m", "tests.for_sm90", policy]
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.stdout.endswith("built\n"), done.stderr
    assert "bitwise_xor" in done.stdout  # the noise's hash was among the kernels
