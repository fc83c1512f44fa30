"""Adapters between plain columns and the (group, column, row) arrays that the parts take."""

import numpy as np
import pandas as pd
from scipy import stats

from duckoutlier.core.columns import Column
from duckoutlier.core.fit_context import Sample
from duckoutlier.methods.outliers.arrays import evaluate_on_arrays


def stack_columns(*columns):
    """Return the 1-d `columns` as one group, with shape (1, column, row)."""
    return np.array([columns])


def make_cell_mask(x):
    """Return a mask that selects every cell of `x`."""
    return np.ones(x.shape, bool)


def make_row_mask(x):
    """Return a mask of shape (group, row) that selects every row of `x`."""
    return np.ones((x.shape[0], x.shape[2]), bool)


def make_labels(x, *label_columns):
    """Return the category labels of the rows of `x`, with shape (1, category, row).

    Label 0 is an unknown level. Without `label_columns`, the table has no category.
    """
    return np.array(label_columns, np.intp).reshape(1, len(label_columns), x.shape[2])


def make_quantile_grid(row_count, distribution=stats.norm):
    """Return evenly spaced quantiles of `distribution`: a sorted sample without sampling noise."""
    return distribution.ppf((np.arange(row_count) + 0.5) / row_count)


def make_sample(x, total_row_count=None) -> Sample:
    """Return `x` as a sample of DOUBLE columns from groups of `total_row_count` rows each."""
    group_count, column_count, row_count = x.shape
    return Sample(
        values=x,
        sample_sizes=np.full(group_count, row_count),
        row_counts=np.full(group_count, total_row_count or row_count),
        columns=[Column(f"x{index}", "DOUBLE") for index in range(column_count)],
        levels=[np.array([], object)] * column_count,
    )


def make_text_sample(texts) -> Sample:
    """Return a complete sample of one text column."""
    levels, codes = np.unique(np.array(texts, object), return_inverse=True)
    sizes = np.array([len(texts)])
    return Sample(codes[None, None] * 1.0, sizes, sizes, [Column("label", "VARCHAR")], [levels])


def repeat_levels(level_counts):
    """Return a column that is given as {text: row count}."""
    return np.repeat(list(level_counts), list(level_counts.values())).tolist()


def store_columns(con, name="t", **columns):
    con.register("frame", pd.DataFrame(columns))
    con.execute(f"CREATE OR REPLACE TABLE {name} AS FROM frame")


def find_suspects(con, **columns):
    """Store the `columns` as the table t, and return its suspect cells. `row` starts at 0."""
    store_columns(con, **columns)
    return con.sql("""
        SELECT outlier_row - 1 AS row, outlier_column AS column_name, outlier_kind AS kind,
               outlier_value AS value, outlier_expected_text AS expected, outlier_reason AS reason
        FROM outlier_cells('t')
    """).df()


def evaluate_with_mask(build_expression, x):
    """Evaluate `build_expression(values, not_null)` on `x`, in which NaN is a missing cell."""
    (result,) = evaluate_on_arrays(
        lambda values, not_null: [build_expression(values, not_null > 0.0)],
        np.nan_to_num(x),
        ~np.isnan(x),
    )
    return result


def get_indices(mask):
    """Return the flat indices at which `mask` is true, as a list."""
    return np.flatnonzero(mask).tolist()
