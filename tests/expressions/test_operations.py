"""Expressions give the same values in the numpy evaluator, in SQL and in direct numpy code."""

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from duckoutlier.engines.sql.constants import DOUBLE, ConstantRenderer
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import join_commas
from duckoutlier.engines.sql.renderer import CellSql, ExpressionRenderer
from duckoutlier.expressions.evaluator import evaluate_expression
from duckoutlier.expressions.nodes import (
    Row,
    define_routine,
    find_bin_index,
    look_up_entries,
    stack,
    where,
    where_rare,
)

RNG = np.random.default_rng(0)
OPERATION_INPUTS = RNG.integers(-2, 9, (3, 2, 40)) * 1.0
OPERATION_INPUTS[1] = np.minimum(
    OPERATION_INPUTS[1], 7
)  # a group in which no row takes the rare branch
EDGES, TABLE = np.sort(RNG.integers(0, 8, (3, 2, 4))) * 1.0, RNG.normal(size=(3, 2, 5))
GROUP_INDICES = np.array([[1, 1, 0], [0, 1, 0], [1, 0, 0]])
OPERATION_CASES = {
    "bins": (
        lambda x, group: find_bin_index(x, EDGES[group]),
        lambda x, group: [np.searchsorted(EDGES[group, j], x[j], "right") for j in range(2)],
    ),
    "a table for each element": (
        lambda x, group: look_up_entries(TABLE[group], x),
        lambda x, group: [TABLE[group, j].take(x[j].astype(int), mode="clip") for j in range(2)],
    ),
    "one index for all elements": (
        lambda x, group: look_up_entries(TABLE[group], x[1]),
        lambda x, group: TABLE[group].take(x[1].astype(int), axis=1, mode="clip"),
    ),
    "each group's own elements": (
        lambda x, group: x.take(GROUP_INDICES[group]),
        lambda x, group: x[GROUP_INDICES[group]],
    ),
    "a rare branch": (
        lambda x, group: where_rare(x[0] > 7.0, -x * TABLE[group][..., 0], x[1]),
        lambda x, group: np.where(x[0] > 7, -x * TABLE[group, :, :1], x[1]),
    ),
    "picks and equality": (
        lambda x, group: where(stack(x, 3.0)[[2, 0]].equals(x), 1.0, x[::-1]),
        lambda x, group: np.where([x[0] == 3, x[0] == x[1]], 1, x[::-1]),
    ),
}


@pytest.mark.parametrize("name", OPERATION_CASES)
def test_operation_matches_numpy_in_both_engines(name):
    build_expression, compute_expected = OPERATION_CASES[name]
    expected = np.array([compute_expected(OPERATION_INPUTS[group], group) for group in range(3)])
    assert_allclose(
        evaluate_expression(build_expression(Row(2).values, slice(None)), OPERATION_INPUTS),
        expected,
    )

    expression, query_builder = build_expression(Row(2).values, slice(0, 1)), QueryBuilder()
    assert_allclose(evaluate_expression(expression, OPERATION_INPUTS[:1]), expected[:1])
    renderer = ExpressionRenderer(
        CellSql("ab"), [expression], ConstantRenderer(np.zeros(1), {}, DOUBLE)
    )
    elements = join_commas(renderer.render_elements(expression))
    select = f"SELECT {elements} FROM {renderer.wrap_source(query_builder, 't')}"
    rows = (
        duckdb.connect().register("t", pa.table(list(OPERATION_INPUTS[0]), list("ab"))).sql(select)
    )
    assert_allclose(np.transpose(rows.fetchall()), expected[0])


def test_routine_calls_have_independent_results():
    def build_outputs(values):
        return [where_rare(values[0] > 7.0, values * TABLE[..., 0], values), values.sum()]

    x = Row(2).values
    call_routine = define_routine(build_outputs, x)
    (first, _), (_, total) = call_routine(x), call_routine(call_routine(x + 1.0)[0])

    def compute_scaled(values):
        return np.where(values[:, :1] > 7, values * TABLE[..., :1], values)

    assert_allclose(
        evaluate_expression(first + total, OPERATION_INPUTS),
        compute_scaled(OPERATION_INPUTS)
        + compute_scaled(OPERATION_INPUTS + 1).sum(1, keepdims=True),
    )
