"""The source table in a generated query. Each engine overrides what differs in its dialect.

The source's columns are renamed c0, c1, ... when they are read, and get their names back in the
result, so a user's column name cannot collide with an internal alias. Column i has the alias vi
after a cast, and ki as the key of a table of groups.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from duckoutlier.core.columns import TIME_KINDS, Column, ColumnKind
from duckoutlier.core.fit_spec import FitSpec
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import INFINITY, join_commas, quote_identifier
from duckoutlier.engines.sql.renderer import CellSql

ScoringUdf: TypeAlias = Literal["value", "values", "ragged", "reason", "invalid", "suspects"]
"""What a UDF computes from a row and its group's serialized expressions. In order: a number, a
list, a list whose length varies by group, the reason, the part of the reason that describes
invalid cells, and the suspect cells."""


class EngineCapabilities(NamedTuple):
    """The properties that decide which work an engine delegates to UDFs. Defaults are DuckDB's."""

    short_circuits_udfs: bool = True
    """Whether a UDF inside a CASE is called only for the rows that reach it."""
    max_term_count: float = math.inf
    """An expression with more terms is evaluated by a UDF."""
    max_product_columns: int = 16
    """With more columns, BLAS on batches of rows is faster than a SUM for each pair of columns."""


class SourceTable(ABC):
    """Writes the SQL that reads, casts and joins the rows of one source.

    Args:
        columns: All columns of the source.
        used_indices: The indices of the columns that the method reads.
        key_indices: The indices of the group columns.
    """

    capabilities = EngineCapabilities()
    needs_sorting = False
    """Whether the result must be sorted by `rowid` to be in the source's order."""
    unnests_in_order = False
    """Whether scored rows stay in the source's order when a list of theirs is unnested."""
    has_unseen_groups = False
    """Whether some rows may match no row of the table of groups."""
    identifying_columns: Sequence[int] = ()
    """The indices of the columns by whose hash a large group may be sampled."""
    fit_columns: Sequence[str] = ()
    """Additional columns of the fits that `choose_score` and `write_udf_call` read."""
    random_sql = "random()"
    """SQL for a uniform random number between 0 and 1 for each row."""

    def __init__(
        self, columns: Sequence[Column], used_indices: Sequence[int], key_indices: Sequence[int]
    ) -> None:
        self.columns = columns
        self.used_indices = used_indices
        self.key_indices = key_indices
        self.key_aliases = [f"k{i}" for i in key_indices]
        """The aliases of the group columns in a table of groups."""

    @property
    @abstractmethod
    def renamed_source(self) -> str:
        """A FROM item for the source, with its columns renamed c0, c1, ..."""

    @abstractmethod
    def write_udf_call(self, function: ScoringUdf, index: int = 0, predicate: str = "") -> str:
        """Return SQL that calls a scoring UDF on the current row.

        Args:
            function: What the UDF computes.
            index: Which of the group's serialized expressions it evaluates.
            predicate: If given, the result is NULL for the rows that do not satisfy it.
        """

    @abstractmethod
    def write_products_call(self, weighted_row_sql: str) -> str:
        """Return SQL that passes a row's weight and values to `compute_cross_products`."""

    @abstractmethod
    def write_text_hash(self, text_sql: str) -> str:
        """Return SQL for the first 32 bits of the MD5 digest of `text_sql`, as a BIGINT."""

    def enable_key_hashes(
        self, spec: FitSpec, column_indices: Sequence[int], max_rows: int | None
    ) -> None:
        """Set `identifying_columns`, unless no group of up to `max_rows` rows is sampled."""
        if spec.sample_size is not None and (max_rows is None or max_rows > spec.sample_size):
            self.identifying_columns = column_indices

    @property
    def program_columns(self) -> list[str]:
        """The SELECT list of the columns that `write_udf_call` reads from a table of groups."""
        return ["program"]

    @property
    def invalid_cell_predicate(self) -> str | None:
        """A condition that each row with an unparsable text satisfies, or None if no row can."""
        return None

    def choose_score(self, score_sql: str) -> str:
        """Return SQL for a row's score, given that of the `FitSpec` the query was written for."""
        return score_sql

    def join_fits(
        self, builder: QueryBuilder, rows_from: str, fits_sql: str, is_delegated: bool
    ) -> str:
        """Return the join of each row in `rows_from` with its group's fit.

        Args:
            fits_sql: A SELECT of each group's keys, `gid` and parameters.
            is_delegated: Whether a UDF evaluates every row.
        """
        return self.write_join(rows_from, self.add_parameter_subquery(builder, fits_sql))

    def add_optimization_barrier(self, expression_sql: str) -> str:
        """Wrap `expression_sql` so that the optimizer neither moves nor duplicates it."""
        return expression_sql

    def write_epoch_seconds(self, column_index: int) -> str:
        """Return SQL for a time column in seconds since 1970, or since midnight for a TIME. A
        timestamp without a zone is UTC."""
        return f"epoch(c{column_index})"

    def write_key(self, column_index: int) -> str:
        """Return SQL for a group column as it is grouped and joined."""
        return f"c{column_index}"

    def write_is_finite(self, column_index: int) -> str:
        """Return a condition that a cell is neither NULL, NaN nor infinite."""
        alias = self.get_value_alias(column_index)
        if self.columns[column_index].is_always_finite:
            return f"({alias} IS NOT NULL)"
        return f"(abs({alias}) < {INFINITY})"

    def get_value_alias(self, column_index: int) -> str:
        """Return the alias of a used column as a DOUBLE, or as a VARCHAR if it is a category."""
        column = self.columns[column_index]
        needs_cast = column.type not in ("DOUBLE", "VARCHAR") or column.is_parsed
        return f"v{column_index}" if needs_cast else f"c{column_index}"

    def write_rows(self, *extra_columns: str) -> str:
        """Return a FROM item with the renamed columns and the casts of the used ones.

        Args:
            extra_columns: Any of `row_ordinal` (the row number), `rowid` (which increases with the
                row number and is cheaper) and `position_hash` (the row hash that `random_sql`
                reads).
        """
        projections = []
        for column_index in self.used_indices:
            alias = f"v{column_index}"
            if self.get_value_alias(column_index) == alias:
                projections.append(f"{self._write_cast(column_index)} AS {alias}")
        for name in extra_columns:
            if projection := self.define_extra_column(name):
                projections.append(projection)
        if not projections:
            return self.renamed_source
        return f"(SELECT *, {join_commas(projections)} FROM {self.renamed_source})"

    def define_extra_column(self, name: str) -> str | None:
        """Return the projection for one of the `extra_columns`, if the engine needs one."""
        return None

    def _write_cast(self, column_index: int) -> str:
        kind = self.columns[column_index].kind
        value_sql = (
            self.write_epoch_seconds(column_index) if kind in TIME_KINDS else f"c{column_index}"
        )
        type_name = "VARCHAR" if kind is ColumnKind.CATEGORY else "DOUBLE"
        return f"CAST({value_sql} AS {type_name})"

    def add_parameter_subquery(self, builder: QueryBuilder, select_sql: str) -> str:
        """Return a FROM item for `select_sql`, which unpacks each group's list of parameters."""
        return builder.make_subquery("parameters", select_sql)

    def join_groups(self, groups_from: str, *extra_columns: str) -> str:
        """Return the join of `write_rows(*extra_columns)` with the FROM item `groups_from`."""
        return self.write_join(self.write_rows(*extra_columns), groups_from)

    def write_join(self, rows_from: str, groups_from: str) -> str:
        """Return the join of each row in `rows_from` with its group's row in `groups_from`."""
        if not self.key_aliases:
            return f"{rows_from} CROSS JOIN {groups_from}"
        join_type = "LEFT" if self.has_unseen_groups else "INNER"
        return f"{rows_from} {join_type} JOIN {groups_from} ON {self.write_join_condition()}"

    def write_join_condition(self) -> str:
        """Return the condition that a row belongs to the group that has the `key_aliases`."""
        return " AND ".join(
            f"{self.write_key(i)} IS NOT DISTINCT FROM k{i}" for i in self.key_indices
        )

    @cached_property
    def cells(self) -> CellSql:
        """SQL for the cells that the method's expressions read."""
        return self.write_cells(self.used_indices)

    def write_cells(self, column_indices: Sequence[int]) -> CellSql:
        """Return SQL for the cells of the columns at `column_indices`."""
        aliases = [self.get_value_alias(i) for i in column_indices]
        finite_tests = [self.write_is_finite(i) for i in column_indices]
        category_aliases = {
            j: aliases[j]
            for j, column_index in enumerate(column_indices)
            if self.columns[column_index].kind is ColumnKind.CATEGORY
        }
        return CellSql(aliases, finite_tests, category_aliases)

    def write_type(self, column_index: int) -> str:
        """Return a column's type as the target of a cast."""
        return self.columns[column_index].type

    def write_row_number(self, row_ordinal: str) -> str:
        """Return SQL for a row's number in the source, given its number among the scanned rows."""
        return row_ordinal

    def join_source_texts(
        self, rows: str, column_indices: Sequence[int]
    ) -> tuple[str, dict[int, str]]:
        """Give `rows`, which have a `row_ordinal`, the original text of the converted columns.

        Returns:
            A FROM item, and SQL for the text of each such column among `column_indices`.
        """
        return rows, {}

    @property
    def udf_column_indices(self) -> list[int]:
        """The indices of the used columns in the order that a UDF gets them: numbers first."""
        return sorted(self.used_indices, key=lambda index: self.columns[index].is_text)

    @property
    def number_aliases(self) -> list[str]:
        """The aliases of the used columns that a UDF receives as numbers."""
        return [self.get_value_alias(i) for i in self.used_indices if not self.columns[i].is_text]

    @property
    def text_aliases(self) -> list[str]:
        """The aliases of the used columns that a UDF receives as texts.

        A column of numbers or times held as text is passed unparsed, so that the UDF can tell an
        invalid cell from a missing one.
        """
        text_indices = (i for i in self.used_indices if self.columns[i].is_text)
        return [
            f"c{i}" if self.columns[i].is_parsed else self.get_value_alias(i) for i in text_indices
        ]

    @property
    def original_columns(self) -> list[str]:
        """The SELECT list that gives all columns their original names back."""
        return [f"c{i} AS {quote_identifier(column.name)}" for i, column in enumerate(self.columns)]
