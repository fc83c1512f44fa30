"""Calendar effects: kinds of dates on which a series regularly deviates from its season.

Arrays have shape (point,).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from duckoutlier.methods.series.calendar import (
    DAY_SECONDS,
    SATURDAY,
    WEEK_SECONDS,
    YEAR_SECONDS,
    Calendar,
    get_day_of_month,
    get_day_of_year,
    get_days_to_month_end,
    get_month,
    get_weekday,
)
from duckoutlier.methods.series.neighbors import Neighbors
from duckoutlier.methods.series.segments import Segments
from duckoutlier.numerics import Array

# A residual is large if it exceeds this quantile of the absolute residuals.
LARGE_RESIDUAL_LEVEL = 0.85
# A kind of date has an effect if at least this many of its points, and this fraction of them, have
# large residuals of the same sign.
MIN_AGREEING_COUNT = 3
MIN_AGREEING_FRACTION = 0.7
# That count must also be significant at this level, unless all points agree or it exceeds
# CONCLUSIVE_COUNT.
MAX_P_VALUE = 1e-4
CONCLUSIVE_COUNT = 12
# An effect is the median of this many earlier and this many later points with the same label.
NEIGHBOR_RADIUS = 4
# Keys that are sparser than this are renumbered, to bound the size of `np.bincount`'s result.
MAX_KEYS_PER_POINT = 32


class CalendarEffect(NamedTuple):
    phrase: str
    """The text that follows the expected value in a reason."""
    get_label: Callable[[Array], Array]
    """Maps dates to labels. Dates with the same label have the same effect."""


def _label_working_days(dates: Array) -> Array:
    """Return 1 for the first working day of a month, 2 for the last, and otherwise 0."""
    weekdays = get_weekday(dates)
    is_first = get_day_of_month(dates) <= np.where(weekdays == 0, 2, 0)
    is_last = get_days_to_month_end(dates) <= np.where(weekdays == SATURDAY - 1, 2, 0)
    return np.where(weekdays < SATURDAY, is_first + 2 * is_last, 0)


def _label_nth_weekdays(dates: Array) -> Array:
    """Return labels of the kind "the fourth Thursday of November"."""
    return (get_month(dates) * 5 + get_day_of_month(dates) // 7) * 7 + get_weekday(dates)


def _label_nth_last_weekdays(dates: Array) -> Array:
    """Return labels of the kind "the last Monday of May"."""
    return (get_month(dates) * 5 + get_days_to_month_end(dates) // 7) * 7 + get_weekday(dates)


REGULAR_EFFECTS = (
    CalendarEffect(" on this day of the month", get_day_of_month),
    CalendarEffect(
        " at the end of a month", lambda dates: np.minimum(get_days_to_month_end(dates), 3)
    ),
    CalendarEffect(" on this working day of the month", _label_working_days),
    CalendarEffect(" on this day of a fortnight", lambda dates: dates.astype(np.int64) % 14),
)
HOLIDAY_LABELERS = (get_day_of_year, _label_nth_weekdays, _label_nth_last_weekdays)


def estimate_regular_effects(
    calendar: Calendar, residuals: Array, noise_floor: Array
) -> tuple[Array, Array]:
    """Return each point's calendar effect, and its index in `REGULAR_EFFECTS` or -1.

    The effect is estimated from the other points with the same label. If several effects apply to
    a point, it gets the one with the largest fraction of agreeing points.

    Args:
        noise_floor: The size of a residual that is negligible.
    """
    series = calendar.series
    effects = np.zeros_like(residuals)
    effect_indices = np.full(len(residuals), -1, np.int8)
    absolute_residuals = np.abs(residuals)
    (large_residual,) = series.compute_quantiles(absolute_residuals, LARGE_RESIDUAL_LEVEL)
    is_large = absolute_residuals > series.to_points(large_residual) + noise_floor
    signs = np.sign(residuals) * is_large * series.to_points(_has_daily_or_finer_step(calendar))
    if not signs.any():
        return effects, effect_indices

    best_fraction = np.zeros_like(residuals)
    for effect_index, effect in enumerate(REGULAR_EFFECTS):
        labels = calendar.label_dates_and_times(effect.get_label)
        keys = _combine_keys(series, labels)
        if keys.max() > MAX_KEYS_PER_POINT * len(keys):
            keys = np.unique(keys, return_inverse=True)[1]
        count = np.bincount(keys)
        agreeing_count = np.abs(np.bincount(keys, signs))
        agreeing_fraction = agreeing_count / np.maximum(count, 1)
        # An upper bound on the binomial probability of that count, for a label without an effect.
        log_combinations = (count - agreeing_count) * np.log(count + 1)
        log_p_value = log_combinations + agreeing_count * np.log((1 - LARGE_RESIDUAL_LEVEL) / 2)
        has_effect = log_p_value < np.log(MAX_P_VALUE)
        has_effect |= (agreeing_fraction == 1) | (agreeing_count > CONCLUSIVE_COUNT)
        has_effect &= agreeing_count >= MIN_AGREEING_COUNT
        has_effect &= agreeing_fraction >= MIN_AGREEING_FRACTION

        points = np.flatnonzero(has_effect[keys])
        points = points[agreeing_fraction[keys[points]] > best_fraction[points]]
        if len(points):
            low, high = _compute_label_medians(series, points, labels, residuals)
            effects[points] = (low + high) / 2
            effect_indices[points] = effect_index
            best_fraction[points] = agreeing_fraction[keys[points]]
    return effects, effect_indices


def estimate_recurring_effects(calendar: Calendar, residuals: Array, is_flagged: Array) -> Array:
    """Return the part of each flagged residual that its date also had in other years or months.

    The result is 0 for other points. A holiday has little effect when it falls on a weekend, so
    these effects are only used to remove flags, and their absence never causes one.
    """
    series = calendar.series
    result = np.zeros_like(residuals)
    flagged_points = np.flatnonzero(
        is_flagged & series.to_points(_has_daily_or_finer_step(calendar))
    )
    if not len(flagged_points):
        return result

    labelers: list[Callable[[Array], Array]] = [get_day_of_month]
    # In a shorter history, no date occurs in two other years.
    if calendar.span_seconds.max() > 2 * YEAR_SECONDS - WEEK_SECONDS:
        labelers += HOLIDAY_LABELERS
    largest_effects = np.zeros_like(residuals)
    for get_label in labelers:
        labels = calendar.label_dates_and_times(get_label)
        keys = _combine_keys(series, labels)
        points = np.flatnonzero(np.isin(keys, keys[flagged_points]))
        low, high = _compute_label_medians(series, points, labels, residuals, min_neighbors=2)
        effects = np.clip(residuals[points], np.minimum(high, 0), np.maximum(low, 0))
        is_larger = np.abs(effects) > np.abs(largest_effects[points])
        largest_effects[points[is_larger]] = effects[is_larger]
    result[flagged_points] = largest_effects[flagged_points]
    return result


def _has_daily_or_finer_step(calendar: Calendar) -> Array:
    return calendar.step_seconds < 2 * DAY_SECONDS


def _combine_keys(series: Segments, labels: Array) -> Array:
    """Return a key for each point that identifies both its series and its label."""
    return series.segment_ids * (labels.max() + 1) + labels


def _compute_label_medians(
    series: Segments, points: Array, labels: Array, residuals: Array, min_neighbors: int = 1
) -> tuple[Array, Array]:
    """Return the lower and upper median residual of each point's neighbors with the same label.

    Only the indices in `points` take part. The medians are 0 with fewer than `min_neighbors`.
    """
    neighbors = Neighbors(Segments.from_labels(series.segment_ids[points]), labels[points])
    low, high = neighbors.compute_medians(residuals[points], NEIGHBOR_RADIUS)
    has_enough = neighbors.count_before + neighbors.count_after >= min_neighbors
    return low * has_enough, high * has_enough
