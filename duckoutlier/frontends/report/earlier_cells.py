"""The cells that a run has accepted already. The report saves them again with the new ones."""

import json

from duckoutlier.accepted.table import NAME_COLUMN, VALUE_COLUMN, AcceptedTableSchema
from duckoutlier.core.columns import Column
from duckoutlier.frontends.accepted_rows import AcceptedRows
from duckoutlier.frontends.findings import Findings

# More would take too much of the page's size.
MAX_EMBEDDED_BYTES = 300_000


def read_earlier_cells(findings: Findings) -> AcceptedRows | None:
    """Return the keys, `NAME_COLUMN` and `VALUE_COLUMN` of the run's `accepted`, if any."""
    if "accepted" not in findings.options:
        return None
    accepted = AcceptedRows.from_source(findings.con, findings.options["accepted"])
    columns = [Column(name, "VARCHAR") for name in accepted.column_names]
    schema = AcceptedTableSchema.from_columns(columns, findings.columns, findings.options)
    key_names = [findings.columns[index].name for index in schema.source_key_indices]
    selected = accepted.select_columns([*schema.key_indices, schema.name_index, schema.value_index])
    return selected._replace(column_names=[*key_names, NAME_COLUMN, VALUE_COLUMN])


def serialize_earlier_cells(accepted: AcceptedRows | None) -> str | None:
    """Return a JSON array of the header and the rows, or None if it is too long for the page."""
    rows = [] if accepted is None else [accepted.column_names, *accepted.rows]
    text = json.dumps(rows, ensure_ascii=False, separators=(",", ":"))
    return text if len(text.encode()) <= MAX_EMBEDDED_BYTES else None
