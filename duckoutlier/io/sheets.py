"""The table of one CSV file or worksheet, without the rows around it that hold no data."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.core.text_format import MISSING_TEXTS
from duckoutlier.io.header_detection import SAMPLED_ROW_COUNT, HeaderLayout, is_number
from duckoutlier.numerics import Array
from duckoutlier.parsing import compute
from duckoutlier.parsing.texts import to_mask

# Notes below a table are looked for in this many rows.
MAX_NOTE_COUNT = 100
# A longer text below the header is no unit.
MAX_UNIT_LENGTH = 20
_NOTE_START = re.compile(
    r"\s*(?:(?:data )?sources?\b|(?:foot)?notes?\b|exported\b|generated\b|downloaded\b|copyright\b"
    r"|[*†‡©]+ ?\w|[(\[]?\d{1,2}[)\]] \w)",
    re.IGNORECASE,
)
_BRACKETED = re.compile(r"[(\[].*[)\]]")


@dataclass(frozen=True)
class Sheet:
    name: str
    layout: HeaderLayout
    delimiter: str | None
    cells: pa.Table
    """Text, with NULL for an empty cell."""
    typed_numbers: Mapping[str, Array] = field(default_factory=dict)
    """By column, the mask of the cells that a workbook stores as numbers."""
    dropped_rows: Array = field(default_factory=lambda: np.zeros(0, np.intp))
    """The sorted indices of the rows below the header that are not in `cells`."""
    has_units_row: bool = False
    note_count: int = 0

    def get_row_numbers(self, row_numbers: Iterable[int]) -> dict[int, int]:
        """Map rows of `cells` to the numbers that a spreadsheet shows. Both count from 1."""
        first_number = self.layout.skipped_row_count + self.layout.has_header
        kept_above = self.dropped_rows - np.arange(len(self.dropped_rows))
        return {
            row_number: first_number + row_number + int(np.searchsorted(kept_above, row_number))
            for row_number in row_numbers
        }


def drop_rows_without_data(sheet: Sheet, short_rows: Sequence[int] = ()) -> Sheet:
    """Return `sheet` without its blank rows, a row of units, and the notes below the table.

    Args:
        short_rows: The indices of the rows that had too few cells and were padded.
    """
    cells = sheet.cells
    # In a single column, an empty line is a missing value.
    is_dropped = _find_blank_rows(cells) if cells.num_columns > 1 else np.zeros(len(cells), bool)
    filled_rows = np.flatnonzero(~is_dropped)
    first_rows = _read_rows(cells, filled_rows[:SAMPLED_ROW_COUNT])
    has_units_row = sheet.layout.has_header and _is_units_row(first_rows)
    note_count = (
        _count_notes(cells, filled_rows, first_rows, short_rows) if cells.num_columns > 1 else 0
    )
    is_dropped[filled_rows[: int(has_units_row)]] = True
    is_dropped[filled_rows[len(filled_rows) - note_count :]] = True
    if not is_dropped.any():
        return sheet
    return replace(
        sheet,
        cells=_keep_rows(cells, ~is_dropped),
        typed_numbers={name: mask[~is_dropped] for name, mask in sheet.typed_numbers.items()},
        dropped_rows=np.flatnonzero(is_dropped),
        has_units_row=has_units_row,
        note_count=note_count,
    )


def _find_blank_rows(cells: pa.Table) -> Array:
    is_blank = np.ones(len(cells), bool)
    for column in cells.columns:
        if not is_blank.any():
            break
        is_blank &= to_mask(column.is_null()) | to_mask(compute.utf8_is_space(column))
    return is_blank


def _keep_rows(cells: pa.Table, mask: Array) -> pa.Table:
    """Filter `cells`. A batch that loses no row is not copied, since it may be memory-mapped."""
    batches, start = [], 0
    for batch in cells.to_batches():
        is_kept = mask[start : start + len(batch)]
        start += len(batch)
        batches.append(batch if is_kept.all() else batch.filter(arrow.from_booleans(is_kept)))
    return pa.Table.from_batches(batches, cells.schema)


def _read_rows(cells: pa.Table, indices: Array) -> list[list[str]]:
    if not len(indices):
        return []
    window = cells[indices[0] : indices[-1] + 1].take(arrow.from_numpy(indices - indices[0]))
    columns = (column.to_pylist() for column in window.columns)
    return [[(cell or "").strip() for cell in row] for row in zip(*columns, strict=True)]


def _holds_numbers(rows: Sequence[Sequence[str]], column: int) -> bool:
    values = [row[column] for row in rows if row[column] not in MISSING_TEXTS]
    return 2 * sum(map(is_number, values)) > len(values)


def _is_units_row(first_rows: Sequence[Sequence[str]]) -> bool:
    """Return whether the first row has short, non-recurring texts above the numeric columns."""
    if len(first_rows) < 2 or any(is_number(cell) for cell in first_rows[0]):
        return False
    first, body = first_rows[0], first_rows[1:]
    numeric_columns = [j for j in range(len(first)) if _holds_numbers(body, j)]
    units = {j: first[j] for j in numeric_columns if first[j] not in MISSING_TEXTS}
    if not units or 2 * len(units) < len(numeric_columns):
        return False
    if any(len(unit) > MAX_UNIT_LENGTH for unit in units.values()):
        return False
    if all(any(row[j] == unit for row in body) for j, unit in units.items()):
        return False
    # A row of data whose only number is invalid has its other cells filled.
    other_cells = [cell for j, cell in enumerate(first) if j not in units]
    is_bare = len(first) > 1 and not any(other_cells)
    return is_bare or len(set(units.values())) > 1 or all(map(_BRACKETED.fullmatch, units.values()))


def _count_notes(
    cells: pa.Table,
    filled_rows: Array,
    first_rows: Sequence[Sequence[str]],
    short_rows: Sequence[int],
) -> int:
    """Return how many of the last rows are notes: rows with one text, from the first such row that
    cannot be a record whose other cells are missing."""
    indices, note_count = filled_rows[1:][-MAX_NOTE_COUNT:], 0
    if not len(indices) or sum(map(bool, _read_rows(cells, indices[-1:])[0])) > 2:
        return 0
    is_double_spaced = 2 * np.count_nonzero(np.diff(filled_rows) > 1) > len(filled_rows)
    previous_indices = filled_rows[-len(indices) - 1 : -1]
    rows = zip(indices.tolist(), previous_indices.tolist(), _read_rows(cells, indices), strict=True)
    for count, (index, previous_index, row) in enumerate(reversed(list(rows)), 1):
        texts = [cell for cell in row if cell]
        is_labelled = bool(_NOTE_START.match(texts[0]))
        if len(texts) > 1 + is_labelled or is_number(texts[-1]):
            break
        is_prose = " " in texts[0] and any(map(str.isalpha, texts[0].split()))
        is_misplaced = index in short_rows or _holds_numbers(first_rows, row.index(texts[0]))
        is_apart = index - previous_index > 1 and not is_double_spaced
        if is_labelled or is_apart or (is_prose and is_misplaced):
            note_count = count
    return note_count
