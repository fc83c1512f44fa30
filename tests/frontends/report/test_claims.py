"""What the report says about what it checked, what it left out, and what happened over time."""

import html
import re

import numpy as np
import pandas as pd
import pytest

import duckoutlier
from duckoutlier.frontends.findings import Findings
from duckoutlier.frontends.problems import ProblemCatalog
from duckoutlier.frontends.report import build_table_report, render_report
from tests.frontend_helpers import run_cli

pytestmark = pytest.mark.tables_only


@pytest.fixture
def build_report(con, tmp_path):
    def build(frame, method="auto", compare=False, **options):
        frame.to_csv(tmp_path / "t.csv", index=False)
        findings = Findings(con, str(tmp_path / "t.csv"), method, options)
        findings.run_method()
        catalog = ProblemCatalog(findings) if findings.has_flags else None
        report = build_table_report("t.csv", findings, catalog, compare)
        findings.drop_tables()
        return report

    return build


def get_text(report):
    body = render_report(report).partition("</h1>")[2].partition("<script")[0]
    without_inline_tags = re.sub(r"</?(strong|a)\b[^>]*>", "", body)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", without_inline_tags)).split())


def test_unread_columns_and_unjudged_rows_are_no_all_clear(build_report):
    dates = [f"{1 + i % 12:02}/{1 + i // 12:02}/2026" for i in range(40)]
    frame = pd.DataFrame({"date": dates, "x": np.arange(40) % 7 + 0.5, "blank": None})
    text = get_text(build_report(frame))
    assert "0 of 40 rows look wrong in the columns that we checked" in text
    assert "We checked x as numbers." in text
    assert "Not checked: date (could not be read as dates" in text and "blank (all NULL)" in text

    text = get_text(build_report(frame, group_by="date"))
    assert text.startswith("Nothing was checked.")
    assert "look wrong" not in text and "We checked" not in text


def test_omitted_rows_groups_and_cells_are_counted(build_report):
    x = np.tile([10.0, 11, 12, 13, 14, 15, 16, 17, 18, -999], 2100)
    x[0] = 5000
    frame = pd.DataFrame({"g": np.arange(21_000) // 100, "x": x})
    report = build_report(frame, "boxplot", group_by="g")
    text = get_text(report)
    assert "it lists 2,000 of the 2,101 rows" in text and "-o flagged.csv" in text
    assert "200 of the 210 groups" in text and "The other 10 have 100 findings" in text
    assert "It shows 300 of the 2,101 cells" in text
    assert {label.text for label in report.charts[0].labels} == {"-999", "5,000"}


def test_picture_separates_a_value_that_only_a_combination_contradicts(build_report):
    rng = np.random.default_rng(0)
    width = rng.lognormal(1.7, 0.4, 1000)
    depth = rng.normal(62, 1.5, 1000)
    frame = pd.DataFrame({"width": width, "height": width * depth / 100, "depth": depth})
    frame.loc[:4, "depth"] = np.where(depth[:5] > 62, 60, 64)
    frame["other_width"] = width * rng.normal(1, 0.001, 1000)
    report = build_report(frame.round(3))
    assert report.charts
    for chart in report.charts:
        inliers = np.array(re.findall(r"M([\d.]+) ([\d.]+)", chart.dot_path), float)
        assert "order" not in chart.caption and abs(np.corrcoef(inliers.T)[0, 1]) > 0.99


def test_compare_is_refused_where_it_has_no_effect(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("day,x\n2025-01-01,1\n")
    arguments = "-m", "series", "--report", tmp_path / "r.html", "--compare"
    assert "does not apply to series" in run_cli("detect", path, *arguments, expected_status=1)
    assert "needs --report" in run_cli("detect", path, "--compare", expected_status=1)


@pytest.mark.slow
@pytest.mark.newest_only
def test_compare_says_which_columns_each_method_read(build_report):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), columns=["a", "b"])
    text = get_text(build_report(frame.assign(kind=["u", "v"] * 20), compare=True))
    assert "2 of 3: a, b" in text and "same columns" not in text


@pytest.mark.parametrize("method", ["series", "series_incidents"])
def test_series_page_names_the_day_and_marks_every_wrong_column(build_report, method):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(100, 1, (60, 3)).round(1), columns=["a", "a 1", "c"])
    frame.insert(0, "day", pd.date_range("2025-01-01", periods=60))
    frame.loc[40, ["a", "a 1"]] = 20, 300
    report = build_report(frame, method)
    text = get_text(report)
    assert text.startswith("1 incident in 60 rows from 1 January 2025 to 1 March 2025.")
    assert "on 10 February 2025" in text.partition("Pictures")[0]
    assert re.findall(r"<mark>(.*?)</mark>", render_report(report)) == ["20.0", "300.0"]
    labels = {chart.subject: [label.text for label in chart.labels] for chart in report.charts}
    assert labels == {"a": ["2025-02-10"], "a 1": ["2025-02-10"]}


@pytest.mark.slow
def test_periods_page_names_segments_days_and_the_time_zone():
    con = duckoutlier.connect()
    con.execute("""
        SET TimeZone = 'America/New_York';
        CREATE TABLE flights AS SELECT
            TIMESTAMPTZ '2025-01-01' + to_minutes(i * 6) AS departure,
            ['AA', 'DL', 'UA', 'WN'][1 + i % 4] AS carrier,
            (500 + 4 * (i // 4 % 60)) * if(carrier = 'WN' AND i >= 240 * 50, 1.61, 1) AS distance,
            if(i // 240 = 30 AND i % 240 < 66, NULL, 100 + i % 7) AS weight
        FROM range(240 * 60) AS ids(i)
    """)
    findings = Findings(con, "flights", "periods", {})
    findings.run_method()
    report = build_table_report("flights", findings, ProblemCatalog(findings))
    first_screen, _, rest = get_text(report).partition("Pictures")
    assert first_screen.startswith("2 incidents in 14,400 rows")
    assert "America/New_York" in first_screen and "31 January 2025" in first_screen
    assert "Open: carrier = 'WN': median distance 1.61 times the usual since 20 Feb" in first_screen
    assert "null_share(weight) 27.5% expected about 0%" in rest and "0.275 " not in rest
    assert "<button>Row</button>" not in render_report(report)

    chart = report.charts[0]
    assert (chart.subject, chart.labels[0].text) == (
        "median(distance), carrier WN",
        "since 2025-02-20",
    )
    # The segment's median is 618 before the change, and the axis has a margin of 4%.
    assert (chart.y_axis.low, chart.y_axis.high) == pytest.approx((618, 618 * 1.61), rel=0.04)
