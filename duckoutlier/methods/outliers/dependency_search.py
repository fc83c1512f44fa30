"""The search for approximate functional dependencies, such as that of a city on its postcode.

The determinant is the column that predicts, and a key is one of its levels.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from duckoutlier.methods.outliers.calibration import Features
from duckoutlier.methods.outliers.levels import (
    DiscreteColumn,
    count_levels,
    select_first,
)
from duckoutlier.numerics import TINY, Array

# The screening compares pairs of rows that have the same key: at least and at most this many.
MIN_ROW_PAIR_COUNT = 20
MAX_ROW_PAIR_COUNT = 1000
# Such rows must disagree less than this fraction as often as two random rows.
MAX_DISAGREEMENT_RATIO = 0.35
# Two quantities agree mostly by being correlated, which the numeric model covers.
MAX_QUANTITY_DISAGREEMENT_RATIO = 0.03
# A flag, such as whether a person lives in a city, often changes for a valid reason.
MAX_BINARY_DISAGREEMENT_RATIO = 0.08
# A column is checked against this many determinants, which suffice to outvote a wrong one.
MAX_DETERMINANT_COUNT = 4
# A key's violations are concentrated if they exceed their expected number by this many standard
# deviations. The key then has several valid values.
CONCENTRATION_Z_SCORE = 3.0
# A column that equals its determinant in this fraction of the rows is a second value of the same
# kind, such as last year's team. It has valid exceptions, unless violations are this rare.
MIN_COPY_FRACTION = 0.5
MAX_COPY_VIOLATION_RATE = 0.01
# A relation is only a tendency if a larger fraction of the rows violate it. The second limit
# applies if the violations share their key this many times as often as errors would.
MAX_VIOLATION_RATE = 0.15
MAX_CLUSTERED_VIOLATION_RATE = 0.05
MAX_OVERDISPERSION = 2.0
# A key with concentrated violations has a second valid value if this number and this fraction of
# them agree. The rows that get a wrong key would have various values.
MIN_SECOND_VALUE_COUNT = 10
MIN_SECOND_VALUE_FRACTION = 0.9


class KeyMajorities(NamedTuple):
    """The keys of one determinant that have a most frequent value in one dependent column."""

    determinant: DiscreteColumn
    dependent: DiscreteColumn
    keys: Array
    """Entries of the determinant."""
    majorities: Array
    """For each key, an entry of the dependent."""
    features: Features
    """For each key, those of a row that has another value."""

    def find_violations(self) -> Array:
        """Return the (group, row) mask of the rows whose key has another majority."""
        majorities = np.full(len(self.determinant.levels.counts) + 1, -1)
        majorities[self.keys] = self.majorities
        expected, cells = majorities[self.determinant.row_entries], self.dependent.row_entries
        return (expected >= 0) & (cells >= 0) & (cells != expected)


def find_dependencies(
    columns: Sequence[DiscreteColumn], is_quantity: Array
) -> Iterator[KeyMajorities]:
    """Yield the majorities of each pair of `columns` that passes the screening in some group.

    Args:
        columns: The columns, in which the cells that are wrong on their own are missing.
        is_quantity: (group, column), by `column_index`: whether it holds measurements or times.
    """
    if len(columns) < 2:
        return
    ratios = _screen_pairs(columns)
    is_measured = is_quantity[:, [column.column_index for column in columns]]
    are_quantities = is_measured[:, :, None] & is_measured[:, None]
    ratios[are_quantities & (ratios >= MAX_QUANTITY_DISAGREEMENT_RATIO)] = np.inf
    level_counts = [column.levels.sum_by_group(column.levels.counts > 0) for column in columns]
    is_binary = np.stack(level_counts, 1)[:, None] <= 2
    ratios[is_binary & (ratios >= MAX_BINARY_DISAGREEMENT_RATIO)] = np.inf
    ranks = np.argsort(np.argsort(ratios, axis=1, kind="stable"), axis=1)
    is_selected = (ratios < MAX_DISAGREEMENT_RATIO) & (ranks < MAX_DETERMINANT_COUNT)
    for first, second in np.argwhere(is_selected.any(0)).tolist():
        determinant, dependent = columns[first], columns[second]
        pair_features = {
            "determinant_is_quantity": is_quantity[:, determinant.column_index],
            "dependent_is_quantity": is_quantity[:, dependent.column_index],
            "is_one_to_one": ratios[:, second, first] < MAX_DISAGREEMENT_RATIO,
        }
        yield _find_majorities(determinant, dependent, is_selected[:, first, second], pair_features)


def _compute_chance_disagreement(column: DiscreteColumn) -> Array:
    """Return the probability that two random cells of each group differ."""
    counts = column.levels.counts
    totals = column.levels.sum_by_group(counts)
    return 1 - column.levels.sum_by_group(counts**2) / np.maximum(totals**2, 1)


def _screen_pairs(columns: Sequence[DiscreteColumn]) -> Array:
    """Return, as (group, determinant, dependent), how often rows with the same key disagree, in
    units of how often random rows do. It is infinite if too few rows share a key."""
    group_count, row_count = columns[0].row_entries.shape
    cells = np.stack([column.row_entries.ravel() for column in columns], 1).astype(np.int32)
    chance = np.stack(list(map(_compute_chance_disagreement, columns)), 1)
    ratios = np.full((group_count, len(columns), len(columns)), np.inf)
    for index, keys in enumerate(cells.T):
        # The sample is shuffled, so each row is paired with a random earlier row of its key.
        order = np.argsort(keys, kind="stable")
        has_same_key = (keys[order[1:]] == keys[order[:-1]]) & (keys[order[1:]] >= 0)
        partners = np.full(len(keys), -1)
        partners[order[1:][has_same_key]] = order[:-1][has_same_key]
        is_paired = (partners >= 0).reshape(group_count, row_count)
        rows = np.flatnonzero(is_paired & (is_paired.cumsum(1) <= MAX_ROW_PAIR_COUNT))
        groups, starts = np.unique(rows // row_count, return_index=True)

        own_cells, partner_cells = cells[rows], cells[partners[rows]]
        is_compared = (own_cells >= 0) & (partner_cells >= 0)
        compared, disagreeing = (
            np.add.reduceat(mask, starts, dtype=np.intp)
            for mask in (is_compared, is_compared & (own_cells != partner_cells))
        )
        ratio = (disagreeing + 1) / np.maximum(compared * chance[groups], TINY)
        ratios[groups, index] = np.where(compared >= MIN_ROW_PAIR_COUNT, ratio, np.inf)
        ratios[:, index, index] = np.inf
    return ratios


class _KeyCounts(NamedTuple):
    """How the rows of each key divide among the values of the dependent column."""

    top_values: Array
    """The entry of the dependent that most rows of the key have. All fields are indexed by key."""
    top_counts: Array
    row_counts: Array
    largest_minorities: Array
    """The number of rows with the second most frequent value."""
    repeat_counts: Array
    """The number of violations that repeat the value of another one."""

    @property
    def violation_counts(self) -> Array:
        return self.row_counts - self.top_counts


def _count_keys(
    determinant: DiscreteColumn, dependent: DiscreteColumn, group_mask: Array
) -> _KeyCounts:
    is_used = (determinant.row_entries >= 0) & (dependent.row_entries >= 0) & group_mask[:, None]
    key_count = len(determinant.levels.counts)
    # Here a key takes the place of a group, and an entry is a pair of a key and a value.
    pairs, _ = count_levels(
        determinant.row_entries[is_used], dependent.row_entries[is_used], key_count
    )
    top_pairs = select_first(pairs.groups, -pairs.counts)
    is_minority = np.ones(len(pairs.counts), bool)
    is_minority[top_pairs] = False
    top_values = np.zeros(key_count, np.intp)
    top_values[pairs.groups[top_pairs]] = pairs.codes[top_pairs]
    return _KeyCounts(
        top_values,
        pairs.sum_by_group(pairs.counts * ~is_minority),
        pairs.sum_by_group(pairs.counts),
        pairs.max_by_group(pairs.counts * is_minority),
        pairs.sum_by_group((pairs.counts - 1) * is_minority),
    )


def _describe_dependency(
    determinant: DiscreteColumn, dependent: DiscreteColumn, counts: _KeyCounts
) -> tuple[Features, Array]:
    """Return each group's features, and the mask of the keys with concentrated violations."""
    sum_by_group = determinant.levels.sum_by_group
    sizes, violations = counts.row_counts, counts.violation_counts
    violation_count = np.maximum(sum_by_group(violations), 1)
    tested_count = np.maximum(sum_by_group(np.maximum(sizes - 1, 0)), 1)
    # Errors are scattered, whereas valid exceptions repeat one value or gather in a few keys.
    expected = sizes * (violation_count / tested_count)[determinant.levels.groups]
    is_concentrated = (violations > 1) & (
        violations - 1 > expected + CONCENTRATION_Z_SCORE * np.sqrt(expected)
    )
    expected_collisions = sum_by_group(expected**2 * (1 - 1 / np.maximum(sizes, 1)))
    collisions = sum_by_group(violations * (violations - 1))
    is_copy = np.zeros(len(sizes), bool)
    if determinant.is_text == dependent.is_text:
        top_values = dependent.values[dependent.levels.codes[counts.top_values]]
        is_copy = determinant.values[determinant.levels.codes] == top_values
    level_count = dependent.levels.sum_by_group(dependent.levels.counts > 1)
    features = {
        "log_violation_count": np.log10(violation_count),
        "log_tested_count": np.log10(tested_count),
        "violation_rate": violation_count / tested_count,
        "log_chance": np.log10(np.maximum(_compute_chance_disagreement(dependent), TINY)),
        "log_level_count": np.log10(level_count + 1),
        "is_binary": level_count <= 2,
        "copy_fraction": sum_by_group(sizes * is_copy) / np.maximum(sum_by_group(sizes), 1),
        "log_impure_keys": np.log10(np.maximum(sum_by_group(violations > 0), 1)),
        "log_overdispersion": np.log10((collisions + 1) / (expected_collisions + 1)),
        "log_key_count": np.log10(sum_by_group(sizes > 1) + 1),
        "repeated_fraction": sum_by_group(counts.repeat_counts) / violation_count,
        "concentrated_fraction": sum_by_group(violations * is_concentrated) / violation_count,
    }
    return features, is_concentrated


