"""Decide whether a series deviates at a point in a way that is new for it.

Each detector measures one kind of deviation. A deviation starts an episode if it exceeds the
series' noise, the tolerances, and by a margin the deviations of the same kind in the recent past.
"""

from typing import Literal, NamedTuple

import numpy as np

from duckoutlier.methods.series import calendar_effects
from duckoutlier.methods.series.bands import MEAN_DEVIATION_TO_STD, RELATIVE_PRECISION
from duckoutlier.methods.series.calendar import DAY_SECONDS, STEP_TOLERANCE, WEEK_SECONDS, Calendar
from duckoutlier.methods.series.incidents.forecast import LEVEL_POINTS, MAX_LEVEL_STRIDE, Forecast
from duckoutlier.methods.series.incidents.tracks import Tracks
from duckoutlier.methods.series.segments import MEDIAN_DEVIATION_TO_STD
from duckoutlier.numerics import Array
from duckoutlier.numerics.distributions import compute_t_quantile


class Detector(NamedTuple):
    window_points: int
    """The number of points whose mean it measures."""
    margin: float
    """The factor by which a deviation must exceed the largest recent one."""
    reference: Literal["recent", "long_term", "range"]
    """What it measures from: the recent level, the long-term level, or the range of all earlier
    levels."""
    is_absolute: bool = False
    """Whether it measures in the original units, which a logarithm does not compress."""


DETECTORS = (
    Detector(1, 1.2, "recent"),
    Detector(1, 1.0, "long_term", is_absolute=True),
    Detector(4, 1.1, "long_term"),
    Detector(12, 1.1, "long_term"),
    Detector(36, 1.4, "long_term"),
    Detector(12, 1.2, "range"),
)
"""The first applies to every series, and the others to those with `Tracks.is_detailed`."""
# The range of the earlier levels ends this many points ago, so that a gradual change can leave it.
RANGE_LAG_POINTS = 28
MIN_RANGE_POINTS = 28
# A new level lies outside that range by at least this fraction of it, and by this many standard
# deviations of the points.
MIN_RANGE_EXCESS = 0.3
MIN_RANGE_EXCESS_STDS = 1.0
# The points that each reference needs to follow a level shift, beyond those of the episode.
_REFERENCE_LAGS = {
    "recent": 0,
    "long_term": LEVEL_POINTS // 2 * MAX_LEVEL_STRIDE,
    "range": RANGE_LAG_POINTS,
}
# Only a deviation of this many standard deviations of the whole series is examined further.
SCREENING_STDS = 3.5
# The recent past covers this time, within the limits on its points.
HISTORY_SECONDS = 10 * WEEK_SECONDS
MIN_HISTORY_POINTS = 70
MAX_HISTORY_POINTS = 3000
# The largest of n deviations is soon exceeded if n is small, so the margin grows by this / sqrt(n).
SHORT_HISTORY_MARGIN = 0.6
# The noise of a point with fewer earlier points is estimated from later ones too.
MIN_NOISE_POINTS = 28
# The noise is estimated from the mean absolute deviation, winsorized at this multiple of this
# quantile. For normal noise, that is 2.3 standard deviations.
WINSORIZING_FACTOR = 2.0
WINSORIZING_LEVEL = 0.75
# In the original units, the noise of the high phases exceeds the average by about this factor.
ABSOLUTE_NOISE_FACTOR = 1.4
# That estimate from n points has about this fraction of n degrees of freedom.
NOISE_EFFICIENCY = 0.7
# An earlier episode counts as a deviation of at most this multiple of its threshold, so that one
# gross fault does not hide the next.
MAX_EPISODE_MULTIPLE = 1.3
# It counts in full if it repeats another between these times later, as in a bursty series. After
# less time, both are one event.
MIN_REPEAT_SECONDS = DAY_SECONDS / 4
MAX_REPEAT_SECONDS = 2 * DAY_SECONDS
# A spike is routine if ROUTINE_WEEK_FRACTION of the nearest other weeks, and at least
# MIN_ROUTINE_WEEKS, have a deviation of ROUTINE_SIZE_FRACTION of its size.
ROUTINE_RADIUS_WEEKS = 6
MIN_ROUTINE_WEEKS = 3
ROUTINE_WEEK_FRACTION = 0.6
ROUTINE_SIZE_FRACTION = 0.8
# A deviation is a return if less than MAX_RETURN_FRACTION of it remains when it is measured from
# the level of one of RETURN_LAGS points ago.
RETURN_LAGS = (7, 14, 21)
MAX_RETURN_FRACTION = 0.6
# Empty points are routine if they have begun this often, and at this fraction of the recent points.
MIN_ROUTINE_LOSS_COUNT = 3
MIN_ROUTINE_LOSS_FRACTION = 0.08


