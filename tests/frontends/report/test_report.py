"""The HTML report, in a real browser."""

import re

import pandas as pd
import pytest

from duckoutlier import detect
from tests.frontend_helpers import run_cli
from tests.helpers import make_correlated_rows

pytestmark = pytest.mark.xdist_group("report")

HTML_COLUMN_NAME = "<script>document.title='run'</script>"
HTML_CELL_VALUE = "<img src=x onerror=\"document.title='run'\">{{ 7*7 }}"


@pytest.fixture
def report(open_page, tmp_path):
    def open_report(data, *options):
        text = data if isinstance(data, str) else data.to_csv(index=False)
        (tmp_path / "a&b.csv").write_text(text, encoding="utf-8")
        run_cli("detect", tmp_path / "a&b.csv", "--report", tmp_path / "r.html", *options)
        page = open_page(tmp_path / "r.html")
        assert page.title() == "Outliers in a&b.csv"
        return page

    return open_report


def get_table_cells(page, name):
    return [row.locator("td").all_inner_texts() for row in page.locator(f"#{name} tbody tr").all()]


def get_visible_column(page, position):
    return page.locator(f"#rows tbody tr:visible td:nth-child({position})").all_inner_texts()


@pytest.mark.slow
def test_report_escapes_html_and_supports_sorting_filtering_and_download(report):
    data = pd.DataFrame(
        make_correlated_rows(300, 3, outlier_count=0) + 20, columns=[HTML_COLUMN_NAME, "価格", "z"]
    ).round(2)
    data["g"], data["note"] = [HTML_CELL_VALUE, "b"] * 150, [f"=A{i}" for i in range(300)]
    data.loc[[8, 20, 100], "z"], data.loc[51, HTML_COLUMN_NAME] = 0, 2000
    page = report(data, "--group-by", "g")
    assert page.inner_text("#headline").startswith("4 of 300 rows")
    assert page.locator("#problems a").all_inner_texts() == [
        "z is 0 in 3 rows, which looks like a placeholder",
        f"{HTML_COLUMN_NAME} looks 100 times too large in 1 row",
    ]
    assert get_table_cells(page, "groups") == [
        [HTML_CELL_VALUE, "150", "3", "0"],
        ["b", "150", "1", "0"],
    ]
    assert (page.locator("figure").count(), page.locator("#methods, img").count()) == (2, 0)
    suspect_texts = page.locator("#rows .suspect").all_inner_texts()
    assert len(suspect_texts) == 4 and all(
        re.match(r"(0|2000)\.0\s+expected about [12]\d", cell_text) for cell_text in suspect_texts
    )

    page.click("#rows th:first-child")
    assert get_visible_column(page, 1) == ["10", "22", "53", "102"]
    page.click("#problems a")
    page.click("#rows th:first-child")
    assert get_visible_column(page, 1) == ["102", "22", "10"]
    page.fill("#search", "a20")
    with page.expect_download() as download:
        page.click("#save")
    saved = pd.read_csv(download.value.path())
    assert saved[["Row", "z", "g", "note"]].values.tolist() == [[22, 0, HTML_CELL_VALUE, "'=A20"]]

    page.set_viewport_size({"width": 390, "height": 800})
    overflow_script = "[document.documentElement, rows.parentNode].map(e => e.scrollWidth > 390)"
    assert page.evaluate(overflow_script) == [False, False]


@pytest.mark.slow
def test_row_numbers_match_spreadsheet_rows(report):
    page = report('Title\n\nname,x\n"two\nlines",1\n\n,\n' + "a,2\nb,3\n" * 3 + "c,9000\n")
    assert get_visible_column(page, 1) == ["13"]


@pytest.mark.slow
@pytest.mark.newest_only
def test_compare_option_lists_other_methods(report):
    data = pd.DataFrame(make_correlated_rows(60, 3), columns=["a", "b", "y"])
    page = report(data, "-m", "dffits", "--response", "y", "--prefix", "p_", "--compare")
    boxplot_flag_count = detect(data, "boxplot").df().is_outlier.sum()
    assert {row[0]: row[1] for row in get_table_cells(page, "methods")}["boxplot"] == str(
        boxplot_flag_count
    )
    assert "cooks_distance" in page.inner_text("#methods")
    small_table = pd.DataFrame(make_correlated_rows(5, 4, outlier_count=0), columns=list("abcd"))
    assert "too few rows" in report(small_table, "-m", "boxplot", "--compare").inner_text(
        "#methods"
    )
    assert report(small_table[:0]).inner_text("#headline").startswith("Nothing was checked")


@pytest.mark.slow
def test_page_size_is_bounded_and_truncation_is_reported(tmp_path):
    data = pd.DataFrame({f"<{j}": ["<" * 400] * 600 for j in range(230)})
    data["x"] = [1, 2, 1, 2, 1, 1000] * 100
    data.to_parquet(tmp_path / "a.parquet")
    run_cli("detect", tmp_path / "a.parquet", "-m", "boxplot", "--report", tmp_path / "r.html")
    text = (tmp_path / "r.html").read_text()
    assert len(text.encode()) < 2e6
    assert "of the 100 rows" in text and "200 of the 231 columns" in text and "<mark>1000<" in text
