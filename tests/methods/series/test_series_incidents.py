"""`series_incidents` on synthetic series with known faults."""

import re

import duckdb
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import duckoutlier
from duckoutlier import plot
from tests.methods.series.test_series import make_noisy_series, make_times, make_weekly_series

DAY_COUNT = 150
DAYS = make_times(DAY_COUNT)


@pytest.fixture(scope="module")
def con():
    with duckoutlier.connect() as connection:
        yield connection


def detect_incidents(con, frame, **options):
    return duckoutlier.detect(frame, "series_incidents", con=con, **options).df()


def list_spans(incidents, times=DAYS):
    """Return each incident's kind and the indices of its times. An open one ends at -1."""
    starts, ends = (times.get_indexer(incidents[name]) for name in ("started_at", "ended_at"))
    return list(zip(incidents.kind, starts.tolist(), ends.tolist(), strict=True))


def scale_days(*faults, seed=0):
    frame = make_weekly_series(DAY_COUNT, seed)
    for start, stop, factor in faults:
        frame.loc[start : stop - 1, "n"] *= factor
    return frame


# Each case has faults of the form (start, stop, factor), and the expected result of `list_spans`.
CASES = {
    "clean": ([], []),
    "spike": ([(70, 71, 2)], [("spike", 70, 71)]),
    "dip of three days": ([(70, 73, 0.5)], [("dip", 70, 73)]),
    "newest point": ([(149, 150, 0.5)], [("dip", 149, -1)]),
    "equal spikes": (
        [(40, 41, 2), (72, 73, 2), (120, 121, 2)],
        [("spike", 40, 41), ("spike", 72, 73), ("spike", 120, 121)],
    ),
    "small after huge": ([(60, 61, 1000), (80, 81, 1.5)], [("spike", 60, 61), ("spike", 80, 81)]),
    "recovered shift": ([(70, 92, 0.6)], [("level_shift", 70, 92)]),
    "open shift": ([(125, 150, 1.5)], [("level_shift", 125, -1)]),
    "settled shift": ([(70, 150, 0.6)], [("level_shift", 70, 98)]),
    "dip during a shift": (
        [(130, 150, 0.6), (140, 141, 0.5)],
        [("level_shift", 130, -1), ("dip", 140, 141)],
    ),
    "zeros never settle": ([(70, 150, 0)], [("flat_line", 70, -1)]),
    "long outage": ([(50, 100, 0)], [("flat_line", 50, 100)]),
    "a spike every week": ([(day, day + 1, 2) for day in range(3, 150, 7)], []),
    "on varying weekdays": (
        [(7 * week + 3 * week % 7, 7 * week + 3 * week % 7 + 1, 2) for week in range(21)],
        [],
    ),
}


@pytest.fixture(scope="module")
def all_cases():
    frames = (
        scale_days(*faults, seed=seed).assign(name=name)
        for seed, (name, (faults, _)) in enumerate(CASES.items())
    )
    return pd.concat(frames, ignore_index=True)


@pytest.fixture(scope="module")
def all_incidents(con, all_cases):
    return detect_incidents(con, all_cases, group_by="name")


@pytest.mark.parametrize("name", CASES)
def test_each_fault_is_one_incident(all_incidents, name):
    assert list_spans(all_incidents[all_incidents.name == name]) == CASES[name][1]


def test_result_has_the_documented_columns_and_reasons(con):
    frame = pd.DataFrame({"at": DAYS, "n": np.where(np.arange(DAY_COUNT) < 70, 1000, 600)})
    frame.loc[30, "n"] = 2500
    incidents = detect_incidents(con, frame)
    assert (
        " ".join(incidents.columns) == "started_at ended_at metric kind value expected score reason"
    )
    assert incidents.reason.tolist() == [
        "n 2.5 times the usual on 1 February 2023 (2,500, expected about 1,000)",
        "n 40% below the usual from 13 March 2023 to 9 April 2023 (600, expected about 1,000); "
        "closed after 28 periods, and the new level is now the norm",
    ]


