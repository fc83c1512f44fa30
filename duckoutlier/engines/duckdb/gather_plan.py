"""The SQL that passes whole groups of rows to numpy, for in-memory fits and for time series.

A query uses it in three steps. `add_execution` creates a `BucketCollector` for the groups.
`select_bucket_results` streams their rows into it, and processes each bucket once it is full.
`unnest_results` turns the output into rows.
"""

from collections.abc import Sequence

from duckoutlier.engines.duckdb import compat
from duckoutlier.engines.duckdb.query_state import EXECUTION_OWNER_SQL
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import join_commas, write_ascending, write_case

GROUP_ID_SQL = f"CAST(row_number() OVER (ORDER BY {write_ascending('n')}) - 1 AS INTEGER)"
"""Numbers the groups by their row count `n`. The small groups then have the first ids, and
consecutive groups can be stacked in one array with little padding."""


def add_execution(
    builder: QueryBuilder, groups: str, begin_udf: str, task_sql: str, group_columns: Sequence[str]
) -> str:
    """Return a FROM item with each group's `gid`, the `execution_id`, and `group_columns`.

    Args:
        builder: Receives the CTE that begins the execution.
        groups: A FROM item with `gid`, the row count `n` and `group_columns`. It is read twice.
        begin_udf: The name, after `duckoutlier_`, of the UDF that creates the collector.
        task_sql: SQL for that UDF's first argument, which describes the work.
        group_columns: The further columns that are needed to join and read the groups' rows.
    """
    row_counts = f"list(n ORDER BY {write_ascending('gid')})"
    arguments = join_commas(task_sql, EXECUTION_OWNER_SQL, "current_setting('threads')", row_counts)
    begin_call = compat.write_optimization_barrier(
        f"duckoutlier_{begin_udf}({arguments})", "count(*)"
    )
    execution = builder.add_materialized_cte(
        "execution", f"SELECT {begin_call} AS execution_id FROM {groups}"
    )
    select_list = join_commas("gid, execution_id", group_columns)
    return builder.make_subquery(
        "execution_groups", f"SELECT {select_list} FROM {groups}, {execution}"
    )


def select_bucket_results(
    builder: QueryBuilder,
    rows: str,
    process_udf: str,
    *,
    numbers: Sequence[str],
    texts: Sequence[str] = (),
    sort_by_group: bool = True,
    varying_sql: str = "gid",
) -> str:
    """Return a SELECT of `results`: lists of the STRUCTs that `process_udf` returns, and NULLs.

    Args:
        builder: Names the subqueries.
        rows: The rows, joined to the result of `add_execution`.
        process_udf: The name, after `duckoutlier_`, of the UDF that processes full buckets.
        numbers: SQL for each DOUBLE that is passed to numpy.
        texts: The names of the VARCHAR columns that are passed to numpy.
        sort_by_group: Sorting keeps few buckets open at a time. A single group does not need it.
        varying_sql: A number that differs between equal rows, if they are not sorted. DuckDB
            would call the UDF only once for a batch of equal rows from a compressed table.
    """
    # The numbers are sorted as separate columns, which is faster than sorting them as a list.
    aliases = [f"n{index}" for index in range(len(numbers))]
    number_columns = map("{} AS {}".format, numbers, aliases)
    select_list = join_commas(
        "gid, execution_id", number_columns, texts, f"{varying_sql} AS varies"
    )
    order_by = f" ORDER BY {write_ascending('gid')}" if sort_by_group else ""
    sorted_rows = builder.make_subquery("group_rows", f"SELECT {select_list} FROM {rows}{order_by}")

    number_list = f"[{join_commas(aliases)}]::DOUBLE[]"
    text_list = f"[{join_commas(texts)}]" if texts else "NULL"
    arguments = join_commas("execution_id, gid", number_list, text_list, "varies")
    gather_call = compat.write_optimization_barrier(f"duckoutlier_gather_rows({arguments})")
    gathered = builder.make_subquery(
        "gathered", f"SELECT execution_id, {gather_call} AS bucket FROM {sorted_rows}"
    )
    process_call = compat.write_optimization_barrier(
        f"duckoutlier_{process_udf}(execution_id, bucket)", "bucket"
    )
    # After a WHERE clause, DuckDB would buffer the few remaining rows, and full buckets would
    # accumulate in memory. A CASE expression processes them at once.
    results = write_case("bucket IS NOT NULL", process_call)
    return f"SELECT {results} AS results FROM {gathered}"


def unnest_results(builder: QueryBuilder, name: str, results_sql: str) -> str:
    """Return a FROM item with a row for each STRUCT in the `results` of the query `results_sql`."""
    lists = builder.make_subquery("lists", results_sql)
    return builder.make_subquery(name, f"SELECT unnest(results, max_depth := 2) FROM {lists}")
