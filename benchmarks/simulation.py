"""Create the papers' simulated tables, and evaluate detectors on them.

Each table is stored as `t`, with the feature columns x0, x1, ..., the true label `planted` and the
key `repetition`. Each repetition is a group of `row_count` rows, so one query runs them all.
"""

import numpy as np

from benchmarks import harness


def store_mixture(
    con, repetition_count, row_count, column_count, outlier_fraction=0.0, shift=0.0, variance=1.0
):
    """Store the design of Thanwisset and Srisodaphol (2023).

    The inliers are drawn from N(0, I), and the outliers from N(`shift`, `variance` I).
    """
    rng = np.random.default_rng([0, row_count, column_count])
    x = rng.normal(size=(column_count, repetition_count * row_count))
    repetitions, row_indices = np.divmod(np.arange(x.shape[1]), row_count)
    is_planted = row_indices < round(outlier_fraction * row_count)
    x[:, is_planted] = shift + np.sqrt(variance) * x[:, is_planted]
    harness.store_columns(con, "t", x, planted=is_planted, repetition=repetitions)


def store_regression(con, repetition_count, row_count, outlier_fraction):
    """Store a table whose x0 is the sum of five normal predictors and noise.

    In an outlier, x0 is shifted up or down by six standard deviations of the noise.
    """
    rng = np.random.default_rng(row_count)
    x = rng.normal(size=(6, repetition_count * row_count))
    repetitions, row_indices = np.divmod(np.arange(x.shape[1]), row_count)
    is_planted = row_indices < round(outlier_fraction * row_count)
    x[0] = x.sum(0) + 6 * is_planted * rng.choice([-1, 1], x.shape[1])
    harness.store_columns(con, "t", x, planted=is_planted, repetition=repetitions)


def store_scenario(con, repetition_count, row_count, make_table):
    """Store tables drawn by `make_table`, which is a scenario of `benchmarks.scenarios`."""
    rng = np.random.default_rng([0, row_count])
    tables, masks = zip(*(make_table(rng, row_count) for _ in range(repetition_count)), strict=True)
    repetitions = np.repeat(np.arange(repetition_count), len(masks[0]))
    harness.store_columns(
        con, "t", np.hstack(tables), planted=np.hstack(masks), repetition=repetitions
    )


def compute_metrics(con, function, options_sql=""):
    """Return accuracy, precision, recall, F1 and the flagged fraction, pooled over repetitions.

    Args:
        function: Name of the SQL function to run on `t`.
        options_sql: Further named arguments, each with a leading comma.
    """
    row_count, planted_count, flagged_count, true_positive_count = con.execute(f"""
        SELECT count(*), count_if(planted), count_if(is_outlier IS TRUE),
            count_if(is_outlier IS TRUE AND planted)
        FROM {function}('t', group_by := 'repetition', exclude := 'planted'{options_sql})
    """).fetchall()[0]
    return {
        "accuracy": 1 - (planted_count + flagged_count - 2 * true_positive_count) / row_count,
        "precision": true_positive_count / max(flagged_count, 1),
        "recall": true_positive_count / max(planted_count, 1),
        "F1": 2 * true_positive_count / max(planted_count + flagged_count, 1),
        "flagged": flagged_count / row_count,
    }
