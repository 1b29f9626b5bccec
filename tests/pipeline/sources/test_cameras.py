"""In every format, a camera is built or the build is refused, and what only looks like one does no harm."""

import io
import json
import re
import shutil

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tensorflow_datasets.core import features as tfds

from roboshard import ConfigError, SourceError
from roboshard.pipeline.cameras import short_names
from roboshard.pipeline.sources import CameraInfo, Description
from roboshard.store import load_version
from testkit import rlds
from testkit.recordings import FPS, Recording, luma, png, shown
from testkit.support import assert_right, build, tar_samples
from tests import formats
from tests.formats import millimetres, rgb

TWO_VIEWS = np.stack([rgb(), rgb(1)], axis=1)

every_format = pytest.mark.parametrize("format", formats.WRITERS)


def pictures(ref):
    """Each field of a store as one array."""
    samples = list(tar_samples(ref).values())
    return {key: np.stack([s[key] for s in samples]) for key in samples[0] if key.startswith(("image.", "depth."))}


def with_one_hot_pixel(values, hot):
    values[0, 20, 5, 0] = hot
    return values


@pytest.mark.slow
@every_format
def test_every_kind_of_colour_array_is_a_camera(format, tmp_path, store):
    colour, grey = rgb(), rgb()[..., 1]
    arrays = {
        "plain": colour,
        "one_view": colour[:, None],
        "rgba": np.concatenate([colour, grey[..., None]], axis=3),
        "first": colour.transpose(0, 3, 1, 2),
        "unit": np.float32(colour / 255),
        "floats": np.float32(colour),
        "depth_camera_rgb": colour,
        "grey": grey,
        "mono": np.float32(grey[..., None] / 255),
        "hot": with_one_hot_pixel(np.float32(colour / 255), 37),
    }
    found = pictures(build(formats.write(format, tmp_path / "source", **arrays), store, preset="none"))
    expected = dict.fromkeys(arrays, colour) | dict.fromkeys(("grey", "mono"), grey[..., None].repeat(3, axis=3))
    expected["hot"] = with_one_hot_pixel(colour.copy(), 255)
    assert found.keys() == {f"image.{name}" for name in arrays}
    for name in arrays:
        np.testing.assert_array_equal(found[f"image.{name}"], expected[name], err_msg=name)


@pytest.mark.slow
@every_format
def test_what_is_only_shaped_like_a_picture_is_listed_and_left_out(format, tmp_path, store, caplog):
    noise = np.random.default_rng(0).normal(size=(12, 16, 16, 3)).astype(np.float32)
    others = {
        "front_depth": millimetres(),
        "side_depth": rgb(1),
        "objects": millimetres().astype(np.int32),
        "rgb_mask": rgb(2)[..., :1],
        "touch": noise,
        "tactile": abs(noise[:, :10, :14]) / 5,
        "front_segmap": rgb()[..., 0] // 100,
        "front_normal": rgb(),
        "motion": noise[..., :2],
    }
    source = formats.write(format, tmp_path / "source", front=rgb(), unused=formats.ACTION, **others)
    assert pictures(build(source, store, preset="none")).keys() == {"image.front"}
    for name in others:
        assert re.search(rf"{name} .*so it is left out", caplog.text)

    estimate = build(source, store, preset="none", dry_run=True)
    items = {item.name: item for item in estimate.inventory}
    assert (items["front"].use, items["front_depth"].flag) == ("camera front", "--depth front_depth")
    assert (items["side_depth"].flag, items["unused"].flag) == ("--cameras side_depth", "--extra unused")
    assert all(bool(item.use) != bool(item.reason) for item in items.values())
    assert all(re.search(rf"(?m)^{name} ", str(estimate)) for name in items)

    with pytest.raises(SourceError, match="touch holds values that run neither"):
        build(source, store, preset="none", cameras="touch")
    asked = build(source, store, preset="none", cameras="side_depth", depth="front_depth", depth_unit="mm")
    assert (pictures(asked)["image.side_depth"] == rgb(1)).all()
    assert (pictures(asked)["depth.front_depth"] == millimetres()).all()


