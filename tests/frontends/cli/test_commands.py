"""The `detect` and `sql` commands: formats, options, exit status and error messages."""

import csv
import gzip
import io
import json
import re
import sys
import time

import duckdb
import pytest

from benchmarks.harness import get_required_options
from duckoutlier.frontends.cli import terminal
from duckoutlier.io import writing
from duckoutlier.methods import METHODS
from tests.frontend_helpers import ORDERS_SQL, run_cli

PRICES = ["1.50", "2.5", "2.25", "1.75", "2", "3", "2.5", "1099.5"]
CLEAN_CSV = "name,price\n" + "".join(f"café {i},{price}\n" for i, price in enumerate(PRICES))
GERMAN_CSV = CLEAN_CSV.replace(",", ";").replace(".", ",")
BOXPLOT_ARGUMENTS = ("-m", "boxplot")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clean.csv").write_text(CLEAN_CSV, encoding="utf-8")
    return tmp_path


@pytest.fixture
def shop_database():
    with duckdb.connect("shop.duckdb") as con:
        con.execute(ORDERS_SQL + "DELETE FROM orders WHERE order_id NOT BETWEEN 1101 AND 1300")


def read_csv_rows(path, delimiter=","):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter=delimiter))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["o.csv", "o.tsv", "o.csv.gz", "o.parquet", "o.json", "o.jsonl", "o.xlsx"]
)
def test_each_file_format_round_trips(shop_database, name):
    summary = run_cli("detect", "shop.duckdb", "-m", "mlrsb")
    assert "Used:       qty, price, weight, shipping\n" in summary
    assert "order_id (identifier)" in summary and "store (not numeric)" in summary
    assert "Flagged:    1 of 200 rows" in summary and "price 4,949 (expected about" in summary
    run_cli("sql", "-d", "shop.duckdb", "FROM orders", "-o", name)
    assert run_cli("detect", name, "-m", "mlrsb", "-o", f"flagged_{name}") == summary
    rescoring_call = f"boxplot('flagged_{name}', columns := 'qty', prefix := 'p')"
    assert (
        run_cli("sql", f"SELECT order_id FROM {rescoring_call} WHERE is_outlier")
        == "order_id\n1207\n"
    )


@pytest.mark.slow
@pytest.mark.newest_only
@pytest.mark.parametrize("method", METHODS)
def test_every_method_option_matches_the_sql_function(shop_database, con, method):
    options = get_required_options(method, "price")
    for option in METHODS[method].options:
        if option.value_type is dict:
            options[option.name] = {"order_id": option.choices[0]}
        elif option.choices or option.value_type is bool:
            options[option.name] = option.choices[-1] if option.choices else True
        else:
            options[option.name] = option.value_type((option.default or 2) * 1.5)
    texts = {
        name: ",".join(map("=".join, value.items())) if isinstance(value, dict) else value
        for name, value in options.items()
    }
    arguments = [f"--{name.replace('_', '-')}={text}" for name, text in texts.items()]
    arguments = [argument.removesuffix("=True") for argument in arguments]
    run_cli(
        "detect", "shop.duckdb", "-m", method, "--group-by", "STORE", "-o", "o.parquet", *arguments
    )
    con.execute("ATTACH 'shop.duckdb' (READ_ONLY)")
    named_arguments = "".join(f', "{name}" := {value!r}' for name, value in options.items())
    expected = con.sql(
        f"FROM {method}('shop.orders', group_by := 'store'{named_arguments})"
    ).fetchall()
    assert con.sql("FROM 'o.parquet'").fetchall() == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN_CSV.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"), []),
        (("Sales of March\n\n" + CLEAN_CSV + "\n\n").encode(), []),
        (("Sales of March,\n,\n" + CLEAN_CSV).encode(), []),
        (CLEAN_CSV.replace("\n", "\r\n", 3).replace("2.25", "2.25\n  ").encode(), []),
        (CLEAN_CSV.replace("café 1", "#1").replace("café 2", '5" disk').encode(), []),
        (("Sales,March\n" + CLEAN_CSV).encode(), ["--skip", "1"]),
        (CLEAN_CSV.replace(",", "~").encode(), ["--delimiter", "~"]),
        (
            CLEAN_CSV.replace(",", "\t").encode("utf-16"),
            ["--encoding", "utf-16", "--delimiter", r"\t"],
        ),
        (
            GERMAN_CSV.replace("é", "€").encode("cp1252"),
            ["--encoding=cp1252", "--decimal-separator=,"],
        ),
        (GERMAN_CSV.replace("1099", "1.099").encode(), ["--thousands=."]),
        (GERMAN_CSV.replace("1099", "1.099").encode(), []),
    ],
)
def test_csv_dialects_and_encodings_give_the_same_summary(working_directory, content, options):
    (working_directory / "saved[1].TXT").write_bytes(content)
    expected = run_cli("detect", "clean.csv", *BOXPLOT_ARGUMENTS)
    output = run_cli("detect", "saved[1].TXT", *BOXPLOT_ARGUMENTS, *options, "-o", "o.tsv")
    assert re.sub("Skipped: .*\n", "", output) == expected
    assert ("above the header" in output) == content.startswith(b"Sales")
    assert [row[2] for row in read_csv_rows("o.tsv", "\t")] == [
        "is_outlier",
        *["false"] * 7,
        "true",
    ]


