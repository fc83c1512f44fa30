"""Rendering of a fit's parameters as the constants of an exported query."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from duckoutlier.engines.sql.quoting import quote_string, write_number
from duckoutlier.expressions.nodes import Expression
from duckoutlier.numerics import Array

ALIAS_PREFIX = "duckoutlier_"
"""The prefix of every internal column of an exported query."""
GROUP_ALIAS = f"{ALIAS_PREFIX}group"
# PostgreSQL allows 1,664 columns. Further parameters become CASE expressions on the group id.
MAX_PARAMETER_COLUMNS = 600


class NumericType(NamedTuple):
    """The SQL type in which an exported query computes."""

    name: str
    write_literal: Callable[[float], str]


def _write_numeric_literal(value: float) -> str:
    if np.isinf(value):
        return "CAST('-Infinity' AS NUMERIC)" if value < 0 else "CAST('Infinity' AS NUMERIC)"
    return write_number(value)  # PostgreSQL parses a finite literal as NUMERIC already.


DOUBLE = NumericType("DOUBLE", write_number)
NUMERIC = NumericType("NUMERIC", _write_numeric_literal)


class ConstantRenderer:
    """Renders the parameters of one batch of groups.

    A parameter that is equal in all groups of the batch becomes a literal. Any other becomes a
    column of the table of groups.

    Args:
        group_ids: The ids of the batch's groups.
        parameter_columns: For each column's alias, its literals by group id. All batches share
            this dict, and new columns are added to it.
    """

    def __init__(
        self,
        group_ids: Array,
        parameter_columns: dict[str, dict[int, str]],
        numeric_type: NumericType,
    ) -> None:
        self._group_ids = group_ids.tolist()
        self._parameter_columns = parameter_columns
        self._numeric_type = numeric_type
        self._aliases_by_content = {
            tuple(literals.items()): alias for alias, literals in parameter_columns.items()
        }

    def render_parameter(self, node: Expression, index: int) -> str:
        values = node.value.reshape(len(node.value), -1)[:, index].tolist()
        if len(set(values)) == 1:
            return _write_constant(node, values[0], self._numeric_type)

        literals = self._write_literals(node, values, DOUBLE)
        content = tuple(literals.items())
        alias = self._aliases_by_content.get(content)
        if alias is None:
            if len(self._parameter_columns) >= MAX_PARAMETER_COLUMNS:
                return self._write_case_on_group(node, values)
            alias = f"{ALIAS_PREFIX}m{len(self._parameter_columns)}"
            self._aliases_by_content[content] = alias
            self._parameter_columns[alias] = literals
        is_number = not node.is_condition and node.value.dtype != object
        return f"CAST({alias} AS {self._numeric_type.name})" if is_number else alias

    def get_constant_condition(self, condition: Expression) -> bool | None:
        if condition.value.all():
            return True
        return None if condition.value.any() else False

    def _write_literals(
        self, node: Expression, values: list[float | str | None], numeric_type: NumericType
    ) -> dict[int, str]:
        return {
            group_id: _write_constant(node, value, numeric_type)
            for group_id, value in zip(self._group_ids, values, strict=True)
        }

    def _write_case_on_group(self, node: Expression, values: list[float | str | None]) -> str:
        literals = self._write_literals(node, values, self._numeric_type)
        branches = " ".join(f"WHEN {group_id} THEN {sql}" for group_id, sql in literals.items())
        return f"CASE {GROUP_ALIAS} {branches} END"


def _write_constant(node: Expression, value: float | str | None, numeric_type: NumericType) -> str:
    if value is None:
        return "CAST(NULL AS VARCHAR)"
    if isinstance(value, str):
        return quote_string(value)
    return (
        write_number(bool(value)) if node.is_condition else numeric_type.write_literal(float(value))
    )
