"""Several folders in one version, at once or day by day."""

import re
import shutil
import time

import numpy as np
import pytest
import zarr

from roboshard import ConfigError, SourceError
from roboshard.store import Store, load_version
from roboshard.store.origins import Origins
from testkit.recordings import Recording
from testkit.support import build, python, read_all
from tests import days, formats
from tests.days import Day, firsts, steps_of, zarr_day

FIRSTS = dict(enumerate([1000, 1100, 1200, 2000, 2100, 2200, 3000, 3100]))
APPEND = {"renumber": True, "fps": 10}


@pytest.fixture(scope="module")
def merged(week, tmp_path_factory):
    return build(week, tmp_path_factory.mktemp("merged") / "arm", fps=10)


def test_three_formats_at_once(merged):
    assert firsts(merged) == FIRSTS
    batches = read_all(merged)
    assert batches["episode_index"].tolist() == np.repeat(range(8), [6, 9, 4, 6, 9, 4, 5, 7]).tolist()
    assert np.isnan(load_version(merged).track("reward").span(0, 50)[:, 0]).tolist() == [False] * 38 + [True] * 12
    assert load_version(merged).manifest.action.names == list(days.ACTION)


def test_day_by_day_writes_only_the_new_shards_and_reports_all_growth(week, store):
    build(week[0], store)
    for day in week[1:]:
        before = {path: path.stat() for path in store.rglob("*") if path.is_file()}
        built = build(day, store, append_to=store, **APPEND)
        assert all(path.stat().st_mtime_ns == was.st_mtime_ns for path, was in before.items() if path.suffix == ".tar")
        size = sum(path.stat().st_size for path in store.rglob("*") if path.is_file())
        assert built.growth == size - sum(was.st_size for was in before.values()) > built.bytes
    assert firsts(store) == FIRSTS
    assert Origins.of_version(load_version(store)).find(4) == (str(week[1]), 1)


def test_the_id_does_not_depend_on_where_the_folders_are(merged, week, tmp_path, store):
    moved = [shutil.copytree(day, tmp_path / f"elsewhere/{place}") for place, day in enumerate(week)]
    assert build(moved, store, fps=10).id == merged.id


def test_each_source_keeps_its_own_row_order(tmp_path, store):
    plain = formats.write("hdf5", tmp_path / "plain", front=formats.rgb())
    flipped = tmp_path / "flipped"
    formats.write_demos(
        flipped / "demos.hdf5",
        {"action": formats.ACTION + 100, "front": formats.rgb()[:, ::-1]},
        macros_image_convention="opengl",
    )
    pictures = read_all(build([plain, flipped], store, fps=20))["image"]
    assert np.array_equal(pictures[:12], pictures[12:])


def test_where_an_episode_is_from_is_shown(merged, week, run, tmp_path):
    printed = run("info", merged)[1]
    assert f"3:6 from {week[1]}, which has them as 0:3" in printed
    assert re.search(r"robot +so100", printed)
    assert re.search(r"serial +\d+ +\d+\.?\d* +1000 +3106", printed)
    assert "3 episode(s): lift the café cup" in printed
    subset = build(merged.ref, tmp_path / "subset", episodes="4:")
    assert Origins.of_version(load_version(subset)).find(7) == (str(week[2]), 1)


def test_an_appended_episode_is_shown_with_its_own_source_alone(run, tmp_path, store):
    first = Recording(tmp_path / "first")
    second = Recording(tmp_path / "second")
    build(first, store, episodes="0:2")
    build(second, store, episodes="2:", append_to=store)
    shown = re.findall(r"(\d+:\d+) from (\S+)", run("info", store)[1])
    assert shown == [("0:2", str(first.root)), ("2:4", str(second.root))]


