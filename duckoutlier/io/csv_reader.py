"""Reads a CSV file into a sheet of text, with a single parse by pyarrow."""

import csv
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.errors import InputError, format_count
from duckoutlier.io import header_detection, spooling
from duckoutlier.io.header_detection import HeaderLayout, Record
from duckoutlier.io.input_files import InputFile
from duckoutlier.io.options import ReadOptions
from duckoutlier.io.quoting import QuoteValidator, get_dialect
from duckoutlier.io.sheets import MAX_NOTE_COUNT, Sheet, drop_rows_without_data

# The layout is inferred from this much of the file.
SAMPLED_CHARACTER_COUNT = 1 << 20
# pyarrow parses this many bytes at a time, and so refuses a longer line.
BLOCK_BYTES = 1 << 22


def read_csv(file: InputFile, options: ReadOptions) -> Sheet:
    csv.field_size_limit(max(csv.field_size_limit(), BLOCK_BYTES))
    with file.open_text(options) as text:
        head = text.read(SAMPLED_CHARACTER_COUNT)
    delimiter = (options.delimiter or "").replace(r"\t", "\t") or header_detection.detect_delimiter(
        head
    )
    if len(delimiter.encode()) != 1 or delimiter in '\r\n"':
        raise InputError(
            f"--delimiter must be one ASCII character other than a quote, not {delimiter!r}. "
            "For a longer one, call read_csv in a CTE of the command sql"
        )
    dialect = get_dialect(delimiter, options)
    records = header_detection.parse_first_records(head, dialect)
    table_layout = header_detection.detect_header_layout(records, options)
    if not table_layout.names:
        raise InputError(f"{file.name} is empty")
    return _CsvParser(file, options, dialect, table_layout).parse(records)


class _CsvParser:
    """Parses the rows of the modal length with pyarrow, and the ragged rows with `csv`."""

    def __init__(
        self,
        file: InputFile,
        options: ReadOptions,
        dialect: Mapping[str, Any],
        table_layout: HeaderLayout,
    ) -> None:
        self._file, self._options, self._dialect = file, options, dialect
        self._layout, self._column_count = table_layout, len(table_layout.names)
        self._first_row = table_layout.skipped_row_count + table_layout.has_header
        self._ragged_records: dict[int, Record] = {}
        """By their index among the file's rows."""
        self._short_rows: list[int] = []

    def parse(self, head: Sequence[Record]) -> Sheet:
        # Some programs end every line but the header with a delimiter.
        lengths = [len(record) for record in head[self._first_row :]]
        modal_length = max([self._column_count, *lengths], key=lengths.count)
        cells = self._parse_rows(max(modal_length, self._column_count))
        cells = self._insert_ragged_records(cells)[self._first_row :]
        if any(column.null_count < len(cells) for column in cells.columns[self._column_count :]):
            self._check_records(checks_lengths=True)
        cells = cells.select(range(self._column_count)).rename_columns(self._layout.names)

        short_rows = [index - self._first_row for index in self._short_rows]
        sheet = Sheet(self._file.name, self._layout, self._dialect["delimiter"], cells)
        sheet = drop_rows_without_data(sheet, short_rows)
        if invalid_rows := set(short_rows) - set(sheet.dropped_rows.tolist()):
            index = self._first_row + min(invalid_rows)
            raise self._create_length_error(index, self._ragged_records[index])
        return sheet

    def _parse_rows(self, cell_count: int) -> pa.Table:
        import pyarrow.csv

        names, dialect = [str(j) for j in range(cell_count)], self._dialect
        quote_check = QuoteValidator(dialect)
        # Only without threads does pyarrow know the number of a ragged row.
        read_options = pyarrow.csv.ReadOptions(
            use_threads=False, block_size=BLOCK_BYTES, column_names=names
        )
        parse_options = pyarrow.csv.ParseOptions(
            delimiter=dialect["delimiter"],
            quote_char=dialect["quotechar"] or False,
            escape_char=dialect["escapechar"] or False,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=self._collect_ragged_row,
        )
        convert_options = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
        )
        try:
            with self._file.open_utf8(self._options) as stream:
                checked = pa.TransformInputStream(stream, quote_check.check_block)
                reader = pyarrow.csv.open_csv(checked, read_options, parse_options, convert_options)
                cells = spooling.collect_batches(reader, reader.schema)
        except (pa.ArrowInvalid, UnicodeError):
            self._check_records(checks_lengths=True)
            raise
        if not quote_check.is_well_formed:
            self._check_records(checks_lengths=False)
        return cells

    def _collect_ragged_row(self, row: Any) -> str:
        index, record = row.number - 1, next(csv.reader([row.text], **self._dialect), [])
        if index >= self._first_row and any(map(str.strip, record)):
            if len(record) < self._column_count:
                self._short_rows.append(index)
            has_extra_cells = any(map(str.strip, record[self._column_count :]))
            if has_extra_cells or len(self._short_rows) > MAX_NOTE_COUNT:
                return "error"
        self._ragged_records[index] = record
        return "skip"

    def _insert_ragged_records(self, cells: pa.Table) -> pa.Table:
        """Return `cells` with a row for each of the file's, padded or cut to the same length."""
        if not self._ragged_records:
            return cells
        records = self._ragged_records.values()
        columns = [
            arrow.from_strings([record[j] if j < len(record) else None for record in records])
            for j in range(cells.num_columns)
        ]
        ragged = pa.Table.from_arrays(columns, cells.column_names).cast(cells.schema)
        is_ragged = np.zeros(len(cells) + len(ragged), bool)
        is_ragged[list(self._ragged_records)] = True
        run_ends = [*(np.flatnonzero(np.diff(is_ragged)) + 1).tolist(), len(is_ragged)]
        parts, starts = [], {False: 0, True: 0}
        for start, end in itertools.pairwise([0, *run_ends]):
            is_ragged_run = bool(is_ragged[start])
            source = ragged if is_ragged_run else cells
            parts.append(source.slice(starts[is_ragged_run], end - start))
            starts[is_ragged_run] += end - start
        merged = pa.concat_tables(parts)
        return merged.combine_chunks() if len(parts) > MAX_NOTE_COUNT else merged

    def _check_records(self, checks_lengths: bool) -> None:
        """Raise an InputError that names the first faulty line, if there is one. pyarrow accepts
        stray quotes, and its own errors name no cause."""
        with self._file.open_text(self._options) as text:
            for _ in itertools.islice(csv.reader(text, **self._dialect), self._first_row):
                pass
            index = self._first_row
            try:
                for record in csv.reader(text, strict=True, **self._dialect):
                    is_short = len(record) < self._column_count and any(map(str.strip, record))
                    is_long = any(map(str.strip, record[self._column_count :]))
                    if checks_lengths and (is_short or is_long):
                        raise self._create_length_error(index, record)
                    index += 1
            except csv.Error as error:
                advice = self._options.describe_option("--quoting", "quote or escape")
                raise InputError(
                    f"line {index + 1:,} of {self._file.name} has an unclosed or stray quote. "
                    f"Correct it, or {advice}"
                ) from error

    def _create_length_error(self, index: int, record: Record) -> InputError:
        advice = self._options.describe_option("--delimiter or --skip", "delim or skip")
        return InputError(
            f"line {index + 1:,} of {self._file.name} has {format_count(len(record), 'cell')}, "
            f"but the header has {self._column_count:,}. Correct it, or {advice}"
        )
