"""SQL text for table function calls whose options come from Python or the command line."""

import uuid
from collections.abc import Mapping
from functools import partial
from typing import Any, cast

import duckdb
import pyarrow as pa

from duckoutlier.core.method import Method
from duckoutlier.core.options import normalize_options
from duckoutlier.engines.duckdb.compat import call_with_variables
from duckoutlier.engines.sql.quoting import (
    join_commas,
    quote_identifier,
    quote_string,
    write_number,
)
from duckoutlier.errors import InputError
from duckoutlier.explanations.views import select_fit_options
from duckoutlier.methods import METHODS, get_method
from duckoutlier.methods.outliers import OUTLIERS


def write_method_call(method: str, source: str, options: Mapping[str, Any]) -> str:
    """Return the FROM item that runs `method` on `source`, after checking the option names.

    An option whose value is None keeps its default. With `models`, a detector's call becomes one
    of `outlier_apply`.

    >>> options = {"columns": ("qty", "price"), "seed": 7, "alpha": None}
    >>> print(write_method_call("mcd", "orders", options))
    mcd('orders', "columns" := ['qty', 'price'], "seed" := 7)
    """
    declaration = get_method(method, include_all_functions=True)
    if declaration.name in METHODS and options.get("models") is not None:
        return _write_apply_call(declaration, source, options)
    declaration.check_argument_names(options)
    return write_function_call(declaration.name, source, options)


def _write_apply_call(method: Method, source: str, options: Mapping[str, Any]) -> str:
    if method is not OUTLIERS:
        raise InputError(f"models determine their own method, so omit {method.public_name!r}")
    method.check_argument_names({**options, "models": None})
    apply_options = select_fit_options(method, options)
    return write_function_call(
        "outlier_apply", source, {"models": options["models"], **apply_options}
    )


def write_function_call(function_name: str, source: str, options: Mapping[str, Any]) -> str:
    """Return the FROM item that calls a table function, without checking the option names."""
    named_arguments = (
        f"{quote_identifier(name)} := {_write_literal(value)}"
        for name, value in normalize_options(options).items()
    )
    return f"{function_name}({join_commas(quote_string(source), named_arguments)})"


def _write_literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{join_commas(map(_write_literal, value))}]"
    if isinstance(value, dict):
        entries = (f"{quote_string(key)}: {_write_literal(item)}" for key, item in value.items())
        return f"MAP {{{join_commas(entries)}}}"
    if isinstance(value, str):
        return quote_string(value)
    return write_number(value) if isinstance(value, bool | float) else str(value)


def query_relation(
    relation: duckdb.DuckDBPyRelation, sql: str, tables: Mapping[str, pa.Table] = {}
) -> duckdb.DuckDBPyRelation:
    """Run the SELECT `sql` on the connection of `relation`. It can name `input` and `tables`."""
    query, variables = write_with_clause(sql, {"input": relation, **tables})
    view_name = next(iter(variables))
    result = call_with_variables(partial(relation.query, view_name), query, variables)
    return cast(duckdb.DuckDBPyRelation, result)  # A SELECT statement never returns None.


def write_with_clause(sql: str, sources: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return `sql` with a CTE for each of `sources`, and the sources by the names that it reads."""
    # Relations are lazy, so reusing a view name would change the result of an earlier call.
    unique_names = {name: f"duckoutlier_{uuid.uuid4().hex}" for name in sources}
    ctes = join_commas(f"{name} AS (FROM {unique_names[name]})" for name in sources)
    variables = {unique_names[name]: source for name, source in sources.items()}
    return f"WITH {ctes} FROM ({sql})", variables
