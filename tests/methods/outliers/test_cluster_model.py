"""Clusters, their ellipsoids, and the p-value of a row's distance from the nearest one."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.covariance import EmpiricalCovariance

from duckoutlier.methods.outliers.arrays import evaluate_on_array
from duckoutlier.methods.outliers.cluster_ellipsoid import (
    ClusterEllipsoid,
    LeaveOneOutDistances,
    fit_cluster_ellipsoid,
)
from duckoutlier.methods.outliers.cluster_model import ClusterModel, fit_clusters
from duckoutlier.methods.outliers.clustering import find_clusters
from duckoutlier.methods.outliers.outlier_groups import summarize_inliers
from tests.methods.outliers.helpers import (
    evaluate_with_mask,
    get_indices,
    make_cell_mask,
    make_labels,
    make_quantile_grid,
    make_row_mask,
    stack_columns,
)

ROW_COUNT = 3000
COVARIANCE = np.array([[1, 0.6, 0], [0.6, 1, -0.4], [0, -0.4, 1]])


@pytest.fixture
def x(rng):
    return rng.multivariate_normal(np.zeros(3), COVARIANCE, ROW_COUNT).T[None]


def find_cluster_rows(x):
    masks = find_clusters(x - np.median(x, axis=2, keepdims=True), make_row_mask(x))
    return [get_indices(mask) for mask in masks[0] if mask.any()]


def fit_single_ellipsoid(x, initial_rows=None) -> tuple[ClusterEllipsoid, LeaveOneOutDistances]:
    rows = make_row_mask(x)
    initial_rows = rows if initial_rows is None else initial_rows[None]
    return fit_cluster_ellipsoid(x, np.ones(x.shape[:2], bool), rows, initial_rows)


def compute_relative_distances(rows, training_rows):
    """Return scikit-learn's squared Mahalanobis distances over the median of chi-squared(3)."""
    return EmpiricalCovariance().fit(training_rows.T).mahalanobis(rows.T) / stats.chi2(3).median()


def fit_cluster_model(x, group_size=0) -> ClusterModel | None:
    """Fit for a threshold of p = 1e-5. The first `group_size` rows are a group of outliers."""
    rows, columns = make_row_mask(x), np.ones(x.shape[:2], bool)
    inliers = summarize_inliers(x, make_cell_mask(x), rows)
    in_group = np.arange(x.shape[2])[None] < group_size
    fit = fit_clusters(x, inliers, columns, rows, in_group, make_labels(x), np.array([1e-5]))
    return fit.calibrate_to_cutoff(np.array([5.0]))


def compute_neg_log_p(model: ClusterModel, rows):
    return evaluate_with_mask(model.compute_neg_log_p, rows)[0, 0]


def test_separated_clusters_are_recovered_largest_first(x):
    x[0, 0, :500] += 20
    x[0, 1, 500:1500] += 20
    expected = [range(1500, ROW_COUNT), range(500, 1500), range(500)]
    assert find_cluster_rows(x) == [list(rows) for rows in expected]


def test_clusters_that_overlap_in_every_column_are_split_along_a_principal_axis(rng):
    along, across = rng.normal(size=(2, 1000))
    across = 0.05 * across + np.repeat([0.5, -0.5], [600, 400])
    clusters = find_cluster_rows(stack_columns(along + across, along - across))
    assert clusters == [list(range(600)), list(range(600, 1000))]


@pytest.mark.parametrize("distribution", ["normal", "uniform", "lognormal", "exponential"])
def test_a_unimodal_sample_is_one_cluster(rng, distribution):
    x = getattr(rng, distribution)(size=(1, 3, 1000))
    assert find_cluster_rows(x) == [list(range(1000))]


def test_a_minority_beside_a_dominant_cluster_is_not_a_cluster(x):
    x[0, :, :450] += 20
    assert find_cluster_rows(x) == [list(range(450, ROW_COUNT))]


def test_ellipsoid_distances_match_scikit_learn(x):
    ellipsoid, _ = fit_single_ellipsoid(x)
    expected = compute_relative_distances(x[0], x[0])
    assert_allclose(
        evaluate_on_array(ellipsoid.compute_squared_distance, x)[0, 0],
        expected,
        rtol=0.06,
        atol=0.01,
    )


def test_a_lognormal_cluster_is_measured_on_the_log_scale(x):
    amounts = 100 * np.exp(0.5 * x)
    ellipsoid, _ = fit_single_ellipsoid(amounts)
    expected = compute_relative_distances(x[0], x[0])
    assert_allclose(
        evaluate_on_array(ellipsoid.compute_squared_distance, amounts)[0, 0],
        expected,
        rtol=0.15,
        atol=0.05,
    )


def test_an_ellipsoid_grows_from_a_subset_to_all_inliers_and_no_outliers(x):
    x[0, :, :60] += 15
    _, distances = fit_single_ellipsoid(x, initial_rows=np.linalg.norm(x[0], axis=0) < 2)
    expected = compute_relative_distances(x[0], x[0, :, 60:])
    assert_allclose(distances.squared_distances[0], expected, rtol=0.1, atol=0.01)


def test_distance_quantiles_match_the_f_distribution():
    distances = LeaveOneOutDistances(np.zeros((1, 0)), np.array([4]), np.array([30.0]))
    expected = stats.f(4, 30).isf(1e-3) / stats.f(4, 30).median()
    assert_allclose(distances.compute_upper_quantile(1e-3), expected, rtol=0.01)


@pytest.mark.parametrize(
    ("degrees_of_freedom", "outlier_count", "expected"),
    [(500, 0, True), (500, 40, True), (500, 300, False), (5, 0, False)],
)
def test_the_normality_check_allows_few_outliers_and_no_heavy_tail(
    degrees_of_freedom, outlier_count, expected
):
    distribution = stats.f(3, degrees_of_freedom)
    squares = make_quantile_grid(2000, distribution) / distribution.median()
    squares = np.append(squares, [100] * outlier_count)[None]
    distances = LeaveOneOutDistances(squares, np.array([3]), np.array([500.0]))
    assert distances.is_plausibly_normal(make_cell_mask(squares)).item() is expected


def test_distance_p_values_match_chi_squared(x):
    radii = np.sqrt(stats.chi2(3).isf([1e-2, 1e-3, 1e-5]))
    rows = np.outer(np.linalg.cholesky(COVARIANCE)[:, 1], radii)[None]
    assert_allclose(compute_neg_log_p(fit_cluster_model(x), rows), [2, 3, 5], rtol=0.12)


def test_a_row_is_scored_by_its_nearest_cluster_and_only_if_complete(x):
    x[0, 0, :1200] += 20
    rows = stack_columns([0, 20, 10, 10], [0, 0, 0, 0], [0, 0, 0, np.nan])
    first_center, second_center, midpoint, incomplete = compute_neg_log_p(
        fit_cluster_model(x), rows
    )
    assert max(first_center, second_center) < 1
    assert midpoint > 10
    assert incomplete == 0


def test_distances_are_not_used_for_heavy_tails(rng):
    x = stats.multivariate_t(shape=COVARIANCE, df=4).rvs(ROW_COUNT, random_state=rng).T[None]
    assert fit_cluster_model(x) is None


def test_distances_separate_a_group_of_outliers_even_with_heavy_tails(rng):
    x = stats.multivariate_t(shape=COVARIANCE, df=4).rvs(ROW_COUNT, random_state=rng).T[None]
    x[0, :, :100] += 40
    is_flagged = compute_neg_log_p(fit_cluster_model(x, group_size=100), x) > 5
    assert is_flagged[:100].all()
    assert is_flagged[100:].mean() < 0.002
