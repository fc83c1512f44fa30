"""The fitted model of one text column: its levels, its labels and the score of each value."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckoutlier.core.columns import Column
from duckoutlier.core.disclosure import find_readable_levels
from duckoutlier.core.explanation import NO_LEVEL, RULE_VIOLATION_SCORE, CellKind
from duckoutlier.expressions.digests import digest_texts
from duckoutlier.expressions.nodes import (
    Expression,
    InspectedText,
    Row,
    look_up_entries,
    maximum,
    where,
)
from duckoutlier.methods.outliers.arrays import sum_by_index
from duckoutlier.methods.outliers.calibration import MIN_REPAIR_MARGIN
from duckoutlier.methods.outliers.evidence import CellEvidence
from duckoutlier.methods.outliers.levels import keep_texts
from duckoutlier.methods.outliers.unknown_texts import TextScore, UnknownTextChecks
from duckoutlier.numerics import Array

# Only the most frequent levels get a label. This many suffice for the world's countries.
MAX_LEVEL_COUNT = 255
# In a level with fewer rows, outliers cannot be told from inliers, so it gets no label.
MIN_LEVEL_ROW_COUNT = 4


class TextCell(NamedTuple):
    """The expressions for one text cell of a row."""

    level_index: Expression
    """-1 if the level is missing or unknown."""
    text_score: TextScore
    is_new_level: Expression
    """Whether the value is unknown and no typo, in a column that seldom has such values."""


class CategoryModel(NamedTuple):
    """The levels of one text or boolean column.

    A look-up table has shape (group, 1, level + 1). Entry 0 is for an unknown level, and entry
    i + 1 for level i. The fields from `margins` on are None in a model of format 2.
    """

    column_index: int
    vocabulary: Array
    """(group, level): the texts, most frequent first, padded with None."""
    labeled_level_count: Array
    """(group,): the number of leading levels that get a label, and so act as predictors."""
    is_flagged: Array
    """A look-up table: 1 for a level outside a closed set, and for a typo in format 2."""
    corrections: Array
    """A look-up table: the index of a suspect level's expected text, or `NO_LEVEL`."""
    row_counts: Array | None = None
    """(group, level): each level's rows in the sample, or 0 in a column whose levels are all
    hidden. A stored model does not have them."""
    margins: Array | None = None
    """A look-up table: positive for a level that a check suspects."""
    kinds: Array | None = None
    """A look-up table: the `CellKind` of such a level."""
    unknown_checks: UnknownTextChecks | None = None

    def read_cell(self, row: Row) -> TextCell:
        """Return the row's level in this column, and the score of it."""
        not_null = row.is_present[self.column_index]
        checks = self.unknown_checks
        if checks is None:
            level_index = row.find_level_index(self.column_index, self.vocabulary)
            return TextCell(level_index, self._look_up_score(level_index), not_null & False)

        vocabularies = self.vocabulary, checks.targets, checks.format_keys
        inspected = row.inspect_text(self.column_index, *vocabularies)
        level_index = inspected[InspectedText.LEVEL]
        is_unknown = not_null & (level_index < 0.0)
        unknown_score = checks.score_text(inspected)
        is_suspect = is_unknown & (unknown_score.margin > 0.0)
        text_score = self._look_up_score(level_index).replace_where(is_suspect, *unknown_score)
        return TextCell(level_index, text_score, is_unknown & ~is_suspect & checks.expects_known)

    def _look_up_score(self, level_index: Expression) -> TextScore:
        correction = look_up_entries(self.corrections, level_index + 1.0)[0]
        if self.margins is None or self.kinds is None:
            is_typo = correction >= 0.0
            kind = where(is_typo, float(CellKind.TYPO), float(CellKind.EXTREME))
            return TextScore(where(is_typo, 2 * MIN_REPAIR_MARGIN, 0.0), kind, correction)
        margin, kind = (
            look_up_entries(table, level_index + 1.0)[0] for table in (self.margins, self.kinds)
        )
        return TextScore(margin, kind, correction)

    def compute_label(self, cell: TextCell) -> Expression:
        return where(cell.level_index < self.labeled_level_count, cell.level_index + 1.0, 0.0)

    def build_evidence(
        self, row: Row, cell: TextCell, has_new_level: Expression, cutoff: Array
    ) -> CellEvidence:
        """Return the evidence on `cell`.

        Args:
            has_new_level: Whether any cell of the row `is_new_level`. The row then describes
                something new, such as another country, which confirms its other unknown values.
        """
        margin, kind, correction = cell.text_score
        is_suspect = margin > 0.0
        if self.unknown_checks is not None:
            is_unknown_typo = (cell.level_index < 0.0) & kind.equals(float(CellKind.TYPO))
            is_suspect = is_suspect & ~(is_unknown_typo & has_new_level)
        rule_score = look_up_entries(self.is_flagged, cell.level_index + 1.0)[0] * where(
            row.is_present[self.column_index], RULE_VIOLATION_SCORE, 0.0
        )
        score = rule_score
        if self.margins is not None:
            score = maximum(rule_score, where(is_suspect, margin + cutoff, 0.0))
        # A value in another format may still be right, and so is one of a key's repeats.
        is_wrong = kind.equals(float(CellKind.TYPO)) | kind.equals(float(CellKind.PLACEHOLDER))
        is_repairable = is_wrong & (margin > MIN_REPAIR_MARGIN)
        return CellEvidence(
            (self.column_index,),
            score,
            where(is_suspect, kind, float(CellKind.EXTREME)),
            where(is_suspect, correction, NO_LEVEL),
            is_repairable=is_suspect & is_repairable,
        )

    def redact(self, columns: Sequence[Column], salt: str) -> "CategoryModel":
        """Return the column to store, in which each hidden level is a digest."""
        assert self.row_counts is not None and self.unknown_checks is not None
        checks = self.unknown_checks
        name = columns[self.column_index].name
        is_readable = np.zeros(self.vocabulary.shape, bool)
        frequent = np.s_[:, :MAX_LEVEL_COUNT]
        groups = zip(
            self.vocabulary[frequent].tolist(), self.row_counts[frequent].tolist(), strict=True
        )
        is_readable[frequent] = [find_readable_levels(name, *group) for group in groups]
        # Guessing at digests is slow, so it is done only where unknown values are rare.
        hidden_targets = keep_texts(checks.expects_known[:, None], checks.targets)
        targets = np.where(
            is_readable[frequent], checks.targets, digest_texts(hidden_targets, salt)
        )
        # A mask shows no letter or digit of any value.
        is_readable |= np.arange(self.vocabulary.shape[1]) == checks.mask_index[:, None]

        vocabulary = self.vocabulary.copy()
        vocabulary[~is_readable] = digest_texts(vocabulary[~is_readable], salt)
        return self._replace(
            vocabulary=vocabulary,
            row_counts=None,
            unknown_checks=checks._replace(
                targets=targets, format_keys=digest_texts(checks.format_keys, salt)
            ),
        )


