"""`period_incidents` on a table of orders with known faults."""

import re
from datetime import date, timedelta

import duckdb
import pytest

import duckoutlier

DAY_COUNT = 60
ORDERS_SQL = f"""
    SELECT
        i AS order_id, (i // 240)::INTEGER AS n, DATE '2024-01-01' + n AS day,
        ['north', 'south', 'o''hare', ''][1 + i % 4] AS "the ""shop"" ",
        ['card', 'cash', 'gift'][1 + i % 3] AS kind,
        10 + md5_number_lower(i::VARCHAR) % 1000 * 1e-2 AS price
    FROM range(240 * {DAY_COUNT}) AS ids(i)
"""
SHOP, SHOP_SQL = 'the "shop" ', '"the ""shop"" "'
IN_SHOP = f"{SHOP_SQL} = 'o''hare'"


@pytest.fixture(scope="module")
def con():
    with duckoutlier.connect() as connection:
        connection.execute(f"CREATE TABLE orders AS {ORDERS_SQL}")
        yield connection


def get_day(index):
    return date(2024, 1, 1) + timedelta(index)


def replace_cells(column, value, condition):
    return f"SELECT * REPLACE (if({condition}, {value}, {column}) AS {column}) FROM orders"


def fetch_incidents(con, query, source="loaded", **options):
    """Store `query` as the table `loaded`, and return the incidents of `source` as dicts."""
    con.execute(f"CREATE OR REPLACE TABLE loaded AS SELECT * EXCLUDE (n) FROM ({query})")
    incidents = duckoutlier.detect(source, "period_incidents", con=con, **options)
    return [dict(zip(incidents.columns, row, strict=True)) for row in incidents.fetchall()]


# Each case has its rows, and the kind, metric, column, value, first day, first day after the end,
# and number of affected rows of its one incident.
CASES = {
    "unit": (
        replace_cells("price", "price * 1.61", f"n >= 50 AND {IN_SHOP}"),
        ("level_shift", "median(price)", SHOP, "o'hare", 50, None, 600),
    ),
    "unit everywhere": (
        replace_cells("price", "price * 100", "n >= 20"),
        ("level_shift", "median(price)", None, None, 20, 48, 28 * 240),
    ),
    "zeros": (
        replace_cells("price", "0", f"n IN (40, 41) AND {SHOP_SQL} = ''"),
        ("spike", "zero_share(price)", SHOP, "", 40, 42, 120),
    ),
    "nulls": (
        replace_cells("price", "NULL", "n = 59 AND kind = 'cash'"),
        ("empty_column", "null_share(price)", "kind", "cash", 59, None, 80),
    ),
    "nulls never settle": (
        replace_cells("price", "NULL", "n >= 20"),
        ("empty_column", "null_share(price)", None, None, 20, None, 40 * 240),
    ),
    "duplicates": (
        f"FROM orders UNION ALL FROM orders WHERE n = 45 AND {IN_SHOP}",
        ("spike", "duplicate_share", SHOP, "o'hare", 45, 46, 120),
    ),
    "half of the rows": (
        "FROM orders WHERE n <> 45 OR order_id % 240 < 120",
        ("dip", "row_count", None, None, 45, 46, 120),
    ),
    "vanished": (
        "FROM orders WHERE n < 25 OR kind <> 'gift'",
        ("vanished_value", "row_count", "kind", "gift", 25, None, 0),
    ),
    "renamed": (
        replace_cells("kind", "'Card'", "n >= 55 AND kind = 'card'"),
        ("renamed_value", "row_count", "kind", "card", 55, None, 400),
    ),
    "outage": (
        "FROM orders WHERE order_id < 20 * 240 + 60",
        ("missing_load", "row_count", None, None, 20, None, 60),
    ),
}


@pytest.fixture(scope="module")
def all_incidents(con):
    """The incidents of all cases, each of which is a group of the table `all_cases`."""
    parts = (f"SELECT '{name}' AS name, * FROM ({query})" for name, (query, _) in CASES.items())
    query = " UNION ALL ".join([*parts, "SELECT 'clean', * FROM orders"])
    incidents = fetch_incidents(con, query, group_by="name")
    con.execute("ALTER TABLE loaded RENAME TO all_cases")
    return incidents


