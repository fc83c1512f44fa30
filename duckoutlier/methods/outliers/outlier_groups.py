"""A robust summary of the inliers, and the search for a compact group of outliers.

The rows of such a group mask each other in cellwise models, so they are found first and excluded
from the later fits.
"""

from typing import NamedTuple

import numpy as np

from duckoutlier.methods.outliers.arrays import SortedValues, compute_weighted_mean
from duckoutlier.methods.outliers.clustering import MIN_CLUSTER_FRACTION, find_clusters
from duckoutlier.methods.outliers.exemptions import find_category_exemptions
from duckoutlier.numerics import Array
from duckoutlier.numerics.deterministic_mcd import (
    CovarianceEllipsoid,
    find_support_subset,
    fit_covariance_ellipsoid,
)

# The log transform slightly distorts linear relations, so no variance is trusted below this.
RIDGE = 1e-3
# A column is continuous if ties remove less than this fraction of the variance of its ranks.
MAX_CONTINUOUS_TIE_FRACTION = 0.02
# A column is heavily tied if ties remove this fraction.
MIN_HEAVY_TIE_FRACTION = 0.2
# If its mode has more than this fraction of the rows, a column has density gaps between levels.
MAX_MODE_FRACTION = 0.05
# A smaller group does not mask its members, and a larger one is a regular part of the table.
MIN_GROUP_ROW_COUNT = 4
MAX_GROUP_FRACTION = 0.25
MIN_ROW_COUNT = 30
# The minimum log ratio of the distances on the two sides of the gap. Small groups have wider gaps
# by chance, so CHANCE_LOG_GAP divided by the group's size is added.
MIN_LOG_GAP = 0.33
CHANCE_LOG_GAP = 1.0
# On each side, one row for this many rows of the group may lie inside the gap.
ROWS_PER_TRIMMED_ROW = 16
# A group is shifted in a column if its median is this many standard deviations from the mean of
# the other rows.
MIN_SHIFT_Z_SCORE = 1.75
# Outliers are shifted in at least this fraction of the columns. Valid subgroups differ in fewer.
MIN_SHIFTED_COLUMN_FRACTION = 0.7
# At this many rows per column, the correlations are shrunk almost to zero.
FULL_SHRINKAGE_ROWS_PER_COLUMN = 1.5
MAX_SHRINKAGE = 0.95


class InlierSummary(NamedTuple):
    """The standardized sample. Fields have shape (group, column) unless stated otherwise."""

    median: Array
    unit: Array
    """The root mean square deviation from the median."""
    is_varying: Array
    is_continuous: Array
    """Whether ties are negligible, so that an ellipsoid can describe the column."""
    has_few_ties: Array
    """Whether no value is frequent, so that a density gap is evidence of clusters."""
    z: Array
    """(group, column, row): the standardized cells, with 0 for those that are not valid."""
    ridge: Array
    """The amount to add to each variance. It grows with the ties."""
    support_mask: Array
    """(group, row): the most concentrated three quarters of the rows."""
    support: CovarianceEllipsoid
    """Their mean and covariance."""
    squared_distances: Array
    """(group, row): every row's squared Mahalanobis distance from them."""


def compute_shrinkage(dimension: Array, row_count: Array) -> Array:
    """Return the fraction by which to shrink correlations, which are mostly noise if there are few
    rows per dimension."""
    ratio = FULL_SHRINKAGE_ROWS_PER_COLUMN * dimension / np.maximum(row_count, 1)
    return np.minimum(ratio**2, MAX_SHRINKAGE)


def summarize_inliers(x: Array, is_valid: Array, row_mask: Array) -> InlierSummary:
    """Standardize the valid cells of `x`, measure their ties, and find the support subset."""
    sorted_cells = SortedValues(x, is_valid)
    median = sorted_cells.get_storable_quantile(0.5)
    max_deviation = np.maximum(
        sorted_cells.get_quantile(1) - median, median - sorted_cells.get_quantile(0)
    )
    is_varying = max_deviation > 0
    max_deviation = np.where(is_varying, max_deviation, 1)
    # Dividing by the maximum deviation first keeps the squares from overflowing.
    z = np.where(is_valid, x - median[..., None], 0) / max_deviation[..., None]
    rms_deviation = np.where(is_varying, np.sqrt(compute_weighted_mean(z**2, is_valid)), 1)
    z /= rms_deviation[..., None]

    mode_fraction, tie_fraction = sorted_cells.compute_tie_statistics()
    max_mode_fraction = np.maximum(MAX_MODE_FRACTION, 3 / np.maximum(sorted_cells.count, 1))
    ridge = tie_fraction + RIDGE
    shrinkage = compute_shrinkage(is_varying.sum(1), row_mask.sum(1))
    support_mask = find_support_subset(z, row_mask, ridge, shrinkage)
    support = fit_covariance_ellipsoid(z, support_mask, ridge, shrinkage)
    return InlierSummary(
        median=median,
        unit=max_deviation * rms_deviation,
        is_varying=is_varying,
        is_continuous=is_varying & (tie_fraction < MAX_CONTINUOUS_TIE_FRACTION),
        has_few_ties=is_varying & (mode_fraction <= max_mode_fraction),
        z=z,
        ridge=ridge,
        support_mask=support_mask,
        support=support,
        squared_distances=support.compute_squared_distances(z),
    )


