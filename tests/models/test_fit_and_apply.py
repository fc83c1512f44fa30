"""Storing models with `outlier_fit`, and scoring rows with `outlier_apply`."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import duckoutlier
from duckoutlier.methods import METHODS
from tests.helpers import (
    STORABLE_METHODS,
    call_function,
    compute_squared_distances,
    create_edge_case_orders,
    get_response_options,
    make_correlated_rows,
    make_method_fixture,
    store_models,
    store_table,
)
from tests.reference import load_results
from tests.released_models import RELEASED_MODELS_DIRECTORY

pytestmark = pytest.mark.tables_only

RELEASED_MODELS = [
    (path, method)
    for path in sorted(RELEASED_MODELS_DIRECTORY.glob("format_*.parquet"))
    for method in sorted(set(pq.read_table(path, columns=["function"])["function"].to_pylist()))
]


def apply_models(con, source="t", models="m"):
    return con.execute("FROM outlier_apply(?, ?)", [source, models]).df()


storable_method = make_method_fixture(STORABLE_METHODS)


@pytest.mark.newest_only
@pytest.mark.slow
@pytest.mark.parametrize("group_by", [None, "key"])
def test_model_reproduces_the_detector_on_its_training_rows(con, storable_method, group_by):
    create_edge_case_orders(con)
    store_models(con, storable_method, group_by=group_by)
    detected = call_function(
        con, storable_method, group_by=group_by, **get_response_options(storable_method)
    )
    pd.testing.assert_frame_equal(apply_models(con), detected, rtol=1e-9, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("group_by", [None, "key"])
@pytest.mark.parametrize(
    ("committed_method", "method", "options"),
    [
        ("mlrsb", "outliers", {}),
        ("mlrsb", "boxplot", {}),
        ("mahalanobis", "mahalanobis", {"exclude": "x1"}),
    ],
)
@pytest.mark.parametrize("source", ["t", "v"])
def test_uncommitted_models_take_precedence_over_committed_ones(
    con, source, committed_method, method, options, group_by
):
    categories = np.array(["tea", "coffee"] * 149 + ["cofee", "tea"])
    store_table(con, make_correlated_rows(), key=np.arange(300) // 150 * 1.0 > 0, kind=categories)
    # A view's row count is unknown, so it is planned like a large table.
    con.execute("CREATE VIEW v AS FROM t")
    store_models(con, committed_method, group_by=group_by)
    con.execute("BEGIN")
    try:
        store_models(con, method, group_by=group_by, **options)
        applied = apply_models(con, source)
    finally:
        con.execute("ROLLBACK")
    detected = call_function(con, method, group_by=group_by, **options)
    pd.testing.assert_frame_equal(applied, detected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("relation_kind", ["TABLE", "TEMP TABLE", "VIEW"])
def test_scoring_is_inlined_in_sql_only_for_models_in_a_persistent_table(con, relation_kind):
    store_table(con, make_correlated_rows())
    con.execute("CREATE VIEW v AS FROM t")
    con.execute(f"CREATE {relation_kind} kept AS FROM outlier_fit('t', method := 'mahalanobis')")
    sql = duckoutlier.explain(con, "FROM outlier_apply('v', 'kept')")
    applied = apply_models(con, "v", "kept")
    con.execute(f"DROP {relation_kind.split()[-1]} kept")
    assert ("sqrt(" in sql) == (relation_kind == "TABLE")
    assert_allclose(applied.outlier_score**2, compute_squared_distances(make_correlated_rows()))


def test_model_preview_does_not_deadlock_with_a_checkpoint(tmp_path):
    with duckoutlier.connect(tmp_path / "shop.duckdb") as con, ThreadPoolExecutor() as pool:
        store_table(con, make_correlated_rows())
        store_models(con, "mahalanobis")
        con.execute("BEGIN; UPDATE t SET x0 = 0 WHERE rowid = 9")
        cursor = con.cursor()
        checkpoint = pool.submit(cursor.execute, "FORCE CHECKPOINT")
        timeout_timer = threading.Timer(20, cursor.interrupt)
        timeout_timer.start()
        time.sleep(0.2)
        assert len(apply_models(con)) == 300
        con.execute("COMMIT")
        timeout_timer.cancel()
        assert checkpoint.exception() is None


def test_every_method_has_a_released_model_in_every_format():
    for format_number in "123":
        recorded_methods = {
            method for path, method in RELEASED_MODELS if path.stem.split("_")[1] == format_number
        }
        assert recorded_methods == set(STORABLE_METHODS)


@pytest.mark.parametrize(
    ("path", "method"), RELEASED_MODELS, ids=lambda part: getattr(part, "stem", part)
)
def test_released_models_reproduce_their_recorded_scores(con, path, method):
    con.execute("CREATE TABLE kept AS FROM read_parquet(?) WHERE function = ?", [str(path), method])
    con.execute("CREATE VIEW m AS SELECT * EXCLUDE (function, scored) FROM kept")
    con.execute("CREATE VIEW t AS SELECT key, unnest(scored, max_depth := 2) FROM kept")
    result = con.sql("FROM outlier_apply('t', 'm', prefix := 'now_')").df()
    assert result.is_outlier.any()
    assert result.now_is_outlier.equals(result.is_outlier)
    assert_allclose(result.now_outlier_score, result.outlier_score, rtol=1e-9, atol=1e-9)


def test_persisted_model_scores_new_rows_against_the_training_rows(con, tmp_path):
    training_rows, new_rows = make_correlated_rows(), make_correlated_rows(seed=1) * 2
    store_table(con, training_rows)
    con.execute(f"COPY (FROM outlier_fit('t', method := 'Mahalanobis')) TO '{tmp_path}/m.parquet'")
    with duckoutlier.connect(tmp_path / "shop.duckdb") as writer:
        writer.execute(f"CREATE TABLE m AS SELECT *, 'today' AS fitted FROM '{tmp_path}/m.parquet'")
    with duckoutlier.connect(tmp_path / "shop.duckdb") as reader:
        store_table(reader, new_rows, "incoming_rows")
        reader.execute(
            "CREATE VIEW t AS SELECT 7 AS extra, x3 AS X3, x2, x1, x0 FROM incoming_rows"
        )
        expected = compute_squared_distances(
            np.vstack([training_rows, new_rows]), slice(len(training_rows))
        )[len(training_rows) :]
        for models in ("m", f"{tmp_path}/m.parquet"):
            assert_allclose(apply_models(reader, models=models).outlier_score ** 2, expected)


@pytest.mark.parametrize(
    ("name", "row_count", "inlier_count", "response_column"),
    [
        ("wood", 20, 19, "x1"),
        pytest.param("hcvdat0", 589, 431, "ALT", marks=pytest.mark.shared_data),
    ],
)
def test_model_summary_matches_r(
    con, get_reference_path, name, row_count, inlier_count, response_column
):
    path, expected = get_reference_path(name), load_results(name)
    reference = expected["all"]
    (row,) = call_function(con, "outlier_fit", path, method="mlrsb").to_dict("records")
    assert list(row) == ["method", "columns", "n_rows", "cutoff", "model"]
    assert (row["method"], list(row["columns"])) == ("mlrsb", reference["columns"])
    assert row["n_rows"] == row_count
    model, expected_fit = json.loads(row["model"]), reference["mlrsb"]
    assert model["format"] == 3
    assert (model["inliers"], model["response"]) == (inlier_count, response_column)
    assert_allclose(
        [row["cutoff"], model["r_squared"]], [expected_fit["cutoff"], expected_fit["r2"]]
    )
    assert_allclose([model["intercept"], *model["coefficients"].values()], expected_fit["coef"])
    assert_allclose(
        list(model["fences"].values()),
        np.array([expected_fit["lower_fence"], expected_fit["upper_fence"]]).T,
    )
    mcd_model = json.loads(
        call_function(con, "outlier_fit", get_reference_path("wood"), method="mcd").model[0]
    )
    assert_allclose(mcd_model["covariance"], load_results("wood")["all"]["mcd"]["cov"], rtol=1e-6)


def test_default_method_is_auto(con):
    store_table(con, make_correlated_rows())
    assert call_function(con, "outlier_fit", fdr=0.05).method.tolist() == ["auto"]


def test_unseen_group_has_no_score(con):
    store_table(con, make_correlated_rows(), model=["a"] * 300)
    with pytest.raises(duckdb.Error, match="prefix"):
        store_models(con, "mlrsb", group_by="model")
    store_models(con, "mlrsb", group_by="model", prefix="fit_")
    con.execute("UPDATE t SET model = 'b' WHERE rowid = 0")
    result = apply_models(con)
    assert result.is_outlier.isna().tolist() == [True] + [False] * 299
    assert result.outlier_reason[0] == "there is no model for this row's group"


@pytest.mark.parametrize("method", sorted(set(METHODS) - set(STORABLE_METHODS)))
def test_outlier_fit_rejects_methods_that_cannot_score_new_rows(con, method):
    store_table(con, make_correlated_rows())
    with pytest.raises(duckdb.Error, match=f"{method} cannot score new rows: it measures"):
        store_models(con, method)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "mdc"}, 'Did you mean "mcd"'),
        ({"method": "mcd", "whisker": 2}, 'no option "whisker"'),
    ],
)
def test_outlier_fit_rejects_invalid_options(con, options, message):
    store_table(con, make_correlated_rows())
    with pytest.raises(duckdb.Error, match=message):
        call_function(con, "outlier_fit", **options)


def make_patch_sql(patch):
    return f"UPDATE m SET model = json_merge_patch(model, '{json.dumps(patch)}')"


@pytest.mark.parametrize(
    ("change_sql", "message"),
    [
        ("ALTER TABLE t RENAME x2 TO x22", 'needs a column "x2".*Did you mean "x22"'),
        ("ALTER TABLE t ALTER x2 TYPE BOOLEAN", 'numbers in column "x2", which is BOOLEAN'),
        ("ALTER TABLE t DROP key", 'group_by: the source has no column "key"'),
        ("ALTER TABLE m DROP key", "fitted with group_by"),
        ("ALTER TABLE m DROP model", "not a table of models"),
        ("ALTER TABLE m ALTER model TYPE VARCHAR USING left(model, 200)", "damaged"),
        ("UPDATE m SET model = NULL", "damaged"),
        ("UPDATE m SET model = '[]'", "damaged"),
        (make_patch_sql({"parameters": {"numbers": None}}), "damaged .it was edited"),
        (make_patch_sql({"parameters": {"numbers": "AAAAAAAA8D8="}}), "damaged .it was edited"),
        (make_patch_sql({"parameters": {"layout": "{}"}}), "damaged .it was edited"),
        (make_patch_sql({"parameters": {"texts": ["a"]}}), "damaged .it was edited"),
        (make_patch_sql({"parameters": {"layout": 5}}), "damaged"),
        (make_patch_sql({"columns": ["x1", "x0", "x2", "x3"]}), "damaged .it was edited"),
        (make_patch_sql({"columns": []}), "damaged .its columns are none"),
        (make_patch_sql({"columns": ["x0", "X0", "x2", "x3"]}), "damaged .* the same one twice"),
        (make_patch_sql({"columns": [1, 2, 3, 4]}), "damaged .its columns must be text"),
        (make_patch_sql({"problem": 5}), "damaged .its problem must be text"),
        (make_patch_sql({"checksum": None}), "damaged .it lacks 'checksum'"),
        (make_patch_sql({"format": 0}), "damaged"),
        (make_patch_sql({"format": 99}), "newer release"),
        ("ALTER TABLE t ALTER key TYPE VARCHAR", '"key" is DOUBLE in the models but VARCHAR'),
        ("ALTER TABLE t ALTER key TYPE FLOAT", '"key" is DOUBLE in the models but FLOAT'),
        ("INSERT INTO m SELECT 2, * FROM outlier_fit('t', exclude := 'key')", "models differ"),
        ("INSERT INTO m FROM m", "several models for one group"),
        ("DELETE FROM m", "empty"),
    ],
)
def test_incompatible_source_or_corrupt_model_raises(con, change_sql, message):
    store_table(con, make_correlated_rows(), key=np.ones(300))
    store_models(con, "mlrsb", group_by="key")
    con.execute(change_sql)
    with pytest.raises(duckdb.Error, match=message) as error:
        apply_models(con)
    assert "Python" not in str(error.value)


def test_model_tolerates_json_reformatting_and_a_wider_key_type(con):
    store_table(con, make_correlated_rows(), key=np.arange(300) % 2)
    store_models(con, "mcd", group_by="key")
    expected = apply_models(con).outlier_score
    for key, model in con.sql("SELECT key, model FROM m").fetchall():
        reformatted = json.dumps(json.loads(model), sort_keys=True, indent=1).replace(".0,", ",")
        con.execute("UPDATE m SET model = ? WHERE key = ?", [reformatted, key])
    con.execute("ALTER TABLE t ALTER key TYPE DECIMAL(4, 1)")
    assert apply_models(con).outlier_score.equals(expected)


def test_models_of_different_fits_are_detected_across_batches(con):
    store_table(con, make_correlated_rows(4 * 2049, 2), key=np.arange(4 * 2049) // 4)
    con.execute("""
        CREATE TABLE m AS FROM outlier_fit('t', method := 'boxplot', group_by := 'key') LIMIT 2048;
        INSERT INTO m FROM outlier_fit('t', method := 'boxplot', group_by := 'key', exclude := 'x0')
        OFFSET 2048
    """)
    with pytest.raises(duckdb.Error, match="models differ"):
        apply_models(con)


def test_outlier_methods_lists_every_function(con):
    methods = con.sql("FROM outlier_methods()").df().set_index("function")
    assert list(methods.index) == [
        *METHODS,
        "outlier_cells",
        "outlier_repair",
        "outlier_summary",
        "outlier_columns",
        "regression_coefficients",
        "series_outliers",
        "period_outliers",
        "series_incidents",
        "period_incidents",
    ]
    assert {"name": "whisker", "default": "1.5"}.items() <= methods.options["mlrsb"][-1].items()
    assert list(methods.index[methods.storable]) == STORABLE_METHODS


def test_overflowing_score_is_infinite_unless_a_cell_is_missing(con):
    store_table(con, make_correlated_rows(column_count=3) * 1e-5)
    store_models(con, "mahalanobis")
    store_table(con, [[1.7e308, 1.7e308, 1.7e308], [np.inf, 0, 0]])
    con.execute("INSERT INTO t VALUES ('inf', NULL, 0)")
    for query in ("FROM outlier_apply('t', 'm')", duckoutlier.to_sql(con, "m", "t")):
        assert_allclose(con.sql(query).df().outlier_score, [np.inf, np.inf, np.nan])


def test_a_seed_of_more_than_64_bits_is_stored(con):
    store_table(con, make_correlated_rows(40, 2))
    con.execute(f"CREATE TABLE m AS FROM outlier_fit('t', method := 'mcd', seed := {2**70})")
    ((model,),) = con.sql("SELECT model FROM m").fetchall()
    assert json.loads(model)["options"]["seed"] == 2**70
    assert con.sql("FROM outlier_apply('t', 'm')").df().is_outlier[:5].all()
