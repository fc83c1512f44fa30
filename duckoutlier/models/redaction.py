"""Removes from a fit the levels that `disclosure` forbids a stored model to show.

A part of a fit that knows its levels' row counts has a method `redact(columns, salt)`, which
returns the part to store. Every other text is replaced by its digest.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from duckoutlier.core.columns import Column
from duckoutlier.core.factors import Factor
from duckoutlier.core.method import Fit
from duckoutlier.core.tree_utils import replace_parts
from duckoutlier.expressions.digests import derive_salt, digest_texts


def redact_fit(fit: Fit, columns: Sequence[Column]) -> Fit:
    """Return a fit that gives every row the same score, and shows no hidden level."""
    salt = derive_salt([column.name for column in columns])

    def redact_part(part: Any) -> Any:
        if hasattr(part, "redact"):
            return part.redact(columns, salt)
        if isinstance(part, np.ndarray) and part.dtype == object:
            return digest_texts(part, salt)
        return None

    return replace_parts(fit, redact_part)


def label_hidden_levels(fit: Fit, columns: Sequence[Column]) -> Fit:
    """Return the fit for a method's `summary`, in which each hidden level is a placeholder."""
    return replace_parts(
        fit, lambda part: part.label_levels(columns) if isinstance(part, Factor) else None
    )
