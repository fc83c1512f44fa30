"""`series_outliers` on synthetic series with known seasonality and faults."""

import re

import duckdb
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import duckoutlier
from benchmarks import series_quality
from duckoutlier import plot
from duckoutlier.engines.duckdb import query_state
from duckoutlier.methods.series.neighbors import Neighbors
from duckoutlier.methods.series.segments import Segments

WEEKDAY_FACTORS = np.array([1, 1.03, 1.1, 1.05, 1, 0.5, 0.4])
RESULT_COLUMNS = [
    "is_outlier",
    "outlier_score",
    "outlier_cutoff",
    "outlier_reason",
    "outlier_expected",
]


@pytest.fixture(scope="module")
def con():
    with duckoutlier.connect() as connection:
        yield connection


def make_times(count, step="D", start="2023-01-02", **options):
    return pd.date_range(start, periods=count, freq=step, **options)


def make_noisy_series(timestamps, level=1000.0, seed=0, noise=0.02):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {"at": timestamps, "n": level * (1 + noise * rng.normal(size=len(timestamps)))}
    )


def make_weekly_series(count=150, seed=0):
    return make_noisy_series(make_times(count), 1000 * WEEKDAY_FACTORS[np.arange(count) % 7], seed)


def detect_series(con, frame, **options):
    return duckoutlier.detect(frame, "series", con=con, **options).df()


def detect_flagged_indices(con, frame, **options):
    return np.flatnonzero(detect_series(con, frame, **options).is_outlier.fillna(False)).tolist()


DAYS, HOURS, MONTHS = make_times(400), make_times(24 * 30, "h"), make_times(60, "MS")
BUSINESS_DAYS = make_times(300, "B")
DST_HOURS = make_times(24 * 30, "h", "2023-10-15", tz="Europe/Berlin")
IRREGULAR_TIMES = DAYS[0] + pd.to_timedelta(
    np.random.default_rng(0).uniform(0.2, 2, 700).cumsum(), "h"
)
DAYS_WITH_GAPS = DAYS[np.random.default_rng(0).random(400) > 0.3].delete(range(100, 140))
SEASONS = {
    "weekdays": (DAYS, WEEKDAY_FACTORS[DAYS.day_of_week]),
    "gaps and a trend": (
        DAYS_WITH_GAPS,
        WEEKDAY_FACTORS[DAYS_WITH_GAPS.day_of_week]
        * (1 + (DAYS_WITH_GAPS - DAYS_WITH_GAPS[0]).days / 99),
    ),
    "growth": (DAYS, WEEKDAY_FACTORS[DAYS.day_of_week] * np.exp(np.arange(400) / 80)),
    "first of the month": (DAYS, WEEKDAY_FACTORS[DAYS.day_of_week] * np.where(DAYS.day == 1, 3, 1)),
    "end of the month": (DAYS, np.where(DAYS.is_month_end, 2, 1)),
    "month to date": (DAYS, DAYS.day),
    "first working day": (
        BUSINESS_DAYS,
        np.where(BUSINESS_DAYS.month != np.roll(BUSINESS_DAYS.month, 1), 2, 1),
    ),
    "a cycle of ten days": (DAYS, np.where(np.arange(400) % 10, 1, 2)),
    "closed at weekends": (DAYS, DAYS.day_of_week < 5),
    "hours": (HOURS, np.where(HOURS.hour == 2, 8, 1) * WEEKDAY_FACTORS[HOURS.day_of_week]),
    "summer time": (DST_HOURS, np.where(DST_HOURS.hour == 9, 3, 1)),
    "uneven": (
        IRREGULAR_TIMES,
        2 + np.sin((IRREGULAR_TIMES.hour + IRREGULAR_TIMES.minute / 60) * np.pi / 12),
    ),
    "months": (MONTHS, np.where(MONTHS.month == 12, 2, 1) * (1 + np.arange(60) / 50)),
}


