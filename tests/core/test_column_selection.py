"""Column selection, the result's columns, and the errors for invalid arguments."""

import duckdb
import numpy as np
import pytest

from duckoutlier.core.column_selection import MAX_COLUMN_COUNT
from duckoutlier.engines.sql.quoting import quote_identifier
from tests.helpers import (
    call_function,
    compute_reference_boxplot,
    compute_reference_mlrsb,
    get_flagged_indices,
    make_correlated_rows,
    store_table,
)

pytestmark = pytest.mark.tables_only

SPIKE_SQL = "if(range = 9, 120, range)"


@pytest.mark.parametrize(
    ("name", "column_type", "is_selected"),
    [
        *[(name, "BIGINT", False) for name in ("id", "ID", "order_id", "customerId", "order_key")],
        *[(name, "BIGINT", False) for name in ("CustomerID", "Order ID", "Unnamed: 0")],
        *[(name, "BIGINT", True) for name in ("paid", "humid", "PAID", "monkey", "idle")],
        *[
            ("a", column_type, True)
            for column_type in ("TINYINT", "HUGEINT", "FLOAT", "DECIMAL(9, 2)")
        ],
        *[("a", column_type, False) for column_type in ("VARCHAR", "BOOLEAN")],
        ("order_id", "DOUBLE", True),
    ],
)
def test_default_selection_depends_on_column_name_and_type(con, name, column_type, is_selected):
    projection = f'{SPIKE_SQL}::{column_type} AS "{name}"'
    con.execute(f"CREATE TABLE t AS SELECT range AS n, {projection} FROM range(10)")
    assert get_flagged_indices(call_function(con, "boxplot")) == ([9] if is_selected else [])


def test_column_options_match_names_case_insensitively(con):
    con.execute(
        f"CREATE TABLE t AS SELECT range AS n, {SPIKE_SQL} AS id, 1 AS Store FROM range(10)"
    )
    assert get_flagged_indices(call_function(con, "boxplot", columns="ID", group_by="STORE")) == [9]
    assert (
        get_flagged_indices(call_function(con, "boxplot", columns=["n", "id"], exclude=["Id"]))
        == []
    )


@pytest.mark.usefixtures("both_fit_modes")
def test_column_names_are_quoted_and_do_not_collide_with_internal_aliases(con):
    names = ['a "b"', "it's", "x); DROP TABLE t; --", "größe {0}", "c1", "c0", "gid", "score"]
    names += ["rowid", "source", "columns", "duckoutlier row", "1", "a, b", "row_ordinal", "e"]
    x = make_correlated_rows(column_count=len(names))
    store_table(con, x, "plain", key=["{}'"] * len(x))
    projections = ", ".join(f"x{j} AS {quote_identifier(name)}" for j, name in enumerate(names))
    con.execute(f"CREATE TABLE t AS SELECT {projections}, key AS problem FROM plain")
    result = call_function(con, "mlrsb", group_by="problem", prefix='"; ')
    assert list(result.columns[: len(names)]) == names
    assert np.allclose(result['"; outlier_score'], compute_reference_mlrsb(x)[0])
    assert result['"; outlier_reason'][0].startswith(tuple(names))


def test_input_columns_keep_their_types_and_values(con):
    con.execute(f"""
        CREATE TABLE t AS SELECT {SPIKE_SQL}::DECIMAL(38, 10) AS a, [range] AS b, {{'x y': 1}} AS c,
            'a,)'::ENUM('a,)', 'b''') AS d, DATE '2020-01-01' AS e, uuid() AS f, 'x'::BLOB AS g,
            MAP {{1: 2}} AS h, 9007199254740993 AS i, [1.5]::DOUBLE[1] AS j, NULL::TIME AS k
        FROM range(10)
    """)
    source, result = con.sql("FROM t"), con.sql("FROM boxplot('t')")
    assert result.columns[11:] == [
        "is_outlier",
        "outlier_score",
        "outlier_cutoff",
        "outlier_reason",
    ]
    added_types = ["BOOLEAN", "DOUBLE", "DOUBLE", "VARCHAR"]
    assert list(map(str, result.types)) == [*map(str, source.types), *added_types]
    assert [row[:11] for row in result.fetchall()] == source.fetchall()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("'t', columns := ['prise']", 'no column "prise". Did you mean "price"'),
        ("'t', exclude := 'qyt'", 'exclude: .* "qyt". Did you mean "qty"'),
        ("'t', group_by := ['shop']", 'group_by: .* "shop"'),
        ("'t', columns := ['pricey']", '"pricey" is VARCHAR, and most of its cells are not num'),
        (
            "'t', columns := ['old_is_outlier']",
            '"OLD_is_outlier" is BOOLEAN, not a number. Did you',
        ),
        ("'t', columns := [1]", "column names in quotes"),
        ("'t', columns := []", "columns is empty"),
        ("'t', columns := 'qty', group_by := 'qty'", '"qty" is in group_by'),
        ("'t', exclude := ['qty', 'price']", "no numeric column"),
        ("'t', whisker := -1", "whisker must be a number of at least 0, not -1"),
        ("'t', whisker := 'wide'", "whisker must be a number"),
        ("'t', whisker := 'nan'::DOUBLE", "whisker must be a number"),
        ("'t', wisker := 2", "whisker"),
        ("'t', prefix := 'old_'", 'already has a column "old_is_outlier".*prefix'),
        ("'tt'", "tt does not exist"),
        ("'nowhere.csv'", "nowhere.csv"),
        ("NULL", "must name a table"),
        ("'SELECT * FROM t'", "Put a query in a CTE"),
    ],
)
def test_invalid_arguments_raise_errors_that_name_the_cause(con, arguments, message):
    con.execute("CREATE TABLE t (qty INT, price DOUBLE, pricey TEXT, OLD_is_outlier BOOLEAN)")
    with pytest.raises(duckdb.Error, match=message) as error:
        con.sql(f"SELECT is_outlier FROM mlrsb({arguments})").fetchall()
    assert ".py" not in str(error.value)
    assert "Python" not in str(error.value)


@pytest.mark.slow
def test_column_count_limit_is_enforced_exactly(con):
    x = np.random.default_rng(0).normal(size=(30, MAX_COLUMN_COUNT + 1))
    store_table(con, x)
    query = "SELECT outlier_score FROM boxplot('t', exclude := 'x0')"
    assert np.allclose(
        con.sql(query).fetchnumpy()["outlier_score"], compute_reference_boxplot(x[:, 1:])
    )
    with pytest.raises(duckdb.Error, match="1,001 columns are more than the limit of 1,000"):
        call_function(con, "mlrsb")
