"""The search for the level that a row's numbers fit, if they contradict one of its categories."""

from typing import NamedTuple

import numpy as np

from duckoutlier.expressions.nodes import Expression, look_up_entries, stack, to_expression, where
from duckoutlier.methods.outliers.cell_model import CellModel
from duckoutlier.methods.outliers.model import OutliersFit


class Relabeling(NamedTuple):
    """The change of one label that most reduces a row's linear residuals."""

    is_changed: Expression
    """For each text category, whether its label changes. At most one does."""
    labels: Expression
    """The label in each text category after the change."""


def find_relabeling(
    fit: OutliersFit,
    cell_model: CellModel,
    x: Expression,
    is_valid: Expression,
    labels: list[Expression],
) -> Relabeling:
    """Find the category and the level whose effects leave the smallest sum of squared residuals.

    Args:
        fit: The whole fit.
        cell_model: `fit.cell_model`, which must not be None.
        x: The row's numeric cells.
        is_valid: The cells to use.
        labels: The row's label in each text category, of which there is at least one.
    """
    model = cell_model.conditional_model
    features = cell_model.build_features(x, is_valid, labels)
    predictions, residual_scale, resolution, _ = model.predictor.predict_linear(features)
    residuals = model.select_responses(features) - predictions
    scale = residual_scale + resolution + model.min_residual_scale
    weights = where(is_valid & cell_model.is_scored, 1.0 / (scale * scale), 0.0)

    best_gain, best_category, best_label = map(to_expression, (0.0, -1.0, 0.0))
    tables = model.predictor.linear_model.effects
    for index, (category, table, label) in enumerate(
        zip(fit.categories, tables, labels, strict=False)
    ):
        own_effects = look_up_entries(table, label * np.ones(table.shape[:2]))
        targets = residuals + own_effects
        # A level's sum of squares, without the term in `targets` alone, which all levels share.
        effects = table.swapaxes(1, 2)
        squares = stack(weights, weights * targets).apply_matrix(
            np.concatenate([effects**2, -2 * effects], 2)
        )
        candidates = np.tile(np.arange(table.shape[2], dtype=float), (len(table), 1))
        is_level = (candidates > 0) & (candidates <= category.labeled_level_count[:, None])
        squares = where(is_level, squares, np.inf)
        gain = (own_effects - targets * 2.0).dot(own_effects * weights) - squares.min()
        closest_label = where(squares <= squares.min(), candidates, np.inf).min()
        is_better = (gain > best_gain) & (label > 0.5) & ~closest_label.equals(label)
        best_gain = where(is_better, gain, best_gain)
        best_category = where(is_better, float(index), best_category)
        best_label = where(is_better, closest_label, best_label)

    is_changed = stack(*(best_category.equals(float(index)) for index in range(len(labels))))
    return Relabeling(is_changed, where(is_changed, best_label, stack(*labels)))
