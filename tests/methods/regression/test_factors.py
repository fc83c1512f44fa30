"""Categorical predictors, against R and statsmodels."""

import duckdb
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from tests.helpers import FACTOR_OPTIONS, call_function, make_factor_frame, store_models
from tests.reference import load_results

FORMULA = "y ~ x + C(kind) + C(late) + C(code)"
FORMULA_FACTORS = ["kind", "late", "code"]


@pytest.fixture
def factor_frame(con):
    frame = make_factor_frame()
    con.register("incoming", frame)
    con.execute("CREATE TABLE t AS FROM incoming")
    return frame


def fit_statsmodels(frame):
    """Return statsmodels' fit, and the indices that put its terms in this package's order."""
    model = smf.ols(FORMULA, frame).fit()
    return model, [0, len(model.params) - 1, *range(1, len(model.params) - 1)]


def test_influence_on_penguins_matches_r(con, get_reference_path):
    expected = load_results("penguins")
    options = {"response": expected["response"], "columns": expected["predictors"]}
    path = get_reference_path("penguins")
    actual = call_function(con, "influence", path, **options).dropna(subset="leverage")
    assert_allclose(actual.leverage, expected["ols"]["hatvalues"], rtol=1e-9)
    assert_allclose(actual.studentized_residual, expected["ols"]["rstudent"], rtol=1e-9)
    assert_allclose(actual.cooks_distance, expected["ols"]["cooks_distance"], rtol=1e-9)


@pytest.mark.usefixtures("both_fit_modes")
@pytest.mark.filterwarnings("ignore")  # statsmodels warns at a leverage of 1
def test_each_group_is_coded_by_its_own_levels(con, factor_frame):
    influence = call_function(con, "influence", **FACTOR_OPTIONS, group_by="g")
    terms = call_function(con, "regression_coefficients", **FACTOR_OPTIONS, group_by="g")
    common_terms = ["late=true", "code=10", "code=33"]
    assert terms.term.tolist() == [
        *("intercept", "x", "kind=Z", "kind=it's {0}", "kind=one", *common_terms),
        *("intercept", "x", "kind=it's {0}", *common_terms),
    ]
    for name, rows in factor_frame.groupby("g"):
        model, order = fit_statsmodels(rows)
        group_terms, expected_influence = terms[terms.g == name], model.get_influence()
        assert_allclose(group_terms.estimate, model.params.iloc[order], rtol=1e-9)
        assert_allclose(group_terms.std_error, model.bse.iloc[order], rtol=1e-9)
        assert_allclose(group_terms.p_value, model.pvalues.iloc[order], rtol=1e-7)
        assert_allclose(
            group_terms[["n", "r_squared", "sigma"]].iloc[0], [80, model.rsquared, model.scale**0.5]
        )
        assert_allclose(
            influence.leverage[rows.index], expected_influence.hat_matrix_diag, rtol=1e-9
        )
        actual_dfbetas = []
        for row in influence.dfbetas[rows.index[1:]]:
            level_values = [value for factor in FORMULA_FACTORS for value in row[factor].values()]
            actual_dfbetas.append([row["intercept"], row["x"], *level_values])
        assert_allclose(actual_dfbetas, expected_influence.dfbetas[1:, order], rtol=1e-6, atol=1e-9)
    assert influence.dfbetas[0]["kind"] == dict.fromkeys(["Z", "it's {0}", "one"])


def test_reasons_name_the_factor_and_its_level(con, factor_frame):
    reasons = call_function(con, "dfbetas", **FACTOR_OPTIONS).outlier_reason
    assert reasons[0].startswith("no other row has kind 'one', so its leverage is 1")
    assert "for kind 'Z', late 'true' and code 10, given the other columns" in reasons[1]
    influence = call_function(con, "influence", **FACTOR_OPTIONS).dfbetas[1]
    magnitudes = {
        f"{factor} {level}": abs(value)
        for factor in FORMULA_FACTORS
        for level, value in influence[factor].items()
    }
    named_term = reasons[1].rpartition("it moves the coefficient of ")[2]
    assert named_term.replace("'", "") == max(magnitudes, key=magnitudes.get)
    leverage_result = call_function(con, "leverage", **FACTOR_OPTIONS)
    assert leverage_result.outlier_reason[0] == "kind 'one' (few rows like this have that level)"


