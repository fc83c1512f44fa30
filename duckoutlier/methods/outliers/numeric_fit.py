"""The fit of the number and time columns, in the four steps that docs/outliers.md describes."""

import numpy as np

from duckoutlier.core.columns import ColumnKind
from duckoutlier.core.explanation import RULE_VIOLATION_SCORE
from duckoutlier.core.fit_context import Sample
from duckoutlier.expressions.nodes import Expression
from duckoutlier.methods.outliers import row_order
from duckoutlier.methods.outliers.arrays import (
    SortedValues,
    any_along_axis,
    evaluate_on_arrays,
)
from duckoutlier.methods.outliers.cell_model import combine_scores, fit_cell_model
from duckoutlier.methods.outliers.clock_times import fit_clocks
from duckoutlier.methods.outliers.cluster_ellipsoid import MIN_AVERAGING_COLUMN_COUNT
from duckoutlier.methods.outliers.cluster_model import fit_clusters
from duckoutlier.methods.outliers.constraint_search import fit_constraints
from duckoutlier.methods.outliers.constraints import zero_constrained_scores
from duckoutlier.methods.outliers.encoding import encode_cells
from duckoutlier.methods.outliers.fences import fit_fences, is_inside_fences
from duckoutlier.methods.outliers.missing_codes import find_missing_codes
from duckoutlier.methods.outliers.model import OutliersFit
from duckoutlier.methods.outliers.outlier_groups import find_outlier_group, summarize_inliers
from duckoutlier.methods.outliers.ranking import fit_ranking
from duckoutlier.methods.outliers.roles import Role
from duckoutlier.methods.outliers.threshold import compute_cutoff
from duckoutlier.numerics import Array

# Below this -log10(p), the ranking distance orders the rows better. Its score has an upper bound.
RANKING_THRESHOLD = 1.8
MAX_RANKING_SCORE = 2.2
# With few columns, one heavy tail can pass for normal and dominate a distance. The cluster model is
# then calibrated this far beyond Bonferroni's p-value, at about the cutoff of a single flag.
CLUSTER_CALIBRATION_FACTOR = 1000
# Constraints are searched for only if a linear model leaves less than this fraction of some
# column's variance.
MAX_CONSTRAINT_VARIANCE_FRACTION = 0.01
# Constraints and ellipsoids need complete rows, so they omit columns in which more than this
# fraction of the cells is missing or invalid.
MAX_MISSING_FRACTION = 0.1