class Onset(NamedTuple):
    """The point at which an episode is raised. Deviations are in transformed units."""

    start: int
    detector_index: int
    deviation: float
    threshold: float
    """The positive size that `deviation` had to exceed."""

    @property
    def detector(self) -> Detector:
        return DETECTORS[self.detector_index]


class OnsetFinder:
    """Holds each detector's deviations, and tests the points at which one of them is large.

    Attributes:
        is_candidate: (point,): whether `test_point` may find an onset.
    """

    def __init__(self, tracks: Tracks, calendar: Calendar, forecast: Forecast) -> None:
        self._tracks, self._forecast = tracks, forecast
        series = tracks.series
        history_points = np.rint(HISTORY_SECONDS / calendar.step_seconds).astype(np.int64)
        self._history_points = history_points.clip(MIN_HISTORY_POINTS, MAX_HISTORY_POINTS)
        self._weeks = (calendar.day_number + 3) // 7  # Weeks start on Monday.
        self._has_weeks = calendar.step_seconds < STEP_TOLERANCE * WEEK_SECONDS

        points = series.point_indices
        self._noise_factor = tracks.noise_factor * forecast.estimate_seasonal_noise()
        self._level_range = _compute_level_range(tracks, forecast)
        # Both are (detector, point). The changes are always in transformed units.
        self._deviations = np.full((len(DETECTORS), len(points)), np.nan, np.float32)
        self._last_onset_seconds: dict[tuple[int, float], float] = {}
        self._resume_indices = np.zeros((len(DETECTORS), len(series.sizes)), np.int64)
        self._changes = self._deviations.copy()
        for detector_index in range(len(DETECTORS)):
            self._measure_deviations(detector_index, points)
        self._spikes = np.nan_to_num(self._deviations[0])
        self._screening_limits = (
            SCREENING_STDS
            * MEDIAN_DEVIATION_TO_STD
            * np.stack([series.compute_quantiles(np.abs(row), 0.5)[0] for row in self._changes])
        )
        self._is_large = self._screen_deviations(points)
        self._holiday_effect = calendar_effects.estimate_recurring_effects(
            calendar, self._spikes, self._is_large[0]
        )
        self._is_loss = self._find_losses(points)
        self.is_candidate = self._is_large.any(axis=0) | self._is_loss

    def _measure_deviations(self, detector_index: int, points: Array) -> None:
        """Record a detector's deviation at each of `points`, or NaN where it does not apply."""
        detector = DETECTORS[detector_index]
        forecast, series = self._forecast, self._tracks.series
        if detector_index > 0:
            points = points[self._tracks.is_detailed[series.segment_ids[points]]]
        if not len(points):
            return
        window_points, series_ids = detector.window_points, series.segment_ids[points]
        means = _compute_trailing_means(forecast.deseasonalized, points, window_points)
        if detector.reference == "range":
            level = np.clip(means, *self._level_range[:, points])
        else:
            origins = np.maximum(points - window_points + 1, 0)
            level = forecast.level[origins]
            if detector.reference == "long_term":
                level = forecast.estimate_long_term_level(origins)
            level += forecast.drift[series_ids] * (window_points - 1) / 2
        deviations = means - level
        applies = series.count_before[points] >= window_points - 1
        applies &= points >= self._resume_indices[detector_index, series_ids]
        self._changes[detector_index, points] = deviations
        if detector.is_absolute:
            expected = forecast.convert_to_original(points, level + forecast.season[points])
            deviations = self._tracks.values[points] - expected
            deviations /= forecast.transform.magnitude[series_ids]
        elif detector.reference != "range":
            deviations = deviations / self._noise_factor[points]
        self._deviations[detector_index, points] = np.where(applies, deviations, np.nan)

    def _screen_deviations(self, points: Array) -> Array:
        """Return whether each deviation exceeds the noise and tolerances, as (detector, point)."""
        tracks, forecast = self._tracks, self._forecast
        series_ids = tracks.series.segment_ids[points]
        deviations = self._deviations[:, points]
        is_large = np.abs(self._changes[:, points]) > self._screening_limits[:, series_ids]
        is_large &= ~np.isnan(deviations)
        is_large &= np.sign(deviations) != tracks.ignored_sign[series_ids]

        detector_indices, offsets = np.nonzero(is_large)
        large_points = points[offsets]
        changes = self._changes[detector_indices, large_points]
        expected = forecast.convert_to_original(
            large_points, forecast.observed[large_points] - changes
        )
        min_change = tracks.tolerances.compute_min_change(large_points, expected)
        is_large[detector_indices, offsets] = (
            np.abs(tracks.values[large_points] - expected) > min_change
        )
        return is_large

    def _find_losses(self, points: Array) -> Array:
        """Return whether each of `points` is empty where much was expected."""
        tracks, forecast = self._tracks, self._forecast
        is_loss = tracks.is_empty[points]
        empty = points[is_loss]
        if not len(empty):
            return is_loss
        expected = forecast.convert_to_original(
            empty, forecast.level[empty] + forecast.season[empty]
        )
        change = tracks.values[empty] - expected
        is_allowed = np.sign(change) != tracks.ignored_sign[tracks.series.segment_ids[empty]]
        is_loss[is_loss] = is_allowed & (np.abs(change) >= tracks.min_loss[empty])
        return is_loss

    def test_point(self, index: int) -> Onset | None:
        """Return the onset at the candidate `index`, or None if its deviation is usual."""
        for detector_index in np.flatnonzero(self._is_large[:, index]).tolist():
            deviation = float(self._deviations[detector_index, index])
            threshold = self._compute_threshold(detector_index, index, deviation)
            if (
                abs(deviation) > threshold
                and not self._is_routine(index)
                and not self._is_return(index, detector_index)
            ):
                change = float(self._changes[detector_index, index])
                return Onset(index, detector_index, change, threshold * abs(change / deviation))
        if self._is_loss[index] and not self._has_routine_losses(index):
            deviation = float(
                self._forecast.observed[index] - self._forecast.extrapolate(index, index + 1)[0]
            )
            return Onset(index, 0, deviation, abs(deviation) / 2)
        return None

    def _get_history_start(self, index: int) -> int:
        series = self._tracks.series
        history_points = self._history_points[series.segment_ids[index]]
        return int(index - min(series.count_before[index], history_points))

    def _compute_threshold(self, detector_index: int, index: int, deviation: float) -> float:
        """Return the threshold for `deviation`, or a lower one if it does not even reach that."""
        series, detector = self._tracks.series, DETECTORS[detector_index]
        deviations = self._deviations[detector_index]
        start = self._get_history_start(index)
        # The latest deviations share points with this one.
        overlap = RANGE_LAG_POINTS if detector.reference == "range" else detector.window_points - 1
        history = deviations[start : max(index - overlap, start)]
        margin = detector.margin + SHORT_HISTORY_MARGIN / (len(history) + 1) ** 0.5
        threshold = margin * np.fmax.reduce(np.sign(deviation) * history, initial=0)
        if abs(deviation) <= threshold:
            return float(threshold)
        if detector.reference == "range":
            low, high = self._level_range[:, index]
            point_noise = self._screening_limits[0, series.segment_ids[index]] / SCREENING_STDS
            min_excess = max(MIN_RANGE_EXCESS * (high - low), MIN_RANGE_EXCESS_STDS * point_noise)
            return float(max(threshold, min_excess, self._forecast.noise_floor[index]))

        min_stop = start + LEVEL_POINTS + overlap + MIN_NOISE_POINTS
        if index - overlap < min_stop:
            stop = min(min_stop + overlap + 1, index + series.count_after[index] + 1)
            history = np.append(history, deviations[index + overlap + 1 : stop])
        errors = np.sort(np.abs(history[~np.isnan(history)]))
        degrees_of_freedom = NOISE_EFFICIENCY * len(errors) / detector.window_points**0.5
        if degrees_of_freedom < 1:
            return np.inf
        limit = WINSORIZING_FACTOR * errors[int(WINSORIZING_LEVEL * len(errors))]
        std = MEAN_DEVIATION_TO_STD * np.minimum(errors, limit).mean()
        if detector.is_absolute:
            std *= ABSOLUTE_NOISE_FACTOR
        p_value = self._tracks.p_value[series.segment_ids[index]]
        cutoff = -compute_t_quantile(p_value / 2, degrees_of_freedom)
        return float(max(threshold, cutoff * std, RELATIVE_PRECISION))

    def _is_return(self, index: int, detector_index: int) -> bool:
        """Return whether a deviation only ends a burst that was too small to be an episode."""
        forecast = self._forecast
        if DETECTORS[detector_index].reference != "recent":
            return False
        lags = np.array(RETURN_LAGS)
        earlier_levels = forecast.level[
            index - lags[lags <= self._tracks.series.count_before[index]]
        ]
        change = self._changes[detector_index, index]
        remaining = (forecast.deseasonalized[index] - earlier_levels) / change
        return bool((remaining < MAX_RETURN_FRACTION).any())

    def _is_routine(self, index: int) -> bool:
        """Return whether most weeks, or this date in other years or months, have such a spike."""
        series, spike = self._tracks.series, self._spikes[index]
        if spike == 0:
            return False
        min_size = ROUTINE_SIZE_FRACTION * abs(spike)
        if abs(self._holiday_effect[index]) >= min_size:
            return True
        series_id = series.segment_ids[index]
        if not self._is_large[0, index] or not self._has_weeks[series_id]:
            return False
        first, week = series.starts[series_id], self._weeks[index]
        weeks = self._weeks[first : first + series.sizes[series_id]]
        limits = [week - ROUTINE_RADIUS_WEEKS, week + ROUTINE_RADIUS_WEEKS + 1]
        start, stop = first + np.searchsorted(weeks, limits)
        # The first points of a series have no forecast.
        points = np.arange(max(start, first + LEVEL_POINTS), stop)
        points = points[self._weeks[points] != week]
        has_spike = np.sign(spike) * self._spikes[points] >= min_size
        week_count = len(np.unique(self._weeks[points]))
        spike_week_count = len(np.unique(self._weeks[points[has_spike]]))
        return spike_week_count >= max(MIN_ROUTINE_WEEKS, ROUTINE_WEEK_FRACTION * week_count)

    def _has_routine_losses(self, index: int) -> bool:
        is_loss = self._is_loss[self._get_history_start(index) : index]
        loss_count = int(np.count_nonzero(is_loss[1:] & ~is_loss[:-1]))
        return loss_count >= max(MIN_ROUTINE_LOSS_COUNT, MIN_ROUTINE_LOSS_FRACTION * len(is_loss))

    def remove_episode(self, onset: Onset, stop: int, keeps_level: bool) -> None:
        """Update the deviations after the episode from `onset` to `stop`, as `Forecast` does."""
        series, start = self._tracks.series, onset.start
        sign = np.sign(onset.deviation)
        key, seconds = (int(series.segment_ids[start]), sign), self._tracks.wall_seconds[start]
        elapsed_seconds = seconds - self._last_onset_seconds.get(key, -np.inf)
        is_repeated = MIN_REPEAT_SECONDS < elapsed_seconds < MAX_REPEAT_SECONDS
        self._last_onset_seconds[key] = seconds
        peaks = np.fmax.reduce(sign * self._deviations[:, onset.start : stop], axis=1)
        for detector_index in np.flatnonzero(peaks > 0).tolist():
            if not (
                is_repeated or (keeps_level and DETECTORS[detector_index].reference != "recent")
            ):
                threshold = self._compute_threshold(detector_index, onset.start, sign * np.inf)
                peaks[detector_index] = min(peaks[detector_index], MAX_EPISODE_MULTIPLE * threshold)
        changed = self._forecast.remove_episode(start, stop, keeps_level)
        if keeps_level:
            # The other references take time to follow the new norm, and do not apply until then.
            for detector_index, detector in enumerate(DETECTORS):
                lag = _REFERENCE_LAGS[detector.reference]
                resume_index = stop + lag + detector.window_points if lag else 0
                self._resume_indices[detector_index, series.segment_ids[start]] = resume_index
        horizon = max(detector.window_points for detector in DETECTORS)
        horizon += LEVEL_POINTS * MAX_LEVEL_STRIDE
        end = min(changed[-1] + horizon, start + series.count_after[start]) + 1
        points = np.arange(stop, end)
        for detector_index in range(len(DETECTORS)):
            self._measure_deviations(detector_index, points)
        self._is_large[:, points] = self._screen_deviations(points)
        self._is_loss[points] = self._find_losses(points)
        self.is_candidate[points] = self._is_large[:, points].any(axis=0) | self._is_loss[points]

        self._deviations[:, onset.start : stop] = np.nan
        self._deviations[:, onset.start] = sign * peaks


