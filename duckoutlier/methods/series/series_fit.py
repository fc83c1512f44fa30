"""Fit many clean, sorted series: compute the expected value and the band of each point."""

from typing import NamedTuple

import numpy as np

from duckoutlier.methods.series import (
    bands,
    calendar_effects,
    contamination,
    stuck_runs,
    transforms,
)
from duckoutlier.methods.series.bands import Band
from duckoutlier.methods.series.calendar import DAY_SECONDS, STEP_TOLERANCE, Calendar
from duckoutlier.methods.series.prediction import CYCLE_DECAY, Prediction, predict_values
from duckoutlier.methods.series.season_candidates import SEASONS
from duckoutlier.methods.series.segments import Segments
from duckoutlier.methods.series.stuck_runs import StuckRuns
from duckoutlier.methods.series.transforms import SeriesTransform
from duckoutlier.numerics import TINY, Array

MIN_POINT_COUNT = 10
# A fraction is not flagged for changing by FRACTION_TOLERANCE plus this many rows of its
# denominator.
FRACTION_TOLERANCE = 0.05
FRACTION_TOLERANCE_ROWS = 2
# The usual range of a series leaves out this fraction of its values at each end.
TAIL_FRACTION = 0.03
# A fraction is flagged if it exceeds both its usual range and its expected value by this much.
MAX_FRACTION_INCREASE = 0.35
# An amount whose usual range is more than this many resolution steps above 0 is flagged if it
# drops by more than MAX_RELATIVE_DROP.
MIN_STEPS_FROM_ZERO = 20
MAX_RELATIVE_DROP = 0.999
# The median of a discrete column jumps between its common values. It is not flagged for a change
# that is within both of these fractions: of the median itself, and of the column's range.
MEDIAN_TOLERANCE = 0.1
RANGE_TOLERANCE = 0.05
# If more than this fraction of the neighbors in a phase are 0, as on the day when a shop is closed,
# then 0 is expected in that phase regardless of the level.
STRUCTURAL_ZERO_FRACTION = 0.8
# A band that is moved to a higher expected value is widened in proportion, up to this factor.
MAX_BAND_GROWTH = 3
# An expected value below this fraction of the series' magnitude is rounded to 0.
ZERO_TOLERANCE = 1e-6
# Gross errors are found by wide medians, and then revised by fits of the model without them.
SCREENING_ROUND_COUNT = 3

EXPECTATION_BASES = (
    *(season.name for season in SEASONS),
    *(effect.phrase for effect in calendar_effects.REGULAR_EFFECTS),
    "",
)
"""What an expected value is based on: a season's name, a calendar effect's phrase, or neither."""


class Observations(NamedTuple):
    """Finite points, sorted by time within each series. The arrays have shape (point,)."""

    wall_seconds: Array
    """The local wall-clock time, in seconds since 1970."""
    values: Array
    denominator: Array
    """If the value is a fraction of some rows, their number. Otherwise NaN."""
    value_range: Array
    """If the value is a median, the range of the underlying values. Otherwise NaN."""


class SeriesFit(NamedTuple):
    """The result of `fit_series`."""

    band: Band
    """In the original units."""
    basis_index: Array
    """(point,): an index into `EXPECTATION_BASES`."""
    starts_shift: Array
    """(point,): whether a lasting level shift starts at the point."""
    is_amount: Array
    """(series,): see `SeriesTransform`."""
    has_season: Array
    """(series,)"""
    is_intraday: Array
    """(series,): whether the step is shorter than a day."""
    stuck_runs: StuckRuns
    """The band of their points continues the cycle before them."""


class _Model(NamedTuple):
    """The transform of some series, and the predictions of their points."""

    transform: SeriesTransform
    prediction: Prediction
    noise_floor: Array
    """(point,): the size of a transformed residual that is negligible."""


