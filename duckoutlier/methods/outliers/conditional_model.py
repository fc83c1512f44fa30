"""The conditional model of each column given the rest of its row.

It consists of a linear model, boosted trees on its residuals, and a tail distribution.
"""

from typing import NamedTuple

import numpy as np

from duckoutlier.expressions.nodes import Expression, Operand, clip, exp, maximum, stack, where
from duckoutlier.methods.coarsening import round_upward
from duckoutlier.methods.outliers.arrays import (
    SortedValues,
    any_along_axis,
    evaluate_on_array,
    evaluate_on_arrays,
)
from duckoutlier.methods.outliers.boosting import (
    BoostedTrees,
    fit_boosted_trees,
    select_training_cells,
)
from duckoutlier.methods.outliers.cycles import wrap_residuals
from duckoutlier.methods.outliers.feature_selection import select_features
from duckoutlier.methods.outliers.linear_model import LinearModel, fit_linear_model
from duckoutlier.methods.outliers.missingness import widen_for_missing_predictors
from duckoutlier.methods.outliers.numeric_categories import (
    NumericCategories,
    find_numeric_categories,
)
from duckoutlier.methods.outliers.residual_tails import fit_residual_tail
from duckoutlier.methods.outliers.surrogates import Surrogates, fit_surrogates
from duckoutlier.methods.outliers.tails import TailDistribution
from duckoutlier.methods.outliers.transforms import TransformedSample
from duckoutlier.methods.outliers.trees import ObliviousTree
from duckoutlier.numerics import Array

# The predictors are fitted on this many leading rows of the sample. Only the tails need all rows.
MAX_TRAINING_ROW_COUNT = 8000
# The trees' input for a cell that is not valid. It lies below all standardized values.
MISSING_INPUT = -1e13
# The rounding error of a cell, as a fraction of its column's resolution.
ROUNDING_ERROR_FRACTION = 0.3
# No row's residual scale is trusted to be below this fraction of the median scale.
MIN_RELATIVE_RESIDUAL_SCALE = 0.2
# A difference of about this many standard deviations of the column does not matter, however exact
# the other rows are, so it is added to every residual scale.
MIN_RESIDUAL_SCALE = 0.01
# A prediction outside the column's range is uncertain by this fraction of its distance from it.
EXTRAPOLATION_ERROR_FRACTION = 1.0
# That range omits this fraction of the cells at each end.
RANGE_TRIMMED_FRACTION = 0.002
# Its ends are rounded outward by up to this many standard deviations, so that a stored model
# reveals no row's value.
MAX_RANGE_ROUNDING = 1 / 32


class RowFeatures(NamedTuple):
    """One row's inputs to the conditional model. A cell that is not valid is 0 on both scales."""

    standardized: Expression
    log_transformed: Expression
    is_valid: Expression
    labels: list[Expression]
    """The labels of the text categories, followed by those of the numeric categories."""


class ResolutionModel(NamedTuple):
    """The error that even a perfect model would have. All fields have shape (group, column)."""

    at_median: Array
    """The rounding error at the column's median, on the scale of the prediction."""
    decay: Array
    """The rate at which the rounding error shrinks along a log scale, or 0."""
    min_prediction: Array
    max_prediction: Array
    """The column's trimmed range, on the scale of the prediction."""

    def compute_error(self, predictions: Expression) -> Expression:
        """Return the rounding error at `predictions`, plus the error of extrapolating to them."""
        clipped = clip(predictions, self.min_prediction, self.max_prediction)
        decayed = exp(clipped * -self.decay) * self.at_median
        rounding_error = where(any_along_axis(self.decay > 0, 1), decayed, self.at_median)
        return rounding_error + abs(predictions - clipped) * EXTRAPOLATION_ERROR_FRACTION


