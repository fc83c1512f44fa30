"""Stored models and exported SQL hold no rare text, no identifier and no single row's value."""

import json
import re

import duckdb
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import duckoutlier
from duckoutlier.core.disclosure import find_readable_levels
from duckoutlier.expressions import digests, evaluator
from duckoutlier.expressions.nodes import Row
from duckoutlier.models.packing import unpack_parameters
from duckoutlier.models.parameter_tree import encode_value, map_arrays
from tests.helpers import STORABLE_METHODS, call_function, get_response_options, store_models

pytestmark = pytest.mark.tables_only

REGRESSIONS = ["leverage", "residual_mad", "residual_hm", "lts_residuals", "mm_residuals"]
NUMBER_PATTERN = re.compile(r"(?<![\w$.])\d+(?:\.\d+)?(?:e[+-]?\d+)?")
# A number within this relative tolerance of a row's value counts as leaking that value.
LEAK_TOLERANCE = 1e-11


def fit_and_export(con, frame, method, **options):
    """Return the models as JSON and as SQL, after checking that both give the detected scores."""
    con.register("frame", frame.assign(row_id=np.arange(len(frame))))
    con.execute("CREATE OR REPLACE TABLE t AS FROM frame")
    store_models(con, method, **options)
    sql = duckoutlier.to_sql(con, "m", "t")
    expected = call_function(con, method, **{**get_response_options(method), **options})
    for query in ("FROM outlier_apply('t', 'm')", sql):
        actual = con.sql(query).df().sort_values("row_id", ignore_index=True)
        assert actual.is_outlier.equals(expected.is_outlier)
        assert_allclose(actual.outlier_score, expected.outlier_score, rtol=1e-8, atol=1e-9)
    return "\n".join(expand_parameters(model) for model in con.table("m").df().model), sql


def expand_parameters(model):
    """Return the JSON `model` with its parameters spelled out, so that a search can read them."""
    document = json.loads(model)
    if "parameters" in document:
        tree = unpack_parameters([document["parameters"]])
        document["parameters"] = map_arrays(lambda array: encode_value(array[0, ...]), tree)
    return json.dumps(document, ensure_ascii=False)


def find_leaked_values(text, frame):
    """Return the values of `frame` that one row has, and that are among the numbers of `text`."""
    numbers = np.unique([float(token) for token in NUMBER_PATTERN.findall(text)])
    leaked = []
    for name in frame:
        counts = frame[name].abs().value_counts()
        values = counts.index[counts == 1].to_numpy(float)
        first = np.searchsorted(numbers, values * (1 - LEAK_TOLERANCE), "left")
        last = np.searchsorted(numbers, values * (1 + LEAK_TOLERANCE), "right")
        leaked += [(name, value) for value in values[last > first].tolist()]
    return leaked


def make_salaries(row_count, seed, is_integer):
    """Return skewed, curved, signed and mostly zero columns, with a few wrong cells.

    The values are sparse among the integers, so that a mean is not one of them by chance.
    """
    rng = np.random.default_rng(seed)
    salary = 5e7 * rng.lognormal(0, 0.4, row_count)
    frame = pd.DataFrame(
        {
            "x0": salary,
            "x1": 3e7 * (2 + np.sin(salary / 1e7)) + rng.normal(0, 1e6, row_count),
            "x2": 0.3 * salary + rng.normal(0, 2e6, row_count),
            "x3": rng.normal(0, 4e7, row_count),
            "x4": np.where(rng.random(row_count) < 0.6, 0, rng.uniform(1e7, 9e7, row_count)),
        }
    )
    frame.loc[0, "x0"] *= 1000
    frame.loc[1:3, "x1"] = -999_999_999
    return frame.round().astype("int64") if is_integer else frame


def test_search_finds_a_value_that_one_row_has():
    frame = pd.DataFrame({"salary": [52341, 60000, 60000, -70001.5]})
    text = '{"a": [52341.0000000001, 60000], "b": "(-7.00015e4)"}'
    assert find_leaked_values(text, frame) == [("salary", 52341), ("salary", 70001.5)]


@pytest.mark.slow
@pytest.mark.newest_only
@pytest.mark.parametrize("method", STORABLE_METHODS)
@pytest.mark.parametrize("is_integer", [False, True], ids=["continuous", "integer"])
# With 4k + 1 rows, the median and both quartiles are single rows' values.
@pytest.mark.parametrize(("row_count", "group_count"), [(401, 1), (75, 3)])
def test_no_number_is_the_value_of_a_single_row(con, method, is_integer, row_count, group_count):
    frame = make_salaries(row_count, row_count, is_integer)
    grouped = frame.assign(shop=np.arange(row_count) % group_count)
    for text in fit_and_export(con, grouped, method, group_by="shop"):
        assert find_leaked_values(text, frame) == []