def test_output_preserves_cell_text_and_escapes_formulas(working_directory):
    rows = [["code", "=price", "day", "note"]]
    prices = [price.replace(".", ",") for price in [*PRICES, "NA", "oops"]]
    rows += [[f"00{i}", price, "01/02/2024", '=1+1; "a"\nb'] for i, price in enumerate(prices)]
    with gzip.open("in.csv.gz", "wt", newline="") as file:
        csv.writer(file, delimiter=";").writerows(rows)
    options = ("--decimal-separator", ",", "--missing", "oops")
    command = ("detect", "in.csv.gz", *BOXPLOT_ARGUMENTS, *options, "-o", "o.csv")
    assert "2: =price is missing" in run_cli(*command, "--verbatim")
    assert [row[:4] for row in read_csv_rows("o.csv", ";")] == rows
    assert "Guarded:    14 cells" in run_cli(*command)
    written_rows = read_csv_rows("o.csv", ";")
    assert [row[:4] for row in written_rows] == [
        [re.sub("^=", "'=", cell) for cell in row] for row in rows
    ]
    assert (written_rows[8][4], written_rows[8][6], written_rows[8][7][:7]) == (
        "true",
        "1,5",
        "'=price",
    )


def test_dates_are_not_rewritten(working_directory):
    rows = [{"at": "2024-01-02T10:00:00Z", "day": "01/02/2024", "v": value} for value in range(5)]
    (working_directory / "in.json").write_text(json.dumps(rows))
    (working_directory / "in.csv").write_text("day,v\n" + "01/02/2024,1\n" * 5)
    for name, expected_cells in (("in.json", rows[0]), ("in.csv", {"day": "01/02/2024"})):
        run_cli("detect", name, *BOXPLOT_ARGUMENTS, "-o", "o.json")
        assert (
            json.loads((working_directory / "o.json").read_text())[0].items()
            >= expected_cells.items()
        )


@pytest.mark.slow
def test_fraction_after_many_integers_is_preserved_and_rows_stay_aligned(working_directory):
    lines = [f"{i},{2.4 if i == 250_000 else 2}" for i in range(300_000)]
    (working_directory / "long.csv").write_text("\n".join(["id,v", *lines]))
    assert "250001  250000" in run_cli("detect", "long.csv", *BOXPLOT_ARGUMENTS, "-o", "o.csv")
    assert [row[:2] for row in read_csv_rows("o.csv") if row[2] == "true"] == [["250000", "2.4"]]


