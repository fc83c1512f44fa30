"""The sample that a method receives from a large group."""

import numpy as np
import pytest
from scipy.stats import chisquare, geom

from duckoutlier.core.columns import ColumnKind
from duckoutlier.core.fit_context import FitContext, Sample
from duckoutlier.engines.duckdb import binding
from duckoutlier.engines.sql import groups
from tests.authoring import make_center_fit
from tests.helpers import call_function, make_correlated_rows, store_table

ROW_COUNT, SAMPLE_SIZE = 40_000, 2000


@pytest.fixture
def draw_sample(con, register_method, monkeypatch):
    """A function that returns the sample that a method receives from an array and extra columns."""
    samples = []

    def fit(rows: FitContext):
        def estimate_sample(sample: Sample):
            samples.append(sample.values[0].T)
            return make_center_fit(np.zeros((1, rows.column_count)))

        return rows.estimate_from_sample(
            SAMPLE_SIZE, estimate_sample, make_center_fit(np.zeros((0, rows.column_count)))
        )

    register_method(fit, kinds=tuple(ColumnKind), allows_missing=True)

    def draw_sample(x, is_out_of_core=False, **extra_columns):
        monkeypatch.setattr(
            groups, "get_max_in_memory_rows", lambda _: 0 if is_out_of_core else 2 * ROW_COUNT
        )
        binding._write_query.cache_clear()
        store_table(con, x, **extra_columns)
        call_function(con, "custom")
        return samples.pop()

    return draw_sample


def make_tables():
    rng = np.random.default_rng(0)
    x = make_correlated_rows(ROW_COUNT, 3)
    return {
        "smooth": x,
        "rounded": np.round(x, 1),
        "gaps": np.where(rng.random(x.shape) < 0.2, np.nan, x),
        "mostly one row": np.where(rng.random((ROW_COUNT, 1)) < 0.7, 1.0, x),
        "mostly zeros": np.where(rng.random(x.shape) < 0.99, 0, x),
        "wild": np.where(rng.random(x.shape) < 0.05, 1e300, x),
    }


