"""Compare the time of `period_incidents` with a GROUPING SETS query of the same metrics."""

import argparse
import time

from benchmarks import harness

DAY_COUNT = 365
CATEGORIES = ("store", "channel", "product")
NUMBERS = ("qty", "price")


def write_grouping_sets_query(counts_duplicates):
    """Return the query for the reported metrics of each day, and of each segment on each day."""
    aggregates = ["count(*)", "count(sale_id)"]
    for name in CATEGORIES:
        aggregates.append(f"count({name})")
    for name in NUMBERS:
        aggregates += [f"count({name})", f"median({name})", f"count_if({name} = 0)"]
    if counts_duplicates:
        columns = ", ".join(("sale_id", "sold_at", *CATEGORIES, *NUMBERS))
        aggregates.append(f"count(DISTINCT hash({columns}))")
    sets = ", ".join(f"(day, {name})" for name in CATEGORIES)
    return (
        f"SELECT sold_at::DATE AS day, {', '.join((*CATEGORIES, *aggregates))} "
        f"FROM sales GROUP BY GROUPING SETS ((day), {sets})"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    harness.print_environment()
    con = harness.connect()
    con.execute(f"""
        CREATE TABLE sales AS
        SELECT
            i AS sale_id,
            TIMESTAMP '2024-01-01' + to_seconds(i * {DAY_COUNT * 86_400} // {arguments.rows})
                AS sold_at,
            'store ' || hash(i, 1) % 20 AS store,
            ['web', 'shop', 'phone'][1 + (hash(i, 2) % 3)::INTEGER] AS channel,
            'product ' || hash(i, 3) % 100 AS product,
            (1 + hash(i, 4) % 9)::INTEGER AS qty,
            if(hash(i, 5) % 100 > 0, hash(i, 6) % 10000000 / 1e5, NULL) AS price
        FROM range({arguments.rows}) AS ids(i)
    """)
    queries = {
        "period_incidents": "FROM period_incidents('sales')",
        "GROUPING SETS": write_grouping_sets_query(counts_duplicates=True),
        "GROUPING SETS without duplicates": write_grouping_sets_query(counts_duplicates=False),
    }
    times = {name: [] for name in queries}
    for _ in range(arguments.rounds):
        for name, query in queries.items():
            wall_start, cpu_start = time.perf_counter(), time.process_time()
            con.execute(f"CREATE OR REPLACE TEMP TABLE result AS {query}")
            times[name].append((time.perf_counter() - wall_start, time.process_time() - cpu_start))

    harness.print_header(f"{arguments.rows:,} rows", "time", "ratio", "processor time", "ratio")
    best = {name: tuple(map(min, zip(*rounds, strict=True))) for name, rounds in times.items()}
    for name, seconds in best.items():
        cells = []
        for own, other in zip(best["period_incidents"], seconds, strict=True):
            cells += [harness.format_duration(other), f"{own / other:.2f}"]
        harness.print_row(name, *cells)


if __name__ == "__main__":
    main()
