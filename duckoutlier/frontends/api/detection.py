"""`detect`, which runs a SQL function on a data frame, relation, file or table."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import duckdb
import numpy as np
import pyarrow as pa

from duckoutlier.core.columns import ColumnKind, normalize_name
from duckoutlier.core.options import normalize_options
from duckoutlier.core.text_format import TextFormat
from duckoutlier.engines.duckdb import in_memory, preview
from duckoutlier.engines.duckdb.compat import write_binding_test
from duckoutlier.engines.duckdb.connection import register
from duckoutlier.engines.duckdb.cursors import get_thread_connection
from duckoutlier.frontends.api import calls
from duckoutlier.frontends.api.frame_source import prepare_frame_source
from duckoutlier.frontends.api.table_arguments import TABLE_OPTIONS, TableArguments
from duckoutlier.io import frames
from duckoutlier.io.relation import write_scan_sql
from duckoutlier.methods import METHODS, get_method

ColumnNames: TypeAlias = str | Iterable[str] | None

_IS_REGISTERED_SQL = write_binding_test("SELECT duckoutlier_connection(), duckoutlier_bind('', '')")


def detect(
    data: Any,
    method: str = "auto",
    *,
    columns: ColumnNames = None,
    exclude: ColumnNames = None,
    group_by: ColumnNames = None,
    response: str | None = None,
    prefix: str | None = None,
    con: duckdb.DuckDBPyConnection | None = None,
    **options: Any,
) -> duckdb.DuckDBPyRelation:
    """Flag the unusual rows of a table.

    Args:
        data: A pandas, Polars or Arrow frame, a DuckDB relation, the path of a CSV, Parquet,
            JSON or xlsx file, or the name of a table or view of `con`.
        method: "auto" for the recommended detector, or the name of a SQL function such as "mcd".
            `SELECT * FROM outlier_methods()` lists them. "cells", "summary", "repair" and
            "columns" give the results of `outlier_cells`, `outlier_summary`, and so on.
        columns: The columns to check. By default, all columns of a type that the method
            supports, except row numbers. Only "auto" reads other identifiers.
        exclude: Columns to leave out.
        group_by: Columns that split the rows into groups, each of which is fitted separately.
        response: The column to predict, for the regression methods.
        prefix: Text to put before the names of the added columns.
        con: The connection to run on. By default, the connection of `data` if it is a
            relation, and otherwise DuckDB's default connection.
        **options: The method's own options, such as `alpha=0.001`. `models`, a result of
            `outlier_fit`, replaces the fit. It and `accepted` may be a frame, a relation, a path
            or a table's name.

    Returns:
        A relation with every row of `data`, in order, followed by `is_outlier`, `outlier_score`,
        `outlier_cutoff` and `outlier_reason`. Read it with `.df()`, `.pl()` or `.show()`.
        A pandas index is not carried over.

    >>> import pyarrow as pa
    >>> orders = pa.table({"qty": [3, 4, 5, 4, 3, 90]})
    >>> detect(orders, "boxplot").filter("is_outlier").select("outlier_reason").fetchall()
    [('qty 90 (expected about 4)',)]
    """
    arguments = {
        "columns": columns,
        "exclude": exclude,
        "group_by": group_by,
        "response": response,
        "prefix": prefix,
        **options,
    }
    if not isinstance(data, duckdb.DuckDBPyRelation | str | os.PathLike):
        return run_on_frame(data, method, {**arguments, "con": con}).result
    con = ensure_registered(con)
    if not isinstance(data, duckdb.DuckDBPyRelation):
        named = TableArguments.from_options(arguments, con)
        call_sql = calls.write_method_call(method, os.fspath(data), named.options)
        return named.run_query(con, f"FROM {call_sql}")
    if calls.query_relation(data, _IS_REGISTERED_SQL).fetchall()[0][0]:
        named = TableArguments.from_options(arguments, con)
        call_sql = calls.write_method_call(method, "input", named.options)
        return calls.query_relation(data, f"FROM {call_sql}", named.tables)
    # A relation does not expose its connection, so the functions cannot be registered there.
    return run_on_frame(data.to_arrow_table(), method, {**arguments, "con": con}).result


class FrameResult(NamedTuple):
    """A data frame as a relation, and the result of a method on it."""

    source: duckdb.DuckDBPyRelation
    result: duckdb.DuckDBPyRelation
    text_formats: Mapping[int, TextFormat]
    """By column index, the format of each text column that holds numbers or times."""


def run_on_frame(frame: Any, method: str, options: Mapping[str, Any]) -> FrameResult:
    """Run `method` on a pandas, Polars or Arrow frame, with the keyword arguments of `detect`."""
    arguments = dict(options)
    con = ensure_registered(arguments.pop("con", None))
    named = TableArguments.from_options(arguments, con)
    if arguments.get("models") is not None and frames.is_pandas(frame):
        frame = _replace_nan_columns(frame, named, con)
    source = prepare_frame_source(frame, con, method, named.options)
    relation = source.relation
    sql = f"FROM {calls.write_method_call(method, source.name, source.arguments)}"

    declaration = get_method(method, include_all_functions=True)
    names_table = any(arguments.get(name) is not None for name in TABLE_OPTIONS)
    if source.numeric_columns and declaration.name in METHODS and not names_table:
        result = in_memory.detect_in_frame(
            con, relation, source.numeric_columns, declaration, normalize_options(source.arguments)
        )
        if result is not None:
            return FrameResult(relation, result, source.text_formats)

    result = named.run_query(con, sql, {source.name: relation})
    return FrameResult(relation, result, source.text_formats)


def _replace_nan_columns(frame: Any, named: TableArguments, con: duckdb.DuckDBPyConnection) -> Any:
    """Return a pandas `frame` with None in each all-NaN column that is non-numeric in the models.

    pandas infers float64 for a column without values, even if it has texts in other batches.
    """
    empty_indices = [
        index
        for index, dtype in enumerate(frame.dtypes)
        if dtype.kind == "f" and frame.iloc[:, index].isna().all()
    ]
    if not empty_indices:
        return frame
    name = named.options["models"]
    models = preview.fetch_model_columns(named.run_query(con, f"FROM {write_scan_sql(name)}"), name)
    non_number_names = {
        normalize_name(column.name)
        for column in (*models.measured, *models.keys)
        if column.kind is not ColumnKind.NUMBER
    }
    frame = frame.copy(deep=False)
    for index in empty_indices:
        if normalize_name(str(frame.columns[index])) in non_number_names:
            frame.isetitem(index, np.full(len(frame), None))
    return frame


def fit_frame(frame: Any, method: str, options: Mapping[str, Any]) -> pa.Table:
    """Return the result of `outlier_fit` for a pandas, Polars or Arrow frame."""
    get_method(method).check_argument_names(options)
    con = ensure_registered(None)
    named = TableArguments.from_options(options, con)
    source = prepare_frame_source(frame, con, method, named.options)
    arguments = {**source.arguments, "method": method}
    call_sql = calls.write_function_call("outlier_fit", source.name, arguments)
    return named.run_query(con, f"FROM {call_sql}", {source.name: source.relation}).to_arrow_table()


def ensure_registered(con: duckdb.DuckDBPyConnection | None) -> duckdb.DuckDBPyConnection:
    """Return `con`, or this thread's default connection, with the functions registered on it."""
    con = get_thread_connection() if con is None else con
    is_registered = con.execute(_IS_REGISTERED_SQL).fetchall()[0][0]
    return con if is_registered else register(con)
