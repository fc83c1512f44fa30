"""The options that name a table, `models` and `accepted`, when they are frames or relations."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa

from duckoutlier.engines.duckdb.compat import call_with_variables
from duckoutlier.errors import InputError
from duckoutlier.frontends.api import calls
from duckoutlier.frontends.api.frame_source import cast_columns
from duckoutlier.io import frames, pandas_frames

TABLE_OPTIONS = ("models", "accepted")


class TableArguments(NamedTuple):
    """A call's options, in which each frame or relation has been replaced by a name."""

    options: dict[str, Any]
    tables: dict[str, pa.Table]
    """The rows that each of those names stands for."""

    @classmethod
    def from_options(
        cls, options: Mapping[str, Any], con: duckdb.DuckDBPyConnection
    ) -> "TableArguments":
        named_options, tables = dict(options), {}
        for option in TABLE_OPTIONS:
            value = options.get(option)
            if isinstance(value, os.PathLike):
                named_options[option] = os.fspath(value)
            elif not isinstance(value, str | None):
                named_options[option] = f"duckoutlier_{option}"
                tables[named_options[option]] = _read_table(option, value, con)
        return cls(named_options, tables)

    def run_query(
        self,
        con: duckdb.DuckDBPyConnection,
        sql: str,
        relations: Mapping[str, duckdb.DuckDBPyRelation] = {},
    ) -> duckdb.DuckDBPyRelation:
        """Run the SELECT `sql` on `con`, where it can name `tables` and `relations`."""
        sources = {name: con.from_arrow(table) for name, table in self.tables.items()}
        sources |= relations
        if not sources:
            return con.sql(sql)
        query, variables = calls.write_with_clause(sql, sources)
        try:
            return call_with_variables(con.sql, query, variables)
        except duckdb.CatalogException:
            # The connection may have disabled replacement scans of Python variables.
            for name, relation in variables.items():
                con.register(name, relation)
            return con.sql(query)


def _read_table(option: str, value: Any, con: duckdb.DuckDBPyConnection) -> pa.Table:
    """Return the rows of `value`. A relation is read now, since its connection may not be `con`."""
    if isinstance(value, duckdb.DuckDBPyRelation):
        return value.to_arrow_table()
    if frames.is_pandas(value):
        frame, casts = pandas_frames.prepare_pandas_frame(value, value.index.names)
        return cast_columns(con.from_df(frame), casts).to_arrow_table()
    if frames.is_polars(value):
        return value.lazy().collect().to_arrow()
    if hasattr(value, "__arrow_c_stream__"):
        return pa.table(value)
    raise InputError(
        f"{option} must be a pandas, Polars or Arrow frame, a DuckDB relation, a path or a "
        f"table's name, not {type(value).__name__}"
    )
