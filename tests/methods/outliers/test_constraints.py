"""Sum and product constraints: their evaluation, and their discovery in data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from duckoutlier.methods.outliers.constraint_search import fit_constraints
from duckoutlier.methods.outliers.constraints import Constraints, zero_constrained_scores
from tests.methods.outliers.helpers import (
    evaluate_with_mask,
    get_indices,
    make_row_mask,
    stack_columns,
)

ROW_COUNT = 1000


def make_constraint(is_product) -> Constraints:
    """Return x0 + x1 = x2, or x0 * x1 = x2, with tolerance 0.01. Column 3 is not involved."""
    return Constraints(
        np.array([[[1.0, 1, -1, 0]]]), np.zeros((1, 1)), np.full((1, 1), 0.01), is_product
    )


def evaluate_row(build_expression, row):
    return evaluate_with_mask(build_expression, np.array(row, float)[None, :, None])[0, :, 0]


def find_constraints(*columns) -> tuple[tuple[Constraints, ...], int, list[int]]:
    """Return the constraints, the number of free columns, and the indices of violating rows."""
    x = stack_columns(*columns)
    is_usable, rounding = np.ones(x.shape[:2], bool), np.full(len(columns), np.finfo(float).eps)
    constraints, is_free, is_violating = fit_constraints(
        x, is_usable, make_row_mask(x), rounding, np.array([True])
    )
    return constraints, is_free.sum(), get_indices(is_violating)


def get_normalized_weights(constraint):
    """Return the weights of the only equation, scaled so that column 0 has weight 1."""
    (weights,) = (weights for weights in constraint.weights[0] if weights.any())
    return weights / weights[0]


@pytest.mark.parametrize(
    ("is_product", "row", "expected"),
    [
        pytest.param(False, [2, 3, 5, 99], 0, id="sum holds"),
        pytest.param(False, [2, 3, 5.5, 99], 0.5 / 0.01, id="sum is violated"),
        pytest.param(False, [2, np.nan, 9, 99], 0, id="term is missing"),
        pytest.param(False, [2, 3, 4, np.nan], 1 / 0.01, id="other column is missing"),
        pytest.param(True, [2, 3, 6, 99], 0, id="product holds"),
        pytest.param(True, [2, 3, 60, 99], np.log(10) / 0.01, id="product is violated"),
        pytest.param(True, [0, 3, 0, 99], 0, id="zero on both sides"),
    ],
)
def test_a_violation_is_measured_in_tolerances(is_product, row, expected):
    assert_allclose(
        evaluate_row(make_constraint(is_product).compute_violation, row), expected, atol=1e-9
    )


@pytest.mark.parametrize(
    ("is_product", "expected"), [(False, [21, 22, 5, 99]), (True, [8, 12, 6, 99])]
)
def test_imputation_solves_the_equation_for_each_term(is_product, expected):
    constraint, row = make_constraint(is_product), [2, 3, 24, 99]
    is_involved = evaluate_row(lambda *cells: constraint.impute_violated(*cells)[0], row)
    assert get_indices(is_involved) == [0, 1, 2]
    assert_allclose(
        evaluate_row(lambda *cells: constraint.impute_violated(*cells)[1], row), expected
    )


@pytest.mark.parametrize(("row", "expected"), [([-1, 3, 5, 0], True), ([-1, -1, 5, 0], False)])
def test_an_equation_is_solved_only_for_a_single_suspect_cell(row, expected):
    def is_solved(values, not_null):
        return make_constraint(False).solve_for_suspects(values, not_null, values < 0.0)[0]

    assert evaluate_row(is_solved, row)[0] == expected


@pytest.mark.parametrize(
    ("row", "expected"), [([5, 6, 7, 8], [0, 0, 0, 8]), ([5, np.nan, 7, 8], [5, 0, 7, 8])]
)
def test_a_complete_equation_replaces_the_conditional_scores_of_its_terms(row, expected):
    scores = evaluate_row(
        lambda *cells: zero_constrained_scores((make_constraint(False),), *cells), row
    )
    assert scores.tolist() == expected


def test_a_sum_and_its_violations_are_found(rng):
    net, shipping, unrelated = rng.uniform(10, 100, (3, ROW_COUNT))
    total = net + shipping + 5
    total[[3, 500]] += [0.5, -20]
    (constraint,), free_count, violations = find_constraints(net, shipping, total, unrelated)
    assert not constraint.is_product
    assert_allclose(get_normalized_weights(constraint), [1, 1, -1, 0], atol=1e-6)
    assert (free_count, violations) == (3, [3, 500])


def test_a_product_is_found_despite_rounding_to_cents(rng):
    quantity, price = rng.uniform(1, 20, ROW_COUNT), rng.lognormal(3, 0.5, ROW_COUNT)
    total = np.round(quantity * price, 2)
    total[7] *= 1.1
    (constraint,), free_count, violations = find_constraints(quantity, price, total)
    assert constraint.is_product
    assert_allclose(get_normalized_weights(constraint), [1, 1, -1], atol=1e-3)
    assert (free_count, violations) == (2, [7])


def test_a_noisy_relation_is_not_a_constraint(rng):
    first, second = rng.uniform(10, 100, (2, ROW_COUNT))
    total = first + second + rng.normal(size=ROW_COUNT)
    assert find_constraints(first, second, total) == ((), 3, [])


def test_an_equation_that_a_tenth_of_the_rows_violate_is_not_a_constraint(rng):
    first, second = rng.uniform(10, 100, (2, ROW_COUNT))
    total = first + second
    total[:100] += rng.uniform(5, 20, 100)
    assert find_constraints(first, second, total) == ((), 3, [])


def test_violations_that_another_column_explains_reject_the_constraint(rng):
    first, second = rng.uniform(10, 100, (2, ROW_COUNT))
    has_discount = np.arange(ROW_COUNT) < 20
    total = (first + second) * np.where(has_discount, 0.9, 1)
    assert find_constraints(first, second, total)[2] == get_indices(has_discount)
    assert find_constraints(first, second, total, has_discount * 1.0) == ((), 4, [])


def test_repeats_of_a_few_distinct_rows_give_no_constraint(rng):
    # Any three points in three dimensions lie on a plane.
    assert find_constraints(*np.tile(rng.uniform(1, 9, (3, 3)), 100)) == ((), 3, [])
