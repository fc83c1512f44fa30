"""Translating the shared SQL to Spark's dialect, including what sqlglot skips or gets wrong."""

import sqlglot
from sqlglot import exp

from duckoutlier.engines.sql.aggregates import BROADCAST_ALIAS

# The names by which a query refers to the source and to the frame of its groups.
ROWS_FRAME = "duckoutlier_rows"
GROUPS_FRAME = "duckoutlier_groups"


def translate_to_spark(sql: str) -> str:
    """Translate DuckDB SQL into a format string for `SparkSession.sql`.

    >>> translate_to_spark("SELECT f(x)[1] FROM duckoutlier_rows")
    'SELECT ELEMENT_AT(F(x), 1) FROM {duckoutlier_rows}'
    """
    tree = sqlglot.parse_one(sql, read="duckdb")
    for node in reversed(list(tree.walk())):  # Children are rewritten before their parent.
        replacement = _rewrite_node(node)
        if replacement is not None:
            node.replace(replacement)
    for join in tree.find_all(exp.Join):
        if join.this.alias.startswith(BROADCAST_ALIAS) and join.parent:
            # Spark cannot tell that this side is small, and would shuffle all rows for the join.
            hint = _create_call("broadcast", exp.column(join.this.alias))
            join.parent.set("hint", exp.Hint(expressions=[hint]))
    return tree.sql("spark", copy=False)


def _rewrite_node(node: exp.Expr) -> exp.Expr | None:
    """Return the node's replacement, or None if sqlglot translates it correctly."""
    if isinstance(node, exp.Bracket):
        # Spark's subscripts start at 0, and sqlglot adjusts them only where it knows the type.
        return _create_call("element_at", node.this, *node.expressions)
    if isinstance(node, exp.DataType) and node.is_type("time"):
        # sqlglot would write TIMESTAMP, as for the releases of Spark that have no TIME.
        return exp.DataType(this=exp.DataType.Type.USERDEFINED, kind=node.sql("duckdb"))
    if isinstance(node, exp.PercentileCont):
        return _create_call("percentile", node.this, node.expression)
    if isinstance(node, exp.Table) and node.name in (ROWS_FRAME, GROUPS_FRAME):
        # SparkSession.sql replaces this placeholder with the frame.
        return exp.Table(this=exp.Var(this=f"{{{node.name}}}"))
    if isinstance(node, exp.Anonymous) and node.name.lower() == "epoch_microseconds":
        epoch = exp.Var(this="TIMESTAMP_NTZ '1970-01-01'")
        return _create_call("timestampdiff", exp.Var(this="MICROSECOND"), epoch, *node.expressions)
    return None


def _create_call(name: str, *arguments: exp.Expr) -> exp.Expr:
    return exp.Anonymous(this=name, expressions=list(arguments))
