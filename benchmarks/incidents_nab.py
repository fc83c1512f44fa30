"""Score `series_incidents` on series of the Numenta Anomaly Benchmark (Lavin and Ahmad 2015).

The alerts are the points at `started_at`. The series were labelled by Numenta.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import duckoutlier
from benchmarks import harness

# The weights of NAB's standard profile, in which a perfect detection is worth 1.
FALSE_ALERT_WEIGHT = 0.11
MISS_WEIGHT = 1.0
# NAB ignores the alerts in this fraction of a series' first points, up to this count.
PROBATION_FRACTION = 0.15
MAX_PROBATION_POINTS = 750
# In the order of their names, every third series was held out while the detectors and their
# margins were chosen. The rules for short gaps and for repeated bursts came after seeing them.
HELD_OUT_SLICE = slice(2, None, 3)


def weigh_position(position):
    """Return NAB's sigmoid of a position, in window lengths after the end of a window."""
    return -np.tanh(2.5 * position) if position <= 3 else -1.0


def score_alerts(windows, alert_indices):
    """Return the raw score of one series, and its counts of windows, detections and false alerts.

    Args:
        windows: For each point, the number of its labelled window, or -1.
        alert_indices: The points with an alert, in ascending order.

    >>> score_alerts(np.repeat([-1, 0, -1], [50, 10, 140]), [50, 55, 199]).round(2).tolist()
    [0.89, 1.0, 1.0, 1.0]
    """
    labels = np.unique(windows[windows >= 0])
    spans = sorted(tuple(np.flatnonzero(windows == label)[[0, -1]]) for label in labels)
    probation_count = min(int(PROBATION_FRACTION * len(windows)), MAX_PROBATION_POINTS)
    score, detected, false_count = 0.0, set(), 0
    for index in (i for i in alert_indices if i >= probation_count):
        first, last = max((span for span in spans if span[0] <= index), default=(None, None))
        if first is None:
            score -= FALSE_ALERT_WEIGHT
            false_count += 1
        elif index > last:
            score += FALSE_ALERT_WEIGHT * weigh_position((index - last) / (last - first))
            false_count += 1
        elif first not in detected:
            detected.add(first)
            score += weigh_position((index - last - 1) / (last - first + 1)) / weigh_position(-1)
    score -= MISS_WEIGHT * (len(spans) - len(detected))
    return np.array([score, len(spans), len(detected), false_count])


def find_start_indices(con, all_series):
    """Return, for each frame in `all_series`, the indices at which incidents start."""
    points = pd.concat(
        frame[["timestamp", "value"]].assign(id=i) for i, frame in enumerate(all_series)
    )
    incidents = duckoutlier.detect(points, "series_incidents", group_by="id", con=con).df()
    return [
        np.unique(frame.timestamp.searchsorted(incidents.started_at[incidents.id == i]))
        for i, frame in enumerate(all_series)
    ]


def count_raised_online(con, frame, start_indices):
    """Return how many incidents also start at the last point of the series that ends with them."""
    prefixes = [frame.head(index + 1) for index in start_indices]
    if not prefixes:
        return 0
    found = find_start_indices(con, prefixes)
    return sum(index in starts for index, starts in zip(start_indices, found, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "path",
        type=Path,
        help="a Parquet file with the columns series, timestamp, value and window",
    )
    all_series = [frame for _, frame in pd.read_parquet(parser.parse_args().path).groupby("series")]
    con = harness.connect()
    rows = []
    for frame, starts in zip(all_series, find_start_indices(con, all_series), strict=True):
        scores = score_alerts(frame.window.to_numpy(), starts)
        rows.append([*scores, len(starts), count_raised_online(con, frame, starts)])

    is_held_out = np.zeros(len(rows), bool)
    is_held_out[HELD_OUT_SLICE] = True
    harness.print_header("series", "score", "windows found", "false alerts", "raised at started_at")
    subsets = {"design": ~is_held_out, "held out": is_held_out, "all": np.ones_like(is_held_out)}
    for name, mask in subsets.items():
        raw_score, *counts = np.array(rows)[mask].sum(axis=0)
        window_count, detected_count, false_count, incident_count, online_count = map(int, counts)
        harness.print_row(
            f"{mask.sum()} {name}",
            f"{100 * (raw_score + window_count) / (2 * window_count):.1f}",
            f"{detected_count} of {window_count}",
            false_count,
            f"{online_count} of {incident_count}",
        )


if __name__ == "__main__":
    main()
