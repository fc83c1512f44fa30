"""The kind of each suspect numeric cell, and whether a repair may change it."""

from typing import NamedTuple

import numpy as np

from duckoutlier.core.explanation import CellKind
from duckoutlier.expressions.nodes import Expression, floor, log, to_expression, where
from duckoutlier.methods.outliers.cell_model import CellModel, CellScores
from duckoutlier.methods.outliers.model import OutliersFit
from duckoutlier.methods.outliers.roles import Role

# A correct cell of a real table rarely scores above this, so a repair needs that much evidence.
MIN_REPAIR_SCORE = 8.0
# A value is not a plausible one from the column's tail if it lies this many times as far from the
# median as the column's range is wide.
MIN_GROSS_RANGE_RATIO = 3.0
# A cell is extreme if its marginal score is at least this fraction of its conditional one.
MIN_MARGINAL_FRACTION = 0.75
# The smallest magnitude of a conventional sentinel value, such as 99 or -999.
MIN_ALL_NINES = 99.0
# A row with more cells outside their fences is likelier a total or another kind of row.
MAX_WRONG_CELL_COUNT = 3


class SuspectFindings(NamedTuple):
    """What the attribution found out about each numeric cell of a row."""

    is_marginal: Expression
    """Whether the cell is suspect whatever the other cells hold."""
    is_singled_out: Expression
    """Whether imputing the cell explains the row clearly better than imputing another one."""
    violates_constraint: Expression
    scores: CellScores
    """The scores of the unchanged row, including the cells outside the fences."""


def diagnose_cells(
    fit: OutliersFit,
    cell_model: CellModel,
    raw: Expression,
    is_outside: Expression,
    findings: SuspectFindings,
) -> tuple[Expression, Expression]:
    """Return each cell's `CellKind`, and whether it is repairable. Both apply only to suspects.

    Args:
        fit: The whole fit.
        cell_model: `fit.cell_model`, which must not be None.
        raw: The row's numeric cells, in their own units.
        is_outside: Whether each cell has a value outside its fences.
        findings: The result of the attribution.
    """
    is_clock = fit.clock_model.is_clock if fit.clock_model else np.zeros_like(cell_model.is_scored)
    is_impossible = is_outside & is_clock
    # Several negated cells in a row are a reversal, such as a quantity of -1 and its total.
    is_negated = (raw < 0.0) & (cell_model.min_value >= 0)
    if fit.roles is not None:
        is_negated = is_negated & (fit.roles[:, fit.numeric_indices] != Role.TIME)
    is_sole_negative = where(is_negated, 1.0, 0.0).sum() < 1.5
    is_placeholder = (findings.is_marginal & _is_all_nines(raw)) | (
        is_outside & (raw.equals(0.0) | (raw.equals(-1.0) & is_sole_negative))
    )
    if cell_model.fences.sentinels is not None:
        for sentinels in np.moveaxis(cell_model.fences.sentinels, 2, 0):
            is_placeholder = is_placeholder | (is_outside & raw.equals(sentinels))

    scores = findings.scores
    is_rare_zero = raw.equals(0.0) & findings.is_marginal
    if cell_model.zero_weight is not None:
        is_rare_zero = is_rare_zero | (raw.equals(0.0) & (cell_model.zero_weight > 1))
    kinds = to_expression(float(CellKind.CONDITIONAL))
    # A later kind overrides an earlier one.
    for has_kind, kind in (
        (scores.marginal > scores.conditional * MIN_MARGINAL_FRACTION, CellKind.EXTREME),
        (findings.violates_constraint, CellKind.CONSTRAINT),
        (findings.is_marginal, CellKind.EXTREME),
        (is_impossible, CellKind.INVALID),
        (is_placeholder | is_rare_zero, CellKind.PLACEHOLDER),
    ):
        kinds = where(has_kind, float(kind), kinds)

    max_deviation = MIN_GROSS_RANGE_RATIO * (cell_model.max_value - cell_model.min_value)
    is_gross = is_outside & (abs(raw - cell_model.transform.origin) > max_deviation)
    # A constant column has no scale by which a value could be gross.
    is_gross = is_gross & (max_deviation > 0)
    # A large value is plausible if the rest of its row predicts it, however rare it is.
    is_strong = (scores.neg_log_p > MIN_REPAIR_SCORE) & (scores.conditional > MIN_REPAIR_SCORE / 2)
    has_evidence = (is_strong | findings.violates_constraint) & findings.is_singled_out
    may_be_refund = is_negated & (-raw <= cell_model.max_value + max_deviation)
    may_be_aggregate = where(is_outside & ~is_placeholder, 1.0, 0.0).sum() > MAX_WRONG_CELL_COUNT
    is_wrong = (is_gross | has_evidence) & ~may_be_refund & ~may_be_aggregate
    return kinds, is_placeholder | is_impossible | is_wrong


def _is_all_nines(x: Expression) -> Expression:
    digit_count = log(abs(x) + 1.0) * (1 / np.log(10))
    is_power_of_ten = abs(digit_count - floor(digit_count + 0.5)) < 1e-12
    return is_power_of_ten & (abs(x) >= MIN_ALL_NINES)
