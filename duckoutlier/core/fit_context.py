"""The interface through which a method's `fit` reads its rows. Each engine implements it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple, TypeVar

import numpy as np

from duckoutlier.core.columns import Column, find_category_indices
from duckoutlier.core.factors import Factor, check_factor_limits, find_factor_indices
from duckoutlier.errors import MethodError
from duckoutlier.expressions.evaluator import evaluate_expression
from duckoutlier.expressions.nodes import Expression, Row, where
from duckoutlier.expressions.parameters import ExpressionTemplate, check_group_axis
from duckoutlier.numerics import Array

Estimate = TypeVar("Estimate")


class Aggregate(Enum):
    """An aggregate function: its SQL name, its numpy ufunc, and its identity element."""

    SUM = "sum", np.add, 0.0
    MAX = "max", np.maximum, -np.inf
    MIN = "min", np.minimum, np.inf

    def __init__(self, sql_name: str, ufunc: np.ufunc, identity: float) -> None:
        self.sql_name = sql_name
        self.ufunc = ufunc
        self.identity = identity


class CrossProducts(NamedTuple):
    """The (weighted) sufficient statistics of a mean and a covariance matrix."""

    row_counts: Array
    """Shape (group,)."""
    sums: Array
    """Shape (group, element)."""
    products: Array
    """Shape (group, element, element)."""


class Sample(NamedTuple):
    """A sample of each group's rows. They are shuffled, so any prefix is a sample too."""

    values: Array
    """Shape (group, column, row). A missing cell is NaN, as is the padding of a smaller group."""
    sample_sizes: Array
    """The number of sampled rows in each group."""
    row_counts: Array
    """The number of rows in each whole group."""
    columns: Sequence[Column]
    levels: Sequence[Array]
    """The sorted texts of each categorical column. `values` holds indices into them."""

    @property
    def row_mask(self) -> Array:
        """Shape (group, row): True for a sampled row, and False for padding."""
        return np.arange(self.values.shape[2]) < self.sample_sizes[:, None]

    @property
    def rounding_errors(self) -> Array:
        return np.array([column.rounding_error for column in self.columns])

    def evaluate(self, expression: Expression) -> Array:
        """Return the values of `expression`, of shape (group, element, row). The padding is 0."""
        x = np.nan_to_num(self.values)
        texts = sorted(set().union(*self.levels))
        for j in find_category_indices(self.columns):
            text_indices = np.searchsorted(np.array(texts, object), self.levels[j])
            x[:, j] = np.append(text_indices, 0)[x[:, j].astype(np.intp)]
        return np.where(self.row_mask[:, None], evaluate_expression(expression, x, texts), 0.0)


class FitSetup(NamedTuple):
    """What is known about a fit before any row is read."""

    columns: Sequence[Column]
    allows_missing: bool
    passes: Sequence[Any] | None
    """The passes that the method requested in the dry run, or None during the dry run. Each is
    (kind, details, the template of its expressions)."""


class AllGroupsRejectedError(Exception):
    """Ends a fit whose remaining passes would be wasted. The context has the error messages."""