def fit_series(
    series: Segments, observations: Observations, period: str | int | None, flags_flat_lines: bool
) -> SeriesFit:
    """Return the band of each point. Every series must have at least `MIN_POINT_COUNT` points.

    Args:
        period: The name of the season, its number of steps, or None to detect it.
        flags_flat_lines: Whether a run of any value can be stuck, and not only an empty one.
    """
    calendar = Calendar(series, observations.wall_seconds)
    has_denominator = ~np.isnan(observations.denominator)
    is_empty = observations.values == np.where(has_denominator, 1, 0)
    may_be_flat = np.full(len(is_empty), flags_flat_lines)
    runs = stuck_runs.find_stuck_runs(series, observations.values, is_empty, may_be_flat)
    values, is_imputed = stuck_runs.impute_stuck_runs(calendar, observations.values, runs)

    model = _fit_model(calendar, values, has_denominator, period)
    fit = _compute_fit(calendar, observations, values, model, is_imputed, runs)
    is_suspect = contamination.find_gross_errors(
        series, model.prediction.median_residuals, model.noise_floor
    )
    needs_screen = contamination.has_many_errors(series, is_suspect)
    if not needs_screen.any():
        return fit

    points = series.to_points(needs_screen)
    screened = Calendar(Segments(series.sizes[needs_screen]), calendar.wall_seconds[points])
    cleaned = values.copy()
    cleaned[points] = _impute_gross_errors(
        screened, values[points], has_denominator[points], period
    )
    is_error = cleaned != values
    needs_refit = contamination.has_masked_errors(
        series, is_error, ~fit.band.contains_values(values), model.prediction
    )
    if not needs_refit.any():
        return fit
    is_error &= series.to_points(needs_refit)
    values = np.where(is_error, cleaned, values)
    model = _fit_model(calendar, values, has_denominator, period)
    return _compute_fit(calendar, observations, values, model, is_imputed | is_error, runs)


def _fit_model(
    calendar: Calendar, values: Array, has_denominator: Array, period: str | int | None
) -> _Model:
    series = calendar.series
    transform = transforms.choose_transform(series, values, has_denominator[series.starts])
    transformed = transform.transform_original_values(series, values)
    noise_floor = bands.compute_noise_floor(series, transform, values)
    return _Model(
        transform, predict_values(calendar, transformed, noise_floor, period), noise_floor
    )


def _impute_gross_errors(
    calendar: Calendar, values: Array, has_denominator: Array, period: str | int | None
) -> Array:
    """Return `values`, with predictions in place of the errors of each contaminated series."""
    series = calendar.series
    cleaned = contamination.clip_extreme_values(series, values)
    for round_index in range(SCREENING_ROUND_COUNT):
        transform, prediction, noise_floor = _fit_model(calendar, cleaned, has_denominator, period)
        transformed = transform.transform_original_values(series, values)
        predicted = prediction.two_sided
        if round_index == 0:
            predicted = contamination.predict_by_wide_medians(
                series, transformed, prediction, noise_floor
            )
        expected = transform.invert_values(series, predicted)
        expected *= series.to_points(transform.magnitude)
        is_large = np.abs(values - expected) > contamination.MIN_RELATIVE_ERROR * np.abs(expected)
        residuals = transformed - predicted
        is_error = contamination.find_gross_errors(series, residuals, noise_floor)
        cleaned = np.where(is_error & is_large, expected, values)
    is_contaminated = contamination.is_contaminated(series, residuals, noise_floor)
    return np.where(series.to_points(is_contaminated), cleaned, values)


def _compute_fit(
    calendar: Calendar,
    observations: Observations,
    fitted_values: Array,
    model: _Model,
    is_imputed: Array,
    runs: StuckRuns,
) -> SeriesFit:
    """Return the bands around the predictions of `model`, which was fitted to `fitted_values`."""
    series, transform = calendar.series, model.transform
    prediction = model.prediction._replace(in_outage=model.prediction.in_outage | is_imputed)
    magnitude = series.to_points(transform.magnitude)
    values = transforms.normalize_values(fitted_values, magnitude)
    two_sided = transform.invert_values(series, prediction.two_sided)
    forecast = transform.invert_values(series, prediction.forecast)
    has_season = prediction.seasons.cycle_length > 1
    is_seasonal_zero = (values == 0) & series.to_points(has_season)
    if is_seasonal_zero.any():
        zero_fraction = prediction.seasons.neighbors.compute_weighted_means(
            is_seasonal_zero, CYCLE_DECAY
        )
        is_structural_zero = is_seasonal_zero & (zero_fraction > STRUCTURAL_ZERO_FRACTION)
        two_sided[is_structural_zero] = 0
        forecast[is_structural_zero] = 0

    band = bands.compute_band(series, transform, prediction, values, two_sided, forecast)
    band = _limit_band_widths(series, transform, observations, values, band)
    band = _exempt_explained_points(calendar, transform, prediction, values, band)

    starts_shift = np.zeros(len(values), bool)
    starts_shift[prediction.shifts.starts] = True
    return SeriesFit(
        _denormalize_band(band, magnitude),
        _find_basis_indices(series, prediction),
        starts_shift,
        transform.is_amount,
        has_season,
        is_intraday=calendar.step_seconds < STEP_TOLERANCE * DAY_SECONDS,
        stuck_runs=runs,
    )


