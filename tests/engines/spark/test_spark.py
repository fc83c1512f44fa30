"""The Spark engine, compared with DuckDB, on a local cluster with two executor processes."""

import datetime
import decimal
import importlib.util
import os
import shutil
import sys
import time

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import duckoutlier
from duckoutlier.engines.sql import groups
from duckoutlier.errors import InputError
from duckoutlier.methods import METHODS
from tests.conftest import skip_unavailable
from tests.helpers import (
    FACTOR_OPTIONS,
    SAMPLED_REGRESSIONS,
    call_function,
    compute_reference_boxplot,
    create_edge_case_orders,
    create_housing_table,
    get_response_options,
    make_correlated_rows,
    make_factor_frame,
    store_models,
    store_table,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("spark"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]
# CI's run on the lowest versions has time for one method on large and small groups.
LOWEST_VERSION_METHOD = "boxplot"


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    if not shutil.which("java") or not importlib.util.find_spec("pyspark"):
        skip_unavailable("Java and PySpark")
    from pyspark.sql import SparkSession

    warehouse_directory = tmp_path_factory.mktemp("spark")
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    settings = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.warehouse.dir": str(warehouse_directory),
        # Short jobs end before the optimising compiler pays off.
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
        "spark.executor.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
    }
    with (
        SparkSession.builder.master("local-cluster[2,1,1024]")
        .config(map=settings)
        .getOrCreate() as session
    ):
        yield session


@pytest.fixture
def spark_api(spark, monkeypatch):
    """The module `duckoutlier.spark`, patched to use distributed passes at any row count."""
    monkeypatch.setattr("duckoutlier.engines.spark.fit.MAX_IN_MEMORY_CELL_COUNT", 0)
    return importlib.import_module("duckoutlier.spark")


@pytest.fixture
def to_spark(spark, con, tmp_path):
    """A function that copies a DuckDB table to a Spark DataFrame."""

    def copy_table(name="t"):
        path = str(tmp_path / f"{name}{time.monotonic_ns()}.parquet")
        con.execute(f"COPY {name} TO '{path}' (ROW_GROUP_SIZE 2048)")
        return spark.read.parquet(path)

    return copy_table


@pytest.fixture
def large_types(request, spark):
    """Set whether Spark exchanges strings and binaries as Arrow's large types."""
    setting = "spark.sql.execution.arrow.useLargeVarTypes"
    spark.conf.set(setting, request.param)
    yield
    spark.conf.unset(setting)


def to_pandas(df):
    return duckoutlier.connect().from_arrow(df.toArrow()).df()


def assert_frames_close(actual, expected):
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-6, atol=1e-9, check_dtype=False)


@pytest.mark.parametrize(
    "method",
    [
        pytest.param(name, marks=() if name == LOWEST_VERSION_METHOD else pytest.mark.newest_only)
        for name in METHODS
    ],
)
def test_large_and_small_groups_match_duckdb(con, spark_api, to_spark, monkeypatch, method):
    if method not in SAMPLED_REGRESSIONS:
        monkeypatch.setattr(groups, "get_max_in_memory_rows", lambda _: 298)
    create_edge_case_orders(con)
    options = {"group_by": "key", **get_response_options(method)}
    actual = to_pandas(spark_api.detect(to_spark(), method, **options))
    expected = call_function(con, method, **options)
    if method == "influence":
        actual_dfbetas = pd.json_normalize(actual.pop("dfbetas")).astype(float)
        expected_dfbetas = pd.json_normalize(expected.pop("dfbetas")).astype(float)
        assert_frames_close(actual_dfbetas, expected_dfbetas)
    assert_frames_close(actual, expected)


@pytest.mark.newest_only
@pytest.mark.parametrize(
    ("options", "large_types"), [({}, True), ({"group_by": "key"}, False)], indirect=["large_types"]
)
def test_rows_that_fit_in_one_task_need_no_distributed_pass(
    con, spark_api, to_spark, monkeypatch, options, large_types
):
    monkeypatch.undo()
    monkeypatch.delattr("duckoutlier.engines.spark.fit.run_pass")
    monkeypatch.setattr(groups, "get_max_in_memory_rows", lambda _: 298)
    create_edge_case_orders(con)
    actual = to_pandas(spark_api.detect(to_spark(), "mlrsb", **options))
    assert_frames_close(actual, call_function(con, "mlrsb", **options))


