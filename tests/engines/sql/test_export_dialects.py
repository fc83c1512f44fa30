"""to_sql against each engine's documentation: functions, types, literals, errors and limits."""

import itertools
import re
import sys

import numpy as np
import pytest
import sqlglot
from numpy.testing import assert_allclose

import duckoutlier
from duckoutlier.engines.sql import limits
from duckoutlier.engines.sql.overflow_guards import guard_arithmetic
from duckoutlier.errors import InputError
from tests.engines.sql.bigquery_evaluator import compute_scores, evaluate_node
from tests.helpers import (
    FACTOR_OPTIONS,
    STORABLE_METHODS,
    make_correlated_rows,
    make_factor_frame,
    store_models,
    store_table,
)

# Add a word only after finding it in the engine's SQL reference.
COMMON_WORDS = """
    SELECT AS FROM LEFT CROSS JOIN ON CASE WHEN THEN ELSE END AND OR NOT IS NULL DISTINCT IN BETWEEN
    TRUE FALSE CAST COALESCE ABS SIGN FLOOR SQRT LN EXP MD5 DATE
"""
DOCUMENTED_WORDS = {
    "postgres": """
        GREATEST LEAST CONCAT EXTRACT EPOCH VALUES LATERAL OFFSET WHERE
        DOUBLE PRECISION REAL DECIMAL BIGINT BOOLEAN TEXT VARCHAR TIMESTAMP TIMESTAMPTZ
    """,
    "spark": """
        GREATEST LEAST TYPEOF UNIX_MICROS DATEDIFF MICROSECOND VALUES EXCEPT
        DOUBLE FLOAT DECIMAL BIGINT BOOLEAN STRING TIMESTAMP TIMESTAMP_NTZ
    """,
    "snowflake": """
        GREATEST_IGNORE_NULLS LEAST_IGNORE_NULLS DATE_PART EPOCH_MICROSECOND DATEADD VALUES EXCLUDE
        DOUBLE FLOAT DECIMAL BIGINT BOOLEAN VARCHAR TIMESTAMPNTZ TIMESTAMPTZ
    """,
    "bigquery": """
        GREATEST LEAST IEEE_DIVIDE SAFE TO_HEX UNIX_MICROS UNNEST STRUCT EXCEPT
        FLOAT64 INT64 NUMERIC BIGNUMERIC BOOL STRING DATETIME TIMESTAMP
    """,
}
QUOTED_TEXT = r"""'(?:\\.|[^'])*'|"[^"]*"|`[^`]*`"""
ALIASES = r"duckoutlier_\w+|(?:cells|terms)_\d+|[smovx]|score|exact"
KEYS = {
    "text": "'north'",
    "hidden": "'ann@example.org'",
    "missing": "NULL::INTEGER",
    "wide": "'1000000000000000000000'::HUGEINT",
    "amount": "1.25::DECIMAL(9, 2)",
    "half": "0.5::FLOAT",
    "flag": "true",
    "day": "DATE '2024-02-29'",
    "naive": "TIMESTAMP '2024-02-29 10:00:00.5'",
    "zoned": "TIMESTAMPTZ '2024-02-29 10:00:00+05:30'",
}
MAX_DOUBLE = sys.float_info.max
EXTREME_VALUES = [0, 0.7, 5e-324, 1e-200, 1e154, -1e200, MAX_DOUBLE, -MAX_DOUBLE, np.inf, np.nan]


def find_undocumented_words(query, dialect):
    query = re.sub(r"(?s)^/\*.*?\*/", "", query)  # the comment on omitted checks
    words = set(re.findall(r"\b[A-Za-z_]\w*", re.sub(QUOTED_TEXT, "", query)))
    documented = f"{COMMON_WORDS} {DOCUMENTED_WORDS[dialect]}".split()
    return {
        word for word in words if word.upper() not in documented and not re.fullmatch(ALIASES, word)
    }


def assert_documented(con):
    for dialect in DOCUMENTED_WORDS:
        assert not find_undocumented_words(duckoutlier.to_sql(con, "m", "t", dialect), dialect)


def fit_with_key(con, key_sql):
    store_table(con, make_correlated_rows(40, 1), name="numbers")
    con.execute(f"CREATE TABLE t AS SELECT x0, {key_sql} AS key FROM numbers")
    store_models(con, "boxplot", group_by="key")


