"""Diffusion Policy's ReplayBuffer, as an export and as a source."""

import json
import subprocess
import zipfile

import imagecodecs
import numcodecs
import numpy as np
import pytest
import zarr

from roboshard import SourceError
from roboshard.pipeline.sources.replay_buffer import INSTRUCTION
from roboshard.store import load_version
from testkit import servers
from testkit.recordings import luma, shown, shown_in, write_video
from testkit.support import SHARED, assert_right, build, command, flip_byte, needs_shared, read_all
from tests import formats


def test_an_export_is_a_replay_buffer_and_builds_the_same_shards(run, recording, store, tmp_path):
    options = {"exclude": 1, "val_episodes": 3, "extra": "force"}
    built, folder, rows = build(recording, store, **options), tmp_path / "arm.zarr", recording.rows(0, 2, 3)
    assert run("export", built, folder, "--format", "zarr")[0] == 0
    root = zarr.open_group(folder, mode="r", zarr_format=2)
    assert root["meta/episode_ends"][:].tolist() == [9, 12, 24]
    assert (root["data/action"][:] == recording.action[rows]).all()
    assert [shown(picture) for picture in root["data/wrist"][:]] == [(row, 1) for row in rows]
    again = build(folder, tmp_path / "again", extra="force")
    assert_right(again, recording, 0, 2, 3)
    ours, theirs = (load_version(ref).manifest for ref in (built, again))
    assert (ours.shards, ours.tracks, ours.fps) == (theirs.shards, theirs.tracks, theirs.fps)
    assert "is not empty" in run("export", built, folder, "--format", "zarr")[2]
    zarr.open_array(folder / f"data/{INSTRUCTION}")[10] = 99
    with pytest.raises(SourceError, match="names a text that"):
        build(folder, tmp_path / "unknown")


def replay_buffer(folder, version=2, change=lambda pictures: pictures):
    """Named as Push-T's is."""
    root = zarr.open_group(folder, mode="w", zarr_format=version)
    pictures = change(np.stack([luma(row, 0)[..., None].repeat(3, 2) for row in range(20)]))
    root.create_array("data/img", data=pictures, chunks=(4, *pictures.shape[1:]))
    root.create_array("data/action", data=np.arange(40.0).reshape(20, 2) / 2, chunks=(7, 2))
    root.create_array("data/state", data=np.ones((20, 5), np.float32))
    root.create_array("meta/episode_ends", data=np.array([6, 12, 20]))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "change"),
    [(2, np.float32), (2, lambda p: np.float32(p / 255)), (3, lambda p: p), (2, lambda p: p.transpose(0, 3, 1, 2))],
    ids=["floats", "unit floats", "format 3", "channels first"],
)
def test_other_peoples_buffers(tmp_path, store, version, change):
    data = read_all(build(replay_buffer(tmp_path / "b", version, change), store, shard_mb=0.05))
    assert data["raw_action"][:, 0].tolist() == list(range(20))
    assert data["episode_index"].tolist() == [0] * 6 + [1] * 6 + [2] * 8
    assert (data["image"][:, 0, 1] == [luma(row, 0) for row in range(20)]).all()


@pytest.mark.parametrize(
    ("damage", "bad"),
    [
        (lambda b: (b / "data/img/4.0.0.0").unlink(), (2,)),
        (lambda b: (b / "data/img/1.0.0.0").write_bytes(b"cut"), (0, 1)),
        (lambda b: (b / "data/img/0.0.0.0").unlink(), (0,)),
        (lambda b: (b / "data/action/2.0").unlink(), (2,)),
        (lambda b: zarr.open_array(b / "meta/episode_ends").__setitem__(2, 21), (2,)),
    ],
)
def test_a_lost_chunk_is_never_read_as_zeros(tmp_path, store, damage, bad):
    source = replay_buffer(tmp_path / "b", change=np.float32)
    build(source, store, shard_mb=0.05, val_ratio=0)
    damage(source)
    assert build(source, store, shard_mb=0.05, val_ratio=0, on_bad_episode="skip").skipped == bad


def test_a_pickled_array_is_never_opened(tmp_path, store):
    path = replay_buffer(tmp_path / "b") / "data/action/.zarray"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"dtype": "|O", "filters": [{"id": "pickle"}]}))
    with pytest.raises(SourceError, match="The action cannot be read: data/action uses the codec 'pickle'"):
        build(tmp_path / "b", store)


def test_a_camera_never_vanishes_unnoticed(tmp_path, store):
    (replay_buffer(tmp_path / "a") / "data/img/.zarray").unlink()
    with pytest.raises(SourceError, match=r"data/img has chunks, and no \.zarray.* --cameras"):
        build(tmp_path / "a", store)
    assert not load_version(build(tmp_path / "a", store, cameras="none")).manifest.cameras
    for chunk in replay_buffer(tmp_path / "b").glob("data/img/[0-9]*"):
        chunk.unlink()
    with pytest.raises(SourceError, match="3 bad episode"):
        build(tmp_path / "b", store, image_size=32)