@pytest.mark.newest_only
@pytest.mark.parametrize("method", ["outliers", "mcd"])
def test_sampled_fits_match_duckdb(con, spark_api, to_spark, method):
    store_table(con, make_correlated_rows(60_000, 3, outlier_count=3000))
    flags = to_pandas(spark_api.detect(to_spark(), method).select("is_outlier")).is_outlier
    assert flags[:3000].all()
    assert flags.equals(call_function(con, method).is_outlier)


@pytest.mark.newest_only
@pytest.mark.parametrize(
    ("keys", "group_by", "max_held_cells"),
    [
        ("DATE '2020-01-01' + (rowid // 50)::INT AS day, rowid % 50 - 9 AS store_id", None, 0),
        ("'é' || rowid // 2 AS code, rowid % 2 = 0 AS is_even, 'a' AS region", None, 1 << 25),
        ("TIMESTAMP '2020-01-01' + to_milliseconds(rowid) AS at, rowid < 9 AS key", "key", 0),
    ],
    ids=["passes", "one task", "small groups"],
)
def test_sample_by_keys_matches_duckdb(
    con, spark_api, to_spark, monkeypatch, keys, group_by, max_held_cells
):
    monkeypatch.setattr("duckoutlier.engines.spark.fit.MAX_IN_MEMORY_CELL_COUNT", max_held_cells)
    store_table(con, make_correlated_rows(30_000, 2), "numbers")
    con.execute(f"CREATE TABLE t AS SELECT *, {keys} FROM numbers")
    options = {"raw": True, "group_by": group_by}  # so the scores depend on the sample alone

    scores = to_pandas(spark_api.detect(to_spark(), "mcd", **options).select("outlier_score"))

    assert_allclose(
        scores.outlier_score, call_function(con, "mcd", **options).outlier_score, rtol=1e-9
    )


def test_quartiles_are_exact_under_a_small_driver_collection_limit(
    con, spark_api, to_spark, monkeypatch
):
    fitting = importlib.import_module("duckoutlier.engines.spark.fit")
    monkeypatch.setattr(fitting, "MAX_COLLECTED_CELL_COUNT", 3000)
    result_sizes = []
    original_run_pass = fitting.run_pass

    def run_and_record_size(*arguments):
        result = original_run_pass(*arguments)
        result_sizes.append(result.get_total_buffer_size())
        return result

    monkeypatch.setattr(fitting, "run_pass", run_and_record_size)
    rng = np.random.default_rng(0)
    x = np.array(
        [
            rng.poisson(3, 40_000),
            np.sort(rng.lognormal(size=40_000)),
            rng.normal(size=40_000).round(2),
        ]
    ).T
    store_table(con, x)
    scores = to_pandas(
        spark_api.detect(to_spark(), "boxplot").select("outlier_score")
    ).outlier_score
    assert_allclose(scores, compute_reference_boxplot(x), rtol=1e-12, atol=1e-13)
    assert max(result_sizes) < 3 * 3000 * 8


@pytest.mark.newest_only
@pytest.mark.parametrize("method", ["mahalanobis", "mcd"])
def test_wide_table_matches_duckdb(con, spark_api, to_spark, method):
    store_table(con, make_correlated_rows(500, 40))
    assert_frames_close(to_pandas(spark_api.detect(to_spark(), method)), call_function(con, method))


