"""A pass over the rows of a group that stays in the database: its query and its result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from duckoutlier import arrow
from duckoutlier.core import tree_utils
from duckoutlier.core.fit_spec import FitSpec
from duckoutlier.engines.sql.aggregates import PassScan
from duckoutlier.engines.sql.groups import write_is_usable
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.stage import EvaluationStage, StageRenderer
from duckoutlier.engines.sql.table import EngineCapabilities, SourceTable
from duckoutlier.expressions.nodes import Expression
from duckoutlier.numerics import Array


class PassResult(NamedTuple):
    """What a pass's query returns for one group. It may be empty if no row passed the filter."""

    numbers: Sequence[Array] = ()
    texts: Sequence[Sequence[bytes]] = ()

    @classmethod
    def from_arrow(cls, numbers: Any, texts: Any) -> "PassResult":
        """Convert the Arrow scalars of the query's columns `number_lists` and `texts`."""
        number_lists = [arrow.list_scalar_to_numpy(scalar) for scalar in numbers.values or ()]
        return cls(number_lists, texts.as_py() or ())


@dataclass(frozen=True)
class SqlPass:
    write_query: partial[str]
    """A function of `aggregates`, with all arguments bound but the scan."""
    expressions: Sequence[Expression]
    """The expressions that `write_query` renders."""
    is_needed: Array
    """Whether each group needs this pass."""
    decode_result: Callable[[PassResult], Any]
    """Converts the query's result to the pass's output: a structure of arrays for one group."""
    empty_output: Any
    """The output for zero groups."""
    row_filter: Expression | None = None

    @property
    def name(self) -> str:
        """The name in the log, such as "products" for `aggregates.write_products_sql`."""
        return self.write_query.func.__name__.removeprefix("write_").removesuffix("_sql")

    @property
    def all_expressions(self) -> list[Expression]:
        if self.row_filter is None:
            return list(self.expressions)
        return [*self.expressions, self.row_filter]

    def compute_output(self, result: PassResult) -> Any:
        """Return the decoded `result`, or zeros of the right shape if no group needs the pass."""
        if self.is_needed.any():
            return self.decode_result(result)

        def create_zeros(empty: Array) -> Array:
            return np.zeros((len(self.is_needed), *empty.shape[1:]), empty.dtype)

        return tree_utils.map_structures(create_zeros, self.empty_output)

    def create_stage(self, capabilities: EngineCapabilities) -> EvaluationStage:
        return EvaluationStage(self.all_expressions, capabilities)

    def write_sql(
        self,
        builder: QueryBuilder,
        table: SourceTable,
        spec: FitSpec,
        groups_from: str,
        parameter_values: Array | None = None,
    ) -> str:
        """Return the SELECT of this pass.

        Args:
            groups_from: A FROM item with the groups that need the pass, as `PassScan` describes.
            parameter_values: Their parameters as (group, parameter), if already known.
        """
        scan = PassScan(
            builder=builder,
            table=table,
            stage_renderer=StageRenderer(
                self.create_stage(table.capabilities), table, parameter_values
            ),
            groups_from=groups_from,
            is_usable_sql=write_is_usable(table, spec),
            row_filter=self.row_filter,
            allows_missing=spec.method.allows_missing,
        )
        return self.write_query(scan)