def test_a_bad_episode_is_named_with_its_folder_and_its_number_there(week, tmp_path, store, caplog):
    broken = Day(tmp_path / "broken", 4, version=2)
    broken.data(1).write_bytes(b"")
    with pytest.raises(SourceError, match=rf"episode 4 \(episode 1 of {broken.root}\): unreadable parquet"):
        build([week[0], broken], store)
    assert firsts(build([week[0], broken], store, exclude=4)) == {0: 1000, 1: 1100, 2: 1200, 3: 4000, 5: 4200}
    build([week[0], broken], store, on_bad_episode="skip")
    assert f"Skipped episode 4 (episode 1 of {broken.root})" in caplog.text


@pytest.mark.parametrize("is_append", [False, True])
def test_what_differs_is_refused_with_both_sides_and_names_can_be_mended(week, tmp_path, store, is_append):
    def add(day, **options):
        if is_append:
            return build(day, store, append_to=first.ref, renumber=True, tag=f"v{len(Store(store).ids())}", **options)
        return build([week[0], day], store, **options)

    first = build(week[0], store)
    renamed = Day(tmp_path / "renamed", 4, names={"wrist": "hand"})
    with pytest.raises(ConfigError, match=r"(?s)front, wrist\n.*renamed: front, hand\n.*--rename-camera"):
        add(renamed)
    assert firsts(add(renamed, rename_camera="hand=wrist"))[3] == 4000

    unnamed = zarr_day(tmp_path / "unnamed", 5, named=False)
    with pytest.raises(ConfigError, match=r"(?s)has other dimensions.*unnamed: \w+\[0\], .*--rename-dimension"):
        add(unnamed, fps=10)
    names = "action[0]=grip,action[1]=serial,action[2]=wave,state[0]=lift,state[1]=half"
    assert firsts(add(unnamed, fps=10, rename_dimension=names))[3] == 5000

    faster = Day(tmp_path / "faster", 6, version=2)
    faster.edit_info(lambda info: info.update(fps=10.5))
    with pytest.raises(ConfigError, match=r"(?s)10\.5.* 10\b|10 fps.*10\.5 fps"):
        add(faster)
    with pytest.raises(ConfigError, match=r"(?s)\(2\).*\(3\)|\(3\).*\(5\)"):
        add(Recording(tmp_path / "wider"))


def test_unnamed_dimensions_of_one_column_meet_across_formats(tmp_path, store):
    day = Day(tmp_path / "day", 1)
    day.edit_info(lambda info: [info["features"][name].pop("names") for name in ("action", "observation.state")])
    other = zarr_day(tmp_path / "other", 2, named=False)
    for name, order in (("action", [1, 2, 0]), ("state", [1, 0])):
        array = zarr.open_group(other)[f"data/{name}"]
        array[:] = array[:][:, order]
    assert firsts(build([day, other], store, fps=10))[3] == 2000


def test_an_append_of_a_new_folder_is_told_to_renumber(week, store):
    build(week[0], store)
    with pytest.raises(ConfigError, match="a new recording, pass --renumber"):
        build(week[1], store, append_to=store)


def test_duplicates_stop_a_build_unless_it_is_told_what_to_do(week, tmp_path, store):
    again = Day(tmp_path / "again", 1, lengths=(6, 9, 4, 5), version=2, backwards=True)
    with pytest.raises(SourceError, match=rf"episode 1 of {again.root} equals episode 1 \(episode 1 of {week[0]}\)"):
        build([week[0], again], store)
    assert firsts(build([week[0], again], store, duplicates="skip")) == {0: 1000, 1: 1100, 2: 1200, 6: 1300}
    assert len(firsts(build([week[0], again], store, duplicates="keep"))) == 7


def test_a_nightly_job_over_all_the_folders_can_run_twice(week, store):
    nightly = {"append_to": store, "duplicates": "skip", **APPEND}
    build(week[0], store)
    second = build(week[:2], store, **nightly)
    with pytest.raises(SourceError, match=r"3 episode.s. have the numbers and the instruction of one that is there"):
        build(week[1], store, append_to=store, **APPEND)
    again = build(week[:2], store, **nightly)
    assert (again.id, again.episodes, again.growth) == (second.id, 0, 0)
    assert firsts(build(week, store, **nightly)) == FIRSTS


