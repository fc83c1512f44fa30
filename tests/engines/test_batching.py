"""The batches in which groups are stacked, and that a group's result does not depend on them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from duckoutlier import annotate
from duckoutlier.engines.numpy.cells import MAX_PADDING_RATIO, assign_buckets, batch_by_size
from duckoutlier.numerics.ordering import find_distinct_integers
from tests.helpers import make_correlated_rows


@pytest.mark.parametrize("max_padding_rows", [0, 300])
def test_batches_partition_the_groups_within_the_limits(max_padding_rows):
    row_counts = np.random.default_rng(0).lognormal(4, 1, 400).astype(int) + 1
    batches = batch_by_size(row_counts, 5000, max_padding_rows)
    assert sorted(np.concatenate(batches)) == list(range(400))
    for counts in (row_counts[batch] for batch in batches):
        padding = (counts.max() - counts).sum()
        assert counts.max() * len(counts) <= 5000
        assert padding <= max_padding_rows or counts.max() <= MAX_PADDING_RATIO * counts.min()


def test_a_few_small_groups_of_any_size_share_one_batch():
    assert len(batch_by_size(np.array([5, 400, 30, 90]), 5000, max_padding_rows=2000)) == 1


def test_a_small_source_is_split_only_if_its_fits_have_a_fixed_shape():
    row_counts = np.full(100, 100)
    assert assign_buckets(row_counts, 10, has_fixed_shape=True).max() > 0
    assert assign_buckets(row_counts, 10, has_fixed_shape=False).max() == 0


@pytest.mark.parametrize(("low", "high", "count"), [(-5, 40, 200), (0, 2**52, 200), (0, 1, 0)])
def test_distinct_integers_match_numpy(low, high, count):
    keys = np.random.default_rng(0).integers(low, high, count)
    expected = np.unique(keys, return_inverse=True)
    for actual_array, expected_array in zip(find_distinct_integers(keys), expected, strict=True):
        assert_array_equal(actual_array, expected_array)


@pytest.mark.parametrize("method", ["auto", "mcd"])
def test_groups_of_very_different_sizes_score_as_each_does_alone(method):
    sizes = [9, 45, 420]
    frame = pd.DataFrame(make_correlated_rows(sum(sizes), 3), columns=["a", "b", "c"])
    frame["kind"] = np.random.default_rng(1).choice(["tools", "toys"], len(frame))
    frame["c"] += 3 * (frame["kind"] == "toys")
    frame["store"] = np.random.default_rng(2).permutation(np.repeat(range(len(sizes)), sizes))
    grouped = annotate(frame, method, group_by="store")
    for _, rows in frame.groupby("store"):
        alone = annotate(rows.drop(columns="store"), method)
        assert_allclose(grouped.outlier_score[rows.index], alone.outlier_score, rtol=1e-6)
        reasons = grouped.outlier_reason[rows.index]
        assert reasons.dropna().to_dict() == alone.outlier_reason.dropna().to_dict()
