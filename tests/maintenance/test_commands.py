"""The life of a version: verify and repair, diff, tag, copy, remove, gc, and the leases that keep them apart."""

import json
import os
import shutil
import threading
import time

import av
import numpy as np
import pytest
from PIL import Image

from roboshard import RoboshardError, StorageError
from roboshard.store import Store, leases, load_version
from roboshard.store.leases import Lease
from roboshard.store.provenance import Provenance
from roboshard.store.storage import LocalStorage
from testkit.recordings import Recording, edit_table, shown, write_video
from testkit.support import assert_right, assert_same, build, flip_byte, read_all, shard_paths


def files(store):
    return {str(path.relative_to(store)): path.read_bytes() for path in store.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_flipped_byte_in_any_file_is_found_never_delivered_and_repaired(run, recording, store):
    options = {"shard_mb": 0.4, "extra": "force"}
    clean = read_all(build(recording, store, **options), extra=["force"])
    rng = np.random.default_rng(0)
    before = files(store)
    assert {path.split("/")[0] for path in before} == {"shards", "objects", "versions", "tags", "provenance", "work"}
    for name, data in before.items():
        flip_byte(store / name, rng.integers(len(data)))
        status, _, err = run("verify", store)
        assert status == 1, name
        assert os.path.basename(name) in err or name == "tags/latest", name
        try:
            assert_same(read_all(store, extra=["force"]), clean)
        except RoboshardError as error:
            assert str(store) in str(error)
        shards_to_rewrite = 1 if name.startswith(("shards", "work")) else 0
        assert build(recording, store, **options).shards_written == shards_to_rewrite
        assert run("verify", store)[0] == 0
    assert files(store).keys() == before.keys()


@pytest.mark.slow
def test_every_byte_of_the_small_records_is_covered(run, recording, store):
    id = build(recording, store).id
    for path in (store / "tags/latest", store / f"provenance/{id}.json"):
        for offset in range(0, path.stat().st_size, 3):
            flip_byte(path, offset)
            assert run("verify", f"{store}@{id}")[0] == 1
            flip_byte(path, offset)


def test_verify_all_covers_the_older_versions(run, recording, store):
    first = build(recording, store)
    build(recording, store, chunk=3)
    shard_paths(first)[0].unlink()
    assert run("verify", store)[0] == 0
    assert "is missing" in run("verify", store, "--all")[2]


def test_diff(run, tmp_path, store):
    recording = Recording(tmp_path / "source", (9, 20, 3, 12, 5), version=2)
    before = build(recording, store, exclude=4, val_episodes=0, shard_mb=0.1)
    assert run("diff", before, before)[1].count("the same") == 3
    write_video(recording.video(0, 2), [7, 8, 9], 0)
    recording.edit_rows(3, lambda rows: rows[0].update({"observation.state": [0.0, 1.0, 2.0]}))
    after = build(recording, store, exclude=1, val_episodes=0, shard_mb=0.1, stats_from=before)
    found = json.loads(run("diff", before, after, "--json")[1])
    assert found["added"] == [4]
    assert found["removed"] == [1]
    assert found["changed"] == {"pictures": [2], "state": [3]}
    assert found["recipe"] == {"exclude": ["4", "1"]}
    assert found["statistics"] == {}
    had, has = (load_version(ref).files() for ref in (before, after))
    assert found["shared_bytes"] == sum(blob.size for path, blob in has.items() if path in had) > 100_000
    out = run("diff", after, build(recording, store, exclude=1, val_episodes=3))[1]
    assert "other split: 0,3 (2)" in out
    assert "state[0].mean: " in out


def test_diff_compares_instructions_by_their_text(run, recording, store):
    before = build(recording, store)
    edit_table(recording.root / "meta/tasks.parquet", lambda tasks: tasks[0].update(task="a, which sorts earlier"))
    after = build(recording, store, instruction="task")
    assert json.loads(run("diff", before, after, "--json")[1])["changed"] == {"instruction": [0, 3]}


def test_tag(run, recording, store):
    first = build(recording, store)
    second = build(recording, store, chunk=2)
    assert run("tag", f"{store}@{first.id[:8]}", "paper")[1] == f"{first.ref}\n"
    assert Store(store).tags() == {"latest": second.id, "paper": first.id}
    for ref, name, message in ((store, "abcdef", "like a version id"), (store, "../x", "must be 1 to 100")):
        assert message in run("tag", ref, name)[2]
    assert "has no version" in run("tag", f"{store}@{'0' * 64}", "ghost")[2]
    assert run("tag", store, "paper", "--delete")[0] == 0
    assert list(Store(store).tags()) == ["latest"]


def test_a_stray_tag_is_reported_and_blocks_only_gc(run, recording, store):
    build(recording, store)
    (store / "tags/latest~").write_text("hello" * 999)
    assert [run(name, store)[0] for name in ("versions", "verify", "gc")] == [0, 1, 1]
    assert run("tag", store, "latest~", "--delete")[0] == run("verify", store)[0] == 0
    assert "is a reference" in run("copy", store, f"{store}-2@v1")[2]


def test_copy_is_verified_and_goes_on_where_it_stopped(run, arm, arm_recording, tmp_path, store):
    source = shutil.copytree(arm.store, tmp_path / "source")
    count = len(load_version(arm).files())
    flip_byte(shard_paths(source)[-1], 700)
    status, _, err = run("copy", source, store)
    assert status == 1
    assert "damaged, and was not copied" in err
    assert not (store / "versions").exists()
    arrived = len([*store.glob("shards/*"), *store.glob("objects/*")])
    assert 0 < arrived < count
    assert run("copy", arm.store, store)[1].startswith(f"copied {count - arrived} of {count} files")
    assert_right(store, arm_recording)
    assert Store(store).provenance(arm.id) == Store(arm.store).provenance(arm.id) != Provenance()

    flip_byte(shard_paths(store)[0], 700)
    assert run("copy", arm.store, store, "--trust")[1].startswith("copied 0 of")
    assert run("copy", arm.store, store)[1].startswith("copied 1 of")
    assert run("verify", store)[0] == 0


def test_copying_an_id_does_not_move_latest(run, arm, recording, store):
    own = build(recording, store)
    assert run("copy", arm, store)[0] == run("copy", arm, store, "--tag", "arm")[0] == 0
    assert Store(store).tags() == {"arm": arm.id, "latest": own.id}


def test_remove_and_gc_keep_all_that_another_version_needs(run, recording, store):
    kept = build(recording, store, val_episodes=3, tag="kept")
    alone = files(store)
    gone = build(recording, store, val_episodes=3, exclude=0, stats_from=kept)
    (store / "shards/notes.txt").write_text("mine")
    assert run("gc", store, "--delete")[1].startswith("deleted 0 files")
    assert "Name the version" in run("remove", store)[2]
    assert "is tagged latest" in run("remove", gone)[2]
    assert run("remove", gone, "--force")[0] == 0
    before = files(store)
    assert "1 in shards/" in run("gc", store)[1]
    assert files(store) == before
    assert run("gc", store, "--delete")[0] == 0
    assert files(store) == alone | {"shards/notes.txt": b"mine"}


@pytest.mark.parametrize("newer", [False, True])
def test_gc_deletes_nothing_while_a_manifest_cannot_be_read(run, recording, store, newer):
    built = build(recording, store)
    if newer:
        with Lease(Store(store).storage, "write") as lease:
            Store(store).publish(b'{"format":2}', Provenance(), lease)
    else:
        flip_byte(store / f"versions/{built.id}.json", 50)
    before = files(store)
    assert "Nothing is collected" in run("gc", store, "--delete")[2]
    assert files(store) == before


def test_gc_refuses_during_a_build(run, recording, store, monkeypatch):
    publish = Store.publish
    answers = []

    def after_a_gc(*arguments):
        answers.append(run("gc", store, "--delete"))
        return publish(*arguments)

    monkeypatch.setattr(Store, "publish", after_a_gc)
    assert_right(build(recording, store), recording)
    assert [(status, "is in use by a build" in err) for status, _, err in answers] == [(1, True)]


@pytest.mark.slow
def test_a_build_waits_for_a_gc(recording, store):
    builder = threading.Thread(target=build, args=(recording, store))
    with Lease(LocalStorage(str(store)), "delete") as lease:
        builder.start()
        while not lease.others():
            time.sleep(0.01)
        builder.join(0.7)
        assert not (store / "shards").exists()
    builder.join()
    assert_right(store, recording)


def test_the_lease_of_another_machine_expires(run, recording, store):
    build(recording, store)
    lease = store / "work/leases/write.elsewhere.1.0"
    lease.touch()
    assert run("gc", store, "--delete")[0] == 1
    os.utime(lease, (0, time.time() - leases.EXPIRY - 5))
    assert run("gc", store, "--delete")[0] == 0
    assert not lease.exists()


def test_a_build_that_slept_through_its_lease_publishes_nothing(recording, store, monkeypatch):
    monkeypatch.setattr(leases, "EXPIRY", 0.001)
    with pytest.raises(StorageError, match="lapsed"):
        build(recording, store)
    assert not (store / "versions").exists()


def test_preview_draws_the_frames_of_the_shards(run, arm, arm_recording, tmp_path):
    rows = arm_recording.rows(1)
    assert run("preview", arm, "--episode", 1, "--output", tmp_path / "sheet.png")[0] == 0
    assert run("preview", arm, "--episode", 1, "--output", tmp_path / "film.mp4")[0] == 0
    sheet = np.asarray(Image.open(tmp_path / "sheet.png"))
    last = [shown(sheet[top : top + 78, 1128:1286]) for top in (76, 176)]
    assert last == [(rows[-1], 0), (rows[-1], 1)]
    with av.open(str(tmp_path / "film.mp4")) as film:
        frames = [frame.to_ndarray(format="rgb24") for frame in film.decode(video=0)]
    assert [shown(frame[76:362, 584:1158]) for frame in frames] == [(row, 1) for row in rows]
    assert (frames[14][28:48] != frames[15][28:48]).mean() > 0.01  # the instruction changes there
    assert "There is no episode 9, only 0:6" in run("preview", arm, "--episode", 9)[2]