@pytest.mark.slow
@every_format
def test_depth_in_metres_needs_its_unit(format, tmp_path, store):
    metres = np.float32(millimetres() / 1000)[..., None]
    metres[:, :4, :4, 0] = [np.nan, np.inf, -1, 70]
    source = formats.write(format, tmp_path / "source", depth=metres, front=rgb())
    with pytest.raises(ConfigError, match="--depth-unit"):
        build(source, store, preset="none", depth="depth")
    with pytest.raises(ConfigError, match="more than 8 bits"):
        build(source, store, preset="none", depth="front", depth_unit="m")
    built = build(source, store, preset="none", depth="depth", depth_unit="m")
    assert (pictures(built)["depth.depth"] == millimetres()).all()


@pytest.mark.slow
@every_format
@pytest.mark.parametrize(
    "values", [np.float32(rgb() / 127.5 - 1), TWO_VIEWS, np.float32(TWO_VIEWS)], ids=["signed", "two views", "floats"]
)
def test_a_camera_that_cannot_be_read_is_refused(format, values, tmp_path, store):
    source = formats.write(format, tmp_path / "source", front=rgb(), wrist_image=values)
    with pytest.raises(SourceError, match=r"wrist_image .* --cameras"):
        build(source, store, preset="none")
    assert pictures(build(source, store, preset="none", cameras="front")).keys() == {"image.front"}


def test_an_episode_on_another_scale_is_never_black(tmp_path, store):
    floats = np.float32(rgb())
    floats[5:8] /= 255
    with pytest.raises(SourceError, match=r"1 bad episode.*\n.*episode 1: .*runs from 0 to 1"):
        build(formats.write("zarr", tmp_path / "source", img=floats), store)


def encoded(array, format="PNG"):
    data = io.BytesIO()
    Image.fromarray(array).save(data, format)
    return data.getvalue()


@pytest.mark.parametrize("format", ["zarr", "hdf5"])
@pytest.mark.parametrize("kind", ["PNG", "BMP", "TIFF"])
def test_image_files_in_padded_rows(tmp_path, store, format, kind):
    rows = np.stack([np.frombuffer(encoded(each, kind).ljust(8000, b"\0"), np.uint8) for each in rgb()])
    source = formats.write(format, tmp_path / "source", wrist=rows)
    with pytest.raises(SourceError, match="--channel-order"):
        build(source, store)
    assert (pictures(build(source, store, channel_order="rgb"))["image.wrist"] == rgb()).all()


def test_rlds_images_of_every_type(tmp_path, store):
    metres = np.float32(millimetres() / 1000)
    stored = {
        "grey": (tfds.Image(shape=(32, 64, 1)), [encoded(each) for each in rgb()[..., 1]]),
        "depth": (tfds.Image(shape=(32, 64, 1), dtype=np.uint16), [encoded(each) for each in millimetres()]),
        "metres": (tfds.Image(shape=(32, 64, 4)), [encoded(each[..., None].view(np.uint8)) for each in metres]),
        "zipped": (tfds.Tensor(shape=(32, 64, 3), dtype=np.uint8, encoding="zlib"), rgb()),
    }
    features = rlds.schema({"action": 2} | {name: feature for name, (feature, _) in stored.items()})
    episode = {"length": 12} | {name: values for name, (_, values) in stored.items()}
    source = rlds.write(tmp_path / "source", "arm", features, train=[[episode]])
    # A float image is stored as its bytes in RGBA. Only TensorFlow can write one, but its schema needs none.
    floats = {name: feature for name, (feature, _) in stored.items()} | {
        "metres": tfds.Image(shape=(32, 64, 1), dtype=np.float32)
    }
    rlds.schema({"action": 2} | floats).save_config(str(source))
    found = pictures(build(source, store, preset="none", depth="depth", depth_unit="mm"))
    assert found.keys() == {"image.grey", "image.zipped", "depth.depth"}
    assert (found["image.grey"] == rgb()[..., 1:2]).all()
    assert (found["image.zipped"] == rgb()).all()
    assert (found["depth.depth"] == millimetres()).all()
    assert (
        pictures(build(source, store, preset="none", depth="metres", depth_unit="m"))["depth.metres"] == millimetres()
    ).all()


@pytest.mark.parametrize(
    ("degrees", "flipped", "stored"),
    [
        (90, False, lambda p: np.rot90(p, -1)),
        (-90, False, np.rot90),
        (180, False, lambda p: p[::-1, ::-1]),
        (0, True, np.fliplr),
    ],
)
def test_a_video_is_built_as_a_player_shows_it(tmp_path, store, degrees, flipped, stored):
    recording = Recording(tmp_path / "source", (4,), version=2, cameras=("front",))
    with av.open(str(recording.video(0, 0)), "w") as file:
        stream = file.add_stream("libx264", FPS, {"qp": "0"})
        stream.height, stream.width = stored(luma(0, 0)).shape
        stream.set_display_rotation(degrees, hflip=flipped)
        for row in range(4):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(stored(luma(row, 0))), "gray")))
        file.mux(stream.encode())
    for size in ("native", 48):
        assert_right(build(recording, store, image_size=size), recording)


