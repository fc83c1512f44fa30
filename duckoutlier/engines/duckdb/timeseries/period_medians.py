"""Medians for each period, in memory that does not grow with the row count.

DuckDB's `median` holds all its values in memory, and cannot spill them to disk. Here a sample gives
a bracket around each median, and one scan counts the values outside the bracket. Only the values
inside are then sorted, which DuckDB can spill.

`engines/sql/quantiles.py` also brackets quantiles, but in numpy between passes, one group at a
time, and with a further pass if a bracket misses. This module is pure SQL for up to millions of
periods, and has no such pass, so its brackets are wider.
"""

from collections.abc import Mapping, Sequence

from duckoutlier.engines.duckdb.timeseries.series_scoring import write_key_equality
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import INFINITY, join_commas, write_ascending, write_case

# The sample has one in this many rows.
SAMPLING_INTERVAL = 32
# A bracket extends this many standard errors on either side of the sample's median. About one
# bracket in 500 million misses the median, and the result is then the bracket's nearer bound.
BRACKET_STANDARD_ERRORS = 6


def add_bracketed_medians(
    builder: QueryBuilder,
    rows: str,
    group_columns: Sequence[str],
    aggregates: Sequence[str],
    values_by_alias: Mapping[str, str],
) -> str:
    """Return a FROM item with `group_columns`, `aggregates`, and the median of each value.

    Args:
        builder: Receives the CTEs that the FROM item reads.
        rows: A FROM item with `group_columns` and `position_hash`. It is scanned three times.
        group_columns: The columns that identify a period of a group.
        aggregates: Further aliased aggregates, which are computed in the counting scan.
        values_by_alias: SQL for each value, which must be finite or NULL, by its median's alias.
    """
    values = list(values_by_alias.values())
    brackets = _add_brackets(builder, rows, group_columns, values)
    counts = _add_counts(builder, rows, brackets, group_columns, aggregates, values)
    ranked = _add_ranked_values(builder, rows, counts, group_columns, values)
    medians = _add_median_lists(builder, counts, ranked, len(values))
    median_columns = join_commas(
        f"medians[{subscript}] AS {alias}" for subscript, alias in enumerate(values_by_alias, 1)
    )
    return f"(SELECT *, {median_columns} FROM {counts} JOIN {medians} USING (period_id))"


def _add_brackets(
    builder: QueryBuilder, rows: str, group_columns: Sequence[str], values: Sequence[str]
) -> str:
    """Return a CTE with each period's bounds `low<i>` and `high<i>` for the value at index i.

    A bound is NULL if the period's sample is too small to give one.
    """
    group_by = join_commas(group_columns)
    sample_columns = join_commas(
        f"list_sort(list({value}), 'ASC', 'NULLS LAST') AS sample{i}, count({value}) AS n{i}"
        for i, value in enumerate(values)
    )
    samples = builder.make_subquery(
        "samples",
        f"SELECT {group_by}, {sample_columns} FROM {rows} "
        f"WHERE position_hash % {SAMPLING_INTERVAL} = 0 GROUP BY {group_by}",
    )
    bounds = []
    for i in range(len(values)):
        # The median's rank in a sample of n values has mean n / 2 and standard error sqrt(n) / 2.
        rank = f"CAST(floor((n{i} - {BRACKET_STANDARD_ERRORS} * sqrt(n{i})) * 0.5) AS BIGINT)"
        low = write_case(f"{rank} > 0", f"sample{i}[{rank}]")
        high = write_case(f"{rank} > 0", f"sample{i}[n{i} + 1 - {rank}]")
        bounds.append(f"{low} AS low{i}, {high} AS high{i}")
    brackets = builder.make_subquery(
        "brackets", f"SELECT {group_by}, {join_commas(bounds)} FROM {samples}"
    )
    build_side = _write_join_build_side(brackets, group_columns, len(values))
    return builder.add_materialized_cte("brackets", f"FROM {build_side}")


def _write_join_build_side(brackets: str, key_columns: Sequence[str], value_count: int) -> str:
    """Return the keys and bounds of `brackets`, as a FROM item that DuckDB estimates to be small.

    DuckDB expects about as many periods as rows, so it might build a join's hash table on the rows.
    It expects few rows from unnesting a single list.
    """
    fields = join_commas(key_columns, (f"low{i}, high{i}" for i in range(value_count)))
    packed = f"SELECT list(struct_pack({fields})) AS packed FROM {brackets}"
    return f"(SELECT unnest(packed, max_depth := 2) FROM ({packed}))"


