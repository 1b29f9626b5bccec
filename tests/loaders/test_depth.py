"""Depth stays with its picture from the source to a batch, and on to the robot."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from roboshard import Augment, ConfigError, Preprocessor, ShardDataset, ShardLoader, open_version
from roboshard.loaders.batching.augment_params import draw_augment_params
from roboshard.loaders.batching.device_augment import augment_depth_on_device
from roboshard.loaders.batching.pictures import augment_depth
from roboshard.store import load_version
from testkit.recordings import Recording, luma
from testkit.support import build, read_all, tar_samples

NEAR, FAR = 1000, 3000


def millimetres(row):
    """Far where the first camera's picture is bright. Its last value gives the row."""
    depth = np.where(luma(row, 0) > 127, FAR, NEAR).astype(np.uint16)
    depth[-1, -1] += row
    return depth


METRES = np.stack([millimetres(row) for row in range(44)]) / np.float32(1000)


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    recording = Recording(tmp_path_factory.mktemp("source"), images=True)
    recording.add_depth("front_depth", millimetres, is_depth_map=True)
    return recording


@pytest.fixture(scope="module")
def deep(recording, tmp_path_factory):
    return build(
        recording, tmp_path_factory.mktemp("stores") / "deep", depth="front_depth", shard_mb=0.2, val_episodes=3
    )


def agreement(image, depth):
    """The share of clearly bright or dark pixels that are far or near, and unknown only where the picture is black."""
    green = image[..., 1, :, :].astype(int)
    clear = (abs(green - 127) > 60) & (depth > 0)
    assert (green[depth == 0] < 130).all()
    return ((green > 127) == (depth > 2))[clear].mean()


def test_a_shard_and_a_batch(deep):
    stored = tar_samples(deep)[1, 2]["depth.front_depth"]
    assert (stored.dtype, (stored == millimetres(11)).all()) == (np.uint16, True)
    data = read_all(deep, history=2, windows={"depth": [1]}, shuffle=True)
    rows, first = data["raw_action"][:, 0].astype(int), data["raw_action"][:, 0] - data["frame_index"]
    assert (data["depth"].dtype, data["depth"].shape, data["depth_mask"].all()) == (np.float32, (44, 1, 32, 64), True)
    assert (data["depth"][:, 0] == METRES[rows]).all()
    assert (data["depth_history"][:, 0, 0] == METRES[np.maximum(rows - 2, first).astype(int)]).all()
    assert (data["depth_window"][:, 0, 0] == METRES[rows + ~data["depth_window_is_pad"][:, 0]]).all()
    assert (ShardDataset(deep, cameras=[])[3]["depth"].numpy() == METRES[3]).all()
    assert not [key for key in read_all(deep, depth=[], history=1) if "depth" in key]
    assert [camera.name for camera in open_version(deep).depth] == ["front_depth"]


def test_only_a_version_with_depth_has_the_new_format(recording, deep, store):
    plain = json.loads(load_version(build(recording, store)).manifest.to_bytes())
    assert (plain["format"], "depth" in plain, "depth" in plain["recipe"]) == (1, False, False)
    assert load_version(deep).manifest.format == 2


@pytest.mark.parametrize("codec", ["zstd", "jpeg"])
def test_depth_is_never_stored_with_loss(recording, store, codec):
    assert (read_all(build(recording, store, depth="front_depth", codec=codec))["depth"][:, 0] == METRES).all()


