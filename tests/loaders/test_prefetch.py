"""The prefetcher, on a file of known bytes."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

from roboshard.loaders.io.fetcher import Fetcher
from roboshard.loaders.io.prefetch import Prefetcher
from roboshard.loaders.io.reads import BatchTarget, Payload, PayloadFormat, Read, ShardSet
from roboshard.loaders.options import ReadOptions
from roboshard.store.storage import LocalStorage

SIZE, BATCHES = 8, 12
DATA = random.Random(0).randbytes(4096)

# For each read, the batch before which it is planned, and how much later than that each of its payloads is needed.
plans = st.lists(st.tuples(st.integers(0, 5), st.sets(st.integers(0, 6), min_size=1)), max_size=30)


@pytest.mark.slow
@given(plans, st.integers(0, 400))
def test_reads_that_are_planned_in_any_order_arrive_in_time_within_the_budget(tmp_path_factory, plan, budget):
    folder = tmp_path_factory.getbasetemp()
    (folder / "known").write_bytes(DATA)
    shard_set = ShardSet(LocalStorage(str(folder)), (PayloadFormat(SIZE),))
    planned = [[] for _ in range(BATCHES)]  # the reads that are added before each batch
    expected = [b""] * BATCHES  # each batch's bytes
    spans = []  # each read's first batch and size
    offset = 0
    for planned_at, delays in plan:
        read = Read(shard_set, "known", offset, offset + SIZE * len(delays), in_place=False)
        for batch in sorted(planned_at + delay for delay in delays):
            body = DATA[offset : offset + SIZE]
            read.payloads[batch] = [Payload(offset, SIZE, xxh3_64_intdigest(body), len(expected[batch]))]
            expected[batch] += body
            offset += SIZE
        planned[planned_at].append(read)
        spans.append((min(read.payloads), read.stop - read.start))

    fetcher = Fetcher([], ReadOptions())
    prefetcher = Prefetcher(fetcher, budget)
    for batch in range(BATCHES):
        prefetcher.add(planned[batch])
        buffer = memoryview(bytearray(len(expected[batch])))
        prefetcher.begin_batch(batch, buffer)
        prefetcher.finish_batch(batch, BatchTarget(buffer, {}))
        assert buffer == expected[batch]
        bytes_read_early = fetcher.counts.bytes - sum(size for first, size in spans if first <= batch)
        assert 0 <= bytes_read_early <= budget
    assert fetcher.counts.requests == len(plan)
