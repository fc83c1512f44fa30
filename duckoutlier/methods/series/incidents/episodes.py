"""Episodes: the stretches in which one series is away from its normal values."""

from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from duckoutlier.methods.series import stuck_runs
from duckoutlier.methods.series.calendar import Calendar
from duckoutlier.methods.series.incidents.forecast import Forecast
from duckoutlier.methods.series.incidents.onsets import Onset, OnsetFinder
from duckoutlier.methods.series.incidents.tracks import Tracks
from duckoutlier.numerics import TINY, Array

# An episode of this many points is a level shift.
MIN_SHIFT_POINTS = 5
# After this many points, the shifted level is the norm, unless the points are empty.
MAX_SHIFT_POINTS = 28
# A series has recovered at a point that is within its threshold, and has lost this fraction of the
# episode's deviation. A return to the threshold alone would close a small shift by chance.
RECOVERY_FRACTION = 0.6
# A point hides an episode if the episode would change it by less than this fraction of its onset.
HIDDEN_FRACTION = 0.1
# A further change is measured from the level of at least this many points of the episode.
MIN_STEADY_POINTS = 3


class Kind(StrEnum):
    """The values of the result column `kind`."""

    SPIKE = "spike"
    DIP = "dip"
    LEVEL_SHIFT = "level_shift"
    NEW_LEVEL = "new_level"
    FLAT_LINE = "flat_line"
    MISSING_LOAD = "missing_load"
    EMPTY_COLUMN = "empty_column"
    NEW_VALUE = "new_value"
    VANISHED_VALUE = "vanished_value"
    RENAMED_VALUE = "renamed_value"


class Episode(NamedTuple):
    """Indices refer to the points of `Tracks`, and values are in the original units."""

    kind: Kind
    start: int
    """The point at which it is raised."""
    stop: int
    """The index after its last point."""
    expected: Array
    """The expected value of each of its points."""
    tolerance: float
    """The largest change at `start` that would not have raised it."""
    score: float
    """Its largest change, as a multiple of the change that raises it."""
    typical_index: int
    """The point that represents it: the peak of a short episode, and the median of a long one."""
    is_settled: bool = False
    """Whether it ended because its level became the norm."""
    is_escalation: bool = False
    """Whether it is a further change during a level shift."""


