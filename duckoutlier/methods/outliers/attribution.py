"""Attribution: finding the suspect cells of a flagged row, and their expected values.

A cell is suspect if imputing it leaves the row with the smallest loss.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from duckoutlier.core.explanation import MARGINAL, RULE_VIOLATION_SCORE, CellKind, zero_if_cancelled
from duckoutlier.expressions.nodes import (
    Expression,
    clip,
    define_routine,
    floor,
    log,
    maximum,
    minimum,
    stack,
    to_expression,
    where,
    where_rare,
)
from duckoutlier.methods.outliers.arrays import take_per_group
from duckoutlier.methods.outliers.cell_model import CellModel, CellScores, combine_scores
from duckoutlier.methods.outliers.conditional_model import RowFeatures
from duckoutlier.methods.outliers.constraints import compute_max_violation, zero_constrained_scores
from duckoutlier.methods.outliers.diagnosis import MIN_REPAIR_SCORE, SuspectFindings
from duckoutlier.methods.outliers.evidence import CellEvidence
from duckoutlier.methods.outliers.model import OutliersFit
from duckoutlier.methods.outliers.relabeling import Relabeling, find_relabeling

# Each round selects one suspect among this many of the highest-scoring cells.
CANDIDATE_COUNTS = (4, 2)
# Above this -log10(p), a cell's loss grows only logarithmically, because how exactly an imputed
# value fits a tight relation is mostly chance.
LOSS_DAMPING = 3.0
# A linear model only approximates a constraint, so a constrained cell's loss gets this weight.
CONSTRAINED_LOSS_WEIGHT = 0.3
# The loss of the cells that are not tried as candidates.
MAX_LOSS = 1e5
# The loss of a candidate that is close to its imputed value.
LAST_RESORT_LOSS = MAX_LOSS / 2
# A cell with a lower -log10(p) agrees with the rest of its row.
MIN_SUSPECT_SCORE = 1.0
# In standard deviations of the column: a smaller difference is a rounding error.
NEGLIGIBLE_DIFFERENCE = 1e-6
# One explanation of a row is clearly better than another if its loss is lower by this much, which
# is a likelihood ratio of about 100.
MIN_LOSS_MARGIN = 2.0
# A later suspect gets at most this fraction of the highest attribution, so it is listed after it.
MAX_LATER_ATTRIBUTION_FRACTION = 0.99
# Damped fixed-point iterations that make the imputed values of several suspects consistent.
IMPUTATION_ITERATION_COUNT = 2
# A main predictor is one of a cell's few strongest, and its absence must add more than this
# fraction to the residual variance.
MAIN_PREDICTOR_CANDIDATE_COUNT = 3
MIN_MAIN_PREDICTOR_VARIANCE_FRACTION = 0.25
# A negligible score. It breaks ties in favor of the first cell, and keeps values off zero.
EPSILON = 1e-9
# Keeps the weight of a perfectly correlated column finite.
CORRELATION_RIDGE = 1e-3
# An imputed value is clipped to this many standard deviations on the log scale.
MAX_IMPUTED_Z_SCORE = 10.0
# In a column with both signs, an expected value below this fraction of the residual scale becomes
# 0. Its digits are noise, and would suggest that the cell is a power of ten too large.
NOISE_FRACTION = 0.1


class CellAttribution(NamedTuple):
    """The explanation of a row's numeric cells. A vector has one element per numeric column."""

    attribution: Expression
    """For a suspect cell, its positive score on the scale of the row's, and otherwise 0."""
    expected: Expression
    """The imputed value."""
    main_predictor: Expression
    """The index of the column that the expected value mostly depends on, or -1."""
    findings: SuspectFindings
    category_evidence: CellEvidence | None
    """The text category that is suspect in place of the numeric cells. None without categories."""


class _Selection(NamedTuple):
    """The result of one round of the search for a suspect."""

    is_selected: Expression
    scores: Expression
    """Each cell's -log10(p)."""
    imputed: Expression
    violates_constraint: Expression
    loss: Expression
    """The row's loss after the selected cell is imputed."""
    loss_margin: Expression
    """How much higher the loss is for the second-best candidate."""


