"""Choose the linear or logarithmic transform that makes the trend and the season additive."""

from typing import NamedTuple

import numpy as np

from duckoutlier.methods.series.segments import Segments
from duckoutlier.numerics import TINY, Array

# Values are clipped at this multiple of the magnitude, so that single precision cannot overflow.
MAX_NORMALIZED_VALUE = 1e6
# The resolution is estimated from the differences if there are at least this many nonzero ones,
# and they make up at least this fraction of the points.
MIN_CHANGE_COUNT = 5
MIN_CHANGE_FRACTION = 0.02
# A series lies on a grid if at most this fraction of its differences are off the grid.
MAX_OFF_GRID_FRACTION = 0.02
# The offset of the logarithm is this fraction of a low quantile. It is larger if that quantile is
# far below the moving level, since the logarithm would amplify the noise in such dips.
OFFSET_FRACTION = 0.1
# If that quantile is 0, the offset is this fraction of the magnitude.
OFFSET_WITH_ZEROS = 0.5
# The window of the moving mean that estimates the level.
LEVEL_WINDOW_POINTS = 28
# Added to the variance of the log level. A level that varies less says little about the elasticity.
ELASTICITY_RIDGE = 0.002


class SeriesTransform(NamedTuple):
    """The transform of each series. The arrays have shape (series,).

    The methods, and the fields `resolution`, `center` and `offset`, use normalized values: those
    of the series divided by `magnitude`.
    """

    magnitude: Array
    """The typical absolute value of the series."""
    is_amount: Array
    """Whether the values are non-negative, with few exceptions."""
    is_fraction: Array
    """Whether the values are known to be fractions, or lie in [0, 1] and are mostly 0."""
    resolution: Array
    """The step between possible values, or the typical change of a series that is mostly 0."""
    center: Array
    """The median, which the transform maps to 0."""
    offset: Array
    """Added before the logarithm is taken, or before the linear scaling."""
    is_logarithmic: Array

    def select_series(self, series_ids: Array) -> "SeriesTransform":
        """Return the transforms of the series at `series_ids`."""
        return SeriesTransform(*(field[series_ids] for field in self))

    def transform_values(self, series: Segments, values: Array) -> Array:
        """Return log(r) or r - 1 in single precision, for r = (x + offset) / (center + offset)."""
        center, offset = series.to_points(self.center), series.to_points(self.offset)
        linear = (values - center) / (center + offset)
        linear_at_zero = -center / (center + offset)
        logarithmic = np.log1p(np.maximum(linear, linear_at_zero).astype(np.float32))
        return np.where(
            series.to_points(self.is_logarithmic), logarithmic, linear.astype(np.float32)
        )

    def transform_original_values(self, series: Segments, values: Array) -> Array:
        """Normalize `values`, which are in the original units, and transform them."""
        normalized = normalize_values(values, series.to_points(self.magnitude))
        return self.transform_values(series, normalized)

    def invert_values(self, series: Segments, transformed: Array) -> Array:
        """Invert `transform_values`. An amount is clipped at 0."""
        exponentiated = np.expm1(np.minimum(transformed, np.log(MAX_NORMALIZED_VALUE)))
        linear = np.where(series.to_points(self.is_logarithmic), exponentiated, transformed)
        values = series.to_points(self.center) + linear * series.to_points(
            self.center + self.offset
        )
        return np.maximum(values, series.to_points(np.where(self.is_amount, 0, -np.inf)))


def normalize_values(values: Array, magnitude: Array) -> Array:
    """Divide `values` by `magnitude`, and clip them at `MAX_NORMALIZED_VALUE`."""
    with np.errstate(over="ignore"):
        return np.clip(values / magnitude, -MAX_NORMALIZED_VALUE, MAX_NORMALIZED_VALUE)


