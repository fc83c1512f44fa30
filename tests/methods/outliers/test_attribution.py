"""Attribution: which cells of a flagged row are suspect, and their expected values."""

import numpy as np
import pytest

from duckoutlier.expressions.evaluator import NumpyEvaluator
from duckoutlier.expressions.nodes import Row
from duckoutlier.methods.outliers.fit import fit_sample
from duckoutlier.methods.outliers.score import score_row
from tests.methods.outliers.helpers import get_indices, make_sample, stack_columns

ROW_COUNT = 1500
# Noise-free rows of the two fitted tables.
SENSOR_ROW = np.array([60.0, 120.0, 40.0, 180.0, 0.0])
ORDER_ROW = np.array([4.0, 25.0, 100.0])


def fit_columns(*columns):
    with np.errstate(all="ignore"):
        return fit_sample(make_sample(stack_columns(*columns)), fdr=0.01)


@pytest.fixture(scope="module")
def sensor_fit():
    """Four noisy linear functions of one signal, the last an integer, and an unrelated column."""
    rng = np.random.default_rng(0)
    signal, noise = rng.normal(50, 10, ROW_COUNT), rng.normal(0, 0.5, (5, ROW_COUNT))
    readings = np.array([signal, 2 * signal, 100 - signal, 3 * signal, 0 * signal]) + noise
    readings[3] = np.round(readings[3])
    return fit_columns(*readings)


@pytest.fixture(scope="module")
def order_fit():
    """Quantity, price and their exact product."""
    rng = np.random.default_rng(0)
    quantity, price = rng.integers(1, 10, ROW_COUNT), rng.lognormal(np.log(25), 0.2, ROW_COUNT)
    return fit_columns(quantity, price, quantity * price)


def explain_row(fit, row, replacements):
    """Return the attribution, expected value and main predictor of each cell of `row`.

    Args:
        fit: The fit of one group.
        row: The values of a valid row.
        replacements: {column index: value} to write into a copy of `row`.
    """
    row = np.array([replacements.get(index, value) for index, value in enumerate(row)])
    explanation = score_row(Row(len(row), allows_missing=True), fit).explanation
    evaluation = NumpyEvaluator(row[None, :, None])
    expressions = explanation.attribution, explanation.expected, explanation.predictor
    return [evaluation.evaluate(expression)[0, :, 0] for expression in expressions]


def test_a_valid_row_has_no_suspect_cell(sensor_fit):
    attribution, _, _ = explain_row(sensor_fit, SENSOR_ROW, {})
    assert get_indices(attribution) == []


@pytest.mark.parametrize(
    "replacements",
    [
        pytest.param({0: 45}, id="in range, column 0"),
        pytest.param({1: 90}, id="in range, column 1"),
        pytest.param({2: 55}, id="in range, column 2"),
        pytest.param({3: 140}, id="in range, column 3"),
        pytest.param({1: 1e9}, id="outside the fences"),
        pytest.param({0: 6000, 2: 55}, id="outside the fences and in range"),
        pytest.param({0: 6000, 1: 12_000, 2: 4000}, id="three outside the fences"),
    ],
)
def test_exactly_the_replaced_cells_are_suspect_and_are_imputed(sensor_fit, replacements):
    attribution, expected_values, _ = explain_row(sensor_fit, SENSOR_ROW, replacements)
    indices = sorted(replacements)
    assert get_indices(attribution) == indices
    assert expected_values[indices] == pytest.approx(SENSOR_ROW[indices], rel=0.04)


def test_the_expected_value_of_an_integer_column_is_an_integer(sensor_fit):
    _, expected_values, _ = explain_row(sensor_fit, SENSOR_ROW, {3: 140})
    assert expected_values[3] in (179, 180, 181)


def test_a_missing_cell_is_neither_suspect_nor_the_main_predictor(sensor_fit):
    attribution, _, main_predictors = explain_row(sensor_fit, SENSOR_ROW, {0: 6000, 3: np.nan})
    assert get_indices(attribution) == [0]
    assert main_predictors[0] in (1, 2)


def test_the_main_predictor_is_the_most_precise_column(sensor_fit):
    _, _, main_predictors = explain_row(sensor_fit, SENSOR_ROW, {0: 45})
    assert main_predictors[0] == 3


def test_an_unrelated_column_is_imputed_with_zero_and_has_no_main_predictor(sensor_fit):
    attribution, expected_values, main_predictors = explain_row(sensor_fit, SENSOR_ROW, {4: 8})
    assert get_indices(attribution) == [4]
    assert (expected_values[4], main_predictors[4]) == (0, -1)


@pytest.mark.parametrize("replacements", [{0: 400}, {1: 250}, {2: 10_000}], ids=str)
def test_a_constraint_gives_the_exact_expected_value(order_fit, replacements):
    attribution, expected_values, _ = explain_row(order_fit, ORDER_ROW, replacements)
    (index,) = replacements
    assert get_indices(attribution) == [index]
    assert expected_values[index] == pytest.approx(ORDER_ROW[index], rel=1e-6)
