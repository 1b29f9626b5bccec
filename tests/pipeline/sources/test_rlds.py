"""RLDS as a source."""

import json
import shutil

import numpy as np
import pytest
from tensorflow_datasets.core import features as tfds
from tensorflow_datasets.proto import tf_example_pb2

from roboshard import ConfigError, SourceError
from roboshard.cli.main import main
from roboshard.pipeline.sources import open_source
from roboshard.pipeline.sources.rlds.example import Example
from roboshard.pipeline.sources.rlds.features import read_fields
from roboshard.store import load_version
from testkit import rlds, servers
from testkit.recordings import shown_in
from testkit.support import SHARED, build, flip_byte, needs_shared, read_all

BRIDGE = SHARED / "rlds/bridge_dataset"
ENCODINGS = SHARED / "rlds/encodings"


@pytest.fixture(scope="module")
def bridge_episodes():
    """As tensorflow-datasets decodes them."""
    features = tfds.FeatureConnector.from_config(str(BRIDGE / "1.0.0"))
    payloads = [payload for path in sorted(BRIDGE.glob("*/*.tfrecord*")) for payload in rlds.records(path)]
    return [list(features.deserialize_example_np(payload)["steps"]) for payload in payloads]


def assert_same_pixels(ours, theirs):
    # Without TensorFlow the library decodes with Pillow, whose slower transform rounds differently.
    difference = abs(ours.transpose(0, 2, 3, 1).astype(int) - theirs)
    assert difference.max() <= 20
    assert difference.mean() < 2.5


@pytest.mark.slow
@needs_shared
def test_bridge_as_recorded(bridge_episodes, store):
    built = build(BRIDGE, store, preset="none")
    data, steps = read_all(built), [step for episode in bridge_episodes for step in episode]
    assert np.array_equal(data["raw_action"], [step["action"] for step in steps])
    assert np.array_equal(data["raw_state"], [step["observation"]["state"] for step in steps])
    assert data["instruction"].tolist() == [step["language_instruction"].decode() for step in steps]
    for camera in range(4):
        assert_same_pixels(data["image"][:, camera], [step["observation"][f"image_{camera}"] for step in steps])
    episodes = load_version(built).episodes
    assert (episodes["uid"][[0, 24, 25]].tolist(), episodes["split"].tolist()) == (
        [b"train-0-0", b"train-0-24", b"val-0-0"],
        [0] * 25 + [1] * 25,
    )


@pytest.mark.slow
@needs_shared
def test_bridge_with_its_preset_and_beside_a_lerobot_set(bridge_episodes, arm_recording, tmp_path, capsys):
    store = tmp_path / "bridge"
    assert main(["build", str(BRIDGE / "1.0.0"), str(store), "--image-size", "64", "--workers", "1"]) == 0
    assert "Using --preset bridge_dataset" in capsys.readouterr().err
    data, expected = read_all(store), []
    for steps in bridge_episodes:
        gripper = steps[-1]["action"][6]
        for step in range(9, 0, -1):
            value = steps[step]["action"][6]
            gripper = 1 if value > 0.95 else 0 if value < 0.05 else gripper
            steps[step]["gripper"] = gripper
        states = np.array([step["observation"]["state"][:6] for step in steps])
        expected += [[*(states[step + 1] - states[step]), steps[step]["gripper"]] for step in range(1, 9)]
    assert np.array_equal(data["raw_action"], np.float32(expected))
    assert np.array_equal(data["action"][:, 6], data["raw_action"][:, 6])
    assert data["frame_index"].tolist() == list(range(1, 9)) * 50
    assert_same_pixels(data["image"][:, 0], [s["observation"]["image_0"] for e in bridge_episodes for s in e[1:9]])

    assert main(["info", str(store), "--openvla-stats"]) == 0
    stats = json.loads(capsys.readouterr().out)["bridge"]
    example = json.loads((SHARED / "rlds/schemas/libero_spatial_no_noops/dataset_statistics.json").read_text())
    example = example if "action" in example else next(iter(example.values()))
    assert (stats.keys(), stats["proprio"].keys()) == (example.keys(), example["proprio"].keys())
    assert (stats["action"]["mask"], stats["num_transitions"], stats["num_trajectories"]) == (
        [True] * 6 + [False],
        200,
        25,
    )
    np.testing.assert_allclose(stats["action"]["q99"], np.quantile(expected[:200], 0.99, axis=0), rtol=1e-6)

    other = build(arm_recording, tmp_path / "arm", image_size=64)
    mixed = read_all({store: 1, other: 1}, shuffle=True, cameras={"scene": ["image_0", "front"]}, samples_per_epoch=100)
    assert (
        sorted(zip(mixed["dataset_name"], mixed["action_mask"].sum(1), strict=True))
        == [("arm", 5)] * 50 + [("bridge", 7)] * 50
    )


