"""What a call checks in each column of its source, as `outlier_columns` lists it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from duckoutlier.core.column_selection import ColumnSelection, is_identifier
from duckoutlier.core.columns import Column, ColumnKind, find_column_indices
from duckoutlier.core.declared_roles import takes_roles
from duckoutlier.core.method import Method

COVERAGE_COLUMNS = {
    "column_name": "VARCHAR",
    "role": "VARCHAR",
    "is_checked": "BOOLEAN",
    "checks": "VARCHAR[]",
    "note": "VARCHAR",
}
GROUP_COLUMN_NOTE = "group column"
ROW_KEY_NOTE = "row number or key"
NO_ROWS_NOTE = "there are no rows"


class ColumnCoverage(NamedTuple):
    column_name: str
    role: str | None = None
    """None for a column that no fit has examined."""
    checks: Sequence[str] = ()
    """Names of `CellKind`, in lower case."""
    note: str | None = None
    """Why there is no check."""

    def to_row(self) -> dict[str, Any]:
        """Return the values of `COVERAGE_COLUMNS` by name."""
        values = self.column_name, self.role, bool(self.checks), list(self.checks), self.note
        return dict(zip(COVERAGE_COLUMNS, values, strict=True))


def serialize_coverage(coverage: Sequence[ColumnCoverage]) -> str:
    """Return a JSON array with an object of `COVERAGE_COLUMNS` for each column."""
    return json.dumps([entry.to_row() for entry in coverage])


def describe_unused_columns(
    method: Method,
    columns: Sequence[Column],
    arguments: Mapping[str, Any],
    selection: ColumnSelection,
) -> dict[int, str]:
    """Return why `method` does not read a column, by index, for each one that is not selected."""
    excluded_indices = find_column_indices(columns, "exclude", arguments.get("exclude"))
    notes = {}
    for index, column in enumerate(columns):
        if index in selection.used_indices:
            continue
        if index in selection.key_indices:
            notes[index] = GROUP_COLUMN_NOTE
        elif index in excluded_indices:
            notes[index] = "excluded"
        elif arguments.get("columns"):
            notes[index] = "not in columns"
        elif takes_roles(method) and column.kind:
            notes[index] = ROW_KEY_NOTE
        elif not takes_roles(method) and is_identifier(columns, index):
            notes[index] = "identifier"
        else:
            is_numeric_method = method.kinds == (ColumnKind.NUMBER,)
            notes[index] = "not numeric" if is_numeric_method else "unsupported type"
    return notes


def list_unfitted_coverage(
    columns: Sequence[Column], unused_notes: Mapping[int, str]
) -> list[ColumnCoverage]:
    """Return the coverage of a source without rows. A fit replaces that of the columns it reads."""
    return [
        ColumnCoverage(
            column.name,
            "identifier" if unused_notes.get(index) == ROW_KEY_NOTE else None,
            note=unused_notes.get(index, NO_ROWS_NOTE),
        )
        for index, column in enumerate(columns)
    ]


def list_model_coverage(
    columns: Sequence[Column], key_columns: Sequence[Column]
) -> list[ColumnCoverage]:
    """Like `list_unfitted_coverage`, for stored models with the group keys `key_columns`."""
    key_indices = find_column_indices(columns, "group_by", [key.name for key in key_columns])
    notes = dict.fromkeys(range(len(columns)), "not in the model")
    return list_unfitted_coverage(columns, notes | dict.fromkeys(key_indices, GROUP_COLUMN_NOTE))
