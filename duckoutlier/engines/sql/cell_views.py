"""The statements of `outlier_cells` and `outlier_repair`, for every engine.

Both read `suspects`: the list of a flagged row's suspect cells, which one UDF call computes.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from duckoutlier.core.columns import TIME_KINDS, ColumnKind
from duckoutlier.core.text_format import ZONED_TIMESTAMP
from duckoutlier.engines.sql import scoring, total_rows
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import (
    quote_identifier,
    quote_string,
    write_ascending,
    write_case,
)
from duckoutlier.engines.sql.stage import StageRenderer
from duckoutlier.engines.sql.table import SourceTable
from duckoutlier.explanations.views import CELLS_VIEW, REPAIR_VIEW, RepairPolicy

CHANGED_COUNT_COLUMN = '"duckoutlier changed count"'
SUSPECT_COUNT_COLUMN = '"duckoutlier suspect count"'

SuspectFilter: TypeAlias = Callable[[str, Sequence[str]], str]
"""Takes a FROM item of scored rows with `suspects`, and returns one with fewer suspects. Its second
argument names the columns to keep besides the source's, the score and the cutoff."""


def write_suspects(table: SourceTable) -> str:
    """Return SQL for a row's list of `SUSPECT_FIELDS`, which is NULL unless the row is flagged."""
    return table.write_udf_call("suspects", predicate=scoring.IS_FLAGGED)


def write_joined_reasons(sentence: str = "s.reason") -> str:
    """Return SQL that joins the `sentence` of each cell `s` in a row's `suspects`."""
    return f"array_to_string(list_transform(suspects, lambda s: {sentence}), '; ')"


def select_cells(
    builder: QueryBuilder,
    table: SourceTable,
    fits_from: str,
    stage_renderer: StageRenderer,
    prefix: str,
    filter_suspects: SuspectFilter | None = None,
) -> str:
    """Return the statement of `outlier_cells`. The first arguments are those of `add_scores`."""
    rows = scoring.add_scores(builder, table, fits_from, stage_renderer, "row_ordinal")
    suspects = table.add_optimization_barrier(write_suspects(table))
    flagged = builder.make_subquery(
        "flagged", f"SELECT *, {suspects} AS suspects FROM {rows} WHERE {scoring.IS_FLAGGED}"
    )
    if filter_suspects:
        flagged = filter_suspects(flagged, ["row_ordinal"])
    flagged, source_texts = table.join_source_texts(flagged, table.used_indices)
    cells = f"(SELECT *, unnest(suspects) AS cell FROM {flagged}) AS cells"

    columns = {index: table.columns[index] for index in table.used_indices}
    names = {i: quote_string(column.name) for i, column in columns.items()}
    texts = {i: source_texts.get(i, f"CAST(c{i} AS VARCHAR)") for i in columns}
    times = {i: "NULL" for i, column in columns.items() if column.storage_kind in TIME_KINDS}
    # The UDF does not know the types. It rounds a float's text, and a cast rounds any other.
    typed_texts = {
        i: f"coalesce(CAST({_cast_expected(table, 'cell', i)} AS VARCHAR), cell.expected_text)"
        for i, column in columns.items()
        if not column.is_text and column.type not in ("FLOAT", "DOUBLE")
    }
    values = [
        table.write_row_number("row_ordinal"),
        choose_by_column(table, "cell", names),
        choose_by_column(table, "cell", times, "cell.expected"),
        "cell.score",
        "cell.reason",
        choose_by_column(table, "cell", texts),
        choose_by_column(table, "cell", typed_texts, "cell.expected_text"),
        "cell.kind",
    ]
    result_columns = dict(zip(CELLS_VIEW.columns, values, strict=True))
    select_sql = scoring.select_result(table, result_columns, prefix, cells)
    if table.unnests_in_order:
        return select_sql
    return f"{select_sql} ORDER BY {write_ascending('cells.row_ordinal', 'cells.cell.rank')}"


