"""Which columns a run has really checked. For `outliers`, `outlier_columns` says so."""

from collections import Counter
from typing import NamedTuple

from duckoutlier.core.coverage import COVERAGE_COLUMNS, GROUP_COLUMN_NOTE
from duckoutlier.engines.sql.quoting import join_commas
from duckoutlier.frontends.api import calls
from duckoutlier.frontends.findings import Findings
from duckoutlier.methods.column_listing import COLUMN_LISTING
from duckoutlier.methods.outliers import OUTLIERS
from duckoutlier.methods.series.series_fit import MIN_POINT_COUNT


class ColumnStatus(NamedTuple):
    name: str
    is_checked: bool
    role: str | None = None
    """As in `outlier_columns`, or the kind of a metric. Other methods have no roles."""
    note: str | None = None
    """Why the column is not checked, or in how many groups it is."""


def fetch_coverage(findings: Findings) -> list[ColumnStatus]:
    """Return the status of each column or metric of a completed run, except groups and times."""
    if findings.function_name == OUTLIERS.name:
        return _fetch_listed_columns(findings)
    coverage = (_fetch_used_columns if findings.metric_index is None else _fetch_metrics)(findings)
    # Even a column that is not measured may be checked for missing values.
    checked_names = {status.name for status in coverage}
    unused = [
        ColumnStatus(name, False, note=note)
        for note, names in findings.unused_columns.items()
        for name in names
        if name not in checked_names
    ]
    return [*coverage, *unused]


def _fetch_listed_columns(findings: Findings) -> list[ColumnStatus]:
    options = findings.select_options(COLUMN_LISTING)
    call_sql = calls.write_method_call(COLUMN_LISTING.name, findings.source_name, options)
    select_list = join_commas(map(findings.quote_added_column, COVERAGE_COLUMNS))
    entries_by_name: dict[str, list[ColumnStatus]] = {}
    for name, role, is_checked, _, note in findings.fetch_rows(
        f"SELECT {select_list} FROM {call_sql}"
    ):
        if note != GROUP_COLUMN_NOTE:
            entries_by_name.setdefault(name, []).append(ColumnStatus(name, is_checked, role, note))

    coverage = []
    for entries in entries_by_name.values():
        checked_entries = [entry for entry in entries if entry.is_checked]
        ((status, _),) = Counter(checked_entries or entries).most_common(1)
        if 0 < len(checked_entries) < len(entries):
            status = status._replace(note=f"in {len(checked_entries):,} of {len(entries):,} groups")
        coverage.append(status)
    return coverage


def _fetch_used_columns(findings: Findings) -> list[ColumnStatus]:
    """Return the used columns. One is checked only if the scored rows have values in it."""
    indices = [
        i for i, column in enumerate(findings.columns) if column.name in findings.used_column_names
    ]
    numeric_indices = findings.numeric_column_indices
    counts = join_commas(
        f"count({findings.write_numeric_cell(i) if i in numeric_indices else f'c{i}'})"
        for i in indices
    )
    (value_counts,) = findings.fetch_rows(
        f"SELECT {counts} FROM {findings.numbered_rows_sql} WHERE is_flagged IS NOT NULL"
    )
    min_count = 1 if findings.time_column is None else MIN_POINT_COUNT
    return [
        ColumnStatus(findings.columns[i].name, True)
        if value_count >= min_count
        else ColumnStatus(findings.columns[i].name, False, note="too few usable values")
        for i, value_count in zip(indices, value_counts, strict=True)
    ]


def _fetch_metrics(findings: Findings) -> list[ColumnStatus]:
    rows = findings.fetch_rows(
        f"SELECT c{findings.metric_index}, count(is_flagged) > 0, mode(reason) "
        f"FROM {findings.numbered_rows_sql} GROUP BY 1 ORDER BY min(row_num)"
    )
    coverage = []
    for metric, is_checked, reason in rows:
        kind, column_name = split_metric_name(metric)
        if is_checked:
            coverage.append(ColumnStatus(column_name or "the number of rows", True, kind))
        else:
            coverage.append(ColumnStatus(metric, False, kind, reason))
    return coverage


def split_metric_name(metric: str) -> tuple[str, str]:
    """Return the kind of a period's metric, and the name of its column if it has one.

    >>> split_metric_name("median(net (EUR))"), split_metric_name("row_count")
    (('median', 'net (EUR)'), ('row_count', ''))
    """
    kind, _, column_name = metric.partition("(")
    return kind, column_name.removesuffix(")")
