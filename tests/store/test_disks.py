"""Disks that are shared between machines, full or read-only."""

import errno
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from roboshard import StorageError
from roboshard.store.leases import Lease
from roboshard.store.storage import LocalStorage, local
from testkit import servers
from testkit.support import build, command, read_all


@pytest.fixture
def another_machine(monkeypatch):
    """Call it to move to a machine that does not see the locks taken so far, as on NFS with nolock."""

    def move():
        monkeypatch.setattr(local, "machine_id", lambda: "another")
        monkeypatch.setattr("fcntl.flock", lambda *_: None)

    return move


def age(store, seconds):
    for path in (store / "work/drafts").iterdir():
        os.utime(path, (time.time() - seconds,) * 2)


def test_a_build_leaves_another_machines_live_draft_alone(recording, store, another_machine):
    storage = LocalStorage(str(store))
    with Lease(storage, "write"), storage.draft() as draft:
        draft.write(b"slowly")
        age(store, 3600)
        another_machine()
        build(recording, store, episodes=2)
        draft.publish("theirs")
    assert (store / "theirs").read_bytes() == b"slowly"


def test_a_dead_machines_draft_goes_once_nobody_else_is_writing(recording, store):
    (store / "work/drafts").mkdir(parents=True)
    (store / "work/drafts/elsewhere.0").touch()
    age(store, 3600)
    build(recording, store, episodes=2)
    assert not list((store / "work/drafts").iterdir())


def with_a_full_disk(*arguments, cwd):
    """No file can grow."""
    script = 'trap "" XFSZ; ulimit -f 0; exec "$@"'
    return subprocess.run(["bash", "-c", script, "-", *command(*arguments)], cwd=cwd, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        "tag store v1",
        "copy store out",
        "export store out/arm.zarr --format zarr",
        "build source out --workers 1",
        "preview store --output out/sheet.png",
        "preview store --output out/film.mp4",
    ],
)
def test_a_full_disk_is_named_and_no_file_is_left(recording, store, tmp_path, arguments):
    build(recording, store, episodes=2)
    before = set(filter(os.path.isfile, tmp_path.rglob("*")))
    done = with_a_full_disk(*arguments.split(), cwd=tmp_path)
    folder = tmp_path / ("out" if "out" in arguments else "store")
    assert (done.returncode, f"error: Cannot write to {folder}" in done.stderr) == (1, True), done.stderr
    assert "Make room there" in done.stderr
    assert "Errno" not in done.stderr
    assert set(filter(os.path.isfile, tmp_path.rglob("*"))) == before


def read_only(monkeypatch, folder):
    make = os.mkdir

    def refuse(path, *arguments, **options):
        if os.fspath(path).startswith(str(folder)) and not os.path.isdir(path):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)
        return make(path, *arguments, **options)

    monkeypatch.setattr(os, "mkdir", refuse)


def test_a_read_only_disk_is_named(arm, run, store, monkeypatch):
    shutil.copytree(arm.store, store, ignore=shutil.ignore_patterns("work"))
    read_only(monkeypatch, store)
    for arguments in (("copy", arm, store), ("gc", store, "--delete")):
        assert f"Cannot write to {store}: read-only file system. Make it writable." in run(*arguments)[2]


def test_roboshard_home_is_named_where_it_is_that_folder(arm, tmp_path, monkeypatch):
    monkeypatch.setenv("ROBOSHARD_HOME", str(tmp_path / "home"))
    read_only(monkeypatch, tmp_path / "home")
    with servers.WebFolder(Path(arm.store)) as web, pytest.raises(StorageError, match="in ROBOSHARD_HOME"):
        read_all(web.url)
