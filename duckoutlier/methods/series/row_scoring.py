"""Score the rows of many series, whose points may be missing, duplicated or unsorted."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from duckoutlier.methods.series import bands, reason_text, series_fit
from duckoutlier.methods.series.points import (
    SeriesPoints,
    remove_short_series,
    sort_valid_rows,
    split_blocks,
)
from duckoutlier.methods.series.segments import Segments
from duckoutlier.methods.series.stuck_runs import StuckRuns
from duckoutlier.numerics import Array

# In an outage, a point that lacks less than this fraction of what the others lack is in a phase
# that is always empty, such as a closed Sunday.
EMPTY_PHASE_FRACTION = 0.05
NUMERIC_OUTPUTS = ("score", "cutoff", "expected", "low", "high")
# For each value of the option `direction`, the sign of the changes that score 0.
IGNORED_SIGNS = {"both": 0, "up": -1, "down": 1}


class SeriesScores:
    """The score and the reason of each row, which the constructor computes.

    A row gets the outputs of the column with the highest ratio of score to cutoff.

    Attributes:
        outputs: An array (row,) for each of `NUMERIC_OUTPUTS`, with NaN for an unscored row.
        reason_texts: The reasons. The first is empty.
        reason_indices: For each row, an index into `reason_texts`.
        is_rejected: For each row, whether its reason explains why its whole group is unscored.
    """

    def __init__(
        self, points: SeriesPoints, names: Sequence[str], options: Mapping[str, Any]
    ) -> None:
        """Score `points`.

        Args:
            names: The name of the time column, followed by those of the value columns.
            options: `period`, `direction`, `min_change`, `flags_flat_lines` as in `fit_series`,
                and the `noun` for a point in messages.
        """
        row_count = len(points.group)
        self._points = points
        self._options = options
        self._outlier_reasons: dict[int, list[str]] = {}
        self.outputs = {name: np.full(row_count, np.nan) for name in NUMERIC_OUTPUTS}
        self.reason_texts = [""]
        self.reason_indices = np.zeros(row_count, np.int64)
        self.is_rejected = np.zeros(row_count, bool)

        time_name, *value_names = names
        sorted_rows = sort_valid_rows(points, time_name, self._append_reason, self._reject_rows)
        for name, values in zip(value_names, points.values, strict=True):
            self._score_column(name, values, sorted_rows)

        # A problem in one column is only reported for a row that no other column has scored.
        is_scored = ~np.isnan(self.outputs["score"])
        self.reason_indices[is_scored] = 0
        flagged_rows = list(self._outlier_reasons)
        self.reason_indices[flagged_rows] = len(self.reason_texts) + np.arange(len(flagged_rows))
        self.reason_texts += map("; ".join, self._outlier_reasons.values())
        self.is_rejected[self.is_rejected] = ~np.isin(
            points.group[self.is_rejected], points.group[is_scored]
        )

    def _score_column(self, name: str, values: Array, sorted_rows: Array) -> None:
        reason_prefix = f"{name} " if len(self._points.values) > 1 else ""
        sorted_values = values[sorted_rows]
        self._append_reason(sorted_rows[np.isnan(sorted_values)], f"{name} is missing")
        finite_rows = remove_short_series(
            self._points.group,
            sorted_rows[np.isfinite(sorted_values)],
            self._options["noun"],
            self._reject_rows,
        )
        for rows in split_blocks(self._points.group, finite_rows):
            with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
                self._score_block(rows, values[rows], reason_prefix)
        self._flag_infinite_values(sorted_rows[np.isinf(sorted_values)], values, name)

    def _flag_infinite_values(self, rows: Array, values: Array, name: str) -> None:
        is_flagged = self._matches_direction(values[rows])
        scores, cutoffs = self.outputs["score"], self.outputs["cutoff"]
        scores[rows] = np.where(is_flagged, np.inf, np.fmax(scores[rows], 0))
        cutoffs[rows] = np.fmax(cutoffs[rows], bands.BASE_CUTOFF)
        for row in rows[is_flagged].tolist():
            self._outlier_reasons.setdefault(row, []).insert(0, f"{name} is infinite")

    def _matches_direction(self, deviations: Array) -> Array:
        """Return whether the option `direction` allows each deviation to be flagged."""
        return np.sign(deviations) != IGNORED_SIGNS[self._options["direction"]]

    def _append_reason(self, rows: Array, message: str) -> None:
        """Append `message` to the reasons of `rows`, unless they contain it already."""
        previous_indices, inverse = np.unique(self.reason_indices[rows], return_inverse=True)
        self.reason_indices[rows] = len(self.reason_texts) + inverse
        for index in previous_indices:
            text = self.reason_texts[index]
            if message not in text:
                text = f"{text}; {message}" if text else message
            self.reason_texts.append(text)

    def _reject_rows(self, rows: Array, message: str) -> None:
        self._append_reason(rows, message)
        self.is_rejected[rows] = True

    def _score_block(self, rows: Array, values: Array, reason_prefix: str) -> None:
        """Fit the series that consist of the sorted `rows`, and record their scores and reasons."""
        points, period = self._points, self._options["period"]
        series = Segments.from_labels(points.group[rows])
        observations = series_fit.Observations(
            points.wall_seconds[rows], values, points.denominator[rows], points.value_range[rows]
        )
        fit = series_fit.fit_series(series, observations, period, self._options["flags_flat_lines"])
        is_scorable = series.to_points(fit.has_season | (period in (None, "none")))
        self._reject_rows(rows[~is_scorable], reason_text.format_missing_season_error(period))

        # The option `min_change` widens the band and raises the cutoff, but leaves the score as is.
        band = fit.band.widen_to(points.min_width[rows])
        widened_band = band.widen_to(self._options["min_change"] * np.abs(band.expected))
        deviation = values - band.expected
        width = np.where(deviation > 0, band.upper_width, band.lower_width)
        widened_width = np.where(deviation > 0, widened_band.upper_width, widened_band.lower_width)
        has_score = is_scorable & self._matches_direction(deviation)
        score = has_score * np.abs(deviation) / width * band.cutoff
        cutoff = band.cutoff * (widened_width / width)
        run_lengths, run_ratios = _measure_stuck_runs(fit.stuck_runs, values, band.expected)
        is_stuck = has_score & (run_ratios > 0) & (score <= cutoff)
        score = np.where(is_stuck, run_ratios * cutoff, score)
        is_flat = (run_ratios > 0) & (is_stuck | (values != 0)) & self._options["flags_flat_lines"]
        is_amount = series.to_points(fit.is_amount) & (values >= 0)
        low = np.maximum(band.expected - widened_band.lower_width, np.where(is_amount, 0, -np.inf))
        high = band.expected + widened_band.upper_width

        # The negated comparison is true for NaN, that is, if no earlier column has scored the row.
        previous_ratio = self.outputs["score"][rows] / self.outputs["cutoff"][rows]
        is_highest = is_scorable & ~(score / cutoff <= previous_ratio)
        for name, output in zip(
            NUMERIC_OUTPUTS, (score, cutoff, band.expected, low, high), strict=True
        ):
            self.outputs[name][rows[is_highest]] = output[is_highest]

        for i in np.flatnonzero(score > cutoff).tolist():
            if not np.isnan(observations.denominator[i]):
                value_kind = "fraction"
            elif is_amount[i]:
                value_kind = "amount"
            else:
                value_kind = "number"
            basis = series_fit.EXPECTATION_BASES[fit.basis_index[i]]
            is_intraday = bool(fit.is_intraday[series.segment_ids[i]])
            reason = reason_text.format_point_reason(
                float(values[i]),
                float(band.expected[i]),
                reason_text.format_season_phrase(basis, observations.wall_seconds[i], is_intraday),
                value_kind,
                bool(fit.starts_shift[i]),
            )
            if is_flat[i]:
                reason = reason_text.format_flat_line_reason(
                    float(values[i]), int(run_lengths[i]), self._options["noun"]
                )
            row_reasons = self._outlier_reasons.setdefault(int(rows[i]), [])
            row_reasons.insert(0 if is_highest[i] else len(row_reasons), reason_prefix + reason)


def _measure_stuck_runs(runs: StuckRuns, values: Array, expected: Array) -> tuple[Array, Array]:
    """Return the length of each point's stuck run, and its ratio to the longest accepted length.

    Both are 0 outside the runs. So is the ratio of an empty point that is expected to be empty.
    """
    lengths, ratios = np.zeros(len(values), np.int64), np.zeros(len(values))
    for start, stop, min_length, is_empty in zip(*runs, strict=True):
        lengths[start:stop] = stop - start
        ratios[start:stop] = (stop - start) / (min_length - 1)
        if is_empty:
            deviations = np.abs(values[start:stop] - expected[start:stop])
            ratios[start:stop] *= deviations > EMPTY_PHASE_FRACTION * deviations.max()
    return lengths, ratios