@pytest.mark.parametrize(("own", "message"), [({"fps": "ten"}, "fps"), ({"format": 2}, "has format 2")])
def test_wrong_attributes(tmp_path, store, own, message):
    (replay_buffer(tmp_path / "b") / ".zattrs").write_text(json.dumps({"roboshard": own}))
    with pytest.raises(SourceError, match=message):
        build(tmp_path / "b", store)


def zipped(folder, method=zipfile.ZIP_STORED, prefix=""):
    with zipfile.ZipFile(folder.with_suffix(".zarr.zip"), "w", method) as archive:
        for path in sorted(folder.rglob("*")):
            archive.write(path, prefix + str(path.relative_to(folder)))
    return folder.with_suffix(".zarr.zip")


@pytest.mark.parametrize(
    ("version", "method", "prefix"), [(2, zipfile.ZIP_STORED, ""), (3, zipfile.ZIP_DEFLATED, "a/b.zarr/")]
)
def test_a_zip_gives_the_id_of_its_folder(tmp_path, store, version, method, prefix):
    folder = replay_buffer(tmp_path / "b", version)
    assert build(zipped(folder, method, prefix), store).id == build(folder, store).id


@pytest.mark.slow
def test_a_zip_in_a_bucket(tmp_path, store, monkeypatch):
    path = zipped(replay_buffer(tmp_path / "b"))
    with servers.moto("robots") as client:
        monkeypatch.setenv("AWS_ENDPOINT_URL", client.meta.endpoint_url)
        client.put_object(Bucket="robots", Key="sets/b.zarr.zip", Body=path.read_bytes())
        assert build("s3://robots/sets/b.zarr.zip", store, workers=2).id == build(path, tmp_path / "local").id


@pytest.mark.slow
@needs_shared
def test_the_real_push_t(store):
    path = SHARED / "zarr/pusht.zarr.zip"
    data, root = read_all(build(path, store), 128), zarr.open_group(zarr.storage.ZipStore(path, mode="r"), mode="r")
    assert len(data["raw_action"]) == 420
    assert (data["raw_action"] == root["data/action"][:]).all()
    assert (data["raw_state"] == root["data/state"][:]).all()
    assert (data["image"][:, 0].transpose(0, 2, 3, 1) == root["data/img"][:]).all()


@pytest.mark.parametrize(
    ("name", "stated", "message"),
    [
        ("../outside", {}, "leads out of the archive"),
        ("/etc/outside", {}, "leads out of the archive"),
        ("data/link", {"external_attr": 0o120777 << 16}, "is a link"),
        ("data/big", {"file_size": 3 << 30}, "the limit is 2,147,483,648"),
        ("data/secret", {"flag_bits": 1}, "is encrypted"),
    ],
)
def test_a_zip_that_points_outside_or_past_a_limit(tmp_path, store, name, stated, message):
    path = zipped(replay_buffer(tmp_path / "b"))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(name, "x")
        for key, value in stated.items():
            setattr(archive.filelist[-1], key, value)
    with pytest.raises(SourceError, match=message):
        build(path, store)


def test_a_damaged_zip(tmp_path, store):
    path = zipped(replay_buffer(tmp_path / "b"))
    with zipfile.ZipFile(path) as archive:
        flip_byte(path, archive.getinfo("data/img/4.0.0.0").header_offset + 100)
    assert build(path, store, on_bad_episode="skip").skipped == (2,)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(SourceError, match=r"b\.zarr\.zip is cut short"):
        build(path, store)


@pytest.mark.slow
def test_chunks_of_zeros_that_the_writer_left_out(tmp_path, store):
    root = zarr.open_group(replay_buffer(tmp_path / "b", 3))
    root["data/state"][:] = 0
    assert not read_all(build(tmp_path / "b", store))["raw_state"].any()
    root["data/action"][14:] = 0
    with pytest.raises(SourceError, match=r"episode 2: .*--absent-chunks zeros"):
        build(tmp_path / "b", store)
    assert read_all(build(tmp_path / "b", store, absent_chunks="zeros"))["raw_action"][13:15, 0].tolist() == [13, 0]


