"""Gaps in a regular series that are longer than the gaps that it usually has."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from duckoutlier.methods.series.calendar import (
    HOUR_SECONDS,
    MONTH_SECONDS,
    STEP_TOLERANCE,
    Calendar,
)
from duckoutlier.numerics import Array

# An interval is a gap if it exceeds the usual longest interval by this factor, which admits a
# long weekend among weekends.
GAP_FACTOR = 1.7
# The usual longest interval is the one that this many intervals reach, or if that is more, this
# fraction of them.
MIN_USUAL_COUNT = 3
MIN_USUAL_FRACTION = 0.001
# An interval of up to this many steps is chance if the series is irregular, and a harmless dropout
# if it is no longer than MAX_DROPOUT_SECONDS.
MAX_CHANCE_STEPS = 12
MAX_DROPOUT_SECONDS = 3 * HOUR_SECONDS
# The intervals are alike if this fraction of them are within the tolerance of the step.
MIN_REGULAR_FRACTION = 0.75


class Gap(NamedTuple):
    previous_index: int
    """The last point before it."""
    first_offset_seconds: float
    """The time from that point to the first missing one."""
    last_offset_seconds: float
    """The time from that point to the last missing one."""
    score: float
    """Its length as a multiple of the longest interval that is no gap."""


def find_gaps(calendar: Calendar, epoch_seconds: Array, final_seconds: Array) -> Iterator[Gap]:
    """Yield the gaps of all series.

    Args:
        epoch_seconds: The elapsed time of each point, which daylight saving time does not skip.
        final_seconds: For each series, the local time of its last row, which may lack a value.
    """
    series, seconds = calendar.series, calendar.wall_seconds
    step_seconds = series.to_points(calendar.step_seconds)
    next_seconds = np.roll(seconds, -1)
    next_seconds[series.last_indices] = final_seconds + calendar.step_seconds
    intervals = next_seconds - seconds
    elapsed = np.where(series.count_after > 0, np.roll(epoch_seconds, -1) - epoch_seconds, np.inf)
    intervals = np.minimum(intervals, elapsed)

    usual_count = np.maximum(MIN_USUAL_COUNT, MIN_USUAL_FRACTION * series.sizes)
    (usual,) = series.compute_quantiles(intervals, 1 - (usual_count - 1) / (series.sizes - 1))
    is_step = np.abs(intervals / step_seconds - 1) < 1 - STEP_TOLERANCE
    is_irregular = series.compute_means(is_step) < MIN_REGULAR_FRACTION
    chance_seconds = is_irregular * MAX_CHANCE_STEPS * calendar.step_seconds
    dropout_seconds = np.minimum(MAX_DROPOUT_SECONDS, MAX_CHANCE_STEPS * calendar.step_seconds)
    chance_seconds = np.maximum(chance_seconds, dropout_seconds)
    limits = series.to_points(np.maximum(GAP_FACTOR * usual, chance_seconds))
    for index in np.flatnonzero(intervals > limits).tolist():
        first = _add_steps(seconds[index], step_seconds[index], 1)
        last = _add_steps(next_seconds[index], step_seconds[index], -1)
        offsets = first - seconds[index], max(first, last) - seconds[index]
        yield Gap(index, *offsets, intervals[index] / limits[index])


def _add_steps(seconds: float, step_seconds: float, step_count: int) -> float:
    """Add steps to a local time. From the start of a month, steps of months lead to another."""
    month = np.datetime64(round(seconds), "s").astype("datetime64[M]")
    is_month_start = month.astype("datetime64[s]").astype(np.int64) == seconds
    if step_seconds < STEP_TOLERANCE * MONTH_SECONDS or not is_month_start:
        return seconds + step_count * step_seconds
    month += step_count * round(step_seconds / MONTH_SECONDS)
    return float(month.astype("datetime64[s]").astype(np.int64))
