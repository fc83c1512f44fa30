"""The `duckoutlier detect` command."""

import csv
from collections.abc import Callable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeAlias

import click

from duckoutlier.core.options import Option
from duckoutlier.errors import InputError, format_count
from duckoutlier.explanations.views import CELLS_VIEW
from duckoutlier.frontends.api.table_arguments import TABLE_OPTIONS
from duckoutlier.frontends.cli.incidents import has_open_incident
from duckoutlier.frontends.cli.inputs import PIPE_FORMATS, resolve_file_source, resolve_table_source
from duckoutlier.frontends.cli.output import write_result
from duckoutlier.frontends.cli.reporting import require_report_support, write_report
from duckoutlier.frontends.cli.summary import format_summary
from duckoutlier.frontends.cli.terminal import escape_control_characters, show_progress
from duckoutlier.frontends.cli.workspace import open_workspace
from duckoutlier.frontends.findings import Findings, RowCounts
from duckoutlier.frontends.problems import ProblemCatalog
from duckoutlier.io import workbooks, writing
from duckoutlier.io.options import QUOTING_STYLES, ReadOptions, use_read_options
from duckoutlier.io.paths import detect_file_format
from duckoutlier.methods import ALL_DECLARATIONS, METHODS, VIEWS, get_method
from duckoutlier.methods.column_listing import COLUMN_LISTING
from duckoutlier.methods.problem_summary import PROBLEM_SUMMARY
from duckoutlier.methods.regression.coefficients import COEFFICIENTS

Command: TypeAlias = Callable[..., None]

# click uses exit status 1 for errors and 2 for incorrect usage.
EXIT_STATUS_OUTLIERS_FOUND = 3
METHOD_NAMES = ", ".join(method.public_name for method in ALL_DECLARATIONS.values())
FILE_PATH_TYPE = click.Path(dir_okay=False, path_type=Path)
VERBATIM_OPTION = click.option(
    "--verbatim",
    is_flag=True,
    help="CSV output: do not escape text that a spreadsheet would run as a formula.",
)


def _parse_list(_context: click.Context, _option: Any, values: tuple[str, ...]) -> list[str] | None:
    """Return the comma-separated items of a repeatable option, or None if it is absent."""
    if not values:
        return None
    # An item that contains a comma is quoted, as in a CSV file.
    return [item for row in csv.reader(values, skipinitialspace=True) for item in row]


def _parse_mapping(
    context: click.Context, option: Any, values: tuple[str, ...]
) -> dict[str, str] | None:
    """Return the COLUMN=VALUE items of a repeatable option, or None if it is absent."""
    mapping = {}
    for item in _parse_list(context, option, values) or ():
        name, separator, value = item.rpartition("=")
        if not separator:
            raise click.BadParameter(f"each item must have the form COLUMN=VALUE, not {item!r}")
        mapping[name] = value
    return mapping or None


def _make_column_list_option(flag: str, help: str) -> Callable[[Command], Command]:
    """Return a decorator for a repeatable option that takes comma-separated column names."""

    return click.option(flag, multiple=True, callback=_parse_list, metavar="A,B", help=help)


def _build_method_options() -> Iterator[click.Option]:
    """Yield one command-line option for each option name that any method declares."""
    declarations: dict[str, dict[str, Option]] = {}
    for method in ALL_DECLARATIONS.values():
        for option in method.options:
            declarations.setdefault(option.name, {})[method.public_name] = option
    for name, options_by_method in declarations.items():
        first_option = next(iter(options_by_method.values()))
        help_texts = {option.help for option in options_by_method.values()}
        help_text = first_option.help if len(help_texts) == 1 else f"The method's {name}."
        help_text += f" For {', '.join(options_by_method)}."
        flags = [f"--{name.replace('_', '-')}"]
        if first_option.value_type is dict:
            help_text += f" The values are {', '.join(first_option.choices)}."
            yield click.Option(
                flags,
                multiple=True,
                callback=_parse_mapping,
                metavar="COLUMN=VALUE",
                help=help_text,
            )
            continue
        yield click.Option(
            flags,
            type=first_option.value_type,
            is_flag=first_option.value_type is bool,
            default=None,
            help=help_text,
        )


