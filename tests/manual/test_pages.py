"""The commands and snippets of the README, the getting-started page and the how-to pages, as they stand there."""

import json
import os
import re

import pytest

from roboshard import ShardLoader, fit, open_version
from roboshard.store import load_version
from testkit import local_ray, peers, servers
from testkit.recordings import Recording
from testkit.support import ENVIRONMENT, LEROBOT, ROOT, build, free_port, metrics, needs_lerobot, needs_shared
from testkit.wan import save_vae
from tests.checkout import copy_checkout
from tests.days import Day, firsts, steps_of
from tests.loaders.integrations import openpi_stand_in
from tests.manual.reader import follow

SHORT_DEMO = {"roboshard demo\n": "roboshard demo --episodes 12 --steps 2\n"}
LENGTHS = (30, 40, 25, 35)


@pytest.fixture
def arm_source(tmp_path):
    """The reader's recording, in data/arm."""
    return Recording(tmp_path / "data/arm", LENGTHS)


@pytest.fixture
def arm_store(arm_source, tmp_path):
    """What an earlier page has built from it, in stores/arm."""
    return build(arm_source, tmp_path / "stores/arm", val_episodes=2)


@pytest.fixture
def lab(monkeypatch):
    """A client of an S3 server with the bucket `lab`."""
    with servers.moto("lab") as client:
        for name, value in servers.s3_variables(client).items():
            monkeypatch.setenv(name, value)
        yield client


def test_every_how_to_page_is_followed():
    tests = (ROOT / "tests/manual/test_pages.py").read_text() + (ROOT / "tests/format/test_webdataset.py").read_text()
    pages = [str(path.relative_to(ROOT)) for path in ROOT.glob("docs/how-to/*.md")]
    assert pages
    assert [page for page in pages if f'"{page}"' not in tests] == []


@pytest.mark.slow
@pytest.mark.parametrize("command", ["roboshard info absent", "make absent", "pip install '.[absent]'"])
def test_a_wrong_command_fails_its_page(tmp_path, command):
    (tmp_path / "page.md").write_text(f"```sh\n{command}\ntrue\n```\n")
    with pytest.raises(AssertionError, match="absent"):
        follow(tmp_path / "page.md", copy_checkout(tmp_path / "clone"))


@pytest.mark.slow
def test_the_readme(arm_source, tmp_path):
    outcome = follow("README.md", copy_checkout(tmp_path), SHORT_DEMO)
    assert re.search(r"success in \d+% of 12 episodes", outcome.printed)
    assert f"stores/arm@{load_version(tmp_path / 'stores/arm').id}" in outcome.printed
    (shapes,) = outcome.shapes
    assert shapes["batch.image"][1:] == [2, 3, 224, 224]
    assert shapes["batch.action_chunk"][1:] == [16, 5]


@pytest.mark.slow
def test_getting_started(tmp_path):
    replace = SHORT_DEMO | {"--steps 1400": "--steps 2", "--episodes 10": "--episodes 2", "8080": str(free_port())}
    outcome = follow("docs/getting-started.md", copy_checkout(tmp_path), replace)
    (shapes,) = outcome.shapes
    assert shapes["batch.image"] == [32, 2, 3, 64, 64]
    assert shapes["batch.action_chunk"] == [32, 16, 3]
    assert re.search(r"success in \d+% of 2 episodes", outcome.printed)
    demo = tmp_path / "roboshard-demo"
    assert (demo / "runs/act-1/checkpoints").is_dir()
    assert open_version(f"{demo}/tabletop@small").cameras[0].width == 48
    assert load_version(demo / "tabletop").id in (demo / "runs/mine/config.json").read_text()


@pytest.mark.slow
def test_own_recordings(arm_source, tmp_path):
    follow("docs/how-to/own-recordings.md", tmp_path, {"--steps 200": "--steps 2"})
    assert [episode.length for episode in open_version(tmp_path / "stores/arm").episodes] == list(LENGTHS)
    assert metrics(tmp_path / "runs/trial", "step")[-1] == (2,)
    for picture in ("episode-0.png", "trial.png"):
        assert (tmp_path / picture).read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_growing_dataset(tmp_path):
    Day(tmp_path / "data/monday", 1)
    Day(tmp_path / "data/tuesday", 2, version=2, backwards=True)
    Day(tmp_path / "data/wednesday", 3)
    follow("docs/how-to/growing-dataset.md", tmp_path, {"--steps 20": "--steps 2"})

    stores = tmp_path / "stores"
    found = steps_of(stores / "arm", said={1: "put the cup on the plate"})
    assert [serials[0] for serials in found.values()] == [1000, 1100, 1200, 2002, 2200, 3000, 3100, 3200]
    assert load_version(stores / "again").id == load_version(f"{stores}/arm@corrected").id
    assert firsts(stores / "wednesday") == {0: 3000, 1: 3100, 2: 3200}
    assert metrics(tmp_path / "runs/arm", "step")[-1] == (2,)
    assert len((tmp_path / "episodes.csv").read_text().splitlines()) == 7


