"""Numeric cells: masking, roles, kinds, cell scores and what a repair changes."""

import numpy as np
import pandas as pd
import pytest

from tests.helpers import call_function, get_flagged_indices

ROW_COUNT = 600


def run_on_frame(con, data, function="outliers", **options):
    con.register("frame", pd.DataFrame(data))
    return call_function(con, function, "frame", **options)


def find_flagged_rows(con, data, **options):
    return get_flagged_indices(run_on_frame(con, data, **options))


def find_repaired_cells(con, frame):
    repaired = run_on_frame(con, frame, "outlier_repair")[frame.columns]
    rows, columns = np.nonzero(repaired.isna().to_numpy())
    return set(zip(rows.tolist(), frame.columns[columns], strict=True))


def format_hhmm(minutes):
    return minutes % 1440 // 60 * 100 + minutes % 60


@pytest.fixture
def sensors(rng):
    signal = rng.lognormal(3, 0.5, ROW_COUNT)
    noise = rng.normal(1, [[0.005], [0.005], [0.03]], (3, ROW_COUNT))
    return pd.DataFrame(dict(zip("abc", signal * noise * [[1], [2], [3]], strict=True)))


@pytest.mark.parametrize(
    ("inliers", "errors"),
    [
        pytest.param(np.linspace(900, 1100, 14), [95, 10.4], id="two in 16 rows"),
        pytest.param(np.tile([20, 24, 29], 15), [800, 800, 2100], id="few distinct values"),
        pytest.param(np.random.default_rng(1).normal(50, 5, 99), [90], id="8 sigma in 100 rows"),
        pytest.param([2019] * 90, [1240, 1688, 1877, 2315, 2590, 2944], id="around a constant"),
    ],
)
def test_errors_in_a_short_column_are_flagged(con, inliers, errors):
    assert find_flagged_rows(con, {"x": [*errors, *inliers]}) == list(range(len(errors)))


@pytest.mark.parametrize(
    ("usual", "others"),
    [
        pytest.param(0, np.linspace(0.05, 0.4, 60), id="discount"),
        pytest.param(1, np.repeat([2, 3, 4, 6], [35, 15, 7, 3]), id="quantity"),
        pytest.param(49.9, np.linspace(35, 48, 60), id="list price"),
        pytest.param(40, np.repeat([20, 35, 45, 50], 15), id="weekly hours"),
    ],
)
def test_a_mostly_constant_quantity_is_clean(con, usual, others):
    assert find_flagged_rows(con, {"x": [*others, *[usual] * 540]}) == []


def test_the_upper_mode_of_a_skewed_column_is_clean(con, rng):
    rates = [*rng.uniform(0.01, 0.2, 520).round(3), *[0.68] * 35, *[0.74] * 45]
    assert find_flagged_rows(con, {"rate": rates}) == []


def test_wrong_signs_within_a_category_do_not_mask_each_other(con, rng):
    region = np.arange(900) // 300
    longitude = rng.normal(np.array([-90, 15, 100])[region], 6)
    longitude[:20] *= -1
    frame = {"region": np.array(["west", "middle", "east"])[region], "longitude": longitude}
    assert find_flagged_rows(con, frame) == list(range(20))


@pytest.mark.parametrize(("signs", "error_count"), [([-1, 1], 70), ([1], 0)], ids=["errors", "fee"])
def test_a_sum_may_be_broken_often_but_only_in_both_directions(con, rng, signs, error_count):
    net, tax = rng.uniform(50, 500, (2, ROW_COUNT)).round(2)
    total = net + tax
    total[:70] += rng.choice(signs, 70) * rng.uniform(1, 3, 70)
    flagged_rows = find_flagged_rows(con, {"net": net, "tax": tax, "total": total})
    assert flagged_rows == list(range(error_count))


def test_a_negligible_difference_does_not_break_a_sum(con, rng):
    net, tax = rng.integers(1000, 50_000, (2, ROW_COUNT)) * 1.0
    total = net + tax
    total[:2] += 0.002, 5
    assert find_flagged_rows(con, {"net": net, "tax": tax, "total": total}) == [1]


def test_a_missing_main_predictor_neither_hides_an_error_nor_causes_one(con, sensors):
    con.register("history", sensors)
    con.execute("CREATE TABLE models AS FROM outlier_fit('history')")
    sensors = sensors.assign(b=np.nan)
    sensors.loc[0, "a"] *= 2.5
    con.register("new", sensors)
    assert get_flagged_indices(con.sql("FROM outlier_apply('new', 'models')").df()) == [0]


