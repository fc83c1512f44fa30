"""The fitted model of a numeric column whose values are matched as codes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckoutlier.core.columns import Column
from duckoutlier.core.disclosure import find_readable_levels
from duckoutlier.core.explanation import CellKind
from duckoutlier.expressions.digests import digest_texts
from duckoutlier.expressions.nodes import (
    Expression,
    look_up_entries,
    where,
)
from duckoutlier.methods.outliers.evidence import CellEvidence
from duckoutlier.numerics import Array


class CodeColumn(NamedTuple):
    """The levels of a number or time column that is part of a dependency, or has repeated keys."""

    column_index: int
    vocabulary: Array
    """(group, level): the integers as texts, padded with None."""
    numbers: Array
    """(group, 1, level + 1): each level's integer, or infinity if it may not be shown."""
    margins: Array
    """(group, 1, level + 1): positive for a repeated key."""
    row_counts: Array | None = None
    """(group, level): each level's rows in the sample, or 0 in an identifier. It is not stored."""

    def build_evidence(self, level_index: Expression, cutoff: Array) -> CellEvidence:
        """Return the evidence that the cell with `level_index` is a repeated key."""
        margin = look_up_entries(self.margins, level_index + 1.0)[0]
        score = where(margin > 0.0, margin + cutoff, 0.0)
        return CellEvidence((self.column_index,), score, float(CellKind.CONSTRAINT), np.inf)

    def redact(self, columns: Sequence[Column], salt: str) -> "CodeColumn":
        """Return the column to store, in which every level is a digest."""
        assert self.row_counts is not None
        name = columns[self.column_index].name
        groups = zip(self.vocabulary.tolist(), self.row_counts.tolist(), strict=True)
        is_readable = np.array([[False, *find_readable_levels(name, *group)] for group in groups])
        numbers = np.where(is_readable[:, None], self.numbers, np.inf)
        return CodeColumn(
            self.column_index, digest_texts(self.vocabulary, salt), numbers, self.margins
        )
