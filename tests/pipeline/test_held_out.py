"""What was held out is never trained on, no episode goes missing, and a version is rebuilt as it was."""

import json
import shlex

import numpy as np
import pytest

from roboshard import ConfigError, SourceError
from roboshard.store import Store, load_version
from roboshard.store.marks import Marks
from roboshard.train import fit
from testkit.recordings import Recording
from testkit.support import SHARED, assert_right, assert_same, build, needs_shared, read_all

TINY = {"policy": "tests.policies:Affine", "steps": 1, "batch_size": 2, "num_workers": 1}


def held_out(ref):
    return load_version(ref).numbers("val").tolist()


@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        ({"train": "0:2", "val": "2:3", "test": "3:4"}, [2, 3]),
        ({"train": "0:4", "Validation": [0, 2]}, [0, 2]),
        ({"train": "0:4", "val": "4:4"}, []),
        ({"valve": "0:2", "drawer": "2:4"}, []),
    ],
)
def test_lerobots_own_splits_are_held_out(recording, store, splits, expected):
    recording.edit_info(lambda info: info.update(splits=splits))
    assert held_out(build(recording, store, val_ratio=0)) == expected


def test_a_split_that_cannot_be_read_is_refused(recording, store):
    recording.edit_info(lambda info: info.update(splits={"val": "10%"}))
    with pytest.raises(SourceError, match="the split 'val'"):
        build(recording, store)


@pytest.mark.parametrize("first", [{"val_episodes": "1,4"}, {"val_ratio": 0.5}])
def test_a_dataset_that_grows_keeps_what_it_held_out(tmp_path, store, first):
    grown = Recording(tmp_path / "source", (3,) * 12, cameras=())
    before = build(grown, store, episodes="0:8", **first)
    middle = build(grown, store, episodes="0:10", stats_from=before)
    assert [number for number in held_out(build(grown, store, stats_from=middle)) if number < 8] == held_out(before)
    other = Recording(tmp_path / "other", (4,) * 12, cameras=())
    assert not set(held_out(before)) <= set(held_out(build(other, store, stats_from=before)))


def mark(ref, **kinds):
    version, marks = load_version(ref), Marks()
    for kind, numbers in kinds.items():
        marks = marks.marking(version, numbers, kind)
    marks.save(version.storage)


@pytest.mark.slow
def test_a_new_run_on_episodes_that_were_since_held_out_is_refused_with_the_build_that_mends_it(
    run, recording, store, tmp_path
):
    earlier = fit(build(recording, store, val_episodes=0), tmp_path / "earlier", **TINY).run
    mark(store, held_out=[2], rejected=[3])
    with pytest.raises(ConfigError, match="trains on episodes 2, which are marked as held out") as refusal:
        fit(store, tmp_path / "refused", **TINY)
    mended = run(*shlex.split(str(refusal.value).splitlines()[-1])[1:])[1].strip()
    assert (load_version(mended).numbers("train").tolist(), held_out(mended)) == ([1], [0, 2])
    assert fit(mended, tmp_path / "mended", **TINY).finished
    assert fit(resume=earlier, steps=2).finished


def test_a_copy_brings_the_marks_and_overrules_none(run, recording, store, tmp_path):
    mark(build(recording, tmp_path / "there", val_ratio=0), approved=[0])
    mark(build(recording, store, val_ratio=0), rejected=[0], held_out=[2])
    assert run("copy", store, tmp_path / "there")[0] == 0
    assert Marks.of_version(load_version(tmp_path / "there")).episodes == {0: "approved", 2: "held_out"}


