"""Ways in which good LeRobot datasets differ. Each must give the right picture beside every action."""

import json
import shutil
from fractions import Fraction

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from roboshard import ConfigError, SourceError
from roboshard.store import load_version
from testkit.recordings import FPS, TASKS, Recording, edit_table, png, write_table, write_video
from testkit.support import assert_right, build, read_all, tar_samples

B_FRAMES = {"crf": "12", "g": "11", "bf": "3", "x264-params": "b-adapt=0:scenecut=0"}


@pytest.mark.slow
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"images": True},
        {"options": B_FRAMES},
        {"options": B_FRAMES | {"x264-params": "b-adapt=0:scenecut=0:open-gop=1"}},
        {"codec": "libx265", "options": {"x265-params": "log-level=none:keyint=7:crf=10"}},
    ],
    ids=["video", "images", "b-frames", "open-gop", "hevc"],
)
@pytest.mark.parametrize("shard_mb", [512, 0.09])
def test_layouts_and_encodings_whole_and_cut(tmp_path, store, version, kind, shard_mb):
    recording = Recording(tmp_path / "déjà vu", (9, 20, 1, 12, 6), version, **kind)
    assert_right(build(recording, store, shard_mb=shard_mb), recording)


def flatten(recording):
    for path in [path for path in recording.root.rglob("*") if path.is_file()]:
        path.rename(recording.root / "__".join(path.relative_to(recording.root).parts))


def as_links(recording):
    blobs = recording.root.with_name("blobs")
    blobs.mkdir()
    for number, path in enumerate([path for path in recording.root.rglob("*") if path.is_file()]):
        path.symlink_to(path.rename(blobs / str(number)))


def doubles(recording):
    recording.edit_all_rows(lambda row: row | {key: float(row[key]) for key in row if key.endswith("_index")})
    recording.edit_records(lambda records: [r | {k: float(r[k]) for k in r if k.endswith("_index")} for r in records])


def other_vector_types(recording):
    """Fixed-size float32 lists and one-element lists, where the clean set has doubles and scalars."""
    for path in recording.root.glob("data/*/*.parquet"):
        table = pq.read_table(path)
        columns = dict(zip(table.column_names, table.columns, strict=True))
        columns["action"] = table["action"].cast(pa.list_(pa.float32(), 5))
        columns["observation.state"] = table["observation.state"].cast(pa.large_list(pa.float32()))
        columns |= {key: [[value] for value in table[key].to_pylist()] for key in ("next.reward", "task_index")}
        write_table(path, pa.table(columns))


def true_totals_and_indices(recording):
    """The clean set's are stale."""
    recording.edit_info(lambda info: info.update(total_episodes=4, total_frames=44, splits={"train": "0:4"}))
    recording.edit_records(
        lambda rows: [r | {"dataset_from_index": recording.starts[r["episode_index"]]} for r in rows]
    )


def unreferenced_copies(recording):
    shutil.copy(recording.video(1, 0), recording.video(0, 1))
    shutil.copy(recording.data(0), recording.data(5))


def unnamed_task_index(recording):
    tasks = [{"__index_level_0__": text, "task_index": number} for number, text in reversed(TASKS.items())]
    write_table(recording.root / "meta/tasks.parquet", tasks)


def last_frame_as_end(recording):
    for episode in range(4):
        for camera in range(2):
            recording.shift(episode, camera, 0, -1)


def other_placeholders(recording):
    recording.edit_info(
        lambda info: info.update(data_path="data/chunk-{episode_chunk:03d}/file-{file_index:03}.parquet")
    )


def channels_first(recording):
    recording.edit_info(lambda info: info["features"][recording.keys[0]].update(shape=[3, 32, 64]))


def shuffled_rows(recording):
    recording.edit_rows(0, lambda rows: rows[1::2] + rows[::-2] if len(rows) % 2 else None)


def no_frame_index(recording):
    recording.edit_all_rows(lambda row: {key: value for key, value in row.items() if key != "frame_index"})


def spare_frames(recording):
    write_video(recording.video(1, 1), [*recording.rows(3), 999, 998], 1)