def find_outlier_group(
    inliers: InlierSummary, row_mask: Array, labels: Array, is_time: Array
) -> Array:
    """Return a (group, row) mask of the rows that form a compact group of outliers.

    They lie beyond the widest gap in the robust distances, are shifted in most columns, and are
    not explained by a category, a time period or a clustering of the table.

    Args:
        inliers: The standardized sample.
        row_mask: (group, row): false for padding.
        labels: (group, category, row): the rows' category labels.
        is_time: (column,): whether each column is a time.
    """
    is_member = _find_rows_beyond_gap(inliers, row_mask)
    if not is_member.any():
        return is_member
    member_count = is_member.sum(1)

    is_other = (row_mask & ~is_member)[:, None]
    other_mean = compute_weighted_mean(inliers.z, is_other)
    other_deviation = np.sqrt(
        compute_weighted_mean((inliers.z - other_mean[..., None]) ** 2, is_other)
    )
    member_median = SortedValues(inliers.z, is_member[:, None]).get_quantile(0.5)
    is_shifted = np.abs(member_median - other_mean) > MIN_SHIFT_Z_SCORE * other_deviation
    # In a heavily tied column, as where most rows are idle, every active row would seem shifted.
    is_shifted &= inliers.is_varying & (inliers.ridge < MIN_HEAVY_TIE_FRACTION)
    shifted_count = is_shifted.sum(1)
    min_shifted_count = MIN_SHIFTED_COLUMN_FRACTION * inliers.is_varying.sum(1)
    is_accepted = (shifted_count >= min_shifted_count) & (shifted_count > 1)

    is_exempt = find_category_exemptions(is_member[:, None], row_mask[:, None], labels)[:, 0]
    is_category = is_exempt.sum(1) > member_count / 2
    is_time_period = (is_shifted & is_time).any(1)
    is_accepted &= ~is_category & ~is_time_period

    may_be_cluster = is_accepted & (member_count >= MIN_CLUSTER_FRACTION * row_mask.sum(1))
    if may_be_cluster.any():
        z = inliers.z[may_be_cluster] * inliers.has_few_ties[may_be_cluster, :, None]
        has_second_cluster = find_clusters(z, row_mask[may_be_cluster])[:, 1].any(1)
        is_accepted[may_be_cluster] = ~has_second_cluster
    return is_member & is_accepted[:, None]


def _find_rows_beyond_gap(inliers: InlierSummary, row_mask: Array) -> Array:
    """Return a mask of the rows beyond the widest significant gap in the distances from the
    support subset. It is empty for a group without such a gap."""
    squared_distances = inliers.squared_distances
    descending = SortedValues(-squared_distances, row_mask)
    row_count = row_mask.sum(1)[:, None]

    # Each candidate size has a gap between the nearest member and the furthest other row.
    max_size = max(MAX_GROUP_FRACTION * row_mask.shape[1], MIN_GROUP_ROW_COUNT)
    sizes = np.arange(MIN_GROUP_ROW_COUNT, max_size + 1)[None]
    trimmed_counts = sizes // ROWS_PER_TRIMMED_ROW
    inner_edge = -descending.take_ranks(sizes + trimmed_counts)
    outer_edge = -descending.take_ranks(sizes - 1 - trimmed_counts)
    log_gap = np.log(outer_edge / np.maximum(inner_edge, RIDGE)) / 2
    # A heavy tail has gaps too, but the rows beyond such a gap span more than its width.
    log_span = np.log(-descending.take_ranks(sizes // 4) / outer_edge) / 2
    adjusted_gap = (log_gap - CHANCE_LOG_GAP / sizes) * (log_gap > log_span)
    is_allowed = (sizes <= MAX_GROUP_FRACTION * row_count) & (row_count >= MIN_ROW_COUNT)
    adjusted_gap = np.where(is_allowed & (adjusted_gap > MIN_LOG_GAP), adjusted_gap, 0)

    # Because of the trimming, several sizes span the same gap. Its geometric midpoint separates
    # the rows better than the size does.
    midpoints = np.sqrt(inner_edge * outer_edge)
    boundary = np.take_along_axis(midpoints, adjusted_gap.argmax(1)[:, None], 1)
    has_gap = adjusted_gap.max(1) > 0
    return row_mask & (squared_distances > boundary) & has_gap[:, None]
