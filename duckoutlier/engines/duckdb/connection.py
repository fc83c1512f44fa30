"""Registering the table functions and their UDFs on a DuckDB connection."""

import inspect
import threading
import uuid
from collections.abc import Callable
from typing import Any

import duckdb

from duckoutlier.engines.duckdb import (
    binding,
    compat_checks,
    cursor_registry,
    file_scans,
    scoring_udfs,
    text_columns,
    udfs,
)
from duckoutlier.engines.duckdb.compat import write_binding_test
from duckoutlier.engines.duckdb.functions import TABLE_FUNCTIONS
from duckoutlier.engines.duckdb.timeseries import series
from duckoutlier.engines.sql.quoting import join_commas

_registration_lock = threading.Lock()
_MACROS_SQL = ";".join(function.macro_sql for function in TABLE_FUNCTIONS)
_ARROW_UDFS = udfs.UDFS | scoring_udfs.UDFS | series.UDFS | file_scans.UDFS | text_columns.UDFS
# A macro cannot be variadic, so the alias of a variadic UDF has an overload for each arity.
_MAX_VARIADIC_ARITY = 10


def connect(*args: Any, **kwargs: Any) -> duckdb.DuckDBPyConnection:
    """Call `duckdb.connect` with these arguments, and register the outlier functions.

    >>> con = connect()
    >>> con.sql('''
    ...     WITH t AS (SELECT unnest([3, 4, 5, 4, 3, 90]) AS qty)
    ...     SELECT outlier_reason FROM boxplot('t') WHERE is_outlier
    ... ''').fetchall()
    [('qty 90 (expected about 4)',)]
    """
    return register(duckdb.connect(*args, **kwargs))


def register(con: duckdb.DuckDBPyConnection | None = None) -> duckdb.DuckDBPyConnection:
    """Add the outlier functions to a connection or cursor (by default, DuckDB's own) and return it.

    It writes nothing to the database and is safe to repeat. Each cursor needs its own call.
    Inside a transaction, a rollback undoes it.
    """
    con = duckdb.default_connection() if con is None else con
    with _registration_lock:
        if not _has_udfs(con):
            # The UDFs belong to the database. A new cursor commits them at once, so that they
            # neither depend on the caller's transaction nor conflict with another one.
            with con.cursor() as cursor:
                if not _has_udfs(cursor):
                    _create_udfs(cursor)
            if not _has_udfs(con):
                _create_udf_aliases(con)
    connection_name = cursor_registry.assign_connection_name(con)
    name_macro = f"CREATE OR REPLACE TEMP MACRO duckoutlier_connection() AS '{connection_name}'"
    con.execute(f"{name_macro}; {_MACROS_SQL}")
    return con


def _has_udfs(con: duckdb.DuckDBPyConnection) -> bool:
    return con.execute(write_binding_test("SELECT duckoutlier_bind('', '')")).fetchall()[0][0]


def _create_udfs(con: Any, suffix: str = "") -> dict[str, Callable[..., Any]]:
    """Create each UDF with `suffix` after its name. Return the callables by unsuffixed name."""
    compat_checks.check_untested_release()
    functions: dict[str, Callable[..., Any]] = {}
    # These are module-level functions, because DuckDB does not keep a UDF's callable alive.
    for short_name, (function, return_type_sql) in _ARROW_UDFS.items():
        name = f"duckoutlier_{short_name}"
        return_type = con.sqltype(return_type_sql)
        con.create_function(
            name + suffix, function, None, return_type, type="arrow", null_handling="special"
        )
        functions[name] = function
    for name, function in binding.BIND_TIME_UDFS.items():
        parameter_types = ["VARCHAR"] * function.__code__.co_argcount
        con.create_function(
            name + suffix, function, parameter_types, "VARCHAR", null_handling="special"
        )
    return functions | binding.BIND_TIME_UDFS


def _create_udf_aliases(con: duckdb.DuckDBPyConnection) -> None:
    """Provide the UDFs to a transaction whose snapshot predates them.

    Creating them under the same names would be a write-write conflict. So they get unique names,
    and temporary macros forward the calls.
    """
    suffix = f"_{uuid.uuid4().hex}"
    for name, function in _create_udfs(con, suffix).items():
        argspec = inspect.getfullargspec(function)
        arities = range(1, _MAX_VARIADIC_ARITY + 1) if argspec.varargs else [len(argspec.args)]
        signatures = (join_commas(f"p{index}" for index in range(arity)) for arity in arities)
        overloads = join_commas(f"({names}) AS {name}{suffix}({names})" for names in signatures)
        con.execute(f"CREATE TEMP MACRO {name}{overloads}")