def _compute_trailing_means(values: Array, points: Array, window_points: int) -> Array:
    """Return the mean of the `window_points` values that end at each of `points`."""
    sums = sum(values.take(points - lag, mode="clip") for lag in range(window_points))
    return np.asarray(sums) / window_points


def _compute_level_range(tracks: Tracks, forecast: Forecast) -> Array:
    """Return the lowest and the highest earlier level as (2, point), or NaN if it is unknown."""
    series = tracks.series
    window_points = next(d.window_points for d in DETECTORS if d.reference == "range")
    means = _compute_trailing_means(forecast.deseasonalized, series.point_indices, window_points)
    level_range = np.full((2, len(means)), np.nan, np.float32)
    unknown_count = window_points + MIN_RANGE_POINTS + RANGE_LAG_POINTS
    is_used = tracks.is_detailed & (series.sizes > unknown_count)
    for start, size in zip(series.starts[is_used], series.sizes[is_used], strict=True):
        earlier = means[start + window_points : start + size - RANGE_LAG_POINTS]
        points = slice(start + unknown_count, start + size)
        level_range[0, points] = np.minimum.accumulate(earlier)[MIN_RANGE_POINTS:]
        level_range[1, points] = np.maximum.accumulate(earlier)[MIN_RANGE_POINTS:]
    return level_range