class CellPredictor(NamedTuple):
    """Predicts the mean and the residual scale of each cell, on its column's selected scale."""

    linear_model: LinearModel
    resolution: ResolutionModel
    trees: BoostedTrees
    surrogates: Surrogates | None = None

    def _adjust_for_missing(self, features: RowFeatures) -> tuple[Operand, Operand, Operand]:
        """Return the results of `Surrogates.compute_adjustments`, which are 0 without any."""
        if not self.surrogates:
            return 0.0, 0.0, 0.0
        both_scales = stack(features.standardized, features.log_transformed)
        return self.surrogates.compute_adjustments(both_scales, features.is_valid)

    def predict_linear(
        self, features: RowFeatures
    ) -> tuple[Expression, Expression, Expression, Expression]:
        """Return the linear model's predictions, their residual scale, their resolution error, and
        the inputs of the trees."""
        return self._predict_linear(features, *self._adjust_for_missing(features)[:2])

    def _predict_linear(
        self, features: RowFeatures, surrogate_terms: Operand, explained_variance: Operand
    ) -> tuple[Expression, Expression, Expression, Expression]:
        offsets = self.linear_model.compute_offset(features.labels)
        predictions = (
            self.linear_model.apply_slopes(stack(features.standardized, features.log_transformed))
            + offsets
            + surrogate_terms
        )
        residual_scale = self.linear_model.compute_residual_scale(
            features.is_valid, features.labels, explained_variance
        )
        cells = where(features.is_valid, features.log_transformed, MISSING_INPUT)
        tree_inputs = stack(cells, predictions, offsets)
        return predictions, residual_scale, self.resolution.compute_error(predictions), tree_inputs

    def predict(
        self, features: RowFeatures
    ) -> tuple[Expression, Expression, Expression, Expression]:
        """Return the boosted predictions, their residual scale, that scale without the exception
        trees, and their resolution error."""
        surrogate_terms, explained_variance, min_scale = self._adjust_for_missing(features)
        predictions, linear_scale, resolution, tree_inputs = self._predict_linear(
            features, surrogate_terms, explained_variance
        )
        predictions = sum(
            (tree.predict(tree_inputs) for tree in self.trees.mean_trees), predictions
        )
        base_scale = _apply_scale_trees(linear_scale, self.trees.scale_trees, tree_inputs)
        # The trees may have seen no row that lacks the main predictor.
        base_scale = maximum(base_scale, min_scale)
        residual_scale = _apply_scale_trees(base_scale, self.trees.exception_trees, tree_inputs)
        return predictions, residual_scale, base_scale, resolution


def _apply_scale_trees(
    scale: Expression, trees: tuple[ObliviousTree, ...], inputs: Expression
) -> Expression:
    """Multiply `scale` by the exponential of the sum of the `trees`."""
    if not trees:
        return scale
    first, *others = (tree.predict(inputs) for tree in trees)
    return scale * exp(sum(others, first))


class ConditionalModel(NamedTuple):
    uses_log_scale: Array
    """(group, column): whether the column is predicted on the log scale."""
    numeric_categories: NumericCategories | None
    predictor: CellPredictor
    min_residual_scale: Array
    """(group, column): a floor that is added to every residual scale."""
    tail: TailDistribution
    """The distribution of the studentized residuals."""
    correlation: Array
    """(group, column, column): robust correlations on the log scale."""
    periods: Array | None = None
    """(group, column): the standardized period of a cyclic column, or 0. None without any."""

    def select_responses(self, features: RowFeatures) -> Expression:
        """Return each cell on the scale on which it is predicted."""
        return where(self.uses_log_scale, features.log_transformed, features.standardized)

    def compute_residuals(self, features: RowFeatures) -> tuple[Expression, Expression, Expression]:
        """Return each cell's studentized residual, a bound on it that skips the exception trees
        and so is cheaper to compute, and the cell's prediction."""
        predictions, residual_scale, base_scale, resolution = self.predictor.predict(features)
        residuals = wrap_residuals(self.select_responses(features) - predictions, self.periods)
        scale_floor = resolution + self.min_residual_scale
        return (
            residuals / (residual_scale + scale_floor),
            residuals / (base_scale + scale_floor),
            predictions,
        )