def test_rare_zeros_are_flagged_where_the_row_predicts_an_amount(con, rng):
    distance = rng.lognormal(1, 0.7, 2000).round(2)
    fare = 3 * distance * np.exp(0.1 * rng.standard_t(5, 2000))
    distance[:25] = 0
    cells = run_on_frame(con, {"distance": distance, "fare": fare}, "outlier_cells")
    zeros = cells[cells.outlier_row <= 25]
    assert zeros.outlier_column.tolist() == ["distance"] * 25
    assert set(zeros.outlier_kind) == {"placeholder"}


def test_times_of_day_wrap_at_midnight(con, rng):
    start, duration = rng.integers(1440, size=ROW_COUNT), rng.integers(20, 90, ROW_COUNT)
    frame = pd.DataFrame(
        {"start": format_hhmm(start), "end": format_hhmm(start + duration), "duration": duration}
    )
    frame.loc[0, "end"] = 2575
    roles = {"start": "time_of_day", "end": "time_of_day"}
    cells = run_on_frame(con, frame, "outlier_cells", roles=roles)
    assert cells[["outlier_row", "outlier_column"]].to_numpy().tolist() == [[1, "end"]]
    assert cells.outlier_expected[0] == format_hhmm(start[0] + duration[0])


@pytest.mark.parametrize(
    ("role", "expected"), [("number", [0]), ("identifier", []), ("category", [])]
)
def test_only_quantities_are_scored(con, sensors, role, expected):
    sensors.loc[0, "c"] = 1e7
    assert find_flagged_rows(con, sensors, roles={"c": role}) == expected


def test_a_row_scores_as_its_highest_cell_less_the_correction(con, sensors):
    sensors.loc[0, "a"] *= 1.5
    sensors.loc[1, ["b", "c"]] = -999, 1e6
    row_scores = run_on_frame(con, sensors).outlier_score[:2]
    cell_scores = run_on_frame(con, sensors, "outlier_cells").groupby("outlier_row").outlier_score
    assert (cell_scores.max() - np.log10(3)).tolist() == pytest.approx(row_scores.tolist())


def test_a_category_is_suspect_if_the_numbers_agree_on_another_level(con, rng):
    species = np.arange(ROW_COUNT) % 3
    sizes = np.array([[4, 30, 500], [25, 60, 160]])[:, species]
    mass, height = sizes * rng.uniform(1, 1.2, sizes.shape)
    names = np.array(["cat", "dog", "horse"])[species]
    names[0] = "horse"
    cells = run_on_frame(con, {"species": names, "mass": mass, "height": height}, "outlier_cells")
    columns = ["outlier_column", "outlier_kind", "outlier_expected_text"]
    assert cells[columns].to_numpy().tolist() == [["species", "dependency", "cat"]]


def test_a_repair_keeps_refunds_and_bulk_orders(con, rng):
    quantity, price = 1.0 + rng.poisson(2, 2000), rng.lognormal(3, 0.4, 2000).round(2)
    quantity[:2] = -1, 40
    orders = pd.DataFrame({"quantity": quantity, "price": price, "total": quantity * price})
    orders.loc[2, "price"] *= 100
    orders.loc[3, "total"] = -999
    assert find_flagged_rows(con, orders) == [0, 1, 2, 3]
    assert find_repaired_cells(con, orders) == {(2, "price"), (3, "total")}


def test_a_repair_keeps_two_cells_that_only_predict_each_other(con, sensors):
    pair = sensors[["a", "b"]].copy()
    pair.loc[0] = 17, 50
    assert find_flagged_rows(con, pair) == [0]
    assert find_repaired_cells(con, pair) == set()


@pytest.mark.parametrize("code_fraction", [0.4, 0.97])
def test_a_code_that_fills_much_of_a_column_counts_as_missing(con, rng, code_fraction):
    elevation = rng.normal(4900, 150, 2000).round()
    elevation[1 : int(code_fraction * 2000)] = -9999
    elevation[0] = 490_000
    assert find_flagged_rows(con, {"elevation": elevation, "area": rng.uniform(1, 9, 2000)}) == [0]


def test_values_near_a_rounded_constant_are_not_flagged(con):
    measured = [1.2, 1.0, 0.9, 1.1, 0.8, 0.99, 1.7, 1.5, 1.28, 1.19, 1.11, 1.53, 1.6, 1.4]
    assert find_flagged_rows(con, {"ratio": [19.2, *measured, *[1.3] * 180]}) == [0]
