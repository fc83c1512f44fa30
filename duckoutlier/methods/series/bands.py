"""The tolerance band around each point's expected value. A point outside its band is flagged.

The half-width of the band is a cutoff times the local standard deviation of the residuals. Values
are in units of `SeriesTransform.magnitude`, and arrays have shape (point,).
"""

from typing import NamedTuple

import numpy as np

from duckoutlier.methods.series.prediction import Prediction
from duckoutlier.methods.series.segments import Segments
from duckoutlier.methods.series.transforms import SeriesTransform, estimate_elasticity
from duckoutlier.numerics import Array

BASE_CUTOFF = 3.8
"""In standard deviations, for a long series with normal noise."""
# A standard deviation from n points is uncertain, so the cutoff is multiplied by 1 + this / n.
SMALL_SAMPLE_INFLATION = 8.0
# A series has low noise if its noise is below this fraction of its level. Legitimate events such
# as holidays then lie many standard deviations out. Its cutoff grows by LOW_NOISE_INFLATION, and
# by up to HEAVY_TAIL_INFLATION more as its tails become heavier than normal.
LOW_NOISE_FRACTION = 0.04
LOW_NOISE_INFLATION = 0.35
HEAVY_TAIL_INFLATION = 1.4
# The ratio of the 95% quantile to the median of the absolute residuals, for each kind of tail.
NORMAL_TAIL_RATIO = 2.9
HEAVY_TAIL_RATIO = 3.6
# The cutoff of each side is at least TAIL_FACTOR times that side's residual quantile at
# TAIL_LEVEL, if at least MIN_TAIL_POINTS lie beyond that quantile.
TAIL_LEVEL = 0.97
TAIL_FACTOR = 2.0
MIN_TAIL_POINTS = 5
# Absolute residuals are winsorized at this multiple of their 90% quantile.
WINSORIZING_FACTOR = 2.0
# The standard deviation is a weighted mean of its estimates from a moving window and from the
# whole series.
LOCAL_WINDOW_POINTS = 31
GLOBAL_WEIGHT = 0.4
# Each phase of the season has its own standard deviation, which is shrunk towards that of the
# series with the weight of this many points.
PHASE_PRIOR_POINTS = 20
# Counts are assumed to have at least Poisson noise, up to this multiple of the observed noise.
MAX_POISSON_RATIO = 1.2
# A band extends at least this many steps of the series' resolution to each side.
MIN_BAND_STEPS = 1.5
# A nearly constant series may change by CONSTANT_TOLERANCE of its value. For such a series, the
# allowance of MIN_BAND_STEPS is limited to MAX_STEP_FRACTION of its value.
CONSTANT_TOLERANCE = 0.01
MAX_STEP_FRACTION = 0.25
# In single precision, no series is more accurate than this fraction of its magnitude.
RELATIVE_PRECISION = 1e-5
# The ratio of the standard deviation to the mean absolute deviation, for normal data.
MEAN_DEVIATION_TO_STD = (np.pi / 2) ** 0.5
# The Anscombe transform, 2 sqrt(x + 3/8), gives Poisson counts a variance of about 1.
ANSCOMBE_OFFSET = 3 / 8


class Band(NamedTuple):
    """The interval of unflagged values for each point."""

    expected: Array
    lower_width: Array
    """The distance from the expected value down to the lower end."""
    upper_width: Array
    """The distance from the expected value up to the upper end."""
    cutoff: Array
    """The score of a value at either end."""

    def contains_values(self, values: Array) -> Array:
        return (self.expected - self.lower_width <= values) & (
            values <= self.expected + self.upper_width
        )

    def widen_to(self, min_width: Array) -> "Band":
        """Return the band with at least `min_width` on each side. A NaN in it has no effect."""
        return self._replace(
            lower_width=np.fmax(self.lower_width, min_width),
            upper_width=np.fmax(self.upper_width, min_width),
        )


def compute_noise_floor(series: Segments, transform: SeriesTransform, values: Array) -> Array:
    """Return the negligible change of each transformed value. `values` are in original units."""
    min_width = series.to_points(MIN_BAND_STEPS * transform.resolution * transform.magnitude)
    raised = transform.transform_original_values(series, values + min_width)
    return raised - transform.transform_original_values(series, values) + RELATIVE_PRECISION