def test_incidents_are_independent_of_order_threads_source_and_other_groups(
    all_cases, all_incidents
):
    with duckoutlier.connect() as con:
        con.execute("SET threads = 3; SET default_order = 'DESC'; SET integer_division = true")
        con.from_df(all_cases.sample(frac=1, random_state=0)).create("shuffled")
        assert_frame_equal(detect_incidents(con, "shuffled", group_by="name"), all_incidents)
        for name in ("settled shift", "long outage", "dip during a shift"):
            alone = detect_incidents(con, all_cases[all_cases.name == name])
            grouped = all_incidents[all_incidents.name == name].drop(columns="name")
            assert_frame_equal(alone, grouped.reset_index(drop=True))


def test_noise_trends_and_calendar_effects_are_no_incidents(con):
    rng, days = np.random.default_rng(0), make_times(300)
    series = [
        *(rng.poisson(rate, 300) for rate in (0.1, 2, 50)),
        rng.lognormal(3, 0.4, 300),
        rng.normal(size=300),
        rng.normal(1000, 20, 300) + 10 * np.arange(300),
        rng.normal(1000, 20, 300) * np.exp(np.arange(300) / 100),
        rng.normal(1000, 20, 300) * np.where(days.is_month_end, 3, 1),
        rng.normal(1000, 20, 300) * (days.day_of_week < 5),
    ]
    frame = pd.concat(pd.DataFrame({"at": days, "g": g, "n": n}) for g, n in enumerate(series))
    assert detect_incidents(con, frame, group_by="g").reason.tolist() == []


def test_stuck_sensor_gap_and_gradual_rise_have_their_kinds(con):
    hours = make_times(24 * 28, "h")
    sensor = make_noisy_series(
        hours, 50 + 20 * np.sin(np.arange(len(hours)) * np.pi / 12), noise=0.04
    )
    sensor.loc[480:527, "n"] = sensor.n[480]
    (gap, (kind, start, end)) = list_spans(
        detect_incidents(con, sensor.drop(range(200, 210))), hours
    )
    assert gap == ("missing_load", 200, 210)
    assert (kind, end) == ("flat_line", 528)
    assert 480 < start <= 485

    rising = make_noisy_series(DAYS, 1000 + 5 * np.maximum(np.arange(DAY_COUNT) - 110, 0))
    ((kind, start, _),) = list_spans(detect_incidents(con, rising))
    assert kind == "new_level"
    assert 110 < start < 135


def test_columns_that_change_together_are_one_incident(con):
    frame = scale_days((70, 73, 0.5)).assign(m=scale_days((70, 73, 0.2), (100, 101, 3), seed=1).n)
    incidents = detect_incidents(con, frame)
    assert list_spans(incidents) == [("dip", 70, 73), ("spike", 100, 101)]
    assert incidents.reason[0].endswith("also changed: n")


def test_options_restrict_and_accept_incidents(con):
    frame = scale_days((30, 31, 1.4), (60, 61, 3), (140, 150, 0.5))
    assert list_spans(detect_incidents(con, frame, direction="up", min_change=0.5)) == [
        ("spike", 60, 61)
    ]
    accepted = detect_incidents(con, frame, direction="down", accepted_at=[DAYS[145].date()])
    assert list_spans(accepted) == [("level_shift", 140, 145)]
    assert accepted.reason[0].endswith("; accepted")


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (make_weekly_series(5), {}, "the history is too short: 5 rows"),
        (make_weekly_series(30), {"period": "year"}, "too short for period := 'year'"),
        (make_weekly_series(), {"accepted_at": "it's"}, "accepted_at takes dates or timestamps"),
    ],
)
def test_invalid_input_raises(con, frame, options, message):
    with pytest.raises(duckdb.Error, match=re.escape(message)):
        detect_incidents(con, frame, **options)


def test_plot_shades_and_labels_incidents(con):
    (axes,) = plot.series(scale_days((70, 73, 0.5), (140, 150, 2)), con=con).axes
    first_day = (DAYS[0] - pd.Timestamp(0)).days
    assert sorted(patch.get_x() - first_day for patch in axes.patches) == [69.5, 139.5]
    assert sorted(text.get_text() for text in axes.texts) == ["dip", "level shift (open)"]
