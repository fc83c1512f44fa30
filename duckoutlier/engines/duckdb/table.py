"""The DuckDB implementation of `SourceTable`: SQL that reads a source's rows and calls UDFs."""

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from duckoutlier.core.columns import COARSE_TIMESTAMPS, check_names_unused
from duckoutlier.core.text_format import ZONED_TIMESTAMP
from duckoutlier.engines.duckdb import compat, padding, scoring_udfs, text_columns
from duckoutlier.engines.duckdb.source import ConnectionSettings, Source
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import (
    join_commas,
    quote_identifier,
    quote_string,
    write_ascending,
    write_case,
    write_number,
)
from duckoutlier.engines.sql.table import ScoringUdf, SourceTable

logger = logging.getLogger(__name__)


class DuckTable(SourceTable):
    """A source within one query. One that cannot be scanned repeatedly is materialized.

    Args:
        builder: Receives the CTEs that materialize the source and infer its text formats.
        source: The relation that the call names.
        settings: Those of the caller's connection.
        used_indices: The indices of the columns that the method reads.
        key_indices: The indices of the `group_by` columns.
    """

    # This uses 31 bits of the row hash. random() is volatile, so a correlated subquery would repeat
    # the fit for each outer row.
    random_sql = f"CAST(position_hash >> 33 AS INTEGER) * {write_number(2.0**-31)}"
    sorts_before_join = True
    """Whether rows are sorted by group, and materialized, before the fits are put in a hash table.
    If that table takes most of `memory_limit`, a large sort has more runs than DuckDB can merge."""

    def __init__(
        self,
        builder: QueryBuilder,
        source: Source,
        settings: ConnectionSettings,
        used_indices: Sequence[int],
        key_indices: Sequence[int],
    ) -> None:
        super().__init__(source.columns, used_indices, key_indices)
        deferred_columns = {
            index: column for index, column in enumerate(source.columns) if column.deferred_kind
        }
        if any(column.is_parsed for column in deferred_columns.values()):
            # The join with the inferred formats loses the row order, so the rows must be numbered.
            source = replace(source, row_position_sql=None)
        self.source = source
        self._settings = settings
        # A cross product preserves the row order, but other joins do not. Neither do materialized
        # CTEs: even DuckDB 2, which mostly preserves it, may move a short batch to the end.
        self.needs_sorting = (
            bool(key_indices)
            or not source.row_position_sql
            or not settings.preserve_insertion_order
        )
        aliases = join_commas(f"c{index}" for index in range(len(source.columns)))
        self._renamed_scan = f"{source.scan} AS renamed({aliases})"
        self._decoded_cte: str | None = None
        logger.info(
            "source: %s rows, %s",
            "an unknown number of" if source.max_row_count is None else f"{source.max_row_count:,}",
            "scanned for each pass" if source.row_position_sql else "read once and materialized",
        )
        if not source.row_position_sql:
            self._renamed_scan = builder.add_materialized_cte(
                "source", f"SELECT *, row_number() OVER () AS row_ordinal FROM {self._renamed_scan}"
            )
        self._deferred_indices = list(deferred_columns)
        self.resolved_columns_sql = None
        """SQL for the list of the columns whose formats the query infers, each as JSON."""
        if deferred_columns:
            self.resolved_columns_sql = text_columns.add_format_inference(
                builder, self._renamed_scan, deferred_columns
            )

    @property
    def renamed_source(self) -> str:
        return self._renamed_scan

    def define_extra_column(self, column: str) -> str | None:
        if column == "row_ordinal":  # A materialized source has this row number already.
            return "row_number() OVER () AS row_ordinal" if self.source.row_position_sql else None
        row_position = self.source.row_position_sql or "row_ordinal"
        return (
            f"hash({row_position}) AS position_hash"
            if column == "position_hash"
            else f"{row_position} AS rowid"
        )

    def write_rows(self, *extra_columns: str) -> str:
        return self._decoded_cte or super().write_rows(*extra_columns)

    @property
    def is_slow_to_scan(self) -> bool:
        """Whether a scan costs several times as much as a scan of stored DOUBLE columns."""
        used_columns = (self.columns[index] for index in self.used_indices)
        needs_conversion = any(
            column.is_parsed or column.type.startswith("DECIMAL") for column in used_columns
        )
        is_parquet = bool(self.source.row_position_sql) and not self.source.is_table
        return needs_conversion or is_parquet

    def materialize_used_columns(self, builder: QueryBuilder) -> "DuckTable":
        """Return a copy that reads the keys and the used columns from a materialized CTE.

        The columns are then decoded once, instead of once for each pass. The row order is lost.
        """
        parsed_indices = [index for index in self.used_indices if self.columns[index].is_parsed]
        raw_indices = (*self.key_indices, *self.identifying_columns, *parsed_indices)
        aliases = [
            *(f"c{index}" for index in raw_indices),
            *map(self.get_value_alias, self.used_indices),
        ]
        select_list = join_commas("position_hash", dict.fromkeys(aliases))
        table = copy.copy(self)
        vars(table).pop("cells", None)  # This cached property depends on `_decoded_cte`.
        rows = self.write_rows("position_hash")
        table._decoded_cte = builder.add_materialized_cte(
            "decoded", f"SELECT {select_list} FROM {rows}"
        )
        return table

    def add_parameter_subquery(self, builder: QueryBuilder, select_sql: str) -> str:
        if self.key_aliases:
            # Unless this is materialized, DuckDB 2 joins first, and copies the lists for each row.
            return builder.add_materialized_cte("parameters", select_sql)
        return super().add_parameter_subquery(builder, select_sql)

    def get_value_alias(self, column_index: int) -> str:
        if self._has_missing_texts(column_index):
            return f"v{column_index}"
        return super().get_value_alias(column_index)

    def _write_cast(self, column_index: int) -> str:
        if self.columns[column_index].is_parsed:
            return self._write_parse_call(column_index)
        if not self._has_missing_texts(column_index):
            return super()._write_cast(column_index)
        missing_texts = join_commas(map(quote_string, self.source.missing_texts))
        return write_case(f"c{column_index} NOT IN ({missing_texts})", f"c{column_index}")

    def _write_parse_call(self, column_index: int) -> str:
        return f"duckoutlier_parse_texts(c{column_index}, {self.write_column_json(column_index)})"

    def write_invalid_reason(self, column_index: int) -> str:
        """Return SQL for the reason of a parsed column's invalid cell, and NULL for any other."""
        column_json = self.write_column_json(column_index)
        return f"duckoutlier_describe_invalid_texts(c{column_index}, {column_json})"

    def write_column_json(self, column_index: int) -> str:
        """Return SQL for the JSON that describes a parsed column and its format."""
        if column_index not in self._deferred_indices:
            return text_columns.write_column_json(self.columns[column_index])
        return f"{self.resolved_columns_sql}[{self._deferred_indices.index(column_index) + 1}]"

    def write_time(self, column_index: int) -> str:
        """Return SQL for a time column, which may be stored as text, as a date or a timestamp."""
        column = self.columns[column_index]
        if not column.is_parsed:
            return f"c{column_index}"
        cell, column_json = f"c{column_index}", self.write_column_json(column_index)
        return self.write_time_from_text(column_index, cell, column_json)

    def write_time_from_text(self, column_index: int, text_sql: str, column_json_sql: str) -> str:
        """Return SQL that parses a cell of a time column, given `write_column_json`'s value."""
        column = self.columns[column_index]
        seconds = f"duckoutlier_parse_texts({text_sql}, {column_json_sql})"
        if column.text_format and column.text_format.type == ZONED_TIMESTAMP:
            return f"to_timestamp({seconds})"
        return f"make_timestamp(CAST({seconds} * 1e6 AS BIGINT))"

    @property
    def invalid_cell_predicate(self) -> str | None:
        conditions = [
            f"(c{index} IS NOT NULL AND v{index} IS NULL)"
            for index in self.used_indices
            if self.columns[index].is_parsed
        ]
        return f"({' OR '.join(conditions)})" if conditions else None

    def _has_missing_texts(self, column_index: int) -> bool:
        """Return whether texts such as `NA` in this column must be converted to NULL."""
        return bool(self.source.missing_texts) and self.columns[column_index].type == "VARCHAR"

    def write_is_finite(self, column_index: int) -> str:
        # DuckDB can often evaluate the first two forms from column statistics, without a scan. The
        # second is wrong for a Parquet file, whose statistics ignore NaN.
        alias = self.get_value_alias(column_index)
        if self.columns[column_index].is_always_finite:
            needs_converted_value = self._decoded_cte or self._has_missing_texts(column_index)
            return f"({alias if needs_converted_value else f'c{column_index}'} IS NOT NULL)"
        if self.source.is_table and not self._decoded_cte:
            return compat.write_is_finite_in_table(alias)
        return f"isfinite({alias})"

    def write_key(self, column_index: int) -> str:
        return self.write_comparable_key(f"c{column_index}", column_index)

    def write_comparable_key(self, key_sql: str, column_index: int) -> str:
        """Return `key_sql` in a form whose equality ignores the connection's default collation."""
        if self._overrides_collation(column_index):
            return f'CAST({key_sql} AS VARCHAR) COLLATE "binary"'
        return key_sql

    def write_output_key(self, column_index: int) -> str:
        """Return SQL for a group's key with its column's type, undoing `write_comparable_key`."""
        if not self._overrides_collation(column_index):
            return f"k{column_index}"
        return f"CAST(decode(encode(k{column_index})) AS {self.columns[column_index].type})"

    def _overrides_collation(self, column_index: int) -> bool:
        column = self.columns[column_index]
        is_text = column.is_text and column.type != "BOOLEAN"
        return is_text and bool(self._settings.default_collation)

    @property
    def key_names(self) -> list[str]:
        """The names of the `group_by` columns in the source."""
        return [self.columns[index].name for index in self.key_indices]

    def write_group_result_columns(self, result_columns: Mapping[str, str], prefix: str) -> str:
        """Return the SELECT list of a result that has the group keys and no other source column.

        Args:
            result_columns: SQL for the columns that follow the keys, by name.
            prefix: Precedes each of those names, none of which may then equal a key's name.
        """
        result_names = [prefix + name for name in result_columns]
        check_names_unused(self.key_names, result_names)
        names = map(quote_identifier, [*self.key_names, *result_names])
        values = [*map(self.write_output_key, self.key_indices), *result_columns.values()]
        return join_commas(map("{} AS {}".format, values, names))

    def write_row_number(self, row_ordinal: str) -> str:
        return self.source.write_row_number(row_ordinal)

    def join_source_texts(
        self, rows: str, column_indices: Sequence[int]
    ) -> tuple[str, dict[int, str]]:
        if not self.source.text_scan:
            return rows, {}
        aliases = [f"text{index}" for index in range(len(self.columns))]
        texts = (
            "(SELECT *, row_number() OVER () AS text_row "
            f"FROM {self.source.text_scan} AS texts({join_commas(aliases)}))"
        )
        converted = {
            index: f"CAST({aliases[index]} AS VARCHAR)"
            for index in column_indices
            if self.columns[index].type != "VARCHAR"
        }
        condition = f"text_row = {self.write_row_number('row_ordinal')}"
        return (f"{rows} JOIN {texts} ON {condition}" if converted else rows), converted

    @property
    def udf_row_arguments(self) -> tuple[str, str]:
        """SQL for the two UDF arguments that hold a row: the lists of its numbers and its texts."""
        numbers = f"[{join_commas(self.number_aliases)}]" if self.number_aliases else "[]::DOUBLE[]"
        texts = f"[{join_commas(self.text_aliases)}]" if self.text_aliases else "NULL"
        return numbers, texts

    @property
    def program_columns(self) -> list[str]:
        row_count = self.source.max_row_count or f"(SELECT count(*) FROM {self.renamed_source})"
        return scoring_udfs.write_program_columns(str(row_count))

    def write_udf_call(self, function: ScoringUdf, index: int = 0, predicate: str = "") -> str:
        condition = f"program IS NOT NULL AND {predicate}" if predicate else "program IS NOT NULL"
        varying_column = self.number_aliases[-1] if self.number_aliases else "gid"
        # Most rows have no invalid cell, and their NULL would be taken for a miss in the cache.
        tries_cache = not self.key_aliases and function != "invalid"
        udf_call = scoring_udfs.write_call(
            function,
            self.udf_row_arguments,
            index,
            varying_column,
            tries_cache,
        )
        return write_case(condition, udf_call)

    def join_fits(
        self, builder: QueryBuilder, rows_from: str, fits_sql: str, is_delegated: bool
    ) -> str:
        if not (self.key_aliases and (is_delegated or self.has_unseen_groups)):
            return super().join_fits(builder, rows_from, fits_sql, is_delegated)
        fits = builder.add_materialized_cte(
            "parameters", padding.select_padded_fits(fits_sql, "program", "octet_length(program)")
        )
        keys = join_commas(self.key_aliases)
        group_ids = f"(SELECT {keys}, gid AS matched_gid FROM {fits} WHERE NOT is_padding)"
        # An outer join finds each row's `gid`. After an inner join, DuckDB would underestimate the
        # rows, and build the second join's hash table on them. The second is an inner join,
        # because an outer join would copy every parameter to every row.
        rows = f"{rows_from} LEFT JOIN {group_ids} ON {self.write_join_condition()}"
        parameters = f"SELECT * EXCLUDE ({keys}, is_padding) FROM {fits}"
        if is_delegated:
            # A batch of unsorted rows could need a copy of every group's serialized expressions.
            # Consecutive groups were fitted together, so they also share a header.
            sorted_sql = f"SELECT * FROM {rows} ORDER BY {write_ascending('matched_gid')}"
            if self.sorts_before_join:
                rows = builder.add_materialized_cte("by_group", sorted_sql)
                # This is always true. It delays the hash table until all rows are sorted.
                parameters += f" WHERE gid >= -(SELECT count(*) FROM {rows})"
            else:
                rows = builder.make_subquery("by_group", sorted_sql)
        if self.has_unseen_groups:
            parameters += " UNION ALL BY NAME SELECT NULL AS gid"
        return f"{rows} JOIN ({parameters}) ON matched_gid IS NOT DISTINCT FROM gid"

    def write_text_hash(self, text: str) -> str:
        return f"CAST('0x' || left(md5({text}), 8) AS BIGINT)"

    def write_epoch_seconds(self, column_index: int) -> str:
        if self.columns[column_index].type in COARSE_TIMESTAMPS:
            return f"epoch(CAST(c{column_index} AS TIMESTAMP))"
        return super().write_epoch_seconds(column_index)

    def write_products_call(self, block: str) -> str:
        return compat.write_optimization_barrier(f"duckoutlier_products(gid, {block})")

    def add_optimization_barrier(self, expression: str) -> str:
        return compat.write_optimization_barrier(expression)
