"""Selects the suspect cells that a flagged row's reason names.

These functions are loops over flat arrays. Python runs them for a small source, and
`engines.compiled` compiles them for a large one, so they may neither raise nor allocate.
"""

import math
from typing import Any, TypeAlias

from duckoutlier.numerics import TINY

Buffer: TypeAlias = Any
"""A flat array: a memoryview in Python, and a pointer in compiled code."""

NO_TEXT = -1.0
# If attributions only rank the cells, a reason names at most this many. Each needs at least
# MIN_ATTRIBUTION_FRACTION of the row's largest attribution.
MAX_RANKED_CELLS = 2
MIN_ATTRIBUTION_FRACTION = 0.5

# A suspect cell is a record of floats. These are its length and the offsets of its fields.
RECORD_LENGTH = 9
ROW, COLUMN, ATTRIBUTION, OBSERVED, EXPECTED = range(5)
PREDICTOR = 5
"""`MARGINAL`, `CONDITIONAL`, or the column index of the main predictor."""
PREDICTOR_VALUE = 6
"""The main predictor's value in this row."""
PREDICTOR_TEXT = 7
"""The index of a text that describes the predictors of the expected value, or `NO_TEXT`."""
SENTENCE = 8
"""The index of a text that replaces the cell's whole sentence, or `NO_TEXT`."""


def select_suspects(
    x: Buffer,
    attributions: Buffer,
    row_count: int,
    column_count: int,
    flags_cells: int,
    allows_missing: int,
    records: Buffer,
) -> int:
    """Write a record for each suspect cell, and return the number of records.

    A row's records are in descending order of attribution. A row with too many missing cells to be
    scored gets no record, and any other row gets at least one.

    Args:
        x: The cells, of shape (row, column).
        attributions: Shape (row, 3, column): the attributions, the expected values and the
            predictors of an `Explanation`. The attributions are overwritten.
        flags_cells: Whether every cell with a positive attribution is a suspect.
        allows_missing: Whether the method scores a row in which only some cells are missing.
        records: The output, with space for `row_count * column_count` records.
    """
    record_count = 0
    for row in range(row_count):
        x_start = row * column_count
        row_start = row * 3 * column_count
        missing_count = infinite_count = 0
        for column in range(column_count):
            if not math.isfinite(x[x_start + column]):
                missing_count += 1 if math.isnan(x[x_start + column]) else 0
                infinite_count += 1 if math.isinf(x[x_start + column]) else 0
        if missing_count == column_count or (missing_count > 0 and not allows_missing):
            continue
        if infinite_count > 0:
            for column in range(column_count):
                if math.isinf(x[x_start + column]):
                    attributions[row_start + column] = math.inf
                elif not allows_missing:
                    attributions[row_start + column] = 0.0

        column = _find_top_column(attributions, row_start, column_count)
        min_attribution = max(attributions[row_start + column] * MIN_ATTRIBUTION_FRACTION, TINY)
        for _ in range(column_count if flags_cells else MAX_RANKED_CELLS):
            record = record_count * RECORD_LENGTH
            predictor = attributions[row_start + 2 * column_count + column]
            records[record + ROW] = row
            records[record + COLUMN] = column
            records[record + ATTRIBUTION] = attributions[row_start + column]
            records[record + OBSERVED] = x[x_start + column]
            records[record + EXPECTED] = attributions[row_start + column_count + column]
            records[record + PREDICTOR] = predictor
            has_predictor = 0 <= predictor < column_count
            records[record + PREDICTOR_VALUE] = (
                x[x_start + int(predictor)] if has_predictor else 0.0
            )
            records[record + PREDICTOR_TEXT] = records[record + SENTENCE] = NO_TEXT
            record_count += 1

            attributions[row_start + column] = -math.inf
            column = _find_top_column(attributions, row_start, column_count)
            attribution = attributions[row_start + column]
            if not (attribution > 0 if flags_cells else attribution >= min_attribution):
                break
    return record_count


def _find_top_column(attributions: Buffer, start: int, column_count: int) -> int:
    """Return the first column with the largest attribution. NaN counts as the smallest."""
    top_column, max_attribution = 0, -math.inf
    for column in range(column_count):
        if attributions[start + column] > max_attribution:
            top_column, max_attribution = column, attributions[start + column]
    return top_column
