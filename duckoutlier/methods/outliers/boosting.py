"""Boosting on the residuals of the linear models, for nonlinear means and varying scales."""

from typing import NamedTuple

import numpy as np

from duckoutlier.methods.outliers.arrays import (
    SortedValues,
    any_along_axis,
    compute_weighted_mean,
    sum_by_index,
    take_by_index,
)
from duckoutlier.methods.outliers.trees import (
    BinnedInputs,
    GrownTree,
    ObliviousTree,
    bin_inputs,
    grow_tree,
)
from duckoutlier.numerics import Array

# Trees find no structure in fewer rows.
MIN_ROW_COUNT = 200
# With more columns, the trees would cost more than the rest of the fit.
MAX_COLUMN_COUNT = 60
MAX_MEAN_TREE_COUNT = 2
MAX_MEAN_TREE_DEPTH = 5
MAX_SCALE_TREE_COUNT = 2
MAX_SCALE_TREE_DEPTH = 4
MAX_EXCEPTION_TREE_COUNT = 2
MAX_EXCEPTION_TREE_DEPTH = 4
# A column's trees split on at most this many other columns, the most correlated ones.
MAX_INPUT_COLUMN_COUNT = 14
# Residuals are clipped at this quantile of their magnitudes, so that trees cannot fit outliers.
CLIP_QUANTILE = 0.97
# One tree divides a residual scale by at most this factor.
MAX_SCALE_REDUCTION = 10.0
# A residual is large if it exceeds this multiple of the 90th percentile of the magnitudes.
LARGE_RESIDUAL_FACTOR = 2.0
# A leaf is an exception if at least this number and this fraction of its residuals are large.
# With lower limits, errors would excuse each other, and the leaves would vary with the sample.
MIN_LARGE_RESIDUAL_COUNT = 7
MIN_LARGE_RESIDUAL_FRACTION = 0.12
# In such a leaf, the log scale grows by the large residuals' mean log excess plus this margin.
EXCEPTION_MARGIN = 0.3
# Prevents division by zero where a column is fitted exactly.
EPSILON = 1e-6


class BoostedTrees(NamedTuple):
    mean_trees: tuple[ObliviousTree, ...]
    """Trees that add to the linear model's prediction."""
    scale_trees: tuple[ObliviousTree, ...]
    """Trees that add to the logarithm of the residual scale."""
    exception_trees: tuple[ObliviousTree, ...]
    """Trees that increase the log scale where large residuals are predictable."""


def select_training_cells(training_mask: Array) -> Array:
    """Return the part of `training_mask`, of shape (group, column, row), that trees are fitted on.
    It is empty for a column with too few rows, and for a table with too many columns."""
    has_enough_rows = training_mask.sum(2, keepdims=True) >= MIN_ROW_COUNT
    return training_mask & has_enough_rows & (training_mask.shape[1] <= MAX_COLUMN_COUNT)


def fit_boosted_trees(
    inputs: Array,
    residuals: Array,
    residual_scale: Array,
    resolution: Array,
    training_mask: Array,
    correlation: Array,
) -> BoostedTrees:
    """Fit the mean, scale and exception trees of every column, in that order.

    Args:
        inputs: (group, 3 * column, row): the cells on the log scale, then the linear predictions,
            then the offsets from the intercept and the category effects.
        residuals: (group, column, row): the residuals of the linear models.
        residual_scale: (group, column, row): their scale according to the linear models.
        resolution: (group, column, row): the size of a rounding error.
        training_mask: The result of `select_training_cells`.
        correlation: (group, column, column): the correlations of the columns.
    """
    binned_inputs = bin_inputs(
        inputs, any_along_axis(training_mask, 1), _select_inputs(correlation)
    )

    mean_trees: list[ObliviousTree] = []
    for _ in range(MAX_MEAN_TREE_COUNT):
        tree, leaf_indices = _fit_mean_tree(binned_inputs, residuals, training_mask)
        if tree is None:
            break
        mean_trees.append(tree)
        residuals = residuals - take_by_index(tree.leaves, leaf_indices)

    scale_trees: list[ObliviousTree] = []
    exception_trees: list[ObliviousTree] = []
    for fit_tree, trees, max_tree_count in (
        (_fit_scale_tree, scale_trees, MAX_SCALE_TREE_COUNT),
        (_fit_exception_tree, exception_trees, MAX_EXCEPTION_TREE_COUNT),
    ):
        for _ in range(max_tree_count):
            magnitudes = (np.abs(residuals) + resolution) / (residual_scale + resolution)
            tree, leaf_indices = fit_tree(binned_inputs, magnitudes, training_mask)
            if tree is None:
                break
            trees.append(tree)
            residual_scale = residual_scale * take_by_index(np.exp(tree.leaves), leaf_indices)
    return BoostedTrees(tuple(mean_trees), tuple(scale_trees), tuple(exception_trees))


