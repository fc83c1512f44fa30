"""Run every function on generated tables and options, from several threads.

    python -m tests.soak [CASE_COUNT] [FIRST_SEED]

Each case must give a consistent result, which equals the reference implementation's where that is
well defined, or raise one of the package's own errors. Its seed alone reproduces a failing case.
"""

import gc
import resource
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import pyarrow as pa
from numpy.testing import assert_allclose

import duckoutlier
from duckoutlier.core.method import Method
from duckoutlier.engines.sql.quoting import quote_identifier
from duckoutlier.methods import METHODS
from tests.helpers import (
    compute_reference_boxplot,
    compute_reference_mlrsb,
    compute_squared_distances,
)

COLUMN_NAMES = ["a", "B c", 'q"x', "it's", "größe", "select", "c0", "{0}", "x.y", "%s", "gid", "_"]
COLUMN_TYPES = ["DOUBLE"] * 5 + ["FLOAT", "BIGINT", "DECIMAL(38, 4)", "HUGEINT"]
EXPECTED_ERRORS = ("too few rows", "too few inliers", "too large")


def make_column(rng, row_count, previous_columns):
    """Return a random column that is skewed, tied, extreme or derived from `previous_columns`."""
    generators = [
        lambda: rng.lognormal(0, 2, row_count),
        lambda: rng.standard_cauchy(row_count),
        lambda: rng.poisson(rng.choice([0.05, 1, 9]), row_count),
        lambda: np.round(rng.normal(size=row_count), 1),
        lambda: np.full(row_count, rng.choice([0, 0.1, -7e8])),
        lambda: rng.normal(size=row_count) * (rng.random(row_count) < 0.1),
        lambda: np.sort(rng.normal(size=row_count)) + 20 * (np.arange(row_count) > row_count / 2),
        lambda: rng.normal(size=row_count) * 10.0 ** rng.integers(-150, 150),
        lambda: rng.normal(size=row_count) + 10.0 ** rng.integers(3, 14),
        lambda: np.where(
            rng.random(row_count) < 0.03,
            rng.choice([1e30, -1e300, 1.7e308]),
            rng.normal(size=row_count),
        ),
        lambda: sum(previous_columns[-2:], np.zeros(row_count)),
        lambda: np.prod([np.ones(row_count), *previous_columns[-2:]], axis=0),
    ]
    return generators[rng.integers(len(generators))]() * 1.0


def make_table(con, rng):
    """Create the temporary table t.

    Returns:
        The names of its numeric columns, their values with shape (row_count, column_count), and
        whether all of them are normally distributed.
    """
    row_count = rng.choice([0, 1, 3, 8, 13, 30, 70, 200, 1100])
    column_count = rng.choice([1, 2, 3, 3, 5, 12])
    is_well_conditioned = rng.random() < 0.3
    columns = []
    with np.errstate(all="ignore"):
        for _ in range(column_count):
            if is_well_conditioned:
                columns.append(rng.normal(size=row_count) * rng.lognormal())
            else:
                columns.append(make_column(rng, row_count, columns))
    if rng.random() < 0.4:
        for column in columns:
            column[rng.random(row_count) < 0.03] = rng.choice([np.nan, np.inf, -np.inf])
    keys = pa.array(
        rng.choice(np.array(["a", "", None], object), row_count, p=[0.7, 0.1, 0.2]), pa.string()
    )
    con.register(
        "incoming", pa.table({f"x{j}": values for j, values in enumerate(columns)} | {"k": keys})
    )
    names = list(rng.permutation(COLUMN_NAMES)[:column_count])
    casts = []
    for j, name in enumerate(names):
        column_type = "DOUBLE" if is_well_conditioned else rng.choice(COLUMN_TYPES)
        casts.append(f"TRY_CAST(x{j} AS {column_type}) AS {quote_identifier(name)}")
    con.execute(f"CREATE TEMP TABLE t AS SELECT {', '.join(casts)}, k FROM incoming")
    return names, np.array(columns).T, is_well_conditioned


