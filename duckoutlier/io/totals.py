"""Recognising rows of totals and subtotals, which are left out of a fit."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.core.text_format import TextFormat
from duckoutlier.engines.sql.total_rows import TOTAL_WORD_PATTERN
from duckoutlier.numerics import Array
from duckoutlier.parsing.cells import parse_cells
from duckoutlier.parsing.texts import match_fully

TOTAL_ROW_REASON = "a row of totals, which is left out of the fit"
TOTAL_LABEL_PATTERN = rf"(?i:\W*{TOTAL_WORD_PATTERN}\b.*|.*\w (?:sub)?total\W*|\W*all\W*)"
"""A pattern that both Python and RE2 read."""
# A total of rounded amounts may be off by this fraction.
RELATIVE_SUM_TOLERANCE = 1e-3
# Without a label, a sum of fewer values may be chance.
MIN_SUMMED_COUNT = 8
# Labelled rows are subtotals if at least this fraction of them are sums of the rows above.
MIN_SUM_FRACTION = 0.8
# Where a larger fraction of the rows is labelled, "Total" is a category like any other.
MAX_SUBTOTAL_FRACTION = 0.25


def find_total_rows(
    end_rows: pa.Table,
    fetch_all_rows: Callable[[], pa.Table],
    text_formats: Sequence[TextFormat | None],
    has_index_label: bool = False,
) -> tuple[int, ...]:
    """Return the indices of the rows of totals. There are none unless the last row is one.

    Args:
        end_rows: Some of the first rows, and the last row. They rule out most tables.
        text_formats: For each column, the format of its text, if it has one.
        has_index_label: Whether a frame's index labels the last row as a total.
    """
    if len(end_rows) < 3:
        return ()
    text_columns = [j for j, column in enumerate(end_rows.columns) if _is_text(column)]
    label_columns = [
        j for j in text_columns if match_fully(end_rows[j][-1:], TOTAL_LABEL_PATTERN)[0]
    ]
    is_labelled = has_index_label or bool(label_columns)
    if not is_labelled and _has_text_in_last_row(end_rows, text_formats):
        return ()
    numbers = _read_numbers(end_rows, text_formats)
    is_filled = np.isfinite(numbers[:, -1]) & (numbers[:, -1] != 0)
    is_largest = ~(np.abs(numbers[:, :-1]) > np.abs(numbers[:, -1:])).any(1)
    if not is_labelled and 2 * (is_filled & is_largest).sum() <= is_filled.sum():
        return ()

    table = fetch_all_rows()
    numbers, last_row = _read_numbers(table, text_formats), len(table) - 1
    if label_columns:
        is_label = np.any(
            [match_fully(table[j], TOTAL_LABEL_PATTERN) for j in text_columns], axis=0
        )
        if subtotal_rows := _find_subtotal_rows(numbers, is_label):
            return subtotal_rows
    if any(text_formats[j] for j in label_columns):
        return (last_row,)  # Among numbers or dates, the label can mean nothing else.
    summed, totals = np.nan_to_num(numbers[is_filled, :-1]), numbers[is_filled, -1]
    is_sum = np.abs(summed.sum(1) - totals) <= RELATIVE_SUM_TOLERANCE * np.abs(totals)
    if is_labelled:
        return (last_row,) if is_sum.any() else ()
    has_enough = np.count_nonzero(summed, axis=1) * len(totals) >= MIN_SUMMED_COUNT
    return (last_row,) if (is_sum & has_enough).all() else ()


def _is_text(column: pa.ChunkedArray) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def _is_numeric(column: pa.ChunkedArray) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    return any(test(column.type) for test in tests)


def _has_text_in_last_row(end_rows: pa.Table, text_formats: Sequence[TextFormat | None]) -> bool:
    for column, text_format in zip(end_rows.columns, text_formats, strict=True):
        if _is_numeric(column) or (text_format and text_format.is_number):
            continue
        if column[-1].is_valid and (not _is_text(column) or column[-1].as_py().strip()):
            return True
    return False


def _read_numbers(table: pa.Table, text_formats: Sequence[TextFormat | None]) -> Array:
    """Return the numeric columns as (column, row)."""
    columns = []
    for column, text_format in zip(table.columns, text_formats, strict=True):
        if _is_numeric(column):
            columns.append(arrow.to_numpy(column.cast(pa.float64(), safe=False)))
        elif text_format and text_format.is_number:
            resolved_format = text_format.resolve_with_defaults()
            chunks = [parse_cells(chunk, resolved_format).values for chunk in column.chunks]
            columns.append(np.concatenate(chunks))
    return np.reshape(columns, (len(columns), len(table)))


def _find_subtotal_rows(numbers: Array, is_label: Array) -> tuple[int, ...]:
    """Return the labelled rows that sum the other rows since the start or an earlier label."""
    label_rows = np.flatnonzero(is_label)
    if not 1 < len(label_rows) <= MAX_SUBTOTAL_FRACTION * len(is_label):
        return ()
    is_sum = np.zeros(len(label_rows), bool)
    for column in np.where(np.isfinite(numbers), numbers, 0):
        totals, running_sums = column[label_rows], np.cumsum(column * ~is_label)[label_rows]
        starts = np.sort([0, *running_sums])
        margins = RELATIVE_SUM_TOLERANCE * np.abs(totals)
        lower, upper = (running_sums - totals + sign * margins for sign in (-1, 1))
        is_sum |= np.searchsorted(starts, lower) < np.searchsorted(starts, upper)
    return tuple(label_rows[is_sum].tolist()) if is_sum.mean() >= MIN_SUM_FRACTION else ()