def compute_band(
    series: Segments,
    transform: SeriesTransform,
    prediction: Prediction,
    values: Array,
    two_sided: Array,
    forecast: Array,
) -> Band:
    """Return the band of each point.

    Amounts are compared after the Anscombe transform, which stabilizes the variance of counts and
    sums. The band is transformed back, and is therefore asymmetric.

    Args:
        two_sided: `prediction.two_sided`, converted back to the units of `values`.
        forecast: `prediction.forecast`, converted likewise.
    """
    is_amount = series.to_points(transform.is_amount)
    resolution = series.to_points(transform.resolution)
    anscombe_offset = ANSCOMBE_OFFSET * resolution + RELATIVE_PRECISION
    stabilized_values, stabilized_two_sided, stabilized_forecast = (
        np.where(is_amount, 2 * np.sqrt(np.maximum(array, 0) + anscombe_offset), array)
        for array in (values, two_sided, forecast)
    )
    residuals = (stabilized_values - stabilized_two_sided).astype(np.float32)
    forecast_errors = (stabilized_values - stabilized_forecast).astype(np.float32)
    in_outage = prediction.in_outage
    if in_outage.any():
        # The errors during an outage must not widen the band that is to flag it.
        for errors in (residuals, forecast_errors):
            (median_error,) = series.compute_quantiles(
                np.where(in_outage, np.nan, np.abs(errors)), 0.5
            )
            errors[in_outage] = series.to_points(median_error)[in_outage]
    center = np.where(prediction.is_one_sided, stabilized_forecast, stabilized_two_sided)
    expected = np.where(prediction.is_one_sided, forecast, two_sided)

    level = np.where(is_amount, expected + series.to_points(transform.offset), 1)
    log_level = np.log(level.astype(np.float32))
    log_level -= series.to_points(series.compute_means(log_level))
    std = _estimate_residual_std(series, residuals, log_level, prediction.seasons.labels)
    poisson_std = (np.sqrt(resolution) * is_amount).astype(np.float32)
    is_rare_count = expected < resolution / 2
    min_std = np.where(is_rare_count, poisson_std, np.minimum(poisson_std, MAX_POISSON_RATIO * std))
    std = np.maximum(std, min_std)

    relative_noise = np.where(is_amount, 2 * std / np.maximum(center, RELATIVE_PRECISION), np.inf)
    cutoff, lower_cutoff, upper_cutoff = _compute_cutoffs(series, residuals / std, relative_noise)

    # A forecast is less accurate than a two-sided prediction, so it gets a wider band.
    mean_forecast_error = series.compute_means(
        _winsorize_errors(series, np.abs(forecast_errors) / std)
    )
    mean_residual = series.compute_means(_winsorize_errors(series, np.abs(residuals) / std))
    forecast_inflation = np.maximum(mean_forecast_error / mean_residual, 1)
    std *= np.where(prediction.is_one_sided, series.to_points(forecast_inflation), 1)

    # The inverse of the Anscombe transform is y² / 4. A negative lower end keeps its sign.
    lower_width, upper_width = lower_cutoff * std, upper_cutoff * std
    lower_end = center - lower_width
    lower_width = np.where(is_amount, (center**2 - lower_end * np.abs(lower_end)) / 4, lower_width)
    upper_width = np.where(is_amount, upper_width * (2 * center + upper_width) / 4, upper_width)
    band = Band(expected, lower_width, upper_width, cutoff)
    return band.widen_to(_compute_min_width(series, values, residuals, expected, resolution))


def _compute_min_width(
    series: Segments, values: Array, residuals: Array, expected: Array, resolution: Array
) -> Array:
    """Return the half-width that a band has even if the series has no noise."""
    is_mostly_unchanged = series.compute_means(series.compute_differences(values) == 0) > 0.5
    is_mostly_exact = series.compute_means(np.abs(residuals) < RELATIVE_PRECISION) > 0.5
    is_constant = series.to_points(is_mostly_unchanged | is_mostly_exact)
    magnitude = np.abs(expected)
    step_width = MIN_BAND_STEPS * resolution
    step_width = np.where(
        is_constant, np.minimum(step_width, MAX_STEP_FRACTION * magnitude), step_width
    )
    return np.maximum(CONSTANT_TOLERANCE * is_constant * magnitude, step_width) + RELATIVE_PRECISION


