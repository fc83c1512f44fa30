"""Findings: the episodes of a table's metrics and segments, and its new values."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from duckoutlier.methods.series import series_fit
from duckoutlier.methods.series.incidents.episodes import (
    MAX_SHIFT_POINTS,
    Episode,
    EpisodeTracker,
    Kind,
)
from duckoutlier.methods.series.incidents.period_table import (
    FRACTION_KINDS,
    MIN_LOST_SEGMENT_ROWS,
    UPWARD_KINDS,
    WHOLE_TABLE,
    Metric,
    PeriodTable,
)
from duckoutlier.methods.series.points import BLOCK_POINTS
from duckoutlier.numerics import Array

# A column in which values have been new in this many periods, such as a batch number or a version,
# is expected to gain and lose values.
MIN_ROUTINE_ARRIVAL_COUNT = 4
# A new value is reported if it has MIN_LOST_SEGMENT_ROWS rows in its first period, and this
# fraction of that period's rows.
MIN_NEW_VALUE_FRACTION = 0.005
# A segment is compared with its peers in this many periods of an episode. After more, the forecasts
# of the peers have adapted to a common change.
MAX_PEER_COMPARISON_COUNT = 3
# A median confirms a change of the geometric mean if it has this fraction of that change.
MIN_CONFIRMED_FRACTION = 0.4
# A median of the whole table needs the like confirmation by the mean, up to this score.
MAX_UNCONFIRMED_SCORE = 3.0
# A finding is routine if its metric had findings in this many of the last ROUTINE_HISTORY_PERIODS
# whose scores were within the factor ROUTINE_MARGIN of its own, or higher.
MIN_ROUTINE_FINDING_COUNT = 3
ROUTINE_HISTORY_PERIODS = 70
ROUTINE_MARGIN = 1.3
# A segment that has lost this many rows, or a column's values in them, has a score of 1.
LOST_ROWS_PER_SCORE = 5
LOSS_KINDS = (Kind.MISSING_LOAD, Kind.VANISHED_VALUE, Kind.EMPTY_COLUMN)
VOLUME_KINDS = ("row_count", "share")


class Finding(NamedTuple):
    """A change of one metric in one segment. `start` and `stop` are period indices."""

    metric: Metric
    segment: int
    split_index: int
    kind: Kind
    start: int
    stop: int
    """The first period in which it no longer applies. While it is open, the period count."""
    score: float
    value: float
    expected: float
    """`value` and `expected` are those of its typical period."""
    row_count: float
    """The number of rows in its first period. For a change of volume, the expected number."""
    effect: float
    """The change in its first period: relative for an amount, and absolute for a fraction."""
    onset_score: float = np.inf
    """The score of its first period."""
    is_settled: bool = False
    is_escalation: bool = False

    @property
    def impact(self) -> float:
        """The sum of squares that it explains. The segment that has a fault maximizes it, since a
        larger one dilutes the effect, and a smaller one has only a part of the rows."""
        return self.row_count * self.effect**2


def collect_findings(table: PeriodTable, options: Mapping[str, Any]) -> list[Finding]:
    """Return the findings of the whole table, and those in which a segment differs from its peers.

    Args:
        options: `period`, `direction` and `min_change`.
    """
    episodes, expected = _track_metrics(table, options)
    new_values = list(_find_new_values(table))
    arrivals = {(finding.split_index, finding.start) for finding in new_values}
    findings = []
    for metric_index, segment, periods, episode in episodes:
        # Values that vanish as others arrive may all have been renamed, so peers are no excuse.
        is_vanished = metric_index == 0 and episode.kind is Kind.MISSING_LOAD
        if is_vanished and (table.split_indices[segment], periods[0]) in arrivals:
            findings.append(_describe_episode(table, metric_index, segment, periods, episode))
        elif segment == 0:
            findings += _describe_table_episode(table, expected, metric_index, periods, episode)
        else:
            findings += _describe_segment_episode(
                table, expected, metric_index, segment, periods, episode
            )
    findings = _remove_routine_findings(findings)

    arrival_splits = [split_index for split_index, _ in arrivals]
    if options["direction"] != "down":
        findings += new_values
    return [
        finding
        for finding in findings
        if finding.metric.kind not in VOLUME_KINDS
        or arrival_splits.count(finding.split_index) < MIN_ROUTINE_ARRIVAL_COUNT
    ]


def _track_metrics(
    table: PeriodTable, options: Mapping[str, Any]
) -> tuple[list[tuple[int, int, Array, Episode]], Array]:
    """Return the episodes of all series, and the one-step forecasts of `table.values`.

    Each episode follows its metric index, its segment, and its periods as for `_describe_episode`.
    """
    series_keys = table.list_varying_series()
    if options["direction"] == "down":
        is_upward = [table.metrics[i].kind in UPWARD_KINDS for i in series_keys[:, 0]]
        series_keys = series_keys[~np.array(is_upward, bool)]
    expected = table.values.copy()
    episodes: list[tuple[int, int, Array, Episode]] = []
    block_size = BLOCK_POINTS // len(table.epoch_seconds) + 1
    for first in range(0, len(series_keys), block_size):
        keys = series_keys[first : first + block_size]
        tracks, periods = table.make_tracks(keys, len(series_keys), options)
        tracker, series = EpisodeTracker(tracks, options["period"]), tracks.series
        for episode in tracker.find_episodes():
            series_id = series.segment_ids[episode.start]
            episode_periods = periods[
                episode.start : min(episode.stop, series.last_indices[series_id]) + 1
            ]
            episodes.append((*keys[series_id].tolist(), episode_periods, episode))
        forecast = tracker.forecast
        metric_indices, segments = keys[series.segment_ids].T
        expected[metric_indices, segments, periods] = forecast.convert_to_original(
            series.point_indices, forecast.level + forecast.season
        )
    return episodes, expected


def _describe_table_episode(
    table: PeriodTable, expected: Array, metric_index: int, periods: Array, episode: Episode
) -> list[Finding]:
    """Convert an episode of the whole table, unless only a median has jumped between two values.

    Args:
        expected: The one-step forecasts of `table.values`.
    """
    finding = _describe_episode(table, metric_index, 0, periods, episode)
    for mean_index, median_index in table.median_indices.items():
        if median_index == metric_index:
            # The effect must be comparable with those of the segments.
            point = mean_index, 0, finding.start
            effect = np.log(table.values[point] / expected[point])
            is_confirmed = not effect / finding.effect < MIN_CONFIRMED_FRACTION
            effect = finding.effect if np.isnan(effect) else effect
            return (
                [finding._replace(effect=effect)]
                if is_confirmed
                or finding.score > MAX_UNCONFIRMED_SCORE
                or finding.kind is Kind.FLAT_LINE
                else []
            )
    return [finding]


def _describe_segment_episode(
    table: PeriodTable,
    expected: Array,
    metric_index: int,
    segment: int,
    periods: Array,
    episode: Episode,
) -> list[Finding]:
    """Convert a segment's episode from the period in which it differs from its peers, if any."""
    for _ in range(min(episode.stop - episode.start, MAX_PEER_COMPARISON_COUNT)):
        if _differs_from_peers(table, expected, metric_index, segment, periods[0], episode):
            finding = _describe_episode(table, metric_index, segment, periods, episode)
            if metric_index not in table.median_indices:
                return [finding]
            return _confirm_by_median(table, expected, table.median_indices[metric_index], finding)
        start, periods = episode.start + 1, periods[1:]
        episode = episode._replace(
            start=start,
            expected=episode.expected[1:],
            typical_index=max(episode.typical_index, start),
        )
    return []


