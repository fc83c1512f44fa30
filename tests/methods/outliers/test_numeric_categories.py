"""Numeric categorical features: integer codes, and the hour and weekday of a time."""

import numpy as np
import pandas as pd
import pytest

from duckoutlier.expressions.nodes import stack
from duckoutlier.methods.outliers.numeric_categories import (
    NumericCategories,
    find_numeric_categories,
)
from tests.methods.outliers.helpers import evaluate_with_mask, make_cell_mask, stack_columns

ROW_COUNT = 1000


def fit_numeric_categories(candidate, residuals, is_time=False) -> NumericCategories | None:
    """Test whether the levels of column 0, `candidate`, explain the `residuals` of column 1."""
    x = stack_columns(candidate.astype(float), residuals)
    mask = make_cell_mask(x)
    return find_numeric_categories(
        x, mask, x - x.mean(2, keepdims=True), mask, (0,) if is_time else ()
    )


def label_values(categories: NumericCategories, candidate):
    x = stack_columns(np.array(candidate, float), np.zeros(len(candidate)))
    return evaluate_with_mask(lambda *row: stack(*categories.compute_labels(*row)), x)[0, 0]


def test_an_integer_code_with_level_effects_is_a_category(rng):
    levels = rng.integers(0, 20, ROW_COUNT)
    codes = 100 + 5 * levels
    categories = fit_numeric_categories(
        codes, rng.normal(0, 3, 20)[levels] + rng.normal(size=ROW_COUNT)
    )
    assert categories.get_column_indices(2).tolist() == [[0]]
    assert label_values(categories, codes).tolist() == (levels + 1).tolist()
    assert label_values(categories, [0, 102, 999, np.nan]).tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("level_count", "row_count", "effect_size"),
    [
        pytest.param(20, ROW_COUNT, 0, id="no effect"),
        pytest.param(200, ROW_COUNT, 0, id="many levels that fit noise"),
        pytest.param(4, ROW_COUNT, 3, id="too few levels"),
        pytest.param(500, ROW_COUNT, 3, id="too few rows per level"),
        pytest.param(10, 100, 3, id="too few rows"),
    ],
)
def test_a_code_without_evidence_is_not_a_category(rng, level_count, row_count, effect_size):
    levels = np.arange(row_count) % level_count
    effects = effect_size * rng.normal(size=level_count)
    assert fit_numeric_categories(levels, effects[levels] + rng.standard_t(30, row_count)) is None


@pytest.mark.parametrize(("field", "level_count"), [("hour", 24), ("day_of_week", 7)])
def test_calendar_features_partition_the_rows_like_pandas(rng, field, level_count):
    seconds = rng.integers(1_600_000_000, 1_700_000_000, ROW_COUNT)
    levels = getattr(pd.to_datetime(seconds, unit="s"), field).to_numpy()
    residuals = rng.permutation(level_count)[levels] + rng.normal(0, 0.5, ROW_COUNT)
    labels = label_values(fit_numeric_categories(seconds, residuals, is_time=True), seconds)
    assert len(set(zip(labels, levels, strict=True))) == len(set(labels)) == level_count


def test_outliers_do_not_hide_a_category(rng):
    levels = rng.integers(0, 20, ROW_COUNT)
    residuals = rng.normal(0, 3, 20)[levels] + rng.normal(size=ROW_COUNT)
    residuals[:10] = np.resize([-1000, 1000], 10)
    assert fit_numeric_categories(levels, residuals).get_column_indices(2).tolist() == [[0]]
