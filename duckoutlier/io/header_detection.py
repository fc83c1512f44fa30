"""Detects a table's delimiter, its header and any title rows from the first rows of a file."""

import csv
import io
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from duckoutlier.core.columns import normalize_name
from duckoutlier.core.text_format import MISSING_TEXTS
from duckoutlier.io.options import ReadOptions

Record: TypeAlias = Sequence[str]

# A tie goes to the earlier delimiter. The comma is last, since it is often a decimal mark.
DELIMITERS = "\t;|,"
MAX_TITLE_ROW_COUNT = 30
# The number of rows below the title that are examined.
SAMPLED_ROW_COUNT = 200
_YEAR_RANGE = range(1800, 2201)
_NUMBER_PATTERN = re.compile(
    r"[^\w#]*\d[\d.,'\s]*(?:e[-+]?\d+)?\W*|[-+]?(?:inf|nan)", re.IGNORECASE
)


class HeaderLayout(NamedTuple):
    """Where a file's table starts, and the names of its columns."""

    skipped_row_count: int
    """The number of rows above the header, or above the first row of data if there is none."""
    has_header: bool
    names: tuple[str, ...]


def parse_first_records(text: str, dialect: Mapping[str, Any]) -> list[Record]:
    """Parse the records at the start of `text`. `dialect` has the arguments of `csv.reader`."""
    records: list[Record] = []
    try:
        for record in csv.reader(io.StringIO(text, newline=""), **dialect):
            records.append(record)
            if len(records) > MAX_TITLE_ROW_COUNT + SAMPLED_ROW_COUNT:
                break
    except csv.Error:
        pass  # The parse of the whole file reports the error, with its line number.
    return records


def detect_delimiter(text: str) -> str:
    r"""Return the delimiter that gives the most lines of `text` the same number of cells.

    >>> detect_delimiter("Prices, net\nname;price\na;1,50\nb;2,25\n")
    ';'
    """
    scores = {delimiter: _compute_consistency(text, delimiter) for delimiter in DELIMITERS}
    return max(scores, key=scores.__getitem__) if any(scores.values()) else ","


def _compute_consistency(text: str, delimiter: str) -> float:
    """Return the fraction of the records that have the modal length, or 0 if that length is 1."""
    records = parse_first_records(text, {"delimiter": delimiter})
    lengths = [len(record) for record in records if _count_filled_cells(record)]
    modal_length, record_count = Counter(lengths or [1]).most_common(1)[0]
    return record_count / len(lengths) if modal_length > 1 else 0


def detect_header_layout(records: Sequence[Record], options: ReadOptions) -> HeaderLayout:
    """Find the header among a file's first `records`, unless `options` already determine it.

    >>> records = [["Sales", ""], [], ["land", "2019"], ["a", "1.5"]]
    >>> tuple(detect_header_layout(records, ReadOptions()))
    (2, True, ('land', '2019'))
    """
    filled_indices = [
        index
        for index, record in enumerate(records)
        if index >= (options.skip or 0) and _count_filled_cells(record)
    ]
    if not filled_indices:
        return HeaderLayout(0, False, ())
    if options.skip is None:
        start_index = _find_table_start(records, filled_indices)
    else:
        start_index = filled_indices[0]
    first_record = records[start_index]
    has_header = options.header
    if has_header is None:
        body = [records[index] for index in filled_indices if index > start_index]
        has_header = _is_header(first_record, body) is not False
    names = _make_column_names(first_record if has_header else [""] * len(first_record))
    return HeaderLayout(start_index, has_header, names)


def _find_table_start(records: Sequence[Record], filled_indices: Sequence[int]) -> int:
    """Return the index of the first record below the title.

    Rows count as a title only if a clear header follows them, so no short row of data is dropped.

    Args:
        filled_indices: The indices of the `records` that are not blank.
    """
    cell_counts = {index: _count_filled_cells(records[index]) for index in filled_indices}
    typical_count = sorted(cell_counts.values())[len(filled_indices) * 3 // 4]
    for index in filled_indices[:MAX_TITLE_ROW_COUNT]:
        record = records[index]
        body = [records[i] for i in filled_indices if i > index]
        precedes_blank_line = bool(body) and index + 1 not in filled_indices
        if (
            typical_count == 1
            and precedes_blank_line
            and _has_no_numbers(record)
            and _has_no_numbers(body[0])
        ):
            continue  # This is a title, followed by a blank line and a single column's header.
        if 2 * cell_counts[index] > typical_count:
            max_count_above = max((cell_counts[i] for i in filled_indices if i < index), default=0)
            is_header = _is_header(record, body)
            if is_header or (is_header is None and max_count_above == 1):
                return index
            break
    return filled_indices[0]


def _is_header(record: Record, body: Sequence[Record]) -> bool | None:
    """Return whether `record` is the header of `body`, or None if no numeric column decides it."""
    header_cells = []
    body_cells = []
    for j, cell in enumerate(record):
        column = [row[j].strip() for row in body if j < len(row)]
        values = [value for value in column if value not in MISSING_TEXTS]
        is_numeric_column = 2 * sum(map(is_number, values)) > len(values)
        if is_numeric_column and cell.strip() not in MISSING_TEXTS:
            header_cells.append(cell.strip())
            body_cells += values
    if not header_cells:
        return None
    if not all(map(is_number, header_cells)):
        return True
    if not all(cell.isascii() and cell.isdigit() and len(cell) <= 4 for cell in header_cells):
        return False

    # Integers are a header in three cases: consecutive years; years above values that are mostly
    # not years; and consecutive integers from 0 or 1 above values that are not all integers.
    numbers = [int(cell) for cell in header_cells]
    consecutive_numbers = list(range(numbers[0], numbers[0] + len(numbers)))
    are_consecutive = len(numbers) > 1 and numbers == consecutive_numbers
    if all(number in _YEAR_RANGE for number in numbers):
        return are_consecutive or 2 * sum(map(_is_year, body_cells)) < len(body_cells)
    return are_consecutive and numbers[0] <= 1 and not all(cell.isdigit() for cell in body_cells)


def _make_column_names(cells: Record) -> tuple[str, ...]:
    """Name the empty header `cells` and number the duplicates, as DuckDB does.

    >>> _make_column_names(["", "a", "A "])
    ('column0', 'a', 'A_1')
    """
    digit_count = len(str(len(cells) - 1))
    names: dict[str, str] = {}
    for j, cell in enumerate(cells):
        name = stem = cell.strip() or f"column{j:0{digit_count}}"
        suffix = 0
        while normalize_name(name) in names:
            suffix += 1
            name = f"{stem}_{suffix}"
        names[normalize_name(name)] = name
    return tuple(names.values())


def _count_filled_cells(record: Record) -> int:
    return sum(bool(cell.strip()) for cell in record)


def is_number(cell: str) -> bool:
    """Return whether `cell` looks like a number, with any separators, sign or currency symbol."""
    return bool(_NUMBER_PATTERN.fullmatch(cell))


def _is_year(cell: str) -> bool:
    return len(cell) == 4 and cell.isdecimal() and int(cell) in _YEAR_RANGE


def _has_no_numbers(record: Record) -> bool:
    return not any(map(is_number, record))
