"""Dependencies, repeated keys and order, and the properties that all discrete checks share."""

import numpy as np
import pandas as pd
import pytest

import duckoutlier
from tests.methods.outliers.helpers import find_suspects, store_columns

CITIES = ["Boaz", "Dothan", "Florence", "Gadsden", "Mobile", "Ozark", "Selma", "Troy"]


def make_addresses(rng, row_count):
    """Return columns in which each of 40 postcodes has one city, and each city one county."""
    zips = rng.integers(40, size=row_count)
    return {
        "zip": 35900 + 3 * zips,
        "city": np.array(CITIES, object)[zips % 8],
        "county": np.array(["Marshall", "Houston", "Dale", "Pike"], object)[zips % 4],
    }


def make_dirty_table(rng, row_count):
    """Return a table with a typo, a bad format, a wrong city and a wrong order in rows 0 to 3."""
    table = pd.DataFrame(make_addresses(rng, row_count))
    table["parcel"] = [f"PK-{number}" for number in rng.choice(900_000, row_count, False) + 100_000]
    table["min_weight"] = rng.uniform(0, 100, row_count).round(1)
    table["max_weight"] = table.min_weight + rng.uniform(0, 30, row_count).round(1)
    table.loc[0, "county"] += "x"
    table.loc[1, "parcel"] = "PK_1234"
    table.loc[2, ["zip", "city", "county"]] = 35900, "Dothan", "Marshall"
    table.loc[3, ["min_weight", "max_weight"]] = 50.0, 49.0
    return table


@pytest.mark.parametrize("row_count", [400, 30_000])
def test_each_kind_is_found_with_its_reason(con, rng, row_count):
    suspects = find_suspects(con, **make_dirty_table(rng, row_count))
    assert suspects.row.tolist() == [0, 1, 2, 3]
    assert suspects.kind.tolist() == ["typo", "format", "dependency", "order"]
    assert suspects.reason[2] == "city 'Dothan' (expected 'Boaz' for zip 35900)"
    assert suspects.reason[3] == "max_weight 49 (below min_weight 50)"


def test_a_wrong_key_is_the_suspect_when_its_dependents_agree(con, rng):
    columns = make_addresses(rng, 1000)
    columns["zip"][7], columns["city"][7], columns["county"][7] = 35900, "Dothan", "Houston"
    assert find_suspects(con, **columns)[["row", "column_name"]].to_numpy().tolist() == [[7, "zip"]]


@pytest.mark.parametrize("wrong_column", ["product", "department"])
def test_the_numbers_of_the_rows_tell_which_of_two_columns_is_wrong(con, rng, wrong_column):
    products = rng.integers(12, size=600)
    columns = {
        "product": np.array([f"item {index}" for index in range(12)], object)[products],
        "department": np.array(["garden", "kitchen", "office"], object)[products % 3],
        "weight": products + rng.uniform(0, 4, 600),
    }
    for row in range(6):
        donors = np.flatnonzero((products % 3 != products[row] % 3) & (np.arange(600) > 5))
        columns[wrong_column][row] = columns[wrong_column][rng.choice(donors)]
    suspects = find_suspects(con, **columns).query("kind == 'dependency'")
    assert suspects.row.tolist() == list(range(6))
    assert set(suspects.column_name) == {wrong_column}


def test_a_column_that_mostly_equals_another_does_not_depend_on_it(con, rng):
    billing_city = rng.choice(CITIES, 1200)
    shipping_city = np.where(rng.random(1200) < 0.03, rng.choice(CITIES, 1200), billing_city)
    assert find_suspects(con, billing_city=billing_city, shipping_city=shipping_city).empty


def test_a_second_value_that_many_rows_of_one_key_share_is_valid(con, rng):
    columns = make_addresses(rng, 8000)
    border_rows = np.flatnonzero(columns["zip"] == 35900)[:25]
    columns["city"][border_rows] = "Dothan"
    assert find_suspects(con, zip=columns["zip"], city=columns["city"]).empty


def test_a_value_that_no_key_expects_is_the_suspect(con, rng):
    columns = make_addresses(rng, 2000)
    columns["city"][0] = "see previous order"
    columns["zip"][1:9] = np.where(columns["city"][1:9] == "Boaz", 35903, 35900)
    suspects = find_suspects(con, zip=columns["zip"], city=columns["city"])
    assert suspects.column_name.tolist() == ["city"] + ["zip"] * 8


