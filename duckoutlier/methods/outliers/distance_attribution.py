"""Attribution for stored models of format 1, which have ellipsoids but no cell model."""

import numpy as np

from duckoutlier.core.explanation import RULE_VIOLATION_SCORE
from duckoutlier.expressions.nodes import Expression, clip, minimum, to_expression, where
from duckoutlier.methods.outliers.attribution import (
    MAX_IMPUTED_Z_SCORE,
    break_ties,
)
from duckoutlier.methods.outliers.model import OutliersFit
from duckoutlier.numerics import Array


def attribute_by_distance(
    fit: OutliersFit, x: Expression, is_valid: Expression
) -> tuple[Expression, Expression]:
    """Select the cell of `x` that contributes most to the distance from the nearest ellipsoid.

    The nearest ellipsoid is determined without that cell's contribution. If the row violates a
    constraint, only the cells in the violated equations are candidates.

    Returns:
        Each cell's attribution, which is positive for the selected cell, and its expected value.
    """
    min_distance = to_expression(np.inf)
    contributions = x * 0.0
    expected = x
    for cluster in fit.cluster_model.ellipsoids if fit.cluster_model else ():
        precision = cluster.whitener.swapaxes(1, 2) @ cluster.whitener
        diagonal = np.diagonal(precision, axis1=1, axis2=2)
        slopes: Array = np.where(diagonal[..., None] > 0, precision / diagonal[..., None], 0)
        z = where(is_valid, cluster.transform_values(x), cluster.center)
        residuals = (z - cluster.center).apply_matrix(slopes)
        reductions = residuals * residuals * diagonal
        distance = where(
            cluster.exists, cluster.compute_squared_distance(x) - reductions.max(), np.inf
        )
        conditional_means = where(diagonal > 0, z - residuals, 0.0)
        standardized = cluster.transform.invert_log(
            clip(conditional_means, -MAX_IMPUTED_Z_SCORE, MAX_IMPUTED_Z_SCORE)
        )
        imputed = standardized * cluster.transform.unit + cluster.transform.origin

        is_nearest = distance < min_distance
        contributions = where(is_nearest, where(diagonal > 0, reductions, z * z), contributions)
        expected = where(is_nearest, imputed, expected)
        min_distance = minimum(distance, min_distance)

    violations = contributions * 0.0
    for constraints in fit.constraints:
        is_violating, solutions = constraints.impute_violated(x, is_valid)
        violations = where(is_violating, 1.0, violations)
        expected = where(is_violating, solutions, expected)
    is_candidate = is_valid & (violations >= violations.max())
    priorities = break_ties(where(is_candidate, contributions + 1.0, 0.0))
    return where(priorities >= priorities.max(), RULE_VIOLATION_SCORE, 0.0), expected
