"""LTS and MM regression, compared with R and with their definitions."""

import itertools

import duckdb
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from scipy.stats import norm

from duckoutlier import detect
from duckoutlier.methods.regression import lts, mm
from tests.helpers import (
    FACTOR_OPTIONS,
    call_function,
    get_flag_mask,
    get_flagged_indices,
    make_factor_frame,
)
from tests.reference import load_results, parametrize_data_sets

DATA_SETS = [
    "boq",
    "coleman",
    "delivery",
    "hbk",
    "longley",
    "penguins",
    "stackloss",
    "starsCYG",
    "wood",
]
parametrize_robust_methods = pytest.mark.parametrize("method", ["lts", "mm"])


def fetch_coefficients(con, method, **options):
    return call_function(
        con, "regression_coefficients", **{"response": "y", "method": method} | options
    )


@parametrize_data_sets(DATA_SETS)
def test_coefficients_and_scores_match_r(con, get_reference_path, name):
    expected = load_results(name)
    con.execute(f"CREATE TABLE t AS FROM '{get_reference_path(name)}'")
    options = {"response": expected["response"], "columns": expected["predictors"]}
    for method, tolerance in (("ols", 1e-9), ("mm", 1e-4)):
        actual = fetch_coefficients(con, method, **options)
        for key in ("estimate", "std_error"):
            assert_allclose(actual[key], expected[method][key], rtol=tolerance)
        assert_allclose(actual.p_value, expected[method]["p_value"], rtol=100 * tolerance)
    scores = call_function(con, "mm_residuals", **options).outlier_score.dropna()
    assert_allclose(
        scores, np.abs(expected["mm"]["residuals"]) / expected["mm"]["scale"], 1e-4, 1e-4
    )
    if expected_lts := expected.get("lts"):
        raw, actual = (
            fetch_coefficients(con, "lts", **options, raw=True),
            fetch_coefficients(con, "lts", **options),
        )
        assert raw.sigma[0] ** 2 * expected_lts["h"] == pytest.approx(
            expected_lts["trimmed_squares"]
        )
        assert_allclose(
            [*actual.estimate, actual.sigma[0]], [*expected_lts["estimate"], expected_lts["scale"]]
        )
        flagged_indices = get_flagged_indices(call_function(con, "lts_residuals", **options))
        assert [index + 1 for index in flagged_indices] == expected_lts["flagged"]


@parametrize_robust_methods
def test_standard_errors_and_r_squared_of_stackloss_match_r(con, get_reference_path, method):
    path, expected = get_reference_path("stackloss"), load_results("stackloss")[method]
    standard_errors, r_squared = expected["std_error"], expected["r_squared"]
    actual = detect(path, "coefficients", response="stack.loss", estimator=method, con=con).df()
    assert_allclose(
        [*actual.std_error, actual.r_squared[0]], [*standard_errors, r_squared], rtol=1e-4
    )


@pytest.mark.parametrize("predictors", [[], ["x"], ["x", "late"]], ids=len)
def test_lts_finds_the_best_of_all_subsets(con, predictors):
    frame = make_factor_frame(13, seed=1)
    con.register("t", frame)
    x, y = np.column_stack([np.ones(13), frame[predictors].to_numpy(float)]), frame.y.to_numpy()
    h = (13 + x.shape[1] + 1) // 2
    subsets = np.array(list(itertools.combinations(range(13), h)))
    fitted = x[subsets] @ np.linalg.pinv(x[subsets]) @ y[subsets, None]
    min_trimmed_sum = ((fitted[..., 0] - y[subsets]) ** 2).sum(1).min()
    assert fetch_coefficients(con, "lts", columns=predictors, raw=True).sigma[
        0
    ] ** 2 * h == pytest.approx(min_trimmed_sum)


@parametrize_robust_methods
def test_bad_leverage_points_are_flagged_with_many_factor_levels(con, method):
    rng = np.random.default_rng(0)
    level, x, is_outlier = np.arange(600) % 30, rng.normal(size=600), np.arange(600) < 150
    y = 3 * x + rng.normal(0, 50, 30)[level] + rng.normal(size=600)
    con.register("t", pd.DataFrame({"x": x + 15 * is_outlier, "level": level, "y": y}))
    is_flagged = get_flag_mask(
        call_function(con, f"{method}_residuals", response="y", categorical="level")
    )
    assert is_flagged[is_outlier].all()
    assert is_flagged[~is_outlier].mean() < 0.03


@pytest.mark.slow
@parametrize_robust_methods
def test_factor_fits_are_independent_of_grouping_order_and_units(con, method):
    frame = make_factor_frame()
    con.register("t", frame)
    grouped = call_function(con, f"{method}_residuals", **FACTOR_OPTIONS, group_by="g")
    assert grouped.outlier_score[0] == pytest.approx(0, abs=1e-6)
    assert "for kind 'Z', late 'true' and code 10" in grouped.outlier_reason[1]
    for _, rows in frame[::-1].groupby("g"):
        con.register("t", rows.assign(x=rows.x * 1e6))
        ungrouped = call_function(con, f"{method}_residuals", **FACTOR_OPTIONS)
        assert_allclose(ungrouped.outlier_score, grouped.outlier_score[rows.index], atol=1e-5)


@parametrize_robust_methods
def test_exact_fit_gives_zero_or_infinite_scores(con, method):
    frame = make_factor_frame()
    is_off_hyperplane = np.arange(160) % 4 == 1
    frame["y"] = 0.1 * frame.x + 0.3 * (frame.kind == "Z") + 7 + is_off_hyperplane * frame.y
    con.register("t", frame)
    result = call_function(con, f"{method}_residuals", **FACTOR_OPTIONS)
    assert result.outlier_score.tolist() == np.where(is_off_hyperplane, np.inf, 0).tolist()
    assert result.outlier_reason[1].endswith("(an exact fit)")
    actual = fetch_coefficients(con, method, **FACTOR_OPTIONS)
    assert_allclose(actual.estimate, [7, 0.1, 0.3, 0, 0, 0, 0, 0], atol=1e-12)
    assert (actual.sigma == 0).all()
    assert actual.p_value.isna().all()


