"""`doctor --rank`, on smooth reaches of which a few are spoiled."""

import csv
import io

import numpy as np
import pytest
import zarr

from testkit.support import build

TASKS = ("reach left", "reach right", "reach up")


def reach(chance, task, steps=None):
    """Six joints, which go to the task's goal at a pace and along a path of their own."""
    steps = steps or round((60 + 25 * task) * chance.uniform(0.8, 1.25))
    time = np.linspace(0, 1, steps)[:, None] ** chance.uniform(0.8, 1.25)
    goal = np.random.default_rng(task).uniform(-1, 1, 6) + chance.normal(0, 0.1, 6)
    path = goal * (3 * time**2 - 2 * time**3) + np.sin(np.pi * time) * chance.normal(0, 0.12, 6)
    return path + chance.normal(0, 0.05, 6) + chance.normal(0, 0.001, path.shape)


def write(folder, episodes, tasks):
    group, lengths = zarr.open_group(folder, mode="w", zarr_format=2), list(map(len, episodes))
    group.create_array("data/state", data=np.concatenate(episodes).astype(np.float32))
    actions = [np.concatenate([episode[1:], episode[-1:]]) for episode in episodes]
    group.create_array("data/action", data=np.concatenate(actions).astype(np.float32))
    group.create_array("data/instruction", shape=(sum(lengths),), dtype=str)[:] = np.repeat(
        np.take(TASKS, tasks), lengths
    )
    group.create_array("meta/episode_ends", data=np.cumsum(lengths))
    return folder


def ranked(run, source):
    status, printed, errors = run("doctor", source, "--rank", "--workers", 1)
    assert status == 0, errors
    return printed, list(csv.DictReader(io.StringIO(printed.removeprefix("\ufeff"))))


@pytest.mark.parametrize("seed", range(5))
def test_five_spoiled_episodes_among_a_hundred_are_in_the_first_ten(run, tmp_path, seed):
    chance = np.random.default_rng(seed)
    tasks = chance.integers(0, 3, 105)
    episodes = [reach(chance, task) for task in tasks]
    idle, shaky, short, mislabelled, copy, original = chance.choice(105, 6, replace=False).tolist()
    episodes[idle] = np.concatenate([episodes[idle][:1].repeat(30, axis=0), episodes[idle][::2]])
    episodes[shaky] += chance.normal(0, 0.01, episodes[shaky].shape)
    episodes[short] = reach(chance, tasks[short], steps=20)
    episodes[mislabelled] = reach(chance, (tasks[mislabelled] + 1) % 3, steps=len(episodes[mislabelled]))
    episodes[copy], tasks[copy] = episodes[original] + chance.normal(0, 1e-4, 6), tasks[original]

    rows = ranked(run, write(tmp_path / "source", episodes, tasks))[1]
    first_ten = {int(row["episode"]): row for row in rows[:10]}
    assert len(rows) == 105
    reasons = [first_ten[number]["worst"] for number in (idle, shaky, mislabelled, copy)]
    assert reasons == ["idle", "jerk", "distance", "near-duplicate"]
    assert float(first_ten[short]["relative_length"]) < 0.4
    assert first_ten[copy]["near_duplicate_of"] == str(original)


def test_bad_episodes_come_first_and_the_table_goes_back_to_a_build(run, recording, store, tmp_path):
    recording.edit_rows(1, lambda rows: rows[0].update(action=[float("nan")] * 5))
    printed, rows = ranked(run, recording.root)
    assert (rows[0]["episode"], rows[0]["worst"]) == ("2", "not a finite number")
    (tmp_path / "rank.csv").write_text(printed.replace("\n2,,,,,", "\n2,,,,yes,"))
    assert build(recording, store, edits=tmp_path / "rank.csv").episodes == 3


def test_one_episode_of_one_step_can_be_ranked(run, tmp_path):
    assert len(ranked(run, write(tmp_path / "source", [np.ones((1, 2))], [0]))[1]) == 1
