"""The dbt-duckdb plugin. A profile loads it with `plugins: [{module: duckoutlier.dbt}]`."""

import logging

import duckdb
from dbt.adapters.duckdb.plugins import BasePlugin
from dbt.adapters.events.logging import AdapterLogger

from duckoutlier.engines.duckdb.connection import register
from duckoutlier.engines.duckdb.timeseries.incident_udfs import INCIDENT_LOGGER


class _ConsoleHandler(logging.Handler):
    """Passes the incidents that fail `no_period_outliers` to dbt's console and log file."""

    def emit(self, record: logging.LogRecord) -> None:
        # dbt treats the first argument as a template, which the user's values must not become.
        AdapterLogger("duckoutlier").info("{}", record.getMessage())


_CONSOLE_HANDLER = _ConsoleHandler()


class Plugin(BasePlugin):  # type: ignore[misc]
    """Registers the duckoutlier functions on dbt's connection and on each of its cursors."""

    def configure_connection(self, conn: duckdb.DuckDBPyConnection) -> None:
        # Register the UDFs on the connection first, because dbt closes its cursor after each node.
        register(conn)
        INCIDENT_LOGGER.setLevel(logging.INFO)
        INCIDENT_LOGGER.addHandler(_CONSOLE_HANDLER)

    def configure_cursor(self, cursor: duckdb.DuckDBPyConnection) -> None:
        register(cursor)
