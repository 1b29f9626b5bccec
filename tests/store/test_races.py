"""Nothing is lost or mixed when two builds meet, a process sleeps, or a source changes under a build."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr

from roboshard import StorageError, StoreError
from roboshard.maintenance.garbage import collect_garbage
from roboshard.pipeline.write import sharding
from roboshard.store import Store, leases, load_version
from roboshard.store.storage import LocalStorage, swapping
from testkit import servers
from testkit.recordings import Recording, png
from testkit.support import assert_right, build, read_all


def numbers(ref):
    return load_version(ref).episodes["number"].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("place", ["folder", "s3"])
def test_twenty_racing_pairs_of_appends_lose_nothing(proxy, tmp_path, monkeypatch, place):
    source = Recording(tmp_path / "source", (2,) * 41, cameras=())
    store = str(tmp_path / "store") if place == "folder" else "s3://robots/racing"
    build(source, store, episodes=0)
    together, advance = threading.Barrier(2), Store.advance_tag

    def at_the_same_instant(*arguments):
        together.wait(60)
        advance(*arguments)

    def append(episode):
        try:
            build(source, store, append_to=store, episodes=episode)
        except StoreError as error:
            assert "Moving the tag would drop" in str(error)
            return []
        return [episode]

    monkeypatch.setattr(Store, "advance_tag", at_the_same_instant)
    monkeypatch.setattr("fcntl.flock", lambda *_: None)  # as between two machines, on some mounts
    monkeypatch.setattr(LocalStorage, "sweep", lambda *_, **__: None)  # which needs flock
    accepted = [0]
    with ThreadPoolExecutor(2) as pool:
        for first in range(1, 41, 2):
            one, other = pool.map(append, (first, first + 1))
            assert len(one + other) == 1
            accepted += one + other
            assert numbers(store) == accepted


def test_an_append_to_an_older_version_does_not_take_the_tag(recording, store):
    first = build(recording, store, episodes="0:2")
    second = build(recording, store, append_to=first, episodes=2)
    with pytest.raises(StoreError, match=r"Append to .*@latest, or give another --tag"):
        build(recording, store, append_to=first, episodes=3)
    assert build(recording, store, append_to=first, episodes=2).id == second.id
    build(recording, store, append_to=first, episodes=3, tag="other")
    assert (numbers(store), numbers(f"{store}@other")) == ([0, 1, 2], [0, 1, 3])


@pytest.mark.slow
def test_a_conflict_on_s3_is_tried_again(proxy, recording):
    store, answers = "s3://robots/conflict", [409, 409]
    build(recording, store, episodes="0:2")
    proxy.fault = lambda method, path: answers.pop() if method == "PUT" and "tags/" in path and answers else None
    build(recording, store, append_to=store, episodes="2:")
    assert (answers, numbers(store)) == ([], [0, 1, 2, 3])


def test_a_writer_that_slept_with_the_lock_cannot_overwrite_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(swapping, "STALE_LOCK_SECONDS", 0.05)
    path = tmp_path / "tag"
    path.write_bytes(b"base")

    def sleepy(held):
        if held == b"base":
            assert swapping.swap_file(path, b"base".__eq__, b"second")
        return held == b"base"

    assert not swapping.swap_file(path, sleepy, b"first")
    assert (path.read_bytes(), os.listdir(tmp_path)) == (b"second", ["tag"])


@pytest.mark.parametrize("gc_runs", [True, False])
def test_a_build_that_sleeps_after_its_last_lease_check(recording, store, monkeypatch, gc_runs):
    first, check = build(recording, store, episodes="0:2"), leases.Lease.check

    def then_sleep(lease):
        check(lease)
        monkeypatch.undo()
        lease._renewed_at -= 2 * leases.EXPIRY
        os.utime(store / lease.path, (0, lease._renewed_at))
        collect_garbage(Store(store), delete=gc_runs)

    monkeypatch.setattr(leases.Lease, "check", then_sleep)
    if gc_runs:
        with pytest.raises(StorageError, match="nothing was published"):
            build(recording, store)
        assert (load_version(store).id, Store(store).ids()) == (first.id, [first.id])
    assert_right(build(recording, store), recording)


def once_writing_begins(monkeypatch, change):
    write = sharding.Sharder._write

    def changed_first(*arguments):
        monkeypatch.setattr(sharding.Sharder, "_write", write)
        change()
        return write(*arguments)

    monkeypatch.setattr(sharding.Sharder, "_write", changed_first)


@pytest.mark.slow
def test_a_remote_video_that_is_replaced_by_one_of_the_same_size(s3, proxy, tmp_path, store, monkeypatch):
    source = Recording(tmp_path / "source", (9, 9), version=2, cameras=("front",))
    videos = [source.video(0, episode).read_bytes() for episode in (0, 1)]
    own, other = (video.ljust(max(map(len, videos)) + 8, b"\0") for video in videos)
    source.video(0, 0).write_bytes(own)
    servers.upload(s3, source.root, "replaced")
    key = f"replaced/{source.video(0, 0).relative_to(source.root)}"
    once_writing_begins(monkeypatch, lambda: s3.put_object(Bucket="robots", Key=key, Body=other))
    with pytest.raises(StorageError, match="changed while it was in use"):
        build("s3://robots/replaced", store)
    s3.put_object(Bucket="robots", Key=key, Body=own)
    assert_right(build("s3://robots/replaced", store), source)


def test_a_local_file_that_is_overwritten_while_it_is_open(tmp_path):
    (tmp_path / "video").write_bytes(b"first")
    os.utime(tmp_path / "video", (0, 0))
    storage = LocalStorage(str(tmp_path))
    with storage.open(storage.stat("video")) as stream:
        assert stream.read(2) == b"fi"
        (tmp_path / "video").write_bytes(b"other")
        with pytest.raises(StorageError, match="changed while it was in use"):
            stream.readinto(bytearray(3))


def test_a_loose_picture_that_is_replaced(tmp_path, store, monkeypatch):
    source = Recording(tmp_path / "source", (3,), cameras=("front",), images=True)
    (source.root / "images").mkdir()
    for row in range(3):
        (source.root / f"images/{row}.png").write_bytes(png(row, 0))
    source.edit_all_rows(lambda row: row | {source.keys[0]: {"path": f"images/{row['frame_index']}.png"}})
    once_writing_begins(monkeypatch, lambda: (source.root / "images/1.png").write_bytes(png(2, 0)))
    with pytest.raises(StorageError, match="changed while it was in use"):
        build(source, store)


def test_a_zarr_chunk_that_is_replaced(tmp_path, store, monkeypatch):
    root = zarr.open_group(tmp_path / "source", mode="w")
    root["meta/episode_ends"], root["data/action"] = np.array([4]), np.ones((4, 2))
    root["data/img"] = np.full((4, 8, 8, 3), 9, np.uint8)
    once_writing_begins(monkeypatch, lambda: root["data/img"].__setitem__(1, 200))
    with pytest.raises(StorageError, match="changed while it was in use"):
        build(tmp_path / "source", store)
    assert read_all(build(tmp_path / "source", store))["image"][:, 0, 0, 0, 0].tolist() == [9, 200, 9, 9]
