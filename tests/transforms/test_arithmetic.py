"""Properties of chunks, statistics and picture sizes."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from roboshard.transforms import chunking, normalization
from roboshard.transforms.geometry import scaled_size
from roboshard.transforms.normalization import METHODS, Statistics, measure, measure_all
from tests import reference

columns = arrays(np.float32, st.integers(1, 60), elements=st.floats(-1e6, 1e6, width=32))


@given(st.integers(1, 30), st.integers(1, 20), st.integers(1, 4), st.integers(0, 100))
def test_windows_stay_inside_their_episode(steps, length, stride, first):
    rows = np.arange(first, first + steps)
    future, future_pad = chunking.window(rows, first, rows[-1], np.arange(length) * stride)
    past, past_pad = chunking.window(rows, first, rows[-1], np.arange(-length, 0) * stride)
    for step in range(steps):
        expected, is_pad = reference.chunk(rows, step, length, stride)
        assert (future[step].tolist(), future_pad[step].tolist()) == (expected.tolist(), is_pad.tolist())
        expected, is_pad = reference.chunk(rows[::-1], steps - 1 - step, length + 1, stride)
        assert (past[step].tolist(), past_pad[step].tolist()) == (expected[:0:-1].tolist(), is_pad[:0:-1].tolist())


@given(columns, st.randoms())
def test_statistics_are_exact_and_do_not_depend_on_order(values, random):
    measured = measure("x", values.copy())
    assert repr(measured) == repr(measure("x", np.float32(random.sample(values.tolist(), len(values)))))
    assert measured.mean == np.float32(float(sum(map(Fraction, values.tolist())) / len(values)))
    for field, expected in reference.statistics(values).items():
        assert getattr(measured, field) == pytest.approx(expected, rel=1e-6, abs=1e-9)


@given(arrays(np.float32, st.integers(1, 30), elements=st.floats(width=32, allow_nan=False, allow_infinity=False)))
def test_sums_are_those_of_fsum_at_any_scale(values):
    for terms in (np.tile(np.float64(values), 500), np.square(np.float64(values) - 0.1)):
        assert normalization._exact_sum([terms.copy()]) == math.fsum(terms)


def test_statistics_of_a_large_dataset_are_taken_a_few_dimensions_at_a_time(monkeypatch):
    values = np.random.default_rng(0).normal(size=(100, 7)).astype(np.float32)
    at_once = measure_all("abcdefg", 100, lambda: [values])
    monkeypatch.setattr("roboshard.transforms.normalization._MAX_MEASURING_BYTES", 1200)
    assert measure_all("abcdefg", 100, lambda: np.array_split(values, 9)) == at_once


@given(columns, st.sampled_from(METHODS))
def test_normalizing_is_undone(values, method):
    values = values.round(2)
    statistics = Statistics("none", len(values), (measure("x", values.copy()),)).using(method)
    normalized = statistics.normalize(values[:, None])
    np.testing.assert_allclose(statistics.denormalize(normalized)[:, 0], values, atol=1e-6 * abs(values).max())
    if method != "none" and values.min() == values.max():
        assert not normalized.any()


@given(*[st.tuples(st.integers(1, 2000), st.integers(1, 2000))] * 2)
def test_pad_fits_and_crop_covers(source, target):
    inside, over = (np.array(scaled_size(source, target, mode)) for mode in ("pad", "crop"))
    assert (inside <= target).all()
    assert (over >= target).all()
    assert (inside == target).any()
    assert (over == target).any()
