"""`series_incidents`: the episodes and gaps of each group's columns, merged by their times."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from duckoutlier.methods.series import bands, reason_text, series_fit, transforms
from duckoutlier.methods.series.calendar import Calendar
from duckoutlier.methods.series.incidents import gaps, sentences
from duckoutlier.methods.series.incidents.episodes import MIN_SHIFT_POINTS, EpisodeTracker, Kind
from duckoutlier.methods.series.incidents.incident import (
    Incident,
    compute_cooldown_seconds,
    compute_point_p_value,
)
from duckoutlier.methods.series.incidents.tracks import Tolerances, Tracks
from duckoutlier.methods.series.points import (
    SeriesPoints,
    remove_short_series,
    sort_valid_rows,
    split_blocks,
)
from duckoutlier.methods.series.row_scoring import IGNORED_SIGNS
from duckoutlier.methods.series.segments import Segments
from duckoutlier.numerics import Array

# A count that is mostly 0 may change by this many times its typical nonzero change.
RARE_COUNT_TOLERANCE_STEPS = 5


class _Time(NamedTuple):
    epoch_seconds: float
    wall_seconds: float


class _Finding(NamedTuple):
    """An episode or a gap of one column."""

    start: _Time
    last: _Time
    end_seconds: float
    """Infinite while it is open."""
    cooldown_seconds: float
    name: str
    kind: Kind
    score: float
    value: float = np.nan
    expected: float = np.nan
    is_settled: bool = False
    is_escalation: bool = False


def find_series_incidents(
    points: SeriesPoints, names: Sequence[str], options: Mapping[str, Any]
) -> list[Incident]:
    """Return the incidents and the status row of each group.

    Args:
        names: The name of the time column, followed by those of the value columns.
        options: `period`, `direction` and `min_change`.
    """
    time_name, *value_names = names
    problems = dict.fromkeys(np.unique(points.group).tolist(), "no row has a time and a value")

    def reject_rows(rows: Array, message: str) -> None:
        problems.update(dict.fromkeys(np.unique(points.group[rows]).tolist(), message))

    sorted_rows = sort_valid_rows(points, time_name, lambda rows, message: None, reject_rows)
    last_rows = dict(zip(points.group[sorted_rows].tolist(), sorted_rows.tolist(), strict=True))
    findings: dict[int, list[_Finding]] = defaultdict(list)
    checked_groups: set[int] = set()
    for name, values in zip(value_names, points.values, strict=True):
        finite_rows = sorted_rows[np.isfinite(values[sorted_rows])]
        finite_rows = remove_short_series(points.group, finite_rows, "row", reject_rows)
        for rows in split_blocks(points.group, finite_rows):
            series = Segments.from_labels(points.group[rows])
            tracks = _make_tracks(
                series, points.wall_seconds[rows], values[rows], len(value_names), options
            )
            tracker = EpisodeTracker(tracks, options["period"])
            has_season = tracker.forecast.has_season | (options["period"] in (None, "none"))
            groups = points.group[rows[series.starts]]
            reject_rows(
                rows[~series.to_points(has_season)],
                reason_text.format_missing_season_error(options["period"]),
            )
            checked_groups.update(groups[has_season].tolist())

            times = np.stack([points.epoch_seconds[rows], tracks.wall_seconds], axis=1)
            block_findings = list(_describe_episodes(tracker, tracks, times, name))
            if options["direction"] != "up":
                final_seconds = points.wall_seconds[[last_rows[group] for group in groups.tolist()]]
                block_findings += _describe_gaps(tracker.calendar, times, final_seconds, name)
            for series_id, finding in block_findings:
                if has_season[series_id]:
                    findings[int(groups[series_id])].append(finding)

    incidents = [
        Incident(group, "" if group in checked_groups else problem)
        for group, problem in problems.items()
    ]
    for group, group_findings in findings.items():
        incidents += (
            _describe_incident(group, members) for members in _merge_findings(group_findings)
        )
    return incidents


def _make_tracks(
    series: Segments,
    wall_seconds: Array,
    values: Array,
    column_count: int,
    options: Mapping[str, Any],
) -> Tracks:
    """Return the series of one column, with tolerances that follow from their resolution."""
    series_count, point_count = len(series.sizes), len(values)
    transform = transforms.choose_transform(series, values, np.zeros(series_count, bool))
    is_mostly_zero = transform.center == 0
    steps = np.where(is_mostly_zero, RARE_COUNT_TOLERANCE_STEPS, bands.MIN_BAND_STEPS)
    absolute = steps * transform.resolution * transform.magnitude
    absolute += series_fit.FRACTION_TOLERANCE * transform.is_fraction
    relative = max(options["min_change"], bands.CONSTANT_TOLERANCE)
    tolerances = Tolerances(
        series.to_points(absolute), np.full(point_count, relative), np.zeros(point_count)
    )
    return Tracks(
        series,
        wall_seconds,
        values,
        tolerances,
        is_empty=(values == 0) & series.to_points(transform.is_amount & ~is_mostly_zero),
        min_loss=np.full(point_count, np.inf),
        noise_factor=np.ones(point_count),
        is_fraction=np.zeros(series_count, bool),
        ignored_sign=np.full(series_count, IGNORED_SIGNS[options["direction"]]),
        is_detailed=np.ones(series_count, bool),
        p_value=np.full(series_count, compute_point_p_value(column_count)),
    )


def _describe_episodes(
    tracker: EpisodeTracker, tracks: Tracks, times: Array, name: str
) -> Iterator[tuple[int, _Finding]]:
    """Yield each episode with the index of its series. `times` has a `_Time` for each point."""
    for episode in tracker.find_episodes():
        series_id = tracks.series.segment_ids[episode.start]
        is_open = episode.stop > tracks.series.last_indices[series_id]
        kind = episode.kind
        if kind is Kind.MISSING_LOAD:
            # In a series, 0 is a value like any other, although it never becomes the norm.
            kind = Kind.DIP if episode.stop - episode.start < MIN_SHIFT_POINTS else Kind.FLAT_LINE
        finding = _Finding(
            _Time(*times[episode.start]),
            _Time(*times[episode.stop - 1]),
            np.inf if is_open else times[episode.stop, 0],
            compute_cooldown_seconds(tracker.calendar.step_seconds[series_id]),
            name,
            kind,
            episode.score,
            tracks.values[episode.typical_index],
            episode.expected[episode.typical_index - episode.start],
            episode.is_settled,
            episode.is_escalation,
        )
        yield series_id, finding


def _describe_gaps(
    calendar: Calendar, times: Array, final_seconds: Array, name: str
) -> Iterator[tuple[int, _Finding]]:
    """Yield each unusual gap with the index of its series. See `gaps.find_gaps` for the rest."""
    for gap in gaps.find_gaps(calendar, times[:, 0], final_seconds):
        series_id = calendar.series.segment_ids[gap.previous_index]
        is_open = calendar.series.count_after[gap.previous_index] == 0
        previous_time = times[gap.previous_index]
        finding = _Finding(
            _Time(*(previous_time + gap.first_offset_seconds)),
            _Time(*(previous_time + gap.last_offset_seconds)),
            np.inf if is_open else times[gap.previous_index + 1, 0],
            compute_cooldown_seconds(calendar.step_seconds[series_id]),
            name,
            Kind.MISSING_LOAD,
            gap.score,
        )
        yield series_id, finding


def _merge_findings(findings: Sequence[_Finding]) -> list[list[_Finding]]:
    """Group the findings that start together, or that continue a finding of the same column."""
    incidents: list[list[_Finding]] = []
    latest_by_name: dict[str, list[_Finding]] = {}
    for finding in sorted(findings):
        start_seconds = finding.start.epoch_seconds - finding.cooldown_seconds
        members = latest_by_name.get(finding.name, [])
        continues = not finding.is_escalation and any(
            member.name == finding.name and start_seconds <= member.end_seconds
            for member in members
        )
        if not continues:
            members = incidents[-1] if incidents else []
            is_simultaneous = bool(members) and start_seconds <= members[0].start.epoch_seconds
            if not is_simultaneous:
                members = []
                incidents.append(members)
        members.append(finding)
        latest_by_name[finding.name] = members
    return incidents


def _describe_incident(group: int, members: Sequence[_Finding]) -> Incident:
    main = max(members, key=lambda member: (member.kind is Kind.FLAT_LINE, member.score))
    final = max(members, key=lambda member: member.end_seconds)
    start, is_open = members[0].start, final.end_seconds == np.inf
    time_range = sentences.format_time_range(start.wall_seconds, final.last.wall_seconds, is_open)
    if main.kind is Kind.MISSING_LOAD:
        reason = f"{main.name} has no values {time_range}"
    else:
        reason = sentences.format_change(
            main.name, main.kind, main.value, main.expected, "amount", time_range
        )
    other_names = list(dict.fromkeys(m.name for m in members if m.name != main.name))
    return Incident(
        group,
        reason + sentences.format_closing_clauses(other_names, final.is_settled),
        main.kind,
        start.epoch_seconds,
        np.nan if is_open else final.end_seconds,
        main.name,
        main.value,
        main.expected,
        max(member.score for member in members),
    )