def attribute_numeric_cells(
    fit: OutliersFit,
    cell_model: CellModel,
    x: Expression,
    not_null: Expression,
    is_valid: Expression,
    labels: list[Expression],
) -> CellAttribution:
    """Select the suspects among a row's numeric cells, and impute their values.

    Args:
        fit: The whole fit.
        cell_model: `fit.cell_model`, which must not be None.
        x: The row's encoded numeric cells, including those outside the fences.
        not_null: Whether each cell has a value.
        is_valid: Whether each cell has a value inside its fences.
        labels: The row's label in each text category.
    """
    unclipped, x = x, where(is_valid, x, cell_model.transform.origin)
    own_labels = stack(*labels) if labels else stack(0.0)
    scoring_routine = define_routine(
        lambda values, mask, row_labels: cell_model.score_cells(
            values, mask, [row_labels[index] for index in range(len(labels))], fit.cutoff
        ),
        x,
        is_valid,
        own_labels,
    )

    def score_cells(
        values: Expression, mask: Expression, row_labels: Expression = own_labels
    ) -> CellScores:
        return CellScores(*scoring_routine(values, mask, row_labels))

    # Cells outside the fences and marginal outliers are suspect whatever the other cells hold, so
    # they are masked from the start.
    bonferroni_correction = cell_model.bonferroni_correction
    cell_threshold = fit.cutoff + bonferroni_correction
    own_scores = score_cells(unclipped, not_null)
    marginal = minimum(own_scores.marginal - bonferroni_correction, fit.max_score)
    attribution = where(marginal > fit.cutoff, marginal, 0.0)
    attribution = where(not_null & ~is_valid, RULE_VIOLATION_SCORE, attribution)
    is_marginal = is_singled_out = attribution > 0.0
    is_visible = is_valid & ~is_marginal

    # The constraints confirm their terms if they hold, even for an extreme one.
    satisfies_constraints = compute_max_violation(fit.constraints, unclipped, not_null) <= 1.0
    unconstrained = zero_constrained_scores(fit.constraints, x * 0.0 + 1.0, not_null)
    is_confirmed = satisfies_constraints & unconstrained.equals(0.0)

    values = x
    selections = []
    for candidate_count in CANDIDATE_COUNTS:
        is_eligible = is_visible & cell_model.is_scored & ~(attribution > 0.0)
        has_suspect = attribution.max() > 0.0
        threshold = where(has_suspect, cell_threshold, -np.inf)
        selection = _select_suspect(
            fit,
            cell_model,
            score_cells,
            values,
            is_visible,
            is_eligible,
            candidate_count,
            threshold,
        )
        selections.append(selection)
        scores, imputed = selection.scores, selection.imputed
        # A cell is not suspect if it scores high only because another cell is masked.
        unmasked_scores = score_cells(where(is_visible, values, imputed), not_null).neg_log_p
        has_masked_cell = (not_null & ~is_visible).any()
        is_found = selection.loss < LAST_RESORT_LOSS
        confirmed_scores = where_rare(
            has_masked_cell & is_found, minimum(scores, unmasked_scores), scores
        )
        confirmed_scores = where(is_eligible & ~is_confirmed, confirmed_scores, 0.0)
        is_selected = selection.is_selected & (
            ((confirmed_scores.max() > cell_threshold) & is_found) | ~has_suspect
        )
        later_limit = attribution.max() * MAX_LATER_ATTRIBUTION_FRACTION
        scores = minimum(
            scores - bonferroni_correction, where(has_suspect, later_limit, fit.max_score)
        )
        attribution = where(is_selected, maximum(scores, EPSILON), attribution)
        is_singled_out = is_singled_out | (is_selected & (selection.loss_margin > MIN_LOSS_MARGIN))
        values = where(is_selected, imputed, values)

    is_suspect = attribution > 0.0
    expected = _impute_suspects(fit, cell_model, score_cells, x, not_null, is_valid, is_suspect)
    trusted_features = cell_model.build_features(x, is_valid & ~is_suspect, labels)
    main_predictors = _find_main_predictors(fit, cell_model, trusted_features)
    # A suspect that equals its expected value is dropped, unless no suspect would remain.
    is_as_expected = is_valid & (
        abs(expected - x) < NEGLIGIBLE_DIFFERENCE * cell_model.transform.unit
    )
    remaining = where(is_as_expected & ~is_marginal, 0.0, attribution)
    attribution = where(remaining.max() > 0.0, remaining, attribution)
    # The rest of the row then agrees with the suspect, which differs only from its column.
    median = _round_integer_columns(cell_model, to_expression(cell_model.transform.origin))
    expected = where(is_as_expected, median, expected)
    main_predictors = where(is_as_expected, MARGINAL, main_predictors)
    findings = SuspectFindings(
        is_marginal, is_singled_out & ~is_confirmed, selections[0].violates_constraint, own_scores
    )
    if not labels:
        return CellAttribution(attribution, expected, main_predictors, findings, None)

    relabeling = find_relabeling(fit, cell_model, x, is_valid, labels)
    relabeled_scores = score_cells(x, is_valid, relabeling.labels)
    relabeled_loss = _compute_row_loss(fit, relabeled_scores, x, is_valid)
    # A category is the wrong cell if another level explains the row, and no single number does.
    is_relabeled = (
        relabeling.is_changed.any()
        & ~is_marginal.any()
        & (relabeled_scores.neg_log_p.max() < cell_threshold)
        & (relabeled_loss + MIN_LOSS_MARGIN < selections[0].loss)
    )
    reductions = own_scores.conditional - relabeled_scores.conditional
    category_evidence = _build_category_evidence(fit, relabeling, is_relabeled, reductions)
    attribution = where(is_relabeled, 0.0, attribution)
    return CellAttribution(attribution, expected, main_predictors, findings, category_evidence)


