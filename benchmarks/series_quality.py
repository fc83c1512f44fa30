"""Compare `series_outliers` with a rolling z-score on real series with planted faults.

No seasonal period is passed. The series are from Rdatasets, and keep their holidays and shocks.
"""

import numpy as np
import pandas as pd

from benchmarks import harness, series_faults

# The arguments of series_faults.load_series. The constants of the detector were chosen on these.
DESIGN_SERIES = [
    ("datasets/UKDriverDeaths", "value", "1969-01-01", "MS"),
    ("datasets/UKgas", "value", "1960-01-01", "QS"),
    ("dslabs/pr_death_counts", "deaths", "2015-01-01", "D"),
    ("forecast/gas", "value", "1956-01-01", "MS"),
    ("forecast/taylor", "x", "2000-06-05", "30min"),
    ("forecast/wineind", "value", "1980-01-01", "MS"),
    ("fpp2/a10", "value", "1991-07-01", "MS"),
    ("fpp2/ausbeer", "value", "1956-01-01", "QS"),
    ("fpp2/auscafe", "value", "1982-04-01", "MS"),
    ("fpp2/gasoline", "value", "1991-02-02", "7D"),
    ("fpp2/goog", "value", "2013-02-25", "B"),
    ("fpp2/hyndsight", "value", "2014-04-30", "D"),
    ("mosaicData/Births", "births", "1969-01-01", "D"),
]
# No constant of the detector was chosen on these series, nor on these seeds.
HELD_OUT_SERIES = [
    ("mosaicData/Births2015", "births", "2015-01-01", "D"),
    ("mosaicData/BirthsCDC", "births", "1994-01-01", "D"),
    ("datasets/EuStockMarkets", "DAX", "1991-07-01", "B"),
    ("datasets/BJsales", "value", "2020-01-01", "D"),
    ("fpp2/melsyd", "Economy.Class", "1987-06-22", "7D"),
    ("fpp2/elecequip", "value", "1996-01-01", "MS"),
    ("fpp2/departures", "permanent", "1976-01-01", "MS"),
    ("fpp2/departures", "visshort", "1976-01-01", "MS"),
    ("fpp3/canadian_gas", "Volume", "1960-01-01", "MS"),
    ("datasets/Seatbelts", "rear", "1969-01-01", "MS"),
    ("datasets/USAccDeaths", "value", "1973-01-01", "MS"),
    ("datasets/ldeaths", "value", "1974-01-01", "MS"),
    ("fpp2/qauselec", "value", "1956-01-01", "QS"),
    ("fpp2/arrivals", "Japan", "1981-01-01", "QS"),
    ("forecast/woolyrnq", "value", "1965-01-01", "QS"),
    ("datasets/JohnsonJohnson", "value", "1960-01-01", "QS"),
]
SEEDS = (11, 12, 13)
FAULT_PERCENTAGES = (1, 4, 10, 20)
WINDOW_SIZE = 14
Z_THRESHOLD = 3


def flag_with_series_outliers(con, all_series):
    """Return one array of flags for each frame in `all_series`."""
    con.register(
        "all_series", pd.concat([series.assign(id=i) for i, series in enumerate(all_series)])
    )
    result = con.sql("SELECT is_outlier FROM series_outliers('all_series', group_by := 'id')").df()
    return np.split(result.is_outlier.to_numpy(bool), np.cumsum(list(map(len, all_series)))[:-1])


def flag_with_z_score(_con, all_series):
    preceding_windows = [series.amount.shift().rolling(WINDOW_SIZE) for series in all_series]
    return [
        ((series.amount - window.mean()).abs() > Z_THRESHOLD * window.std()).to_numpy()
        for series, window in zip(all_series, preceding_windows, strict=True)
    ]


def evaluate_detector(con, detector, entry, seeds=SEEDS):
    """Return F1, the false positive rate, and the newest point's recall and false positive rate.

    Args:
        detector: `flag_with_series_outliers` or `flag_with_z_score`.
        entry: The arguments of `series_faults.load_series`.
        seeds: The metrics are averaged over one set of faults for each seed.
    """
    series = series_faults.load_series(*entry)
    results = []
    for seed in seeds:
        faulty, is_planted = series_faults.plant_faults(series, seed)
        faulty_prefixes, clean_prefixes = series_faults.draw_prefixes(series, seed)
        flags, *prefix_flags = detector(con, [faulty, *faulty_prefixes, *clean_prefixes])
        newest_flags = np.reshape([mask[-1] for mask in prefix_flags], (2, -1))
        f1 = 2 * (flags & is_planted).sum() / (flags.sum() + is_planted.sum())
        results.append((f1, flags[~is_planted].mean(), *newest_flags.mean(axis=1)))
    return np.mean(results, axis=0)


def compute_contaminated_f1(con, entries, fault_percentage, seeds=SEEDS):
    """Return the F1 of `series_outliers` for each of `entries`, averaged over `seeds`."""
    planted = [
        series_faults.plant_faults(series_faults.load_series(*entry), seed, fault_percentage)
        for entry in entries
        for seed in seeds
    ]
    all_flags = flag_with_series_outliers(con, [faulty for faulty, _ in planted])
    scores = [
        2 * (flags & is_planted).sum() / (flags.sum() + is_planted.sum())
        for flags, (_, is_planted) in zip(all_flags, planted, strict=True)
    ]
    return np.reshape(scores, (len(entries), len(seeds))).mean(axis=1)


def print_metrics(name, metrics):
    f1, false_positive_rate, newest_recall, newest_false_positive_rate = metrics
    harness.print_row(
        name,
        f"{f1:.3f}",
        f"{false_positive_rate:.2%}",
        f"{newest_recall:.1%}",
        f"{newest_false_positive_rate:.1%}",
    )


def main():
    con = harness.connect()
    for title, entries in (("design", DESIGN_SERIES), ("held out", HELD_OUT_SERIES)):
        harness.print_header(title, "F1", "others flagged", "newest: found", "false alarms")
        results = [evaluate_detector(con, flag_with_series_outliers, entry) for entry in entries]
        for entry, metrics in zip(entries, results, strict=True):
            print_metrics(f"{entry[0]}: {entry[1]}", metrics)
        print_metrics("**mean**", np.mean(results, axis=0))
        baseline_results = [evaluate_detector(con, flag_with_z_score, entry) for entry in entries]
        print_metrics("rolling z-score", np.mean(baseline_results, axis=0))
        print()
    harness.print_header("faults", "F1: design", "F1: held out")
    for percentage in FAULT_PERCENTAGES:
        scores = [
            compute_contaminated_f1(con, entries, percentage).mean()
            for entries in (DESIGN_SERIES, HELD_OUT_SERIES)
        ]
        harness.print_row(f"{percentage}%", *(f"{score:.3f}" for score in scores))


if __name__ == "__main__":
    main()