@pytest.mark.parametrize(
    ("method", "large_types"), [("outliers", True), ("mlrsb", False)], indirect=["large_types"]
)
@pytest.mark.newest_only
def test_models_are_portable_between_engines(con, spark, spark_api, to_spark, method, large_types):
    create_edge_case_orders(con)
    store_models(con, method, group_by="key")
    con.register("theirs", spark_api.fit(to_spark(), method, group_by="key").toArrow())
    summary_query = "SELECT * EXCLUDE model FROM {} ORDER BY 1"
    assert_frames_close(
        con.sql(summary_query.format("theirs")).df(), con.sql(summary_query.format("m")).df()
    )

    con.execute("UPDATE t SET key = 'new' WHERE rowid = 9")
    expected, rows = con.sql("FROM outlier_apply('t', 'm')").df(), to_spark()
    assert_frames_close(con.sql("FROM outlier_apply('t', 'theirs')").df(), expected)
    assert_frames_close(to_pandas(spark_api.apply(rows, to_spark("m"))), expected)
    rows.createOrReplaceTempView("t")
    exported = spark.sql(duckoutlier.to_sql(con, "m", "t", dialect="spark"))
    assert_frames_close(to_pandas(exported), expected.drop(columns="outlier_reason"))


def test_column_names_types_and_caching_are_preserved(spark, spark_api):
    day = datetime.datetime(2024, 1, 2, 3, 4, 5, 6)
    rows = [(i, day, decimal.Decimal(900 if i == 7 else i % 5), i % 3, [i]) for i in range(40)]
    df = spark.createDataFrame(rows, "a long, b timestamp, c decimal(9,2), d byte, e array<int>")
    df = df.toDF("id", "${env:HOME}", "a.`b` {0}", "gid", "score").cache()
    result = spark_api.detect(df, "boxplot", group_by=("${env:HOME}",), prefix="x.")
    assert result.dtypes[:5] == df.dtypes
    result_rows = result.collect()
    assert [row[:5] for row in result_rows] == rows
    assert [row["x.outlier_reason"] for row in result_rows if row[5]] == [
        "a.`b` {0} 900 (expected about 2)"
    ]
    assert df.storageLevel.useMemory


def test_empty_input_is_accepted_and_invalid_options_raise(spark, spark_api):
    df = spark.createDataFrame([(1.0, "a"), (2.0, "b")], "price double, is_outlier string")
    assert spark_api.detect(df.limit(0), "mlrsb", prefix="p").collect() == []
    assert spark_api.fit(df.limit(0), "mlrsb").collect() == []
    for options, message in [
        ({"prefix": "p"}, "too few rows: 2 complete rows"),
        ({"columns": "prise"}, 'Did you mean "price"'),
        ({"wisker": 3}, 'Did you mean "whisker"'),
        ({"group_by": "is_outlier"}, "prefix"),
    ]:
        with pytest.raises(InputError, match=message):
            spark_api.detect(df, "mlrsb", **options)


@pytest.mark.newest_only
def test_factors_and_coefficients_match_duckdb(con, spark_api, to_spark, monkeypatch):
    monkeypatch.setattr(groups, "get_max_in_memory_rows", lambda _: 80)
    con.register("t", make_factor_frame(161))
    options = {"group_by": "g", "response": "y", "columns": ["x", "kind"], "categorical": "code"}
    actual_dfbetas = (
        spark_api.detect(to_spark(), "influence", **options).select("dfbetas.kind").collect()
    )
    expected_dfbetas = call_function(con, "influence", **options).dfbetas
    for (actual,), expected in zip(actual_dfbetas, expected_dfbetas, strict=True):
        assert actual == pytest.approx(expected["kind"], abs=1e-9)
    options = {"response": "y", "columns": "x", "group_by": "code"}
    assert_frames_close(
        to_pandas(spark_api.coefficients(to_spark(), method="mm", **options)),
        call_function(con, "regression_coefficients", method="mm", **options),
    )


@pytest.mark.parametrize("method", ["outliers", "residual_mad"])
@pytest.mark.newest_only
def test_exported_digests_match_outlier_apply(con, spark, to_spark, method):
    frame = make_factor_frame().assign(phone=lambda rows: rows.code + 5_550_100_000, id=range(160))
    con.register("t", frame.assign(g=frame.g + "@example.org"))
    options = {} if method == "outliers" else {**FACTOR_OPTIONS, "categorical": "phone"}
    store_models(con, method, group_by="g", **options)
    to_spark().createOrReplaceTempView("t")
    query = duckoutlier.to_sql(con, "m", "t", dialect="spark")
    assert "example.org" not in query
    expected = con.sql("FROM outlier_apply('t', 'm')").df().drop(columns="outlier_reason")
    assert_frames_close(to_pandas(spark.sql(query).orderBy("id")), expected)


