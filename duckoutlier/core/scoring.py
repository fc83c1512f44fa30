"""Builds the scoring expressions of a fit. Every engine, export and reason starts from them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from duckoutlier.core.columns import Column, find_category_indices
from duckoutlier.core.explanation import Explanation
from duckoutlier.core.method import Fit, Method, RowStatistics
from duckoutlier.expressions.nodes import (
    MISSING,
    Expression,
    Row,
    overflow_as_infinity,
    stack,
    where,
)

SCORE_OUTPUT = "score"


class ScoringExpressions(NamedTuple):
    outputs: Mapping[str, Expression]
    """A detector's `SCORE_OUTPUT`, or the statistics by name. They are NULL for an unscored row."""
    explanation: Explanation | None
    by_level: Mapping[int, Expression] = {}
    """See `RowStatistics.by_level`."""

    @property
    def expressions(self) -> list[Expression]:
        return [*self.outputs.values(), *(self.explanation.expressions if self.explanation else [])]


def build_usable_row_condition(column_count: int, allows_missing: bool) -> Expression:
    """Return the condition that a row has enough finite cells to take part in the fit."""
    if allows_missing:
        return Row(column_count).is_present.any()
    return Expression("complete", is_condition=True)


def build_scoring_expressions(
    method: Method, fit: Fit, columns: Sequence[Column]
) -> ScoringExpressions:
    """Return the method's expressions, extended by the rule for missing and infinite cells.

    A row that lacks cells that the method needs has no score. Any other row with an infinite cell
    scores infinity.
    """
    column_count = len(columns)
    row = Row(column_count, method.allows_missing, find_category_indices(columns))
    is_usable = build_usable_row_condition(column_count, method.allows_missing)
    with np.errstate(all="ignore"):
        result = method.score_row(row, fit)
    if isinstance(result, RowStatistics):
        outputs = {name: where(is_usable, value, MISSING) for name, value in result.columns.items()}
        # The scalars are elements of one vector, so that one UDF call can compute all of them.
        scalar_names = [name for name, value in outputs.items() if value.width is None]
        scalars = stack(*(outputs[name] for name in scalar_names)) if scalar_names else MISSING
        outputs |= {name: scalars[index] for index, name in enumerate(scalar_names)}
        by_level = {j: where(is_usable, value, MISSING) for j, value in result.by_level.items()}
        return ScoringExpressions(outputs, None, by_level)
    if result.score.width is not None:
        raise ValueError(f"a score must be a scalar, not a vector of width {result.score.width}")

    score = overflow_as_infinity(result.score)
    for undefined_case in result.undefined_cases:
        score = where(undefined_case.condition, MISSING, score)
    # A missing cell makes a comparison NULL or false, and `where` treats both as false.
    magnitudes = abs(Row(column_count, category_indices=find_category_indices(columns)).values)
    if method.allows_missing:
        score = where(magnitudes.equals(np.inf).any(), np.inf, where(is_usable, score, MISSING))
    else:
        score = where(is_usable, score, where(magnitudes.sum().equals(np.inf), np.inf, MISSING))
    explanation = result.explanation.pad_to_columns(column_count)
    return ScoringExpressions(
        {SCORE_OUTPUT: score}, explanation._replace(overrides=result.undefined_cases)
    )
