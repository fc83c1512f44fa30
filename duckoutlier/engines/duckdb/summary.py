"""The statement of `outlier_summary`, which wraps that of `outlier_cells`."""

from dataclasses import replace

from duckoutlier.core.columns import index_columns_by_name, normalize_name
from duckoutlier.core.fit_spec import parse_prefix
from duckoutlier.engines.duckdb import planner
from duckoutlier.engines.duckdb.binding import BoundCall, TableFunction
from duckoutlier.engines.duckdb.problem_grouping import add_problems, write_value_key
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import (
    join_commas,
    quote_identifier,
    quote_string,
    write_ascending,
)
from duckoutlier.explanations.views import CELLS_VIEW
from duckoutlier.methods.outliers import OUTLIERS
from duckoutlier.methods.problem_summary import PROBLEM_SUMMARY, SUMMARY_COLUMNS


def _write_summary_query(call: BoundCall) -> str:
    builder = QueryBuilder()
    source, *other_sources = call.sources
    if not (source.row_position_sql or source.text_scan):
        # The rows are read again to count values, and a view or a stream may not repeat them.
        scan = builder.add_materialized_cte("summarized_rows", f"SELECT * FROM {source.scan}")
        source = replace(source, scan=scan)
    cells_call = call._replace(
        sources=(source, *other_sources),
        arguments={**call.arguments, "prefix": _choose_cells_prefix(call)},
    )
    cells_sql = planner.write_view_query(CELLS_VIEW, OUTLIERS, cells_call)

    aliases = join_commas(f"c{index}" for index in range(len(source.columns)))
    names = join_commas(quote_string(column.name) for column in source.columns)
    indexed_cells = (
        f"SELECT *, list_position([{names}], outlier_column) - 1 AS column_index "
        f"FROM ({cells_sql}) AS cells({join_commas(aliases, CELLS_VIEW.columns)})"
    )
    cells = builder.add_materialized_cte(
        "summarized_cells",
        "SELECT column_index, outlier_column AS subject, outlier_kind AS kind, "
        "outlier_reason AS reason, outlier_score AS score, outlier_score AS severity, "
        f"outlier_value AS value_text, {write_value_key(source.columns)} AS value_key "
        f"FROM ({indexed_cells})",
    )
    rows = f"{source.scan} AS renamed({aliases})"
    problems = add_problems(builder, cells, rows, source.columns).problems

    prefix = parse_prefix(call.arguments)
    select_list = join_commas(
        f"problems.{'subject' if name == 'column_name' else name} "
        f"AS {quote_identifier(prefix + name)}"
        for name in SUMMARY_COLUMNS
    )
    order = write_ascending("problems.problem_index")
    return builder.build_query(f"SELECT {select_list} FROM {problems} AS problems ORDER BY {order}")


def _choose_cells_prefix(call: BoundCall) -> str:
    """Return the call's prefix, extended if `outlier_cells` would repeat a source column's name."""
    source_names = index_columns_by_name(call.sources[0].columns)
    prefix = parse_prefix(call.arguments)
    while any(normalize_name(prefix + name) in source_names for name in CELLS_VIEW.columns):
        prefix += "_"
    return prefix


SUMMARY_FUNCTION = TableFunction(
    PROBLEM_SUMMARY.name, ["source"], PROBLEM_SUMMARY.parameter_names, _write_summary_query
)
