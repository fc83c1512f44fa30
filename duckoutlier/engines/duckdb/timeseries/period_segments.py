"""The SQL that gives `period_incidents` each row once for the table and once for each segment."""

from collections.abc import Mapping, Sequence
from typing import Any

from duckoutlier.core.column_selection import is_identifier
from duckoutlier.core.columns import Column, ColumnKind, find_column_indices
from duckoutlier.engines.duckdb.timeseries.period_metrics import write_finite_value
from duckoutlier.engines.duckdb.timeseries.period_source import PeriodSource
from duckoutlier.engines.duckdb.timeseries.series_scoring import write_key_equality
from duckoutlier.engines.sql.quoting import join_commas, quote_string, write_case
from duckoutlier.errors import InputError
from duckoutlier.methods.series.incidents.period_table import WHOLE_TABLE

MAX_SPLIT_COUNT = 20
MAX_SEGMENT_COUNT = 500
"""For each column and group."""
# A column's values are estimated before the rows are split. The estimate's standard error is 13%,
# so a column within the limit does not reach this multiple of it.
ESTIMATE_MARGIN = 2


def choose_split_columns(
    columns: Sequence[Column], arguments: Mapping[str, Any], time_index: int
) -> list[int]:
    """Return the indices of the columns in `segments`, or by default of the categories."""
    key_indices = find_column_indices(columns, "group_by", arguments.get("group_by"))
    if arguments.get("segments") is None:
        omitted = {time_index, *key_indices}
        omitted.update(find_column_indices(columns, "exclude", arguments.get("exclude")))
        categories = [i for i, column in enumerate(columns) if column.kind is ColumnKind.CATEGORY]
        indices = [i for i in categories if i not in omitted and not is_identifier(columns, i)]
        return indices[:MAX_SPLIT_COUNT]

    indices = find_column_indices(columns, "segments", arguments["segments"])
    if len(indices) > MAX_SPLIT_COUNT:
        raise InputError(f"segments has {len(indices)} columns, and the limit is {MAX_SPLIT_COUNT}")
    for index in indices:
        if index == time_index or index in key_indices:
            role = "the time" if index == time_index else "in group_by"
            raise InputError(f'"{columns[index].name}" is {role}, so it cannot be in segments too')
    return indices


