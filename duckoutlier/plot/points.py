"""Select the rows that a plot draws. They are sampled in SQL, so that few of them reach Python."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import duckdb
import numpy as np

from duckoutlier.core.column_selection import select_columns
from duckoutlier.core.options import normalize_options
from duckoutlier.engines.sql.quoting import join_commas, quote_identifier, write_ascending
from duckoutlier.errors import InputError, format_count
from duckoutlier.frontends.api import calls
from duckoutlier.frontends.api.detection import detect
from duckoutlier.io.relation import get_relation_columns
from duckoutlier.numerics import Array

# The approximate size of the uniform sample.
SAMPLE_ROWS = 10_000
# The number of rows that are added to it for each extreme of a plotted value.
EXTREME_ROWS = 250


@dataclass(frozen=True)
class ScoredRelation:
    """A detector's result, with the options that identify its input and output columns."""

    relation: duckdb.DuckDBPyRelation
    options: Mapping[str, Any]

    @classmethod
    def from_data(
        cls, data: Any, method: str | None, options: Mapping[str, Any]
    ) -> "ScoredRelation":
        """Run `detect`, unless `method` is None and `data` is already a scored relation."""
        flag_column = options.get("prefix", "") + "is_outlier"
        is_relation = isinstance(data, duckdb.DuckDBPyRelation)
        if method is None and is_relation and flag_column in data.columns:
            return cls(data, options)
        relation = detect(data, method or "auto", **options)
        if flag_column not in relation.columns:
            raise InputError(f"{method} flags no rows. Draw it with diagnostics()")
        return cls(relation, options)

    def quote_output_column(self, name: str) -> str:
        """Return the quoted identifier of the result column `name`, with its prefix."""
        return quote_identifier(self.options.get("prefix", "") + name)

    def drop_reason_column(self) -> duckdb.DuckDBPyRelation:
        """Return the relation without `outlier_reason`, as the input of a second detector."""
        sql = f"SELECT * EXCLUDE ({self.quote_output_column('outlier_reason')}) FROM input"
        return calls.query_relation(self.relation, sql)

    @property
    def output_sql(self) -> dict[str, str]:
        """SQL for each row's flag, score, cutoff, and excess of the score over the cutoff."""
        flag = self.quote_output_column("is_outlier")
        score = self.quote_output_column("outlier_score")
        cutoff = self.quote_output_column("outlier_cutoff")
        return {"flag": flag, "score": score, "cutoff": cutoff, "excess": f"{score} - {cutoff}"}

    @property
    def numeric_columns(self) -> list[str]:
        """The names of the numeric input columns that the options select."""
        columns = get_relation_columns(self.relation)
        selection = select_columns(columns, normalize_options(self.options), takes_factors=True)
        if selection.error_message:
            raise InputError(selection.error_message)
        output_columns = set(self.output_sql.values())
        names = (
            columns[i].name for i in selection.used_indices if i not in selection.factor_indices
        )
        return [name for name in names if quote_identifier(name) not in output_columns]


@dataclass(frozen=True)
class PlotPoints:
    """The rows to draw, as arrays of floats. Only the column "label" holds strings."""

    columns: Mapping[str, Array]
    """The requested values, "row" (from 1), and "total" (the row count before sampling)."""

    @classmethod
    def from_relation(cls, relation: duckdb.DuckDBPyRelation) -> "PlotPoints":
        """Fetch all rows of `relation`, or raise `InputError` if it has none."""
        table = relation.to_arrow_table()
        if not len(table):
            raise InputError("there is nothing to draw: no row could be scored")
        columns = {
            name: np.array(values, object if name == "label" else float)
            for name, values in table.to_pydict().items()
        }
        return cls(columns)

    def __getitem__(self, name: str) -> Array:
        return self.columns[name]

    @property
    def total_row_count(self) -> int:
        return int(self["total"][0])

    @property
    def caption(self) -> str:
        """A note that the plot shows a sample, or an empty string if it shows all rows."""
        drawn_count = len(self["row"])
        if drawn_count == self.total_row_count:
            return ""
        all_rows = format_count(self.total_row_count, "row")
        return f"Drawn: {drawn_count:,} of {all_rows}, with the most extreme"


def sample_points(
    relation: duckdb.DuckDBPyRelation,
    value_sql: Mapping[str, str],
    highest: Sequence[str] = (),
    both_ends: Sequence[str] = (),
    label: str | None = None,
) -> PlotPoints:
    """Return a uniform sample of `relation`, together with its most extreme rows.

    The column "is_sampled" is 1 for the sample, and 0 for a row that is included only as an
    extreme. This uses a single query, because each scan of `relation` runs its detector again.

    Args:
        value_sql: A numeric SQL expression for each alias. Rows in which the first is NULL are
            left out.
        highest: The aliases whose highest values are included.
        both_ends: The aliases whose highest and lowest values are included.
        label: The name of a column to return as text, under the alias "label".
    """
    select_items = [f"({sql})::DOUBLE AS {alias}" for alias, sql in value_sql.items()]
    if label:
        select_items.append(f"coalesce({quote_identifier(label)}::VARCHAR, 'NULL') AS label")
    orderings = [f"{alias} DESC NULLS LAST" for alias in (*highest, *both_ends)]
    orderings += map(write_ascending, both_ends)
    extreme_rows_sql = " UNION ALL ".join(
        f"(SELECT row FROM kept ORDER BY {ordering}, row ASC LIMIT {EXTREME_ROWS})"
        for ordering in orderings
    )
    first_alias = next(iter(value_sql))
    sql = f"""
        WITH numbered AS (
            SELECT row_number() OVER () AS row, {join_commas(select_items)} FROM input),
        kept AS MATERIALIZED (FROM numbered WHERE {first_alias} IS NOT NULL)
        SELECT *, hash(row) % total < {SAMPLE_ROWS} AS is_sampled
        FROM kept, (SELECT count(*)::UBIGINT AS total FROM kept)
        WHERE is_sampled OR row IN ({extreme_rows_sql})
        ORDER BY row ASC
    """
    return PlotPoints.from_relation(calls.query_relation(relation, sql))
