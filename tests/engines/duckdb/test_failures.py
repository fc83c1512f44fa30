"""A query that fails reports the cause and leaves the database unchanged."""

import os
import subprocess
import sys
import threading

import duckdb
import numpy as np
import pytest

import duckoutlier
from duckoutlier.core.fit_context import FitContext
from duckoutlier.core.fit_spec import FitSpec
from duckoutlier.engines.duckdb.gathering import BucketCollector
from tests.helpers import call_function, make_correlated_rows, store_table

REPLACE_RESULT_SQL = "CREATE OR REPLACE TABLE result AS FROM mlrsb('t', group_by := 'g')"


@pytest.fixture
def database(tmp_path):
    path = tmp_path / "shop.duckdb"
    with duckdb.connect(path) as con:
        store_table(con, make_correlated_rows(1_000_000), g=np.arange(1_000_000) % 500)
        con.execute("CREATE TABLE result AS SELECT 'earlier' AS run")
    yield path
    with duckdb.connect(path) as con:
        assert con.sql("FROM result").fetchall() == [("earlier",)]
        assert con.sql("SELECT count(*) FROM t").fetchall() == [(1_000_000,)]


@pytest.mark.slow
def test_exceeding_the_spill_limit_raises(database):
    with duckoutlier.connect(database) as con:
        con.execute("SET threads = 1; SET memory_limit = '60MB'")
        con.execute("SET max_temp_directory_size = '1MB'")
        with pytest.raises(duckdb.Error, match="max_temp_directory_size"):
            con.execute(REPLACE_RESULT_SQL)


FULL_DISK_SCRIPT = """
import os, resource, sys, duckdb, duckoutlier
con = duckoutlier.connect(sys.argv[1])
resource.setrlimit(resource.RLIMIT_FSIZE, [os.path.getsize(sys.argv[1])] * 2)
try:
    con.execute(sys.argv[2])
except duckdb.Error as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="needs POSIX resource limits")
def test_full_disk_raises(database):
    command = [sys.executable, "-c", FULL_DISK_SCRIPT, database, REPLACE_RESULT_SQL]
    output = subprocess.check_output(command, text=True, timeout=120)
    assert "shop.duckdb" in output
    assert "File too large" in output


@pytest.mark.slow
def test_interrupt_during_the_fit_leaves_the_connection_usable(database, monkeypatch):
    with duckoutlier.connect(database) as con:
        original_run = FitSpec.run_fit
        interrupted = threading.Event()

        def interrupting_run(spec, rows: FitContext):
            if len(rows.row_counts) and not interrupted.is_set():
                interrupted.set()
                con.interrupt()
            return original_run(spec, rows)

        monkeypatch.setattr(FitSpec, "run_fit", interrupting_run)
        with pytest.raises(duckdb.Error, match=r"(?i)interrupt"):
            con.execute(REPLACE_RESULT_SQL)
        assert call_function(con, "mlrsb", group_by="g").is_outlier[:5].all()


@pytest.mark.parametrize("row_slice", [slice(-1), slice(None)], ids=["fewer rows", "more rows"])
def test_source_that_changes_between_scans_raises(con, monkeypatch, row_slice):
    store_table(con, make_correlated_rows(), g=np.arange(300) % 2)
    original_add = BucketCollector.add_rows

    def add_changed_rows(gathering, group_ids, numbers, texts):
        full_buckets = original_add(gathering, group_ids[row_slice], numbers[row_slice], texts)
        if row_slice.stop:
            return np.append(full_buckets, -1)
        return original_add(gathering, group_ids, numbers, texts)

    monkeypatch.setattr(BucketCollector, "add_rows", add_changed_rows)
    with pytest.raises(duckdb.Error, match="the source changed while it was being read"):
        call_function(con, "boxplot", group_by="g")
