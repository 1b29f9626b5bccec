"""Builds on real Ray clusters."""

import contextlib
import os
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata

import numpy as np
import psutil
import pytest
import yaml

from roboshard import ConfigError, pipeline
from roboshard.store import load_version
from roboshard.train import fit
from testkit import local_ray, rlds, wan
from testkit.recordings import Recording
from testkit.support import LEROBOT, ROOT, build, command, metrics, needs_shared, read_all, wait_until
from tests import formats

pytestmark = pytest.mark.slow

DROID = LEROBOT / "droid-layout-v30"


@pytest.fixture(scope="module")
def droid_store(tmp_path_factory):
    return tmp_path_factory.mktemp("ray") / "droid"


@pytest.fixture(scope="module")
def cluster(droid_store):
    with local_ray.head(DROID_STORE=str(droid_store)) as environment:
        yield environment


def run(arguments, environment, cwd=ROOT):
    return subprocess.run(
        list(map(str, arguments)), env=environment, cwd=cwd, capture_output=True, text=True, timeout=240
    )


@needs_shared
def test_the_bare_droid_job_gives_the_id_of_every_local_build(cluster, droid_store, tmp_path):
    done = run(["ray", "job", "submit", "jobs/shard_droid.py"], cluster)
    assert done.returncode == 0, done.stdout
    id = load_version(droid_store).id
    assert f"{droid_store}@{id}" in done.stdout
    assert not list(droid_store.glob("work/leases/*"))
    shutil.rmtree(droid_store)

    assert pipeline.build(DROID, droid_store, preset="droid", workers=1, progress=False).id == id
    shutil.rmtree(droid_store)

    copy = shutil.copytree(DROID, tmp_path / "copy", copy_function=shutil.copyfile)
    with psutil.Popen(command("build", copy, droid_store, "--preset", "droid"), stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: list(droid_store.glob("work/receipts/*")))
        process.kill()
    assert not (droid_store / "tags").exists()
    rerun = pipeline.build(copy, droid_store, preset="droid", progress=False)
    assert (rerun.id, rerun.shards_reused > 0, rerun.shards_written > 0) == (id, True, True)
    shutil.rmtree(droid_store)


def test_the_working_dir_form_with_arguments(cluster, arm_recording, store):
    job = ["python", "jobs/shard_lerobot.py", arm_recording.root, store, "--image-size", "32", "--shard-mb", "0.2"]
    done = run(["ray", "job", "submit", "--working-dir", ".", "--", *job], cluster)
    assert done.returncode == 0, done.stdout
    assert load_version(store).id == build(arm_recording, store.with_name("local"), image_size=32, shard_mb=0.2).id


def test_a_store_that_a_node_cannot_see_is_refused(cluster, arm_recording, tmp_path):
    # This path names one folder for the driver and another for the workers, as /data does on two machines.
    done = run(command("build", arm_recording.root, "/proc/self/cwd/store", "--ray", "auto"), cluster, cwd=tmp_path)
    assert done.returncode == 1
    assert "cannot see the store /proc/self/cwd/store" in done.stderr
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "store/shards").exists()


def test_the_training_job_on_two_ranks_matches_one_process(cluster, arm, tmp_path):
    flags = ["--size=tiny", "--steps=4", "--log-freq=1", "--batch-size=4", "--num-workers=1", "--ranks=2"]
    done = run(["ray", "job", "submit", "--", "jobs/train.py", arm.ref, "--output", tmp_path / "ray", *flags], cluster)
    assert (done.returncode, f"{tmp_path}/ray@4" in done.stdout) == (0, True), done.stdout
    fit(arm, tmp_path / "one", size="tiny", steps=4, log_freq=1, batch_size=8, num_workers=1)
    np.testing.assert_allclose(*(metrics(tmp_path / name, "loss") for name in ("ray", "one")), rtol=1e-3)


def test_jobs_are_executable():
    assert {os.access(path, os.X_OK) for path in ROOT.glob("jobs/*.py")} == {True}


def test_the_kuberay_job_has_a_token_and_the_ray_of_its_image():
    cluster = yaml.safe_load((ROOT / "jobs/kuberay.yaml").read_text())["spec"]["rayClusterSpec"]
    version = metadata.version("ray")
    assert (cluster["rayVersion"], cluster["authOptions"]) == (version, {"mode": "token"})
    assert f"FROM rayproject/ray:{version}-" in (ROOT / "jobs/Dockerfile").read_text()


def test_what_goes_into_the_image_is_enough_to_make_the_package(tmp_path):
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert rules[0] == "*"
    for name in (rule[1:] for rule in rules if rule.startswith("!")):
        subprocess.run(["cp", "-a", ROOT / name, tmp_path], check=True)
    flags = ["--no-deps", "--no-build-isolation", "--no-index", "--wheel-dir", tmp_path / "out"]
    done = run([sys.executable, "-m", "pip", "wheel", *flags, tmp_path], os.environ)
    assert done.returncode == 0, done.stderr
    with zipfile.ZipFile(next(tmp_path.glob("out/*.whl"))) as wheel:
        assert "roboshard/pipeline/build.py" in wheel.namelist()
    assert (tmp_path / "jobs/shard_droid.py").exists()


