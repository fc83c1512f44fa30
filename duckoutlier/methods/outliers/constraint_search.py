"""The search for constraints: columns that the others determine in a robust subset of the rows."""

import numpy as np

from duckoutlier.expressions.nodes import to_expression
from duckoutlier.methods.coarsening import coarsen_size
from duckoutlier.methods.outliers.arrays import SortedValues, evaluate_on_array, merge_group_fits
from duckoutlier.methods.outliers.constraints import Constraints, compute_log_magnitude
from duckoutlier.methods.outliers.transforms import MAX_STANDARDIZED_VALUE
from duckoutlier.numerics import Array
from duckoutlier.numerics.deterministic_mcd import find_support_subset, fit_covariance_ellipsoid
from duckoutlier.numerics.scatter import factorize_covariance

# The search uses this many leading rows of the sample.
MAX_ROW_COUNT = 5000
# An equation's typical residual is this quantile of its absolute residuals.
TYPICAL_RESIDUAL_QUANTILE = 0.75
# In a constraint, it is below this fraction of the column's spread: rounding error, not noise.
MAX_RESIDUAL_FRACTION = 2e-3
# A row violates a constraint if its residual exceeds this many typical residuals.
TOLERANCE_FACTOR = 100.0
# An equation that a larger fraction of the rows violates is not a constraint.
MAX_VIOLATION_FRACTION = 0.03
# A term that the table lacks, such as a fee, moves a sum in one direction, and errors move it in
# both. So more violations are allowed if each direction has the second fraction of them.
MAX_TWO_SIDED_VIOLATION_FRACTION = 0.22
MIN_DIRECTION_FRACTION = 0.2
MAX_EQUATION_COUNT = 4
# The search needs this many rows per column plus the extra rows. Fewer rows lie near some
# hyperplane by chance.
MIN_ROWS_PER_COLUMN = 4
MIN_EXTRA_ROW_COUNT = 10
# A factor of a product is nonzero in at least this fraction of the rows.
MIN_NONZERO_FRACTION = 0.8
# A column whose mode has more than this fraction of the rows gets a larger ridge, so that the
# support subset does not collapse onto that value.
MAX_MODE_FRACTION = 0.5
TIED_COLUMN_RIDGE = 0.1
DEFAULT_RIDGE = 1e-8
# The fraction of a column's spread that sums of doubles can resolve.
NUMERIC_RESOLUTION = 1e-9
# A residual below this fraction of the column's spread does not matter, however exact the other
# rows are. Values that were once held in single precision have such errors.
MIN_TOLERANCE_FRACTION = 1e-5
# Another column must explain at least this many violations for an equation to be rejected.
MIN_EXPLAINED_VIOLATION_COUNT = 5


def fit_constraints(
    x: Array,
    is_column_used: Array,
    row_mask: Array,
    rounding_errors: Array,
    should_search: Array,
    periods: Array | None = None,
) -> tuple[tuple[Constraints, ...], Array, Array]:
    """Find the sum constraints, and then the product constraints among the remaining columns.

    Args:
        x: (group, column, row): the sample.
        is_column_used: (group, column): the columns that may be terms.
        row_mask: (group, row): the rows that are valid in all of those columns.
        rounding_errors: (column,): the relative rounding error of each column's type.
        should_search: (group,): the groups to search.
        periods: (group, column): the length of a day in a time of day, and otherwise 0.

    Returns:
        The constraints, a (group, column) mask of the used columns that no constraint determines,
        and a (group, row) mask of the rows that violate a constraint.
    """
    is_free = is_column_used.copy()
    is_violating = np.zeros(row_mask.shape, bool)
    groups = np.flatnonzero(should_search & (row_mask.sum(1) >= MIN_EXTRA_ROW_COUNT))
    if not len(groups):
        return (), is_free, is_violating

    constraint_sets = []
    for is_product in (False, True):
        constraints, is_determined = _find_equations(
            x[groups, :, :MAX_ROW_COUNT],
            row_mask[groups, :MAX_ROW_COUNT],
            is_free[groups],
            rounding_errors,
            is_product,
        )
        if not is_determined.any():
            continue
        is_free[groups] &= ~is_determined
        if periods is not None and periods.any() and not is_product:
            term_periods = np.abs(constraints.weights) * periods[groups, None]
            constraints = constraints._replace(period=term_periods.max(2))
        violations = _measure_violations(constraints, x[groups], is_column_used[groups])
        is_violating[groups] |= row_mask[groups] & (violations > 1)
        zeros = np.zeros((len(x), *constraints.weights.shape[1:]))
        unconstrained = Constraints(zeros, zeros[..., 0], zeros[..., 0] + 1, is_product)
        if constraints.period is not None:
            unconstrained = unconstrained._replace(period=zeros[..., 0])
        constraint_sets.append(merge_group_fits(constraints, groups, unconstrained))
    return tuple(constraint_sets), is_free, is_violating