class EpisodeTracker:
    """Finds the episodes of many series. `period` is as in `Forecast`."""

    def __init__(self, tracks: Tracks, period: str | int | None) -> None:
        self._tracks = tracks
        series = tracks.series
        self.calendar = calendar = Calendar(series, tracks.wall_seconds)
        may_be_flat = series.to_points(tracks.is_detailed & ~tracks.is_fraction)
        self._runs = stuck_runs.find_stuck_runs(series, tracks.values, tracks.is_empty, may_be_flat)
        self._regular_values, _ = stuck_runs.impute_stuck_runs(calendar, tracks.values, self._runs)
        self.forecast = Forecast(
            calendar, tracks.values, self._regular_values, tracks.is_fraction, period
        )
        self._onsets = OnsetFinder(tracks, calendar, self.forecast)

    def find_episodes(self) -> list[Episode]:
        """Return all episodes, ordered by `start`. Those of one series may overlap."""
        series = self._tracks.series
        episodes: list[Episode] = []
        has_candidates = series.compute_sums(self._onsets.is_candidate) > 0
        for start, size in zip(
            series.starts[has_candidates], series.sizes[has_candidates], strict=True
        ):
            episodes += self._track_series(int(start), int(start + size))
        spans = {(episode.start, episode.stop) for episode in episodes}
        episodes += (
            run for run in self._describe_stuck_runs() if (run.start, run.stop) not in spans
        )
        return sorted(episodes, key=lambda episode: episode.start)

    def _describe_stuck_runs(self) -> Iterator[Episode]:
        tracks = self._tracks
        for start, stop, min_length, is_empty in zip(
            *(a.tolist() for a in self._runs), strict=True
        ):
            raised = start if is_empty else start + min_length - 1
            expected = self._regular_values[raised:stop]
            changes = tracks.values[raised:stop] - expected
            peak = int(np.abs(changes).argmax())
            if (
                is_empty
                and np.sign(changes[peak]) == tracks.ignored_sign[tracks.series.segment_ids[start]]
            ):
                continue
            kind = Kind.MISSING_LOAD if is_empty else Kind.FLAT_LINE
            score = (stop - start) / (min_length - 1)
            yield Episode(kind, raised, stop, expected, abs(changes[0]) / 2, score, raised + peak)

    def _track_series(self, cursor: int, end: int) -> Iterator[Episode]:
        """Yield the episodes of the series whose points range from `cursor` to `end`."""
        while True:
            candidates = cursor + np.flatnonzero(self._onsets.is_candidate[cursor:end])
            onsets = (self._onsets.test_point(int(index)) for index in candidates)
            onset = next(filter(None, onsets), None)
            if onset is None:
                return
            baseline = self._extrapolate_reference(onset, end)
            episodes = [self._follow_episode(onset, baseline)]
            episodes += self._follow_escalation(onset, episodes[0], baseline)
            yield from episodes
            last = max(episodes, key=lambda episode: episode.stop)
            cursor = last.stop
            if cursor == end:
                return
            keeps_level = (
                last.is_settled or episodes[0].is_settled or onset.detector.reference == "range"
            )
            self._onsets.remove_episode(onset, cursor, keeps_level)

    def _extrapolate_reference(self, onset: Onset, end: int) -> Array:
        """Return the forecast without the episode, from `onset` for as long as it can last."""
        forecast, index = self.forecast, onset.start
        # An episode and its escalation each last MAX_SHIFT_POINTS, unless their points are empty.
        stop = self._skip_empty_points(index + 2 * MAX_SHIFT_POINTS, end)
        window = forecast.deseasonalized[index - onset.detector.window_points + 1 : index + 1]
        reference_level = window.mean() - onset.deviation
        return forecast.extrapolate(index, stop) + reference_level - forecast.level[index]

    def _skip_empty_points(self, index: int, end: int) -> int:
        """Return the index after the first point from `index` on that has data, at most `end`."""
        if index >= end:
            return end
        has_data = ~self._tracks.is_empty[index:end]
        return index + int(has_data.argmax()) + 1 if has_data.any() else end

    def _follow_episode(self, onset: Onset, baseline: Array) -> Episode:
        """Follow an episode until the series recovers or settles.

        Args:
            baseline: The forecast without the episode, for the points from the onset on.
        """
        tracks, forecast = self._tracks, self.forecast
        points = onset.start + np.arange(len(baseline))
        sign = np.sign(onset.deviation)
        deviations = sign * (forecast.observed[points] - baseline)
        expected = forecast.convert_to_original(points, baseline)
        min_change = tracks.tolerances.compute_min_change(points, expected)
        changes = sign * (tracks.values[points] - expected)

        residual_fraction = 1 - RECOVERY_FRACTION
        is_normal = (deviations < onset.threshold) | (changes < min_change)
        is_normal &= deviations < residual_fraction * abs(onset.deviation)
        # Where the change would not show, as on a day that is always empty, nothing has recovered.
        shifted = forecast.convert_to_original(points, baseline + onset.deviation)
        is_hidden = np.abs(shifted - expected) < HIDDEN_FRACTION * np.abs(shifted - expected)[0]
        is_normal &= ~(is_hidden & (np.abs(changes) <= min_change))
        if tracks.is_empty[onset.start]:
            is_normal &= ~np.logical_and.accumulate(tracks.is_empty[points])
        else:
            # A loss of all data is a problem of its own, which the next episode describes.
            is_normal |= tracks.is_empty[points] & (np.abs(changes) >= tracks.min_loss[points])
        is_normal[0] = False
        is_settled = (np.arange(len(points)) >= MAX_SHIFT_POINTS) & ~tracks.is_empty[points]
        has_ended = is_normal | is_settled
        length = int(has_ended.argmax()) if has_ended.any() else len(points)

        ratios = np.minimum(deviations / onset.threshold, changes / (min_change + TINY))[:length]
        is_long = length >= MIN_SHIFT_POINTS
        visible = np.flatnonzero(~is_hidden[:length])
        ranked = visible[np.argsort(deviations[visible], kind="stable")]
        typical_index = onset.start + int(ranked[len(ranked) // 2 if is_long else -1])
        if tracks.is_empty[typical_index]:
            kind = Kind.MISSING_LOAD
        elif onset.detector.reference == "range":
            kind = Kind.NEW_LEVEL
        elif is_long:
            kind = Kind.LEVEL_SHIFT
        else:
            kind = Kind.SPIKE if sign > 0 else Kind.DIP
        is_outage = tracks.is_empty[onset.start + length - 1]
        limit = forecast.convert_to_original(points[:1], baseline[:1] + sign * onset.threshold)
        return Episode(
            kind,
            onset.start,
            onset.start + length,
            expected[:length],
            tolerance=max(abs(limit[0] - expected[0]), min_change[0]),
            score=max(ratios.max(), 1),
            typical_index=typical_index,
            is_settled=bool(has_ended.any() and not is_normal[length] and not is_outage),
        )

    def _follow_escalation(self, onset: Onset, episode: Episode, baseline: Array) -> list[Episode]:
        """Return the further changes during a steady `episode`, which are problems of their own.

        They are measured from the shifted level, so they are reported even if the user has
        accepted that level.
        """
        sign, length = np.sign(onset.deviation), episode.stop - episode.start
        deviations = sign * (
            self.forecast.observed[episode.start : episode.stop] - baseline[:length]
        )
        escalations: list[Episode] = []
        offset = MIN_STEADY_POINTS
        steady = deviations[:offset].tolist()
        while offset < min(length, MAX_SHIFT_POINTS) and np.ptp(steady) < onset.threshold:
            shift = float(np.median(steady))
            jump = deviations[offset] - shift
            if deviations[offset] > max(steady) + onset.threshold:
                further = Onset(episode.start + offset, 0, sign * jump, onset.threshold)
                escalation = self._follow_episode(further, baseline[offset:] + sign * shift)
                change = abs(self._tracks.values[further.start] - escalation.expected[0])
                if change > escalation.tolerance:
                    escalations.append(escalation._replace(is_escalation=True))
                    offset = escalation.stop - episode.start
                    continue
            steady.append(deviations[offset])
            offset += 1
        return escalations
