"""The score threshold: Benjamini and Hochberg's rule, plus a margin of 3 / discovery count."""

import numpy as np
import pytest
from scipy import stats

from duckoutlier.methods.outliers.fit import fit_sample
from duckoutlier.methods.outliers.threshold import compute_cutoff
from tests.methods.outliers.helpers import get_indices, make_quantile_grid, make_sample

ROW_COUNT = 5000


def compute_threshold(p_values, fdr, total_row_count=None):
    sample = make_sample(np.zeros((1, 1, len(p_values))), total_row_count)
    return compute_cutoff(-np.log10(p_values)[None], sample.row_mask, sample, fdr).item()


def make_p_values(discovery_count):
    """Return `discovery_count` p-values of 1e-15, followed by uniform ones."""
    null_p_values = make_quantile_grid(ROW_COUNT - discovery_count, stats.uniform)
    return np.append(np.full(discovery_count, 1e-15), null_p_values)


@pytest.mark.parametrize("fdr", [0.01, 0.05, 0.2])
def test_many_discoveries_match_scipy_up_to_the_margin(rng, fdr):
    p_values = stats.norm.sf(rng.normal(size=ROW_COUNT) + 4 * (np.arange(ROW_COUNT) < 1000))
    flagged = set(get_indices(-np.log10(p_values) > compute_threshold(p_values, fdr)))
    expected = set(get_indices(stats.false_discovery_control(p_values) <= fdr))
    assert flagged <= expected
    assert len(flagged) >= 0.99 * len(expected)


@pytest.mark.parametrize("discovery_count", [2, 10])
def test_few_discoveries_get_the_documented_margin(discovery_count):
    expected = -np.log10(0.01 * discovery_count / ROW_COUNT) + 3 / discovery_count
    assert compute_threshold(make_p_values(discovery_count), 0.01) == pytest.approx(expected)


def test_no_discovery_gives_the_bonferroni_threshold_plus_the_margin():
    expected = -np.log10(0.01 / 100) + 3
    assert compute_threshold(make_p_values(0)[::50], 0.01) == pytest.approx(expected)


@pytest.mark.parametrize("total_row_count", [ROW_COUNT, 400_000, 10**8])
def test_the_threshold_does_not_grow_with_a_large_table(total_row_count):
    threshold = compute_threshold(make_p_values(0), 0.01, total_row_count)
    assert threshold == pytest.approx(-np.log10(0.01 / 300_000))


def test_the_rule_steps_up_past_ranks_that_fail():
    # 1e-5 fails at rank 1, even without the margin, and passes at rank 40.
    p_values = np.maximum(make_p_values(40), 1e-5)
    assert np.sum(-np.log10(p_values) > compute_threshold(p_values, 0.01)) == 40


def test_discoveries_in_a_sample_are_scaled_to_the_table():
    threshold = compute_threshold(make_p_values(10), 0.01, total_row_count=100 * ROW_COUNT)
    assert threshold == pytest.approx(-np.log10(0.01 * 10 / ROW_COUNT) + 3 / 1000)


def test_the_threshold_stays_below_the_score_of_a_rule_violation():
    assert compute_threshold(make_p_values(0), 1e-30) < 20


def test_each_group_counts_its_own_values_outside_the_fences_as_discoveries(rng):
    x = rng.normal(size=(2, 2, 200))
    x[1, 0, :5] = [1e3, 2e3, 3e3, 4e3, 5e3]
    expected = [-np.log10(0.01 / 200) + 3, -np.log10(0.01 * 5 / 200) + 3 / 5]
    assert fit_sample(make_sample(x), fdr=0.01).cutoff == pytest.approx(expected)
