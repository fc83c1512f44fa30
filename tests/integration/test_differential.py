"""Every kind of source gives the same rows, flags and reasons, on each side of every size switch.

The expected result is that of a stored table on one thread, with filters and limits applied by
pandas. Its reasons are checked against the cells of their own rows.
"""

import re
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal

import duckoutlier
from duckoutlier.engines.duckdb import binding, in_memory, scoring_udfs, tasks
from duckoutlier.engines.sql import groups
from duckoutlier.methods import METHODS
from duckoutlier.methods.outliers import fit
from tests.helpers import make_correlated_rows
from tests.interpreter import use_interpreter

pytestmark = pytest.mark.xdist_group("compiled")

ROW_COUNT, PARTITION_COUNT, SAMPLE_SIZE = 6600, 3, 2000
FEATURE_COLUMNS = ["x0", "x1", "x2"]
SOURCES = {
    "table": "t",
    "view": "v",
    "cte": "c",
    "pandas": "pandas_frame",
    "arrow": "arrow_table",
    "parquet": "{directory}/t.parquet",
    "partitioned parquet": "{directory}/partitions/*/*.parquet",
    "csv": "{directory}/t.csv",
}
CLAUSES = {
    "": lambda rows: rows,
    "WHERE part = 2": lambda rows: rows[rows.part == 2],
    "WHERE part > 0 AND is_outlier": lambda rows: rows[(rows.part > 0) & rows.is_outlier],
    "WHERE outlier_reason LIKE 'x1%'": lambda rows: rows[rows.outlier_reason.str[:2] == "x1"],
    "LIMIT 700 OFFSET 2000": lambda rows: rows[2000:2700],
}
SWITCHES = ["out of core", "compiled", "no program cache", "threads"]


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    x = 500 + 20 * make_correlated_rows(ROW_COUNT, 3, outlier_count=0)
    x[rng.choice(ROW_COUNT, 120), rng.choice(3, 120)] += rng.uniform(300, 900, 120)
    x[rng.choice(ROW_COUNT, 10), 1] = np.nan
    # A group that is sampled, one that is used completely, and one that is too small to fit.
    segments = np.where(rng.random(ROW_COUNT) < 0.8, "large", "small")
    segments[[9, 5000]] = "tiny"
    row_ids = np.arange(ROW_COUNT)
    parts = row_ids * PARTITION_COUNT // ROW_COUNT
    columns = dict(zip(FEATURE_COLUMNS, x.round(2).T, strict=True))
    return pd.DataFrame({"row_id": row_ids, "segment": segments, **columns, "part": parts})


@pytest.fixture
def sources(con, frame, tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "MIN_SAMPLE_ROW_COUNT", SAMPLE_SIZE)
    monkeypatch.setattr(fit, "MAX_SAMPLE_ROW_COUNT", SAMPLE_SIZE)
    con.register("pandas_frame", frame)
    con.register("arrow_table", pa.Table.from_pandas(frame))
    con.execute(f"""
        SET threads = 1;
        CREATE TABLE t AS FROM pandas_frame;
        CREATE VIEW v AS FROM t;
        COPY t TO '{tmp_path}/t.csv';
        COPY t TO '{tmp_path}/t.parquet' (ROW_GROUP_SIZE 2048);
        COPY t TO '{tmp_path}/partitions' (FORMAT parquet, PARTITION_BY part)
    """)
    clear_plans()
    yield {kind: name.format(directory=tmp_path) for kind, name in SOURCES.items()}
    clear_plans()


def clear_plans():
    binding._write_query.cache_clear()
    scoring_udfs._cached_requests.clear()
    tasks.deserialize_task.cache_clear()


def fetch_rows(con, call, clause=""):
    rows = con.execute(f"WITH c AS (FROM t) FROM {call} {clause}").df()
    return rows.astype({"is_outlier": "boolean", "outlier_reason": "string"})


def assert_same_rows(actual, expected, description):
    actual, expected = (rows.reset_index(drop=True) for rows in (actual, expected))
    assert_frame_equal(actual, expected, rtol=1e-7, check_dtype=False, obj=description)


def assert_reasons_quote_their_rows(rows):
    flagged = rows[rows.is_outlier.fillna(False)]
    assert len(flagged) > 50
    for row in flagged.itertuples():
        column, value = re.match(r"(x\d) ([\d,.]+)", row.outlier_reason).groups()
        assert float(value.replace(",", "")) == getattr(row, column)


