"""Scoring of one batch of rows, which is the work of each call to a scoring UDF.

A batch comes with its groups' serialized expressions. Its scores, suspect cells or reasons are
returned in the order of its rows. No result is carried over to another batch.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.core.explanation import RULE_VIOLATION_SCORE
from duckoutlier.engines.numpy.cells import CellMatrix
from duckoutlier.engines.numpy.evaluators import choose_library, evaluate_outputs
from duckoutlier.engines.numpy.serialization import (
    ExpressionHeader,
    ExpressionStack,
    deserialize_expressions,
)
from duckoutlier.engines.numpy.suspects import build_suspect_structs
from duckoutlier.explanations.formatting import (
    ExplainedRows,
    InvalidCell,
    run_in_python,
)
from duckoutlier.numerics import Array
from duckoutlier.parsing.cells import describe_invalid_cell


class BatchExpressions(NamedTuple):
    """The deserialized expressions of all groups in a batch."""

    stacks: Sequence[ExpressionStack]
    indices: Array | None
    """The index of each row's group in the batch. None if there is only one group."""

    @classmethod
    def from_ids(cls, ids: Array, get_blobs: Callable[[Array], list[bytes]]) -> "BatchExpressions":
        """Deserialize each group's expressions once.

        Args:
            ids: For each row, a number that identifies its serialized expressions.
            get_blobs: Returns those bytes, given the index of the first row that has each id.
        """
        if ids.min() == ids.max():
            return cls(deserialize_expressions(get_blobs(np.zeros(1, np.intp))), None)
        _, first_rows, indices = np.unique(ids, return_index=True, return_inverse=True)
        return cls(deserialize_expressions(get_blobs(first_rows)), indices)


class _StackResult(NamedTuple):
    """The evaluated rows of the groups that share a header."""

    header: ExpressionHeader
    rows: Array | slice
    evaluated: ExplainedRows

    @property
    def values(self) -> Array:
        """The values of the only evaluated expression, as (row, element)."""
        return self.evaluated.results[0]


