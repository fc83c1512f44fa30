"""A self-contained HTML report of a run or an audit, for readers who are not statisticians."""

from collections.abc import Sequence
from dataclasses import replace

from duckoutlier.frontends.accepted_rows import AcceptedRows
from duckoutlier.frontends.auditing import AuditResult
from duckoutlier.frontends.report.earlier_cells import serialize_earlier_cells
from duckoutlier.frontends.report.row_table import MAX_TABLE_BYTES
from duckoutlier.frontends.report.table_report import TableReport, build_table_report
from duckoutlier.frontends.report.templates import render_template

__all__ = ["TableReport", "build_table_report", "render_audit_report", "render_report"]

# Each chart takes up to 30 kB.
MAX_AUDIT_CHART_COUNT = 18


def render_report(table: TableReport) -> str:
    """Return the page of one table as HTML."""
    earlier_json = serialize_earlier_cells(table.earlier_cells)
    return render_template(
        "table_page.html", title=table.name, table=table, earlier_json=earlier_json
    )


def render_audit_report(
    title: str, audit: AuditResult, tables: Sequence[TableReport], accepted: AcceptedRows | None
) -> str:
    """Return the page of an audit as HTML.

    Args:
        title: The name of the database or the directory.
        audit: Its result.
        tables: The report of each table that could be checked.
        accepted: Its accepted cells.
    """
    ranked_names = list(dict.fromkeys(name for name, _ in audit.ranked_problems))
    tables_by_name = {table.name: table for table in tables}
    ranked_tables = [
        tables_by_name[name] for name in dict.fromkeys([*ranked_names, *tables_by_name])
    ]
    ranked_tables = _limit_charts(_limit_rows(ranked_tables))
    id_suffixes = {table.name: f"-{number}" for number, table in enumerate(ranked_tables, 1)}
    return render_template(
        "audit_page.html",
        title=title,
        audit=audit,
        tables=ranked_tables,
        id_suffixes=id_suffixes,
        earlier_json=serialize_earlier_cells(accepted),
    )


def _limit_rows(tables: Sequence[TableReport]) -> list[TableReport]:
    """Divide `MAX_TABLE_BYTES` equally. What a small table leaves goes to the larger ones."""
    limited: dict[str, TableReport] = {}
    remaining_bytes = MAX_TABLE_BYTES
    for table in sorted(tables, key=lambda table: table.row_table.byte_count):
        row_table = table.row_table.limit_size(remaining_bytes // (len(tables) - len(limited)))
        remaining_bytes -= row_table.byte_count
        limited[table.name] = replace(table, row_table=row_table)
    return [limited[table.name] for table in tables]


def _limit_charts(tables: Sequence[TableReport]) -> list[TableReport]:
    """Keep `MAX_AUDIT_CHART_COUNT` charts, taken from the tables in round-robin order."""
    slots = sorted(
        (chart_index, table_index)
        for table_index, table in enumerate(tables)
        for chart_index in range(len(table.charts))
    )
    table_indices = [table_index for _, table_index in slots[:MAX_AUDIT_CHART_COUNT]]
    return [
        replace(table, charts=table.charts[: table_indices.count(index)])
        for index, table in enumerate(tables)
    ]