def _compute_cutoffs(
    series: Segments, standardized: Array, relative_noise: Array
) -> tuple[Array, Array, Array]:
    """Return the cutoff, and the lower and upper cutoffs after adjustment to the observed tails.

    Args:
        standardized: The residuals, in standard deviations.
        relative_noise: The standard deviation as a fraction of the level, or infinity for a series
            that is not an amount.
    """
    lower_tail, upper_tail = series.compute_quantiles(standardized, 1 - TAIL_LEVEL, TAIL_LEVEL)
    median, high_quantile = series.compute_quantiles(np.abs(standardized), 0.5, 0.95)
    is_long = series.sizes * (1 - TAIL_LEVEL) >= MIN_TAIL_POINTS
    tail_ratio = high_quantile / (median + RELATIVE_PRECISION)
    tail_weight = np.interp(tail_ratio, [NORMAL_TAIL_RATIO, HEAVY_TAIL_RATIO], [0, 1]) * is_long
    max_inflation = series.to_points(LOW_NOISE_INFLATION + HEAVY_TAIL_INFLATION * tail_weight)
    inflation = max_inflation / (1 + (relative_noise / LOW_NOISE_FRACTION) ** 2)
    cutoff = (
        BASE_CUTOFF * (1 + inflation) * series.to_points(1 + SMALL_SAMPLE_INFLATION / series.sizes)
    )
    lower_cutoff = np.maximum(cutoff, series.to_points(TAIL_FACTOR * -lower_tail * is_long))
    upper_cutoff = np.maximum(cutoff, series.to_points(TAIL_FACTOR * upper_tail * is_long))
    return cutoff, lower_cutoff, upper_cutoff


def _winsorize_errors(series: Segments, absolute_errors: Array) -> Array:
    """Cap `absolute_errors`, and make them positive so that their mean can be a denominator."""
    limit = WINSORIZING_FACTOR * series.compute_high_quantile(absolute_errors)
    return np.minimum(absolute_errors, limit) + RELATIVE_PRECISION**2


def _estimate_residual_std(
    series: Segments, residuals: Array, log_level: Array, phases: Array
) -> Array:
    """Return the standard deviation of each residual, by level, by phase and over time.

    Args:
        log_level: The logarithm of each point's level, centered within its series.
        phases: The phase of each point in its season.
    """
    # The noise is modeled as a power of the level. The prior exponent of 0.5 means that the
    # untransformed noise is proportional to the level. The bounds allow for noise that is
    # constant, and for noise that grows slightly faster than the level.
    errors = np.abs(residuals)
    errors_at_prior = _winsorize_errors(series, errors / np.exp(log_level / 2))
    exponent = (0.5 + estimate_elasticity(series, errors_at_prior, log_level)).clip(-0.5, 0.75)
    level_factor = np.exp(log_level * series.to_points(exponent.astype(np.float32)))
    errors = _winsorize_errors(series, errors / level_factor)
    global_error = series.to_points(series.compute_means(errors))

    # Each pair of a series and a phase has one key. A point is left out of its own phase's mean.
    phase_counts = np.maximum.reduceat(phases, series.starts) + 1
    keys = series.to_points(np.cumsum(phase_counts) - phase_counts) + phases
    relative_errors = errors / global_error
    other_sum = np.bincount(keys, relative_errors)[keys] - relative_errors
    other_count = np.bincount(keys)[keys] - 1
    phase_factor = (other_sum + PHASE_PRIOR_POINTS) / (other_count + PHASE_PRIOR_POINTS)
    phase_factor = phase_factor.astype(np.float32)

    window_sizes = np.full_like(series.sizes, LOCAL_WINDOW_POINTS)
    local_error = series.compute_moving_mean(errors / phase_factor, window_sizes)
    mean_error = GLOBAL_WEIGHT * global_error + (1 - GLOBAL_WEIGHT) * local_error
    return MEAN_DEVIATION_TO_STD * level_factor * phase_factor * mean_error
