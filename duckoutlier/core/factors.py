"""Factors: categorical predictors of a regression, whose levels are texts or numeric codes."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from duckoutlier.core.columns import Column, ColumnKind
from duckoutlier.core.disclosure import (
    MIN_IDENTIFIER_CODE,
    MIN_READABLE_ROW_COUNT,
    find_readable_levels,
    is_identifier_name,
)
from duckoutlier.expressions.digests import digest_number, digest_text
from duckoutlier.expressions.evaluator import evaluate_expression
from duckoutlier.expressions.nodes import Expression, Row, mark_numpy_only, where
from duckoutlier.numerics import Array

# Each level has a coefficient, and a fit's cost for each row is quadratic in their number.
MAX_LEVEL_COUNT = 200
MAX_TOTAL_LEVEL_COUNT = 500
# From this magnitude on, a DOUBLE cannot distinguish consecutive integers.
MAX_EXACT_CODE = 2.0**53


class Factor(NamedTuple):
    """The sorted levels of one column in each group. The first level is the reference level."""

    column_index: int
    levels: Array
    """Texts or codes, of shape (group, level). The padding is None or infinity, respectively."""
    row_counts: Array
    """The number of rows of each level, of shape (group, level). The padding is 0."""

    @classmethod
    def create_empty(cls, column: Column, column_index: int, group_count: int = 0) -> "Factor":
        """Return a factor without levels."""
        padding = None if column.kind is ColumnKind.CATEGORY else np.inf
        return cls(column_index, np.full((group_count, 1), padding), np.zeros((group_count, 1)))

    @classmethod
    def from_level_counts(
        cls,
        column: Column,
        column_index: int,
        group_count: int,
        group_indices: Array,
        levels: Array,
        row_counts: Array,
    ) -> "Factor":
        """Build a factor from (group, level, row count) triples in any order.

        `group_indices`, `levels` and `row_counts` are parallel one-dimensional arrays. The levels
        of an ENUM are sorted in the order of its declaration.
        """
        sort_keys: Any = levels
        if enum_indices := column.enum_values:
            sort_keys = np.array([enum_indices[level] for level in levels])
        order = np.argsort(sort_keys, kind="stable")
        order = order[np.argsort(group_indices[order], kind="stable")]
        sorted_groups = group_indices[order]
        ranks = np.arange(len(sorted_groups)) - np.searchsorted(sorted_groups, sorted_groups)

        # np.repeat is avoided: numpy 2.0 repeats objects without the GIL, and corrupts refcounts.
        empty = cls.create_empty(column, column_index, group_count)
        shape = group_count, ranks.max(initial=0) + 1
        padded_levels = np.broadcast_to(empty.levels, shape).copy()
        padded_counts = np.broadcast_to(empty.row_counts, shape).copy()
        padded_levels[sorted_groups, ranks] = levels[order]
        padded_counts[sorted_groups, ranks] = row_counts[order]
        return cls(column_index, padded_levels, padded_counts)

    @property
    def level_count(self) -> Array:
        """Each group's number of levels."""
        return (self.row_counts > 0).sum(1)

    @property
    def level_indices(self) -> Array:
        """0, 1, 2, ... for each group, as floats of shape (group, level)."""
        return np.arange(self.levels.shape[1]) * np.ones((len(self.levels), 1))

    def find_level_index(self, row: Row) -> Expression:
        """Return the index of the row's level, or -1 if the fit has not seen that level."""
        if self.levels.dtype == object:
            return row.find_level_index(self.column_index, self.levels)
        matches = where(self._read_code(row).equals(self.levels), 1.0, 0.0)
        return mark_numpy_only(matches.dot(self.level_indices + 1) - 1.0)

    def _read_code(self, row: Row) -> Expression:
        return row.values[self.column_index]

    def format_levels(self, group_index: int) -> list[str | None]:
        """Return one group's levels as text, with None for the padding."""
        levels = self.levels[group_index].tolist()
        row_counts = self.row_counts[group_index].tolist()
        return [
            format_level(level) if row_count else None
            for level, row_count in zip(levels, row_counts, strict=True)
        ]

    def redact(self, columns: Sequence[Column], salt: str) -> "Factor":
        """Return the factor to store, in which digests replace the hidden levels."""
        is_hidden = self._find_hidden_levels(columns[self.column_index].name)
        if not is_hidden.any():
            return self
        if self.levels.dtype == object:
            levels = self.levels.copy()
            levels[is_hidden] = [digest_text(level, salt) for level in levels[is_hidden]]
            return self._replace(levels=levels)
        digests = evaluate_expression(digest_number(Row(1).values), self.levels[:, None])[:, 0]
        digests = np.where(self.row_counts > 0, digests, np.inf)
        return DigestedCodes(self.column_index, digests, self.row_counts)

    def label_levels(self, columns: Sequence[Column]) -> "Factor":
        """Return the factor with each hidden level replaced by "<level N>", counting from 1."""
        is_hidden = self._find_hidden_levels(columns[self.column_index].name)
        levels = self.levels.astype(object)
        levels[is_hidden] = [f"<level {index + 1}>" for index in np.nonzero(is_hidden)[1]]
        return self._replace(levels=levels)

    def _find_hidden_levels(self, column_name: str) -> Array:
        if self.levels.dtype == object:
            groups = zip(self.levels.tolist(), self.row_counts.tolist(), strict=True)
            is_readable = np.array([find_readable_levels(column_name, *group) for group in groups])
        else:
            is_readable = (self.row_counts >= MIN_READABLE_ROW_COUNT) & (
                np.abs(self.levels) < MIN_IDENTIFIER_CODE
            )
            is_readable &= not is_identifier_name(column_name)
        return (self.row_counts > 0) & ~is_readable


class DigestedCodes(Factor):
    """A stored factor of numeric codes, whose `levels` are the `digest_number` of each code."""

    def _read_code(self, row: Row) -> Expression:
        return digest_number(row.values[self.column_index])


def check_factor_limits(column: Column, factors: Sequence[Factor]) -> Iterator[tuple[Array, str]]:
    """Yield, for each limit, a mask of the groups within it and the error message for the others.

    Args:
        column: The column of the last of the `factors`.
        factors: The factors that have been collected so far.
    """
    factor = factors[-1]
    subject = f'column "{column.name}"'
    advice = "Merge its rare levels, leave it out, or use it in group_by"
    # The engines return no levels for a group that has too many.
    yield (
        factor.level_count > 0,
        f"{subject} has more than {MAX_LEVEL_COUNT} levels, the limit for a factor. {advice}",
    )
    yield (
        np.sum([other.level_count for other in factors], axis=0) <= MAX_TOTAL_LEVEL_COUNT,
        f"with {subject}, the factors have more than {MAX_TOTAL_LEVEL_COUNT} levels, "
        f"the limit. {advice}",
    )
    if factor.levels.dtype != object:
        is_exact = (np.abs(factor.levels) < MAX_EXACT_CODE) | (factor.row_counts == 0)
        yield is_exact.all(1), f"{subject} has codes too large to tell apart. Cast it to text"


def format_level(level: str | float) -> str:
    """Return a level as text. An integer code has no decimal point.

    >>> format_level("a"), format_level(8.0), format_level(0.25)
    ('a', '8', '0.25')
    """
    return level if isinstance(level, str) else repr(float(level) + 0.0).removesuffix(".0")


def find_factor_indices(columns: Sequence[Column]) -> list[int]:
    return [index for index, column in enumerate(columns) if column.is_factor]
