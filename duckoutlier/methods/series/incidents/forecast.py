"""Predict each point from the earlier points, in a way that can leave an episode out.

The transform, the kind of season, the calendar effects and the drift are chosen from the whole
series. Arrays have shape (point,), and hold transformed values unless a docstring says otherwise.
"""

import numpy as np

from duckoutlier.methods.series import bands, calendar_effects, seasons, transforms
from duckoutlier.methods.series.calendar import Calendar
from duckoutlier.methods.series.segments import Segments
from duckoutlier.methods.series.series_fit import ZERO_TOLERANCE
from duckoutlier.numerics import Array

# The level is the median of this many earlier points, and the season that of this many cycles.
LEVEL_POINTS = 7
SEASON_CYCLES = 5
# A median of fewer cycles would repeat an outlier. Later cycles are then used too.
MIN_SEASON_CYCLES = 3
# The long-term level is the median of LEVEL_POINTS earlier levels, up to this many points apart.
MAX_LEVEL_STRIDE = 40


class Forecast:
    """The one-step forecasts of many series.

    Args:
        values: In the original units.
        regular_values: `values` with their stuck runs imputed, from which the model is chosen.
        is_fraction: Whether the values are known to be fractions, (series,).
        period: The name of the season, its number of steps, or None to detect it.

    Attributes:
        observed: The values without their calendar effects.
        deseasonalized: `observed` without the season. It is the forecast in a removed episode.
        level: The forecast of `deseasonalized`, which is NaN at the start of a series.
        drift: (series,): the change of the level in one step.
        has_season: (series,)
        noise_floor: The size of a deviation that is negligible.
    """

    def __init__(
        self,
        calendar: Calendar,
        values: Array,
        regular_values: Array,
        is_fraction: Array,
        period: str | int | None,
    ) -> None:
        self.series = series = calendar.series
        self.transform = transforms.choose_transform(series, regular_values, is_fraction)
        self.noise_floor = bands.compute_noise_floor(series, self.transform, regular_values)
        regular = self.transform.transform_original_values(series, regular_values)
        assignment, median_fit = seasons.select_seasons(
            calendar, regular, period, extrapolates=True
        )
        self._calendar_effect, _ = calendar_effects.estimate_regular_effects(
            calendar, median_fit.compute_residuals(regular), self.noise_floor
        )
        regular = regular - self._calendar_effect
        self.observed = self.transform.transform_original_values(series, values)
        self.observed -= self._calendar_effect
        self.has_season = assignment.cycle_length > 1
        self._cycle_length = assignment.cycle_length
        self._phases = assignment.labels

        cleaned, _ = seasons.replace_suspects(series, regular, median_fit, self.noise_floor)
        trend = series.compute_moving_mean(cleaned + median_fit.season, assignment.cycle_length)
        is_seasonal = series.to_points(self.has_season)
        self._detrended = (regular - trend) * is_seasonal
        same_phase = assignment.neighbors
        two_sided = np.mean(same_phase.compute_medians(self._detrended, seasons.CYCLE_RADIUS), 0)
        has_cycles = same_phase.count_before + same_phase.count_after >= MIN_SEASON_CYCLES
        self.season = np.where(has_cycles, two_sided, median_fit.season)
        self._cycle_counts = np.minimum(same_phase.count_before, SEASON_CYCLES) * is_seasonal
        self._previous_cycle = same_phase.find_previous_indices()

        earlier = cleaned.take(series.point_indices - LEVEL_POINTS, mode="clip")
        changes = np.where(series.count_before >= LEVEL_POINTS, cleaned - earlier, np.nan)
        self.drift = series.compute_quantiles(changes, 0.5)[0] / LEVEL_POINTS

        self._retained = self.observed.copy()
        self.deseasonalized = np.zeros_like(self.observed)
        self.level = np.zeros_like(self.observed)
        self._update_points(series.point_indices)

    def _update_points(self, points: Array) -> None:
        """Compute the season and the level of the consecutive `points`."""
        seasonal_points = points[self._cycle_counts[points] >= MIN_SEASON_CYCLES]
        self.season[seasonal_points] = self._estimate_season(seasonal_points)
        self.deseasonalized[points] = self._retained[points] - self.season[points]

        windows = self.deseasonalized.take(
            points[:, None] - np.arange(1, LEVEL_POINTS + 1), mode="clip"
        )
        windows.sort()
        lag = (LEVEL_POINTS + 1) / 2
        level = windows[:, LEVEL_POINTS // 2] + lag * self.drift[self.series.segment_ids[points]]
        self.level[points] = np.where(
            self.series.count_before[points] >= LEVEL_POINTS, level, np.nan
        )

    def _estimate_season(self, points: Array) -> Array:
        """Return the median of the earlier detrended values in the phase of each of `points`."""
        counts = self._cycle_counts[points]
        cycles = np.empty((len(points), SEASON_CYCLES), np.float32)
        earlier = points
        for lag in range(SEASON_CYCLES):
            earlier = self._previous_cycle[earlier]
            cycles[:, lag] = np.where(lag < counts, self._detrended[earlier], np.inf)
        cycles.sort()
        rows = np.arange(len(points))
        return (cycles[rows, (counts - 1) // 2] + cycles[rows, counts // 2]) / 2

    def estimate_seasonal_noise(self) -> Array:
        """Return the factor by which the season increases the errors. It is at least 1."""
        series = self.series
        errors = np.abs(np.nan_to_num(self.deseasonalized - self.level))
        errors = np.minimum(errors, series.compute_high_quantile(errors))
        season = np.clip(self.season - series.to_points(series.compute_means(self.season)), -1, 1)
        elasticity = transforms.estimate_elasticity(series, errors, season).clip(-1, 1)
        return np.exp(np.maximum(series.to_points(elasticity) * season, 0))

    def estimate_long_term_level(self, points: Array) -> Array:
        """Return a forecast like `level`, which follows a change only after hundreds of points."""
        series = self.series
        known_count = series.count_before[points] - LEVEL_POINTS
        strides = np.clip(known_count // LEVEL_POINTS, 0, MAX_LEVEL_STRIDE)
        levels = self.level[points[:, None] - strides[:, None] * np.arange(LEVEL_POINTS)]
        levels.sort()
        middle = LEVEL_POINTS // 2
        return levels[:, middle] + middle * strides * self.drift[series.segment_ids[points]]

    def extrapolate(self, start: int, stop: int) -> Array:
        """Return the forecast of `observed[start:stop]` from the points before `start`."""
        drift = self.drift[self.series.segment_ids[start]]
        return (
            self.level[start] + drift * np.arange(stop - start) + self._freeze_season(start, stop)
        )

    def _freeze_season(self, start: int, stop: int) -> Array:
        _, first_indices, phase_indices = np.unique(
            self._phases[start:stop], return_index=True, return_inverse=True
        )
        return self.season[start + first_indices[phase_indices]]

    def remove_episode(self, start: int, stop: int, keeps_level: bool) -> Array:
        """Keep the points from `start` to `stop` from distorting the later forecasts.

        Args:
            keeps_level: Whether their level is the new norm.

        Returns:
            The indices of the points whose forecasts may have changed.
        """
        if not keeps_level:
            self._retained[start:stop] = self.extrapolate(start, stop)
            self._detrended[start:stop] = self._freeze_season(start, stop)
        series_id = self.series.segment_ids[start]
        horizon = SEASON_CYCLES * self._cycle_length[series_id] + LEVEL_POINTS
        points = np.arange(start, min(stop + horizon, self.series.last_indices[series_id] + 1))
        self._update_points(points)
        return points

    def convert_to_original(self, points: Array, forecasts: Array) -> Array:
        """Return `forecasts` of `observed[points]` in the original units."""
        transform = self.transform.select_series(self.series.segment_ids[points])
        single_points = Segments(np.ones(len(points), np.int64))
        values = transform.invert_values(single_points, forecasts + self._calendar_effect[points])
        return np.where(np.abs(values) < ZERO_TOLERANCE, 0, values) * transform.magnitude
