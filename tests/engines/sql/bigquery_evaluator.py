"""An interpreter for exported queries, with BigQuery's documented floating-point semantics.

Finite operands that overflow, a zero divisor and an argument outside a function's domain raise
ArithmeticError. Every comparison with NaN is false, and GREATEST and LEAST propagate NULL and NaN.
"""

import hashlib
import math
import operator

import numpy as np
import sqlglot
from sqlglot import exp

ARITHMETIC = {
    exp.Add: np.add,
    exp.Sub: np.subtract,
    exp.Mul: np.multiply,
    exp.Div: np.divide,
    exp.Neg: np.negative,
    exp.Abs: np.abs,
    exp.Sign: np.sign,
    exp.Floor: np.floor,
    exp.Ln: np.log,
    exp.Sqrt: np.sqrt,
    exp.Exp: np.exp,
    exp.Greatest: lambda *values: np.max(values),
    exp.Least: lambda *values: np.min(values),
}
OPERATORS = {
    exp.EQ: operator.eq,
    exp.GT: operator.gt,
    exp.GTE: operator.ge,
    exp.LT: operator.lt,
    exp.Not: operator.not_,
    exp.DPipe: operator.add,
    exp.Between: lambda value, low, high: low <= value <= high,
    exp.In: lambda value, *candidates: value in candidates,
    exp.MD5: lambda text: hashlib.md5(text.encode()).hexdigest(),
}


def compute_scores(query, rows):
    """Return the score of each of `rows`, which are dicts of numbers and strings."""
    tree = sqlglot.parse_one(query, read="bigquery")
    first_group, *other_groups = tree.find(exp.Array).expressions
    names = [field.name for field in first_group.expressions]
    cells = [[field.expression for field in first_group.expressions]]
    cells += [group.expressions for group in other_groups]
    groups = [
        {name: evaluate_node(cell, {}) for name, cell in zip(names, row, strict=True)}
        for row in cells
    ]
    condition = tree.find(exp.Join).args.get("on") or exp.true()
    selects = reversed(list(tree.find_all(exp.Select)))
    projections = [column for select in selects for column in select.expressions if column.alias]
    scores = []
    with np.errstate(all="ignore"):
        for row in rows:
            matches = (group for group in groups if evaluate_node(condition, row | group))
            values = row | next(matches, dict.fromkeys(names))
            for projection in projections:
                values[projection.alias] = evaluate_node(projection.this, values)
            scores.append(values["outlier_score"])
    return scores


def evaluate_node(node, row):
    """Return the value of the expression `node`, with None for NULL."""
    match node:
        case exp.Column():
            return row[node.name]
        case exp.Literal():
            return node.name if node.is_string else float(node.name)
        case exp.Paren():
            return evaluate_node(node.this, row)
        case exp.Null() | exp.Boolean():
            return node.to_py()
        case exp.Case():
            branches = (branch for branch in node.args["ifs"] if evaluate_node(branch.this, row))
            branch = next(branches, None)
            return evaluate_node(branch.args["true"] if branch else node.args.get("default"), row)
        case None:
            return None
        case exp.Cast():
            value = evaluate_node(node.this, row)
            return float(value) if value is not None and node.is_type("double") else value
        case exp.SafeFunc():
            arguments = [evaluate_node(argument, row) for argument in node.this.iter_expressions()]
            try:
                return apply_function(node.this, arguments)
            except ArithmeticError:
                return None
    return apply_function(
        node, [evaluate_node(argument, row) for argument in node.iter_expressions()]
    )


def apply_function(node, arguments):
    if isinstance(node, exp.Coalesce):
        return next((value for value in arguments if value is not None), None)
    if isinstance(node, exp.Is | exp.NullSafeEQ):
        return arguments[0] == arguments[1]
    if isinstance(node, exp.And | exp.Or):
        dominant = isinstance(node, exp.Or)
        return dominant if dominant in arguments else None if None in arguments else not dominant
    if None in arguments:
        return None
    # Older versions of sqlglot have no class for this function.
    if "IEEE_DIVIDE" in (node.sql_name() if isinstance(node, exp.Func) else "", node.name):
        return float(np.divide(*arguments))
    if type(node) in OPERATORS:
        return OPERATORS[type(node)](*arguments)
    result = float(ARITHMETIC[type(node)](*arguments))
    if not math.isfinite(result) and all(map(math.isfinite, arguments)):
        raise ArithmeticError(f"{node.key}{arguments}")
    return result