def select_repairs(
    builder: QueryBuilder,
    table: SourceTable,
    fits_from: str,
    stage_renderer: StageRenderer,
    prefix: str,
    policy: RepairPolicy,
    include_counts: bool = False,
    filter_suspects: SuspectFilter | None = None,
) -> str:
    """Return the statement of `outlier_repair`. The first arguments are those of `add_scores`.

    Args:
        policy: Which suspect cells change, and to what.
        include_counts: Whether to append `CHANGED_COUNT_COLUMN` and `SUSPECT_COUNT_COLUMN`.
    """
    level_columns = total_rows.list_level_columns(table)
    rows = scoring.add_scores(builder, table, fits_from, stage_renderer, fit_columns=level_columns)
    suspects = table.add_optimization_barrier(write_suspects(table))
    is_total = write_case(scoring.IS_FLAGGED, total_rows.write_is_total(table))
    obstacle = _write_obstacle(table, policy, "s")
    unflagged_reason = scoring.write_reason(table, flagged_reason="NULL")
    rows = builder.make_subquery(
        "suspects",
        f"SELECT *, {suspects} AS suspects, {is_total} AS is_total, "
        f"{unflagged_reason} AS unflagged_reason FROM {rows}",
    )
    if filter_suspects:
        rows = filter_suspects(rows, ["is_total", "unflagged_reason"])
    for name, projections in {
        "changes": f"list_filter(suspects, lambda s: ({obstacle}) IS NULL) AS changes",
        "slots": "list_transform(changes, lambda s: s.slot) AS changed_slots",
    }.items():
        rows = builder.make_subquery(name, f"SELECT *, {projections} FROM {rows}")

    source_columns = table.original_columns
    for slot, index in enumerate(table.udf_column_indices):
        if index in policy.column_indices:
            cell = f"changes[CAST(array_position(changed_slots, {slot}) AS INTEGER)]"
            replacement = _cast_expected(table, cell, index) if policy.fills_expected else "NULL"
            value = write_case(f"list_contains(changed_slots, {slot})", replacement, f"c{index}")
            source_columns[index] = f"{value} AS {quote_identifier(table.columns[index].name)}"
    sentence = f"s.reason || coalesce(' [not changed: ' || ({obstacle}) || ']', '')"
    reason = write_case(scoring.IS_FLAGGED, write_joined_reasons(sentence), "unflagged_reason")
    result_columns = dict.fromkeys(REPAIR_VIEW.columns, reason)
    counts = [
        f"length(changes) AS {CHANGED_COUNT_COLUMN}",
        f"length(suspects) AS {SUSPECT_COUNT_COLUMN}",
    ]
    select_sql = scoring.select_result(
        table, result_columns, prefix, rows, counts if include_counts else (), source_columns
    )
    return scoring.restore_order(table, select_sql, rows)


def _write_obstacle(table: SourceTable, policy: RepairPolicy, cell: str) -> str:
    """Return SQL for why the suspect `cell` is not changed, which is NULL if it is changed."""
    allowed_indices = [index for index in table.used_indices if index in policy.column_indices]
    obstacles = {"is_total": "the row is a total"}
    if len(allowed_indices) < len(table.used_indices):
        is_allowed = choose_by_column(table, cell, dict.fromkeys(allowed_indices, "TRUE"), "FALSE")
        obstacles[f"NOT {is_allowed}"] = "its column may not be changed"
    if not policy.changes_all_suspects:
        obstacles[f"NOT {cell}.is_repairable"] = "it may be correct"
    if policy.fills_expected:
        casts = {i: f"{_cast_expected(table, cell, i)} IS NULL" for i in allowed_indices}
        lacks_expected = choose_by_column(table, cell, casts, "TRUE")
        # The expected text of a broken format is only a mask.
        lacks_expected = f"({cell}.kind = 'format' OR {lacks_expected})"
        obstacles[f"NOT {cell}.is_unusable AND {lacks_expected}"] = "it has no expected value"
    return _write_branches((condition, quote_string(text)) for condition, text in obstacles.items())


def choose_by_column(
    table: SourceTable, cell: str, values: Mapping[int, str], otherwise: str = "NULL"
) -> str:
    """Return SQL for the entry of `values`, keyed by column index, for a suspect `cell`."""
    slots_by_value: dict[str, list[str]] = {}
    for slot, index in enumerate(table.udf_column_indices):
        if index in values:
            slots_by_value.setdefault(values[index], []).append(str(slot))
    branches = (
        (f"{cell}.slot IN ({', '.join(slots)})", value) for value, slots in slots_by_value.items()
    )
    return _write_branches(branches, otherwise)


def _write_branches(branches: Iterable[tuple[str, str]], otherwise: str = "NULL") -> str:
    """Return a CASE expression with a branch for each pair of a condition and a value."""
    clauses = " ".join(f"WHEN {condition} THEN {value}" for condition, value in branches)
    return f"CASE {clauses} ELSE {otherwise} END" if clauses else otherwise


def _cast_expected(table: SourceTable, cell: str, column_index: int) -> str:
    """Return SQL for the cell's expected value in the column's type, or NULL if it does not fit."""
    column = table.columns[column_index]
    if column.type == ZONED_TIMESTAMP:
        value = f"{cell}.expected_text || '+00:00'"
    elif column.is_text or column.kind is not ColumnKind.NUMBER:
        value = f"{cell}.expected_text"
    elif not column.is_fractional:
        value = f"round({cell}.expected)"
    elif column.text_format and column.text_format.decimal_count is not None:
        value = f"round({cell}.expected, {column.text_format.decimal_count})"
    else:
        value = f"{cell}.expected"
    return f"TRY_CAST({value} AS {table.write_type(column_index)})"
