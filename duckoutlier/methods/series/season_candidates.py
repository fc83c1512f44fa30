"""The candidate seasons of a series: calendar cycles, and cycles found by autocorrelation."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from duckoutlier.methods.series.calendar import (
    DAY_SECONDS,
    HOUR_SECONDS,
    MONTH_SECONDS,
    SATURDAY,
    STEP_TOLERANCE,
    WEEK_SECONDS,
    YEAR_SECONDS,
    Calendar,
    get_day_of_month,
    get_day_of_year,
    get_month,
    get_week_of_year,
    get_weekday,
)
from duckoutlier.numerics import TINY, Array

# With fewer cycles, a point has no other point of the same phase to be compared with.
MIN_CYCLE_COUNT = 1.9
# In a shorter history, pooling the working days may fit better than one phase for each weekday.
MAX_POOLED_WEEKS = 8
# A cycle outside the calendar is searched for in this many most recent points. It must repeat
# MIN_REPEAT_COUNT times, and the autocorrelation must peak above MIN_AUTOCORRELATION. Its length
# is the shortest lag that reaches PEAK_FRACTION of that peak.
AUTOCORRELATION_POINTS = 256
MIN_AUTOCORRELATION_POINTS = 32
MIN_REPEAT_COUNT = 5
MIN_AUTOCORRELATION = 0.5
PEAK_FRACTION = 0.8
# The factor on the loss of a monthly season, since a few special dates are better modeled as
# calendar effects, and on that of a cycle in steps, so that an equivalent calendar season wins.
LOSS_PENALTY = 2
# A series resets monthly if its change at the start of a month exceeds this multiple of its mean
# absolute change.
MIN_RESET_RATIO = 2


class Season(NamedTuple):
    """A seasonal cycle, and the series for which it is a candidate."""

    name: str
    """Empty for a cycle that is measured in steps."""
    length: float | Array
    """In seconds, or if `name` is empty, in steps for each series."""
    compute_labels: Callable[[Calendar], Array]
    """Returns the phase of each point."""
    min_step_seconds: float = 0
    max_step_seconds: float = np.inf
    max_span_seconds: float = np.inf
    loss_penalty: float = 1
    """The factor on its loss when the candidates are compared."""

    def get_length_seconds(self, calendar: Calendar) -> Array:
        """Return the length of one cycle for each series."""
        return self.length * (
            np.ones_like(calendar.step_seconds) if self.name else calendar.step_seconds
        )


def _label_weekends(calendar: Calendar) -> Array:
    return calendar.label_dates_and_times(
        lambda dates: (get_weekday(dates) >= SATURDAY).astype(np.int64)
    )


SEASONS = (
    Season(
        "hour",
        HOUR_SECONDS,
        lambda calendar: calendar.compute_phase(HOUR_SECONDS),
        max_step_seconds=HOUR_SECONDS / 3,
    ),
    Season(
        "day",
        DAY_SECONDS,
        lambda calendar: calendar.time_of_day,
        max_step_seconds=STEP_TOLERANCE * DAY_SECONDS,
    ),
    Season(
        "weekend",
        WEEK_SECONDS,
        _label_weekends,
        max_step_seconds=2 * DAY_SECONDS,
        max_span_seconds=MAX_POOLED_WEEKS * WEEK_SECONDS,
    ),
    Season(
        "week",
        WEEK_SECONDS,
        lambda calendar: calendar.label_dates_and_times(get_weekday),
        max_step_seconds=STEP_TOLERANCE * WEEK_SECONDS,
    ),
    Season(
        "month",
        MONTH_SECONDS,
        lambda calendar: calendar.label_dates(get_day_of_month),
        min_step_seconds=STEP_TOLERANCE * DAY_SECONDS,
        max_step_seconds=2 * DAY_SECONDS,
        loss_penalty=LOSS_PENALTY,
    ),
    Season(
        "weeks",
        YEAR_SECONDS,
        lambda calendar: calendar.label_dates(get_week_of_year),
        min_step_seconds=STEP_TOLERANCE * WEEK_SECONDS,
        max_step_seconds=STEP_TOLERANCE * MONTH_SECONDS,
    ),
    Season(
        "months",
        YEAR_SECONDS,
        lambda calendar: calendar.label_dates(get_month),
        min_step_seconds=STEP_TOLERANCE * MONTH_SECONDS,
        max_step_seconds=STEP_TOLERANCE * YEAR_SECONDS,
    ),
)
# This is a candidate only if the option `period` is 'year'.
_DAY_OF_YEAR_SEASON = Season(
    "weeks",
    YEAR_SECONDS,
    lambda calendar: calendar.label_dates_and_times(get_day_of_year),
    max_step_seconds=STEP_TOLERANCE * WEEK_SECONDS,
)
# The names of the seasons that each value of the option `period` allows.
SEASONS_BY_PERIOD = {
    "none": (),
    "hour": ("hour",),
    "day": ("day",),
    "week": ("week",),
    "month": ("month",),
    "year": ("weeks", "months"),
}


def generate_calendar_seasons(
    calendar: Calendar, values: Array, period: str | int | None
) -> Iterator[tuple[Season, Array]]:
    """Yield each season that `period` allows, with a mask of the series that are eligible for it.

    Args:
        period: A key of `SEASONS_BY_PERIOD`, a number of steps, or None for all of `SEASONS`.
    """
    if period is None:
        seasons = list(SEASONS)
    elif isinstance(period, int):
        seasons = [_make_step_season(np.full(len(calendar.step_seconds), period))]
    else:
        seasons = [season for season in SEASONS if season.name in SEASONS_BY_PERIOD[period]]
        if period == "year":
            seasons.append(_DAY_OF_YEAR_SEASON)
    for season in seasons:
        min_cycle_count = 1 if season.name == "weekend" else MIN_CYCLE_COUNT
        is_eligible = calendar.step_seconds >= season.min_step_seconds
        is_eligible &= calendar.step_seconds < season.max_step_seconds
        is_eligible &= calendar.span_seconds >= min_cycle_count * season.get_length_seconds(
            calendar
        )
        is_eligible &= calendar.span_seconds < season.max_span_seconds
        if season.name == "month" and period is None and is_eligible.any():
            is_eligible &= _has_monthly_reset(calendar, values)
        if is_eligible.any():
            yield season, is_eligible


def _has_monthly_reset(calendar: Calendar, values: Array) -> Array:
    """Return whether each series jumps at the start of a month, as a month-to-date total does.

    A smoother monthly pattern needs no season, because the local level follows it.
    """
    series = calendar.series
    differences = series.compute_differences(values)
    starts_month = series.compute_differences(calendar.label_dates(get_month)) != 0
    typical_total = series.compute_means(np.abs(differences)) * series.compute_sums(starts_month)
    return np.abs(series.compute_sums(differences * starts_month)) > MIN_RESET_RATIO * typical_total


def generate_residual_cycle(calendar: Calendar, residuals: Array) -> Iterator[tuple[Season, Array]]:
    """Yield the cycle that remains in `residuals`, if any, with a mask of the series that have one.

    The cycle is measured in steps, and its length may differ between the series.
    """
    series = calendar.series
    long_series = np.flatnonzero(series.sizes >= MIN_AUTOCORRELATION_POINTS)
    lags = np.arange(AUTOCORRELATION_POINTS)
    # The most recent residuals in reverse order, as (series, lag), centered and padded with 0.
    recent = residuals.take(series.last_indices[long_series, None] - lags, mode="clip")
    mask = lags < series.sizes[long_series, None]
    counts = mask.sum(axis=1, keepdims=True)
    recent = (recent - (recent * mask).sum(axis=1, keepdims=True) / counts) * mask

    power_spectrum = np.abs(np.fft.rfft(recent, 2 * AUTOCORRELATION_POINTS)) ** 2
    autocovariances = np.fft.irfft(power_spectrum)[:, :AUTOCORRELATION_POINTS]
    is_valid_lag = (lags > 1) & (lags * MIN_REPEAT_COUNT <= counts)
    autocorrelations = autocovariances / (autocovariances[:, :1] + TINY) * is_valid_lag
    peak = autocorrelations.max(axis=1, keepdims=True)
    shortest_lag = np.argmax(autocorrelations >= PEAK_FRACTION * peak, axis=1)
    cycle_steps = np.ones_like(series.sizes)
    cycle_steps[long_series] = np.where(peak[:, 0] > MIN_AUTOCORRELATION, shortest_lag, 1)
    has_cycle = cycle_steps > 1
    if has_cycle.any():
        yield _make_step_season(cycle_steps, LOSS_PENALTY), has_cycle


def _make_step_season(cycle_steps: Array, penalty: float = 1) -> Season:
    def compute_phases(calendar: Calendar) -> Array:
        return _count_elapsed_steps(calendar) % calendar.series.to_points(cycle_steps)

    return Season("", cycle_steps, compute_phases, loss_penalty=penalty)


def _count_elapsed_steps(calendar: Calendar) -> Array:
    """Return the number of steps from the start of its series to each point.

    The steps in a gap are counted, except for the weekends of a series that has only working days.
    """
    series = calendar.series
    skips_weekends = series.compute_sums(calendar.label_dates(get_weekday) >= SATURDAY) == 0
    skips_weekends &= calendar.step_seconds < 2 * DAY_SECONDS
    elapsed_weekend_seconds = (calendar.day_number + 3) // 7 * 2 * DAY_SECONDS
    seconds = calendar.wall_seconds - series.to_points(skips_weekends) * elapsed_weekend_seconds
    steps = np.rint(
        series.compute_differences(seconds) / series.to_points(calendar.step_seconds)
    ).astype(np.int64)
    elapsed_steps = np.cumsum(steps)
    return elapsed_steps - series.to_points(elapsed_steps[series.starts])
