"""The parts that LTS and MM share: the search on a sample, the stored fit and the row score."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from duckoutlier.core import tree_utils
from duckoutlier.core.columns import Column
from duckoutlier.core.explanation import Annotation
from duckoutlier.core.factors import Factor
from duckoutlier.core.fit_context import Estimate, FitContext, Sample
from duckoutlier.core.method import RowScore, Summary
from duckoutlier.core.options import Option
from duckoutlier.expressions.nodes import Row, to_expression, where
from duckoutlier.methods.coarsening import coarsen_size, coarsen_size_upward
from duckoutlier.methods.regression.design import DesignMatrix
from duckoutlier.methods.regression.least_squares import make_cutoff_option, resolve_cutoff
from duckoutlier.methods.regression.weighted_step import (
    compute_residual,
    is_off_hyperplane,
    replace_zero_scale,
)
from duckoutlier.methods.summaries import describe_regression
from duckoutlier.numerics import Array
from duckoutlier.numerics.regression_problem import (
    RegressionProblem,
    RobustLinearModel,
    build_regression_problems,
)

DEFAULT_RESIDUAL_CUTOFF = 2.241402727604947  # The standard normal quantile at 0.9875.
CUTOFF_OPTION = make_cutoff_option("2.2414, the normal quantile at 0.9875")
# The grid spacing for a stored center, as a fraction of the column's scale. A fine grid keeps the
# center close to the medians, which preserves the precision of the residuals.
CENTER_GRID_SPACING = 0.1
SIGN_BY_DIRECTION = {"both": 0.0, "up": 1.0, "down": -1.0}
DIRECTION_OPTION = Option(
    "direction",
    str,
    "both",
    "Which responses to flag: up (too high), down (too low) or both.",
    choices=tuple(SIGN_BY_DIRECTION),
)


class RobustRegressionFit(NamedTuple):
    model: RobustLinearModel
    scale: Array
    """The residual scale, of shape (group,). It is 0 for an exact fit."""
    cutoff: Array
    sign: Array
    """The sign of the residuals to flag, or 0 to flag both signs."""
    factors: tuple[Factor, ...] = ()

    @classmethod
    def from_estimate(
        cls,
        context: FitContext,
        design: DesignMatrix,
        model: RobustLinearModel,
        scale: Array,
        cutoff: float | None,
        direction: str,
    ) -> "RobustRegressionFit":
        """Combine an estimated `model` and `scale` with the `cutoff` and `direction` options."""
        return cls(
            _coarsen_model(model, design.is_dummy),
            scale,
            resolve_cutoff(context, cutoff, DEFAULT_RESIDUAL_CUTOFF),
            np.full(len(scale), SIGN_BY_DIRECTION[direction]),
            design.factors,
        )


def _coarsen_model(model: RobustLinearModel, is_dummy: Array) -> RobustLinearModel:
    """Return the same regression, with its center and column scales rounded to a grid.

    The search centers on medians and scales by median deviations. Either can equal one row's value,
    which a stored model must not disclose.
    """
    column_scale = coarsen_size(model.column_scale)
    spacing = CENTER_GRID_SPACING * column_scale
    shift = (np.floor(model.center / spacing) + 0.5) * spacing - model.center
    center = model.center + np.where(np.isfinite(shift) & ~is_dummy, shift, 0)
    # Move the response's center too, so that the new center lies on the regression hyperplane.
    residual_change = (center - model.center)[:, :-1] * model.weights[:, :-1]
    center[:, -1] = model.center[:, -1] - residual_change.sum(1)
    return RobustLinearModel(
        center, model.weights, column_scale, coarsen_size_upward(model.rounding_error)
    )


def estimate_on_sample(
    context: FitContext,
    design: DesignMatrix,
    sample_size: int,
    estimator: Callable[[RegressionProblem], Estimate],
    empty_estimate: Estimate,
) -> Estimate:
    """Run `estimator` on a sample of each group that includes rows of every factor level.

    Args:
        context: The rows.
        design: Their design matrix.
        sample_size: The approximate number of rows to sample from a larger group.
        estimator: Fits a batch of groups that can be searched together.
        empty_estimate: An estimate for zero groups, which is returned when the fit is traced.
    """

    def estimate_sample(sample: Sample) -> Estimate:
        values = sample.evaluate(design.values)
        # The empty slice gives the result its shape when there are no factors.
        level_indices = np.concatenate(
            [values[:, :0], *(sample.evaluate(index) for index in design.level_indices.values())],
            axis=1,
        )
        batches = build_regression_problems(
            values,
            sample.sample_sizes,
            sample.row_counts,
            np.maximum(level_indices, 0),
            design.is_dummy,
            design.compute_rounding_errors(context),
        )
        group_indices, estimates = [], []
        for batch_indices, batch in batches:
            group_indices.append(batch_indices)
            estimates.append(estimator(batch))
        order = np.argsort(np.concatenate(group_indices))
        return tree_utils.map_structures(lambda *arrays: np.concatenate(arrays)[order], *estimates)

    return context.estimate_from_sample(
        sample_size, estimate_sample, empty_estimate, covered_factors=design.factors
    )


def score_robust_residual(row: Row, fit: RobustRegressionFit) -> RowScore:
    """Score a row by its residual in the flagged direction, divided by the robust scale.

    For an exact fit, the score is 0 on the regression hyperplane and infinite off it.
    """
    design = DesignMatrix(row, fit.factors)
    signed_residual = compute_residual(design, fit.model)
    directed_residual = where(fit.sign == 0, abs(signed_residual), signed_residual * fit.sign)
    is_exact = fit.scale == 0
    infinite_score = where(directed_residual > 0, np.inf, -np.inf)
    exact_fit_score = where(is_off_hyperplane(design, fit.model), infinite_score, 0.0)
    score = where(
        is_exact, exact_fit_score, directed_residual * (1 / replace_zero_scale(fit.scale))
    )
    annotation = Annotation(
        to_expression(is_exact), "it is off the regression on which most rows lie (an exact fit)"
    )
    fitted = design.predict_response(fit.model.center, fit.model.weights)
    explanation = design.attribute_to_response(fitted, len(is_exact), annotation)
    return RowScore(score, explanation, design.unseen_level_annotations)


def summarize_robust_fit(fit: RobustRegressionFit, columns: Sequence[Column]) -> Summary:
    description = describe_regression(columns, fit.factors, fit.model.weights, fit.model.center)
    return {**description, "scale": fit.scale}
