"""The expressions that a query evaluates on every row, and their split between SQL and UDFs.

The query is written from the expressions of a dry run, before any fit exists. Each group's fitted
values reach it in two columns: `numbers` has the parameters that the SQL reads, and `program` has
the serialized expressions that the UDFs evaluate.
"""

from collections.abc import Sequence
from functools import cached_property

from duckoutlier.core.explanation import Explanation
from duckoutlier.core.fit_spec import FitSpec
from duckoutlier.core.scoring import ScoringExpressions
from duckoutlier.engines.numpy.cells import ColumnSlot
from duckoutlier.engines.numpy.serialization import serialize_expressions
from duckoutlier.engines.sql.renderer import ExpressionRenderer
from duckoutlier.engines.sql.table import EngineCapabilities, SourceTable
from duckoutlier.explanations.formatting import ReasonFormatter
from duckoutlier.expressions.nodes import NUMPY_ONLY, Expression, walk_nodes
from duckoutlier.expressions.parameters import ParameterLayout
from duckoutlier.expressions.text_operations import TEXT_OPERATIONS
from duckoutlier.numerics import Array

# A matrix product with more terms is faster in BLAS than in SQL, despite the transfer via Arrow.
MAX_SQL_MATRIX_TERMS = 400


class EvaluationStage:
    """Expressions that are evaluated together, and the parts of them that UDFs evaluate.

    Args:
        expressions: The expressions to evaluate on each row.
        capabilities: Those of the engine that runs the query.
        explanation: The expressions for the reasons, which UDFs always evaluate.
        all_in_numpy: Whether UDFs evaluate all `expressions`, even those that SQL could.
    """

    def __init__(
        self,
        expressions: Sequence[Expression],
        capabilities: EngineCapabilities,
        explanation: Explanation | None = None,
        all_in_numpy: bool = False,
    ) -> None:
        self.expressions = expressions
        self.explanation = explanation
        roots = dict.fromkeys(map(_find_shared_vector, expressions))
        self.udf_expressions = [
            root for root in roots if all_in_numpy or _needs_udf(root, capabilities)
        ]
        self.is_delegated = bool(self.udf_expressions)
        """Whether a UDF evaluates one of the expressions entirely, and not just a rare branch."""
        if capabilities.short_circuits_udfs:
            self.udf_expressions += _find_rare_branches(expressions, excluded=self.udf_expressions)

    @classmethod
    def from_scoring(
        cls, scoring: ScoringExpressions, capabilities: EngineCapabilities, all_in_numpy: bool
    ) -> "EvaluationStage":
        expressions = [*scoring.outputs.values(), *scoring.by_level.values()]
        return cls(expressions, capabilities, scoring.explanation, all_in_numpy)

    @cached_property
    def parameters(self) -> ParameterLayout:
        """The layout of the column `numbers`."""
        return ParameterLayout(self.expressions, excluded=self.udf_expressions)

    def serialize_by_group(
        self, spec: FitSpec, slots: Sequence[ColumnSlot], group_count: int
    ) -> list[bytes]:
        """Return each group's value of the column `program`. It is empty if no UDF is needed."""
        reason_expressions: Sequence[Expression] = ()
        formatter = None
        if self.explanation:
            reason_expressions = self.explanation.expressions
            formatter = ReasonFormatter.from_explanation(
                self.explanation, spec.columns, spec.method.allows_missing
            )
        expressions = [*self.udf_expressions, *reason_expressions]
        if not expressions:
            return [b""] * group_count
        return serialize_expressions(
            expressions, group_count, slots, formatter, len(reason_expressions)
        )


class StageRenderer:
    """Renders a stage over a source table, with parameters read from the column `numbers`.

    Args:
        parameter_values: The groups' `numbers` as (group, parameter), if they are already known.
            Branches that no group takes are then omitted.
    """

    def __init__(
        self, stage: EvaluationStage, table: SourceTable, parameter_values: Array | None = None
    ) -> None:
        self.stage = stage
        self._table = table
        self._parameter_values = parameter_values
        self._parameter_projections: dict[str, str] = {}
        self._udf_indices = {
            expression: index for index, expression in enumerate(stage.udf_expressions)
        }
        udf_calls = {
            expression: table.write_udf_call(
                "value" if expression.width is None else "values", index
            )
            for expression, index in self._udf_indices.items()
        }
        self.renderer = ExpressionRenderer(table.cells, stage.expressions, self, udf_calls)

    def add_ragged_column(self, vector: Expression) -> str:
        """Add a list column for a vector whose length varies by group, and return its alias."""
        udf_call = self._table.write_udf_call("ragged", self._udf_indices[vector])
        return self.renderer.add_columns([udf_call])[0]

    def render_parameter(self, node: Expression, index: int) -> str:
        list_index = self.stage.parameters.slices[node].start + index + 1  # SQL lists start at 1
        alias = f"m{list_index}"
        value_sql = f"numbers[{list_index}] > 0" if node.is_condition else f"numbers[{list_index}]"
        self._parameter_projections[alias] = f"{value_sql} AS {alias}"
        return alias

    def get_constant_condition(self, condition: Expression) -> bool | None:
        if self._parameter_values is None:
            return None
        values = self._parameter_values[:, self.stage.parameters.slices[condition]]
        if values.all():
            return True
        return None if values.any() else False

    @property
    def group_columns(self) -> list[str]:
        """The SELECT list of the columns that the SQL rendered so far reads from a group's row."""
        calls_udfs = bool(self.stage.udf_expressions or self.stage.explanation)
        udf_columns = self._table.program_columns if calls_udfs else []
        return [*udf_columns, *self._parameter_projections.values()]


def _find_shared_vector(expression: Expression) -> Expression:
    """Return the stack of scalars that `expression` is an element of, or else `expression`. All
    elements of such a stack share one UDF call."""
    if expression.op != "pick":
        return expression
    (vector,) = expression.args
    has_fixed_width = vector.op == "stack" and all(part.width is None for part in vector.args)
    return vector if has_fixed_width else expression


def _find_rare_branches(
    expressions: Sequence[Expression], excluded: Sequence[Expression] = ()
) -> list[Expression]:
    """Return the outermost branches of `where_rare` nodes, without entering `excluded`."""
    branches = [node.args[1] for node in walk_nodes(expressions, excluded) if node.op == "rarely"]
    outer_nodes = walk_nodes(expressions, [*excluded, *branches])
    return list(dict.fromkeys(node.args[1] for node in outer_nodes if node.op == "rarely"))


def _needs_udf(expression: Expression, capabilities: EngineCapabilities) -> bool:
    """Return whether `expression` is too large for SQL, or has a node that requires numpy."""
    rare_branches = _find_rare_branches([expression]) if capabilities.short_circuits_udfs else []
    matrix_term_count = element_count = 0
    for node in walk_nodes([expression], rare_branches):
        if node.op in TEXT_OPERATIONS or (node.op == "stack" and node.value == NUMPY_ONLY):
            return True
        if node.op == "transform":
            _, row_count, column_count = node.args[1].value.shape
            is_triangular = node.value
            matrix_term_count += row_count * column_count // (2 if is_triangular else 1)
        if node.args:
            element_count += node.width or 1
    return (
        matrix_term_count > MAX_SQL_MATRIX_TERMS
        or matrix_term_count + element_count > capabilities.max_term_count
    )
