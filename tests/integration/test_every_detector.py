"""Invariants of every detector: edge-case data, and independence of order, units and groups."""

import duckdb
import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks.harness import get_required_options
from duckoutlier.engines.sql import groups
from duckoutlier.methods import METHODS
from tests.helpers import (
    SAMPLED_REGRESSIONS,
    call_function,
    get_flag_mask,
    get_flagged_indices,
    make_correlated_rows,
    make_method_fixture,
    store_table,
)

pytestmark = pytest.mark.tables_only

DETECTORS = [name for name in METHODS if name != "influence"]
X = make_correlated_rows(120, outlier_count=0)
X[0] = 60, -4, 4, -4

method = make_method_fixture(DETECTORS)


@pytest.fixture
def detect_and_validate(con, method):
    """A function that runs `method` on an array and asserts the invariants of its result."""

    def run_detector(x, key=None):
        options = get_required_options(method)
        if method in SAMPLED_REGRESSIONS:
            options = options | {"starts": 50}
        if key is None:
            store_table(con, x)
        else:
            store_table(con, x, key=key)
            options = options | {"group_by": "key"}
        result = call_function(con, method, **options)
        scored = result.dropna(subset="is_outlier")
        assert not scored.outlier_score.isna().any()
        assert (scored.is_outlier == (scored.outlier_score > scored.outlier_cutoff)).all()
        assert (result.outlier_reason.notna() == result.is_outlier.fillna(True)).all()
        return result

    return run_detector


@pytest.mark.slow
def test_missing_and_infinite_values_are_excluded_from_the_fit(detect_and_validate, method):
    with_non_finite = np.vstack(
        [X, [[1, np.nan, 1, 1], [1, 1, -np.inf, 1], [np.inf, 1, 1, np.nan]]]
    )
    result, clean = detect_and_validate(with_non_finite), detect_and_validate(X)
    assert 0 in get_flagged_indices(clean)
    if METHODS[method].allows_missing:
        assert result.is_outlier[120:].tolist() == [False, True, True]
        assert result.outlier_reason[121:].tolist() == ["x2 is infinite", "x0 is infinite"]
        return
    assert_allclose(result.outlier_score, [*clean.outlier_score, np.nan, np.inf, np.nan], atol=1e-9)
    assert result.outlier_reason[120:122].tolist() == ["x1 is missing", "x2 is infinite"]
    assert "x3 is missing" in result.outlier_reason[122]


@pytest.mark.slow
def test_empty_input_is_accepted_and_too_few_rows_raise(detect_and_validate):
    assert detect_and_validate(X[:0]).empty
    assert detect_and_validate(X[:0], key=np.zeros(0)).empty
    for x, row_count in ((X[:3], 3), (np.full((9, 4), np.nan), 0)):
        with pytest.raises(
            duckdb.Error, match=rf"too few rows: {row_count} (complete )?rows.*at least \d"
        ):
            detect_and_validate(x)


@pytest.mark.newest_only
@pytest.mark.slow
def test_groups_are_fitted_independently(detect_and_validate):
    rows_by_group = {
        "a": X,
        None: make_correlated_rows(90, seed=1),
        "few": X[:2],
        "b": make_correlated_rows(101, seed=2) * 9,
    }
    rows_by_group["missing"] = np.full((8, 4), np.nan)
    key = np.array([name for name, x in rows_by_group.items() for _ in x], dtype=object)
    order = np.random.default_rng(0).permutation(len(key))
    result = detect_and_validate(np.vstack(list(rows_by_group.values()))[order], key[order]).iloc[
        np.argsort(order)
    ]
    for name in ("a", None, "b"):
        ungrouped = detect_and_validate(rows_by_group[name])
        assert_allclose(
            result.outlier_score[key == name], ungrouped.outlier_score, rtol=1e-7, atol=1e-9
        )
        assert_allclose(result.outlier_cutoff[key == name], ungrouped.outlier_cutoff)
    unscored = result[np.isin(key, ["few", "missing"])]
    assert unscored.is_outlier.isna().all()
    assert unscored.outlier_reason.str.contains("too few rows").all()


@pytest.mark.slow
def test_scores_are_independent_of_row_order_and_thread_count(con, detect_and_validate):
    x = make_correlated_rows(2500)
    order = np.random.default_rng(0).permutation(len(x))
    expected = detect_and_validate(x)
    con.execute("SET threads = 1")
    assert_allclose(
        detect_and_validate(x[order]).outlier_score, expected.outlier_score[order], atol=1e-8
    )


