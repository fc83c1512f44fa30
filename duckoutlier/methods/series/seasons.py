"""An initial, robust fit by moving medians, which selects the season and finds suspect points.

Arrays have shape (point,), unless a docstring says otherwise.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from duckoutlier.methods.series.calendar import Calendar
from duckoutlier.methods.series.neighbors import Neighbors
from duckoutlier.methods.series.season_candidates import (
    Season,
    generate_calendar_seasons,
    generate_residual_cycle,
)
from duckoutlier.methods.series.segments import Segments
from duckoutlier.numerics import Array

WINDOW_RADIUS = 4
"""The neighbors on each side in the moving median. Up to this many consecutive deviating points
are outliers, and more are a level shift."""
# The seasonal component is a median over this many cycles on each side.
CYCLE_RADIUS = 3
# A residual is suspect above this multiple of the 90% quantile of the absolute residuals. For
# normal noise, that is 4.6 standard deviations.
SUSPECT_FACTOR = 2.8
# On a slope, an outlier shifts the medians of its neighbors, by less than this fraction of its
# own residual.
SPILLOVER_FRACTION = 0.2
# Each level shift distorts several forecasts, so the 90% quantile of the forecast errors is capped
# at this multiple of their median.
MAX_QUANTILE_TO_MEDIAN = 4
# A season is selected if its loss is below (SEASON_LOSS_RATIO - OVERFIT_PENALTY / sqrt(n)) times
# the loss without a season. The ratio exceeds 1 because estimating a season adds noise, so an
# equal loss indicates a real season. In a short series, however, a season may fit by chance.
SEASON_LOSS_RATIO = 1.03
OVERFIT_PENALTY = 1.0
# For extrapolation, a season is also selected if it reduces the loss around the trend this far.
SMOOTH_SEASON_LOSS_RATIO = 0.8
# Errors at a fifth of the points do not reach this quantile of the absolute residuals. Limits that
# are taken from higher quantiles are capped at MAX_BULK_MULTIPLE times it.
BULK_LEVEL = 0.7
MAX_BULK_MULTIPLE = 4


class MedianFit(NamedTuple):
    """A seasonal component, and the moving median of the deseasonalized neighbors."""

    season: Array
    lower_median: Array
    upper_median: Array

    def compute_residuals(self, values: Array) -> Array:
        return values - self.season - (self.lower_median + self.upper_median) / 2


class SeasonAssignment(NamedTuple):
    """The season that was selected for each series."""

    chosen: list[tuple[Season, Array]]
    """Seasons, each with a mask over the series. A later entry overrides an earlier one."""
    neighbors: Neighbors
    """The points of the same phase."""
    labels: Array
    """The phase of each point."""
    cycle_length: Array
    """(series,): the number of points in a cycle, which is 1 without a season."""


def select_seasons(
    calendar: Calendar, values: Array, period: str | int | None, extrapolates: bool = False
) -> tuple[SeasonAssignment, MedianFit]:
    """Select the candidate season with the lowest leave-one-out loss for each series.

    Args:
        period: The name of the season or its number of steps. If None, every season is a
            candidate, and so is having none.
        extrapolates: Whether the fit must predict far ahead. A smooth season is then needed even
            if the adjacent points predict as well without it.
    """
    series = calendar.series
    adjacent = Neighbors(series)
    best_fit = MedianFit(np.zeros_like(values), *adjacent.compute_medians(values, WINDOW_RADIUS))
    residuals = best_fit.compute_residuals(values)
    winsorized = values - residuals + _winsorize_residuals(series, residuals)
    required_ratio = SEASON_LOSS_RATIO - OVERFIT_PENALTY / np.sqrt(series.sizes)
    best_loss = _compute_loss(series, residuals) * required_ratio
    if period is not None:
        best_loss = np.full_like(best_loss, np.inf)

    def generate_candidates() -> Iterator[tuple[Season, Array]]:
        yield from generate_calendar_seasons(calendar, values, period)
        if period is None:
            # This runs after the loop below has updated `best_fit` with the calendar seasons.
            yield from generate_residual_cycle(
                calendar, _winsorize_residuals(series, best_fit.compute_residuals(values))
            )

    chosen: list[tuple[Season, Array]] = []
    best_labels = np.zeros_like(series.segment_ids)
    best_cycle_length = np.ones_like(series.sizes)
    for season, is_eligible in generate_candidates():
        labels = season.compute_labels(calendar)
        cycle_length = np.rint(
            series.sizes * season.get_length_seconds(calendar) / calendar.span_seconds
        )
        cycle_length = cycle_length.clip(2).astype(int)
        detrended = values - series.compute_moving_mean(winsorized, cycle_length)
        component, leave_one_out = _estimate_seasonal_component(
            Neighbors(series, labels), detrended
        )
        fit = MedianFit(component, *adjacent.compute_medians(values - component, WINDOW_RADIUS))
        residuals = fit._replace(season=leave_one_out).compute_residuals(values)
        loss = season.loss_penalty * _compute_loss(series, residuals)

        is_better = is_eligible & (loss < best_loss)
        if extrapolates:
            max_loss = SMOOTH_SEASON_LOSS_RATIO * _compute_loss(series, detrended)
            is_strong = _compute_loss(series, detrended - leave_one_out) < max_loss
            is_better |= is_eligible & is_strong & (best_cycle_length == 1)
        if is_better.any():
            point_mask = series.to_points(is_better)
            field_pairs = zip(fit, best_fit, strict=True)
            best_fit = MedianFit(*(np.where(point_mask, new, old) for new, old in field_pairs))
            best_loss = np.where(is_better, loss, best_loss)
            best_cycle_length = np.where(is_better, cycle_length, best_cycle_length)
            best_labels = np.where(point_mask, labels, best_labels)
            chosen.append((season, is_better))
    return SeasonAssignment(
        chosen, Neighbors(series, best_labels), best_labels, best_cycle_length
    ), best_fit


def _estimate_seasonal_component(same_phase: Neighbors, detrended: Array) -> tuple[Array, Array]:
    """Return the median of each point's phase, with the point itself and without it."""
    low, high = same_phase.compute_medians(detrended, CYCLE_RADIUS)
    leave_one_out = (low + high) / 2
    # If a phase has only two points and they disagree, the one closer to the trend is used.
    in_pair = np.flatnonzero(same_phase.count_before + same_phase.count_after == 1)
    low[in_pair] = np.minimum(low[in_pair], 0)
    high[in_pair] = np.maximum(high[in_pair], 0)
    return np.clip(detrended, low, high), leave_one_out