def _confirm_by_median(
    table: PeriodTable, expected: Array, median_index: int, finding: Finding
) -> list[Finding]:
    """Restate a change of a geometric mean as that of the median, unless the median is as usual."""
    medians = table.values[median_index, finding.segment, finding.start : finding.stop]
    usual = expected[median_index, finding.segment, finding.start]
    if not np.log(medians[0] / usual) / finding.effect >= MIN_CONFIRMED_FRACTION:
        return []
    value = np.nanmedian(medians)
    return [finding._replace(metric=table.metrics[median_index], value=value, expected=usual)]


def _remove_routine_findings(findings: list[Finding]) -> list[Finding]:
    """Drop a segment's finding if its metric often has as strong a finding in some segment.

    This controls false alarms across all segments without assuming a distribution. Storms, for
    example, delay the flights to another airport every week.
    """
    top_scores: dict[Metric, dict[int, float]] = defaultdict(dict)
    for finding in findings:
        if finding.segment > 0 and finding.kind not in LOSS_KINDS:
            scores = top_scores[finding.metric]
            scores[finding.start] = max(scores.get(finding.start, 0), finding.onset_score)

    def is_routine(finding: Finding) -> bool:
        is_large_loss = finding.kind in LOSS_KINDS and finding.row_count >= MIN_LOST_SEGMENT_ROWS
        if finding.segment == 0 or is_large_loss:
            return False
        rivals = [
            score
            for start, score in top_scores[finding.metric].items()
            if 0 < finding.start - start <= ROUTINE_HISTORY_PERIODS
            and score * ROUTINE_MARGIN >= finding.onset_score
        ]
        return len(rivals) >= MIN_ROUTINE_FINDING_COUNT

    return [finding for finding in findings if not is_routine(finding)]


