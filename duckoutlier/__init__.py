"""Multivariate outlier detection as a DuckDB query."""

from duckoutlier.engines.duckdb.connection import connect, register
from duckoutlier.engines.duckdb.cursors import on_every_cursor
from duckoutlier.errors import InputError
from duckoutlier.frontends.api.annotation import annotate, repair
from duckoutlier.frontends.api.audit import audit
from duckoutlier.frontends.api.detection import detect
from duckoutlier.frontends.api.expansion import explain
from duckoutlier.frontends.api.exporting import to_sql

__version__ = "0.2.0"
__all__ = [
    "InputError",
    "__version__",
    "annotate",
    "audit",
    "connect",
    "detect",
    "explain",
    "on_every_cursor",
    "register",
    "repair",
    "to_sql",
]