def _measure_violations(constraints: Constraints, x: Array, is_column_used: Array) -> Array:
    """Return each row's largest absolute residual in tolerances, as (group, row)."""
    return evaluate_on_array(
        lambda values: constraints.compute_violation(values, to_expression(is_column_used)), x
    )[:, 0]


def _find_equations(
    x: Array, row_mask: Array, is_usable: Array, rounding_errors: Array, is_product: bool
) -> tuple[Constraints, Array]:
    """Find the sum or the product equations among the columns in the mask `is_usable`.

    Returns:
        The equations, and a (group, column) mask of the column that each one determines.
    """
    group_count, column_count, _ = x.shape
    values = x
    if is_product:
        values = evaluate_on_array(compute_log_magnitude, x)
        is_usable, row_mask = _select_nonzero_cases(x, row_mask, is_usable)
    row_count = row_mask.sum(1)

    sorted_values = SortedValues(values, row_mask[:, None])
    median = sorted_values.get_quantile(0.5)
    unit = sorted_values.get_quantile(0.9) - sorted_values.get_quantile(0.1)
    is_usable = is_usable & (unit > 0)
    min_row_count = MIN_ROWS_PER_COLUMN * is_usable.sum(1) + MIN_EXTRA_ROW_COUNT
    is_usable &= (row_count >= min_row_count)[:, None]
    unit = np.where(is_usable, unit, 1.0)
    z = np.clip(
        (values - median[..., None]) / unit[..., None],
        -MAX_STANDARDIZED_VALUE,
        MAX_STANDARDIZED_VALUE,
    )
    z *= is_usable[..., None]

    mode_fraction, _ = sorted_values.compute_tie_statistics()
    ridge = np.where(mode_fraction > MAX_MODE_FRACTION, TIED_COLUMN_RIDGE, DEFAULT_RIDGE)
    no_shrinkage = np.zeros(group_count)
    support_mask = find_support_subset(z, row_mask, ridge, no_shrinkage)
    center = fit_covariance_ellipsoid(z, support_mask, ridge, no_shrinkage).center
    weights, target_columns, is_candidate = _find_linear_dependencies(z, support_mask, center)

    # Convert each equation from standardized units to the unit of its target column.
    groups = np.arange(group_count)[:, None]
    target_unit = unit[groups, target_columns]
    weights *= target_unit[..., None] / unit[:, None]
    weighted_sums = weights @ values
    constant = SortedValues(weighted_sums, row_mask[:, None]).get_quantile(0.5)
    absolute_residuals = np.abs(weighted_sums - constant[..., None])
    typical_residual = SortedValues(absolute_residuals, row_mask[:, None]).get_quantile(
        TYPICAL_RESIDUAL_QUANTILE
    )

    if is_product:
        magnitudes = 1 + np.abs(median)
    else:
        magnitudes = np.maximum(-sorted_values.get_quantile(0.01), sorted_values.get_quantile(0.99))
    rounding_noise = (np.abs(weights) @ (rounding_errors * magnitudes)[..., None])[..., 0]
    tolerance = TOLERANCE_FACTOR * np.maximum(typical_residual, rounding_noise)
    tolerance = np.maximum(tolerance, MIN_TOLERANCE_FRACTION * target_unit)
    is_violating = (absolute_residuals > tolerance[..., None]) & row_mask[:, None]

    is_accepted = is_candidate & (typical_residual < MAX_RESIDUAL_FRACTION * target_unit)
    is_accepted &= _has_few_violations(weighted_sums - constant[..., None], is_violating, row_count)
    is_accepted &= _has_enough_distinct_rows(weights, values, support_mask)
    is_accepted &= ~_has_explained_violations(x, row_mask, is_violating)
    is_determined = np.zeros((group_count, column_count), bool)
    is_determined[groups, target_columns] = is_accepted
    equations = Constraints(
        np.where(is_accepted[..., None], weights, 0),
        np.where(is_accepted, constant, 0),
        np.where(is_accepted, tolerance, 1),
        is_product,
    )
    return equations, is_determined


