"""The statements of `series_incidents` and `period_incidents`."""

from collections.abc import Sequence
from functools import partial

from duckoutlier.core.fit_spec import parse_prefix
from duckoutlier.core.text_format import ZONED_TIMESTAMP
from duckoutlier.engines.duckdb.binding import BoundCall, TableFunction
from duckoutlier.engines.duckdb.table import DuckTable
from duckoutlier.engines.duckdb.timeseries import period_metrics, period_segments, series_scoring
from duckoutlier.engines.duckdb.timeseries.incident_udfs import PERIOD_COLUMNS
from duckoutlier.engines.duckdb.timeseries.period_metrics import PeriodMetric
from duckoutlier.engines.duckdb.timeseries.period_source import PeriodSource, choose_statement
from duckoutlier.engines.duckdb.timeseries.row_filters import write_row_filter
from duckoutlier.engines.duckdb.timeseries.series_scoring import SeriesTask
from duckoutlier.engines.duckdb.timeseries.series_source import SeriesSource
from duckoutlier.engines.duckdb.timeseries.series_udfs import POINT_COLUMNS
from duckoutlier.engines.duckdb.timeseries.time_column import find_time_column
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import join_commas, quote_string, write_ascending, write_case
from duckoutlier.methods.series import PERIOD_INCIDENTS, SERIES_INCIDENTS
from duckoutlier.methods.series.incidents.period_table import WHOLE_TABLE

GATE_FUNCTION = "duckoutlier_period_gate"
"""The internal table function behind the dbt test `no_period_outliers`. It is `period_incidents`
with each group's status row, and with the further columns `periods` and `later_period_count`."""
# The aggregates of one group are examined in memory, at about 50 bytes each.
MAX_AGGREGATE_COUNT = 50_000_000
_NUMERIC_KINDS = ("zero_share", "geometric_mean", "log_std")
_COMMON_COLUMNS = (
    "started_at",
    "ended_at",
    "metric",
    "kind",
    "value",
    "expected",
    "score",
    "reason",
)


def _write_series_query(call: BoundCall) -> str:
    """Return the statement of `series_incidents`."""
    source = SeriesSource(SERIES_INCIDENTS, call)
    results, groups = series_scoring.process_series(
        source.builder,
        source.points,
        source.table.key_aliases,
        SeriesTask(
            "begin_series_incidents", "find_incidents", [source.column_names, source.options]
        ),
        [*POINT_COLUMNS, *source.value_aliases],
        series_scoring.get_size_limit(len(source.value_aliases)),
    )
    incidents = _add_incident_times(source.builder, call, results, groups, source.time.time_type)
    incidents = _remove_status_rows(source.builder, incidents)
    return _select_incidents(source.builder, source.table, call, incidents, {})


def _write_period_query(call: BoundCall, is_gate: bool = False) -> str:
    """Return the statement of `period_incidents`, or of `GATE_FUNCTION`."""
    columns = call.sources[0].columns
    time = find_time_column(PERIOD_INCIDENTS.name, columns, call.arguments)
    split_columns = period_segments.choose_split_columns(columns, call.arguments, time.column_index)
    write_statement = partial(_write_period_statement, call, split_columns, is_gate)
    return choose_statement(call, write_statement, copy_count=1 + len(split_columns))


