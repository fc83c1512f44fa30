"""Starts for a robust regression whose predictors divide the rows into classes.

A classification is a factor, or a numeric predictor with many ties; its classes are the levels.
A uniformly drawn elemental subset would often miss a class, and with many classes it would almost
surely contain an outlier.

In this module `residuals` has shape (group, start, row), `classes` has shape
(group, classification, row), and `row_mask`, which is false for padding, has shape (group, row).
"""

from collections.abc import Sequence

import numpy as np

from duckoutlier.numerics import TINY, Array

# A row is linearly dependent on the rows drawn before it if its component outside their span is
# below this fraction of its norm.
SPAN_TOLERANCE = 1e-7
# The offset of a class is started at these quantile levels of its residuals, and each start takes
# OFFSET_STEP_COUNT reweighting steps.
OFFSET_LEVELS = tuple(np.arange(0.05, 1, 0.1))
OFFSET_STEP_COUNT = 4
# Gains are rounded to this many decimals, so that the first of several equally good offsets wins
# regardless of rounding error. Both rows of a class of two give such offsets.
GAIN_DECIMALS = 6


def compute_start_residuals(
    x: Array, y: Array, row_mask: Array, start_count: int, seed: int
) -> Array:
    """Return the residuals of exact fits through random, linearly independent rows.

    Each row is drawn among those that determine one more coefficient. This is the nonsingular
    subsampling of Koller and Stahel (2017).

    Args:
        x: The design matrix, (group, term, row).
        y: The response, (group, row).
    """
    group_count, term_count, row_count = x.shape
    priorities = np.random.default_rng(seed).random((row_count, start_count)).T * row_mask[:, None]
    row_norms = np.sqrt((x**2).sum(1))[:, None]
    group, start = np.ogrid[:group_count, :start_count]
    # A basis of the coefficient changes that do not affect the fit of the rows drawn so far.
    null_space = np.broadcast_to(
        np.eye(term_count), (group_count, start_count, term_count, term_count)
    )
    coefficients = np.zeros((group_count, start_count, term_count))
    for _ in range(term_count):
        direction = null_space[:, :, -1]
        null_space = null_space[:, :, :-1]
        direction = direction / np.linalg.norm(direction, axis=2, keepdims=True)
        projections = direction @ x
        row = (priorities * (np.abs(projections) > SPAN_TOLERANCE * row_norms)).argmax(2)
        drawn_x = x[group, :, row]
        pivot = projections[group, start, row]
        step = direction / np.where(np.abs(pivot) > 0, pivot, np.inf)[..., None]
        coefficients += step * (y[group, row] - (coefficients * drawn_x).sum(2))[..., None]
        null_space = null_space - (null_space @ drawn_x[..., None]) * step[:, :, None]
    return y[:, None] - coefficients @ x


def subtract_class_medians(residuals: Array, classes: Array, row_mask: Array) -> Array:
    """Subtract the median of each class from `residuals`, for one classification at a time."""
    for class_ids in classes.swapaxes(0, 1):
        (medians,) = _compute_class_quantiles(residuals, class_ids, row_mask, [0.5])
        residuals = residuals - np.take_along_axis(medians, class_ids[:, None], 2)
    return residuals


def optimize_class_offsets(
    residuals: Array, classes: Array, row_mask: Array, loss_cutoff: Array, loss_power: int
) -> Array:
    """Subtract from the `residuals` of each class the offset that minimizes the class's loss.

    Args:
        loss_cutoff: The residual beyond which the loss is constant, (group, start).
        loss_power: The loss is 1 - `compute_bisquare_base` ** `loss_power`. It is 1 for the
            trimmed loss and 3 for the bisquare.
    """
    for class_ids in classes.swapaxes(0, 1):
        class_quantiles = _compute_class_quantiles(residuals, class_ids, row_mask, OFFSET_LEVELS)
        # The candidates have shape (candidate, group, start, class). The first is no offset.
        offsets = np.concatenate([0 * class_quantiles[:1], class_quantiles])
        is_in_class = (class_ids[:, :, None] == np.arange(offsets.shape[3])) & row_mask[:, :, None]
        indicators = is_in_class.astype(np.float64)
        for _ in range(OFFSET_STEP_COUNT):
            shifted = residuals - np.take_along_axis(offsets, class_ids[None, :, None], 3)
            base = compute_bisquare_base(shifted**2, loss_cutoff)
            weights = base ** (loss_power - 1) * (base > 0)
            class_weights = np.maximum(weights @ indicators, TINY)
            offsets = offsets + (weights * shifted) @ indicators / class_weights
        gains = np.round((weights * base) @ indicators, GAIN_DECIMALS)
        best_offsets = np.take_along_axis(offsets, gains.argmax(0)[None], 0)[0]
        residuals = residuals - np.take_along_axis(best_offsets, class_ids[:, None], 2)
    return residuals


def compute_bisquare_base(squared_residuals: Array, loss_cutoff: Array) -> Array:
    """Return u = max(1 - (residual / `loss_cutoff`)², 0).

    The trimmed loss is 1 - u, the bisquare weight is u², and the bisquare loss is 1 - u³.

    Args:
        squared_residuals: Shape (..., row).
        loss_cutoff: Shape (...).
    """
    base = squared_residuals * (-1 / loss_cutoff**2)[..., None]
    base += 1
    return np.maximum(base, 0, out=base)


def _compute_class_quantiles(
    residuals: Array, class_ids: Array, row_mask: Array, levels: Sequence[float]
) -> Array:
    """Return the quantiles of the residuals in each class, as (level, group, start, class).

    They are not interpolated, so subtracting one makes the residual of one row exactly 0.
    """
    class_ids = np.where(row_mask, class_ids, class_ids.max() + 1)
    class_sizes = (class_ids[:, :, None] == np.arange(class_ids.max() + 1)).sum(1)
    class_starts = np.cumsum(class_sizes, 1) - class_sizes
    ranks = class_starts + np.multiply.outer(levels, class_sizes).astype(np.intp)
    ranks = np.minimum(ranks, class_ids.shape[1] - 1)
    # arctan lies within ±2, so one sort orders the rows by class and then by residual.
    order = np.argsort(4 * class_ids[:, None] + np.arctan(residuals))
    row_indices = np.take_along_axis(order[None], ranks[:, :, None], 3)
    return np.take_along_axis(residuals[None], row_indices, 3)


def compute_class_ranks(classes: Array) -> Array:
    """Count the earlier rows in each row's class, and return the minimum over classifications.

    The result has shape (group, row).
    """
    order = np.argsort(classes, kind="stable")
    indices = np.arange(classes.shape[2])
    starts_class = np.diff(np.take_along_axis(classes, order, 2), prepend=-1) != 0
    class_starts = np.maximum.accumulate(indices * starts_class, 2)
    ranks = np.empty_like(order)
    np.put_along_axis(ranks, order, indices - class_starts, 2)
    return ranks.min(1, initial=len(indices))
