"""Expression trees over one row, which are written once and then run by numpy or rendered as SQL.

An expression gives each row a number, a condition, or a vector of either. A numpy array that is
used as an operand becomes a parameter. Its first axis is the group, so each row sees the value of
its own group. The operators and functions have the names and meanings of numpy's.

A construct that numpy and SQL would interpret differently raises while the expression is built:

>>> x = Row(2).values
>>> abs(x - np.array([[1.0, 1.0]])).max().width is None
True
>>> max(x[0], x[1])
Traceback (most recent call last):
TypeError: an expression has no truth value. Use where, maximum, minimum, & and |
>>> x + np.zeros((1, 3))
Traceback (most recent call last):
ValueError: add got vectors of different widths: [2, 3]
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import numpy as np

from duckoutlier.numerics import Array
from duckoutlier.texts.edits import EditFeatures
from duckoutlier.texts.formats import FORMAT_LEVELS

Operand: TypeAlias = "Expression | Array | float"


@dataclass(eq=False, repr=False, slots=True)
class Expression:
    """A node of an expression tree. Nodes are hashed by identity."""

    op: str
    """The name of the operation, such as "add"."""
    args: tuple[Expression, ...] = ()
    width: int | None = None
    """The length of a vector; None for a single value."""
    is_condition: bool = False
    value: Any = None
    """A parameter's array, a literal's number, or any other constant that the operation needs."""

    # This makes numpy defer to the reflected operators, as in `array * expression`.
    __array_ufunc__ = None
    __hash__ = object.__hash__

    def __bool__(self) -> NoReturn:
        raise TypeError("an expression has no truth value. Use where, maximum, minimum, & and |")

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("compare expressions with .equals, not with == or !=")

    def __iter__(self) -> NoReturn:
        raise TypeError("an expression is not iterable. Use its own sum, max, min, all and any")

    def __add__(self, other: Operand) -> Expression:
        return _build_arithmetic("add", self, other)

    def __sub__(self, other: Operand) -> Expression:
        return _build_arithmetic("subtract", self, other)

    def __rsub__(self, other: Operand) -> Expression:
        return _build_arithmetic("subtract", other, self)

    def __mul__(self, other: Operand) -> Expression:
        return _build_arithmetic("multiply", self, other)

    def __truediv__(self, other: Operand) -> Expression:
        return _build_arithmetic("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Expression:
        return _build_arithmetic("divide", other, self)

    def __neg__(self) -> Expression:
        return 0.0 - self

    def __abs__(self) -> Expression:
        return _build_arithmetic("abs", self)

    __radd__ = __add__
    __rmul__ = __mul__

    def __gt__(self, other: Operand) -> Expression:  # type: ignore[misc]
        return _build_comparison("greater", self, other)

    def __ge__(self, other: Operand) -> Expression:  # type: ignore[misc]
        return _build_comparison("at_least", self, other)

    def __lt__(self, other: Operand) -> Expression:  # type: ignore[misc]
        return _build_comparison("greater", other, self)

    def __le__(self, other: Operand) -> Expression:  # type: ignore[misc]
        return _build_comparison("at_least", other, self)

    def equals(self, other: Operand) -> Expression:
        return _build_comparison("equals", self, other)

    def between(self, low: Operand, high: Operand) -> Expression:
        return _build_comparison("between", self, low, high)

    def __and__(self, other: Operand) -> Expression:
        return _build_logical("and", self, other)

    def __or__(self, other: Operand) -> Expression:
        return _build_logical("or", self, other)

    def __invert__(self) -> Expression:
        return _build_logical("not", self)

    def __getitem__(self, index: int | slice | Sequence[int]) -> Expression:
        all_indices = range(_get_vector_width(self))
        if isinstance(index, int):
            return Expression("pick", (self,), None, self.is_condition, (all_indices[index],))
        if isinstance(index, slice):
            indices = tuple(all_indices[index])
        else:
            indices = tuple(all_indices[i] for i in index)
        return Expression("pick", (self,), len(indices), self.is_condition, indices)

    def take(self, indices: Array) -> Expression:
        """Select the elements at `indices`, of shape (group, element), which vary by group."""
        _get_vector_width(self)
        index_parameter = to_expression(indices)
        return Expression("take", (self, index_parameter), index_parameter.width, self.is_condition)

    def dot(self, other: Operand) -> Expression:
        args = _convert_operands("dot", (self, other), are_conditions=False)
        _get_common_width("dot", [_get_vector_width(arg) for arg in args])
        return Expression("dot", args)

    def apply_matrix(self, matrix: Array, triangular: bool = False) -> Expression:
        """Return the product `matrix @ self`.

        Args:
            matrix: Shape (group, output element, input element).
            triangular: Whether `matrix` is lower triangular, so that SQL can skip the zeros.
        """
        _, output_width, input_width = matrix.shape
        _get_common_width("transform", [_get_vector_width(self), input_width])
        args = _convert_operands("transform", (self, matrix), are_conditions=False)
        return Expression("transform", args, output_width, value=triangular)

    def sum(self) -> Expression:
        return _build_reduction("sum", self, are_conditions=False)

    def max(self) -> Expression:
        return _build_reduction("max", self, are_conditions=False)

    def min(self) -> Expression:
        return _build_reduction("min", self, are_conditions=False)

    def all(self) -> Expression:
        return _build_reduction("all", self, are_conditions=True)

    def any(self) -> Expression:
        return _build_reduction("any", self, are_conditions=True)


class InspectedText:
    """The indices of the elements that `Row.inspect_text` returns. All but `LEVEL` describe only a
    text that is not in the vocabulary."""

    LEVEL = 0
    IS_PLACEHOLDER = 1
    BREAKS_FORMAT = slice(2, 2 + len(FORMAT_LEVELS))
    """For each format level, 1 if the text has a key that is not accepted."""
    TARGET = BREAKS_FORMAT.stop
    """The index of the nearest similar target, or -1."""
    DISTANCE = TARGET + 1
    EDIT = slice(DISTANCE + 1, DISTANCE + 1 + len(EditFeatures._fields))
    WIDTH = EDIT.stop
    MISSING = (-1.0, *[0.0] * (TARGET - 1), -1.0, *[0.0] * (WIDTH - DISTANCE))
    """The elements for a missing cell."""


class Row:
    """The input expressions of one row. An infinite cell counts as missing.

    Args:
        column_count: The number of columns that the method reads.
        allows_missing: If False, the method only receives complete rows.
        category_indices: The indices of the categorical columns.
    """

    def __init__(
        self, column_count: int, allows_missing: bool = False, category_indices: Sequence[int] = ()
    ) -> None:
        raw_values = Expression("cells", width=column_count, value=tuple(category_indices))
        self.is_present = Expression("finite", width=column_count, is_condition=True)
        self.values = where(self.is_present, raw_values, 0.0) if allows_missing else raw_values
        """A time is in seconds since 1970. A missing cell is 0. So is a category, which is read
        with `find_level_index`."""
        self.nullable_values = (
            where(self.is_present, raw_values, MISSING) if allows_missing else raw_values
        )
        """Like `values`, but missing cells stay missing, so that quantiles can skip them."""

    def find_level_index(self, column_index: int, vocabulary: Array) -> Expression:
        """Return the index of a categorical cell in its group's `vocabulary`, or -1 if absent.

        Args:
            column_index: The index of a categorical column.
            vocabulary: Shape (group, level). An entry is a text, its `digest_text`, or None.
        """
        return Expression("level", (to_expression(vocabulary),), value=column_index)

    def find_code_index(self, column_index: int, vocabulary: Array) -> Expression:
        """Like `find_level_index`, for a numeric cell. `vocabulary` lists integers as texts."""
        return Expression("code_level", (to_expression(vocabulary),), value=column_index)

    def inspect_text(
        self, column_index: int, vocabulary: Array, targets: Array, format_keys: Array
    ) -> Expression:
        """Return the elements of `InspectedText` for a categorical cell. SQL cannot compute them.

        Args:
            vocabulary: As in `find_level_index`.
            targets: Shape (group, target): the texts of which the cell may be a typo, or None.
            format_keys: A vocabulary of the accepted keys of `texts.formats`.
        """
        arguments = tuple(map(to_expression, (vocabulary, targets, format_keys)))
        return Expression("inspect", arguments, InspectedText.WIDTH, value=column_index)


def to_expression(operand: Operand) -> Expression:
    """Convert an array to a parameter node, and a number or a boolean to a literal node."""
    if isinstance(operand, Expression):
        return operand
    if isinstance(operand, np.ndarray):
        if not 1 <= operand.ndim <= 3:
            raise ValueError(f"a parameter needs 1 to 3 axes, the group first, not {operand.shape}")
        width = operand.shape[1] if operand.ndim > 1 else None
        return Expression("parameter", (), width, operand.dtype == bool, operand)
    if isinstance(operand, bool | np.bool_):
        return Expression("literal", is_condition=True, value=bool(operand))
    return Expression("literal", value=float(operand))


NUMPY_ONLY = "in numpy"
MISSING = Expression("missing")
"""No value: NULL in SQL and NaN in numpy. It may only be a branch of a final `where`."""


def sqrt(x: Operand) -> Expression:
    return _build_arithmetic("sqrt", x)


def log(x: Operand) -> Expression:
    return _build_arithmetic("log", x)


def exp(x: Operand) -> Expression:
    return _build_arithmetic("exp", x)


def sign(x: Operand) -> Expression:
    return _build_arithmetic("sign", x)


def floor(x: Operand) -> Expression:
    return _build_arithmetic("floor", x)


def maximum(x: Operand, y: Operand) -> Expression:
    return _build_arithmetic("maximum", x, y)


def minimum(x: Operand, y: Operand) -> Expression:
    return _build_arithmetic("minimum", x, y)


def clip(x: Operand, low: Operand, high: Operand) -> Expression:
    return _build_arithmetic("clip", x, low, high)


def overflow_as_infinity(x: Expression) -> Expression:
    """Replace NaN, which an overflow leaves after a step such as inf - inf, by infinity."""
    return _build_arithmetic("overflow", x)


def where(condition: Operand, then: Operand, otherwise: Operand) -> Expression:
    (test,) = _convert_operands("where", (condition,), are_conditions=True)
    is_condition = to_expression(then).is_condition
    branches = _convert_operands("where", (then, otherwise), are_conditions=is_condition)
    return _build_elementwise("where", (test, *branches), is_condition)


def where_rare(condition: Operand, then: Expression, otherwise: Operand) -> Expression:
    """Return `where(...)`, and have numpy compute `then` only for the few rows that select it."""
    choice = where(condition, then, otherwise)
    if choice.args[0].width is not None:
        raise ValueError("where_rare takes one condition for the whole row, not a vector")
    return Expression("rarely", choice.args, choice.width, choice.is_condition)


def stack(*operands: Operand) -> Expression:
    """Concatenate scalars and vectors into one vector."""
    args = _convert_operands(
        "stack", operands, are_conditions=to_expression(operands[0]).is_condition
    )
    width = sum(1 if arg.width is None else arg.width for arg in args)
    return Expression("stack", args, width, args[0].is_condition)


def mark_numpy_only(x: Expression) -> Expression:
    """Return `x`, marked so that numpy, and not SQL, computes everything that depends on it.

    The shapes of the parameters in such an expression may depend on the data.
    """
    return Expression("stack", (x,), x.width, x.is_condition, NUMPY_ONLY)


def find_bin_index(x: Expression, edges: Array) -> Expression:
    """Return, for each element of `x`, the number of its bin edges that are at most that element.

    Args:
        edges: Shape (group, element, edge).
    """
    return _build_table_operation("bin", x, edges)


def look_up_entries(table: Array, index: Expression) -> Expression:
    """Return each element's entry of `table`.

    Args:
        table: Shape (group, element, entry).
        index: The entry of each element. It is clipped to the valid range.
    """
    return _build_table_operation("lookup", index, table)


def define_routine(
    function: Callable[..., Sequence[Expression]], *prototypes: Expression
) -> Callable[..., list[Expression]]:
    """Return a version of `function` whose body is stored once, however often it is called.

    SQL cannot compute a routine, so routines are meant for explanations.

    Args:
        function: Maps argument expressions to result expressions.
        prototypes: One expression for each argument, which gives its width and its type.
    """
    placeholders = [
        Expression("argument", (), prototype.width, prototype.is_condition, index)
        for index, prototype in enumerate(prototypes)
    ]
    results = function(*placeholders)

    def call_routine(*arguments: Expression) -> list[Expression]:
        call = Expression("call", arguments)
        return [
            Expression("result", (call, result), result.width, result.is_condition)
            for result in results
        ]

    return call_routine


def walk_nodes(
    expressions: Iterable[Expression], excluded: Iterable[Expression] = ()
) -> list[Expression]:
    """Return each node once, in post-order. The traversal does not enter `excluded` nodes."""
    visited = set(excluded)
    nodes = []

    def visit_node(node: Expression) -> None:
        if node not in visited:
            visited.add(node)
            for arg in node.args:
                visit_node(arg)
            nodes.append(node)

    for expression in expressions:
        visit_node(expression)
    return nodes


def _build_arithmetic(op: str, *operands: Operand) -> Expression:
    return _build_elementwise(op, _convert_operands(op, operands, are_conditions=False), False)


def _build_comparison(op: str, *operands: Operand) -> Expression:
    return _build_elementwise(op, _convert_operands(op, operands, are_conditions=False), True)


def _build_logical(op: str, *operands: Operand) -> Expression:
    return _build_elementwise(op, _convert_operands(op, operands, are_conditions=True), True)


def _build_reduction(op: str, vector: Expression, are_conditions: bool) -> Expression:
    if not _get_vector_width(vector):
        raise ValueError(f"{op} needs at least one element")
    return Expression(op, _convert_operands(op, (vector,), are_conditions), None, are_conditions)


def _build_table_operation(op: str, x: Expression, table: Array) -> Expression:
    _, width, _ = table.shape
    args = _convert_operands(op, (x, table), are_conditions=False)
    return Expression(op, args, _get_common_width(op, [x.width, width]))


def _build_elementwise(op: str, args: tuple[Expression, ...], is_condition: bool) -> Expression:
    for arg in args:
        if arg.op == "parameter" and arg.value.ndim > 2:
            raise ValueError(f"{op} cannot take a matrix")
    return Expression(op, args, _get_common_width(op, [arg.width for arg in args]), is_condition)


def _convert_operands(
    op: str, operands: Iterable[Operand], are_conditions: bool
) -> tuple[Expression, ...]:
    """Convert `operands` to nodes, and raise TypeError unless all have the required type."""
    args = tuple(map(to_expression, operands))
    for arg in args:
        if arg.is_condition != are_conditions:
            if are_conditions:
                raise TypeError(f"{op} takes conditions, not numbers")
            raise TypeError(f"{op} takes numbers; convert a condition with where(condition, 1, 0)")
    return args


def _get_common_width(op: str, widths: Iterable[int | None]) -> int | None:
    """Return the width that all vectors share, or None if there are only scalars."""
    vector_widths = {width for width in widths if width is not None}
    if len(vector_widths) > 1:
        raise ValueError(f"{op} got vectors of different widths: {sorted(vector_widths)}")
    return vector_widths.pop() if vector_widths else None


def _get_vector_width(expression: Expression) -> int:
    if expression.width is None:
        raise ValueError(f"expected a vector, but {expression.op!r} gives a scalar")
    return expression.width
