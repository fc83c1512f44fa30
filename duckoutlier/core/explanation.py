"""How a method explains a flagged row. Reasons, cell lists and repairs are derived from this."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from duckoutlier.expressions.nodes import Expression, Operand, stack, to_expression, where
from duckoutlier.numerics import Array

# A bound on a sum's rounding error, relative to the total magnitude of its terms. It allows for a
# few hundred roundings, including those in the slopes.
CANCELLATION_ERROR = 1e-13
# The score of a cell that violates a fence, a constraint, a spelling or its column's format.
# It exceeds every cutoff.
RULE_VIOLATION_SCORE = 20.0

# Special values of `Explanation.predictor`:
MARGINAL = -1.0
"""The expected value is based on the cell's own column only."""
CONDITIONAL = -2.0
"""The expected value is based on the rest of the row."""

NO_LEVEL = -1.0
"""The expected value of a text cell that has none."""

# Special values of `Annotation.subject`:
INTERCEPT_TERM = -1.0
"""The column index that stands for the intercept."""
OBSERVED_LEVEL = -1.0
"""The level index that stands for the level in the row itself."""


class CellKind(IntEnum):
    """What is wrong with a suspect cell. `outlier_kind` has these names in lower case."""

    EXTREME = 0
    CONDITIONAL = 1
    PLACEHOLDER = 2
    INVALID = 3
    TYPO = 4
    FORMAT = 5
    DEPENDENCY = 6
    ORDER = 7
    CONSTRAINT = 8


class CellDiagnosis(NamedTuple):
    """The further findings of a method that tests each cell, and does not only rank them."""

    kinds: Expression
    """Each cell's `CellKind`."""
    is_repairable: Expression
    """For each cell, whether the evidence is strong and singles it out."""
    score_offset: Expression
    """A scalar. A suspect cell's score is its attribution plus this correction for the number of
    cells that were tested."""

    @property
    def expression(self) -> Expression:
        return stack(self.kinds, where(self.is_repairable, 1.0, 0.0), self.score_offset)


class Annotation(NamedTuple):
    """A text that is added to the reason of each row that meets `condition`."""

    condition: Expression
    text: str
    subject: Expression | None = None
    """The regression term that replaces {} in `text`, as (column index, level index). The level
    index refers to a factor's vocabulary, and is ignored for other columns."""

    @property
    def expression(self) -> Expression:
        """The condition, followed by the subject if there is one."""
        if self.subject is None:
            return self.condition
        return stack(where(self.condition, 1.0, 0.0), self.subject)


class Explanation(NamedTuple):
    """Expressions for each cell's contribution to the row's score, and for its expected value."""

    attribution: Expression
    """A vector with an element for each column. The reason names the cells with the largest."""
    expected: Expression
    """For a categorical column, an index into its vocabulary, or -1 if there is none."""
    predictor: Expression = to_expression(MARGINAL)
    """The basis of each expected value: `MARGINAL`, `CONDITIONAL`, or the main predictor's column
    index. A scalar applies to all cells."""
    annotations: Sequence[Annotation] = ()
    overrides: Sequence[Annotation] = ()
    """Annotations that replace the whole reason of the rows that meet their condition."""
    vocabularies: Mapping[int, Array] = {}
    """The levels, of shape (group, level), by the index of a categorical column or a factor."""
    diagnosis: CellDiagnosis | None = None
    """With one, a positive attribution flags its cell. Otherwise it only ranks the cells."""

    def pad_to_columns(self, column_count: int) -> "Explanation":
        """Pad each vector to `column_count` elements.

        The padded columns, such as the response in `leverage`, are never named as suspects.
        """
        width = self.attribution.width or 1
        predictors = [self.predictor] * (width if self.predictor.width is None else 1)
        widths = {width, stack(self.expected).width, stack(*predictors).width}
        if widths != {width} or width > column_count:
            raise ValueError(
                f"an explanation of {column_count} columns has vectors of widths {widths}"
            )
        padding_count = column_count - width
        return self._replace(
            attribution=stack(self.attribution, *[-np.inf] * padding_count),
            expected=stack(self.expected, *[0.0] * padding_count),
            predictor=stack(*predictors, *[MARGINAL] * padding_count),
        )

    @property
    def expressions(self) -> list[Expression]:
        """All expressions, in the order in which `ReasonFormatter` reads their values."""
        vocabularies = map(to_expression, self.vocabularies.values())
        return [
            stack(self.attribution, self.expected, self.predictor),
            *([self.diagnosis.expression] if self.diagnosis else []),
            *vocabularies,
            *(annotation.expression for annotation in (*self.annotations, *self.overrides)),
        ]


def mark_conditional(condition: Operand) -> Expression:
    """Return `CONDITIONAL` where `condition` holds, and `MARGINAL` elsewhere."""
    return where(condition, CONDITIONAL, MARGINAL)


def zero_if_cancelled(expected: Expression, term_size: Operand) -> Expression:
    """Return `expected`, or 0 where it is only the rounding error of a sum.

    Args:
        expected: The value of the sum.
        term_size: The sum of the absolute values of its terms.
    """
    return where(abs(expected) < to_expression(term_size) * CANCELLATION_ERROR, 0.0, expected)


def predict_cells(offsets: Expression, slopes: Array, center: Array) -> Expression:
    """Return `slopes @ offsets + center` as expected values.

    Subtracting each cell's residual from the cell would give the same prediction, but a huge cell
    would cancel all of its significant digits.

    Args:
        offsets: The row's cells minus their center.
        slopes: Shape (group, predicted cell, column). A cell's slope on itself is 0.
        center: Shape (group, predicted cell).
    """
    term_size = abs(offsets).apply_matrix(np.abs(slopes)) + np.abs(center)
    return zero_if_cancelled(offsets.apply_matrix(slopes) + center, term_size)
