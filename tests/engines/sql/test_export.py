"""Queries from `to_sql`, run on DuckDB without the package and on a PostgreSQL server."""

import io
import os
import re
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sqlglot
from numpy.testing import assert_allclose
from pyarrow import parquet

import duckoutlier
from duckoutlier.engines.sql import constants
from tests.conftest import skip_unavailable
from tests.engines.sql.test_export_dialects import find_undocumented_words
from tests.helpers import (
    FACTOR_OPTIONS,
    STORABLE_METHODS,
    create_edge_case_orders,
    create_housing_table,
    make_correlated_rows,
    make_factor_frame,
    store_models,
    store_table,
)

QUOTED_TABLE_NAME = '"odd ""rows"""'
RENAMED_COLUMNS = {"x0": 'Unit "qty"', "x1": "it's \\ 100%", "x3": "select", "x4": "größe"}


@pytest.fixture(scope="module")
def postgres():
    """A function that runs a script on a temporary PostgreSQL server and returns its CSV output."""
    initdb_paths = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [
        shutil.which("initdb")
    ]
    if not initdb_paths[-1]:
        skip_unavailable("a PostgreSQL server (initdb)")
    bin_directory = Path(initdb_paths[-1]).resolve().parent
    user = "postgres" if os.geteuid() == 0 else None  # The server refuses to run as root.
    with socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        port = port_socket.getsockname()[1]
    with tempfile.TemporaryDirectory() as server_directory:
        if user:
            shutil.chown(server_directory, user)

        def run_server_program(program, *arguments):
            command = [bin_directory / program, "-D", f"{server_directory}/data", *arguments]
            subprocess.run(
                command, user=user, cwd=server_directory, check=True, stdout=subprocess.DEVNULL
            )

        def run_script(script):
            client_command = [bin_directory / "psql", "-X", "-q", "--csv", "-v", "ON_ERROR_STOP=1"]
            connection_string = (
                f"host=127.0.0.1 port={port} user=test dbname=postgres client_encoding=UTF8"
            )
            process = subprocess.run(
                [*client_command, connection_string],
                input=script,
                capture_output=True,
                encoding="utf-8",
            )
            assert process.returncode == 0, process.stderr[:500]
            return process.stdout

        run_server_program(
            "initdb", "--no-sync", "-A", "trust", "-U", "test", "-E", "UTF8", "--locale=C"
        )
        run_server_program(
            "pg_ctl",
            "-w",
            "-l",
            "log",
            "-o",
            f"-h 127.0.0.1 -p {port} -k {server_directory}",
            "start",
        )
        yield run_script
        run_server_program("pg_ctl", "-m", "immediate", "stop")


@pytest.fixture(params=[None, "key"])
def expected(request, con, method):
    """The result of `outlier_apply`. Also creates its source table and the table of models, m."""
    create_edge_case_orders(con)
    for old_name, new_name in RENAMED_COLUMNS.items():
        con.execute(
            f"ALTER TABLE t RENAME {old_name} TO {sqlglot.exp.to_identifier(new_name, True).sql()}"
        )
    store_models(con, method, group_by=request.param)
    con.execute(f"""
        CREATE TABLE {QUOTED_TABLE_NAME} AS SELECT rowid AS id, * REPLACE (
            if(rowid = 9, 'unseen', key) AS key,
            if(rowid = 10, 0.5, x7) AS x7,
            x2::DECIMAL(18, 2) AS x2
        ) FROM t
    """)
    return (
        con.execute("FROM outlier_apply(?, 'm')", [QUOTED_TABLE_NAME])
        .df()
        .drop(columns="outlier_reason")
    )


def assert_same_scores(result, expected):
    result = result.sort_values("id")
    assert list(result.columns) == list(expected.columns)
    assert (
        result.is_outlier.astype("boolean").tolist()
        == expected.is_outlier.astype("boolean").tolist()
    )
    for column in ("outlier_score", "outlier_cutoff"):
        assert_allclose(result[column], expected[column], rtol=1e-7, atol=1e-9)


@pytest.mark.newest_only
@pytest.mark.slow
@pytest.mark.parametrize("method", STORABLE_METHODS)
def test_export_matches_outlier_apply_on_unregistered_duckdb(con, expected):
    rows = con.sql(f"FROM {QUOTED_TABLE_NAME}").to_arrow_table()
    with duckdb.connect() as unregistered_con:
        unregistered_con.register("new_rows", rows)
        assert_same_scores(
            unregistered_con.sql(duckoutlier.to_sql(con, "m", "new_rows")).df(), expected
        )


