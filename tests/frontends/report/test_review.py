"""What a reader does with the report: sort, filter, save, and accept cells."""

import shutil
import subprocess

import openpyxl
import pandas as pd
import pytest

from tests.conftest import skip_unavailable
from tests.frontend_helpers import run_cli
from tests.frontends.report.firefox import wait_until
from tests.frontends.report.sales import (
    ASCENDING_IDS,
    HEADER,
    LONG_NOTE,
    WRONG_ROWS,
    read_csv_rows,
)

pytestmark = [pytest.mark.slow, pytest.mark.newest_only, pytest.mark.xdist_group("report")]

VISIBLE_IDS_SCRIPT = """[...document.querySelectorAll('#rows tbody tr:not([hidden])')]
    .map((row) => row.cells[2].textContent)"""
# For each suspect cell: whether it is inside the window's width, and its number of lines.
SUSPECT_LAYOUT_SCRIPT = """[...document.querySelectorAll('.finding label')].map((label) => {
    const box = label.getBoundingClientRect();
    const lineHeight = parseFloat(getComputedStyle(label).lineHeight);
    return [box.left >= 0 && box.right <= innerWidth, Math.round(box.height / lineHeight)];
})"""


def get_header_selector(name):
    return f"#rows th:nth-child({HEADER.index(name) + 3})"


def save_file(page, button_selector, path):
    with page.expect_download() as download:
        page.click(button_selector)
    download.value.save_as(path)
    return path


def assert_has_original_texts(saved_rows):
    header, *rows = saved_rows
    assert header == ["Row", "What looks wrong", *HEADER]
    expected = [[text.replace("=1+1", "'=1+1") for text in row] for row in WRONG_ROWS]
    assert sorted(row[2:] for row in rows) == expected


def test_columns_sort_by_value_and_filter_ignores_spaces_and_accents(open_page, sales_report):
    page = open_page(sales_report)
    for name, expected_ids in ASCENDING_IDS.items():
        page.click(get_header_selector(name))
        assert page.evaluate(VISIBLE_IDS_SCRIPT) == expected_ids, name
    page.click(get_header_selector("amount"))
    assert page.evaluate(VISIBLE_IDS_SCRIPT) == ["009", "007", "008", "010"]
    for query, order_id in {"  zoe muller ": "008", "1.10": "007", "12%": "009"}.items():
        page.fill("#search", query)
        assert page.evaluate(VISIBLE_IDS_SCRIPT) == [order_id]


def test_wrong_cells_are_in_view_and_pictures_precede_rows(open_page, sales_report):
    page = open_page(sales_report)
    for width, media in ((1024, "screen"), (360, "screen"), (720, "print")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media=media)
        assert page.evaluate(SUSPECT_LAYOUT_SCRIPT) == [[True, 2]] * 4
        picture, table = (page.locator(name).first.bounding_box() for name in ("figure", "#rows"))
        assert picture["y"] + picture["height"] < table["y"]


def test_saved_rows_keep_their_text_in_libreoffice(open_page, sales_report, tmp_path):
    saved_path = save_file(open_page(sales_report), "#save", tmp_path / "saved.csv")
    assert_has_original_texts(read_csv_rows(saved_path))

    executable = shutil.which("soffice") or skip_unavailable("LibreOffice")
    profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
    # Without its import dialog, LibreOffice must be told of the commas, the quotes and UTF-8.
    csv_filter = "--infilter=CSV:44,34,76"
    command = [executable, profile, "--headless", csv_filter, "--convert-to", "xlsx", saved_path]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    header, *rows = openpyxl.load_workbook(tmp_path / "saved.xlsx").active.iter_rows()
    assert [cell.value for cell in header] == ["Row", "What looks wrong", *HEADER]
    assert not any(cell.data_type == "f" for row in rows for cell in row)
    notes = {row[0].value: row[HEADER.index("note") + 2].value for row in rows}
    assert notes == {2: "'=1+1", 3: "Zoë  Müller", 4: LONG_NOTE.replace("\r", ""), 5: None}