def make_options(rng, method: Method, names):
    """Return random valid options for `method` on the columns `names`."""
    choices = {
        "group_by": ["k"],
        "whisker": [0, 0.5, 3],
        "alpha": [1e-9, 0.5],
        "fdr": [1e-6, 0.4],
        "support_fraction": [0.6, 0.9, 1],
        "seed": [1, 2**40],
        "raw": [True],
        "cutoff": [0, 2],
    }
    option_names = ["group_by", *(option.name for option in method.options)]
    options = {
        name: choices[name][rng.integers(len(choices[name]))]
        for name in option_names
        if name in choices and rng.random() < 0.3
    }
    if "starts" in option_names:
        options["starts"] = int(rng.choice([1, 2, 30]))
    if method.response == "required":
        options["response"] = str(names[-1])
    return options


def compute_reference_scores(name, x, options):
    """Return the scores of the method `name`, or None if it has no reference implementation."""
    if name in ("mahalanobis", "leverage"):
        squares = compute_squared_distances(x)
        return np.sqrt(squares) if name == "mahalanobis" else 1 / len(x) + squares / (len(x) - 1)
    if name == "standardized_residuals":
        design = np.column_stack([np.ones(len(x)), x[:, :-1]])
        hat = design @ np.linalg.pinv(design)
        residuals = x[:, -1] - hat @ x[:, -1]
        variance = residuals @ residuals / (len(x) - x.shape[1])
        return np.abs(residuals) / np.sqrt(variance * (1 - hat.diagonal()))
    if name == "mlrsb" and options.get("whisker", 1.5) >= 1.5:
        return compute_reference_mlrsb(x, options.get("whisker", 1.5))[0]
    return compute_reference_boxplot(x) if name == "boxplot" else None


def check_case(con, seed):
    """Run the case that `seed` generates, and raise if its result is inconsistent."""
    rng = np.random.default_rng(seed)
    names, x, is_well_conditioned = make_table(con, rng)
    method: Method = list(METHODS.values())[rng.integers(len(METHODS))]
    if method.response == "required" and len(names) == 1:
        method = METHODS["outliers"]
    options = make_options(rng, method, names)
    named_arguments = "".join(f', "{name}" := ${name}' for name in options)
    try:
        result = con.execute(f"FROM {method.name}('t'{named_arguments})", options).df()
    except duckdb.InvalidInputException as error:
        assert any(message in str(error) for message in EXPECTED_ERRORS), error
        assert "Python" not in str(error), error
        return
    assert len(result) == len(x)
    if method.name == "influence":
        return
    scored = result.dropna(subset="is_outlier")
    assert not scored[["outlier_score", "outlier_cutoff"]].isna().any(axis=None)
    assert (scored.is_outlier == (scored.outlier_score > scored.outlier_cutoff)).all()
    assert (result.outlier_reason.notna() == result.is_outlier.fillna(True)).all()
    assert not result.outlier_reason.fillna("").str.contains("about -?nan").any()

    is_complete = np.isfinite(x).all(1)
    if is_well_conditioned and "group_by" not in options and is_complete.sum() > 3 * x.shape[1] + 9:
        expected = compute_reference_scores(method.name, x[is_complete], options)
        if expected is not None:
            assert_allclose(result.outlier_score[is_complete], expected, rtol=1e-6, atol=1e-9)
    if not method.unstorable_reason and len(x) and rng.random() < 0.3:
        fit_call = f"outlier_fit('t', method := '{method.name}'{named_arguments})"
        con.execute(f"CREATE TEMP TABLE m AS FROM {fit_call}", options)
        applied = con.execute("FROM outlier_apply('t', 'm')").df()
        assert applied.is_outlier.astype("boolean").equals(result.is_outlier.astype("boolean"))


def collect_failures(seeds, thread_count=8):
    """Run one case for each of `seeds`, and return a message for each case that fails."""
    database = duckdb.connect()

    def run_case(seed):
        try:
            with duckoutlier.register(database.cursor()) as cursor:
                check_case(cursor, seed)
        except Exception:
            return f"seed {seed}: {traceback.format_exc(limit=-1)[:700]}"

    with ThreadPoolExecutor(thread_count) as pool:
        return list(filter(None, pool.map(run_case, seeds)))


def main(case_count=10_000, first_seed=0):
    failure_messages = []
    for seed_batch in np.array_split(np.arange(first_seed, first_seed + case_count), 5):
        failure_messages += collect_failures(seed_batch.tolist())
        peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        gc.collect()
        memory = f"peak memory {peak_megabytes} MB, {sys.getallocatedblocks():,} Python objects"
        print(f"up to seed {seed_batch[-1]}: {len(failure_messages)} failed, {memory}", flush=True)
    print(*failure_messages, sep="\n")
    return bool(failure_messages)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
