"""The cell model: the marginal and the conditional -log10(p) of each numeric cell."""

from typing import NamedTuple

import numpy as np

from duckoutlier.expressions.nodes import Expression, clip, maximum, where
from duckoutlier.methods.outliers.arrays import SortedValues, evaluate_on_array
from duckoutlier.methods.outliers.conditional_model import (
    ConditionalModel,
    RowFeatures,
    fit_conditional_model,
)
from duckoutlier.methods.outliers.cycles import find_periods
from duckoutlier.methods.outliers.exemptions import find_category_exemptions, find_repeated_levels
from duckoutlier.methods.outliers.fences import ColumnFences
from duckoutlier.methods.outliers.tails import TailDistribution, fit_tail
from duckoutlier.methods.outliers.transforms import (
    ColumnTransform,
    TransformedSample,
    transform_columns,
)
from duckoutlier.methods.outliers.zero_fence import find_columns_with_rare_zeros
from duckoutlier.numerics import Array

# A cell's two scores are correlated, so they are added with weights below 1.
MARGINAL_WEIGHT = 0.5
CONDITIONAL_WEIGHT = 0.8
# The outer quantile of a marginal tail is at least this many resolutions of the column.
MIN_OUTER_QUANTILE_RESOLUTIONS = 1.5
# A row is excluded from the conditional fit if a marginal score exceeds log10(row count), which is
# the expected maximum, by this margin.
EXCLUSION_MARGIN = 0.5
# A relation is tight if it leaves at most this fraction of the column's variance.
MAX_TIGHT_VARIANCE_FRACTION = 1e-3
# Values with a higher -log10(p) can be exempted, which lowers their score to this value.
EXEMPTION_THRESHOLD = 2.5
# A missing amount is often recorded as 0. So if few cells are 0, and the other columns leave at
# most this fraction of the column's variance, the residual of a zero gets this weight.
MAX_PREDICTED_VARIANCE_FRACTION = 0.5
RARE_ZERO_WEIGHT = 3.0


class CellScores(NamedTuple):
    """The scores of one row. All fields but the last have one element per numeric column."""

    marginal: Expression
    conditional: Expression
    expected: Expression
    """The conditional prediction, in the column's original unit."""
    may_exceed_threshold: Expression
    """A cheap prefilter, which is true for every row whose score exceeds the threshold."""

    @property
    def neg_log_p(self) -> Expression:
        return combine_scores(self.marginal, self.conditional)


def combine_scores(marginal: Expression, conditional: Expression) -> Expression:
    """Combine a cell's two -log10(p) into one that lies between their maximum and their sum."""
    weighted_sum = marginal * MARGINAL_WEIGHT + conditional * CONDITIONAL_WEIGHT
    return maximum(maximum(marginal, conditional), weighted_sum)


class CellModel(NamedTuple):
    """The models of the numeric columns. The arrays have shape (group, column)."""

    fences: ColumnFences
    transform: ColumnTransform
    is_scored: Array
    """False for a column that is checked only against its fences."""
    uses_log_scale: Array
    """Whether the marginal score is computed on the log scale."""
    marginal_tail: TailDistribution
    conditional_model: ConditionalModel
    min_value: Array
    max_value: Array
    """The range of the inlying cells, to which expected values are clipped."""
    is_integer: Array
    """Whether all inlying cells are integers."""
    zero_weight: Array | None = None
    """The factor on the residual of a cell that is 0. None if it is 1 in all columns."""

    @property
    def bonferroni_correction(self) -> Array:
        """The amount to subtract from a row's highest cell score, as (group,)."""
        return np.log10(np.maximum(self.is_scored.sum(1), 1))

    def build_features(
        self, x: Expression, is_valid: Expression, labels: list[Expression]
    ) -> RowFeatures:
        """Transform the row `x`, and append the labels of its numeric categories to `labels`."""
        standardized = self.transform.standardize(where(is_valid, x, self.transform.origin))
        numeric_labels = (
            self.conditional_model.numeric_categories.compute_labels(x, is_valid)
            if self.conditional_model.numeric_categories
            else []
        )
        log_transformed = self.transform.apply_log(standardized)
        return RowFeatures(standardized, log_transformed, is_valid, [*labels, *numeric_labels])

    def score_cells(
        self, x: Expression, is_valid: Expression, labels: list[Expression], threshold: Array
    ) -> CellScores:
        """Score and predict each cell of a row.

        Args:
            x: The row's numeric cells.
            is_valid: The cells to score and to predict from. The others get a score of 0.
            labels: The row's label in each text category.
            threshold: (group,): the row score that `may_exceed_threshold` refers to.
        """
        features = self.build_features(x, is_valid, labels)
        is_scored = is_valid & self.is_scored
        z = where(self.uses_log_scale, features.log_transformed, features.standardized)
        residuals, residual_bounds, predictions = self.conditional_model.compute_residuals(features)
        if self.zero_weight is not None:
            weights = where(x.equals(0.0), self.zero_weight, 1.0)
            residuals, residual_bounds = residuals * weights, residual_bounds * weights
        predictions = where(
            self.conditional_model.uses_log_scale,
            self.transform.invert_log(predictions),
            predictions,
        )

        # The combined score can exceed the threshold only if one of its parts exceeds this.
        part_threshold = (threshold + self.bonferroni_correction) / (
            MARGINAL_WEIGHT + CONDITIONAL_WEIGHT
        )
        is_marginal_low = self.marginal_tail.is_within_limits(z, part_threshold)
        is_conditional_low = self.conditional_model.tail.is_within_limits(
            residual_bounds, part_threshold
        )
        return CellScores(
            where(is_scored, self.marginal_tail.compute_neg_log_p(z), 0.0),
            where(is_scored, self.conditional_model.tail.compute_neg_log_p(residuals), 0.0),
            self.restore_units(predictions),
            (is_scored & ~(is_marginal_low & is_conditional_low)).any(),
        )

    def restore_units(self, standardized: Expression) -> Expression:
        """Convert `standardized` to the original units, clipped to the inlying cells' range."""
        return clip(
            standardized * self.transform.unit + self.transform.origin,
            self.min_value,
            self.max_value,
        )


