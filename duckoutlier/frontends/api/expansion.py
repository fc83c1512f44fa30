"""`explain`, which shows the SQL that the table functions in a query expand to."""

import sys

import duckdb

from duckoutlier.engines.duckdb import binding
from duckoutlier.engines.duckdb.compat import call_with_variables
from duckoutlier.errors import InputError
from duckoutlier.frontends.api.detection import ensure_registered


def explain(con: duckdb.DuckDBPyConnection, query: str) -> str:
    """Return the SQL that the duckoutlier functions in `query` expand to, without running it.

    Each call gives one statement, after a comment that names the call. A call inside another's
    source comes first. DuckDB's own `EXPLAIN` shows the physical plan of the same SQL.

    Args:
        con: The connection that would run the query.
        query: One SQL statement. It may name the caller's data frames.

    >>> con = duckdb.connect()
    >>> print(explain(con, "WITH t AS (FROM range(9)) FROM boxplot('t', whisker := 3)")[:29])
    -- boxplot('t', whisker := 3)
    """
    statement_count = len(con.extract_statements(query))
    if statement_count != 1:
        raise InputError(f"query must be one SQL statement, but it has {statement_count}")
    # DuckDB resolves the names of data frames among Python variables, so forward the caller's.
    caller = sys._getframe(1)
    variables = {**caller.f_globals, **caller.f_locals}
    with binding.record_expansions() as expansions:
        call_with_variables(
            ensure_registered(con).execute, f"EXPLAIN (FORMAT text) {query}", variables
        )
    if not expansions:
        raise InputError(f"query calls no duckoutlier function: {query!r}")
    return ";\n\n".join(f"-- {call}\n{sql}" for call, sql in dict.fromkeys(expansions))