def fit_conditional_model(
    x: Array,
    transformed: TransformedSample,
    is_valid: Array,
    training_rows: Array,
    labels: Array,
    time_indices: tuple[int, ...],
    periods: Array,
) -> tuple[ConditionalModel, Array]:
    """Fit the conditional model of every column.

    Args:
        x: (group, column, row): the sample.
        transformed: The same cells, standardized and log-transformed.
        is_valid: (group, column, row): the cells that have a usable value.
        training_rows: (group, row): the rows to fit on.
        labels: (group, category, row): the rows' labels in the text categories.
        time_indices: The indices of the time columns.
        periods: (group, column): the period of a cyclic column, and otherwise 0.

    Returns:
        The model, and the studentized residuals of all rows as (group, column, row).
    """
    leading = np.s_[..., :MAX_TRAINING_ROW_COUNT]
    training_mask = is_valid & training_rows[:, None]
    features = np.concatenate(
        [transformed.standardized[leading], transformed.log_transformed[leading]], 1
    )
    standardized_periods = periods / transformed.transform.unit if periods.any() else None
    # A period applies only to the linear scale.
    mean_log_jacobian = np.where(periods > 0, -np.inf, transformed.mean_log_jacobian)
    selection = select_features(
        features, is_valid[leading], training_rows[leading], mean_log_jacobian
    )
    y = np.where(
        selection.uses_log_scale[..., None], transformed.log_transformed, transformed.standardized
    )

    # The linear models are refitted if numeric categories explain some of their residuals.
    regression_inputs = y[leading], features, is_valid[leading], training_rows[leading], selection
    label_sources = np.full(labels.shape[:2], -1)
    linear_model, residuals = fit_linear_model(*regression_inputs, labels[leading], label_sources)
    numeric_categories = find_numeric_categories(
        x[leading], is_valid[leading], residuals, training_mask[leading], time_indices
    )
    if numeric_categories:
        numeric_labels = _compute_numeric_labels(numeric_categories, x, is_valid)
        labels = np.concatenate([labels, numeric_labels], 1)
        label_sources = np.concatenate(
            [label_sources, numeric_categories.get_column_indices(x.shape[1])], 1
        )
        linear_model, _ = fit_linear_model(*regression_inputs, labels[leading], label_sources)

    def compute_errors(responses: Array, predictions: Array) -> Array:
        errors = responses - predictions
        if standardized_periods is None:
            return errors
        return evaluate_on_array(lambda row: wrap_residuals(row, standardized_periods), errors)

    def build_features(
        standardized: Expression,
        log_transformed: Expression,
        validity: Expression,
        row_labels: Expression,
    ) -> RowFeatures:
        label_list = [row_labels[index] for index in range(labels.shape[1])]
        return RowFeatures(standardized, log_transformed, validity > 0.0, label_list)

    feature_arrays = transformed.standardized, transformed.log_transformed, is_valid, labels
    sorted_responses = SortedValues(y[leading], training_mask[leading])
    resolution_model = _fit_resolution(transformed, selection.uses_log_scale, sorted_responses)
    linear_predictor = CellPredictor(
        linear_model,
        resolution_model,
        BoostedTrees((), (), ()),
        fit_surrogates(linear_model, features, training_mask[leading]),
    )
    predictor = linear_predictor
    if (tree_mask := select_training_cells(training_mask[leading])).any():
        predictions, residual_scale, resolution, tree_inputs = evaluate_on_arrays(
            lambda *row: linear_predictor.predict_linear(build_features(*row)),
            *(array[leading] for array in feature_arrays),
        )
        trees = fit_boosted_trees(
            tree_inputs,
            compute_errors(y[leading], predictions),
            residual_scale,
            resolution + MIN_RESIDUAL_SCALE,
            tree_mask,
            selection.correlation,
        )
        predictor = linear_predictor._replace(trees=trees)

    predictions, residual_scale, _, resolution = evaluate_on_arrays(
        lambda *row: predictor.predict(build_features(*row)), *feature_arrays
    )
    median_scale = SortedValues(residual_scale, training_mask).get_quantile(0.5)
    min_scale = MIN_RESIDUAL_SCALE + MIN_RELATIVE_RESIDUAL_SCALE * median_scale
    errors = compute_errors(y, predictions)
    scale_floor = resolution + min_scale[..., None]
    widened_model = widen_for_missing_predictors(
        linear_model, errors / (residual_scale + scale_floor), is_valid, training_mask
    )
    if widened_model:
        predictor = predictor._replace(linear_model=widened_model)
        # The scale changes only in rows that lack a cell.
        incomplete = np.s_[..., np.flatnonzero(~is_valid.all((0, 1)))]
        residual_scale = residual_scale.copy()
        (residual_scale[incomplete],) = evaluate_on_arrays(
            lambda *row: predictor.predict(build_features(*row))[1:2],
            *(array[incomplete] for array in feature_arrays),
        )
    studentized = errors / (residual_scale + scale_floor)
    model = ConditionalModel(
        uses_log_scale=selection.uses_log_scale,
        numeric_categories=numeric_categories,
        predictor=predictor,
        min_residual_scale=min_scale,
        tail=fit_residual_tail(y, errors, studentized, training_mask, transformed.resolution),
        correlation=selection.correlation,
        periods=standardized_periods,
    )
    return model, studentized


def _compute_numeric_labels(
    numeric_categories: NumericCategories, x: Array, is_valid: Array
) -> Array:
    """Return the sample's labels in the `numeric_categories`, as (group, category, row)."""

    def stack_labels(values: Expression, validity: Expression) -> list[Expression]:
        return [stack(*numeric_categories.compute_labels(values, validity > 0.0))]

    (labels,) = evaluate_on_arrays(stack_labels, x, is_valid)
    return labels.astype(np.intp)


def _fit_resolution(
    transformed: TransformedSample, uses_log_scale: Array, sorted_responses: SortedValues
) -> ResolutionModel:
    """Convert each column's resolution and range to the scale on which it is predicted."""
    transform = transformed.transform
    gain = np.where(uses_log_scale, transform.gain, 1)
    decay = transform.rate * (uses_log_scale & ~transform.is_mirrored) / gain
    transformed_knot = evaluate_on_array(transform.apply_log, transform.lower_knot[..., None])[
        ..., 0
    ]
    lower = -round_upward(
        -sorted_responses.get_quantile(RANGE_TRIMMED_FRACTION), MAX_RANGE_ROUNDING
    )
    lower = np.maximum(lower, np.where(decay > 0, transformed_knot, -np.inf))
    upper = round_upward(
        sorted_responses.get_quantile(1 - RANGE_TRIMMED_FRACTION), MAX_RANGE_ROUNDING
    )
    return ResolutionModel(
        ROUNDING_ERROR_FRACTION * transformed.resolution * gain, decay, lower, upper
    )
