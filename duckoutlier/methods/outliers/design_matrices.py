"""The design matrices of every column's regression, and their weighted least squares."""

from typing import NamedTuple

import numpy as np

from duckoutlier.methods.outliers.feature_selection import FeatureSelection
from duckoutlier.numerics import Array

# This keeps the equations solvable when the fit is exact.
RELATIVE_RIDGE = 1e-10
# In a fit with categories, the index of the regressor that holds the sum of their effects.
EFFECT_REGRESSOR = 1


class _DesignStack(NamedTuple):
    """The regressions that have the same number of predictors."""

    groups: Array
    columns: Array
    """These two have an element for each regression."""
    responses: Array
    """(regression, row)."""
    regressors: Array
    """(regression, regressor, row)."""


class DesignMatrices:
    """One regression for each group and column. Most use few of the predictor slots, so they are
    stacked by their number of predictors, and no time is spent on an unused slot.

    The intercept is the first regressor. With `has_effects`, the sum of the category effects is
    the second, because backfitting alone converges slowly if they are correlated with a predictor.

    Args:
        y: (group, column, row): the responses.
        features: (group, feature, row): the values that `selection` indexes.
        selection: Each column's predictors.
        has_effects: Whether there are category effects.

    Attributes:
        first_slope: The index of the first predictor among the regressors.
    """

    def __init__(
        self, y: Array, features: Array, selection: FeatureSelection, has_effects: bool
    ) -> None:
        self.first_slope = 2 if has_effects else 1
        self._shape = y.shape
        self._predictor_indices = selection.predictor_indices
        self._stacks = []
        predictor_counts = selection.is_slot_used.sum(2)
        for predictor_count in np.unique(predictor_counts).tolist():
            groups, columns = np.nonzero(predictor_counts == predictor_count)
            indices = selection.predictor_indices[groups, columns, :predictor_count]
            constants = np.ones((len(groups), self.first_slope, y.shape[2]))
            regressors = np.concatenate([constants, features[groups[:, None], indices]], 1)
            self._stacks.append(_DesignStack(groups, columns, y[groups, columns], regressors))

    def compute_leverage(self, feature_limits: Array) -> Array:
        """Return the largest ratio of a row's predictors to their `feature_limits`, which have
        shape (group, feature). The result has shape (group, column, row), and is at least 1."""
        leverage = np.empty(self._shape)
        for groups, columns, _, regressors in self._stacks:
            ratios = np.abs(regressors[:, self.first_slope :])
            indices = self._predictor_indices[groups, columns, : ratios.shape[1]]
            ratios /= feature_limits[groups[:, None], indices, None]
            leverage[groups, columns] = ratios.max(1, initial=1)
        return leverage

    def set_effect_sums(self, effect_sums: Array) -> None:
        """Set the regressor `EFFECT_REGRESSOR` to `effect_sums`, of shape (group, column, row)."""
        for groups, columns, _, regressors in self._stacks:
            regressors[:, EFFECT_REGRESSOR] = effect_sums[groups, columns]

    def solve_least_squares(self, weights: Array) -> tuple[Array, Array]:
        """Return the coefficients as (group, column, regressor), with 0 for an unused slot, and
        the residuals. Those have the shape of `weights`, which is (group, column, row)."""
        regressor_count = self.first_slope + self._predictor_indices.shape[2]
        coefficients = np.zeros((*self._shape[:2], regressor_count))
        residuals = np.empty(self._shape)
        for groups, columns, responses, regressors in self._stacks:
            weighted = regressors * weights[groups, columns, None]
            gram = weighted @ regressors.swapaxes(1, 2)
            gram += RELATIVE_RIDGE * (gram[:, :1, :1] + 1) * np.eye(gram.shape[1])
            solutions = np.linalg.solve(gram, weighted @ responses[..., None])[..., 0]
            coefficients[groups, columns, : gram.shape[1]] = solutions
            residuals[groups, columns] = responses - (solutions[:, None] @ regressors)[:, 0]
        return coefficients, residuals
