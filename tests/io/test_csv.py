"""Reading CSV files: missing values, number formats, layouts, totals and malformed lines."""

import duckdb
import pandas as pd
import pytest

import duckoutlier
from duckoutlier.engines.duckdb import in_memory
from duckoutlier.io import csv_reader, spooling
from tests.helpers import call_function, get_flagged_indices

pytestmark = pytest.mark.tables_only

PRICES = ["1.5", "2.5", "2.25", "1.75", "2", "3", "2.5", "99.5"]


@pytest.fixture(autouse=True, params=["small", "large"])
def file_size(request, monkeypatch):
    """Run each test also as for a large file, which is parsed in blocks and memory-mapped."""
    if request.param == "large":
        monkeypatch.setattr(csv_reader, "BLOCK_BYTES", 256)
        monkeypatch.setattr(spooling, "MAX_MEMORY_BYTES", 16)


def write_orders_csv(tmp_path, prices, header="qty,price", separator=","):
    lines = [header, *(f"{i % 3}{separator}{price}" for i, price in enumerate(prices))]
    path = tmp_path / "orders.csv"
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return str(path)


@pytest.mark.parametrize("missing", ["", "NA", "N/A", "NULL", "#N/A", "NaN"])
def test_missing_value_markers_are_null(con, tmp_path, missing):
    path = write_orders_csv(tmp_path, [*PRICES, missing])
    result = call_function(con, "boxplot", path)
    assert get_flagged_indices(result) == [7]
    assert result.price.isna().tolist() == [False] * 8 + [True]
    assert call_function(con, "mlrsb", path).outlier_reason[8] == "price is missing"


@pytest.mark.parametrize("options", [{}, {"columns": "price"}, {"group_by": "qty"}])
@pytest.mark.parametrize(
    ("prices", "example"), [(["1,234", "987"], "1,234"), (["993", "1.031"], "1.031")]
)
def test_ambiguous_decimal_mark_is_an_error(con, tmp_path, prices, example, options):
    path = write_orders_csv(tmp_path, prices, "qty;price", ";")
    message = f'column "price" holds numbers, but "{example}" may .* decimal_separator'
    with pytest.raises(duckdb.Error, match=message):
        call_function(con, "boxplot", path, **options)


@pytest.mark.parametrize(
    ("prices", "expected_reason"),
    [
        ([*PRICES, "oops"], "price 'oops' (not a number)"),
        ([*PRICES * 400, "late"], "price 'late' (not a number)"),
        ([*PRICES, "1,5"], "price '1,5' (not a number)"),
        (["$1", "$2", "3", "$2"] * 2 + ["€3"], "price '€3' (not an amount in $)"),
        (["10%", "12%", "11%"] * 2 + ["0.11"], "price '0.11' (not a percentage)"),
    ],
)
def test_invalid_cell_keeps_its_text_and_gets_a_reason(con, tmp_path, prices, expected_reason):
    result = call_function(con, "boxplot", write_orders_csv(tmp_path, prices, "qty;price", ";"))
    assert result.price.tolist() == prices
    assert (result.is_outlier.iloc[-1], result.outlier_reason.iloc[-1]) == (False, expected_reason)


def test_column_with_invalid_cells_can_be_excluded(con, tmp_path):
    assert (
        get_flagged_indices(
            call_function(
                con, "boxplot", write_orders_csv(tmp_path, [*PRICES, "oops"]), exclude="price"
            )
        )
        == []
    )


@pytest.mark.parametrize("values", [["01234", "02139", "90210"], ["a", "b", "3"], ["10.0.0.1"]])
def test_codes_and_words_are_not_numbers(con, tmp_path, values):
    assert (
        get_flagged_indices(call_function(con, "boxplot", write_orders_csv(tmp_path, values * 4)))
        == []
    )


def test_fraction_after_many_integers_is_not_rounded(con, tmp_path):
    result = call_function(con, "boxplot", write_orders_csv(tmp_path, ["2"] * 50_000 + ["2.4"]))
    assert (result.price.iloc[-1], get_flagged_indices(result)) == (2.4, [50_000])