def test_standardized_parameters_do_not_convert_back_to_a_rows_value(con):
    frame = make_salaries(1001, 0, is_integer=False)
    model, _ = fit_and_export(con, frame, "outliers", exclude="row_id")
    cells = json.loads(model)["parameters"]["cells"]
    scale = {key: np.array(values, float)[:, None] for key, values in cells["scale"].items()}
    standardized = (frame.to_numpy().T - scale["origin"]) / scale["unit"]
    side = np.where(scale["mirrored"], np.sign(standardized), 1)
    with np.errstate(invalid="ignore"):
        logarithmic = scale["gain"] * side * np.log1p(scale["rate"] * side * standardized)
    predictor = cells["relations"]["predictor"]
    assert predictor["trees"]["corrections"]
    for values in (standardized, logarithmic / scale["rate"], logarithmic / scale["rate"] + 1e-6):
        assert find_leaked_values(json.dumps(predictor), pd.DataFrame(values.T)) == []


def test_fences_do_not_reveal_the_outermost_value(con):
    """Tables that differ only in their largest value, and only slightly, have the same fences."""
    salary = np.random.default_rng(0).normal(60_000, 5_000, 500).round()
    fences = []
    for largest in (91_230, 91_237):
        model, _ = fit_and_export(con, pd.DataFrame({"salary": [*salary, largest]}), "outliers")
        fences.append(json.loads(model)["fences"]["salary"])
    assert fences[0] == fences[1]
    assert 300_000 < fences[0][1] < 400_000


def test_only_value_of_a_column_is_not_stored(con):
    frame = make_salaries(100, 0, is_integer=True).assign(bonus=[7_654_321] + [np.nan] * 99)
    for text in fit_and_export(con, frame, "outliers"):
        assert find_leaked_values(text, frame) == []


def test_time_of_a_single_row_is_not_stored(con):
    seconds = 1_700_000_000 + np.random.default_rng(0).choice(10**8, 301, replace=False)
    frame = pd.DataFrame({"admitted": pd.to_datetime(seconds, unit="s")})
    for text in fit_and_export(con, frame, "outliers"):
        assert find_leaked_values(text, pd.DataFrame({"admitted": seconds})) == []


def make_visits(levels, row_counts, column="diagnosis"):
    """Return a table in which x2 depends on a column with `levels`."""
    rng = np.random.default_rng(0)
    indices = np.repeat(np.arange(len(levels)), row_counts)
    x0 = rng.normal(size=len(indices))
    x2 = x0 + 5 * rng.normal(size=len(levels))[indices] + rng.normal(size=len(indices))
    return pd.DataFrame({column: np.array(levels)[indices], "x0": x0, "x2": x2})


def get_predictor_options(method, column):
    return {} if method == "outliers" else {"columns": ["x0"], "categorical": column}


@pytest.mark.parametrize("method", ["outliers", *REGRESSIONS])
def test_only_texts_of_20_rows_are_readable(con, method):
    levels = ["influenza", "measles", "porphyria", "rabies", "influenzza", "kuru"]
    frame = make_visits(levels, [200, 20, 19, 4, 2, 1])
    for text in fit_and_export(con, frame, method, **get_predictor_options(method, "diagnosis")):
        assert [level for level in levels if level in text] == ["influenza", "measles"]


def test_rows_are_counted_within_each_group(con):
    frame = make_visits(["asthma", "rabies"], [100, 35])
    frame["ward"] = [0, 1] * 50 + [0] * 30 + [1] * 5
    models, _ = fit_and_export(con, frame, "outliers", group_by="ward")
    assert sorted("rabies" in model for model in models.splitlines()) == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["outliers", "residual_mad"])
@pytest.mark.parametrize(
    ("column", "levels"),
    [
        ("c", [f"{name}@example.org" for name in ("ann", "bob", "eve")]),
        ("c", ["Ann Lee", "O'Neil, Bob", "Eve van Dijk"]),
        ("c", ["+1 555 010 0199", "(555) 010-0142", "555-0100"]),
        ("c", ["CUST-0017", "CUST-0018", "CUST-0342"]),
        ("c", ["called twice about the late refund", "wants to be left alone from now on"]),
        ("first_name", ["Annika", "Roberto", "Evelyn"]),
        ("Notes", ["rude on phone", "owes money"]),
    ],
)
def test_frequent_identifiers_are_not_readable(con, method, column, levels):
    frame = make_visits(levels, 40, column)
    for text in fit_and_export(con, frame, method, **get_predictor_options(method, column)):
        assert [level for level in levels if level[-6:] in text] == []


