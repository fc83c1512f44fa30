"""Fences against extreme values, sentinel values and wrong signs, and exemptions from them."""

import numpy as np
import pytest
from scipy import stats

from duckoutlier.methods.outliers.arrays import SortedValues
from duckoutlier.methods.outliers.exemptions import find_category_exemptions, find_repeated_levels
from duckoutlier.methods.outliers.fences import fit_fences, is_inside_fences
from duckoutlier.methods.outliers.zero_fence import fit_zero_fence
from tests.methods.outliers.helpers import (
    get_indices,
    make_cell_mask,
    make_labels,
    make_quantile_grid,
    stack_columns,
)

ROW_COUNT = 1000
SIGNED = make_quantile_grid(ROW_COUNT)
HEIGHTS = make_quantile_grid(ROW_COUNT, stats.norm(170, 10))
AMOUNTS = make_quantile_grid(ROW_COUNT, stats.lognorm(1, scale=50))
SECONDS_PER_YEAR = 365 * 86_400


def fit_column(column, *label_columns, is_time=False, is_exempt=False):
    x = stack_columns(column)
    labels = make_labels(x, *label_columns)
    return fit_fences(
        x, make_cell_mask(x), labels, np.array([is_time]), np.ones(1), np.array([is_exempt])
    )


def find_values_outside(fences, values):
    values = np.array(values, float)
    return values[~is_inside_fences(stack_columns(values), fences)[0, 0]].tolist()


def fit_column_zero_fence(column):
    x = stack_columns(column)
    return fit_zero_fence(SortedValues(x, make_cell_mask(x))).item()


@pytest.mark.parametrize(
    "distribution",
    [stats.norm(), stats.lognorm(2), stats.pareto(2), stats.t(2), stats.poisson(0.5)],
    ids=["normal", "lognormal", "pareto", "t2", "poisson"],
)
def test_a_clean_column_is_inside_its_fences(rng, distribution):
    column = distribution.rvs(ROW_COUNT, random_state=rng).astype(float)
    assert find_values_outside(fit_column(column), column) == []


@pytest.mark.parametrize("sign", [-1, 1])
def test_the_fence_is_ten_times_as_far_from_the_median_as_the_extreme_value(sign):
    probes = sign * SIGNED.max() * np.array([8, 12])
    assert find_values_outside(fit_column(SIGNED), probes) == [probes[1]]


def test_extreme_values_do_not_mask_each_other():
    extremes = [-1e5, 500, 900, 1e9]
    column = np.append(SIGNED, extremes)
    assert find_values_outside(fit_column(column), column) == extremes


def test_a_large_subgroup_of_distinct_values_is_inside_the_fences():
    column = np.append(SIGNED, np.linspace(500, 600, 100))
    assert find_values_outside(fit_column(column), column) == []


@pytest.mark.parametrize("repeat_count", [5, 300])
def test_a_repeated_sentinel_is_outside_the_fences(repeat_count):
    # 450 is only 8.5 times as far from the median as the largest height.
    column = np.append(HEIGHTS, [450] * repeat_count)
    assert find_values_outside(fit_column(column), column) == [450] * repeat_count


def test_sentinels_at_both_ends_are_outside_the_fences():
    sentinels = [-9999] * 100 + [999] * 100
    column = np.append(HEIGHTS, sentinels)
    assert find_values_outside(fit_column(column), column) == sentinels


def test_an_exempt_column_has_no_fences():
    column = np.append(SIGNED, [-1e9, 1e9])
    assert find_values_outside(fit_column(column, is_exempt=True), column) == []


def test_the_upper_fence_of_a_time_admits_the_next_years():
    start = 50 * SECONDS_PER_YEAR
    fences = fit_column(start + 3600.0 * np.arange(ROW_COUNT), is_time=True)
    past, near_future, far_future = start + SECONDS_PER_YEAR * np.array([-10, 10, 100])
    assert find_values_outside(fences, [past, near_future, far_future]) == [past, far_future]


def test_the_fences_apply_the_fence_at_zero():
    column = np.append(AMOUNTS, -20)
    assert find_values_outside(fit_column(column), column) == [-20]


@pytest.mark.parametrize("negatives", [[-20, -35.5], [-1] * 150], ids=["rare", "sentinel"])
def test_negative_amounts_are_invalid_and_zero_is_valid(negatives):
    assert max(negatives) < fit_column_zero_fence(np.append(AMOUNTS, negatives)) <= 0


def test_a_rare_zero_far_below_the_positive_values_is_invalid():
    assert 0 < fit_column_zero_fence(np.append(HEIGHTS, [0, 0])) < HEIGHTS.min()


@pytest.mark.parametrize(
    "column",
    [
        pytest.param(SIGNED, id="symmetric"),
        pytest.param(np.append(AMOUNTS, -AMOUNTS[::20]), id="refunds"),
        pytest.param(np.append(AMOUNTS[::40], -20), id="small sample"),
        pytest.param(np.repeat([-1.0, 0, 1, 2], [20, 10, 500, 400]), id="rating scale"),
    ],
)
def test_plausible_negative_values_get_no_fence_at_zero(column):
    assert fit_column_zero_fence(column) == -np.inf


@pytest.mark.parametrize(
    ("label", "level_row_count", "extreme_count", "is_exempt"),
    [
        pytest.param(2, 10, 9, True, id="most rows of the level"),
        pytest.param(2, 10, 6, False, id="too small a fraction"),
        pytest.param(2, 3, 3, False, id="too few rows"),
        pytest.param(0, 10, 10, False, id="unknown level"),
    ],
)
def test_a_level_exempts_its_extreme_cells(label, level_row_count, extreme_count, is_exempt):
    row_indices = np.arange(100)
    # The last two rows are extreme too, and are in another level.
    is_extreme = stack_columns((row_indices < extreme_count) | (row_indices >= 98))
    labels = make_labels(is_extreme, np.where(row_indices < level_row_count, label, 1))
    exempt = find_category_exemptions(is_extreme, make_cell_mask(is_extreme), labels)
    assert get_indices(exempt) == (list(range(extreme_count)) if is_exempt else [])


@pytest.mark.parametrize(
    "extremes", [np.linspace(5000, 5100, 10), np.full(10, 5000.0)], ids=["distinct", "repeated"]
)
def test_the_fences_admit_extreme_values_that_a_category_explains(extremes):
    column = np.append(HEIGHTS, extremes)
    labels = np.repeat([1, 2], [ROW_COUNT, 10])
    assert find_values_outside(fit_column(column), column) == extremes.tolist()
    assert find_values_outside(fit_column(column, labels), column) == []


def test_only_repeated_values_of_the_usual_magnitude_are_levels():
    x = stack_columns(np.repeat([100.0, 150, 160, 9999], [500, 12, 2, 12]))
    is_level = find_repeated_levels(x > 100, x, make_cell_mask(x))
    assert get_indices(is_level) == get_indices(x == 150)