class FitContext(ABC):
    """Runs passes over the usable rows of some groups. The first axis of a result is the group.

    The query is generated before any row is read, so a method must request the same passes
    whatever the data are. A pass takes a `group_mask` of the groups that need it. The results of
    the other groups, and of rejected groups, are undefined.

    Args:
        setup: The columns, and the passes of the dry run.
        row_counts: The number of usable rows in each group.
    """

    def __init__(self, setup: FitSetup, row_counts: Array) -> None:
        self.setup = setup
        self.columns = setup.columns
        self.column_count = len(setup.columns)
        self.row = Row(self.column_count, setup.allows_missing, find_category_indices(self.columns))
        self.x = self.row.values
        self.rounding_errors = np.array([column.rounding_error for column in self.columns])
        self.row_counts = row_counts
        self.has_factors = bool(find_factor_indices(self.columns))
        self.error_messages = np.full(len(row_counts), None, dtype=object)
        self.is_accepted = np.ones(len(row_counts), dtype=bool)
        self.requested_passes: list[Any] = []

    def require_condition(self, condition: Array, format_error: Callable[[int], str]) -> None:
        """Reject the groups for which `condition` is False. A group keeps its first error message.

        Args:
            condition: Shape (group,).
            format_error: Returns the error message for a group's index.
        """
        for group_index in np.flatnonzero(self.is_accepted & ~condition):
            self.error_messages[group_index] = format_error(int(group_index))
        self.is_accepted = self.is_accepted & condition

    def require_in_range(self, condition: Array) -> None:
        """Reject the groups for which `condition` is False because their arithmetic overflowed."""
        self.require_condition(
            condition,
            lambda _: "the values are too large to fit; replace placeholders like 1e308 by NULL",
        )

    def compute_quantiles(
        self, values: Expression, probabilities: Sequence[float], group_mask: Array | None = None
    ) -> Array:
        """Return the exact quantiles of `values`, of shape (group, probability, element).

        Missing values are skipped. The result is NaN where all values are missing.
        """
        self._record_pass("quantiles", tuple(probabilities), values)
        return self._compute_quantiles(values, probabilities, self._get_active_groups(group_mask))

    def compute_aggregates(
        self,
        *requests: tuple[Aggregate, Expression],
        row_filter: Expression | None = None,
        group_mask: Array | None = None,
    ) -> Sequence[Array]:
        """Return an array of shape (group, element) for each of the `requests`, in one pass.

        Args:
            requests: Pairs of an aggregate and its argument. The sum of a condition counts the rows
                that meet it.
            row_filter: The condition for a row to be included. By default, all rows are.
            group_mask: The groups that need the pass. By default, all do.
        """
        aggregates = [aggregate for aggregate, _ in requests]
        if not all(isinstance(aggregate, Aggregate) for aggregate in aggregates):
            raise MethodError(f"a total is one of {list(Aggregate.__members__)}, not {aggregates}")
        expressions = [
            where(argument, 1.0, 0.0) if argument.is_condition else argument
            for _, argument in requests
        ]
        self._record_pass("totals", aggregates, *expressions, row_filter)
        return self._compute_aggregates(
            aggregates, expressions, row_filter, self._get_active_groups(group_mask)
        )

    def compute_cross_products(
        self,
        values: Expression,
        row_filter: Expression | None = None,
        group_mask: Array | None = None,
        weights: Expression | None = None,
    ) -> CrossProducts:
        """Return the row count, the sums and the sums of all pairwise products of `values`.

        Args:
            values: A vector. Only in this pass may its width depend on the levels of factors.
            row_filter: The condition for a row to be included. By default, all rows are.
            group_mask: The groups that need the pass. By default, all do.
            weights: The weight of a row. By default, it is 1.
        """
        self._record_pass("products", weights is None, values, row_filter, weights)
        return self._compute_cross_products(
            values, weights, row_filter, self._get_active_groups(group_mask)
        )

    def collect_factors(self) -> tuple[Factor, ...]:
        """Return the levels of each factor column, and reject the groups that have too many."""
        factors: list[Factor] = []
        for j in find_factor_indices(self.columns):
            self._record_pass("levels", j)
            factors.append(self._collect_factor(j))
            for is_within_limit, message in check_factor_limits(self.columns[j], factors):
                self.require_condition(is_within_limit, lambda _: message)  # noqa: B023
        if len(self.row_counts) and not self.is_accepted.any():
            raise AllGroupsRejectedError
        return tuple(factors)

    def estimate_from_sample(
        self,
        size: int,
        estimator: Callable[[Sample], Estimate],
        empty_estimate: Estimate,
        covered_factors: Sequence[Factor] | None = None,
    ) -> Estimate:
        """Sample each group, and return the result of `estimator` on the sample.

        The sample depends neither on the rows' order, nor on the columns' units, nor on the engine.

        Args:
            size: The approximate number of rows to sample. A smaller group is used whole.
            estimator: Returns a structure of arrays (see `tree_utils`).
            empty_estimate: That structure for zero groups, which the dry run returns.
            covered_factors: If given, the sample has enough rows of each level of these factors,
                and of the few rows that differ in an otherwise constant predictor.
        """
        self._record_pass("estimate", size)
        return self._estimate_from_sample(size, estimator, empty_estimate, covered_factors)

    def try_skip_pass(self, group_mask: Array) -> bool:
        """Skip the next pass if no group in `group_mask` needs it, and return whether it did.

        A skipped pass counts as requested, so an iterative method need not build its expressions.
        """
        if self.setup.passes is None or not len(self.row_counts):
            return False
        if self._get_active_groups(group_mask).any():
            return False
        self.requested_passes.append(self.setup.passes[len(self.requested_passes)])
        self._record_skipped_pass()
        return True

    def _record_skipped_pass(self) -> None:
        """Do nothing. An engine whose query has a subquery for each pass overrides this."""
        return

    def check_all_passes_requested(self) -> None:
        """Raise MethodError if the fit requested fewer passes than its dry run."""
        if self.setup.passes is not None and len(self.requested_passes) != len(self.setup.passes):
            raise _create_pass_mismatch_error("leaves out a pass")

    def _record_pass(self, kind: str, details: Any, *operands: Expression | None) -> None:
        """Record a requested pass, and raise MethodError if it differs from the dry run's."""
        expressions = [operand for operand in operands if operand is not None]
        check_group_axis(expressions, len(self.row_counts))
        # With factors, the widths depend on the levels, so the template may differ from the dry
        # run's. That is harmless, since numpy then computes the expressions.
        template = None if self.has_factors else ExpressionTemplate.from_expressions(expressions)
        index = len(self.requested_passes)
        self.requested_passes.append((kind, details, template))
        expected_passes = self.setup.passes
        if (
            expected_passes is not None
            and self.requested_passes[index:] != expected_passes[index : index + 1]
        ):
            raise _create_pass_mismatch_error(f"asks for other {kind} as pass {index + 1}")

    def _get_active_groups(self, group_mask: Array | None) -> Array:
        return self.is_accepted if group_mask is None else self.is_accepted & group_mask

    @abstractmethod
    def _compute_quantiles(
        self, values: Expression, probabilities: Sequence[float], group_mask: Array, /
    ) -> Array: ...

    @abstractmethod
    def _compute_aggregates(
        self,
        aggregates: Sequence[Aggregate],
        expressions: Sequence[Expression],
        row_filter: Expression | None,
        group_mask: Array,
        /,
    ) -> Sequence[Array]: ...

    @abstractmethod
    def _compute_cross_products(
        self,
        values: Expression,
        weights: Expression | None,
        row_filter: Expression | None,
        group_mask: Array,
        /,
    ) -> CrossProducts: ...

    @abstractmethod
    def _collect_factor(self, column_index: int, /) -> Factor:
        """Return a column's levels. A group with more than `MAX_LEVEL_COUNT` gets none."""

    @abstractmethod
    def _estimate_from_sample(
        self,
        size: int,
        estimator: Callable[[Sample], Estimate],
        empty_estimate: Estimate,
        covered_factors: Sequence[Factor] | None,
        /,
    ) -> Estimate: ...


def _create_pass_mismatch_error(mismatch: str) -> MethodError:
    return MethodError(
        f"fit {mismatch} on these rows, unlike in the dry run. Request every pass whatever the "
        "data are, and select the groups that need it with `group_mask`"
    )
