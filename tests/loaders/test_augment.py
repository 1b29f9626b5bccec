"""Augmentation."""

import colorsys
import zlib
from itertools import islice

import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional as vision

from roboshard import ConfigError
from roboshard.loaders import Augment, ShardLoader
from roboshard.loaders.batching.augment_params import draw_augment_params
from roboshard.loaders.batching.delivery import OutputOptions
from roboshard.loaders.batching.numbers import swap_sides
from roboshard.loaders.batching.pictures import augment_sample
from testkit.support import assert_same, joined, python, read_all

NOTHING = {"jitter": 0, "grayscale": 0, "perspective": 0}
EVERYTHING = Augment(crop=0.5, grayscale=0.2, mirror=0.5, mirror_state=[1], mirror_action=["e"])


def distorted(picture, count=400, **options):
    """Many draws of one (3, H, W) picture."""
    images = torch.as_tensor(picture).permute(1, 2, 0).repeat(count, 1, 1, 1, 1)
    params = draw_augment_params(Augment(**options), 1, np.arange(count), cameras=1)
    for sample, cameras in enumerate(images.numpy()):
        augment_sample([cameras], params, sample)
    return images[:, 0].movedim(-1, -3)


@pytest.fixture(scope="module")
def picture():
    return torch.randint(60, 190, (3, 24, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.slow
def test_it_depends_on_position_alone_and_so_resumes_exactly(arm):
    options = {"augment": EVERYTHING, "history": 1, "split": "all"}
    whole = read_all(arm, 16, shuffle=True, **options)
    with ShardLoader(arm, 5, **options) as first, ShardLoader(arm, 7, framework="numpy", **options) as second:
        batches = list(islice(first, 4))
        second.load_state_dict(first.state_dict())
        assert_same(joined([*batches, *second]), whole)
    with ShardLoader(arm, 91, shuffle=False, **options) as loader:
        (first,), (second,) = loader, loader
        assert not torch.equal(first["image"], second["image"])


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["roboshard", "lerobot"])
def test_a_gpus_kernels_give_what_the_workers_do(arm, monkeypatch, keys):
    options = {"augment": EVERYTHING, "history": 1, "keys": keys, "shuffle": True}
    workers = read_all(arm, **options)
    monkeypatch.setattr(OutputOptions, "finishes_on_device", True)
    device = read_all(arm, device="cpu", **options)
    pictures = [key for key, value in workers.items() if value.ndim > 4]
    assert len(pictures) == 2
    for key in pictures:
        assert device[key].dtype == workers[key].dtype
        difference = abs(device.pop(key).astype(float) - workers.pop(key)) * (255 if keys == "lerobot" else 1)
        assert 0 < difference.mean((-3, -2, -1)).max() < 1
    assert_same(device, workers)


@pytest.mark.slow
def test_numpy_batches_are_augmented_without_torch_or_opencv_in_the_trainer(arm):
    code = """
import sys, zlib
from roboshard import ShardLoader
batch, = ShardLoader(sys.argv[1], 91, split="all", augment=True, framework="numpy")
print(zlib.crc32(batch["image"].tobytes()), *{"torch", "cv2"} & set(sys.modules))
"""
    expected = read_all(arm, augment=True, shuffle=True)["image"]
    assert python(code, arm.ref).split() == [str(zlib.crc32(expected.tobytes()))]


def test_a_history_is_changed_as_the_present_is(arm):
    data = read_all(arm, augment=EVERYTHING, history=2)
    starts = data["frame_index"] == 0  # where the history repeats the present
    assert np.array_equal(data["image_history"][starts, 0], data["image"][starts])


def test_the_default_chances(picture):
    changed = (distorted(picture, 4000, perspective=0) != picture).flatten(1).any(1)
    assert changed.float().mean() == pytest.approx(0.5, abs=0.03)
    colours = distorted(picture, 4000, perspective=0).int()
    assert ((colours[:, 0] - colours[:, 1]).abs().amax((1, 2)) <= 1).float().mean() == pytest.approx(0.025, abs=0.01)
    warped = (distorted(picture, 4000, jitter=0, grayscale=0) != picture).flatten(1).any(1)
    assert warped.float().mean() == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
def test_jitter_is_torchvisions_over_the_stated_range(picture, name):
    off = dict.fromkeys(("brightness", "contrast", "saturation", "hue"), 0)
    factors = torch.linspace(0.8, 1.2, 81)
    expected = torch.stack(
        [getattr(vision, f"adjust_{name}")(picture / 255, float(factor)) * 255 for factor in factors]
    )
    jittered = distorted(picture, 100, **NOTHING | off | {"jitter": 1, name: 0.15})
    errors = (jittered[:, None] - expected).abs().amax((2, 3, 4))  # (draws, factors)
    assert errors.amin(1).max() < 1.1
    assert factors[errors.argmin(1)].min() == pytest.approx(0.85, abs=0.02)
    assert factors[errors.argmin(1)].max() == pytest.approx(1.15, abs=0.02)


def test_hue_turns_by_the_stated_share():
    red = torch.tensor([170, 90, 90], dtype=torch.uint8)[:, None, None].expand(3, 2, 2)
    colours = distorted(red, **NOTHING | {"jitter": 1, "brightness": 0, "contrast": 0, "saturation": 0})[:, :, 0, 0]
    turns = [(colorsys.rgb_to_hsv(*colour.tolist())[0] + 0.5) % 1 - 0.5 for colour in colours]
    assert (min(turns), max(turns)) == pytest.approx((-0.05, 0.05), abs=0.015)


def test_crop_and_perspective_move_points_no_further_than_stated():
    # Red is a pixel's row and green its column, so a result shows where each pixel came from. Blue is 0 only outside.
    y, x = torch.meshgrid(torch.arange(200), torch.arange(200), indexing="ij")
    ramps = torch.stack([y, x, torch.full((200, 200), 255)]).to(torch.uint8)
    crops = distorted(ramps, 50, **NOTHING, crop=1, crop_side=0.5).int()
    assert (crops[:, 0, -2, 9] - crops[:, 0, 1, 9]).float().mean() == pytest.approx(98.5, abs=1)
    assert crops[:, 1, 9, 1].min() < 15 < 85 < crops[:, 1, 9, 1].max()
    warped = distorted(ramps, 50, **NOTHING | {"perspective": 1})
    assert (warped[:, 2, 16:-16, 16:-16] == 255).all()  # corners move by at most 0.15 of half the side
    assert (warped[:, 2, 10, 10] == 0).any()


def test_a_mirror_flips_pictures_signs_and_words_together(arm):
    options = {"history": 1, "relative": {4: 1}}
    plain = read_all(arm, **options)
    augment = Augment(**NOTHING, mirror=0.5, mirror_state=[1], mirror_action=["e"])
    data = read_all(arm, augment=augment, **options)
    flipped = (data["image"] != plain["image"]).any(axis=(1, 2, 3, 4))
    assert 30 < flipped.sum() < 60
    assert_same(
        {k: v[~flipped] for k, v in data.items() if k != "instruction"},
        {k: v[~flipped] for k, v in plain.items() if k != "instruction"},
    )
    data, plain = ({key: values[flipped] for key, values in batch.items()} for batch in (data, plain))
    for key in ("image", "image_history"):
        assert np.array_equal(data[key], plain[key][..., ::-1])
    assert data["instruction"].tolist() == [text.replace("left", "right") for text in plain["instruction"]]
    assert "turn right" in data["instruction"]
    assert np.array_equal(data["raw_state"], plain["raw_state"] * [1, -1, 1])
    robot = ShardLoader(arm, 1, **options).preprocessor()
    mirrored, original = (
        robot.denormalize_action(batch["action_chunk"], batch["raw_state"]) for batch in (data, plain)
    )
    np.testing.assert_allclose(mirrored, original * [1, 1, 1, 1, -1], atol=1e-4)
    mirrored, original = (robot.state.denormalize(batch["state_history"]) for batch in (data, plain))
    np.testing.assert_allclose(mirrored, original * [1, -1, 1], atol=1e-4)


def test_sides_are_swapped_as_whole_words():
    assert (
        swap_sides("Left of the leftmost, RIGHT; upright, leftover")
        == "Right of the rightmost, LEFT; upright, leftover"
    )


def test_a_mirror_without_signs_is_refused(arm):
    with pytest.raises(ConfigError, match="give mirror_action"):
        ShardLoader(arm, 4, augment=Augment(mirror=0.5, mirror_state=[]))
    with pytest.raises(ConfigError, match="hue must be a number from 0 to 1"):
        Augment(hue=2)