def assert_bigquery_scores_match(con):
    """Compare the export, under BigQuery's semantics, with outlier_apply on the table t."""
    rows = con.sql("FROM t").to_arrow_table().to_pylist()
    scores = compute_scores(duckoutlier.to_sql(con, "m", "t", "bigquery"), rows)
    expected = con.sql("SELECT outlier_score FROM outlier_apply('t', 'm')").fetchall()
    assert [score is None for score in scores] == [score is None for (score,) in expected]
    assert_allclose(np.array(scores, float), np.array(expected, float)[:, 0], rtol=1e-7, atol=1e-9)


def test_untranslated_function_is_reported():
    assert find_undocumented_words("SELECT epoch_us(s.`ln`), 1e6", "bigquery") == {"epoch_us"}


@pytest.mark.slow
@pytest.mark.parametrize("method", sorted(set(STORABLE_METHODS) - {"outliers"}))
@pytest.mark.newest_only
def test_methods_use_documented_functions(con, method):
    store_table(con, make_correlated_rows(60, 3))
    store_models(con, method)
    assert_documented(con)


def test_times_and_categories_use_documented_functions(con):
    """A model stores one kind for dates and timestamps, so they share their SQL."""
    con.execute("""
        CREATE TABLE t AS SELECT DATE '2024-01-01' + (i * 37 % 200)::INT AS day,
            'user' || i % 2 || '@example.org' AS email, i % 3 = 0 AS late, exp(2 * sin(i)) AS price
        FROM range(200) AS rows(i)
    """)
    store_models(con, "outliers", columns=["day", "email", "late", "price"])
    assert_documented(con)


@pytest.mark.slow
def test_factors_and_group_keys_use_documented_functions(con):
    con.register("rows", make_factor_frame())
    keys = ", ".join(f"{value} AS {name}" for name, value in KEYS.items())
    con.execute(f"CREATE TABLE t AS SELECT *, {keys} FROM rows")
    store_models(con, "residual_mad", **FACTOR_OPTIONS, group_by=["g", *KEYS])
    assert_documented(con)


def test_snowflake_literals_are_doubles(con):
    fit_with_key(con, "'-inf'::DOUBLE")
    query = duckoutlier.to_sql(con, "m", "t", "snowflake")
    assert not re.search(r"\b\d+[.e]", re.sub(QUOTED_TEXT, "", query))
    assert "'1.5e0'::DOUBLE" in query
    assert set(re.findall(r"'(-?inf\w*)'", query, re.IGNORECASE)) == {"inf", "-inf"}


@pytest.mark.parametrize(
    ("dialect", "key_sql", "expected"),
    [
        ("snowflake", KEYS["zoned"], "CAST('2024-02-29 04:30:00+00:00' AS TIMESTAMPTZ)"),
        ("bigquery", KEYS["zoned"], "CAST('2024-02-29 04:30:00+00:00' AS TIMESTAMP)"),
        ("bigquery", "'nan'::DOUBLE", "s.`key` IS NOT DISTINCT FROM"),
    ],
)
def test_group_key_literals_use_the_dialect_syntax(con, dialect, key_sql, expected):
    con.execute("SET TimeZone = 'Asia/Kolkata'")
    fit_with_key(con, key_sql)
    assert expected in duckoutlier.to_sql(con, "m", "t", dialect)


@pytest.mark.parametrize(
    ("key_sql", "cause", "dialects"),
    [
        ("INTERVAL 2 DAY", "the type INTERVAL", ["spark", "snowflake", "bigquery"]),
        ("TIME '10:00:00'", "the type TIME", ["spark"]),
        ("0.1::FLOAT", "the 32-bit float 0.1", ["snowflake", "bigquery"]),
        ("DATE 'infinity'", "a date outside the years 1 to 9999", ["snowflake", "bigquery"]),
        ("0.5::DECIMAL(38, 38)", "the type DECIMAL", ["snowflake"]),
    ],
)
def test_unsupported_group_keys_are_refused(con, key_sql, cause, dialects):
    fit_with_key(con, key_sql)
    for dialect in DOCUMENTED_WORDS:
        if dialect in dialects:
            with pytest.raises(InputError, match=f'"key" has {cause}.* for {dialect}'):
                duckoutlier.to_sql(con, "m", "t", dialect)
        else:
            duckoutlier.to_sql(con, "m", "t", dialect)


