"""Writes Excel workbooks."""

import datetime
import math
import re
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from duckoutlier.errors import InputError
from duckoutlier.io.paths import detect_file_format

# Excel's limits. One more row is taken by the header.
MAX_ROW_COUNT = 1_048_575
MAX_COLUMN_COUNT = 16_384
MAX_TEXT_LENGTH = 32_767
# A spreadsheet keeps this many significant digits of a number, and has no date before this year.
MAX_DIGIT_COUNT = 15
MIN_YEAR = 1900
HIGHLIGHT_COLOR = "FFE0B2"
# XML forbids these characters. A workbook encodes them as in _x001B_, so the underscore of a text
# that already has that form must be encoded too.
_NEEDS_ESCAPING = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def is_workbook(path: Path) -> bool:
    return detect_file_format(path) == "workbook"


def import_openpyxl() -> Any:
    try:
        import openpyxl
    except ModuleNotFoundError as error:
        raise InputError('workbooks need duckoutlier\'s extra "xlsx"') from error
    return openpyxl


def check_sheet_size(row_count: int, column_count: int = 0) -> None:
    """Raise InputError if a table of this size does not fit in a worksheet."""
    if row_count > MAX_ROW_COUNT or column_count > MAX_COLUMN_COUNT:
        raise InputError(
            f"a sheet holds {MAX_ROW_COUNT:,} rows of {MAX_COLUMN_COUNT:,} columns, and there are "
            f"{row_count:,} rows. Write CSV or Parquet"
        )


def write_workbook(
    path: Path, column_names: Sequence[str], rows: Iterable[tuple[Sequence[Any], Collection[int]]]
) -> None:
    """Write a workbook with one sheet.

    Args:
        rows: Each row's values, and the column indices of its cells to highlight.
    """
    openpyxl = import_openpyxl()
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet("rows")
    highlight = openpyxl.styles.PatternFill("solid", fgColor=HIGHLIGHT_COLOR)
    sheet.freeze_panes = "A2"
    for j, name in enumerate(column_names, 1):
        width = 70 if name.endswith("outlier_reason") else min(max(len(name) + 2, 12), 30)
        sheet.column_dimensions[openpyxl.utils.get_column_letter(j)].width = width

    def create_cell(value: Any, is_highlighted: bool) -> Any:
        value = _convert_value(value)
        if not is_highlighted and not isinstance(value, str):
            return value
        styled_cell = openpyxl.cell.WriteOnlyCell(sheet, value)
        if isinstance(value, str):
            styled_cell.data_type = "s"  # Otherwise =1+1 would be a formula, and #N/A an error.
        if is_highlighted:
            styled_cell.fill = highlight
        return styled_cell

    try:
        sheet.append([create_cell(name, False) for name in column_names])
        for values, highlighted in rows:
            sheet.append([create_cell(value, j in highlighted) for j, value in enumerate(values)])
    finally:
        workbook.save(path)  # Saving also removes openpyxl's temporary file.


def _convert_value(value: Any) -> Any:
    """Return `value`, or its escaped text if a spreadsheet could not store it exactly."""
    if isinstance(value, float) and math.isfinite(value):
        return value
    if (
        isinstance(value, int | Decimal)
        and len(Decimal(value).as_tuple().digits) <= MAX_DIGIT_COUNT
    ):
        return value
    if value is None or (isinstance(value, datetime.date) and value.year >= MIN_YEAR):
        return value
    text = _NEEDS_ESCAPING.sub(lambda match: f"_x{ord(match[0]):04X}_", str(value))
    if len(text) > MAX_TEXT_LENGTH:
        raise InputError(
            f"a cell of a sheet holds {MAX_TEXT_LENGTH:,} characters. Write CSV or Parquet"
        )
    return text