@pytest.mark.parametrize("name", SEASONS)
def test_faults_in_the_middle_and_at_the_end_are_flagged_for_each_seasonality(con, name):
    timestamps, season = SEASONS[name]
    con.execute("SET TimeZone = 'Europe/Berlin'")
    truth = 1000.0 * np.asarray(season)
    frame, fault_indices = (
        make_noisy_series(timestamps, truth),
        [len(timestamps) // 2 + 2, len(timestamps) - 1],
    )
    frame.loc[fault_indices, "n"] = truth[fault_indices] / 2 + 500 * (truth[fault_indices] == 0)
    result = detect_series(con, frame)
    assert np.flatnonzero(result.is_outlier).tolist() == fault_indices
    assert_allclose(
        result.outlier_expected[fault_indices], truth[fault_indices], rtol=0.08, atol=30
    )


def test_result_has_the_documented_columns_and_reason(con):
    frame = make_noisy_series(make_times(60), 1000 * WEEKDAY_FACTORS[np.arange(60) % 7], noise=0)
    frame.loc[57, "n"] = 412
    result = detect_series(con, frame)
    assert list(result.columns) == ["at", "n", *RESULT_COLUMNS]
    reasons = result.outlier_reason.dropna().to_dict()
    assert reasons == {57: "412 (expected about 1,030 on a Tuesday; 60% lower)"}


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (range(70, 73), [70, 71, 72]),
        (range(70, 78), list(range(70, 78))),
        (range(147, 150), [147, 148, 149]),
        (range(70, 150), [70]),
    ],
    ids=["three days", "an outage", "the last three days", "a lasting shift"],
)
def test_faults_do_not_flag_neighboring_points(con, rows, expected):
    frame = make_weekly_series()
    frame.loc[rows, "n"] *= 0.5
    assert detect_flagged_indices(con, frame) == expected


@pytest.mark.parametrize("days_since_outage", range(1, 8))
def test_days_after_an_outage_are_not_flagged(con, days_since_outage):
    frame = make_noisy_series(make_times(68 + days_since_outage))
    frame.loc[60:67, "n"] /= 2
    assert detect_flagged_indices(con, frame) == (
        [60] if days_since_outage < 5 else list(range(60, 68))
    )


@pytest.mark.parametrize(
    ("constant", "last_value", "is_outlier"),
    [(100_000, 100_003, False), (100_000, 90_000, True), (0, 0.005, False), (0, 0.4, True),
     (0, 1, False), (0, 40, True), (3, 2, True), (-5, -5, False)],
)  # fmt: skip
def test_constant_history_flags_only_large_changes(con, constant, last_value, is_outlier):
    frame = pd.DataFrame({"at": make_times(60), "n": [constant] * 59 + [last_value]})
    assert detect_flagged_indices(con, frame) == ([59] if is_outlier else [])


def test_clean_counts_are_rarely_flagged_and_a_burst_is(con):
    rates = np.repeat([0.05, 0.3, 1, 3, 10, 300], 400)
    counts = np.random.default_rng(0).poisson(rates)
    bursts = np.arange(399, len(rates), 400)
    counts[bursts] = 3 * rates[bursts] + 30
    frame = pd.DataFrame({"at": np.tile(DAYS, 6), "rate": rates, "n": counts})
    flagged_indices = set(detect_flagged_indices(con, frame, group_by="rate"))
    assert set(bursts) <= flagged_indices
    assert len(flagged_indices) <= len(bursts) + 2


def test_direction_and_min_change_restrict_flags_and_match_the_band(con):
    frame = make_weekly_series()
    frame.loc[[30, 60, 90], "n"] *= [0.3, 1.4, 3]
    assert detect_flagged_indices(con, frame, direction="up") == [60, 90]
    assert detect_flagged_indices(con, frame, direction="down") == [30]
    assert detect_flagged_indices(con, frame, min_change=0.5) == [30, 90]
    result = detect_series(con, frame, band=True, min_change=0.5)
    assert (result.is_outlier == ~result.n.between(result.outlier_low, result.outlier_high)).all()
    assert (result.is_outlier == (result.outlier_score > result.outlier_cutoff)).all()


def test_explicit_period_is_used(con):
    frame = make_noisy_series(DAYS, np.where(np.arange(400) % 10, 1000, 3000)).drop(
        index=[33, 34, 35]
    )
    frame.loc[200, "n"] = 1000
    assert detect_flagged_indices(con, frame, period=10) == [197]


