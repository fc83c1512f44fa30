"""Predict each point from the other points of its series.

The model is additive: calendar effect + level shifts + linear trend + season + local level. Arrays
have shape (point,), and hold values after `SeriesTransform.transform_values`.
"""

from typing import NamedTuple

import numpy as np

from duckoutlier.methods.series import calendar_effects, level_shifts, seasons
from duckoutlier.methods.series.calendar import Calendar
from duckoutlier.methods.series.level_shifts import LevelShifts
from duckoutlier.methods.series.neighbors import Neighbors
from duckoutlier.methods.series.seasons import SUSPECT_FACTOR, SeasonAssignment
from duckoutlier.methods.series.segments import Segments
from duckoutlier.numerics import Array

# The local level is a weighted sum of the means of this many neighbors on each side.
LEVEL_WINDOW_SIZES = (6, 1, 2, 20)
# A ridge with the weight of this many points shrinks that sum towards the first window's mean,
# which therefore dominates in a short series.
RIDGE_POINTS = 6
# The weight of a cycle relative to the next nearer one, which lets a season change slowly.
CYCLE_DECAY = 0.75


class Prediction(NamedTuple):
    """The leave-one-out predictions, and the components from which they were computed."""

    two_sided: Array
    """The prediction from the points on both sides."""
    forecast: Array
    """The prediction from the earlier points, or for the first point from the later ones."""
    is_one_sided: Array
    """Whether only `forecast` applies: at the ends of a series, and where a shift starts."""
    in_outage: Array
    shifts: LevelShifts
    seasons: SeasonAssignment
    effect_index: Array
    """The index of the point's calendar effect in `REGULAR_EFFECTS`, or -1."""
    calendar_effect: Array
    median_season: Array
    """The seasonal component of the initial fit by medians."""
    median_residuals: Array
    """The residuals of that fit."""


def predict_values(
    calendar: Calendar, values: Array, noise_floor: Array, period: str | int | None
) -> Prediction:
    """Estimate the components with suspect points imputed, and predict every point.

    Args:
        noise_floor: For each point, the size of a residual that is negligible.
        period: The name of the season, its number of steps, or None to detect it.
    """
    series = calendar.series
    assignment, median_fit = seasons.select_seasons(calendar, values, period)
    calendar_effect, effect_index = calendar_effects.estimate_regular_effects(
        calendar, median_fit.compute_residuals(values), noise_floor
    )
    values = values - calendar_effect
    median_residuals = median_fit.compute_residuals(values)
    deseasonalized, is_suspect = seasons.replace_suspects(series, values, median_fit, noise_floor)
    all_shifts = level_shifts.detect_shifts(series, deseasonalized, noise_floor)
    lasting_shifts, deseasonalized, in_outage = level_shifts.remove_outages(
        calendar, all_shifts, deseasonalized
    )
    baseline = lasting_shifts.compute_offsets(series)
    baseline += _fit_linear_trend(calendar, deseasonalized - baseline)
    values = values - baseline
    imputed = deseasonalized + median_fit.season - baseline

    # The first predictions are more accurate than the median fit, and so revise which points are
    # imputed for the final predictions.
    two_sided, forecast = _predict_from_neighbors(series, imputed, assignment)
    values = np.where(in_outage, imputed, values)
    imputed = _impute_outliers(series, values, is_suspect, noise_floor, two_sided, forecast)
    two_sided, forecast = _predict_from_neighbors(series, imputed, assignment)

    is_one_sided = (series.count_before == 0) | (series.count_after == 0)
    is_one_sided[lasting_shifts.starts] = True
    # The first point of a shift is compared with the level before the shift.
    forecast[lasting_shifts.starts] -= lasting_shifts.sizes
    baseline += calendar_effect
    return Prediction(
        two_sided + baseline,
        forecast + baseline,
        is_one_sided,
        in_outage,
        lasting_shifts,
        assignment,
        effect_index,
        calendar_effect,
        median_fit.season,
        median_residuals,
    )


