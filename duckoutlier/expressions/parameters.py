"""Splits expressions into a template, which all groups share, and the parameters of each group."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from duckoutlier.expressions.nodes import Expression, walk_nodes
from duckoutlier.numerics import Array


class TemplateNode(NamedTuple):
    """A node of an expression, without the values of its parameters."""

    op: str
    args: tuple[int, ...]
    """A leaf argument is an absolute index, and any other a negative offset from this node. A
    repeated subexpression then has identical nodes, so the serialized template compresses well."""
    width: int | None
    is_condition: bool
    value: Any
    """For a parameter: its shape in one group, and whether it holds texts."""


class ExpressionTemplate(NamedTuple):
    """The structure of some expressions, which can be compared and serialized."""

    nodes: tuple[TemplateNode, ...]
    """The nodes in post-order."""
    result_indices: tuple[int, ...]
    """The index of each expression's root node."""

    @classmethod
    def from_expressions(cls, expressions: Sequence[Expression]) -> "ExpressionTemplate":
        node_indices: dict[Expression, int] = {}
        template_nodes: list[TemplateNode] = []
        for index, node in enumerate(walk_nodes(expressions)):
            value = node.value
            if node.op == "parameter":
                value = value.shape[1:], value.dtype == object
            args = tuple(
                node_indices[arg] - index if arg.args else node_indices[arg] for arg in node.args
            )
            node_indices[node] = index
            template_nodes.append(TemplateNode(node.op, args, node.width, node.is_condition, value))
        return cls(tuple(template_nodes), tuple(node_indices[root] for root in expressions))

    def to_expressions(self) -> list[Expression]:
        """Rebuild the expressions. Their parameter arrays have zero groups."""
        nodes: list[Expression] = []
        for op, args, width, is_condition, value in self.nodes:
            if op == "parameter":
                shape, holds_texts = value
                numeric_dtype = bool if is_condition else float
                value = np.empty((0, *shape), object if holds_texts else numeric_dtype)
            elif op == "pick":
                value = tuple(value)  # JSON turns the tuple into a list.
            nodes.append(Expression(op, tuple(nodes[i] for i in args), width, is_condition, value))
        return [nodes[i] for i in self.result_indices]


class ParameterLayout:
    """The layout of all numeric parameters in one flat vector for each group.

    The layout depends only on the template. SQL that was generated from the empty fit can
    therefore read the packed parameters of the real fit.

    Args:
        expressions: The expressions whose parameters are laid out.
        excluded: Nodes whose subexpressions are not searched for parameters.
    """

    def __init__(
        self, expressions: Iterable[Expression], excluded: Iterable[Expression] = ()
    ) -> None:
        self.slices: dict[Expression, slice] = {}
        self.vocabularies: list[Expression] = []
        """The parameters that hold texts. They are not packed."""
        self.size = 0
        for node in walk_nodes(expressions, excluded):
            if node.op == "parameter" and node.value.dtype == object:
                self.vocabularies.append(node)
            elif node.op == "parameter":
                start = self.size
                self.size += math.prod(node.value.shape[1:])
                self.slices[node] = slice(start, self.size)

    def pack(self, group_count: int) -> Array:
        """Return the values of the numeric parameters, of shape (group_count, size)."""
        packed = np.empty((group_count, self.size))
        for node, span in self.slices.items():
            packed[:, span] = node.value.reshape(group_count, span.stop - span.start)
        return packed

    def unpack(self, packed: Array) -> dict[Expression, Array]:
        """Invert `pack`: return the array of each numeric parameter."""
        values = {}
        for node, span in self.slices.items():
            array = packed[:, span].reshape(len(packed), *node.value.shape[1:])
            values[node] = array != 0 if node.is_condition else array
        return values


def merge_common_subexpressions(expressions: Sequence[Expression]) -> list[Expression]:
    """Return equivalent expressions in which equal subexpressions share one node.

    Parameters are compared by value, so the result is valid only for the groups that they hold.
    """
    nodes_by_key: dict[Any, Expression] = {}
    replacements: dict[Expression, Expression] = {}
    array_keys: dict[int, Any] = {}
    for node in walk_nodes(expressions):
        args = tuple(replacements[arg] for arg in node.args)
        value = node.value
        if node.op == "parameter":
            if id(value) not in array_keys:
                data = repr(value.tolist()) if value.dtype == object else value.tobytes()
                array_keys[id(value)] = value.shape, value.dtype, data
            value = array_keys[id(value)]
        key = node.op, tuple(map(id, args)), node.width, node.is_condition, value
        if key not in nodes_by_key:
            nodes_by_key[key] = Expression(node.op, args, node.width, node.is_condition, node.value)
        replacements[node] = nodes_by_key[key]
    return [replacements[expression] for expression in expressions]


def check_group_axis(expressions: Iterable[Expression], group_count: int) -> None:
    """Raise ValueError unless the first axis of every parameter has the length `group_count`."""
    for node in walk_nodes(expressions):
        if node.op == "parameter" and len(node.value) != group_count:
            raise ValueError(
                f"an expression has a parameter of shape {node.value.shape}, but its first axis "
                f"must have the length {group_count}, the number of groups"
            )