def _differs_from_peers(
    table: PeriodTable,
    expected: Array,
    metric_index: int,
    segment: int,
    period: int,
    episode: Episode,
) -> bool:
    """Return whether a segment's change exceeds its tolerance without what its peers share.

    The peers are the other values of its column. A storm or a holiday moves most of them.

    Args:
        expected: The one-step forecasts of `table.values`.
    """
    kind = table.metrics[metric_index].kind
    values, forecasts = table.values[metric_index, :, period], expected[metric_index, :, period]
    own_expected = episode.expected[0]
    change = values[segment] - own_expected
    sign = np.sign(change)
    if kind == "share":
        # A share also changes when the other segments do.
        row_change = table.row_counts[segment, period] - own_expected * expected[0, 0, period]
        if not sign * row_change > abs(change) * table.row_counts[0, period] / 2:
            return False

    is_peer = (table.split_indices == table.split_indices[segment]) & ~np.isnan(values + forecasts)
    is_peer[segment] = False
    is_relative = kind in VOLUME_KINDS or kind == "geometric_mean"
    is_relative &= bool(own_expected > 0)
    if is_relative:
        is_peer &= forecasts > 0
    if not is_peer.any():
        # The only value of a column stands for the whole table, unless another value replaces it.
        return bool(table.row_counts[segment, period] < table.row_counts[0, period])
    peer_changes = values[is_peer] - forecasts[is_peer]
    if is_relative:
        peer_changes *= own_expected / forecasts[is_peer]
    shared = max(np.sort(sign * peer_changes)[(len(peer_changes) - 1) // 2], 0)
    growth = 1 + sign * shared / own_expected if is_relative else 1
    return bool(abs(change) - shared >= episode.tolerance * growth and abs(change) > shared)


def _describe_episode(
    table: PeriodTable, metric_index: int, segment: int, periods: Array, episode: Episode
) -> Finding:
    """Convert `episode`. `periods` has those of its points, and that of the next point if any."""
    metric, length = table.metrics[metric_index], episode.stop - episode.start
    values = table.values[metric_index, segment, periods]
    value, expected = values[0], episode.expected[0]
    row_count = table.row_counts[segment, periods[0]]
    if metric.kind in VOLUME_KINDS:
        expected_rows = expected * (
            table.row_counts[0, periods[0]] if metric.kind == "share" else 1
        )
        row_count, effect = (
            max(expected_rows, 1),
            (row_count - expected_rows) / max(expected_rows, 1),
        )
    elif metric.kind in FRACTION_KINDS:
        effect = value - expected
    elif scale := table.centered_scales[metric_index]:
        effect = (value - expected) / scale
    elif value * expected > 0:
        effect = np.sign(value) * np.log(value / expected)
    else:
        effect = np.sign(value - expected)

    kind = episode.kind
    if kind is Kind.MISSING_LOAD and metric.kind == "null_share":
        kind = Kind.EMPTY_COLUMN
    elif kind is Kind.MISSING_LOAD and segment > 0:
        kind = Kind.VANISHED_VALUE
    start, is_settled = int(periods[0]), episode.is_settled
    stop = int(periods[length]) if length < len(periods) else len(table.epoch_seconds)
    # The episode has counted only the periods in which the metric has a value.
    if kind not in (*LOSS_KINDS, Kind.FLAT_LINE) and stop > start + MAX_SHIFT_POINTS:
        stop, is_settled = start + MAX_SHIFT_POINTS, True
    typical_offset = episode.typical_index - episode.start
    return Finding(
        metric,
        segment,
        int(table.split_indices[segment]),
        kind,
        start,
        stop,
        max(episode.score, (kind in LOSS_KINDS) * row_count / LOST_ROWS_PER_SCORE),
        values[typical_offset],
        episode.expected[typical_offset],
        row_count,
        effect,
        abs(value - expected) / episode.tolerance,
        is_settled,
        episode.is_escalation,
    )


def _find_new_values(table: PeriodTable) -> Iterator[Finding]:
    """Yield each value that first occurs after the history has begun, and at once in many rows."""
    period_count = len(table.epoch_seconds)
    for segment in np.flatnonzero((table.split_indices != WHOLE_TABLE) & ~table.is_null).tolist():
        counts = table.row_counts[segment]
        start = int(np.argmax(counts > 0))
        min_count = max(MIN_LOST_SEGMENT_ROWS, MIN_NEW_VALUE_FRACTION * table.row_counts[0, start])
        if start < series_fit.MIN_POINT_COUNT or counts[start] < min_count:
            continue
        # A period in which the whole table is empty does not end it.
        is_gone = (counts == 0) & (table.row_counts[0] > 0)
        last = np.flatnonzero(counts)[-1]
        end = last + int(is_gone[last:].argmax()) if is_gone[last:].any() else period_count
        stop = min(end, start + MAX_SHIFT_POINTS)
        yield Finding(
            table.metrics[0],
            segment,
            int(table.split_indices[segment]),
            Kind.NEW_VALUE,
            start,
            stop,
            score=counts[start] / min_count,
            value=counts[start],
            expected=0,
            row_count=counts[start],
            effect=1,
            is_settled=stop < end,
        )
