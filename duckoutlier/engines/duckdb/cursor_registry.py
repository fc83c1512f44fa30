"""Opening a second cursor on the caller's database from a UDF that runs during binding.

Such a cursor cannot see the caller's CTEs, temporary tables and uncommitted rows.
"""

import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import duckdb

_connections = weakref.WeakValueDictionary[str, duckdb.DuckDBPyConnection]()
_default_connection: list[duckdb.DuckDBPyConnection] = []
"""A strong reference. DuckDB's default connection would otherwise outlive its Python object."""


def assign_connection_name(con: duckdb.DuckDBPyConnection) -> str:
    """Return a new unique name, by which SQL can refer to `con`."""
    name = str(uuid.uuid4())
    _connections[name] = con
    if con is duckdb.default_connection():
        _default_connection[:] = [con]
    return name


@contextmanager
def open_read_only_cursor(connection_name: str) -> Iterator[duckdb.DuckDBPyConnection]:
    """Yield a new cursor of the named connection, inside a read-only transaction."""
    con = _connections.get(connection_name)
    if con is None:
        raise duckdb.ConnectionException("the connection that registered the functions is closed")
    with con.cursor() as cursor:
        # A read-write transaction would wait for a checkpoint that may be waiting for the caller.
        cursor.execute("BEGIN TRANSACTION READ ONLY")
        yield cursor