@pytest.mark.newest_only
def test_numeric_text_columns_match_duckdb(con, spark_api, to_spark):
    con.execute("""
        CREATE TABLE t AS
        SELECT i AS id, i % 7 AS y,
            CASE i WHEN 3 THEN '1o5' WHEN 7 THEN '$9,000'
            ELSE '$' || (50 + i % 9) END AS x
        FROM range(100) AS ids(i)
    """)
    actual = to_pandas(spark_api.detect(to_spark()).orderBy("id"))
    assert actual.id[actual.is_outlier].tolist() == [3, 7]
    assert_frames_close(actual, call_function(con, "outliers"))
    assert_frames_close(
        to_pandas(spark_api.apply(to_spark(), spark_api.fit(to_spark())).orderBy("id")), actual
    )


@pytest.mark.newest_only
def test_categories_dates_and_nulls_match_duckdb(con, spark_api, to_spark):
    create_housing_table(con)
    actual = to_pandas(spark_api.detect(to_spark()).orderBy("id"))
    assert actual.is_outlier[6:9].all()
    assert_frames_close(actual, call_function(con, "outliers"))


@pytest.mark.newest_only
def test_cell_views_and_column_listing_match_duckdb(con, spark, spark_api, to_spark):
    con.execute("""
        SET TimeZone = 'UTC';
        CREATE TABLE t AS SELECT range AS id, ['north', 'south'][range % 2 + 1] AS store,
            if(range = 3, 'Total', 'shop ' || range) AS name,
            if(range = 20, 'gren', ['red', 'blue', 'green'][range % 3 + 1]) AS colour,
            if(range IN (3, 40), 90000, 10 + range * 7 % 41)::INTEGER AS "${qty}",
            if(range = 50, '1o5', printf('%.2f', 20 + range * 11 % 17 / 4)) AS price,
            if(range = 60, '112A', (100 + range % 19)::VARCHAR) AS house,
            TIMESTAMPTZ '2026-01-01 08:00:00' + to_days(if(range = 70, -36500, range % 29)) AS sold,
            TIME '09:00:00' + to_minutes(if(range = 80, 750, range * 7 % 31)) AS opens
        FROM range(600);
        CREATE TABLE fit AS FROM outlier_fit('t', roles := {'house': 'identifier'})
    """)
    spark.conf.set("spark.sql.timeType.enabled", "true")
    df = spark.createDataFrame(con.table("t").to_arrow_table())
    roles = {"house": "identifier"}
    for method, options in [
        ("cells", {"roles": roles, "prefix": "x_"}),
        ("repair", {"roles": roles, "group_by": "store", "fill": "expected"}),
        ("repair", {"models": "fit", "only": ["price", "colour"], "all_suspects": True}),
        ("columns", {"group_by": "store", "exclude": "name"}),
    ]:
        expected = duckoutlier.detect("t", method, con=con, **options)
        if "models" in options:
            options["models"] = to_spark("fit")
        actual = con.from_arrow(spark_api.detect(df, method, **options).toArrow())
        if "opens" in actual.columns:  # Spark exports a TIME in nanoseconds.
            actual = actual.select("* REPLACE (opens::TIME AS opens)")
        assert actual.types == expected.types
        # The engines write a timestamp's zone differently.
        actual, expected = (
            result.df().replace(r"\+00$", "", regex=True) for result in (actual, expected)
        )
        assert len(expected) >= 6
        assert_frames_close(actual, expected)

    con.execute("CREATE TABLE clock AS FROM outlier_fit('t', columns := 'opens')")
    df.createOrReplaceTempView("t")
    exported = spark.sql(duckoutlier.to_sql(con, "clock", "t", "spark"))
    assert [row.id for row in exported.collect() if row.is_outlier] == [80]
