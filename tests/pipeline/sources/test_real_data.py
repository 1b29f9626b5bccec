"""Real recordings, against a slow reference and against LeRobot."""

import json
import shutil

import numpy as np
import pytest
from av.video.reformatter import Interpolation, VideoReformatter

from roboshard import pipeline
from roboshard.cli.main import main
from roboshard.loaders import ShardDataset, ShardLoader
from roboshard.store import load_version
from roboshard.train.demo.record import record
from testkit import peers
from testkit.support import LEROBOT, ROOT, build, needs_lerobot, needs_shared, read_all
from tests import reference

pytestmark = pytest.mark.slow

SETS = ("barcode-image-v30", "barcode-v30", "cr5-v21", "droid-layout-v30", "g1-v30", "gr1-v20")
FLAGS = Interpolation.BILINEAR | Interpolation.BITEXACT | Interpolation.ACCURATE_RND


@pytest.fixture
def store(tmp_path):
    yield tmp_path / "store"
    shutil.rmtree(tmp_path / "store", ignore_errors=True)  # hundreds of megabytes


@needs_shared
@pytest.mark.parametrize("name", SETS)
def test_every_sample_and_statistic_agrees_with_the_reference(name, store, capsys):
    assert main(["build", str(LEROBOT / name), str(store)]) == 0
    ref = capsys.readouterr().out.splitlines()[-1]
    assert main(["info", ref, "--json"]) == 0
    info = json.loads(capsys.readouterr().out)
    episodes = list(reference.episodes(LEROBOT / name))
    training = info["splits"]["train"]["episodes"]
    assert 0 < len(training) < len(episodes)
    stats = {}
    for track, column in (("state", "observation.state"), ("action", "action")):
        stats[track] = reference.statistics([row[column] for n, rows, *_ in episodes if n in training for row in rows])
        for field, expected in stats[track].items():
            np.testing.assert_allclose([d[field] for d in info[track]["dimensions"]], expected, rtol=2e-7, atol=1e-12)

    scaler = VideoReformatter()
    with ShardLoader(ref, 32, split="all", shuffle=False, framework="numpy") as loader:
        samples = ({key: batch[key][at] for key in batch} for batch in loader for at in range(len(batch["action"])))
        for number, rows, instructions, cameras in episodes:
            assert loader.cameras == list(cameras)
            actions = reference.z_score([row["action"] for row in rows], stats["action"])
            for step, (row, *frames) in enumerate(zip(rows, *cameras.values(), strict=True)):
                sample = next(samples)
                assert (sample["episode_index"], sample["frame_index"]) == (number, step)
                assert sample["instruction"] == instructions[step]
                assert (sample["raw_action"] == np.float32(row["action"])).all()
                assert (sample["raw_state"] == np.float32(row["observation.state"])).all()
                assert np.allclose(
                    sample["state"], reference.z_score(row["observation.state"], stats["state"]), atol=1e-5
                )
                chunk, is_pad = reference.chunk(actions, step, 16)
                assert np.allclose(sample["action_chunk"], chunk, atol=1e-5)
                assert (sample["action_is_pad"] == is_pad).all()
                for image, frame in zip(sample["image"], frames, strict=True):
                    expected = scaler.reformat(frame, 224, 224, "rgb24", interpolation=FLAGS, threads=1).to_ndarray()
                    assert np.array_equal(image.transpose(1, 2, 0), expected)
        assert next(samples, None) is None


@needs_shared
@pytest.mark.parametrize("name", ["barcode-v30", "barcode-image-v30"])
def test_the_number_drawn_in_each_picture_is_its_actions_row(name, store):
    data = read_all(build(LEROBOT / name, store), shuffle=True)
    bits = data["image"][:, :, 1, 8, 4::8] > 127
    assert ((bits << np.arange(12)).sum(-1) == data["raw_action"][:, :1]).all()


def compare_with_lerobot(source, store, folder, every, tolerance):
    peers.run(ROOT / "tests/lerobot_oracle.py", source, folder / "oracle.npz", every, cache=folder)
    oracle = dict(np.load(folder / "oracle.npz"))
    built = pipeline.build(source, store, image_size="native", normalize="none", progress=False)
    with ShardDataset(built, split="all", framework="numpy") as dataset:
        for place, row in enumerate(oracle["rows"]):
            sample = dataset[row]
            assert (sample["action_chunk"] == oracle["action"][place]).all()
            assert (sample["action_is_pad"] == oracle["action_is_pad"][place]).all()
            assert sample["instruction"] == oracle["task"][place]
            # LeRobot converts colours with swscale's fast rounding. The same frame is still nearer than its neighbours.
            nearby = [dataset[other]["image"] for other in (row, row - 1, (row + 1) % len(dataset))]
            errors = [abs(image.astype(np.int16) - oracle["image"][place]).mean() for image in nearby]
            assert errors[0] < tolerance
            assert errors[0] <= min(errors[1:]) + 0.01
    assert len(oracle["rows"]) > 20


@needs_shared
@needs_lerobot
def test_g1_agrees_with_lerobots_reader(store, tmp_path):
    compare_with_lerobot(LEROBOT / "g1-v30", store, tmp_path, every=23, tolerance=1.5)


@needs_lerobot
def test_lerobot_reads_the_demos_recording_as_we_do(store, tmp_path):
    record(tmp_path / "demo", 4)
    compare_with_lerobot(tmp_path / "demo", store, tmp_path, every=1, tolerance=2)


@needs_shared
def test_the_droid_preset(store):
    built = build(LEROBOT / "droid-layout-v30", store, preset="droid", image_size=16)
    assert [c.name for c in load_version(built).manifest.cameras] == [
        "exterior_1_left",
        "exterior_2_left",
        "wrist_left",
    ]
    data = read_all(built, 256)
    rows = [
        row
        for number, rows, *_ in reference.episodes(LEROBOT / "droid-layout-v30")
        if number not in (3, 8)
        for row in rows
    ]
    assert data["raw_action"].shape == (len(rows), 8)
    assert (data["raw_action"] == np.float32([row["action"] for row in rows])).all()
    assert {row["episode_index"] for row in rows if not row["language_instruction"]} == {2, 6}
    wanted = [
        row["language_instruction"] or row["language_instruction_2"] or row["language_instruction_3"] for row in rows
    ]
    assert any(text for text, row in zip(wanted, rows, strict=True) if not row["language_instruction"])
    assert data["instruction"].tolist() == wanted


@needs_shared
def test_a_declared_camera_without_files_is_left_out_with_a_warning(store, caplog):
    built = build(LEROBOT / "gr1-v20", store, image_size=16, episodes="4")
    assert [camera.name for camera in load_version(built).manifest.cameras] == ["ego_view"]
    assert "observation.images.egoview is declared but has no files" in caplog.text
