"""The SQL that scans a source which DuckDB reads itself: anything but a local text file."""

import re

import duckdb

from duckoutlier.core.columns import Column
from duckoutlier.core.text_format import MISSING_TEXTS
from duckoutlier.engines.sql.quoting import join_commas, quote_identifier, quote_string
from duckoutlier.errors import InputError
from duckoutlier.io import paths
from duckoutlier.io.paths import FILE_NAME_COLUMN, LocalFiles

QUOTED_IDENTIFIER_PATTERN = r'"(?:[^"]|"")*"'
_NAME_PART = re.compile(rf"{QUOTED_IDENTIFIER_PATTERN}|[^.]+")
_QUERY_START = re.compile(
    r"\s*\(?(select\s.*\sfrom|from|with\s.*\sas)\s", re.IGNORECASE | re.DOTALL
)
# With types inferred from a sample, DuckDB would round a late 1.5 in a column of integers.
JSON_ARGUMENTS = (
    "sample_size = -1, maximum_sample_files = -1, map_inference_threshold = -1, "
    "field_appearance_threshold = 0"
)
_CSV_ARGUMENTS = (
    "sample_size = -1, union_by_name = true, comment = '', quote = '\"', "
    f"nullstr = [{join_commas(map(quote_string, MISSING_TEXTS))}]"
)


def write_scan_sql(name: str) -> str:
    """Return the FROM item for a relation's name, a path or a URL.

    >>> print(write_scan_sql('sales."my.orders"'), write_scan_sql("data/*.parquet"))
    "sales"."my.orders" read_parquet('data/*.parquet', union_by_name = true)
    """
    local_files = LocalFiles.from_name(name)
    if local_files and local_files.format == "parquet":
        return _write_parquet_scan(local_files)
    match paths.detect_file_format(name):
        case "parquet":
            return f"read_parquet({quote_string(name)}, union_by_name = true)"
        case "csv":
            return f"read_csv({quote_string(name)}, {_CSV_ARGUMENTS})"
        case "json":
            return f"read_json({quote_string(name)}, {JSON_ARGUMENTS})"
        case "workbook":
            raise InputError(f"there is no file {name}")
    if re.match(r'[^"]*[/\\]', name):
        return quote_string(name)
    return ".".join(map(quote_identifier, split_qualified_name(name)))


def _write_parquet_scan(files: LocalFiles) -> str:
    """Return the FROM item for local Parquet files, with a column for each Hive partition.

    DuckDB would overwrite a file's column x with the value of a directory x=1. If a name collides
    in this way, DuckDB's partitioning is turned off and the other partitions are parsed in SQL.
    """
    arguments = f"{files.paths_sql}, union_by_name = {len(files.paths) > 1}"
    unpartitioned_arguments = f"{arguments}, hive_partitioning = false"
    unpartitioned_scan = f"read_parquet({unpartitioned_arguments})"
    file_paths = list(map(str, files.paths))
    all_partitions = paths.find_partitions(files.pattern, file_paths, [])
    if not all_partitions:
        return unpartitioned_scan
    try:
        with duckdb.connect() as con:
            column_names = con.sql(f"FROM {unpartitioned_scan}").columns
    except duckdb.Error:
        # The caller's connection either reports the same error, or has the decryption key.
        return unpartitioned_scan
    partitions = paths.find_partitions(files.pattern, file_paths, column_names)
    if partitions == all_partitions:
        return f"read_parquet({arguments})"
    if not partitions:
        return unpartitioned_scan

    partition_columns = []
    for partition in partitions:
        values = (partition.get_value(path) or "" for path in file_paths)
        is_integer = all(re.fullmatch(r"0|[1-9]\d{0,17}", value) for value in values)
        cast = "::BIGINT" if is_integer else ""
        partition_columns.append(
            f"({partition.value_sql}){cast} AS {quote_identifier(partition.name)}"
        )
    select_list = join_commas(f"* EXCLUDE ({FILE_NAME_COLUMN})", partition_columns)
    scan_with_paths = f"read_parquet({unpartitioned_arguments}, filename = '{FILE_NAME_COLUMN}')"
    return f"(SELECT {select_list} FROM {scan_with_paths})"


def split_qualified_name(name: str) -> list[str]:
    """Return the one to three unquoted parts of a name such as catalog."my schema".orders."""
    parts = _NAME_PART.findall(name)
    if not 1 <= len(parts) <= 3 or _QUERY_START.match(name):
        raise InputError(
            f"the source must name a table, view, CTE, data frame or file, not {name!r}. "
            "Put a query in a CTE and pass its name"
        )
    return list(map(unquote_identifier, parts))


def get_relation_columns(relation: duckdb.DuckDBPyRelation) -> list[Column]:
    return list(map(Column, relation.columns, map(str, relation.types)))


def unquote_identifier(name: str) -> str:
    return name[1:-1].replace('""', '"') if re.fullmatch(QUOTED_IDENTIFIER_PATTERN, name) else name
