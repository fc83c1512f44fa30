"""Text categories: level counts, labels and rare levels."""

from collections import Counter

import numpy as np
import pytest

from duckoutlier.methods.outliers.categories import rank_by_frequency
from duckoutlier.methods.outliers.fit import fit_sample
from tests.methods.outliers.helpers import find_suspects, make_text_sample, repeat_levels

pytestmark = pytest.mark.tables_only


def test_levels_are_ranked_like_a_counter(rng):
    codes = rng.permutation(np.repeat([7, 2, 40, 3, np.nan], [5, 20, 11, 1, 30]))
    expected = Counter(codes[~np.isnan(codes)].tolist()).most_common()
    values, counts, ranks = rank_by_frequency(codes[None])
    assert list(zip(values[0, :4], counts[0, :4], strict=True)) == expected
    expected_ranks = {value: rank for rank, (value, _) in enumerate(expected)}
    assert ranks[0].tolist() == [expected_ranks.get(code, -1) for code in codes.tolist()]


def test_only_levels_with_enough_rows_get_a_label():
    sample = make_text_sample(repeat_levels({"north": 25, "west": 50, "overseas": 2}))
    (category,) = fit_sample(sample, 0.01).categories
    assert category.vocabulary[0, : category.labeled_level_count[0]].tolist() == ["west", "north"]


def test_mostly_unique_texts_get_no_labels():
    sample = make_text_sample(["none"] * 30 + [f"comment {index}" for index in range(70)])
    assert fit_sample(sample, 0.01).categories == ()


@pytest.mark.parametrize(("min_level_count", "expected"), [(100, ["moon"]), (99, [])])
def test_a_singleton_is_flagged_only_in_a_closed_set(con, min_level_count, expected):
    regions = repeat_levels({"east": 300, "north": min_level_count, "moon": 1})
    assert find_suspects(con, region=regions).value.tolist() == expected


def test_a_sampled_fit_flags_only_the_unseen_values_that_are_errors(con):
    con.execute("""
        CREATE TABLE cities AS SELECT if(range % 2, 'Boston', 'Denver') AS city FROM range(50000);
        CREATE TABLE incoming AS
        SELECT unnest(['Boston', 'Botson', 'DENVER ', 'unknown', 'Seattle']) AS city
    """)
    con.execute("CREATE TABLE model AS FROM outlier_fit('cities')")
    reasons = con.sql("SELECT outlier_reason FROM outlier_apply('incoming', 'model')").fetchall()
    assert [reason for (reason,) in reasons] == [
        None,
        "city 'Botson' (expected 'Boston')",
        "city 'DENVER ' (expected 'Denver')",
        "city 'unknown' (a placeholder?)",
        None,
    ]
