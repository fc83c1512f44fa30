"""The scikit-learn estimators."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone, is_outlier_detector
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

import duckoutlier
from duckoutlier.sklearn import OutlierDetector, OutlierRepairer

WRONG_ROWS = [10, 20, 30]
NO_OUTLIERS_REASON = "it demands outliers in clean Gaussian clusters, where auto rightly flags none"
EXPECTED_FAILURES = {
    "check_outliers_fit_predict": NO_OUTLIERS_REASON,
    "check_outliers_train": NO_OUTLIERS_REASON,
}
"""These checks are run on a method that flags a fraction of any data."""
OMITTED_CHECKS = {
    "check_array_api_input": "it skips itself unless SCIPY_ARRAY_API is set",
    "check_methods_subset_invariance": "it runs 60 queries; a quick test scores single rows",
}


@pytest.fixture
def orders():
    """A frame with a wrong price, quantity and city in the `WRONG_ROWS`."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "city": rng.choice(["London", "Bristol"], 400),
            "method": pd.Categorical(rng.choice(["card", "cash"], 400)),
            "day": pd.Timestamp("2026-01-01") + pd.to_timedelta(rng.integers(0, 90, 400), "D"),
            "qty": rng.integers(20, 60, 400),
            "price": rng.normal(50, 5, 400).round(2).astype("float32"),
        }
    )
    frame.loc[10, "price"], frame.loc[20, "qty"], frame.loc[30, "city"] = 5000, 90_000, "Lodnon"
    frame.loc[5, ["city", "method", "day", "price"]] = None
    return frame.set_axis([f"order {number}" for number in range(400)])


def test_detector_follows_the_sign_conventions_after_pickling(orders):
    detector = pickle.loads(pickle.dumps(clone(OutlierDetector()).fit(orders)))
    expected = duckoutlier.annotate(orders)
    assert is_outlier_detector(detector)
    assert list(detector.feature_names_in_) == list(orders.columns)
    assert list(np.flatnonzero(detector.predict(orders) == -1)) == WRONG_ROWS
    assert detector.offset_ == pytest.approx(-expected.outlier_cutoff.iloc[0])
    scores = detector.score_samples(pl.from_pandas(orders))
    np.testing.assert_allclose(scores, -expected.outlier_score, atol=1e-12)
    for row in (5, 10):
        assert detector.score_samples(orders.iloc[[row]]) == pytest.approx([scores[row]])


def test_row_of_an_unseen_group_is_not_an_outlier(orders):
    detector = OutlierDetector(group_by="method", columns=[3, "price"]).fit(orders)
    new_orders = orders.iloc[[10, 10]].assign(method=["card", "cheque"])
    outlier_decision, unseen_decision = detector.decision_function(new_orders)
    assert outlier_decision < 0
    assert unseen_decision == 0


def test_repairer_keeps_the_index_the_types_and_the_other_cells(orders):
    repairer = OutlierRepairer("expected").set_output(transform="pandas")
    repaired = repairer.fit_transform(orders)
    assert list(repairer.get_feature_names_out()) == list(orders.columns)
    wrong_labels = orders.index[WRONG_ROWS]
    pd.testing.assert_frame_equal(repaired.drop(wrong_labels), orders.drop(wrong_labels))
    assert 40 < repaired.price.iloc[10] < 60
    assert repaired.city.iloc[30] == "London"

    polars_orders = pl.from_pandas(orders)
    emptied = OutlierRepairer(only="qty").fit_transform(polars_orders)
    assert emptied.schema == polars_orders.schema
    assert emptied["qty"].is_null().arg_true().to_list() == [20]


@pytest.mark.parametrize("columns", [["qty"], ["qty", "city"]])
def test_repairer_returns_an_array_for_an_array(orders, columns):
    repaired = OutlierRepairer().fit_transform(orders[columns].to_numpy())
    expected = orders.qty.mask(orders.qty == 90_000)
    np.testing.assert_array_equal(repaired[:, 0].astype(float), expected)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (OutlierDetector(columns="prise"), 'Did you mean "price"'),
        (OutlierDetector(columns=[7]), "X has 5 columns"),
        (OutlierDetector("mcd", fdr=0.1), 'no option "fdr"'),
        (OutlierRepairer("zero"), "fill must be"),
    ],
)
def test_invalid_parameter_is_a_value_error_in_fit(orders, estimator, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(orders)


def test_repairer_protects_a_regression_in_cross_validation():
    rng = np.random.default_rng(0)
    x = rng.normal(50, 5, (300, 2))
    y = x.sum(axis=1)
    x[::100, 0] *= 1000
    pipeline = make_pipeline(OutlierRepairer(), SimpleImputer(), LinearRegression())
    assert cross_val_score(pipeline, x, y, cv=2).min() > 0.9
    assert cross_val_score(LinearRegression(), x, y, cv=2).max() < 0.7


@pytest.mark.slow
@pytest.mark.newest_only
@pytest.mark.parametrize("estimator", [OutlierDetector(), OutlierRepairer()], ids=repr)
def test_estimator_checks_pass(estimator):
    for instance, check in estimator_checks.estimator_checks_generator(estimator):
        name = check.func.__name__
        if name in EXPECTED_FAILURES:
            check(OutlierDetector("mahalanobis", method_options={"alpha": 0.2}))
        elif name not in OMITTED_CHECKS:
            check(instance)
