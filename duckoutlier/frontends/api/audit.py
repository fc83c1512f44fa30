"""`audit`, which checks every table of a database or every file of a directory."""

import os
import warnings
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from duckoutlier.engines.duckdb.connection import connect
from duckoutlier.engines.duckdb.cursors import get_thread_connection
from duckoutlier.errors import InputError
from duckoutlier.frontends.accepted_rows import AcceptedRows
from duckoutlier.frontends.api.detection import ensure_registered
from duckoutlier.frontends.api.table_arguments import TableArguments
from duckoutlier.frontends.audit_sources import (
    AuditSource,
    is_database_file,
    list_database_tables,
    list_sources,
)
from duckoutlier.frontends.auditing import Audit


def audit(
    source: duckdb.DuckDBPyConnection | str | os.PathLike[str],
    *,
    accepted: Any = None,
    fdr: float | None = None,
) -> duckdb.DuckDBPyRelation:
    """List the problems of every table of a database, or of every file of a directory.

    Args:
        source: A connection, whose current database is checked with its views and all of its
            schemas. Or the path of a DuckDB file, which is opened read-only, or of a directory.
        accepted: Reviewed cells that are not flagged again: a frame, a relation, or the name of a
            table or file. It has `table_name`, key columns, `outlier_column` and `outlier_value`.
        fdr: The option of `outliers`, for all tables.

    Returns:
        A relation with `table_name` and the columns of `outlier_summary`. The most important
        problem of any table comes first. At the end, each table that could not be checked has a
        row whose `kind` is "empty", "unreadable" or "unchecked", and whose `description` says why.

    >>> con = duckdb.connect()
    >>> con.sql("SELECT if(i = 7, 900, 3 + i % 5) AS x FROM range(50) r(i)").to_table("t")
    >>> audit(con).select("table_name, column_name, row_count").fetchall()
    [('t', 'x', 1)]
    """
    if isinstance(source, duckdb.DuckDBPyConnection):
        con = ensure_registered(source)
        return con.from_arrow(_run_audit(con, list_database_tables(con), fdr, accepted))
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"source must be a connection or a path, not {type(source).__name__}")

    path = Path(source).expanduser()
    if not path.exists():
        raise InputError(f"there is no file or directory {path}")
    is_database = is_database_file(path)
    with connect(str(path) if is_database else ":memory:", read_only=is_database) as con:
        sources, _ = list_sources(con, path)
        rows = _run_audit(con, sources, fdr, accepted)
    return get_thread_connection().from_arrow(rows)


def _run_audit(
    con: duckdb.DuckDBPyConnection, sources: list[AuditSource], fdr: float | None, accepted: Any
) -> pa.Table:
    arguments = TableArguments.from_options({"accepted": accepted}, con)
    accepted = arguments.options["accepted"]
    if arguments.tables:
        accepted = AcceptedRows.from_relation(con.from_arrow(arguments.tables[accepted]))
    planned_audit = Audit(con, sources, fdr, accepted)
    result = planned_audit.check_tables(planned_audit.sources)
    if result.note:
        warnings.warn(result.note, stacklevel=3)
    return result.to_arrow()
