"""`register` on a connection with an open transaction."""

import duckdb
import pytest

import duckoutlier

FLAGGED = "SELECT qty, outlier_reason[:7] FROM {} WHERE is_outlier"
CALLS = [
    "boxplot('orders', columns := ['qty'])",
    "outliers('orders', columns := ['qty'], group_by := 'store')",
]


@pytest.fixture
def unregistered():
    with duckdb.connect() as con:
        con.execute("""
            CREATE TABLE orders AS
            SELECT range % 2 AS store, if(range = 9, 900, range % 7) AS qty FROM range(200)
        """)
        yield con


def assert_functions_work(con):
    for call in CALLS:
        assert con.execute(FLAGGED.format(call)).fetchall() == [(900, "qty 900")]


@pytest.mark.parametrize("ending", ["ROLLBACK", "COMMIT"])
def test_register_in_consecutive_transactions(unregistered, ending):
    for _ in range(2):
        assert_functions_work(duckoutlier.register(unregistered.begin()))
        unregistered.execute(ending)
    assert_functions_work(duckoutlier.register(unregistered))


def test_register_in_concurrent_transactions_keeps_their_changes(unregistered):
    cursors = [unregistered.cursor().begin() for _ in range(2)]
    for cursor in cursors:
        cursor.execute("INSERT INTO orders VALUES (0, abs(-3))")
    for cursor in cursors:
        assert_functions_work(duckoutlier.register(cursor))
    assert_functions_work(duckoutlier.register(unregistered))
    for cursor in cursors:
        cursor.commit()
    assert unregistered.execute("SELECT count(*) FROM orders").fetchall() == [(202,)]
