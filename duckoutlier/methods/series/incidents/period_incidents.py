"""`period_incidents`: track the metrics of a table and its segments, and describe each cause."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from duckoutlier.errors import format_count
from duckoutlier.methods.series import reason_text, series_fit
from duckoutlier.methods.series.incidents import sentences
from duckoutlier.methods.series.incidents.attribution import Cause, attribute_findings
from duckoutlier.methods.series.incidents.episodes import MIN_SHIFT_POINTS, Kind
from duckoutlier.methods.series.incidents.findings import VOLUME_KINDS, Finding, collect_findings
from duckoutlier.methods.series.incidents.incident import Incident, compute_cooldown_seconds
from duckoutlier.methods.series.incidents.period_table import (
    FRACTION_KINDS,
    WHOLE_TABLE,
    Metric,
    PeriodRows,
    PeriodTable,
)

_METRIC_PHRASES = {
    "row_count": "row count",
    "share": "share of the rows",
    "duplicate_share": "share of duplicate rows",
    "null_share": "share of NULLs in {}",
    "zero_share": "share of zeros in {}",
    "median": "median {}",
    "distinct": "number of distinct values of {}",
}


def find_period_incidents(
    group: int,
    rows: PeriodRows,
    metrics: Sequence[Metric],
    split_names: Sequence[str],
    value_literals: Sequence[str],
    options: Mapping[str, Any],
) -> list[Incident]:
    """Return the status row and the incidents of one group.

    Args:
        group: Its id.
        metrics: Those of `rows.values`.
        split_names: The name of the column for each `rows.split_index`.
        value_literals: The SQL literal for each `rows.value_index`.
        options: `every`, `period`, `direction` and `min_change`.
    """
    period_count = int(np.count_nonzero(rows.split_index == WHOLE_TABLE))
    if period_count < series_fit.MIN_POINT_COUNT:
        return [
            Incident(group, reason_text.format_short_history_error(period_count, options["every"]))
        ]
    table = PeriodTable(rows, metrics)
    if not table.allows_season(options["period"]):
        return [Incident(group, reason_text.format_missing_season_error(options["period"]))]

    step_seconds = float(np.median(np.diff(table.epoch_seconds)))
    cooldown_periods = int(compute_cooldown_seconds(step_seconds) // step_seconds)
    causes = attribute_findings(collect_findings(table, options), split_names, cooldown_periods)
    literals = [value_literals[index] for index in rows.value_index[table.source_rows]]
    incidents = [Incident(group, "")]
    for cause in causes:
        main, stop = cause.main, cause.final.stop
        segments = [f.segment for f in (*cause.described, *cause.new_values) if f.segment > 0]
        incident = Incident(
            group,
            _format_reason(table, cause, causes, split_names, literals),
            _get_kind(cause),
            table.epoch_seconds[cause.start],
            table.epoch_seconds[stop] if stop < period_count else np.nan,
            main.metric.name,
            main.value,
            main.expected,
            max(finding.score for finding in cause.findings),
            tuple(table.source_rows[segments].tolist()),
            tuple(table.epoch_seconds[cause.start : stop].tolist()),
            period_count - stop,
        )
        incidents.append(incident)
    return incidents


def _get_kind(cause: Cause) -> Kind:
    if cause.new_values:
        return Kind.RENAMED_VALUE
    is_long = cause.final.stop - cause.main.start >= MIN_SHIFT_POINTS
    return (
        Kind.LEVEL_SHIFT
        if is_long and cause.main.kind in (Kind.SPIKE, Kind.DIP)
        else cause.main.kind
    )


def _format_reason(
    table: PeriodTable,
    cause: Cause,
    all_causes: Sequence[Cause],
    split_names: Sequence[str],
    literals: Sequence[str],
) -> str:
    """Return the sentence for `cause`. `literals` has the value of each segment."""
    main, final = cause.main, cause.final
    time_range = sentences.format_time_range(
        table.wall_seconds[main.start],
        table.wall_seconds[final.stop - 1],
        is_open=final.stop == len(table.wall_seconds),
    )
    segments = [finding.segment for finding in (*cause.described, *cause.new_values)]
    rows_text = format_count(table.row_counts[segments, main.start : final.stop].sum(), "row")
    own_metrics = (
        f.metric for f in cause.others if f.segment in segments and f.metric.kind != "share"
    )
    other_phrases = list(dict.fromkeys(_format_metric(m) for m in own_metrics if m != main.metric))
    closing = sentences.format_closing_clauses(other_phrases, final.is_settled)
    if cause.start < main.start:
        closing = f"; began on {sentences.format_time(table.wall_seconds[cause.start])}{closing}"
    if main.split_index == WHOLE_TABLE:
        return _format_change(table, main, time_range, rows_text) + closing

    def list_values(findings: Sequence[Finding]) -> str:
        return sentences.format_list([literals[finding.segment] for finding in findings])

    name, values = split_names[main.split_index], list_values(cause.described)
    if cause.new_values:
        verb = "is" if len(cause.new_values) == 1 else "are"
        return (
            f"{name}: {values} vanished and {list_values(cause.new_values)} {verb} new: renamed? "
            f"{rows_text} {time_range}{closing}"
        )
    if len(cause.described) > 1:
        subject = f"{name} IN ({values})"
    else:
        subject = f"{name} IS NULL" if table.is_null[main.segment] else f"{name} = {values}"
    has_abnormal_peer = any(
        f.split_index == main.split_index
        and f.segment not in segments
        and f.start < final.stop
        and main.start < f.stop
        and (other is not cause or f.metric.kind != "share")
        for other in all_causes
        for f in (other.findings if other is cause else other.described)
    )
    peers = "" if has_abnormal_peer else f"; other values of {name} are normal"
    return f"{subject}: {_format_change(table, main, time_range, rows_text)}{peers}{closing}"


def _format_metric(metric: Metric) -> str:
    return _METRIC_PHRASES[metric.kind].format(metric.column_name)


def _format_change(table: PeriodTable, finding: Finding, time_range: str, rows_text: str) -> str:
    if finding.kind in (Kind.MISSING_LOAD, Kind.VANISHED_VALUE):
        expected = reason_text.format_rounded(round(finding.expected), finding.expected)
        return f"no rows {time_range} (expected about {expected} in a period)"
    if finding.kind is Kind.NEW_VALUE:
        return f"new {time_range}, {rows_text}"
    if finding.kind is Kind.EMPTY_COLUMN:
        return f"{finding.metric.column_name} is always NULL {time_range}, {rows_text}"
    unit: sentences.Unit = "fraction" if finding.metric.kind in FRACTION_KINDS else "amount"
    if table.centered_scales[table.metrics.index(finding.metric)]:
        unit = "number"
    change = sentences.format_change(
        _format_metric(finding.metric),
        finding.kind,
        finding.value,
        finding.expected,
        unit,
        time_range,
    )
    return change if finding.metric.kind in VOLUME_KINDS else f"{change}, {rows_text}"
