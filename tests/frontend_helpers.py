"""Utilities for the tests of the command line, dbt, the notebook and the docs."""

import os
import sysconfig
from pathlib import Path

from click.testing import CliRunner

from duckoutlier.frontends.cli import main
from duckoutlier.methods import METHODS

ROOT = Path(__file__).parents[1]
ORDERS_SQL = (ROOT / "sql" / "example_orders.sql").read_text()
MISTYPED_ORDER_IDS = [1207, 4410, 8022]
DETECTORS = [name for name in METHODS if name != "influence"]
SUBPROCESS_ENVIRONMENT = {
    **os.environ,
    "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
    "DBT_SEND_ANONYMOUS_USAGE_STATS": "false",
    "DO_NOT_TRACK": "1",
    "PLOOMBER_STATS_ENABLED": "false",
    "PLOOMBER_VERSION_CHECK_DISABLED": "true",
}


def run_cli(*arguments, expected_status=0):
    """Run the command line, assert that it exits with `expected_status`, and return its output.

    An unhandled exception fails the test.
    """
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == expected_status, result.output
    return result.output