@pytest.mark.parametrize("method", ["mahalanobis", "mcd", "mlrsb", "boxplot"])
def test_fit_in_place_gives_the_same_result(con, tmp_path, monkeypatch, method):
    path = write_orders_csv(tmp_path, [*PRICES, "NA"] * 5)
    expected = call_function(con, method, path)
    monkeypatch.setattr(in_memory, "MIN_ROW_COUNT", 1)
    assert "from_hex" in duckoutlier.explain(con, f"FROM {method}('{path}', exclude := [])")
    pd.testing.assert_frame_equal(call_function(con, method, path, exclude=[]), expected)


def test_file_with_only_a_header_gives_no_rows(con, tmp_path):
    assert call_function(con, "mlrsb", write_orders_csv(tmp_path, [])).empty


def test_first_column_of_a_headerless_file_is_not_an_index(con, tmp_path):
    assert 0 in get_flagged_indices(
        call_function(con, "boxplot", write_orders_csv(tmp_path, PRICES, header="500,2"))
    )


@pytest.mark.parametrize(
    ("cells", "expected_values"),
    [
        (["$1,000.00", "-$5", "($7.50)", "12"], [1000, -5, -7.5, 12]),
        (["12,50 €", "1.200,5 €", "1\xa0000", "\u22123"], [12.5, 1200.5, 1000, -3]),
        (["10.5%", "7%", "0", "-1 %"], [10.5, 7, 0, -1]),
        (["1'234.5", "12,34,567", "1e-05", "inf"], [1234.5, 1234567, 1e-5, float("inf")]),
        (["1", " 2", "+3", "9" * 20] + ["4"] * 30, [1, 2, 3, 1e20] + [4] * 30),
    ],
)
def test_formatted_amounts_are_parsed_only_when_selected(con, tmp_path, cells, expected_values):
    path = write_orders_csv(tmp_path, cells, "qty;price", ";")
    assert call_function(con, "boxplot", path).price.tolist() == expected_values
    assert call_function(con, "boxplot", path, exclude="price").price.tolist() == cells


def test_decimal_mark_is_inferred_from_other_columns(con, tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("a;b\n" + "1.234;1\n" * 4 + "7;2,5\n")
    assert call_function(con, "boxplot", str(path)).a.tolist() == [1234] * 4 + [7]


@pytest.mark.parametrize(
    "cell", ["89445000000000000001", "1E3", "007", "+441234567", "NA", "10.20.100.200"]
)
def test_codes_keep_their_text(con, tmp_path, cell):
    path = write_orders_csv(tmp_path, [cell] * 8 + [cell[:-1] + "2"], "qty,code")
    assert call_function(con, "outliers", path).code[0] == cell


@pytest.mark.parametrize(
    ("last_value", "expected_date"),
    [("13/02/2024", "2024-02-01"), ("02/13/2024", "2024-01-02"), ("", None)],
)
def test_ambiguous_date_order_is_not_guessed(con, tmp_path, last_value, expected_date):
    path = write_orders_csv(tmp_path, ["01/02/2024"] * 5 + [last_value], "qty,day")
    first_row = con.execute("SELECT day::VARCHAR FROM outliers(?)", [path]).fetchone()
    assert first_row == (expected_date or "01/02/2024",)


BODY_ROWS = [(f"n {i}", i * i % 7 + 0.5) for i in range(12)]
BODY = "".join(f"{name},{x}\n" for name, x in BODY_ROWS)


@pytest.mark.parametrize(
    "content",
    [
        "Sales,,\n,,\nname,x,\n" + BODY.replace("\n", ",\n"),
        '# a remark\n"two\nlines"\n\nname,x\n' + BODY,
        "name,x\r\n" + BODY.replace("\n", "\n  \n,\n\n", 2),
        "name,x\n,kg\n" + BODY,
        "name,x\n(text),(kg)\n" + BODY + "Exported today\n",
        "name,x\n" + BODY + ",\nFigures are rounded,\nSource:,the census\n",
        "name,x\n" + BODY.replace("\n", ",\n"),
        "name,x\n" + BODY.replace("\n", ",,\n", 3),
        "sep=;\n" + ("name,x\n" + BODY).replace(",", ";").replace(".", ","),
        '\ufeff"name", x \r' + BODY.replace("\n", "\r"),
    ],
)
def test_header_and_body_are_detected_in_each_layout(con, tmp_path, content):
    path = tmp_path / "t.csv"
    path.write_bytes(content.encode())
    result = call_function(con, "boxplot", str(path))
    assert list(result)[:3] == ["name", "x", "is_outlier"]
    assert list(zip(result.name, result.x, strict=True)) == BODY_ROWS


@pytest.mark.parametrize(
    ("cell_text", "expected_name"),
    [("#1", "#1"), ("'t Hart", "'t Hart"), ('5" disk', '5" disk')],
)
def test_hash_and_quote_characters_do_not_drop_rows(con, tmp_path, cell_text, expected_name):
    path = tmp_path / "t.csv"
    path.write_text(f"name,x\n{cell_text},1\n{BODY}Jones',2\n")
    assert call_function(con, "boxplot", str(path)).name.tolist() == [
        expected_name,
        *dict(BODY_ROWS),
        "Jones'",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,x\nq,1\nw,900\n" + "e,3,4,5,6\n" * 20, "line 4 .* has 5 cells, but the header has 2"),
        ("name,x\n" + BODY + "Exported today\n" + BODY, "line 14 .* has 1 cell"),
        ("name,x,y\n" + BODY.replace("\n", ",1\n") + "n 12,3", "line 14 .* has 2 cells"),
        ("name,x\n" + BODY * 30 + '"5\\" a",1\n', "line 362 .* quote"),
        ('x,name\n1,a\n2,"open\n3,b\n', "line 3 .* quote"),
        ('name,x\n"open,1\n' + BODY, "line 2 .* quote"),
    ],
)
def test_error_names_the_malformed_line(con, tmp_path, content, message):
    path = tmp_path / "t.csv"
    path.write_text(content)
    with pytest.raises(duckdb.Error, match=message):
        call_function(con, "boxplot", str(path))


