"""Screen a series in which up to a fifth of the points are gross errors.

The model estimates its noise from high quantiles, which tolerate only a few percent of errors. The
screen uses medians alone. Arrays have shape (point,), and hold transformed values.
"""

import numpy as np

from duckoutlier.methods.series.neighbors import MAX_RADIUS, Neighbors
from duckoutlier.methods.series.prediction import Prediction
from duckoutlier.methods.series.segments import MEDIAN_DEVIATION_TO_STD, Segments
from duckoutlier.numerics import Array

# A residual of more than this many robust standard deviations is a gross error.
GROSS_ERROR_STDS = 4.0
# Even at a fifth of the points, random errors seldom form a longer run.
MAX_ERROR_RUN_POINTS = 5
# The model needs no screen below this fraction, or this number, of gross errors.
MIN_ERROR_FRACTION = 0.025
MIN_ERROR_COUNT = 5
# A series is fitted again without its errors if the model has missed this fraction, and this
# number, of its points. Fewer are more often the series' own shocks than errors.
MIN_MASKED_FRACTION = 0.025
MIN_MASKED_COUNT = 3
# With more, the points are a second mode of the series.
MAX_ERROR_FRACTION = 0.35
# Errors lie apart from the noise, whereas a heavy tail thins out gradually. So the residuals
# beyond twice GROSS_ERROR_STDS must number at least this multiple of the nearer gross errors.
MIN_FAR_TO_NEAR_RATIO = 1.0
# Alternatively, the gross errors are this multiple of the other residuals beyond SHOULDER_STDS.
SHOULDER_STDS = 2.5
MIN_ERROR_TO_SHOULDER_RATIO = 3.0
# In a very steady series, a smaller relative change is no error, whatever its significance.
MIN_RELATIVE_ERROR = 0.1
# The season and the level are each estimated this often, without the errors found so far.
BACKFITTING_ROUND_COUNT = 3
# Tukey's far fences, in interquartile ranges beyond the quartiles.
FENCE_FACTOR = 3


def clip_extreme_values(series: Segments, values: Array) -> Array:
    """Clip `values` at far fences, so that huge errors decide neither transform nor season."""
    low, high = map(series.to_points, series.compute_quantiles(values, 0.25, 0.75))
    margin = FENCE_FACTOR * (high - low)
    return np.where(margin > 0, np.clip(values, low - margin, high + margin), values)


def find_gross_errors(series: Segments, residuals: Array, noise_floor: Array) -> Array:
    """Return whether each residual exceeds `GROSS_ERROR_STDS` robust standard deviations.

    A long run of such residuals is a level shift or an outage, which the model handles itself.
    """
    is_error = _standardize_residuals(series, residuals, noise_floor) > GROSS_ERROR_STDS
    runs = Segments.from_labels(series.segment_ids, np.sign(residuals) * is_error)
    return is_error & runs.to_points(runs.sizes <= MAX_ERROR_RUN_POINTS)


def _standardize_residuals(series: Segments, residuals: Array, noise_floor: Array) -> Array:
    errors = np.abs(residuals)
    (median_error,) = series.compute_quantiles(errors, 0.5)
    std = MEDIAN_DEVIATION_TO_STD * series.to_points(median_error)
    return errors / (std + noise_floor / GROSS_ERROR_STDS)


def has_many_errors(series: Segments, is_error: Array) -> Array:
    """Return, for each series, whether it has more errors than the model tolerates."""
    error_count = series.compute_sums(is_error)
    return error_count >= np.maximum(MIN_ERROR_COUNT, MIN_ERROR_FRACTION * series.sizes)


def has_masked_errors(
    series: Segments, is_error: Array, is_flagged: Array, prediction: Prediction
) -> Array:
    """Return, for each series, whether the errors have widened its band enough to hide some.

    Errors in one phase of consecutive cycles do not count, since the season may have changed.
    """
    repeats = prediction.seasons.neighbors.compute_maxima(is_error, 1) > 0
    repeats &= series.to_points(prediction.seasons.cycle_length > 1)
    masked_count = series.compute_sums(is_error & ~is_flagged & ~repeats)
    return masked_count >= np.maximum(MIN_MASKED_COUNT, MIN_MASKED_FRACTION * series.sizes)


def is_contaminated(series: Segments, residuals: Array, noise_floor: Array) -> Array:
    """Return, for each series, whether it has many errors that lie apart from its noise."""
    standardized = _standardize_residuals(series, residuals, noise_floor)
    is_error = standardized > GROSS_ERROR_STDS
    is_far = standardized > 2 * GROSS_ERROR_STDS
    far_count, near_count = series.compute_sums(is_far), series.compute_sums(is_error & ~is_far)
    is_separated = far_count >= MIN_FAR_TO_NEAR_RATIO * near_count
    shoulder_count = series.compute_sums((standardized > SHOULDER_STDS) & ~is_error)
    is_separated |= far_count + near_count >= MIN_ERROR_TO_SHOULDER_RATIO * shoulder_count
    is_minority = series.compute_means(is_error) <= MAX_ERROR_FRACTION
    return has_many_errors(series, is_error) & is_separated & is_minority


def predict_by_wide_medians(
    series: Segments, values: Array, prediction: Prediction, noise_floor: Array
) -> Array:
    """Return season + level from medians of so many points that errors are rarely the majority.

    Args:
        prediction: Gives the phases of the season, a first estimate of it, and calendar effects.
        noise_floor: For each point, the size of a residual that is negligible.
    """
    adjacent, same_phase = Neighbors(series), prediction.seasons.neighbors
    has_season = series.to_points(prediction.seasons.cycle_length > 1)
    values = values - prediction.calendar_effect
    season = prediction.median_season
    cleaned = values
    for _ in range(BACKFITTING_ROUND_COUNT):
        # This median includes the point itself, and therefore follows a level shift exactly.
        level = np.clip(cleaned - season, *adjacent.compute_medians(cleaned - season, MAX_RADIUS))
        season = np.mean(same_phase.compute_medians(values - level, MAX_RADIUS), axis=0)
        season *= has_season
        is_error = find_gross_errors(series, values - level - season, noise_floor)
        cleaned = np.where(is_error, level + season, values)
    return level + season + prediction.calendar_effect
