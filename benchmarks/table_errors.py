"""Load real tables, and plant erroneous cells in them."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.public_data import load_rdataset

# Larger tables are sampled, which bounds the run time of LOF.
MAX_ROW_COUNT = 20_000
# A numeric column with fewer distinct values is taken for a code, and gets no errors.
MIN_DISTINCT_COUNT = 21
IDENTIFIER_SUFFIXES = ("id", "idcode")
ERROR_ROW_FRACTION = 0.01
# Three rows for each default kind of error, however small the table is.
MIN_ERROR_ROW_COUNT = 12
# No detector can tell a smaller change from noise, so it is not planted.
MIN_CHANGE_IN_IQRS = 0.25
UNIT_FACTORS = (10, 100, 1000, 0.1, 0.01)
SENTINEL_VALUES = (0, -1, -999, 9999)
# A copied value comes from a row at least this far away in the column's quantile levels. It is
# under 0.5, so that a median value has such rows too.
MIN_QUANTILE_DISTANCE = 0.45


class TargetCell(NamedTuple):
    """The cell that gets an error, in the table of the measure columns before any error."""

    measures: pd.DataFrame
    row: int
    column: str
    other_column: str  # for errors of two cells

    def get_value(self, column=None):
        return float(self.measures.at[self.row, column or self.column])


# An error kind takes a TargetCell and a random generator, and returns {column: erroneous value}.


def change_unit(target, rng):
    return {target.column: target.get_value() * rng.choice(UNIT_FACTORS)}


def insert_sentinel(target, rng):
    return {target.column: rng.choice(SENTINEL_VALUES)}


def copy_distant_value(target, rng):
    values = target.measures[target.column]
    quantile_levels = values.rank(pct=True)
    candidates = values[
        (quantile_levels - quantile_levels[target.row]).abs() > MIN_QUANTILE_DISTANCE
    ]
    return {target.column: np.nan if candidates.empty else rng.choice(candidates.to_numpy())}


def swap_cells(target, _rng):
    return {
        target.column: target.get_value(target.other_column),
        target.other_column: target.get_value(),
    }


def make_error_kind(transform):
    """Return the error kind that replaces a cell's value with `transform(value, rng)`."""
    return lambda target, rng: {target.column: transform(target.get_value(), rng)}


DEFAULT_ERROR_KINDS = (change_unit, insert_sentinel, copy_distant_value, swap_cells)


def load_table(name):
    """Return at most MAX_ROW_COUNT rows of the Rdatasets table `name`, with ISO dates parsed."""
    table = load_rdataset(name)
    sample = table.sample(min(len(table), MAX_ROW_COUNT), random_state=0)
    table = sample.sort_index(ignore_index=True)
    dates = {
        column: pd.to_datetime(values, utc=True).dt.tz_convert(None)
        for column, values in table.items()
        if _contains_only_dates(values)
    }
    return table.assign(**dates)


def _contains_only_dates(values):
    if pd.api.types.is_numeric_dtype(values):
        return False
    return values.dropna().astype(str).str.match(r"\d{4}-\d{2}-\d{2}").all()


def select_measure_columns(table):
    """Return the names of the numeric columns that are neither codes nor identifiers."""
    distinct_counts = table.select_dtypes("number").nunique()
    return [
        column
        for column, distinct_count in distinct_counts.items()
        if distinct_count >= MIN_DISTINCT_COUNT and not column.lower().endswith(IDENTIFIER_SUFFIXES)
    ]


def plant_errors(table, seed, error_kinds=DEFAULT_ERROR_KINDS):
    """Plant one error in each of ERROR_ROW_FRACTION of the rows, at random.

    Args:
        table: A data frame with the default index. It is not modified.
        seed: Seed of the random generator.
        error_kinds: The error kinds, which are used in rotation.

    Returns:
        The table with the errors, and a frame with `row`, `column` and `original_value` for each
        changed cell. Columns keep their types, and integer values stay integers.
    """
    rng = np.random.default_rng(seed)
    columns = select_measure_columns(table)
    measures = table[columns].astype(float)
    is_integer = (measures.fillna(0) % 1 == 0).all()
    corrupted = measures.copy()
    requested_row_count = max(MIN_ERROR_ROW_COUNT, round(ERROR_ROW_FRACTION * len(table)))

    def is_detectable(row, column, value):
        """Return whether the change is large enough: False if either value is missing."""
        lower_quartile, upper_quartile = corrupted[column].quantile([0.25, 0.75])
        change = abs(value - measures.at[row, column])
        return change > MIN_CHANGE_IN_IQRS * (upper_quartile - lower_quartile)

    changed_cells, error_row_count = [], 0
    for row in rng.permutation(len(table)):
        if error_row_count == requested_row_count:
            break
        column_pair = rng.choice(columns, size=2, replace=len(columns) == 1).tolist()
        make_error = error_kinds[error_row_count % len(error_kinds)]
        errors = {
            column: np.round(value) if is_integer[column] else value
            for column, value in make_error(TargetCell(measures, row, *column_pair), rng).items()
        }
        if all(is_detectable(row, column, value) for column, value in errors.items()):
            error_row_count += 1
            for column, value in errors.items():
                corrupted.at[row, column] = value
                changed_cells.append((row, column, measures.at[row, column]))
    return (
        table.assign(**corrupted.astype(table.dtypes[columns])),
        pd.DataFrame(changed_cells, columns=["row", "column", "original_value"]),
    )
