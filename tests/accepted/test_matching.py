"""Which accepted texts match which cells, after a CSV reader or a spreadsheet converted them."""

import pytest

from duckoutlier.accepted.matching import AcceptedEntry, SuspectCell, find_accepted_cells
from duckoutlier.core.columns import Column

ZONED = "TIMESTAMP WITH TIME ZONE"


def is_accepted(type_name, source_text, accepted_text):
    cell = SuspectCell(Column("x", type_name), (source_text,), [("1",)])
    entry = AcceptedEntry("X", accepted_text, ["1"])
    return find_accepted_cells([cell], [entry], [Column("id", "BIGINT")]) == [0]


@pytest.mark.parametrize(
    ("type_name", "source_text", "accepted_text"),
    [
        ("DOUBLE", "5.0", "5"),
        ("BIGINT", "5", "5.0"),
        ("DOUBLE", "1220.29", "1,220.29"),
        ("DOUBLE", "-137.94", "-137,94"),
        ("DOUBLE", "52.85", "£52.85"),
        ("DOUBLE", "1e+20", "1.00E+20"),
        ("DOUBLE", "0.30000000000000004", "0.3"),
        ("DOUBLE", "3.141592653589793", "3.141592654"),
        ("DOUBLE", "inf", "Infinity"),
        ("FLOAT", "0.1", "0.10000000149011612"),
        ("BIGINT", None, ""),
        ("VARCHAR", "00123", "123"),
        ("VARCHAR", "1.10", "1.1"),
        ("VARCHAR", "10%", "10.00%"),
        ("VARCHAR", " Leeds ", " Leeds "),
        ("VARCHAR", " Leeds ", "Leeds"),
        ("VARCHAR", "=1+A1", "'=1+A1"),
        ("VARCHAR", "NA", None),
        ("VARCHAR", "yes", "true"),
        ("VARCHAR", "07-Jun-2025", "2025-06-07"),
        ("BOOLEAN", "false", "FALSE"),
        ("DATE", "2026-01-18", "01/18/26"),
        ("DATE", "2026-01-18", "2026-01-18 00:00:00"),
        ("TIME", "14:30:00", "2:30 PM"),
        (ZONED, "2026-01-18 10:00:00+01", "2026-01-18T09:00:00Z"),
        (ZONED, "2026-01-18 10:00:00+01", "2026-01-18 09:00:00"),
        (ZONED, "2026-01-18 10:00:00+01", "2026-01-18 10:00:00"),
    ],
)
def test_converted_value_matches(type_name, source_text, accepted_text):
    assert is_accepted(type_name, source_text, accepted_text)


@pytest.mark.parametrize(
    ("type_name", "source_text", "accepted_text"),
    [
        ("DOUBLE", "5.01", "5"),
        ("DOUBLE", "4990.0", "4.990"),
        ("DOUBLE", "0.0", None),
        ("BIGINT", "9007199254740993", "9007199254740992"),
        ("VARCHAR", "123", "00123"),
        ("VARCHAR", "1.1", "1.10"),
        ("VARCHAR", "leeds", "Leeds"),
        ("VARCHAR", "Leeds", "Leeds "),
        ("VARCHAR", "tis", "'tis"),
        ("VARCHAR", "$5", "£5"),
        ("VARCHAR", "NA", "null"),
        ("VARCHAR", "01/02/2026", "02/01/2026"),
        ("BOOLEAN", "false", "true"),
        (ZONED, "2026-01-18 10:00:00+01", "2026-01-18 10:00:00+00"),
    ],
)
def test_different_value_does_not_match(type_name, source_text, accepted_text):
    assert not is_accepted(type_name, source_text, accepted_text)