def _write_period_statement(
    call: BoundCall, split_columns: Sequence[int], is_gate: bool, in_memory_medians: bool
) -> str:
    source = PeriodSource(PERIOD_INCIDENTS, call)
    builder, table = source.builder, source.table
    for index in table.used_indices:
        source.metrics += [PeriodMetric(kind, index) for kind in _NUMERIC_KINDS]
    source.metrics.append(PeriodMetric("duplicate_share"))
    splitter = period_segments.RowSplitter(source, split_columns, call.arguments)
    split_metrics = [metric for metric in source.metrics if metric.kind != "distinct"]
    aggregates = period_metrics.aggregate_periods(
        builder, table, split_metrics, splitter.split_rows(), in_memory_medians, is_split=True
    )
    points = _add_period_points(source, splitter, source.add_included_periods(aggregates))

    metrics = [metric.describe(table.columns) for metric in source.metrics]
    split_names = [table.columns[index].name for index in split_columns]
    size_error = (
        f"segments times periods times metrics are more than the limit of {MAX_AGGREGATE_COUNT:,}. "
        "Choose fewer segments or columns, or a longer period with every"
    )
    results, groups = series_scoring.process_series(
        builder,
        points,
        table.key_aliases,
        SeriesTask(
            "begin_period_incidents", "find_incidents", [metrics, split_names, source.options]
        ),
        [*PERIOD_COLUMNS, *(metric.alias for metric in source.metrics)],
        (MAX_AGGREGATE_COUNT // len(metrics), size_error),
        texts=["segment_text"],
    )

    time_type = "DATE"
    if source.calendar.is_shorter_than_day:
        time_type = ZONED_TIMESTAMP if source.time.time_type == ZONED_TIMESTAMP else "TIMESTAMP"
    incidents = _add_incident_times(builder, call, results, groups, time_type)
    unquoted = "replace(segment_literal[2:-2], '''''', '''')"
    added_columns = {
        "segment_column": "segment_column",
        "segment_value": write_case("segment_literal <> 'NULL'", unquoted),
        "row_filter": write_row_filter(table, source.time),
    }
    if is_gate:
        period = _write_time("seconds", time_type)
        added_columns["periods"] = f"list_transform(period_seconds, lambda seconds: {period})"
        added_columns["later_period_count"] = "later_period_count"
        incidents = f"{incidents} WHERE accepted_at IS NULL"
    else:
        incidents = _remove_status_rows(builder, incidents)
    return _select_incidents(builder, table, call, incidents, added_columns)


def _add_period_points(
    source: PeriodSource, splitter: period_segments.RowSplitter, aggregates: str
) -> str:
    """Return a CTE with the metrics of each checked period of the table, and of its segments.

    A period that is not checked has no split index.
    """
    builder, key_aliases = source.builder, source.table.key_aliases
    table_aggregates = builder.add_materialized_cte(
        "table_aggregates", splitter.select_table(aggregates)
    )
    grid = builder.add_materialized_cte("grid", f"FROM {source.add_grid(table_aggregates)}")
    is_checked = "period_skip_reason IS NULL"
    table_rows = (
        f"SELECT * REPLACE ({write_case(is_checked, str(WHOLE_TABLE))} AS split_index, "
        f"coalesce(row_count, 0) AS row_count) FROM {grid}"
    )
    segment_rows = splitter.select_segments(aggregates)

    metric_columns = []
    for metric in source.metrics:
        value = metric.alias
        if metric.kind in ("median", *_NUMERIC_KINDS):
            position = source.metrics.index(metric._replace(kind="median")) + 1
            value = write_case(f"flags[{position}]", "NULL", value)
        metric_columns.append(f"{value} AS {metric.alias}")
    select_list = join_commas(
        key_aliases,
        "split_index, decode(segment_value) AS segment_text",
        series_scoring.write_time_columns("period"),
        metric_columns,
    )
    flags = f"(SELECT any_value(date_part_flags) AS flags FROM {grid})"
    return builder.add_materialized_cte(
        "points",
        f"SELECT {select_list} FROM (({table_rows}) UNION ALL BY NAME ({segment_rows})), {flags}",
    )


def _write_time(seconds_sql: str, time_type: str) -> str:
    """Return SQL that converts seconds since 1970 to `time_type`."""
    if time_type == ZONED_TIMESTAMP:
        return f"to_timestamp({seconds_sql})"
    return f"CAST(make_timestamp(CAST({seconds_sql} * 1e6 AS BIGINT)) AS {time_type})"


def _add_incident_times(
    builder: QueryBuilder, call: BoundCall, results: str, groups: str, time_type: str
) -> str:
    """Return `results` with the group keys, `started_at` and `ended_at`.

    `recovered_at` is `ended_at` without the effect of the option `accepted_at`.
    """
    timed = builder.make_subquery(
        "timed",
        f"SELECT *, {_write_time('start_seconds', time_type)} AS started_at, "
        f"{_write_time('end_seconds', time_type)} AS recovered_at "
        f"FROM {results} JOIN {groups} USING (gid)",
    )
    argument = call.arguments.get("accepted_at") or []
    accepted_times = []
    for text in map(
        str.strip, map(str, argument) if isinstance(argument, list) else str(argument).split(",")
    ):
        parsed = f"TRY_CAST({quote_string(text)} AS {time_type})"
        message = quote_string(f"accepted_at takes dates or timestamps, not {text!r}")
        accepted_times.append(write_case(f"{parsed} IS NULL", f"error({message})", parsed))
    is_open = "started_at <= accepted AND coalesce(accepted < recovered_at, TRUE)"
    times = f"CAST([{join_commas(accepted_times)}] AS {time_type}[])"
    accepted = builder.make_subquery(
        "accepted",
        f"SELECT *, list_min(list_filter({times}, lambda accepted: {is_open})) "
        f"AS accepted_at FROM {timed}",
    )
    reason = write_case("accepted_at IS NULL", "reason", "reason || '; accepted'")
    return builder.make_subquery(
        "incidents",
        f"SELECT * REPLACE ({reason} AS reason), "
        f"coalesce(accepted_at, recovered_at) AS ended_at FROM {accepted}",
    )


def _remove_status_rows(builder: QueryBuilder, incidents: str) -> str:
    """Return the true incidents. It is an error if no group could be checked."""
    is_checked = "bool_or(kind IS NULL AND reason IS NULL) OVER ()"
    is_incident = write_case(is_checked, "kind IS NOT NULL", "error(min(reason) OVER ())")
    return builder.make_subquery("incidents", f"FROM {incidents} QUALIFY {is_incident}")


def _select_incidents(
    builder: QueryBuilder,
    table: DuckTable,
    call: BoundCall,
    incidents: str,
    added_columns: dict[str, str],
) -> str:
    """Return the statement, sorted by group and start, and then by descending score."""
    columns = {name: name for name in _COMMON_COLUMNS} | added_columns
    select_list = table.write_group_result_columns(columns, parse_prefix(call.arguments))
    sort_keys = join_commas(
        write_ascending(*(f"result.{name}" for name in (*table.key_aliases, "started_at"))),
        "result.score DESC",
        write_ascending("result.reason"),
    )
    return builder.build_query(
        f"SELECT {select_list} FROM (FROM {incidents}) AS result ORDER BY {sort_keys}"
    )


INCIDENT_FUNCTIONS = (
    TableFunction(
        SERIES_INCIDENTS.name, ["source"], SERIES_INCIDENTS.parameter_names, _write_series_query
    ),
    TableFunction(
        PERIOD_INCIDENTS.name, ["source"], PERIOD_INCIDENTS.parameter_names, _write_period_query
    ),
    TableFunction(
        GATE_FUNCTION,
        ["source"],
        ["method", *PERIOD_INCIDENTS.parameter_names],
        lambda call: _write_period_query(
            call._replace(arguments={**call.arguments, "method": None}), is_gate=True
        ),
    ),
)
