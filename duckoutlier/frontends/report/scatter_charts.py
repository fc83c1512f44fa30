"""A numeric column's suspect cells, plotted against the axis on which they stand out the most."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from duckoutlier.core.columns import TIME_KINDS, ColumnKind
from duckoutlier.engines.sql.quoting import join_commas
from duckoutlier.frontends.findings import Findings
from duckoutlier.frontends.problems import Problem, ProblemCatalog, truncate_text
from duckoutlier.frontends.report.chart_layout import (
    MAX_PLOTTED_MAGNITUDE,
    ChartAxis,
    PointChart,
    drop_unplottable_points,
)
from duckoutlier.numerics import Array

MAX_MARKER_COUNT = 300
INLIER_SAMPLE_SIZE = 2000
# The numbers of numeric and categorical columns that are considered for the x axis.
MAX_NUMERIC_CANDIDATE_COUNT = 30
MAX_CATEGORY_CANDIDATE_COUNT = 3
# The median of fewer rows is mostly the plotted value itself.
MIN_CATEGORY_ROW_COUNT = 5
# A marker's isolation is its vertical distance from the inliers that are nearest on the x axis,
# relative to their spread. This many give a stable spread, and are still a narrow slice.
MAX_NEIGHBOR_COUNT = 25
# An axis is rated by the mean isolation of the markers, from 0 to 1, plus this weight times its
# correlation with the plotted column. Without that, an unrelated axis could win by chance.
CORRELATION_WEIGHT = 0.3
# A plain column is easier to read than an estimate, which therefore needs this lead.
ESTIMATE_PENALTY = 0.15
# A column that is missing in more rows would leave too many of them without an estimate.
MAX_MISSING_FRACTION = 0.1
# With fewer rows for each predictor, an estimate would fit the inliers by chance.
MIN_ROWS_PER_PREDICTOR = 10


class AxisCandidate(NamedTuple):
    label: str
    unit: str | None
    values: Array
    """For the suspect cells, and then for the sampled inliers."""
    penalty: float = 0.0


def build_scatter_chart(
    findings: Findings, catalog: ProblemCatalog, problems: Sequence[Problem]
) -> PointChart | None:
    """Plot the cells of `problems`, which are in one column. Return None without any inlier."""
    column = findings.columns[problems[0].column_index]
    y, expected, candidates = _fetch_points(findings, catalog, problems)
    marker_count = len(expected)
    candidates += _estimate_from_candidates(y, candidates[1:], marker_count, column.kind)
    candidates = [
        candidate
        for candidate in candidates
        if len(drop_unplottable_points(np.c_[candidate.values, y][marker_count:]))
    ]
    if not (candidates and marker_count):
        return None
    best = max(candidates, key=lambda candidate: _rate_axis(candidate, y, marker_count))

    inliers, x_axis, y_axis = _create_axes(best, y, marker_count, column.kind)
    indices = [problem.problem_index for problem in problems]
    chart = PointChart(truncate_text(column.name), f"against {best.label}", x_axis, y_axis, indices)
    chart.add_inliers(inliers)
    chart.add_markers(np.c_[best.values[:marker_count], y[:marker_count], expected])
    for marker, value in zip(chart.markers, y.tolist(), strict=False):
        if not y_axis.low <= value <= y_axis.high:
            chart.add_label(y_axis.format_value(value), marker.x, [marker.y - 5])

    cell_count = sum(problem.row_count for problem in problems)
    if marker_count < cell_count:
        chart.notes.append(
            f"It shows {marker_count:,} of the {cell_count:,} cells: the worst of each problem."
        )
    if missing_count := int(np.isnan(best.values[:marker_count]).sum()):
        chart.notes.append(f"On the left edge: {missing_count:,} with no value on that axis.")
    return chart


def _fetch_points(
    findings: Findings, catalog: ProblemCatalog, problems: Sequence[Problem]
) -> tuple[Array, Array, list[AxisCandidate]]:
    """Return the plotted values, the suspect cells' expected values, and the candidates for x.

    The suspect cells come first, in round-robin order of the problems. The inliers are shuffled,
    so that those with equal x are a random sample. The first candidate is the row number.
    """
    column_index = problems[0].column_index
    column = findings.columns[column_index]
    y_sql = findings.write_numeric_cell(column_index)
    cells = (
        f"(FROM {catalog.cells_table} "
        f"WHERE problem_index IN ({join_commas(str(p.problem_index) for p in problems)}))"
    )
    numeric_indices, category_keys = _choose_predictors(findings, cells, column_index)
    axes: list[tuple[str, str | None, str]] = [("order in the table", None, "row_num")]
    for i in numeric_indices:
        other = findings.columns[i]
        axes.append((truncate_text(other.name), other.kind, findings.write_numeric_cell(i)))
    joins = []
    for number, key_indices in enumerate(category_keys):
        key = f"[{join_commas(f'c{i}::VARCHAR' for i in key_indices)}]"
        joins.append(
            f"LEFT JOIN (SELECT {key} AS key{number}, median({y_sql}) AS median{number} "
            f"FROM {findings.numbered_rows_sql} WHERE NOT is_flagged GROUP BY 1 "
            f"HAVING count({y_sql}) >= {MIN_CATEGORY_ROW_COUNT}) "
            f"ON {key} IS NOT DISTINCT FROM key{number}"
        )
        names = truncate_text(", ".join(findings.columns[i].name for i in key_indices))
        axes.append((f"its usual value for the row's {names}", column.kind, f"median{number}"))

    sampling_interval = findings.counts.row_count // INLIER_SAMPLE_SIZE + 1
    rows = findings.fetch_rows(f"""
        SELECT marker_rank IS NOT NULL, expected, {y_sql}, {join_commas(sql for *_, sql in axes)}
        FROM (
            (SELECT * FROM {catalog.flagged_table} JOIN (
                SELECT row_num, expected, [rank_in_problem, problem_index] AS marker_rank
                FROM {cells}) USING (row_num)
            WHERE {y_sql} IS NOT NULL ORDER BY marker_rank LIMIT {MAX_MARKER_COUNT})
            UNION ALL BY NAME
            (FROM {findings.numbered_rows_sql}
            WHERE NOT is_flagged AND hash(row_num) % {sampling_interval} = 0))
        {" ".join(joins)} ORDER BY marker_rank NULLS LAST, hash(row_num)
    """)
    is_marker, expected, y, *values = np.array(rows, float).reshape(-1, 3 + len(axes)).T
    candidates = [
        AxisCandidate(label, unit, x) for (label, unit, _), x in zip(axes, values, strict=True)
    ]
    return y, expected[is_marker > 0], candidates


def _choose_predictors(
    findings: Findings, cells: str, column_index: int
) -> tuple[list[int], list[list[int]]]:
    """Return the numeric columns and the sets of categorical columns that may explain `cells`.

    The columns that their reasons mention come first.
    """
    indices = {column.name: i for i, column in enumerate(findings.columns)}
    mentioned_names = findings.fetch_rows(
        f"SELECT related_name FROM {cells} WHERE related_name IS NOT NULL "
        "GROUP BY 1 ORDER BY count(*) DESC, 1"
    )
    names = dict.fromkeys([*(name for (name,) in mentioned_names), *findings.used_column_names])
    others = [indices[name] for name in names if indices[name] != column_index]
    kinds = {i: findings.columns[i].kind for i in others}
    numeric_indices = [i for i in others if kinds[i] in (ColumnKind.NUMBER, *TIME_KINDS)]
    category_keys = [[i] for i in others if kinds[i] is ColumnKind.CATEGORY]
    if findings.group_column_indices:
        category_keys.insert(0, findings.group_column_indices)
    return (
        numeric_indices[:MAX_NUMERIC_CANDIDATE_COUNT],
        category_keys[:MAX_CATEGORY_CANDIDATE_COUNT],
    )


def _estimate_from_candidates(
    y: Array, candidates: Sequence[AxisCandidate], marker_count: int, unit: str | None
) -> Iterator[AxisCandidate]:
    """Yield least-squares estimates of `y` from the inliers: a linear one, and one in logarithms.

    A value that contradicts a combination of columns looks ordinary against each single one.
    """
    for transform, invert in ((np.positive, np.positive), (np.log, np.exp)):
        with np.errstate(all="ignore"):
            table = transform(np.array([y, *(candidate.values for candidate in candidates)]).T)
            is_usable = np.abs(table) < np.sqrt(MAX_PLOTTED_MAGNITUDE)
            table = np.where(is_usable, table, np.nan)
            is_filled = (~is_usable[marker_count:]).mean(0) <= MAX_MISSING_FRACTION
            if not is_filled[0] or is_filled.sum() < 3:
                continue
            table = table[:, is_filled]
            inliers = drop_unplottable_points(table[marker_count:])
            if len(inliers) < MIN_ROWS_PER_PREDICTOR * table.shape[1]:
                continue
            mean, scale = inliers.mean(0), np.where(np.ptp(inliers, axis=0), inliers.std(0), 1)
            z = (inliers - mean) / scale
            slopes = np.linalg.lstsq(z[:, 1:], z[:, 0])[0]
            estimate = invert(((table - mean) / scale)[:, 1:] @ slopes * scale[0] + mean[0])
        yield AxisCandidate("an estimate from other columns", unit, estimate, ESTIMATE_PENALTY)


def _create_axes(
    candidate: AxisCandidate, y: Array, marker_count: int, y_unit: str | None = None
) -> tuple[Array, ChartAxis, ChartAxis]:
    """Return the plottable inliers, of shape (point, 2), and the x and y axes."""
    markers, inliers = np.split(np.c_[candidate.values, y], [marker_count])
    inliers = drop_unplottable_points(inliers)
    x_axis = ChartAxis.from_values(inliers[:, 0], markers[:, 0], False, candidate.unit)
    return inliers, x_axis, ChartAxis.from_values(inliers[:, 1], markers[:, 1], True, y_unit)


def _rate_axis(candidate: AxisCandidate, y: Array, marker_count: int) -> float:
    """Return how well a plot of `y` against `candidate` separates the markers from the inliers."""
    inliers, x_axis, y_axis = _create_axes(candidate, y, marker_count)
    inlier_x, inlier_y = x_axis.to_pixels(inliers[:, 0]), y_axis.to_pixels(inliers[:, 1])
    marker_x = x_axis.to_pixels(candidate.values[:marker_count])
    marker_y = y_axis.to_pixels(y[:marker_count])
    neighbor_count = min(MAX_NEIGHBOR_COUNT, len(inliers) // 2 + 1)
    neighbors = np.argsort(np.abs(marker_x[:, None] - inlier_x), kind="stable")[:, :neighbor_count]
    low, high = np.quantile(inlier_y[neighbors], [0.05, 0.95], axis=1)
    gap = np.maximum(low - marker_y, marker_y - high)
    # A marker that is missing or beyond the x axis has no true neighbors.
    is_on_axis = (marker_x > x_axis.start) & (marker_x < x_axis.end)
    isolation = (np.clip(gap / (high - low + 1), 0, 1) * is_on_axis).mean()
    has_spread = np.ptp(inlier_x) and np.ptp(inlier_y)
    correlation = abs(np.corrcoef(inlier_x, inlier_y)[0, 1]) if has_spread else 0
    plotted_fraction = len(inliers) / np.isfinite(y[marker_count:]).sum()
    rating = plotted_fraction * (isolation + CORRELATION_WEIGHT * correlation)
    return float(rating - candidate.penalty)