def _has_few_violations(residuals: Array, is_violating: Array, row_count: Array) -> Array:
    """Return whether each equation's violations are few enough to be errors. The first two arrays
    have shape (group, equation, row)."""
    violation_count = is_violating.sum(2)
    positive_count = (is_violating & (residuals > 0)).sum(2)
    minority_count = np.minimum(positive_count, violation_count - positive_count)
    # Rounding also moves a sum in both directions, but by only a few distinct amounts.
    sizes = coarsen_size(np.abs(residuals) * is_violating)
    distinct_count = SortedValues(sizes, is_violating).count_distinct()
    is_scattered = (minority_count >= MIN_DIRECTION_FRACTION * violation_count) & (
        distinct_count > np.sqrt(violation_count)
    )
    max_fraction = np.where(is_scattered, MAX_TWO_SIDED_VIOLATION_FRACTION, MAX_VIOLATION_FRACTION)
    return violation_count <= max_fraction * row_count[:, None] + 1


def _select_nonzero_cases(x: Array, row_mask: Array, is_usable: Array) -> tuple[Array, Array]:
    """Return masks of the usable columns that are mostly nonzero, and of the rows without a zero
    in them. If too few such rows remain, the group keeps all of `row_mask`."""
    nonzero_counts = ((x != 0) & row_mask[:, None]).sum(2)
    is_usable = is_usable & (nonzero_counts >= MIN_NONZERO_FRACTION * row_mask.sum(1)[:, None])
    has_no_zero = row_mask & ((x != 0) | ~is_usable[..., None]).all(1)
    has_enough_rows = has_no_zero.sum(1) > x.shape[1]
    return is_usable, np.where(has_enough_rows[:, None], has_no_zero, row_mask)


def _find_linear_dependencies(
    z: Array, support_mask: Array, center: Array
) -> tuple[Array, Array, Array]:
    """Find the columns of `z` that are linear functions of the others in the support subset.

    Returns:
        The weights as (group, equation, column), the index of each equation's dependent column as
        (group, equation), and a mask of that shape of the equations that exist.
    """
    centered = (z - center[..., None]) * support_mask[:, None]
    covariance = centered @ centered.swapaxes(1, 2) / support_mask.sum(1)[:, None, None]
    ones = np.ones(z.shape[:2])
    scatter = factorize_covariance(
        center, covariance, ones, NUMERIC_RESOLUTION * ones, MAX_RESIDUAL_FRACTION**2
    )

    is_dependent = scatter.is_varying & ~scatter.is_free
    target_columns = np.argsort(~is_dependent, kind="stable")[:, :MAX_EQUATION_COUNT]
    groups = np.arange(len(z))[:, None]
    weights = scatter.weights[groups, target_columns]
    # Rounding gives unrelated columns small weights, which an extreme value would amplify.
    residual_deviation = scatter.residual_std[groups, target_columns][..., None]
    is_significant = np.abs(weights) * scatter.column_std[:, None] > residual_deviation
    weights = np.where(is_significant, weights, 0)
    return weights, target_columns, is_dependent[groups, target_columns]


def _has_enough_distinct_rows(weights: Array, values: Array, support_mask: Array) -> Array:
    """Return whether each equation is supported by several distinct rows per term. A few distinct
    rows lie on some hyperplane, however often they are repeated."""
    # With irrational multipliers, rows that differ in a term get different fingerprints.
    fingerprints = (weights * np.sqrt(np.arange(2, weights.shape[2] + 2))) @ values
    sorted_fingerprints = np.sort(np.where(support_mask[:, None], fingerprints, np.nan))
    distinct_count = (np.diff(sorted_fingerprints) > 0).sum(2)
    term_count = (weights != 0).sum(2)
    return distinct_count >= 3 * term_count + 3


def _has_explained_violations(x: Array, row_mask: Array, is_violating: Array) -> Array:
    """Return whether each equation's violations mostly coincide with the rows in which some column
    differs from its median, such as the rows with a discount."""
    medians = SortedValues(x, row_mask[:, None]).get_quantile(0.5)
    is_off_median = (x != medians[..., None]) & row_mask[:, None]
    overlap_counts = is_violating.astype(float) @ is_off_median.swapaxes(1, 2)
    is_explained = overlap_counts >= MIN_EXPLAINED_VIOLATION_COUNT
    is_explained &= overlap_counts > 0.5 * is_off_median.sum(2)[:, None]
    is_explained &= overlap_counts > 0.5 * is_violating.sum(2)[..., None]
    return is_explained.any(2)