def late_in_a_long_file(recording):
    """The offset has been through float32, which at 1,300 s is off by more than LeRobot allows."""
    rows = recording.rows(3)
    write_video(recording.video(1, 1), [999, 998, *rows], 1, ticks=[0, 100, *range(1_300_100, 1_301_300, 100)])
    start = float(np.float32(1300.1))
    recording.shift(3, 1, start * FPS, start * FPS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        flatten,
        as_links,
        doubles,
        other_vector_types,
        true_totals_and_indices,
        unreferenced_copies,
        unnamed_task_index,
        last_frame_as_end,
        other_placeholders,
        channels_first,
        shuffled_rows,
        no_frame_index,
        spare_frames,
        late_in_a_long_file,
    ],
)
def test_a_variation_gives_the_id_of_the_clean_dataset(recording, store, change):
    clean = build(recording, store.with_name("clean"))
    change(recording)
    assert build(recording, store).id == clean.id


@pytest.mark.parametrize("end", ["start", "end"])
def test_more_than_two_spare_frames_need_their_end_named(tmp_path, store, end):
    recording = Recording(tmp_path / "source", version=2)
    clean, spare = build(recording, store.with_name("clean")), [997, 998, 999]
    write_video(recording.video(1, 3), spare + recording.rows(3) if end == "start" else recording.rows(3) + spare, 1)
    with pytest.raises(SourceError, match=r"episode 3: .* 3 frames more .* --spare-frames start or end"):
        build(recording, store)
    assert build(recording, store, spare_frames=end).id == clean.id


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_metadata_saved_on_windows(tmp_path, store, encoding):
    recording = Recording(tmp_path / "source", version=2)
    for path in (recording.root / "meta").iterdir():
        lines = [json.dumps(json.loads(line), ensure_ascii=False) for line in path.read_text().splitlines()]
        path.write_bytes(("\r\n\r\n".join(reversed(lines)) + "\r\n").encode(encoding))
    flatten(recording)
    assert_right(build(recording, store), recording)


def test_two_flattened_downloads_in_one_folder_are_not_mixed(tmp_path, store):
    days = [Recording(tmp_path / "downloads" / name, lengths) for name, lengths in (("a", (5, 6, 7)), ("b", (7, 5)))]
    for day in days:
        flatten(day)
    with pytest.raises(SourceError, match=r"Both a/meta__info\.json and b/meta__info\.json could be"):
        build(tmp_path / "downloads", store)
    shutil.rmtree(days[1].root)
    assert_right(build(tmp_path / "downloads", store), days[0])


def test_a_stale_data_pointer_is_followed_up_and_orphans_are_ignored(recording, store, caplog):
    recording.edit_records(lambda records: records[2].update({"data/file_index": 0}))
    shutil.copy(recording.data(1), recording.data(7))
    recording.edit_rows(7, lambda rows: [row | {"action": [-1.0] * 5} for row in rows])
    assert_right(build(recording, store), recording)
    assert "Episode 2: its record names data/chunk-000/file-000.parquet, but its rows were found in" in caplog.text
    assert "file-007.parquet; they are ignored" in caplog.text


def test_wall_clock_timestamps_pair_by_position_with_one_warning(tmp_path, store, caplog):
    recording = Recording(tmp_path / "source", version=2)
    recording.edit_all_rows(lambda row: row | {"timestamp": row["timestamp"] * 1.37 + 0.013})
    ticks = [137 * step + step % 3 * 40 for step in range(20)]
    write_video(recording.video(0, 1), recording.rows(1), 0, ticks=ticks)
    assert_right(build(recording, store, shard_mb=0.09), recording)
    assert caplog.text.count("away from frame / fps") == 1


def test_rows_that_were_filtered_out_of_an_untouched_video_pair_by_time(tmp_path, store):
    recording = Recording(tmp_path / "source", (6,), version=2, cameras=("front",))
    slots = [0, 1, 4, 5, 6, 9]
    recording.edit_all_rows(lambda row: row | {"timestamp": slots[row["frame_index"]] / FPS})
    write_video(recording.video(0, 0), [slots.index(slot) if slot in slots else 999 for slot in range(11)], 0)
    assert_right(build(recording, store), recording)


def test_a_video_at_three_times_the_rows_rate(tmp_path, store):
    recording = Recording(tmp_path / "source", (6,), version=2, cameras=("front",))
    write_video(recording.video(0, 0), [shown for row in range(6) for shown in (row, 998, 999)], 0, rate=3 * FPS)
    assert_right(build(recording, store), recording)


def test_a_rate_that_the_converter_truncated(tmp_path, store):
    rate = Fraction(30000, 1001)
    recording = Recording(tmp_path / "source", (70,), version=2, cameras=("front",), rate=rate)
    recording.edit_all_rows(lambda row: row | {"timestamp": row["frame_index"] / float(rate)})
    recording.edit_info(lambda info: info.update(fps=29))
    assert_right(build(recording, store, shard_mb=0.2), recording)


