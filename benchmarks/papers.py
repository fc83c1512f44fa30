"""Reproduce both papers' tables in SQL, with the published values in parentheses.

    python -m benchmarks.papers [--examples-only] [--data-directory DIRECTORY] [REPETITIONS]

No package provides the HCV data or the BOQ data. DIRECTORY holds them as hcvdat0.csv and boq.csv,
and --help gives their sources. Without a file, its table rows are left out and the rest runs.
"""

import argparse
from pathlib import Path

from benchmarks import harness, printed, public_data, simulation

# The SQL function and options for each method of Thanwisset and Srisodaphol (2023).
FIRST_PAPER_CALLS = {
    "MLRSB": ("mlrsb", ""),
    "MD": ("mahalanobis", ", alpha := 0.05"),
    "MVE": ("mve", ", alpha := 0.05"),
    "MCD": ("mcd", ", alpha := 0.05"),
    "MVV": ("mvv", ", alpha := 0.05, raw := true, starts := 1"),
}
RESPONSE_COLUMNS = {"wood": "y", "boq": "manh"}
# The first paper's three classes, by the code before "=" in the HCV file's Category.
HCV_CLASSES = {"donors": ["0"], "moderate cases": ["0s", "1", "2"], "severe cases": ["3"]}


def format_rates(measured, published):
    published_text = "n/a" if published is None else f"{published:.4f}"
    return f"{measured:.4f} ({published_text})"


def print_clean_rates(con, repetition_count):
    print("### First paper, Table 1: fraction of clean rows flagged\n")
    harness.print_header("n", "p", *FIRST_PAPER_CALLS)
    for (n, p), published_results in printed.CLEAN_FLAG_RATES.items():
        simulation.store_mixture(con, repetition_count, n, p)
        rates = [
            simulation.compute_metrics(con, *call)["flagged"] for call in FIRST_PAPER_CALLS.values()
        ]
        harness.print_row(n, p, *map(format_rates, rates, published_results))


def print_contaminated_rates(con, repetition_count):
    print("\n### First paper, Tables 2-5: n = 500, p = 10\n")
    harness.print_header("δ", "λ", "outliers", "measure", *FIRST_PAPER_CALLS)
    for (shift, variance, fraction), published_results in printed.CONTAMINATED_METRICS.items():
        simulation.store_mixture(con, repetition_count, 500, 10, fraction, shift, variance)
        method_metrics = [
            simulation.compute_metrics(con, *call) for call in FIRST_PAPER_CALLS.values()
        ]
        for metric, published in zip(
            ("accuracy", "precision", "recall", "F1"), published_results, strict=True
        ):
            measured = [metrics[metric] for metrics in method_metrics]
            harness.print_row(
                shift, variance, f"{fraction:.0%}", metric, *map(format_rates, measured, published)
            )


def query_flagged_rows(con, name, function, condition="is_outlier"):
    """Return the 1-based numbers of the rows of the table `name` that meet `condition`."""
    option = "exclude" if function == "mahalanobis" else "response"
    query = f"SELECT {condition} FROM {function}(?, {option} := ?)"
    flags = con.execute(query, [name, RESPONSE_COLUMNS[name]]).fetchall()
    return [row for row, (flag,) in enumerate(flags, 1) if flag]


def query_dfbetas_rows(con, name, coefficient_index):
    value = f"struct_extract_at(dfbetas, {coefficient_index + 1})"
    return query_flagged_rows(con, name, "influence", f"abs({value}) > 2 / sqrt(count(*) OVER ())")


def format_row_numbers(measured, published):
    measured, published = (
        ", ".join(map(str, sorted(rows))) or "none" for rows in (measured, published)
    )
    return f"{measured} ({'the same' if measured == published else published})"


def count_hcv_flags(con, hcv_path):
    """Return the number of rows that `mlrsb` flags in each of HCV_CLASSES."""
    query = "SELECT split_part(Category, '=', 1) FROM mlrsb(?) WHERE is_outlier"
    flagged_codes = [code for (code,) in con.execute(query, [str(hcv_path)]).fetchall()]
    return [sum(map(flagged_codes.count, codes)) for codes in HCV_CLASSES.values()]


