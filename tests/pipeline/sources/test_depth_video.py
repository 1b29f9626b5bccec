"""Depth in a video, as LeRobot and others store it."""

import av
import numpy as np
import pytest

from roboshard import ConfigError, SourceError
from testkit import peers
from testkit.recordings import FPS, Recording
from testkit.support import LEROBOT, ROOT, build, needs_lerobot, needs_shared
from tests.pipeline.sources.test_cameras import pictures

# (5, 32, 64), from the lowest code to the highest
CODES = np.minimum(np.arange(5)[:, None, None] * 600 + np.arange(32 * 64).reshape(32, 64), 4095).astype(np.uint16)


def with_depth_video(folder, pixels, **details):
    recording = Recording(folder, lengths=(5,), cameras=("front", "front_depth"))
    with av.open(str(recording.video(1, 0)), "w") as file:
        codec, options = ("libx265", {"x265-params": "lossless=1:log-level=none"}) if "12" in pixels else ("ffv1", {})
        stream = file.add_stream(codec, FPS, options)
        stream.height, stream.width, stream.pix_fmt = 32, 64, pixels
        for codes in CODES:
            frame = av.VideoFrame(64, 32, pixels)
            frame.planes[0].update(codes)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    recording.edit_info(lambda info: info["features"][recording.keys[1]].update(shape=[32, 64, 1], info=details))
    return recording


@pytest.mark.parametrize("use_log", [True, False])
def test_twelve_bit_codes_are_distances_in_their_own_range(tmp_path, store, use_log):
    stated = {"video.depth_min": 0.2, "video.depth_max": 4.0, "video.shift": 1.0, "video.use_log": use_log}
    source = with_depth_video(tmp_path / "source", "gray12le", is_depth_map=True, depth_unit="m", **stated)
    assert pictures(build(source, store)).keys() == {"image.front"}
    found = pictures(build(source, store, depth="front_depth"))["depth.front_depth"]
    share = CODES / 4095
    metres = 1.2 * (5.0 / 1.2) ** share - 1.0 if use_log else 0.2 + 3.8 * share
    assert abs(found - np.where(CODES, metres * 1000, 0)).max() <= 0.5


def test_a_range_that_is_none(tmp_path, store):
    source = with_depth_video(tmp_path / "source", "gray12le", is_depth_map=True, depth_min=5, depth_max=1)
    assert build(source, store).samples == 5
    with pytest.raises(SourceError, match="give no range"):
        build(source, store, depth="front_depth")


def test_sixteen_bits_are_plain_values(tmp_path, store):
    source = with_depth_video(tmp_path / "source", "gray16le")
    with pytest.raises(ConfigError, match="--depth-unit"):
        build(source, store, depth="front_depth")
    assert (
        pictures(build(source, store, depth="front_depth", depth_unit="cm"))["depth.front_depth"] == 10 * CODES
    ).all()


@pytest.mark.slow
@needs_shared
@needs_lerobot
def test_it_agrees_with_lerobots_reader(tmp_path, store):
    source, oracle = LEROBOT / "depth-v30", tmp_path / "oracle.npy"
    peers.run(ROOT / "tests/lerobot_depth_oracle.py", source, "observation.images.front_depth", oracle, cache=tmp_path)
    theirs = np.load(oracle).astype(np.float64)
    ours = pictures(build(source, store, depth="front_depth", val_ratio=0))["depth.front_depth"]
    is_missing = theirs.round() == 10  # its depth_min, in millimetres
    assert ours.shape == theirs.shape == (41, 96, 128)
    assert 0 < is_missing.mean() < 0.5
    assert abs(ours - np.where(is_missing, 0, theirs)).max() <= 1