def _build_category_evidence(
    fit: OutliersFit, relabeling: Relabeling, is_relabeled: Expression, reductions: Expression
) -> CellEvidence:
    """Return the evidence against the category that `relabeling` changes. Its main predictor is
    the numeric cell with the largest of the `reductions` in score."""
    reductions = break_ties(reductions)
    column_indices = stack(*map(float, fit.numeric_indices))
    return CellEvidence(
        tuple(category.column_index for category in fit.categories),
        where(relabeling.is_changed & is_relabeled, 1.0, 0.0),
        float(CellKind.DEPENDENCY),
        relabeling.labels - 1.0,
        where(reductions >= reductions.max(), column_indices, -1.0).max(),
        reductions.max() > MIN_REPAIR_SCORE,
    )


def _select_suspect(
    fit: OutliersFit,
    cell_model: CellModel,
    score_cells: Callable[[Expression, Expression], CellScores],
    x: Expression,
    is_visible: Expression,
    is_eligible: Expression,
    candidate_count: int,
    threshold: Expression,
) -> _Selection:
    """Impute each of the `candidate_count` highest-scoring eligible cells in turn, and select the
    one that leaves the smallest loss. Only the `is_visible` cells are scored or used to predict.
    No cell is tried unless one scores above `threshold`.
    """
    current = score_cells(x, is_visible)
    scores = combine_scores(
        current.marginal, zero_constrained_scores(fit.constraints, current.conditional, is_visible)
    )
    # An integer column is imputed with an integer, however well a fraction would fit.
    imputed = _round_integer_columns(cell_model, current.expected)
    priorities = scores
    violates_constraint = is_visible & False
    for constraints in fit.constraints:
        is_violating, solutions = constraints.impute_violated(x, is_visible)
        solutions = clip(solutions, cell_model.fences.lower, cell_model.fences.upper)
        imputed = where(is_violating, solutions, imputed)
        violates_constraint = violates_constraint | is_violating
        scores = where(is_violating, RULE_VIOLATION_SCORE, scores)
        priorities = where(is_violating, current.marginal + fit.max_score, priorities)

    # A cell that is close to its imputed value cannot explain the row, so it is the last resort.
    is_unchanged = imputed.equals(x) | (scores < MIN_SUSPECT_SCORE)
    priorities = break_ties(where(is_eligible, where(is_unchanged, -0.5, priorities), -1.0))
    losses = to_expression(MAX_LOSS)
    for _ in range(min(candidate_count, x.width or 1)):
        is_candidate = (priorities >= priorities.max()) & is_eligible
        trial_row = where(is_candidate, imputed, x)
        loss = _compute_row_loss(fit, score_cells(trial_row, is_visible), trial_row, is_visible)
        losses = where(is_candidate, where(is_unchanged, LAST_RESORT_LOSS, loss), losses)
        priorities = where(is_candidate, -1.0, priorities)
    losses = where_rare(where(is_eligible, scores, 0.0).max() > threshold, losses, MAX_LOSS)
    negative_losses = break_ties(-losses)
    is_selected = (negative_losses >= negative_losses.max()) & is_eligible
    loss_margin = where(is_selected, MAX_LOSS, losses).min() - losses.min()
    return _Selection(is_selected, scores, imputed, violates_constraint, losses.min(), loss_margin)


def _compute_row_loss(
    fit: OutliersFit, scores: CellScores, x: Expression, is_visible: Expression
) -> Expression:
    """Sum the cell `scores` of the row `x`, and add a penalty if it violates a constraint."""
    damped = log(maximum(scores.conditional, 0.0) / LOSS_DAMPING + 1.0) * LOSS_DAMPING
    unconstrained = zero_constrained_scores(fit.constraints, damped, is_visible)
    constrained = damped - unconstrained
    loss = (scores.marginal + unconstrained + constrained * CONSTRAINED_LOSS_WEIGHT).sum()
    return loss + where(
        compute_max_violation(fit.constraints, x, is_visible) > 1.0, RULE_VIOLATION_SCORE, 0.0
    )


