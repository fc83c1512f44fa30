"""The cluster model: the -log10(p) of a row's Mahalanobis distance from the nearest cluster.

It detects rows that deviate slightly in many cells at once. It is used only where normal clusters
describe the table, or to flag a compact group of outliers.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from duckoutlier.expressions.nodes import Expression, minimum, sqrt, where_rare
from duckoutlier.methods.outliers.arrays import SortedValues, evaluate_on_array, merge_group_fits
from duckoutlier.methods.outliers.cluster_ellipsoid import (
    OUTLIER_P_VALUE,
    ClusterEllipsoid,
    LeaveOneOutDistances,
    fit_cluster_ellipsoid,
)
from duckoutlier.methods.outliers.clustering import MAX_CLUSTER_COUNT, find_clusters
from duckoutlier.methods.outliers.exemptions import find_category_exemptions
from duckoutlier.methods.outliers.outlier_groups import InlierSummary
from duckoutlier.numerics import Array

MIN_ROW_COUNT = 10
# Ellipsoids are fitted on this many leading rows of the sample, and tested on all rows.
MAX_TRAINING_ROW_COUNT = 5000
# With fewer rows or more columns, all rows form one cluster.
MIN_CLUSTERING_ROW_COUNT = 200
MAX_CLUSTERING_COLUMN_COUNT = 100
# -log10(p) is approximated as linear in the squared distance. It is exact at this p-value and at
# the p-value of the cutoff.
REFERENCE_P_VALUE = 0.01
# The inner edge of an outlier group is this quantile of its distances, which tolerates a few
# misassigned rows.
GROUP_EDGE_QUANTILE = 0.05


class ClusterModel(NamedTuple):
    """-log10(p) = constant + linear * distance + quadratic * distance^2.

    The coefficients have shape (group,). `linear` is nonzero only in models of format 1.
    """

    is_column_used: Array
    """(group, column): the columns in which the distance is measured."""
    ellipsoids: tuple[ClusterEllipsoid, ...]
    constant: Array
    linear: Array
    quadratic: Array

    def compute_neg_log_p(self, x: Expression, is_valid: Expression) -> Expression:
        """Return the score of the row `x`, or 0 unless it is valid in every used column."""
        squared = _compute_min_squared_distance(self.ellipsoids, x)
        neg_log_p = sqrt(squared) * self.linear + squared * self.quadratic + self.constant
        is_complete = (is_valid | ~self.is_column_used).all()
        return where_rare(is_complete & self.ellipsoids[0].exists, neg_log_p, 0.0)


def _compute_min_squared_distance(
    ellipsoids: Sequence[ClusterEllipsoid], x: Expression
) -> Expression:
    smallest = ellipsoids[0].compute_squared_distance(x)
    for cluster in ellipsoids[1:]:
        smallest = minimum(
            smallest, where_rare(cluster.exists, cluster.compute_squared_distance(x), np.inf)
        )
    return smallest


class ClusterFit(NamedTuple):
    """A cluster model before the cutoff is known."""

    model: ClusterModel
    neg_log_p: Array
    """(group, row): the scores of the sample."""
    group_boundary: Array
    """(group,): the squared distance that separates an outlier group, or infinity."""

    def calibrate_to_cutoff(self, cutoff: Array) -> ClusterModel | None:
        """Return the model, rescaled where necessary so that the outlier group exceeds `cutoff`,
        or None if no group uses it."""
        model = self.model
        boundary_score = model.constant + model.quadratic * self.group_boundary
        is_too_lenient = (self.group_boundary < np.inf) & (boundary_score < cutoff)
        constant = np.where(is_too_lenient, 0, model.constant)
        quadratic = np.where(is_too_lenient, cutoff / self.group_boundary, model.quadratic)
        if not quadratic.any():
            return None
        ellipsoids = tuple(
            cluster._replace(exists=cluster.exists & (quadratic > 0))
            for cluster in model.ellipsoids
        )
        return model._replace(ellipsoids=ellipsoids, constant=constant, quadratic=quadratic)


def fit_clusters(
    x: Array,
    inliers: InlierSummary,
    is_column_used: Array,
    is_complete: Array,
    in_outlier_group: Array,
    labels: Array,
    cutoff_p_value: Array,
) -> ClusterFit | None:
    """Fit an ellipsoid to each cluster, and calibrate the p-values of the distances.

    Args:
        x: (group, column, row): the sample.
        inliers: The standardized sample and its support subset.
        is_column_used: (group, column): the columns to measure distances in.
        is_complete: (group, row): the rows that are valid in all of those columns.
        in_outlier_group: (group, row): rows that are excluded from the fit and must be flagged.
        labels: (group, category, row): the rows' category labels.
        cutoff_p_value: (group,): the approximate p-value at which a row is flagged.

    Returns:
        The fit, or None if no group has enough rows and columns.
    """
    training_rows = is_complete & ~in_outlier_group
    outlier_rows = is_complete & in_outlier_group
    has_enough_rows = training_rows[:, :MAX_TRAINING_ROW_COUNT].sum(1) >= MIN_ROW_COUNT
    can_fit = (is_column_used.sum(1) > 1) & has_enough_rows
    if not can_fit.any():
        return None
    # The other groups' parameters are never used, but one row keeps them finite.
    training_rows[~can_fit, 0] = True
    ellipsoids, distances = _fit_ellipsoids(
        x, inliers, is_column_used & can_fit[:, None], training_rows
    )
    squared_distances = distances.squared_distances

    is_outlying = training_rows & (
        squared_distances > distances.compute_upper_quantile(OUTLIER_P_VALUE)[:, None]
    )
    has_exemptions = find_category_exemptions(
        is_outlying[:, None], training_rows[:, None], labels
    ).any((1, 2))
    is_trusted = can_fit & distances.is_plausibly_normal(training_rows) & ~has_exemptions
    cutoff_p_value = np.minimum(cutoff_p_value, REFERENCE_P_VALUE / 10)
    reference_quantile = distances.compute_upper_quantile(REFERENCE_P_VALUE)
    cutoff_quantile = distances.compute_upper_quantile(cutoff_p_value)
    slope = np.log10(REFERENCE_P_VALUE / cutoff_p_value) / (cutoff_quantile - reference_quantile)
    slope = np.where(is_trusted, slope, 0)
    constant = np.where(is_trusted, -np.log10(REFERENCE_P_VALUE) - slope * reference_quantile, 0)

    outlier_edge = SortedValues(squared_distances, outlier_rows).get_quantile(GROUP_EDGE_QUANTILE)
    trimmed_fraction = GROUP_EDGE_QUANTILE * outlier_rows.sum(1) / training_rows.sum(1)
    inlier_edge = SortedValues(squared_distances, training_rows).get_quantile(1 - trimmed_fraction)
    is_separated = can_fit & (outlier_edge > inlier_edge)
    return ClusterFit(
        ClusterModel(is_column_used, ellipsoids, constant, 0 * slope, slope),
        np.where(is_complete, constant[:, None] + slope[:, None] * squared_distances, 0),
        np.where(is_separated, np.sqrt(outlier_edge * inlier_edge), np.inf),
    )


def _fit_ellipsoids(
    x: Array, inliers: InlierSummary, is_column_used: Array, training_rows: Array
) -> tuple[tuple[ClusterEllipsoid, ...], LeaveOneOutDistances]:
    """Cluster the `training_rows`, and return each cluster's ellipsoid and the distance of every
    row of `x` from the nearest one."""
    x, held_out = x[..., :MAX_TRAINING_ROW_COUNT], x[..., MAX_TRAINING_ROW_COUNT:]
    training_rows = training_rows[:, :MAX_TRAINING_ROW_COUNT]
    support_mask = inliers.support_mask[:, :MAX_TRAINING_ROW_COUNT]
    row_count = training_rows.sum(1)

    memberships = training_rows[:, None] & (np.arange(MAX_CLUSTER_COUNT) == 0)[:, None]
    has_few_columns = x.shape[1] <= MAX_CLUSTERING_COLUMN_COUNT
    can_cluster = (row_count >= MIN_CLUSTERING_ROW_COUNT) & has_few_columns
    if can_cluster.any():
        z = (
            inliers.z[..., :MAX_TRAINING_ROW_COUNT]
            * (is_column_used & inliers.has_few_ties)[..., None]
        )
        memberships[can_cluster] = find_clusters(z[can_cluster], training_rows[can_cluster])

    # A single cluster starts from the support subset, if that holds most of the training rows.
    is_single_cluster = ~memberships[:, 1].any(1)
    uses_support = is_single_cluster & ((support_mask & training_rows).sum(1) > row_count / 2)
    initial_rows = memberships[:, 0] & (support_mask | ~uses_support[:, None])
    largest, distances = fit_cluster_ellipsoid(x, is_column_used, memberships[:, 0], initial_rows)

    ellipsoids = [largest]
    absent = largest._replace(exists=~largest.exists)
    for is_member in memberships.swapaxes(0, 1)[1:]:
        groups = np.flatnonzero(is_member.any(1))
        if not len(groups):
            continue
        cluster, cluster_distances = fit_cluster_ellipsoid(
            x[groups], is_column_used[groups], is_member[groups], is_member[groups]
        )
        ellipsoids.append(merge_group_fits(cluster, groups, absent))
        distances.squared_distances[groups] = np.minimum(
            distances.squared_distances[groups], cluster_distances.squared_distances
        )
        distances.degrees_of_freedom[groups] = np.minimum(
            distances.degrees_of_freedom[groups], cluster_distances.degrees_of_freedom
        )

    if held_out.size:
        held_out_distances = evaluate_on_array(
            partial(_compute_min_squared_distance, ellipsoids), held_out
        )
        all_distances = np.hstack([distances.squared_distances, held_out_distances[:, 0]])
        distances = distances._replace(squared_distances=all_distances)
    return tuple(ellipsoids), distances
