"""Runs of equal values that chance does not explain: flat lines, and outages with no data.

A model of the local level would adapt to such a run, so the run is found first, by its length.
"""

from typing import NamedTuple

import numpy as np

from duckoutlier.methods.series.calendar import DAY_SECONDS, WEEK_SECONDS, Calendar
from duckoutlier.methods.series.segments import Segments
from duckoutlier.numerics import Array

# A shorter run is a few consecutive outliers, which the moving median finds.
MIN_RUN_POINTS = 5
# A run is stuck if its series is expected to have fewer than this many runs of its length.
MAX_EXPECTED_RUN_COUNT = 1e-3
# Runs that occur this often in a series are regular, as a shop's closed nights are. A stuck run
# is more than REGULAR_RUN_FACTOR times as long as those.
REGULAR_RUN_COUNT = 3
REGULAR_RUN_FACTOR = 2
# Empty runs count as regular only if they cover this fraction of the other points, so that
# earlier outages do not excuse a later one. One closed day in a week covers 14%.
MIN_REGULAR_EMPTY_FRACTION = 0.12
# A series that changes at a smaller fraction of its points is a step function, such as a price
# list, in which a run may have any length.
MIN_CHANGE_FRACTION = 0.2
# The cycles from which a run is imputed, in order of preference. 52 weeks preserve the weekday.
_IMPUTATION_CYCLES_SECONDS = (WEEK_SECONDS, DAY_SECONDS, 52 * WEEK_SECONDS)
# A median of this many cycles does not repeat an outlier.
IMPUTATION_CYCLE_COUNT = 3


class StuckRuns(NamedTuple):
    """The stuck runs of all series, in ascending order. The arrays have shape (run,)."""

    starts: Array
    stops: Array
    """The index after the last point."""
    min_lengths: Array
    """The number of points from which the run counts as stuck."""
    is_empty: Array
    """Whether its value means that there is no data."""


def find_stuck_runs(
    series: Segments, values: Array, is_empty: Array, may_be_flat: Array
) -> StuckRuns:
    """Return the runs of equal `values` that are too long for their series.

    A run at the start of a series has no history to differ from, and is never stuck.

    Args:
        is_empty: For each point, whether its value means no data, such as a row count of 0.
        may_be_flat: For each point, whether a run of another value can be stuck.
    """
    runs = Segments.from_labels(series.segment_ids, values)
    series_ids = series.segment_ids[runs.starts]
    is_empty_run = is_empty[runs.starts]
    is_candidate = (runs.sizes >= MIN_RUN_POINTS) & (series.count_before[runs.starts] > 0)
    is_candidate &= is_empty_run | may_be_flat[runs.starts]
    if not is_candidate.any():
        no_indices = np.zeros(0, np.int64)
        return StuckRuns(no_indices, no_indices, no_indices, np.zeros(0, bool))

    # The probability that a run continues is estimated outside the run, with Laplace's rule.
    runs_by_series = Segments.from_labels(series_ids)
    other_count = series.sizes[series_ids] - runs.sizes
    other_empty_count = series.compute_sums(is_empty)[series_ids] - runs.sizes * is_empty_run
    empty_fraction = (other_empty_count + 1) / (other_count + 2)
    change_fraction = runs_by_series.sizes[series_ids] / (other_count + 2)
    continuation = np.where(is_empty_run, empty_fraction, 1 - change_fraction)
    chance_length = np.log(MAX_EXPECTED_RUN_COUNT / (other_count + 1)) / np.log(continuation)

    regular_length = np.where(
        is_empty_run,
        _get_regular_length(runs_by_series, runs.sizes * is_empty_run)
        * (empty_fraction >= MIN_REGULAR_EMPTY_FRACTION),
        _get_regular_length(runs_by_series, runs.sizes),
    )
    # The first point of a flat line is no repeat.
    min_lengths = np.maximum(
        np.ceil(chance_length) + ~is_empty_run, REGULAR_RUN_FACTOR * regular_length + 1
    ).clip(MIN_RUN_POINTS)
    is_stuck = is_candidate & (runs.sizes >= min_lengths)
    is_stuck &= is_empty_run | (change_fraction >= MIN_CHANGE_FRACTION)
    return StuckRuns(
        runs.starts[is_stuck],
        runs.last_indices[is_stuck] + 1,
        min_lengths[is_stuck].astype(np.int64),
        is_empty_run[is_stuck],
    )


def _get_regular_length(runs_by_series: Segments, lengths: Array) -> Array:
    """Return, for each run, the length that `REGULAR_RUN_COUNT` runs of its series reach."""
    descending = lengths[np.lexsort((-lengths, runs_by_series.segment_ids))]
    regular = descending.take(runs_by_series.starts + REGULAR_RUN_COUNT - 1, mode="clip")
    return runs_by_series.to_points(regular * (runs_by_series.sizes >= REGULAR_RUN_COUNT))


def impute_stuck_runs(calendar: Calendar, values: Array, runs: StuckRuns) -> tuple[Array, Array]:
    """Return `values` with each run replaced by repeats of the cycles before it, and their mask."""
    series, seconds = calendar.series, calendar.wall_seconds
    imputed = values.copy()
    is_imputed = np.zeros(len(values), bool)
    for start, stop in zip(runs.starts.tolist(), runs.stops.tolist(), strict=True):
        first = start - series.count_before[start]
        step_seconds = calendar.step_seconds[series.segment_ids[start]]
        history_seconds = seconds[start] - seconds[first]
        cycles = (c for c in _IMPUTATION_CYCLES_SECONDS if 2 * step_seconds <= c <= history_seconds)
        cycle_seconds = next(cycles, step_seconds)
        # The half step selects the nearest point, since months differ in length.
        elapsed = seconds[start:stop] - seconds[start] + step_seconds / 2
        source_seconds = seconds[start] - cycle_seconds + elapsed % cycle_seconds - step_seconds
        cycle_count = np.clip(history_seconds // cycle_seconds, 1, IMPUTATION_CYCLE_COUNT)
        lags = np.arange(cycle_count)[:, None] * cycle_seconds
        sources = first + np.searchsorted(seconds[first:start], source_seconds - lags)
        # The last point before an outage is often incomplete.
        sources = np.minimum(sources, max(start - 2, first))
        imputed[start:stop] = np.quantile(imputed[sources], 0.5, axis=0, method="lower")
        is_imputed[start:stop] = True
    return imputed, is_imputed