def _impute_suspects(
    fit: OutliersFit,
    cell_model: CellModel,
    score_cells: Callable[[Expression, Expression], CellScores],
    x: Expression,
    not_null: Expression,
    is_valid: Expression,
    is_suspect: Expression,
) -> Expression:
    """Return expected values for the suspects that agree with the other cells and each other."""

    def predict_cells(imputed: Expression) -> Expression:
        return score_cells(where(is_suspect, imputed, x), not_null).expected

    expected = _impute_from_correlations(cell_model, x, is_valid & ~is_suspect)
    for _ in range(IMPUTATION_ITERATION_COUNT):
        expected = (expected + predict_cells(expected)) * 0.5
    expected = _zero_negligible_values(cell_model, predict_cells(expected))
    for constraints in fit.constraints:
        imputed_row = where(is_suspect, expected, x)
        is_solved, solutions = constraints.solve_for_suspects(imputed_row, not_null, is_suspect)
        solutions = clip(solutions, cell_model.fences.lower, cell_model.fences.upper)
        expected = where(is_solved, solutions, expected)
    term_size = np.abs(cell_model.transform.origin) + cell_model.transform.unit
    return _round_integer_columns(cell_model, zero_if_cancelled(expected, term_size))


def _round_integer_columns(cell_model: CellModel, values: Expression) -> Expression:
    return where(cell_model.is_integer, floor(values + 0.5), values)


def _zero_negligible_values(cell_model: CellModel, values: Expression) -> Expression:
    residual_scale = (
        np.sqrt(cell_model.conditional_model.predictor.linear_model.residual_variance)
        * cell_model.transform.unit
    )
    has_both_signs = (cell_model.min_value < 0) & (cell_model.max_value > 0)
    noise_level = np.where(has_both_signs, NOISE_FRACTION * residual_scale, 0)
    return where(abs(values) < noise_level, 0.0, values)


def break_ties(scores: Expression) -> Expression:
    """Lower each score slightly by its index, so that the first of equal scores is the maximum."""
    return scores - stack(*(EPSILON * index for index in range(scores.width or 1)))


def _impute_from_correlations(
    cell_model: CellModel, x: Expression, is_trusted: Expression
) -> Expression:
    """Estimate each cell, mostly from the trusted column that is most correlated with it."""
    correlation = cell_model.conditional_model.correlation * (1 - np.eye(x.width or 1))
    weights = (correlation**2 / (1 + CORRELATION_RIDGE - correlation**2)) ** 2
    weighted_sum = cell_model.build_features(x, is_trusted, []).log_transformed.apply_matrix(
        weights * correlation
    )
    total_weight = where(is_trusted, 1.0, 0.0).apply_matrix(weights) + EPSILON
    estimate = clip(weighted_sum / total_weight, -MAX_IMPUTED_Z_SCORE, MAX_IMPUTED_Z_SCORE)
    return cell_model.restore_units(cell_model.transform.invert_log(estimate))


def _find_main_predictors(
    fit: OutliersFit, cell_model: CellModel, features: RowFeatures
) -> Expression:
    """Return the column index of each cell's strongest predictor that the row has, or -1."""
    linear_model = cell_model.conditional_model.predictor.linear_model
    category_indices = [category.column_index for category in fit.categories]
    column_indices = np.tile([*fit.numeric_indices, *category_indices], (len(fit.cutoff), 1))
    numeric_categories = cell_model.conditional_model.numeric_categories
    if numeric_categories:
        source_indices = np.array(fit.numeric_indices)[
            numeric_categories.get_column_indices(len(fit.numeric_indices))
        ]
        column_indices = np.hstack([column_indices, source_indices])

    is_available = stack(features.is_valid, *(label > 0.5 for label in features.labels))
    min_added_variance = MIN_MAIN_PREDICTOR_VARIANCE_FRACTION * linear_model.residual_variance
    # The candidates are in ascending order of strength, so a stronger one overrides a weaker one.
    candidates = np.argsort(linear_model.added_variance)[..., -MAIN_PREDICTOR_CANDIDATE_COUNT:]
    main_predictors = to_expression(-1.0)
    for candidate in np.moveaxis(candidates, 2, 0):
        added_variance = np.take_along_axis(linear_model.added_variance, candidate[..., None], 2)[
            ..., 0
        ]
        qualifies = is_available.take(candidate) & (added_variance > min_added_variance)
        main_predictors = where(
            qualifies, take_per_group(column_indices, candidate) * 1.0, main_predictors
        )
    return main_predictors
