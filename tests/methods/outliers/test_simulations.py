"""The recommended detector, on seeded slices of benchmarks/outliers_quality.py."""

import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from benchmarks import scenarios, simulation
from tests.helpers import call_function, get_flagged_indices, run_on_array

pytestmark = pytest.mark.tables_only


@pytest.mark.slow
@pytest.mark.newest_only
@pytest.mark.parametrize("outlier_fraction", [0.01, 0.05, 0.2])
@pytest.mark.parametrize("variance", [0.1, 1])
def test_f1_is_high_on_the_simulation_of_the_first_paper(con, outlier_fraction, variance):
    simulation.store_mixture(con, 30, 500, 10, outlier_fraction, 5, variance)
    assert simulation.compute_metrics(con, "outliers")["F1"] >= 0.98


@pytest.mark.parametrize(("row_count", "column_count"), [(100, 2), (100, 10), (1000, 6)])
def test_clean_normal_data_is_rarely_flagged(con, row_count, column_count):
    simulation.store_mixture(con, 30_000 // row_count, row_count, column_count)
    assert simulation.compute_metrics(con, "outliers")["flagged"] <= 0.0005


@pytest.mark.slow
@pytest.mark.newest_only
@pytest.mark.parametrize(
    "name", [name for name in scenarios.CLEAN_SCENARIOS if "50 columns" not in name]
)
def test_clean_scenarios_are_rarely_flagged(con, name):
    simulation.store_scenario(con, 4, 3000, scenarios.CLEAN_SCENARIOS[name])
    assert simulation.compute_metrics(con, "outliers")["flagged"] <= 0.002


@pytest.mark.slow
@pytest.mark.newest_only
@pytest.mark.parametrize(
    "name", [name for name in scenarios.OUTLIER_SCENARIOS if "50 columns" not in name]
)
def test_f1_is_high_on_injected_errors(con, name):
    simulation.store_scenario(con, 4, 3000, scenarios.OUTLIER_SCENARIOS[name])
    assert simulation.compute_metrics(con, "outliers")["F1"] >= 0.95


@pytest.mark.parametrize("row_count", [30, 60])
def test_outliers_are_flagged_with_about_as_many_columns_as_rows(con, row_count):
    x, _ = scenarios.make_almost_square_table(np.random.default_rng(0), 60, 0.03)
    assert get_flagged_indices(run_on_array(con, "outliers", x.T[:row_count])) == [0, 1]


@pytest.mark.slow
@pytest.mark.newest_only
def test_f1_is_high_when_the_fit_uses_a_sample(con):
    simulation.store_scenario(con, 1, 300_000, scenarios.make_unit_errors)
    assert simulation.compute_metrics(con, "outliers")["F1"] >= 0.99


def test_higher_false_discovery_rate_flags_more_rows(con):
    x = scenarios.make_mild_outliers(np.random.default_rng(0), 2000)[0].T
    strict, lenient = (
        set(get_flagged_indices(run_on_array(con, "outliers", x, fdr=fdr))) for fdr in (1e-5, 0.2)
    )
    assert set() < strict < lenient


def test_score_ranks_unflagged_rows(con):
    x = np.random.default_rng(0).normal(size=(2000, 5))
    x[:50] += 1.3
    result = run_on_array(con, "outliers", x)
    assert len(get_flagged_indices(result)) < 5
    assert roc_auc_score(np.arange(2000) < 50, result.outlier_score) > 0.85


@pytest.mark.parametrize("name", scenarios.ATTRIBUTION_SCENARIOS)
def test_reason_names_the_corrupted_cell_first(con, name):
    assert scenarios.measure_attribution_accuracy(con, name, 2000) >= 0.95


def test_violated_product_constraint_gives_the_expected_value(con):
    x = scenarios.make_orders(np.random.default_rng(0), 500).T
    x[3, :3] = 2, 4990, 99.8
    x[4, :3] = 0, 20, 0
    result = run_on_array(con, "outliers", x)
    assert get_flagged_indices(result) == [3]
    assert (
        result.outlier_reason[3]
        == "x1 4,990 (expected about 49.9 for x2 99.8; 100 times too large?)"
    )
    (constraint,) = json.loads(call_function(con, "outlier_fit").model[0])["identities"]
    assert constraint["kind"] == "product"
    assert constraint["weights"] == pytest.approx({"x0": -1, "x1": -1, "x2": 1})
