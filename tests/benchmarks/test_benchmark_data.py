"""The inputs of the quality benchmarks. A mislabelled error would distort their figures."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

from benchmarks import public_data, real_tables, series_faults, series_quality, table_errors


@pytest.mark.parametrize(
    ("name", "error_row_count"), [("ggplot2/txhousing", 86), ("MASS/Boston", 12)]
)
@pytest.mark.parametrize(
    "error_kinds", [table_errors.DEFAULT_ERROR_KINDS, real_tables.OTHER_ERROR_KINDS], ids=len
)
def test_planted_errors_are_exactly_the_listed_cells(name, error_row_count, error_kinds):
    table = table_errors.load_table(name)
    corrupted, changed_cells = table_errors.plant_errors(table, 1, error_kinds)
    assert changed_cells.row.nunique() == error_row_count
    restored = corrupted.copy()
    for row, column, original_value in changed_cells.itertuples(index=False):
        assert corrupted.at[row, column] != original_value
        restored.at[row, column] = original_value
    assert_frame_equal(restored, table_errors.load_table(name), check_exact=True)


def test_codes_and_identifiers_are_not_measure_columns():
    values = np.arange(100)
    table = pd.DataFrame({"order_ID": values, "code": values % 20, "price": values % 21, "a": "b"})
    assert table_errors.select_measure_columns(table) == ["price"]


def test_row_without_a_score_ranks_last_and_is_not_flagged():
    is_planted = np.array([True, True, False, False])
    scores, flags = [np.inf, np.nan, 2, 1], [True, None, True, False]
    average_precision, f1 = real_tables.evaluate_detector(is_planted, scores, flags)
    assert (average_precision, f1) == pytest.approx(((1 / 1 + 2 / 4) / 2, 0.5))


def test_planted_faults_are_exactly_the_masked_points():
    series = series_faults.load_series(*series_quality.HELD_OUT_SERIES[0])
    faulty, is_planted = series_faults.plant_faults(series, 1)
    assert_array_equal(faulty.amount != series.amount, is_planted)
    empty, partial, duplicated, wrong_unit = sorted((faulty.amount / series.amount)[is_planted])
    assert (empty, wrong_unit) == (0, 100)
    assert 0.3 <= partial <= 0.7
    assert 1.5 <= duplicated <= 2


def test_faulty_prefix_differs_only_in_its_last_point():
    series = series_faults.load_series(*series_quality.HELD_OUT_SERIES[0])
    faulty_prefixes, clean_prefixes = series_faults.draw_prefixes(series, 1)
    assert len(faulty_prefixes) == 12
    for faulty, clean in zip(faulty_prefixes, clean_prefixes, strict=True):
        assert_frame_equal(clean, series.head(len(clean)))
        assert np.flatnonzero(faulty.amount != clean.amount).tolist() == [len(clean) - 1]


def test_adbench_files_are_read_in_both_formats(tmp_path):
    features, labels = np.arange(6).reshape(3, 2), np.array([0, 1, 0])
    for file_name in ("15_Hepatitis.npz", "22_magic.gamma.npz", "16_http.npz"):
        np.savez(tmp_path / file_name, X=features, y=labels)
    table = pd.DataFrame(features, columns=["x0", "x1"]).assign(label=labels)
    table.to_parquet(tmp_path / "wine.parquet")
    paths = public_data.find_adbench_files(tmp_path)
    assert list(paths) == ["hepatitis", "magic_gamma", "wine"]
    for path in paths.values():
        read_features, is_anomaly = public_data.read_adbench_file(path)
        assert_array_equal(read_features, features)
        assert is_anomaly.tolist() == [False, True, False]
