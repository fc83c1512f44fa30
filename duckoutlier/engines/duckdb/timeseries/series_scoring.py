"""The SQL that passes time series to numpy, a few at a time, and returns each point's score."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from duckoutlier.engines.duckdb import gather_plan
from duckoutlier.engines.duckdb.table import DuckTable
from duckoutlier.engines.duckdb.timeseries.series_udfs import POINT_COLUMNS
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import join_commas, quote_string, write_case
from duckoutlier.engines.sql.scoring import build_score_columns

# Limits for one series. It is scored in memory, which takes about 500 bytes for each point.
MAX_POINT_COUNT = 2_000_000
MAX_VALUE_COUNT = 50_000_000


def write_key_columns(table: DuckTable) -> list[str]:
    """Return the SELECT list that defines the table's key aliases."""
    return [f"{table.write_key(index)} AS k{index}" for index in table.key_indices]


def add_series_scores(
    builder: QueryBuilder,
    points: str,
    key_aliases: Sequence[str],
    value_aliases: Sequence[str],
    column_names: Sequence[str],
    options: Mapping[str, Any],
) -> str:
    """Return a FROM item with the fields of `POINT_SCORES_SQL_TYPE` for each point, unordered.

    Args:
        builder: Receives the CTEs that the FROM item reads.
        points: A FROM item with `POINT_COLUMNS`, `key_aliases` and `value_aliases`.
        key_aliases: The columns that identify a series.
        value_aliases: The columns to score.
        column_names: The names that reasons use for the time column, and then for each value.
        options: The method's options.
    """
    scores, _ = process_series(
        builder,
        points,
        key_aliases,
        SeriesTask("begin_series", "score_series", [column_names, options]),
        [*POINT_COLUMNS, *value_aliases],
        get_size_limit(len(value_aliases)),
    )
    return scores


class SeriesTask(NamedTuple):
    """The work that numpy does on each group."""

    begin_udf: str
    process_udf: str
    """The names of the UDFs are as in `gather_plan`."""
    arguments: Sequence[Any]
    """Passed to `begin_udf` as JSON."""


def get_size_limit(value_count: int) -> tuple[int, str]:
    """Return the most rows of a series with `value_count` columns, and the error for more."""
    max_point_count = min(MAX_POINT_COUNT, MAX_VALUE_COUNT // value_count)
    return max_point_count, (
        f"a series has more than the limit of {max_point_count:,} rows. Split it with group_by, "
        "or sum it up with period_outliers"
    )


def process_series(
    builder: QueryBuilder,
    points: str,
    key_aliases: Sequence[str],
    task: SeriesTask,
    numbers: Sequence[str],
    size_limit: tuple[int, str],
    texts: Sequence[str] = (),
) -> tuple[str, str]:
    """Pass each group of `points` to numpy.

    Args:
        builder: Receives the CTEs.
        points: A FROM item, which is read twice.
        key_aliases: The columns that identify a group.
        numbers: SQL for the numbers that are passed.
        size_limit: The most rows of a group, and the error message for more.
        texts: The text columns that are passed.

    Returns:
        A FROM item with the results, and a CTE with each group's `gid` and keys.
    """
    group_by = f" GROUP BY {join_commas(key_aliases)}" if key_aliases else ""
    size_columns = join_commas(key_aliases, "count(*) AS n")
    sizes = builder.make_subquery("sizes", f"SELECT {size_columns} FROM {points}{group_by}")
    max_row_count, message = size_limit
    is_valid = write_case(f"n > {max_row_count}", f"error({quote_string(message)})", "n > 0")
    groups = builder.add_materialized_cte(
        "series", f"SELECT *, {gather_plan.GROUP_ID_SQL} AS gid FROM {sizes} WHERE {is_valid}"
    )

    task_sql = quote_string(json.dumps(task.arguments))
    execution_groups = gather_plan.add_execution(
        builder, groups, task.begin_udf, task_sql, key_aliases
    )
    keys_match = write_key_equality("points", "series", key_aliases)
    rows = f"(FROM {points}) AS points JOIN (FROM {execution_groups}) AS series ON {keys_match}"
    result_lists = gather_plan.select_bucket_results(
        builder,
        rows,
        task.process_udf,
        numbers=[f"CAST({number} AS DOUBLE)" for number in numbers],
        texts=texts,
    )
    return gather_plan.unnest_results(builder, "results", result_lists), groups


def write_key_equality(left: str, right: str, key_aliases: Sequence[str]) -> str:
    """Return the join condition that two relations have equal keys. NULL equals NULL."""
    conditions = [f"{left}.{key} IS NOT DISTINCT FROM {right}.{key}" for key in key_aliases]
    return " AND ".join(conditions) or "TRUE"


def write_series_result_columns(include_band: bool, reason_sql: str = "reason") -> dict[str, str]:
    """Return SQL over the result of `add_series_scores` for each added column, by name."""
    fields = ["expected", "low", "high"] if include_band else ["expected"]
    band_columns = {f"outlier_{name}": name for name in fields}
    return build_score_columns("score", "cutoff", reason_sql) | band_columns


def write_time_columns(time_sql: str) -> str:
    """Return the SELECT list of `epoch_seconds` and `wall_seconds`, both since 1970.

    The first counts elapsed time, and the second follows the local clock. They differ where the
    connection's time zone applies. Both are NULL for an infinite time.
    """
    # On DuckDB 2, `epoch` and `isfinite` cast TIMESTAMP_S and TIMESTAMP_MS to TIMESTAMP_NS, whose
    # range ends in 2262. The `typeof` test is folded while the query is planned.
    local_time = f"CAST({time_sql} AS TIMESTAMP)"
    is_coarse = f"typeof({time_sql}) IN ('TIMESTAMP_S', 'TIMESTAMP_MS')"
    is_finite = f"isfinite({local_time})"
    epoch_seconds = write_case(
        is_finite, write_case(is_coarse, f"epoch({local_time})", f"epoch({time_sql})")
    )
    wall_seconds = write_case(is_finite, f"epoch({local_time})")
    return f"{epoch_seconds} AS epoch_seconds, {wall_seconds} AS wall_seconds"
