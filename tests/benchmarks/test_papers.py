"""A seeded slice of the papers' tables. benchmarks/papers.py runs all of them."""

import pytest

from benchmarks import papers, printed, simulation
from tests.reference import parametrize_data_sets


@pytest.mark.slow
@pytest.mark.newest_only
@pytest.mark.parametrize(("row_count", "column_count"), [(100, 2), (100, 10), (500, 4), (1000, 10)])
@pytest.mark.parametrize(
    ("method", "tolerance"), [("MLRSB", 0.0015), ("MD", 0.002), ("MVV", 0.015)]
)
def test_false_positive_rate_matches_the_paper(con, row_count, column_count, method, tolerance):
    simulation.store_mixture(con, 150_000 // row_count, row_count, column_count)
    published = printed.CLEAN_FLAG_RATES[row_count, column_count][
        printed.FIRST_PAPER_METHODS.index(method)
    ]
    actual = simulation.compute_metrics(con, *papers.FIRST_PAPER_CALLS[method])["flagged"]
    assert actual == pytest.approx(published, abs=tolerance)


@pytest.mark.parametrize(("method", "repetitions"), [("MLRSB", 200), ("MD", 200), ("MVE", 20)])
def test_f1_with_five_percent_outliers_matches_the_paper(con, method, repetitions):
    simulation.store_mixture(con, repetitions, 500, 10, 0.05, 10, 1)
    published = printed.CONTAMINATED_METRICS[10, 1, 0.05][3][
        printed.FIRST_PAPER_METHODS.index(method)
    ]
    actual = simulation.compute_metrics(con, *papers.FIRST_PAPER_CALLS[method])["F1"]
    assert actual == pytest.approx(published, abs=0.03)


@parametrize_data_sets(papers.RESPONSE_COLUMNS)
@pytest.mark.parametrize(
    "function", sorted(set(printed.SECOND_PAPER_RESULTS) - {"dffits", "dfbetas", "residual_hm"})
)
def test_flagged_rows_match_the_second_paper(con, get_reference_path, name, function):
    expected = printed.SECOND_PAPER_RESULTS[function][list(papers.RESPONSE_COLUMNS).index(name)]
    con.read_csv(get_reference_path(name)).create(name)
    assert papers.query_flagged_rows(con, name, function) == expected


@pytest.mark.shared_data
def test_hcv_flag_counts_equal_the_documented_counts(con, get_reference_path):
    assert papers.count_hcv_flags(con, get_reference_path("hcvdat0")) == [10, 26, 24]
