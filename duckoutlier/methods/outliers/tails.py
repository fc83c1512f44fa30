"""The tail distribution, which maps a residual to -log10 of its p-value.

Each side of zero gets its own Student's t tail, fitted through two quantiles of that side.
"""

from typing import NamedTuple

import numpy as np

from duckoutlier.expressions.nodes import Expression, log, where
from duckoutlier.methods.coarsening import coarsen_size, coarsen_size_upward
from duckoutlier.methods.outliers.arrays import SortedValues
from duckoutlier.numerics import Array
from duckoutlier.numerics.distributions import compute_normal_quantile

# The fractions of one side's residuals that lie beyond the inner and the outer quantile.
INNER_TAIL_FRACTION = 0.3
OUTER_TAIL_FRACTION = 0.005
# In a small sample, the outer quantile moves inward to leave this many residuals beyond it.
MIN_OUTER_RESIDUAL_COUNT = 8
# The floor of the inner quantile, as a fraction of the floor of the outer one.
MIN_INNER_QUANTILE_FRACTION = 0.39
# A side's outer quantile is at least this fraction of the other side's.
MIN_SIDE_RATIO = 0.2

# A tail's shape is 1 / degrees of freedom. It is this multiple of the amount by which Hill's slope
# between the two quantiles exceeds that of a normal distribution.
SHAPE_PER_EXCESS_SLOPE = 1.8
# Each side's shape moves by this fraction towards the mean shape of both sides.
POOLING_FRACTION = 0.3
# From 100 degrees of freedom to slightly under 4. Heavier estimates are caused by outliers.
MIN_SHAPE = 0.01
MAX_SHAPE = 0.27
# A small sample cannot show that a tail is light, so this over sqrt(count) is added to the shape.
SMALL_SAMPLE_SHAPE_MARGIN = 1.6

# A screening fit with this outer fraction finds the outliers that the final fit excludes.
SCREENING_TAIL_FRACTION = 0.08
# They are the residuals whose -log10(p) exceeds log10(count), the expected maximum, by this margin.
SCREENING_MARGIN = 2.0
# A cluster of up to this fraction of the residuals is excluded too, if a density gap separates it.
# A smoothly decaying tail has no such gap.
MAX_CLUSTER_FRACTION = 0.025
# The minimum log ratio of the residuals on the two sides of the gap. Small clusters have wider gaps
# by chance, so CHANCE_LOG_GAP over sqrt(cluster size) is added.
MIN_LOG_GAP = 0.3
CHANCE_LOG_GAP = 0.8
# Such a cluster lies more than this many standard deviations from zero.
MIN_CLUSTER_Z_SCORE = 4.5
# A heavier tail would not have ended before the gap.
MAX_SHAPE_BEFORE_GAP = 0.1
_CANDIDATE_CLUSTER_SIZES = np.unique(np.round(3 * 1.2 ** np.arange(39)))

# With this curvature, no residual gets a significant score.
DISABLED_CURVATURE = 1e-40
# The score is discontinuous at zero. Residuals up to this use the negative side, so that rounding
# errors do not choose the side of an imputed cell.
ZERO_TOLERANCE = 1e-6


class TailDistribution(NamedTuple):
    """-log10(p) = base + power * ln(1 + curvature * residual^2).

    Each field has shape (group, column, side), with the negative side first.
    """

    base: Array
    power: Array
    curvature: Array

    def compute_neg_log_p(self, residuals: Expression) -> Expression:
        """Return the -log10(p) of each column's residual."""
        is_positive = residuals > ZERO_TOLERANCE
        base, power, curvature = (
            where(is_positive, field[..., 1], field[..., 0]) for field in self
        )
        return log(residuals * residuals * curvature + 1.0) * power + base

    def compute_limits(self, neg_log_p: Array) -> Array:
        """Return the magnitude of a residual that scores `neg_log_p`, as (group, column, side)."""
        exponent = np.maximum(neg_log_p - self.base, 0) / self.power
        return np.sqrt(np.expm1(exponent) / self.curvature)

    def is_within_limits(self, residuals: Expression, neg_log_p: Array) -> Expression:
        """Return whether each residual scores at most `neg_log_p`, which has shape (group,). This
        is cheaper than computing the scores."""
        limits = self.compute_limits(neg_log_p[:, None, None])
        return residuals.between(-limits[..., 0], limits[..., 1])

    def disable_upper_tail(self, column_mask: Array) -> "TailDistribution":
        """Return a copy in which no positive residual of the masked columns is significant."""
        is_disabled = column_mask[..., None] & np.array([False, True])
        return self._replace(curvature=np.where(is_disabled, DISABLED_CURVATURE, self.curvature))

    def widen_to_cover(self, residuals: Array, neg_log_p: float) -> "TailDistribution":
        """Return a copy that is widened until none of the `residuals`, of shape (group, column,
        row), scores above `neg_log_p`."""
        extremes = np.stack([residuals.min(2, initial=0), residuals.max(2, initial=0)], 2)
        magnitudes = coarsen_size_upward(np.abs(extremes))
        exponent = np.maximum(neg_log_p - self.base, self.power / 100) / self.power
        max_curvature = np.expm1(exponent) / magnitudes**2
        return self._replace(curvature=np.minimum(self.curvature, max_curvature))


