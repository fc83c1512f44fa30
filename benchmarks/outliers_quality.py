"""Compare the accuracy of `outliers`, MLRSB, MCD and Isolation Forest, with default settings.

    python -m benchmarks.outliers_quality [--labelled-only] [ADBENCH_DIRECTORY]

No package provides the labelled sets of ADBench (Han, Hu, Huang, Jiang and Zhao 2022). Their
directory is adbench/datasets/Classical in a clone of https://github.com/Minqi824/ADBench. Without
it, they are left out and the rest runs.
"""

import argparse
from pathlib import Path

import duckdb
import numpy as np
from sklearn import datasets
from sklearn.ensemble import IsolationForest
from sklearn.metrics import average_precision_score, roc_auc_score

from benchmarks import harness, printed, public_data, scenarios, simulation

FUNCTIONS = ("outliers", "mlrsb", "mcd")
DETECTOR_LABELS = ("`outliers`", "`mlrsb`", "`mcd`", "Isolation Forest")
# The peers are slow and differ widely from `outliers`, so fewer repetitions suffice.
PEER_REPETITION_COUNT = 10
REPETITION_COUNT = 200
CLEAN_ROW_COUNTS = (500, 5000)
CLEAN_DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "log-normal": lambda rng, shape: rng.lognormal(size=shape),
    "Student's t(4)": lambda rng, shape: rng.standard_t(4, shape),
}


def evaluate_isolation_forest(con, metric):
    """Return `metric`, which is "flagged" or "F1", for one forest per repetition of `t`."""
    frame = con.sql("FROM t").df()
    is_flagged = np.concatenate(
        [
            IsolationForest(random_state=0).fit_predict(rows.filter(regex="^x").to_numpy()) < 0
            for _, rows in frame.groupby("repetition")
        ]
    )
    if metric == "flagged":
        return is_flagged.mean()
    true_positive_count = (is_flagged & frame.planted).sum()
    return 2 * true_positive_count / (is_flagged.sum() + frame.planted.sum())


def evaluate_detectors(con, metric):
    """Return `metric` for each of DETECTOR_LABELS. This deletes the later repetitions from `t`."""
    outliers_metric = simulation.compute_metrics(con, "outliers")[metric]
    con.execute(f"DELETE FROM t WHERE repetition >= {PEER_REPETITION_COUNT}")
    return [
        outliers_metric,
        *(simulation.compute_metrics(con, function)[metric] for function in FUNCTIONS[1:]),
        evaluate_isolation_forest(con, metric),
    ]


