"""The columns and expected values that `outlier_reason` reports."""

import re

import numpy as np
import pytest
import statsmodels.api as sm

from benchmarks.harness import get_required_options
from tests.helpers import make_correlated_rows, run_on_array

pytestmark = pytest.mark.tables_only

CELL_PATTERN = re.compile(r"(x\d) (\S+) \(expected about ([^ )]+)( given the other columns)?\)")


def parse_reason(reason):
    """Map each column in `reason` to its expected value and whether that is conditional."""
    return {
        name: (float(expected.replace(",", "")), bool(is_conditional))
        for name, _, expected, is_conditional in CELL_PATTERN.findall(reason)
    }


def predict_cell(x, column, row):
    """Predict `row[column]` from the row's other cells, by least squares on `x`."""
    fit = sm.OLS(x[:, column], sm.add_constant(np.delete(x, column, axis=1))).fit()
    return fit.predict([1, *np.delete(row, column)])[0]


def make_collinear_rows(row_count=2000, column_count=3):
    rng = np.random.default_rng(0)
    return 50 + 10 * rng.normal(size=(row_count, 1)) + rng.normal(size=(row_count, column_count))


def test_boxplot_names_up_to_two_cells_with_half_the_largest_attribution(con):
    x = np.tile(np.arange(101.0)[:, None], 3)
    x[100], x[99, :2] = [900, 2000, 1500], [9000, 400]
    reasons = run_on_array(con, "boxplot", x).outlier_reason
    assert reasons[100] == "x1 2,000 (expected about 50); x2 1,500 (expected about 50)"
    assert reasons[99] == "x0 9,000 (expected about 50)"


def test_observed_and_expected_values_have_enough_digits_to_differ(con):
    x = 1e6 + np.arange(101.0)[:, None] / 1000
    x[100] = 1e6 + 0.72
    reason = run_on_array(con, "boxplot", x).outlier_reason[100]
    assert reason == "x0 1,000,000.7 (expected about 1,000,000.1)"


@pytest.mark.parametrize("method", ["mahalanobis", "mcd", "leverage"])
def test_distance_names_the_cell_with_the_largest_conditional_residual(con, method):
    x = make_collinear_rows()
    x[0] = 60, 45, 60
    (name, (expected, is_conditional)), *others = parse_reason(
        run_on_array(con, method, x).outlier_reason[0]
    ).items()
    assert (name, is_conditional, others) == ("x1", True, [])
    assert expected == pytest.approx(predict_cell(x, 1, x[0]), abs=0.2)


def test_distance_names_a_second_cell_that_is_marginally_extreme(con):
    x = np.random.default_rng(0).normal(size=(2000, 3))
    x[0] = 9, 0, -12
    assert list(parse_reason(run_on_array(con, "mcd", x).outlier_reason[0])) == ["x2", "x0"]


def test_row_extreme_along_the_principal_axis_gets_marginal_expectations(con):
    x = make_collinear_rows()
    x[0] = 110, 110.5, 111
    suspect_cells = parse_reason(run_on_array(con, "mahalanobis", x).outlier_reason[0])
    assert list(suspect_cells.values()) == [(pytest.approx(50, abs=0.5), False)] * 2


def test_cell_within_three_deviations_gets_a_conditional_expectation(con):
    x = make_collinear_rows()
    x[0] = 50, 53.2, 50
    reason = run_on_array(con, "mahalanobis", x, alpha=0.2).outlier_reason[0]
    assert parse_reason(reason) == {"x1": (pytest.approx(50, abs=0.2), True)}


def test_reason_mentions_an_exact_fit_only_if_there_is_one(con):
    x = make_correlated_rows(200, 3)
    assert not run_on_array(con, "mcd", x).outlier_reason.str.contains("exact fit").any()
    x[:, 2] = x[:, 0] + x[:, 1]
    x[9, 2] += 1
    reasons = run_on_array(con, "mcd", x).outlier_reason
    assert np.flatnonzero(reasons.str.contains("exact fit").fillna(False)).tolist() == [9]


@pytest.mark.parametrize("method", ["studentized_residuals", "residual_mad"])
def test_regression_names_the_response_and_reports_high_leverage(con, method):
    x = make_collinear_rows(200)
    x[0], x[1] = (50, 50, 70), (95, 95, 75)
    reasons = run_on_array(con, method, x, response="x2").outlier_reason
    for row in (0, 1):
        assert parse_reason(reasons[row]) == {
            "x2": (pytest.approx(predict_cell(x, 2, x[row]), abs=0.06), True)
        }
    assert ["(high leverage)" in reasons[row] for row in (0, 1)] == [False, True]


def test_mlrsb_expected_value_ignores_other_extreme_cells(con):
    x = make_collinear_rows()
    x[0] = 5000, -3000, 50
    suspect_cells = parse_reason(run_on_array(con, "mlrsb", x).outlier_reason[0])
    assert suspect_cells
    assert all(20 < expected < 80 for expected, _ in suspect_cells.values())


def test_mlrsb_names_a_value_outside_its_fences_first(con):
    x = make_collinear_rows(column_count=2)
    x[0] = 30, 80  # x0 pushes the residual nearly as far, but lies inside its fences
    assert list(parse_reason(run_on_array(con, "mlrsb", x).outlier_reason[0])) == ["x1"]


@pytest.mark.parametrize(
    "method", ["outliers", "boxplot", "mlrsb", "mcd", "lts_residuals", "mm_residuals"]
)
def test_expected_value_of_a_huge_sentinel_keeps_its_digits(con, method):
    x = make_collinear_rows(500)
    x[0] = 60, 60, 2.0**63
    reason = run_on_array(con, method, x, **get_required_options(method, "x2")).outlier_reason[0]
    expected = float(re.match(r"x2 \S+ \(expected about ([\d.]+)", reason)[1])
    assert expected == pytest.approx(50 if method == "boxplot" else 60, abs=1.5)


def test_expected_value_of_zero_is_not_shown_as_its_rounding_error(con):
    x = make_collinear_rows(200, 3).round(1)
    x[:, 2] = x[:, 0] - x[:, 1]
    x[0] = 50.3, 50.3, 7
    reason = run_on_array(con, "mm_residuals", x, response="x2").outlier_reason[0]
    assert reason.startswith("x2 7 (expected about 0 given")


def test_leverage_names_an_infinite_response(con):
    x = make_collinear_rows(200)
    x[0, 2] = np.inf
    assert run_on_array(con, "leverage", x, response="x2").outlier_reason[0] == "x2 is infinite"
