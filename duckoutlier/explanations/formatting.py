"""Turns the evaluated expressions of an `Explanation` into suspect cells and reason texts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from duckoutlier.core.columns import TIME_KINDS, Column, ColumnKind
from duckoutlier.core.explanation import (
    CONDITIONAL,
    MARGINAL,
    OBSERVED_LEVEL,
    RULE_VIOLATION_SCORE,
    CellKind,
    Explanation,
)
from duckoutlier.explanations import sentences
from duckoutlier.explanations.reason_writer import MAX_SENTENCE_BYTES, PHRASES, write_reasons
from duckoutlier.explanations.suspect_selection import (
    ATTRIBUTION,
    COLUMN,
    EXPECTED,
    NO_TEXT,
    OBSERVED,
    PREDICTOR,
    PREDICTOR_TEXT,
    PREDICTOR_VALUE,
    RECORD_LENGTH,
    ROW,
    SENTENCE,
    select_suspects,
)
from duckoutlier.expressions.digests import find_salt
from duckoutlier.numerics import Array


class KernelRunner(Protocol):
    """Calls a function over flat arrays, in Python or compiled. The arrays are contiguous."""

    def __call__(self, function: Callable[..., int], *arguments: Array | int) -> int: ...


def run_in_python(function: Callable[..., int], *arguments: Array | int) -> int:
    """Call `function` uncompiled, with each array passed as a flat memoryview."""
    buffers = (
        argument.reshape(-1).data if isinstance(argument, np.ndarray) else argument
        for argument in arguments
    )
    return function(*buffers)


class PackedTexts(NamedTuple):
    """Texts as UTF-8, in Arrow's layout."""

    data: Array
    offsets: Array

    @classmethod
    def pack(cls, texts: Sequence[str]) -> "PackedTexts":
        encoded = [text.encode() for text in texts]
        offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
        return cls(np.frombuffer(b"".join(encoded), np.uint8), offsets)


class InvalidCell(NamedTuple):
    """A text that does not parse. The expressions have treated it as missing."""

    row: int
    column: int
    sentence: str


class ExplainedRows(NamedTuple):
    """A batch of rows, and the values of their explanation."""

    x: Array
    """Shape (row, column). A categorical cell is an index into `texts`."""
    texts: Sequence[str]
    results: Sequence[Array]
    """The values of `Explanation.expressions`, each of shape (row, element)."""
    run_kernel: KernelRunner = run_in_python
    invalid_cells: Sequence[InvalidCell] = ()


class SuspectCells(NamedTuple):
    """Parallel arrays of suspect cells, sorted by row and then by descending attribution."""

    row_indices: Array
    column_indices: Array
    scores: Array
    expected: Array
    """NaN where there is none, and for a category."""
    expected_texts: Sequence[str | None]
    sentences: PackedTexts
    kinds: Array
    """Each is a `CellKind`."""
    is_repairable: Array
    observed: Array
    """NaN for an invalid cell."""
    row_scores: Array
    """The row's score if the cell were its only suspect. NaN if the method only ranks cells."""
    row_reasons: PackedTexts
    """The row's whole reason for its first cell, and an empty text for the others."""


