"""Typos, placeholders and formats, through `outlier_cells` and `outlier_repair`."""

import string

import numpy as np
import pytest

from duckoutlier.methods.outliers import typos
from duckoutlier.methods.outliers.levels import count_levels, encode_texts
from duckoutlier.texts.edits import find_similar_pairs
from tests.methods.outliers.helpers import find_suspects, repeat_levels, store_columns

pytestmark = pytest.mark.tables_only

CITIES = {"Pittsburgh": 700, "Denver": 600, "Boston": 400, "Salem": 30, "Troy": 3}


@pytest.mark.parametrize(
    ("typo", "count", "expected"),
    [
        ("Pitsburgh", 1, "Pittsburgh"),
        ("Pittsburg", 15, "Pittsburgh"),
        ("Dnever", 4, "Denver"),
        ("Bostan", 2, "Boston"),
        ("boston", 40, "Boston"),
        ("Denver ", 40, "Denver"),
    ],
)
def test_a_typo_is_flagged_with_its_correction(con, typo, count, expected):
    suspects = find_suspects(con, city=repeat_levels(CITIES | {typo: count}))
    assert (
        suspects[["value", "kind", "expected"]].to_numpy().tolist()
        == [[typo, "typo", expected]] * count
    )


@pytest.mark.parametrize(
    "level_counts",
    [
        pytest.param({"grade a": 93, "grade b": 92, "grade c": 91, "grade d": 2}, id="grades"),
        pytest.param(
            {f"room {number}": 400 // number**2 + 1 for number in range(1, 30)}, id="numbers"
        ),
        pytest.param({"5-9 per day": 300, "10-14 per day": 200, "60+ per day": 2}, id="ranges"),
        pytest.param({"AA": 640, "Aa": 200, "aa": 40}, id="genotypes"),
        pytest.param({"male": 900, "female": 100}, id="affix"),
        pytest.param({"yes": 600, "no": 300, "unknown": 100}, id="frequent placeholder"),
    ],
)
def test_valid_levels_that_resemble_each_other_are_not_flagged(con, level_counts):
    assert find_suspects(con, label=repeat_levels(level_counts)).empty


def test_a_rare_value_is_confirmed_by_a_category_or_a_number(con, rng):
    countries = repeat_levels({"Zambia": 600, "Kenya": 400, "Gambia": 4})
    is_gambia = np.array(countries) == "Gambia"
    currencies = [{"Zambia": "ZMW", "Kenya": "KES"}.get(country, "GMD") for country in countries]
    assert set(find_suspects(con, country=countries).value) == {"Gambia"}
    assert find_suspects(con, country=countries, currency=currencies).empty

    countries += ["Gambia"] * 8
    prices = rng.uniform(50, 60, len(countries)) + 8 * np.append(is_gambia, [True] * 8)
    assert "country" not in set(find_suspects(con, country=countries, price=prices).column_name)


def test_a_misspelled_word_is_flagged_in_unique_values(con):
    streets = [f"{number} {name} Avenue" for number in range(1, 60) for name in ("Oak", "Chestnut")]
    streets[11] = "6 Chestnut Aveneu"
    suspects = find_suspects(con, street=streets)
    assert suspects[["row", "expected"]].to_numpy().tolist() == [[11, "6 Chestnut Avenue"]]


def test_placeholder_words_are_flagged_and_repaired(con):
    suspects = find_suspects(con, city=repeat_levels(CITIES | {"N/A": 9, "???": 2, "TBD": 1}))
    assert suspects.kind.tolist() == ["placeholder"] * 12
    assert con.sql("SELECT count_if(city IS NULL) FROM outlier_repair('t')").fetchall() == [(12,)]


@pytest.mark.parametrize("row_count", [300, 30_000])
def test_a_broken_format_is_flagged_but_not_repaired(con, rng, row_count):
    digits = map(str, rng.integers(2 * 10**9, 10**10, row_count))
    phones = [f"{number[:3]}-{number[3:6]}-{number[6:]}" for number in digits]
    phones[5], phones[50], phones[250] = "555-123-456", "(555) 123 4567", "555-l23-4567"
    suspects = find_suspects(con, phone=phones)
    assert suspects.row.tolist() == [5, 50, 250]
    assert suspects.reason[0] == "phone '555-123-456' (expected a format like '999-999-9999')"
    for options in ("", ", all_suspects := true"):
        repaired = con.sql(f"FROM outlier_repair('t', fill := 'expected'{options})").df()
        assert repaired.phone.tolist() == phones


@pytest.mark.parametrize("row_count", [101, 1001, 25_000])
def test_serial_texts_of_growing_length_are_not_flagged(con, row_count):
    emails = [f"user{number}@example.org" for number in range(row_count)]
    assert find_suspects(con, email=emails, ticket=[f"T{n}" for n in range(row_count)]).empty


def test_free_text_is_left_alone(con, rng):
    words = ["the", "parcel", "arrived", "late", "and", "damaged", "courier", "never", "called"]
    notes = [" ".join(rng.choice(words, 9)) for _ in range(500)] + ["parcle ARRIVED #4!", "unknown"]
    assert find_suspects(con, feedback=notes).empty


def test_a_stored_model_finds_new_typos_of_hidden_levels(con):
    store_columns(con, owner=repeat_levels({"Annika": 300, "Roberto": 200, "Mei": 5}))
    store_columns(con, "incoming", owner=["Anika", "Robetro", "ROBERTO", "Annika"])
    con.execute("CREATE TABLE model AS FROM outlier_fit('t')")
    assert "Annika" not in con.sql("SELECT model FROM model").df().model[0]
    cells = con.sql("FROM outlier_cells('incoming', models := 'model')").df()
    assert cells.outlier_kind.tolist() == ["typo"] * 3
    assert cells.outlier_expected_text.isna().all()


def test_a_new_level_is_not_repaired_by_a_stored_model(con):
    stores = repeat_levels({f"Store {number}": 200 for number in range(1, 9)})
    store_columns(con, store=stores, country=repeat_levels({"Zambia": 800, "Kenya": 800}))
    store_columns(con, "incoming", store=["Store 9", "Store 1"], country=["Gambia", "Zambai"])
    con.execute("CREATE TABLE model AS FROM outlier_fit('t')")
    repaired = con.sql(
        "FROM outlier_repair('incoming', models := 'model', fill := 'expected')"
    ).df()
    assert repaired[["store", "country"]].to_numpy().tolist() == [
        ["Store 9", "Gambia"],
        ["Store 1", "Zambia"],
    ]
    assert "[not changed: it may be correct]" in repaired.outlier_reason[0]


def test_groups_with_their_own_names_are_not_compared_with_each_other(monkeypatch):
    rng, group_count, name_count = np.random.default_rng(0), 40, 20
    names = [
        "".join(rng.choice(list(string.ascii_lowercase), 12))
        for _ in range(group_count * name_count)
    ]
    typo_texts = [name[:-1] for name in names[::name_count]]
    texts, codes = encode_texts([*np.repeat(names, 5), *typo_texts])
    groups = np.append(np.arange(group_count).repeat(5 * name_count), np.arange(group_count))
    levels, _ = count_levels(groups, codes, group_count)
    pair_counts = []

    def count_and_compare(queries, targets):
        pair_counts.append(len(queries) * len(targets))
        return find_similar_pairs(queries, targets)

    monkeypatch.setattr(typos, "find_similar_pairs", count_and_compare)
    candidates = typos.find_typo_candidates(levels, texts, levels.counts > 0)
    assert texts[levels.codes[candidates.entries]].tolist() == typo_texts
    assert texts[levels.codes[candidates.targets]].tolist() == names[::name_count]
    assert sum(pair_counts) < len(names) ** 2 / 3
