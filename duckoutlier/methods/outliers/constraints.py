"""Sum and product constraints that nearly all rows satisfy, such as total = quantity * price."""

from typing import NamedTuple

import numpy as np

from duckoutlier.expressions.nodes import (
    Expression,
    clip,
    exp,
    log,
    maximum,
    to_expression,
    where,
    where_rare,
)
from duckoutlier.methods.outliers.cycles import wrap_residuals
from duckoutlier.numerics import TINY, Array, any_per_group

# Slightly below the natural logarithm of the largest DOUBLE.
MAX_EXPONENT = 700.0


class Constraints(NamedTuple):
    """A few linear equations, weights @ values = constant.

    In the methods, `x` holds a row's numeric cells, and `is_valid` tells which of them to use.
    """

    weights: Array
    """(group, equation, column). All weights of an unused equation are 0."""
    constant: Array
    """(group, equation)."""
    tolerance: Array
    """(group, equation): the largest absolute residual that is not a violation."""
    is_product: bool
    """Whether the values are the logarithms of the cells' magnitudes, instead of the cells."""
    period: Array | None = None
    """(group, equation): an equation of times of day holds modulo this. It is 0 for the others."""

    @property
    def _term_indicators(self) -> Array:
        """(group, equation, column): 1 where the column is a term of the equation, else 0."""
        return (self.weights != 0).astype(float)

    def _compute_residuals(self, x: Expression, is_valid: Expression) -> Expression:
        """Return each equation's residual, or 0 if the equation does not apply to the row."""
        values = compute_log_magnitude(x) if self.is_product else x
        residuals = values.apply_matrix(self.weights) - self.constant
        residuals = wrap_residuals(residuals, self.period)
        # An equation is skipped if its terms' penalties add up to 2. One invalid term suffices. In
        # a product, so do two zeros, because a zero on both sides satisfies it.
        penalties = where(is_valid, 0.0, 2.0)
        if self.is_product:
            penalties = penalties + where(abs(x) > 0.0, 0.0, 1.0)
        return where(penalties.apply_matrix(self._term_indicators) > 1.5, 0.0, residuals)

    def is_constrained(self, is_valid: Expression) -> Expression:
        """Return whether each cell is a term of an equation whose terms are all valid."""
        invalid_counts = where(is_valid, 0.0, 1.0).apply_matrix(self._term_indicators)
        complete_indicators = where(invalid_counts > 0.0, 0.0, 1.0)
        return complete_indicators.apply_matrix(self._term_indicators.swapaxes(1, 2)) > 0.0

    def compute_violation(self, x: Expression, is_valid: Expression) -> Expression:
        """Return the largest absolute residual, in tolerances."""
        violation = (abs(self._compute_residuals(x, is_valid)) * (1 / self.tolerance)).max()
        return where_rare(any_per_group(self.weights != 0), violation, 0.0)

    def impute_violated(self, x: Expression, is_valid: Expression) -> tuple[Expression, Expression]:
        """Return whether each cell is in a violated equation, and the value that satisfies it."""
        residuals = self._compute_residuals(x, is_valid)
        return self._solve_equations(x, residuals, abs(residuals) > self.tolerance)

    def solve_for_suspects(
        self, x: Expression, is_valid: Expression, is_suspect: Expression
    ) -> tuple[Expression, Expression]:
        """Return whether each cell is in an equation with one suspect and otherwise valid terms,
        and the value that satisfies it."""
        # An invalid term counts as 2, so that its equation cannot add up to exactly 1.
        unknown_counts = where(is_suspect, 1.0, where(is_valid, 0.0, 2.0))
        has_one_unknown = unknown_counts.apply_matrix(self._term_indicators).equals(1.0)
        return self._solve_equations(x, self._compute_residuals(x, is_valid), has_one_unknown)

    def _solve_equations(
        self, x: Expression, residuals: Expression, is_selected: Expression
    ) -> tuple[Expression, Expression]:
        """Solve the selected equations for each cell, with the other cells held fixed.

        Returns:
            Whether each cell is in a selected equation, and its solution. A cell in several
            equations gets the mean of their corrections.
        """
        selected_indicators = where(is_selected, 1.0, 0.0)
        weights = self.weights.swapaxes(1, 2)
        equation_counts = selected_indicators.apply_matrix((weights != 0).astype(float))
        inverse_weights = np.where(weights != 0, 1 / weights, 0)
        corrections = (residuals * selected_indicators).apply_matrix(inverse_weights)
        corrections = corrections / maximum(equation_counts, 1.0)
        if self.is_product:
            solutions = x / exp(clip(corrections, -MAX_EXPONENT, MAX_EXPONENT))
        else:
            solutions = x - corrections
        return equation_counts > 0.0, solutions


def compute_log_magnitude(x: Expression) -> Expression:
    """Return ln|x|, bounded below so that it is finite at 0."""
    return log(maximum(abs(x), TINY))


def compute_max_violation(
    constraint_sets: tuple[Constraints, ...], x: Expression, is_valid: Expression
) -> Expression:
    """Return the row's largest absolute residual in tolerances. Above 1, it is a violation."""
    largest = to_expression(0.0)
    for constraints in constraint_sets:
        largest = maximum(largest, constraints.compute_violation(x, is_valid))
    return largest


def zero_constrained_scores(
    constraint_sets: tuple[Constraints, ...], conditional_scores: Expression, is_valid: Expression
) -> Expression:
    """Set the scores of constrained cells to 0. A constraint checks them exactly, whereas the
    conditional model only approximates it."""
    for constraints in constraint_sets:
        conditional_scores = where(constraints.is_constrained(is_valid), 0.0, conditional_scores)
    return conditional_scores
