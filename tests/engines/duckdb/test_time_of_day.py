"""Columns of the SQL type TIME, which only `outliers` reads."""

import datetime

import pytest

import duckoutlier
from tests.frontend_helpers import run_cli

pytestmark = pytest.mark.tables_only


@pytest.fixture(autouse=True)
def shifts(con):
    con.execute("""
        CREATE TABLE shifts AS
        SELECT if(range = 7, TIME '21:30:00', TIME '09:00:00' + to_minutes(range * 7 % 31))
            AS starts_at, 20 + range * 5 % 11 AS staff
        FROM range(120)
    """)


def test_reason_and_repair_have_clock_times(con):
    frame = con.table("shifts").df()
    (reason,) = duckoutlier.annotate(frame).outlier_reason.dropna()
    assert reason.startswith("starts_at 21:30:00 (expected about 09:1")
    repaired = duckoutlier.repair(frame, fill="expected")
    assert datetime.time(9, 10) < repaired.starts_at[7] < datetime.time(9, 20)


def test_stored_and_exported_models_read_seconds_since_midnight(con, tmp_path):
    con.execute(f"""
        CREATE TABLE fit AS FROM outlier_fit('shifts');
        COPY shifts TO '{tmp_path}/shifts.csv'
    """)
    expected = con.sql("FROM outliers('shifts')").df().outlier_score.tolist()
    exported = duckoutlier.to_sql(con, "fit", "shifts")
    for query in (f"FROM outlier_apply('{tmp_path}/shifts.csv', 'fit')", exported):
        assert con.sql(query).df().outlier_score.tolist() == pytest.approx(expected)


def test_command_line_summary_names_the_problem(con, tmp_path):
    con.execute(f"COPY shifts TO '{tmp_path}/shifts.parquet'")
    summary = run_cli("detect", f"{tmp_path}/shifts.parquet")
    assert "starts_at is later than expected in 1 row" in summary
