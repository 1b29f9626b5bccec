"""Each dataset of ../shared/data/awkward, built to the right samples or refused with the true cause."""

import re
import sys

import numpy as np
import pytest

from roboshard import SourceError
from roboshard.store import load_version
from testkit.support import SHARED, build, needs_shared, tar_samples

pytestmark = [needs_shared, pytest.mark.slow]

AWKWARD = SHARED / "awkward"
LENGTHS = (12, 17, 12)
TASKS = ("put the red block in the bowl", "slide the drawer shut", "hang the towel on the rail")
ALL = list(range(41))

# The folder, the flags, the number of cameras, and the rows that it must have.
BUILDS = [
    ("rotated-video", {}, 2, ALL),
    ("rotated-video", {"image_size": 96}, 2, ALL),
    ("zarr-four-channels", {}, 2, ALL),
    ("zarr-four-channels", {"cameras": "rgbm,right_cam_img"}, 2, ALL),
    ("zarr-beside-videos", {}, 2, ALL),
    ("zarr-beside-videos/replay_buffer.zarr", {}, 2, ALL),
    ("rlds-tensor-camera", {}, 2, ALL),
    ("depth-three-channels", {}, 1, ALL),
    ("zarr-float-overshoot", {}, 1, ALL),
    ("merged-stale-task-index", {"instruction": "tasks"}, 1, ALL),
    ("rlds-language-text", {}, 1, ALL),
    ("rlds-language-text", {"instruction": "language_text"}, 1, ALL),
    ("galaxea-tasks", {"instruction": "coarse_task_index"}, 1, ALL),
    ("groot-remarks", {}, 1, ALL),
    ("groot-remarks", {"instruction": "remarks"}, 1, ALL),
    ("trimmed-stale-offsets", {"spare_frames": "start"}, 1, ALL[:12] + ALL[17:]),
    ("stray-episode-table", {}, 1, ALL),
    ("zarr-zip/buffer.zarr.zip", {}, 1, ALL),
    ("zarr-zip", {}, 1, ALL),
    ("slower-camera", {"cameras": "front"}, 1, ALL),
    ("depth-dtype", {}, 1, ALL),
    ("zarr-umi", {}, 1, ALL),
    ("zarr-default-writer", {}, 1, ALL),
    ("non-latin-cameras", {}, 2, ALL),
    ("trimmed-keeps-frame-index", {}, 1, ALL[:12] + ALL[16:]),
    ("jittered-video", {}, 1, ALL),
    ("rows-without-a-record", {"exclude": 2}, 1, ALL[:29]),
    ("rlds-filler-last-step", {}, 1, [row for row in ALL if row not in (11, 28, 40)]),
    ("umi-jpeg-xl", {}, 1, ALL),
    ("wide-label-pictures", {}, 1, ALL),
]
REFUSALS = {
    "merged-stale-task-index": "--instruction tasks",
    "trimmed-stale-offsets": "episode 1: .*--spare-frames",
    "records-without-pointers": "no data/chunk_index",
    "slower-camera": "5 frames a second",
    "rows-without-a-record": "(?s)episode 2.*--exclude 2",
    "rlds-stale-shard-count": "of-00004",
}


def built(name, store, **flags):
    return build(AWKWARD / name, store, preset="none" if name.startswith("rlds") else None, **flags)


def barcode(picture):
    height, width, _ = picture.shape
    bits = picture[height // 8, width // 24 :: width // 12, 1] > 127
    return int((bits << np.arange(12)).sum())


def test_every_folder_is_tried():
    listed = set(re.findall(r"^\| `([\w-]+)`", (AWKWARD / "README.md").read_text(), re.MULTILINE))
    assert listed == {name.partition("/")[0] for name, *_ in BUILDS} | REFUSALS.keys()


@pytest.mark.parametrize(("name", "flags", "cameras", "rows"), BUILDS)
def test_it_builds_the_right_samples(name, flags, cameras, rows, store):
    samples = list(tar_samples(built(name, store, **flags)).values())
    assert [sample["raw_action"][0] for sample in samples] == rows
    said = [""] * 41 if "zarr" in name or "umi" in name else np.repeat(TASKS, LENGTHS)
    for row, sample in zip(rows, samples, strict=True):
        pictures = [value for key, value in sample.items() if key.startswith("image.")]
        assert [barcode(picture) for picture in pictures] == [row] * cameras
        colours = [picture[-8, 8].astype(int) for picture in pictures]
        assert all(np.ptp(colour) > 60 for colour in colours)
        assert len({int(colour.argmax()) for colour in colours}) == cameras
        assert sample["json"]["instruction"] == said[row]


@pytest.mark.parametrize("name", REFUSALS)
def test_it_is_refused_with_its_cause(name, store):
    with pytest.raises(SourceError, match=REFUSALS[name]) as caught:
        built(name, store)
    assert "Download" not in str(caught.value)
    assert "--exclude 0:3" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "left_out"),
    [("depth-three-channels", "front_depth"), ("depth-dtype", "front_depth"), ("wide-label-pictures", "segmentation")],
)
def test_what_is_no_colour_picture_is_listed(name, left_out, store, caplog):
    built(name, store)
    assert re.search(rf"{left_out} .*left out", caplog.text)


def test_galaxeas_stages_and_umis_action(store):
    assert load_version(built("galaxea-tasks", store)).instructions() == ["伸手@reach out", "抓住物体@take hold of it"]
    parts = [name.partition("[")[0] for name in load_version(built("zarr-umi", store)).manifest.action.names]
    assert parts == ["robot0_eef_pos"] * 3 + ["robot0_eef_rot_axis_angle"] * 3 + ["robot0_gripper_width"]


def test_jpeg_xl_without_its_library(store, monkeypatch):
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(SourceError, match="pip install imagecodecs"):
        built("umi-jpeg-xl", store)
