"""The compiled interpreter matches numpy, and is loaded only for large queries."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_max_ulp
from pandas.testing import assert_frame_equal

from duckoutlier import arrow
from duckoutlier.engines.compiled import library
from duckoutlier.engines.compiled.lowering import lower_expressions
from duckoutlier.engines.compiled.opcodes import BLOCK_ROWS
from duckoutlier.explanations.formatting import ExplainedRows, ReasonFormatter
from duckoutlier.expressions import nodes as operations
from duckoutlier.expressions.evaluator import evaluate_expression
from duckoutlier.expressions.nodes import Expression, Row, define_routine, stack, where, where_rare
from duckoutlier.expressions.parameters import ParameterLayout
from tests.expressions.test_operations import OPERATION_CASES, OPERATION_INPUTS
from tests.helpers import (
    FACTOR_OPTIONS,
    call_function,
    create_edge_case_orders,
    create_housing_table,
    make_factor_frame,
)
from tests.interpreter import use_interpreter

# One worker compiles the interpreter, if the cache lacks it.
pytestmark = pytest.mark.xdist_group("compiled")

SPECIAL_VALUES = [0.0, -0.0, 1.0, -1.0, 5e-324, 1e-310, 1.7e308, np.inf, -np.inf, np.nan]


def run_interpreter(expression, x):
    """Evaluate `expression` with the interpreter. `x` and the result are (group, column, row)."""
    group_count, column_count, row_count = x.shape
    parameters = ParameterLayout([expression])
    outputs = library.load_library(may_compile=True).run_bytecode(
        lower_expressions([expression], parameters, column_count),
        x.swapaxes(1, 2).reshape(-1, column_count),
        parameters.pack(group_count),
        row_count * np.arange(1, group_count + 1),
    )
    return outputs.reshape(group_count, row_count, -1).swapaxes(1, 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATION_CASES)
def test_operation_matches_numpy(name):
    build_expression, compute_expected = OPERATION_CASES[name]
    expected = [
        compute_expected(OPERATION_INPUTS[group], group) for group in range(len(OPERATION_INPUTS))
    ]
    assert_allclose(
        run_interpreter(build_expression(Row(2).values, slice(None)), OPERATION_INPUTS), expected
    )


@pytest.mark.parametrize("name", ["log", "exp"])
def test_elementary_function_is_accurate_over_its_range(name):
    rng = np.random.default_rng(0)
    near_one = 1 + rng.normal(size=50_000) * 10.0 ** rng.uniform(-15, 0, 50_000)
    wide_range = 10.0 ** rng.uniform(-323, 308, 50_000)
    x = np.concatenate([SPECIAL_VALUES, near_one, wide_range, rng.uniform(-760, 760, 50_000)])

    result = run_interpreter(getattr(operations, name)(Row(1).values), x[None, None])[0, 0]

    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x)
    is_finite = np.isfinite(expected)
    assert np.array_equal(result[~is_finite], expected[~is_finite], equal_nan=True)
    assert_array_max_ulp(result[is_finite], expected[is_finite], 2)


def test_special_values_pass_through_operations_as_in_numpy():
    x = np.array(np.meshgrid(SPECIAL_VALUES, SPECIAL_VALUES)).reshape(1, 2, -1)
    row = Row(2)
    a, b = row.values[0], row.values[1]
    conditions = stack(a > b, a >= b, a.equals(b), a.between(b, 1.0), row.is_present)
    expression = stack(
        *(function(a, b) for function in (operations.maximum, operations.minimum)),
        *(operations.sign(a), operations.floor(a), operations.sqrt(a), a / b, 1.0 - a),
        *(operations.clip(a, b, 1.0), operations.overflow_as_infinity(a), row.values.max()),
        where(conditions, 1.0, 0.0),
    )
    with np.errstate(all="ignore"):
        assert np.array_equal(
            run_interpreter(expression, x), evaluate_expression(expression, x), equal_nan=True
        )


def create_random_expression(rng, x: Expression, group_count, step_count):
    """Return a graph with shared nodes, nested branches, and parameters as either operand."""
    vectors = [x]
    for _ in range(step_count):
        a, b, c = (vectors[int(i)] for i in rng.integers(max(len(vectors) - 6, 0), len(vectors), 3))
        parameter = rng.normal(size=(group_count, x.width))
        matrix = rng.normal(size=(group_count, x.width, x.width)).round()
        choices = [
            parameter - a * 0.5,
            operations.clip(a * b, -2.0, abs(c)),
            where(a > parameter, b, 0.25),
            where(parameter > 0, a, b),
            where_rare(a[0] > 0.9, operations.sqrt(abs(b + c)), a),
            where(parameter[:, 0] > 0, b * 0.9, parameter),
            where((a < 0.1).any() & ~(b > 1.1).all(), c - b, a),
            stack(a.dot(parameter), b[1:-1], 1.0),
            a.apply_matrix(matrix) * 0.3 + c.min(),
        ]
        vectors.append(choices[rng.integers(len(choices))])
    return vectors[-1] + vectors[-3]


@pytest.mark.parametrize("seed", range(40))
def test_random_expression_matches_numpy(seed):
    rng = np.random.default_rng(seed)
    x, row = rng.normal(size=(2, 4, 2 * BLOCK_ROWS + 3)), Row(4).values
    call_routine = define_routine(
        lambda values: [create_random_expression(rng, values + row, 2, 8), values.sum()], row
    )
    first, _ = call_routine(create_random_expression(rng, row, 2, 20))
    second, total = call_routine(first)
    expression = where_rare(total > 0.0, call_routine(second)[0], first)

    assert_allclose(
        run_interpreter(expression, x), evaluate_expression(expression, x), rtol=1e-9, atol=1e-9
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("create_table", "function", "options"),
    [
        (create_housing_table, "outliers", {}),
        (create_housing_table, "outlier_repair", {"group_by": "late", "fill": "expected"}),
        *(
            (create_edge_case_orders, function, {"group_by": "key"})
            for function in ("outliers", "outlier_cells", "mlrsb", "boxplot", "mcd")
        ),
        *(
            (
                lambda con: con.from_df(make_factor_frame()).create("t"),
                name,
                FACTOR_OPTIONS | {"group_by": "g"},
            )
            for name in ("dfbetas", "mm_residuals")
        ),
    ],
)
def test_query_matches_the_numpy_evaluator(con, monkeypatch, create_table, function, options):
    create_table(con)
    expected = call_function(con, function, **options)
    with use_interpreter(monkeypatch) as run_counts:
        assert_frame_equal(call_function(con, function, **options), expected, rtol=1e-9)
    assert run_counts


QUERY_SCRIPT = """
import sys, duckoutlier
con = duckoutlier.connect()
con.execute("SET enable_progress_bar = false")
con.execute(f"CREATE TABLE t AS SELECT {'random(), ' * 6} FROM range({sys.argv[1]})")
con.execute("FROM outliers('t')").fetchall()
print(*sorted({"llvmlite", "numba"} & set(sys.modules)))
"""


def list_imported_compilers(row_count, cache_directory):
    command = [sys.executable, "-c", QUERY_SCRIPT, str(row_count)]
    environment = os.environ | {"DUCKOUTLIER_CACHE_DIR": str(cache_directory)}
    return subprocess.check_output(command, env=environment, text=True).split()


@pytest.mark.slow
@pytest.mark.newest_only
def test_compiler_is_imported_only_for_large_queries(tmp_path):
    library.load_library(may_compile=True)
    populated_directory = library._get_cache_path().parent

    assert list_imported_compilers(2000, populated_directory) == []
    assert list_imported_compilers(300_000, populated_directory) == ["llvmlite"]
    assert "numba" not in list_imported_compilers(30_000, tmp_path)


def test_corrupt_cache_file_is_ignored(tmp_path, monkeypatch):
    library.load_library(may_compile=True)
    content, path = library._get_cache_path().read_bytes(), tmp_path / "interpreter.bin"
    monkeypatch.setattr(library, "_get_cache_path", lambda: path)

    for corrupt_content in (b"", content[:-100], content[:-1] + b"?"):
        path.write_bytes(corrupt_content)
        assert library._read_cache() is None


@pytest.mark.slow
@pytest.mark.newest_only
def test_large_query_runs_without_a_writable_cache(tmp_path):
    (tmp_path / "file").touch()
    assert "numba" in list_imported_compilers(1_000_000, tmp_path / "file" / "cache")


@pytest.mark.slow
def test_compiled_reasons_equal_those_of_python_for_any_number():
    rng, count = np.random.default_rng(0), 20_000
    halfway = (rng.integers(10**5, 10**6, count) + 0.5) * 10.0 ** rng.integers(-9, 9, count)
    near_powers = 10.0 ** rng.integers(-20, 20, count) * (1 + rng.integers(-9, 9, count) * 1e-16)
    any_bits = rng.integers(0, 2**63, count).view(np.float64)
    observed = np.concatenate(
        [halfway, near_powers, any_bits, SPECIAL_VALUES * 50, [99, 9999, -1] * 50]
    )
    observed = np.where(np.isnan(observed), 0, observed) * rng.choice([-1, 1], len(observed))
    factors = [1 + 1e-13, 1 + 1e-7, 0.7, -1.1, 0.0, 0.1, 1e3, 1e-6, np.nan]
    with np.errstate(all="ignore"):
        expected = observed * rng.choice(factors, len(observed))
    x, ones = np.column_stack([observed, rng.permutation(observed)]), np.ones(len(observed))
    predictor_indices = rng.choice([-2.0, -1.0, 1.0], len(observed))
    attributions = np.column_stack([ones, -ones, expected, ones, predictor_indices, -ones])
    rows = ExplainedRows(x, [], [attributions, np.zeros((len(x), 5))])
    formatter = ReasonFormatter(
        ["größe", "b"], ["number", "number"], flags_cells=True, allows_missing=True
    )

    compiled = formatter.format_reasons(
        rows._replace(run_kernel=library.load_library(True).call_function)
    )

    expected_reasons = arrow.from_utf8(*formatter.format_reasons(rows)).to_pylist()
    assert arrow.from_utf8(*compiled).to_pylist() == expected_reasons