class RowSplitter:
    """Writes the SQL that divides the rows by the values of some columns, one column at a time.

    A column is identified by its `split_index`: its position in `split_columns`, which the other
    columns with a distinct count follow.

    Args:
        split_columns: The result of `choose_split_columns`.
        arguments: Those of the call.
    """

    def __init__(
        self, source: PeriodSource, split_columns: Sequence[int], arguments: Mapping[str, Any]
    ) -> None:
        self._source, self._arguments = source, arguments
        counted = [metric.column_index for metric in source.metrics if metric.kind == "distinct"]
        self._column_indices = list(dict.fromkeys([*split_columns, *counted]))
        self._splits = self._add_splits(split_columns)

    def _add_splits(self, split_columns: Sequence[int]) -> str:
        """Return a CTE that tells for each group and split index whether the column `is_split`."""
        source, key_aliases = self._source, self._source.table.key_aliases
        estimates = join_commas(
            "0", (f"approx_count_distinct(c{index})" for index in split_columns)
        )
        group_by = f" GROUP BY {join_commas(key_aliases)}" if key_aliases else ""
        # count(*) makes this an aggregate even without a column to estimate.
        select_list = join_commas(key_aliases, f"[{estimates}] AS estimates, count(*) AS n")
        counted = f"SELECT {select_list} FROM {source.rows}{group_by}"
        split_indices = f"unnest(range({WHOLE_TABLE}, {len(self._column_indices)}))::INTEGER"
        select_list = join_commas(
            key_aliases, f"{split_indices} AS split_index, unnest(estimates) AS estimate"
        )
        is_small = self._write_limit_check(f"estimate > {ESTIMATE_MARGIN * MAX_SEGMENT_COUNT}")
        is_split = write_case("estimate IS NULL", "FALSE", is_small)
        return source.builder.add_materialized_cte(
            "splits",
            f"SELECT *, {is_split} AS is_split FROM (SELECT {select_list} FROM ({counted}))",
        )

    def _write_limit_check(self, is_too_large: str) -> str:
        """Return a condition that the column of `split_index` has few enough values.

        It raises instead of being false if the call names the column in `segments`.
        """
        if not self._arguments.get("segments"):
            return f"NOT ({is_too_large})"
        messages = join_commas(
            quote_string(
                f'segments: "{self._source.table.columns[index].name}" has more than the limit of '
                f"{MAX_SEGMENT_COUNT} values. Leave it out, or name it in group_by"
            )
            for index in self._column_indices
        )
        return write_case(is_too_large, f"error([{messages}][split_index + 1])", "TRUE")

    def _join_splits(self, rows: str, condition: str) -> str:
        """Return each of `rows` with a `split_index` and a `segment_value`, for each split that
        satisfies `condition`. If none does, DuckDB does not scan `rows`."""
        branches = " ".join(
            f"WHEN {split_index} THEN CAST(c{column_index} AS VARCHAR)"
            for split_index, column_index in enumerate(self._column_indices)
        )
        # Values are compared as bytes, so that no collation merges different ones.
        value = f"encode(CASE split_index {branches} END)" if branches else "NULL::BLOB"
        keys_match = write_key_equality("data", "splits", self._source.table.key_aliases)
        return self._source.builder.make_subquery(
            "split_rows",
            f"SELECT data.*, split_index, {value} AS segment_value FROM (FROM {rows}) AS data "
            f"JOIN (FROM {self._splits} WHERE {condition}) AS splits ON {keys_match}",
        )

    def split_rows(self) -> str:
        """Return the rows of `_add_row_statistics` with a `split_index` and a `segment_value`.

        Each row occurs with the split index `WHOLE_TABLE`, and with that of each column that has
        few enough values. Unlike GROUPING SETS, this can leave a column out while the query runs.
        """
        return self._join_splits(_add_row_statistics(self._source, self._arguments), "is_split")

    def select_segments(self, aggregates: str) -> str:
        """Return a SELECT of the segments in `aggregates` whose columns are within the limit."""
        partition = join_commas(self._source.table.key_aliases, "split_index")
        value_count = f"count(DISTINCT segment_value) OVER (PARTITION BY {partition})"
        is_small = self._write_limit_check(f"{value_count} > {MAX_SEGMENT_COUNT}")
        return f"FROM {aggregates} WHERE split_index <> {WHOLE_TABLE} QUALIFY {is_small}"

    def select_table(self, aggregates: str) -> str:
        """Return a SELECT of the whole table's rows in `aggregates`, with its distinct counts.

        The segments give these counts for the columns that are split.
        """
        group_columns = [*self._source.table.key_aliases, "period"]
        value_columns = join_commas(group_columns, "split_index, segment_value")
        unsplit_rows = self._join_splits(self._source.rows, "NOT is_split")
        values = (
            f"SELECT {value_columns} FROM {aggregates} "
            f"UNION ALL SELECT DISTINCT {value_columns} FROM {unsplit_rows}"
        )
        distinct_counts = (
            f"count(segment_value) FILTER (split_index = "
            f"{self._column_indices.index(metric.column_index)}) AS {metric.alias}"
            for metric in self._source.metrics
            if metric.kind == "distinct"
        )
        group_by = join_commas(group_columns)
        counts = (
            f"SELECT {join_commas(group_by, distinct_counts)} FROM ({values}) GROUP BY {group_by}"
        )
        keys_match = write_key_equality("data", "counts", group_columns)
        return (
            f"SELECT counts.*, data.* EXCLUDE ({group_by}) FROM {aggregates} AS data "
            f"JOIN ({counts}) AS counts ON {keys_match} WHERE split_index = {WHOLE_TABLE}"
        )


def _add_row_statistics(source: PeriodSource, arguments: Mapping[str, Any]) -> str:
    """Return `source.rows` with a `duplicate_weight`, and `logarithm_<index>` for each number.

    The weights of equal rows add up to their number of surplus copies.
    Rows are duplicates if they have the same hash of the time and all columns outside `exclude`.
    """
    builder, table = source.builder, source.table
    ignored = set(find_column_indices(table.columns, "exclude", arguments.get("exclude")))
    ignored -= {source.time.column_index, *table.key_indices}
    cells = join_commas(f"c{i}" for i in range(len(table.columns)) if i not in ignored)
    repeated = builder.add_materialized_cte(
        "repeated",
        f"SELECT hash({cells}) AS row_hash, 1 - 1e0 / count(*) AS weight "
        f"FROM {table.renamed_source} GROUP BY row_hash HAVING count(*) > 1",
    )
    logarithms = (
        f"ln(nullif(abs({write_finite_value(table, index)}), 0)) AS logarithm_{index}"
        for index in table.used_indices
    )
    added_columns = join_commas("coalesce(weight, 0) AS duplicate_weight", logarithms)
    return builder.make_subquery(
        "weighted",
        f"SELECT data.*, {added_columns} "
        f"FROM (FROM {source.rows}) AS data LEFT JOIN {repeated} ON hash({cells}) = row_hash",
    )