@pytest.mark.parametrize(
    ("column", "levels"),
    [
        ("cut", ["Fair", "Good", "Very Good"]),
        ("country_name", ["France", "Peru", "New Zealand"]),
        ("has_email", ["true", "false"]),
        ("age_band", ["18-24", "25-34", "65+"]),
    ],
)
def test_ordinary_categories_are_readable(column, levels):
    assert all(find_readable_levels(column, levels, [20] * len(levels)))


@pytest.mark.parametrize("method", ["outliers", *REGRESSIONS])
def test_numeric_identifiers_are_not_stored(con, method):
    phones = np.random.default_rng(1).integers(2 * 10**9, 9 * 10**9, 12).tolist()
    frame = make_visits(phones, 25, "phone")
    for text in fit_and_export(con, frame, method, **get_predictor_options(method, "phone")):
        assert find_leaked_values(text, pd.DataFrame({"phone": phones})) == []


@pytest.mark.parametrize("method", REGRESSIONS)
def test_rare_numeric_codes_are_not_stored(con, method):
    frame = make_visits([-4711.25, 10, 33, 8642], [1, 60, 60, 1], "code")
    for text in fit_and_export(con, frame, method, **get_predictor_options(method, "code")):
        assert find_leaked_values(text, frame) == []


def test_summary_has_placeholders_for_redacted_levels(con):
    frame = make_visits(["a", "b", "c"], [1, 30, 5])
    model, _ = fit_and_export(con, frame, "residual_mad", columns=["diagnosis"])
    summary = json.loads(model)
    assert list(summary["coefficients"]) == ["diagnosis=b", "diagnosis=<level 3>"]
    assert find_leaked_values(model, frame[["x2"]]) == []
    terms = call_function(con, "regression_coefficients", response="x2", columns=["diagnosis"]).term
    assert terms.tolist() == ["intercept", "diagnosis=b", "diagnosis=c"]


@pytest.mark.slow
def test_precomputed_typos_are_flagged_but_not_readable(con):
    frame = make_visits(["asthma", "influenza"], 15_000)
    frame.loc[:2, "diagnosis"] = "Asthma", "asthmaa", "ashtma"
    for text in fit_and_export(con, frame, "outliers"):
        assert set(re.findall(r"(?i)\ba[sht]{2,4}ma+\b", text)) == {"asthma"}
    reasons = con.sql("SELECT outlier_reason FROM outlier_apply('t', 'm') LIMIT 3").fetchall()
    assert all("(expected 'asthma')" in reason for (reason,) in reasons)


def test_reason_does_not_print_the_digest_of_a_correction(con):
    frame = make_visits(["Annika", "Roberto", "Annikka"], [60, 60, 1], "first_name")
    frame.loc[120, "x2"] = frame.x2.median()
    fit_and_export(con, frame, "outliers")
    applied = con.sql("FROM outlier_apply('t', 'm')").df()
    assert applied.outlier_reason[120] == "first_name 'Annikka' (a typo of a more frequent value?)"
    assert (
        call_function(con, "outliers").outlier_reason[120]
        == "first_name 'Annikka' (expected 'Annika')"
    )


@pytest.mark.parametrize(
    ("keys", "row_counts"),
    [(["asthma", "rabies"], [50, 8]), (["ann@example.org", "bob@example.org"], 30)],
)
def test_exported_group_keys_are_not_readable(con, keys, row_counts):
    _, sql = fit_and_export(con, make_visits(keys, row_counts), "boxplot", group_by="diagnosis")
    assert keys[1] not in sql


def test_digest_of_a_text_is_the_one_that_sql_computes():
    text, salt = "it's größe", "0123abcd"
    (expected,) = duckdb.execute("SELECT md5(? || ?)", [salt, text]).fetchone()
    assert digests.digest_text(text, salt) == f"$md5${salt}${expected}"


def test_digests_of_neighbouring_numbers_differ():
    codes = np.concatenate([np.arange(-5000, 5000) / 4, 2.0**53 - np.arange(1, 5000)])
    hashed = evaluator.evaluate_expression(digests.digest_number(Row(1).values), codes[None, None])
    assert len(np.unique(hashed)) == len(codes)
