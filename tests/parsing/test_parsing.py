"""Text as numbers and times. Python's own formatting writes the cells and gives the values."""

import datetime

import numpy as np
import pyarrow as pa
import pytest

from duckoutlier.parsing.cells import format_cell, parse_cells
from duckoutlier.parsing.conversion import convert_column
from duckoutlier.parsing.inference import FormatHints, ValueCounts, infer_format
from duckoutlier.parsing.lossless_casts import cast_losslessly

GENERATOR = np.random.default_rng(0)
NUMBERS = (GENERATOR.normal(size=300) * 10.0 ** GENERATOR.integers(0, 7, 300)).round(2).tolist()
TIMES = [
    datetime.datetime(1970, 1, 1) + datetime.timedelta(minutes=minutes)
    for minutes in GENERATOR.integers(0, 90 * 365 * 1440, 300).tolist()
]
SWAP_MARKS = str.maketrans(".,", ",.")


def infer_column(texts, **hints):
    return infer_format(ValueCounts.from_column(pa.array(texts)), FormatHints(**hints))


@pytest.mark.parametrize(
    "write_cell",
    [
        "{:,.2f}".format,
        "${:,.2f}".format,
        "{:.2f} EUR".format,
        "{:+.2f}%".format,
        "{:.9e}".format,
        lambda x: f"{x:,.2f} €".translate(SWAP_MARKS),
        lambda x: f"{x:,.2f}".replace(",", "\u202f").replace(".", ","),
        lambda x: f"{x:,.2f}".replace(",", "'"),
        lambda x: f"(£{-x:,.2f})" if x < 0 else f" £{x:,.2f} ",
        lambda x: f"{-x:.2f}-" if x < 0 else f"{x:.2f}",
    ],
)
def test_numbers_round_trip(write_cell):
    texts = list(map(write_cell, NUMBERS))
    text_format = infer_column(texts).text_format
    assert parse_cells(pa.array(texts), text_format).values.tolist() == NUMBERS
    reformatted = pa.array([format_cell(x, text_format) for x in NUMBERS])
    assert parse_cells(reformatted, text_format).values.tolist() == NUMBERS


@pytest.mark.parametrize(
    "pattern",
    [
        "%d-%b-%Y",
        "%b %d, %Y",
        "%A, %d %B %Y",
        "%m/%d/%Y %I:%M %p",
        "%d.%m.%Y %H:%M",
        "%Y/%m/%d",
        "%m/%d/%y",
        "%d-%b-%y",
        "%Y-%m-%dT%H:%M:%S-03:30",
    ],
)
def test_times_round_trip(pattern):
    texts = [time.strftime(pattern) for time in TIMES]
    times = [datetime.datetime.strptime(text, pattern.replace("-03:30", "%z")) for text in texts]
    expected = [time.replace(tzinfo=time.tzinfo or datetime.UTC).timestamp() for time in times]
    assert parse_cells(pa.array(texts), infer_column(texts).text_format).values.tolist() == expected


@pytest.mark.parametrize(
    "text", ["2025-02-30", "2023-02-29", "2025-13-01", "2025-01-01 24:00", "2025-Foo-01", "20250"]
)
def test_impossible_date_is_invalid(text):
    texts = ["2024-02-29", "2025-01-31 10:00", text]
    parsed = parse_cells(pa.array(texts), infer_column(texts).text_format)
    assert parsed.is_invalid.tolist() == [False, False, True]


@pytest.mark.parametrize(
    "texts",
    [
        [*map(str, range(100, 160)), "112A", "114B"],
        [*map(str, range(12500, 12560)), "12535-1546", "12536-1000"],
        [f"{i % 9},{10 + i % 13}" for i in range(100)],
        ["1.2.10", "1.3.11", "2.1.12"],
        ["low", "high", "mid", "1", "2"] * 10,
        ["empty"] * 50 + ["1", "2"],
    ],
)
def test_codes_ranges_and_words_have_no_format(texts):
    assert infer_column(texts).text_format is None


def test_recurring_words_are_markers_and_others_are_invalid():
    texts = [
        *map(str, range(20)),
        *["s", "#DIV/0!", "NOT PROVIDED", "10+"] * 10,
        "1o5",
        "1o5",
        "oops",
    ]
    inference = infer_column(texts)
    assert dict(inference.marker_counts) == {"s": 10, "#DIV/0!": 10, "NOT PROVIDED": 10, "10+": 10}
    is_invalid = parse_cells(pa.array(texts), inference.text_format).is_invalid
    assert np.array(texts)[is_invalid].tolist() == ["1o5", "1o5", "oops"]


def test_one_typo_does_not_decide_the_decimal_mark():
    texts = [f"{1 + i % 9}.{100 + i}" for i in range(100)] + ["1,5"]
    assert infer_column(texts, delimiter=",").text_format.decimal_mark == "."


@pytest.mark.parametrize("late_cell", ["007", "0x1F", "1" * 17 + ".5", "1o5"])
def test_plain_cast_rejects_a_late_cell_that_it_would_change(late_cell):
    assert cast_losslessly(pa.chunked_array([["1"] * 500, [late_cell]])) is None


def test_conversion_widens_the_type_for_a_cell_that_inference_did_not_see():
    text_format = infer_column(["1", "2", "s", "s", "3"]).text_format
    values = convert_column(pa.chunked_array([["1", "s"], ["2.4"]]), text_format)
    assert (values.type, values.array.to_pylist()) == ("DOUBLE", [1, None, 2.4])
