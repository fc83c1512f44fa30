"""The tail distribution, which maps a residual to -log10 of its p-value."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from duckoutlier.methods.outliers.arrays import evaluate_on_array
from duckoutlier.methods.outliers.tails import TailDistribution, fit_tail
from tests.methods.outliers.helpers import make_cell_mask, make_quantile_grid, stack_columns

ROW_COUNT = 20_000


def fit_residuals(residuals, screens_clusters=False) -> TailDistribution:
    x = stack_columns(residuals)
    return fit_tail(x, make_cell_mask(x), np.ones((1, 1)), screens_clusters)


def compute_neg_log_p(tail: TailDistribution, residuals):
    return evaluate_on_array(tail.compute_neg_log_p, stack_columns(np.array(residuals, float)))[
        0, 0
    ]


@pytest.mark.parametrize(
    "distribution", [stats.norm(), stats.t(10), stats.t(4)], ids=["normal", "t10", "t4"]
)
def test_p_values_match_scipy_inside_the_sample_range(distribution):
    tail = fit_residuals(make_quantile_grid(ROW_COUNT, distribution))
    for sign in (-1, 1):
        residuals = sign * distribution.isf(np.array([1e-2, 1e-3, 1e-4]) / 2)
        assert_allclose(compute_neg_log_p(tail, residuals), [2, 3, 4], rtol=0.12)


@pytest.mark.parametrize("degrees_of_freedom", [4, 10, 1000])
def test_extrapolated_p_values_are_not_much_too_small(degrees_of_freedom):
    distribution = stats.t(degrees_of_freedom)
    tail = fit_residuals(make_quantile_grid(ROW_COUNT, distribution))
    (neg_log_p,) = compute_neg_log_p(tail, [distribution.isf(1e-8 / 2)])
    assert 5 < neg_log_p < 8.5


def test_each_side_has_its_own_scale():
    residuals = make_quantile_grid(ROW_COUNT)
    tail = fit_residuals(np.where(residuals > 0, 3 * residuals, residuals))
    quantile = stats.norm.isf(1e-3 / 2)
    assert_allclose(compute_neg_log_p(tail, [-quantile, 3 * quantile]), [3, 3], rtol=0.1)


def test_a_smaller_sample_gives_a_heavier_tail():
    small, large = (fit_residuals(make_quantile_grid(count)) for count in (100, ROW_COUNT))
    assert compute_neg_log_p(small, [6]) < compute_neg_log_p(large, [6]) - 1


@pytest.mark.parametrize(("outlier_range", "screens_clusters"), [((30, 60), False), ((6, 7), True)])
def test_one_percent_of_outliers_does_not_widen_the_tail(outlier_range, screens_clusters):
    residuals = np.append(make_quantile_grid(2000), np.linspace(*outlier_range, 20))
    tail = fit_residuals(residuals, screens_clusters)
    assert_allclose(compute_neg_log_p(tail, [stats.norm.isf(1e-3 / 2)]), [3], rtol=0.15)


def test_limits_invert_the_p_value():
    tail = fit_residuals(make_quantile_grid(2000, stats.gumbel_r()))
    lower, upper = tail.compute_limits(np.array(5.0))[0, 0]
    assert_allclose(compute_neg_log_p(tail, [-lower, upper]), [5, 5])
    residuals = stack_columns(np.array([-1.01 * lower, -0.99 * lower, 0.99 * upper, 1.01 * upper]))
    is_below = evaluate_on_array(
        lambda values: tail.is_within_limits(values, np.array([5.0])), residuals
    )
    assert is_below[0, 0].tolist() == [False, True, True, False]


def test_a_tail_is_widened_to_cover_exempt_residuals_on_their_side_only():
    tail = fit_residuals(make_quantile_grid(2000))
    widened = tail.widen_to_cover(stack_columns(np.array([-0.1, 12.0])), 2.5)
    assert_allclose(compute_neg_log_p(widened, [-5]), compute_neg_log_p(tail, [-5]))
    # The largest exempt residual is rounded up, by under 2%, so that a model does not reveal it.
    at_exempt, beyond_rounding = compute_neg_log_p(widened, [12, 12 * 1.02])
    assert at_exempt <= 2.5 <= beyond_rounding


def test_disabling_the_upper_tail_keeps_the_lower_tail():
    tail = fit_residuals(make_quantile_grid(2000)).disable_upper_tail(np.array([[True]]))
    lower, upper = compute_neg_log_p(tail, [-10, 1e6])
    assert lower > 6
    assert upper < 1
