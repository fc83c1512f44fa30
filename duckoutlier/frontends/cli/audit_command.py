"""The `duckoutlier audit` command."""

import sys
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import click
import duckdb

from duckoutlier.errors import InputError, format_count
from duckoutlier.frontends.audit_sources import is_database_file, list_sources
from duckoutlier.frontends.auditing import UNREADABLE_KIND, Audit, AuditResult, TableCallback
from duckoutlier.frontends.cli.detect_command import (
    EXIT_STATUS_OUTLIERS_FOUND,
    FILE_PATH_TYPE,
    VERBATIM_OPTION,
    run_detect_command,
)
from duckoutlier.frontends.cli.output import report_escaped_formulas
from duckoutlier.frontends.cli.reporting import require_report_support, write_report
from duckoutlier.frontends.cli.summary import format_names, format_problem_list
from duckoutlier.frontends.cli.terminal import escape_control_characters
from duckoutlier.frontends.cli.workspace import open_workspace
from duckoutlier.frontends.findings import Findings
from duckoutlier.frontends.problems import ProblemCatalog, truncate_text
from duckoutlier.io import writing
from duckoutlier.io.options import ReadOptions, use_read_options

_READ_OPTION_NAMES = [field.name for field in fields(ReadOptions)]


@click.command(
    name="audit",
    epilog="Exit status: 0 on success, 1 on an error, 2 on incorrect usage, "
    f"{EXIT_STATUS_OUTLIERS_FOUND} if --fail-on-outliers finds any.",
)
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--accepted",
    metavar="FILE_OR_TABLE",
    help="Reviewed cells that are not flagged again, as the report saves them.",
)
@click.option(
    "-o", "--output", type=FILE_PATH_TYPE, help="Write the list to CSV, Parquet, JSON or xlsx."
)
@VERBATIM_OPTION
@click.option("--report", type=FILE_PATH_TYPE, help="Write one HTML report for all tables.")
@click.option(
    "--top",
    type=click.IntRange(0),
    default=20,
    help="Number of problems to print. By default, 20.",
)
@click.option(
    "--fail-on-outliers",
    is_flag=True,
    help="Exit non-zero if there is a problem, or if a table cannot be read.",
)
def run_audit_command(
    path: Path,
    accepted: str | None,
    output: Path | None,
    verbatim: bool,
    report: Path | None,
    top: int,
    fail_on_outliers: bool,
    fdr: float | None,
    **read_options: Any,
) -> None:
    """Check every table of a DuckDB file, or every file of a directory, and rank the problems."""
    if report:
        require_report_support()
    with (
        open_workspace(path if is_database_file(path) else None) as (con, _),
        use_read_options(ReadOptions(**read_options, on_command_line=True, for_file=True)),
    ):
        sources, ignored_names = list_sources(con, path)
        input_paths = [path, *(source.path for source in sources if source.path)]
        writing.check_output_paths([*input_paths, Path(accepted or path)], output, report)
        audit = Audit(con, sources, fdr, accepted)
        if not audit.sources:
            contents = "CSV, Parquet, JSON or xlsx file" if path.is_dir() else "table"
            raise InputError(f"{path} has no {contents}, so nothing was checked")

        table_reports = []

        def add_table_report(name: str, findings: Findings, catalog: ProblemCatalog) -> None:
            from duckoutlier.frontends.report import build_table_report

            table_reports.append(build_table_report(name, findings, catalog))

        result = _run_with_progress_bar(audit, add_table_report if report else None)
        result.ignored_names = [
            name for name in ignored_names if not (report and (path / name) == report)
        ]
        for line in _format_result(result, top):
            click.echo(escape_control_characters(line))
        if output:
            _write_list(con, result, output, verbatim)
    if report:
        from duckoutlier.frontends.report import render_audit_report

        title = path.resolve().name
        write_report(report, render_audit_report(title, result, table_reports, audit.accepted_rows))
    if fail_on_outliers:
        _exit_on_problems(result)


def _run_with_progress_bar(audit: Audit, on_table: TableCallback | None) -> AuditResult:
    with click.progressbar(
        audit.sources,
        label="Checking",
        file=sys.stderr,
        hidden=not sys.stderr.isatty(),
        show_pos=True,
        show_eta=False,  # Tables differ too much in size.
        item_show_func=lambda source: (
            escape_control_characters(truncate_text(source.name, 30)) if source else None
        ),
        width=20,
    ) as sources:
        return audit.check_tables(sources, on_table)


def _format_result(result: AuditResult, max_problem_count: int) -> Iterator[str]:
    table_count = len(result.checked_names) + len(result.unchecked_tables)
    yield f"Checked:    {len(result.checked_names):,} of {format_count(table_count, 'table')}"
    for table in result.unchecked_tables:
        yield f"Skipped:    {table.name}: {table.cause}"
    if result.ignored_names:
        yield f"Left out:   {format_names(result.ignored_names)} (not a data file by its name)"
    if result.note:
        yield f"Note:       {result.note}"
    if result.checked_names:
        yield f"Problems:   {len(result.ranked_problems):,}"
    descriptions = [f"{name}: {problem.description}" for name, problem in result.ranked_problems]
    yield from format_problem_list(descriptions, max_problem_count)


def _write_list(
    con: duckdb.DuckDBPyConnection, result: AuditResult, path: Path, verbatim: bool
) -> None:
    with writing.write_atomically(path) as temp_path:
        rows = con.from_arrow(result.to_arrow())
        escaped_count = writing.write_rows(con, rows, temp_path, verbatim)
    report_escaped_formulas(escaped_count)


def _exit_on_problems(result: AuditResult) -> None:
    """Implement --fail-on-outliers. Success must mean that every table with rows was read."""
    if result.ranked_problems:
        click.get_current_context().exit(EXIT_STATUS_OUTLIERS_FOUND)
    if not result.checked_names:
        raise InputError("no table could be checked")
    unreadable_count = sum(table.kind == UNREADABLE_KIND for table in result.unchecked_tables)
    if unreadable_count:
        raise InputError(f"{format_count(unreadable_count, 'table')} could not be read")


run_audit_command.params.extend(
    parameter
    for parameter in run_detect_command.params
    if parameter.name in ("fdr", *_READ_OPTION_NAMES)
)