@pytest.mark.parametrize("name", CASES)
def test_each_fault_is_one_incident_that_selects_its_rows(con, all_incidents, name):
    *description, start, stop, row_count = CASES[name][1]
    (incident,) = (row for row in all_incidents if row["name"] == name)
    assert [
        incident[key] for key in ("kind", "metric", "segment_column", "segment_value")
    ] == description
    assert (incident["started_at"], incident["ended_at"]) == (
        get_day(start),
        stop and get_day(stop),
    )
    assert len(con.sql(f"FROM all_cases WHERE {incident['row_filter']}")) == row_count


def test_reasons_name_the_segment_and_a_clean_table_has_none(all_incidents):
    reasons = {row["name"]: row["reason"] for row in all_incidents}
    assert "clean" not in reasons
    assert reasons["renamed"] == (
        "kind: 'card' vanished and 'Card' is new: renamed? 400 rows since 25 February 2024"
    )
    assert re.fullmatch(
        rf"{SHOP} = 'o''hare': median price 1\.[56]\d? times the usual since 20 February 2024 "
        rf"\(.*\), 600 rows; other values of {SHOP} are normal",
        reasons["unit"],
    )


def test_incidents_are_independent_of_order_threads_source_and_other_groups(all_incidents):
    (grouped,) = (row for row in all_incidents if row["name"] == "unit")
    with duckoutlier.connect() as con:
        con.execute(f"""
            SET threads = 3; SET default_order = 'DESC'; SET integer_division = true;
            SET default_collation = 'nocase'; CREATE TABLE orders AS {ORDERS_SQL};
            CREATE TABLE loaded AS SELECT 1; CREATE VIEW seen AS FROM loaded
        """)
        shuffled = f"FROM ({CASES['unit'][0]}) ORDER BY hash(order_id)"
        (alone,) = fetch_incidents(con, shuffled, source="seen")
    assert grouped["row_filter"] == f"\"name\" = 'unit' AND {alone.pop('row_filter')}"
    assert alone == {
        key: pytest.approx(grouped[key], rel=1e-5) if isinstance(value, float) else grouped[key]
        for key, value in alone.items()
    }


def test_independent_faults_are_separate_incidents(con):
    tripled = replace_cells("price", "price * 3", f"n >= 50 AND {IN_SHOP}")
    order_id = "if(n = 50 AND kind = 'cash', NULL, order_id)"
    incidents = fetch_incidents(con, f"SELECT * REPLACE ({order_id} AS order_id) FROM ({tripled})")
    assert {(row["metric"], row["segment_value"]) for row in incidents} == {
        ("median(price)", "o'hare"),
        ("null_share(order_id)", "cash"),
    }


def test_segments_can_be_named_and_are_limited(con):
    query = f"SELECT *, order_id::VARCHAR AS note FROM ({CASES['vanished'][0]})"
    (incident,) = fetch_incidents(con, query, segments=[])
    assert (incident["kind"], incident["segment_column"]) == ("level_shift", None)
    (incident,) = fetch_incidents(con, query)
    assert incident["segment_value"] == "gift"
    for segments, message in (
        ("note", "more than the limit of 500 values"),
        ("day", "is the time"),
    ):
        with pytest.raises(duckdb.Error, match=message):
            fetch_incidents(con, query, segments=segments)


@pytest.mark.parametrize(
    ("time_sql", "time"),
    [
        ("strftime(day, '%Y%m%d')::INTEGER", "day"),
        ("{'it''s': day::TIMESTAMPTZ}", "day.it's"),
        ("{'at': day::VARCHAR}", "DAY.AT"),
        ("strftime(day, '%Y-%m-%dT08:00:00Z')", "day"),
        ("strftime(day, '%d.%m.%Y')", "day"),
    ],
)
def test_time_may_be_a_date_key_a_struct_field_or_text(con, time_sql, time):
    query = f"SELECT * REPLACE ({time_sql} AS day) FROM ({CASES['half of the rows'][0]})"
    (incident,) = fetch_incidents(con, query, time=time, segments=[], columns="kind")
    assert (incident["started_at"], incident["value"]) == (get_day(45), 120)
    assert len(con.sql(f"FROM loaded WHERE {incident['row_filter']}")) == 120
