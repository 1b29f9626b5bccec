"""tests/released/ holds what the first release wrote, and every later one must read it. Never write it again."""

import hashlib
import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

from roboshard import ConfigError
from roboshard.loaders import ShardLoader
from roboshard.store import Store, load_version
from roboshard.store.marks import Marks
from roboshard.train import fit, load_policy
from roboshard.train.policies import Act
from roboshard.train.runs.records import read_metrics
from testkit.recordings import Recording, shown, shown_in
from testkit.support import build, metrics, read_all
from tests.policies import Affine

STORE = Path(__file__).parent / "released/format-1"
PPO = STORE.with_name("format-1-ppo")
ID = "9f6b834f4efa0d5f27e982b79c2176cfdedd4480519056f647e2aa37fe57e1df"
SAID = ["turn left"] * 3 + ["lift the café cup"] * 2


@pytest.mark.slow
def test_it_is_read_verified_and_copied(run, store):
    data = read_all(STORE, extra=["force"])
    assert data["raw_action"][:, :3].tolist() == [[0, 0, 0], [1, 0, 1], [2, 0, 2], [3, 1, 0], [4, 1, 1]]
    assert [[shown_in(image) for image in step] for step in data["image"]] == [[(r, 0), (r, 1)] for r in range(5)]
    assert data["instruction"].tolist() == SAID
    assert data["action_is_pad"].sum(1).tolist() == [0, 0, 1, 0, 1]
    np.testing.assert_allclose(data["action"][:, 0], (np.arange(5) - 1) / np.sqrt(2 / 3), rtol=1e-6)
    assert data["force"][:, 0].tolist() == [0, 0.25, 0.5, 0.75, 1]
    assert read_all(STORE, split="val", chunk=1, normalize="none")["action"][:, 0].tolist() == [3, 4]
    assert Store(STORE).provenance(ID).source == "example/source"
    assert run("verify", shutil.copytree(STORE, store.with_name("plain")), "--all")[0] == 0
    assert run("copy", STORE, store)[1].endswith(f"@{ID}\n")


def test_a_reader_made_from_the_specification_alone():
    def checked(path, sha256):
        data = (STORE / path.format(sha256)).read_bytes()
        assert hashlib.sha256(data).hexdigest() == sha256
        return data

    def table(entry):
        data, sums = (checked("objects/{}.npy", entry[part]["sha256"]) for part in ("data", "checksums"))
        blocks = [data[start : start + 16384] for start in range(0, len(data), 16384)]
        assert list(map(xxh3_64_intdigest, blocks)) == np.load(io.BytesIO(sums)).tolist()
        return np.load(io.BytesIO(data))

    manifest = json.loads(checked("versions/{}.json", (STORE / "tags/latest").read_text()))
    texts = json.loads(checked("objects/{}.json", manifest["instructions"]["sha256"]))
    assert [texts[number] for number in table(manifest["tracks"]["instruction"])] == SAID
    assert table(manifest["episodes"])[["start", "length", "split"]].tolist() == [(0, 3, 0), (3, 2, 1)]
    for row, entry in enumerate(table(manifest["index"])):
        shard = checked("shards/{}.tar", manifest["shards"][entry["shard"]]["sha256"])
        ranges = [shard[start : start + size] for start, size in zip(entry["offset"], entry["length"], strict=True)]
        assert list(map(xxh3_64_intdigest, ranges)) == entry["xxh3"].tolist()
        for place, camera in enumerate(manifest["cameras"]):
            picture = np.frombuffer(ranges[place], np.uint8).reshape(camera["height"], camera["width"], 3)
            assert shown(picture) == (row, place)
        assert table(manifest["tracks"]["action"])[row, 0] == row


@pytest.fixture
def released(tmp_path):
    """A store with marks, a loader's state, and a run that counted displacements and a gripper from the state.

    One dimension of its state and its action is rounding noise, which that release scaled up.
    """
    return shutil.copytree(STORE.with_name("format-1-run"), tmp_path / "released")


@pytest.mark.slow
def test_a_run_resumes_with_the_numbers_that_it_began_with(released):
    keys = ("step", "loss", "grad_norm", "val_loss", "val_action_error")
    expected = np.array(metrics(released / "run", *keys), float)
    assert load_policy(released / "run").preprocessor.relative == ((0, 0), (1, 1), (2, 2))
    assert fit(released / "arm", resume=released / "run").step == 4
    np.testing.assert_allclose(np.array(metrics(released / "run", *keys), float), expected, rtol=1e-5)
    with pytest.raises(ConfigError, match="are displacements"):
        ShardLoader(released / "arm", 4, relative=True)


def test_a_loaders_state_goes_on(released):
    saved = json.loads((released / "loader.json").read_text())
    with ShardLoader(released / "arm", 4, seed=3) as loader:
        loader.load_state_dict(saved["state"])
        assert next(iter(loader))["frame_index"].tolist() == saved["next_frames"]


def test_marks_stay_with_their_episodes_when_another_recording_comes(released, tmp_path):
    version = load_version(released / "arm")
    other = load_version(build(Recording(tmp_path / "other", (6, 6, 6)), released / "arm", val_ratio=0))
    assert json.loads((released / "arm/marks.json").read_text())["format"] == 2
    marks = Marks.load(version.storage)
    assert (marks.on(version).episodes, marks.on(other).episodes) == ({0: "approved", 1: "rejected", 2: "held_out"}, {})
    assert (marks.target, marks.count("held_out")) == (5, 2)  # episode 9 is in no version, and is kept by its number


@pytest.fixture
def own_train_py(tmp_path, monkeypatch):
    """The current folder has a train.py with a policy of the user's. Yields the file that it makes when it is run."""
    (tmp_path / "train.py").write_text("open('ran', 'w').close()\nfrom tests.policies import Affine as Mine\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    yield tmp_path / "ran"
    sys.modules.pop("train", None)


@pytest.mark.parametrize("name", ["cartpole", "tuned"])
def test_a_ppo_run_that_names_our_old_modules_goes_on_as_it_did_then(name, own_train_py, run, tmp_path):
    """Both name `train.tabletop` before their environment, and cartpole's model is `train.rl.models:ActorCritic`."""
    folder = shutil.copytree(PPO / name, tmp_path / name)
    assert run("eval", folder, "--episodes", 1)[0] == 0
    assert run("ppo", "--resume", folder, "--steps", 128)[0] == 0
    keys = ("step", "policy_loss", "value_loss", "entropy")
    then = [[row[key] for key in keys] for row in read_metrics(PPO / f"{name}-resumed.jsonl")]
    np.testing.assert_allclose(metrics(folder, *keys), then, rtol=1e-3, atol=1e-6)
    assert run("ppo", "--resume", folder, "--steps", 160)[0] == 0
    assert not own_train_py.exists()


@pytest.mark.slow
def test_a_policy_of_the_old_package_is_ours_and_a_new_runs_train_module_is_the_users(arm, own_train_py, tmp_path):
    old = fit(arm, tmp_path / "old", policy="roboshard.train.policies.act:Act", size="tiny", steps=1, num_workers=1).run
    for path in (old / "config.json", old / "checkpoints/00000001/checkpoint.json"):
        path.write_text(path.read_text().replace('"roboshard.train.', '"train.').replace('"format": 2', '"format": 1'))
    assert isinstance(load_policy(old).model, Act)
    assert fit(resume=old, steps=2).finished
    assert not own_train_py.exists()

    new = fit(arm, tmp_path / "new", policy="train:Mine", size="tiny", steps=1, num_workers=1).run
    assert isinstance(load_policy(new).model, Affine)
    assert own_train_py.exists()
