"""The table functions that score values over time, and the statement of `series_outliers`."""

from collections.abc import Callable, Sequence

import pyarrow as pa

from duckoutlier.core.fit_spec import parse_prefix
from duckoutlier.engines.duckdb.binding import BoundCall, TableFunction
from duckoutlier.engines.duckdb.table import DuckTable
from duckoutlier.engines.duckdb.timeseries import (
    incident_udfs,
    incidents,
    periods,
    series_scoring,
    series_udfs,
)
from duckoutlier.engines.duckdb.timeseries.series_source import SeriesSource
from duckoutlier.engines.duckdb.udfs import process_buckets
from duckoutlier.engines.sql.quoting import join_commas, write_ascending, write_case
from duckoutlier.engines.sql.scoring import select_result
from duckoutlier.methods.series import PERIODS, SERIES


def _write_reason(table: DuckTable, column_indices: Sequence[int]) -> str:
    """Return SQL for a row's reason, with a sentence for each of its cells that does not parse."""
    parsed_indices = [index for index in column_indices if table.columns[index].is_parsed]
    if not parsed_indices:
        return "reason"
    invalid = f"concat_ws('; ', {join_commas(map(table.write_invalid_reason, parsed_indices))})"
    # The reason of an unscored row would call the invalid cell missing.
    scored_reason = write_case("score IS NOT NULL OR is_rejected", "reason")
    return write_case(f"{invalid} = ''", "reason", f"concat_ws('; ', {scored_reason}, {invalid})")


def _write_series_query(call: BoundCall) -> str:
    """Return the statement that scores each row as a point of its group's series."""
    source = SeriesSource(SERIES, call)
    builder, table, options, rows = source.builder, source.table, source.options, source.rows
    scores = series_scoring.add_series_scores(
        builder,
        source.points,
        table.key_aliases,
        source.value_aliases,
        source.column_names,
        options | {"noun": "row", "flags_flat_lines": True},
    )
    # Without `group_by`, a series that cannot be scored is an error.
    is_valid = "TRUE" if table.key_aliases else write_case("is_rejected", "error(reason)", "TRUE")
    scored_rows = (
        f"(FROM {rows}) AS source JOIN (FROM {scores} WHERE {is_valid}) USING (row_ordinal)"
    )
    reason_sql = _write_reason(table, [source.time.column_index, *table.used_indices])
    added_columns = series_scoring.write_series_result_columns(options["band"], reason_sql)
    select_sql = select_result(table, added_columns, parse_prefix(call.arguments), scored_rows)
    return builder.build_query(f"{select_sql} ORDER BY {write_ascending('source.row_ordinal')}")


TIME_SERIES_FUNCTIONS = (
    TableFunction(SERIES.name, ["source"], SERIES.parameter_names, _write_series_query),
    TableFunction(PERIODS.name, ["source"], PERIODS.parameter_names, periods.write_period_query),
    *incidents.INCIDENT_FUNCTIONS,
)
UDFS: dict[str, tuple[Callable[..., pa.Array], str]] = {
    "begin_series": (series_udfs.begin_series, "BIGINT"),
    # This is the function behind `duckoutlier_fit_buckets`, with another return type.
    "score_series": (process_buckets, series_udfs.POINT_SCORES_SQL_TYPE),
    "begin_series_incidents": (incident_udfs.begin_series_incidents, "BIGINT"),
    "begin_period_incidents": (incident_udfs.begin_period_incidents, "BIGINT"),
    "find_incidents": (process_buckets, incident_udfs.INCIDENTS_SQL_TYPE),
    "log_incident": (incident_udfs.log_incident, "BOOLEAN"),
}
"""Each UDF and its return type, by the name that follows `duckoutlier_` in SQL."""
