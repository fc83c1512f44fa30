"""File input (globs, JSON, workbooks, pipes), and the safety of file output."""

import csv
import datetime
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import duckdb
import openpyxl
import pandas as pd
import pytest
from click.testing import CliRunner

import duckoutlier
from duckoutlier.engines.duckdb.file_access import read_source
from duckoutlier.errors import InputError
from duckoutlier.frontends.cli import main
from duckoutlier.io import files, workbooks
from duckoutlier.io.options import ReadOptions
from tests.frontend_helpers import SUBPROCESS_ENVIRONMENT, run_cli
from tests.helpers import call_function, get_flagged_indices

VALUES = [900 if i == 3 else 10 + i % 5 for i in range(20)]
CSV_TEXT = "x\n" + "".join(f"{value}\n" for value in VALUES)
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "parquet": lambda frame, path: frame.to_parquet(path),
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_file(path, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    WRITERS[path.rpartition(".")[2]](pd.DataFrame(columns), path)


@pytest.mark.parametrize("extension", WRITERS)
def test_types_are_inferred_from_all_files(con, extension):
    for i in range(35):
        write_file(f"p{i:02}.{extension}", x=[2] * 30, y=1)
    write_file(f"p99.{extension}", y=[1], x=[2.4])
    result = call_function(con, "boxplot", f"p*.{extension}")
    assert (result.x.iloc[-1], get_flagged_indices(result)) == (2.4, [1050])


@pytest.mark.parametrize("extension", WRITERS)
@pytest.mark.parametrize("root_directory", ["set", "x=1"])
def test_hive_partitions_add_columns_without_replacing_any(con, extension, root_directory):
    for year in (2025, 2026):
        write_file(f"{root_directory}/year={year}/p.{extension}", x=VALUES)
    result = call_function(con, "boxplot", f"{root_directory}/*/*.{extension}", group_by="year")
    assert (result.x.tolist(), result.year.tolist()) == (VALUES * 2, [2025] * 20 + [2026] * 20)
    assert (
        call_function(con, "boxplot", f"{root_directory}/year=2025/p.{extension}").x.tolist()
        == VALUES
    )


def test_json_output_preserves_cells_and_is_valid():
    rows = [{"sim_id": 10**20 + i, "code": "12", "x": str(x)} for i, x in enumerate(VALUES)]
    rows[5]["x"] = "inf"
    Path("a.json").write_text(json.dumps(rows), encoding="utf-8-sig")
    run_cli("detect", "a.json", "-m", "boxplot", "--exclude", "code", "-o", "o.json")
    written = json.loads(Path("o.json").read_text(), parse_constant=pytest.fail)
    assert (int(written[1]["sim_id"]), written[1]["code"]) == (10**20 + 1, "12")
    assert (written[3]["is_outlier"], written[5]["outlier_score"]) == (True, "Infinity")
    run_cli("sql", "SELECT {a: ['nan'::DOUBLE, 1], b: 'NaN \" x'} AS s", "-o", "o.jsonl")
    assert json.loads(Path("o.jsonl").read_text()) == {"s": {"a": ["NaN", 1], "b": 'NaN " x'}}


def test_json_keys_that_differ_in_case_are_separate_columns(con):
    Path("a.json").write_text(json.dumps([{"x": 1, "X": x} for x in VALUES]))
    assert get_flagged_indices(call_function(con, "boxplot", "a.json")) == [3]


def write_workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save("a.xlsx")


def test_workbook_is_read_and_written_with_highlights(con):
    day = datetime.datetime(2026, 3, 1)
    rows = [["Sales"], [], [None, "order_id", "day", "x"]]
    rows += [[None, i, day, x] for i, x in enumerate(VALUES)] + [[None, "Total", None, 1]]
    write_workbook(March=rows, April=rows, Notes=[["a", 1]])
    with pytest.raises(duckdb.Error, match="several sheets: March, April\\."):
        call_function(con, "boxplot", "a.xlsx")
    result = call_function(con, "boxplot", "a.xlsx#march")
    assert (get_flagged_indices(result), result.day[0], result.order_id[20]) == ([3], day, "Total")
    summary = run_cli("detect", "a.xlsx", "--sheet", "March", "-o", "o.xlsx")
    assert "1 of 20 rows" in summary and "totals" in summary
    sheet = openpyxl.load_workbook("o.xlsx").active
    highlighted = [cell for row in sheet for cell in row if cell.fill.fill_type]
    assert [(cell.coordinate, cell.value) for cell in highlighted] == [("C5", 900)]
    assert sheet["G5"].value.startswith("x 900 (expected")


@pytest.mark.parametrize("name", ["a.xlsx", "a.json"])
def test_typed_number_is_not_read_with_the_decimal_mark_of_text(con, name):
    rows = [(1.125, "12,50 €", 2.375), (3, "1.200 €", "4,5"), (2.5, "7,25 €", "1.000,5")] * 2
    names = ["typed", "text", "mixed"]
    write_workbook(Sales=[names, *rows])
    Path("a.json").write_text(json.dumps([dict(zip(names, row, strict=True)) for row in rows]))
    expected = [[1.125, 12.5, 2.375], [3, 1200, 4.5], [2.5, 7.25, 1000.5]] * 2
    assert call_function(con, "boxplot", name)[names].to_numpy().tolist() == expected


def test_formula_without_a_saved_value_is_an_error(con):
    write_workbook(Sales=[["x", "twice"], *([x, f"=2*A{i + 2}"] for i, x in enumerate(VALUES))])
    with pytest.raises(duckdb.Error, match=r"cell B2 .* formula without a saved value"):
        call_function(con, "boxplot", "a.xlsx")


def test_merged_cell_fills_its_rows_and_lock_file_is_skipped(con):
    book = openpyxl.Workbook()
    for row in [("Sales",), ("store", "x"), *(("ab"[i // 10], x) for i, x in enumerate(VALUES))]:
        book.active.append(row)
    for cell_range in ("A1:B1", "A3:A12", "A13:A22"):
        book.active.merge_cells(cell_range)
    book.save("a.xlsx")
    Path("~$a.xlsx").write_bytes(b"owner")
    assert call_function(con, "boxplot", "*.xlsx").store.tolist() == ["a"] * 10 + ["b"] * 10


def test_url_is_read_like_a_local_file(con, tmp_path):
    Path("a.csv?key=1").write_text("Title\n\n" + CSV_TEXT + "1o5\n")
    result = call_function(con, "outliers", f"file://{tmp_path}/a.csv?key=1")
    assert get_flagged_indices(result) == [3, 20]


def test_allowed_directories_restrict_file_reads(tmp_path):
    for name in ("allowed/a.csv", "other/a.csv"):
        write_file(name, x=VALUES)
    con = duckoutlier.connect()
    con.execute(f"SET allowed_directories = ['{tmp_path}/allowed']")
    con.execute("SET enable_external_access = false")
    assert get_flagged_indices(call_function(con, "boxplot", "allowed/a.csv")) == [3]
    with pytest.raises(duckdb.PermissionException):
        call_function(con, "boxplot", "other/a.csv")
    (name,) = con.execute("SELECT duckoutlier_connection()").fetchone()
    with pytest.raises(InputError, match="cannot be read"):
        read_source("other/a.csv", name, ReadOptions())


def test_prepared_statement_rereads_a_file_evicted_from_the_cache(con):
    write_file("a.csv", x=VALUES)
    con.execute("PREPARE flags AS SELECT x FROM boxplot('a.csv') WHERE is_outlier")
    files.clear_cache()
    assert con.execute("EXECUTE flags").fetchall() == [(900,)]


def test_quoting_option_enables_backslash_escapes():
    Path("a.csv").write_text('name,x\n"5\\" disk",1\n' + "a,2\n" * 5)
    assert "--quoting" in run_cli("detect", "a.csv", expected_status=1)
    run_cli("detect", "a.csv", "--quoting", "backslash", "-o", "o.parquet")
    assert pd.read_parquet("o.parquet").name[0] == '5" disk'


def test_sheet_row_limit_is_checked_before_scoring(monkeypatch):
    monkeypatch.setattr(workbooks, "MAX_ROW_COUNT", 19)
    Path("a.csv").write_text(CSV_TEXT)
    assert run_cli("detect", "a.csv", "-o", "o.xlsx", expected_status=1).startswith(
        "Error: a sheet holds 19"
    )


def test_formula_like_text_is_escaped_in_spreadsheet_output():
    formula_texts = ["=1+1", " =a", "+cmd|' /C calc'!A0", "-2+3", "@SUM(A1)", "- a note"]
    literal_texts = ["-5", "-1.5e-3", "+44 (0)20 7946-0958", "@name", "-", "a=b", "#N/A", "1" * 20]
    sql_literals = ", ".join(
        "'" + text.replace("'", "''") + "'" for text in formula_texts + literal_texts
    )
    query = f'SELECT unnest([{sql_literals}]) AS "=h", 2::HUGEINT << 70 AS n'
    assert "7 cells" in run_cli("sql", query, "-o", "o.csv")
    with open("o.csv", newline="") as file:
        written = [row[0] for row in csv.reader(file)]
    assert written == ["'" + text for text in ["=h", *formula_texts]] + literal_texts
    run_cli("sql", query, "-o", "o.xlsx")
    sheet = openpyxl.load_workbook("o.xlsx").active
    assert [(cell.data_type, cell.value) for cell in sheet["A"]] == [
        ("s", text) for text in ["=h", *formula_texts, *literal_texts]
    ]
    run_cli("sql", query, "-o", "o.parquet")
    assert int(sheet["B2"].value) == pd.read_parquet("o.parquet").n[0] == 2**71


@pytest.mark.parametrize(
    ("query", "output"),
    [
        ("FROM boxplot('in/*.csv')", "in/a.csv"),
        ("FROM boxplot('in/a.csv')", "link.csv"),
        ("FROM read_csv('in/' || 'a.csv') LIMIT 1", "in/a.csv"),
    ],
)
def test_sql_command_does_not_overwrite_its_input(query, output):
    Path("in").mkdir()
    Path("in/a.csv").write_text("Title\n\n" + CSV_TEXT)
    Path("link.csv").symlink_to("in/a.csv")
    assert "never replaced" in run_cli("sql", query, "-o", output, expected_status=1)
    assert Path("in/a.csv").read_text() == "Title\n\n" + CSV_TEXT
    assert run_cli("sql", "SELECT 'a.csv'", "-o", output) == ""


@pytest.mark.parametrize("extension", WRITERS)
def test_standard_input_gives_the_same_summary_as_a_file(extension):
    write_file(f"a.{extension}", x=VALUES)
    arguments = ["detect", "-", "--format", extension]
    piped = CliRunner().invoke(main, arguments, input=Path(f"a.{extension}").read_bytes())
    assert piped.output == run_cli("detect", f"a.{extension}")


@pytest.mark.slow
def test_sigterm_removes_temporary_files(tmp_path):
    Path("a.csv").write_text("Title\n\n" + CSV_TEXT)
    temporary_directory = tmp_path / "scratch"
    temporary_directory.mkdir()
    query = "CREATE TABLE t AS FROM boxplot('a.csv'); SELECT sum(range) FROM range(1e13::BIGINT)"
    command = [sys.executable, "-m", "duckoutlier", "sql", query]
    with subprocess.Popen(
        command, env=SUBPROCESS_ENVIRONMENT | {"TMPDIR": str(temporary_directory)}
    ) as process:
        try:
            while process.poll() is None and not any(temporary_directory.iterdir()):
                time.sleep(0.02)
            time.sleep(1)
            process.terminate()
            assert process.wait(30) == 128 + signal.SIGTERM
        finally:
            process.kill()
    assert list(temporary_directory.iterdir()) == []
