"""The dry run of a fit: running it on zero groups, to learn its passes and its result's shape.

The out-of-core engine lists its queries in a dry run too, and shares the empty outputs below.
"""

from collections.abc import Callable, Sequence

import numpy as np

from duckoutlier.core.factors import Factor
from duckoutlier.core.fit_context import (
    Aggregate,
    CrossProducts,
    Estimate,
    FitContext,
    FitSetup,
    Sample,
)
from duckoutlier.expressions.nodes import Expression
from duckoutlier.numerics import Array


def create_empty_aggregates(expressions: Sequence[Expression]) -> tuple[Array, ...]:
    """Return an array of shape (0, element) for each expression."""
    return tuple(np.zeros((0, expression.width or 1)) for expression in expressions)


def create_empty_cross_products(values: Expression) -> CrossProducts:
    """Return the cross products of `values` for zero groups."""
    element_count = values.width or 1
    return CrossProducts(
        np.zeros(0), np.zeros((0, element_count)), np.zeros((0, element_count, element_count))
    )


class DryRunContext(FitContext):
    """A context with zero groups, whose passes read no data and return empty arrays."""

    def __init__(self, setup: FitSetup) -> None:
        super().__init__(setup, np.zeros(0))

    def _compute_quantiles(
        self, values: Expression, probabilities: Sequence[float], group_mask: Array
    ) -> Array:
        return np.zeros((0, len(probabilities), values.width or 1))

    def _compute_aggregates(
        self,
        aggregates: Sequence[Aggregate],
        expressions: Sequence[Expression],
        row_filter: Expression | None,
        group_mask: Array,
    ) -> Sequence[Array]:
        return create_empty_aggregates(expressions)

    def _compute_cross_products(
        self,
        values: Expression,
        weights: Expression | None,
        row_filter: Expression | None,
        group_mask: Array,
    ) -> CrossProducts:
        return create_empty_cross_products(values)

    def _collect_factor(self, column_index: int) -> Factor:
        return Factor.create_empty(self.columns[column_index], column_index)

    def _estimate_from_sample(
        self,
        sample_size: int,
        estimator: Callable[[Sample], Estimate],
        empty_estimate: Estimate,
        covered_factors: Sequence[Factor] | None,
    ) -> Estimate:
        return empty_estimate
