"""The values of one series or metric over time, for the whole table or for one segment."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from duckoutlier.core.columns import find_column_indices
from duckoutlier.engines.sql.quoting import join_commas, quote_string
from duckoutlier.frontends.api.text_values import write_numeric_value, write_wall_seconds
from duckoutlier.frontends.coverage import split_metric_name
from duckoutlier.frontends.findings import Findings
from duckoutlier.frontends.report.chart_layout import drop_unplottable_points
from duckoutlier.frontends.report.timeline import write_point_seconds
from duckoutlier.numerics import Array

# SQL for each kind of metric in one period. `is_included` selects the rows of the segment.
_AGGREGATES = {
    "row_count": "count(*) FILTER (is_included)",
    "share": "avg(is_included::INTEGER)",
    "duplicate_share": "1 - count(DISTINCT {row}) FILTER (is_included) / sum(is_included::INTEGER)",
    "null_share": "avg(({cell} IS NULL)::INTEGER) FILTER (is_included)",
    "zero_share": "avg(coalesce({number} = 0, FALSE)::INTEGER) FILTER (is_included)",
    "median": "median({number}) FILTER (is_included AND isfinite({number}))",
    "distinct": "count(DISTINCT {cell}) FILTER (is_included)",
}


class SeriesKey(NamedTuple):
    group_key: Sequence[str | None]
    metric: str
    """A column's name, or a metric such as `median(price)`."""
    segment_column: str | None = None
    segment_value: str | None = None


def fetch_curve(points: Findings, key: SeriesKey, period_unit: str | None) -> Array:
    """Return the times and values of a series, of shape (point, 2), sorted by time.

    Args:
        points: A completed run of `series_outliers` or `period_outliers`.
        period_unit: The option `every` of the latter.
    """
    is_in_group = _write_equality(points.group_column_indices, key.group_key)
    rows = f"(FROM {points.numbered_rows_sql} WHERE {is_in_group})"
    seconds = write_point_seconds(points)
    if period_unit is None:
        (index,) = find_column_indices(points.columns, "metric", key.metric)
        query = f"SELECT {seconds}, {points.write_numeric_cell(index)} FROM {rows}"
    else:
        value = "coalesce(value, 0)" if key.metric == "row_count" else "value"
        query = (
            f"SELECT seconds, {value} FROM (SELECT DISTINCT {seconds} AS seconds FROM {rows}) "
            f"LEFT JOIN ({_select_metric(points, key, period_unit)}) USING (seconds)"
        )
    curve = np.array(points.fetch_rows(f"{query} ORDER BY 1"), float).reshape(-1, 2)
    return drop_unplottable_points(curve)


def _select_metric(points: Findings, key: SeriesKey, period_unit: str) -> str:
    """Return a query for each period's `seconds` and `value`.

    It reads the source, since `period_outliers` has no segments and fewer metrics than incidents.
    """
    columns, time = points.source_columns, points.source_time
    assert time is not None
    kind, column_name = split_metric_name(key.metric)
    excluded_indices = find_column_indices(columns, "exclude", points.options.get("exclude"))
    cells = join_commas(f"c{i}" for i in range(len(columns)) if i not in excluded_indices)
    operands = {"row": f"hash({cells})"}
    if column_name:
        (index,) = find_column_indices(columns, "metric", column_name)
        number = write_numeric_value(f"c{index}", columns[index])
        operands |= {"number": number, "cell": number if columns[index].is_parsed else f"c{index}"}

    segment_indices = find_column_indices(columns, "segments", key.segment_column)
    group_indices = find_column_indices(columns, "group_by", points.group_column_names)
    microseconds = f"({write_wall_seconds(f'c{time.column_index}', time)} * 1e6)::BIGINT"
    return f"""
        SELECT epoch(date_trunc({quote_string(period_unit)}, make_timestamp({microseconds})))
                AS seconds,
            {_AGGREGATES[kind].format(**operands)} AS value
        FROM (
            SELECT *, {_write_equality(segment_indices, [key.segment_value])} AS is_included
            FROM {points.write_renamed_source()}
            WHERE {_write_equality(group_indices, key.group_key)})
        GROUP BY 1
    """


def _write_equality(column_indices: Iterable[int], texts: Iterable[str | None]) -> str:
    """Return the condition that each column's text is the corresponding one of `texts`."""
    conditions = (
        f"c{i}::VARCHAR IS NOT DISTINCT FROM {'NULL' if text is None else quote_string(text)}"
        for i, text in zip(column_indices, texts, strict=False)
    )
    return f"({' AND '.join(conditions) or 'TRUE'})"