@pytest.mark.slow
@pytest.mark.parametrize("method", STORABLE_METHODS)
def test_export_matches_outlier_apply_on_postgresql(con, expected, postgres, tmp_path):
    (definition,) = con.execute(
        "SELECT sql FROM duckdb_tables() WHERE table_name LIKE 'odd%'"
    ).fetchall()[0]
    con.execute(f"COPY {QUOTED_TABLE_NAME} TO '{tmp_path}/rows.csv' (HEADER false)")
    csv_text = (tmp_path / "rows.csv").read_text()
    output = postgres(
        f"BEGIN; {definition.replace('DOUBLE', 'DOUBLE PRECISION')}\n"
        f"COPY {QUOTED_TABLE_NAME} FROM STDIN (FORMAT csv);\n{csv_text}\\.\n"
        f"{duckoutlier.to_sql(con, 'm', QUOTED_TABLE_NAME, dialect='postgres')}; ROLLBACK;"
    )
    assert_same_scores(
        pd.read_csv(io.StringIO(output), true_values=["t"], false_values=["f"]), expected
    )


@pytest.mark.parametrize("method", ["outliers", "mlrsb", "mcd"])
@pytest.mark.parametrize("dialect", ["spark", "snowflake", "bigquery"])
@pytest.mark.slow
def test_other_dialects_parse_and_use_known_functions(con, expected, dialect):
    query = duckoutlier.to_sql(con, "m", "shop.orders", dialect)
    tree = sqlglot.parse_one(query, read=dialect)
    assert [name.lower() for name in tree.named_selects[1:]] == list(expected.columns[-3:])
    assert not find_undocumented_words(query, dialect)


def test_unknown_dialect_raises_with_a_suggestion(con):
    with pytest.raises(ValueError, match='Did you mean "snowflake"'):
        duckoutlier.to_sql(con, "m", "t", dialect="snowflak")


def fetch_postgresql_flags(con, postgres, key_type, rows):
    """Return the flags that the export of the models m gives to `rows`, a list of (key, x0)."""
    values = ", ".join(f"({i}, '{key}', '{x}')" for i, (key, x) in enumerate(rows))
    output = postgres(f"""
        BEGIN; CREATE TYPE size AS ENUM ('s', 'm');
        CREATE TABLE t (id INT, key {key_type}, x0 FLOAT8, x1 FLOAT8 DEFAULT 0);
        INSERT INTO t VALUES {values};
        SELECT is_outlier FROM ({duckoutlier.to_sql(con, "m", "t", "postgres")}) AS q ORDER BY id;
        ROLLBACK;
    """)
    return [{"t": True, "f": False}.get(flag) for flag in output.splitlines()[1:]]


def fit_with_keys(con, method, key_type, keys, unit=1.0):
    x = make_correlated_rows(200, 2, outlier_count=0) * unit
    store_table(con, x + np.resize([[0, 0], [100 * unit, 0]], x.shape), text=np.resize(keys, 200))
    con.execute(f"CREATE OR REPLACE TABLE t AS SELECT x0, x1, text::{key_type} AS key FROM t")
    store_models(con, method, group_by="key")


