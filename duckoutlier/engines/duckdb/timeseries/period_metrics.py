"""The metrics of `period_outliers`, and the SQL that aggregates each period's rows into them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from duckoutlier.core.column_selection import ColumnSelection, select_columns
from duckoutlier.core.columns import Column, ColumnKind, find_column_indices
from duckoutlier.engines.duckdb.table import DuckTable
from duckoutlier.engines.duckdb.timeseries.period_medians import add_bracketed_medians
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import join_commas, write_case
from duckoutlier.methods.series import PERIODS
from duckoutlier.methods.series.incidents.period_table import Metric

_METRIC_BY_COLUMN_KIND = {ColumnKind.NUMBER: "median", ColumnKind.CATEGORY: "distinct"}


class PeriodMetric(NamedTuple):
    kind: str
    """As in `Metric`."""
    column_index: int = -1
    """The index of the aggregated column, or -1 for a metric of whole rows."""

    def format_name(self, columns: Sequence[Column]) -> str:
        """Return the name that the result shows, such as `median(price)`."""
        return self.describe(columns).name

    def describe(self, columns: Sequence[Column]) -> Metric:
        """Return the metric with its column's name in place of the index."""
        return Metric(self.kind, columns[self.column_index].name if self.column_index >= 0 else "")

    @property
    def alias(self) -> str:
        """The name of its column inside the query."""
        return self.kind if self.column_index < 0 else f"{self.kind}_{self.column_index}"


def choose_metrics(
    columns: Sequence[Column], arguments: Mapping[str, Any], time_index: int
) -> tuple[ColumnSelection, list[PeriodMetric]]:
    """Return the column selection, whose used columns have a median, and the call's metrics.

    The first metric is `row_count`. Each column has a `null_share`, even an identifier or a column
    of an unsupported type. A number also has a `median`, and a category a `distinct` count.
    """
    selected = select_columns(columns, arguments, PERIODS.kinds)
    named_indices = find_column_indices(columns, "columns", arguments.get("columns"))
    excluded_indices = find_column_indices(columns, "exclude", arguments.get("exclude"))
    skipped_indices = {time_index, *selected.key_indices, *excluded_indices}
    metrics = [PeriodMetric("row_count")]
    for index in named_indices or range(len(columns)):
        if index in skipped_indices:
            continue
        metrics.append(PeriodMetric("null_share", index))
        column_kind = columns[index].kind
        if index in selected.used_indices and column_kind in _METRIC_BY_COLUMN_KIND:
            metrics.append(PeriodMetric(_METRIC_BY_COLUMN_KIND[column_kind], index))
    median_indices = [metric.column_index for metric in metrics if metric.kind == "median"]
    return selected._replace(used_indices=median_indices, error_message=None), metrics


def aggregate_periods(
    builder: QueryBuilder,
    table: DuckTable,
    metrics: Sequence[PeriodMetric],
    rows: str,
    in_memory_medians: bool,
    is_split: bool = False,
) -> str:
    """Return a FROM item with a row for each group and period that has source rows.

    It has the keys, `period`, the `earliest` and `latest` time, each metric under its alias, and
    `value_range_<index>` for each column that has a median.

    Args:
        builder: Receives the CTEs that the FROM item reads.
        table: The source. Its used columns are those that have a median.
        metrics: The result of `choose_metrics`.
        rows: A FROM item with the source's columns, the keys, `position_hash`, `period` and
            `row_time`.
        in_memory_medians: Whether to use DuckDB's `median`, which holds all values in memory.
        is_split: Whether `rows` is from `split_rows`. The result then has a row for each
            `split_index` and `segment_value` too, and no ranges.
    """
    group_columns = [*table.key_aliases, "period"]
    finite_values = {index: write_finite_value(table, index) for index in table.used_indices}
    aggregates = ["min(row_time) AS earliest", "max(row_time) AS latest"]
    if is_split:
        group_columns += ["split_index", "segment_value"]
    else:
        for index, value in finite_values.items():
            aggregates.append(f"max({value}) - min({value}) AS value_range_{index}")
    bracketed_values = {}
    for metric in metrics:
        if metric.kind == "median" and not in_memory_medians:
            bracketed_values[metric.alias] = finite_values[metric.column_index]
        else:
            aggregates.append(f"{_write_aggregate(table, metric)} AS {metric.alias}")
    if bracketed_values:
        return add_bracketed_medians(builder, rows, group_columns, aggregates, bracketed_values)
    group_by = join_commas(group_columns)
    return f"(SELECT {group_by}, {join_commas(aggregates)} FROM {rows} GROUP BY {group_by})"


def _write_aggregate(table: DuckTable, metric: PeriodMetric) -> str:
    index = metric.column_index
    if metric.kind == "row_count":
        return "count(*)"
    if metric.kind == "null_share":
        is_parsed = index in table.used_indices and table.columns[index].is_parsed
        cell = table.get_value_alias(index) if is_parsed else f"c{index}"
        return f"CAST(count(*) - count({cell}) AS DOUBLE) / count(*)"
    if metric.kind == "zero_share":
        zero_count = f"sum(CAST({table.get_value_alias(index)} = 0 AS INTEGER))"
        return f"CAST({zero_count} AS DOUBLE) / count(*)"
    if metric.kind == "geometric_mean":
        return f"exp(avg(logarithm_{index}))"
    if metric.kind == "log_std":
        logarithm = f"logarithm_{index}"
        return f"sqrt(abs(avg({logarithm} * {logarithm}) - pow(avg({logarithm}), 2)))"
    if metric.kind == "duplicate_share":
        return "round(sum(duplicate_weight)) / count(*)"
    if metric.kind == "distinct":
        return f"count(DISTINCT {table.write_comparable_key(f'c{index}', index)})"
    return f"median({write_finite_value(table, index)})"


def write_finite_value(table: DuckTable, column_index: int) -> str:
    """Return SQL for a column's value, with NULL in place of NaN and infinity."""
    value = table.get_value_alias(column_index)
    if table.columns[column_index].is_always_finite:
        return value
    return write_case(table.write_is_finite(column_index), value)
