"""The calendar position of each point: its date, its time of day and its phase in a cycle.

The functions of `dates` take an array of datetime64[D], and return zero-based integer labels.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from duckoutlier.methods.series.segments import Segments
from duckoutlier.numerics import Array

HOUR_SECONDS = 3600
DAY_SECONDS = 24 * HOUR_SECONDS
WEEK_SECONDS = 7 * DAY_SECONDS
YEAR_SECONDS = 365.2425 * DAY_SECONDS
MONTH_SECONDS = YEAR_SECONDS / 12
SATURDAY = 5
# A step of at least this fraction of a day, a week or a month is treated as that period.
STEP_TOLERANCE = 0.8
MAX_PHASE_COUNT = 2**16
# An interval is a long gap if it exceeds both of these. A long weekend is none.
MIN_LONG_GAP_STEPS = 10
MIN_LONG_GAP_SECONDS = 5 * DAY_SECONDS
# Fewer points than this are strays, if gaps longer than the whole series set them apart.
MIN_CLUSTER_POINTS = 4


class Calendar:
    """The times of the points of many series.

    Attributes:
        wall_seconds: The local wall-clock time of each point, in seconds since 1970.
        day_number: The date of each point, in days since 1970.
        step_seconds: The median nonzero interval between the points of each series.
        span_seconds: The time that each series covers: from its first to its last point plus one
            step, in which a long gap counts as one step.
    """

    def __init__(self, series: Segments, wall_seconds: Array) -> None:
        self.series = series
        self.wall_seconds = wall_seconds
        intervals = np.abs(series.compute_differences(wall_seconds))
        (median_interval,) = series.compute_quantiles(
            np.where(intervals > 0, intervals, np.nan), 0.5
        )
        self.step_seconds = np.nan_to_num(median_interval, nan=HOUR_SECONDS)
        max_interval = np.maximum(MIN_LONG_GAP_STEPS * self.step_seconds, MIN_LONG_GAP_SECONDS)
        is_long_gap = intervals > series.to_points(max_interval)
        covered = np.where(is_long_gap, series.to_points(self.step_seconds), intervals)
        self.span_seconds = series.compute_sums(covered) + self.step_seconds
        self._long_gap_seconds = intervals * is_long_gap
        self.day_number = np.floor(wall_seconds / DAY_SECONDS).astype(np.int64)

        # Extracting date parts is slow, so it is done once per day, unless there are fewer points.
        first_day = self.day_number.min()
        day_count = np.ptp(self.day_number) + 1
        if day_count <= len(wall_seconds):
            self._days = np.arange(first_day, first_day + day_count)
            self._day_indices = self.day_number - first_day
        else:
            self._days = self.day_number
            self._day_indices = series.point_indices

    def find_stray_points(self) -> Array:
        """Return the mask of the points that lie far from the rest, such as one in 1970."""
        series = self.series
        starts_cluster = self._long_gap_seconds > series.to_points(self.span_seconds)
        clusters = Segments.from_labels(series.segment_ids, np.cumsum(starts_cluster))
        is_small = clusters.to_points(clusters.sizes < MIN_CLUSTER_POINTS)
        return is_small & series.to_points(series.compute_means(is_small) < 0.5)

    def label_dates(self, get_label: Callable[[Array], Array]) -> Array:
        """Return `get_label` of each point's date."""
        return get_label(self._days.astype("datetime64[D]"))[self._day_indices]

    def compute_phase(self, cycle_seconds: float) -> Array:
        """Return the index of each point's step within a cycle of `cycle_seconds`."""
        step_seconds = np.maximum(self.step_seconds, cycle_seconds / MAX_PHASE_COUNT)
        phase_count = self.series.to_points(np.maximum(np.rint(cycle_seconds / step_seconds), 1))
        positions = self.wall_seconds / cycle_seconds * phase_count
        # The phases are centered on the circular mean of the points' offsets within a step, so
        # that jitter in the timestamps does not split one phase into two.
        angles = 2 * np.pi * (positions % 1)
        mean_angle = np.arctan2(
            self.series.compute_sums(np.sin(angles)), self.series.compute_sums(np.cos(angles))
        )
        steps = np.rint(positions - self.series.to_points(mean_angle) / (2 * np.pi))
        return (steps % phase_count).astype(np.int64)

    @cached_property
    def time_of_day(self) -> Array:
        """The phase of each point within a day, or 0 in a series of daily or longer steps."""
        is_intraday = self.step_seconds < STEP_TOLERANCE * DAY_SECONDS
        return self.compute_phase(DAY_SECONDS) * self.series.to_points(is_intraday)

    def label_dates_and_times(self, get_label: Callable[[Array], Array]) -> Array:
        """Return a label for each point that combines `get_label` of its date and `time_of_day`."""
        labels = self.label_dates(get_label)
        if self.step_seconds.min() >= STEP_TOLERANCE * DAY_SECONDS:
            return labels
        return labels + self.time_of_day * (labels.max() + 1)


def get_weekday(dates: Array) -> Array:
    """Return the day of the week, where Monday is 0."""
    return (dates.astype(np.int64) + 3) % 7


def get_month(dates: Array) -> Array:
    return dates.astype("datetime64[M]").astype(np.int64) % 12


def get_day_of_month(dates: Array) -> Array:
    return (dates - dates.astype("datetime64[M]")).astype(np.int64)


def get_days_to_month_end(dates: Array) -> Array:
    """Return the number of later days in the month, which is 0 on its last day."""
    return (dates.astype("datetime64[M]") + 1 - dates).astype(np.int64) - 1


def get_day_of_year(dates: Array) -> Array:
    """Return a label of the month and day that is the same in leap years. Some are unused."""
    return get_month(dates) * 31 + get_day_of_month(dates)


def get_week_of_year(dates: Array) -> Array:
    """Return the number of whole weeks since January 1. The year's last days join week 51."""
    return np.minimum((dates - dates.astype("datetime64[Y]")).astype(np.int64) // 7, 51)