def test_reasons_name_missing_and_infinite_cells_of_several_columns(con):
    frame = make_weekly_series().assign(**{"it's": make_weekly_series(seed=1).n})
    frame.loc[10, "at"] = None
    frame.loc[20, ["n", "it's"]] = None
    frame.loc[30, "n"] = np.inf
    frame.loc[40, ["n", "it's"]] = None, 1e300
    reasons = detect_series(con, frame).outlier_reason.dropna().to_dict()
    assert re.fullmatch(r"it's 1e\+300 \(expected about (49|50)\d on a Saturday\)", reasons.pop(40))
    assert reasons == {
        10: "at is missing",
        20: "n is missing; it's is missing",
        30: "n is infinite",
    }


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (
            make_weekly_series().iloc[[*range(10), *range(20)]],
            {},
            'the time 2023-01-02 is repeated in "at"',
        ),
        (make_weekly_series(5), {}, "the history is too short: 5 rows"),
        (make_weekly_series(30), {"period": "year"}, "too short for period := 'year'"),
        (make_weekly_series(), {"period": "weak"}, "period must be"),
        (make_weekly_series(), {"time": "n"}, '"n" is DOUBLE, not a date or a timestamp'),
        (make_weekly_series().assign(at="noon"), {"time": "at"}, "not a date or a timestamp"),
        (make_weekly_series().assign(then=make_times(150)), {}, "needs one column of dates"),
        (make_weekly_series(), {"group_by": "at"}, "cannot be in group_by"),
        (make_weekly_series().assign(outlier_expected=1), {}, "already has a column"),
    ],
)
def test_invalid_input_raises(con, frame, options, message):
    with pytest.raises(duckdb.Error, match=re.escape(message)):
        detect_series(con, frame, **options)


def test_unscored_group_has_a_reason(con):
    parts = {
        "good": make_weekly_series(),
        "short": make_weekly_series(3),
        None: pd.concat([make_weekly_series(20)] * 2),
    }
    result = detect_series(
        con, pd.concat(part.assign(g=group) for group, part in parts.items()), group_by="g"
    )
    assert result.is_outlier.notna().tolist() == [True] * 150 + [False] * 43
    assert result.outlier_reason[150:153].str.contains("too short").all()
    assert result.outlier_reason[153:].str.contains("repeated").all()
    assert detect_series(con, make_weekly_series(0)).empty


def test_scores_are_independent_of_order_units_settings_and_other_groups(con):
    parts = [
        make_noisy_series(
            timestamps.tz_localize(None), 1000.0 * np.asarray(season), seed, noise=0.1
        ).assign(g=seed)
        for seed, (name, (timestamps, season)) in enumerate(SEASONS.items())
        if name != "summer time"
    ]
    initial_executions = set(query_state.active_executions)
    ungrouped = pd.concat(
        [detect_series(con, part, exclude="g") for part in parts], ignore_index=True
    )
    shuffled = pd.concat(parts, ignore_index=True).sample(frac=1, random_state=0)
    with duckoutlier.connect() as configured_con:
        configured_con.execute("""
            SET default_order = 'DESC'; SET integer_division = true; SET threads = 3;
            SET TimeZone = 'Asia/Kolkata'; SET preserve_insertion_order = false
        """)
        grouped = (
            detect_series(configured_con, shuffled, group_by="g")
            .set_axis(shuffled.index)
            .sort_index()
        )
    assert_frame_equal(grouped, ungrouped, check_exact=True, check_dtype=False)
    for unit in (1e-9, 1e12):
        scaled = detect_series(
            con, pd.concat(parts).assign(n=ungrouped.n.to_numpy() * unit), group_by="g"
        )
        assert_allclose(scaled.outlier_score, ungrouped.outlier_score, atol=1e-3)
    assert set(query_state.active_executions) <= initial_executions


