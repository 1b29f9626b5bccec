"""Mangled TFRecords, manifests and indexes give the right data or a named error, and nothing else."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roboshard import RoboshardError, StoreError
from roboshard.format.manifest import canonical_json, parse_manifest
from roboshard.loaders import ShardDataset
from roboshard.pipeline.sources import BadEpisode, open_source
from roboshard.store import Store, load_version
from roboshard.store.leases import Lease
from roboshard.store.objects import write_table
from testkit import rlds
from testkit.recordings import shown_in

ANYTHING = st.sampled_from([None, True, -1, 0, 1, 7, 2**31, 2**70, 0.5, "", "../x", "0" * 64, [], {}, [[]]])


def mangled(data, original):
    text = bytearray(original)
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(text)))
        text[start : start + data.draw(st.sampled_from([0, 1, 1, 2, 20, 10**6]))] = data.draw(st.binary(max_size=4))
    return bytes(text)


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    features = rlds.schema({"observation/image": (32, 64), "action": 2, "language_instruction": str})
    folder = rlds.write(tmp_path_factory.mktemp("fuzz") / "x", "x", features, train=[[{"length": 2}] * 3])
    (path,) = folder.glob("*.tfrecord*")
    return folder, path, path.read_bytes(), list(rlds.records(path))


def actions(folder):
    """Of each episode, or None if it is bad. Its pictures are decoded too."""
    source, found = open_source(str(folder)), []
    for episode in source.episodes(["observation/image"]):
        try:
            steps = source.read(episode, ["action", "language_instruction"])
            assert len(list(source.frames(steps.footage, 0, steps.length, 1))) == steps.length
            found.append(steps.columns["action"].tolist())
        except BadEpisode:
            found.append(None)
    source.close()
    return found


@given(st.data())
def test_a_mangled_tfrecord_file(records, data):
    folder, path, original, _ = records
    path.write_bytes(mangled(data, original))
    assert all(found in (None, [[0, 1], [10, 11]]) for found in actions(folder))


@pytest.mark.slow
@settings(max_examples=300)
@given(st.data())
def test_a_mangled_record_with_a_good_checksum_harms_no_other(records, data):
    folder, path, _, (first, second, third) = records
    path.write_bytes(b"".join(map(rlds.framed, (first, mangled(data, second), third))))
    assert actions(folder)[::2] == [[[0, 1], [10, 11]]] * 2


@given(st.data())
def test_a_mangled_manifest_is_parsed_or_refused(arm, data):
    try:
        assert parse_manifest(mangled(data, load_version(arm).manifest.to_bytes()), "here").format == 1
    except StoreError as error:
        assert "here" in str(error)


@pytest.fixture(scope="module")
def copy(arm, tmp_path_factory):
    return Store(shutil.copytree(arm.store, tmp_path_factory.mktemp("fuzz") / "arm"))


def assert_right_or_refused(store, manifest, recording, rows):
    """The manifest is published, so its hash is good, as if a faulty program had written it."""
    with Lease(store.storage, "write") as lease:
        ref = f"{store.storage.location}@{store.publish(manifest, {}, lease)}"
    try:
        dataset = ShardDataset(ref, split="all")
        samples = [dataset[row] for row in rows if row < len(dataset)]
    except RoboshardError:
        return
    for row, sample in zip(rows, samples, strict=False):
        assert sample["raw_action"][:5].tolist() == recording.action[row].tolist()
        present = [shown_in(image)[0] for image in sample["image"][sample["image_mask"]]]
        assert present == [row] * len(present)


@pytest.mark.slow
@settings(max_examples=200)
@given(st.data())
def test_a_manifest_with_any_value_replaced(arm, arm_recording, copy, data):
    root = node = json.loads(load_version(arm).manifest.to_bytes())
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 4))):
            break
        node = node[key]
    node[key] = data.draw(ANYTHING)
    assert_right_or_refused(copy, canonical_json(root), arm_recording, [0, 40, 90])


@pytest.mark.slow
@settings(max_examples=200)
@given(st.sampled_from(["index", "episodes"]), st.data())
def test_a_table_with_any_value_replaced(arm, arm_recording, copy, name, data):
    version = load_version(arm)
    table = version.table(getattr(version.manifest, name)).span(0, 999).copy()
    row, field = data.draw(st.integers(0, len(table) - 1)), data.draw(st.sampled_from(table.dtype.names))
    values = table[field][row : row + 1].reshape(-1)
    value = data.draw(st.integers(-2, 600) | st.integers(-(2**63), 2**63 - 1))
    values[data.draw(st.integers(0, len(values) - 1))] = np.array(value).astype(values.dtype)
    manifest = replace(version.manifest, **{name: write_table(copy.storage, table.dtype, table.shape, [table])})
    assert_right_or_refused(copy, manifest.to_bytes(), arm_recording, [row, 90])