@pytest.mark.slow
def test_direction_gives_the_score_a_sign(con):
    con.register("t", make_factor_frame())
    both, up, down = (
        call_function(con, "mm_residuals", **FACTOR_OPTIONS, direction=direction)
        for direction in ("both", "up", "down")
    )
    assert_allclose(up.outlier_score, -down.outlier_score)
    assert_allclose(up.outlier_score.abs(), both.outlier_score)
    assert get_flag_mask(up)[1]


@pytest.fixture
def table_larger_than_sample(con, monkeypatch):
    """The design matrix, response and options of a table t in which 20% of the rows are outliers.

    A sample would miss the first level, the last level, and the few rows in which `rare` is 1.
    Row 0 is an outlier within the first level.
    """
    for module in (lts, mm):
        monkeypatch.setattr(module, "SAMPLE_ROWS", 1000)
    rng, row_index = np.random.default_rng(0), np.arange(20_000)
    kind = np.select(
        [row_index < 5, row_index == 5], ["a", "z"], rng.choice(["b", "c"], len(row_index))
    )
    frame = pd.DataFrame({"x": rng.normal(size=len(row_index)), "kind": kind})
    frame["rare"] = (row_index // 3 == 2) * 1.0
    frame["y"] = frame.x + 50 * (kind == "a") - 70 * (kind == "z") + 90 * frame.rare
    frame["y"] += rng.normal(size=len(row_index)) + 25 * ((row_index == 0) | (row_index >= 16_000))
    con.register("t", frame)
    design = np.column_stack(
        [row_index >= 0, frame.x, *(kind == level for level in "bcz"), frame.rare]
    )
    return design, frame.y.to_numpy(), {"columns": ["x", "kind", "rare"]}


def compute_bisquare_weights(scaled_residuals, tuning_constant):
    return np.maximum(1 - (scaled_residuals / tuning_constant) ** 2, 0) ** 2


def fit_weighted_least_squares(design, y, weights):
    return np.linalg.solve(design.T * weights @ design, design.T * weights @ y)


@pytest.mark.slow
@pytest.mark.usefixtures("both_fit_modes")
def test_mm_solves_its_equations_on_all_rows_of_a_sampled_table(con, table_larger_than_sample):
    design, y, options = table_larger_than_sample
    actual = fetch_coefficients(con, "mm", **options)
    assert_allclose(actual.estimate, [50, 1, -50, -50, -120, 90], atol=3)
    s_estimate = mm_estimate = actual.estimate.to_numpy()
    for _ in range(20):
        residuals = y - design @ s_estimate

        def compute_scale_equation(scale, residuals=residuals):
            losses = 1 - compute_bisquare_weights(residuals / scale, 1.54764) ** 1.5
            return losses.sum() - (len(y) - 6) / 2

        scale = brentq(compute_scale_equation, 0.1, 10)
        s_estimate = fit_weighted_least_squares(
            design, y, compute_bisquare_weights(residuals / scale, 1.54764)
        )
        mm_estimate = fit_weighted_least_squares(
            design, y, compute_bisquare_weights((y - design @ mm_estimate) / scale, 4.685061)
        )
    assert actual.sigma[0] == pytest.approx(scale, rel=2e-4)
    assert_allclose(actual.estimate, mm_estimate, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("both_fit_modes")
def test_lts_trims_all_rows_of_a_sampled_table(con, table_larger_than_sample):
    design, y, options = table_larger_than_sample
    raw = fetch_coefficients(con, "lts", **options, raw=True)
    trimmed_squares = np.sort((y - design @ raw.estimate) ** 2)[: (len(y) + 7) // 2]
    assert raw.sigma[0] == pytest.approx(np.sqrt(trimmed_squares.mean()), rel=1e-5)
    # The best half of all rows is five eighths of the normally distributed rows.
    trim_quantile = norm.ppf(0.5 + 0.5 / 0.8 / 2)
    assert raw.sigma[0] ** 2 == pytest.approx(
        1 - 2 * trim_quantile * norm.pdf(trim_quantile) / 0.625, rel=0.05
    )
    is_flagged = get_flag_mask(call_function(con, "lts_residuals", response="y", **options))
    assert is_flagged[:9].tolist() == [True] + [False] * 8
    assert is_flagged[16_000:].all()


def test_unfitted_group_has_a_null_intercept(con):
    con.register("t", make_factor_frame().assign(g=np.arange(160) < 2))
    actual = fetch_coefficients(con, "ols", columns="x", group_by="g", prefix="fit_")
    names = ["term", "estimate", "std_error", "p_value", "n", "r_squared", "sigma"]
    assert list(actual) == ["g", *(f"fit_{name}" for name in names)]
    assert actual.fit_n.tolist() == [158, 158, 2]
    assert actual.fit_estimate.isna().tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "ltz"}, 'method must be .* Did you mean "lts"'),
        ({"estimator": "mm"}, "method and estimator are one option"),
        ({"raw": True}, "raw is an option of 'lts'"),
        ({"method": "lts", "categorical": "kind"}, "too few rows: 8 complete rows"),
    ],
)
def test_invalid_coefficient_options_raise(con, options, message):
    con.register("t", make_factor_frame(8))
    with pytest.raises(duckdb.Error, match=message):
        fetch_coefficients(con, **{"method": "ols"} | options)
