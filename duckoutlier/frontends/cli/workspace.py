"""The DuckDB connection and the temporary directory of one command."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FrameType

import duckdb

from duckoutlier.engines.duckdb.connection import connect
from duckoutlier.io import files


@contextmanager
def open_workspace(
    database: Path | None, is_writable: bool = False
) -> Iterator[tuple[duckdb.DuckDBPyConnection, Path]]:
    """Yield a connection and a temporary directory, which is removed even on SIGTERM or SIGHUP.

    Args:
        database: The DuckDB file to open, or None for an in-memory database.
        is_writable: Open that file for writing, and not read-only.
    """
    open_connections: list[duckdb.DuckDBPyConnection] = []
    with (
        _exit_cleanly_on_signals(open_connections),
        TemporaryDirectory(prefix="duckoutlier-") as temp_directory,
    ):
        # By default, DuckDB spills next to the database or into the working directory.
        config = {"temp_directory": str(Path(temp_directory, "spill"))}
        read_only = database is not None and not is_writable
        with connect(str(database or ":memory:"), read_only=read_only, config=config) as con:
            con.execute("SET enable_progress_bar = false")
            open_connections.append(con)
            try:
                yield con, Path(temp_directory)
            finally:
                open_connections.clear()
                files.clear_cache()


@contextmanager
def _exit_cleanly_on_signals(open_connections: list[duckdb.DuckDBPyConnection]) -> Iterator[None]:
    """Convert SIGTERM and SIGHUP to `SystemExit`, so that cleanup code runs.

    By default these signals end Python immediately, which would leave temporary copies of the
    user's data on disk.
    """
    received_signals: list[int] = []

    def handle_signal(signal_number: int, _frame: FrameType | None) -> None:
        received_signals.append(signal_number)
        for con in open_connections:
            con.interrupt()  # Otherwise DuckDB waits for its worker threads to finish.
        raise SystemExit

    signal_numbers = _list_unhandled_signals()
    for signal_number in signal_numbers:
        signal.signal(signal_number, handle_signal)
    try:
        yield
    finally:
        for signal_number in signal_numbers:
            signal.signal(signal_number, signal.SIG_DFL)
        # Raise again, because DuckDB replaces the handler's exception with one of its own.
        if received_signals:
            raise SystemExit(128 + received_signals[0])


def _list_unhandled_signals() -> list[int]:
    """Return those of SIGTERM and SIGHUP that this platform has, with their default handlers."""
    if threading.current_thread() is not threading.main_thread():
        return []  # Only the main thread can install signal handlers.
    signal_numbers = [
        getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)
    ]
    return [number for number in signal_numbers if signal.getsignal(number) == signal.SIG_DFL]