@pytest.mark.slow
@needs_shared
def test_droid_on_a_cluster(lab, tmp_path):
    droid = LEROBOT / "droid-layout-v30"
    servers.upload(lab, droid, "droid_1.0.1", bucket="lab")
    clone = copy_checkout(tmp_path / "clone", "jobs")
    with local_ray.head() as cluster:
        follow("docs/how-to/droid-on-a-cluster.md", clone, {"--codec jpeg": "--codec jpeg --image-size 32"}, cluster)
    local = build(droid, tmp_path / "local", preset="droid", codec="jpeg", image_size=32, on_bad_episode="skip")
    assert load_version("s3://lab/stores/droid@first-build").id == local.id
    assert (clone / "droid.png").exists()


@pytest.mark.slow
def test_training_from_a_bucket(lab, arm_store, tmp_path):
    replace = {"--seconds 10": "--seconds 1", "--steps 200": "--steps 2"}
    outcome = follow("docs/how-to/train-from-a-bucket.md", tmp_path, replace)
    assert f"s3://lab/arm@{arm_store.id}" in (tmp_path / "runs/remote/config.json").read_text()
    assert "'samples': 105" in outcome.printed
    assert any((tmp_path / "cache").iterdir())


@pytest.mark.slow
def test_my_own_trainer(arm_store, tmp_path):
    outcome = follow("docs/how-to/own-trainer.md", tmp_path)
    (shapes,) = outcome.shapes
    assert shapes["predicted"][1:] == [16, 5]
    assert shapes["batch.action_chunk"][1:] == [50, 5]
    assert arm_store.id in (tmp_path / "preprocessor.json").read_text()


@pytest.mark.slow
def test_a_world_model(arm_store, tmp_path):
    save_vae(tmp_path / "Wan2.1_VAE.pth")
    outcome = follow("docs/how-to/world-model.md", tmp_path, {"--latent-stride 4": "--latent-stride 4 --image-size 32"})
    pixels, latents = outcome.shapes
    assert pixels["context"][1:] == [2, 2, 3, 128, 128]
    assert pixels["future"][1:] == [4, 2, 3, 128, 128]
    assert pixels["actions"][1:] == [16, 5]
    assert latents["present"][1:] == [2, 16, 1, 4, 4]
    assert latents["future"][1:] == [2, 16, 4, 4, 4]
    assert (tmp_path / "clip.png").exists()


@pytest.mark.slow
def test_running_on_a_robot(arm_store, tmp_path):
    fit(arm_store, tmp_path / "runs/first", size="tiny", steps=2, batch_size=4, num_workers=1)
    with ShardLoader(arm_store, 4) as loader:
        loader.preprocessor().save(tmp_path / "preprocessor.json")
    replace = {"8000": str(free_port()), 'answer["actions"]': 'served = answer["actions"]'}
    direct, remote = follow("docs/how-to/run-on-a-robot.md", tmp_path, replace).shapes
    assert direct["action"] == [5]
    assert remote["served"] == remote["actions"] == [16, 5]


@pytest.mark.slow
@needs_lerobot
def test_training_with_lerobot(arm_source, tmp_path):
    tiny = "chunk_size=8 n_action_steps=8 dim_model=32 n_heads=2 dim_feedforward=64 pretrained_backbone_weights=null"
    flags = [f"--policy.{setting}" for setting in [*tiny.split(), "device=cpu"]]
    flags += ["--steps=2", "--batch_size=4", "--num_workers=0", "--trackio.enable=false", "--output_dir=trained"]
    replace = {
        "path/to/roboshard": f"{copy_checkout(tmp_path / 'clone')}\nPATH={peers.PYTHON.parent}:$PATH",
        "--policy.type=act": " ".join(["--policy.type=act", *flags]),
    }
    follow("docs/how-to/lerobot.md", tmp_path, replace, peers.environment(tmp_path / "hub") | ENVIRONMENT)
    assert (tmp_path / "trained/checkpoints/000002/pretrained_model/model.safetensors").exists()


@pytest.mark.slow
def test_training_with_openpi(tmp_path):
    Recording(tmp_path / "data/libero", LENGTHS)
    openpi_stand_in.write(tmp_path / "src", tmp_path / "scripts")
    replace = {"path/to/roboshard": str(copy_checkout(tmp_path / "clone"))}
    python_path = os.pathsep.join(filter(None, [str(tmp_path / "src"), os.environ.get("PYTHONPATH")]))
    outcome = follow("docs/how-to/openpi.md", tmp_path, replace, {"PYTHONPATH": python_path})
    statistics, training = (json.loads(line) for line in outcome.printed.splitlines() if line.startswith("[["))
    assert (statistics[0], statistics[-1]) == (["--config-name", "pi05_libero"], False)
    assert (training[0], training[-1]) == (["pi05_libero", "--exp-name", "first"], True)
