"""Scanning a file that `io.files` has parsed, through UDFs that return slices of its columns.

A temporary copy for DuckDB to read would lie outside the connection's `allowed_directories`.
"""

import hashlib
import itertools
import secrets
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.engines.duckdb.query_state import SOURCE_CHANGED_MESSAGE
from duckoutlier.engines.sql.quoting import join_commas, quote_identifier
from duckoutlier.errors import InputError
from duckoutlier.io import files
from duckoutlier.io.column_versions import ChosenColumn, Version, get_values
from duckoutlier.io.files import FileTable
from duckoutlier.parsing.lossless_casts import ARROW_TYPES

# A UDF has one return type, so each returns this many columns of one type.
COLUMNS_PER_CALL = 16
# A prepared statement needs its entries for as long as it lives. Each has a few hundred bytes.
MAX_REGISTERED_CALLS = 10_000
_FIELD_NAMES = [f"f{index}" for index in range(COLUMNS_PER_CALL)]
_UDF_NAMES = {name: f"read_{name.lower().replace(' ', '_')}" for name in ARROW_TYPES}
# A token grants read access to its file, so it must not be computable from the file's path.
_TOKEN_KEY = secrets.token_bytes(16)


class _ReadCall(NamedTuple):
    """What one UDF call in a scan reads. The SQL refers to it by a token."""

    table_version: Hashable
    reload_table: Callable[[], FileTable]
    """Parses the file again, if the table has been evicted from the cache."""
    columns: Sequence[tuple[int, Version]]
    """The index of each field, and the version of its values."""


_calls_by_token = OrderedDict[str, _ReadCall]()
_calls_lock = threading.Lock()


def write_scan(
    table: FileTable, reload_table: Callable[[], FileTable], chosen: Sequence[ChosenColumn]
) -> str:
    """Return a FROM item with the rows of `table` in order, and a column for each of `chosen`.

    Args:
        table: The parsed file.
        reload_table: Parses the file again, if `table` has been evicted when the query runs.
        chosen: For each of the table's fields, the column and the version of its values.
    """

    def get_transport_type(column_index: int) -> str:
        """Return the type in which a UDF returns the column. Other types are passed as JSON."""
        type_name = chosen[column_index].column.type
        return type_name if type_name in ARROW_TYPES else "VARCHAR"

    udf_calls: list[str] = []
    values_sql: dict[int, str] = {}
    indices_by_type = sorted(range(len(chosen)), key=get_transport_type)
    for type_name, same_type_indices in itertools.groupby(indices_by_type, get_transport_type):
        while indices := list(itertools.islice(same_type_indices, COLUMNS_PER_CALL)):
            columns = [(index, chosen[index].version) for index in indices]
            token = _register_call(_ReadCall(table.version, reload_table, columns))
            alias = f"b{len(udf_calls)}"
            udf_calls.append(f"duckoutlier_{_UDF_NAMES[type_name]}('{token}', range) AS {alias}")
            for index, field_name in zip(indices, _FIELD_NAMES, strict=False):
                values_sql[index] = f"{alias}.{field_name}"

    select_list = []
    for index, (column, _) in enumerate(chosen):
        cast = "" if column.type in ARROW_TYPES else f"::JSON::{column.type}"
        select_list.append(f"{values_sql[index]}{cast} AS {quote_identifier(column.name)}")
    structs = f"SELECT {join_commas(udf_calls)} FROM range({table.row_count})"
    return f"(SELECT {join_commas(select_list)} FROM ({structs}))"


def _register_call(call: _ReadCall) -> str:
    """Return the call's token. Equal calls get equal tokens, so that cached plans are reused."""
    description = repr((call.table_version, call.columns)).encode()
    token = hashlib.blake2b(description, digest_size=16, key=_TOKEN_KEY).hexdigest()
    with _calls_lock:
        _calls_by_token[token] = call
        _calls_by_token.move_to_end(token)
        if len(_calls_by_token) > MAX_REGISTERED_CALLS:
            _calls_by_token.popitem(last=False)
    return token


def get_file_table(version: Hashable, reload_table: Callable[[], FileTable]) -> FileTable:
    """Return the parsed table of this `version`. Raise InputError if the file has changed."""
    table = files.get_cached_table(version) or reload_table()
    if table.version != version:
        raise InputError(SOURCE_CHANGED_MESSAGE)
    return table


def _read_rows(arrow_type: pa.DataType, tokens: Any, row_indices: Any) -> pa.Array:
    """Return a STRUCT of the call's columns at `row_indices`, which are in ascending order."""
    call = _calls_by_token.get(tokens[0].as_py())
    if call is None:
        raise InputError(SOURCE_CHANGED_MESSAGE)
    table = get_file_table(call.table_version, call.reload_table)
    indices = arrow.to_numpy(row_indices, np.int64)
    start = int(indices[0])
    length = int(indices[-1]) - start + 1
    arrays = [
        arrow.combine_chunks(get_values(table.fields[index], version).array.slice(start, length))
        for index, version in call.columns
    ]
    if length != len(indices):  # A filter has been pushed into the scan.
        arrays = [array.take(arrow.from_numpy(indices - start)) for array in arrays]
    arrays += [pa.nulls(len(indices), arrow_type)] * (COLUMNS_PER_CALL - len(arrays))
    return pa.StructArray.from_arrays(arrays, _FIELD_NAMES)


def _create_udf(type_name: str) -> tuple[Callable[..., pa.Array], str]:
    """Return the UDF that reads columns of one SQL type, and its return type."""

    def read_rows(tokens: Any, row_indices: Any) -> pa.Array:
        return _read_rows(ARROW_TYPES[type_name], tokens, row_indices)

    fields = join_commas(f"{name} {type_name}" for name in _FIELD_NAMES)
    return read_rows, f"STRUCT({fields})"


UDFS = {udf_name: _create_udf(type_name) for type_name, udf_name in _UDF_NAMES.items()}