@pytest.mark.parametrize("name", ["2019", "2024-01"])
def test_years_and_months_are_detected_as_a_header(con, tmp_path, name):
    path = tmp_path / "t.csv"
    path.write_text(f"land,{name}\n" + BODY.replace(",", ",7").replace(".", "0"))
    assert len(call_function(con, "boxplot", str(path))[name]) == len(BODY_ROWS)


@pytest.mark.parametrize(
    ("last_line", "is_totals"),
    [("Total,{}", True), (",{}", True), ("Total,900", False), ("Smith,{}", False)],
)
def test_trailing_totals_row_is_excluded_from_the_fit(con, tmp_path, last_line, is_totals):
    clean_path = tmp_path / "clean.csv"
    clean_path.write_text("name,x\n" + BODY)
    path = tmp_path / "t.csv"
    path.write_text(clean_path.read_text() + last_line.format(sum(x for _, x in BODY_ROWS)))
    result = call_function(con, "boxplot", str(path), prefix="p_")
    assert ("totals" in result.p_outlier_reason[12]) == is_totals
    if is_totals:
        assert result.p_outlier_score[:12].equals(
            call_function(con, "boxplot", str(clean_path)).outlier_score
        )
        assert call_function(con, "outlier_fit", str(path), method="boxplot").n_rows[0] == 12


def test_subtotals_keep_their_rows_and_are_not_fitted(con, tmp_path):
    def write_block(name):
        return f"{BODY}{name},{sum(x for _, x in BODY_ROWS)}\n"

    blocks = write_block("North total") + write_block("Subtotal")
    body = f"{blocks}n 3,900\n{BODY}Total,{3 * sum(x for _, x in BODY_ROWS) + 900}\n"
    path = tmp_path / "t.csv"
    path.write_text("name,x\n" + body)
    result = call_function(con, "boxplot", str(path))
    assert result.name.tolist() == [line.split(",")[0] for line in body.splitlines()]
    assert result.index[result.outlier_score.isna()].tolist() == [12, 25, 39]
    assert get_flagged_indices(result) == [26]
    assert call_function(con, "outlier_cells", str(path)).outlier_row.tolist() == [27]


def test_last_record_with_missing_values_is_not_a_footer(con, tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("name,x\n" + BODY + "South Sudan,\n")
    assert call_function(con, "boxplot", str(path)).name.iloc[-1] == "South Sudan"


def test_disabled_external_access_prevents_file_reads(tmp_path):
    con = duckoutlier.connect(config={"enable_external_access": False})
    with pytest.raises(duckdb.PermissionException):
        call_function(con, "boxplot", write_orders_csv(tmp_path, PRICES))