@pytest.mark.slow
def test_exit_status_distinguishes_outliers_errors_and_usage(working_directory):
    run_cli(
        "detect",
        "clean.csv",
        *BOXPLOT_ARGUMENTS,
        "--fail-on-outliers",
        "-o",
        "o.csv",
        expected_status=3,
    )
    assert (working_directory / "o.csv").exists()
    run_cli(
        "detect",
        "clean.csv",
        *BOXPLOT_ARGUMENTS,
        "--fail-on-outliers",
        "--whisker",
        1e6,
        expected_status=0,
    )
    run_cli("detect", "absent.csv", "--fail-on-outliers", expected_status=2)
    unscored_output = run_cli(
        "detect", "clean.csv", "--group-by", "name", "--fail-on-outliers", expected_status=1
    )
    assert "nothing was checked" in unscored_output
    for rows, cause in (
        ("", "no rows"),
        (CLEAN_CSV[11:] + "a,\n" * 9, "9 of 17 rows could not be"),
    ):
        (working_directory / "in.csv").write_text("name,price\n" + rows, encoding="utf-8")
        assert cause in run_cli(
            "detect", "in.csv", *BOXPLOT_ARGUMENTS, "--fail-on-outliers", expected_status=1
        )


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a;price\nx;1,500\n", [], '"price" holds numbers.*--decimal-separator ,'),
        (CLEAN_CSV, ["--decimal-separator=,"], '"price" holds numbers.*check --decimal-separator'),
        (CLEAN_CSV, ["--delimiter", "||"], "one ASCII character"),
        (CLEAN_CSV.encode("cp1252"), [], "not UTF-8 text.*--encoding"),
        ("", [], "is empty"),
        (CLEAN_CSV + "a,2,3\nb,4\n", [], "line 10 .*3 cells.*--delimiter or --skip"),
        (CLEAN_CSV, ["--encoding", "klingon"], 'no text encoding "klingon"'),
        (CLEAN_CSV, ["--columns", "name, prise"], 'no column "prise". Did you mean "price"'),
        (CLEAN_CSV, ["-m", "mdc"], "Did you mean"),
        (CLEAN_CSV, ["-m", "dffits"], "--response 'price'"),
        (CLEAN_CSV, ["-m", "mcd", "--whisker", "2"], 'mcd has no option "whisker"'),
        (CLEAN_CSV, ["-m", "mcd", "--alpha", "2"], "alpha must be"),
        (CLEAN_CSV, ["-o", "./in.csv"], "is the input"),
        (CLEAN_CSV, ["--report", "link.csv"], "is the input"),
        (CLEAN_CSV, ["-o", "o.xls"], "must end in"),
        (CLEAN_CSV, ["-o", "absent/o.csv"], "no directory absent"),
    ],
)
def test_errors_are_one_line(working_directory, content, options, message):
    content = content if isinstance(content, bytes) else content.encode()
    (working_directory / "in.csv").write_bytes(content)
    (working_directory / "link.csv").symlink_to("in.csv")
    (line,) = run_cli("detect", "in.csv", *options, expected_status=1).splitlines()
    assert re.match(f"Error: .*{message}", line)
    assert (working_directory / "in.csv").read_bytes() == content


def test_database_is_read_only_without_write_option(shop_database, working_directory):
    assert "read-only" in run_cli(
        "sql", "-d", "shop.duckdb", "DROP TABLE orders", expected_status=1
    )
    run_cli("sql", "-d", "shop.duckdb", "--write", "CREATE VIEW v AS FROM orders LIMIT 50")
    before = (working_directory / "shop.duckdb").read_bytes()
    assert "orders, v" in run_cli("detect", "shop.duckdb", expected_status=1)
    assert 'mean "orders"' in run_cli(
        "detect", "shop.duckdb", "--table", "order", expected_status=1
    )
    assert "of 50 rows" in run_cli("detect", "shop.duckdb", "--table", "V")
    assert (working_directory / "shop.duckdb").read_bytes() == before


