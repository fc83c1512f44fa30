"""Rewrite an exported query's arithmetic so that BigQuery raises no error for any input value.

BigQuery raises an error where finite operands overflow, where a divisor is zero, and outside the
domain of LN and SQRT. It accepts infinite and NaN operands, and IEEE_DIVIDE overflows to infinity.
The magnitude of each expression is bounded from the model's constants, and only the sums and
products that can overflow are rewritten, which keeps the query short.

>>> tree = parse_one("SELECT x * 0.5, x * 1.5, x * y, LN(x) * 1.5 FROM t")
>>> guard_arithmetic(tree)
>>> for projection in tree.expressions:
...     print(projection.sql("bigquery"))
x * 0.5
IEEE_DIVIDE(x * 0.75, 0.5)
IEEE_DIVIDE(x, IEEE_DIVIDE(1, y))
SAFE.LN(x) * 1.5
"""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sqlglot import exp, parse_one

from duckoutlier.engines.sql.quoting import INFINITY

MAX_DOUBLE = sys.float_info.max
# The magnitude of the logarithm of the smallest positive double, rounded up.
MAX_LOGARITHM = 745.0
# EXP overflows just above this argument.
MAX_EXPONENT = 709.0
# Scaling by a power of two is exact unless the value becomes subnormal, which the last of these
# does only to values below 1e-269.
SCALES = tuple(2.0**-exponent for exponent in (0, 1, 2, 4, 8, 16, 32, 64, 128))
# Leaves the smallest scale enough range for a sum of 2^26 products.
MAX_SCALED_FACTOR = 2.0**100


class _Term(NamedTuple):
    """A term of a sum, as the product of two factors with bounded magnitudes."""

    scaled_factor: exp.Expr
    scaled_bound: float
    other_bound: float = 1.0


def guard_arithmetic(tree: exp.Expr) -> None:
    """Rewrite the projections of `tree` in place. Its subqueries must form a single chain."""
    rewriter = _Rewriter(tree)
    for select in reversed(list(tree.find_all(exp.Select))):  # innermost first
        for projection in list(select.expressions):
            bound = rewriter.rewrite(projection.unalias())
            if projection.alias:
                rewriter.column_bounds[projection.alias] = bound