@needs_shared
@pytest.mark.parametrize("name", ["bool", "codepoints", "f64", "f64_bytes", "png", "slash", "str", "u8", "zlib"])
def test_an_encoding_is_read_as_tensorflow_datasets_reads_it(name):
    folder = ENCODINGS / f"enc_{name}/1.0.0"
    source, features = open_source(str(folder)), tfds.FeatureConnector.from_config(str(folder))
    description, cameras = source.describe(), ["x"] * (name == "png")
    columns = [column for column in description.columns if column.startswith("x")]
    payloads = list(rlds.records(next(folder.glob("*.tfrecord*"))))
    for episode, payload in zip(source.episodes(cameras), payloads, strict=True):
        expected = [next(iter(step.values())) for step in features.deserialize_example_np(payload)["steps"]]
        expected = [next(iter(value.values())) if isinstance(value, dict) else value for value in expected]
        steps = source.read(episode, columns)
        if name == "png":
            assert np.array_equal([frame[0] for frame in source.frames(steps.footage, 0, steps.length, 1)], expected)
        elif name == "str":
            assert steps.columns["x"].tolist() == [np.asarray(value).item().decode() for value in expected]
        else:
            assert np.array_equal(steps.columns[columns[0]], np.reshape(expected, (steps.length, -1)))
    source.close()


def parsed(name):
    """The field x of a set, and each record as we parse it and as bytes."""
    folder = ENCODINGS / f"enc_{name}/1.0.0"
    field = read_fields(json.loads((folder / "features.json").read_text()))["x"]
    return field, [(Example(payload, "here"), payload) for payload in rlds.records(next(folder.glob("*.tfrecord*")))]


@needs_shared
@pytest.mark.parametrize("name", ["ragged", "ragged_text"])
def test_ragged_fields(name):
    field, examples = parsed(name)
    features = tfds.FeatureConnector.from_config(str(ENCODINGS / f"enc_{name}/1.0.0"))
    for example, payload in examples:
        steps = [np.ravel(step["x"]).tolist() for step in features.deserialize_example_np(payload)["steps"]]
        expected = [[value.decode() if isinstance(value, bytes) else value for value in step] for step in steps]
        assert [step.tolist() for step in example.steps(field)] == expected


@needs_shared
def test_compressed_tensors_of_unknown_shape():
    """tensorflow-datasets cannot read these without TensorFlow, so they are held against their stored shapes."""
    field, examples = parsed("zlib_dyn")
    for example, payload in examples:
        shapes = tf_example_pb2.Example.FromString(payload).features.feature["steps/x/shape"].int64_list.value
        assert list(map(len, example.steps(field))) == np.reshape(shapes, (-1, 2)).prod(axis=1).tolist()