def test_failed_write_preserves_the_existing_file(working_directory):
    (working_directory / "o.csv").write_text("old")
    failing_query = "SELECT if(range < 500000, range, error('late')) FROM range(600000)"
    assert "late" in run_cli("sql", failing_query, "-o", "o.csv", expected_status=1)
    assert "never replaced" in run_cli(
        "sql", "FROM 'clean.csv'", "-o", "clean.csv", expected_status=1
    )
    with (
        pytest.raises(KeyboardInterrupt),
        writing.write_atomically(working_directory / "o.csv") as temporary_path,
    ):
        temporary_path.write_text("half")
        raise KeyboardInterrupt
    assert (working_directory / "o.csv").read_text() == "old"
    assert sorted(path.name for path in working_directory.iterdir()) == ["clean.csv", "o.csv"]


def test_terminal_control_characters_in_input_are_escaped(working_directory):
    (working_directory / "in.csv").write_text(
        CLEAN_CSV.replace("price", "\x1b]0;price"), encoding="utf-8"
    )
    assert r"Used:       \x1b]0;price" in run_cli("detect", "in.csv", *BOXPLOT_ARGUMENTS)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_shown_only_on_a_terminal(monkeypatch, is_terminal):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setattr(terminal, "PROGRESS_INTERVAL_SECONDS", 0.01)
    with terminal.show_progress("Scoring"):
        time.sleep(0.3)
    assert ("\rScoring: 0 s" in stderr.getvalue()) == is_terminal


@pytest.mark.slow
def test_series_and_periods_write_summary_output_and_report(working_directory):
    days = [(f"{day % 28 + 1:02}.{day // 28 + 1:02}.2025", day) for day in range(56)]
    lines = [f"{day},{100 + i % 3},{9 if i == 40 else 50 + i % 2}\n" for day, i in days]
    (working_directory / "daily.csv").write_text("day,a,a b\n" + "".join(lines))
    output = run_cli("detect", "daily.csv", "-m", "series", "--report", "r.html", "-o", "o.csv")
    assert "a b is lower than expected in 1 row" in output and "2025-02-13" in output
    assert read_csv_rows("o.csv")[41][:4] == ["13.02.2025", "101", "9", "true"]
    page = (working_directory / "r.html").read_text()
    assert "<mark>9</mark>" in page and "against time" in page
    output = run_cli("detect", "daily.csv", "-m", "periods", "--report", "r.html", "-o", "o.xlsx")
    assert "median(a b) is lower than expected in 1 period" in output
    output = run_cli("detect", "daily.csv", "-m", "series_incidents", "--fail-on-outliers")
    assert "Closed:     a b 82% below the usual on 13 February 2025" in output
    arguments = ("-m", "period_incidents", "--segments", "", "--through", "2025-03-01")
    output = run_cli("detect", "daily.csv", *arguments, "--fail-on-outliers", expected_status=3)
    assert "Open:       no rows since 1 March 2025" in output
    fit_query = "FROM outlier_fit('daily.csv', method := 'series')"
    assert "no fit to store" in run_cli("sql", fit_query, expected_status=1)


def test_coefficients_treat_categorical_codes_as_levels(working_directory):
    (working_directory / "in.csv").write_text("g,y\n1,1\n1,3\n7,11\n7,13\n")
    command = ("detect", "in.csv", "-m", "coefficients", "--response", "y")
    assert re.search(r"intercept +2 .*\n +g=7 +10 ", run_cli(*command, "--categorical", "g"))
    assert re.search(r"intercept +7 .*\n$", run_cli(*command, "--columns", ""))


def test_query_may_start_with_a_comment():
    assert run_cli("sql", "-- a = b\nSELECT 1 AS one") == "one\n1\n"