@dataclass(frozen=True)
class ReasonFormatter:
    """Formats reasons. It holds the parts of an `Explanation` that are not expressions."""

    column_names: Sequence[str]
    column_kinds: Sequence[str | None]
    annotation_texts: Sequence[str] = ()
    override_texts: Sequence[str] = ()
    vocabulary_columns: Sequence[int] = ()
    flags_cells: bool = False
    allows_missing: bool = False

    @classmethod
    def from_explanation(
        cls, explanation: Explanation, columns: Sequence[Column], allows_missing: bool
    ) -> "ReasonFormatter":
        return cls(
            [column.name for column in columns],
            [column.kind for column in columns],
            [annotation.text for annotation in explanation.annotations],
            [annotation.text for annotation in explanation.overrides],
            list(explanation.vocabularies),
            explanation.diagnosis is not None,
            allows_missing,
        )

    def find_suspects(self, rows: ExplainedRows) -> SuspectCells:
        """Return the suspect cells of `rows`, all of which are flagged."""
        records = self._select_records(rows)
        texts, expected_texts = self._describe_non_numbers(rows, records)
        row_indices, columns = records[:, [ROW, COLUMN]].T.astype(np.intp)
        expected = np.where(self._is_level_column[columns], np.nan, records[:, EXPECTED])
        kinds, is_repairable, score_offsets = self._diagnose(rows, records)
        row_reasons = self._write_row_reasons(rows, records, texts)
        # With a row of its own, each cell gets a separate sentence.
        records[:, ROW] = np.arange(len(records))
        packed = self._write_reasons(rows.run_kernel, records, len(records), texts, ())
        expected_levels = list(map(expected_texts.get, range(len(records))))
        return SuspectCells(
            row_indices,
            columns,
            records[:, ATTRIBUTION] + score_offsets,
            expected,
            expected_levels,
            packed,
            kinds,
            is_repairable,
            records[:, OBSERVED],
            np.where(self.flags_cells, records[:, ATTRIBUTION], np.nan),
            row_reasons._replace(offsets=row_reasons.offsets[np.append(0, row_indices + 1)]),
        )

    def format_reasons(self, rows: ExplainedRows) -> PackedTexts:
        """Return the reason of each of the `rows`, all of which are flagged or unscored.

        >>> formatter = ReasonFormatter(["qty", "price"], ["number", "number"])
        >>> attribution, expected = [1, 9], [2, 49.9]
        >>> attributions = np.array([[*attribution, *expected, CONDITIONAL, CONDITIONAL]])
        >>> rows = ExplainedRows(np.array([[2, 4990.0]]), [], [attributions])
        >>> formatter.format_reasons(rows).data.tobytes()
        b'price 4,990 (expected about 49.9 given the other columns)'
        """
        records = self._select_records(rows)
        texts, _ = self._describe_non_numbers(rows, records)
        return self._write_row_reasons(rows, records, texts)

    def _write_row_reasons(
        self, rows: ExplainedRows, records: Array, texts: Sequence[str]
    ) -> PackedTexts:
        """Join each row's sentences and its annotation. `texts` is as in `_write_reasons`."""
        annotations: list[str] = []
        if self._has_annotations(rows):
            annotations, is_replaced = self._format_annotations(rows)
            records = records[~is_replaced[records[:, ROW].astype(np.intp)]]
        return self._write_reasons(rows.run_kernel, records, len(rows.x), texts, annotations)

    @cached_property
    def _common_texts(self) -> list[str]:
        return [*PHRASES, *self.column_names]

    @cached_property
    def _packed_common_texts(self) -> PackedTexts:
        return PackedTexts.pack(self._common_texts)

    @cached_property
    def _max_sentence_bytes(self) -> int:
        return MAX_SENTENCE_BYTES + 2 * max(len(name.encode()) for name in self.column_names)

    @cached_property
    def _level_columns(self) -> list[int]:
        """Categories, and numeric codes that a regression takes as factors."""
        return [
            j
            for j, kind in enumerate(self.column_kinds)
            if kind == ColumnKind.CATEGORY or j in self.vocabulary_columns
        ]

    @cached_property
    def _is_level_column(self) -> Array:
        return np.isin(np.arange(len(self.column_names)), self._level_columns)

    @cached_property
    def _non_number_columns(self) -> set[int]:
        return {
            *self._level_columns,
            *(j for j, kind in enumerate(self.column_kinds) if kind in TIME_KINDS),
        }

    def _select_records(self, rows: ExplainedRows) -> Array:
        """Return the suspect cells, of shape (cell, RECORD_LENGTH)."""
        x = np.ascontiguousarray(rows.x)
        attributions = rows.results[0].copy()
        row_count, column_count = x.shape
        records = np.empty((x.size, RECORD_LENGTH))
        options = self.flags_cells, self.allows_missing
        record_count = rows.run_kernel(
            select_suspects, x, attributions, row_count, column_count, *options, records
        )
        if self.flags_cells and rows.invalid_cells:
            return _add_invalid_records(records[:record_count], rows.invalid_cells)
        return records[:record_count]

    def _diagnose(self, rows: ExplainedRows, records: Array) -> tuple[Array, Array, Array]:
        """Return the fields of `CellDiagnosis` for each of the `records`."""
        row_indices, columns = records[:, [ROW, COLUMN]].T.astype(np.intp)
        if not self.flags_cells:
            is_marginal = records[:, PREDICTOR] == MARGINAL
            kinds = np.where(is_marginal, CellKind.EXTREME, CellKind.CONDITIONAL)
            return kinds, np.ones(len(records), bool), np.zeros(len(records))
        diagnosis = rows.results[1]
        # A suspect cell is NaN only if it does not parse.
        is_invalid = np.isnan(records[:, OBSERVED])
        is_infinite = np.isinf(records[:, OBSERVED])
        kinds = np.where(is_infinite, CellKind.EXTREME, diagnosis[row_indices, columns])
        is_repairable = diagnosis[row_indices, len(self.column_names) + columns] > 0
        return (
            np.where(is_invalid, CellKind.INVALID, kinds).astype(np.intp),
            is_repairable | is_invalid | is_infinite,
            diagnosis[row_indices, -1],
        )

    def _write_reasons(
        self,
        run_kernel: KernelRunner,
        records: Array,
        row_count: int,
        texts: Sequence[str],
        annotations: Sequence[str],
    ) -> PackedTexts:
        """Run `write_reasons`.

        Args:
            texts: The texts to which `records` refer. Their indices follow the common texts'.
            annotations: One text for each row, or none at all.
        """
        packed = self._packed_common_texts
        if texts or annotations:
            packed = PackedTexts.pack([*self._common_texts, *texts, *annotations])
        first_annotation = len(self._common_texts) + len(texts) if annotations else -1
        output = np.empty(len(records) * self._max_sentence_bytes + len(packed.data), np.uint8)
        offsets = np.empty(row_count + 1, np.int64)
        arguments = records, len(records), row_count, *packed, first_annotation, self.flags_cells
        length = run_kernel(write_reasons, *arguments, output, offsets)
        return PackedTexts(output[:length], offsets)

    def _describe_non_numbers(
        self, rows: ExplainedRows, records: Array
    ) -> tuple[list[str], dict[int, str | None]]:
        """Format the texts that involve a time, a level or an invalid cell, and store their indices
        in `records`. Return the texts, and the expected levels by the index of their record."""
        texts: list[str] = []
        expected_texts: dict[int, str | None] = {}
        non_numbers = self._non_number_columns
        invalid_sentences = {cell[:2]: cell.sentence for cell in rows.invalid_cells}
        if not (non_numbers or invalid_sentences or self.flags_cells):
            return texts, expected_texts
        kinds, _, _ = self._diagnose(rows, records)
        is_relation = (kinds == CellKind.DEPENDENCY) | (kinds == CellKind.ORDER)
        # Unlike a broken equation, a repeated key has no expected value.
        is_relation |= (kinds == CellKind.CONSTRAINT) & np.isinf(records[:, EXPECTED])
        if not (non_numbers or invalid_sentences or is_relation.any()):
            return texts, expected_texts

        def add_text(index: int, field: int, text: str) -> None:
            records[index, field] = len(self._common_texts) + len(texts)
            texts.append(text)

        for index, record in enumerate(records.tolist()):
            row, column, predictor = (int(record[field]) for field in (ROW, COLUMN, PREDICTOR))
            name, observed, expected = self.column_names[column], record[OBSERVED], record[EXPECTED]
            if (row, column) in invalid_sentences:
                add_text(index, SENTENCE, invalid_sentences[row, column])
            elif is_relation[index] or (self.flags_cells and column in self._level_columns):
                sentence, expected_texts[index] = self._describe_cell(rows, record, kinds[index])
                add_text(index, SENTENCE, sentence)
            elif column not in non_numbers:
                if predictor in non_numbers or (
                    predictor == CONDITIONAL and self.vocabulary_columns
                ):
                    add_text(index, PREDICTOR_TEXT, self._describe_predictors(rows, record))
            elif not np.isfinite(observed):
                continue
            elif (kind := self.column_kinds[column]) in TIME_KINDS:
                predictor_text = self._describe_predictors(rows, record)
                describe = (
                    sentences.describe_suspect_time
                    if kind == ColumnKind.TIME
                    else sentences.describe_suspect_time_of_day
                )
                add_text(index, SENTENCE, describe(name, observed, expected, predictor_text))
            else:
                level = self._describe_level(rows, row, column)
                add_text(index, SENTENCE, f"{level} (few rows like this have that level)")
        return texts, expected_texts

    def _describe_cell(
        self, rows: ExplainedRows, record: Sequence[float], kind: CellKind
    ) -> tuple[str, str | None]:
        """Return the sentence and the expected level of a text cell, or of any cell that conflicts
        with another cell."""
        row, column, predictor = (int(record[field]) for field in (ROW, COLUMN, PREDICTOR))
        is_code = kind != CellKind.ORDER

        def format_value(index: int, value: float) -> str:
            return sentences.format_cell_value(self.column_kinds[index], value, rows.texts, is_code)

        expected, expected_level = None, None
        if column not in self._level_columns:
            expected = (
                format_value(column, record[EXPECTED]) if np.isfinite(record[EXPECTED]) else None
            )
        elif record[EXPECTED] >= 0:
            level = self._get_vocabulary(rows, column)[row][int(record[EXPECTED])]
            if level is not None and find_salt(level) is None:
                expected, expected_level = repr(level), level

        cell = f"{self.column_names[column]} {format_value(column, record[OBSERVED])}"
        if predictor < 0:
            return sentences.describe_suspect_text(cell, kind, expected), expected_level
        other_cell = (
            f"{self.column_names[predictor]} {format_value(predictor, record[PREDICTOR_VALUE])}"
        )
        if kind == CellKind.ORDER:
            is_below = record[OBSERVED] < record[PREDICTOR_VALUE]
            return sentences.describe_order(
                cell, other_cell, self.column_kinds[column], is_below
            ), None
        return sentences.describe_dependency(cell, other_cell, expected), expected_level

    def _describe_predictors(self, rows: ExplainedRows, record: Sequence[float]) -> str:
        predictor = int(record[PREDICTOR])
        if predictor >= 0:
            value = sentences.format_cell_value(
                self.column_kinds[predictor], record[PREDICTOR_VALUE], rows.texts
            )
            return f" for {self.column_names[predictor]} {value}"
        if predictor != CONDITIONAL:
            return ""
        levels = [self._describe_level(rows, int(record[ROW]), j) for j in self.vocabulary_columns]
        return sentences.describe_predictor_levels(levels, len(self.column_names) > len(levels) + 1)

    def _describe_level(self, rows: ExplainedRows, row: int, column: int) -> str:
        cell = rows.x[row, column]
        level = rows.texts[int(cell)] if self.column_kinds[column] == ColumnKind.CATEGORY else cell
        return sentences.describe_level(self.column_names[column], level)

    @property
    def _first_vocabulary(self) -> int:
        """Its index in `ExplainedRows.results`, where it follows the diagnosis if there is one."""
        return 2 if self.flags_cells else 1

    def _get_vocabulary(self, rows: ExplainedRows, column: int) -> Array:
        return rows.results[self._first_vocabulary + self.vocabulary_columns.index(column)]

    def _get_annotation_results(self, rows: ExplainedRows) -> Sequence[Array]:
        return rows.results[self._first_vocabulary + len(self.vocabulary_columns) :]

    def _has_annotations(self, rows: ExplainedRows) -> bool:
        """Return whether any row may need an annotation. In most batches, none does."""
        conditions = (result[:, 0] for result in self._get_annotation_results(rows))
        return any(map(np.count_nonzero, [np.isnan(rows.x), *conditions]))

    def _format_annotations(self, rows: ExplainedRows) -> tuple[list[str], Array]:
        """Return each row's annotation, and a mask of the rows where it is the whole reason."""
        annotations = [""] * len(rows.x)
        is_replaced = np.zeros(len(rows.x), bool)
        is_finite = np.isfinite(rows.x).all(1)
        templates = [*self.annotation_texts, *self.override_texts]
        for index, result in enumerate(self._get_annotation_results(rows)):
            row_indices = np.flatnonzero((result[:, 0] > 0) & is_finite)
            is_override = index >= len(self.annotation_texts)
            is_replaced[row_indices] |= is_override
            subjects = result[row_indices, 1:].astype(int).tolist()
            for row, subject in zip(row_indices.tolist(), subjects, strict=True):
                text = templates[index]
                if subject:
                    text = text.format(self._describe_term(rows, row, *subject))
                annotations[row] = text if is_override else _join_clauses(annotations[row], text)

        is_missing = np.isnan(rows.x)
        unscored = np.flatnonzero(is_missing.all(1) if self.allows_missing else is_missing.any(1))
        x = rows.x.copy() if rows.invalid_cells else rows.x
        for cell in rows.invalid_cells:
            x[cell.row, cell.column] = 0.0  # An invalid cell is not also described as missing.
        descriptions = sentences.describe_unusable_cells(self.column_names, x[unscored])
        for row, description in zip(unscored.tolist(), descriptions, strict=True):
            annotations[row] = description
        for cell in rows.invalid_cells:
            if self.flags_cells:
                annotations[cell.row] = ""  # The cell has a record, which carries its sentence.
            else:
                annotations[cell.row] = _join_clauses(annotations[cell.row], cell.sentence)
        return annotations, is_replaced

    def _describe_term(self, rows: ExplainedRows, row: int, column: int, level: int) -> str:
        """Return the text for an `Annotation.subject`."""
        if column not in self.vocabulary_columns:
            return self.column_names[column]
        if level == OBSERVED_LEVEL:
            return self._describe_level(rows, row, column)
        return sentences.describe_level(
            self.column_names[column], self._get_vocabulary(rows, column)[row][level]
        )


def _join_clauses(first: str, second: str) -> str:
    return f"{first}; {second}" if first else second


def _add_invalid_records(records: Array, invalid_cells: Sequence[InvalidCell]) -> Array:
    """Return `records` with one for each invalid cell, sorted by row and descending attribution."""
    added = np.full((len(invalid_cells), RECORD_LENGTH), np.nan)
    added[:, [ROW, COLUMN]] = [cell[:2] for cell in invalid_cells]
    added[:, [ATTRIBUTION, PREDICTOR, PREDICTOR_TEXT, SENTENCE]] = (
        RULE_VIOLATION_SCORE,
        MARGINAL,
        NO_TEXT,
        NO_TEXT,
    )
    # A flagged row gets a record even if none of its valid cells is suspect.
    is_suspect = (records[:, ATTRIBUTION] > 0) | ~np.isin(records[:, ROW], added[:, ROW])
    records = np.vstack([added, records[is_suspect]])
    return records[np.lexsort((-records[:, ATTRIBUTION], records[:, ROW]))]
