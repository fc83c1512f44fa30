"""Evaluates expressions with numpy.

The input has the shape (group, column, row), and a result has the shape (group, element, row).

>>> from duckoutlier.expressions.nodes import Row
>>> distance = abs(Row(2).values - np.array([[1.0, 1.0]])).max()
>>> evaluate_expression(distance, np.array([[[0.0, 5.0], [3.0, 1.0]]]))
array([[[2., 4.]]])
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from duckoutlier.expressions.nodes import Expression, walk_nodes
from duckoutlier.expressions.text_operations import (
    TEXT_OPERATIONS,
    compute_text_operation,
    index_vocabularies,
)
from duckoutlier.numerics import Array

_NUMPY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "greater": np.greater,
    "at_least": np.greater_equal,
    "equals": np.equal,
    "between": lambda x, low, high: (x >= low) & (x <= high),
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "log": np.log,
    "exp": np.exp,
    "sign": np.sign,
    "floor": np.floor,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "overflow": lambda x: np.fmin(x, np.inf),
    "sum": lambda x: np.add.reduce(x, axis=1, keepdims=True),
    "max": lambda x: np.maximum.reduce(x, axis=1, keepdims=True),
    "min": lambda x: np.minimum.reduce(x, axis=1, keepdims=True),
    "all": lambda x: np.logical_and.reduce(x, axis=1, keepdims=True),
    "any": lambda x: np.logical_or.reduce(x, axis=1, keepdims=True),
}

# np.where is fast, thanks to branch prediction, if at most this fraction of a condition is true,
# or at most this fraction is false.
_MAX_PREDICTABLE_FRACTION = 0.05


def evaluate_expression(
    expression: Expression, x: Array, texts: Sequence[str] | Array = ()
) -> Array:
    """Evaluate one expression. `NumpyEvaluator` describes `x` and `texts`."""
    return NumpyEvaluator(x, texts).evaluate(expression)


def count_uses(expressions: Sequence[Expression]) -> dict[Expression, int]:
    """Count how often each node is used, as an argument or as one of the `expressions`."""
    arguments = [arg for node in walk_nodes(expressions) for arg in node.args]
    return dict(Counter([*expressions, *arguments]))


class NumpyEvaluator:
    """Evaluates expressions on one batch of rows, and computes their shared nodes once.

    Args:
        x: Shape (group, column, row). A missing cell is NaN, and a categorical cell is an index
            into `texts`.
        texts: The distinct texts of the batch.
        parameters: Arrays that override the values of parameter nodes.
        use_counts: The result of `count_uses`. If given, a value is freed after its last use.
    """

    def __init__(
        self,
        x: Array,
        texts: Sequence[str] | Array = (),
        parameters: Mapping[Expression, Array] | None = None,
        use_counts: Mapping[Expression, int] | None = None,
    ) -> None:
        self._x = x
        self._texts = texts
        self._parameters = parameters or {}
        self._cache: dict[Expression, Any] = {}
        self._use_counts = use_counts
        self._remaining_uses = dict(use_counts or {})
        self._arguments: Sequence[Array] = ()

    def evaluate(self, node: Expression) -> Array:
        """Return the values of `node`, of shape (group, element, row)."""
        values = self._compute_node(node)
        shape = len(self._x), 1 if node.width is None else node.width, self._x.shape[2]
        return values if np.shape(values) == shape else np.broadcast_to(values, shape)

    def _compute_node(self, node: Expression) -> Any:
        """Return the values of `node` before broadcasting: a constant axis may have length 1."""
        value = self._cache.get(node)
        if value is None:
            function = _NUMPY_FUNCTIONS.get(node.op)
            if function:
                value = function(*map(self._compute_node, node.args))
            elif node.op in TEXT_OPERATIONS:
                value = self._compute_text_operation(node)
            else:
                value = getattr(self, f"_compute_{node.op}")(node)
            self._cache[node] = value
            if self._use_counts:
                for arg in node.args:
                    self._remaining_uses[arg] -= 1
                    if not self._remaining_uses[arg]:
                        self._cache.pop(arg, None)
        return value

    def _compute_cells(self, node: Expression) -> Array:
        if not node.value:
            return self._x
        numbers = self._x.copy()
        numbers[:, list(node.value)] = 0
        return numbers

    def _compute_finite(self, node: Expression) -> Array:
        return np.isfinite(self._x)

    def _compute_complete(self, node: Expression) -> Array:
        # A row is complete if half of its mean is finite. That cannot overflow, and BLAS computes
        # it faster than numpy tests each cell.
        column_count = self._x.shape[1]
        with np.errstate(all="ignore"):
            return np.isfinite(np.full((1, column_count), 0.5 / max(column_count, 1)) @ self._x)

    def _compute_missing(self, node: Expression) -> float:
        return np.nan

    def _compute_literal(self, node: Expression) -> float:
        return node.value

    def _compute_parameter(self, node: Expression) -> Array:
        values = self._parameters.get(node, node.value)
        if values.dtype.kind in "iu":
            values = values.astype(np.float64)  # Integers would wrap around, unlike in SQL.
        return values[(..., *[None] * (3 - values.ndim))]

    def _compute_where(self, node: Expression) -> Array:
        condition, then, otherwise = node.args
        mask = self._compute_node(condition)
        true_count = np.count_nonzero(mask)
        if true_count in (0, np.size(mask)):
            branch = then if true_count else otherwise
            if branch.width == node.width:
                return self._compute_node(branch)
        true_fraction = true_count / np.size(mask)
        is_mixed = _MAX_PREDICTABLE_FRACTION < true_fraction < 1 - _MAX_PREDICTABLE_FRACTION
        select_branch = _select_branchless if is_mixed and not node.is_condition else np.where
        return select_branch(mask, self._compute_node(then), self._compute_node(otherwise))

    def _compute_rarely(self, node: Expression) -> Array:
        condition, then, otherwise = node.args
        mask = self.evaluate(condition)
        max_true_count = np.count_nonzero(mask, axis=2).max(initial=0)
        if not max_true_count or 2 * max_true_count > mask.shape[2]:
            return self._compute_where(node)
        # A group with fewer selected rows is padded with other rows, whose results are discarded.
        row_indices = np.argsort(~mask, axis=2, kind="stable")[..., :max_true_count]
        subset = _RowSubsetEvaluator(self, row_indices).evaluate(then)
        values = np.empty((len(row_indices), node.width or 1, mask.shape[2]), subset.dtype)
        values[...] = self._compute_node(otherwise)
        subset = np.where(_take_rows(mask, row_indices), subset, _take_rows(values, row_indices))
        np.put_along_axis(values, row_indices, subset, axis=2)
        return values

    def _compute_call(self, node: Expression) -> "NumpyEvaluator":
        callee = NumpyEvaluator(self._x, self._texts, self._parameters, self._use_counts)
        callee._arguments = [self.evaluate(arg) for arg in node.args]
        return callee

    def _compute_argument(self, node: Expression) -> Array:
        return self._arguments[node.value]

    def _compute_result(self, node: Expression) -> Array:
        call, body = node.args
        return self._compute_node(call)._compute_node(body)

    def _compute_stack(self, node: Expression) -> Array:
        return np.concatenate([self.evaluate(arg) for arg in node.args], axis=1)

    def _compute_pick(self, node: Expression) -> Array:
        vector, indices = self._compute_node(node.args[0]), node.value
        if indices and indices == tuple(range(indices[0], indices[-1] + 1)):
            return vector[:, indices[0] : indices[-1] + 1]
        return vector[:, list(indices)]

    def _compute_take(self, node: Expression) -> Array:
        vector, indices = map(self._compute_node, node.args)
        indices = np.clip(indices[..., 0].astype(np.intp), 0, vector.shape[1] - 1)
        return vector[np.arange(len(vector))[:, None], indices]

    def _compute_transform(self, node: Expression) -> Array:
        vector, matrix = map(self._compute_node, node.args)
        return matrix @ vector

    def _compute_dot(self, node: Expression) -> Array:
        left, right = map(self._compute_node, node.args)
        if right.shape[2] == 1:
            return right.swapaxes(1, 2) @ left
        return np.einsum("gpn,gpn->gn", left, right)[:, None]

    def _compute_bin(self, node: Expression) -> Array:
        x, edges = self.evaluate(node.args[0]), self._compute_node(node.args[1])
        is_reached = (x[:, :, None] >= edges[..., None]).view(np.uint8)
        count_dtype = np.min_scalar_type(edges.shape[2])
        return np.add.reduce(is_reached, axis=2, dtype=count_dtype).astype(np.float64)

    def _compute_lookup(self, node: Expression) -> Array:
        index, table = self.evaluate(node.args[0]).astype(np.intp), self._compute_node(node.args[1])
        group_count, width, entry_count = table.shape
        if group_count == 1 and index.shape[1] == 1:
            return table[0].take(index[0, 0], axis=1, mode="clip")[None]
        np.minimum(np.maximum(index, 0, out=index), entry_count - 1, out=index)
        offsets = np.arange(0, table.size, entry_count).reshape(group_count, width, 1)
        return table.take(index + offsets)

    def _compute_text_operation(self, node: Expression) -> Array:
        group_count, _, row_count = self._x.shape
        vocabularies = [index_vocabularies(self._compute_node(arg)[..., 0]) for arg in node.args]
        cells, row_counts = self._x[:, node.value].ravel(), np.full(group_count, row_count)
        values = compute_text_operation(node, vocabularies, cells, row_counts, self._texts)
        return values.reshape(node.width or 1, group_count, row_count).swapaxes(0, 1)


class _RowSubsetEvaluator(NumpyEvaluator):
    """Evaluates a subset of the rows of `parent`, and reuses the values that it has cached."""

    def __init__(self, parent: NumpyEvaluator, row_indices: Array) -> None:
        x = _take_rows(parent._x, row_indices)
        super().__init__(x, parent._texts, parent._parameters, parent._use_counts)
        self._parent = parent
        self._row_indices = row_indices
        self._arguments = [_take_rows(argument, row_indices) for argument in parent._arguments]

    def _compute_node(self, node: Expression) -> Any:
        if (
            node.args
            and node not in self._cache
            and node in self._parent._cache
            and node.op != "call"
        ):
            self._cache[node] = _take_rows(self._parent.evaluate(node), self._row_indices)
        return super()._compute_node(node)


def _select_branchless(condition: Array, then: Any, otherwise: Any) -> Array:
    """Compute np.where by bit operations, three times as fast for an unpredictable condition."""
    then_bits = np.asarray(then, np.float64).view(np.int64)
    otherwise_bits = np.asarray(otherwise, np.float64).view(np.int64)
    selected_bits = (then_bits ^ otherwise_bits) * condition
    selected_bits ^= otherwise_bits
    return selected_bits.view(np.float64)


def _take_rows(values: Array, row_indices: Array) -> Array:
    """Select `row_indices`, of shape (group, 1, row), along the last axis of `values`."""
    if len(values) == 1:
        return values.take(row_indices[0, 0], axis=2)
    return np.take_along_axis(values, row_indices, axis=2)
