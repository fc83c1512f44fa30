"""The one reader of CSV, JSON and workbook files, for SQL, Python and the command line.

A file is parsed once, while a statement is bound, and its columns are cached as Arrow arrays.
"""

import hashlib
import logging
import re
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.core.column_selection import UNNAMED_COLUMN_PATTERN
from duckoutlier.core.columns import normalize_name
from duckoutlier.errors import InputError, strip_error_prefix
from duckoutlier.io import spooling, totals
from duckoutlier.io.csv_reader import read_csv
from duckoutlier.io.fields import Field, RawColumn, infer_fields
from duckoutlier.io.input_files import InputFile, check_encoding
from duckoutlier.io.json_reader import read_json
from duckoutlier.io.options import ReadOptions
from duckoutlier.io.paths import HivePartition, LocalFiles, detect_file_format, find_partitions
from duckoutlier.io.sheets import Sheet
from duckoutlier.io.workbook_reader import read_workbook
from duckoutlier.numerics import Array
from duckoutlier.parsing.inference import SCREENING_ROW_COUNT, FormatHints
from duckoutlier.parsing.lossless_casts import TypedValues

# One statement binds its sources several times, and a notebook reads the same file again. Older
# entries are evicted past this many, or past `spooling.MAX_MEMORY_BYTES` of text.
MAX_CACHED_TABLES = 16

logger = logging.getLogger(__name__)


