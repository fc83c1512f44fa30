"""The conditional model of each column, and the marginal and conditional scores of each cell."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from duckoutlier.methods.outliers.arrays import SortedValues, evaluate_on_array
from duckoutlier.methods.outliers.cell_model import CellModel, combine_scores, fit_cell_model
from duckoutlier.methods.outliers.conditional_model import fit_conditional_model
from duckoutlier.methods.outliers.fences import ColumnFences
from duckoutlier.methods.outliers.transforms import transform_columns
from tests.methods.outliers.helpers import (
    evaluate_with_mask,
    get_indices,
    make_cell_mask,
    make_labels,
    make_row_mask,
    stack_columns,
)

ROW_COUNT = 4000


def compute_studentized_residuals(*columns):
    """Return the residuals of column 0 given the others, in units of their fitted scale."""
    x = stack_columns(*columns)
    mask = make_cell_mask(x)
    transforms = transform_columns(x, mask, SortedValues(x, mask))
    _, residuals = fit_conditional_model(
        x, transforms, mask, make_row_mask(x), make_labels(x), (), np.zeros(x.shape[:2])
    )
    return residuals[0, 0]


def fit_without_fences(
    x, *label_columns, is_measured=True
) -> tuple[CellModel, np.ndarray, np.ndarray]:
    """Return the model, and the marginal and conditional -log10(p) of every cell of `x`."""
    column_count = x.shape[1]
    fences = ColumnFences(np.full((1, column_count), -np.inf), np.full((1, column_count), np.inf))
    is_measured, is_time = np.broadcast_to(is_measured, column_count), np.zeros(column_count, bool)
    labels = make_labels(x, *label_columns)
    return fit_cell_model(x, make_cell_mask(x), labels, fences, is_measured, is_time)


def score_cells(model: CellModel, x, field):
    """Return one `field` of the cell scores of new rows, with shape (column, row)."""
    threshold = np.array([3.0])
    return evaluate_with_mask(
        lambda *row: getattr(model.score_cells(*row, [], threshold), field), x
    )[0]


@pytest.fixture
def bivariate_normal(rng):
    """Unit variances and correlation 0.8, so E[x0 | x1] = 0.8 x1 with standard deviation 0.6."""
    return rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], ROW_COUNT).T[None]


def test_residuals_recover_the_noise_around_a_curve(rng):
    predictor, noise = rng.uniform(-3, 3, ROW_COUNT), rng.normal(size=ROW_COUNT)
    residuals = compute_studentized_residuals(np.cos(predictor) + 0.2 * noise, predictor)
    # The residuals of a straight line would have correlation 0.28 with the noise.
    assert stats.pearsonr(residuals, noise).statistic > 0.75


def test_residuals_recover_heteroscedastic_noise(rng):
    predictor, noise = rng.uniform(-1, 1, ROW_COUNT), rng.normal(size=ROW_COUNT)
    residuals = compute_studentized_residuals(np.where(predictor > 0, 4, 1) * noise, predictor)
    assert residuals[predictor > 0].std() / residuals[predictor <= 0].std() < 1.6


def test_residuals_recover_the_noise_around_the_effects_of_an_integer_code(rng):
    codes, noise = rng.integers(0, 150, ROW_COUNT), rng.normal(size=ROW_COUNT)
    residuals = compute_studentized_residuals(rng.normal(0, 10, 150)[codes] + noise, codes * 1.0)
    assert stats.pearsonr(residuals, noise).statistic > 0.9


def test_expected_values_are_the_conditional_means(bivariate_normal):
    model, _, _ = fit_without_fences(bivariate_normal)
    predictor = np.array([-1.5, 0, 0.5, 2])
    expected_values = score_cells(model, stack_columns(np.zeros(4), predictor), "expected")
    assert_allclose(expected_values[0], 0.8 * predictor, atol=0.08)


def test_expected_values_are_clipped_to_the_observed_range(bivariate_normal):
    model, _, _ = fit_without_fences(bivariate_normal)
    expected_values = score_cells(model, stack_columns([0.0, 0.0], [-50.0, 50.0]), "expected")
    column = bivariate_normal[0, 0]
    assert_allclose(expected_values[0], [column.min(), column.max()], rtol=0.25)


def test_p_values_match_the_marginal_and_conditional_normal_distributions(bivariate_normal):
    model, _, _ = fit_without_fences(bivariate_normal)
    z = stats.norm.isf(1e-3 / 2)
    marginal = score_cells(model, stack_columns([z], [0.8 * z]), "marginal")
    conditional = score_cells(model, stack_columns([0.8 * -1 + 0.6 * z], [-1.0]), "conditional")
    assert marginal[0, 0] == pytest.approx(3, abs=0.6)
    assert conditional[0, 0] == pytest.approx(3, abs=0.6)


def test_scoring_reproduces_the_scores_of_the_fit(bivariate_normal):
    model, marginal, conditional = fit_without_fences(bivariate_normal)
    assert_allclose(score_cells(model, bivariate_normal, "marginal"), marginal[0], atol=1e-6)
    assert_allclose(score_cells(model, bivariate_normal, "conditional"), conditional[0], atol=1e-6)


def test_the_prefilter_keeps_every_row_above_the_threshold(rng, bivariate_normal):
    model, _, _ = fit_without_fences(bivariate_normal)
    rows = rng.uniform(-4, 4, (1, 2, 2000))
    is_above = score_cells(model, rows, "neg_log_p").max(0) - np.log10(2) > 3
    is_candidate = score_cells(model, rows, "may_exceed_threshold")[0]
    assert is_above.any()
    assert not is_candidate.all()
    assert get_indices(is_above & ~is_candidate) == []


def test_a_missing_cell_scores_zero(bivariate_normal):
    model, _, _ = fit_without_fences(bivariate_normal)
    scores = score_cells(model, stack_columns([10.0], [np.nan]), "neg_log_p")
    assert scores[0, 0] > 6
    assert scores[1, 0] == 0


def test_constant_and_identifier_columns_are_not_scored_or_counted(rng):
    x = stack_columns(*rng.normal(size=(4, 500)), np.full(500, 7.0))
    model, marginal, conditional = fit_without_fences(
        x, is_measured=[True, True, True, False, True]
    )
    assert get_indices(marginal.any(2)) == get_indices(conditional.any(2)) == [0, 1, 2]
    assert_allclose(model.bonferroni_correction, np.log10(3))


def test_a_category_exempts_its_extreme_values_from_the_marginal_score(rng):
    x = rng.normal(size=(1, 2, 1000))
    x[0, 0, :8] += 20
    _, without_category, _ = fit_without_fences(x)
    _, with_category, _ = fit_without_fences(x, np.repeat([2, 1], [8, 992]))
    assert without_category[0, 0, :8].min() > 4
    assert with_category[0, 0, :8].max() < 3


def test_the_combined_score_lies_between_the_maximum_and_the_sum(rng):
    scores = rng.uniform(0, 10, (1, 2, 100))
    result = evaluate_on_array(lambda row: combine_scores(row[0], row[1]), scores)[:, 0]
    assert (result >= scores.max(1)).all()
    assert (result <= scores.sum(1)).all()
    combined_equal_scores = evaluate_on_array(lambda row: combine_scores(row, row), scores)
    assert (combined_equal_scores > scores).all()
