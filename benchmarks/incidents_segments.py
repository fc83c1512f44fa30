"""Check that `period_incidents` names a faulty segment, and seldom alarms on a clean day.

Each trial takes 71 daily loads of real rows, and puts a fault into one segment on the last day.
The rows are New York's flights of 2013, with their storms and holidays. The trials end on every
second day: false alarms were tuned on one half of the days, and the other half is the default.
"""

import argparse
from typing import NamedTuple

import numpy as np
import pandas as pd

import duckoutlier
from benchmarks import harness
from benchmarks.public_data import load_rdataset

LOAD_COUNT = 71
MIN_FAULTY_ROWS = 20
SEGMENT_COLUMNS = ["carrier", "origin", "dest"]
# Each takes the rows of the segment and its column, and returns the rows that are loaded instead.
FAULTS = {
    "kilometres": lambda rows, _: rows.assign(distance=(1.609 * rows.distance).round()),
    "missing rows": lambda rows, _: rows.head(0),
    "renamed value": lambda rows, column: rows.assign(**{column: rows[column].str.lower() + "."}),
    "duplicated rows": lambda rows, _: pd.concat([rows, rows]),
    "NULLs": lambda rows, _: rows.assign(air_time=np.nan),
    "zeros": lambda rows, _: rows.assign(air_time=0.0),
}


class Trial(NamedTuple):
    is_named: bool
    incident_count: int


def load_new_york_flights():
    flights = load_rdataset("nycflights13/flights")
    columns = [*SEGMENT_COLUMNS, "flight", "tailnum", "distance", "air_time", "dep_delay"]
    return flights[columns].assign(day=pd.to_datetime(flights[["year", "month", "day"]]))


def select_loads(flights, day):
    return flights[(flights.day <= day) & (flights.day > day - pd.Timedelta(days=LOAD_COUNT))]


def detect_incidents(con, loads):
    return duckoutlier.detect(loads, "period_incidents", time="day", con=con).df()


def run_trial(con, loads, fault, rng):
    """Put `fault` into a random segment of the last load, and check that day's top incident."""
    day = loads.day.max()
    column = SEGMENT_COLUMNS[rng.integers(len(SEGMENT_COLUMNS))]
    sizes = loads[loads.day == day].groupby(column).size()
    value = rng.choice(sizes.index[sizes >= MIN_FAULTY_ROWS])
    is_faulty = (loads.day == day) & (loads[column] == value)
    incidents = detect_incidents(
        con, pd.concat([loads[~is_faulty], fault(loads[is_faulty], column)])
    )
    started = incidents[incidents.started_at == day]
    top = started.nlargest(1, "score")
    return Trial(
        ((top.segment_column == column) & (top.segment_value == value)).any(), len(started)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=7)
    parser.add_argument("--trials", type=int, default=10, help="for each kind of fault")
    parser.add_argument("--design", action="store_true", help="use the days that were tuned on")
    arguments = parser.parse_args()
    rng, con = np.random.default_rng(arguments.seed), harness.connect()
    flights = load_new_york_flights()
    days = flights.day.drop_duplicates().sort_values().to_numpy()[LOAD_COUNT - 1 :]
    days = days[0 if arguments.design else 1 :: 2]

    harness.print_header("fault", "segment named", "as the day's only incident")
    for name, fault in FAULTS.items():
        trials = [
            run_trial(con, select_loads(flights, day), fault, rng)
            for day in rng.choice(days, arguments.trials)
        ]
        counts = (sum(t.is_named for t in trials), sum(t == (True, 1) for t in trials))
        harness.print_row(name, *(f"{count} of {len(trials)}" for count in counts))

    clean = [detect_incidents(con, select_loads(flights, day)) for day in days]
    starts = [(found.started_at == day).any() for found, day in zip(clean, days, strict=True)]
    is_open = [found.ended_at.isna().any() for found in clean]
    print()
    harness.print_header("clean days", "an incident starts", "an incident is open")
    harness.print_row(len(days), f"{np.mean(starts):.1%}", f"{np.mean(is_open):.1%}")


if __name__ == "__main__":
    main()