def fit_cell_model(
    x: Array,
    is_valid: Array,
    labels: Array,
    fences: ColumnFences,
    is_measured: Array,
    is_time: Array,
) -> tuple[CellModel, Array, Array]:
    """Fit the marginal and the conditional model of every numeric column.

    Args:
        x: (group, column, row): the sample.
        is_valid: (group, column, row): the cells to fit on.
        labels: (group, category, row): the rows' category labels.
        fences: The fences, which are stored in the model.
        is_measured: (group, column): false for codes, which are predictors but are not scored.
        is_time: (column,): whether each column is a time.

    Returns:
        The model, and the marginal and the conditional -log10(p) of each cell of `x`.
    """
    sorted_cells = SortedValues(x, is_valid)
    transformed = transform_columns(x, is_valid, sorted_cells)
    is_column_scored = is_measured & (sorted_cells.get_quantile(1) > sorted_cells.get_quantile(0))
    is_cell_scored = is_valid & is_column_scored[..., None]

    uses_log_scale = transformed.prefers_log_scale(is_valid)
    z = np.where(uses_log_scale[..., None], transformed.log_transformed, transformed.standardized)
    marginal_tail = _fit_marginal_tail(z, is_valid, transformed, uses_log_scale)
    limits = marginal_tail.compute_limits(np.array(EXEMPTION_THRESHOLD))
    is_extreme = is_valid & ((z < -limits[..., :1]) | (z > limits[..., 1:]))
    is_repeated_level = find_repeated_levels(is_extreme, x, is_valid)
    is_exempt = is_repeated_level | find_category_exemptions(is_extreme, is_valid, labels)
    marginal_tail = marginal_tail.widen_to_cover(z * is_exempt, EXEMPTION_THRESHOLD)
    marginal_tail = marginal_tail.disable_upper_tail(is_time)
    marginal = evaluate_on_array(marginal_tail.compute_neg_log_p, z) * is_cell_scored

    expected_max_score = np.log10(np.maximum(sorted_cells.count, 1))[..., None]
    is_excluded = marginal > expected_max_score + EXCLUSION_MARGIN
    has_rare_zeros = is_column_scored & ~is_time & find_columns_with_rare_zeros(sorted_cells)
    is_rare_zero = is_valid & (x == 0) & has_rare_zeros[..., None]
    training_rows = is_valid.any(1) & ~(is_excluded | is_rare_zero).any(1)
    time_indices = tuple(np.flatnonzero(is_time).tolist())
    conditional_model, residuals = fit_conditional_model(
        x, transformed, is_valid, training_rows, labels, time_indices, find_periods(sorted_cells)
    )
    residual_variance = conditional_model.predictor.linear_model.residual_variance
    is_predicted = residual_variance < MAX_PREDICTED_VARIANCE_FRACTION
    zero_weight = np.where(has_rare_zeros & is_predicted, RARE_ZERO_WEIGHT, 1.0)
    np.multiply(residuals, zero_weight[..., None], out=residuals, where=is_rare_zero)
    # New rows have later times than the sample, so only a tight relation can show that a time is
    # too late.
    is_loose = residual_variance > MAX_TIGHT_VARIANCE_FRACTION
    conditional_tail = conditional_model.tail.disable_upper_tail(is_time & is_loose)
    if is_repeated_level.any():
        level_residuals = SortedValues(residuals, is_repeated_level)
        outer_deciles = np.stack(
            [level_residuals.get_quantile(0.1), level_residuals.get_quantile(0.9)], 2
        )
        conditional_tail = conditional_tail.widen_to_cover(outer_deciles, EXEMPTION_THRESHOLD)
    conditional = evaluate_on_array(conditional_tail.compute_neg_log_p, residuals) * is_cell_scored

    is_inlier = is_valid & ~is_excluded
    sorted_inliers = SortedValues(x, is_inlier)
    model = CellModel(
        fences=fences,
        transform=transformed.transform,
        is_scored=is_column_scored,
        uses_log_scale=uses_log_scale,
        marginal_tail=marginal_tail,
        conditional_model=conditional_model._replace(tail=conditional_tail),
        min_value=sorted_inliers.get_storable_quantile(0),
        max_value=sorted_inliers.get_storable_quantile(1),
        is_integer=((x == np.floor(x)) | ~is_inlier).all(2),
        zero_weight=zero_weight if (zero_weight > 1).any() else None,
    )
    return model, marginal, conditional


def _fit_marginal_tail(
    z: Array, is_valid: Array, transformed: TransformedSample, uses_log_scale: Array
) -> TailDistribution:
    """Fit the tails of `z`, with outer quantiles of at least one standard deviation, and more in a
    column with a coarse resolution."""
    resolution = transformed.resolution * np.where(uses_log_scale, transformed.transform.gain, 1)
    min_outer_quantile = np.maximum(MIN_OUTER_QUANTILE_RESOLUTIONS * resolution, 1)
    # Valid data have clusters at the low end of a log scale.
    return fit_tail(z, is_valid, min_outer_quantile, may_be_clustered=z > 0)
