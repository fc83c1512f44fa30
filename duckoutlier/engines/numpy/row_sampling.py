"""Sampling in numpy: selecting rows by the rule of `core.sampling`, and building a `Sample`."""

from collections.abc import Sequence

import numpy as np

from duckoutlier.core.columns import Column, ColumnKind, find_category_indices
from duckoutlier.core.fit_context import Sample
from duckoutlier.core.sampling import (
    GOLDEN_RATIO_FRACTION,
    compute_sampling_offset,
    count_sampled_rows,
)
from duckoutlier.expressions.evaluator import evaluate_expression
from duckoutlier.expressions.nodes import Row
from duckoutlier.numerics import Array
from duckoutlier.numerics.ordering import argsort_rows, count_earlier_repeats

# A sampled row's offset is close to 1, so only its low-order digits are uniformly distributed.
_OFFSET_DIGIT_SHIFT = 1e7


def select_sample_rows(values: Array, hashes: Array, rates: Array) -> tuple[Array, Array]:
    """Return one group's sampled rows as (column, row), and their sampling offsets.

    Args:
        values: (column, row).
        hashes: Each row's hash.
        rates: Each row's sampling rate.
    """
    offsets = compute_offsets(hashes)
    buckets = hashes.astype(np.intp) % len(hashes)
    # A bucket has at least as many rows as any of its hashes, so this drops no row of the sample.
    bucket_sizes = np.bincount(buckets)[buckets]
    candidates = np.flatnonzero(_evaluate_sampled_count(offsets, rates, bucket_sizes))

    sort_keys = np.vstack([hashes[candidates], rates[candidates], values[:, candidates]])
    candidates = candidates[argsort_rows(sort_keys[None])[0]]
    ranks = np.minimum(
        count_earlier_repeats(hashes[None, candidates]),
        count_earlier_repeats(rates[None, candidates]),
    )[0]
    count_before = _evaluate_sampled_count(offsets[candidates], rates[candidates], ranks)
    count_after = _evaluate_sampled_count(offsets[candidates], rates[candidates], ranks + 1)
    sampled_rows = candidates[count_after > count_before]
    return values[:, sampled_rows], offsets[sampled_rows]


def compute_offsets(hashes: Array) -> Array:
    """Return the sampling offset of each hash, between 0 and 1."""
    return evaluate_expression(compute_sampling_offset(Row(1).values), hashes[None, None] * 1.0)[
        0, 0
    ]


def build_sample(
    values: Array,
    offsets: Array | None,
    sample_sizes: Array,
    row_counts: Array,
    columns: Sequence[Column],
    texts: Sequence[str],
) -> Sample:
    """Return the sampled rows in a pseudorandom order that is independent of their input order.

    Args:
        values: (group, column, row), padded past each group's sample size.
        offsets: The sampling offsets as (group, row), or None if all rows were sampled.
        sample_sizes: The number of sampled rows in each group.
        row_counts: The number of all rows in each group.
        texts: The sorted texts that the categories' cells index.
    """
    row_mask = np.arange(values.shape[2]) < sample_sizes[:, None]
    values = np.where(row_mask[:, None] & np.isfinite(values), values, np.nan)
    levels = [
        _recode_levels(values[:, j], texts)
        if column.kind is ColumnKind.CATEGORY
        else np.empty(0, object)
        for j, column in enumerate(columns)
    ]
    if offsets is None:
        offsets = compute_offsets(np.zeros(1))
    offsets = np.where(row_mask, offsets, np.inf)
    order = argsort_rows(np.concatenate([offsets[:, None], values], axis=1))
    offsets = np.take_along_axis(offsets, order, 1)
    with np.errstate(invalid="ignore"):  # padding gets the key NaN, which sorts last
        shuffle_keys = (
            offsets * _OFFSET_DIGIT_SHIFT + count_earlier_repeats(offsets) * GOLDEN_RATIO_FRACTION
        ) % 1
    order = np.take_along_axis(order, np.argsort(shuffle_keys, kind="stable"), 1)
    shuffled = np.take_along_axis(values, order[:, None], 2)
    return Sample(shuffled, sample_sizes, row_counts, columns, levels)


def sort_categories(values: Array, columns: Sequence[Column], texts: Sequence[str]) -> list[str]:
    """Return `texts` sorted, and update the category codes in `values` (column, row) in place."""
    category_indices = find_category_indices(columns)
    if not category_indices:
        return []
    order = sorted(range(len(texts)), key=texts.__getitem__)
    new_codes = np.append(np.argsort(order), np.nan)  # the last entry is for missing cells
    old_codes = np.nan_to_num(values[category_indices], nan=len(texts)).astype(np.intp)
    values[category_indices] = new_codes[old_codes]
    return [texts[i] for i in order]


def _recode_levels(codes: Array, texts: Sequence[str]) -> Array:
    """Return the texts that occur in one column, and make its `codes` index those, in place."""
    is_present = ~np.isnan(codes)
    used_codes, codes[is_present] = np.unique(codes[is_present], return_inverse=True)
    return np.array([texts[int(code)] for code in used_codes], dtype=object)


def _evaluate_sampled_count(offsets: Array, rates: Array, row_counts: Array) -> Array:
    arguments = Row(3).values
    expression = count_sampled_rows(arguments[0], arguments[1], arguments[2])
    return evaluate_expression(expression, np.stack([offsets, rates, row_counts])[None])[0, 0]
