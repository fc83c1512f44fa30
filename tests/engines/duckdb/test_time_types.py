"""Timestamps outside the range of TIMESTAMP_NS, and UTC offsets that change by half an hour."""

import pytest

from duckoutlier.engines.duckdb.timeseries.period_grid import CLOCK_CHANGE_REASON


@pytest.mark.tables_only
@pytest.mark.parametrize("column_type", ["TIMESTAMP_S", "TIMESTAMP_MS"])
def test_coarse_timestamps_after_2262_score_like_timestamps(con, column_type):
    con.execute(f"""
        CREATE TABLE expected AS
        SELECT TIMESTAMP '2300-01-01' + to_days(range::INTEGER) AS sold_at,
            if(range = 30, 900, 50 + hash(range) % 7) AS qty
        FROM range(60);
        CREATE TABLE actual AS SELECT sold_at::{column_type} AS sold_at, qty FROM expected
    """)
    for function in ("outliers", "series_outliers", "period_outliers"):
        actual, expected = (
            con.execute(f"FROM {function}('{table}') WHERE is_outlier").fetchall()
            for table in ("actual", "expected")
        )
        assert actual == expected != []


@pytest.mark.parametrize(
    ("zone", "start"),
    [
        ("Australia/Lord_Howe", "2024-03-30"),
        ("Australia/Lord_Howe", "2024-09-28"),
        ("Asia/Pyongyang", "2018-04-27"),
    ],
)
def test_hours_follow_a_half_hour_change_of_the_clocks(con, zone, start):
    con.execute(f"""
        SET TimeZone = '{zone}';
        CREATE TABLE events AS
        SELECT unnest(['a', 'b']) AS store, sold_at
        FROM range(
            TIMESTAMPTZ '{start}', TIMESTAMPTZ '{start}' + INTERVAL 14 day, INTERVAL 5 minute
        ) AS times(sold_at);
        DELETE FROM events WHERE store = 'b' AND sold_at < TIMESTAMPTZ '{start} 05:00';
        CREATE TABLE hours AS FROM period_outliers('events', every := 'hour', group_by := 'store')
    """)
    format_count_query = "SELECT store, {} FROM {} GROUP BY store ORDER BY store".format
    expected = con.execute(format_count_query("count(*)", "events")).fetchall()
    assert con.execute(format_count_query("sum(value)", "hours")).fetchall() == expected
    irregular_query = "SELECT value, outlier_reason FROM hours WHERE is_outlier IS NOT FALSE"
    assert con.execute(irregular_query).fetchall() == [(6, CLOCK_CHANGE_REASON)] * 2
