"""The values of a pandas frame reach the result unchanged, whatever its memory layout."""

from datetime import UTC, date, datetime, time

import numpy as np
import pandas as pd
import pytest

import duckoutlier
from duckoutlier.io.pandas_frames import prepare_pandas_frame

pytestmark = pytest.mark.tables_only


@pytest.mark.parametrize("step", [3, -1, -2])
def test_strided_frame_equals_its_copy(con, step):
    letters = list("abcdefgh") * 5
    frame = pd.DataFrame(
        {
            "qty": np.arange(40.0) % 7,
            "flag": np.arange(40) % 3 == 0,
            "masked": pd.array([1, None, 3, 4, 5] * 8, "Int64"),
            "category": pd.Categorical(letters),
            "object": pd.Series(letters, dtype=object),
            "text": pd.array(letters, "string[python]"),
            "naive": pd.date_range("2024", periods=40),
            "zoned": pd.date_range("2024", periods=40, tz="UTC"),
            "duration": pd.to_timedelta(np.arange(40), "D"),
            "nested": [[index] for index in range(40)],
        }
    ).iloc[::step]
    actual = duckoutlier.detect(frame, "boxplot", columns="qty", con=con).fetchall()
    assert [row[: frame.shape[1]] for row in actual] == con.from_df(frame.copy()).fetchall()


def test_frame_over_row_major_matrix_is_not_copied():
    matrix = np.arange(30.0).reshape(10, 3)
    frame, _ = prepare_pandas_frame(pd.DataFrame(matrix, copy=False), [])
    assert np.shares_memory(frame[1].to_numpy(), matrix)


@pytest.mark.parametrize(
    ("common", "rare", "expected"),
    [
        (date(2024, 5, 1), datetime(2024, 5, 1, 8), datetime(2024, 5, 1, 8)),
        (datetime(2024, 5, 1, 8), date(9999, 5, 1), datetime(9999, 5, 1)),
        (datetime(2024, 5, 1), datetime(2024, 5, 1, tzinfo=UTC), "2024-05-01 00:00:00+00:00"),
        (time(8), time(8, tzinfo=UTC), "08:00:00+00:00"),
        ([2], [0.1, None], [0.1, None]),
        ([], ["it's, [a]", "NULL", " b\\", ""], ["it's, [a]", "NULL", " b\\", ""]),
        ({"size": 2}, {"size": 2**40}, {"size": 2**40}),
        ({"size": 2}, {"width": 3}, {"width": 3}),
        ([2], {"size": 2}, "{'size': 2}"),
    ],
)
def test_object_column_is_typed_from_all_rows(con, common, rare, expected):
    """DuckDB samples every third of these rows."""
    cells = pd.Series([common] * 2998 + [rare, None, common], dtype=object)
    frame = pd.DataFrame({"cell": cells, "qty": np.arange(len(cells)) % 5}).set_axis([0] * 3001)
    actual = duckoutlier.detect(frame, "boxplot", con=con).select("cell").fetchall()
    assert actual[2998:3000] == [(expected,), (None,)]
