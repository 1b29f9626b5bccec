"""Each row gets its own frame, from whatever evidence there is, or the episode is refused."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from roboshard import SourceError
from roboshard.pipeline.sources.base import BadEpisode
from roboshard.pipeline.sources.pairing import Clip, Timing, irregular_times, pair
from roboshard.store.storage import FileInfo
from testkit import rlds
from testkit.recordings import FPS, Recording, write_video
from testkit.support import assert_right, build, read_all

SPARE = 999  # what a frame without a row shows


def one_episode(tmp_path, length=8):
    return Recording(tmp_path / "source", (length,), version=2, cameras=("front",))


def stamp(recording, times):
    recording.edit_all_rows(lambda row: row | {"timestamp": float(times[row["frame_index"]])})


@pytest.mark.parametrize("unit", [1, 1e3, 1e6, 1e9, FPS], ids=["s", "ms", "us", "ns", "frames"])
@pytest.mark.parametrize("origin", [0, 1.7e9])
def test_a_clock_in_any_unit_finds_the_rows_that_were_kept(tmp_path, store, unit, origin):
    recording, slots = one_episode(tmp_path), [0, 1, 2, 5, 6, 7, 8, 12]
    stamp(recording, np.round((origin + np.array(slots) / FPS) * unit, 3))
    write_video(recording.video(0, 0), [slots.index(slot) if slot in slots else SPARE for slot in range(13)], 0)
    assert_right(build(recording, store), recording)


def test_a_steady_clock_in_milliseconds_is_no_drift(recording, store, caplog):
    clean = build(recording, store)
    recording.edit_all_rows(lambda row: row | {"timestamp": 1.7e12 + row["frame_index"] * 100})
    assert build(recording, store).id == clean.id
    assert "timestamps" not in caplog.text


def test_the_warning_quotes_the_worst_drift(tmp_path, store, caplog):
    recording = Recording(tmp_path / "source", version=2)
    recording.edit_all_rows(lambda row: row | {"timestamp": row["timestamp"] * 1.5})
    build(recording, store)
    assert "Episode 1 (and 3 more like it): its timestamps are up to 0.95 s" in caplog.text


@pytest.mark.parametrize("kept", [("frame_index",), ("timestamp",), ("frame_index", "timestamp")])
@pytest.mark.parametrize("frames_were_cut", [True, False])
def test_an_episode_whose_first_rows_were_cut(tmp_path, store, kept, frames_were_cut):
    recording = one_episode(tmp_path)
    shifts = {"frame_index": 4, "timestamp": 4 / FPS}
    recording.edit_all_rows(lambda row: row | {key: row[key] + shifts[key] for key in kept})
    write_video(recording.video(0, 0), [SPARE] * 4 * (not frames_were_cut) + recording.rows(), 0)
    assert_right(build(recording, store), recording)


@pytest.mark.parametrize("end", ["start", "end"])
@pytest.mark.parametrize("kind", ["wall clock", "jittered", "faster"])
def test_spare_frames_need_their_end_named(tmp_path, store, kind, end):
    recording, per_row = one_episode(tmp_path), 3 if kind == "faster" else 1
    frames = [shown for row in recording.rows() for shown in (row, *[SPARE] * (per_row - 1))]
    frames = [SPARE] * 5 * per_row + frames if end == "start" else frames + [SPARE] * 5 * per_row
    ticks = [100 * place + 30 * (place % 2) for place in range(13)] if kind == "jittered" else None
    write_video(recording.video(0, 0), frames, 0, rate=per_row * FPS, ticks=ticks)
    if kind == "wall clock":
        stamp(recording, np.arange(8) * 0.113)
    with pytest.raises(SourceError, match="--spare-frames start or end") as caught:
        build(recording, store)
    assert "--exclude" not in str(caught.value)
    assert_right(build(recording, store, spare_frames=end), recording)


def test_a_refusal_begins_with_the_worst_episode(tmp_path, store):
    recording = Recording(tmp_path / "source", version=2)
    for episode, spare in ((0, 3), (2, 9)):
        write_video(recording.video(0, episode), recording.rows(episode) + [SPARE] * spare, 0)
    with pytest.raises(SourceError, match=r"episode\(s\):\n  episode 2: .* 9 frames more.*\n  episode 0: "):
        build(recording, store)


@pytest.mark.parametrize("first", [-40, 0, 40])
@pytest.mark.parametrize("shard_mb", [512, 0.05])
def test_jittered_frames_in_a_shared_file(tmp_path, store, first, shard_mb):
    recording = Recording(tmp_path / "source", cameras=("front",))
    late = np.array([first, *np.random.default_rng(1).integers(-40, 41, 43)])
    write_video(recording.video(0, 0), recording.rows(), 0, ticks=(np.arange(44) * 100 + late - first).tolist())
    assert_right(build(recording, store, shard_mb=shard_mb), recording)


@pytest.mark.parametrize("rate", [25, 30])
@pytest.mark.parametrize("wall_clock", [False, True])
def test_a_faster_camera_gives_its_nearest_frame(tmp_path, store, rate, wall_clock):
    recording = one_episode(tmp_path)
    times = np.arange(8) / FPS * (1.13 if wall_clock else 1)
    stamp(recording, times)
    slots = np.round(times * rate).astype(int).tolist()
    frames = [slots.index(slot) if slot in slots else SPARE for slot in range(slots[-1] + 2)]
    write_video(recording.video(0, 0), frames, 0, rate=rate)
    assert_right(build(recording, store), recording)


@pytest.mark.parametrize("version", [2, 3])
def test_a_slower_camera_is_never_repeated(tmp_path, store, version):
    recording = Recording(tmp_path / "source", (8,), version=version)
    write_video(recording.video(1, 0), range(0, 8, 2), 1, rate=FPS // 2)
    with pytest.raises(SourceError, match=r"wrist.* has 5 frames a second, and the rows 10 fps.*--cameras"):
        build(recording, store)


def test_a_frame_between_two_rows_is_not_taken_for_jitter(tmp_path, store):
    recording = Recording(tmp_path / "source", (3, 4), cameras=("front",))
    ticks = [0, 100, 150, 200, 300, 400, 500, 600]
    write_video(recording.video(0, 0), [0, 1, SPARE, 2, 3, 4, 5, 6], 0, ticks=ticks)
    assert_right(build(recording, store), recording)


def test_a_mean_rate_that_a_stray_frame_raised_does_not_make_it_a_rows():
    shown = np.sort([*np.arange(14) / FPS, 1.15])
    clip = Clip(FileInfo("x", 0, ""), 0.9, 1.4, 5, FPS, None, None)
    assert abs(pair(clip, Timing(10.7, True, 5, shown)) - 1.15).min() > 0.025


@given(st.integers(0, 2**32), st.integers(0, 600), st.integers(1, 9))
def test_a_short_clip_anywhere_in_a_jittered_file(seed, first, rows):
    late = np.random.default_rng(seed).uniform(-0.4, 0.4, 610)
    times = (np.arange(610) + late - late[0]) / FPS
    clip = Clip(FileInfo("x", 0, ""), first / FPS, (first + rows) / FPS, rows, FPS, None, None)
    around = times[max(0, first - 256) : first + rows + 256]
    assert (pair(clip, Timing(FPS, True, rows, around)) == times[first : first + rows]).all()


@given(st.lists(st.floats(-0.4, 0.4), min_size=2, max_size=40), st.integers(0, 2), st.data())
def test_jitter_is_told_from_a_dropped_frame(late, spare, data):
    times = (np.arange(len(late)) + np.array(late) - late[0]) / FPS
    rows = max(1, len(times) - spare)
    clip = Clip(FileInfo("x", 0, ""), 0.0, None, rows, FPS, None, None)
    assert (pair(clip, Timing(FPS, True, len(times), times)) == times[:rows]).all()

    steady = np.delete(np.arange(rows + 1) / FPS, data.draw(st.integers(0, rows - 1)) or rows)
    assert np.allclose(pair(clip, Timing(FPS, True, rows, steady)), np.arange(rows) / FPS)


@given(
    st.lists(st.floats() | st.floats(0, 3), min_size=1, max_size=9), st.integers(0, 30), st.sampled_from([5, 10, 30])
)
def test_no_timestamps_give_a_frame_twice(stamps, count, rate):
    rows = len(stamps)
    with np.errstate(all="ignore"):
        times = irregular_times(np.array(stamps), FPS)
        clip = Clip(FileInfo("x", 0, ""), 0.0, None, rows, FPS, None if times is None else times.tobytes(), None)
        # Refusing everything would pass the rest. A video with one frame for each row is sound, whatever the clock.
        assert np.allclose(pair(clip, Timing(FPS, True, rows, None)), np.arange(rows) / FPS)
        try:
            paired = pair(clip, Timing(rate, rate == FPS, count, None))
        except BadEpisode:
            return
    assert len(paired) == rows
    assert (np.diff(paired) > 0).all()


@pytest.mark.parametrize("preset", ["none", "libero"])
def test_a_filler_in_the_last_step_is_no_target(tmp_path, store, preset):
    def episode(last, before=0.5):
        action = np.tile(np.float32([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 1]), (4, 1))
        action[2] *= before
        action[3] = last
        return {"length": 4, "action": action, "is_last": [0, 0, 0, 1], "reward": [0, 0, 0, 1]}

    steps = dict.fromkeys(("observation/image", "observation/wrist_image"), (32, 64))
    steps |= {"observation/state": 8, "action": 7, "language_instruction": str, "is_last": bool, "reward": 0}
    episodes = [episode(0), episode(np.nan), episode(-1), episode([0, 0, 0, 0, 0, 0, 1]), episode(0, before=0)]
    source = rlds.write(tmp_path / "source", "arm", rlds.schema(steps), train=[episodes])
    data = read_all(build(source, store, preset=preset), gamma=1.0)
    assert np.bincount(data["episode_index"]).tolist() == [3, 3, 3, 4, 4]
    assert data["return_to_go"].tolist() == [1] * 17


def test_a_camera_that_is_a_little_faster(tmp_path, store):
    recording, slots = one_episode(tmp_path, 20), np.round(np.arange(20) * 1.2).tolist()
    write_video(recording.video(0, 0), [slots.index(at) if at in slots else SPARE for at in range(24)], 0, rate=12)
    assert_right(build(recording, store), recording)


def test_a_clock_that_starts_late_is_reported(tmp_path, store, caplog):
    recording = one_episode(tmp_path)
    stamp(recording, np.arange(1, 9) / FPS)
    assert_right(build(recording, store), recording)
    assert "timestamps are up to 0.10 s away" in caplog.text
