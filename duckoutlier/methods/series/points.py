"""Sort the rows of many series, and set aside those that cannot be part of a series."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from duckoutlier.methods.series import reason_text
from duckoutlier.methods.series.calendar import Calendar
from duckoutlier.methods.series.segments import Segments
from duckoutlier.methods.series.series_fit import MIN_POINT_COUNT
from duckoutlier.numerics import Array

# Series are fitted together in blocks of about this many points, which fit in the CPU cache.
BLOCK_POINTS = 1 << 16
# If more of a group's rows repeat a time, it holds raw rows or several series.
MAX_REPEATED_FRACTION = 0.2

RowCallback: TypeAlias = Callable[[Array, str], None]
"""Receives the indices of rows that are left out, and the reason."""


class SeriesPoints(NamedTuple):
    """The input rows, in any order. Except for `values`, the arrays have shape (row,)."""

    group: Array
    """The non-negative integer that identifies the row's series."""
    epoch_seconds: Array
    """The elapsed seconds since 1970, which order the points. NaN if the time is missing."""
    wall_seconds: Array
    """The local wall-clock time in seconds since 1970, which determines the seasons."""
    denominator: Array
    """See `Observations`."""
    value_range: Array
    """See `Observations`."""
    min_width: Array
    """A change of up to this size is never flagged. NaN if there is no such tolerance."""
    values: Array
    """(column, row). Each column is a separate series."""


def sort_valid_rows(
    points: SeriesPoints, time_name: str, skip_rows: RowCallback, reject_rows: RowCallback
) -> Array:
    """Return row indices sorted by group, time and values.

    Args:
        time_name: The name of the time column.
        skip_rows: Receives the rows whose time is missing or stray.
        reject_rows: Receives the rows of each group in which too many times repeat.
    """
    group, epoch_seconds = points.group, points.epoch_seconds
    has_time = ~np.isnan(epoch_seconds)
    skip_rows(np.flatnonzero(~has_time), f"{time_name} is missing")
    rows = np.flatnonzero(has_time)
    if not len(rows):
        return rows
    rows = rows[np.lexsort((epoch_seconds[rows], group[rows]))]

    series = Segments.from_labels(group[rows])
    is_repeat = (series.compute_differences(epoch_seconds[rows]) == 0) & (series.count_before > 0)
    if is_repeat.any():
        # The values order the rows of one time, so that the order of the source has no effect.
        rows = rows[np.lexsort((*points.values[:, rows], epoch_seconds[rows], group[rows]))]
    is_raw = series.compute_means(is_repeat) > MAX_REPEATED_FRACTION
    for start, size in zip(series.starts[is_raw], series.sizes[is_raw], strict=True):
        group_rows = rows[start : start + size]
        repeated_seconds = points.wall_seconds[group_rows[is_repeat[start : start + size]][0]]
        reject_rows(
            group_rows, reason_text.format_duplicate_time_error(time_name, repeated_seconds)
        )

    is_accepted = ~series.to_points(is_raw)
    is_stray = Calendar(series, points.wall_seconds[rows]).find_stray_points()
    skip_rows(rows[is_accepted & is_stray], f"{time_name} is far from the other times")
    return rows[is_accepted & ~is_stray]


def remove_short_series(
    group: Array, sorted_rows: Array, noun: str, reject_rows: RowCallback
) -> Array:
    """Reject the groups with fewer than `MIN_POINT_COUNT` of `sorted_rows`, and return the rest."""
    groups = group[sorted_rows]
    point_counts = np.bincount(groups)[groups]
    is_short = point_counts < MIN_POINT_COUNT
    for point_count in np.unique(point_counts[is_short]).tolist():
        message = reason_text.format_short_history_error(point_count, noun)
        reject_rows(sorted_rows[point_counts == point_count], message)
    return sorted_rows[~is_short]


def split_blocks(group: Array, sorted_rows: Array) -> list[Array]:
    """Split `sorted_rows` at group boundaries into blocks of about `BLOCK_POINTS` rows."""
    if not len(sorted_rows):
        return []
    starts = Segments.from_labels(group[sorted_rows]).starts
    return np.split(sorted_rows, starts[1:][np.diff(starts // BLOCK_POINTS) > 0])
