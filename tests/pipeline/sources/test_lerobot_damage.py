"""Damaged LeRobot datasets: the bad episodes are named, and the rest are right."""

import errno
import io

import av
import pytest

from roboshard import SourceError, StorageError
from roboshard.store import load_version
from roboshard.store.storage import LocalStorage
from testkit.recordings import Recording, write_video
from testkit.support import assert_right, build, read_all

LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def one_frame_short(recording):
    write_video(recording.video(0, 0), recording.rows(0) + recording.rows(1)[:-1] + recording.rows(2, 3), 0)
    recording.shift(1, 0, 0, -1)
    recording.shift(2, 0, -1, -1)
    recording.shift(3, 0, -1, -1)


def short_but_declared_whole(recording):
    one_frame_short(recording)
    recording.shift(1, 0, 0, 1)


def dropped_frame(recording):
    rows = [row for row in recording.rows(3) if row != 36]
    write_video(recording.video(1, 1), [*rows, 999], 1, ticks=[100 * (row - 32) for row in [*rows, 44]])


def cut_after_its_index(recording):
    write_video(recording.video(0, 0), recording.rows(), 0, container={"movflags": "faststart"})
    recording.video(0, 0).write_bytes(recording.video(0, 0).read_bytes()[:-400])


def garbage_in_a_frame(recording):
    with av.open(str(recording.video(0, 0))) as container:
        packet = list(container.demux(video=0))[30]
        start, size = packet.pos, packet.size
    data = bytearray(recording.video(0, 0).read_bytes())
    data[start + size // 2 : start + size] = bytes(size - size // 2)
    recording.video(0, 0).write_bytes(data)


def playlist(recording):
    recording.video(1, 1).write_text("ffconcat version 1.0\nfile file-000.mp4\n")


DAMAGE = {
    "short clip": (one_frame_short, [1], "has 19 frames for 20 rows"),
    "short clip declared whole": (short_but_declared_whole, [1], "has 19 frames for 20 rows"),
    "dropped frame": (dropped_frame, [3], "no frame at 0.400 s, for row 4"),
    "offset past the end": (lambda r: r.shift(3, 1, 500, 500), [3], "no frame at 50."),
    "offset between frames": (lambda r: r.shift(3, 1, 0.45, 0.45), [3], "no frame at"),
    "offset inside a neighbour": (lambda r: r.shift(2, 0, -10, -10), [1, 2], "both claim"),
    "absent video": (lambda r: r.video(1, 1).unlink(), [3], "file-001.mp4 does not exist"),
    "empty video": (lambda r: r.video(1, 1).write_bytes(b""), [3], "file-001.mp4 is empty"),
    "video without index": (lambda r: r.video(1, 1).write_bytes(r.video(1, 1).read_bytes()[:900]), [3], "cut short"),
    "cut video": (cut_after_its_index, [3], "file-000.mp4"),
    "garbage in a frame": (garbage_in_a_frame, [2], "damaged"),
    "playlist": (playlist, [3], "damaged"),
    "lfs video": (lambda r: r.video(1, 1).write_text(LFS), [3], "Git LFS pointer"),
    "lfs data": (lambda r: r.data(1).write_text(LFS), [2, 3], "Git LFS pointer"),
    "no footer": (
        lambda r: r.data(0).write_bytes(r.data(0).read_bytes()[:-20]),
        [0, 1],
        "file-000.parquet is cut short",
    ),
    "absent data": (lambda r: r.data(1).unlink(), [2, 3], "file-001.parquet does not exist"),
    "nan": (
        lambda r: r.edit_rows(0, lambda rows: rows[12].update(action=[0, 0, 0, 0, float("nan")])),
        [1],
        "nan at step 3",
    ),
    "infinity": (lambda r: r.edit_rows(1, lambda rows: rows[0].update(action=[1e300] * 5)), [2], "inf at step 0"),
    "null": (lambda r: r.edit_rows(1, lambda rows: rows[0].update(action=None)), [2], "null in 1 of 3 rows"),
    "ragged": (lambda r: r.edit_rows(1, lambda rows: rows[0].update(action=[1.0])), [2], "from 1 to 5 values"),
    "other width": (
        lambda r: r.edit_rows(1, lambda rows: [x | {"action": [1.0]} for x in rows[:3]] + rows[3:]),
        [2],
        "5 in other",
    ),
    "lost row": (lambda r: r.edit_rows(1, lambda rows: rows[:5] + rows[6:]), [3], "does not count 0 to 10"),
    "lost last row": (lambda r: r.edit_rows(1, lambda rows: rows[:-1]), [3], "its record says 12"),
    "no rows": (lambda r: r.edit_rows(1, lambda rows: rows[3:]), [2], "no rows"),
    "empty episode": (lambda r: r.edit_records(lambda records: records[3].update(length=0)), [3], "a length of 0"),
    "unknown task": (lambda r: r.edit_rows(0, lambda rows: rows[0].update(task_index=1)), [0], "uses task 1"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DAMAGE)
def test_bad_episodes_are_named_and_the_rest_can_be_built(recording, store, name):
    damage, bad, found = DAMAGE[name]
    damage(recording)
    with pytest.raises(SourceError) as caught:
        build(recording, store, shard_mb=0.15)
    assert [number for number in range(4) if f"episode {number}:" in str(caught.value)] == bad
    assert found in str(caught.value)
    assert "--on-bad-episode skip" in str(caught.value)
    assert not (store / "versions").exists()

    built = build(recording, store, shard_mb=0.15, on_bad_episode="skip")
    good = [number for number in range(4) if number not in bad]
    assert_right(built, recording, *good)
    assert [exclusion.episode for exclusion in load_version(built).manifest.exclusions] == bad == list(built.skipped)
    assert load_version(built).track("action").span(0, 99)[:, 0].tolist() == recording.rows(*good)
    again = build(recording, store, shard_mb=0.15, on_bad_episode="skip")
    assert (again.id, again.shards_written) == (built.id, 0)


def test_faults_of_both_passes_are_listed_together(recording, store):
    DAMAGE["nan"][0](recording)
    DAMAGE["empty video"][0](recording)
    with pytest.raises(SourceError, match=r"(?s)2 bad episode.*episode 1:.*episode 3:.*--exclude 1,3"):
        build(recording, store)


@pytest.mark.slow
def test_an_episode_that_fails_only_at_decoding_leaves_the_statistics(recording, store):
    garbage_in_a_frame(recording)
    built = build(recording, store, val_ratio=0, on_bad_episode="skip")
    without = build(recording, store.with_name("without"), val_ratio=0, exclude=built.skipped)
    ours, theirs = (load_version(ref).manifest for ref in (built, without))
    assert (ours.state, ours.action, ours.shards) == (theirs.state, theirs.action, theirs.shards)
    assert build(recording, store, val_ratio=0, on_bad_episode="skip").shards_written == 0
    assert build(recording, store.with_name("other"), val_ratio=0, on_bad_episode="skip", workers=2).id == built.id


def test_a_missing_video_can_be_masked_instead(recording, store):
    recording.video(1, 1).unlink()
    data = read_all(build(recording, store, allow_missing_video=True), shuffle=True, batch_size=2)
    absent = data["episode_index"] == 3
    assert (data["image_mask"][:, 1] == ~absent).all()
    assert data["image_mask"][:, 0].all()
    assert (data["image"][:, 1].any(axis=(1, 2, 3)) == ~absent).all()


@pytest.mark.parametrize("suffix", [".mp4", "file-001.parquet"])
@pytest.mark.parametrize("failures", [2, 1000])
def test_a_read_error_is_retried_and_never_becomes_a_skip(recording, store, monkeypatch, suffix, failures):
    left = iter(range(failures))

    class Failing(io.FileIO):
        def readinto(self, buffer):
            if self.name.endswith(suffix) and next(left, None) is not None:
                raise OSError(errno.EIO, "Input/output error")
            return super().readinto(buffer)

    monkeypatch.setattr(LocalStorage, "open", lambda storage, file: Failing(storage.url(file.path)))
    monkeypatch.setattr("roboshard.pipeline.executors.base._PAUSES", (0, 0, 0))
    if failures == 2:
        assert_right(build(recording, store, on_bad_episode="skip", image_size=(32, 64)), recording)
    else:
        with pytest.raises(StorageError, match="Input/output error"):
            build(recording, store, on_bad_episode="skip", image_size=(32, 64))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"codebase_version": "v4.0"}, "'v4.0'"),
        ({"codebase_version": "v1.6"}, "'v1.6'"),
        ({"storage_format": "lance"}, "'lance'"),
        ({"data_path": "../../x/{file_index}.parquet"}, "leads out of the dataset"),
        ({"video_path": "/etc/{video_key}"}, "leads out of the dataset"),
        ({"data_path": "{file_index.__class__}"}, "unknown placeholder"),
        ({"data_path": "{file_index:999999999d}"}, "formats 'file_index' wrongly"),
        ({"fps": 0}, "fps is 0"),
        ({"features": {"observation.images.a": {"dtype": "vidoe"}}}, "'vidoe'"),
        ({"features": []}, "features must map"),
    ],
)
def test_metadata_that_cannot_be_used_is_refused_by_name(recording, store, change, message):
    recording.edit_info(lambda info: info.update(change))
    with pytest.raises(SourceError, match=message):
        build(recording, store)
    assert not store.exists()


def test_a_broken_line_of_metadata_is_named(tmp_path, store):
    recording = Recording(tmp_path / "source", version=2)
    with (recording.root / "meta/episodes.jsonl").open("a") as file:
        file.write('{"episode_index": 4, "len')
    with pytest.raises(SourceError, match=r"episodes\.jsonl, line 5 is not valid JSON"):
        build(recording, store)


def test_a_folder_that_is_no_dataset(recording, tmp_path, store):
    with pytest.raises(SourceError, match="These folders in it are datasets: source"):
        build(tmp_path, store)
    with pytest.raises(SourceError, match="does not exist"):
        build(tmp_path / "nothing", store)
