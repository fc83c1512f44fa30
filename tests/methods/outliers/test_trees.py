"""Oblivious trees, and their boosting of the mean, the scale and predictable large residuals."""

from collections.abc import Iterable

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.tree import DecisionTreeRegressor

from duckoutlier.methods.outliers.arrays import evaluate_on_array
from duckoutlier.methods.outliers.boosting import (
    BoostedTrees,
    fit_boosted_trees,
    select_training_cells,
)
from duckoutlier.methods.outliers.trees import BinnedInputs, ObliviousTree, bin_inputs, grow_tree
from tests.methods.outliers.helpers import make_cell_mask, make_row_mask, stack_columns

ROW_COUNT = 4000


@pytest.fixture
def inputs(rng):
    return rng.uniform(-1, 1, (1, 3, ROW_COUNT))


def bin_all_rows(inputs, allowed_inputs=(0, 1, 2)) -> BinnedInputs:
    return bin_inputs(inputs, make_row_mask(inputs), np.array([[allowed_inputs]]))


def grow_column_tree(
    inputs, targets, depth, allowed_inputs=(0, 1, 2)
) -> tuple[ObliviousTree | None, np.ndarray]:
    targets = stack_columns(targets)
    return grow_tree(bin_all_rows(inputs, allowed_inputs), targets, make_cell_mask(targets), depth)


def boost_column(inputs, residuals) -> BoostedTrees:
    """Boost one column of unit scale. Its trees can split on inputs 1 and 2."""
    residuals = stack_columns(residuals)
    scale, resolution = np.ones(residuals.shape), np.full(residuals.shape, 1e-3)
    mask = make_cell_mask(residuals)
    return fit_boosted_trees(inputs, residuals, scale, resolution, mask, np.ones((1, 1, 1)))


def sum_predictions(trees: Iterable[ObliviousTree], inputs):
    return sum(
        (evaluate_on_array(tree.predict, inputs)[0, 0] for tree in trees), np.zeros(inputs.shape[2])
    )


def test_each_level_of_a_tree_sets_one_bit_of_the_leaf_index():
    tree = ObliviousTree(
        np.array([[[1, 0]]]), np.array([[[5.0, 0.0]]]), np.array([[[10.0, 20, 30, 40]]])
    )
    rows = stack_columns([-1.0, -1, 1, 1], [4.0, 6, 4, 6])
    assert sum_predictions([tree], rows).tolist() == [10, 20, 30, 40]


def test_bins_match_searchsorted_and_are_narrower_in_the_tails(inputs):
    data = bin_all_rows(inputs)
    assert_array_equal(data.bins[0, 1], np.searchsorted(data.edges[0, 1], inputs[0, 1]))
    counts = np.bincount(data.bins[0, 1])
    assert 0 < max(counts[0], counts[-1]) < counts[len(counts) // 2] / 2


def test_a_stump_matches_scikit_learn(rng, inputs):
    # With ten distinct values per input, binning loses no candidate split.
    inputs = np.floor(5 * inputs)
    targets = np.where(inputs[0, 2] > 1, 0.5, -0.2) + rng.normal(0, 0.1, ROW_COUNT)
    tree, _ = grow_column_tree(inputs, targets, depth=1)
    expected = DecisionTreeRegressor(max_depth=1, random_state=0).fit(inputs[0].T, targets)
    assert_allclose(sum_predictions([tree], inputs), expected.predict(inputs[0].T), rtol=0.01)


def test_a_tree_fits_an_interaction_and_stops_at_its_depth(rng, inputs):
    inputs = np.floor(5 * inputs)
    signal = 0.6 * ((inputs[0, 0] > -2) & (inputs[0, 2] > 0))
    tree, leaf_indices = grow_column_tree(inputs, signal + rng.normal(0, 0.1, ROW_COUNT), depth=5)
    predictions = sum_predictions([tree], inputs)
    assert sorted(tree.input_indices[0, 0]) == [0, 2]
    assert_allclose(predictions, signal, atol=0.02)
    assert_array_equal(tree.leaves[0, 0][leaf_indices[0, 0]], predictions)


def test_no_tree_is_grown_on_inputs_without_signal(inputs):
    tree, _ = grow_column_tree(inputs, inputs[0, 2], depth=3, allowed_inputs=(0, 1))
    assert tree is None


def test_boosting_fits_a_curve(rng, inputs):
    curve = 2 * np.sin(3 * inputs[0, 1])
    trees = boost_column(inputs, curve + rng.normal(0, 0.3, ROW_COUNT))
    error = sum_predictions(trees.mean_trees, inputs) - curve
    assert np.mean(error**2) < 0.05 * curve.var()


def test_boosting_recovers_a_ratio_of_standard_deviations(rng, inputs):
    is_noisy = inputs[0, 2] > 0
    trees = boost_column(inputs, rng.normal(0, np.where(is_noisy, 2, 0.5)))
    scales = np.exp(sum_predictions(trees.scale_trees, inputs))
    assert np.median(scales[is_noisy]) / np.median(scales[~is_noisy]) == pytest.approx(4, rel=0.15)


def test_predictable_large_residuals_widen_the_scale_only_in_their_region(rng, inputs):
    in_region = inputs[0, 1] > 0.8
    residuals = rng.normal(size=ROW_COUNT)
    residuals[in_region & (rng.random(ROW_COUNT) < 0.2)] = 40
    factors = np.exp(sum_predictions(boost_column(inputs, residuals).exception_trees, inputs))
    assert np.median(factors[in_region]) > 5
    assert_allclose(factors[inputs[0, 1] < 0.7], 1)


@pytest.mark.parametrize("outlier_count", [0, 40])
def test_noise_and_unpredictable_outliers_get_no_trees(rng, inputs, outlier_count):
    residuals = rng.normal(size=ROW_COUNT)
    residuals[:outlier_count] = 100
    assert boost_column(inputs, residuals) == ((), (), ())


def test_only_columns_with_enough_rows_are_boosted():
    training_mask = np.arange(300) < np.array([[[199], [200]]])
    assert select_training_cells(training_mask).sum(2).tolist() == [[0, 200]]