def _fit_mean_tree(inputs: BinnedInputs, residuals: Array, training_mask: Array) -> GrownTree:
    """Fit a tree to the clipped `residuals`."""
    limit = (
        SortedValues(np.abs(residuals), training_mask).get_quantile(CLIP_QUANTILE)[..., None]
        + EPSILON
    )
    tree, leaf_indices = grow_tree(
        inputs, np.clip(residuals / limit, -1, 1), training_mask, MAX_MEAN_TREE_DEPTH
    )
    if tree is None:
        return None, leaf_indices
    return tree._replace(leaves=tree.leaves * limit), leaf_indices


def _fit_scale_tree(inputs: BinnedInputs, magnitudes: Array, training_mask: Array) -> GrownTree:
    """Fit a tree whose leaves are the log ratio of their mean magnitude to the overall mean."""
    limit = SortedValues(magnitudes, training_mask).get_quantile(CLIP_QUANTILE)[..., None] + EPSILON
    magnitudes = np.minimum(magnitudes / limit, 1)
    mean_magnitude = compute_weighted_mean(magnitudes, training_mask)[..., None] + EPSILON
    tree, leaf_indices = grow_tree(
        inputs, magnitudes - mean_magnitude, training_mask, MAX_SCALE_TREE_DEPTH
    )
    if tree is None:
        return None, leaf_indices
    ratios = np.maximum(1 + tree.leaves / mean_magnitude, 1 / MAX_SCALE_REDUCTION)
    return tree._replace(leaves=np.log(ratios)), leaf_indices


def _fit_exception_tree(inputs: BinnedInputs, magnitudes: Array, training_mask: Array) -> GrownTree:
    """Fit a tree that widens the scale where the other cells predict large residuals.

    Such residuals, as for flights that land after midnight, are errors of the model and not of
    the data.
    """
    upper_decile = SortedValues(magnitudes, training_mask).get_quantile(0.9)
    threshold = np.maximum(LARGE_RESIDUAL_FACTOR * upper_decile, 1)[..., None]
    is_large = training_mask & (magnitudes > threshold)
    can_have_exception = is_large.sum(2, keepdims=True) >= MIN_LARGE_RESIDUAL_COUNT
    targets: Array = is_large - compute_weighted_mean(is_large, training_mask)[..., None]
    tree, leaf_indices = grow_tree(
        inputs, targets, training_mask & can_have_exception, MAX_EXCEPTION_TREE_DEPTH
    )
    if tree is None:
        return None, leaf_indices

    log_excess = np.log(np.maximum(magnitudes / threshold, 1)) * is_large
    large_counts, row_counts, excess_sums = (
        sum_by_index(leaf_indices, weights * 1.0, tree.leaves.shape[2])
        for weights in (is_large, training_mask, log_excess)
    )
    min_counts = np.maximum(MIN_LARGE_RESIDUAL_COUNT, MIN_LARGE_RESIDUAL_FRACTION * row_counts)
    is_proper_subset = row_counts < training_mask.sum(2)[..., None]
    is_exception = (large_counts >= min_counts) & is_proper_subset
    if not is_exception.any():
        return None, leaf_indices
    leaves = np.where(is_exception, excess_sums / large_counts + EXCEPTION_MARGIN, 0)
    return tree._replace(leaves=leaves), leaf_indices


def _select_inputs(correlation: Array) -> Array:
    """Return the indices of the inputs that each column may split on, as (group, column, slot).

    They are the column's linear prediction and its offset, then the most correlated other columns.
    """
    group_count, column_count, _ = correlation.shape
    similarity = np.round(np.abs(correlation), 6) - 2 * np.eye(column_count)
    other_count = min(column_count - 1, MAX_INPUT_COLUMN_COUNT)
    other_columns = np.argsort(-similarity, kind="stable")[..., :other_count]
    model_inputs = np.arange(column_count)[:, None] + np.array([column_count, 2 * column_count])
    model_inputs = np.broadcast_to(model_inputs, (group_count, column_count, 2))
    return np.concatenate([model_inputs, other_columns], 2)
