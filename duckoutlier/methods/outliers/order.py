"""Order between two columns: a start is not after its end, and a minimum not above its maximum."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckoutlier.core.explanation import CellKind
from duckoutlier.core.fit_context import Sample
from duckoutlier.expressions.nodes import (
    Expression,
    Operand,
    Row,
    maximum,
    stack,
    to_expression,
    where,
)
from duckoutlier.methods.outliers.arrays import SortedValues, count_true
from duckoutlier.methods.outliers.evidence import CellEvidence
from duckoutlier.methods.outliers.roles import Role
from duckoutlier.numerics import Array

# All pairs of this many columns are screened, on this many rows.
MAX_COLUMN_COUNT = 60
SCREENING_ROW_COUNT = 400
MIN_ROW_COUNT = 30
# An order that a larger fraction of the rows violates is only a tendency.
MAX_VIOLATION_FRACTION = 0.03
# The same limit for two columns whose roles and names suggest no order.
MAX_UNEXPECTED_VIOLATION_FRACTION = 0.005
# Cells from two different rows must violate the order this often, and this many times as often as
# the cells of one row. Otherwise the order only says that one column has larger values.
MIN_CHANCE_VIOLATION_FRACTION = 0.1
MIN_CHANCE_RATIO = 8.0
# A rule has a sharp boundary, whereas a tendency thins out towards it. Mirrored at the boundary,
# the violations must cover this many times as many rows.
MIN_MIRROR_RATIO = 100.0
# And the band that holds the smallest 5% of the differences must not be much emptier than the next
# band of its width. A normal distribution fails this unless it reaches below zero.
BOUNDARY_FRACTION = 0.05
MAX_NEXT_BAND_FRACTION = 0.2
# The log10 odds of a violation.
ORDER_LOG_ODDS = 2.0

_LOWER_WORDS = re.compile(r"min(imum)?|low(er|est)?|start|begin|first|from")
_UPPER_WORDS = re.compile(r"max(imum)?|high(er|est)?|upper|end|stop|last|to")


class OrderRule(NamedTuple):
    """The cell at `lower_index` is at most the cell at `upper_index`."""

    lower_index: int
    upper_index: int
    margin: Array
    """(group,): 0 in a group that does not have the rule."""


def fit_order_rules(
    sample: Sample, roles: Array, required_log_odds: float
) -> tuple[OrderRule, ...]:
    """Return the rules between two number columns or two time columns."""
    is_ordered = np.isin(roles, (Role.NUMBER, Role.TIME))
    indices = np.flatnonzero(is_ordered[:, :MAX_COLUMN_COUNT].any(0))
    if required_log_odds >= ORDER_LOG_ODDS or len(indices) < 2:
        return ()
    x = np.where(is_ordered[:, indices, None], sample.values[:, indices], np.nan)
    is_candidate = _screen_pairs(x[..., :SCREENING_ROW_COUNT])
    is_candidate &= roles[:, indices, None] == roles[:, None, indices]

    rules = []
    for first, second in np.argwhere(is_candidate.any(0)).tolist():
        lower_index, upper_index = indices[[first, second]].tolist()
        groups = np.flatnonzero(is_candidate[:, first, second])
        names = sample.columns[lower_index].name, sample.columns[upper_index].name
        is_expected = (roles[groups, lower_index] == Role.TIME) | _are_bound_names(*names)
        is_rule = _is_rule(x[groups, first], x[groups, second], is_expected)
        if is_rule.any():
            margin = np.zeros(len(x))
            margin[groups[is_rule]] = ORDER_LOG_ODDS - required_log_odds
            rules.append(OrderRule(lower_index, upper_index, margin))
    return tuple(rules)


def _are_bound_names(lower_name: str, upper_name: str) -> bool:
    """Return whether two names differ only in words such as "min" and "max".

    >>> _are_bound_names("salary_min", "salary_max"), _are_bound_names("min_age", "max_fee")
    (True, False)
    """
    lower_rest, lower_count = _LOWER_WORDS.subn("", lower_name.lower(), 1)
    upper_rests = (
        upper_name.lower()[: match.start()] + upper_name.lower()[match.end() :]
        for match in _UPPER_WORDS.finditer(upper_name.lower())
    )
    return bool(lower_count) and lower_rest in upper_rests


def _screen_pairs(x: Array) -> Array:
    """Return, as (group, lower column, upper column), whether the rows of `x` mostly have that
    order, although the two columns overlap."""
    not_null = np.isfinite(x) * 1.0
    # The sample is shuffled, so neighboring rows are unrelated.
    violations, chance_violations = (
        np.stack([count_true(lower[:, None] > upper) for lower in lowers.swapaxes(0, 1)], 1)
        for lowers, upper in ((x, x), (x[..., 1:], x[..., :-1]))
    )
    row_counts = not_null @ not_null.swapaxes(1, 2)
    chance_counts = not_null[..., 1:] @ not_null[..., :-1].swapaxes(1, 2)
    chance = chance_violations / np.maximum(chance_counts, 1)
    return (
        (violations <= 2 * MAX_VIOLATION_FRACTION * row_counts)
        & (violations.swapaxes(1, 2) > row_counts / 2)
        & (chance >= MIN_CHANCE_VIOLATION_FRACTION)
        & (chance * row_counts >= MIN_CHANCE_RATIO * violations)
    )


def _is_rule(lower: Array, upper: Array, is_expected: Array) -> Array:
    """Test the order on all sampled rows, of shape (group, row).

    Args:
        is_expected: (group,): whether the columns' roles or names suggest an order, so that its
            boundary need not be densely populated.
    """
    differences = upper - lower
    # Any two small counts are close, so only the larger values show whether there is a boundary.
    is_large = lower > SortedValues(lower, np.isfinite(lower)).get_quantile(0.5)[:, None]
    is_ordered = (differences >= 0) & is_large
    is_violation = differences < 0
    row_count, violation_count = np.isfinite(differences).sum(1), is_violation.sum(1)

    def count_ordered(limit: Array) -> Array:
        return (is_ordered & (differences <= limit[:, None])).sum(1)

    # Half of the violations are smaller than their median, and half of the rows are counted.
    median_violation = SortedValues(-differences, is_violation).get_quantile(0.5)
    is_sharp = count_ordered(median_violation) >= MIN_MIRROR_RATIO * violation_count / 4
    band = SortedValues(differences, is_ordered).get_quantile(BOUNDARY_FRACTION)
    next_band_count = count_ordered(2 * band) - count_ordered(band)
    is_dense = next_band_count <= MAX_NEXT_BAND_FRACTION * is_ordered.sum(1)
    max_fraction = np.where(is_expected, MAX_VIOLATION_FRACTION, MAX_UNEXPECTED_VIOLATION_FRACTION)
    is_rare = violation_count <= np.maximum(max_fraction * row_count, is_expected)
    return (row_count >= MIN_ROW_COUNT) & is_rare & (is_expected | (is_sharp & is_dense))


def check_order(
    row: Row, rules: Sequence[OrderRule], cutoff: Array, other_cells: CellEvidence
) -> tuple[Expression, list[CellEvidence]]:
    """Return the row's score for the `rules`, and the evidence on their columns.

    The suspect of a violation is the cell that the other checks suspect more, or else the one in
    more violations, or else the upper one.

    Args:
        other_cells: The merged evidence of the other checks, on all columns.
    """
    other_scores = to_expression(other_cells.score)
    scores = []
    violation_counts: dict[int, Expression] = {}
    for lower_index, upper_index, margin in rules:
        is_compared = row.is_present[[lower_index, upper_index]].all() & (margin > 0)
        is_violated = is_compared & (row.values[lower_index] > row.values[upper_index])
        scores.append(where(is_violated, margin + cutoff, 0.0))
        for index in (lower_index, upper_index):
            violation_counts[index] = where(is_violated, 1.0, 0.0) + violation_counts.get(
                index, 0.0
            )

    # A vague conditional reason gives way to the order, but a gross error keeps its own.
    is_vague = to_expression(other_cells.kind).equals(float(CellKind.CONDITIONAL))
    is_vague = is_vague & ~to_expression(other_cells.is_repairable)
    evidence = []
    for (lower_index, upper_index, _), score in zip(rules, scores, strict=True):
        suspicions = other_scores[lower_index] - other_scores[upper_index]
        is_lower_suspect = (suspicions > 0.0) | (
            suspicions.equals(0.0) & (violation_counts[lower_index] > violation_counts[upper_index])
        )
        for index, bound_index, is_suspect in (
            (lower_index, upper_index, is_lower_suspect),
            (upper_index, lower_index, ~is_lower_suspect),
        ):
            cell_score = where(is_suspect & (score > 0.0), maximum(score, other_scores[index]), 0.0)
            keeps_reason = (other_scores[index] > 0.0) & ~is_vague[index]
            bound = row.values[bound_index]
            own_fields: list[Operand] = [float(CellKind.ORDER), bound, float(bound_index), False]
            fields = (
                where(keeps_reason, to_expression(other_field)[index], own_field)
                for other_field, own_field in zip(other_cells[2:], own_fields, strict=True)
            )
            evidence.append(CellEvidence((index,), cell_score, *fields))
    return stack(*scores).max(), evidence