class _Rewriter:
    def __init__(self, tree: exp.Expr) -> None:
        self.column_bounds: dict[str, float] = {}
        self._parameters: dict[str, Sequence[exp.Expr]] = {}
        for table in tree.find_all(exp.Values):
            columns = zip(*(row.expressions for row in table.expressions), strict=True)
            self._parameters.update(zip(table.alias_column_names, columns, strict=True))

    def rewrite(self, node: exp.Expr) -> float:
        """Guard `node`, and return an upper bound on the magnitude of its finite values."""
        if (constants := self._get_constants(node)) is not None:
            return max((abs(value) for value in constants if math.isfinite(value)), default=0.0)
        if isinstance(node, exp.Column):
            return MAX_DOUBLE if node.table else self.column_bounds.get(node.name, MAX_DOUBLE)
        if isinstance(node, exp.Paren | exp.Abs | exp.Neg):
            return self.rewrite(node.this)
        if isinstance(node, exp.Add | exp.Sub | exp.Mul):
            return self._rewrite_sum(node)
        if isinstance(node, exp.Case):
            return self._rewrite_case(node)
        if isinstance(node, exp.Div):
            return self._rewrite_division(node)
        bound = max(map(self.rewrite, list(node.iter_expressions())), default=MAX_DOUBLE)
        return _guard_function(node, bound)

    def _get_constants(self, node: exp.Expr) -> list[float] | None:
        """Return the values of a numeric literal or model parameter, or None for any other node."""
        if isinstance(node, exp.Null):
            return []
        if isinstance(node, exp.Literal):
            return None if node.is_string else [float(node.name)]
        if isinstance(node, exp.Cast) and node.is_type("double"):
            return [float(node.name)] if node.this.is_string else self._get_constants(node.this)
        if isinstance(node, exp.Paren | exp.Neg):
            values = self._get_constants(node.this)
            sign = -1 if isinstance(node, exp.Neg) else 1
            return None if values is None else [sign * value for value in values]
        if isinstance(node, exp.Column) and not node.table and node.name in self._parameters:
            cells = [self._get_constants(cell) for cell in self._parameters[node.name]]
            return None if None in cells else [value for cell in cells for value in cell or ()]
        return None

    def _rewrite_sum(self, node: exp.Expr) -> float:
        """Compute a sum of products at a scale where it cannot overflow, and then scale it back."""
        # The operands are replaced in place, so the parentheses keep a reference to the whole sum.
        wrapper = exp.Paren()
        node.replace(wrapper)
        wrapper.set("this", node)
        terms = [self._rewrite_term(term) for term in list(_iterate_terms(node))]
        scale = next(scale for scale in SCALES if math.isfinite(_bound_sum(terms, scale)))
        if scale == 1:
            wrapper.replace(wrapper.this)
            return _bound_sum(terms, scale)
        for term in terms:
            _scale_factor(term.scaled_factor, scale)
        wrapper.replace(_make_call("IEEE_DIVIDE", wrapper.this, exp.Literal.number(scale)))
        return MAX_DOUBLE

    def _rewrite_term(self, node: exp.Expr) -> _Term:
        if not isinstance(node, exp.Mul):
            parent, key = node.parent, node.arg_key
            assert parent is not None
            assert key is not None
            bound = self.rewrite(node)
            return _Term(parent.args[key], bound)
        left_bound, right_bound = self.rewrite(node.this), self.rewrite(node.expression)
        may_overflow = math.isinf(left_bound * right_bound)
        if may_overflow and min(left_bound, right_bound) > MAX_SCALED_FACTOR:
            # No scale covers this product. The reciprocal adds one rounding error.
            reciprocal = _make_call("IEEE_DIVIDE", exp.Literal.number(1), node.expression)
            return _Term(node.replace(_make_call("IEEE_DIVIDE", node.this, reciprocal)), MAX_DOUBLE)
        if left_bound < right_bound:
            return _Term(node.this, left_bound, right_bound)
        return _Term(node.expression, right_bound, left_bound)

    def _rewrite_division(self, node: exp.Div) -> float:
        divisors = self._get_constants(node.expression)
        bound = self.rewrite(node.this)
        self.rewrite(node.expression)
        node.replace(_make_call("IEEE_DIVIDE", node.this, node.expression))
        if divisors and all(abs(divisor) > 0 for divisor in divisors):
            return min(bound / min(map(abs, divisors)), MAX_DOUBLE)
        return MAX_DOUBLE

    def _rewrite_case(self, node: exp.Case) -> float:
        bounds = [self.rewrite(node.args["default"])] if node.args.get("default") else []
        for branch in node.args["ifs"]:
            limit = self._get_range_limit(branch.this, branch.args["true"])
            self.rewrite(branch.this)
            bounds.append(min(limit, self.rewrite(branch.args["true"])))
        return max(bounds)

    def _get_range_limit(self, condition: exp.Expr, result: exp.Expr) -> float:
        """Return the bound that `WHEN result BETWEEN constant AND constant` puts on `result`."""
        if isinstance(condition, exp.Between) and condition.this == result:
            low, high = (self._get_constants(condition.args[key]) for key in ("low", "high"))
            if low and high and all(map(math.isfinite, low + high)):
                return max(map(abs, low + high))
        return MAX_DOUBLE


def _guard_function(node: exp.Expr, argument_bound: float) -> float:
    """Guard a function whose arguments are guarded, and return the bound of its result."""
    if isinstance(node, exp.Ln | exp.Sqrt):
        # Outside the domain these give NULL, which reaches the score as NaN would.
        node.replace(_make_call(f"SAFE.{node.sql_name()}", node.this))
        return MAX_LOGARITHM if isinstance(node, exp.Ln) else math.sqrt(argument_bound)
    if isinstance(node, exp.Exp):
        if argument_bound <= MAX_EXPONENT:
            return math.exp(argument_bound + 1e-9)  # libraries round EXP differently
        infinity = parse_one(INFINITY)
        node.replace(_make_call("COALESCE", _make_call("SAFE.EXP", node.this), infinity))
        return MAX_DOUBLE
    if isinstance(node, exp.Sign):
        return 1.0
    if isinstance(node, exp.Floor):
        return argument_bound + 1
    return argument_bound if isinstance(node, exp.Greatest | exp.Least) else MAX_DOUBLE


def _iterate_terms(node: exp.Expr) -> Iterator[exp.Expr]:
    if isinstance(node, exp.Add | exp.Sub | exp.Paren):
        for operand in node.iter_expressions():
            yield from _iterate_terms(operand)
    else:
        yield node


def _bound_sum(terms: Sequence[_Term], scale: float) -> float:
    """Bound the scaled sum. Doubling all terms but the largest covers any order of rounding."""
    *others, largest = sorted(term.scaled_bound * scale * term.other_bound for term in terms)
    return largest + 2 * sum(others)


def _scale_factor(factor: exp.Expr, scale: float) -> None:
    literal = factor.unnest()
    literal = literal.this if isinstance(literal, exp.Neg) else literal
    if isinstance(literal, exp.Literal):
        literal.set("this", repr(float(literal.name) * scale))
        return
    product = exp.Mul(expression=exp.Literal.number(scale))
    factor.replace(exp.Paren(this=product))
    product.set("this", factor)


def _make_call(name: str, *arguments: exp.Expr) -> exp.Expr:
    return exp.Anonymous(this=name, expressions=list(arguments))