@pytest.mark.parametrize("codec", ["jpegxl", "jpeg2k"])
def test_umi_with_two_robots_and_encoded_pictures(tmp_path, store, codec):
    parts = {"eef_pos": 3, "eef_rot_axis_angle": 3, "gripper_width": 1}
    columns = np.split(np.arange(12 * 14, dtype=np.float32).reshape(12, 14), np.cumsum([*parts.values()] * 2)[:-1], 1)
    arrays = dict(zip((f"robot{robot}_{part}" for robot in (0, 1) for part in parts), columns, strict=True))
    formats.write_zarr(tmp_path / "b", arrays, {})
    folder = tmp_path / "b/data/camera0_rgb"
    folder.mkdir()
    described = {"zarr_format": 2, "shape": [12, 32, 64, 3], "chunks": [1, 32, 64, 3], "dtype": "|u1", "order": "C"}
    described |= {"fill_value": 0, "filters": None, "compressor": {"id": f"imagecodecs_{codec}", "level": 99}}
    (folder / ".zarray").write_text(json.dumps(described))
    encode = getattr(imagecodecs, f"{codec}_encode")
    for row, picture in enumerate(formats.rgb()):
        (folder / f"{row}.0.0.0").write_bytes(encode(picture))
    data = read_all(build(tmp_path / "b", store))
    assert data["raw_action"].ravel().tolist() == list(range(12 * 14))
    assert (data["image"][:, 0].transpose(0, 2, 3, 1) == formats.rgb()).all()
    (folder / "6.0.0.0").write_bytes(encode(np.zeros((64, 64, 3), np.uint8)))
    assert build(tmp_path / "b", store, on_bad_episode="skip").skipped == (1,)


def test_videos_beside_the_buffer(tmp_path, store):
    source = tmp_path / "real"
    formats.write("zarr", source / "replay_buffer.zarr", timestamp=1.7e9 + formats.ROWS / 10)
    for episode, (start, length) in enumerate(zip(formats.STARTS, formats.LENGTHS, strict=False)):
        for camera in range(2):
            frames = [each for row in range(start, start + length) for each in (row, 999, 999)] + [999] * 20
            write_video(source / f"videos/{episode}/{camera}.mp4", frames, camera, rate=30)
    built = build(source, store)
    assert load_version(built).manifest.fps == 10
    assert [[shown_in(each) for each in step] for step in read_all(built)["image"]] == [
        [(r, 0), (r, 1)] for r in range(12)
    ]
    assert build(source / "replay_buffer.zarr", store).id == built.id
    (source / "videos/1/1.mp4").unlink()
    write_video(source / "videos/2/0.mp4", [8, 999, 999, 9, 999], 0, rate=30)
    with pytest.raises(SourceError, match=r"(?s)episode 1: missing video: videos/1/1\.mp4.*episode 2: missing frames"):
        build(source, store)


@pytest.mark.parametrize("name", ["other.zarr", "replay_buffer.zarr.zip", "replay_buffer.zarr"])
def test_videos_that_may_be_its_own_are_not_passed_over(tmp_path, store, name):
    folder = tmp_path / "real"
    source = formats.write("zarr", folder / name.removesuffix(".zip"), timestamp=formats.ROWS / 10, img=formats.rgb())
    for episode, length in enumerate(formats.LENGTHS):
        write_video(folder / f"videos/{episode}/0.mp4", range(length), 1)
    source = zipped(source) if name.endswith(".zip") else source
    if name == "replay_buffer.zarr":
        assert [camera.name for camera in load_version(build(source, store)).manifest.cameras] == ["img", "camera_0"]
    else:
        with pytest.raises(SourceError, match=r"videos/N/N\.mp4 may be a camera.*--cameras"):
            build(source, store)
    assert build(source, store, cameras="img").samples == 12


@pytest.mark.parametrize("name", ["img", "state"])
def test_an_array_with_more_steps_than_the_actions(tmp_path, store, name):
    arrays = {"img": formats.rgb(), "state": formats.ACTION}
    arrays[name] = np.concatenate([arrays[name], arrays[name][:3]])
    source = formats.write("zarr", tmp_path / "source", **arrays)
    with pytest.raises(SourceError, match=f"data/{name} has 15 steps and others 12.*--spare-frames end"):
        build(source, store)
    assert build(source, store, spare_frames="end").samples == 12


@pytest.mark.slow
def test_workers_that_have_used_blosc_leave_no_warning_of_leaked_locks(tmp_path, store):
    root = zarr.open_group(tmp_path / "source", mode="w", zarr_format=2)
    root.create_array("data/action", data=np.arange(24.0).reshape(12, 2), compressors=numcodecs.Blosc())
    root.create_array("meta/episode_ends", data=np.array([5, 12]))
    # The pipe closes only once the resource trackers, which would warn, have ended.
    done = subprocess.run(command("build", tmp_path / "source", store, "--workers=2"), capture_output=True, text=True)
    assert (done.returncode, "leaked" in done.stderr) == (0, False), done.stderr
