"""The `duckoutlier` command line, with the subcommands `detect`, `audit` and `sql`."""

import re
from typing import Any

import click
import duckdb

from duckoutlier.errors import InputError, strip_error_prefix
from duckoutlier.frontends.cli.audit_command import run_audit_command
from duckoutlier.frontends.cli.detect_command import run_detect_command
from duckoutlier.frontends.cli.sql_command import run_sql_command
from duckoutlier.frontends.cli.terminal import escape_control_characters, escape_unencodable_output


class _CommandGroup(click.Group):
    """A command group that reports expected errors as messages, without a traceback."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        escape_unencodable_output()
        # On Windows, click would expand $name, %name%, ~ and globs in SQL and in column names.
        return super().main(*args, **{"windows_expand_args": False, **kwargs})

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click handles this by exiting without a message.
        except (InputError, duckdb.Error, OSError) as error:
            message = strip_error_prefix(error)
            if ctx.invoked_subcommand != "sql":
                # The user wrote no SQL, so remove the query excerpt and show options as flags.
                message = re.sub(r"\s*LINE \d+:.*", "", message, flags=re.DOTALL)
                message = re.sub(r"(\w+) := ", r"--\1 ", message)
            raise click.ClickException(
                "\n".join(map(escape_control_characters, message.splitlines()))
            ) from error
        except RuntimeError as error:
            if str(error) == "Query interrupted":  # DuckDB raises this on Ctrl-C.
                raise click.Abort from error
            raise


@click.group(cls=_CommandGroup, commands=[run_detect_command, run_audit_command, run_sql_command])
@click.version_option(package_name="duckoutlier")
def main() -> None:
    """Find the unusual rows of a table."""