@click.command(
    name="detect",
    epilog="Exit status: 0 on success, 1 on an error, 2 on incorrect usage, "
    f"{EXIT_STATUS_OUTLIERS_FOUND} if --fail-on-outliers finds any.",
)
@click.argument(
    "file", type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path)
)
@click.option("--table", help="The table to read, if FILE is a DuckDB database.")
@click.option("-m", "--method", default="auto", help=f"{METHOD_NAMES}. By default, auto.")
@_make_column_list_option(
    "--columns", help="Columns to check. By default, all that the method reads."
)
@_make_column_list_option("--exclude", help="Columns to leave out.")
@_make_column_list_option("--group-by", help="Columns whose groups are each fitted separately.")
@click.option("--response", help="The column to predict, for the regression methods.")
@click.option("--prefix", help="Text to put before the names of the added columns.")
@_make_column_list_option(
    "--categorical", help="For regression: predictors to treat as categories, such as codes."
)
@_make_column_list_option("--only", help="For repair: the columns that may be changed.")
@_make_column_list_option(
    "--segments",
    help="For period_incidents: the columns to split by, or '' for none. By default, categories.",
)
@click.option(
    "--models", help="For cells, summary, repair and columns: a table or Parquet file of models."
)
@click.option(
    "--accepted",
    metavar="FILE_OR_TABLE",
    help="Reviewed cells that are not flagged again, such as the output of -m cells.",
)
@_make_column_list_option(
    "--key-columns", help="The columns that identify an accepted row. By default, all shared ones."
)
@click.option(
    "-o", "--output", type=FILE_PATH_TYPE, help="Write all rows to CSV, Parquet, JSON or xlsx."
)
@VERBATIM_OPTION
@click.option(
    "--report", type=FILE_PATH_TYPE, help="Write an HTML report with findings and charts."
)
@click.option("--compare", is_flag=True, help="Add the other methods' counts to the report.")
@click.option(
    "--top",
    type=click.IntRange(0),
    default=10,
    help="Number of flagged rows to print. By default, 10.",
)
@click.option(
    "--fail-on-outliers",
    is_flag=True,
    help="Exit non-zero if any row is flagged, or any incident is open.",
)
@click.option("--sheet", help="The sheet to read, if FILE is a workbook with several.")
@click.option(
    "--format",
    "pipe_format",
    type=click.Choice(PIPE_FORMATS),
    help="The format of piped input. By default, csv.",
)
@click.option("--delimiter", help="CSV: the field delimiter. By default, detected from the file.")
@click.option("--quoting", type=click.Choice(QUOTING_STYLES), help="CSV: how quotes are escaped.")
@click.option("--date-order", type=click.Choice(["dmy", "mdy"]), help="How to read 01/02/2026.")
@click.option("--decimal-separator", type=click.Choice([".", ","]), help="CSV: the decimal mark.")
@click.option(
    "--thousands",
    type=click.Choice([".", ",", " ", "'"]),
    help="CSV: the thousands separator.",
)
@click.option(
    "--skip", type=click.IntRange(0), help="CSV: number of lines to skip above the header."
)
@click.option("--header/--no-header", default=None, help="CSV: whether the first row has names.")
@click.option(
    "--missing", multiple=True, help="CSV: an additional text that means a missing value."
)
@click.option("--encoding", help="CSV and JSON: an encoding such as cp1252. By default, UTF-8.")
def run_detect_command(
    file: Path,
    table: str | None,
    sheet: str | None,
    pipe_format: str | None,
    method: str,
    output: Path | None,
    verbatim: bool,
    report: Path | None,
    compare: bool,
    top: int,
    fail_on_outliers: bool,
    **options: Any,
) -> None:
    """Flag the unusual rows of a CSV, Parquet, JSON or xlsx file, or of a table in a DuckDB file.

    With - for FILE, read standard input.
    """
    options |= {"on_command_line": True, "for_file": True}
    read_options = {field.name: options.pop(field.name) for field in fields(ReadOptions)}
    options = {name: value for name, value in options.items() if value is not None}
    method = get_method(method, include_all_functions=True).public_name
    input_paths = [file, *(Path(options[name]) for name in TABLE_OPTIONS if name in options)]
    writing.check_output_paths(input_paths, output, report)
    if report:
        require_report_support()
    if compare and not (report and get_method(method, include_all_functions=True).name in METHODS):
        raise InputError(
            f"--compare does not apply to {method}, since no other method flags the same rows"
            if report
            else "--compare adds a table to the report, so it needs --report"
        )

    database = file if table or detect_file_format(file) == "database" else None
    with (
        open_workspace(database) as (con, temp_directory),
        use_read_options(ReadOptions(**read_options)),
    ):
        with show_progress("Reading"):
            if database:
                source = resolve_table_source(con, table)
            else:
                source = resolve_file_source(file, sheet, pipe_format, temp_directory)
            findings = Findings(con, source, method, options)

        has_printed_result = findings.function_name in (
            *VIEWS,
            COLUMN_LISTING.name,
            PROBLEM_SUMMARY.name,
            COEFFICIENTS.name,
        )
        needs_flags = report or fail_on_outliers or not (output or has_printed_result)
        if needs_flags and not (findings.has_flags or findings.has_incidents):
            raise InputError(f"{method} flags no rows. Use it with -o alone")
        returns_source_rows = findings.added_columns and method != CELLS_VIEW.alias
        if output and workbooks.is_workbook(output) and returns_source_rows:
            workbooks.check_sheet_size(findings.count_source_rows())

        with show_progress("Scoring"):
            findings.run_method()
            problems = ProblemCatalog(findings) if findings.has_flags else None
        for line in format_summary(findings, problems, top):
            click.echo(escape_control_characters(line))
        if output:
            with show_progress("Writing"):
                write_result(findings, output, verbatim)
        if report:
            from duckoutlier.frontends.report import build_table_report, render_report

            with show_progress("Making the report"):
                title = f"{source} in {file.name}" if database else Path(source).name
                table_report = build_table_report(title, findings, problems, compare)
                write_report(report, render_report(table_report))
        if fail_on_outliers and findings.has_incidents:
            if has_open_incident(findings):
                click.get_current_context().exit(EXIT_STATUS_OUTLIERS_FOUND)
        elif fail_on_outliers:
            _exit_on_outliers(findings.counts)


def _exit_on_outliers(counts: RowCounts) -> None:
    """Implement --fail-on-outliers. It is an error if fewer than half of the rows were scored."""
    if not counts.row_count:
        raise InputError("there are no rows, so nothing was checked")
    if 2 * counts.unscored_count > counts.row_count:
        amount = "nothing" if counts.unscored_count == counts.row_count else "too little"
        raise InputError(
            f"{counts.unscored_count:,} of {format_count(counts.row_count, 'row')} "
            "could not be judged, "
            f"so {amount} was checked"
        )
    if counts.flagged_count:
        click.get_current_context().exit(EXIT_STATUS_OUTLIERS_FOUND)


run_detect_command.params.extend(_build_method_options())
