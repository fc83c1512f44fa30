"""Prepare samples for a robust regression, and convert its coefficients to the original units.

The response is the last column, and the other columns are the predictors.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from duckoutlier.numerics import Array, criteria
from duckoutlier.numerics.elemental_starts import compute_class_ranks
from duckoutlier.numerics.fast_lts import (
    REGRESSION_PARTITION_ROWS,
    LtsSearch,
    solve_normal_equations,
)
from duckoutlier.numerics.fast_mcd import find_best_subset
from duckoutlier.numerics.raw_estimate import compute_subset_size, get_default_start_count
from duckoutlier.numerics.subsets import AugmentedRows, standardize_sample

# The search begins on the first rows, so this many rows of every class are moved to the front.
LEADING_ROWS_PER_CLASS = 5
# A wide design consists mostly of dummy columns, for which a few starts are enough.
MIN_START_COUNT = 20
# Iterative refinement removes the rounding error and the ridge of the normal equations.
REFINEMENT_STEPS = 3


class RobustLinearModel(NamedTuple):
    """A linear model whose residual is `weights @ (x - center)`."""

    center: Array
    """(group, column): a point on the regression hyperplane."""
    weights: Array
    """(group, column): the negated slopes, followed by 1 for the response."""
    column_scale: Array
    """(group, column): the typical deviation of each column from the center."""
    rounding_error: Array
    """(group,): the rounding error of a residual, within one `column_scale` of the center."""

    @classmethod
    def create_empty(cls, column_count: int) -> "RobustLinearModel":
        """Return a model with zero groups."""
        vector = np.zeros((0, column_count))
        return cls(vector, vector, vector, np.zeros(0))


@dataclass
class RegressionProblem:
    """The samples of a batch of groups that take the same steps in the search.

    The methods take `coefficients` of shape (group, term), which refer to the predictors in
    `rows`, and row `weights` of shape (group, row).
    """

    rows: AugmentedRows
    """The predictors, approximately decorrelated and without aliased ones, then the response."""
    classes: Array
    """(group, classification, row), as in `LtsSearch`."""
    group_row_count: Array
    """(group,): the number of rows in the whole group, of which `rows` may be a sample."""
    basis: Array
    """(group, term, column): maps a leading 1 and the standardized predictors to `rows`."""
    median: Array
    """(group, column)"""
    column_scale: Array
    """(group, column): the scale by which each column was standardized."""
    relative_precision: Array
    """The relative rounding error of each column's values."""
    row_magnitude: Array
    """(group, row): the largest absolute standardized predictor of each row, and at least 1."""

    @property
    def term_count(self) -> Array:
        """The number of coefficients that are not aliased, as (group,)."""
        return np.full(len(self.group_row_count), self.basis.shape[1])

    def search_subsets(
        self, search_class: type[LtsSearch], h: Array, start_count: int | None, seed: int
    ) -> Array:
        """Return the row weights of the best subset. A `start_count` of None is the default."""
        search = search_class(
            self.rows,
            h,
            self.term_count - 1,
            self.column_scale,
            criteria.compute_log_determinant,
            self.classes,
            is_small=bool(self.rows.row_count[0] <= REGRESSION_PARTITION_ROWS),
        )
        default_start_count = max(get_default_start_count(self.basis.shape[1]), MIN_START_COUNT)
        return find_best_subset(search, start_count or default_start_count, seed)

    def compute_support_size(self, support_fraction: float) -> Array:
        """Return h for the sample: the same fraction as in the whole group, rounded up."""
        group_h = compute_subset_size(self.group_row_count, self.term_count, support_fraction)
        return -(-group_h * self.rows.row_count // self.group_row_count)

    def compute_squared_residuals(self, coefficients: Array) -> Array:
        """Return the squared residuals as (group, row), with infinity for padding rows."""
        return np.where(self.rows.row_mask, self._compute_residuals(coefficients) ** 2, np.inf)

    def compute_weighted_step(self, coefficients: Array, weights: Array) -> Array:
        """Return the step from `coefficients` to the weighted least-squares solution."""
        x = self.rows.values[:, :-1]
        weighted_x = x * (weights / weights.sum(1, keepdims=True))[:, None]
        right_hand_side = weighted_x @ self._compute_residuals(coefficients)[..., None]
        return solve_normal_equations(weighted_x @ x.swapaxes(1, 2), right_hand_side)[..., 0]

    def fit_least_squares(self, weights: Array) -> Array:
        """Return the weighted least-squares coefficients."""
        coefficients = np.zeros(self.basis.shape[:2])
        for _ in range(REFINEMENT_STEPS):
            coefficients += self.compute_weighted_step(coefficients, weights)
        return coefficients

    def build_model(self, coefficients: Array, weights: Array) -> RobustLinearModel:
        """Convert `coefficients`, which were fitted with `weights`, to the original units."""
        standardized_coefficients = (coefficients[:, None] @ self.basis)[:, 0]
        slopes = (
            standardized_coefficients[:, 1:] * self.column_scale[:, -1:] / self.column_scale[:, :-1]
        )
        residual_weights = np.hstack([-slopes, np.ones((len(slopes), 1))])
        center = self.median.copy()
        center[:, -1] += standardized_coefficients[:, 0] * self.column_scale[:, -1]
        # If most responses are tied, the response's scale is that of the outliers. The rounding
        # error therefore uses the mean deviation of the fitted rows.
        inlier_scale = self.column_scale.copy()
        inlier_scale[:, -1] *= np.average(np.abs(self.rows.values[:, -1]), 1, weights)
        magnitude = np.abs(center) + inlier_scale
        rounding_error = (np.abs(residual_weights) * self.relative_precision * magnitude).sum(1)
        return RobustLinearModel(center, residual_weights, self.column_scale, rounding_error)

    def count_exact_rows(self, coefficients: Array, model: RobustLinearModel) -> Array:
        """Count the rows of each group whose residual is within the rounding error of `model`."""
        tolerance = (model.rounding_error / self.column_scale[:, -1])[:, None] * self.row_magnitude
        is_exact = np.abs(self._compute_residuals(coefficients)) <= tolerance
        return (is_exact & self.rows.row_mask).sum(1)

    def _compute_residuals(self, coefficients: Array) -> Array:
        return self.rows.values[:, -1] - (coefficients[:, None] @ self.rows.values[:, :-1])[:, 0]


def build_regression_problems(
    x: Array,
    sample_size: Array,
    group_row_count: Array,
    levels: Array,
    is_dummy: Array,
    relative_precision: Array,
) -> Iterator[tuple[Array, RegressionProblem]]:
    """Yield the group indices and the problem of each batch of groups that are searched together.

    The groups of a batch agree in their rank, in their classifications, and in being small.

    Args:
        x: The sampled predictors and the response, (group, column, row).
        sample_size: The number of rows in `x` before the padding, (group,).
        group_row_count: The number of rows in the whole group, (group,).
        levels: The level index of each factor, (group, factor, row).
        is_dummy: Whether each column of `x` encodes a factor level, (column,).
        relative_precision: The relative rounding error of each column's values.
    """
    z, median, column_scale = standardize_sample(x, sample_size)
    predictors = AugmentedRows(z[:, :-1], sample_size)
    scatter = predictors.compute_bounded_scatter()
    row_mask = predictors.row_mask[:, None]

    # A numeric predictor divides the rows into classes, as a factor does, if it has one value in
    # most rows or only two values.
    absolute_z = np.abs(z[:, :-1])
    is_mostly_constant = 2 * ((absolute_z == 0) & row_mask).sum(2) > sample_size[:, None]
    is_binary = (np.isclose(absolute_z, 1) | ~row_mask).all(2)
    is_discrete = (is_mostly_constant | is_binary) & scatter.is_free[:, 1:] & ~is_dummy[:-1]
    all_classes = np.concatenate(
        [levels, np.sign(z[:, :-1]) + 1], axis=1, dtype=np.int16, casting="unsafe"
    )
    is_classification = np.hstack([levels.any(2), is_discrete])

    group_keys = np.column_stack(
        [scatter.rank, sample_size <= REGRESSION_PARTITION_ROWS, is_classification]
    )
    batch_keys, batch_indices = np.unique(group_keys, axis=0, return_inverse=True)
    for batch_index, (term_count, _, *is_used) in enumerate(batch_keys.tolist()):
        groups = np.flatnonzero(batch_indices.ravel() == batch_index)
        whitener = scatter.whitener[groups] / scatter.whitener[groups, :1, :1]
        basis = whitener[scatter.is_free[groups]].reshape(len(groups), term_count, -1)
        values = np.concatenate([basis[:, 1:] @ predictors.values[groups], z[groups, -1:]], axis=1)
        classes = all_classes[groups][:, np.flatnonzero(is_used)]
        row_magnitude = absolute_z[groups].max(1, initial=1)[:, None]
        if classes.size:
            is_leading = (compute_class_ranks(classes) < LEADING_ROWS_PER_CLASS) & row_mask[
                groups, 0
            ]
            order = np.argsort(~is_leading, kind="stable")[:, None]
            values = np.take_along_axis(values, order, 2)
            classes = np.take_along_axis(classes, order, 2)
            row_magnitude = np.take_along_axis(row_magnitude, order, 2)
        problem = RegressionProblem(
            AugmentedRows(values, sample_size[groups]),
            classes,
            group_row_count[groups].astype(np.intp),
            basis,
            median[groups],
            column_scale[groups],
            relative_precision,
            row_magnitude[:, 0],
        )
        yield groups, problem
