"""A worksheet as a sheet of text."""

import datetime
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.errors import InputError, format_suggestion
from duckoutlier.io import header_detection
from duckoutlier.io.input_files import InputFile
from duckoutlier.io.options import ReadOptions
from duckoutlier.io.paths import get_extension
from duckoutlier.io.sheets import Sheet, drop_rows_without_data
from duckoutlier.io.workbooks import import_openpyxl

# A worksheet with numbers in fewer of its first rows holds notes, and no table.
MIN_NUMERIC_ROW_COUNT = 3
# Rows become Arrow arrays in batches of this many, since Python's objects are ten times as large.
BATCH_ROW_COUNT = 10_000

# In read-only mode, openpyxl reports neither merged cells nor a formula beside its saved value.
_MERGED_RANGE = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_FORMULA_CELL = re.compile(
    rb"<(?:\w+:)?c (?P<attributes>[^>]*)><(?:\w+:)?f\b[^>]*?(?:/>|>[^<]*</[^>]+>)"
    rb"(?:<(?:\w+:)?v>(?P<value>[^<]*))?"
)


def read_workbook(file: InputFile, sheet_name: str | None, options: ReadOptions) -> Sheet:
    """Read the worksheet `sheet_name`, or the only one that holds a table."""
    book, content = _open_workbook(file)
    with closing(book), zipfile.ZipFile(content) as archive:
        for worksheet in book.worksheets:
            worksheet.reset_dimensions()  # Some programs state too few rows.
        worksheet = _choose_worksheet(book.worksheets, sheet_name, file.name)
        xml = archive.read(worksheet._worksheet_path)
        _require_saved_values(xml, archive.read("xl/workbook.xml"), file.name)
        rows = _fill_merged_cells(worksheet.iter_rows(values_only=True), _MERGED_RANGE.findall(xml))
        return _create_sheet(file.name, rows, options)


def list_sheet_names(file: InputFile) -> list[str]:
    """Return the names of the visible worksheets."""
    book, _ = _open_workbook(file)
    with closing(book):
        return [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]


def _open_workbook(file: InputFile) -> tuple[Any, io.BytesIO]:
    """Return openpyxl's workbook, and the file's content."""
    if get_extension(file.name) in (".xls", ".ods"):
        raise InputError(f"{file.name} cannot be read. Save it as .xlsx or as CSV")
    with file.open_bytes() as stream:
        content = io.BytesIO(stream.read())
    try:
        with warnings.catch_warnings(action="ignore"):  # They are about styles.
            book = import_openpyxl().load_workbook(content, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError) as error:
        raise InputError(f"{file.name} is no workbook, or it is damaged or encrypted") from error
    return book, content


def _choose_worksheet(worksheets: Sequence[Any], name: str | None, file_name: str) -> Any:
    if name is not None:
        for worksheet in worksheets:
            if worksheet.title.lower() == name.lower():
                return worksheet
        suggestion = format_suggestion(name, (worksheet.title for worksheet in worksheets))
        raise InputError(f'{file_name} has no sheet "{name}".{suggestion}')
    visible = [worksheet for worksheet in worksheets if worksheet.sheet_state == "visible"]
    tables = [
        sheet for sheet in visible if _count_rows_with(sheet, int | float) >= MIN_NUMERIC_ROW_COUNT
    ]
    tables = tables or [sheet for sheet in visible if _count_rows_with(sheet, int | float | str)]
    if len(tables) > 1:
        raise InputError(
            f"{file_name} has several sheets: {', '.join(table.title for table in tables)}. "
            f"Choose one with --sheet, or as in '{PurePath(file_name).name}#{tables[0].title}'"
        )
    return (tables or worksheets)[0]


def _count_rows_with(worksheet: Any, cell_type: Any) -> int:
    rows = worksheet.iter_rows(max_row=header_detection.SAMPLED_ROW_COUNT, values_only=True)
    return sum(any(isinstance(cell, cell_type) for cell in row) for row in rows)


def _require_saved_values(sheet_xml: bytes, book_xml: bytes, file_name: str) -> None:
    """openpyxl saves a formula without a value. XlsxWriter saves 0, and asks for recalculation."""
    if not re.search(rb"[<:]f[ >]", sheet_xml):
        return
    formulas = _FORMULA_CELL.findall(sheet_xml)
    unsaved = [tag for tag, value in formulas if not value and b't="str"' not in tag]
    if b'fullCalcOnLoad="1"' in book_xml and all(value == b"0" for _, value in formulas):
        unsaved = [tag for tag, _ in formulas]
    if unsaved:
        reference = re.search(rb'\br="(\w+)"', unsaved[0])
        cell = f"cell {reference[1].decode()}" if reference else "a cell"
        raise InputError(
            f"{cell} of {file_name} has a formula without a saved value. "
            "Open the workbook in a spreadsheet program, recalculate it, and save it"
        )


def _fill_merged_cells(rows: Iterable[Sequence[Any]], ranges: Iterable[bytes]) -> Iterator[Any]:
    """Give a merged cell's value to each of its rows, in its first column."""
    spans: dict[int, list[tuple[int, int]]] = {}
    for cell_range in ranges:
        column, first_row, _, last_row = import_openpyxl().utils.range_boundaries(
            cell_range.decode()
        )
        spans.setdefault(first_row, []).append((column - 1, last_row))
    active: dict[int, tuple[int, Any]] = {}
    for number, row in enumerate(rows, 1):
        for column, last_row in spans.get(number, ()):
            active[column] = last_row, row[column] if column < len(row) else None
        active = {column: span for column, span in active.items() if span[0] >= number}
        cells = [*row, *[None] * (max(active, default=-1) + 1 - len(row))]
        for column, (_, value) in active.items():
            cells[column] = value
        yield cells


def _create_sheet(name: str, rows: Iterator[Sequence[Any]], options: ReadOptions) -> Sheet:
    head = list(
        itertools.islice(
            rows, header_detection.MAX_TITLE_ROW_COUNT + header_detection.SAMPLED_ROW_COUNT
        )
    )
    column_count = max(map(len, head), default=0)
    records = [[*map(_format_value, row), *[""] * (column_count - len(row))] for row in head]
    table_layout = header_detection.detect_header_layout(records, options)
    if not table_layout.names:
        raise InputError(f"{name} is empty")

    row_count = table_layout.skipped_row_count + table_layout.has_header
    body = itertools.islice(itertools.chain(head, rows), row_count, None)
    texts: list[list[pa.Array]] = [[] for _ in range(column_count)]
    is_number: list[list[bool]] = [[] for _ in range(column_count)]
    while batch := list(itertools.islice(body, BATCH_ROW_COUNT)):
        for number, row in enumerate(batch, row_count + 1):
            if any(_format_value(value).strip() for value in row[column_count:]):
                raise InputError(f"row {number:,} of {name} has a cell to the right of the table")
        row_count += len(batch)
        for j in range(column_count):
            values = [row[j] if j < len(row) else None for row in batch]
            texts[j].append(arrow.from_strings(list(map(_format_value, values))).cast(pa.string()))
            is_number[j] += [type(value) in (int, float) for value in values]

    names = list(table_layout.names)
    cells = pa.Table.from_arrays([pa.chunked_array(chunks, pa.string()) for chunks in texts], names)
    masks = {name: np.array(mask, bool) for name, mask in zip(names, is_number, strict=True)}
    return drop_rows_without_data(Sheet(name, table_layout, None, cells, masks))


def _format_value(value: Any) -> str:
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, str):
        return re.sub("_x(00[01][0-9A-F])_", lambda code: chr(int(code[1], 16)), value)
    return "" if value is None else str(value)
