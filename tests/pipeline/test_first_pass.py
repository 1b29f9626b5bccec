"""What the first pass fetches of a remote source, and that fetching less changes no id."""

import io
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tensorflow_datasets.proto import tf_example_generated_pb2

from roboshard import SourceError
from roboshard.pipeline.sources import BadEpisode
from roboshard.pipeline.sources.rlds.example import Example
from roboshard.pipeline.sources.rlds.skim import without_pictures
from roboshard.store import scans
from roboshard.store.storage.ranges import RangeReader, coalesce
from testkit import rlds, servers
from testkit.recordings import Recording
from testkit.support import build, flip_byte

FEATURES = rlds.schema({"observation/image": (32, 64), "observation/wrist": (32, 64), "action": 2})
RECORD = FEATURES.serialize_example(rlds.fill(FEATURES, {"length": 2}, 0))
spans = st.lists(st.tuples(st.integers(0, 300), st.integers(0, 300)), max_size=8)


@pytest.fixture
def uploaded(s3, tmp_path):
    def upload(folder):
        servers.upload(s3, folder, tmp_path.name)
        return f"s3://robots/{tmp_path.name}"

    return upload


@given(spans)
def test_coalesced_spans_cover_what_is_wanted_and_a_quarter_more_at_most(wanted):
    needed = {at for start, stop in wanted for at in range(start, stop)}
    covered = [at for start, stop in coalesce(wanted) for at in range(start, stop)]
    assert covered == sorted(set(covered))
    assert needed <= set(covered)
    assert len(covered) <= 1.25 * len(needed)


@given(spans, spans, st.none() | st.integers(0, 20), st.integers(0, 256))
def test_a_reader_gives_the_files_bytes_whatever_was_preloaded(preloaded, reads, ahead, footer):
    data = bytes(range(256))
    reader = RangeReader(len(data), lambda start, stop: memoryview(data)[start:stop])
    reader.read_ahead = ahead
    reader.seek(footer)
    reader.read(300)
    reader.preload(preloaded)
    for start, count in reads:
        reader.seek(start)
        assert reader.read(count) == data[start : start + count]


def with_a_bulky_column(recording):
    """All rows in one file with a row group for each episode, where most bytes are not needed. Returns the others'."""
    files = sorted(recording.root.glob("data/*/*.parquet"))
    table = pa.concat_tables(map(pq.read_table, files))
    for file in files:
        file.unlink()
    pq.write_table(table, files[0], row_group_size=5)
    needed = files[0].stat().st_size - pq.read_metadata(files[0]).serialized_size
    bulk = np.random.default_rng(0).random((len(table), 500))
    pq.write_table(table.append_column("bulk", pa.array(list(bulk))), files[0], row_group_size=5)
    records = next(recording.root.glob("meta/episodes/*/*.parquet"))
    pq.write_table(
        pa.Table.from_pylist([r | {"data/file_index": 0} for r in pq.read_table(records).to_pylist()]), records
    )
    return needed


@pytest.mark.slow
def test_only_the_needed_columns_are_fetched_and_only_by_the_first_run(proxy, uploaded, tmp_path, store):
    recording = Recording(tmp_path / "source", (5,) * 200, cameras=())
    recording.edit_info(lambda info: info.update(total_episodes=200))
    needed = with_a_bulky_column(recording)
    source, local = uploaded(recording.root), build(recording, tmp_path / "local")
    assert build(source, store, workers=2).id == local.id
    footer = pq.read_metadata(next(recording.root.glob("data/*/*"))).serialized_size + 8
    assert sum(proxy.gets("/data/")) - 2 * footer < 1.3 * needed
    proxy.requests.clear()
    assert build(source, store).id == local.id
    assert sum(proxy.gets("/data/")) == footer  # from which the columns are described


