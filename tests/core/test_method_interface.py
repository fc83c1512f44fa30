"""The interface that the engines offer to a method, and the errors for its misuse."""

import json
from typing import NamedTuple

import duckdb
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import median_abs_deviation

import duckoutlier
from duckoutlier.core.columns import ColumnKind
from duckoutlier.core.explanation import Explanation, mark_conditional
from duckoutlier.core.fit_context import Aggregate, FitContext, Sample
from duckoutlier.core.method import RowScore
from duckoutlier.core.options import Option
from duckoutlier.expressions import nodes
from duckoutlier.expressions.nodes import Row, look_up_entries, where
from duckoutlier.numerics import Array
from tests.authoring import CenterFit, compute_mean, make_center_fit, score_by_offset
from tests.frontend_helpers import ROOT
from tests.helpers import call_function, make_correlated_rows, store_table

pytestmark = pytest.mark.usefixtures("both_fit_modes")


@pytest.mark.parametrize(
    "build_expression",
    [
        lambda x: x[0] if x[0] > 1 else x[1],
        lambda x: max(x[0], x[1]),
        lambda x: x[0] == 1,
        lambda x: x[0] != 1,
        lambda x: sum(x[0]),
        lambda x: (x > 0) and (x < 1),
        lambda x: x + x[:2],
        lambda x: x + np.zeros((1, 1)),
        lambda x: x.dot(np.zeros((1, 2))),
        lambda x: x.apply_matrix(np.zeros((1, 3, 2))),
        lambda x: (x > 0) + (x > 1),
        lambda x: (x > 0).sum(),
        lambda x: where(x, 1.0, 0.0),
        lambda x: x[0].max(),
        lambda x: nodes.where_rare(x > 0, x, 0.0),
    ],
)
def test_expression_with_ambiguous_semantics_is_rejected(build_expression):
    with pytest.raises((TypeError, ValueError)):
        build_expression(Row(3).values)


def test_strided_slices_and_minimum_aggregates_are_supported(con, register_method):
    def score_row(row: Row, fit: CenterFit):
        return score_by_offset(row, fit)._replace(score=(row.values - fit.center)[::2].sum())

    def fit_minimum(rows: FitContext):
        return make_center_fit(rows.compute_aggregates((Aggregate.MIN, rows.x))[0])

    register_method(fit_minimum, score_row)
    x = make_correlated_rows(70, 3)
    assert_allclose(
        call_function(con, "custom", exclude="g").outlier_score, (x - x.min(0))[:, ::2].sum(1)
    )


def fit_with_extra_pass(rows: FitContext):
    center = compute_mean(rows)
    return make_center_fit(rows.compute_quantiles(rows.x, [0.5])[:, 0] if center.any() else center)


def fit_with_invalid_aggregate(rows: FitContext):
    return rows.compute_aggregates(("min", rows.x))


def fit_without_group_axis(rows: FitContext):
    return rows.compute_quantiles(rows.x - np.ones(3), [0.5])


def fit_with_missing_pass(rows: FitContext):
    center = compute_mean(rows)
    return make_center_fit(center if center.any() else compute_mean(rows))


def score_with_data_dependent_branch(row: Row, fit: CenterFit):
    return score_by_offset(row, fit)._replace(score=row.values[1 if fit.center.any() else 0])


def fit_reading_padding(rows: FitContext):
    empty_fit = make_center_fit(np.zeros((0, rows.column_count)))

    def estimate_mean(sample: Sample):
        return make_center_fit(sample.values.mean(2))

    return rows.estimate_from_sample(99, estimate_mean, empty_fit)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fit", "score_row", "message"),
    [
        (fit_with_extra_pass, score_by_offset, "asks for other quantiles as pass 2"),
        (fit_with_missing_pass, score_by_offset, "leaves out a pass"),
        (
            lambda rows: make_center_fit(compute_mean(rows)),
            score_with_data_dependent_branch,
            "score_row builds another expression",
        ),
        (fit_with_invalid_aggregate, score_by_offset, "a total is one of"),
        (fit_without_group_axis, score_by_offset, "first axis"),
        (
            lambda rows: CenterFit(compute_mean(rows), np.ones(1)),
            score_by_offset,
            "lacks the groups",
        ),
    ],
)
def test_invalid_method_definition_raises(con, register_method, fit, score_row, message):
    register_method(fit, score_row)
    with pytest.raises(duckdb.Error, match=message):
        call_function(con, "custom", group_by="g")


def test_reading_sample_padding_raises(con, register_method, request):
    register_method(fit_reading_padding)
    if "out_of_core" in request.fixturenames:  # Groups are fitted singly, without padding.
        assert call_function(con, "custom", group_by="g").outlier_score.notna().all()
    else:
        with pytest.raises(duckdb.Error, match="past its size"):
            call_function(con, "custom", group_by="g")


@pytest.mark.usefixtures("out_of_core")
def test_nondeterministic_fit_raises(con, register_method):
    def fit_unseeded(rows: FitContext):
        center = np.random.default_rng().normal(size=(len(rows.row_counts), rows.column_count))
        return make_center_fit(
            center + rows.compute_aggregates((Aggregate.MAX, rows.x - center))[0]
        )

    register_method(fit_unseeded)
    with pytest.raises(duckdb.Error, match="not repeatable"):
        call_function(con, "custom", group_by="g")


