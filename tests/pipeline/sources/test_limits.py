"""Input past a stated limit is refused by name, in a process that has too little memory to read it."""

import io
import json
import os
import struct
import zlib

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from roboshard.pipeline.sources.base import BadEpisode
from roboshard.pipeline.sources.parquet import open_parquet, read_columns
from roboshard.store.storage import LocalStorage
from testkit import rlds
from testkit.recordings import Recording
from testkit.support import python

CAPPED = """
import json, resource, sys
import psutil, roboshard.pipeline.build
import roboshard.pipeline.sources.lerobot.source, roboshard.pipeline.sources.rlds.source
import tensorflow_datasets.core.features
from roboshard import RoboshardError

room = psutil.Process().memory_info().data + (400 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (room, room))
for source in sys.argv[1:]:
    try:
        roboshard.build(source, source + ".store", workers=1, progress=False, preset="none")
    except RoboshardError as error:
        print(json.dumps(str(error)))
"""


def huge_png(folder):
    data = io.BytesIO()
    Image.new("RGB", (1, 1)).save(data, "PNG")
    head = b"IHDR" + struct.pack(">II", 13_000, 13_000) + data.getvalue()[24:29]
    png = data.getvalue()[:12] + head + struct.pack(">I", zlib.crc32(head)) + data.getvalue()[33:]
    recording = Recording(folder, images=True)
    recording.edit_all_rows(lambda row: row | {recording.keys[0]: {"bytes": png}})


def huge_video(folder):
    recording = Recording(folder, (1,), version=2)
    with av.open(str(recording.video(0, 0)), "w") as file:
        stream = file.add_stream("libx264", 10, {"preset": "ultrafast"})
        stream.height, stream.width = 16, 8208
        frame = av.VideoFrame.from_ndarray(np.zeros((24, 8208), np.uint8), "yuv420p")
        file.mux([*stream.encode(frame), *stream.encode()])


def huge_record(folder):
    rlds.write(folder, "x", rlds.schema({"action": 2}), train=[[{"length": 2}]])
    (path,) = folder.glob("*.tfrecord*")
    length = struct.pack("<Q", 3 << 30)
    path.write_bytes(length + rlds.masked_crc(length))
    os.truncate(path, (3 << 30) + 16)


def wide_vector(folder):
    Recording(folder).edit_all_rows(lambda row: row | {"action": [0.0] * 4097})


def many_zeros(path, groups):
    """A few kilobytes that hold 10 million numbers in each row group."""
    table = pa.table({"episode_index": np.zeros(10_000_000, np.int8)})
    with pq.ParquetWriter(path, table.schema) as writer:
        for _ in range(groups):
            writer.write_table(table, row_group_size=len(table))


def huge_info(folder):
    os.truncate(Recording(folder).root / "meta/info.json", 2 << 30)


def huge_episode_list(folder):
    os.truncate(Recording(folder, version=2).root / "meta/episodes.jsonl", 2 << 30)


def inflating_episode_list(folder):
    many_zeros(Recording(folder).root / "meta/episodes/chunk-000/file-000.parquet", 14)


def repeated_tasks(folder, in_one_row=False):
    """One text of a megabyte, 2,000 times."""
    texts = pa.DictionaryArray.from_arrays(np.zeros(2000, np.int32), ["x" * 1_000_000])
    table = pa.table({"task": pa.ListArray.from_arrays([0, 2000], texts) if in_one_row else texts})
    pq.write_table(table, Recording(folder).root / "meta/tasks.parquet", store_schema=False)


def repeated_tasks_in_one_row(folder):
    repeated_tasks(folder, in_one_row=True)


def repeated_tasks_as_differences(folder):
    table = pa.table({"task": pa.chunked_array([pa.array(["x" * 1_000_000])] * 1100)})
    options = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY", "data_page_size": 1 << 30}
    pq.write_table(table, Recording(folder).root / "meta/tasks.parquet", write_statistics=False, **options)


def deep_info(folder):
    (Recording(folder).root / "meta/info.json").write_text("[" * 1_000_000)


CASES = {
    huge_png: "is 13000x13000, and the limit is 8192",
    huge_video: "is 16x8208, and the limit is 8192",
    huge_record: "over the limit of 2 GiB",
    wide_vector: "4097 values a row; the limit is 4096",
    huge_info: "the limit is 16,777,216",
    huge_episode_list: "the limit is 1,073,741,824",
    inflating_episode_list: "would decode to 1,120,000,000 bytes",
    repeated_tasks: "would decode to 2,000,0",
    repeated_tasks_in_one_row: "would decode to 2,000,0",
    repeated_tasks_as_differences: "tasks.parquet would decode to 1,0",
    deep_info: "info.json is not valid JSON",
}


@pytest.mark.slow
def test_each_limit_refuses_under_a_memory_cap(tmp_path):
    for make in CASES:
        make(tmp_path / make.__name__)
    messages = python(CAPPED, *(tmp_path / make.__name__ for make in CASES)).splitlines()
    for expected, message in zip(CASES.values(), map(json.loads, messages), strict=True):
        assert expected in message


TEXTS = ["a" * 1000, None, "b" * 1000] * 50
COLUMNS = {
    "string": pa.array(TEXTS),
    "large": pa.array(TEXTS, pa.large_string()),
    "view": pa.array(TEXTS, pa.string_view()),
    "category": pa.array(TEXTS).dictionary_encode(),
    "json": pa.array(TEXTS, pa.json_()),
    "list": pa.array([[text] if text else None for text in TEXTS]),
    "fixed list": pa.array([[text] for text in TEXTS], pa.list_(pa.string(), 1)),
    "struct": pa.array([{"number": 1, "texts": [text]} for text in TEXTS]),
    "map": pa.array([{"key": text} for text in TEXTS], pa.map_(pa.string(), pa.string())),
}
ENCODINGS = ["dictionary", "PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"]


@pytest.mark.parametrize(  # pyarrow cannot read back a category that it stored as differences
    ("kind", "encoding"), [(k, e) for k in COLUMNS for e in ENCODINGS if not (k == "category" and "DELTA" in e)]
)
def test_texts_count_at_their_decoded_size_however_they_are_stored(tmp_path, kind, encoding):
    table, path = pa.table({"a.b": COLUMNS[kind], "unread": TEXTS}), tmp_path / "file"
    pq.write_table(table, path, row_group_size=60)
    if encoding != "dictionary":
        leaves = {leaf.path: encoding for leaf in pq.ParquetFile(path).schema if leaf.physical_type == "BYTE_ARRAY"}
        pq.write_table(table, path, row_group_size=60, use_dictionary=False, column_encoding=leaves)
    storage = LocalStorage(str(tmp_path))
    with open_parquet(storage, file := storage.stat("file")) as parquet:
        assert read_columns(parquet, ["a.b"], file, 130_000)["a.b"].to_pylist() == COLUMNS[kind].to_pylist()
        with pytest.raises(BadEpisode, match="the limit is 99,000"):
            read_columns(parquet, ["a.b"], file, 99_000)