@pytest.mark.slow
def test_saved_reads_of_a_changed_or_damaged_file_are_not_used(proxy, uploaded, recording, tmp_path, store):
    source = uploaded(recording.root)
    first = build(source, store)
    (saved,) = (store / scans.FOLDER).iterdir()
    flip_byte(saved, saved.stat().st_size // 2)
    assert build(source, store).id == first.id
    recording.edit_all_rows(lambda row: row | {"action": [value + 1 for value in row["action"]]})
    assert first.id != build(uploaded(recording.root), store).id == build(recording, tmp_path / "local").id


@pytest.mark.slow
def test_bytes_that_were_damaged_on_the_way_are_not_saved(proxy, uploaded, recording, tmp_path, store):
    source = uploaded(recording.root)
    proxy.fault = lambda method, path: "flip" if "/data/" in path and "file-001" in path else None
    with pytest.raises(SourceError, match="cut short or damaged"):
        build(source, store)
    proxy.fault = lambda method, path: None
    assert build(source, store, on_bad_episode="skip").id == build(recording, tmp_path / "local").id


@pytest.mark.slow
def test_keys_that_may_not_delete_saved_reads_fail_no_build(proxy, uploaded, recording, store, caplog):
    source = uploaded(recording.root)
    proxy.fault = lambda method, path: 403 if method == "DELETE" and scans.FOLDER in path else None
    assert build(source, f"{source}-store", exclude=1).episodes == 3
    assert "Parts of the source remain in" in caplog.text


@pytest.mark.slow
def test_nothing_is_kept_of_episodes_that_are_left_out_nor_by_a_dry_run_nor_after_gc(
    proxy, uploaded, recording, store, run
):
    source = uploaded(recording.root)
    build(source, store, dry_run=True)
    assert not store.exists()
    build(source, store)
    assert list((store / scans.FOLDER).iterdir())
    assert run("gc", store, "--delete")[0] == 0
    assert not list((store / scans.FOLDER).iterdir())
    build(source, store, exclude=1)
    assert not list((store / scans.FOLDER).iterdir())


def noise(count, seed):
    """PNGs of unequal sizes that do not compress."""
    pictures = []
    for step in range(count):
        pixels, data = np.random.default_rng([seed, step]).integers(0, 256, (32, 64, 3), np.uint8), io.BytesIO()
        pixels[: step % 3] = 0
        Image.fromarray(pixels).save(data, "PNG")
        pictures.append(data.getvalue())
    return pictures


def black():
    Image.new("RGB", (64, 32)).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def episode(seed, steps=8, **given):
    pictures = {"observation/image": noise(steps, seed), "observation/wrist": noise(steps, seed + 100)}
    return {"length": steps, **pictures, **given}


@pytest.mark.slow
def test_an_rlds_file_is_downloaded_once(proxy, uploaded, tmp_path, store):
    folder = rlds.write(tmp_path / "source", "plain", FEATURES, train=[[episode(n, 200) for n in range(2)]])
    size = next(folder.glob("*.tfrecord*")).stat().st_size
    options = {"preset": "none", "image_size": 16, "val_ratio": 0}
    assert build(uploaded(folder), store, **options).id == build(folder, tmp_path / "local", **options).id
    assert size <= sum(proxy.gets(".tfrecord")) < 1.1 * size
    proxy.requests.clear()
    build(uploaded(folder), store, **options)
    assert not proxy.gets(".tfrecord")


def flip_in(marker, offset):
    def damage(path):
        second = list(re.finditer(re.escape(marker), path.read_bytes()))[1]
        flip_byte(path, second.end() + offset)

    return damage


def drop_a_picture(path):
    examples = list(map(tf_example_generated_pb2.Example.FromString, rlds.records(path)))
    del examples[1].features.feature["steps/observation/wrist"].bytes_list.value[-1]
    path.write_bytes(b"".join(rlds.framed(example.SerializeToString()) for example in examples))


DAMAGE = {
    "a picture": flip_in(b"steps/observation/image", 3000),
    "a number": flip_in(b"steps/action", 12),
    "an exponent": flip_in(b"steps/action", 13),
    "a key": flip_in(b"steps/action", -1),
    "a length": flip_in(b"steps/observation/image", 2),
    "a missing picture": drop_a_picture,
    "a cut": lambda path: path.write_bytes(path.read_bytes()[:-2000]),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_rlds_source_gives_the_same_id_from_a_bucket(proxy, uploaded, tmp_path, store, kind, monkeypatch):
    monkeypatch.setattr("roboshard.pipeline.sources.rlds.source._WORTH_SKIMMING", 0)
    episodes = [episode(0), episode(1), episode(2, **{"observation/wrist": [black()] * 8}), episode(3), episode(4)]
    folder = rlds.write(tmp_path / "source", "plain", FEATURES, train=[episodes])
    DAMAGE[kind](next(folder.glob("*.tfrecord*")))
    source, options = uploaded(folder), {"preset": "none", "image_size": 16, "shard_mb": 0.2}
    with pytest.raises(SourceError, match="1 bad episode"):
        build(source, store, **options)
    local = build(folder, tmp_path / "local", on_bad_episode="skip", **options)
    assert len(local.skipped) == 1
    assert build(source, store, on_bad_episode="skip", **options).id == local.id


@given(st.integers(0, 400), st.integers(0, 255))
def test_a_skim_of_any_bytes_gives_an_example_or_a_bad_episode(offset, byte):
    camera, unused = "steps/observation/image", "steps/observation/wrist"

    def skim(record):
        def read(start, count):
            assert 0 <= start <= start + count <= len(record)
            return bytes(record[start : start + count])

        return without_pictures(len(record), read, {camera}, {unused})

    # A skim that refused everything would pass the rest, so the sound record must lose its pictures and nothing else.
    payload, left_out = skim(RECORD)
    expected = tf_example_generated_pb2.Example.FromString(RECORD)
    for key in (camera, unused):
        del expected.features.feature[key]
    assert left_out == {camera, unused}
    assert tf_example_generated_pb2.Example.FromString(payload) == expected
    Example(payload, "")

    mangled = bytearray(RECORD)
    mangled[offset] = byte
    try:
        payload, left_out = skim(mangled)
        Example(payload, "")
    except BadEpisode:
        return
    assert len(payload) < len(mangled) or not left_out
