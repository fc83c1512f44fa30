"""The part of a query that removes accepted cells from the suspects of scored rows.

The rows are fitted and scored as without `accepted`, so accepting a cell changes no other finding.
One UDF call then receives all suspect cells and all accepted cells, and returns the matches.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.accepted.matching import AcceptedEntry, SuspectCell, find_accepted_cells
from duckoutlier.accepted.table import AcceptedTableSchema
from duckoutlier.core.columns import Column
from duckoutlier.engines.duckdb.source import Source
from duckoutlier.engines.duckdb.table import DuckTable
from duckoutlier.engines.sql import cell_views
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import join_commas, quote_string, write_case

MATCHES_SQL_TYPE = "STRUCT(row_id BIGINT, slot BIGINT)[]"
"""The return type of `match_accepted_cells`."""


@dataclass(frozen=True)
class AcceptedCellFilter:
    """The `cell_views.SuspectFilter` of a call that has `accepted`."""

    builder: QueryBuilder
    table: DuckTable
    accepted: Source
    schema: AcceptedTableSchema

    def __call__(self, rows: str, carried_columns: Sequence[str]) -> str:
        """Return `rows` with the remaining `suspects`, their `score`, and `has_accepted_cell`."""
        # The list is explicit, because materializing would copy a fit for each of its rows.
        kept_columns = [f"c{index}" for index in range(len(self.table.columns))]
        kept_columns += ["rowid", "cutoff", *carried_columns]
        if self.table.source.text_scan and "row_ordinal" not in kept_columns:
            kept_columns.append("row_ordinal")
        select_list = join_commas(kept_columns)
        scored = self.builder.add_materialized_cte(
            "findings", f"SELECT {select_list}, score, suspects FROM {rows}"
        )
        slots = self.builder.add_materialized_cte("accepted", self._select_accepted_slots(scored))

        has_match = "accepted_slots IS NOT NULL"
        filtered = "list_filter(suspects, lambda s: NOT list_contains(accepted_slots, s.slot))"
        joined = self.builder.make_subquery(
            "reviewed",
            f"SELECT *, {write_case(has_match, filtered, 'suspects')} AS remaining "
            f"FROM {scored} LEFT JOIN {slots} ON rowid = row_id",
        )
        # The suspects are sorted by score, and the first one determines the row's score.
        score = (
            f"CASE WHEN NOT {has_match} THEN score WHEN length(remaining) = 0 THEN 0 "
            "WHEN remaining[1].slot <> suspects[1].slot AND remaining[1].row_score > cutoff "
            "THEN least(score, remaining[1].row_score) ELSE score END"
        )
        select_sql = (
            f"SELECT {select_list}, {score} AS score, {has_match} AS has_accepted_cell, "
            f"{write_case('length(remaining) > 0', 'remaining')} AS suspects FROM {joined}"
        )
        return self.builder.enclose_ctes(self.builder.make_subquery("remaining", select_sql))

    def _select_accepted_slots(self, scored: str) -> str:
        """Return the SELECT of `row_id` and `accepted_slots` for each row that has a match."""
        columns = self.table.columns
        columns_json = json.dumps(
            [
                [columns[index].to_json_data() for index in indices]
                for indices in (self.table.udf_column_indices, self.schema.source_key_indices)
            ]
        )
        arguments = join_commas(
            quote_string(columns_json),
            f"({self._select_suspect_list(scored)})",
            f"({self._select_entry_list()})",
        )
        matches = f"SELECT unnest(duckoutlier_match_accepted({arguments})) AS cell"
        return (
            "SELECT cell.row_id AS row_id, list(cell.slot) AS accepted_slots "
            f"FROM ({matches}) AS matches GROUP BY cell.row_id"
        )

    def _select_suspect_list(self, scored: str) -> str:
        """Return the SELECT of one list, with the texts of each suspect cell and of its keys."""
        table, key_indices = self.table, self.schema.source_key_indices
        indices = [*table.used_indices, *key_indices]
        flagged = f"(SELECT * FROM {scored} WHERE suspects IS NOT NULL) AS flagged"
        flagged, source_texts = table.join_source_texts(flagged, indices)
        spellings = {}
        for index in indices:
            texts = [f"CAST(c{index} AS VARCHAR)"]
            if index in source_texts:
                texts.append(source_texts[index])
            spellings[index] = f"[{join_commas(texts)}]"
        value = cell_views.choose_by_column(table, "cell", spellings)
        keys = join_commas(spellings[index] for index in key_indices)
        fields = f"row_id: rowid, slot: cell.slot, value: {value}, keys: [{keys}]"
        cells = f"(SELECT *, unnest(suspects) AS cell FROM {flagged}) AS cells"
        return f"SELECT list({{{fields}}}) FROM {cells}"

    def _select_entry_list(self) -> str:
        """Return the SELECT of one list, with each accepted cell's column name, value and keys."""
        aliases = join_commas(f"a{index}" for index in range(len(self.accepted.columns)))
        indices = self.schema.name_index, self.schema.value_index, *self.schema.key_indices
        texts = join_commas(f"CAST(a{index} AS VARCHAR)" for index in indices)
        scan = self.accepted.text_scan or self.accepted.scan
        return f"SELECT list([{texts}]) FROM {scan} AS renamed({aliases})"


def match_accepted_cells(columns_json: Any, suspect_lists: Any, entry_lists: Any) -> pa.Array:
    """Return a list of the row and the slot of each accepted suspect. This is an Arrow UDF.

    Args:
        columns_json: Constant. The source's columns by slot, and its key columns.
        suspect_lists: The result of `_select_suspect_list`, which is NULL if there is no suspect.
        entry_lists: The result of `_select_entry_list`, which is NULL for an empty table.
    """
    slot_columns, key_columns = (
        list(map(Column.from_json_data, part)) for part in json.loads(columns_json[0].as_py())
    )
    matches: list[dict[str, Any]] = []
    match_counts = []
    for suspects, rows in zip(suspect_lists.to_pylist(), entry_lists.to_pylist(), strict=True):
        cells = [
            SuspectCell(
                slot_columns[suspect["slot"]],
                tuple(suspect["value"]),
                list(map(tuple, suspect["keys"])),
            )
            for suspect in suspects or ()
        ]
        entries = [AcceptedEntry(name, value, keys) for name, value, *keys in rows or ()]
        indices = find_accepted_cells(cells, entries, key_columns)
        matches += (suspects[index] for index in indices)
        match_counts.append(len(indices))
    fields = {
        name: arrow.from_numpy(np.array([match[name] for match in matches], np.int64))
        for name in ("row_id", "slot")
    }
    return arrow.make_list_array(arrow.make_struct_array(**fields), np.array(match_counts))
