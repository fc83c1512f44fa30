"""Arrow arrays for the named parts of a fit: a regression's terms and its factors' levels."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.core.factors import Factor
from duckoutlier.core.fit_spec import FitBatch, FitSpec
from duckoutlier.core.terms import TERM_COLUMNS, CoefficientTable, list_term_names
from duckoutlier.numerics import Array

_ARROW_TYPES = {"VARCHAR": pa.large_string(), "DOUBLE": pa.float64(), "BIGINT": pa.int64()}
TERM_STRUCT_TYPE = pa.struct(
    {name: _ARROW_TYPES[sql_type] for name, sql_type in TERM_COLUMNS.items()}
)


def build_term_lists(spec: FitSpec, batch: FitBatch) -> pa.Array:
    """Return a list of structs of `TERM_COLUMNS` for each group.

    A group without a fit has only an intercept, with NULL statistics. The lists are NULL for a
    method that does not return coefficients.
    """
    group_count = len(batch.group_ids)
    if not spec.method.returns_coefficients:
        return pa.nulls(group_count, pa.large_list(TERM_STRUCT_TYPE))
    fit: CoefficientTable
    if batch.fit is None:
        undefined = np.full((group_count, 1), np.inf)
        fit = CoefficientTable(
            undefined, undefined, undefined, undefined[:, 0], undefined[:, 0], ()
        )
        predictors = spec.columns[:0]
    else:
        fit = batch.fit
        predictors = spec.columns[:-1]

    # Without factors, all groups have the same terms.
    names_by_group = [
        list_term_names(predictors, [factor.format_levels(group) for factor in fit.factors])
        for group in range(group_count if fit.factors else 1)
    ]
    names = np.broadcast_to(np.array(names_by_group, object), fit.estimate.shape)
    is_term = names.astype(bool)  # padding has no name

    def convert_statistic(values: Array) -> pa.Array:
        values = np.broadcast_to(values.reshape(group_count, -1), is_term.shape)[is_term]
        return arrow.from_numpy(values, np.isfinite(values))

    fields = {
        "term": arrow.from_strings(names[is_term].tolist()),
        "estimate": convert_statistic(fit.estimate),
        "std_error": convert_statistic(fit.std_error),
        "p_value": convert_statistic(fit.p_value),
        "n": convert_statistic(batch.row_counts.astype(np.int64)),
        "r_squared": convert_statistic(fit.r_squared),
        "sigma": convert_statistic(fit.sigma),
    }
    structs = arrow.make_struct_array(**{name: fields[name] for name in TERM_COLUMNS})
    return arrow.make_list_array(structs, is_term.sum(1))


def build_level_lists(factors: Sequence[Factor], group_count: int) -> pa.Array:
    """Return, for each group and factor, the list of the levels that have a coefficient."""
    if not factors:
        return pa.nulls(group_count, pa.large_list(pa.large_list(pa.large_string())))
    level_lists = [
        [level for level in factor.format_levels(group)[1:] if level is not None]
        for group in range(group_count)
        for factor in factors
    ]
    texts = arrow.from_strings([level for level_list in level_lists for level in level_list])
    # The empty string is a valid level, so drop the validity bitmap that marks it as NULL.
    texts = pa.Array.from_buffers(texts.type, len(texts), [None, *texts.buffers()[1:]])
    level_counts = np.array([len(level_list) for level_list in level_lists])
    return arrow.make_list_array(
        arrow.make_list_array(texts, level_counts), np.full(group_count, len(factors))
    )