def choose_transform(series: Segments, values: Array, is_known_fraction: Array) -> SeriesTransform:
    """Return the transform of each series.

    Args:
        values: In the original units, (point,).
        is_known_fraction: Whether the caller knows that the values are fractions, (series,).
    """
    min_value, q03, q10, median, q90, max_value = series.compute_quantiles(
        values, 0, 0.03, 0.1, 0.5, 0.9, 1
    )
    magnitude = np.maximum(np.abs(q10), np.abs(q90))
    magnitude = np.where(magnitude > 0, magnitude, np.maximum(np.abs(min_value), np.abs(max_value)))
    magnitude = np.where(magnitude > TINY, magnitude, 1)
    is_integer = series.compute_sums(values != np.rint(values)) == 0
    is_amount = q03 >= 0
    is_mostly_zero = median == 0
    is_fraction = (min_value >= 0) & (max_value <= 1) & is_mostly_zero & ~is_integer
    is_fraction |= is_known_fraction

    values = normalize_values(values, series.to_points(magnitude))
    default_resolution = np.where(is_integer, 1 / magnitude, 0)
    resolution = _estimate_resolution(series, values, default_resolution, is_mostly_zero)
    resolution = np.where(is_fraction, 0, resolution)

    center = median / magnitude
    window_sizes = np.minimum(LEVEL_WINDOW_POINTS, series.sizes // 3)
    (low_level,) = series.compute_quantiles(
        series.compute_moving_mean(values.clip(0, 1), window_sizes), 0.03
    )
    low_quantile = np.where(q03 > 0, q03, q10) / magnitude
    offset = np.maximum(OFFSET_FRACTION * low_quantile, low_level - 2 * q10 / magnitude)
    offset = offset.clip(1 / MAX_NORMALIZED_VALUE)
    offset = np.where(q10 > 0, offset, OFFSET_WITH_ZEROS) + resolution
    # For other series than amounts, center + offset is 1, so the transform only centers them.
    offset = np.where(is_amount, offset, 1 - center)

    transform = SeriesTransform(
        magnitude, is_amount, is_fraction, resolution, center, offset, is_logarithmic=is_amount
    )
    is_multiplicative = _has_multiplicative_noise(series, transform, values, window_sizes)
    return transform._replace(is_logarithmic=is_amount & is_multiplicative)


def _estimate_resolution(
    series: Segments, values: Array, default_resolution: Array, is_mostly_zero: Array
) -> Array:
    """Return the spacing of the grid on which each series lies, or 0 if it lies on none.

    A series that rarely changes gets `default_resolution`. Any other that is mostly 0 gets its
    median nonzero change.
    """
    changes = np.abs(series.compute_differences(values))
    has_changed = changes > 1e-12
    changes[~has_changed] = np.nan
    min_count = np.maximum(MIN_CHANGE_COUNT, MIN_CHANGE_FRACTION * series.sizes)
    changes_often = series.compute_sums(has_changed) >= min_count
    min_change = np.fmin.reduceat(changes, series.starts)
    steps = changes / series.to_points(min_change)
    is_on_grid = (
        series.compute_means(np.abs(steps - np.rint(steps)) > 1e-3) <= MAX_OFF_GRID_FRACTION
    )
    resolution = np.where(changes_often, np.where(is_on_grid, min_change, 0), default_resolution)
    if is_mostly_zero.any():
        (median_change,) = series.compute_quantiles(changes, 0.5)
        resolution = np.where(changes_often & is_mostly_zero, median_change, resolution)
    return resolution


def _has_multiplicative_noise(
    series: Segments, log_transform: SeriesTransform, values: Array, window_sizes: Array
) -> Array:
    """Return whether the changes are closer to a fixed fraction of the level than to a constant."""
    logarithms = log_transform.transform_values(series, values)
    changes = np.abs(series.compute_differences(logarithms))
    changes = np.minimum(changes, series.compute_high_quantile(changes))
    log_level = series.compute_moving_mean(logarithms, window_sizes)
    log_level -= series.to_points(series.compute_means(log_level))
    # The elasticity of the log changes is 0 for multiplicative noise, and -1 for additive noise.
    return estimate_elasticity(series, changes, log_level) > -0.5


def estimate_elasticity(series: Segments, absolute_errors: Array, log_level: Array) -> Array:
    """Return the exponent b of `absolute_errors` ∝ level^b for each series, shrunk towards 0.

    Args:
        log_level: The logarithm of each point's level, centered within its series.
    """
    variance = (
        series.compute_means(log_level * log_level) + ELASTICITY_RIDGE + 1 / series.sizes / 10
    )
    covariance = series.compute_means(absolute_errors * log_level)
    return covariance / (series.compute_means(absolute_errors) * variance + TINY)
