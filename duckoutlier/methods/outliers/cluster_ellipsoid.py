"""The robust ellipsoid of one cluster, and a normality check on its rows' distances."""

from typing import NamedTuple

import numpy as np

from duckoutlier.expressions.nodes import Expression, maximum, where
from duckoutlier.methods.outliers.arrays import SortedValues, any_along_axis, evaluate_on_array
from duckoutlier.methods.outliers.outlier_groups import RIDGE, compute_shrinkage
from duckoutlier.methods.outliers.transforms import ColumnTransform, transform_columns
from duckoutlier.numerics import Array
from duckoutlier.numerics.deterministic_mcd import fit_covariance_ellipsoid
from duckoutlier.numerics.distributions import compute_f_upper_quantile

REWEIGHTING_STEP_COUNT = 3
# With fewer rows per column, shrinkage leaves correlations that make the distances' tail heavier,
# so the degrees of freedom are halved.
MIN_ROWS_PER_COLUMN = 3
# A nonnegative column is log-transformed if that raises the mean log-likelihood by this much.
MIN_LOG_LIKELIHOOD_GAIN = 0.02
# A row is excluded from the fit if only this fraction of normal clusters would have one as distant.
SCREENING_SIGNIFICANCE = 0.05
# A small sample cannot show that its tails are light, so each degree of freedom needs this many
# rows.
ROWS_PER_DEGREE_OF_FREEDOM = 6
# Above this many columns, the tails of single columns average out, so fewer rows are needed.
MIN_AVERAGING_COLUMN_COUNT = 8
# A floor on the median squared distance per column, for clusters in which most rows are equal.
MIN_MEDIAN_SQUARED_DISTANCE = 0.3
# Keeps a row's leave-one-out distance finite.
MAX_LEVERAGE = 0.99
# The tail is too heavy if the number of rows below any of these p-values exceeds its expectation
# by more than a factor and some standard errors.
CHECKED_P_VALUES = (0.15, 0.05, 0.01)
MAX_TAIL_COUNT_RATIO = 1.1
MAX_TAIL_STANDARD_ERRORS = 2.0
# Rows with a smaller p-value are outliers. If they exceed the fraction, they are a subgroup.
OUTLIER_P_VALUE = 2e-4
MAX_OUTLIER_FRACTION = 0.06


class ClusterEllipsoid(NamedTuple):
    exists: Array
    """(group,): whether the group has this cluster."""
    has_log_column: Array
    """(group,): whether any column is log-transformed."""
    transform: ColumnTransform
    center: Array
    """(group, column), on the transformed scale."""
    whitener: Array
    """(group, column, column): lower triangular, and scaled to a median squared distance of 1."""
    marginal_weights: Array | None = None
    """(group, column), in format 1 only. A column's absolute offset from the center, times its
    weight, is a lower bound on the distance."""

    def transform_values(self, x: Expression) -> Expression:
        """Transform the row `x` to the scale on which the cluster is approximately normal."""
        standardized = self.transform.standardize(x)
        return where(self.has_log_column, self.transform.apply_log(standardized), standardized)

    def compute_squared_distance(self, x: Expression) -> Expression:
        """Return the squared Mahalanobis distance of the row `x`, relative to the median one."""
        offset = self.transform_values(x) - self.center
        whitened = offset.apply_matrix(self.whitener, triangular=True)
        squared_distance = whitened.dot(whitened)
        if self.marginal_weights is None:
            return squared_distance
        marginal_distance = (abs(offset) * self.marginal_weights).max()
        return maximum(squared_distance, marginal_distance * marginal_distance)


class LeaveOneOutDistances(NamedTuple):
    """Squared leave-one-out distances relative to their median, and their F distribution."""

    squared_distances: Array
    """(group, row)."""
    dimension: Array
    """(group,): the numerator's degrees of freedom."""
    degrees_of_freedom: Array
    """(group,): the denominator's degrees of freedom."""

    def compute_upper_quantile(self, p_value: Array | float) -> Array:
        """Return the squared distance that a normal row exceeds with probability `p_value`."""
        return _compute_relative_f_quantile(p_value, self.dimension, self.degrees_of_freedom)

    def is_plausibly_normal(self, row_mask: Array) -> Array:
        """Return whether each group's rows in `row_mask` are normal, apart from a few outliers.

        Outliers add only extreme distances, whereas a heavy tail adds moderate ones too.
        """

        def count_rows_beyond(p_value: float) -> Array:
            return (
                row_mask & (self.squared_distances > self.compute_upper_quantile(p_value)[:, None])
            ).sum(1)

        row_count = row_mask.sum(1)
        outlier_count = count_rows_beyond(OUTLIER_P_VALUE)
        is_normal = outlier_count <= MAX_OUTLIER_FRACTION * row_count + 1
        for p_value in CHECKED_P_VALUES:
            expected = p_value * (row_count - outlier_count)
            allowed = MAX_TAIL_COUNT_RATIO * expected + MAX_TAIL_STANDARD_ERRORS * np.sqrt(expected)
            is_normal &= count_rows_beyond(p_value) - outlier_count <= allowed + 1
        return is_normal


