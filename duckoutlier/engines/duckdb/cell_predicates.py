"""The SQL that says what is wrong with a suspect cell, as a predicate such as "is not a number".

A cell's `kind` selects the predicate. Only its reason has the direction of a deviation, its likely
cause, and the other column of a relation. Every reason has the form `subject value (detail)`, with
numbers and times in one format, whatever the source's format is.
"""

from collections.abc import Sequence

from duckoutlier.core.columns import Column
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import join_commas, quote_string, write_case

PLACEHOLDER_PREDICATE = "looks like a placeholder"
# A text value is quoted as by `repr`, and may contain parentheses.
_SENTENCE_PATTERN = r"""(?s)^ ('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^(]*) \((.*)\)$"""
_EXPECTED_PATTERN = r"^expected about ([^ ;]+(?: \d\d:[\d:]+)?)"
_WORDS_BEFORE_NAME = ("for", "match", "before", "after", "below", "above")
_CAUSE_BY_HINT_PATTERN = {
    r"; ([\d,]+ times too \w+)\?$": "looks {}",
    r"; (wrong sign|wrong century)\?$": "seems to have the {}",
    r"; (a placeholder)\?$": "looks like {}",
}


def add_predicates(builder: QueryBuilder, cells: str, columns: Sequence[Column]) -> str:
    """Return a FROM item with the columns of `cells`, which are those of `add_problems`.

    It adds `stated_value`, `detail`, `predicate`, `cause` (a more specific predicate, or NULL),
    `related_name`, `is_text` and `is_infinite`.
    """
    sentence = "substr(reason, length(subject) + 1)"
    pattern = quote_string(_SENTENCE_PATTERN)
    for name, projections in {
        "sentences": [
            f"regexp_extract({sentence}, {pattern}, ['stated_value', 'detail']) AS parts",
            f"{sentence} = ' is infinite' AS is_infinite",
        ],
        "parts": ["parts.stated_value", "parts.detail"],
        "facts": [
            f"regexp_extract(detail, {quote_string(_EXPECTED_PATTERN)}, 1) AS stated_expected",
            "left(stated_value, 1) IN ('''', '\"') AS is_text",
            f"{_write_related_name(columns)} AS related_name",
        ],
        "predicates": [f"{_write_predicate(columns)} AS predicate", f"{_write_cause()} AS cause"],
    }.items():
        cells = builder.make_subquery(name, f"SELECT *, {join_commas(projections)} FROM {cells}")
    return cells


def _write_related_name(columns: Sequence[Column]) -> str:
    """Return SQL for the name of the other column that a cell's `detail` mentions, or NULL."""
    # One name can be the start of another, so the longest is tried first.
    names = sorted((column.name for column in columns), key=len, reverse=True)
    is_mentioned = " OR ".join(
        f"contains(' ' || detail, ' {word} ' || name || ' ')" for word in _WORDS_BEFORE_NAME
    )
    return write_case(
        f"regexp_matches(detail, '(^| )({'|'.join(_WORDS_BEFORE_NAME)}) ')",
        f"list_filter([{join_commas(map(quote_string, names))}], lambda name: {is_mentioned})[1]",
    )


def _write_predicate(columns: Sequence[Column]) -> str:
    observed, expected = (
        f"TRY_CAST(replace(replace({text}, ',', ''), '%', '') AS DOUBLE)"
        for text in ("stated_value", "stated_expected")
    )
    # Unlike the column `related_name`, this is computed only for the cells that need it.
    related_name = f"coalesce({_write_related_name(columns)}, 'another column')"
    # A text without letters may be a number in another unit or format, which its detail names.
    invalid_detail = write_case(
        r"detail <> 'not a valid date' AND regexp_matches(stated_value, '\pL')",
        "'not a number'",
        "detail",
    )
    # Times are in ISO format, so their texts have the order of their values.
    return f"""
        CASE WHEN is_infinite THEN 'is infinite'
        WHEN kind = 'placeholder' THEN '{PLACEHOLDER_PREDICATE}'
        WHEN kind = 'invalid' AND starts_with(detail, 'not ') THEN 'is ' || {invalid_detail}
        WHEN kind = 'invalid' THEN 'is not a valid time'
        WHEN kind = 'typo' THEN 'looks like a typo'
        WHEN kind = 'format' THEN 'has an unusual format'
        WHEN kind = 'dependency' THEN 'does not match the row''s ' || {related_name}
        WHEN kind = 'order' THEN 'is ' || split_part(detail, ' ', 1) || ' ' || {related_name}
        WHEN kind = 'constraint' AND starts_with(detail, 'repeated') THEN 'is not unique'
        WHEN kind = 'constraint' THEN 'breaks a sum or product that holds elsewhere'
        WHEN starts_with(detail, 'stuck') THEN 'is stuck at one value'
        WHEN stated_expected = '' AND kind = 'conditional' THEN 'does not fit the other columns'
        WHEN stated_expected = '' THEN 'is unlike the usual values'
        WHEN {observed} > {expected} THEN 'is higher than expected'
        WHEN {observed} < {expected} THEN 'is lower than expected'
        WHEN {observed} IS NOT NULL THEN 'differs from its expected value'
        WHEN stated_value > stated_expected THEN 'is later than expected'
        ELSE 'is earlier than expected' END
    """


def _write_cause() -> str:
    cause = "NULL"
    for hint_pattern, template in _CAUSE_BY_HINT_PATTERN.items():
        pattern = quote_string(hint_pattern)
        predicate = f"format({quote_string(template)}, regexp_extract(detail, {pattern}, 1))"
        cause = write_case(f"regexp_matches(detail, {pattern})", predicate, cause)
    return write_case("ends_with(detail, '?') AND kind NOT IN ('placeholder', 'invalid')", cause)