def rank_by_frequency(codes: Array) -> tuple[Array, Array, Array]:
    """Rank the distinct values of each group by descending frequency.

    Args:
        codes: (group, row), with NaN for a missing cell.

    Returns:
        The up to `MAX_LEVEL_COUNT` most frequent values and their counts, both as (group, level),
        and the rank of each row's value as (group, row), with -1 for a missing cell.
    """
    filled = np.where(np.isfinite(codes), codes, -np.inf)
    order = np.argsort(filled)
    ascending = np.take_along_axis(filled, order, 1)
    # A run is a sequence of equal values in `ascending`.
    run_indices = np.zeros(order.shape, np.intp)
    run_indices[:, 1:] = np.cumsum(ascending[:, 1:] > ascending[:, :-1], axis=1)
    run_lengths = sum_by_index(run_indices, (ascending > -np.inf) * 1.0, codes.shape[1])
    runs_by_length = np.argsort(-run_lengths, kind="stable")

    run_codes = np.zeros(run_indices.shape)
    np.put_along_axis(run_codes, run_indices, ascending, 1)
    run_ranks = np.zeros_like(run_indices)
    np.put_along_axis(run_ranks, runs_by_length, np.arange(codes.shape[1])[None], 1)
    row_ranks = np.zeros_like(run_indices)
    np.put_along_axis(row_ranks, order, np.take_along_axis(run_ranks, run_indices, 1), 1)

    longest_runs = runs_by_length[:, :MAX_LEVEL_COUNT]
    return (
        np.take_along_axis(run_codes, longest_runs, 1),
        np.take_along_axis(run_lengths, longest_runs, 1),
        np.where(filled == -np.inf, -1, row_ranks),
    )
