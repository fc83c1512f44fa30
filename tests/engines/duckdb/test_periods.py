"""`period_outliers`, with expected metrics computed by pandas."""

import re
from datetime import date

import duckdb
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import duckoutlier

SALES_SQL = """
    SELECT
        i AS sale_id, TIMESTAMP '2024-01-01' + to_minutes(i * 6) AS sold_at,
        ['a', 'b', NULL][1 + i % 3] AS shop, 'k' || hash(i, 1) % 5 AS "it's",
        if(hash(i, 2) % 50 > 0, 10 + hash(i, 3) % 1000 / 100, NULL) AS price, month(sold_at) AS m
    FROM range(240 * 45) AS ids(i)
"""
LAST_DAY = date(2024, 2, 14)


@pytest.fixture(scope="module")
def con():
    with duckoutlier.connect() as connection:
        connection.execute(f"CREATE TABLE sales AS {SALES_SQL}")
        yield connection


def detect_periods(con, query="FROM sales", **options):
    return duckoutlier.detect(con.sql(query), "periods", con=con, **options)


def fetch_flagged_metrics(con, query, **options):
    return (
        detect_periods(con, query, **options)
        .filter("is_outlier")
        .select("period, metric")
        .fetchall()
    )


@pytest.mark.parametrize("source", ["sales", "seen"], ids=["in_memory", "bracketed"])
def test_metrics_match_pandas(con, source):
    con.execute("CREATE OR REPLACE VIEW seen AS FROM sales")
    result = duckoutlier.detect(source, "periods", group_by="shop", con=con).df()
    assert list(result.columns[:5]) == ["shop", "period", "metric", "value", "is_outlier"]
    sales = con.sql("FROM sales").df()
    days = sales.groupby([sales.shop, sales.sold_at.dt.floor("D")], dropna=False)
    expected = {
        "row_count": days.size(),
        "null_share(sale_id)": days.size() * 0,
        "null_share(it's)": days.size() * 0,
        "distinct(it's)": days["it's"].nunique(),
        "null_share(price)": 1 - days.price.count() / days.size(),
        "median(price)": days.price.median(),
        "null_share(m)": days.size() * 0,
        "median(m)": days.m.median(),
    }
    assert list(result.metric.unique()) == list(expected)
    assert_allclose(result.value, pd.DataFrame(expected).to_numpy().ravel())
    assert not result.is_outlier.any()


