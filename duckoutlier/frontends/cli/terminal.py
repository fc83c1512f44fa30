"""Terminal output: progress, encoding, and the escaping of control characters."""

import io
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import click

PROGRESS_INTERVAL_SECONDS = 1.0
_ASCII_BORDERS = str.maketrans("─│┌┬┐├┼┤└┴┘", "-|+++++++++")


def escape_unencodable_output() -> None:
    """Make stdout escape the characters that its encoding lacks, as stderr does.

    On Windows, a redirected stdout has the ANSI code page, such as cp1252.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def print_table(table: str) -> None:
    """Print a table that DuckDB has rendered, with ASCII borders if stdout is not UTF-8."""
    is_unicode = sys.stdout.encoding.lower().startswith("utf")
    click.echo(table if is_unicode else table.translate(_ASCII_BORDERS), nl=False)


def escape_control_characters(text: str) -> str:
    r"""Escape unprintable characters, so that text from a file cannot control the terminal.

    >>> print(escape_control_characters("a\x1b[2J\n"))
    a\x1b[2J\n
    """
    return "".join(
        char if char.isprintable() else char.encode("unicode_escape").decode() for char in text
    )


@contextmanager
def show_progress(label: str) -> Iterator[None]:
    """Show `label` and the elapsed seconds on stderr while the block runs, if it is a terminal.

    Nothing is shown during the first `PROGRESS_INTERVAL_SECONDS`. DuckDB's own progress bar is not
    used, because it writes to stdout and does not advance while Python code runs.
    """
    finished = threading.Event()
    start_time = time.monotonic()

    def print_progress() -> None:
        line = ""
        while not finished.wait(PROGRESS_INTERVAL_SECONDS):
            line = f"{label}: {time.monotonic() - start_time:.0f} s"
            click.echo(f"\r{line}", nl=False, err=True)
        if line:
            click.echo(f"\r{' ' * len(line)}\r", nl=False, err=True)

    progress_thread = threading.Thread(target=print_progress if sys.stderr.isatty() else None)
    progress_thread.start()
    try:
        yield
    finally:
        finished.set()
        progress_thread.join()
