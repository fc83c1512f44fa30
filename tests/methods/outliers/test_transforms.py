"""The standardizing and logarithmic transforms of a column."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from duckoutlier.methods.outliers.arrays import SortedValues, evaluate_on_array
from duckoutlier.methods.outliers.transforms import TransformedSample, transform_columns
from tests.methods.outliers.helpers import make_cell_mask, make_quantile_grid, stack_columns

NORMAL_SCORES = make_quantile_grid(2001)
COLUMNS = {
    "normal": 50 + 10 * NORMAL_SCORES,
    "lognormal": 100 * np.exp(NORMAL_SCORES),
    "signed": make_quantile_grid(2001, stats.t(3)),
    "counts": make_quantile_grid(2001, stats.poisson(3)),
}


def fit_transforms(column) -> TransformedSample:
    x = stack_columns(column)
    not_null = ~np.isnan(x)
    return transform_columns(x, not_null, SortedValues(x, not_null))


def test_a_normal_column_is_standardized_to_its_z_scores():
    assert_allclose(fit_transforms(COLUMNS["normal"]).standardized[0, 0], NORMAL_SCORES, atol=0.1)


def test_a_lognormal_column_is_transformed_to_its_normal_scores():
    # The logarithm is slightly shifted, which compresses the lowest values.
    is_central = np.abs(NORMAL_SCORES) < 2.5
    transformed = fit_transforms(COLUMNS["lognormal"]).log_transformed[0, 0]
    assert_allclose(transformed[is_central], NORMAL_SCORES[is_central], atol=0.15)


@pytest.mark.parametrize(("name", "expected"), [("normal", False), ("lognormal", True)])
def test_the_logarithm_is_chosen_only_where_it_normalizes(name, expected):
    transforms = fit_transforms(COLUMNS[name])
    assert (
        transforms.prefers_log_scale(make_cell_mask(transforms.log_transformed)).item() is expected
    )


@pytest.mark.parametrize("name", COLUMNS)
def test_the_transform_is_increasing_and_invertible_beyond_the_fitted_range(name):
    scale = fit_transforms(COLUMNS[name]).transform
    standardized = stack_columns(np.linspace(-50, 50, 201))
    transformed = evaluate_on_array(scale.apply_log, standardized)
    assert (np.diff(transformed) > 0).all()
    assert_allclose(evaluate_on_array(scale.invert_log, transformed), standardized, atol=1e-8)


@pytest.mark.parametrize("name", COLUMNS)
def test_the_log_jacobian_matches_a_finite_difference(name):
    scale, step = fit_transforms(COLUMNS[name]).transform, 1e-6
    points = stack_columns(np.array([-0.2, 0.5, 3, 20]))
    difference = evaluate_on_array(scale.apply_log, points + step) - evaluate_on_array(
        scale.apply_log, points - step
    )
    assert_allclose(scale.compute_log_jacobian(points), np.log(difference / (2 * step)), atol=1e-5)


def test_missing_cells_become_zero_and_do_not_affect_the_others():
    complete = fit_transforms(COLUMNS["lognormal"])
    incomplete = fit_transforms(np.append(COLUMNS["lognormal"], [np.nan] * 500))
    assert_allclose(
        incomplete.log_transformed[0, 0], np.append(complete.log_transformed[0, 0], [0] * 500)
    )


@pytest.mark.parametrize("value", [0.0, -4.0, 7.0])
def test_a_constant_column_is_transformed_to_zero(value):
    assert_allclose(fit_transforms(np.full(50, value)).log_transformed, 0, atol=1e-9)
