"""Mangled TFRecords, manifests and indexes give the right data or a named error, and nothing else.

A reader that refused everything would meet that promise, so each test also checks that sound input is read rightly.
"""

import io
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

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
    """The bytes with one to three spans replaced, each by up to four other bytes."""
    result = bytearray(original)
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(result)))
        replacement = data.draw(st.binary(max_size=4))
        replaced_length = data.draw(st.sampled_from([0, 1, 1, 2, 20, 10**6]))
        result[start : start + replaced_length] = replacement
    return bytes(result)


# What each of the three episodes in `tfrecord` holds.
SOUND_EPISODE = {
    "actions": [[0, 1], [10, 11]],
    "instructions": ["language_instruction"] * 2,
    "pictures": [Image.open(io.BytesIO(rlds.picture(step))).tobytes() for step in range(2)],
}


@pytest.fixture(scope="module")
def tfrecord(tmp_path_factory):
    """The path of an RLDS dataset's only file, which the tests overwrite, and the three records that it had."""
    features = rlds.schema({"observation/image": (32, 64), "action": 2, "language_instruction": str})
    folder = rlds.write(tmp_path_factory.mktemp("fuzz") / "x", "x", features, train=[[{"length": 2}] * 3])
    (path,) = folder.glob("*.tfrecord*")
    return path, list(rlds.records(path))


def read_episodes(folder):
    """What each episode holds, laid out as SOUND_EPISODE is, or None for a bad episode."""
    source = open_source(str(folder))
    episodes = []
    for episode in source.episodes(["observation/image"]):
        try:
            steps = source.read(episode, ["action", "language_instruction"])
            pictures = [picture.tobytes() for (picture,) in source.frames(steps.footage, 0, steps.length, 1)]
        except BadEpisode:
            episodes.append(None)
            continue
        assert len(pictures) == steps.length
        actions = steps.columns["action"].tolist()
        instructions = steps.columns["language_instruction"].tolist()
        episodes.append({"actions": actions, "instructions": instructions, "pictures": pictures})
    source.close()
    return episodes


def test_a_mangled_tfrecord_file(tfrecord):
    path, records = tfrecord
    framed = [rlds.framed(record) for record in records]
    path.write_bytes(b"".join(framed))
    assert read_episodes(path.parent) == [SOUND_EPISODE] * 3

    @given(st.data())
    def check_mangled(data):
        content = mangled(data, b"".join(framed))
        path.write_bytes(content)
        episodes = read_episodes(path.parent)
        assert len(episodes) == 3
        for number, episode in enumerate(episodes):
            is_before_the_damage = content.startswith(b"".join(framed[: number + 1]))
            if is_before_the_damage or episode is not None:
                assert episode == SOUND_EPISODE

    check_mangled()


@pytest.mark.slow
@settings(max_examples=300)
@given(st.data())
def test_a_mangled_record_with_a_good_checksum_harms_no_other(tfrecord, data):
    path, (first, second, third) = tfrecord
    path.write_bytes(b"".join(map(rlds.framed, (first, mangled(data, second), third))))
    before, _, after = read_episodes(path.parent)
    assert before == after == SOUND_EPISODE


def test_a_mangled_manifest_is_parsed_or_refused(arm):
    stored = Path(arm.store, "versions", f"{arm.id}.json").read_bytes()
    assert parse_manifest(stored, "here").to_bytes() == stored

    @given(st.data())
    def check_mangled(data):
        content = mangled(data, stored)
        try:
            assert parse_manifest(content, "here").format == 1
        except StoreError as error:
            assert "here" in str(error)
            assert content != stored

    check_mangled()


@pytest.fixture(scope="module")
def copy(arm, tmp_path_factory):
    return Store(shutil.copytree(arm.store, tmp_path_factory.mktemp("fuzz") / "arm"))


def count_right_samples(store, manifest, recording, rows):
    """Publish a manifest, read some rows through it, and assert that each sample that comes is right.

    Publishing gives the manifest a good hash, as if a faulty program had written it. A refusal counts as no samples.
    """
    with Lease(store.storage, "write") as lease:
        ref = f"{store.storage.location}@{store.publish(manifest, {}, lease)}"
    try:
        dataset = ShardDataset(ref, split="all")
        samples = [(row, dataset[row]) for row in rows if row < len(dataset)]
    except RoboshardError:
        return 0
    for row, sample in samples:
        assert sample["raw_action"][:5].tolist() == recording.action[row].tolist()
        shown_rows = [shown_in(image)[0] for image in sample["image"][sample["image_mask"]]]
        assert shown_rows == [row] * len(shown_rows)
    return len(samples)


def replace_any_value(data, document):
    """Go down a random path of a JSON document, and put any value at its end."""
    node = document
    while True:
        keys = list(node) if isinstance(node, dict) else range(len(node))
        key = data.draw(st.sampled_from(keys))
        has_children = isinstance(node[key], dict | list) and node[key]
        if not has_children or data.draw(st.integers(0, 4)) == 0:
            break
        node = node[key]
    node[key] = data.draw(ANYTHING)


@pytest.mark.slow
def test_a_manifest_with_any_value_replaced(arm, arm_recording, copy):
    sound = load_version(arm).manifest.to_bytes()
    rows = [0, 40, 90]
    assert count_right_samples(copy, canonical_json(json.loads(sound)), arm_recording, rows) == len(rows)

    @settings(max_examples=200)
    @given(st.data())
    def check_changed(data):
        document = json.loads(sound)
        replace_any_value(data, document)
        count_right_samples(copy, canonical_json(document), arm_recording, rows)

    check_changed()


@pytest.mark.slow
def test_a_table_with_any_value_replaced(arm, arm_recording, copy):
    version = load_version(arm)
    sound = {name: version.table(getattr(version.manifest, name)).span(0, 999) for name in ("index", "episodes")}

    def manifest_with(name, table):
        written = write_table(copy.storage, table.dtype, table.shape, [table])
        return replace(version.manifest, **{name: written}).to_bytes()

    for name, table in sound.items():
        assert count_right_samples(copy, manifest_with(name, table), arm_recording, [0, 40, 90]) == 3

    @settings(max_examples=200)
    @given(st.sampled_from(list(sound)), st.data())
    def check_changed(name, data):
        table = sound[name].copy()
        row = data.draw(st.integers(0, len(table) - 1))
        field = data.draw(st.sampled_from(table.dtype.names))
        values = table[field][row : row + 1].reshape(-1)
        value = data.draw(st.integers(-2, 600) | st.integers(-(2**63), 2**63 - 1))
        values[data.draw(st.integers(0, len(values) - 1))] = np.array(value).astype(values.dtype)
        count_right_samples(copy, manifest_with(name, table), arm_recording, [row, 90])

    check_changed()
