"""Suspect cells as the Arrow structs that a UDF returns, with their expected values as text."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.core.columns import ColumnKind
from duckoutlier.core.explanation import CellKind
from duckoutlier.core.text_format import TextFormat
from duckoutlier.engines.numpy.cells import ColumnSlot
from duckoutlier.explanations import sentences
from duckoutlier.explanations.formatting import SuspectCells
from duckoutlier.numerics import Array
from duckoutlier.parsing.cells import format_cell
from duckoutlier.parsing.numbers import format_numbers

SUSPECT_FIELDS = {
    "slot": "INTEGER",  # The cell's index in the row's numbers followed by the row's texts.
    "rank": "BIGINT",  # It increases from a row's most unusual cell to its least.
    "expected": "DOUBLE",
    "expected_text": "VARCHAR",
    "score": "DOUBLE",
    "kind": "VARCHAR",
    "is_repairable": "BOOLEAN",
    "is_unusable": "BOOLEAN",  # Whether the cell is invalid or infinite.
    "reason": "VARCHAR",
    "row_score": "DOUBLE",
    "row_reason": "VARCHAR",  # Only a row's first cell has it.
}
"""The SQL type of each field."""
# The text of an expected number has this many significant digits, which is more than a prediction
# is accurate to. It also keeps the cents of a large amount, which a constraint gives exactly.
MIN_SIGNIFICANT_DIGITS = 6
MIN_DECIMAL_COUNT = 2
# A power of ten with a larger exponent is not exact as a double.
MAX_DECIMAL_COUNT = 22
_KIND_NAMES = {kind.value: kind.name.lower().encode() for kind in CellKind}


def build_suspect_structs(
    suspects: SuspectCells,
    slots: Sequence[ColumnSlot],
    column_kinds: Sequence[str | None],
    number_count: int,
) -> pa.Array:
    """Return a STRUCT of `SUSPECT_FIELDS` for each of the `suspects`.

    Args:
        slots: The location of each column in the rows that the UDF has received.
        column_kinds: Each column's `ColumnKind`.
        number_count: The length of those rows' lists of numbers.
    """
    columns = suspects.column_indices
    expected_texts = np.array(suspects.expected_texts, object)
    has_expected = np.isfinite(suspects.expected)
    rounded = _round_expected_numbers(suspects.observed, suspects.expected)
    # Columns that are formatted alike, as most are, are formatted together.
    styles = list(zip(column_kinds, (slot.text_format for slot in slots), strict=True))
    style_indices = np.array(list(map(styles.index, styles)))[columns]
    for style_index in set(style_indices[has_expected].tolist()):
        cells = np.flatnonzero(has_expected & (style_indices == style_index))
        expected_texts[cells] = _format_expected(
            suspects.observed[cells].tolist(),
            suspects.expected[cells].tolist(),
            rounded[cells].tolist(),
            *styles[style_index],
        )
    # The query cannot tell from the type of a text column that its seconds are not a number.
    is_parsed_time = np.array(
        [bool(slot.text_format and not slot.text_format.is_number) for slot in slots]
    )
    slot_indices = [number_count + slot.index if slot.is_text else slot.index for slot in slots]
    return arrow.make_struct_array(
        slot=arrow.from_numpy(np.array(slot_indices, np.int32)[columns]),
        rank=arrow.from_numpy(np.arange(len(columns), dtype=np.int64)),
        expected=arrow.from_numpy(suspects.expected, has_expected & ~is_parsed_time[columns]),
        expected_text=arrow.from_strings(expected_texts.tolist()),
        score=arrow.from_numpy(suspects.scores),
        kind=arrow.from_bytes(
            [_KIND_NAMES[kind] for kind in suspects.kinds.tolist()], pa.large_string()
        ),
        is_repairable=arrow.from_booleans(suspects.is_repairable),
        is_unusable=arrow.from_booleans(~np.isfinite(suspects.observed)),
        reason=arrow.from_utf8(*suspects.sentences),
        row_score=arrow.from_numpy(suspects.row_scores, ~np.isnan(suspects.row_scores)),
        row_reason=arrow.from_utf8(*suspects.row_reasons),
    )


def _format_expected(
    observed: Sequence[float],
    expected: Sequence[float],
    rounded: Sequence[float],
    kind: str | None,
    text_format: TextFormat | None,
) -> list[str]:
    """Return the texts of the finite `expected` values of some columns with one kind and format.

    Args:
        rounded: The result of `_round_expected_numbers`.
        text_format: That of a parsed column.
    """
    if kind == ColumnKind.TIME_OF_DAY:
        return list(map(sentences.format_expected_time_of_day, observed, expected))
    if kind == ColumnKind.TIME:
        times = map(sentences.round_expected_time, observed, expected)
        return [format_cell(time, text_format or TextFormat("TIMESTAMP")) for time in times]
    text_format = text_format or TextFormat("DOUBLE")
    numbers = rounded if text_format.decimal_count is None else expected
    return format_numbers(numbers, text_format)


def _round_expected_numbers(observed: Array, expected: Array) -> Array:
    """Round `expected`, unless the rounding error would be large next to the cell's deviation.

    >>> observed = np.array([4990, 0, 43661.877])
    >>> _round_expected_numbers(observed, np.array([49.91234567, 1234567.891, 43661.8784])).tolist()
    [49.9123, 1234567.89, 43661.8784]
    """
    with np.errstate(all="ignore"):
        integer_digit_count = np.floor(np.log10(np.abs(expected))) + 1
        decimal_count = np.maximum(MIN_SIGNIFICANT_DIGITS - integer_digit_count, MIN_DECIMAL_COUNT)
        scale = 10.0**decimal_count
        is_exact = (decimal_count <= MAX_DECIMAL_COUNT) & (np.abs(expected) * scale < 2**53)
        is_close = np.abs(observed - expected) * scale < 1
        # Adding 0.0 converts -0.0 to 0.0.
        return np.where(is_exact & ~is_close, np.rint(expected * scale) / scale, expected) + 0.0
