"""The cutoff, above which a score flags its row."""

import numpy as np

from duckoutlier.core.explanation import RULE_VIOLATION_SCORE
from duckoutlier.core.fit_context import Sample
from duckoutlier.methods.outliers.arrays import (
    SortedValues,
)
from duckoutlier.numerics import Array

# In -log10(p), divided by the discovery count: tail estimates are least accurate for few
# discoveries.
DISCOVERY_MARGIN = 3.0
# The threshold is at most that of one discovery among this many rows, without the margin. A sample
# cannot count a large table's few errors, and a higher threshold would hide them.
MAX_TESTED_ROW_COUNT = 300_000


def compute_cutoff(scores: Array, row_mask: Array, sample: Sample, fdr: float) -> Array:
    """Return each group's cutoff by the step-up procedure of Benjamini and Hochberg (1995).

    The discoveries among the sample's `scores`, which are -log10(p) of shape (group, row), are
    counted and then scaled up to the size of the group.
    """
    ranks = np.arange(1, scores.shape[1] + 1)
    descending_scores = -SortedValues(-scores, row_mask).values
    is_significant = descending_scores > compute_fdr_threshold(
        ranks, sample.sample_sizes[:, None], fdr
    )
    discovery_count = (is_significant * ranks).max(1) * sample.row_counts / sample.sample_sizes
    return compute_fdr_threshold(np.maximum(discovery_count, 1), sample.row_counts, fdr)


def compute_fdr_threshold(discovery_count: Array, row_count: Array, fdr: float) -> Array:
    """Return the Benjamini-Hochberg threshold in -log10(p), plus the margin. It does not grow
    without bound with `row_count`, and stays below the score of a rule violation.

    Args:
        discovery_count: Number of flagged rows, at least 1. Broadcast against `row_count`.
        row_count: Number of rows tested in each group.
        fdr: Target false discovery rate, in (0, 1).
    """
    threshold = np.log10(row_count / (fdr * discovery_count)) + DISCOVERY_MARGIN / discovery_count
    return np.minimum(
        threshold, min(np.log10(MAX_TESTED_ROW_COUNT / fdr), RULE_VIOLATION_SCORE - 1)
    )
