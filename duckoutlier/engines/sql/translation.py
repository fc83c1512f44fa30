"""Translate an exported query from DuckDB's SQL, correcting what sqlglot leaves engine-specific."""

import sqlglot
from sqlglot import exp

from duckoutlier.engines.sql.limits import check_query_length, check_query_structure
from duckoutlier.engines.sql.overflow_guards import guard_arithmetic

_SNOWFLAKE_INFINITIES = {"Infinity": "inf", "-Infinity": "-inf"}


def translate_query(sql: str, dialect: str) -> str:
    """Return `sql` in `dialect`, or raise InputError if it exceeds a limit of that engine."""
    # Parsed as DuckDB's, PostgreSQL's query would get a cast to DOUBLE in each division, and a
    # NUMERIC with three decimals.
    tree = sqlglot.parse_one(sql, read="postgres" if dialect == "postgres" else "duckdb")
    check_query_structure(tree, dialect)
    if dialect == "snowflake":
        _rewrite_for_snowflake(tree)
    elif dialect == "bigquery":
        _rewrite_for_bigquery(tree)
    sql = tree.sql(dialect, copy=False)
    check_query_length(sql, dialect)
    # Spark expands ${name} before it parses, even inside quotes.
    return sql.replace("${", r"$\{") if dialect == "spark" else sql


def _rewrite_for_snowflake(tree: exp.Expr) -> None:
    for literal in list(tree.find_all(exp.Literal)):
        if literal.is_number and not literal.is_int:
            # Even with an exponent, a literal is fixed-point, and one column of VALUES cannot
            # hold both 3.5e-18 and 115898.73e0.
            literal.replace(exp.Var(this=f"'{literal.name}'::DOUBLE"))
        elif isinstance(literal.parent, exp.Cast) and literal.parent.is_type("double"):
            literal.set("this", _SNOWFLAKE_INFINITIES.get(literal.name, literal.name))


def _rewrite_for_bigquery(tree: exp.Expr) -> None:
    for extremum in tree.find_all(exp.Greatest, exp.Least):
        # To skip NULL arguments, sqlglot would repeat each argument once for every other. Only a
        # row that gets no score has such an argument.
        extremum.set("ignore_nulls", False)
    guard_arithmetic(tree)
    for table in list(tree.find_all(exp.Values)):
        table.replace(_convert_values_to_unnest(table))


def _convert_values_to_unnest(table: exp.Values) -> exp.Expr:
    """Return an array of structs that names its fields once. sqlglot names them in every row."""
    first_row, *other_rows = table.expressions
    fields = [
        exp.PropertyEQ(this=exp.to_identifier(name), expression=value)
        for name, value in zip(table.alias_column_names, first_row.expressions, strict=True)
    ]
    array = exp.Array(expressions=[exp.Struct(expressions=fields), *other_rows])
    alias = exp.TableAlias(columns=[exp.to_identifier(table.alias)])
    return exp.Unnest(expressions=[array], alias=alias)
