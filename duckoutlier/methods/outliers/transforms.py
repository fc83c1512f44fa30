"""Each column's two transforms: robust standardization, and a logarithm on top of it.

On both scales, the median is 0 and the robust standard deviation is about 1.
"""

from typing import NamedTuple

import numpy as np

from duckoutlier.expressions.nodes import Expression, clip, exp, log, maximum, minimum, sign
from duckoutlier.methods.coarsening import coarsen_size, coarsen_size_upward
from duckoutlier.methods.outliers.arrays import (
    SortedValues,
    compute_weighted_mean,
    evaluate_on_array,
    select_fields,
)
from duckoutlier.numerics import Array, ensure_positive

# At this rate the transform is practically linear, and its formula is still defined.
MIN_RATE = 1e-6
# Standardized values are clipped at this magnitude, so that their squares cannot overflow.
MAX_STANDARDIZED_VALUE = 1e12
# A column's small value is this quantile of its positive values.
SMALL_VALUE_QUANTILE = 0.02
# A column is treated as nonnegative if at most this fraction of its values is negative, and has
# frequent zeros if more than this fraction is not positive.
MAX_NEGLIGIBLE_FRACTION = 0.01
# The shift in log(x + shift), as a fraction of the small value, without and with frequent zeros.
SHIFT_FRACTION = 0.05
SHIFT_FRACTION_WITH_ZEROS = 1.0
# If the small value is within this many resolutions of 0, the column holds counts, and is shifted
# by at least one resolution.
MAX_SMALL_COUNT = 3
# A mirrored logarithm makes a heavy tail seem lighter than it is, so its mean log-likelihood gets
# this penalty.
MIRRORED_LOG_PENALTY = 0.2
# The robust standard deviation is the range from this quantile to 1 minus it, divided by the same
# range of a standard normal distribution.
RANGE_QUANTILE = 0.05
NORMAL_RANGE = 3.29


class ColumnTransform(NamedTuple):
    """The standardization z = (x - origin) / unit, and the log transform
    gain * ln(1 + rate * z) / rate. All fields have shape (group, column)."""

    origin: Array
    unit: Array
    rate: Array
    is_mirrored: Array
    """Whether the log transform is odd: below the origin, it mirrors the curve above it."""
    lower_knot: Array
    upper_knot: Array
    """Beyond these values of z, where the logarithm would diverge, it continues linearly. At most
    one knot is in use, and an unused one has the magnitude `MAX_STANDARDIZED_VALUE`."""
    gain: Array

    @property
    def _knot_slope(self) -> Array:
        """The slope of the linear continuation, before it is multiplied by `gain`."""
        upper_knot = np.where(self.upper_knot < MAX_STANDARDIZED_VALUE, self.upper_knot, 0)
        knot = np.where(self.lower_knot > -MAX_STANDARDIZED_VALUE, self.lower_knot, upper_knot)
        return 1 / (1 + self.rate * knot)

    def _compute_side(self, values: Expression) -> Expression:
        """Return the sign of `values` in mirrored columns, and 1 in the others."""
        # In numpy, arithmetic on signs is several times as fast as a `where` that varies by row.
        return maximum(sign(values), np.where(self.is_mirrored, -1.0, 1.0))

    def standardize(self, x: Expression) -> Expression:
        """Convert `x` from the original units to the standardized scale."""
        return clip(
            (x - self.origin) * (1 / self.unit), -MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE
        )

    def apply_log(self, z: Expression) -> Expression:
        """Convert `z` from the standardized scale to the log scale."""
        side = self._compute_side(z)
        clipped = clip(z, self.lower_knot, self.upper_knot)
        curve = log(clipped * (side * self.rate) + 1.0) * side * (self.gain / self.rate)
        return curve + (z - clipped) * (self._knot_slope * self.gain)

    def invert_log(self, log_transformed: Expression) -> Expression:
        """Convert `log_transformed` back to the standardized scale."""
        lower_rate = np.where(self.is_mirrored, -self.rate, self.rate)
        lower = np.where(
            self.lower_knot > -MAX_STANDARDIZED_VALUE,
            np.log1p(lower_rate * self.lower_knot) / lower_rate,
            -np.inf,
        )
        upper = np.where(
            self.upper_knot < MAX_STANDARDIZED_VALUE,
            np.log1p(self.rate * self.upper_knot) / self.rate,
            np.inf,
        )
        y = log_transformed * (1 / self.gain)
        side = self._compute_side(y)
        clipped = clip(y, lower, upper)
        exponent = minimum(clipped * (side * self.rate), np.log(MAX_STANDARDIZED_VALUE))
        curve = (exp(exponent) - 1.0) * side * (1 / self.rate)
        return curve + (y - clipped) * (1 / self._knot_slope)

    def compute_log_jacobian(self, z: Array) -> Array:
        """Return the logarithm of the log transform's derivative at `z`, of shape (group, column,
        row). It makes likelihoods on the two scales comparable."""
        clipped = np.where(
            self.is_mirrored[..., None], np.abs(z), np.maximum(z, self.lower_knot[..., None])
        )
        return np.log(self.gain)[..., None] - np.log(1 + self.rate[..., None] * clipped)

    def keep_log_where(self, uses_log_scale: Array) -> "ColumnTransform":
        """Return a copy whose log transform is the identity where `uses_log_scale` is false."""
        ones = np.ones_like(self.unit)
        identity = self._replace(
            rate=MIN_RATE * ones,
            is_mirrored=ones > 0,
            lower_knot=-MAX_STANDARDIZED_VALUE * ones,
            upper_knot=MAX_STANDARDIZED_VALUE * ones,
            gain=ones,
        )
        return select_fields(uses_log_scale, self, identity)