class FileSet(NamedTuple):
    """The files that a source names."""

    pattern: str
    files: tuple[InputFile, ...]
    sheet_name: str | None
    options: ReadOptions

    @classmethod
    def from_local(cls, local: LocalFiles, options: ReadOptions) -> "FileSet":
        opened_paths.update(local.paths)
        files = tuple(InputFile(str(path)) for path in local.paths)
        return cls(local.pattern, files, local.sheet, options)

    def compute_version(self) -> Hashable:
        """Return a key that changes when the files or the options do."""
        versions: list[Hashable] = []
        for file in self.files:
            if file.content is None:
                stat = Path(file.name).stat()
                versions += [stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
            else:
                versions.append(hashlib.sha256(file.content).hexdigest())
            versions.append(file.name)
        return self.pattern, self.sheet_name, self.options, *versions


@dataclass(frozen=True, eq=False)
class FileTable:
    fields: Sequence[Field]
    row_count: int
    total_rows: tuple[int, ...]
    """The indices of the rows of totals."""
    sheets: Sequence[Sheet]
    options: ReadOptions
    version: Hashable
    byte_count: int


opened_paths: set[Path] = set()
_cache = OrderedDict[Hashable, FileTable]()
_cache_lock = threading.Lock()


def read_files(file_set: FileSet) -> FileTable:
    """Return the parsed files, from the cache unless they or the options have changed."""
    try:
        version = file_set.compute_version()
        table = get_cached_table(version) or _parse_files(file_set, version)
    except (duckdb.Error, OSError, pa.ArrowInvalid) as error:
        # DuckDB names a temporary copy of the file, which means nothing to the user.
        message = re.sub(' in file ".*?",', "", strip_error_prefix(error).splitlines()[0])
        raise InputError(f"{file_set.pattern} cannot be read: {message}") from error
    with _cache_lock:
        _cache[version] = table
        _cache.move_to_end(version)
        while len(_cache) > MAX_CACHED_TABLES or _count_older_bytes() > spooling.MAX_MEMORY_BYTES:
            _cache.popitem(last=False)
    return table


def _count_older_bytes() -> int:
    """Return the size of the cached tables except the newest. Memory-mapped tables do not count,
    since the operating system evicts their pages."""
    sizes = [table.byte_count for table in _cache.values()][:-1]
    return sum(size for size in sizes if size <= spooling.MAX_MEMORY_BYTES)


def get_cached_table(version: Hashable) -> FileTable | None:
    return _cache.get(version)


def clear_cache() -> None:
    with _cache_lock:
        _cache.clear()
    opened_paths.clear()


def _parse_files(file_set: FileSet, version: Hashable) -> FileTable:
    pattern, files, sheet_name, options = file_set
    check_encoding(options.encoding)
    file_format = detect_file_format(pattern) or detect_file_format(files[0].name)
    sheets = []
    if file_format == "json":
        columns, row_counts = read_json(files, options)
    else:
        for file in files:
            if detect_file_format(file.name) == "workbook":
                sheets.append(read_workbook(file, sheet_name, options))
            else:
                sheets.append(read_csv(file, options))
        columns = _concatenate_sheets(sheets)
        row_counts = np.array([len(sheet.cells) for sheet in sheets])
    file_names = [file.name for file in files]
    partitions = find_partitions(pattern, file_names, [column.name for column in columns])
    columns += [
        _create_partition_column(partition, file_names, row_counts) for partition in partitions
    ]

    has_one_sheet = len(sheets) == 1
    row_count = int(row_counts.sum())
    delimiters = {sheet.delimiter for sheet in sheets}
    delimiter = None
    if ";" in delimiters:
        delimiter = ";"
    elif delimiters <= {",", None}:
        delimiter = ","
    hints = FormatHints(
        options.decimal_mark,
        options.date_order,
        (*options.missing, *(_find_total_labels(columns) if has_one_sheet else ())),
        delimiter=delimiter,
    )
    fields = infer_fields(columns, hints)
    total_rows = _find_total_rows(fields) if has_one_sheet else ()
    byte_count = sum(column.values.array.get_total_buffer_size() for column in columns)
    logger.info("read %s: %d rows of %d columns", pattern, row_count, len(fields))
    return FileTable(fields, row_count, total_rows, sheets, options, version, byte_count)


def _concatenate_sheets(sheets: Sequence[Sheet]) -> list[RawColumn]:
    """Join the sheets' columns by name, in any letter case. Empty unnamed columns are dropped."""
    names_by_sheet = [
        {normalize_name(name): name for name in sheet.layout.names} for sheet in sheets
    ]
    first_spellings: dict[str, str] = {}
    for names in names_by_sheet:
        first_spellings |= {key: name for key, name in names.items() if key not in first_spellings}
    has_typed_numbers = any(sheet.typed_numbers for sheet in sheets)

    columns = []
    for key, name in first_spellings.items():
        chunks, masks = list[pa.Array](), []
        for sheet, names in zip(sheets, names_by_sheet, strict=True):
            row_count, spelling = len(sheet.cells), names.get(key, "")
            chunks += sheet.cells[spelling].chunks if spelling else [pa.nulls(row_count, "string")]
            masks.append(sheet.typed_numbers.get(spelling, np.zeros(row_count, bool)))
        texts = pa.chunked_array([chunk for chunk in chunks if len(chunk)], pa.string())
        if not (UNNAMED_COLUMN_PATTERN.fullmatch(name) and 0 < len(texts) == texts.null_count):
            typed_numbers = np.concatenate(masks) if has_typed_numbers else None
            columns.append(RawColumn(name, TypedValues("VARCHAR", texts), typed_numbers))
    return columns


def _create_partition_column(
    partition: HivePartition, file_names: Sequence[str], row_counts: Array
) -> RawColumn:
    values = arrow.from_strings(list(map(partition.get_value, file_names))).cast(pa.string())
    chunks = [
        pa.repeat(value, row_count)
        for value, row_count in zip(values, row_counts.tolist(), strict=True)
        if row_count
    ]
    return RawColumn(partition.name, TypedValues("VARCHAR", pa.chunked_array(chunks, pa.string())))


def _find_total_labels(columns: Sequence[RawColumn]) -> list[str]:
    last_row = (text for column in columns for text in column.values.array[-1:].to_pylist())
    return [
        text.strip() for text in last_row if text and re.fullmatch(totals.TOTAL_LABEL_PATTERN, text)
    ]


def _find_total_rows(fields: Sequence[Field]) -> tuple[int, ...]:
    table = pa.Table.from_arrays(
        [field.lossless.array for field in fields], [field.name for field in fields]
    )
    end_rows = pa.concat_tables([table[:-1][:SCREENING_ROW_COUNT], table[-1:]])
    text_formats = [field.inference.text_format for field in fields]
    return totals.find_total_rows(end_rows, lambda: table, text_formats)
