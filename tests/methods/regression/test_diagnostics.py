"""Regression diagnostics, compared with R and statsmodels."""

import duckdb
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

from tests.helpers import call_function, get_flagged_indices, make_correlated_rows, run_on_array
from tests.reference import REFERENCE_SETS, load_results, parametrize_data_sets

pytestmark = [pytest.mark.tables_only, pytest.mark.usefixtures("both_fit_modes")]

R_FUNCTIONS = {
    "leverage": "hatvalues",
    "standardized_residuals": "rstandard",
    "studentized_residuals": "rstudent",
    "dffits": "dffits",
    "cooks_distance": "cooks_distance",
}
RESIDUAL_METHODS = [*list(R_FUNCTIONS)[1:], "dfbetas", "residual_mad", "residual_hm"]


@parametrize_data_sets(REFERENCE_SETS, exclude=["bushfire", "milk"])
def test_diagnostics_match_r(con, get_reference_path, name):
    path, expected = get_reference_path(name), load_results(name)
    ols, is_complete = expected["ols"], pd.read_csv(path).notna().all(axis=1)
    response, predictors = expected["response"], expected["predictors"]
    row_count, coefficient_count = expected["n"], len(ols["estimate"])
    con.execute(f"CREATE TABLE t AS FROM read_csv('{path}', nullstr = 'NA')")

    def run_method(method):
        return call_function(con, method, response=response, columns=predictors)[is_complete]

    influence = run_method("influence")
    assert_allclose(influence.residual, ols["residuals"], rtol=1e-7)
    assert_allclose(influence.fitted + influence.residual, influence[response], atol=1e-9)
    assert_allclose([list(row.values()) for row in influence.dfbetas], ols["dfbetas"], rtol=1e-6)
    assert list(influence.dfbetas.iloc[0]) == ["intercept", *predictors]
    cutoffs = [
        2 * coefficient_count / row_count,
        3,
        3,
        2 * np.sqrt(coefficient_count / row_count),
        1,
    ]
    for (method, r_function), cutoff in zip(R_FUNCTIONS.items(), cutoffs, strict=True):
        assert_allclose(
            influence[method.replace("residuals", "residual")], ols[r_function], rtol=1e-7
        )
        result = run_method(method)
        assert_allclose(result.outlier_score, np.abs(ols[r_function]), rtol=1e-7)
        assert_allclose(result.outlier_cutoff, cutoff)
    result = run_method("dfbetas")
    assert_allclose(result.outlier_score, np.abs(ols["dfbetas"]).max(1), rtol=1e-7)
    assert_allclose(result.outlier_cutoff, 2 / np.sqrt(row_count))
    for method, rule in (("residual_mad", ols["mad_rule"]), ("residual_hm", ols["hm_rule"])):
        result = run_method(method)
        assert_allclose(result.outlier_score, rule["z"], rtol=1e-6, atol=1e-9)
        assert_allclose(result.outlier_cutoff, rule["cutoff"])
        assert [row + 1 for row in get_flagged_indices(result)] == rule["flagged"]


def make_polynomial_rows():
    rng = np.random.default_rng(0)
    t = rng.uniform(20, 22, 60)
    return np.column_stack([t, t**2, t**3, np.sin(t) + rng.normal(0, 1e-3, 60)])


@pytest.mark.parametrize(
    "x", [make_correlated_rows(120, 35), make_polynomial_rows()], ids=["wide", "ill-conditioned"]
)
def test_influence_matches_statsmodels(con, x):
    actual = run_on_array(con, "influence", x, response=f"x{x.shape[1] - 1}")
    design = sm.add_constant((x[:, :-1] - x[:, :-1].mean(0)) / x[:, :-1].std(0))
    expected = sm.OLS(x[:, -1], design).fit().get_influence()
    assert_allclose(actual.leverage, expected.hat_matrix_diag, rtol=1e-7)
    assert_allclose(actual.studentized_residual, expected.resid_studentized_external, rtol=1e-6)
    slopes = np.array([list(row.values())[1:] for row in actual.dfbetas])
    assert_allclose(slopes, expected.dfbetas[:, 1:], rtol=1e-5, atol=1e-9)


@pytest.mark.newest_only
@pytest.mark.slow
@pytest.mark.parametrize("method", RESIDUAL_METHODS)
@pytest.mark.parametrize("offset", [0, 1e9])
def test_exact_fit_scores_zero_until_one_row_deviates(con, method, offset):
    x = np.random.default_rng(0).lognormal(size=(200, 3)) + offset
    x[:, 2] = 0.1 * x[:, 0] - 0.7 * x[:, 1] + 0.3
    assert (run_on_array(con, method, x, response="x2").outlier_score == 0).all()
    x[5, 2] += 1
    scores = run_on_array(con, method, x, response="x2").outlier_score
    assert scores.notna().all()
    assert scores.idxmax() == 5


@pytest.mark.parametrize("method", RESIDUAL_METHODS[:5])
def test_row_with_leverage_one_has_no_score(con, method):
    x = make_correlated_rows(50, 3, outlier_count=0)
    x[:, 0] = np.arange(50) == 7
    result = run_on_array(con, method, x, response="x2")
    assert result.outlier_score.isna().tolist() == [row == 7 for row in range(50)]
    assert "leverage is 1" in result.outlier_reason[7]
    assert call_function(con, "leverage", response="x2").outlier_score[7] == pytest.approx(1)
    assert call_function(con, "influence", response="x2").cooks_distance.isna().sum() == 1


def test_zero_residual_makes_the_harmonic_mean_zero(con):
    residuals = np.array([1, -2, 1, 0, 1, -2, 1])
    x = np.column_stack([range(7), residuals + 0.1 * np.arange(7)])
    result = run_on_array(con, "residual_hm", x, response="x1")
    assert_allclose(result.outlier_score, np.abs(residuals) / np.sqrt(2), atol=1e-12)


def test_collinear_predictor_has_no_coefficient(con):
    x = make_correlated_rows(40, 3)
    full_rank = run_on_array(con, "influence", x, response="x2")
    collinear = run_on_array(con, "influence", np.column_stack([x, x[:, 0] * 3]), response="x2")
    assert_allclose(collinear.cooks_distance, full_rank.cooks_distance)
    assert collinear.dfbetas[0] == pytest.approx(full_rank.dfbetas[0] | {"x3": None})


def test_cutoff_is_applied_and_response_is_validated(con):
    assert (
        run_on_array(
            con, "dffits", make_correlated_rows(), response="x0", cutoff=0.5
        ).outlier_cutoff
        == 0.5
    ).all()
    with pytest.raises(duckdb.Error, match="needs the column to predict"):
        call_function(con, "dffits")
    with pytest.raises(duckdb.Error, match=r'response: .* "y0". Did you mean "x0"'):
        call_function(con, "dffits", response="y0")
