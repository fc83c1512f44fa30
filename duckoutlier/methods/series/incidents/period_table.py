"""The metrics of one group for each segment and period, and the series that they form."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from duckoutlier.methods.series import series_fit
from duckoutlier.methods.series.calendar import Calendar
from duckoutlier.methods.series.incidents.incident import compute_point_p_value
from duckoutlier.methods.series.incidents.tracks import Tolerances, Tracks
from duckoutlier.methods.series.row_scoring import IGNORED_SIGNS
from duckoutlier.methods.series.season_candidates import generate_calendar_seasons
from duckoutlier.methods.series.segments import Segments
from duckoutlier.numerics import Array

WHOLE_TABLE = -1
"""The split index of the segment that has all rows. It is the first segment."""
UNCHECKED = -2
"""The split index of a period of the table that is incomplete or stray."""
# A segment is tracked if its periods typically have this many rows. Its statistics of fewer rows
# are ignored.
MIN_SEGMENT_ROWS = 5
# A segment's median of fewer rows follows whichever rows it happens to have.
MIN_AVERAGE_ROWS = 10
# A segment without rows is an incident, whatever its noise, if it should have had this many.
MIN_LOST_SEGMENT_ROWS = 10
# Likewise for the whole table, and for the fraction of the rows in which a column should have had
# a value.
MIN_LOST_TABLE_ROWS = 0.9
MIN_LOST_FRACTION = 0.5
# A count may change by this many standard deviations of a Poisson distribution.
SAMPLING_STDS = 3.5
# A geometric mean, and its column's median, may change by this many standard errors of the mean.
MEAN_SAMPLING_STDS = 3.5


class _Tolerance(NamedTuple):
    table: float
    segment: float


# Small segments are many and change for ordinary reasons, such as a new timetable.
COUNT_TOLERANCE = _Tolerance(table=0.2, segment=0.35)
MEDIAN_TOLERANCE = _Tolerance(table=series_fit.MEDIAN_TOLERANCE, segment=0.25)
FRACTION_TOLERANCE = _Tolerance(table=series_fit.FRACTION_TOLERANCE, segment=0.3)
# A column is centered if its median is below this fraction of the geometric mean of its absolute
# values, as that of a delay or a profit is. A ratio of such medians means nothing, so their
# tolerance is a multiple of that mean.
MAX_CENTERED_FRACTION = 0.5
CENTERED_MEDIAN_TOLERANCE = _Tolerance(table=2.5, segment=5.0)
DISTINCT_TOLERANCE = 0.25

FRACTION_KINDS = ("null_share", "zero_share", "duplicate_share", "share")
# Fewer NULLs or duplicates are a repair.
UPWARD_KINDS = ("null_share", "duplicate_share")


class Metric(NamedTuple):
    kind: str
    """`row_count`, `median`, `distinct`, or one of `FRACTION_KINDS`. Two more are never reported:
    `geometric_mean` and `log_std`, of the absolute values and their logarithms, without zeros."""
    column_name: str = ""

    @property
    def name(self) -> str:
        """The name that the result shows, such as `median(price)`."""
        return f"{self.kind}({self.column_name})" if self.column_name else self.kind


class PeriodRows(NamedTuple):
    """Aggregates of one group: each period of the whole table, and each nonempty one of a segment.

    The arrays have shape (row,), except where noted.
    """

    split_index: Array
    """The index of the column that defines the segment, `WHOLE_TABLE` or `UNCHECKED`."""
    value_index: Array
    """Identifies the segment's value in that column, and ascends with it. 0 is NULL."""
    epoch_seconds: Array
    wall_seconds: Array
    values: Array
    """(metric, row). The first metric is the row count."""