def fit_tail(
    residuals: Array,
    is_valid: Array,
    min_outer_quantile: Array,
    may_be_clustered: Array | bool = False,
    max_cluster_fraction: float = MAX_CLUSTER_FRACTION,
) -> TailDistribution:
    """Fit both tails of each column, excluding the outliers that a screening fit finds.

    Args:
        residuals: (group, column, row), with a center of about 0 and a scale of about 1.
        is_valid: (group, column, row): the residuals to fit on.
        min_outer_quantile: (group, column): a floor for columns with few distinct values.
        may_be_clustered: (group, column, row): a cluster beyond a density gap is excluded too, if
            most of its residuals are in this mask. Valid data have such clusters as well.
        max_cluster_fraction: The largest fraction of the residuals that such a cluster may have.
    """
    sorted_residuals = SortedValues(residuals, is_valid)
    side_counts = np.stack([(residuals < 0) & is_valid, (residuals > 0) & is_valid], 2).sum(3)
    screening_tail = _fit_through_quantiles(
        sorted_residuals,
        side_counts,
        np.zeros_like(side_counts),
        min_outer_quantile,
        SCREENING_TAIL_FRACTION,
    )
    expected_max_score = np.log10(np.maximum(sorted_residuals.count, 1))[..., None]
    limits = screening_tail.compute_limits(expected_max_score + SCREENING_MARGIN)
    max_shape = np.full(limits.shape, MAX_SHAPE)
    for side, sign in enumerate((-1, 1)):
        gap = _find_density_gap(sorted_residuals, sign, max_cluster_fraction)
        groups, columns = has_gap = np.nonzero(gap < limits[..., side])
        in_cluster = is_valid[has_gap] & (sign * residuals[has_gap] > gap[has_gap][:, None])
        is_allowed = np.broadcast_to(may_be_clustered, residuals.shape)[has_gap]
        is_excluded = 2 * (in_cluster & is_allowed).sum(1) > in_cluster.sum(1)
        excluded = groups[is_excluded], columns[is_excluded]
        limits[..., side][excluded] = gap[excluded]
        max_shape[..., side][excluded] = MAX_SHAPE_BEFORE_GAP
    is_beyond = np.stack([residuals < -limits[..., :1], residuals > limits[..., 1:]], 2)
    outlier_counts = (is_beyond & is_valid[:, :, None]).sum(3)
    return _fit_through_quantiles(
        sorted_residuals,
        side_counts,
        outlier_counts,
        min_outer_quantile,
        OUTER_TAIL_FRACTION,
        max_shape,
    )


