"""Cursors for other threads, and for tools that open a new cursor for each statement."""

import threading
import weakref
from typing import Any

import duckdb

from duckoutlier.engines.duckdb.connection import register


class _ThreadConnections:
    """Assigns DuckDB's default connection to one thread, and a cursor of it to each other thread.

    A connection runs one statement at a time, so threads cannot share it.
    """

    def __init__(self, con: duckdb.DuckDBPyConnection) -> None:
        self.owner_thread = threading.current_thread()
        # New cursors are opened from this one, because the default connection may be busy.
        self.idle_cursor = con.cursor()
        self.thread_local = threading.local()


_assignment_lock = threading.Lock()
_thread_connections: weakref.WeakKeyDictionary[object, _ThreadConnections] = (
    weakref.WeakKeyDictionary()
)


def get_thread_connection() -> duckdb.DuckDBPyConnection:
    """Return DuckDB's default connection, or a cursor of it if another live thread owns it."""
    with _assignment_lock:
        con = duckdb.default_connection()
        if con not in _thread_connections:
            _thread_connections[con] = _ThreadConnections(con)
        connections = _thread_connections[con]
        if not connections.owner_thread.is_alive():
            connections.owner_thread = threading.current_thread()
        if connections.owner_thread is threading.current_thread():
            return con
        if not hasattr(connections.thread_local, "cursor"):
            connections.thread_local.cursor = connections.idle_cursor.cursor()
        return connections.thread_local.cursor


class _RegisteringConnection:
    """A proxy for a connection that registers the functions on each new cursor."""

    def __init__(self, con: duckdb.DuckDBPyConnection) -> None:
        self._con = con

    def cursor(self) -> duckdb.DuckDBPyConnection:
        return register(self._con.cursor())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._con, name)


def on_every_cursor(con: duckdb.DuckDBPyConnection | None = None) -> Any:
    """Return a proxy for `con` whose cursors also have the functions. JupySQL needs this.

    >>> cursor = on_every_cursor(duckdb.connect()).cursor()
    >>> cursor.execute("SELECT function FROM outlier_methods() LIMIT 1").fetchall()
    [('outliers',)]
    """
    return _RegisteringConnection(register(con))
