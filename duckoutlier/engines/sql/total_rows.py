"""Recognizing a row of totals by its label inside a query, so that a repair leaves it unchanged.

`io/totals.py` also verifies the sums, which needs the rows in memory and in order. A label alone is
weaker evidence, so the patterns here are stricter, and the row still takes part in the fit.
"""

from duckoutlier.engines.sql.quoting import quote_string, write_case
from duckoutlier.engines.sql.table import SourceTable

TOTAL_WORD_PATTERN = (
    r"(?:(?:grand |overall |sub[- ]?)?totals?|sum(?:me|ma)?|zwischensumme|gesamt\w*|insgesamt"
    r"|totale|totaal)"
)
"""Both Python and RE2 read this pattern, and so does Java."""
# "Total 2024", "Total for North" and "Total sales" are labels, but "Total Wine" is a name.
_QUALIFIER_PATTERN = (
    r"[\W\d]*|\s*[:(].*"
    r"| (?:for|of|all|amount|assets|costs?|expenses?|income|liabilities|revenues?|sales)\b.*"
)
_POSSIBLE_LABEL_PATTERN = (
    rf"(?i)^(?:\W*{TOTAL_WORD_PATTERN}(?:{_QUALIFIER_PATTERN})|.*\w total\W*|\W*all\W*)$"
)
_CERTAIN_LABEL_PATTERN = r"(?i)\b(?:grand |sub[- ]?)totals?\b|\bzwischensumme\b"

# A possible label is an ordinary level, such as the brand Total, if it has this many rows and this
# fraction of all rows. A table of a few sections has fewer totals.
MIN_LEVEL_ROW_COUNT = 10
MIN_LEVEL_FRACTION = 0.05
# A column with more distinct values for each row holds names, among which no level is ordinary.
MAX_DISTINCT_FRACTION = 0.5

_HAS_TOTAL_LEVEL = "has_total_level"


def list_level_columns(table: SourceTable) -> list[str]:
    """Return the projections that `write_is_total` needs among the columns of a group's fit.

    They scan the source once, and tell for each text column whether its possible labels are levels.
    """
    conditions = []
    for text in _list_texts(table):
        label = write_case(_write_match(text, _POSSIBLE_LABEL_PATTERN), text)
        min_row_count = f"greatest({MIN_LEVEL_ROW_COUNT}, {MIN_LEVEL_FRACTION} * count(*))"
        conditions.append(
            f"count({label}) >= approx_count_distinct({label}) * {min_row_count} "
            f"AND approx_count_distinct({text}) <= {MAX_DISTINCT_FRACTION} * count(*)"
        )
    if not conditions:
        return []
    return [f"(SELECT [{', '.join(conditions)}] FROM {table.renamed_source}) AS {_HAS_TOTAL_LEVEL}"]


def write_is_total(table: SourceTable) -> str:
    """Return a condition that a text cell of the row, used or not, labels it as a total."""
    conditions = [
        f"{_write_match(text, _CERTAIN_LABEL_PATTERN)} OR "
        f"({_write_match(text, _POSSIBLE_LABEL_PATTERN)} AND NOT {_HAS_TOTAL_LEVEL}[{subscript}])"
        for subscript, text in enumerate(_list_texts(table), 1)
    ]
    return " OR ".join(conditions) or "FALSE"


def _list_texts(table: SourceTable) -> list[str]:
    return [
        f"CAST(c{index} AS VARCHAR)"
        for index, column in enumerate(table.columns)
        if column.is_text and column.type != "BOOLEAN"
    ]


def _write_match(text_sql: str, pattern: str) -> str:
    return f"regexp_matches({text_sql}, {quote_string(pattern)})"
