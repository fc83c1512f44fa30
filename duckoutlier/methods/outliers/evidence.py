"""The interface that all kinds of evidence share, and how they are merged cell by cell."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckoutlier.core.explanation import MARGINAL, NO_LEVEL, CellKind
from duckoutlier.expressions.nodes import Expression, Operand, stack, to_expression, where


class CellEvidence(NamedTuple):
    """What one check says about some cells of a row.

    Each field after the first is a vector with an element for each of `column_indices`, or a scalar
    that applies to all of them.
    """

    column_indices: tuple[int, ...]
    score: Operand
    """On the scale of the row's score for a suspect cell, and otherwise 0."""
    kind: Operand = float(CellKind.EXTREME)
    """A `CellKind`."""
    expected: Operand = NO_LEVEL
    """A number, or the index of a level in a text column's vocabulary."""
    predictor: Operand = MARGINAL
    """The index of the column that the expected value mainly depends on."""
    is_repairable: Operand = False
    """Whether the evidence is strong, and singles out this cell."""


def merge_evidence(
    evidence: Sequence[CellEvidence], column_count: int, group_count: int
) -> CellEvidence:
    """Return the evidence with the highest score for each of the `column_count` columns. Of equal
    scores, the earliest wins."""
    cells: dict[int, list[Expression]] = {}
    for column_indices, *fields in evidence:
        for element, column_index in enumerate(column_indices):
            candidate = [_get_element(to_expression(field), element) for field in fields]
            if current := cells.get(column_index):
                is_stronger = candidate[0] > current[0]
                pairs = zip(candidate, current, strict=True)
                candidate = [where(is_stronger, new, old) for new, old in pairs]
            cells[column_index] = candidate

    no_evidence = list(CellEvidence((), np.zeros(group_count))[1:])
    rows = [cells.get(index, no_evidence) for index in range(column_count)]
    vectors = (stack(*elements) for elements in zip(*rows, strict=True))
    return CellEvidence(tuple(range(column_count)), *vectors)


def _get_element(field: Expression, element: int) -> Expression:
    return field if field.width is None else field[element]
