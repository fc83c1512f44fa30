"""The tables of a database or a directory, as the sources that an audit checks."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import duckdb

from duckoutlier.core.columns import normalize_name
from duckoutlier.engines.sql.quoting import quote_identifier
from duckoutlier.io.input_files import InputFile
from duckoutlier.io.paths import LocalFiles, detect_file_format
from duckoutlier.io.relation import split_qualified_name
from duckoutlier.io.workbook_reader import list_sheet_names

# Hidden files, and the lock file that Excel keeps beside an open workbook.
_IGNORED_NAME_PREFIXES = (".", "~$")


class AuditSource(NamedTuple):
    name: str
    """The value of `table_name`."""
    source_name: str
    """The name that a table function takes."""
    path: Path | None = None
    """The file that holds it, unless it is in a database."""
    error_message: str | None = None
    """Why it cannot be read, if that is known already."""


def is_database_file(path: Path) -> bool:
    """Return whether `path` is opened as a database. Its name need not have an extension."""
    return path.is_file() and detect_file_format(path) in ("database", None)


def list_sources(con: duckdb.DuckDBPyConnection, path: Path) -> tuple[list[AuditSource], list[str]]:
    """Return the tables at `path`, and the names of the files that have no known format.

    Args:
        con: If `path` is a database, a connection to it.
        path: A database, a directory, or a single file.
    """
    if is_database_file(path):
        return list_database_tables(con), []
    if path.is_dir():
        return _list_directory(path)
    return list(_list_file_tables(path, path.name)), []


def list_database_tables(con: duckdb.DuckDBPyConnection) -> list[AuditSource]:
    """Return the tables and views of the current database. One outside `main` has its schema."""
    tables = con.execute("""
        SELECT table_catalog, table_schema, table_name FROM information_schema.tables
        WHERE table_catalog = current_database() ORDER BY table_schema ASC, table_name ASC
    """).fetchall()
    parts = [[table] if schema == "main" else [schema, table] for _, schema, table in tables]
    name_counts = Counter(map(".".join, parts))
    sources = []
    for name_parts, qualified_parts in zip(parts, tables, strict=True):
        name = ".".join(name_parts)
        if name_counts[name] > 1:  # The table "a.b", and the table b of the schema a.
            name = ".".join(map(quote_identifier, name_parts))
        sources.append(AuditSource(name, ".".join(map(quote_identifier, qualified_parts))))
    return sources


def exclude_source(sources: list[AuditSource], source_name: str) -> list[AuditSource]:
    """Return `sources` without the files or the table that `source_name` refers to."""
    if local_files := LocalFiles.from_name(source_name):
        paths = {path.resolve() for path in local_files.paths}
        return [
            source for source in sources if not (source.path and source.path.resolve() in paths)
        ]
    if detect_file_format(source_name):
        return sources
    parts = split_qualified_name(normalize_name(source_name))

    def is_named(source: AuditSource) -> bool:
        database, schema, table = split_qualified_name(normalize_name(source.source_name))
        short_names = [[table], [database, table]] if schema == "main" else []
        return parts in ([database, schema, table], [schema, table], *short_names)

    return [source for source in sources if source.path or not is_named(source)]


def _list_directory(path: Path) -> tuple[list[AuditSource], list[str]]:
    """List the files in `path` and its subdirectories. Their names are relative to `path`."""
    sources, ignored_names = [], []

    def add_unreadable_directory(error: OSError) -> None:
        name = Path(error.filename).relative_to(path).as_posix()
        sources.append(
            AuditSource(name, error.filename, Path(error.filename), error_message=error.strerror)
        )

    for directory, subdirectories, file_names in os.walk(path, onerror=add_unreadable_directory):
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        for file in (Path(directory, file_name) for file_name in sorted(file_names)):
            if file.name.startswith(_IGNORED_NAME_PREFIXES):
                continue
            name = file.relative_to(path).as_posix()
            if detect_file_format(file):
                sources += _list_file_tables(file, name)
            else:
                ignored_names.append(name)
    return sources, ignored_names


def _list_file_tables(file: Path, name: str) -> Iterator[AuditSource]:
    source = AuditSource(name, str(file.absolute()), file)
    file_format = detect_file_format(file)
    if not file.is_file():
        yield source._replace(error_message="it is not a regular file")
    elif file_format == "database":
        yield source._replace(error_message="it is a database, which needs an audit of its own")
    elif file_format == "workbook":
        try:
            sheet_names = list_sheet_names(InputFile(source.source_name))
        except Exception as error:  # openpyxl raises many types for a damaged file.
            yield source._replace(error_message=str(error))
            return
        for sheet_name in sheet_names:
            suffix = f"#{sheet_name}" if len(sheet_names) > 1 else ""
            yield AuditSource(name + suffix, f"{source.source_name}#{sheet_name}", file)
    else:
        yield source