def test_images_as_bare_bytes_or_as_files(tmp_path, store):
    recording = Recording(tmp_path / "source", images=True)
    (recording.root / "images").mkdir()
    for row in recording.rows():
        (recording.root / f"images/{row}.png").write_bytes(png(row, 1))
    front, wrist = recording.keys
    recording.edit_all_rows(
        lambda row: (
            row | {front: row[front]["bytes"], wrist: {"bytes": b"", "path": f"images/{row['action'][0]:.0f}.png"}}
        )
    )
    edit_table(recording.data(0), lambda rows: rows[::-1])
    assert_right(build(recording, store), recording)


@pytest.mark.parametrize(
    ("space", "full", "stored"), [(2, False, (93, 113, 197)), (1, False, (81, 121, 198)), (5, True, (90, 111, 206))]
)
def test_colour_tags_are_honoured_and_untagged_video_is_bt601(tmp_path, store, space, full, stored):
    recording = Recording(tmp_path / "source", (1,), version=2, cameras=("front",))
    with av.open(str(recording.video(0, 0)), "w") as file:
        stream = file.add_stream("libx264", FPS, {"qp": "0"})
        stream.height, stream.width = 720, 1280
        stream.codec_context.colorspace, stream.codec_context.color_range = space, 2 if full else 1
        planes = np.repeat(np.uint8(stored), [720 * 1280, 360 * 640, 360 * 640]).reshape(-1, 1280)
        file.mux([*stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")), *stream.encode()])
    picture = tar_samples(build(recording, store, image_size=16))[0, 0]["image.front"]
    assert abs(picture.astype(int) - (200, 40, 60)).max() <= 3


def test_data_without_cameras_or_state(tmp_path, store, caplog):
    recording = Recording(tmp_path / "source", cameras=())
    recording.edit_all_rows(lambda row: {key: value for key, value in row.items() if key != "observation.state"})
    recording.edit_info(lambda info: info["features"].pop("observation.state"))
    data = read_all(build(recording, store))
    assert (data["image"].shape[:3], data["state"].shape) == ((44, 0, 3), (44, 0))
    assert (data["raw_action"] == recording.action).all()
    assert "the state is empty" in caplog.text


def test_columns_are_joined_in_the_order_given(recording, store):
    built = build(recording, store, action="force,action,success", state=["next.reward", "observation.state"])
    data = read_all(built)
    assert (data["raw_action"][:, 0] == np.arange(44) / 4).all()
    assert (data["raw_action"][:, 2:7] == recording.action).all()
    assert (data["raw_state"][:, 1:] == recording.state).all()
    assert load_version(built).manifest.action.names == ["force[0]", "force[1]", *"abcde", "success"]


def test_no_dimension_is_dropped_silently(recording, store, caplog):
    recording.edit_all_rows(
        lambda row: {("action.arm" if k == "action" else k): v for k, v in row.items()} | {"action.grip": 1}
    )
    recording.edit_info(lambda info: info["features"].pop("action"))
    recording.edit_info(lambda info: info["features"]["observation.state"].update(shape=[2]))
    data = read_all(build(recording, store))
    assert (data["raw_action"].shape[1], data["raw_state"].shape[1]) == (6, 3)
    assert "joined from action.arm, action.grip" in caplog.text
    assert "declared with 2 values and has 3" in caplog.text


def test_depth_in_eight_bits_is_left_out_and_is_no_depth_map(recording, store):
    recording.edit_info(
        lambda info: info["features"][recording.keys[1]].update(video_info={"video.is_depth_map": True})
    )
    assert [camera.name for camera in load_version(build(recording, store)).manifest.cameras] == ["front"]
    with pytest.raises(ConfigError, match="more than 8 bits"):
        build(recording, store, depth="wrist", depth_unit="mm")
    assert_right(build(recording, store, cameras="front,wrist"), recording)


def test_camera_names_are_made_safe_and_distinct(tmp_path, store):
    recording = Recording(tmp_path / "source", cameras=("Top.Left", "top-left"))
    names = {camera.name for camera in load_version(build(recording, store)).manifest.cameras}
    assert [name[:-8] for name in names] == ["top_left_"] * 2
    assert "image.top_left" in tar_samples(build(recording, store, cameras="Top.Left"))[0, 0]
