"""pandas, Polars and Arrow frames with unusual column types, indexes and totals."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from duckoutlier import annotate, detect, repair
from duckoutlier.errors import InputError
from tests.helpers import get_flagged_indices

VALUES = [9000 if i == 3 else 10 + i % 5 for i in range(24)]


@pytest.mark.parametrize(
    "column",
    [
        pd.period_range("2020-01", periods=24, freq="M"),
        pd.date_range("2020-01-01", periods=24, tz="Asia/Tokyo"),
        pd.cut(range(24), 3),
        pd.interval_range(0, 24),
        pd.arrays.SparseArray([0.0] * 24),
        [Decimal("1.50"), None] * 12,
        np.ones(24, np.float16),
        [1j] * 24,
        ["a", 1, None, 2.5] + ["b"] * 20,
        [[1], [2, 3]] * 12,
        [10**30] * 24,
    ],
    ids=lambda column: str(pd.Series(column).dtype),
)
def test_pandas_column_of_any_type_is_preserved(column):
    frame = pd.DataFrame({"x": column, "X": VALUES}).set_axis(range(100, 148, 2))
    result = annotate(frame, "boxplot", columns="X")
    pd.testing.assert_frame_equal(result.iloc[:, :2], frame)
    assert result.index[result.is_outlier].tolist() == [106]
    repaired = repair(frame, columns="X")
    pd.testing.assert_series_equal(repaired.x, frame.x)
    assert repaired.X.isna().tolist() == [i == 3 for i in range(24)]


@pytest.mark.parametrize(("inlier", "outlier"), [(2, 2.4), (Decimal("10.5"), Decimal("4949.125"))])
def test_fraction_late_in_an_object_column_is_not_rounded(inlier, outlier):
    frame = pd.DataFrame({0: pd.Series([inlier] * 3001 + [outlier] + [inlier] * 999, dtype=object)})
    assert detect(frame, "boxplot", columns=[0]).fetchall()[3001][:2] == (outlier, True)


def test_index_level_can_be_a_group_key():
    frame = pd.DataFrame({"g": ["a"] * 24 + ["b"] * 6, "x": VALUES + [9000] * 6}).set_index("g")
    result = annotate(frame, "boxplot", group_by="g")
    assert (get_flagged_indices(result), list(result)[:2]) == ([3], ["x", "is_outlier"])
    assert repair(frame, group_by="g").x.isna().sum() == 1


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_numeric_text_is_parsed_unless_ambiguous(make_frame):
    texts = [f"${value:,}" for value in VALUES]
    assert get_flagged_indices(
        detect(make_frame({"a": [1] * 24, "price": texts}), "boxplot").df()
    ) == [3]
    repaired = pa.table(repair(make_frame({"price": texts}), fill="expected"))["price"].to_pylist()
    assert (repaired[0], float(repaired[3])) == ("$10", pytest.approx(12, abs=2))
    result = detect(make_frame({"a": [1] * 25, "price": [*texts, "oops"]})).df()
    assert (get_flagged_indices(result), result.price[24]) == ([3, 24], "oops")
    with pytest.raises(InputError, match=r'"price" holds numbers, but "9,000" may have'):
        detect(make_frame({"price": [text.lstrip("$") for text in texts]}), "boxplot")


def test_digit_strings_are_levels_when_selected_as_predictors():
    frame = pd.DataFrame({"g": ["4", "8"] * 12, "y": VALUES})
    terms = detect(frame, "coefficients", response="y", columns="g").df().term
    assert terms.tolist() == ["intercept", "g=8"]


def test_totals_row_is_not_scored():
    frame = pd.DataFrame({"a": range(24), "x": VALUES})
    frame.loc["Total"] = frame.sum()
    result = annotate(frame, "boxplot")
    assert get_flagged_indices(result) == [3] and "totals" in result.outlier_reason["Total"]
