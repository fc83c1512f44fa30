"""The SQL that fits every group.

A group that is small enough is passed to numpy and fitted in memory. A larger group is fitted out
of core: its rows stay in the database, and each of the method's passes runs as a SQL aggregate.
"""

import logging

from duckoutlier.core.fit_spec import FitSpec
from duckoutlier.engines.duckdb import compat, gather_plan, tasks
from duckoutlier.engines.duckdb.query_state import SOURCE_CHANGED_MESSAGE
from duckoutlier.engines.duckdb.table import DuckTable
from duckoutlier.engines.sql import groups as grouping
from duckoutlier.engines.sql import replay
from duckoutlier.engines.sql.fits import FitTask
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import join_commas, quote_string, write_case

logger = logging.getLogger(__name__)


def add_group_fits(
    builder: QueryBuilder, table: DuckTable, task: FitTask, fit_check_sql: str
) -> str:
    """Return a FROM item with a row for each group: its key columns and `FIT_COLUMNS`.

    Args:
        builder: Receives the CTEs that the FROM item reads.
        table: The source.
        task: What to fit, and which of `FIT_COLUMNS` to compute.
        fit_check_sql: A condition on `FIT_COLUMNS` that is either true or raises an error.
    """
    spec = task.spec
    task_sql = tasks.write_task(task, table.resolved_columns_sql)
    in_memory_limit = grouping.get_max_in_memory_rows(spec)
    max_row_count = table.source.max_row_count
    all_in_memory = max_row_count is not None and max_row_count <= in_memory_limit
    materialization_limit = grouping.MAX_IN_MEMORY_CELLS // spec.column_count
    can_materialize = max_row_count is not None and max_row_count <= materialization_limit
    if table.is_slow_to_scan and can_materialize and not all_in_memory:
        table = table.materialize_used_columns(builder)

    sizes_sql = grouping.select_group_sizes(table, spec, count_usable=not all_in_memory)
    sizes = builder.make_subquery("sizes", sizes_sql)
    group_id = gather_plan.GROUP_ID_SQL if table.key_aliases else "CAST(0 AS INTEGER)"
    groups = builder.add_materialized_cte(
        "groups", f"SELECT *, {group_id} AS gid FROM {sizes} WHERE n > 0"
    )
    if all_in_memory:
        logger.info("fit: in memory")
        fit_lists = _select_in_memory_fits(builder, table, task_sql, groups)
    else:
        logger.info(
            "fit: in memory for a group of up to %s rows, else out of core", f"{in_memory_limit:,}"
        )
        small_groups = f"(FROM {groups} WHERE n <= {in_memory_limit})"
        large_groups = f"(FROM {groups} WHERE n > {in_memory_limit})"
        small_fits = _select_in_memory_fits(builder, table, task_sql, small_groups)
        large_fits = _select_out_of_core_fits(builder, table, spec, task_sql, large_groups)
        fit_lists = f"{small_fits} UNION ALL {large_fits}"
    fits = gather_plan.unnest_results(builder, "fits", fit_lists)
    # A group has no fit if some of the rows that were counted did not arrive.
    is_valid = write_case(
        "n_rows IS NULL", f"error({quote_string(SOURCE_CHANGED_MESSAGE)})", fit_check_sql
    )
    return builder.make_subquery(
        "keyed", f"SELECT * FROM {groups} LEFT JOIN {fits} USING (gid) WHERE {is_valid}"
    )


def _select_in_memory_fits(
    builder: QueryBuilder, table: DuckTable, task_sql: str, groups: str
) -> str:
    """Return a SELECT of lists of fits, named `results`, which numpy computes from whole groups."""
    execution_groups = gather_plan.add_execution(
        builder, groups, "begin_fit", task_sql, ["key_mask", *table.key_aliases]
    )
    varying_columns = [] if table.key_aliases else ["position_hash"]
    return gather_plan.select_bucket_results(
        builder,
        table.join_groups(execution_groups, *varying_columns),
        "fit_buckets",
        numbers=grouping.list_fitted_numbers(table),
        texts=table.text_aliases,
        sort_by_group=bool(table.key_aliases),
        varying_sql="gid" if table.key_aliases else "position_hash",
    )


def _select_out_of_core_fits(
    builder: QueryBuilder, table: DuckTable, spec: FitSpec, task_sql: str, groups: str
) -> str:
    """Return a SELECT of lists of fits, named `results`, which are computed by SQL passes.

    Before each pass, a UDF runs the fit up to that pass and returns the pass's parameters.
    """
    group_columns = join_commas("gid", table.key_aliases, "usable, all_usable, key_mask")
    previous_pass = builder.make_subquery(
        "large", f"SELECT *, n = usable AS all_usable FROM {groups}"
    )
    arguments = f"{task_sql}, gid, usable, NULL::BLOB, NULL, NULL"
    for sql_pass in replay.list_passes(spec):
        advance_call = compat.write_optimization_barrier(f"duckoutlier_advance_fits({arguments})")
        state = builder.add_materialized_cte(
            "state", f"SELECT {group_columns}, {advance_call} AS fit FROM {previous_pass}"
        )
        pass_groups = (
            f"(SELECT {group_columns}, fit.numbers, fit.program FROM {state} WHERE fit.needs_pass)"
        )
        pass_results = builder.make_subquery(
            "pass", sql_pass.write_sql(builder, table, spec, pass_groups)
        )
        previous_pass = f"{state} LEFT JOIN {pass_results} USING (gid)"
        arguments = f"{task_sql}, gid, usable, fit.earlier_results, number_lists, texts"
    finish_call = compat.write_optimization_barrier(f"duckoutlier_finish_fits({arguments})")
    return f"SELECT {finish_call} AS results FROM {previous_pass}"
