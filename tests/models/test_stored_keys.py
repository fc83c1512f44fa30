"""The keys of a stored model are independent of the attribute names of its fit."""

import base64
import json
import struct
from typing import NamedTuple, get_args, get_type_hints

import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from duckoutlier.errors import InputError, MethodError
from duckoutlier.methods import METHODS, get_method
from duckoutlier.methods.distance import distance_fit
from duckoutlier.methods.stored_keys import KEY_MAPS
from duckoutlier.models import packing, parameter_tree, serialization
from duckoutlier.models.parameter_tree import build_tree, get_stored_keys, map_arrays
from duckoutlier.numerics import Array
from duckoutlier.numerics.scatter import Scatter
from tests.helpers import STORABLE_METHODS, make_correlated_rows, store_models, store_table
from tests.released_models import RELEASED_MODELS_DIRECTORY


def read_released_model(format_number, method):
    path = RELEASED_MODELS_DIRECTORY / f"format_{format_number}.parquet"
    rows = pq.read_table(path, columns=["function", "model"]).to_pylist()
    return next(
        row["model"] for row in rows if row["function"] == method and "parameters" in row["model"]
    )


def collect_named_tuples(annotation):
    if not hasattr(annotation, "_fields"):
        return set().union(*map(collect_named_tuples, get_args(annotation)))
    parts = get_type_hints(annotation).values()
    return {annotation}.union(*map(collect_named_tuples, parts))


@pytest.mark.parametrize("method", STORABLE_METHODS)
def test_key_maps_cover_every_attribute_of_a_fit(method):
    fit_types = collect_named_tuples(get_type_hints(METHODS[method].fit)["return"])
    assert len(fit_types) >= 1
    for fit_type in fit_types:
        assert set(KEY_MAPS[fit_type]) == set(fit_type._fields)
        keys = list(get_stored_keys(fit_type).values())
        assert len(set(keys)) == len(keys)


def test_attribute_without_a_key_is_an_error(monkeypatch):
    monkeypatch.setitem(parameter_tree._KEY_MAPS, distance_fit.DistanceFit, {"scatter": "scatter"})
    with pytest.raises(MethodError, match=r"DistanceFit .* attributes \['cutoff'\]"):
        build_tree(distance_fit.DistanceFit(Scatter.create_empty(2), np.zeros(0)))


class RenamedDistanceFit(NamedTuple):
    """`DistanceFit` with one attribute renamed, and both in another order."""

    threshold: Array
    scatter: Scatter

    @classmethod
    def from_alpha(cls, alpha, scatter: Scatter):
        return cls(np.zeros(len(scatter.center)), scatter)


@pytest.mark.parametrize("format_number", [1, 3])
def test_released_model_opens_after_an_attribute_is_renamed(monkeypatch, format_number):
    model = read_released_model(format_number, "mahalanobis")
    (expected,) = serialization.deserialize_models([model], get_method).batches
    key_map = {"scatter": "scatter", "threshold": "cutoff"}
    monkeypatch.setitem(parameter_tree._KEY_MAPS, RenamedDistanceFit, key_map)
    monkeypatch.setattr("duckoutlier.methods.distance.mahalanobis.DistanceFit", RenamedDistanceFit)

    (actual,) = serialization.deserialize_models([model], get_method).batches

    assert isinstance(actual.fit, RenamedDistanceFit)
    assert_array_equal(actual.fit.threshold, expected.fit.cutoff)
    assert_array_equal(actual.fit.scatter.weights, expected.fit.scatter.weights)


@pytest.mark.parametrize(("format_number", "method"), [(1, "mcd"), (2, "boxplot"), (2, "outliers")])
def test_edited_model_of_an_earlier_format_is_rejected(format_number, method):
    document = json.loads(read_released_model(format_number, method))
    document.setdefault("checksum", "0" * 16)
    document["parameters"]["cutoff"] += 1
    with pytest.raises(InputError, match="it was edited"):
        serialization.deserialize_models([json.dumps(document)], get_method)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("centre", None, "a number is missing"),
        ("cutoff", "high", "could not convert"),
        ("centre", [1, 2], r"its centre are not \d+ numbers"),
    ],
)
def test_malformed_nested_parameters_are_rejected(key, value, message):
    document = json.loads(read_released_model(2, "mlrsb"))
    document["parameters"][key] = value
    with pytest.raises(InputError, match=message):
        serialization.deserialize_models([json.dumps(document)], get_method)


def test_packed_parameters_round_trip():
    tree = {
        "flags": np.array([[True, False], [False, False]]),
        "parts": [{"index": 3, "levels": np.array([["a", None], ["inf", "é"]], object)}, None],
        "bounds": np.array([[[-np.inf, 0.1]], [[1e-300, np.inf]]]),
        "counts": np.array([7, 2**53]),
        "nothing": np.zeros((2, 0, 3)),
    }
    stored = json.loads(json.dumps(packing.pack_parameters(tree, 2), allow_nan=False))
    assert base64.b64decode(stored[0]["numbers"]) == struct.pack("<5d", 1, 0, -np.inf, 0.1, 7)
    unpacked = packing.unpack_parameters(stored)
    np.testing.assert_equal(unpacked, tree)
    assert map_arrays(np.result_type, unpacked) == map_arrays(np.result_type, tree)


@pytest.mark.parametrize("method", STORABLE_METHODS)
def test_every_method_writes_the_newest_format(con, method):
    store_table(con, make_correlated_rows())
    store_models(con, method)
    assert con.sql("SELECT model->>'format' FROM m").fetchall() == [("3",)]