class PeriodTable:
    """Dense arrays of the metrics.

    Attributes:
        metrics: The given metrics, followed by each segment's `share` of the rows.
        epoch_seconds: (period,)
        wall_seconds: (period,)
        split_indices: (segment,)
        is_null: (segment,): whether the segment's value is NULL.
        source_rows: (segment,): the index of one of the segment's `PeriodRows`.
        row_counts: (segment, period)
        values: (metric, segment, period), with NaN where a metric has no value.
        centered_scales: (metric,): for the median of a centered column, the typical size of the
            column's values. Otherwise 0.
        median_indices: For each geometric mean that is tracked, the index of its column's median.
            The median of a segment jumps between common values, such as the distances of two
            routes. The geometric mean is steadier, and changes by the same factor with the unit.
    """

    def __init__(self, rows: PeriodRows, metrics: Sequence[Metric]) -> None:
        is_table = rows.split_index == WHOLE_TABLE
        self.epoch_seconds, first_rows = np.unique(rows.epoch_seconds[is_table], return_index=True)
        self.wall_seconds = rows.wall_seconds[is_table][first_rows]
        split_ranks = np.maximum(rows.split_index, WHOLE_TABLE)
        keys = split_ranks * (rows.value_index.max() + 1) + rows.value_index
        _, source_rows, segment_ids = np.unique(keys, return_index=True, return_inverse=True)
        # Only the larger segments get dense arrays.
        is_kept = np.bincount(segment_ids, rows.values[0] >= MIN_SEGMENT_ROWS) > 0
        is_kept[0] = True
        self.source_rows = source_rows[is_kept]
        self.split_indices = split_ranks[self.source_rows]
        self.is_null = (rows.value_index[self.source_rows] == 0) & (
            self.split_indices != WHOLE_TABLE
        )

        kept = np.flatnonzero(
            is_kept[segment_ids] & np.isin(rows.epoch_seconds, self.epoch_seconds)
        )
        segments = (np.cumsum(is_kept) - 1)[segment_ids[kept]]
        periods = np.searchsorted(self.epoch_seconds, rows.epoch_seconds[kept])
        self.metrics = [*metrics, Metric("share")]
        shape = (len(self.metrics), len(self.source_rows), len(self.epoch_seconds))
        self.values = np.full(shape, np.nan)
        self.values[:-1, segments, periods] = rows.values[:, kept]
        self.row_counts = np.nan_to_num(self.values[0])
        self._mask_untracked_values()
        self._classify_numeric_columns()

    def _classify_numeric_columns(self) -> None:
        self.centered_scales = np.zeros(len(self.metrics))
        self.median_indices: dict[int, int] = {}
        for index, metric in enumerate(self.metrics):
            if metric.kind != "geometric_mean":
                continue
            median_index = self.metrics.index(metric._replace(kind="median"))
            medians, means = self.values[[median_index, index], 0]
            has_values = ~np.isnan(medians + means)
            if not has_values.any():
                continue
            scale = np.median(means[has_values])
            if np.median(medians[has_values]) < MAX_CENTERED_FRACTION * scale:
                self.centered_scales[median_index] = scale
            else:
                self.median_indices[index] = median_index

    def _mask_untracked_values(self) -> None:
        counts = self.row_counts
        has_rows = counts > 0
        self._usual_counts = counts.sum(axis=1) / np.maximum(has_rows.sum(axis=1), 1)
        self.values[0] = counts
        self.values[-1, 1:] = counts[1:] / np.maximum(counts[0], 1)
        self.values[1:-1, 1:][:, counts[1:] < MIN_SEGMENT_ROWS] = np.nan
        is_average = [metric.kind in ("median", "geometric_mean") for metric in self.metrics]
        is_small = counts < MIN_AVERAGE_ROWS
        is_small[0] = False
        self.values[np.array(is_average)[:, None, None] & is_small] = np.nan
        # A segment begins with its first row, and is not to blame when the whole table or a
        # whole column is empty.
        is_tracked = np.logical_or.accumulate(has_rows, axis=1) & has_rows[0]
        is_tracked &= (self._usual_counts >= MIN_SEGMENT_ROWS)[:, None]
        is_tracked[0] = True
        self.values[:, ~is_tracked] = np.nan
        for index, metric in enumerate(self.metrics):
            if metric.kind == "null_share":
                self.values[index, 1:, self.values[index, 0] == 1] = np.nan
        # The rows in which a column is NULL are counted by its `null_share`.
        self.values[0, self.is_null] = self.values[-1, self.is_null] = np.nan
        self.values[~np.isfinite(self.values)] = np.nan

    def allows_season(self, period: str | int | None) -> bool:
        """Return whether there are enough periods for the season that the option `period` names."""
        if period in (None, "none"):
            return True
        calendar = Calendar(Segments(np.array([len(self.wall_seconds)])), self.wall_seconds)
        return any(generate_calendar_seasons(calendar, self.row_counts[0], period))

    def list_varying_series(self) -> Array:
        """Return the (metric, segment) indices of the series that can have an episode."""
        is_long = np.count_nonzero(~np.isnan(self.values), axis=2) >= series_fit.MIN_POINT_COUNT
        varies = np.fmin.reduce(self.values, axis=2) < np.fmax.reduce(self.values, axis=2)
        is_used = np.ones_like(is_long)
        is_used[[metric.kind in ("geometric_mean", "log_std") for metric in self.metrics]] = False
        is_used[list(self.median_indices)] = True
        return np.argwhere(is_long & varies & is_used)

    def _compute_usual_log_stds(self, series_keys: Array) -> Array:
        """Return the mean `log_std` for each geometric mean and its median, and otherwise 0."""
        log_stds = np.zeros(len(series_keys))
        for mean_index, median_index in self.median_indices.items():
            std_index = self.metrics.index(self.metrics[mean_index]._replace(kind="log_std"))
            is_mean = np.isin(series_keys[:, 0], (mean_index, median_index))
            log_stds[is_mean] = np.nanmean(self.values[std_index, series_keys[is_mean, 1]], axis=1)
        return log_stds

    def make_tracks(
        self, series_keys: Array, family_size: int, options: Mapping[str, Any]
    ) -> tuple[Tracks, Array]:
        """Return the tracks of some series, and the period index of each of their points.

        Args:
            series_keys: Some rows of the result of `list_varying_series`.
            family_size: The number of all its rows.
            options: `direction` and `min_change`.
        """
        metric_indices, segments = series_keys.T
        dense_values = self.values[metric_indices, segments]
        series_ids, periods = np.nonzero(~np.isnan(dense_values))
        series, values = Segments.from_labels(series_ids), dense_values[series_ids, periods]
        kinds = np.array([metric.kind for metric in self.metrics])[metric_indices]
        is_table = segments == 0
        row_counts = self.row_counts[segments[series_ids], periods]
        table_counts = np.maximum(self.row_counts[0, periods], 1)

        def has_kind(*names: str) -> Array:
            return series.to_points(np.isin(kinds, names))

        def get_tolerance(tolerance: _Tolerance) -> Array:
            return series.to_points(np.where(is_table, *tolerance))

        is_count, is_share, is_median = (
            has_kind("row_count"),
            has_kind("share"),
            has_kind("median", "geometric_mean"),
        )
        is_row_fraction = has_kind(*FRACTION_KINDS) & ~is_share
        # The change of the metric that one row makes.
        row_weight = np.select(
            [is_median, is_share, is_row_fraction],
            [0, 1 / table_counts, 1 / np.maximum(row_counts, 1)],
            1,
        )
        absolute = series_fit.FRACTION_TOLERANCE_ROWS * row_weight
        absolute += is_row_fraction * get_tolerance(FRACTION_TOLERANCE)
        centered_scales = series.to_points(self.centered_scales[metric_indices])
        absolute += centered_scales * get_tolerance(CENTERED_MEDIAN_TOLERANCE)
        # These series only provide forecasts, to confirm and weigh the changes of others.
        is_auxiliary = np.where(
            is_table,
            kinds == "geometric_mean",
            np.isin(metric_indices, list(self.median_indices.values())),
        )
        absolute[series.to_points(is_auxiliary)] = np.inf
        is_distinct = has_kind("distinct")
        absolute[is_distinct & (values < row_counts)] = 0
        relative = np.select(
            [is_count | is_share, is_median, is_distinct],
            [get_tolerance(COUNT_TOLERANCE), get_tolerance(MEDIAN_TOLERANCE), DISTINCT_TOLERANCE],
        )
        sampling = SAMPLING_STDS * np.sqrt(row_weight) * ~is_distinct

        log_std = series.to_points(self._compute_usual_log_stds(series_keys))
        log_tolerance = MEAN_SAMPLING_STDS * log_std / np.sqrt(np.maximum(row_counts, 1))
        # The tolerance for a fall must stay below 100%, so it depends on the direction.
        is_high = values > series.to_points(series.compute_quantiles(values, 0.5)[0])
        relative = np.maximum(relative, np.abs(np.expm1(np.where(is_high, 1, -1) * log_tolerance)))

        is_null_share = has_kind("null_share")
        is_empty = (is_count & (values == 0)) | (is_null_share & (values == 1))
        min_lost_rows = get_tolerance(_Tolerance(MIN_LOST_TABLE_ROWS, MIN_LOST_SEGMENT_ROWS))
        min_loss = np.where(
            is_count, min_lost_rows, np.maximum(MIN_LOST_FRACTION, MIN_SEGMENT_ROWS * row_weight)
        )
        min_loss[~is_empty] = np.inf
        size_ratio = self._usual_counts[segments[series_ids]] / np.maximum(row_counts, 1)
        noise_factor = np.where(is_median | is_row_fraction, np.sqrt(np.maximum(size_ratio, 1)), 1)

        ignored_sign = np.full(len(kinds), IGNORED_SIGNS[options["direction"]])
        ignored_sign[np.isin(kinds, UPWARD_KINDS)] = IGNORED_SIGNS["up"]
        tracks = Tracks(
            series,
            self.wall_seconds[periods],
            values,
            Tolerances(absolute, np.maximum(relative, options["min_change"]), sampling),
            is_empty,
            min_loss,
            noise_factor,
            is_fraction=np.isin(kinds, FRACTION_KINDS),
            ignored_sign=ignored_sign,
            is_detailed=is_table & np.isin(kinds, ("row_count", "median")),
            p_value=np.full(len(kinds), compute_point_p_value(family_size)),
        )
        return tracks, periods