def test_the_users_word_on_rows_and_channels_holds_for_video_too(recording, store):
    plain = pictures(build(recording, store))["image.front"]
    turned = pictures(build(recording, store, row_order="bottom-up", channel_order="bgr"))["image.front"]
    assert (turned == plain[:, ::-1, :, ::-1]).all()


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("images", [False, True])
def test_a_camera_that_info_json_forgot(tmp_path, store, version, images):
    recording = Recording(tmp_path / "source", version=version, images=images)
    clean = build(recording, store)
    recording.edit_info(lambda info: info["features"].pop(recording.keys[1]))
    with pytest.raises(SourceError, match=r"wrist has pictures.* --cameras: front, wrist"):
        build(recording, store)
    assert build(recording, store, cameras="front,wrist").id == clean.id


@pytest.mark.parametrize("cameras", [1, 2])
@pytest.mark.parametrize("rename", ["folder", "ending"])
def test_videos_under_another_name_are_pointed_to(recording, store, cameras, rename):
    for camera in range(cameras):
        folder = recording.video(camera, 0).parents[1]
        if rename == "folder":
            shutil.move(folder, folder.with_name(recording.cameras[camera]))
        else:
            for path in folder.glob("*/*.mp4"):
                path.rename(path.with_suffix(".mkv"))
    with pytest.raises(SourceError, match=r"does not exist, but there are videos under other names, such as videos/"):
        build(recording, store)


def test_wide_labels_that_are_declared_as_colour(recording, store, caplog):
    recording.add_depth("things", lambda row: np.full((32, 64), 300 + row, np.uint16))
    recording.edit_info(lambda info: info["features"]["observation.images.things"].update(shape=[32, 64, 3]))
    assert_right(build(recording, store), recording)
    assert "things holds values wider than 8 bits, so it is left out" in caplog.text


def test_cameras_with_any_names_are_built_and_can_be_named(tmp_path, store):
    recording = Recording(tmp_path / "source", images=True, cameras=("камера", "голова", "x" * 90, "Top.Left"))
    names = [camera.name for camera in load_version(build(recording, store)).manifest.cameras]
    assert names[3] == "top_left"
    for camera, name in enumerate(names):
        for given_name in (name, recording.cameras[camera]):
            assert shown(tar_samples(build(recording, store, cameras=given_name))[0, 2][f"image.{name}"]) == (2, camera)


@given(st.lists(st.text(max_size=60) | st.text("aA._-é左", max_size=2), unique=True, max_size=6))
def test_short_names_are_distinct_and_do_not_depend_on_the_order(keys):
    cameras = [CameraInfo(key, key) for key in keys]
    source = Description("", None, tuple(cameras), {}, (), (), None, None)
    names = short_names(cameras, source)
    assert list(names.values()) == keys
    assert all(re.fullmatch(r"[a-z0-9_]{1,40}", name) for name in names)
    assert short_names(cameras[::-1], source) == names


def test_the_build_and_the_doctor_give_the_account(run, recording, store):
    recording.edit_all_rows(lambda row: row | {"pose": {"x": 1.0}, "thumbnail": png(0, 0)})
    recording.edit_info(lambda info: info.update(storage_format="lerobot"))
    said = run("build", recording.root, store, "--workers", 1, "--cameras", "front")[2]
    assert "Taking cameras: front; state: observation.state; action: action; instruction: task." in said
    assert re.search(r"Left out: observation.images.wrist, success, force, pose, thumbnail\. --dry-run", said)
    assert "--instruction" not in said
    report = json.loads(run("doctor", recording.root, "--quick", "--json", "--workers", 1)[1])
    items = {item["name"]: item for item in report["inventory"]}
    assert (items["task_index"]["use"], items["force"]["flag"]) == ("instruction", "--extra force")
    assert "neither numbers nor text" in items["pose"]["reason"]
    assert re.search(r"force +numbers +left out", run("doctor", recording.root, "--quick", "--workers", 1)[1])