@pytest.mark.slow
@pytest.mark.parametrize("resize", ["stretch", "pad", "crop"])
def test_it_is_resized_with_its_picture_in_the_build_the_loader_and_on_the_robot(recording, store, tmp_path, resize):
    built = build(recording, store, depth="front_depth", image_size=48, resize=resize)
    data = read_all(built, history=1)
    assert agreement(data["image"][:, 0], data["depth"][:, 0]) > 0.995
    assert set(np.unique(data["depth"].round())) == ({0, 1, 3} if resize == "pad" else {1, 3})
    native = build(recording, store, depth="front_depth", resize=resize)
    assert (read_all(native, image_size=48)["depth"] == data["depth"]).all()

    ShardDataset(built, history=1).preprocessor().save(tmp_path / "saved.json")
    robot, picture = Preprocessor.load(tmp_path / "saved.json"), np.zeros((32, 64, 3), np.uint8)
    images = {"front": picture, "wrist": picture}
    before = (images | {"front_depth": millimetres(4)}, recording.state[4])
    sample = robot(images | {"front_depth": METRES[5]}, recording.state[5], [before])
    for key in ("depth", "depth_history", "depth_mask"):
        np.testing.assert_array_equal(sample[key], data[key][5])
    with pytest.raises(ConfigError, match="no picture for the camera 'front_depth'"):
        robot(images, recording.state[5], [])


def test_it_is_warped_and_mirrored_with_every_picture(deep):
    augment = Augment(jitter=0, grayscale=0, perspective=0.7, crop=0.5, mirror=0.5, mirror_state=[], mirror_action=[])
    data = read_all(deep, augment=augment, history=1, cameras=["wrist", "front"])
    assert agreement(data["image"][:, 1], data["depth"][:, 0]) > 0.995
    assert agreement(data["image_history"][:, 0, 1], data["depth_history"][:, 0, 0]) > 0.995
    assert (data["depth"][:, 0] != METRES).any(axis=(1, 2)).mean() > 0.7
    assert set(np.unique(data["depth"].round())) == {0, 1, 3}


def test_a_gpus_kernels_move_it_as_the_workers_do():
    params = draw_augment_params(Augment(perspective=0.7, mirror=0.5), 1, np.arange(44), 0, has_depth=True)
    on_cpu, on_device = METRES[:, None].copy(), torch.from_numpy(METRES[:, None].copy())
    for sample, maps in enumerate(on_cpu):
        augment_depth([maps], params, sample)
    augment_depth_on_device(on_device, params)
    assert (on_cpu == on_device.numpy()).mean() > 0.999 > 0.9 > (on_cpu[:, 0] == METRES).mean()


def test_a_dataset_without_depth_is_masked_in_a_mixture(deep, arm):
    data = read_all([deep, arm], shuffle=True, batch_size=4)
    has_depth = data["dataset_index"] == 0
    assert (data["depth_mask"][:, 0] == has_depth).all()
    assert (data["depth"].any(axis=(1, 2, 3)) == has_depth).all()


def test_depth_costs_no_request_of_its_own(deep):
    requests = []
    for depth in (None, []):
        with ShardLoader(deep, 8, depth=depth, num_workers=1, framework="numpy", read_ahead=0) as loader:
            list(loader)
            requests.append(loader.stats()["requests"])
    assert requests[0] == requests[1]


@pytest.mark.slow
@pytest.mark.extras
def test_a_version_keeps_its_depth_when_rebuilt_appended_to_exported_or_previewed(run, recording, deep, tmp_path):
    assert (read_all(build(str(deep), tmp_path / "again"))["depth"][:, 0] == METRES).all()
    first = build(recording, tmp_path / "grown", depth="front_depth", episodes="0:2")
    assert (
        read_all(build(recording, tmp_path / "grown", append_to=first, episodes="2:"))["depth"][:, 0] == METRES
    ).all()
    assert run("export", deep, tmp_path / "deep.zarr", "--format", "zarr")[0] == 0
    assert (read_all(build(tmp_path / "deep.zarr", tmp_path / "z", depth="front_depth"))["depth"][:, 0] == METRES).all()
    assert run("verify", deep)[0] == 0
    assert "depth    front_depth 32x64" in run("info", deep)[1]
    assert run("preview", deep, "--output", tmp_path / "sheet.png")[0] == 0
    colours = {colour for _, colour in Image.open(tmp_path / "sheet.png").getcolors(1 << 24)}
    assert (35, 255, 35) in colours  # a metre
    assert run("preview", deep, "--output", tmp_path / "film.mp4")[0] == 0