def test_bigquery_length_is_linear_in_column_count(con):
    lengths = []
    for column_count in (15, 30):
        store_table(con, np.random.default_rng(0).normal(size=(40, column_count)))
        store_models(con, "boxplot")
        lengths.append(len(duckoutlier.to_sql(con, "m", "t", "bigquery")))
    assert lengths[1] < 2.1 * lengths[0] < 40_000


def test_bigquery_length_limit(con):
    store_table(con, make_correlated_rows(40, 1))
    store_models(con, "boxplot")
    spare_length = 2**20 - len(duckoutlier.to_sql(con, "m", "t", "bigquery"))
    assert len(duckoutlier.to_sql(con, "m", "t" * (spare_length + 1), "bigquery")) == 2**20
    with pytest.raises(InputError, match=r"1,048,577 characters.* 1,048,576 \(1 MB\).*fewer col"):
        duckoutlier.to_sql(con, "m", "t" * (spare_length + 2), "bigquery")


@pytest.mark.parametrize(
    ("dialect", "limit", "message"),
    [
        ("postgres", "POSTGRES_MAX_COLUMN_COUNT", "columns in one SELECT.* is 2.*fewer columns"),
        ("snowflake", "SNOWFLAKE_MAX_VALUES_ROW_COUNT", "3 groups.* is 2 rows.*fewer rows"),
    ],
)
def test_exceeding_a_dialect_limit_raises(con, monkeypatch, dialect, limit, message):
    store_table(con, make_correlated_rows(60, 3), key=np.arange(60) % 3)
    store_models(con, "boxplot", group_by="key")
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(InputError, match=message):
        duckoutlier.to_sql(con, "m", "t", dialect)


@pytest.mark.parametrize(
    ("expression", "x", "y", "expected"),
    [
        ("x + y", 1e308, 1e308, np.inf),
        ("x - (y + 1e300)", -1e308, 1e308, -np.inf),
        ("x * (-3e0) + y * 2e0", 1e308, 1.0, -np.inf),
        ("x * y", 1e200, -1e200, -np.inf),
        ("(x * 1e200) * 1e-200", 1e200, 0.0, np.inf),
        ("x / y", 1.0, 0.0, np.inf),
        ("x / 1e-10", 1e300, 0.0, np.inf),
        ("exp(x)", 710.0, 0.0, np.inf),
        ("ln(x)", 0.0, 0.0, None),
        ("sqrt(x)", -1.0, 0.0, None),
        ("CASE WHEN x BETWEEN 0 AND 'inf'::DOUBLE THEN x ELSE 0 END * 2", 1e308, 0.0, np.inf),
    ],
)
def test_guarded_arithmetic_does_not_raise(expression, x, y, expected):
    def evaluate_tree(tree, row):
        with np.errstate(all="ignore"):
            return evaluate_node(
                sqlglot.parse_one(tree.sql("bigquery"), "bigquery").selects[0], row
            )

    original = sqlglot.parse_one(f"SELECT {expression}")
    guarded = original.copy()
    guard_arithmetic(guarded)
    with pytest.raises(ArithmeticError):
        evaluate_tree(original, {"x": x, "y": y})
    assert evaluate_tree(guarded, {"x": x, "y": y}) == expected
    ordinary = {"x": 0.3, "y": 1.7}
    assert evaluate_tree(guarded, ordinary) == pytest.approx(
        evaluate_tree(original, ordinary), rel=1e-15
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "unit"),
    [
        ("outliers", 1),
        *itertools.product(["boxplot", "mahalanobis"], [1e-3, 1e-170]),
        *itertools.product(["mlrsb", "leverage", "residual_hm"], [1e-3]),
    ],
)
def test_extreme_values_get_the_same_scores_on_bigquery(con, method, unit):
    store_table(con, make_correlated_rows(120, 3) * unit, key=np.resize(["a", "b"], 120))
    store_models(con, method, group_by="key")
    values = [(x, y, 0) for x in EXTREME_VALUES for y in (0, x, -x)] + [(unit, -unit, unit)] * 3
    store_table(con, np.array(values), key=np.resize(["a", "b", "a", "b", "unseen"], len(values)))
    con.execute("UPDATE t SET x2 = NULL WHERE rowid = 3")
    assert_bigquery_scores_match(con)


def test_digests_of_numbers_are_exact_on_bigquery(con):
    con.register("t", make_factor_frame().assign(phone=lambda rows: rows.code + 5_550_100_000))
    store_models(con, "residual_mad", response="y", columns=["x", "kind"], categorical="phone")
    assert_bigquery_scores_match(con)
