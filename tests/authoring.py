"""Building blocks for methods defined in tests, and a fixture that registers such a method."""

from typing import NamedTuple

import numpy as np
import pytest

from duckoutlier.core.explanation import Explanation
from duckoutlier.core.fit_context import Aggregate, FitContext
from duckoutlier.core.method import Method, RowScore
from duckoutlier.engines.duckdb import binding, tasks
from duckoutlier.engines.duckdb.functions import create_detector_function
from duckoutlier.expressions.nodes import Row, to_expression
from duckoutlier.methods import METHODS
from duckoutlier.numerics import Array
from tests.helpers import make_correlated_rows, store_table


class CenterFit(NamedTuple):
    center: Array
    cutoff: Array


def compute_mean(rows: FitContext) -> Array:
    """Return the column means, with shape (group_count, column_count)."""
    return rows.compute_aggregates((Aggregate.SUM, rows.x))[0] / rows.row_counts[:, None]


def make_center_fit(center: Array) -> CenterFit:
    """Return a fit with `center` and a cutoff of 3 for each group."""
    return CenterFit(center, np.full(len(center), 3.0))


def score_by_offset(row: Row, fit: CenterFit) -> RowScore:
    """Score `row` by its largest absolute deviation from the center."""
    offset = abs(row.values - fit.center)
    return RowScore(offset.max(), Explanation(offset, to_expression(fit.center)))


@pytest.fixture
def register_method(con, monkeypatch):
    """A function that registers a method as the SQL function `custom`. Also creates the table t."""

    def register(fit, score_row=score_by_offset, **declarations):
        method = Method("custom", "", fit, score_row, **declarations)
        monkeypatch.setitem(METHODS, "custom", method)
        binding._write_query.cache_clear()
        tasks.deserialize_task.cache_clear()
        con.execute(create_detector_function(method).macro_sql)

    # The groups differ in size, so the sample of the smaller one is padded.
    row_index = np.arange(70)
    store_table(con, make_correlated_rows(70, 3), g=np.where(row_index > 3, row_index % 2, 0))
    return register
