"""Properties of the orders, on plain numbers."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from roboshard.loaders.sampling.interleaved import InterleavedOrder
from roboshard.loaders.sampling.order import GlobalOrder, apportion
from roboshard.loaders.sampling.sampler import EpochSampler, WorkerAssignment
from roboshard.loaders.sampling.schedule import Schedule

keys = st.integers(0, 2**64 - 1)
shapes = st.tuples(st.integers(1, 9), st.integers(1, 5))  # batch size, world size


def single(size, key, run_length=1):
    return GlobalOrder((size,), (size,), key, run_length)


def epoch_of(order, epoch=0):
    return list(zip(*(part.tolist() for part in order.samples(epoch, np.arange(len(order)))), strict=True))


def by_step(order, shape, start=0, drop_last=False):
    """For each step, what each rank gets."""
    ranks = [Schedule(order, *shape, rank, drop_last) for rank in range(shape[1])]
    assert len({rank.step_count(start) for rank in ranks}) == 1
    return [[rank.step(start, number) for rank in ranks] for number in range(ranks[0].step_count(start))]


def delivered(order, steps):
    """The samples, without the repeats that fill up. Within a step they go by position."""
    samples = epoch_of(order)
    positions = (sorted(position for part in step for position in part.positions) for step in steps)
    return [samples[position] for step in positions for position in step if position < len(order)]


@st.composite
def orders(draw, most=60):
    """Global or interleaved, of one dataset or a mixture, with epochs of any length."""
    sizes = tuple(draw(st.lists(st.integers(1, most), min_size=1, max_size=3)))
    quotas = draw(st.just(sizes) | st.tuples(*[st.integers(1, 2 * most)] * len(sizes)))
    lanes = draw(st.none() | st.integers(1, 30) | st.just(10**9))
    runs = GlobalOrder(sizes, quotas, draw(keys), draw(st.integers(1, 9)), align_runs=bool(lanes))
    return InterleavedOrder(runs, lanes) if lanes else runs


def interleaved(sizes, quotas, run_length, lanes):
    return InterleavedOrder(GlobalOrder(sizes, quotas, 7, run_length, align_runs=True), lanes)


@given(st.integers(1, 3000), keys, st.integers(0, 10**6), st.integers(1, 9))
def test_an_epoch_has_each_sample_once(size, key, epoch, run_length):
    assert sorted(epoch_of(single(size, key, run_length), epoch)) == [(0, sample) for sample in range(size)]


@given(st.integers(1, 3000), st.integers(0, 10**6), st.integers(1, 20), st.integers(1, 4000))
def test_an_interleaved_epoch_has_each_sample_once(size, epoch, run_length, lanes):
    order = interleaved((size,), (size,), run_length, lanes)
    assert sorted(epoch_of(order, epoch)) == [(0, sample) for sample in range(size)]


@given(orders(), st.integers(0, 50))
def test_interleaving_changes_only_the_order_of_an_epochs_samples(order, epoch):
    plain = replace(getattr(order, "shuffled_runs", order), align_runs=False)
    assert sorted(epoch_of(order, epoch)) == sorted(epoch_of(plain, epoch))


@given(orders(), shapes, st.booleans())
def test_ranks_take_equal_steps_through_the_same_order(order, shape, drop_last):
    size = len(order)
    global_batch_size = shape[0] * shape[1]
    steps = by_step(order, shape, drop_last=drop_last)
    assert delivered(order, steps) == epoch_of(order)[: size - size % global_batch_size if drop_last else size]
    if shape[1] > 1:
        assert all(len(part.positions) == shape[0] for step in steps for part in step)
    else:
        assert all(step[0].positions.max() < size for step in steps)


@given(orders(), shapes, shapes, st.data())
def test_resuming_at_any_step_with_any_shape_continues_the_sequence(order, before, after, data):
    steps = by_step(order, before)
    done = steps[: data.draw(st.integers(1, len(steps)))]
    assert len({part.end for part in done[-1]}) == 1
    assert delivered(order, done + by_step(order, after, done[-1][0].end)) == epoch_of(order)


@pytest.mark.slow
@given(orders(), shapes, st.integers(1, 4), st.integers(1, 9), st.integers(1, 5), st.booleans(), st.data())
def test_workers_fill_every_row_once_and_read_just_that_in_time(order, shape, workers, length, at_once, drop, data):
    """Whatever length of read the memory allows, which is why `read_ahead` changes no batch."""
    schedule = Schedule(order, *shape, data.draw(st.integers(0, shape[1] - 1)), drop)
    start = data.draw(st.integers(0, len(order)))
    sampler = EpochSampler(schedule, epoch=0, start=start, augment_key=0)
    samples = epoch_of(order)
    if isinstance(order, InterleavedOrder) and order.lanes % schedule.world_size:
        length = 1  # as the loader chooses when a lane's samples go to different ranks

    def listed(table):
        columns = (table.batch, table.batch_row, table.dataset, table.sample)
        return list(zip(*(column.tolist() for column in columns), strict=True))

    everyone = []
    for worker in range(workers):
        filled, read = [], []
        for first in range(0, sampler.batch_count, at_once):
            batches = range(first, min(first + at_once, sampler.batch_count))
            to_fill, to_read = sampler.worker_samples(batches, WorkerAssignment(worker, workers, length))
            filled += listed(to_fill)
            read += listed(to_read)
            assert set(filled) <= set(read)
        assert sorted(read) == filled
        everyone += filled
    steps = enumerate(schedule.step(start, number).positions for number in range(sampler.batch_count))
    assert sorted(everyone) == [(n, row, *samples[p % len(order)]) for n, step in steps for row, p in enumerate(step)]


@pytest.mark.parametrize(("sizes", "quotas"), [((384_000,),) * 2, ((50_001, 9_003), (200_001, 100_002))])
def test_interleaved_batches_are_mixed_and_take_few_reads_at_an_even_pace(sizes, quotas):
    order = interleaved(sizes, quotas, 8, 240)
    schedule = Schedule(order, batch_size=60, world_size=2, rank=1, drop_last=False)
    sampler = EpochSampler(schedule, epoch=3, start=0, augment_key=0)
    only_worker = WorkerAssignment(worker=0, worker_count=1, samples_per_read=8)
    to_fill, to_read = sampler.worker_samples(range(8, 408), only_worker)
    reads = {}
    for group, *sample in zip(
        *(c.tolist() for c in (to_read.read_group, to_read.dataset, to_read.sample)), strict=True
    ):
        reads.setdefault(group, []).append(sample)
    whole = [(np.diff(read, axis=0) == [0, 1]).all() and len(read) == 8 for read in reads.values()]
    assert np.mean(whole) > 0.98
    firsts = to_read.batch[to_read.position == to_read.read_group]
    assert np.bincount(firsts // 2).max() <= 2 * 120 / 8  # of a rank's 120 lanes, in one round of them

    def episodes(datasets, samples):
        return np.mean([len(set(batch)) for batch in (datasets * 10**6 + samples // 200).reshape(-1, 60)])

    shuffled = GlobalOrder(sizes, quotas, 7).samples(3, np.arange(24_000))
    assert episodes(to_fill.dataset, to_fill.sample) > 0.98 * episodes(*shuffled)


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(1, 500), st.floats(0.05, 10)), min_size=2, max_size=5), keys, st.integers(1, 4))
def test_mixture_shares_follow_the_weights_and_every_sample_gets_its_turn(datasets, key, run_length):
    sizes, weights = zip(*datasets, strict=True)
    order = GlobalOrder(sizes, apportion(400, weights), key, run_length)
    seen = Counter()
    for epoch in range(3):
        drawn = epoch_of(order, epoch)
        seen.update(drawn)
        shares = np.bincount([dataset for dataset, _ in drawn], minlength=len(sizes)) / 400
        assert abs(shares - np.array(weights) / sum(weights)).max() < 0.01
        for dataset, size in enumerate(sizes):
            counts = [seen[dataset, sample] for sample in range(size)]
            assert max(counts) - min(counts) <= 1


def test_the_shuffle_mixes_episodes_as_a_true_one_does():
    samples = single(100_000, 5).samples(0, np.arange(64_000))[1]
    distinct = np.mean([len(set(batch)) for batch in samples.reshape(-1, 64) // 500])
    assert abs(distinct - 200 * (1 - (1 - 1 / 200) ** 64)) < 0.3
    assert abs(np.corrcoef(samples[1:], samples[:-1])[0, 1]) < 0.02
    assert len(set(np.diff(samples))) > 50_000


def test_every_place_is_equally_likely_even_in_a_tiny_dataset():
    counts = Counter(
        (place, sample) for epoch in range(1000) for place, sample in enumerate(epoch_of(single(5, 1), epoch))
    )
    assert len(counts) == 25
    assert 150 < min(counts.values()) <= max(counts.values()) < 250


def test_a_mixture_is_mixed_throughout_the_epoch():
    datasets = GlobalOrder((10**9, 300), (75_000, 25_000), 3).samples(0, np.arange(100_000))[0]
    assert abs(datasets.reshape(4, -1).mean(axis=1) - 0.25).max() < 0.01


def test_runs_are_adjacent_and_cut_elsewhere_in_each_epoch():
    runs = [single(800, 1, 8).samples(epoch, np.arange(800))[1].reshape(-1, 8) for epoch in range(6)]
    assert all((np.diff(epoch) % 800 == 1).all() for epoch in runs)
    assert len({epoch[0, 0] % 8 for epoch in runs}) > 1


def test_the_order_never_changes():
    """Saved states rely on it."""
    assert single(30_000_000, 7).samples(2, np.arange(4))[1].tolist() == [3284097, 754115, 5120213, 7031604]
    assert epoch_of(GlobalOrder((5, 50), (2, 2), 7, 2), 1) == [(0, 2), (0, 3), (1, 41), (1, 42)]
    assert epoch_of(interleaved((5, 50), (3, 6), 2, 3), 1) == [
        (0, 1),
        (1, 43),
        (1, 34),
        (0, 3),
        (1, 44),
        (1, 27),
        (0, 1),
        (1, 28),
        (1, 33),
    ]
