"""Synthetic tables that resemble warehouse data.

A scenario is a function of a random generator and a row count. It returns the values, with shape
(columns, rows), and the mask of the outliers.
"""

import numpy as np

from benchmarks import harness


def label_as_clean(x):
    return x, np.zeros(x.shape[1], bool)


def draw_outlier_mask(rng, row_count, outlier_fraction=0.01):
    return rng.permutation(row_count) < max(1, round(outlier_fraction * row_count))


def make_correlated_columns(rng, row_count, column_count=5, correlation=0.6):
    independent_part = np.sqrt(1 - correlation) * rng.normal(size=(column_count, row_count))
    return independent_part + np.sqrt(correlation) * rng.normal(size=row_count)


def make_orders(rng, row_count):
    """Return quantity, price, total rounded to cents, a 0/1 column, rating and sparse refund."""
    quantity = 1.0 + rng.poisson(2, row_count)
    price = np.round(rng.lognormal(3, 0.6, row_count), 2)
    rating = rng.choice([1, 2, 3, 4, 5], row_count, p=[0.04, 0.06, 0.15, 0.3, 0.45])
    refund = np.where(rng.random(row_count) < 0.08, np.round(rng.gamma(2, 6, row_count), 2), 0)
    return np.array(
        [
            quantity,
            price,
            np.round(quantity * price, 2),
            rng.random(row_count) < 0.1,
            rating,
            refund,
        ]
    )


def make_unit_errors(rng, row_count):
    """Return orders whose outliers have quantity, price or total multiplied by 100."""
    x = make_orders(rng, row_count)
    is_outlier = draw_outlier_mask(rng, row_count)
    x[rng.integers(3, size=is_outlier.sum()), is_outlier] *= 100
    return x, is_outlier


def make_consistent_unit_errors(rng, row_count):
    """Return orders whose outliers have both price and total multiplied by 100."""
    x = make_orders(rng, row_count)
    is_outlier = draw_outlier_mask(rng, row_count)
    x[1:3, is_outlier] *= 100
    return x, is_outlier


def make_discounted_orders(rng, row_count):
    x = make_orders(rng, row_count)
    x[5] = np.where(rng.random(row_count) < 0.1, rng.choice([0.05, 0.1, 0.25], row_count), 0)
    x[2] = np.round(x[2] * (1 - x[5]), 2)
    return label_as_clean(x)


def make_broken_correlations(rng, row_count):
    """Return correlated columns whose outliers have ordinary magnitudes but alternating signs."""
    x = make_correlated_columns(rng, row_count, 6, 0.9)
    is_outlier = draw_outlier_mask(rng, row_count, 0.02)
    signs = np.resize([1, -1], (is_outlier.sum(), 6)).T
    x[:, is_outlier] = signs * rng.uniform(0.9, 1.6, signs.shape)
    return x, is_outlier


def make_broken_sums(rng, row_count):
    net, shipping = np.round(rng.lognormal([[4], [1.5]], 0.8, (2, row_count)), 2)
    x = np.array([net, shipping, net + shipping])
    is_outlier = draw_outlier_mask(rng, row_count)
    x[2, is_outlier] += 1
    return x, is_outlier


def make_clusters(rng, row_count, cluster_weights):
    centers = 10 * np.eye(len(cluster_weights), 5) + 4 * rng.normal(size=(len(cluster_weights), 5))
    labels = rng.choice(len(cluster_weights), row_count, p=cluster_weights)
    return centers[labels].T + rng.normal(size=(5, row_count))


def make_outliers_between_clusters(rng, row_count):
    centers = np.array([[0, 0, 0, 0], [14, 14, 0, 0], [0, 14, 14, 14]])
    x = centers[rng.integers(3, size=row_count)].T + rng.normal(size=(4, row_count))
    is_outlier = draw_outlier_mask(rng, row_count)
    x[:, is_outlier] = centers.mean(0)[:, None] + rng.normal(size=(4, is_outlier.sum()))
    return x, is_outlier


def make_almost_square_table(rng, row_count, outlier_fraction):
    """Return 60 rows of 50 columns. `row_count` is ignored."""
    x = make_correlated_columns(rng, 60, 50, 0.3)
    is_outlier = np.arange(60) < 60 * outlier_fraction
    x[:, is_outlier] += 2.5 * rng.normal(size=(50, is_outlier.sum()))
    return x, is_outlier


def make_skewed_linear_columns(rng, row_count):
    size = rng.lognormal(0, 0.8, row_count)
    return label_as_clean(
        np.array(
            [size, 3 * size + rng.normal(0, 0.3, row_count), size + rng.gamma(2, 1, row_count)]
        )
    )


