"""A value that would ruin the statistics makes a bad episode, and `doctor` names lesser ones."""

import json

import numpy as np
import pytest

from roboshard import SourceError
from roboshard.pipeline.outliers import find_extreme_values
from roboshard.store import load_version
from testkit.support import build
from tests import formats


def changed(*changes):
    action = formats.ACTION.copy()
    for row, dimension, value in changes:
        action[row, dimension] = value
    return action


@pytest.mark.slow
@pytest.mark.parametrize("format", formats.WRITERS)
def test_one_action_of_a_million(format, tmp_path, store):
    source = formats.write(format, tmp_path / "source", action=changed((6, 2, -1e6)))
    with pytest.raises(SourceError, match=r"episode 1: value far out: dimension 2 of its action is -1e\+06 at step 1"):
        build(source, store, preset="none")
    skipped = build(source, store, preset="none", on_bad_episode="skip", val_ratio=0)
    assert skipped.skipped == (1,)
    assert load_version(skipped).manifest.action.dimensions[2].min == -9
    assert build(source, store, preset="none", keep_outliers=True).samples == 12


def found(column):
    episodes = dict(enumerate(np.split(np.float32(column)[:, None], 10)))
    readers = {number: values.copy for number, values in episodes.items()}
    return [outlier.episode for outlier in find_extreme_values(readers, dimensions=[0])]


def test_what_is_far_out_and_what_is_only_large():
    noise, steps = np.random.default_rng(0).normal(size=1000), np.arange(1000)
    assert found(np.where(np.isin(steps, [5, 6, 950]), [3e38, 1e6] * 500, noise)) == [0, 9]
    assert found(np.where(steps == 500, 65535, 0)) == [5]
    assert found(np.where(steps // 100 == 3, 1e6 + noise, noise)) == [3]
    assert found(np.where(steps == 500, 4095, noise / 1000)) == []  # a parked joint that moves once
    assert found(np.where(steps % 3, 0, 65535)) == []  # a gripper
    assert found(1.7e9 + 200 * steps) == []  # a clock
    assert found(np.where(steps < 30, 1.5**steps, noise)) == []  # a force that builds up


def test_the_doctor_names_lesser_outliers_and_jumps(run, recording):
    def findings():
        status, out, _ = run("doctor", recording.root, "--quick", "--json", "--workers", 1)
        assert status == 0
        return {each["kind"]: each["episodes"] for each in json.loads(out)["findings"] if " in the " in each["kind"]}

    assert findings() == {}
    recording.edit_rows(0, lambda rows: rows[12]["action"].__setitem__(4, 50.0))
    recording.edit_rows(1, lambda rows: [row["observation.state"].__setitem__(0, 0.0) for row in rows[9:]] and None)
    now = findings()
    assert now["outlier in the action"]["1"].startswith("dimension 4 (e) is 50 at step 3")
    assert now["jump in the state"]["3"].startswith("dimension 0 (observation.state[0]) changes by -18.5 at step 6")
    assert "at step 3" in run("doctor", recording.root, "--quick", "--workers", 1)[1]