def _denormalize_band(band: Band, magnitude: Array) -> Band:
    """Convert `band` to the original units, with a finite center and finite, positive widths."""
    expected = np.where(np.abs(band.expected) < ZERO_TOLERANCE, 0, band.expected)
    max_width = np.finfo(float).max
    return Band(
        np.nan_to_num(expected * magnitude),
        np.clip(band.lower_width * magnitude, TINY, max_width),
        np.clip(band.upper_width * magnitude, TINY, max_width),
        band.cutoff,
    )


def _find_basis_indices(series: Segments, prediction: Prediction) -> Array:
    """Return the index in `EXPECTATION_BASES` of each point's calendar effect, or else season."""
    season_indices = np.full(len(series.sizes), -1, np.int8)
    for season, has_season in prediction.seasons.chosen:
        season_indices[has_season] = EXPECTATION_BASES.index(season.name)
    has_effect = prediction.effect_index >= 0
    return np.where(
        has_effect, len(SEASONS) + prediction.effect_index, series.to_points(season_indices)
    )


def _limit_band_widths(
    series: Segments,
    transform: SeriesTransform,
    observations: Observations,
    values: Array,
    band: Band,
) -> Band:
    """Apply the upper and lower limits on the widths that do not depend on the series' noise."""
    magnitude = series.to_points(transform.magnitude)
    expected = band.expected
    usual_low, usual_high = map(
        series.to_points, series.compute_quantiles(values, TAIL_FRACTION, 1 - TAIL_FRACTION)
    )

    is_long = series.sizes >= 1 / TAIL_FRACTION
    is_far_from_zero = series.to_points(transform.is_amount & ~transform.is_fraction & is_long)
    is_far_from_zero &= usual_low > MIN_STEPS_FROM_ZERO * series.to_points(transform.resolution)
    is_far_from_zero &= expected >= usual_low
    max_drop = np.where(is_far_from_zero, MAX_RELATIVE_DROP * expected, np.inf)
    band = band._replace(lower_width=np.minimum(band.lower_width, max_drop))

    is_fraction = series.to_points(transform.is_fraction)
    if is_fraction.any():
        max_increase = np.maximum(usual_high - expected, 0) + MAX_FRACTION_INCREASE / magnitude
        max_increase = np.where(is_fraction, max_increase, np.inf)
        band = band._replace(upper_width=np.minimum(band.upper_width, max_increase))
        row_tolerance = np.nan_to_num(FRACTION_TOLERANCE_ROWS / observations.denominator)
        band = band.widen_to(is_fraction * (FRACTION_TOLERANCE + row_tolerance) / magnitude)

    # This is NaN, and has no effect, unless the values are medians.
    median_tolerance = np.minimum(
        MEDIAN_TOLERANCE * np.abs(expected), RANGE_TOLERANCE * observations.value_range / magnitude
    )
    return band.widen_to(median_tolerance)


def _exempt_explained_points(
    calendar: Calendar,
    transform: SeriesTransform,
    prediction: Prediction,
    values: Array,
    band: Band,
) -> Band:
    """Move the band of a flagged point if an alternative expected value explains the point.

    The alternatives are the effect that the same date had in other years or months, and a return
    to the level before a recent shift.
    """
    series = calendar.series
    is_flagged = ~band.contains_values(values)
    if not is_flagged.any():
        return band
    center = np.where(prediction.is_one_sided, prediction.forecast, prediction.two_sided)
    residuals = transform.transform_values(series, values) - center
    recurring_effect = calendar_effects.estimate_recurring_effects(calendar, residuals, is_flagged)
    shift_reversal = -prediction.shifts.get_recent_sizes(series)
    for offset in (recurring_effect, shift_reversal):
        if not offset[is_flagged].any():
            continue
        expected = transform.invert_values(series, center + offset)
        growth = np.clip(
            expected / np.maximum(band.expected, bands.RELATIVE_PRECISION), 1, MAX_BAND_GROWTH
        )
        growth = np.where(series.to_points(transform.is_amount), growth, 1)
        alternative = Band(
            expected, band.lower_width * growth, band.upper_width * growth, band.cutoff
        )
        is_explained = is_flagged & (offset != 0) & alternative.contains_values(values)
        field_pairs = zip(alternative, band, strict=True)
        band = Band(*(np.where(is_explained, new, old) for new, old in field_pairs))
        is_flagged &= ~is_explained
    return band
