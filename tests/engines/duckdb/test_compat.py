"""The package's assumptions about DuckDB, and the errors raised when one is violated."""

import subprocess
import sys

import duckdb
import pytest

import duckoutlier
from duckoutlier.engines.duckdb import binding, compat, compat_checks, scoring_udfs, source
from duckoutlier.errors import InputError
from tests.helpers import call_function, make_correlated_rows, store_table

VIOLATING_PATCHES = {
    compat.BIND_ORDER: (compat, "write_after_probes", lambda probes, select: select),
    compat.STORED_TABLES: (compat, "write_probe", lambda *_: "SELECT 1"),
    compat.ROW_ORDER: (compat, "write_single_row", lambda _: "(FROM range(2))"),
    compat.CALLED_ONCE: (compat, "write_optimization_barrier", lambda call: f"{call} + udf(-gid)"),
    compat.SAME_BATCH: (
        compat,
        "write_once_per_batch",
        lambda constant, _: f"if({constant} = 1, 1, NULL)",
    ),
    compat.LAZY_BRANCHES: (
        compat_checks,
        "write_case",
        lambda condition, then: f"[{then}][({condition})::INT]",
    ),
    compat.SCAN_POSITIONS: (compat, "PARQUET_POSITION_SQL", "file_row_number"),
    compat.TABLE_STATISTICS: (compat, "write_is_finite_in_table", lambda x: f"{x} IS NOT NULL"),
    compat.ALIGNED_LISTS: (
        compat_checks,
        "LIST_AGGREGATES_SQL",
        "list(a) AS a, list(b ORDER BY b) AS b",
    ),
    compat.TRANSACTION_TIME: (compat, "TRANSACTION_ID_SQL", "0"),
    compat.ROW_TYPE_TEXT: (source, "parse_row_type", lambda text: text.split(",")),
    compat.BINDING_TEST: (compat, "write_binding_test", lambda _: "SELECT TRUE"),
    compat.FINDS_VARIABLES: (compat, "call_with_variables", lambda run, sql, _: run(sql)),
}


@pytest.mark.parametrize("assumption", compat_checks.CHECKS)
def test_assumption_holds_and_its_check_detects_a_violation(assumption, monkeypatch):
    compat_checks.check_assumption(assumption)
    monkeypatch.setattr(*VIOLATING_PATCHES[assumption])
    with pytest.raises(InputError, match=f"cannot run on DuckDB {duckdb.__version__}") as error:
        compat_checks.check_assumption(assumption)
    assert assumption in str(error.value)


def test_untested_duckdb_version_is_checked_on_connect(monkeypatch):
    monkeypatch.setattr(compat_checks, "NEWEST_TESTED_RELEASE", (1, 0))
    monkeypatch.setattr(*VIOLATING_PATCHES[compat.ROW_ORDER])
    compat_checks.check_untested_release.cache_clear()
    with pytest.raises(InputError, match="keeps the order"):
        duckoutlier.connect()


def test_plan_bound_before_its_probe_raises(con, monkeypatch):
    store_table(con, make_correlated_rows())
    monkeypatch.setattr(*VIOLATING_PATCHES[compat.BIND_ORDER])
    with pytest.raises(duckdb.Error, match="assumes that a statement is bound from left to right"):
        call_function(con, "boxplot")


def test_batch_without_its_serialized_expression_raises(con, monkeypatch):
    store_table(con, make_correlated_rows())
    monkeypatch.setattr(compat, "write_once_per_batch", lambda *_: "NULL::BLOB")
    scoring_udfs._cached_requests.clear()
    binding._write_query.cache_clear()
    with pytest.raises(duckdb.Error, match="get the same batch"):
        call_function(con, "boxplot")
    binding._write_query.cache_clear()


def test_rowid_column_does_not_imply_a_stored_table():
    """As for a view in an attached PostgreSQL."""
    for plan in ('{"error":true}', '{"plans":[{"type":"LOGICAL_GET","name":"postgres_scan"}]}'):
        assert not compat.StorageInfo.from_probe(["a"], "BIGINT", plan).is_table


@pytest.mark.slow
def test_python_exits_cleanly_immediately_after_a_query():
    query = "WITH t AS (SELECT range % 97 AS a FROM range(300000)) FROM boxplot('t') LIMIT 1"
    code = f"import duckoutlier; duckoutlier.connect().execute({query!r}).fetchall()"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
