"""Reading a source's files with the permissions and credentials of the caller's connection."""

from collections.abc import Iterator
from contextlib import contextmanager

import duckdb

from duckoutlier.engines.duckdb import cursor_registry
from duckoutlier.engines.sql.quoting import quote_string
from duckoutlier.errors import InputError, strip_error_prefix
from duckoutlier.io import files, paths
from duckoutlier.io.files import FileSet, FileTable
from duckoutlier.io.input_files import InputFile
from duckoutlier.io.options import ReadOptions
from duckoutlier.io.paths import LocalFiles


def write_blob_scan(name: str) -> str | None:
    """Return a `read_blob` call for `name`, or None unless it names files for `io.files`."""
    if local_files := LocalFiles.from_name(name):
        return None if local_files.format == "parquet" else f"read_blob({local_files.paths_sql})"
    url, _ = paths.split_sheet_name(name)
    if "://" in url and paths.detect_file_format(url) in ("csv", "json", "workbook"):
        return f"read_blob({quote_string(url)})"
    return None


def read_source(name: str, connection_name: str, options: ReadOptions) -> FileTable:
    """Read the local files or the URL that `name` refers to."""
    local_files = LocalFiles.from_name(name)
    blob_scan = write_blob_scan(name)
    with _open_cursor(connection_name, name) as cursor:
        # For local files, the query only checks that the connection may read them. The probe has
        # checked that too, but SQL can call `duckoutlier_plan` directly, without a probe.
        select_list = "filename, content" if local_files is None else "NULL"
        rows = cursor.execute(f"SELECT {select_list} FROM {blob_scan} ORDER BY 1").fetchall()
    if local_files is not None:
        return files.read_files(FileSet.from_local(local_files, options))
    if not rows:
        raise InputError(f"there is no file {name}")
    url, sheet_name = paths.split_sheet_name(name)
    input_files = tuple(map(InputFile._make, rows))
    return files.read_files(FileSet(url, input_files, sheet_name, options))


@contextmanager
def _open_cursor(connection_name: str, name: str) -> Iterator[duckdb.DuckDBPyConnection]:
    """Yield a read-only cursor, and report its errors as failures to read the source `name`."""
    try:
        with cursor_registry.open_read_only_cursor(connection_name) as cursor:
            yield cursor
    except duckdb.Error as error:
        first_line = strip_error_prefix(error).splitlines()[0]
        raise InputError(f"{name} cannot be read: {first_line}") from error
