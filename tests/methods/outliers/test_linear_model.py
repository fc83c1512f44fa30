"""Forward selection and the robust linear model, against least squares on planted coefficients."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.linear_model import LinearRegression
from statsmodels.regression.linear_model import WLS

from duckoutlier.methods.outliers.arrays import SortedValues, evaluate_on_array
from duckoutlier.methods.outliers.category_effects import CategoryEffects
from duckoutlier.methods.outliers.design_matrices import DesignMatrices
from duckoutlier.methods.outliers.feature_selection import FeatureSelection, select_features
from duckoutlier.methods.outliers.linear_model import LinearModel, fit_linear_model
from duckoutlier.methods.outliers.transforms import transform_columns
from tests.methods.outliers.helpers import (
    evaluate_with_mask,
    make_cell_mask,
    make_labels,
    make_row_mask,
    stack_columns,
)

ROW_COUNT = 2000
INTERCEPT, SLOPES, NOISE_SD = 0.3, np.array([0.8, -0.5]), 0.1


def transform_and_select(x) -> FeatureSelection:
    mask = make_cell_mask(x)
    transforms = transform_columns(x, mask, SortedValues(x, mask))
    features = np.concatenate([transforms.standardized, transforms.log_transformed], 1)
    return select_features(features, mask, make_row_mask(x), transforms.mean_log_jacobian)


def get_predictor_columns(selection: FeatureSelection, column_index):
    """Return the columns that predict `column_index`, on either scale, in order of selection."""
    features = selection.predictor_indices[0, column_index][selection.is_slot_used[0, column_index]]
    return (features % selection.uses_log_scale.shape[1]).tolist()


@pytest.fixture
def regression_data(rng):
    """Shape (1, 3, row): a response and its two predictors."""
    predictors = rng.normal(size=(2, ROW_COUNT))
    response = INTERCEPT + SLOPES @ predictors + rng.normal(0, NOISE_SD, ROW_COUNT)
    return stack_columns(response, *predictors)


def regress_on_other_columns(x, *label_columns) -> tuple[LinearModel, np.ndarray]:
    """Regress each of the three columns of `x` on the other two. NaN is a missing cell."""
    predictors = np.array([[[1, 2], [0, 2], [0, 1]]])
    selection = FeatureSelection(
        np.zeros((1, 3), bool), predictors, predictors >= 0, np.eye(3)[None]
    )
    values, labels = np.nan_to_num(x), make_labels(x, *label_columns)
    features, sources = np.tile(values, (1, 2, 1)), np.full(labels.shape[:2], -1)
    return fit_linear_model(
        values, features, ~np.isnan(x), make_row_mask(x), selection, labels, sources
    )


@pytest.mark.parametrize("outlier_count", [0, 20])
def test_selection_finds_the_true_predictors_in_order_of_strength(rng, outlier_count):
    x = rng.normal(size=(1, 8, ROW_COUNT))
    x[0, 0] = 3 * x[0, 5] - 2 * x[0, 2] + x[0, 7] + rng.normal(0, 0.5, ROW_COUNT)
    x[0, 5, :outlier_count] = 200
    assert get_predictor_columns(transform_and_select(x), 0)[:3] == [5, 2, 7]


def test_independent_columns_get_no_predictors(rng):
    assert not transform_and_select(rng.normal(size=(1, 4, ROW_COUNT))).is_slot_used.any()


def test_a_duplicate_predictor_is_selected_once(rng):
    predictor, noise = rng.normal(size=(2, ROW_COUNT))
    selection = transform_and_select(stack_columns(predictor + noise, predictor, predictor))
    assert get_predictor_columns(selection, 0) == [1]


def test_products_are_modeled_on_the_log_scale_and_sums_are_not(rng):
    first, second = rng.lognormal(3, 0.7, (2, ROW_COUNT))
    noise = rng.normal(0, 0.02, ROW_COUNT)
    assert transform_and_select(
        stack_columns(first * second * np.exp(noise), first, second)
    ).uses_log_scale[0, 0]
    assert not transform_and_select(
        stack_columns(first + second + noise, first, second)
    ).uses_log_scale[0, 0]


def test_the_correlation_of_lognormal_columns_is_that_of_their_logarithms(rng):
    logarithms = rng.multivariate_normal([0, 0], [[1, -0.7], [-0.7, 1]], ROW_COUNT).T
    correlation = transform_and_select(np.exp(logarithms)[None]).correlation[0]
    # Downweighting distant rows attenuates it slightly. The raw values have correlation -0.29.
    assert_allclose(correlation, np.corrcoef(logarithms), atol=0.08)


def test_coefficients_match_least_squares_on_clean_data(regression_data):
    model, residuals = regress_on_other_columns(regression_data)
    response, predictors = regression_data[0, 0], regression_data[0, 1:].T
    expected = LinearRegression().fit(predictors, response)
    assert_allclose(model.slopes[0, 0], expected.coef_, atol=0.003)
    assert_allclose(model.intercept[0, 0], expected.intercept_, atol=0.003)
    assert_allclose(residuals[0, 0], response - expected.predict(predictors), atol=0.01)


def test_the_residual_scale_is_the_80th_percentile_of_absolute_noise(regression_data):
    model, _ = regress_on_other_columns(regression_data)
    expected = stats.halfnorm(scale=NOISE_SD).ppf(0.8)
    assert np.sqrt(model.residual_variance[0, 0]) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(
    ("column_index", "outlier_count", "shift"),
    [pytest.param(0, 200, 5, id="response"), pytest.param(1, 40, 100, id="leverage")],
)
def test_outliers_do_not_bias_the_coefficients(regression_data, column_index, outlier_count, shift):
    regression_data[0, column_index, :outlier_count] += shift
    model, _ = regress_on_other_columns(regression_data)
    assert_allclose(model.slopes[0, 0], SLOPES, atol=0.01)
    assert_allclose(model.intercept[0, 0], INTERCEPT, atol=0.01)


def test_category_effects_are_recovered(rng, regression_data):
    effects, levels = np.array([-1.0, 0.2, 0.8]), rng.integers(0, 3, ROW_COUNT)
    regression_data[0, 0] += effects[levels]
    model, _ = regress_on_other_columns(regression_data, levels + 1)
    offsets = evaluate_on_array(
        lambda row: model.compute_offset([row[0]]), stack_columns([1.0, 2.0, 3.0])
    )
    assert_allclose(offsets[0, 0], INTERCEPT + effects, atol=0.02)
    assert_allclose(model.slopes[0, 0], SLOPES, atol=0.01)


def test_an_irrelevant_category_is_shrunk_to_zero(rng, regression_data):
    model, _ = regress_on_other_columns(regression_data, rng.integers(1, 11, ROW_COUNT))
    assert_allclose(model.effects[0][0, 0], 0, atol=1e-9)


def test_a_missing_predictor_adds_its_explained_variance(regression_data):
    regression_data[0, 1, :400] = np.nan
    model, _ = regress_on_other_columns(regression_data)
    assert_allclose(model.slopes[0, 0], SLOPES, atol=0.01)
    # Predictor 1 is missing in the second row, and predictor 2 in the third. Both have variance 1.
    rows = stack_columns([0, 0, 0], [0, np.nan, 0], [0, 0, np.nan])
    variances = (
        evaluate_with_mask(lambda _, not_null: model.compute_residual_scale(not_null, []), rows)[
            0, 0
        ]
        ** 2
    )
    assert_allclose(variances[1:] - variances[0], SLOPES**2, rtol=0.1)


def test_regressions_with_different_predictor_counts_match_weighted_least_squares(rng):
    features, weights = rng.normal(size=(2, 6, 50)), rng.random((2, 3, 50))
    y = rng.normal(size=(2, 3, 50))
    indices = np.array([[[1, 5], [3, 0], [0, 0]], [[4, 2], [2, 0], [1, 3]]])
    predictor_counts = np.array([[2, 1, 0], [1, 2, 2]])
    is_slot_used = np.arange(2) < predictor_counts[..., None]
    selection = FeatureSelection(np.zeros((2, 3), bool), indices, is_slot_used, np.zeros(0))
    design = DesignMatrices(y, features, selection, has_effects=False)
    coefficients, residuals = design.solve_least_squares(weights)
    for cell in np.ndindex(2, 3):
        regressors = np.vstack([np.ones(50), features[cell[0], indices[cell][is_slot_used[cell]]]])
        expected = WLS(y[cell], regressors.T, weights[cell]).fit()
        padded = np.pad(expected.params, (0, 3 - len(regressors)))
        assert_allclose(coefficients[cell], padded, atol=1e-8)
        assert_allclose(residuals[cell], expected.resid, atol=1e-8)


def test_backfitting_converges_to_the_least_squares_fit_of_two_categories(rng):
    first = rng.integers(1, 4, ROW_COUNT)
    second = np.where(rng.random(ROW_COUNT) < 0.5, first, rng.integers(1, 4, ROW_COUNT))
    y = 2.0 * first - second**2 + rng.normal(0, NOISE_SD, ROW_COUNT)
    effects = CategoryEffects(np.array([[first, second]]), np.full((1, 2), -1), column_count=1)
    residuals = stack_columns(y - y.mean())
    for _ in range(20):
        effects.refit_tables(residuals, np.ones(residuals.shape))
    dummies = np.hstack([np.eye(4)[first], np.eye(4)[second]])
    expected = LinearRegression().fit(dummies, y).predict(dummies) - y.mean()
    assert_allclose(effects.cell_sums[0, 0], expected, atol=1e-3)
    assert_allclose(
        effects.tables[0][0, 0, first] + effects.tables[1][0, 0, second], expected, atol=1e-3
    )
    assert_allclose(residuals[0, 0], y - y.mean() - expected, atol=1e-3)