def fit_numeric_columns(fit: OutliersFit, sample: Sample, labels: Array, fdr: float) -> OutliersFit:
    """Return `fit` with the models of its numeric columns, and with the final cutoff."""
    assert fit.roles is not None
    roles = fit.roles[:, fit.numeric_indices]
    x = sample.values[:, fit.numeric_indices]
    row_mask = sample.row_mask
    if x.shape[2] > row_order.MIN_ROW_COUNT:
        order = row_order.order_rows_by_hash(x, row_mask)[:, None]
        x, labels = np.take_along_axis(x, order, 2), np.take_along_axis(labels, order, 2)
    not_null = np.isfinite(x) & (roles != Role.FREE_TEXT)[..., None]
    if (missing_codes := find_missing_codes(x)) is not None:
        not_null &= x != missing_codes[..., None]
    is_time = (roles == Role.TIME).any(0)
    is_clock = roles == Role.TIME_OF_DAY
    is_measured = np.isin(roles, (Role.NUMBER, Role.TIME, Role.TIME_OF_DAY))
    is_number = [sample.columns[index].kind is ColumnKind.NUMBER for index in fit.numeric_indices]
    fit = fit._replace(
        identifier_indices=tuple(np.flatnonzero((roles == Role.IDENTIFIER).any(0)).tolist()),
        missing_codes=missing_codes,
        clock_model=fit_clocks(x, is_clock, np.array(is_number)),
    )
    if fit.identifier_indices or fit.clock_model:
        (x,) = evaluate_on_arrays(
            lambda values, mask: [encode_cells(fit, values, mask > 0.0)],
            np.where(not_null, x, 0),
            not_null,
        )
    x = np.where(not_null, x, np.nan)

    # Step 1: exclude extreme values, sentinels and a group of outliers from all later fits.
    fences = fit_fences(
        x,
        not_null,
        labels,
        is_time,
        sample.row_counts / sample.sample_sizes,
        ~is_measured,
        roles == Role.CATEGORY,
    )
    if fit.clock_model:
        fences = fit.clock_model.replace_fences(fences)
    is_valid = is_inside_fences(x, fences)
    violates_fences = (not_null & ~is_valid).any(1)
    if fit.identifier_indices:
        # An identifier without repeated values predicts nothing.
        is_unique = SortedValues(x, is_valid).count_distinct() == is_valid.sum(2)
        is_valid &= ~(is_unique & (roles == Role.IDENTIFIER))[..., None]
    # Every statistic of a column with a single value would reveal that value.
    is_valid &= is_valid.sum(2, keepdims=True) > 1
    x = np.where(is_valid, x, 0)
    inliers = summarize_inliers(x, is_valid & is_measured[..., None], row_mask)
    in_outlier_group = find_outlier_group(inliers, row_mask, labels, is_time)

    # Step 2: model each cell, marginally and conditionally on the rest of its row.
    cell_model, marginal, conditional = fit_cell_model(
        x, is_valid & ~in_outlier_group[:, None], labels, fences, is_measured, is_time
    )

    # Step 3: model the row as a whole, with constraints and clusters.
    is_tight = (
        cell_model.conditional_model.predictor.linear_model.residual_variance
        < MAX_CONSTRAINT_VARIANCE_FRACTION
    )
    should_search = any_along_axis(cell_model.is_scored & is_tight, 1)
    is_column_used, is_complete = _select_complete_cases(is_valid, row_mask, cell_model.is_scored)
    periods = fit.clock_model.periods if fit.clock_model else np.zeros(roles.shape)
    constraints, is_free, violates_constraint = fit_constraints(
        x,
        is_column_used,
        is_complete,
        sample.rounding_errors[list(fit.numeric_indices)],
        should_search,
        periods,
    )
    is_column_used, is_complete = _select_complete_cases(
        is_valid, row_mask & ~violates_constraint, is_free & inliers.is_continuous & ~is_time
    )
    is_narrow = is_column_used.sum(1) < MIN_AVERAGING_COLUMN_COUNT
    cutoff_p_value = fdr / sample.row_counts / np.where(is_narrow, CLUSTER_CALIBRATION_FACTOR, 1)
    cluster_fit = fit_clusters(
        x,
        inliers,
        is_column_used,
        is_complete,
        in_outlier_group,
        labels,
        cutoff_p_value,
    )

    # Step 4: choose the cutoff from the sample's scores, and rank the rows below it.
    def aggregate_cell_scores(
        marginal: Expression, conditional: Expression, validity: Expression
    ) -> list[Expression]:
        conditional = zero_constrained_scores(constraints, conditional, validity > 0.0)
        return [combine_scores(marginal, conditional).max() - cell_model.bonferroni_correction]

    scores = evaluate_on_arrays(aggregate_cell_scores, marginal, conditional, is_valid)[0][:, 0]
    if cluster_fit:
        scores = np.maximum(scores, cluster_fit.neg_log_p)
    scores = np.where(
        violates_fences | violates_constraint | in_outlier_group, RULE_VIOLATION_SCORE, scores
    )
    cutoff = compute_cutoff(scores, row_mask, sample, fdr)
    is_unflagged = row_mask & (scores <= cutoff[:, None])
    return fit._replace(
        cutoff=cutoff,
        ranking_threshold=np.minimum(cutoff, RANKING_THRESHOLD),
        max_ranking_score=np.minimum(cutoff, MAX_RANKING_SCORE),
        cell_model=cell_model,
        constraints=constraints,
        cluster_model=cluster_fit.calibrate_to_cutoff(cutoff) if cluster_fit else None,
        ranking=fit_ranking(inliers, row_mask, is_unflagged),
    )


def _select_complete_cases(
    is_valid: Array, row_mask: Array, is_candidate_column: Array
) -> tuple[Array, Array]:
    """Return a (group, column) mask of the candidate columns that are nearly complete, and a
    (group, row) mask of the rows in `row_mask` that are valid in all of them."""
    min_valid_count = (1 - MAX_MISSING_FRACTION) * row_mask.sum(1)[:, None]
    is_column_used = is_candidate_column & (is_valid.sum(2) >= min_valid_count)
    is_complete = row_mask & (is_valid | ~is_column_used[..., None]).all(1)
    return is_column_used, is_complete
