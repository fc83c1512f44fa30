"""Roles that are inferred from a column's values, whatever its name."""

import numpy as np
import pytest

from tests.methods.outliers.helpers import store_columns

ROW_COUNT = 600


def make_clock_times(rng):
    return rng.integers(5, 24, ROW_COUNT) * 100 + rng.integers(60, size=ROW_COUNT)


def make_postcodes(rng):
    return rng.choice([10001, 60601, 94102], ROW_COUNT) + rng.integers(40, size=ROW_COUNT)


def make_sentences(rng):
    return [" ".join(rng.choice(list("abcdefgh"), 12)) for _ in range(ROW_COUNT)]


@pytest.mark.tables_only
@pytest.mark.parametrize(
    ("make_column", "expected"),
    [
        (make_clock_times, "time_of_day"),
        (make_postcodes, "identifier"),
        (make_sentences, "free_text"),
        (lambda rng: 42003010000 + 100 * rng.integers(5000, size=ROW_COUNT), "identifier"),
        (lambda rng: rng.permutation(ROW_COUNT) + 1, "identifier"),
        (lambda rng: rng.permutation(ROW_COUNT) * 37.0, "number"),
        (lambda rng: rng.permutation(ROW_COUNT) + 0.5, "number"),
        (lambda rng: np.arange(ROW_COUNT) // 2, "number"),
        (lambda rng: np.arange(ROW_COUNT) + 1501, "number"),
        (lambda rng: rng.integers(2400, size=ROW_COUNT), "number"),
        (lambda rng: rng.normal(55_000, 9000, ROW_COUNT).round(), "number"),
        (lambda rng: 1_700_000_000 + rng.integers(10**7, size=ROW_COUNT), "number"),
        (lambda rng: rng.choice(["red", "green"], ROW_COUNT), "category"),
        (lambda rng: np.datetime64("2024-01-01") + rng.integers(99, size=ROW_COUNT), "time"),
    ],
)
def test_role_follows_from_the_values(con, rng, make_column, expected):
    store_columns(con, weight=rng.normal(size=ROW_COUNT), field=make_column(rng))
    roles = con.sql("SELECT role FROM outlier_columns('t')").fetchall()
    assert roles == [("number",), (expected,)]
