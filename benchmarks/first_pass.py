"""What the first pass fetches of a source in a bucket, counted by a proxy in front of the server."""

import os
import re
import shutil
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import roboshard
from benchmarks.datasets import DATA, WORK
from benchmarks.measure import Result
from benchmarks.openx import records
from testkit import rlds, servers
from testkit.support import SHARED

_GROUPS = 300
_NEEDED = ("action", "observation.state", "episode_index", "frame_index", "timestamp", "task_index")


def _many_row_groups(folder):
    """DROID's columns, with values that do not repeat, in one file with a row group for each episode."""
    source = DATA / "droid-layout-v30"
    first = pq.read_table(next(source.glob("data/*/*.parquet")))
    first = first.filter(np.array(first["episode_index"]) == 0)
    record = pq.read_table(next(source.glob("meta/episodes/*/*.parquet"))).to_pylist()[0]
    chance = np.random.default_rng(0)
    shutil.copytree(
        source / "meta", folder / "meta", ignore=shutil.ignore_patterns("episodes"), copy_function=shutil.copyfile
    )
    data, records = folder / "data/chunk-000/file-000.parquet", folder / "meta/episodes/chunk-000/file-000.parquet"
    for path in (data, records):
        path.parent.mkdir(parents=True)
    with pq.ParquetWriter(data, first.schema) as writer:
        for number in range(_GROUPS):
            rows = [_varied(row, chance) | {"episode_index": number} for row in first.to_pylist()]
            writer.write_table(pa.Table.from_pylist(rows, first.schema))
    pq.write_table(pa.Table.from_pylist([record | {"episode_index": number} for number in range(_GROUPS)]), records)
    return data


def _varied(row, chance):
    return {name: list(chance.random(len(value))) if isinstance(value, list) else value for name, value in row.items()}


def _needed_spans(path):
    metadata = pq.read_metadata(path)
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            if re.sub(r"\.list\..*", "", chunk.path_in_schema) in _NEEDED:
                start = chunk.dictionary_page_offset or chunk.data_page_offset
                yield start, start + chunk.total_compressed_size


def _fetched(proxy, part):
    """The ranges that were asked for since the last call."""
    asked = [headers["range"] for method, path, headers, _ in proxy.requests if method == "GET" and part in path]
    proxy.requests.clear()
    return [(int(first), int(last) + 1) for first, last in (text[6:].split("-") for text in asked)]


def _size(spans):
    return sum(stop - start for start, stop in spans)


def _lerobot(client, proxy):
    data = _many_row_groups(WORK / "groups")
    servers.upload(client, WORK / "groups", "groups")
    needed, runs = list(_needed_spans(data)), []
    for _ in range(2):
        roboshard.build("s3://robots/groups", WORK / "store", cameras="none", preset="none", progress=False)
        runs.append(_fetched(proxy, "/data/"))
    footer = pq.read_metadata(data).serialized_size
    columns = f"{_size(needed) / 1e6:.1f} MB of columns in a file of {data.stat().st_size / 1e6:.1f} MB"
    ours = f"{_size(runs[0]) / 1e6:.1f} MB in {len(runs[0])} requests, with a footer of {footer / 1e6:.1f} MB twice"
    yield Result(f"first pass, {_GROUPS} row groups", ours, columns, _size(runs[0]) / _size(needed), at_most=2)
    again = sum(max(0, min(a[1], b[1]) - max(a[0], b[0])) for a in runs[1] for b in needed)
    ours = f"{again} bytes of them, and {_size(runs[1]) / 1e6:.1f} MB in all"
    yield Result("the same job again", ours, columns, again / _size(needed), at_most=0)


def _rlds(client, proxy, what, folder, at_most=None, **options):
    servers.upload(client, folder, folder.name)
    roboshard.build(f"s3://robots/{folder.name}", WORK / f"{folder.name}-store", progress=False, **options)
    fetched = _size(_fetched(proxy, ".tfrecord"))
    size = sum(path.stat().st_size for path in folder.glob("*.tfrecord*"))
    ours, theirs = f"{fetched / 1e6:.1f} MB fetched", f"{size / 1e6:.1f} MB of files"
    yield Result(f"a whole build from RLDS, {what}", ours, theirs, fetched / size, at_most=at_most)


def first_pass():
    with servers.moto("robots") as client, servers.Proxy(client.meta.endpoint_url) as proxy:
        variables = servers.s3_variables(client) | dict.fromkeys(("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"), proxy.url)
        with mock.patch.dict(os.environ, variables):
            yield from _lerobot(client, proxy)
            features, episode = records()
            large = rlds.write(WORK / "large", "g1", features, train=[[episode] * 10] * 2)
            yield from _rlds(client, proxy, "records of 50 JPEGs of 480x640", large, 1.25, preset="none", val_ratio=0)
            yield from _rlds(client, proxy, "records of 140 kB", SHARED / "rlds/bridge_dataset/1.0.0")