def test_dfbetas_reason_names_the_most_affected_coefficient(con):
    x = np.random.default_rng(0).normal(size=(50, 3))
    x[7] = 0, 6, 9
    con.register("t", pd.DataFrame(x, columns=["a", "b", "y"]))
    assert (
        call_function(con, "dfbetas", response="y")
        .outlier_reason[7]
        .endswith("the coefficient of b")
    )
    intercept_only_reason = call_function(con, "dfbetas", response="y", columns=[]).outlier_reason[
        7
    ]
    assert (
        intercept_only_reason
        == f"y 9 (expected about {x[:, 2].mean():.3g}); it moves the intercept"
    )


def test_enum_order_is_preserved_and_unselected_categories_are_excluded(con, factor_frame):
    con.execute("ALTER TABLE t ALTER kind TYPE ENUM('unused', 'it''s {0}', 'one', '', 'Z')")
    terms = call_function(con, "regression_coefficients", response="y", columns="kind")
    means = factor_frame.groupby("kind").y.mean()
    assert terms.term.tolist() == ["intercept", "kind=one", "kind=", "kind=Z"]
    assert_allclose(terms.estimate[1:], means[["one", "", "Z"]] - means["it's {0}"])
    assert call_function(con, "regression_coefficients", response="y").term.tolist()[1:] == [
        "x",
        "code",
    ]


@pytest.mark.parametrize("method", ["ols", "lts", "mm"])
def test_aliased_terms_have_no_estimate(con, factor_frame, method):
    con.execute("CREATE VIEW wider AS SELECT *, NOT late AS early, 3 * x - 1 AS thrice FROM t")
    aliased_options = FACTOR_OPTIONS | {
        "columns": [*FACTOR_OPTIONS["columns"], "early", "thrice"],
        "method": method,
    }
    terms = call_function(con, "regression_coefficients", "wider", **aliased_options)
    is_aliased = terms.term.isin(["early=true", "thrice"])
    assert terms.estimate.isna().equals(is_aliased)
    full_rank_terms = call_function(con, "regression_coefficients", **FACTOR_OPTIONS, method=method)
    pd.testing.assert_frame_equal(
        terms[~is_aliased].reset_index(drop=True), full_rank_terms, rtol=1e-6
    )


def test_intercept_only_model_matches_statsmodels(con, factor_frame):
    model = smf.ols("y ~ 1", factor_frame).fit()
    (row,) = call_function(con, "regression_coefficients", response="y", columns=[]).itertuples()
    assert_allclose([row.estimate, row.std_error, row.r_squared], [*model.params, *model.bse, 0])
    influence = call_function(con, "influence", response="y", columns=[])
    assert_allclose(influence.cooks_distance, model.get_influence().cooks_distance[0])


@pytest.mark.parametrize("method", ["leverage", "residual_mad", "lts_residuals"])
def test_stored_model_does_not_score_an_unseen_level(con, factor_frame, method):
    store_models(con, method, **FACTOR_OPTIONS)
    expected = call_function(con, method, **FACTOR_OPTIONS)
    con.execute("UPDATE t SET kind = 'new' WHERE rowid = 2; UPDATE t SET code = 7 WHERE rowid = 3")
    result = con.sql("FROM outlier_apply('t', 'm')").df()
    assert result.is_outlier[2:4].isna().all()
    assert "no coefficient for kind 'new'" in result.outlier_reason[2]
    assert "no coefficient for code 7" in result.outlier_reason[3]
    pd.testing.assert_frame_equal(result[4:], expected[4:], check_dtype=False)


@pytest.mark.usefixtures("both_fit_modes")
def test_only_groups_with_too_many_levels_are_unscored(con):
    con.execute("""
        CREATE TABLE t AS SELECT range // 2000 AS g, sin(range) AS y,
            range % [2000, 201, 3][g + 1] AS code FROM range(6000)
    """)
    result = call_function(con, "residual_hm", response="y", categorical="code", group_by="g")
    assert result.outlier_reason[:4000].str.contains('"code" has more than 200 levels').all()
    assert result.is_outlier.notna().tolist() == [False] * 4000 + [True] * 2000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"categorical": "y"}, '"y" is the response'),
        ({"categorical": "g", "group_by": "g"}, '"g" is in group_by'),
        ({"categorical": "cod"}, 'Did you mean "code"'),
        ({"categorical": "x"}, "needs at least 163 for 161 coefficients"),
        ({"categorical": "hash"}, '"hash" has codes too large'),
        ({"columns": "day"}, '"day" is DATE, not a number. Cast it'),
    ],
)
def test_invalid_categorical_options_raise(con, factor_frame, options, message):
    con.execute("CREATE VIEW v AS SELECT *, hash(late) AS hash, DATE '2026-01-01' AS day FROM t")
    with pytest.raises(duckdb.Error, match=message):
        call_function(con, "dffits", "v", **{"response": "y", "columns": "late"} | options)