class ScoringBatch:
    """A batch of rows. Each public method implements one UDF, and takes an expression's index.

    Args:
        numbers: (row, element).
        texts: A flat Arrow array of the texts, in row-major order.
        source_row_count: The number of rows in all batches. It decides whether the compiled
            interpreter is worth loading.
    """

    def __init__(
        self,
        expressions: BatchExpressions,
        numbers: Array,
        texts: pa.Array | None,
        source_row_count: int = 0,
    ) -> None:
        self._expressions = expressions
        self._numbers = numbers
        self._texts = texts
        self._source_row_count = source_row_count

    def compute_value(self, index: int) -> pa.Array:
        """Return the scalar expression at `index` for each row. NaN becomes NULL."""
        values = self._compute_matrix(index)[:, 0]
        return arrow.from_numpy(values, ~np.isnan(values))

    def compute_vector(self, index: int) -> pa.Array:
        """Return the vector expression at `index` as a list for each row."""
        return arrow.from_matrix(self._compute_matrix(index))

    def compute_ragged_vector(self, index: int) -> pa.Array:
        """Like `compute_vector`, where the length varies by group. NaN becomes NULL."""
        results = list(self._evaluate_stacks(index))
        lengths = np.empty(len(self._numbers), np.int64)
        for result in results:
            lengths[result.rows] = result.values.shape[1]
        list_offsets = np.cumsum(lengths) - lengths
        elements = np.empty(lengths.sum())
        for result in results:
            indices = list_offsets[result.rows, None] + np.arange(result.values.shape[1])
            elements[indices] = result.values
        return arrow.make_list_array(arrow.from_numpy(elements, ~np.isnan(elements)), lengths)

    def format_reasons(self, _index: int) -> pa.Array:
        """Return each row's reason. All rows must be flagged or unscored."""
        results = list(self._evaluate_stacks(None))
        reasons = []
        for result in results:
            formatter = result.header.formatter
            assert formatter
            reasons.append(arrow.from_utf8(*formatter.format_reasons(result.evaluated)))
        if self._expressions.indices is None:
            return reasons[0]
        order = np.argsort(np.concatenate([result.rows for result in results]))
        return pa.concat_arrays(reasons).take(arrow.from_numpy(order))

    def format_invalid_cells(self, _index: int) -> pa.Array:
        """Return the reason of each unflagged row: its unparsable cells, or NULL if it has none."""
        sentences = defaultdict[int, list[str]](list)
        for stack in self._expressions.stacks:
            rows, _ = self._find_rows(stack)
            row_indices = np.arange(len(self._numbers))[rows]
            cells = CellMatrix.from_batch(stack.header.slots, self._numbers, self._texts, ())
            for cell in _describe_invalid_cells(stack.header, cells.select_rows(row_indices)):
                sentences[row_indices[cell.row]].append(cell.sentence)
        reasons = [""] * len(self._numbers)
        for row, row_sentences in sentences.items():
            reasons[row] = "; ".join(row_sentences)
        return arrow.from_strings(reasons)

    def find_suspects(self, _index: int) -> pa.Array:
        """Return a list of `SUSPECT_FIELDS` for each row. All rows must be flagged."""
        row_count, number_count = self._numbers.shape
        row_indices, structs = [], []
        for result in self._evaluate_stacks(None):
            header = result.header
            assert header.formatter
            suspects = header.formatter.find_suspects(result.evaluated)
            row_indices.append(np.arange(row_count)[result.rows][suspects.row_indices])
            kinds = header.formatter.column_kinds
            structs.append(build_suspect_structs(suspects, header.slots, kinds, number_count))
        cell_rows = np.concatenate(row_indices)
        lengths = np.bincount(cell_rows, minlength=row_count)
        if self._expressions.indices is None:
            return arrow.make_list_array(structs[0], lengths)
        order = arrow.from_numpy(np.argsort(cell_rows, kind="stable"))
        return arrow.make_list_array(pa.concat_arrays(structs).take(order), lengths)

    def _compute_matrix(self, index: int) -> Array:
        """Return the expression at `index` as (row, element)."""
        results = list(self._evaluate_stacks(index))
        if self._expressions.indices is None:
            return results[0].values.astype(np.float64, copy=False)
        matrix = np.empty((len(self._numbers), results[0].values.shape[1]))
        for result in results:
            matrix[result.rows] = result.values
        return matrix

    def _evaluate_stacks(self, index: int | None) -> Iterator[_StackResult]:
        """Evaluate the expression at `index`, or those of the explanation if it is None."""
        for stack in self._expressions.stacks:
            header = stack.header
            rows, row_counts = self._find_rows(stack)
            cells = CellMatrix.from_batch(
                header.slots, self._numbers, self._texts, header.level_columns
            )
            cells = cells.select_rows(rows)
            outputs = header.explanation_outputs if index is None else header.value_outputs[index]
            library = choose_library(header, self._source_row_count)
            results = evaluate_outputs(stack, outputs, cells, row_counts, library)
            invalid_cells = _describe_invalid_cells(header, cells)
            is_score = index == 0
            if invalid_cells and is_score and header.formatter and header.formatter.flags_cells:
                results = [_flag_rows(results[0], [cell.row for cell in invalid_cells])]
            run_kernel = run_in_python if library is None else library.call_function
            evaluated = ExplainedRows(cells.values, cells.texts, results, run_kernel, invalid_cells)
            yield _StackResult(header, rows, evaluated)

    def _find_rows(self, stack: ExpressionStack) -> tuple[Array | slice, Array]:
        """Return the rows of the stack's groups sorted by group, and each group's row count."""
        indices = self._expressions.indices
        if indices is None:
            return slice(None), np.array([len(self._numbers)])
        row_counts = np.bincount(indices)
        is_in_stack = np.zeros(len(row_counts), bool)
        is_in_stack[stack.group_indices] = True
        rows = np.flatnonzero(is_in_stack[indices])
        return rows[np.argsort(indices[rows], kind="stable")], row_counts[stack.group_indices]


def _describe_invalid_cells(header: ExpressionHeader, cells: CellMatrix) -> list[InvalidCell]:
    if cells.invalid_texts is None or header.formatter is None:
        return []
    invalid_cells = []
    for row, column in np.argwhere(cells.invalid_texts).tolist():
        name, text_format = header.formatter.column_names[column], header.slots[column].text_format
        assert text_format is not None
        sentence = describe_invalid_cell(name, cells.invalid_texts[row, column], text_format)
        invalid_cells.append(InvalidCell(row, column, sentence))
    return invalid_cells


def _flag_rows(scores: Array, rows: Sequence[int]) -> Array:
    """Return a copy of `scores` in which `rows` have at least the score of a rule violation."""
    scores = scores.astype(np.float64)
    scores[rows] = np.fmax(scores[rows], RULE_VIOLATION_SCORE)
    return scores
