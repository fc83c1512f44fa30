"""The ranking distance, which orders the rows that have no small p-value.

The p-values allow for skew and heavy tails, because clean data have them. Real anomalies still
concentrate in those tails, so the ranking distance uses the columns without a log transform.
"""

from typing import NamedTuple

import numpy as np

from duckoutlier.expressions.nodes import Expression
from duckoutlier.methods.coarsening import coarsen_size
from duckoutlier.methods.outliers.arrays import SortedValues
from duckoutlier.methods.outliers.outlier_groups import InlierSummary
from duckoutlier.numerics import Array

# One prototype starts in each quadrant of the first two principal axes.
PROTOTYPE_COUNT = 4
LLOYD_ITERATION_COUNT = 5
# Floors on the median squared Mahalanobis and prototype distances, for when most rows are equal.
MIN_MEDIAN_SQUARED_DISTANCES = (1e-3, 1e-6)
# The ranking distance that gets half of the maximum score. The median row has a distance of 2.
HALF_SCORE_DISTANCE = 6.0


class RankingModel(NamedTuple):
    """The ranking distance is the squared Mahalanobis distance from the support subset plus the
    squared Euclidean distance from its nearest prototype, each divided by its median."""

    origin: Array
    """(group, column): the support subset's mean, in the original units."""
    scale: Array
    """(group, column): multiplies the offsets from `origin`."""
    whitener: Array
    """(group, column, column), lower triangular."""
    prototypes: Array
    """(group, prototype, column): k-means centers of the scaled offsets."""

    def compute_score(self, x: Expression) -> Expression:
        """Return the ranking distance of the row `x`, mapped monotonically to [0, 1)."""
        z = (x - self.origin) * self.scale
        whitened = z.apply_matrix(self.whitener, triangular=True)
        # |z - p|^2 = |z|^2 - 2 z.p + |p|^2, and only the last two terms depend on the prototype.
        nearest_terms = (z.apply_matrix(-2 * self.prototypes) + (self.prototypes**2).sum(2)).min()
        distance = whitened.dot(whitened) + abs(z.dot(z) + nearest_terms)
        return 1.0 - HALF_SCORE_DISTANCE / (distance + HALF_SCORE_DISTANCE)


def fit_ranking(inliers: InlierSummary, row_mask: Array, is_unflagged: Array) -> RankingModel:
    """Fit the ranking distance.

    Args:
        inliers: The standardized sample and its support subset.
        row_mask: (group, row): the rows over which the median distances are taken.
        is_unflagged: (group, row): the rows that determine each column's maximum deviation.
    """
    support = inliers.support
    # Each column is divided by its maximum deviation, much as Isolation Forest cuts uniformly over
    # its range. A gap between levels then counts for more than a long tail.
    max_deviation = (np.abs(inliers.z) * is_unflagged[:, None]).max(2)
    max_deviation = np.where(max_deviation > 0, coarsen_size(max_deviation), 1)
    offsets = (inliers.z - support.center[..., None]) / max_deviation[..., None]
    prototypes, prototype_distances = _fit_prototypes(offsets, inliers.support_mask)

    squared_distances = np.stack([inliers.squared_distances, prototype_distances], 1)
    medians = SortedValues(squared_distances, row_mask[:, None]).get_quantile(0.5)
    mahalanobis_unit, prototype_unit = np.sqrt(np.maximum(medians, MIN_MEDIAN_SQUARED_DISTANCES)).T
    whitener_factors = (prototype_unit / mahalanobis_unit)[:, None] * max_deviation
    return RankingModel(
        origin=inliers.median + support.center * inliers.unit,
        scale=inliers.is_varying / (max_deviation * inliers.unit * prototype_unit[:, None]),
        whitener=support.whitener * whitener_factors[:, None],
        prototypes=prototypes / prototype_unit[:, None, None],
    )


def _fit_prototypes(z: Array, support_mask: Array) -> tuple[Array, Array]:
    """Run Lloyd's k-means algorithm on the rows of the centered `z` that are in `support_mask`.

    Returns:
        The centers as (group, prototype, column), and every row's squared distance from the
        nearest one as (group, row).
    """
    _, eigenvectors = np.linalg.eigh((z * support_mask[:, None]) @ z.swapaxes(1, 2))
    is_positive = eigenvectors[..., -2:].swapaxes(1, 2) @ z > 0
    assignments = is_positive[:, 0] + 2 * is_positive[:, -1]
    for _ in range(LLOYD_ITERATION_COUNT + 1):
        is_assigned = assignments[:, None] == np.arange(PROTOTYPE_COUNT)[:, None]
        weights = is_assigned * support_mask[:, None] * 1.0
        centers = weights @ z.swapaxes(1, 2) / np.maximum(weights.sum(2, keepdims=True), 1)
        # The squared distances without the term |z|^2, which is the same for all centers.
        partial_distances = (centers**2).sum(2, keepdims=True) - 2 * centers @ z
        assignments = partial_distances.argmin(1)
    return centers, partial_distances.min(1) + (z**2).sum(1)
