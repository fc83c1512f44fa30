"""The fit of the text columns, and of the dependencies between texts and numeric codes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from duckoutlier.core.columns import ColumnKind, find_non_category_indices
from duckoutlier.core.explanation import NO_LEVEL, CellKind
from duckoutlier.core.fit_context import Sample
from duckoutlier.expressions.text_operations import format_codes, is_code
from duckoutlier.methods.outliers import value_checks
from duckoutlier.methods.outliers.calibration import compute_log_odds
from duckoutlier.methods.outliers.categories import CategoryModel
from duckoutlier.methods.outliers.category_fit import fit_category
from duckoutlier.methods.outliers.code_columns import CodeColumn
from duckoutlier.methods.outliers.dependencies import (
    Dependency,
    compute_determinant_vote,
)
from duckoutlier.methods.outliers.dependency_attribution import DependencyAttribution
from duckoutlier.methods.outliers.dependency_search import find_dependencies
from duckoutlier.methods.outliers.levels import DiscreteColumn
from duckoutlier.methods.outliers.roles import Role
from duckoutlier.methods.outliers.unique_keys import REPEATED_KEY_LOG_ODDS, find_repeated_keys
from duckoutlier.methods.outliers.value_checks import ValueFindings
from duckoutlier.methods.outliers.vocabularies import VocabularyLayout
from duckoutlier.numerics import Array

# The search for dependencies takes time in the square of the number of columns.
MAX_DEPENDENCY_COLUMN_COUNT = 64
# A numeric column may hold codes if this fraction of its cells are integers.
MIN_INTEGER_FRACTION = 0.8


class DiscreteFit(NamedTuple):
    """Fields of `OutliersFit`, and the labels of the sample."""

    categories: tuple[CategoryModel, ...]
    text_columns: tuple[CategoryModel, ...]
    code_columns: tuple[CodeColumn, ...]
    dependencies: tuple[Dependency, ...]
    labels: Array
    """(group, category, row)."""


class _Expectations(NamedTuple):
    """The keys of one dependency at which a violation is flagged."""

    determinant: DiscreteColumn
    dependent: DiscreteColumn
    keys: Array
    majorities: Array
    margins: Array
    determinant_log_odds: Array


def fit_discrete_columns(
    sample: Sample, text_columns: Sequence[DiscreteColumn], roles: Array, required_log_odds: float
) -> DiscreteFit:
    """Check each text column on its own, and then search the unsuspected cells for dependencies."""
    is_complete = sample.sample_sizes == sample.row_counts
    all_findings = [
        ValueFindings.create(column, roles[:, column.column_index], required_log_odds)
        for column in text_columns
    ]
    placeholder_log_odds = list(map(value_checks.check_placeholders, all_findings))
    is_quantity = np.isin(roles, (Role.NUMBER, Role.TIME, Role.TIME_OF_DAY))
    numbers = np.where(is_quantity[..., None], sample.values, np.nan)[:, is_quantity.any(0)]
    typo_candidates = value_checks.check_typos(all_findings, numbers)
    for findings in all_findings:
        # Words are compared only in the fit, so a sample would check just some of the rows.
        value_checks.check_words(findings, is_complete)
    formats = list(map(value_checks.check_formats, all_findings))

    columns = list_dependency_columns(sample, all_findings, roles)
    key_margin = REPEATED_KEY_LOG_ODDS - required_log_odds
    may_be_key = (roles == Role.IDENTIFIER) & is_complete[:, None] & (key_margin > 0)
    repeated_keys = {
        column.column_index: find_repeated_keys(column, may_be_key[:, column.column_index])
        for column in columns
    }
    all_expectations = list(_find_expectations(sample, columns, is_quantity, required_log_odds))
    is_needed = _mark_needed_entries(all_expectations)

    layouts: dict[int, VocabularyLayout] = {}
    categories, unlabeled, labels = [], [], []
    for findings, candidates, column_formats, log_odds in zip(
        all_findings, typo_candidates, formats, placeholder_log_odds, strict=True
    ):
        index = findings.column.column_index
        if not findings.is_checked.any():
            continue
        if index in repeated_keys:
            log_odds_of_repeat = np.array(REPEATED_KEY_LOG_ODDS)
            findings.add_suspects(repeated_keys[index], log_odds_of_repeat, CellKind.CONSTRAINT)
        model, layouts[index], column_labels = fit_category(
            findings,
            roles[:, index],
            is_complete,
            is_needed.get(index),
            candidates,
            column_formats,
            log_odds,
        )
        if model.labeled_level_count.any():
            categories.append(model)
            labels.append(column_labels)
        else:
            unlabeled.append(model)

    code_columns = []
    for column in columns:
        index = column.column_index
        margins = np.zeros(len(column.levels.counts))
        margins[repeated_keys[index]] = key_margin
        is_listed = (margins > 0) | is_needed.get(index, False)
        if not column.is_text and is_listed.any():
            layouts[index] = VocabularyLayout.from_priorities(column.levels, is_listed)
            code_columns.append(_list_codes(column, layouts[index], roles[:, index], margins))

    group_count, _, row_count = sample.values.shape
    return DiscreteFit(
        tuple(categories),
        tuple(unlabeled),
        tuple(code_columns),
        tuple(_tabulate_dependency(expectations, layouts) for expectations in all_expectations),
        np.array(labels, np.intp).reshape(len(labels), group_count, row_count).swapaxes(0, 1),
    )


def list_dependency_columns(
    sample: Sample, all_findings: Sequence[ValueFindings], roles: Array
) -> list[DiscreteColumn]:
    """Return the text and integer columns, without free text and without suspect values."""
    findings_by_index = {findings.column.column_index: findings for findings in all_findings}
    columns = []
    for index, column in enumerate(sample.columns[:MAX_DEPENDENCY_COLUMN_COUNT]):
        is_used = roles[:, index] != Role.FREE_TEXT
        if column.kind is ColumnKind.CATEGORY:
            findings = findings_by_index[index]
            is_used = is_used[findings.column.levels.groups] & findings.is_checked.any()
            columns.append(findings.column.mask_entries(findings.is_suspect | ~is_used))
            continue
        cells = sample.values[:, index]
        is_integer = is_code(cells)
        is_used &= is_integer.sum(1) >= MIN_INTEGER_FRACTION * np.isfinite(cells).sum(1)
        if is_used.any():
            codes = np.where(is_integer & is_used[:, None], cells, np.nan)
            columns.append(DiscreteColumn.from_cells(index, codes, None))
    return columns


def _find_expectations(
    sample: Sample, columns: Sequence[DiscreteColumn], is_quantity: Array, required_log_odds: float
) -> Iterator[_Expectations]:
    """Yield the dependencies among `columns` that have a key at which a violation is flagged."""
    attribution = DependencyAttribution(sample.values, find_non_category_indices(sample.columns))
    for candidates in find_dependencies(columns, is_quantity):
        determinant, dependent, keys, majorities, features = candidates
        margins = compute_log_odds("dependency", features) - required_log_odds
        if not (is_kept := margins > 0).any():
            continue
        log_odds = attribution.compute_determinant_log_odds(
            determinant, dependent, candidates.find_violations()
        )
        yield _Expectations(
            determinant, dependent, keys[is_kept], majorities[is_kept], margins[is_kept], log_odds
        )


def _mark_needed_entries(all_expectations: Sequence[_Expectations]) -> dict[int, Array]:
    """Return, by column index, the mask of the entries that some dependency refers to."""
    is_needed: dict[int, Array] = {}
    for determinant, dependent, keys, majorities, *_ in all_expectations:
        for column, entries in ((determinant, keys), (dependent, majorities)):
            no_entries = np.zeros(len(column.levels.counts), bool)
            is_needed.setdefault(column.column_index, no_entries)[entries] = True
    return is_needed


def _list_codes(
    column: DiscreteColumn, layout: VocabularyLayout, roles: Array, margins: Array
) -> CodeColumn:
    levels = column.levels
    numbers = column.values[levels.codes]
    return CodeColumn(
        column.column_index,
        layout.scatter(np.array(format_codes(numbers), object), None),
        layout.make_table(numbers, np.inf),
        layout.make_table(margins, 0),
        layout.scatter(levels.counts * (roles != Role.IDENTIFIER)[levels.groups], 0),
    )


def _tabulate_dependency(
    expectations: _Expectations, layouts: Mapping[int, VocabularyLayout]
) -> Dependency:
    determinant, dependent, keys, majorities, key_margins, log_odds = expectations
    expected_levels = np.full(len(determinant.levels.counts), NO_LEVEL)
    expected_levels[keys] = layouts[dependent.column_index].indices[majorities]
    margins = np.zeros(len(expected_levels))
    margins[keys] = np.round(key_margins, 3) * (expected_levels[keys] >= 0)
    layout = layouts[determinant.column_index]
    return Dependency(
        determinant.column_index,
        dependent.column_index,
        layout.make_table(expected_levels, NO_LEVEL),
        layout.make_table(margins, 0),
        compute_determinant_vote(log_odds),
    )