def test_neighbor_medians_match_numpy():
    rng, sizes = np.random.default_rng(0), np.array([2, 3, 9, 40])
    segments, values = Segments(sizes), rng.normal(size=sizes.sum())
    labels = rng.integers(3, size=len(values))
    medians = np.mean(Neighbors(segments, labels).compute_medians(values, 3), axis=0)
    for i, median in enumerate(medians):
        candidates = np.flatnonzero(
            (segments.segment_ids == segments.segment_ids[i]) & (labels == labels[i])
        )
        neighbors = [*candidates[candidates < i][-3:], *candidates[candidates > i][:3]]
        assert median == pytest.approx(np.median(values[neighbors]) if neighbors else 0, abs=1e-6)


@pytest.mark.slow
@pytest.mark.newest_only
def test_real_series_meet_the_targets(con):
    measured = [
        series_quality.evaluate_detector(
            con, series_quality.flag_with_series_outliers, entry, seeds=(1, 2)
        )
        for entry in series_quality.DESIGN_SERIES
    ]
    f1, false_positive_rate, last_point_recall, last_point_false_positive_rate = np.mean(
        measured, axis=0
    )
    assert f1 >= 0.92
    assert false_positive_rate <= 0.0015
    assert last_point_recall >= 0.9
    assert last_point_false_positive_rate <= 0.007


def test_plot_shows_values_band_and_flags(con):
    frame = pd.concat(
        [make_weekly_series(seed=group).assign(shop=f"${group}$") for group in range(8)],
        ignore_index=True,
    )
    frame.loc[7 * 150 + 30, "n"] = 100
    figure = plot.series(frame, "at", group_by="shop", con=con)
    assert len(figure.axes) == 6
    assert figure.axes[0].get_title("left") == r"\$7\$"
    band, unflagged_points, flagged_points = figure.axes[0].collections
    assert flagged_points.get_offsets().tolist() == [
        [(make_times(31)[-1] - pd.Timestamp(0)).days, 100]
    ]
    assert all(map(band.get_paths()[0].contains_point, unflagged_points.get_offsets()[1:-1]))
    (counts,) = plot.series(frame[["at"]], every="day", con=con).axes
    assert counts.get_title("left") == "row_count"


@pytest.mark.parametrize("factor", [0, 0.5, 100])
def test_errors_at_a_fifth_of_the_points_are_flagged(con, factor):
    frame = make_weekly_series(365)
    error_indices = sorted(np.random.default_rng(1).choice(365, 73, replace=False).tolist())
    frame.loc[error_indices, "n"] *= factor
    flagged_indices = set(detect_flagged_indices(con, frame))
    assert flagged_indices >= set(error_indices)
    assert len(flagged_indices) <= len(error_indices) + 2


def test_stuck_run_is_flagged_and_a_step_function_is_not(con):
    frame = make_noisy_series(DAYS)
    frame.loc[200:239, "n"] = 1000
    result = detect_series(con, frame)
    assert np.flatnonzero(result.is_outlier).tolist() == list(range(200, 240))
    assert result.outlier_reason[200] == "1,000 (stuck at this value for 40 rows)"
    prices = np.repeat([100, 100.5, 101, 101.5, 102], [20, 30, 25, 300, 25])
    assert detect_flagged_indices(con, frame.assign(n=prices)) == []


def test_stray_and_repeated_times_leave_the_other_flags_unchanged(con):
    frame = make_weekly_series(90)
    frame.loc[57, "n"] /= 2
    strays = pd.DataFrame({"at": pd.to_datetime(["1970-01-01", "2200-01-01"]), "n": 1000.0})
    result = detect_series(con, pd.concat([frame, frame[20:21], strays], ignore_index=True))
    assert result.is_outlier[:91].tolist() == [index == 57 for index in range(91)]
    assert set(result.outlier_reason[91:]) == {"at is far from the other times"}


def test_time_may_be_a_year_and_other_integers_raise(con):
    frame = make_noisy_series(np.arange(1980, 2020))
    frame.loc[25, "n"] /= 2
    assert detect_flagged_indices(con, frame, time="at") == [25]
    with pytest.raises(duckdb.Error, match="most of its values are not yyyy, yyyymm or yyyymmdd"):
        detect_series(con, frame.assign(at=range(40)), time="at")