def _is_loose_relation(features: Features) -> Array:
    """Return the mask of the groups in which the violations are valid exceptions."""
    rate = features["violation_rate"]
    is_copy = features["copy_fraction"] >= MIN_COPY_FRACTION
    is_clustered = features["log_overdispersion"] > np.log10(MAX_OVERDISPERSION)
    return rate > np.select(
        [is_copy, is_clustered],
        [MAX_COPY_VIOLATION_RATE, MAX_CLUSTERED_VIOLATION_RATE],
        MAX_VIOLATION_RATE,
    )


def _find_majorities(
    determinant: DiscreteColumn,
    dependent: DiscreteColumn,
    group_mask: Array,
    pair_features: Features,
) -> KeyMajorities:
    counts = _count_keys(determinant, dependent, group_mask)
    group_features, is_concentrated = _describe_dependency(determinant, dependent, counts)
    has_second_value = is_concentrated & (
        counts.largest_minorities
        >= np.maximum(MIN_SECOND_VALUE_COUNT, MIN_SECOND_VALUE_FRACTION * counts.violation_counts)
    )
    minority_counts = np.maximum(counts.largest_minorities, 1)
    key_groups = determinant.levels.groups
    is_exempt = has_second_value | _is_loose_relation(group_features)[key_groups]
    keys = np.flatnonzero((counts.top_counts > minority_counts) & ~is_exempt)
    majority_counts, minority_counts = counts.top_counts[keys], minority_counts[keys]
    features = {
        **{
            name: values[key_groups[keys]]
            for name, values in {**pair_features, **group_features}.items()
        },
        "log_majority_count": np.log10(majority_counts),
        "log_minority_count": np.log10(minority_counts),
        "minority_ratio": minority_counts / majority_counts,
        "is_concentrated": is_concentrated[keys],
    }
    return KeyMajorities(determinant, dependent, keys, counts.top_values[keys], features)