def test_bracketed_medians_of_large_periods_are_exact(con):
    rng, day = np.random.default_rng(0), np.arange(12).repeat(np.arange(12) * 2000 + 1)
    frame = pd.DataFrame({"at": pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D")})
    frame["x"] = np.where(rng.random(len(day)) < 0.1, np.nan, rng.normal(size=len(day)))
    frame["tied"], frame["halves"] = rng.integers(5, size=len(day)), np.arange(len(day)) % 2
    frame.loc[day == 3, "x"] = np.nan
    expected = frame.groupby("at").median().to_numpy().ravel()
    con.register("large", frame.assign(x=frame.x.fillna(np.inf)))
    actual = con.sql("SELECT value FROM period_outliers('large') WHERE metric LIKE 'median%'").df()
    assert_allclose(actual.value, expected, rtol=1e-15)


@pytest.mark.parametrize(
    ("replacement", "condition", "metric"),
    [
        ("if(bad, price * 1.6, price) AS price", "TRUE", "median(price)"),
        ("if(bad, NULL, price) AS price", "TRUE", "null_share(price)"),
        ("if(bad, NULL, sale_id) AS sale_id", "TRUE", "null_share(sale_id)"),
        ("""if(bad, 'k0', "it's") AS "it's" """, "TRUE", "distinct(it's)"),
        ("m AS m", "NOT bad OR hour(sold_at) < 12", "row_count"),
        ("m AS m", "NOT bad", "row_count"),
    ],
)
def test_fault_on_the_last_day_flags_only_its_metric(con, replacement, condition, metric):
    query = f"(SELECT *, sold_at >= '{LAST_DAY}' AS bad FROM sales)"
    query = f"SELECT * EXCLUDE (bad) REPLACE ({replacement}) FROM {query} WHERE {condition}"
    assert fetch_flagged_metrics(con, query, through=LAST_DAY) == [(LAST_DAY, metric)]


def test_incomplete_periods_are_not_flagged(con):
    partial_query = "FROM sales WHERE sold_at BETWEEN '2024-01-01 18:00' AND '2024-02-14 09:00'"
    counts = detect_periods(con, partial_query).filter("metric = 'row_count'").df()
    assert counts.outlier_reason.dropna().to_dict() == {
        0: "the data begin after the start of this period",
        44: "the period is still being filled",
    }
    shifted_day = f"current_date - (DATE '{LAST_DAY}' - sold_at::DATE)::INTEGER"
    shifted_query = f"SELECT {shifted_day} AS day FROM ({partial_query})"
    ((current_date,),) = con.sql("SELECT current_date").fetchall()
    flagged_metrics = fetch_flagged_metrics(con, shifted_query, through=current_date)
    assert current_date not in [period for period, _ in flagged_metrics]


def test_distant_timestamps_are_listed_and_do_not_mask_faults(con):
    distant_times = "SELECT unnest([TIMESTAMP '1970-01-01', TIMESTAMP '9999-12-31', NULL])"
    query = (
        f"SELECT sold_at FROM sales WHERE sold_at::DATE <> '2024-02-01' UNION ALL {distant_times}"
    )
    result = detect_periods(con, query).select("period, outlier_reason").fetchall()
    assert len(result) == 45 + 2
    assert {period: reason for period, reason in result if reason} == {
        date(1970, 1, 1): "the period is far from the bulk of the rows",
        date(2024, 2, 1): "row_count 0 (expected about 240; 100% lower)",
        date(9999, 12, 31): "the period is far from the bulk of the rows",
    }


def test_group_without_recent_rows_is_flagged(con):
    query = f"FROM sales WHERE shop = 'a' OR sold_at < '{LAST_DAY}'"
    assert fetch_flagged_metrics(con, query, group_by="shop") == [(LAST_DAY, "row_count")] * 2


@pytest.mark.parametrize("start", ["2024-03-20", "2024-10-20"])
def test_hours_and_days_follow_daylight_saving_time(con, start):
    con.execute("SET TimeZone = 'Europe/Berlin'")
    timestamps = pd.date_range(start, periods=6 * 24 * 20, freq="10min", tz="Europe/Berlin")
    con.register("zoned", pd.DataFrame({"at": timestamps}))
    assert detect_periods(con, "FROM zoned", every="hour").df().value.tolist() == [6] * 24 * 20
    days = pd.Series(timestamps.date).value_counts().sort_index()
    assert detect_periods(con, "FROM zoned").select("period, value").fetchall() == list(
        days.items()
    )


@pytest.mark.parametrize(
    ("query", "options", "message"),
    [
        ("FROM sales", {"every": "month"}, "the history is too short: 2 months"),
        ("FROM sales", {"every": "days"}, 'Did you mean "day"?'),
        ("FROM sales", {"through": "it's"}, "through must be a date or a timestamp"),
        ("FROM sales", {"through": "9999-12-31"}, "more than the limit of 1,000,000 periods"),
        ("SELECT *, 1 AS metric FROM sales", {"group_by": "metric"}, "already has a column"),
    ],
)
def test_invalid_input_raises(con, query, options, message):
    with pytest.raises(duckdb.Error, match=re.escape(message)):
        detect_periods(con, query, **options).fetchall()


def test_outage_and_empty_column_never_become_normal(con):
    query = "SELECT sold_at, if(sold_at < '2024-01-20', price, NULL) AS price FROM sales"
    flagged_metrics = fetch_flagged_metrics(con, query, through="2024-04-30")
    assert flagged_metrics == [
        (day, "row_count" if day > LAST_DAY else "null_share(price)")
        for day in pd.date_range("2024-01-20", "2024-04-30").date
    ]


@pytest.mark.parametrize(
    ("day", "row_count"), [("2023-12-01", 1), ("1970-01-01", 3000), ("2024-09-01", 240)]
)
def test_sentinel_and_mistyped_dates_cause_no_flags(con, day, row_count):
    query = f"SELECT sold_at FROM sales UNION ALL SELECT TIMESTAMP '{day}' FROM range({row_count})"
    assert fetch_flagged_metrics(con, query) == []


def test_one_row_where_two_are_usual_is_not_flagged_and_none_is(con):
    query = "SELECT DATE '2024-01-01' + (i // 2)::INTEGER AS day FROM range(79) AS ids(i)"
    assert fetch_flagged_metrics(con, query, through="2024-02-10") == [
        (date(2024, 2, 10), "row_count")
    ]