def make_mild_outliers(rng, row_count):
    """Return normal columns with 2% of the rows 5 to 9 standard deviations from the mean."""
    x = rng.normal(size=(4, row_count))
    is_outlier = draw_outlier_mask(rng, row_count, 0.02)
    x[:, is_outlier] *= rng.uniform(5, 9, is_outlier.sum()) / np.linalg.norm(
        x[:, is_outlier], axis=0
    )
    return x, is_outlier


def make_unit_errors_with_linear_columns(rng, row_count):
    x = np.vstack([make_skewed_linear_columns(rng, row_count)[0], rng.lognormal(3, 0.5, row_count)])
    is_outlier = draw_outlier_mask(rng, row_count)
    x[3, is_outlier] *= 100
    return x, is_outlier


def make_lognormal_unit_errors(rng, row_count):
    """Return five correlated log-normal columns. An outlier has one cell scaled by 100 or 0.01."""
    x = np.exp(0.5 * make_correlated_columns(rng, row_count) + 3)
    is_outlier = draw_outlier_mask(rng, row_count)
    x[rng.integers(5, size=is_outlier.sum()), is_outlier] *= rng.choice(
        [0.01, 100], is_outlier.sum()
    )
    return x, is_outlier


CLEAN_SCENARIOS = {
    "log-normal": lambda rng, row_count: label_as_clean(
        np.exp(make_correlated_columns(rng, row_count))
    ),
    "log-normal, independent": lambda rng, row_count: label_as_clean(
        rng.lognormal(0, 0.5, (8, row_count))
    ),
    "gamma(2)": lambda rng, row_count: label_as_clean(rng.gamma(2, 3, (5, row_count))),
    "gamma(0.5)": lambda rng, row_count: label_as_clean(rng.gamma(0.5, 3, (5, row_count))),
    "Student's t(4)": lambda rng, row_count: label_as_clean(rng.standard_t(4, (5, row_count))),
    "counts": lambda rng, row_count: label_as_clean(
        rng.poisson([[0.05], [0.5], [1], [4], [30]], (5, row_count)) * 1.0
    ),
    "orders": lambda rng, row_count: label_as_clean(make_orders(rng, row_count)),
    "orders with discounts": make_discounted_orders,
    "straight lines among skewed columns": make_skewed_linear_columns,
    "four clusters": lambda rng, row_count: label_as_clean(
        make_clusters(rng, row_count, [0.4, 0.3, 0.2, 0.1])
    ),
    "60 rows x 50 columns": lambda rng, row_count: make_almost_square_table(rng, row_count, 0),
}
OUTLIER_SCENARIOS = {
    "orders, one cell x100": make_unit_errors,
    "orders, price and total x100": make_consistent_unit_errors,
    "x100 beside straight lines": make_unit_errors_with_linear_columns,
    "log-normal, one cell x100 or /100": make_lognormal_unit_errors,
    "broken correlations": make_broken_correlations,
    "5 to 9 sigma out": make_mild_outliers,
    "broken sums": make_broken_sums,
    "between three clusters": make_outliers_between_clusters,
    "60 rows x 50 columns": lambda rng, row_count: make_almost_square_table(rng, row_count, 0.05),
}

# Each entry has a function that returns clean values, the indices of the columns that may be
# corrupted, and the function that corrupts a cell.
ATTRIBUTION_SCENARIOS = {
    "orders, x100": (make_orders, [0, 1, 2, 4], lambda cell: cell * 100),
    "orders, x10": (make_orders, [0, 1, 2], lambda cell: cell * 10),
    "orders, /100": (make_orders, [1, 2], lambda cell: cell / 100),
    "correlated, +3 sigma": (
        lambda rng, row_count: make_correlated_columns(rng, row_count, 6, 0.9),
        range(6),
        lambda cell: cell + 3,
    ),
    "log-normal, x100": (
        lambda rng, row_count: np.exp(make_correlated_columns(rng, row_count) / 2),
        range(5),
        lambda cell: cell * 100,
    ),
    "clusters, +40": (
        lambda rng, row_count: make_clusters(rng, row_count, [0.5, 0.3, 0.2]),
        range(5),
        lambda cell: cell + 40,
    ),
}


def measure_attribution_accuracy(con, name, row_count):
    """Return the fraction of flagged, corrupted rows whose reason names that column first."""
    make_table, columns, corrupt_cell = ATTRIBUTION_SCENARIOS[name]
    rng = np.random.default_rng(row_count)
    x = make_table(rng, row_count)
    rows = np.arange(row_count // 50)
    corrupted_columns = rng.choice(columns, len(rows))
    x[corrupted_columns, rows] = corrupt_cell(x[corrupted_columns, rows])
    harness.store_columns(con, "t", x)
    reasons = con.sql(f"SELECT outlier_reason FROM outliers('t') LIMIT {len(rows)}").fetchall()
    is_correct = [
        reason.startswith(f"x{j} ")
        for (reason,), j in zip(reasons, corrupted_columns, strict=True)
        if reason
    ]
    return np.mean(is_correct)
