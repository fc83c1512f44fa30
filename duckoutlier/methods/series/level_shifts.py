"""Detect level shifts, so that they can be subtracted and do not distort nearby predictions."""

from typing import NamedTuple

import numpy as np

from duckoutlier.methods.series.calendar import WEEK_SECONDS, Calendar
from duckoutlier.methods.series.seasons import WINDOW_RADIUS
from duckoutlier.methods.series.segments import Segments
from duckoutlier.numerics import Array

# The smallest shift, as a multiple of the range between the 20% and 80% quantiles of the series'
# changes. For normal noise, that is about 5 standard deviations.
MIN_SHIFT_SIZE = 3.0
# A shift must be abrupt: at least this fraction of it occurs in one step.
MIN_ABRUPT_FRACTION = 0.5
# For this many points after a shift, the previous level is also accepted, so that the end of an
# outage is not flagged.
MAX_OUTAGE_POINTS = 28
# A shift is an outage if the next shift reduces it to less than MAX_REMAINING_FRACTION, within
# both MAX_OUTAGE_POINTS and MAX_OUTAGE_SECONDS.
MAX_REMAINING_FRACTION = 0.35
MAX_OUTAGE_SECONDS = 2 * WEEK_SECONDS


class LevelShifts(NamedTuple):
    """The level shifts of all series. The arrays have shape (shift,)."""

    starts: Array
    """The index of the first point at the new level, in ascending order."""
    sizes: Array
    """The new level minus the previous one."""

    def compute_offsets(self, series: Segments) -> Array:
        """Return, for each point, the sum of the shifts in its series up to and including it."""
        increments = np.zeros(len(series.segment_ids), np.float32)
        increments[self.starts] = self.sizes
        return series.compute_cumulative_sums(increments)

    def get_recent_sizes(self, series: Segments) -> Array:
        """Return each point's last earlier shift, if within `MAX_OUTAGE_POINTS`, and else 0."""
        if not len(self.starts):
            return np.zeros(len(series.segment_ids), np.float32)
        shift_indices = np.maximum(np.searchsorted(self.starts, series.point_indices) - 1, 0)
        lag = series.point_indices - self.starts[shift_indices]
        is_recent = (lag > 0) & (lag <= np.minimum(series.count_before, MAX_OUTAGE_POINTS))
        return np.where(is_recent, self.sizes[shift_indices], 0)


def detect_shifts(series: Segments, values: Array, noise_floor: Array) -> LevelShifts:
    """Return the large, abrupt changes of level.

    Args:
        values: Deseasonalized, and with suspect points imputed, (point,).
        noise_floor: For each point, the size of a change that is negligible.
    """
    ((earlier_mean, later_mean),) = series.compute_side_means(values, [WINDOW_RADIUS])
    window_change, window_spread = _center_changes(series, np.roll(later_mean, 1) - earlier_mean)
    step_change, step_spread = _center_changes(series, series.compute_differences(values))
    # The window means measure a shift best in a noisy series, and the single step in a smooth one.
    sizes = np.where(series.to_points(window_spread < step_spread), window_change, step_change)
    spread = series.to_points(np.minimum(window_spread, step_spread))
    starts = np.flatnonzero(np.abs(sizes) > MIN_SHIFT_SIZE * spread + noise_floor)

    # The two measures must have the same sign and similar sizes.
    by_window, by_step = window_change[starts], step_change[starts]
    is_abrupt = by_window * by_step >= MIN_ABRUPT_FRACTION * np.maximum(by_window**2, by_step**2)
    starts = starts[is_abrupt & (by_window != 0)]

    # Of several nearby candidates, only the strongest is kept.
    strength = np.abs(window_change + step_change)
    windows = starts[:, None] + np.arange(1 - WINDOW_RADIUS, WINDOW_RADIUS)
    starts = starts[strength[windows].argmax(axis=1) == WINDOW_RADIUS - 1]
    return LevelShifts(starts, sizes[starts])


def _center_changes(series: Segments, changes: Array) -> tuple[Array, Array]:
    """Return `changes` minus their median, and each series' range from its 20% to 80% quantile.

    Changes within `WINDOW_RADIUS` points of an end are ignored, and become 0.
    """
    is_interior = (series.count_before >= WINDOW_RADIUS) & (series.count_after >= WINDOW_RADIUS)
    changes = np.where(is_interior, changes, np.nan)
    low, median, high = series.compute_quantiles(changes, 0.2, 0.5, 0.8)
    return np.nan_to_num(changes - series.to_points(median)), np.nan_to_num(high - low)


def remove_outages(
    calendar: Calendar, shifts: LevelShifts, values: Array
) -> tuple[LevelShifts, Array, Array]:
    """Separate the outages from the lasting shifts.

    An outage is a shift that the next shift soon reverses. All of its points are outliers.

    Returns:
        The lasting shifts, `values` with each outage linearly interpolated, and a mask of the
        points in outages.
    """
    starts, sizes = shifts
    onsets, recoveries = starts[:-1], starts[1:]
    is_outage = np.abs(sizes[:-1] + sizes[1:]) < MAX_REMAINING_FRACTION * np.abs(sizes[:-1])
    is_outage &= calendar.series.segment_ids[onsets] == calendar.series.segment_ids[recoveries]
    is_outage &= recoveries - onsets <= MAX_OUTAGE_POINTS
    is_outage &= (
        calendar.wall_seconds[recoveries] - calendar.wall_seconds[onsets] <= MAX_OUTAGE_SECONDS
    )
    # The shift that ends one outage does not start another.
    is_outage[1:] &= ~is_outage[:-1]
    onsets, recoveries = onsets[is_outage], recoveries[is_outage]

    in_outage = np.zeros(len(values), bool)
    interpolated = values.copy()
    for start, stop in zip(onsets, recoveries, strict=True):
        level_before = values[start - WINDOW_RADIUS : start].mean()
        level_after = values[stop : stop + WINDOW_RADIUS].mean()
        in_outage[start:stop] = True
        interpolated[start:stop] = np.linspace(level_before, level_after, stop - start)
    is_lasting = ~np.isin(starts, [onsets, recoveries])
    return LevelShifts(starts[is_lasting], sizes[is_lasting]), interpolated, in_outage