@pytest.mark.parametrize("name", make_tables())
def test_sample_is_unbiased_and_independent_of_engine_order_and_null_rows(draw_sample, name):
    x = make_tables()[name]
    sample = draw_sample(x)
    assert abs(len(sample) - SAMPLE_SIZE) < 4 * SAMPLE_SIZE**0.5
    for part in (sample, sample[: SAMPLE_SIZE // 4]):
        for threshold in (-1, 0, 1):
            expected_fraction = np.mean(x[:, 0] <= threshold)
            assert abs(np.mean(part[:, 0] <= threshold) - expected_fraction) < 2 / len(part) ** 0.5
    reversed_with_null_rows = np.vstack([np.full((9000, 3), np.nan), x[::-1]])
    for is_out_of_core in (False, True):
        assert np.array_equal(
            draw_sample(reversed_with_null_rows, is_out_of_core), sample, equal_nan=True
        )


def create_keys(kind, row_count):
    """Return key columns of the given `kind`. A row's keys do not depend on `row_count`."""
    index = np.arange(row_count)
    days = np.datetime64("2020-01-01") + index // 400
    return {
        "none": {},
        "few categories": {"colour": np.array(["red", "green", "blue"])[index % 3]},
        "few days": {"day": days},
        "identifier": {"order_id": index - 1000},
        "time": {"created_at": np.datetime64("2020-01-01", "us") + index * 60_000_000},
        "text": {"code": np.char.add("é-", index.astype(str))},
        "day and identifier": {"day": days, "store_id": index % 400},
        "day and text": {"day": days, "store": (index % 400).astype(str)},
    }[kind]


UNIQUE_KEYS = ["identifier", "time", "text", "day and identifier", "day and text"]


@pytest.mark.parametrize("kind", UNIQUE_KEYS)
def test_sample_by_keys_is_uniform_and_independent_of_units_order_and_engine(draw_sample, kind):
    x = np.column_stack([np.arange(ROW_COUNT), np.round(make_correlated_rows(ROW_COUNT, 2), 2)])
    keys, unit, origin = create_keys(kind, ROW_COUNT), [1 / 60, 1e-170, 1.609], [0, 0, 273.15]
    sample = draw_sample(x, **keys)[:, :3]

    assert abs(len(sample) - SAMPLE_SIZE) < 4 * SAMPLE_SIZE**0.5
    for period in (ROW_COUNT, 400, 10):
        counts = np.bincount((sample[:, 0] % period * 10 // period).astype(int), minlength=10)
        assert chisquare(counts).pvalue > 1e-3
    reversed_keys = {name: values[::-1].copy() for name, values in keys.items()}
    for is_out_of_core in (False, True):
        converted = draw_sample((x * unit + origin)[::-1], is_out_of_core, **reversed_keys)[:, :3]
        assert np.allclose((converted - origin) / unit, sample)


@pytest.mark.parametrize("kind", ["none", "few categories", "few days", *UNIQUE_KEYS])
def test_appending_rows_replaces_a_proportionate_part(draw_sample, kind):
    row_count = ROW_COUNT + ROW_COUNT // 50
    x = np.column_stack([np.arange(row_count), make_correlated_rows(row_count, 2)])
    before, after = (
        set(draw_sample(x[:count], **create_keys(kind, count))[:, 0])
        for count in (ROW_COUNT, row_count)
    )

    assert len(before - after) < 0.04 * SAMPLE_SIZE
    assert 0 < len(after - before) < 0.04 * SAMPLE_SIZE
    assert min(after - before) >= ROW_COUNT


@pytest.mark.parametrize(
    "values",
    [np.arange(ROW_COUNT), 1.7e9 + 60 * np.arange(ROW_COUNT), 1e-200 * np.arange(ROW_COUNT)],
)
def test_evenly_spaced_numbers_are_sampled_without_a_pattern(draw_sample, values):
    indices = np.sort(np.searchsorted(values, draw_sample(values[:, None])[:, 0]))

    gaps = np.diff(indices)
    quartile_counts = np.histogram(gaps, [0, 6.5, 14.5, 27.5, np.inf])[0]
    probabilities = np.diff([0, *geom.cdf([6, 14, 27], SAMPLE_SIZE / ROW_COUNT), 1])
    assert chisquare(quartile_counts, probabilities * len(gaps)).pvalue > 1e-3


def test_constant_column_does_not_change_the_sample(draw_sample):
    x, keys = make_correlated_rows(ROW_COUNT, 2), create_keys("day and text", ROW_COUNT)
    constants = {"region": ["north"] * ROW_COUNT, "tenant_id": np.full(ROW_COUNT, 7)}
    assert np.array_equal(draw_sample(x, **constants, **keys)[:, :2], draw_sample(x, **keys)[:, :2])


def test_categories_are_sampled_proportionally(draw_sample):
    colours = np.resize(np.array(["red"] * 6 + ["Red", "", "é", None], object), ROW_COUNT)
    sample = draw_sample(np.ones((ROW_COUNT, 1)), colour=colours)
    level_counts = np.bincount(np.nan_to_num(sample[:, 1], nan=4).astype(int))
    assert level_counts.tolist() == [200, 200, 1200, 200, 200]
    assert np.array_equal(
        draw_sample(np.ones((ROW_COUNT, 1)), True, colour=colours), sample, equal_nan=True
    )


def test_small_group_is_sampled_completely_in_a_canonical_order(draw_sample):
    x = make_correlated_rows(SAMPLE_SIZE, 3)
    sample = draw_sample(x)
    assert np.array_equal(np.sort(sample, axis=0), np.sort(x, axis=0))
    assert np.array_equal(draw_sample(x[::-1], is_out_of_core=True), sample)