def _compute_relative_f_quantile(
    p_value: Array | float, dimension: Array, degrees_of_freedom: Array
) -> Array:
    """Return the upper `p_value` quantile of an F distribution, divided by its median."""
    median = compute_f_upper_quantile(0.5, dimension, degrees_of_freedom)
    return compute_f_upper_quantile(p_value, dimension, degrees_of_freedom) / median


def fit_cluster_ellipsoid(
    x: Array, is_column_used: Array, is_member: Array, initial_rows: Array
) -> tuple[ClusterEllipsoid, LeaveOneOutDistances]:
    """Fit a cluster by reweighting: each step refits on the members that are not clear outliers.

    Args:
        x: (group, column, row): the sample.
        is_column_used: (group, column): the columns to measure distances in.
        is_member: (group, row): the cluster's rows.
        initial_rows: (group, row): the members that the first step is fitted on.

    Returns:
        The ellipsoid, and the distances of all rows of `x` from it.
    """
    cell_mask = is_column_used[..., None] & is_member[:, None]
    transformed = transform_columns(x, cell_mask, SortedValues(x, cell_mask))
    uses_log_scale = transformed.prefers_log_scale(cell_mask, MIN_LOG_LIKELIHOOD_GAIN)
    uses_log_scale &= ~transformed.transform.is_mirrored
    cluster = ClusterEllipsoid(
        exists=np.ones(len(x), bool),
        has_log_column=any_along_axis(uses_log_scale, 1),
        transform=transformed.transform.keep_log_where(uses_log_scale),
        center=np.zeros(0),
        whitener=np.zeros(0),
    )
    z = evaluate_on_array(cluster.transform_values, x) * is_column_used[..., None]

    member_count = is_member.sum(1)
    dimension = np.maximum(is_column_used.sum(1), 1)
    ridge = np.where(is_column_used, RIDGE, 1)
    shrinkage = compute_shrinkage(dimension, member_count)
    degrees_of_freedom = _estimate_degrees_of_freedom(member_count, dimension, shrinkage)
    screening_limit = _compute_relative_f_quantile(
        SCREENING_SIGNIFICANCE / member_count, dimension, degrees_of_freedom
    )

    is_fitted = initial_rows
    for _ in range(REWEIGHTING_STEP_COUNT):
        estimate = fit_covariance_ellipsoid(z, is_fitted, ridge, shrinkage)
        fitted_count = is_fitted.sum(1)[:, None]
        squared = estimate.compute_squared_distances(z)
        leverage = np.minimum(squared * (1 - shrinkage[:, None]) / fitted_count, MAX_LEVERAGE)
        leave_one_out = squared / (1 - leverage) * (1 + 2 / fitted_count)
        squared = np.where(is_fitted, leave_one_out, squared)
        median = SortedValues(squared, is_member).get_quantile(0.5)
        median = np.maximum(median, MIN_MEDIAN_SQUARED_DISTANCE * dimension)[:, None]
        squared /= median
        is_fitted = is_member & (squared <= screening_limit[:, None])

    whitener = estimate.whitener * is_column_used[:, None] / np.sqrt(median)[..., None]
    cluster = cluster._replace(center=estimate.center, whitener=whitener)
    return cluster, LeaveOneOutDistances(squared, dimension, degrees_of_freedom)


def _estimate_degrees_of_freedom(row_count: Array, dimension: Array, shrinkage: Array) -> Array:
    """Return conservative denominator degrees of freedom for the distances' F distribution."""
    averaging_factor = np.maximum(dimension / MIN_AVERAGING_COLUMN_COUNT, 1)
    upper_bound = 2 + row_count / ROWS_PER_DEGREE_OF_FREEDOM * averaging_factor
    degrees_of_freedom = np.clip(row_count - dimension * (1 - shrinkage), 2, upper_bound)
    has_few_rows = row_count < MIN_ROWS_PER_COLUMN * dimension
    return np.where(has_few_rows, np.maximum(degrees_of_freedom / 2, 2), degrees_of_freedom)
