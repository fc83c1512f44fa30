"""Reads from a fit which checks each column gets. `outlier_columns` lists the result."""

from collections.abc import Sequence

import numpy as np

from duckoutlier.core.columns import Column
from duckoutlier.core.coverage import ColumnCoverage
from duckoutlier.core.explanation import CellKind
from duckoutlier.methods.outliers.model import OutliersFit
from duckoutlier.methods.outliers.roles import Role

_NO_SPREAD_NOTE = "too few distinct values"
_UNCHECKED_NOTES = {
    Role.NUMBER: _NO_SPREAD_NOTE,
    Role.TIME: _NO_SPREAD_NOTE,
    Role.TIME_OF_DAY: _NO_SPREAD_NOTE,
    Role.CATEGORY: "too few repeated values",
    Role.IDENTIFIER: "identifier",
    Role.FREE_TEXT: "free text",
}


def describe_coverage(fit: OutliersFit, columns: Sequence[Column]) -> list[ColumnCoverage]:
    """Return the role and the checks of each of the `columns` that `fit` has read.

    Args:
        fit: The fit of one group. Its arrays lack the group axis.
    """
    coverage = []
    for index, column in enumerate(columns):
        role = _get_role(fit, index, column)
        kinds = _find_text_checks(fit, index) | _find_numeric_checks(fit, index)
        kinds |= _find_code_and_order_checks(fit, index)
        if column.is_parsed:
            kinds.add(CellKind.INVALID)
        checks = [kind.name.lower() for kind in sorted(kinds)]
        note = None if checks else _UNCHECKED_NOTES[role]
        coverage.append(ColumnCoverage(column.name, role.name.lower(), checks, note))
    return coverage


def _get_role(fit: OutliersFit, column_index: int, column: Column) -> Role:
    if fit.roles is None:  # Before roles were inferred, a column's kind was its role.
        return Role[str(column.kind).upper()]
    return Role(int(fit.roles[column_index]))


def _find_text_checks(fit: OutliersFit, column_index: int) -> set[CellKind]:
    kinds = set()
    for model in (*fit.categories, *fit.text_columns):
        if model.column_index != column_index:
            continue
        checks = model.unknown_checks
        if checks is None or model.kinds is None:  # A model of format 2 has only typos.
            return {CellKind.TYPO} if model.labeled_level_count > 0 else set()
        is_performed = {
            CellKind.EXTREME: model.is_flagged.any(),
            CellKind.PLACEHOLDER: checks.placeholder_margin > 0,
            CellKind.TYPO: checks.targets.astype(bool).any(),
            CellKind.FORMAT: checks.mask_index >= 0,
        }
        kinds = {kind for kind, is_used in is_performed.items() if is_used}
        kinds |= {CellKind(int(kind)) for kind in model.kinds.flat if kind}
    return kinds


def _find_code_and_order_checks(fit: OutliersFit, column_index: int) -> set[CellKind]:
    kinds = set()
    for dependency in fit.dependencies:
        indices = dependency.determinant_index, dependency.dependent_index
        if column_index in indices and dependency.margins.any():
            kinds.add(CellKind.DEPENDENCY)
    if any(
        codes.column_index == column_index and codes.margins.any() for codes in fit.code_columns
    ):
        kinds.add(CellKind.CONSTRAINT)
    for rule in fit.order_rules:
        if column_index in (rule.lower_index, rule.upper_index) and rule.margin > 0:
            kinds.add(CellKind.ORDER)
    return kinds


def _find_numeric_checks(fit: OutliersFit, column_index: int) -> set[CellKind]:
    if column_index not in fit.numeric_indices:
        return set()
    if fit.cell_model is None:  # A model of format 1 has only a distance over all columns.
        return {CellKind.EXTREME, CellKind.CONDITIONAL}
    index = fit.numeric_indices.index(column_index)
    fences = fit.cell_model.fences
    kinds = set()
    if np.isfinite([fences.lower[index], fences.upper[index]]).any():
        kinds |= {CellKind.EXTREME, CellKind.PLACEHOLDER}
    if fit.cell_model.is_scored[index]:
        kinds.add(CellKind.EXTREME)
        if len(fit.numeric_indices) > 1 or fit.categories:
            kinds.add(CellKind.CONDITIONAL)
    if any(constraints.weights[:, index].any() for constraints in fit.constraints):
        kinds.add(CellKind.CONSTRAINT)
    return kinds
