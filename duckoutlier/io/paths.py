"""Resolves a source name to local files, and derives their format and Hive partitions."""

import glob
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from duckoutlier.core.columns import normalize_name
from duckoutlier.engines.sql.quoting import join_commas, quote_string

FILE_NAME_COLUMN = "duckoutlier_file"
"""The name of the column in which a scan returns each row's file path."""
_EXTENSIONS_BY_FORMAT = {
    "csv": (".csv", ".tsv"),
    "parquet": (".parquet", ".pq"),
    "json": (".json", ".jsonl", ".ndjson"),
    "workbook": (".xlsx", ".xlsm", ".xls", ".ods"),
    "database": (".duckdb", ".ddb", ".db"),
}
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}
_SHEET_PATTERN = re.compile(r"(.*?\.xls[xm])#(.+)", re.IGNORECASE | re.DOTALL)
_NULL_PARTITION_VALUES = ("NULL", "__HIVE_DEFAULT_PARTITION__")


def _get_file_name(path: str | Path) -> str:
    """Return the last component of `path` in lower case, without a URL's query string."""
    return Path(re.sub(r"(://[^?]*)\?[^/]*=.*", r"\1", str(path))).name.lower()


def get_compression(path: str | Path) -> str | None:
    return _COMPRESSIONS.get(Path(_get_file_name(path)).suffix)


def get_extension(path: str | Path) -> str:
    """Return the extension, ignoring that of a compression: ".csv" for "sales.csv.gz"."""
    return Path(re.sub(r"\.(gz|zst)$", "", _get_file_name(path))).suffix


def detect_file_format(path: str | Path) -> str | None:
    """Return the file format that the extension of `path` indicates, or None if it is unknown."""
    extension = get_extension(path)
    for file_format, extensions in _EXTENSIONS_BY_FORMAT.items():
        if extension in extensions:
            return file_format
    return None


def split_sheet_name(name: str) -> tuple[str, str | None]:
    """Split `name` into a path and the worksheet that follows "#", if there is one.

    >>> split_sheet_name("sales.xlsx#March"), split_sheet_name("a#1.csv")
    (('sales.xlsx', 'March'), ('a#1.csv', None))
    """
    match = _SHEET_PATTERN.fullmatch(name)
    return (match[1], match[2]) if match else (name, None)


def _may_name_files(name: str) -> bool:
    """Return whether `name` may be a path. A name such as orders.txt is a file if one exists, and
    otherwise a table in a schema."""
    has_extension = re.fullmatch(r'[^"]+\.\w+', name)
    return bool(detect_file_format(name) or has_extension or re.match(r'[^"]*[/\\]', name))


class LocalFiles(NamedTuple):
    """The files that a path or a glob pattern matches."""

    pattern: str
    paths: tuple[Path, ...]
    sheet: str | None

    @classmethod
    def from_name(cls, name: str) -> "LocalFiles | None":
        """Resolve `name`. Return None for a table, a database, a URL or an unmatched pattern."""
        name, sheet = split_sheet_name(name)
        if not _may_name_files(name) or detect_file_format(name) == "database" or "://" in name:
            return None
        pattern = Path(name).expanduser().absolute()
        if pattern.is_file():
            return cls(str(pattern), (pattern,), sheet)
        matches = map(Path, sorted(glob.glob(str(pattern), recursive=True)))
        # Excel keeps a lock file named ~$sales.xlsx beside a workbook that is open.
        paths = tuple(path for path in matches if path.is_file() and not path.name.startswith("~$"))
        return cls(str(pattern), paths, sheet) if paths else None

    @property
    def format(self) -> str:
        return detect_file_format(self.pattern) or detect_file_format(self.paths[0]) or "csv"

    @property
    def paths_sql(self) -> str:
        """A SQL list of the paths. They are escaped, since DuckDB reads each as a glob pattern."""
        return f"[{join_commas(quote_string(glob.escape(str(path))) for path in self.paths)}]"


class HivePartition(NamedTuple):
    """A column whose values come from directory names such as year=2026."""

    name: str

    def get_value(self, path: str) -> str | None:
        value = _parse_partitions(path)[self.name]
        return None if value in _NULL_PARTITION_VALUES else unquote(value)

    @property
    def value_sql(self) -> str:
        """The SQL that extracts its value from `FILE_NAME_COLUMN`."""
        directory_pattern = quote_string(rf"^.*[/\\]{re.escape(self.name)}=([^/\\]*)[/\\]")
        value = f"url_decode(regexp_extract({FILE_NAME_COLUMN}, {directory_pattern}, 1))"
        return f"if({value} IN {_NULL_PARTITION_VALUES}, NULL, {value})"


def find_partitions(
    pattern: str, paths: Sequence[str], column_names: Iterable[str]
) -> list[HivePartition]:
    """Return the partitions that all `paths` share, except those among the files' `column_names`.

    A `pattern` that names a single file has no partitions.
    """
    if list(paths) == [pattern]:
        return []
    used_names = set(map(normalize_name, column_names))
    partitions_by_path = list(map(_parse_partitions, paths))
    return [
        HivePartition(key)
        for key in sorted(partitions_by_path[0])
        if normalize_name(key) not in used_names
        and all(key in other for other in partitions_by_path)
    ]


def _parse_partitions(path: str) -> dict[str, str]:
    directories = Path(path).parent.parts
    return dict(name.split("=") for name in directories if re.fullmatch("[^=]+=[^=]*", name))