def print_hcv_flags(con, hcv_path):
    print("\n### First paper, HCV data: rows flagged\n")
    if hcv_path is None:
        print(f"Left out. Pass --data-directory with {public_data.HCV_SOURCE}")
        return
    counts = zip(count_hcv_flags(con, hcv_path), printed.HCV_FLAG_COUNTS, strict=True)
    harness.print_header(*HCV_CLASSES)
    harness.print_row(*(f"{count} ({printed_count})" for count, printed_count in counts))


def print_example_flags(con, boq_path):
    con.from_df(public_data.load_rdataset("robustbase/wood")).create("wood")
    if boq_path is not None:
        con.read_csv(str(boq_path)).create("boq")
    print("\n### Second paper, Tables 2 and 3: rows flagged\n")
    harness.print_header("data", "method", "rows")
    for index, name in enumerate(RESPONSE_COLUMNS):
        if name == "boq" and boq_path is None:
            print(f"\nboq is left out. Pass --data-directory with {public_data.BOQ_SOURCE}")
            continue
        for function, published_results in printed.SECOND_PAPER_RESULTS.items():
            if function != "dfbetas":
                rows = format_row_numbers(
                    query_flagged_rows(con, name, function), published_results[index]
                )
                harness.print_row(name, f"`{function}`", rows)
        for j, published in enumerate(printed.DFBETAS_FLAGGED_ROWS[name]):
            rows = format_row_numbers(query_dfbetas_rows(con, name, j), published)
            harness.print_row(name, f"DFBETAS, {f'x{j}' if j else 'intercept'}", rows)


def print_regression_rates(con, repetition_count):
    # The title, outlier fraction, metric and index in printed.SECOND_PAPER_RESULTS of each table.
    tables = [
        ("Table 4: percent of clean rows flagged", 0, "flagged", 2),
        ("Table 5: percent of outliers detected", 0.05, "recall", 3),
    ]
    for title, fraction, metric, result_index in tables:
        cells = {function: [] for function in printed.SECOND_PAPER_RESULTS}
        for size_index, n in enumerate((100, 500, 1000)):
            simulation.store_regression(con, repetition_count, n, fraction)
            for function, published_results in printed.SECOND_PAPER_RESULTS.items():
                options = "" if function == "mahalanobis" else ", response := 'x0'"
                rate = 100 * simulation.compute_metrics(con, function, options)[metric]
                cells[function].append(
                    f"{rate:.2f} ({published_results[result_index][size_index]:.2f})"
                )
        print(f"\n### Second paper, {title}\n")
        harness.print_header("method", "n = 100", "n = 500", "n = 1,000")
        for function, row in cells.items():
            harness.print_row(f"`{function}`", *row)


def find_file(directory, file_name):
    """Return the path of `file_name` in `directory`, or None if either is missing."""
    return directory / file_name if directory and (directory / file_name).is_file() else None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "repetition_count", metavar="REPETITIONS", nargs="?", type=int, default=1000
    )
    parser.add_argument(
        "--data-directory",
        type=Path,
        help=f"holds {public_data.HCV_SOURCE}, and {public_data.BOQ_SOURCE}",
    )
    parser.add_argument("--examples-only", action="store_true", help="skip the simulations")
    arguments = parser.parse_args()
    directory = arguments.data_directory
    if directory and not directory.is_dir():
        parser.error(f"--data-directory is not a directory: {directory}")
    with harness.connect() as con:
        if not arguments.examples_only:
            print_clean_rates(con, arguments.repetition_count)
            print_contaminated_rates(con, arguments.repetition_count)
        print_hcv_flags(con, find_file(directory, "hcvdat0.csv"))
        print_example_flags(con, find_file(directory, "boq.csv"))
        if not arguments.examples_only:
            print_regression_rates(con, arguments.repetition_count)


if __name__ == "__main__":
    main()