class LevelFit(NamedTuple):
    vocabulary: Array
    typical: Array
    cutoff: Array


def fit_levels(rows: FitContext, center):
    """Fit the mean or median amount of each level, on the columns (category, time, amount)."""

    def estimate_sample(sample: Sample):
        levels, _, amounts = sample.values.swapaxes(0, 1)
        vocabulary = np.tile(sample.levels[0], (len(levels), 1))
        is_level = levels[:, None] == np.arange(vocabulary.shape[1])[:, None]
        level_amounts = np.where(is_level, amounts[:, None], np.nan)
        typical = getattr(np.ma, center)(np.ma.masked_invalid(level_amounts), axis=2).filled(0)
        return LevelFit(
            vocabulary, np.pad(typical, ((0, 0), (1, 0)))[:, None], np.ones(len(levels))
        )

    empty_fit = LevelFit(np.empty((0, 0), object), np.zeros((0, 1, 1)), np.zeros(0))
    return rows.estimate_from_sample(50, estimate_sample, empty_fit)


def score_levels(row: Row, fit: LevelFit):
    expected = look_up_entries(fit.typical, row.find_level_index(0, fit.vocabulary) + 1.0)[0]
    deviation = where(row.is_present[2], abs(row.values[2] - expected), 0.0)
    cells = nodes.stack(0.0, 0.0, deviation), nodes.stack(0.0, 0.0, expected)
    return RowScore(
        deviation + row.values[1] / 86400.0, Explanation(*cells, mark_conditional(True))
    )


def test_method_supports_categories_times_nulls_and_variable_shapes(con, register_method):
    center = Option("center", str, "mean", "", choices=("mean", "median"))
    register_method(
        fit_levels,
        score_levels,
        options=(center,),
        kinds=tuple(ColumnKind),
        allows_missing=True,
        has_fixed_shape=False,
    )
    con.execute("""
        CREATE OR REPLACE TABLE t AS
        SELECT ['it''s', '', 'inf', NULL][range % (2 + 2 * g) + 1] AS item,
            if(range = 3, DATE '1970-01-01' + 2, if(range = 5, NULL, DATE '1970-01-01')) AS day,
            if(range = 4, 900, if(range = 6, NULL, 10 * (range % (2 + 2 * g)))) AS amount, g
        FROM (SELECT range, (range >= 20)::INTEGER AS g FROM range(220))
    """)
    options = {"group_by": "g", "center": "MEDIAN"}
    result = call_function(con, "custom", **options)
    expected = np.where(result.item.isna(), 30, 0)
    expected[[3, 4]] = 2, 900
    assert_allclose(result.outlier_score, expected)
    assert result.outlier_reason[4] == "amount 900 (expected about 0 given the other columns)"

    con.execute("CREATE TABLE m AS FROM outlier_fit('t', method := 'custom', group_by := 'g')")
    assert json.loads(con.table("m").df().model[0])["kinds"] == ["category", "time", "number"]
    applied = con.sql("FROM outlier_apply('t', 'm')").df()
    pd.testing.assert_frame_equal(applied, call_function(con, "custom", group_by="g"))
    exported = con.sql(duckoutlier.to_sql(con, "m", "t")).df()
    assert_allclose(np.sort(exported.outlier_score), np.sort(applied.outlier_score))
    with pytest.raises(duckdb.Error, match="center must be 'mean' or 'median', not 'mode'"):
        call_function(con, "custom", center="mode")


def test_documented_example_method_matches_scipy(con, register_method):
    page = (ROOT / "docs" / "architecture.md").read_text()
    namespace = {}
    example = page.split("```python", 1)[1].split("```")[0]
    exec(example, namespace)
    register_method(
        namespace["fit_hampel"], namespace["score_row"], options=namespace["HAMPEL"].options
    )
    x = make_correlated_rows(70, 3)
    expected = (np.abs(x - np.median(x, axis=0)) / median_abs_deviation(x)).max(1)
    assert_allclose(call_function(con, "custom", exclude="g").outlier_score, expected)
    con.execute("CREATE TABLE m AS FROM outlier_fit('t', method := 'custom', exclude := 'g')")
    assert_allclose(con.sql(duckoutlier.to_sql(con, "m", "t")).df().outlier_score, expected)


def test_quantiles_skip_missing_cells(con, register_method):
    def fit_quantile(rows: FitContext):
        return make_center_fit(rows.compute_quantiles(rows.row.nullable_values, [0.3])[:, 0])

    register_method(fit_quantile, allows_missing=True)
    x = make_correlated_rows(5000, 2)
    # With so few missing cells, a quantile of the wrong rank would still lie inside its bracket.
    x[::90, 0] = np.nan
    store_table(con, x)
    offsets = np.abs(np.nan_to_num(x) - np.nanquantile(x, 0.3, axis=0))
    assert_allclose(call_function(con, "custom").outlier_score, offsets.max(1))
