"""Checking a row against the dependencies, and deciding which cell of a violation is wrong."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from duckoutlier.core.explanation import MARGINAL, NO_LEVEL, CellKind
from duckoutlier.expressions.nodes import (
    Expression,
    Row,
    look_up_entries,
    maximum,
    stack,
    to_expression,
    where,
)
from duckoutlier.methods.outliers.calibration import MIN_REPAIR_MARGIN
from duckoutlier.methods.outliers.code_columns import CodeColumn
from duckoutlier.methods.outliers.evidence import CellEvidence
from duckoutlier.numerics import Array

# A violation is a vote against both of its cells, and a satisfied dependency is one for both. A
# wrong key often has the right dependent value, so the determinant's votes count less.
VIOLATED_DETERMINANT_VOTE = 0.9
SATISFIED_DETERMINANT_VOTE = 0.5
# If the violations show which column has the errors, that shifts the vote by up to half.
VOTE_PER_LOG_ODDS = 0.15
MAX_VOTE_SHIFT = 0.5
# A value that no key expects is suspect even if the other violations point to the determinant.
UNLISTED_VALUE_VOTE = 0.5
# A cell that is wrong on its own outvotes any number of dependencies.
SUSPECT_VOTE = 1000.0
# The votes single out a cell if it has this many more than the other cell of the violation.
MIN_DECISIVE_VOTES = 1.0


class Dependency(NamedTuple):
    """The tables have shape (group, 1, level + 1), and are indexed by the determinant's level."""

    determinant_index: int
    dependent_index: int
    expected_levels: Array
    margins: Array
    """The margin of a row that has another level than the expected one. 0 if none is expected."""
    determinant_vote: Array
    """(group,): a violation's vote against the determinant. That against the dependent is 1."""


def compute_determinant_vote(log_odds: Array) -> Array:
    """Return `Dependency.determinant_vote`, given the log10 odds that the determinant is wrong."""
    shift = np.clip(VOTE_PER_LOG_ODDS * log_odds, -MAX_VOTE_SHIFT, MAX_VOTE_SHIFT)
    return np.round(VIOLATED_DETERMINANT_VOTE + shift, 3)


class _DependencyTest(NamedTuple):
    """One dependency, evaluated on one row."""

    dependency: Dependency
    expected_level: Expression
    margin: Expression
    """Positive only if the row violates the dependency."""
    vote: Expression
    """1 if the row violates the dependency, -1 if it satisfies it, and 0 if it does not apply."""


def check_dependencies(
    row: Row,
    dependencies: Sequence[Dependency],
    code_columns: Sequence[CodeColumn],
    levels: Mapping[int, Expression],
    own_scores: Mapping[int, Expression],
    cutoff: Array,
) -> tuple[Expression, list[CellEvidence]]:
    """Return the row's score for the `dependencies`, and the evidence on their columns.

    Args:
        levels: By column index, each text's and each code's index in its vocabulary.
        own_scores: By column index, a score that is positive if the cell is wrong on its own.
    """
    tests = [_test_dependency(row, dependency, levels) for dependency in dependencies]
    votes = _count_votes(tests, levels, own_scores)
    numbers = {column.column_index: column.numbers for column in code_columns}

    evidence = []
    for index in votes:
        margin, expected_level, other_index, is_decisive = _attribute_violations(
            index, tests, votes
        )
        expected = expected_level
        if index in numbers:
            expected = look_up_entries(numbers[index], expected_level + 1.0)[0]
        # A cell that is wrong on its own already has a more specific kind.
        is_suspect = (margin > 0.0) & ~(own_scores.get(index, to_expression(0.0)) > 0.0)
        is_repairable = is_decisive & (margin > MIN_REPAIR_MARGIN) & (expected_level >= 0.0)
        score = where(is_suspect, margin + cutoff, 0.0)
        kind = float(CellKind.DEPENDENCY)
        evidence.append(CellEvidence((index,), score, kind, expected, other_index, is_repairable))

    # A violation whose dependent cell is wrong on its own adds nothing to the row's score.
    margins = (
        where(
            own_scores.get(test.dependency.dependent_index, to_expression(0.0)) > 0.0,
            0.0,
            test.margin,
        )
        for test in tests
    )
    max_margin = stack(*margins).max()
    return where(max_margin > 0.0, max_margin + cutoff, 0.0), evidence


def _test_dependency(
    row: Row, dependency: Dependency, levels: Mapping[int, Expression]
) -> _DependencyTest:
    key = levels[dependency.determinant_index] + 1.0
    expected_level = look_up_entries(dependency.expected_levels, key)[0]
    margin = look_up_entries(dependency.margins, key)[0]
    applies = (margin > 0.0) & row.is_present[dependency.dependent_index]
    is_violated = applies & ~levels[dependency.dependent_index].equals(expected_level)
    vote = where(is_violated, 1.0, where(applies, -1.0, 0.0))
    return _DependencyTest(dependency, expected_level, where(is_violated, margin, 0.0), vote)


def _count_votes(
    tests: Sequence[_DependencyTest],
    levels: Mapping[int, Expression],
    own_scores: Mapping[int, Expression],
) -> dict[int, Expression]:
    """Return the net votes against each cell, by column index."""
    terms: dict[int, list[Expression]] = {}
    for dependency, _, _, vote in tests:
        weight = where(vote > 0.0, dependency.determinant_vote, SATISFIED_DETERMINANT_VOTE)
        terms.setdefault(dependency.determinant_index, []).append(vote * weight)
        terms.setdefault(dependency.dependent_index, []).append(vote)
    for index in sorted({test.dependency.dependent_index for test in tests}):
        terms[index].append(where(levels[index] < 0.0, UNLISTED_VALUE_VOTE, 0.0))
    for index in terms.keys() & own_scores.keys():
        terms[index].append(where(own_scores[index] > 0.0, SUSPECT_VOTE, 0.0))
    # Of two cells with equal votes, the later one is the suspect: a code usually precedes its name.
    return {index: stack(*terms[index]).sum() + 1e-6 * index for index in sorted(terms)}


def _attribute_violations(
    index: int, tests: Sequence[_DependencyTest], votes: Mapping[int, Expression]
) -> tuple[Expression, Expression, Expression, Expression]:
    """Collect the violations in which the cell at `index` has more votes than the other cell.

    Returns:
        Their highest margin, and for the strongest one that determines the cell, or else for any:
        the expected level, the other cell's index, and whether the votes are decisive.
    """
    max_margin = best_priority = to_expression(0.0)
    expected_level, other_index = to_expression(NO_LEVEL), to_expression(MARGINAL)
    is_decisive = to_expression(False)
    for test in tests:
        determinant_index, dependent_index, *_ = test.dependency
        if index not in (determinant_index, dependent_index):
            continue
        is_dependent = index == dependent_index
        other = determinant_index if is_dependent else dependent_index
        lead = votes[index] - votes[other]
        margin = where(lead > 0.0, test.margin, 0.0)
        priority = margin * (SUSPECT_VOTE if is_dependent else 1.0)
        is_best = priority > best_priority
        max_margin, best_priority = maximum(max_margin, margin), maximum(best_priority, priority)
        expected_level = where(
            is_best, test.expected_level if is_dependent else NO_LEVEL, expected_level
        )
        other_index = where(is_best, float(other), other_index)
        is_decisive = where(is_best, lead > MIN_DECISIVE_VOTES, is_decisive)
    return max_margin, expected_level, other_index, is_decisive
