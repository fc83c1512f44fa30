"""Converting the features of a suspect text or code to the odds that it is an error.

Each check has a logistic regression, whose features describe the value and the column around it.
`python -m benchmarks.fit_weights` fits the weights and writes them to weights.json.
"""

import json
from collections.abc import Mapping
from functools import cache
from importlib import resources
from typing import TypeAlias

import numpy as np

from duckoutlier.numerics import Array

Features: TypeAlias = Mapping[str, Array]
"""By name. The arrays are broadcast against each other."""

DEFAULT_FDR = 0.01
# In log10. At the default `fdr`, a cell is flagged if it is more likely wrong than right. A larger
# `fdr` lowers that down to odds of 1 to 3.
MIN_LOG_ODDS = -0.5
# A repair needs odds of 20 to 1 beyond those that flag the cell.
MIN_REPAIR_MARGIN = 1.3


@cache
def load_weights() -> dict[str, dict[str, float]]:
    """Return each check's weights by the name of their feature, and its "intercept"."""
    return json.loads(resources.files(__package__).joinpath("weights.json").read_text())


def compute_log_odds(check: str, features: Features) -> Array:
    """Return the intercept of `check` plus its weighted sum of `features`, in log10."""
    weights = load_weights()[check]
    terms = (weights[name] * values for name, values in features.items())
    return sum(terms, np.array(weights["intercept"]))


def compute_required_log_odds(fdr: float) -> float:
    """Return the log10 odds above which a cell is flagged. Like the cutoff, they rise by 1 if `fdr`
    is divided by 10. A cell's margin is the amount by which its log odds exceed them."""
    return max(float(np.log10(DEFAULT_FDR / fdr)), MIN_LOG_ODDS)