class TransformedSample(NamedTuple):
    """A fitted transform, and the sample on both scales. A cell that is not valid is 0 on both."""

    transform: ColumnTransform
    standardized: Array
    log_transformed: Array
    mean_log_jacobian: Array
    """(group, column): the mean log Jacobian, less the penalty for a mirrored logarithm."""
    resolution: Array
    """(group, column): the median gap between distinct values, on the standardized scale."""

    def prefers_log_scale(self, is_valid: Array, margin: float = 0.0) -> Array:
        """Return whether each column's mean normal log-likelihood is higher on the log scale than
        on the standardized scale, by more than `margin`."""

        def compute_variance(z: Array) -> Array:
            return ensure_positive(
                compute_weighted_mean(
                    (z - compute_weighted_mean(z, is_valid)[..., None]) ** 2, is_valid
                )
            )

        variance_ratio = compute_variance(self.log_transformed) / compute_variance(
            self.standardized
        )
        return np.log(variance_ratio) / 2 + margin < self.mean_log_jacobian


def transform_columns(x: Array, is_valid: Array, sorted_cells: SortedValues) -> TransformedSample:
    """Fit each column's transform, and apply it to `x`. `sorted_cells` holds the valid cells."""
    resolution = sorted_cells.median_gap
    transform = _fit_transform(sorted_cells, resolution)
    standardized = evaluate_on_array(
        transform.standardize, np.where(is_valid, x, transform.origin[..., None])
    )
    mean_log_jacobian = compute_weighted_mean(
        transform.compute_log_jacobian(standardized), is_valid
    )
    return TransformedSample(
        transform=transform,
        standardized=standardized,
        log_transformed=evaluate_on_array(transform.apply_log, standardized),
        mean_log_jacobian=mean_log_jacobian - MIRRORED_LOG_PENALTY * transform.is_mirrored,
        resolution=resolution / transform.unit,
    )


def _fit_transform(sorted_cells: SortedValues, resolution: Array) -> ColumnTransform:
    """Fit a shifted logarithm to nonnegative columns, and a logarithm that is mirrored at the
    median to the others."""
    median = sorted_cells.get_storable_quantile(0.5)
    bounds = _find_range(sorted_cells, RANGE_QUANTILE)
    is_mostly_constant = bounds[..., 0] == bounds[..., 1]
    bounds = np.where(is_mostly_constant[..., None], _find_range(sorted_cells, 0), bounds)
    is_varying = bounds[..., 1] > bounds[..., 0]
    constant_unit = np.where(median == 0, 1, np.abs(median))
    unit = np.where(is_varying, (bounds[..., 1] - bounds[..., 0]) / NORMAL_RANGE, constant_unit)

    nonpositive_count = (sorted_cells.values <= 0).sum(2)
    positive_count = sorted_cells.count - nonpositive_count
    small_rank = nonpositive_count + SMALL_VALUE_QUANTILE * positive_count
    small_value = sorted_cells.take_ranks(small_rank[..., None])[..., 0]
    is_nonnegative = (sorted_cells.get_quantile(MAX_NEGLIGIBLE_FRACTION) >= 0) & (small_value > 0)

    has_frequent_zeros = nonpositive_count > MAX_NEGLIGIBLE_FRACTION * sorted_cells.count
    shift = small_value * np.where(has_frequent_zeros, SHIFT_FRACTION_WITH_ZEROS, SHIFT_FRACTION)
    # The shift grows, up to the small value, to cover a slightly negative minimum.
    shift = np.clip(-sorted_cells.get_quantile(0), shift, small_value)
    holds_counts = small_value <= MAX_SMALL_COUNT * resolution
    shift = np.where(holds_counts, np.maximum(shift, resolution), shift)
    shift = coarsen_size_upward(shift / unit) * unit

    rate = np.clip(unit / ensure_positive(median + shift), MIN_RATE, MAX_STANDARDIZED_VALUE)
    rate = np.where(is_nonnegative, rate, 1)
    # The knot is at x = 0, unless the logarithm's argument would be too close to 0 there.
    zero_knot = np.maximum(-median / unit, (MIN_RATE - 1) / rate)
    transform = ColumnTransform(
        origin=median,
        unit=unit,
        rate=rate,
        is_mirrored=~is_nonnegative,
        lower_knot=np.where(is_nonnegative, zero_knot, -MAX_STANDARDIZED_VALUE),
        upper_knot=np.full_like(unit, MAX_STANDARDIZED_VALUE),
        gain=np.ones_like(unit),
    )
    log_bounds = evaluate_on_array(
        lambda values: transform.apply_log(transform.standardize(values)), bounds
    )
    gain = coarsen_size(NORMAL_RANGE / ensure_positive(np.ptp(log_bounds, axis=2)))
    return transform._replace(gain=np.where(is_varying, gain, 1))


def _find_range(sorted_cells: SortedValues, level: float) -> Array:
    """Return the quantiles at `level` and 1 - `level`, as (group, column, 2).

    A model holds only their difference. That would reveal one of them if the other were a repeated
    value such as 0, so they are then masked.
    """
    levels = level, 1 - level
    exact = np.stack([sorted_cells.get_quantile(end_level) for end_level in levels], 2)
    masked = np.stack([sorted_cells.get_storable_quantile(end_level) for end_level in levels], 2)
    has_repeated_end = sorted_cells.is_repeated(level) | sorted_cells.is_repeated(1 - level)
    return np.where(has_repeated_end[..., None], masked, exact)