def _impute_outliers(
    series: Segments,
    values: Array,
    is_suspect: Array,
    noise_floor: Array,
    two_sided: Array,
    forecast: Array,
) -> Array:
    """Return `values` with each outlier replaced by its prediction. This modifies `two_sided`.

    Args:
        is_suspect: The outliers according to the median fit. That fit has larger errors, so it
            misses small outliers and includes some valid points.
    """
    errors = np.abs(values - two_sided)
    forecast_errors = np.abs(values - forecast)
    is_large = errors > SUSPECT_FACTOR * series.compute_high_quantile(errors) + noise_floor
    misses_forecast = (
        forecast_errors
        > SUSPECT_FACTOR * series.compute_high_quantile(forecast_errors) + noise_floor
    )

    # The ends of a series have only a forecast. An outlier also distorts the forecast of the next
    # point, so two consecutive misses count only if the median fit suspects one of the two points.
    first, last = series.starts, series.last_indices
    is_confirmed = is_suspect[last] | is_suspect[last - 1] | ~misses_forecast[last - 1]
    is_large[last] = misses_forecast[last] & is_confirmed
    is_large[first] = misses_forecast[first] & is_suspect[first]
    errors[last] = forecast_errors[last] * is_large[last]
    two_sided[last] = forecast[last]

    is_local_maximum = errors >= Neighbors(series).compute_maxima(errors * ~is_suspect, 1)
    return np.where(is_large & (is_suspect | is_local_maximum), two_sided, values)


def _fit_linear_trend(calendar: Calendar, values: Array) -> Array:
    """Return the centered least-squares trend, which extends the level over gaps and ends."""
    series = calendar.series
    elapsed_seconds = calendar.wall_seconds - series.to_points(calendar.wall_seconds[series.starts])
    time = (elapsed_seconds / series.to_points(calendar.span_seconds)).astype(np.float32)
    time -= series.to_points(series.compute_means(time))
    slope = series.compute_sums(time * values) / series.compute_sums(time * time)
    return time * series.to_points(slope)


def _predict_from_neighbors(
    series: Segments, values: Array, assignment: SeasonAssignment
) -> tuple[Array, Array]:
    """Return the two-sided prediction and the forecast, each as season + local level."""
    season = np.zeros_like(values)
    has_season = assignment.cycle_length > 1
    if has_season.any():
        detrended = values - series.compute_moving_mean(values, assignment.cycle_length)
        season = assignment.neighbors.compute_weighted_means(detrended, CYCLE_DECAY)
        season *= series.to_points(has_season)
    deseasonalized = values - season
    side_means = series.compute_side_means(deseasonalized, LEVEL_WINDOW_SIZES)
    two_sided_means = [(earlier + later) / 2 for earlier, later in side_means]
    earlier_means = [earlier for earlier, _ in side_means]
    two_sided = _combine_window_means(series, deseasonalized, two_sided_means)
    forecast = _combine_window_means(series, deseasonalized, earlier_means)
    return two_sided + season, forecast + season


def _combine_window_means(series: Segments, values: Array, window_means: list[Array]) -> Array:
    """Return the weighted sum of `window_means` that best predicts `values` in each series.

    The weights sum to 1. They come from a ridge regression on the differences from the first mean.
    """
    first_mean, *other_means = window_means
    target = values - first_mean
    features = [window_mean - first_mean for window_mean in other_means]
    gram = np.empty((len(series.sizes), len(features), len(features)))
    for i, feature in enumerate(features):
        for j in range(i + 1):
            gram[:, i, j] = gram[:, j, i] = series.compute_sums(feature * features[j])
    right_hand_side = np.stack(
        [series.compute_sums(feature * target) for feature in features], axis=1
    )
    # The last two terms keep the matrix invertible if the first mean predicts exactly.
    ridge = (
        RIDGE_POINTS * series.compute_means(target * target)
        + 1e-5 * np.trace(gram, 0, 1, 2)
        + 1e-20
    )
    gram += ridge[:, None, None] * np.eye(len(features))
    weights = np.linalg.solve(gram, right_hand_side[..., None])[..., 0].astype(np.float32)
    correction = sum(
        feature * series.to_points(weights[:, i]) for i, feature in enumerate(features)
    )
    return first_mean + correction
