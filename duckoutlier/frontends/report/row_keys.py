"""The key columns that the report saves with each accepted cell."""

from duckoutlier.accepted.table import NAME_COLUMN, VALUE_COLUMN
from duckoutlier.core.column_selection import is_identifier, is_row_index
from duckoutlier.core.columns import find_column_indices, normalize_name
from duckoutlier.engines.sql.quoting import join_commas
from duckoutlier.frontends.accepted_rows import TABLE_NAME_COLUMN, AcceptedRows
from duckoutlier.frontends.findings import Findings

# A key with more columns would be hard to read, and rarely tells more rows apart.
MAX_KEY_COLUMN_COUNT = 12
# Each candidate costs a count of distinct values.
MAX_CANDIDATE_COUNT = 40
# The saved file has columns of its own with these names.
_RESERVED_NAMES = (TABLE_NAME_COLUMN, NAME_COLUMN, VALUE_COLUMN)


def choose_key_columns(findings: Findings, earlier_cells: AcceptedRows | None) -> list[int]:
    """Return the indices of the columns that identify a row.

    They are the keys of `earlier_cells`, which include the run's `key_columns`. Otherwise they are
    a unique identifier, or else the columns that together tell the most rows apart.
    """
    columns = findings.columns
    if earlier_cells is not None:
        *key_names, _, _ = earlier_cells.column_names
        return find_column_indices(columns, "key_columns", key_names)

    def get_preference(index: int) -> tuple[bool, bool, bool]:
        # A row index changes when rows are inserted, and a measurement when it is corrected.
        column = columns[index]
        return is_row_index(columns, index), not is_identifier(columns, index), column.is_fractional

    usable_indices = [
        index
        for index, column in enumerate(columns)
        if column.kind and normalize_name(column.name) not in _RESERVED_NAMES
    ]
    candidates = sorted(usable_indices, key=get_preference)[:MAX_CANDIDATE_COUNT]
    if not candidates:
        return []
    counts = _count_distinct(findings, [f"c{i}" for i in candidates])
    distinct_counts = dict(zip(candidates, counts, strict=True))
    row_count = findings.counts.row_count
    for index in candidates:
        is_measurement = columns[index].is_fractional
        if distinct_counts[index] == row_count and not (is_measurement or get_preference(index)[0]):
            return [index]

    key_indices: list[int] = []
    key_count = 0
    for index in sorted(candidates, key=lambda i: (get_preference(i), -distinct_counts[i])):
        cells = join_commas(f"c{i}" for i in (*key_indices, index))
        (count,) = _count_distinct(findings, [f"hash({cells})"])
        if count > key_count:
            key_indices.append(index)
            key_count = count
        if key_count == row_count or len(key_indices) == MAX_KEY_COLUMN_COUNT:
            break
    return sorted(key_indices)


def _count_distinct(findings: Findings, expressions: list[str]) -> list[int]:
    counts = join_commas(f"count(DISTINCT {expression})" for expression in expressions)
    return list(findings.fetch_rows(f"SELECT {counts} FROM {findings.numbered_rows_sql}")[0])