def _find_density_gap(sorted_residuals: SortedValues, sign: int, max_fraction: float) -> Array:
    """Return the magnitude that separates a cluster of residuals with this `sign` from the rest,
    or infinity."""
    count = sorted_residuals.count[..., None]
    is_size_possible = max_fraction * count.max() >= _CANDIDATE_CLUSTER_SIZES
    sizes = _CANDIDATE_CLUSTER_SIZES[None, None, : max(is_size_possible.sum(), 1)]

    def get_largest(descending_ranks: Array) -> Array:
        ranks = count - 1 - descending_ranks if sign > 0 else descending_ranks
        return np.maximum(sign * sorted_residuals.take_ranks(ranks), 1)

    # On each side, a quarter of the cluster's size may lie inside the gap.
    inner_edge = get_largest(sizes + sizes // 4)
    outer_edge = get_largest(sizes - 1 - sizes // 4)
    is_gap = np.log(outer_edge / inner_edge) > MIN_LOG_GAP + CHANCE_LOG_GAP / np.sqrt(sizes)
    is_gap &= (outer_edge > MIN_CLUSTER_Z_SCORE) & (sizes <= max_fraction * count)
    # A single repeated value is a level or a sentinel, which other rules handle.
    is_gap &= get_largest(sizes // 4) > outer_edge
    return np.where(is_gap, np.sqrt(inner_edge * outer_edge), np.inf).min(2)


def _fit_through_quantiles(
    sorted_residuals: SortedValues,
    side_counts: Array,
    excluded_counts: Array,
    min_outer_quantile: Array,
    min_outer_fraction: float,
    max_shape: Array | float = MAX_SHAPE,
) -> TailDistribution:
    """Fit a t tail through each side's outer quantile, with a shape from its ratio to the inner.

    Args:
        sorted_residuals: The residuals of both sides.
        side_counts: (group, column, side): the number of residuals on each side.
        excluded_counts: (group, column, side): how many of the outermost residuals to ignore.
        min_outer_quantile: (group, column): a floor on the outer quantile.
        min_outer_fraction: The fraction of a side beyond the outer quantile, in a large sample.
        max_shape: (group, column, side): a bound on the estimated shape.
    """
    counts = np.maximum(side_counts - excluded_counts, 1)
    total_count = np.maximum(sorted_residuals.count, 1)[..., None]

    def compute_magnitude(tail_fraction: Array) -> Array:
        depths = excluded_counts + np.floor(tail_fraction * counts)
        ranks = np.stack([depths[..., 0], sorted_residuals.count - 1 - depths[..., 1]], 2)
        return coarsen_size(np.abs(sorted_residuals.take_ranks(ranks)))

    outer_fraction = np.clip(
        MIN_OUTER_RESIDUAL_COUNT / counts, min_outer_fraction, INNER_TAIL_FRACTION / 2
    )
    inner_fraction = np.full(counts.shape, INNER_TAIL_FRACTION)
    min_outer = min_outer_quantile[..., None]
    raw_outer, raw_inner = compute_magnitude(outer_fraction), compute_magnitude(inner_fraction)
    outer = np.maximum(raw_outer, min_outer)
    outer = np.maximum(outer, outer[..., ::-1] * MIN_SIDE_RATIO)
    normal_outer = -compute_normal_quantile(outer_fraction / 2)
    normal_inner = -compute_normal_quantile(inner_fraction / 2)
    # Raising the outer quantile to its floor must not make the tail seem heavier than it is.
    inner = raw_inner * np.where(raw_outer > 0, outer / raw_outer, 0)
    inner = np.maximum(inner, MIN_INNER_QUANTILE_FRACTION * min_outer)

    excess_log_ratio = np.log(outer / inner * normal_inner / normal_outer)
    excess_slope = excess_log_ratio / np.log(inner_fraction / outer_fraction)
    side_slope = np.maximum(excess_slope, 0)
    pooled_slope = np.maximum(excess_slope.mean(2, keepdims=True), 0)
    shape = SHAPE_PER_EXCESS_SLOPE * (side_slope + POOLING_FRACTION * (pooled_slope - side_slope))
    shape = np.minimum(shape, max_shape) + SMALL_SAMPLE_SHAPE_MARGIN / np.sqrt(total_count)
    degrees_of_freedom = 1 / np.clip(shape, MIN_SHAPE, 1)

    # Wallace's (1959) approximation: with v degrees of freedom, the normal z that has the same
    # p-value as t satisfies z^2 = (v - 1/2) ln(1 + t^2 / v).
    outer_log_term = normal_outer**2 / (degrees_of_freedom - 0.5)
    power = degrees_of_freedom / 2 / np.log(10)
    return TailDistribution(
        base=-np.log10(outer_fraction) - power * outer_log_term,
        power=power,
        curvature=np.expm1(outer_log_term) / outer**2,
    )
