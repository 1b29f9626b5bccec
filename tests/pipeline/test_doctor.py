"""`roboshard doctor` names what a build would refuse, what it would handle, and what would harm a policy."""

import json
import os
import shutil

import numpy as np
import pytest

from roboshard.video_file import VideoFile
from testkit.recordings import FPS, Recording, write_video
from testkit.support import LEROBOT, needs_shared
from tests.pipeline.sources import test_lerobot_variants as variants
from tests.pipeline.sources.test_lerobot_damage import DAMAGE


@pytest.fixture
def doctor(run):
    def doctor(source, *flags):
        status, out, _ = run("doctor", os.fspath(source), "--json", "--workers", 1, *flags)
        report = json.loads(out)
        assert status == any(finding["level"] == "error" for finding in report["findings"])
        return {finding["kind"]: finding for finding in report["findings"]}

    return doctor


def episodes(*findings):
    return sorted(int(number) for finding in findings for number in finding["episodes"])


@pytest.mark.slow
@pytest.mark.parametrize("name", DAMAGE)
def test_it_names_the_episodes_that_a_build_refuses(doctor, recording, name):
    damage, bad, found = DAMAGE[name]
    damage(recording)
    errors = [finding for finding in doctor(recording).values() if finding["level"] == "error"]
    assert episodes(*errors) == bad
    assert any(found in "{kind}: {detail}".format(**finding) for finding in errors)


ODD = {
    "stale data pointer": lambda r: r.edit_records(lambda records: records[2].update({"data/file_index": 0})),
    "unreferenced files": lambda r: shutil.copy(r.video(0, 0), r.video(0, 9)),
    "unnamed task column": variants.unnamed_task_index,
    "rounded offsets": variants.late_in_a_long_file,
    "channels first": variants.channels_first,
    "unusual paths": lambda r: (r.root / "lisez moi é.txt").touch(),
    "timestamp drift": lambda r: r.edit_all_rows(lambda row: row | {"timestamp": row["timestamp"] * 1.37}),
    "unusable dataset": lambda r: r.edit_info(lambda info: info.update(codebase_version="v4.0")),
}


@pytest.mark.parametrize("kind", ODD)
def test_an_oddity_is_reported_only_where_it_is(doctor, recording, kind):
    before = doctor(recording, "--quick")
    ODD[kind](recording)
    assert doctor(recording, "--quick").keys() - before.keys() == {kind}


def test_what_every_test_recording_has(doctor, recording):
    found = doctor(recording)
    notes = {"stale totals", "stale splits", "restarting index", "task numbering", "column type"}
    assert found.keys() == notes | {"constant dimensions"}
    assert found["constant dimensions"]["detail"] == "1 of 5 in the action never change: d"


def test_cameras_idle_steps_and_instructions(run, doctor, tmp_path):
    recording = Recording(tmp_path / "source", (20, 20, 20, 20), version=2)
    write_video(recording.video(0, 0), [*range(4), *[4] * 16], 0)
    write_video(recording.video(0, 2), [40] * 20, 0)  # still, but so is the robot
    recording.edit_rows(
        2, lambda rows: [row | {k: rows[0][k] for k in ("action", "observation.state")} for row in rows]
    )
    with VideoFile(recording.video(1, 1), FPS) as video:
        for _ in range(20):
            video.add(np.full((32, 64, 3), 3, np.uint8))
    for path in recording.root.glob("meta/*.jsonl"):
        path.write_text(path.read_text().replace("lift the caf\\u00e9 cup", " "))
    found = doctor(recording)
    kinds = ("frozen camera: front", "blank camera: wrist", "idle steps", "missing instruction")
    assert [episodes(found[kind]) for kind in kinds] == [[0], [1], [2], [0, 1, 3]]
    assert "from step 4 to 19" in found[kinds[0]]["detail"]
    table = run("doctor", recording.root, "--workers", 1)[1]
    assert all(kind in table for kind in kinds)
    assert table.endswith("4 of 4 episodes are usable, with 80 steps.\n")


def test_a_recipe_may_choose_a_camera_by_its_new_name(doctor, recording, tmp_path):
    (tmp_path / "recipe.yaml").write_text("cameras: [scene]\nrename_camera: {front: scene}\n")
    assert doctor(recording, "--config", tmp_path / "recipe.yaml") == doctor(recording, "--cameras", "front")


def test_a_misspelled_recipe(run, recording, tmp_path):
    (tmp_path / "recipe.yaml").write_text("codec: jepg\n")
    assert "Did you mean 'jpeg'" in run("doctor", recording.root, "--config", tmp_path / "recipe.yaml")[2]


@needs_shared
def test_a_sound_real_recording_has_no_error_and_no_frozen_camera(doctor):
    found = doctor(LEROBOT / "droid-layout-v30", "--episodes", "0:1")
    assert [kind for kind in found if found[kind]["level"] == "error" or "camera" in kind] == []