@needs_shared
@pytest.mark.parametrize("name", ["png16", "pngf32"])
def test_depth_is_recognized_and_refused_as_a_camera(name, store):
    field, examples = parsed(name)
    for example, _ in examples:
        assert {example.image_file(field, step)[:4] for step in range(example.count_steps(field))} == {b"\x89PNG"}
    with pytest.raises(ConfigError, match=r"wider than 8 bits.*--depth"):
        build(ENCODINGS / f"enc_{name}", store, action="length", cameras="x")


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("name", ["order", "order_ar"])
def test_episodes_are_numbered_in_file_order_locally_and_remotely(name, store, monkeypatch):
    built = build(ENCODINGS / name, store, action="id,x")
    data = read_all(built, 512)
    if name == "order":
        features = tfds.FeatureConnector.from_config(str(ENCODINGS / "order/1.0.0"))
        payloads = [p for path in sorted(ENCODINGS.glob("order/*/*.tfrecord*")) for p in rlds.records(path)]
    else:
        from array_record.python.array_record_data_source import ArrayRecordDataSource

        features = tfds.FeatureConnector.from_config(str(ENCODINGS / "order_ar/1.0.0"))
        payloads = ArrayRecordDataSource(sorted(map(str, ENCODINGS.glob("order_ar/*/*.array_record*"))))
    ids = [features.deserialize_example_np(payloads[place])["id"] for place in range(400)]
    assert data["raw_action"][data["frame_index"] == 0, 0].tolist() == ids
    with servers.moto("robots") as client:
        monkeypatch.setenv("AWS_ENDPOINT_URL", client.meta.endpoint_url)
        for path in (ENCODINGS / name).glob("*/*"):
            client.put_object(Bucket="robots", Key=f"oxe/1.0.0/{path.name}", Body=path.read_bytes())
        assert build("s3://robots/oxe", store, action="id,x").id == built.id


@needs_shared
def test_a_damaged_array_record_is_named(tmp_path, store):
    copy = shutil.copytree(ENCODINGS / "order_ar", tmp_path / "copy", copy_function=shutil.copyfile)
    path = min(copy.glob("*/*.array_record*"))
    flip_byte(path, 3000)
    with pytest.raises(SourceError, match=rf"record \d+ of 1.0.0/{path.name}"):
        build(copy, store, action="x")


@pytest.fixture
def plain(tmp_path):
    features = rlds.schema({"observation/view": (32, 64), "observation/joints": 2, "command": 3}, lucky=bool)
    files = [[{"length": 3, "first_row": 9 * file + 3 * n, "lucky": [n != 1]} for n in range(3)] for file in range(2)]
    return rlds.write(tmp_path / "plain/1.0.0", "plain", features, train=files)


FLAGS = {"action": "command", "state": "observation/joints", "cameras": "observation/view"}


@pytest.mark.slow
def test_an_unknown_schema_lists_its_fields_and_then_builds_with_flags(plain, store):
    with pytest.raises(
        SourceError, match=r"(?s)No preset knows.*command: 3 number.*observation/view: pictures.*--action"
    ):
        build(plain, store)
    data = read_all(build(plain.parent, store, preset="none", where="lucky", shard_mb=0.03, **FLAGS))
    assert [shown_in(image)[0] for image in data["image"][:, 0]] == [0, 1, 2, 6, 7, 8, 9, 10, 11, 15, 16, 17]
    assert data["raw_action"][:3].tolist() == [[0, 1, 2], [10, 11, 12], [20, 21, 22]]


@pytest.mark.parametrize(
    ("damage", "bad", "message"),
    [
        (lambda path, second: flip_byte(path, second + 100), [4], "record 1 of {} fails its CRC"),
        (lambda path, second: flip_byte(path, second + 1), [4, 5], "the length of record 1 of {} fails"),
        (
            lambda path, _: path.write_bytes(path.read_bytes()[:-1]),
            [5],
            r"{} ends at byte [\d,]+, in or before record 2",
        ),
        (lambda path, _: path.unlink(), [3, 4, 5], "{} does not exist"),
    ],
)
def test_damage_names_the_file_and_record_and_spares_the_rest(plain, store, damage, bad, message):
    path = plain / "plain-train.tfrecord-00001-of-00002"
    damage(path, len(next(rlds.records(path))) + 16)
    with pytest.raises(SourceError, match=message.format(path.name)):
        build(plain, store, **FLAGS)
    built = build(plain, store, on_bad_episode="skip", **FLAGS)
    data = read_all(built)
    assert list(built.skipped) == bad
    assert [shown_in(image)[0] for image in data["image"][:, 0]] == (
        3 * data["episode_index"] + data["frame_index"]
    ).tolist()


def test_a_schema_cannot_name_code_to_import(plain, store):
    text = (plain / "features.json").read_text()
    (plain / "features.json").write_text(text.replace("tensorflow_datasets.core.features.image_feature", "this"))
    with pytest.raises(SourceError, match=r"names the class 'this\.Image'"):
        build(plain, store, **FLAGS)