@pytest.mark.parametrize(
    ("duckdb_type", "postgresql_type", "keys"),
    [
        ("UTINYINT", "SMALLINT", ["1", "255"]),
        ("UBIGINT", "NUMERIC", ["1", str(2**64 - 1)]),
        ("HUGEINT", "NUMERIC", [str(10**30), str(10**30 + 1)]),
        ("TIMESTAMP_NS", "TIMESTAMP", ["2026-01-01 10:00:00.000001", "2026-01-01 10:00:00"]),
        ("FLOAT", "REAL", ["0.1", "0.2"]),
        ("FLOAT", "FLOAT8", ["0.1", "0.2"]),
        ("INTERVAL", "INTERVAL", ["1 month 2 days", "00:00:03"]),
        ("ENUM('s', 'm')", "size", ["s", "m"]),
        ("VARCHAR", "CHAR(3)", ["a  ", "abc"]),
        ("VARCHAR", "CHAR(3)", ["a", "abc"]),
        ("VARCHAR", "TEXT", ["a ", "a"]),
    ],
)
def test_group_keys_match_on_postgresql(con, postgres, duckdb_type, postgresql_type, keys):
    fit_with_keys(con, "mahalanobis", duckdb_type, keys)
    rows = [(key, x) for key in keys for x in (0, 100)]
    assert fetch_postgresql_flags(con, postgres, postgresql_type, rows) == [
        False,
        True,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("key_type", "keys", "cause"),
    [
        ("BLOB", ["a", "b"], "the type BLOB"),
        ("INTEGER[]", ["[1]", "[2]"], r"the type INTEGER\[\]"),
        ("HUGEINT", ["1", str(10**38)], "numbers of over 38 digits"),
        ("TIMESTAMP_NS", ["2026-01-01 10:00:00.000000001", "2026-01-01"], "nanoseconds"),
    ],
)
def test_duckdb_only_key_types_are_rejected_for_postgresql(con, key_type, keys, cause):
    fit_with_keys(con, "boxplot", key_type, keys)
    assert con.sql(duckoutlier.to_sql(con, "m", "t")).df().is_outlier.notna().all()
    with pytest.raises(
        ValueError, match=f'"key" has {cause}, which cannot be written for postgres'
    ):
        duckoutlier.to_sql(con, "m", "t", "postgres")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["outliers", "mlrsb", "boxplot", "mcd", "leverage"])
@pytest.mark.parametrize("unit", [1, 1e-170])
def test_extreme_values_get_the_same_flags_on_postgresql(con, postgres, method, unit):
    fit_with_keys(con, method, "VARCHAR", ["a", "b"], unit)
    values = [0, 1e200, 5e-324, -1.7e308, 1e-200, 1e29, "Infinity", "NaN"]
    store_table(con, np.array([[float(x), 0] for x in values]), key=["a"] * len(values))
    expected = [
        flag for (flag,) in con.sql("SELECT is_outlier FROM outlier_apply('t', 'm')").fetchall()
    ]
    expected_nan_flag = False if method in ("outliers", "boxplot") else None
    assert expected == [False, True, False, True, False, True, True, expected_nan_flag]
    assert fetch_postgresql_flags(con, postgres, "TEXT", [("a", x) for x in values]) == expected


def test_parameter_count_may_exceed_the_postgresql_column_limit(con, postgres, monkeypatch):
    monkeypatch.setattr(constants, "MAX_PARAMETER_COLUMNS", 1)
    fit_with_keys(con, "mcd", "VARCHAR", ["a", "b"])
    assert fetch_postgresql_flags(con, postgres, "TEXT", [("a", 0), ("b", 0)]) == [False, True]


def test_expression_size_does_not_trigger_postgresql_jit(con, postgres):
    """PostgreSQL compiles a plan whose estimated cost exceeds jit_above_cost."""
    costs = []
    for method in ("boxplot", "outliers"):
        store_table(con, make_correlated_rows(200, 3))
        store_models(con, method)
        plan = postgres(f"""
            CREATE TEMP TABLE t AS SELECT random() AS x0, random() AS x1, random() AS x2
            FROM generate_series(1, 10000);
            ANALYZE t; EXPLAIN {duckoutlier.to_sql(con, "m", "t", "postgres")}
        """)
        costs.append(float(re.search(r"cost=[\d.]+?\.\.([\d.]+)", plan)[1]))
    assert costs[1] == pytest.approx(costs[0], rel=0.1)
    assert costs[1] < 2000  # so 500,000 rows stay below the default threshold of 100,000


def test_nan_missing_from_parquet_statistics_is_unscored(con, tmp_path):
    store_table(con, make_correlated_rows(50, 1))
    store_models(con, "boxplot")
    parquet.write_table(pa.table({"x0": np.array([0, np.nan])}), tmp_path / "a.parquet")
    query = duckoutlier.to_sql(con, "m", str(tmp_path / "a.parquet"))
    assert con.sql(f"SELECT is_outlier FROM ({query})").fetchall() == [(False,), (None,)]