def test_a_workers_wait_for_the_hub_is_shown_by_the_driver(cluster):
    program = """if True:
        import logging, time
        from roboshard.pipeline.executors import open_executor
        def task(seconds):
            logging.getLogger("roboshard").warning("Waiting %d s, as it asks.", seconds)
            time.sleep(seconds)
        with open_executor(None, "auto") as executor:
            list(executor.run(task, [8, 8]))
    """
    assert run([sys.executable, "-c", program], cluster).stderr.count("Waiting 8 s, as it asks.") == 1


ENCODING = """
import logging, pathlib, sys, time
from roboshard import RoboshardError
from roboshard.pipeline.executors import open_encoders, open_executor

def task(gate):
    pathlib.Path(f"{gate}.reached").touch()
    while not pathlib.Path(gate).exists():
        time.sleep(0.05)

logging.basicConfig(stream=sys.stdout, format="%(message)s")
with open_executor(None, "auto") as executor, open_encoders(executor, gpus=2) as encoders:
    try:
        for gate in sys.argv[1:]:
            print([place for place, _ in encoders.run(task, [gate])], flush=True)
    except RoboshardError as error:
        print(error)
"""


def test_encoders_wait_for_gpus_outlive_a_node_and_give_up_when_the_last_is_lost(tmp_path):
    gates = tmp_path / "first", tmp_path / "second"
    with local_ray.nodes() as (environment, order):
        arguments, variables = [sys.executable, "-c", ENCODING, *gates], environment | {"ROBOSHARD_DEADLINE": "5"}
        with subprocess.Popen(arguments, env=variables, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert process.stdout.readline() == "Waiting for the cluster to offer a GPU.\n"
                order("add GPU")
                wait_until(tmp_path.joinpath("first.reached").exists)
                order("kill")
                gates[0].touch()
                order("add GPU")
                wait_until(tmp_path.joinpath("second.reached").exists)
                order("kill")
                printed = process.communicate(timeout=90)[0]
            finally:
                process.kill()
    assert "[0]" in printed
    assert "lost its last node with a GPU, and none has joined in 25 s" in printed


def test_a_build_outlives_a_worker_and_a_node(tmp_path, store):
    recording, flags = Recording(tmp_path / "source", (30,) * 10), ("--image-size=480", "--shard-mb=16", "--codec=zstd")

    def shards():
        return len(list(store.glob("shards/*")))

    def writers():
        with contextlib.suppress(psutil.Error):
            return [p for p in psutil.Process().children(True) if "ray::write_shard" in "".join(p.cmdline())]

    with local_ray.nodes() as (environment, order):
        order("add")
        arguments = command("build", recording.root, store, "--ray=auto", *flags)
        with subprocess.Popen(arguments, env=environment, stdout=subprocess.PIPE, text=True) as process:
            wait_until(lambda: shards() >= 2 and writers())[0].kill()
            wait_until(lambda: shards() >= 6)
            order("kill")
            at_the_loss, printed = shards(), process.communicate(timeout=120)[0]
    assert at_the_loss < shards()
    local = build(recording, tmp_path / "local", image_size=480, shard_mb=16, codec="zstd", workers=2)
    assert printed.splitlines()[-1] == f"{store}@{local.id}"


@pytest.mark.parametrize("format", ["hdf5", "zarr"])
def test_a_single_file_with_depth_is_the_same_on_ray(cluster, tmp_path, store, format):
    folder = formats.write(format, tmp_path / "source", front=formats.rgb(), depth=formats.millimetres())
    source = folder / "demos.hdf5" if format == "hdf5" else shutil.make_archive(f"{folder}.zarr", "zip", folder)
    flags = ["--image-size", "native", "--depth", "depth", "--depth-unit", "mm", "--fps", "20", "--ray", "auto"]
    done = run(command("build", source, store, *flags), cluster)
    assert done.returncode == 0, done.stderr
    assert load_version(store).id == build(source, tmp_path / "local", depth="depth", depth_unit="mm", fps=20).id


def test_an_rlds_build_with_latents_is_the_same_on_ray(cluster, tmp_path, store):
    features = rlds.schema({"observation/image": (32, 64), "action": 2})
    source = rlds.write(tmp_path / "source", "plain", features, train=[[{"length": 6}] * 2] * 2)
    flags = ["--preset", "none", "--image-size", "16"]
    done = run([sys.executable, "jobs/shard_openx.py", source, store, *flags], cluster)
    assert done.returncode == 0, done.stderr
    assert load_version(store).id == build(source, tmp_path / "local", preset="none", image_size=16).id

    wan.save_vae(tmp_path / "vae.pth")
    done = run(
        command("build", source, store, *flags, "--latents", "clip", "--vae", tmp_path / "vae.pth", "--ray", "auto"),
        cluster,
    )
    assert done.returncode == 0, done.stderr
    assert "warning: The cluster has no GPU, so latents are encoded on its CPUs" in done.stderr
    with pytest.raises(ConfigError, match="--gpus is 999, and torch sees"):
        build(source, tmp_path / "local", preset="none", latents="clip", vae=tmp_path / "vae.pth", gpus=999)
    local = build(source, tmp_path / "local", preset="none", image_size=16, latents="clip", vae=tmp_path / "vae.pth")
    np.testing.assert_allclose(*(read_all(ref, layer="clip")["latent"] for ref in (store, local)), atol=0.02)
