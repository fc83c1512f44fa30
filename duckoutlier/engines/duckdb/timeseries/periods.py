"""`period_outliers`: rows are aggregated into a series for each group and metric, then scored."""

from collections.abc import Sequence
from functools import partial

from duckoutlier.core.fit_spec import parse_prefix
from duckoutlier.engines.duckdb.binding import BoundCall
from duckoutlier.engines.duckdb.table import DuckTable
from duckoutlier.engines.duckdb.timeseries import period_metrics, series_scoring
from duckoutlier.engines.duckdb.timeseries.period_metrics import PeriodMetric
from duckoutlier.engines.duckdb.timeseries.period_source import PeriodSource, choose_statement
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import join_commas, quote_string, write_ascending, write_case
from duckoutlier.methods.series import PERIODS

# A period that has rows may have up to two rows more or fewer than expected.
ROW_COUNT_TOLERANCE = 2.5


def write_period_query(call: BoundCall) -> str:
    """Return the statement of `period_outliers`."""
    return choose_statement(call, partial(_write_statement, call))


def _write_statement(call: BoundCall, in_memory_medians: bool) -> str:
    source = PeriodSource(PERIODS, call)
    builder, table, calendar, options = (
        source.builder,
        source.table,
        source.calendar,
        source.options,
    )
    aggregates = period_metrics.aggregate_periods(
        builder, table, source.metrics, source.rows, in_memory_medians
    )
    grid = source.add_grid(source.add_included_periods(aggregates))
    points = _add_points(builder, table, source.metrics, grid)
    scores = series_scoring.add_series_scores(
        builder,
        points,
        [*table.key_aliases, "metric_index"],
        ["scored_value"],
        [source.time.column.name, "the value"],
        options | {"noun": calendar.unit, "flags_flat_lines": False},
    )

    # Without `group_by`, it is an error if the first metric, the row count, cannot be scored.
    is_valid = "TRUE"
    if not table.key_aliases:
        is_valid = write_case("is_rejected AND metric_index = 0", "error(reason)", "TRUE")
    reason = "coalesce(skip_reason, if(score > cutoff, metric || ' ', '') || reason)"
    added_columns = {
        "period": "period" if calendar.is_shorter_than_day else "CAST(period AS DATE)",
        "metric": "metric",
        "value": "value",
        **series_scoring.write_series_result_columns(options["band"], reason),
    }
    select_list = table.write_group_result_columns(added_columns, parse_prefix(call.arguments))
    scored_points = f"(FROM {points} JOIN {scores} USING (row_ordinal) WHERE {is_valid}) AS result"
    sort_keys = write_ascending(
        *(f"result.{name}" for name in (*table.key_aliases, "period", "metric_index"))
    )
    return builder.build_query(f"SELECT {select_list} FROM {scored_points} ORDER BY {sort_keys}")


def _write_min_width(metric: PeriodMetric) -> str:
    """Return SQL for the change of `metric` that a difference of two rows can cause, or NULL."""
    if metric.kind not in ("row_count", "distinct"):
        return "NULL"
    return write_case(f"{metric.alias} = row_count", f"{ROW_COUNT_TOLERANCE}::DOUBLE")


def _add_points(
    builder: QueryBuilder, table: DuckTable, metrics: Sequence[PeriodMetric], grid: str
) -> str:
    """Unpivot the metrics of `grid`, and return a CTE with a row per group, period and metric."""
    values = ["coalesce(row_count, 0)", *(metric.alias for metric in metrics[1:])]
    elements_by_column = {
        "metric": [quote_string(metric.format_name(table.columns)) for metric in metrics],
        "value": [f"CAST({value} AS DOUBLE)" for value in values],
        "denominator": [
            "row_count" if metric.kind == "null_share" else "NULL" for metric in metrics
        ],
        "value_range": [
            f"value_range_{metric.column_index}" if metric.kind == "median" else "NULL"
            for metric in metrics
        ],
        "min_width": list(map(_write_min_width, metrics)),
    }
    select_list = join_commas(
        table.key_aliases,
        "period, row_count, period_skip_reason",
        (f"unnest([{join_commas(items)}]) AS {name}" for name, items in elements_by_column.items()),
        f"unnest(range({len(metrics)})) AS metric_index",
        "unnest(date_part_flags) AS is_date_part",
    )
    unpivoted = builder.make_subquery("unpivoted", f"SELECT {select_list} FROM {grid}")
    skip_reason = (
        "CASE WHEN period_skip_reason IS NOT NULL THEN period_skip_reason "
        "WHEN value IS NULL AND row_count IS NULL THEN 'the period has no rows' "
        "WHEN value IS NULL THEN 'the column has no value in this period' "
        "WHEN is_date_part THEN 'the column is a part of the date' END"
    )
    time_columns = series_scoring.write_time_columns("period")
    scored_value = write_case("skip_reason IS NULL", "value")
    return builder.add_materialized_cte(
        "points",
        f"SELECT *, row_number() OVER () AS row_ordinal, {time_columns}, "
        f"{skip_reason} AS skip_reason, {scored_value} AS scored_value FROM {unpivoted}",
    )
