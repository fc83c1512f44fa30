"""The join and the sort of many groups' fits, which together may exceed `memory_limit`."""

import json

import numpy as np
import pytest

from duckoutlier.engines.duckdb.padding import select_sorted_models
from tests.helpers import make_correlated_rows, store_table


def limit_memory(con, temp_directory, memory_limit):
    con.execute(f"SET threads = 2; SET temp_directory = '{temp_directory}'")
    con.execute(f"SET memory_limit = '{memory_limit}'")


@pytest.mark.slow
@pytest.mark.newest_only
def test_scores_of_groups_whose_fits_exceed_the_memory_limit(con, tmp_path):
    group_count, rows_per_group = 10_000, 20  # The fits take about 150 MB.
    keys = np.arange(group_count * rows_per_group) % group_count
    store_table(con, make_correlated_rows(len(keys), 10), key=keys)
    con.execute("CREATE TABLE first_groups AS FROM t WHERE key < 50")
    query = "SELECT outlier_score FROM outliers('{}', group_by := 'key')"
    expected = con.sql(query.format("first_groups")).fetchnumpy()["outlier_score"]

    limit_memory(con, tmp_path, "150MB")
    scores = con.sql(query.format("t")).fetchnumpy()["outlier_score"]

    assert len(scores) == len(keys)
    np.testing.assert_allclose(scores[keys < 50], expected, atol=1e-6)


@pytest.mark.slow
def test_models_that_exceed_the_memory_limit_are_sorted(con, tmp_path):
    model_count, model_length = 40_000, 12_800
    limit_memory(con, tmp_path, "400MB")
    fits = (
        f"SELECT gid, gid * 7919 % {model_count} AS k0, "
        f"repeat(md5(gid::VARCHAR), {model_length // 32}) AS model "
        f"FROM range({model_count}) AS ids(gid)"
    )
    models = select_sorted_models(fits, ["k0"])
    rows = con.sql(f"SELECT k0, length(model) FROM ({models})").fetchall()
    assert rows == [(key, model_length) for key in range(model_count)]


@pytest.mark.parametrize("preserve_insertion_order", [True, False])
def test_outlier_fit_returns_each_group_once_in_key_order(con, preserve_insertion_order):
    keys = np.random.default_rng(0).integers(40, size=4000)
    store_table(con, make_correlated_rows(len(keys), 4), key=keys)
    con.execute(f"SET preserve_insertion_order = {preserve_insertion_order}")
    rows = con.sql("SELECT key, n_rows FROM outlier_fit('t', group_by := 'key')").fetchall()
    assert rows == list(enumerate(np.bincount(keys)))


def list_operators(operator):
    descendants = (node for child in operator["children"] for node in list_operators(child))
    return [operator, *descendants]


def test_filter_on_outlier_apply_with_groups_reaches_the_scan(con):
    row_ids = np.arange(1000)
    store_table(con, make_correlated_rows(len(row_ids), 2), key=row_ids % 4, row_id=row_ids)
    con.execute("CREATE TABLE m AS FROM outlier_fit('t', group_by := 'key', exclude := 'row_id')")
    query = "EXPLAIN (FORMAT json) FROM outlier_apply('t', 'm') WHERE row_id < 123"
    ((_, plan_json),) = con.execute(query).fetchall()
    operators = list_operators(json.loads(plan_json)[0])
    assert any("123" in str(operator["extra_info"].get("Filters")) for operator in operators)
