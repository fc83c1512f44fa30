"""`outlier_summary`: the grouping, the descriptions and the order of problems."""

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from duckoutlier import detect
from tests.frontend_helpers import run_cli

pytestmark = pytest.mark.tables_only


@pytest.fixture(scope="module")
def trips():
    """Trips whose fare follows their distance, with one error of each of several kinds."""
    rng = np.random.default_rng(0)
    distance = rng.uniform(1, 30, 1500).round(1)
    distance[:20] = 0
    frame = pd.DataFrame(
        {
            "trip_id": range(1500),
            "distance": distance,
            "fare": (3 + 2.5 * distance + rng.normal(0, 0.3, 1500)).round(2),
            "wait": rng.normal(50, 5, 1500).round(),
            "zone": rng.choice(["Harbour", "Airport", "Old Town"], 1500),
        }
    )
    frame.loc[100:104, "wait"] = -999
    frame.loc[200, "wait"] = 5000
    frame.loc[300, "zone"] = "Airprot"
    return frame


def test_problems_partition_the_suspect_cells(con, trips):
    con.register("trips", trips)
    summary = con.sql("FROM outlier_summary('trips')").df()
    cells = con.sql("FROM outlier_cells('trips')").df()
    assert list(summary) == [
        "column_name",
        "kind",
        "row_count",
        "max_score",
        "description",
        "example",
    ]
    by_kind = summary.groupby(["column_name", "kind"]).agg({"row_count": "sum", "max_score": "max"})
    expected = cells.groupby(["outlier_column", "outlier_kind"]).outlier_score.agg(["size", "max"])
    assert by_kind.reset_index().values.tolist() == expected.reset_index().values.tolist()
    assert summary.example.isin(cells.outlier_reason).all()
    assert summary.description.tolist() == [
        "wait is -999 in 5 rows, which looks like a placeholder",
        "wait looks 100 times too large in 1 row",
        "zone looks like a typo in 1 row",
    ]


def test_a_named_value_is_counted_in_the_whole_table(con, trips, tmp_path):
    """Three of the five placeholders are accepted, and the file spells one of them differently."""
    con.register("history", trips.drop(columns=["wait", "zone"]))
    con.execute("CREATE TABLE models AS FROM outlier_fit('history')")
    reviewed = pd.DataFrame(
        {"trip_id": [100, 101, 102], "outlier_column": "wait", "outlier_value": "-999"}
    )
    path = tmp_path / "trips.csv"
    spelled = trips.astype({"wait": str})
    spelled.loc[100, "wait"] = "-999"
    spelled.to_csv(path, index=False)
    summary = detect(path, "summary", accepted=reviewed, con=con).df().set_index("kind")
    assert summary.row_count["placeholder"] == 2
    assert summary.description["placeholder"] == (
        "wait is -999 in 5 rows, and in 2 of them it looks like a placeholder"
    )
    assert con.sql("FROM outlier_summary('history', models := 'models')").fetchall() == []


def test_one_gross_error_comes_before_many_marginal_flags(con):
    rng = np.random.default_rng(1)
    x = rng.normal(100, 20, 6000)
    frame = pd.DataFrame({"x": x, "y": x + rng.normal(0, 1, 6000), "z": rng.normal(9, 1, 6000)})
    frame.loc[:59, "y"] += rng.uniform(7, 9, 60)
    frame.loc[500, "z"] = 900
    first, *others = detect(frame, "summary", con=con).fetchall()
    assert first[:3] == ("z", "extreme", 1)
    assert max(row[2] for row in others) > 10


def test_stream_is_read_once_and_names_stay_text(con, trips):
    name = "it's {0} (x); 100%"
    frame = trips[["wait", "zone"]].rename(columns={"wait": name, "zone": "outlier_row"})
    con.register("stream", pa.Table.from_pandas(frame).to_reader())
    rows = con.sql("SELECT p_description FROM outlier_summary('stream', prefix := 'p_')").fetchall()
    assert rows[0] == (f"{name} is -999 in 5 rows, which looks like a placeholder",)
    assert detect(frame, "summary", con=con).df().column_name.tolist() == [
        name,
        name,
        "outlier_row",
    ]


def test_relations_name_the_other_column(con):
    con.execute("""
        CREATE TABLE orders AS SELECT *,
            ordered + if(i = 7, -3, 1 + hash(i) % 9)::INTEGER AS shipped,
            ['Boaz', 'Dothan', 'Mobile', 'Selma'][1 + (i + (i = 40)::INTEGER) % 4] AS city,
            (35000 + 137 * (i % 20))::VARCHAR AS zip,
            if(i = 90, '1o5', (100 + i % 11)::VARCHAR) AS price
        FROM (
            SELECT i, DATE '2025-01-01' + (i * 37 % 300)::INTEGER AS ordered FROM range(2000) r(i))
    """)
    rows = con.sql("SELECT kind, description FROM outlier_summary('orders', exclude := 'i')")
    descriptions = dict(rows.fetchall())
    assert descriptions["invalid"] == "price is not a number in 1 row"
    assert descriptions["dependency"] == "city does not match the row's zip in 1 row"
    assert descriptions["order"] in (
        "shipped is before ordered in 1 row",
        "ordered is after shipped in 1 row",
    )


def test_terminal_prints_the_same_problems(con, trips, tmp_path):
    path = tmp_path / "trips.csv"
    trips.to_csv(path, index=False)
    expected = detect(path, "summary", group_by="zone", con=con).df().description.tolist()
    assert len(expected) == 2
    for method in ("auto", "summary"):
        lines = run_cli("detect", path, "-m", method, "--group-by", "zone").splitlines()
        assert [line.strip() for line in lines if line.strip().startswith("wait ")] == expected


def test_options_are_those_of_outlier_cells(con):
    cells, summary = (
        con.sql(f"SELECT options FROM outlier_methods(method := '{name}')").fetchall()
        for name in ("cells", "summary")
    )
    assert summary == cells
    con.execute("CREATE TABLE t AS SELECT 1 AS x")
    with pytest.raises(duckdb.Error, match='columns: the source has no column "y"'):
        con.sql("FROM outlier_summary('t', columns := 'y')")
