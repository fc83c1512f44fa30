"""The expressions that score and explain the number and time cells of one row."""

from duckoutlier.core.explanation import RULE_VIOLATION_SCORE
from duckoutlier.expressions.nodes import (
    Expression,
    Operand,
    Row,
    maximum,
    minimum,
    to_expression,
    where,
    where_rare,
)
from duckoutlier.methods.outliers.attribution import attribute_numeric_cells
from duckoutlier.methods.outliers.cell_model import combine_scores
from duckoutlier.methods.outliers.constraints import compute_max_violation, zero_constrained_scores
from duckoutlier.methods.outliers.diagnosis import diagnose_cells
from duckoutlier.methods.outliers.distance_attribution import attribute_by_distance
from duckoutlier.methods.outliers.encoding import encode_cells
from duckoutlier.methods.outliers.evidence import CellEvidence
from duckoutlier.methods.outliers.model import OutliersFit

# A later suspect's score is kept this fraction of the way inside the interval from the cutoff to
# the row's score, so that it is flagged and is listed after the first.
LATER_SCORE_MARGIN = 0.01


def score_numeric_cells(
    row: Row, fit: OutliersFit, labels: list[Expression]
) -> tuple[Expression, list[CellEvidence]]:
    """Return the score and the explanation of the row's numeric cells, given its `labels`."""
    raw = row.values[fit.numeric_indices]
    not_null = row.is_present[fit.numeric_indices]
    if fit.missing_codes is not None:
        not_null = not_null & ~raw.equals(fit.missing_codes)
    cell_model = fit.cell_model
    if not cell_model:
        score = _combine_with_row_tests(fit, to_expression(0.0), raw, not_null)
        suspects, expected = attribute_by_distance(fit, raw, not_null)
        cell_scores = _scale_to_row_score(fit, suspects, score)
        return score, [
            CellEvidence(fit.numeric_indices, cell_scores, expected=expected, is_repairable=True)
        ]

    encoded = encode_cells(fit, raw, not_null)
    is_inside = encoded.between(cell_model.fences.lower, cell_model.fences.upper)
    is_valid, is_outside = not_null & is_inside, not_null & ~is_inside
    # An extreme value would overflow in SQL, so it is replaced.
    x = where(is_valid, encoded, cell_model.transform.origin)
    scores = cell_model.score_cells(x, is_valid, labels, fit.ranking_threshold)
    conditional = zero_constrained_scores(fit.constraints, scores.conditional, is_valid)
    max_cell_score = combine_scores(scores.marginal, conditional).max()
    cell_score = where_rare(
        scores.may_exceed_threshold, max_cell_score - cell_model.bonferroni_correction, 0.0
    )
    cell_score = where(is_outside.any(), RULE_VIOLATION_SCORE, cell_score)
    score = _combine_with_row_tests(fit, cell_score, x, is_valid)

    cells = attribute_numeric_cells(fit, cell_model, encoded, not_null, is_valid, labels)
    kinds, is_repairable = diagnose_cells(fit, cell_model, raw, is_outside, cells.findings)
    evidence = [
        CellEvidence(
            fit.numeric_indices,
            _scale_to_row_score(fit, cells.attribution, score),
            kinds,
            fit.clock_model.wrap(cells.expected, raw) if fit.clock_model else cells.expected,
            cells.main_predictor,
            is_repairable,
        )
    ]
    if category := cells.category_evidence:
        evidence.append(category._replace(score=_scale_to_row_score(fit, category.score, score)))
    return score, evidence


def _combine_with_row_tests(
    fit: OutliersFit, cell_score: Expression, x: Expression, is_valid: Expression
) -> Expression:
    """Return the row's score, from its highest `cell_score` and the models of the whole row."""
    row_score = (
        fit.cluster_model.compute_neg_log_p(x, is_valid)
        if fit.cluster_model
        else to_expression(0.0)
    )
    if fit.constraints:
        violation = compute_max_violation(fit.constraints, x, is_valid)
        row_score = row_score + where(violation > 1.0, violation + fit.cutoff, 0.0)
    score = minimum(maximum(cell_score, row_score), fit.max_score)
    if not fit.ranking:
        return score
    ranking_score = fit.ranking.compute_score(where(is_valid, x, fit.ranking.origin))
    significant_score = where(score > fit.ranking_threshold, score, 0.0)
    return maximum(significant_score, ranking_score * fit.max_ranking_score)


def _scale_to_row_score(fit: OutliersFit, attribution: Operand, score: Expression) -> Expression:
    """Return the cells' scores: the row's `score` for the highest `attribution`, a value between
    the cutoff and that for the other suspects, and 0 unless `score` flags the row."""
    attribution = to_expression(attribution)
    margin = (score - fit.cutoff) * LATER_SCORE_MARGIN
    later_scores = minimum(maximum(attribution, margin + fit.cutoff), score - margin)
    scores = where(attribution >= attribution.max(), score, later_scores)
    return where((attribution > 0.0) & (score > fit.cutoff), scores, 0.0)