@pytest.mark.slow
@pytest.mark.newest_only
@pytest.mark.parametrize(
    ("unit", "offset"), [([1e-9, 1e12, 3, 1], 0), (1, 1e9), (1e-170, 0), (1e170, 0)], ids=str
)
def test_flags_are_independent_of_units_and_offsets(detect_and_validate, method, unit, offset):
    # MVV's criterion depends on units. DFBETAS includes the intercept, which depends on offsets.
    if (method == "mvv" and np.ndim(unit)) or (method == "dfbetas" and offset):
        assert 0 in get_flagged_indices(detect_and_validate(X * unit + offset))
    else:
        assert get_flagged_indices(detect_and_validate(X * unit + offset)) == get_flagged_indices(
            detect_and_validate(X)
        )


@pytest.mark.slow
@pytest.mark.newest_only
@pytest.mark.parametrize("constant", [0, 0.1, 1e9])
def test_constant_column_does_not_change_the_result(detect_and_validate, constant):
    result = detect_and_validate(np.column_stack([X, np.full(len(X), constant)]))
    assert_allclose(
        result.outlier_score, detect_and_validate(X).outlier_score, rtol=1e-7, atol=1e-9
    )
    assert get_flagged_indices(result) == get_flagged_indices(detect_and_validate(X))


@pytest.mark.newest_only
@pytest.mark.slow
def test_duplicated_and_collinear_columns_are_tolerated(detect_and_validate, method):
    result = detect_and_validate(np.column_stack([X, X[:, 1], 0.3 * X[:, 1] - 1.7 * X[:, 2] + 5]))
    if method == "mlrsb":  # Its best regression is then exact for every row.
        assert get_flagged_indices(result) == []
    elif method == "boxplot":  # the new columns have fences of their own
        assert 0 in get_flagged_indices(result)
    else:
        assert get_flagged_indices(result) == get_flagged_indices(detect_and_validate(X))


def make_degenerate_tables():
    rng = np.random.default_rng(3)
    normal = rng.normal(size=(200, 3))
    return {
        "most values tied": np.where(rng.random((200, 3)) < 0.9, 5.0, normal),
        "most rows all zero": np.where(np.arange(200)[:, None] % 10 == 1, normal, 0),
        "a few distinct points": rng.normal(size=(6, 3))[np.arange(200) % 6],
        "two distinct points": normal[np.arange(200) % 8 // 7],
        "rounded to one decimal": np.round(normal * 0.3, 1),
    }


@pytest.mark.slow
@pytest.mark.newest_only
@pytest.mark.parametrize("name", make_degenerate_tables())
def test_extreme_row_ranks_first_in_degenerate_tables(detect_and_validate, method, name):
    x = make_degenerate_tables()[name]
    x[0] = (40, *x[7, 1:]) if METHODS[method].response == "required" else (40, -50, 60)
    result = detect_and_validate(x)
    assert result.outlier_score.idxmax() == 0
    # Cook's distance exceeds its cutoff of 1 only for a row with high leverage.
    assert get_flag_mask(result)[0] or method == "cooks_distance"
    assert get_flag_mask(result).mean() < 0.5


def test_identical_rows_flag_nothing(detect_and_validate):
    assert get_flagged_indices(detect_and_validate(np.full((30, 3), 0.1))) == []


@pytest.mark.slow
@pytest.mark.newest_only
def test_wide_table_gives_the_same_scores_in_memory_and_out_of_core(
    detect_and_validate, method, monkeypatch
):
    x = make_correlated_rows(400, 17 if method in SAMPLED_REGRESSIONS else 32)
    result = detect_and_validate(x)
    monkeypatch.setattr(groups, "get_max_in_memory_rows", lambda _: 200)
    out_of_core_result = detect_and_validate(np.vstack([x, x[:150]]), key=np.arange(550) // 400)[
        :400
    ]
    assert_allclose(out_of_core_result.outlier_score, result.outlier_score, rtol=1e-6, atol=1e-9)


@pytest.mark.newest_only
@pytest.mark.slow
def test_documented_minimum_row_count_is_exact(con, method):
    min_row_count = {"outliers": 4, "mlrsb": 5, "boxplot": 4, "lts_residuals": 9}.get(method, 6)
    options = {**get_required_options(method), **({"whisker": 99} if method == "mlrsb" else {})}
    store_table(
        con, X[1 : 2 * min_row_count], key=np.arange(2 * min_row_count - 1) // min_row_count
    )
    result = call_function(con, method, group_by="key", **options)
    assert result.is_outlier.notna().tolist() == [True] * min_row_count + [False] * (
        min_row_count - 1
    )
