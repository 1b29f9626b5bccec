"""The same source and recipe give the same id, however the build went."""

import os
import shutil
import signal
import subprocess

import psutil
import pytest

from roboshard.pipeline.sources.video import VideoReader
from testkit.recordings import Recording, edit_table, shown, write_video
from testkit.support import (
    assert_right,
    build,
    command,
    flip_byte,
    has_ended,
    python,
    shard_paths,
    tar_samples,
    wait_until,
)

SLOW = ("--image-size", 320, "--shard-mb", 4, "--codec", "zstd")


def test_the_golden_id(recording, store):
    """Fails if the format, the scaler or the statistics change by one bit. If that is meant, raise REVISION too."""
    built = build(recording, store, image_size="24x40", extra="force", shard_mb=0.2)
    assert built.id == "452b0a701689cf88cfe66f85828e64f60d2b2292f2a8b769e81c689f5a53a6e0"


@pytest.mark.slow
def test_folder_and_worker_count_do_not_matter(recording, store, tmp_path):
    copy = shutil.copytree(recording.root, tmp_path / "elsewhere/copy", copy_function=shutil.copyfile)
    assert build(copy, tmp_path / "other", workers=3, shard_mb=0.1).id == build(recording, store, shard_mb=0.1).id


@pytest.mark.slow
def test_a_script_needs_no_main_guard(recording, store, tmp_path):
    (tmp_path / "script.py").write_text(
        f"import roboshard\nprint(roboshard.build('{recording.root}', '{store}', workers=2).id)"
    )
    printed = python("import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')", tmp_path / "script.py")
    assert printed.split() == [build(recording, store, image_size=224).id]


def test_a_rerun_decodes_nothing(recording, store, monkeypatch):
    first = build(recording, store, image_size=32, shard_mb=0.2)
    monkeypatch.setattr(VideoReader, "__init__", lambda *_: pytest.fail("a video was opened"))
    second = build(recording, store, image_size=32, shard_mb=0.2)
    assert (second.id, second.shards_written, second.shards_reused) == (first.id, 0, first.shards_written)


def test_a_receipt_counts_only_while_it_and_its_shard_are_whole(recording, store):
    first = build(recording, store, shard_mb=0.2)
    shard_paths(first)[0].unlink()
    shard_paths(first)[1].write_bytes(b"cut")
    assert build(recording, store, shard_mb=0.2).shards_written == 2
    flip_byte(next((store / "work/receipts").iterdir()), -20)
    again = build(recording, store, shard_mb=0.2)
    assert (again.id, again.shards_written) == (first.id, 1)
    assert_right(again, recording)


def test_a_changed_video_or_instruction_voids_the_receipts(recording, store):
    build(recording, store, val_episodes=3)
    write_video(recording.video(1, 1), range(500, 512), 1)
    rebuilt = build(recording, store, val_episodes=3)
    assert (rebuilt.shards_written, shown(tar_samples(rebuilt)[3, 11]["image.wrist"])) == (1, (511, 1))
    edit_table(recording.root / "meta/tasks.parquet", lambda tasks: tasks[1].update(task="another"))
    assert build(recording, store, val_episodes=3, instruction="task").shards_written == 1


@pytest.fixture(scope="module")
def long_build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    recording = Recording(folder / "source", (30,) * 8)
    return recording, build(recording, folder / "store", image_size=320, shard_mb=4, codec="zstd").id


def start(recording, store):
    """A build that has written some shards, and has more to write."""
    before = len(list(store.glob("shards/*")))
    arguments = command("build", recording.root, store, "--workers", 2, *SLOW)
    process = psutil.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True)
    wait_until(lambda: len(list(store.glob("shards/*"))) >= before + 3)
    return process


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_build_leaves_no_process_and_a_rerun_finishes_it(long_build, store, how):
    recording, expected = long_build
    for _ in range(2):
        process = start(recording, store)
        children = process.children(recursive=True)
        os.killpg(process.pid, how) if how == signal.SIGINT else process.kill()
        assert "Traceback" not in process.communicate()[1]
        wait_until(lambda children=children: all(map(has_ended, children)), 10)
        assert not (store / "versions").exists()
    rerun = build(recording, store, image_size=320, shard_mb=4, codec="zstd")
    assert rerun.id == expected
    assert rerun.shards_reused >= 2
    assert not list(store.glob("work/drafts/*"))


@pytest.mark.slow
def test_a_build_outlives_its_worker(long_build, store):
    recording, expected = long_build
    process = start(recording, store)
    next(child for child in process.children() if "popen_loky" in " ".join(child.cmdline())).kill()
    output, errors = process.communicate(timeout=60)
    assert (process.returncode, output.strip()) == (0, f"{store}@{expected}"), errors
    assert not list(store.glob("work/drafts/*"))
