"""`duckoutlier.detect` on frames, relations, paths and table names."""

import gc
import subprocess
import sys
import weakref

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from benchmarks.harness import get_required_options
from duckoutlier import detect
from duckoutlier.engines.duckdb import in_memory
from duckoutlier.errors import InputError
from duckoutlier.methods import METHODS
from tests.frontend_helpers import MISTYPED_ORDER_IDS, ORDERS_SQL
from tests.helpers import (
    call_function,
    compute_reference_mlrsb,
    get_flagged_indices,
    make_correlated_rows,
    store_table,
)

DATA = {"name": list("abcdef"), "it's": [3, 4, 5, 4, 3, 90]}


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_source",
    [
        pd.DataFrame,
        pl.DataFrame,
        pl.LazyFrame,
        pa.table,
        pa.record_batch,
        lambda data: pa.table(data).to_reader(),
        lambda data: duckdb.from_arrow(pa.table(data)),
        lambda data: duckdb.connect().from_arrow(pa.table(data)),
    ],
)
def test_frames_and_relations_are_accepted(make_source):
    result = detect(make_source(DATA), "boxplot", columns="it's")
    gc.collect()
    assert isinstance(result, duckdb.DuckDBPyRelation)
    assert result.filter("is_outlier").select("name").fetchall() == [("f",)]


def test_frame_is_freed_with_its_result():
    frame = pd.DataFrame(DATA)
    frame_reference = weakref.ref(frame)
    assert get_flagged_indices(detect(frame, "boxplot").df()) == [5]
    del frame
    gc.collect()
    assert frame_reference() is None


@pytest.mark.parametrize("setting", ["python_enable_replacements", "enable_external_access"])
def test_frame_is_accepted_with_replacement_scans_or_external_access_disabled(setting):
    con = duckdb.connect()
    con.execute(f"SET {setting} = false")
    assert get_flagged_indices(detect(pd.DataFrame(DATA), "boxplot", con=con).df()) == [5]


@pytest.mark.slow
@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table])
@pytest.mark.parametrize("min_row_count", [0, 10**9])
def test_large_frame_keeps_its_row_order(convert, min_row_count, monkeypatch):
    monkeypatch.setattr(in_memory, "MIN_ROW_COUNT", min_row_count)
    x = make_correlated_rows(400_000)
    actual = detect(convert({f"x{j}": column for j, column in enumerate(x.T)}), "mlrsb").df()
    assert np.array_equal(actual.x0, x[:, 0])
    assert np.allclose(actual.outlier_score, compute_reference_mlrsb(x)[0])


@pytest.mark.slow
def test_path_table_name_and_relation_give_the_same_flags(con, tmp_path):
    con.execute(ORDERS_SQL)
    path = tmp_path / "it's.csv"
    con.table("orders").write_csv(str(path))
    for result in (detect(path), detect("orders", con=con), detect(con.table("orders"))):
        assert result.filter("is_outlier").df().order_id.tolist() == MISTYPED_ORDER_IDS


def test_relation_is_evaluated_lazily_on_its_connection(con):
    store_table(con, make_correlated_rows())
    result = detect(con.table("t"), "boxplot")
    con.execute("DELETE FROM t WHERE rowid >= 100")
    assert len(result.df()) == 100


@pytest.mark.parametrize("method", METHODS)
def test_detect_equals_the_sql_function(con, method):
    store_table(con, make_correlated_rows(80), g=np.arange(80) % 2)
    options = {"group_by": "g", "prefix": "p_", **get_required_options(method, "x0")}
    actual = detect(con.table("t").df(), method.upper(), **options).df()
    pd.testing.assert_frame_equal(actual, call_function(con, method, **options))


@pytest.mark.parametrize("method", ["outliers", "boxplot", "mcd", "dffits", "influence"])
@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_frame_scored_in_numpy_equals_the_sql_function(con, monkeypatch, method, convert):
    monkeypatch.setattr(in_memory, "MIN_ROW_COUNT", 0)
    x = make_correlated_rows(200)
    x[[7, 8], 1] = np.nan, np.inf
    store_table(con, x, rank=pa.array([*range(199), None]), s=["a"] * 200)
    options = {"exclude": "s", "prefix": "p_", **get_required_options(method, "x0")}
    actual = detect(convert(con.table("t").df()), method, **options)
    gc.collect()
    pd.testing.assert_frame_equal(actual.df(), call_function(con, method, **options))
    assert detect(pd.DataFrame({"x": range(9)}), "boxplot").df().outlier_reason.isna().all()


def test_results_are_independent_and_can_be_chained():
    first = detect(pa.table(DATA), "boxplot")
    second = detect(pa.table({"v": [90, 3, 4, 5, 4, 3]}), "boxplot")
    chained = detect(
        first, "boxplot", columns=pd.Index(["it's"]), prefix="w_", whisker=np.float32(99)
    )
    assert (get_flagged_indices(first.df()), get_flagged_indices(second.df())) == ([5], [0])
    assert chained.aggregate("count_if(is_outlier), count_if(w_is_outlier)").fetchall() == [(1, 0)]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (pa.table(DATA), {"method": "mdc"}, 'Did you mean "m'),
        (pa.table(DATA), {"method": "mcd", "alfa": 0.1}, 'no option "alfa". Did you mean "alpha"'),
        (np.zeros((9, 2)), {}, "not ndarray"),
    ],
)
def test_invalid_arguments_raise_input_error(data, options, message):
    with pytest.raises(InputError, match=message):
        detect(data, **options)


@pytest.mark.slow
def test_importing_and_registering_load_no_heavy_library():
    heavy_modules = {"click", "dbt", "jinja2", "matplotlib", "pandas", "scipy", "sqlglot"}
    code = (
        f"import duckoutlier, sys; duckoutlier.connect(); print({heavy_modules} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_outlier_methods_filters_by_method(con):
    functions = con.sql("SELECT function FROM outlier_methods(method := 'auto')").fetchall()
    assert functions == [("outliers",)]


@pytest.mark.parametrize(
    "convert_models", [lambda name, con: name, lambda name, con: con.table(name)]
)
def test_a_text_column_that_is_all_nan_is_missing_for_a_stored_model(con, convert_models):
    store_table(con, make_correlated_rows(), kind=np.resize(["tools", "toys"], 300))
    con.execute("CREATE TABLE m AS FROM outlier_fit('t')")
    new_rows = con.table("t").limit(8).df().assign(x3=np.nan)
    models = convert_models("m", con)
    expected = detect(new_rows.assign(kind=None), models=models, con=con).df()
    result = detect(new_rows.assign(kind=np.nan), models=models, con=con).df()
    assert result.outlier_score.equals(expected.outlier_score)
    assert get_flagged_indices(result) == [0, 1, 2, 3, 4]
    assert result.x3.dtype == np.float64
