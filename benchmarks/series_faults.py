"""Load real series, and plant the faults of a data load in them."""

import itertools

import numpy as np
import pandas as pd

from benchmarks.public_data import load_rdataset

# Longer series are truncated, which bounds the run time.
MAX_POINT_COUNT = 3000
# A fault multiplies a value by a factor from one of these ranges. They are used in rotation.
FAULT_FACTOR_RANGES = (
    (0.3, 0.7),  # a partial load
    (1.5, 2.0),  # duplicated rows
    (100, 100),  # a wrong unit
    (0, 0),  # an empty load
)
# Three prefixes for each kind of fault.
PREFIX_COUNT = 3 * len(FAULT_FACTOR_RANGES)


def load_series(name, column, start, frequency):
    """Return the non-null points of a series, as a frame with the columns `at` and `amount`.

    Args:
        name: The Rdatasets table, as "package/item".
        column: Its column of values.
        start: The date of its first row.
        frequency: The interval between its rows, as a pandas frequency string.
    """
    amounts = load_rdataset(name)[column].head(MAX_POINT_COUNT).to_numpy(float)
    timestamps = pd.date_range(start, periods=len(amounts), freq=frequency)
    is_present = ~np.isnan(amounts)
    return pd.DataFrame({"at": timestamps[is_present], "amount": amounts[is_present]})


def plant_faults(series, seed, fault_percentage=1):
    """Return a copy of `series` with faults at random points, and the mask of those points.

    `fault_percentage` percent of the points get a fault, and every kind of fault occurs.
    """
    rng = np.random.default_rng(seed)
    fault_count = max(len(FAULT_FACTOR_RANGES), len(series) * fault_percentage // 100)
    indices = rng.choice(len(series), size=fault_count, replace=False)
    factors = np.ones(len(series))
    factors[indices] = _draw_fault_factors(rng, fault_count)
    return series.assign(amount=series.amount * factors), factors != 1


def draw_prefixes(series, seed):
    """Return two lists of PREFIX_COUNT prefixes of `series`, which end in its second half.

    The first list has a fault in the last point of each prefix, and the second is unchanged.
    """
    rng = np.random.default_rng(seed)
    lengths = rng.integers(len(series) // 2, len(series), size=PREFIX_COUNT)
    clean_prefixes = [series.head(length) for length in lengths]
    faulty_prefixes = [prefix.copy() for prefix in clean_prefixes]
    for prefix, factor in zip(faulty_prefixes, _draw_fault_factors(rng, PREFIX_COUNT), strict=True):
        prefix.loc[prefix.index[-1], "amount"] *= factor
    return faulty_prefixes, clean_prefixes


def _draw_fault_factors(rng, fault_count):
    factor_ranges = itertools.islice(itertools.cycle(FAULT_FACTOR_RANGES), fault_count)
    return [rng.uniform(low, high) for low, high in factor_ranges]