def _winsorize_residuals(series: Segments, residuals: Array) -> Array:
    bulk_quantile, high_quantile = series.compute_quantiles(np.abs(residuals), BULK_LEVEL, 0.95)
    limit = series.to_points(np.minimum(high_quantile, MAX_BULK_MULTIPLE * bulk_quantile))
    return np.clip(residuals, -limit, limit)


def _compute_loss(series: Segments, residuals: Array) -> Array:
    """Return a robust mean absolute residual for each series."""
    errors = np.abs(residuals)
    capped_mean = series.compute_means(
        np.minimum(errors, SUSPECT_FACTOR * series.compute_high_quantile(errors))
    )
    # A season may affect only a few points, as a nightly batch does. The uncapped square roots let
    # such large residuals still count.
    return series.compute_means(np.sqrt(errors)) ** 2 + capped_mean


def replace_suspects(
    series: Segments, values: Array, fit: MedianFit, noise_floor: Array
) -> tuple[Array, Array]:
    """Return the deseasonalized values with suspect points imputed by the level, and their mask.

    Args:
        noise_floor: For each point, the size of a residual that is never suspect.
    """
    deseasonalized = values - fit.season
    # This median includes the point itself, and therefore follows a step exactly.
    level = np.clip(deseasonalized, fit.lower_median, fit.upper_median)
    neighbor_median = (fit.lower_median + fit.upper_median) / 2
    threshold = SUSPECT_FACTOR * series.compute_high_quantile(np.abs(fit.compute_residuals(values)))

    # Near an end, the level is extrapolated from the last complete window with the median drift.
    # That is less accurate, so the threshold there allows for the errors of such forecasts.
    increments = np.where(
        series.count_before >= WINDOW_RADIUS, deseasonalized - np.roll(level, WINDOW_RADIUS), np.nan
    )
    (drift,) = series.compute_quantiles(increments, 0.5)
    forecast_errors = np.abs(increments - series.to_points(drift))
    (median_error,) = series.compute_quantiles(forecast_errors, 0.5)
    large_error = np.minimum(
        series.compute_high_quantile(forecast_errors),
        series.to_points(MAX_QUANTILE_TO_MEDIAN * median_error),
    )
    for end_points, direction in ((series.starts, 1), (series.last_indices, -1)):
        anchor_level = level[end_points + direction * WINDOW_RADIUS]
        for i in range(WINDOW_RADIUS):
            points = end_points + direction * i
            extrapolated = anchor_level - direction * drift * (1 - i / WINDOW_RADIUS)
            level[points] = neighbor_median[points] = extrapolated
            threshold[points] = np.maximum(threshold[points], SUSPECT_FACTOR * large_error[points])

    errors = np.abs(deseasonalized - level)
    # An outlier biases the median that includes it, so the imputed level is moved back towards the
    # median of the neighbors alone.
    max_bias = SPILLOVER_FRACTION * errors
    level += np.clip(neighbor_median - level, -max_bias, max_bias)
    max_spillover = SPILLOVER_FRACTION * Neighbors(series).compute_maxima(errors, WINDOW_RADIUS)
    is_suspect = (errors > threshold + noise_floor) & (errors > max_spillover)
    return np.where(is_suspect, level, deseasonalized), is_suspect
