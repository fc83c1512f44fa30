"""Masked order statistics and reductions, against numpy and scipy on the unmasked values."""

from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from duckoutlier.methods.outliers.arrays import (
    SortedValues,
    compute_weighted_mean,
    merge_group_fits,
    sum_by_index,
    take_per_group,
)


@pytest.mark.parametrize("level", [0, 0.05, 0.37, 0.5, 0.95, 1])
def test_quantiles_match_numpy_on_the_selected_values(rng, level):
    x = rng.normal(size=(2, 3, 101))
    mask = rng.random(x.shape) < 0.7
    expected = np.nanquantile(np.where(mask, x, np.nan), level, axis=2, method="nearest")
    assert_array_equal(SortedValues(x, mask).get_quantile(level), expected)


def test_ranks_are_clamped_and_an_empty_column_gives_zero():
    x = np.array([[30.0, 10, 99, 20], [1, 2, 3, 4]])
    mask = np.array([[True, True, False, True], [False] * 4])
    assert SortedValues(x, mask).take_ranks(np.array([[-5, 1, 3]])).tolist() == [
        [10, 20, 30],
        [0, 0, 0],
    ]


@pytest.mark.parametrize("selected_count", [0, 1, 25, 60])
def test_distinct_count_matches_numpy(rng, selected_count):
    x = rng.integers(0, 30, (1, 60)).astype(float)
    distinct_count = SortedValues(x, np.arange(60)[None] < selected_count).count_distinct()
    assert distinct_count.tolist() == [len(np.unique(x[0, :selected_count]))]


def test_step_is_the_median_gap_between_distinct_values():
    x = np.array([[0, 0, 0, 0, 0, 0, 0.25, 0.5, 0.75, 0.8, 7]])
    assert SortedValues(x, np.ones(x.shape, bool)).median_gap.tolist() == [0.25]


def test_tie_statistics_match_scipy(rng):
    x = rng.poisson(2, (1, 300)).astype(float)
    mode_fraction, tied_variance_fraction = SortedValues(
        x, np.arange(300)[None] < 200
    ).compute_tie_statistics()
    selected = x[0, :200]
    assert_allclose(mode_fraction, stats.mode(selected).count / 200)
    assert_allclose(tied_variance_fraction, 1 - stats.tiecorrect(stats.rankdata(selected)))


def test_totals_match_bincount_in_every_group_and_column(rng):
    indices, weights = rng.integers(0, 5, (2, 1, 40)), rng.normal(size=(2, 3, 40))
    expected = [
        [np.bincount(indices[group, 0], column, minlength=7) for column in weights[group]]
        for group in range(2)
    ]
    assert_allclose(sum_by_index(indices, weights, 7), expected)


def test_weighted_mean_matches_numpy_and_is_zero_without_weights(rng):
    x, weights = rng.normal(size=(2, 50)), rng.random((2, 50))
    weights[1] = 0
    assert_allclose(compute_weighted_mean(x, weights), [np.average(x[0], weights=weights[0]), 0])


def test_pick_uses_the_indices_of_each_group():
    x = np.array([[10, 11, 12], [20, 21, 22]])
    assert take_per_group(x, np.array([[2, 0], [1, 1]])).tolist() == [[12, 10], [21, 21]]


def test_a_partial_fit_is_merged_without_modifying_the_default():
    class Parameters(NamedTuple):
        values: np.ndarray

    default = Parameters(np.zeros(4))
    merged = merge_group_fits(Parameters(np.array([7.0, 9.0])), np.array([1, 3]), default)
    assert merged.values.tolist() == [0, 7, 0, 9]
    assert default.values.tolist() == [0, 0, 0, 0]