def test_marks_follow_an_episodes_content_and_not_its_number(tmp_path, store):
    recording = Recording(tmp_path / "source", version=2)
    mark(build(recording, store, val_episodes=1), rejected=[0], held_out=[1])

    def marked(source, **options):
        version = load_version(build(source, store, **options))
        return Marks.load(version.storage).on(version).episodes

    assert marked(Recording(tmp_path / "other", (8, 8, 8)), val_ratio=0) == {}
    for options in ({"image_size": 16, "codec": "jpeg"}, {"state": "none"}, {"action": "force", "state": "success"}):
        assert marked(recording, val_episodes=1, **options) == {0: "rejected", 1: "held_out"}

    recording.data(1).rename(recording.data(7))
    recording.edit_rows(7, lambda rows: [row | {"episode_index": 7} for row in rows])
    listed = recording.root / "meta/episodes.jsonl"
    listed.write_text(listed.read_text().replace('"episode_index": 1', '"episode_index": 7'))
    with pytest.raises(ConfigError, match="Episodes 7 are marked as held out"):
        build(recording, store, cameras="none", val_ratio=0)


@pytest.mark.parametrize("version", [2, 3])
def test_rows_that_are_counted_and_have_no_record_are_not_dropped(tmp_path, store, version):
    recording = Recording(tmp_path / "source", version=version)
    if version == 3:
        recording.edit_records(lambda records: records[:3])
    else:
        listed = recording.root / "meta/episodes.jsonl"
        listed.write_text("".join(listed.read_text().splitlines(keepends=True)[:3]))
    recording.edit_info(lambda info: info.update(total_episodes=4))
    with pytest.raises(SourceError, match=r"(?s)episode 3: no record.*--exclude 3"):
        build(recording, store)
    assert_right(build(recording, store, exclude=3), recording, 0, 1, 2)
    recording.edit_info(lambda info: info.update(total_episodes=3, total_frames=32))  # so they are left-overs
    assert_right(build(recording, store), recording, 0, 1, 2)


@needs_shared
def test_the_awkward_dataset_with_rows_and_no_record(store):
    with pytest.raises(SourceError, match="episode 2: no record"):
        build(SHARED / "awkward/rows-without-a-record", store)


@pytest.mark.slow
def test_a_build_from_a_version_changes_only_what_is_stated(recording, store):
    options = {"image_size": 48, "resize": "pad", "codec": "jpeg", "chunk": 3, "normalize": "quantile"}
    first = build(recording, store, extra="force", val_ratio=0.4, **options)
    again = build(first.ref, store, image_size=None)
    assert_same(read_all(again, extra=["force"]), read_all(first, extra=["force"]))
    manifest = load_version(again).manifest
    assert (manifest.resize, manifest.recipe["val_ratio"], held_out(again)) == ("pad", 0.4, held_out(first))
    assert Store(store).tags() == {"latest": first.id}

    smaller = load_version(build(first.ref, store.with_name("small"), image_size=24, val_ratio=0))
    assert (smaller.manifest.build_options(), held_out(smaller)) == (
        manifest.build_options() | {"image_size": "24x24"},
        [],
    )
    for change in ({"resize": "stretch", "image_size": None}, {"image_size": "24x48"}):
        with pytest.raises(ConfigError, match="No robot could match"):
            build(first.ref, store, **change)
    unresized = build(build(recording, store).ref, store, episodes="0:3", image_size=None)
    assert_right(build(unresized.ref, store, image_size="32x64", resize="pad"), recording, 0, 1, 2)


@pytest.mark.slow
@needs_shared
def test_bridges_black_stand_ins_are_masked_in_a_copy_too(store):
    built = build(SHARED / "rlds/bridge_dataset", store, cameras="image_0,image_1,image_3")
    for data in map(read_all, (built, build(built.ref, store, episodes="0:9"))):
        assert np.array_equal(data["image_mask"], data["image"].any(axis=(2, 3, 4)))
        assert data["image_mask"].any(axis=0).tolist() == [True, True, False]


@pytest.mark.slow
def test_eval_cuts_no_episode_unless_told(run, tmp_path):
    env = "tests.environments:Patient-v0"
    assert run("ppo", env, "--steps", 8, "--num-envs", 1, "--rollout-steps", 8, "--output", tmp_path)[0] == 0

    def score(*flags):
        found = json.loads(run("eval", tmp_path, "--episodes", 1, "--json", *flags)[1])
        return found["success_rate"], found["mean_steps"]

    assert (score(), score("--max-steps", 20)) == ((1, 1200), (0, 20))
    assert "Say with --max-steps" in run("eval", tmp_path, "--env", "Endless-v0")[2]
