"""JSON files as columns. DuckDB reads them, since pyarrow takes neither arrays nor mixed types."""

import glob
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.core.columns import Column, normalize_name
from duckoutlier.engines.sql.quoting import join_commas, quote_identifier, quote_string
from duckoutlier.errors import InputError
from duckoutlier.io import spooling
from duckoutlier.io.fields import RawColumn
from duckoutlier.io.input_files import InputFile
from duckoutlier.io.options import ReadOptions
from duckoutlier.io.paths import FILE_NAME_COLUMN
from duckoutlier.io.relation import JSON_ARGUMENTS, get_relation_columns
from duckoutlier.numerics import Array
from duckoutlier.parsing.lossless_casts import TypedValues
from duckoutlier.parsing.texts import to_mask

# No date has this format, so dates are left as text.
_NO_DATES = "dateformat = '-', timestampformat = '-'"
# As text, a long integer keeps its digits and an identifier its letter case.
_NUMBER_TYPES = ("DOUBLE", "HUGEINT", "UBIGINT")
_OTHER_TEXT_TYPES = ("VARCHAR", "UUID", "TIME", '"NULL"')


def read_json(files: Sequence[InputFile], options: ReadOptions) -> tuple[list[RawColumn], Array]:
    """Return the columns of all `files`, and each file's number of rows."""
    with tempfile.TemporaryDirectory(prefix="duckoutlier-") as directory, duckdb.connect() as con:
        con.execute("SET enable_progress_bar = false")
        # DuckDB reads only UTF-8 without a byte order mark.
        paths = [str(Path(directory, str(index))) for index in range(len(files))]
        for file, path in zip(files, paths, strict=True):
            with file.open_text(options) as text, open(path, "w", encoding="utf-8") as copy:
                shutil.copyfileobj(text, copy)
        if not any(Path(path).stat().st_size for path in paths):
            raise InputError(f"{files[0].name} is empty")
        path_list = join_commas(quote_string(glob.escape(path)) for path in paths)
        arguments = f"[{path_list}], hive_partitioning = false, {_NO_DATES}"
        columns = get_relation_columns(con.sql(f"FROM read_json({arguments}, {JSON_ARGUMENTS})"))
        selected = join_commas(
            map(_write_text_sql, columns),
            map(_write_is_number_sql, columns),
            f"parse_filename({FILE_NAME_COLUMN})::BIGINT",
        )
        scan = (
            f"read_json({arguments}, {_write_types_sql(columns)}, filename = '{FILE_NAME_COLUMN}')"
        )
        reader = con.sql(f"SELECT {selected} FROM {scan}").to_arrow_reader()
        table = spooling.collect_batches(reader, reader.schema)
    raw_columns = [
        _create_raw_column(column, table[j], table[len(columns) + j])
        for j, column in enumerate(columns)
    ]
    file_indices = arrow.to_numpy(table.columns[-1], np.int64)
    return raw_columns, np.bincount(file_indices, minlength=len(files))


def _write_types_sql(columns: Sequence[Column]) -> str:
    # DuckDB renames keys that differ only in case, and would not find them by their new names.
    names = {normalize_name(column.name) for column in columns}
    if any(re.sub(r"_\d+$", "", name) in names - {name} for name in names):
        return JSON_ARGUMENTS
    text_types = (*_NUMBER_TYPES, *_OTHER_TEXT_TYPES)
    types = (
        f"{quote_string(column.name)}: "
        f"{quote_string('VARCHAR' if column.type in text_types else column.type)}"
        for column in columns
    )
    return f"columns = {{{join_commas(types)}}}"


def _write_text_sql(column: Column) -> str:
    name = quote_identifier(column.name)
    if column.type in ("BIGINT", "BOOLEAN"):
        return name
    if column.type in (*_NUMBER_TYPES, *_OTHER_TEXT_TYPES):
        return f"{name}::VARCHAR"
    return f"({name} ->> '$')" if column.type == "JSON" else f"to_json({name})::VARCHAR"


def _write_is_number_sql(column: Column) -> str:
    name = quote_identifier(column.name)
    if column.type == "JSON":
        return f"json_type({name}) IN ('BIGINT', 'UBIGINT', 'DOUBLE')"
    return f"{name} IS NOT NULL" if column.type in _NUMBER_TYPES else "FALSE"


def _create_raw_column(column: Column, cells: pa.ChunkedArray, is_number: pa.Array) -> RawColumn:
    if column.type not in (*_NUMBER_TYPES, *_OTHER_TEXT_TYPES, "JSON"):
        return RawColumn(column.name, TypedValues(column.type, cells))
    is_declared_text = column.type in _OTHER_TEXT_TYPES
    return RawColumn(
        column.name, TypedValues("VARCHAR", cells), to_mask(is_number), is_declared_text
    )