def test_what_was_edited_or_dropped_does_not_come_back_at_night(week, store):
    build(week[:2], store)
    edits = [{"episode": 1, "instruction": "other", "start": 2}, {"episode": 5, "drop": True}]
    build(build(store, store, edits=edits).ref, store, image_size="32x64", chunk=4, tag="latest")
    build(week, store, append_to=store, duplicates="skip", **APPEND)
    found = steps_of(store, said={1: "other"})
    assert [own[0] for own in found.values()] == [1000, 1102, 1200, 2000, 2100, 3000, 3100]


def test_a_source_without_splits_gets_its_own_beside_one_that_has_them(week, tmp_path, store):
    split = Day(tmp_path / "split", 4)
    split.edit_info(lambda info: info.update(splits={"train": "0:2", "val": "2:3"}))
    assert load_version(build([split, week[0]], store, val_ratio=1)).numbers("val").tolist() == [2, 3, 4, 5]


def test_the_last_of_several_folders_is_not_taken_for_the_store(week, run):
    status, _, errors = run("build", *week[:2])
    assert (status, "is a dataset, and the last argument must be the STORE" in errors) == (2, True)


def test_old_untagged_versions_are_removed_and_no_others(week, store, run, monkeypatch):
    build(week[0], store, tag="first")
    ids = [build(week[0], store).id, *(build(day, store, append_to=store, **APPEND).id for day in week[1:])]
    assert "removed 0 version(s)" in run("remove", store, "--untagged", "--older-than", "30d")[1]
    later = time.time() + 31 * 86400
    with monkeypatch.context() as patch:
        patch.setattr("roboshard.maintenance.remove.time", type("Clock", (), {"time": lambda: later}))
        assert f"removed {ids[1]}" in run("remove", store, "--untagged", "--older-than", "30d")[1]
    assert Store(store).ids() == sorted([ids[0], ids[2]])
    assert run("gc", store, "--delete")[0] == run("verify", store, "--all")[0] == 0
    assert firsts(store) == FIRSTS
    assert run("remove", store, "--untagged", "--older-than", "soon")[0] == 2
    (store / "tags/first").write_text("damaged")
    assert (run("remove", store, "--untagged")[0], len(Store(store).ids())) == (1, 2)


@pytest.mark.slow
@pytest.mark.parametrize("is_append", [False, True])
def test_a_merge_that_is_killed_before_any_of_its_writes_ends_at_the_clean_id(week, tmp_path, is_append):
    """A child for each write, forked so that it need not import anything."""
    start = tmp_path / "start"
    if is_append:
        build(week[0], start)
    program = f"""if True:
        import os, shutil, signal, sys
        import roboshard
        from roboshard.store.storage import LocalStorage
        start, store, *days = sys.argv[1:]
        options = dict(workers=1, progress=False, image_size=16, fps=10, shard_mb=0.05)
        if {is_append}:
            days = days[1:]
            options |= dict(append_to=store, renumber=True, image_size=None)

        def dying(step):
            def call(*arguments):
                global left
                left -= 1
                if left < 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                return step(*arguments)
            return call

        def in_a_child(writes):
            global left
            if os.fork():
                return os.wait()[1]
            left = writes
            LocalStorage._commit, LocalStorage.swap = dying(LocalStorage._commit), dying(LocalStorage.swap)
            print(roboshard.build(days, store, **options).id, flush=True)
            os._exit(0)

        import av, zarr, roboshard.pipeline.sources.lerobot.source, roboshard.pipeline.sources.replay_buffer.source
        for writes in range(1000):
            shutil.rmtree(store, ignore_errors=True)
            if {is_append}:
                shutil.copytree(start, store)
            if in_a_child(writes) == 0:
                break
            assert in_a_child(1000) == 0
    """
    ids = python(program, start, tmp_path / "store", *week).split()
    assert (len(ids) > 20, len(set(ids))) == (True, 1)
