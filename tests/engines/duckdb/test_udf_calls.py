"""A UDF call has a high fixed cost, so a batch of rows must make only the calls that it needs."""

from collections import Counter

import numpy as np
import pytest

from duckoutlier.engines.duckdb import scoring_udfs
from duckoutlier.engines.numpy.batch import ScoringBatch
from tests.helpers import make_correlated_rows, store_table

BATCH_COUNT = 3
ROW_COUNT = BATCH_COUNT * 2048
REGRESSION_OPTIONS = "response := 'x0', columns := ['x1', 'kind']"


@pytest.fixture
def call_counts(con, monkeypatch):
    """Store a table t with NULLs, a factor and a text of numbers, and count the UDFs' work."""
    x = make_correlated_rows(ROW_COUNT, 3)
    store_table(con, x, kind=np.array(["tools", "toys", "food"])[np.arange(ROW_COUNT) % 3])
    con.execute(
        "UPDATE t SET x1 = NULL WHERE rowid % 500 = 7; UPDATE t SET x0 = 40 WHERE rowid % 500 = 9"
    )
    con.execute("ALTER TABLE t ALTER x2 TYPE VARCHAR; UPDATE t SET x2 = '1o5' WHERE rowid = 100")
    con.execute("SET threads = 1")
    counts = Counter()

    def count_calls(owner, name):
        original = getattr(owner, name)

        def count_and_call(*arguments):
            counts[name] += 1
            return original(*arguments)

        monkeypatch.setattr(owner, name, count_and_call)

    count_calls(ScoringBatch, "__init__")
    count_calls(scoring_udfs, "_read_request")
    scoring_udfs._cached_requests.clear()
    return counts


def test_a_null_score_does_not_repeat_the_call(con, call_counts):
    query = f"SELECT count(*) - count(outlier_score) FROM dffits('t', {REGRESSION_OPTIONS})"
    assert con.sql(query).fetchall() == [(len(range(7, ROW_COUNT, 500)),)]
    assert call_counts == {"__init__": BATCH_COUNT, "_read_request": 1}


def test_one_call_computes_all_scalar_statistics(con, call_counts):
    con.execute(f"CREATE TABLE r AS FROM influence('t', {REGRESSION_OPTIONS})")
    # The other two calls are for `dfbetas`: the numeric terms, and the factor's levels.
    assert call_counts["__init__"] == 3 * BATCH_COUNT


def test_a_stored_auto_model_does_not_search_unflagged_rows_for_invalid_cells(con, call_counts):
    con.execute("CREATE TABLE m AS FROM outlier_fit('t')")
    reasons = con.sql("SELECT outlier_reason FROM outlier_apply('t', 'm')").fetchall()
    assert reasons[100] == ("x2 '1o5' (not a number)",)
    assert call_counts["__init__"] == 2 * BATCH_COUNT  # The scores, and the flagged rows' reasons.


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("outliers", "fdr := 0.01"),
        ("boxplot", "columns := ['x0', 'x1', 'x2']"),
        ("dfbetas", REGRESSION_OPTIONS),
    ],
)
def test_the_command_line_gets_the_detectors_reasons(con, call_counts, method, options):
    con.execute("UPDATE t SET x0 = 50 WHERE rowid IN (7, 100)")
    expected = con.sql(f"SELECT outlier_reason FROM {method}('t', {options})").fetchall()
    findings = f"duckoutlier_findings('t', method := '{method}', {options})"
    assert con.sql(f"SELECT outlier_reason FROM {findings}").fetchall() == expected
    assert sum(reason is not None for (reason,) in expected) > BATCH_COUNT