def test_duplicate_and_empty_models_are_rejected(con):
    store_table(con, make_correlated_rows(), key=np.ones(300))
    store_models(con, "boxplot", group_by="key")
    con.execute("CREATE VIEW twice AS FROM m UNION ALL FROM m; CREATE VIEW none AS FROM m LIMIT 0")
    for models, message in (("twice", "several models for one group"), ("none", "is empty")):
        with pytest.raises(ValueError, match=message):
            duckoutlier.to_sql(con, models, "t")


def test_exported_factors_match_outlier_apply(con, postgres):
    frame = make_factor_frame().assign(id=range(160))
    con.register("t", frame)
    store_models(con, "mm_residuals", **FACTOR_OPTIONS, group_by="g")
    frame.loc[2, "kind"], frame.loc[3, "code"] = "new", 7
    con.register("t", frame)
    expected = con.sql("FROM outlier_apply('t', 'm')").df().drop(columns="outlier_reason")
    assert np.flatnonzero(expected.outlier_score.isna()).tolist() == [2, 3]
    assert_same_scores(con.sql(duckoutlier.to_sql(con, "m", "t")).df(), expected)
    output = postgres(
        "BEGIN; CREATE TABLE t (g TEXT, x FLOAT, kind TEXT, late BOOL, code INT, y FLOAT, id INT);"
        f"\nCOPY t FROM STDIN (FORMAT csv, HEADER, NULL '?');\n{frame.to_csv(index=False)}\\.\n"
        f"{duckoutlier.to_sql(con, 'm', 't', dialect='postgres')}; ROLLBACK;"
    )
    assert_same_scores(
        pd.read_csv(io.StringIO(output), true_values=["t"], false_values=["f"]), expected
    )


@pytest.mark.parametrize("method", ["outliers", "residual_mad"])
def test_digests_match_on_postgresql(con, postgres, method):
    """The group keys, the texts and the numeric identifiers are all matched by digest."""
    rng = np.random.default_rng(0)
    person, ward = rng.integers(8, size=(2, 600))
    frame = pd.DataFrame(
        {
            "id": range(600),
            "g": np.where(ward < 4, "größe@example.org", "it's@example.org"),
            "email": [f"é{index % 3}@example.org" for index in ward],
            "phone": 5_550_100_123 + 7919 * person,
            "y": 9 * (ward % 3) + 5 * rng.normal(size=8)[person] + rng.normal(size=600),
        }
    )
    con.register("t", frame)
    options = {"response": "y", "columns": ["email"], "categorical": "phone"}
    store_models(con, method, group_by="g", **({} if method == "outliers" else options))
    frame.loc[0, "y"] = 1e40  # scored in NUMERIC
    con.register("t", frame)
    expected = con.sql("FROM outlier_apply('t', 'm')").df().drop(columns="outlier_reason")
    query = duckoutlier.to_sql(con, "m", "t", dialect="postgres")
    assert "example.org" not in query
    assert expected.outlier_score.notna().all()
    output = postgres(
        "BEGIN; CREATE TABLE t (id INT, g TEXT, email TEXT, phone BIGINT, y FLOAT);"
        f"\nCOPY t FROM STDIN (FORMAT csv, HEADER);\n{frame.to_csv(index=False)}\\.\n"
        f"{query}; ROLLBACK;"
    )
    assert_same_scores(
        pd.read_csv(io.StringIO(output), true_values=["t"], false_values=["f"]), expected
    )


@pytest.mark.slow
def test_exported_categories_dates_and_nulls_match_outlier_apply(con, postgres):
    create_housing_table(con)
    store_models(con, "outliers")
    expected = con.sql("FROM outlier_apply('t', 'm')").df()
    assert expected.is_outlier[6:9].all()
    exported = con.sql(duckoutlier.to_sql(con, "m", "t")).df().sort_values("id")
    assert_allclose(exported.outlier_score, expected.outlier_score, rtol=1e-8)
    numeric_columns = ", ".join(f"{name} float8" for name in expected.columns[4:9])
    output = postgres(f"""
        CREATE TEMP TABLE t (id int, city text, day date, late boolean, {numeric_columns});
        COPY t FROM STDIN CSV;\n{expected.iloc[:200, :9].to_csv(header=False, index=False)}\\.
        SELECT * FROM ({duckoutlier.to_sql(con, "m", "t", "postgres")}) AS q ORDER BY id
    """)
    scores = pd.read_csv(io.StringIO(output)).outlier_score
    assert_allclose(scores, expected.outlier_score[:200], rtol=1e-8)
