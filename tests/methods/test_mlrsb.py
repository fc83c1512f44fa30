"""MLRSB and the boxplot rule, compared with R and with direct implementations."""

import duckdb
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.helpers import (
    call_function,
    compute_reference_boxplot,
    compute_reference_mlrsb,
    get_flag_mask,
    get_flagged_indices,
    make_correlated_rows,
    run_on_array,
    store_table,
)
from tests.reference import (
    REFERENCE_SETS,
    get_column_set_results,
    load_results,
    parametrize_data_sets,
)

pytestmark = [pytest.mark.tables_only, pytest.mark.usefixtures("both_fit_modes")]


@pytest.mark.shared_data
def test_hcv_flags_match_the_paper(con, get_reference_path):
    result = call_function(con, "mlrsb", get_reference_path("hcvdat0"))
    assert (len(result), result.is_outlier.count(), result.is_outlier.sum()) == (615, 589, 60)
    assert result[result.Category == "3=Cirrhosis"].is_outlier.dropna().tolist() == [True] * 24
    assert_allclose(result.outlier_cutoff, 26.194848, atol=5e-7)


@parametrize_data_sets(REFERENCE_SETS)
def test_mlrsb_matches_r(con, get_reference_path, name):
    path, results = get_reference_path(name), load_results(name)
    for reference in get_column_set_results(results):
        result = call_function(con, "mlrsb", path, columns=reference["columns"]).dropna(
            subset="is_outlier"
        )
        expected = reference["mlrsb"]
        assert [row + 1 for row in get_flagged_indices(result)] == expected["flagged"]
        assert_allclose(result.outlier_score, np.abs(expected["residuals"]), rtol=1e-7, atol=1e-9)
        assert_allclose(result.outlier_cutoff, expected["cutoff"], rtol=1e-9)


@pytest.mark.newest_only
@pytest.mark.slow
@pytest.mark.parametrize(
    ("row_count", "column_count"), [(50, 1), (80, 2), (500, 7), (9000, 3), (2500, 40)]
)
@pytest.mark.parametrize("whisker", [1.5, 3])
def test_mlrsb_equals_one_regression_per_column(con, row_count, column_count, whisker):
    x = make_correlated_rows(row_count, column_count, seed=row_count)
    result = run_on_array(con, "mlrsb", x, whisker=whisker)
    scores, cutoff = compute_reference_mlrsb(x, whisker)
    assert_allclose(result.outlier_score, scores, rtol=1e-7, atol=1e-9)
    assert (get_flag_mask(result) == (scores > cutoff)).all()


def test_boxplot_score_is_in_interquartile_ranges(con):
    x = make_correlated_rows(401)
    result = run_on_array(con, "boxplot", x, whisker=2)
    assert_allclose(result.outlier_score, compute_reference_boxplot(x), atol=1e-12)
    assert (get_flag_mask(result) == (compute_reference_boxplot(x) > 2)).all()


@pytest.mark.parametrize("unit", [1, 0.1, 0.3, 1e-7, 7e11])
def test_value_on_a_fence_is_an_inlier_in_any_unit(con, unit):
    x = np.array([[-28, -7, -7, 0, 1, 2, 7, 7, 28], [-29, -7, -7, 0, 1, 2, 7, 7, 28]]).T * unit
    assert get_flagged_indices(run_on_array(con, "boxplot", x[:, :1])) == []
    assert get_flagged_indices(run_on_array(con, "boxplot", x)) == [0]


def test_zero_interquartile_range_flags_every_different_value(con):
    result = run_on_array(con, "boxplot", [[0.0]] * 20 + [[0.01]])
    assert result.outlier_score.tolist() == [0] * 20 + [np.inf]


@pytest.mark.parametrize("column_type", ["DOUBLE", "FLOAT", "DECIMAL(18, 2)"])
def test_only_rows_that_violate_a_sum_constraint_are_flagged(con, column_type):
    rng = np.random.default_rng(1)
    net, tax, unrelated = np.round(rng.lognormal(3, 1, (3, 2000)), 2)
    net[:3], unrelated[3] = net[:3] * 1e4, 1e9
    total = net + tax
    total[[10, 11]] += [5000, -900]
    store_table(con, np.column_stack([unrelated, net, tax, total]))
    con.execute(f"CREATE TABLE typed AS SELECT COLUMNS(*)::{column_type} FROM t")
    result = call_function(con, "mlrsb", "typed")
    assert get_flagged_indices(result) == [10, 11]
    assert result.outlier_reason[10].startswith("x3 5,0")


def test_column_that_is_constant_among_inliers_has_no_weight(con):
    x = make_correlated_rows()
    spike = np.zeros(len(x))
    spike[:2] = 1e6
    with_spike = run_on_array(con, "mlrsb", np.column_stack([spike, x]))
    assert_allclose(with_spike.outlier_score, compute_reference_mlrsb(x)[0], rtol=1e-8)


def test_identical_inliers_flag_every_different_row(con):
    x = np.zeros((50, 2))
    x[:2] = [[3, -3], [0, 1]]
    result = run_on_array(con, "mlrsb", x)
    assert get_flagged_indices(result) == [0, 1]
    assert result.outlier_reason[1] == "x1 1 (expected about 0)"


def test_too_few_inliers_error_names_the_columns(con):
    x = np.zeros((20, 6))
    x[np.arange(20), np.arange(20) // 4] = 1
    x[:, 5] = np.arange(20)
    with pytest.raises(duckdb.Error, match=r'0 of 20 rows.*"x0" \(4\), "x1" \(4\), "x2" \(4\)'):
        run_on_array(con, "mlrsb", x)


def test_reason_gives_the_observed_and_the_expected_value(con):
    rng = np.random.default_rng(0)
    cost = rng.uniform(20, 60, 500)
    x = np.column_stack([cost, 1.25 * cost + rng.normal(0, 0.05, 500)])
    x[7] = 39.92, 4990
    result = run_on_array(con, "mlrsb", x)
    assert result.outlier_reason[7] == "x1 4,990 (expected about 49.9 given the other columns)"
    assert result.outlier_reason.count() == 1
