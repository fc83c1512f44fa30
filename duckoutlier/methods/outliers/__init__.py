"""`outliers`: the detector that needs no tuning. It scores each cell given the rest of its row.

docs/outliers.md explains the method. The module `fit` runs the four steps of the fit, `score`
builds the expression that scores a row, and `model` lists what a fit holds.

All modules of this package share these conventions:

- Data arrays have shape (group, column, row), and row masks have shape (group, row). `x` is in the
  columns' original units, and `z` is standardized.
- `row_mask` is false for the padding after a group's last row. `not_null` marks the cells that
  have a value, and `is_valid` those that have a value inside their column's fences.
- `neg_log_p` is -log10 of a p-value. A cell's marginal score considers only its own column, and
  its conditional score considers the other cells of the row too.
- A label is a row's level index in a category plus 1, or 0 if the level is missing, unknown or
  too rare to be a predictor. `labels` has shape (group, category, row).
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from duckoutlier.core.columns import Column, ColumnKind
from duckoutlier.core.fit_context import FitContext
from duckoutlier.core.method import ACCEPTANCE_OPTIONS, Method, Migration, Summary
from duckoutlier.core.options import Option
from duckoutlier.methods.outliers.export import restrict_to_sql
from duckoutlier.methods.outliers.fit import choose_sample_size, fit_sample, make_empty_fit
from duckoutlier.methods.outliers.format_1 import from_format_1
from duckoutlier.methods.outliers.model import OutliersFit
from duckoutlier.methods.outliers.roles import ROLE_NAMES
from duckoutlier.methods.outliers.score import score_row
from duckoutlier.methods.summaries import key_by_column_name

# With fewer rows, one value cannot stand out from the others.
MIN_ROW_COUNT = 4


def _fit_groups(context: FitContext, fdr: float, roles: Mapping[str, str] | None) -> OutliersFit:
    """Fit each group on a sample of its rows, for the target false discovery rate `fdr`."""
    estimator = partial(fit_sample, fdr=fdr, roles=roles)
    return context.estimate_from_sample(
        choose_sample_size(context.column_count), estimator, make_empty_fit(np.zeros(0))
    )


def _summarize_fit(fit: OutliersFit, columns: Sequence[Column]) -> Summary:
    """Return the fences and the constraints of one group's `fit`, keyed by column name."""
    if not fit.cell_model:
        return {}
    numeric_columns = [columns[index] for index in fit.numeric_indices]
    equations = []
    for constraints in fit.constraints:
        for weights in constraints.weights:
            if not weights.any():
                continue
            named_weights = key_by_column_name(numeric_columns, weights)
            equations.append(
                {
                    "kind": "product" if constraints.is_product else "sum",
                    "weights": {name: weight for name, weight in named_weights.items() if weight},
                }
            )
    fences = fit.cell_model.fences
    return {
        "fences": key_by_column_name(numeric_columns, fences.lower, fences.upper),
        "identities": equations,
    }


OUTLIERS = Method(
    "outliers",
    "The recommended detector: judges each cell given the rest of its row, without tuning.",
    _fit_groups,
    score_row,
    alias="auto",
    naming_options=tuple(ACCEPTANCE_OPTIONS),
    kinds=tuple(ColumnKind),
    allows_missing=True,
    has_fixed_shape=False,
    summarize_fit=_summarize_fit,
    restrict_to_sql=restrict_to_sql,
    get_min_row_count=lambda _: MIN_ROW_COUNT,
    migrations={1: Migration(from_format_1)},
    options=(
        Option(
            "fdr", float, 0.01, "Share of the flagged rows that may be false alarms.", 0, 1, False
        ),
        Option(
            "roles",
            dict,
            None,
            "Roles by column name, in place of the inferred ones.",
            choices=ROLE_NAMES,
        ),
    ),
)