def measure_familywise_error_rate(con, draw_values, n):
    """Return the fraction of clean tables of `n` rows in which `outliers` flags any row."""
    x = draw_values(np.random.default_rng(n), (5, REPETITION_COUNT * n))
    harness.store_columns(con, "t", x, repetition=np.arange(REPETITION_COUNT * n) // n)
    query = "SELECT DISTINCT repetition FROM outliers('t', group_by := 'repetition')"
    return len(con.sql(f"{query} WHERE is_outlier").fetchall()) / REPETITION_COUNT


def print_simulations(con):
    print("### F1 on planted outliers\n")
    harness.print_header("data", *DETECTOR_LABELS)
    for shift, variance in dict.fromkeys(key[:2] for key in printed.CONTAMINATED_METRICS):
        for fraction in (0.01, 0.05, 0.1, 0.2):
            simulation.store_mixture(con, REPETITION_COUNT, 500, 10, fraction, shift, variance)
            label = f"first paper: δ = {shift}, λ = {variance}, {fraction:.0%}"
            harness.print_row(label, *(f"{f1:.3f}" for f1 in evaluate_detectors(con, "F1")))
    for name, make_table in scenarios.OUTLIER_SCENARIOS.items():
        simulation.store_scenario(con, REPETITION_COUNT // 4, 2000, make_table)
        harness.print_row(name, *(f"{f1:.3f}" for f1 in evaluate_detectors(con, "F1")))

    print("\n### Clean rows flagged\n")
    harness.print_header(
        "data", "`outliers`, 100 rows", "500 rows", "2,000 rows", *DETECTOR_LABELS[1:]
    )
    for name, make_table in scenarios.CLEAN_SCENARIOS.items():
        rates = []
        for n in (100, 500):
            simulation.store_scenario(con, REPETITION_COUNT, n, make_table)
            rates.append(simulation.compute_metrics(con, "outliers")["flagged"])
        simulation.store_scenario(con, REPETITION_COUNT // 4, 2000, make_table)
        harness.print_row(
            name, *(f"{rate:.2%}" for rate in [*rates, *evaluate_detectors(con, "flagged")])
        )
    rates = {}
    for n, p in printed.CLEAN_FLAG_RATES:
        simulation.store_mixture(con, 100_000 // n, n, p)
        rates[n, p] = simulation.compute_metrics(con, "outliers")["flagged"]
    worst_shape = max(rates, key=rates.get)
    print(
        f"\nNormal data, the first paper's grid: at most {rates[worst_shape]:.3%}, "
        f"at (n, p) = {worst_shape}."
    )

    print("\n### Clean tables with any flag\n")
    harness.print_header("data", *(f"{n:,} rows" for n in CLEAN_ROW_COUNTS))
    for name, draw_values in CLEAN_DISTRIBUTIONS.items():
        harness.print_row(
            name,
            *(
                f"{measure_familywise_error_rate(con, draw_values, n):.1%}"
                for n in CLEAN_ROW_COUNTS
            ),
        )

    print("\n### Corrupted column named first\n")
    harness.print_header("data", "fraction of flagged rows")
    for name in scenarios.ATTRIBUTION_SCENARIOS:
        harness.print_row(name, f"{scenarios.measure_attribution_accuracy(con, name, 20_000):.1%}")


def generate_sklearn_sets():
    """Yield (name, features, labels), with each class in turn downsampled to be the anomalies."""
    rng = np.random.default_rng(0)
    for load_dataset in (datasets.load_iris, datasets.load_breast_cancer, datasets.load_digits):
        x, classes = load_dataset(return_X_y=True)
        for anomaly_class in np.unique(classes):
            is_anomaly = classes == anomaly_class
            is_kept = ~is_anomaly | (
                rng.random(len(x)) < 0.05 * (~is_anomaly).sum() / is_anomaly.sum()
            )
            yield (
                f"{load_dataset.__name__.removeprefix('load_')} {anomaly_class}",
                x[is_kept],
                is_anomaly[is_kept],
            )


def evaluate_rankings(con, x, labels):
    """Yield (ROC AUC, average precision) for each detector. `x` has shape (rows, columns)."""
    harness.store_columns(con, "t", x.T)
    for function in FUNCTIONS:
        query = f"SELECT least(outlier_score, 1e300) AS score FROM {function}('t')"
        try:
            scores = [con.sql(query).fetchnumpy()["score"]]
        except duckdb.InvalidInputException:
            scores = [np.zeros(len(x))]  # A rejected table counts as all rows tied.
        yield compute_mean_quality(labels, scores)
    forests = (IsolationForest(random_state=seed).fit(x) for seed in range(5))
    yield compute_mean_quality(labels, [-forest.score_samples(x) for forest in forests])


def compute_mean_quality(labels, score_arrays):
    return np.mean(
        [
            (roc_auc_score(labels, scores), average_precision_score(labels, scores))
            for scores in score_arrays
        ],
        axis=0,
    )


def print_mean_quality(title, results):
    means = (f"**{auc:.3f} / {ap:.3f}**" for auc, ap in np.mean(results, 0))
    harness.print_row(f"**mean of {len(results)} {title}**", *means)


def print_ranking_quality(con, adbench_paths):
    """Print the table for the files in `adbench_paths`, a dict by name, and the further sets."""
    print("\n### ROC AUC / average precision on labelled data\n")
    harness.print_header("data", *DETECTOR_LABELS)
    results = []
    for name, path in adbench_paths.items():
        results.append(list(evaluate_rankings(con, *public_data.read_adbench_file(path))))
        harness.print_row(name, *(f"{auc:.3f} / {ap:.3f}" for auc, ap in results[-1]))
    if results:
        print_mean_quality("ADBench sets", results)
    further_results = [
        list(evaluate_rankings(con, x, labels)) for _, x, labels in generate_sklearn_sets()
    ]
    print_mean_quality("further sets", further_results)
    if missing := [name for name in public_data.ADBENCH_SETS if name not in adbench_paths]:
        print(f"\nLeft out: {', '.join(missing)}.")
        print(f"Pass a directory with {public_data.ADBENCH_SOURCE}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("adbench_directory", nargs="?", type=Path, help=public_data.ADBENCH_SOURCE)
    parser.add_argument("--labelled-only", action="store_true", help="skip the simulations")
    arguments = parser.parse_args()
    directory = arguments.adbench_directory
    if directory and not directory.is_dir():
        parser.error(f"adbench_directory is not a directory: {directory}")
    with harness.connect() as con:
        if not arguments.labelled_only:
            print_simulations(con)
        print_ranking_quality(con, public_data.find_adbench_files(directory) if directory else {})


if __name__ == "__main__":
    main()
