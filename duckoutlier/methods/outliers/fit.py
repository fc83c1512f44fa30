"""The fit of `outliers` on a sample."""

from collections.abc import Mapping

import numpy as np

from duckoutlier.core.columns import find_category_indices, find_non_category_indices
from duckoutlier.core.fit_context import Sample
from duckoutlier.methods.outliers.calibration import compute_required_log_odds
from duckoutlier.methods.outliers.discrete_fit import fit_discrete_columns
from duckoutlier.methods.outliers.levels import DiscreteColumn
from duckoutlier.methods.outliers.model import OutliersFit
from duckoutlier.methods.outliers.numeric_fit import fit_numeric_columns
from duckoutlier.methods.outliers.order import fit_order_rules
from duckoutlier.methods.outliers.roles import infer_roles
from duckoutlier.methods.outliers.threshold import compute_fdr_threshold
from duckoutlier.numerics import Array

# The sample has about this many cells, within these bounds on its rows.
TARGET_SAMPLE_CELL_COUNT = 400_000
MIN_SAMPLE_ROW_COUNT = 4000
MAX_SAMPLE_ROW_COUNT = 20_000
# P-values below 1e-99 are not distinguished.
MAX_SCORE = 99.0


def choose_sample_size(column_count: int) -> int:
    """Return the maximum number of rows per group to fit on."""
    return int(
        np.clip(
            TARGET_SAMPLE_CELL_COUNT // column_count, MIN_SAMPLE_ROW_COUNT, MAX_SAMPLE_ROW_COUNT
        )
    )


def make_empty_fit(cutoff: Array) -> OutliersFit:
    """Return a fit that scores no column. `cutoff` has shape (group,)."""
    return OutliersFit(cutoff, 0 * cutoff, 0 * cutoff, np.full(len(cutoff), MAX_SCORE))


def fit_sample(sample: Sample, fdr: float, roles: Mapping[str, str] | None = None) -> OutliersFit:
    """Fit every group of `sample`, with a cutoff for the target false discovery rate `fdr`."""
    text_columns = [
        DiscreteColumn.from_cells(index, sample.values[:, index], sample.levels[index])
        for index in find_category_indices(sample.columns)
    ]
    inferred_roles = infer_roles(sample, text_columns, roles or {})
    required_log_odds = compute_required_log_odds(fdr)
    discrete = fit_discrete_columns(sample, text_columns, inferred_roles, required_log_odds)
    numeric_indices = tuple(find_non_category_indices(sample.columns))
    single_discovery_cutoff = compute_fdr_threshold(
        np.ones(len(sample.row_counts)), sample.row_counts, fdr
    )
    fit = make_empty_fit(single_discovery_cutoff)
    fit = fit._replace(
        categories=discrete.categories,
        numeric_indices=numeric_indices,
        roles=inferred_roles,
        code_columns=discrete.code_columns,
        dependencies=discrete.dependencies,
        order_rules=fit_order_rules(sample, inferred_roles, required_log_odds),
        text_columns=discrete.text_columns,
    )
    if not numeric_indices:
        return fit
    return fit_numeric_columns(fit, sample, discrete.labels, fdr)