def _add_counts(
    builder: QueryBuilder,
    rows: str,
    brackets: str,
    group_columns: Sequence[str],
    aggregates: Sequence[str],
    values: Sequence[str],
) -> str:
    """Return a CTE with each period's `period_id`, `aggregates`, bounds and counts.

    The lists `counts`, `below` and `above` have an element for each value: the number of rows where
    it is not NULL, at most the lower bound, and at least the upper bound. An absent bound is
    infinite.
    """
    keys_match = write_key_equality("data", "bounds", group_columns)
    bracket_join = f"AS data LEFT JOIN {brackets} AS bounds ON {keys_match}"
    # DuckDB is slow to plan many columns, so from here on each kind of count is one list.
    counts_by_alias = {
        "counts": [f"count({value})" for value in values],
        "below": [f"sum(CAST({value} <= low{i} AS INTEGER))" for i, value in enumerate(values)],
        "above": [f"sum(CAST({value} >= high{i} AS INTEGER))" for i, value in enumerate(values)],
    }
    count_lists = (
        f"[{join_commas(counts)}]::BIGINT[] AS {alias}" for alias, counts in counts_by_alias.items()
    )
    group_by = join_commas(f"data.{name}" for name in group_columns)
    select_list = join_commas(group_by, aggregates, count_lists)
    counted = f"SELECT {select_list} FROM (FROM {rows}) {bracket_join} GROUP BY {group_by}"
    bounds = join_commas(
        f"coalesce(low{i}, -{INFINITY}) AS low{i}, coalesce(high{i}, {INFINITY}) AS high{i}"
        for i in range(len(values))
    )
    period_id = "CAST(row_number() OVER () AS INTEGER) AS period_id"
    return builder.add_materialized_cte(
        "counts", f"SELECT data.*, {period_id}, {bounds} FROM ({counted}) {bracket_join}"
    )


def _add_ranked_values(
    builder: QueryBuilder,
    rows: str,
    counts: str,
    group_columns: Sequence[str],
    values: Sequence[str],
) -> str:
    """Return a FROM item with each `value` strictly inside its bracket, and its `rank` there."""
    # `a > b` on booleans means `a AND NOT b`. AND would branch, which is slow when half of the
    # values lie on either side.
    is_inside = [f"({value} > low{i}) > ({value} >= high{i})" for i, value in enumerate(values)]
    inside_values = join_commas(map(write_case, is_inside, values))
    bounds = _write_join_build_side(counts, [*group_columns, "period_id"], len(values))
    keys_match = write_key_equality("data", "bounds", group_columns)
    cells = builder.make_subquery(
        "cells",
        f"SELECT period_id, unnest(range({len(values)})) AS value_index, "
        f"unnest([{inside_values}]) AS value "
        f"FROM (FROM {rows}) AS data JOIN {bounds} AS bounds ON {keys_match} "
        f"WHERE greatest({join_commas(is_inside)})",
    )
    window = f"PARTITION BY period_id, value_index ORDER BY {write_ascending('value')}"
    return builder.make_subquery(
        "ranked",
        f"SELECT *, row_number() OVER ({window}) AS rank FROM {cells} WHERE value IS NOT NULL",
    )


def _add_median_lists(builder: QueryBuilder, counts: str, ranked: str, value_count: int) -> str:
    """Return a FROM item with each `period_id` and the list of its `medians`."""
    lows = join_commas(f"low{i}" for i in range(value_count))
    highs = join_commas(f"high{i}" for i in range(value_count))
    value_counts = builder.make_subquery(
        "value_counts",
        f"SELECT period_id, unnest(range({value_count})) AS value_index, unnest(counts) AS n, "
        f"unnest([{lows}]) AS low, unnest([{highs}]) AS high, "
        "coalesce(unnest(below), 0) AS n_below, coalesce(unnest(above), 0) AS n_above "
        f"FROM {counts}",
    )
    # The median is the mean of the values at two ranks, which coincide if n is odd.
    middle_ranks = builder.make_subquery(
        "middle_ranks",
        f"SELECT *, unnest([(n + 1) // 2, n // 2 + 1]) - n_below AS rank FROM {value_counts}",
    )
    middle_value = (
        "CASE WHEN n = 0 THEN NULL WHEN rank <= 0 THEN low "
        "WHEN rank > n - n_below - n_above THEN high ELSE value END"
    )
    medians = builder.make_subquery(
        "medians",
        f"SELECT period_id, value_index, sum(0.5 * {middle_value}) AS median FROM {middle_ranks} "
        f"LEFT JOIN {ranked} USING (period_id, value_index, rank) GROUP BY period_id, value_index",
    )
    median_list = f"list(median ORDER BY {write_ascending('value_index')})"
    return builder.make_subquery(
        "median_lists",
        f"SELECT period_id, {median_list} AS medians FROM {medians} GROUP BY period_id",
    )