@pytest.mark.slow
@pytest.mark.parametrize("group_by", [None, "segment"])
@pytest.mark.parametrize("function", ["outliers", "boxplot", "mahalanobis", "outlier_apply"])
def test_sources_clauses_and_switches_agree(con, sources, monkeypatch, function, group_by):
    options = f"columns := {FEATURE_COLUMNS}" + (f", group_by := '{group_by}'" if group_by else "")
    if function == "outlier_apply":
        con.execute(f"CREATE TABLE models AS FROM outlier_fit('t', method := 'mlrsb', {options})")
        con.execute("CREATE VIEW models_without_preview AS FROM models")
    arguments = [options]
    if function == "outlier_apply":
        arguments = ["'models'", "'models_without_preview'"]
    expected = fetch_rows(con, f"{function}('t', {arguments[0]})")
    assert_reasons_quote_their_rows(expected)

    # Each source runs twice: with a random set of switches, and with the others.
    rng = np.random.default_rng(len(function) + bool(group_by))
    for kind, source in sources.items():
        is_on = rng.random(len(SWITCHES)) < 0.5
        for switches in (np.compress(is_on, SWITCHES), np.compress(~is_on, SWITCHES)):
            clause = str(rng.choice(list(CLAUSES)))
            if kind == "partitioned parquet":
                clause = "WHERE part = 2"  # it prunes files
            call = f"{function}('{source}', {rng.choice(arguments)})"
            with set_switches(con, monkeypatch, switches):
                actual = fetch_rows(con, call, clause)
            assert_same_rows(actual, CLAUSES[clause](expected), f"{call} {clause} {switches}")


def set_switches(con, monkeypatch, switches):
    stack = ExitStack()
    patches = stack.enter_context(monkeypatch.context())
    if "out of core" in switches:
        patches.setattr(groups, "get_max_in_memory_rows", lambda _: ROW_COUNT // 2)
    if "compiled" in switches:
        stack.enter_context(use_interpreter(monkeypatch))
    if "no program cache" in switches:
        patches.setattr(scoring_udfs, "MAX_CACHED_REQUESTS", 0)
    con.execute(f"SET threads = {4 if 'threads' in switches else 1}")
    clear_plans()
    return stack


@pytest.mark.parametrize("min_rows", [0, ROW_COUNT + 1], ids=["in place", "by query"])
@pytest.mark.parametrize("function", ["outliers", "boxplot"])
def test_frame_agrees_with_table(con, frame, sources, monkeypatch, function, min_rows):
    monkeypatch.setattr(in_memory, "MIN_ROW_COUNT", min_rows)
    expected = fetch_rows(con, f"{function}('t', columns := {FEATURE_COLUMNS})")

    result = duckoutlier.detect(
        frame, METHODS[function].public_name, columns=FEATURE_COLUMNS, con=con
    )

    for relation, clause in ((result, ""), (result.filter("part = 2"), "WHERE part = 2")):
        actual = relation.df().astype(expected.dtypes)
        assert_same_rows(actual, CLAUSES[clause](expected), clause)


@pytest.mark.parametrize("kind", ["cte", "partitioned parquet"])
def test_cells_and_repairs_agree_with_flags_under_a_filter(con, sources, kind):
    arguments = f"'{sources[kind]}', columns := {FEATURE_COLUMNS}"
    flags = fetch_rows(con, f"outliers({arguments})").query("part == 2")
    flagged = flags[flags.is_outlier.fillna(False)]
    cells, repairs = (
        con.execute(f"WITH c AS (FROM t) FROM {view}({arguments}) WHERE part = 2").df()
        for view in ("outlier_cells", "outlier_repair")
    )

    assert (cells.outlier_row == cells.row_id + 1).all()
    reasons = cells.groupby("row_id").outlier_reason.agg("; ".join)
    assert reasons.to_dict() == flagged.set_index("row_id").outlier_reason.to_dict()
    assert repairs.row_id.tolist() == flags.row_id.tolist()
    repaired = repairs.set_index("row_id")
    assert all(
        np.isnan(repaired.at[cell.row_id, cell.outlier_column]) for cell in cells.itertuples()
    )