def test_a_repair_needs_a_second_witness(con, rng):
    table = make_dirty_table(rng, 1000)
    query = "SELECT city FROM outlier_repair('t', fill := 'expected') LIMIT 1 OFFSET 2"
    store_columns(con, **table)
    assert con.sql(query).fetchall() == [("Boaz",)]
    store_columns(con, **table[["zip", "city"]])
    assert con.sql(query).fetchall() == [("Dothan",)]


def test_a_key_with_two_valid_values_is_not_flagged(con, rng):
    columns = make_addresses(rng, 2000)
    is_shared = (columns["zip"] == 35900) & (rng.random(2000) < 0.3)
    columns["city"][is_shared] = "Mobile"
    assert find_suspects(con, **columns).empty


def test_only_a_repeat_in_a_dense_key_is_flagged(con, rng):
    invoices = [f"INV-{number:05}" for number in range(500)]
    invoices[400] = invoices[10]
    references = [f"C-{number:05}" for number in rng.integers(10_000, size=500)]
    assert len(set(references)) < 500
    suspects = find_suspects(con, invoice=invoices, customer=references)
    assert suspects[["row", "kind"]].to_numpy().tolist() == [
        [10, "constraint"],
        [400, "constraint"],
    ]


def test_an_end_before_its_start_is_flagged(con, rng):
    ordered = np.datetime64("2024-01-01") + rng.integers(700, size=2000)
    delays = np.append([-1, -2], rng.integers(30, size=1998))
    suspects = find_suspects(con, ordered=ordered, shipped=ordered + delays)
    assert suspects[["row", "kind"]].to_numpy().tolist() == [[0, "order"], [1, "order"]]
    assert "(before ordered 202" in suspects.reason[0]


def test_a_tendency_is_no_order(con, rng):
    before = rng.normal(100, 20, 5000)
    after = before + rng.normal(2.8, 1, 5000)
    assert (after < before).sum() > 5
    assert find_suspects(con, before=before, after=after).empty


def test_groups_row_order_and_stored_models_give_the_same_scores(con, rng):
    tables = [make_dirty_table(rng, count).assign(shop=count) for count in (300, 330, 380)]
    tables[1]["city"] = tables[1].city.str.upper()
    combined = pd.concat(tables, ignore_index=True).sample(frac=1, random_state=0)
    store_columns(con, **combined)
    con.execute("CREATE TABLE models AS FROM outlier_fit('t', group_by := 'shop')")
    alone = pd.concat(
        [duckoutlier.detect(table, exclude="shop", con=con).df() for table in tables]
    ).iloc[combined.index]
    assert alone.is_outlier.sum() == 12
    for query in (
        "FROM outliers('t', group_by := 'shop')",
        "FROM outlier_apply('t', 'models')",
        duckoutlier.to_sql(con, "models", "t"),
    ):
        scores = con.sql(query).df().set_index(["shop", "parcel"]).outlier_score
        keys = pd.MultiIndex.from_frame(alone[["shop", "parcel"]])
        np.testing.assert_allclose(scores[keys], alone.outlier_score, rtol=1e-6)


def test_an_export_names_the_checks_that_it_leaves_out(con, rng):
    store_columns(con, **make_dirty_table(rng, 300).rename(columns={"parcel": "a */ {{b}}"}))
    con.execute("CREATE TABLE models AS FROM outlier_fit('t')")
    sql = duckoutlier.to_sql(con, "models", "t")
    assert '"a __ __b__": formats, placeholders that the fit has not seen' in sql.partition("*/")[0]
    assert con.sql(sql).df().is_outlier.sum() == 4


def test_a_stored_model_shows_no_rare_text_and_no_code(con, rng):
    table = make_dirty_table(rng, 1000)
    store_columns(con, **table)
    [(model,)] = con.sql("SELECT model FROM outlier_fit('t')").fetchall()
    assert '"Dothan"' in model
    assert not [
        text for text in (table.county[0], *table.parcel, '"35903"', "35903.0") if text in model
    ]
