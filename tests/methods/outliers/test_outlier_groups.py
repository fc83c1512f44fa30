"""The support subset of the rows, groups of outliers, and the ranking of unflagged rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.covariance import MinCovDet

from duckoutlier.methods.outliers.arrays import evaluate_on_array
from duckoutlier.methods.outliers.outlier_groups import (
    InlierSummary,
    find_outlier_group,
    summarize_inliers,
)
from duckoutlier.methods.outliers.ranking import fit_ranking
from tests.methods.outliers.helpers import (
    get_indices,
    make_cell_mask,
    make_labels,
    make_row_mask,
    stack_columns,
)

ROW_COUNT = 600
COVARIANCE = np.array([[1, 0.8, 0.3], [0.8, 1, 0.2], [0.3, 0.2, 1]])


@pytest.fixture
def x(rng):
    return rng.multivariate_normal(np.zeros(3), COVARIANCE, ROW_COUNT).T[None]


def fit_inliers(x) -> InlierSummary:
    return summarize_inliers(x, make_cell_mask(x), make_row_mask(x))


def find_group_rows(x, *label_columns, is_time=(False, False, False)):
    labels = make_labels(x, *label_columns)
    group = find_outlier_group(fit_inliers(x), make_row_mask(x), labels, np.array(is_time))
    return get_indices(group)


def compute_ranking(training_rows, rows):
    row_mask = make_row_mask(training_rows)
    return evaluate_on_array(
        fit_ranking(fit_inliers(training_rows), row_mask, row_mask).compute_score, rows
    )[0, 0]


def test_the_support_subset_agrees_with_minimum_covariance_determinant(x):
    x = x[..., :400]  # scikit-learn takes a slower path above 500 rows
    x[0, :, :60] += np.array([[3], [-3], [0]])
    support = fit_inliers(x).support_mask[0]
    expected = MinCovDet(support_fraction=0.75, random_state=0).fit(x[0].T).raw_support_
    assert not support[:60].any()
    assert support.mean() == pytest.approx(0.75, abs=0.01)
    assert np.mean(support == expected) > 0.95


def test_constant_and_tied_columns_are_recognized(rng):
    continuous, discrete = rng.normal(size=ROW_COUNT), rng.integers(0, 3, ROW_COUNT)
    inliers = fit_inliers(stack_columns(continuous, discrete, np.ones(ROW_COUNT)))
    assert get_indices(inliers.is_varying) == [0, 1]
    assert get_indices(inliers.is_continuous) == get_indices(inliers.has_few_ties) == [0]


@pytest.mark.parametrize("group_size", [10, 120])
def test_a_group_that_is_shifted_in_every_column_is_found(x, group_size):
    x[0, :, :group_size] += 15
    assert find_group_rows(x) == list(range(group_size))


@pytest.mark.parametrize("degrees_of_freedom", [2, 1000])
def test_a_unimodal_sample_has_no_group(rng, degrees_of_freedom):
    distribution = stats.multivariate_t(shape=COVARIANCE, df=degrees_of_freedom)
    assert find_group_rows(distribution.rvs(ROW_COUNT, random_state=rng).T[None]) == []


@pytest.mark.parametrize("shifted_column_count", [1, 2])
def test_a_shift_in_under_70_percent_of_the_columns_is_not_a_group(x, shifted_column_count):
    x[0, :shifted_column_count, :30] += 15
    assert find_group_rows(x) == []


def test_a_third_of_the_rows_is_not_a_group_of_outliers(x):
    x[0, :, :200] += 15
    assert find_group_rows(x) == []


def test_a_category_or_a_time_period_exempts_a_group(x):
    x[0, :, :30] += 15
    assert find_group_rows(x) == list(range(30))
    assert find_group_rows(x, np.repeat([2, 1], [30, ROW_COUNT - 30])) == []
    assert find_group_rows(x, is_time=(True, False, False)) == []


def test_the_ranking_follows_the_mahalanobis_distance(x):
    ranking = compute_ranking(x, x)
    squared_distances = np.sum(x[0] * np.linalg.solve(COVARIANCE, x[0]), axis=0)
    assert stats.spearmanr(ranking, squared_distances).statistic > 0.9
    assert 0 <= ranking.min() < ranking.max() < 1


def test_a_row_against_the_correlation_outranks_a_row_along_it(x):
    along, against = compute_ranking(x, stack_columns([2.0, 2.0], [2.0, -2.0], [0.0, 0.0]))
    assert against > along


def test_the_ranking_does_not_depend_on_units(x):
    converted = x * np.array([[1e4], [1], [1e-3]]) + np.array([[0], [32], [0]])
    assert_allclose(compute_ranking(converted, converted), compute_ranking(x, x), atol=0.02)