def test_ticked_cells_are_accepted_by_the_next_run(open_page, sales_report, tmp_path):
    page = open_page(sales_report)
    page.check("tr:has-text('Müller') input")
    accepted_path = save_file(page, "#save-accepted", tmp_path / "accepted.csv")
    first_rows = [["order_id", "outlier_column", "outlier_value"], ["008", "amount", "£5100.00"]]
    assert read_csv_rows(accepted_path) == first_rows

    command = "detect", sales_report.with_name("sales.csv"), "--columns", "amount,rate"
    run_cli(*command, "--accepted", accepted_path, "--report", tmp_path / "second.html")
    page = open_page(tmp_path / "second.html")
    assert sorted(page.evaluate(VISIBLE_IDS_SCRIPT)) == ["007", "009", "010"]
    page.click("#tick-shown")
    saved_rows = read_csv_rows(save_file(page, "#save-accepted", accepted_path))
    assert saved_rows[:2] == first_rows and len(saved_rows) == 5
    run_cli(*command, "--accepted", accepted_path, "--fail-on-outliers")


def test_audit_report_saves_one_file_for_all_tables(open_page, tmp_path):
    directory = tmp_path / "data"
    directory.mkdir()
    values = [1200.5 if i in (5, 6) else 10 + i % 5 for i in range(120)]
    pd.DataFrame({"ID": range(120), "x": values}).to_csv(directory / "=a.csv", index=False)
    stations = pd.DataFrame({"station": ["north", None] * 60, "hour": [i // 2 for i in range(120)]})
    stations.assign(y=values).to_parquet(directory / "b.parquet")
    (directory / "c.csv").write_text("x\n")
    run_cli("audit", directory, "--report", tmp_path / "r.html")
    page = open_page(tmp_path / "r.html")
    assert page.inner_text("#headline").startswith("2 problems in the 2 tables that we checked.")
    assert page.inner_text("#unchecked").strip() == "c.csv was not checked: the table is empty"

    page.click("#tick-shown-1")
    page.click("#tick-shown-2")
    accepted_path = save_file(page, "#save-accepted-1", directory / "accepted.csv")
    assert read_csv_rows(accepted_path) == [
        ["table_name", "station", "hour", "ID", "outlier_column", "outlier_value"],
        ["b.parquet", "", "2", "", "y", "1200.5"],
        ["b.parquet", "north", "3", "", "y", "1200.5"],
        ["'=a.csv", "", "", "5", "x", "1200.5"],
        ["'=a.csv", "", "", "6", "x", "1200.5"],
    ]
    stations.assign(y=[*values[:-1], 1200.5]).to_parquet(directory / "b.parquet")
    output = run_cli("audit", directory, "--accepted", accepted_path)
    assert "Checked:    2 of 3 tables" in output and "Problems:   1\n" in output
    assert "b.parquet: y is 1200.5 in 3 rows, and in 1 of them" in output


def wait_for_download(path):
    """Return the rows of the CSV file at `path` once Firefox has finished writing it."""
    wait_until(
        lambda: path.exists() and path.stat().st_size and not any(path.parent.glob("*.part")),
        path.name,
    )
    return read_csv_rows(path)


def test_review_in_firefox(firefox, sales_report, tmp_path):
    firefox.open_file(sales_report)
    assert firefox.evaluate(SUSPECT_LAYOUT_SCRIPT) == [[True, 2]] * 4
    for name, expected_ids in ASCENDING_IDS.items():
        firefox.click(get_header_selector(name))
        assert firefox.evaluate(VISIBLE_IDS_SCRIPT) == expected_ids, name
    firefox.click("#save")
    assert_has_original_texts(wait_for_download(tmp_path / "flagged rows.csv"))
    firefox.type_text("#search", " zoe muller ")
    firefox.click("#tick-shown")
    firefox.click("#save-accepted")
    assert wait_for_download(tmp_path / "accepted.csv")[1:] == [["008", "amount", "£5100.00"]]
