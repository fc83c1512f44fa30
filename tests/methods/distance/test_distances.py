"""The distance methods mahalanobis, mcd, mve and mvv, compared with R."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import chi2
from sklearn.covariance import MinCovDet

from tests.helpers import (
    call_function,
    compute_squared_distances,
    get_flag_mask,
    get_flagged_indices,
    make_correlated_rows,
    run_on_array,
)
from tests.reference import (
    REFERENCE_SETS,
    get_column_set_results,
    load_results,
    parametrize_data_sets,
)

pytestmark = pytest.mark.tables_only


def iterate_reference_cases(con, get_reference_path, name, method, **options):
    """Yield R's results, the complete rows and the result of `method`, for each column set."""
    path, expected = get_reference_path(name), load_results(name)
    for reference in get_column_set_results(expected):
        result = call_function(con, method, path, columns=reference["columns"], **options)
        x = pd.read_csv(path).dropna()[reference["columns"]].to_numpy(float)
        yield reference, x, result.dropna(subset="is_outlier")


def recover_raw_subset(x, result, h):
    """Return the indices of the `h` rows whose mean and covariance give the raw distances.

    The scores give the centre and the covariance, and those are linear in the rows' membership.
    """
    z = (x - x.mean(0)) / x.std(0)
    squared_scores = result.outlier_score.to_numpy() ** 2
    nearest_indices = np.argsort(squared_scores)[:h]
    subset_distances = compute_squared_distances(z, nearest_indices)
    assert_allclose(
        squared_scores, subset_distances * squared_scores.sum() / subset_distances.sum(), rtol=1e-6
    )
    return nearest_indices


@pytest.mark.usefixtures("both_fit_modes")
@parametrize_data_sets(REFERENCE_SETS)
def test_mahalanobis_matches_r(con, get_reference_path, name):
    for reference, _, result in iterate_reference_cases(
        con, get_reference_path, name, "mahalanobis"
    ):
        assert_allclose(result.outlier_score**2, reference["mahalanobis"]["d2"], rtol=1e-8)
        assert_allclose(result.outlier_cutoff**2, reference["chi2_975"])
        assert [row + 1 for row in get_flagged_indices(result)] == reference["mahalanobis"][
            "flagged"
        ]


@parametrize_data_sets(REFERENCE_SETS, exclude=["boq"])
def test_mcd_determinant_and_distances_match_covmcd(con, get_reference_path, name):
    raw_cases = iterate_reference_cases(con, get_reference_path, name, "mcd", raw=True)
    reweighted_cases = iterate_reference_cases(con, get_reference_path, name, "mcd")
    for (reference, x, result), (*_, reweighted_result) in zip(
        raw_cases, reweighted_cases, strict=True
    ):
        expected = reference["mcd"]
        log_determinant = np.linalg.slogdet(
            np.cov(x[recover_raw_subset(x, result, expected["h"])].T)
        )[1]
        assert log_determinant <= min(expected["logdet_default_500"]) + 1e-8
        if "exhaustive" in reference:
            assert log_determinant == pytest.approx(reference["exhaustive"]["mcd_logdet"], abs=1e-8)
        if log_determinant == pytest.approx(expected["logdet"], abs=1e-8):
            assert_allclose(reweighted_result.outlier_score**2, expected["d2"], rtol=1e-6)


@pytest.mark.parametrize("name", ["coleman", "delivery", "longley", "stackloss", "wood"])
def test_mvv_reaches_the_exhaustive_optimum(con, get_reference_path, name):
    for reference, x, result in iterate_reference_cases(
        con, get_reference_path, name, "mvv", raw=True
    ):
        best_subset = np.array(reference["exhaustive"]["mvv_best"]) - 1
        assert_allclose(
            result.outlier_score**2, compute_squared_distances(x, best_subset), rtol=1e-6
        )


@parametrize_data_sets(REFERENCE_SETS, exclude=["boq"])
def test_mve_volume_is_at_most_that_of_r(con, get_reference_path, name):
    for reference, x, result in iterate_reference_cases(
        con, get_reference_path, name, "mve", raw=True
    ):
        # The scores are a quadratic form in the rows, from which its determinant can be read.
        z = np.column_stack([np.ones(len(x)), (x - x.mean(0)) / x.std(0)])
        i, j = np.tril_indices(z.shape[1])
        squared_scores, h = result.outlier_score.to_numpy() ** 2, reference["mve"]["h"]
        if len(x) < len(i):
            subsets = iterate_single_swaps(np.argsort(squared_scores), h)
            best_subset = min(
                subsets,
                key=lambda rows: np.ptp(
                    np.log(compute_squared_distances(x, rows) / squared_scores)
                ),
            )
            squared_scores = compute_squared_distances(x, best_subset)
            log_determinant = np.linalg.slogdet(np.cov(x[best_subset].T))[1]
        else:
            quadratic_form = np.zeros((z.shape[1],) * 2)
            quadratic_form[i, j] = np.linalg.lstsq(z[:, i] * z[:, j], squared_scores)[0]
            log_determinant = (
                2 * np.log(x.std(0)).sum()
                - np.linalg.slogdet((quadratic_form + quadratic_form.T)[1:, 1:] / 2)[1]
            )
        log_volume = (log_determinant + x.shape[1] * np.log(np.sort(squared_scores)[h - 1])) / 2
        assert log_volume <= reference["mve"]["log_volume"] + 1e-6


def iterate_single_swaps(order, h):
    """Yield `order[:h]`, and every subset that differs from it in one row."""
    yield order[:h]
    for leaving in range(h):
        for entering in order[h:]:
            yield np.append(np.delete(order[:h], leaving), entering)


def test_mve_reweighted_distances_match_covmve(con, get_reference_path):
    reference, _, result = next(iterate_reference_cases(con, get_reference_path, "wood", "mve"))
    assert_allclose(result.outlier_score**2, reference["mve"]["d2"], rtol=1e-6)


@pytest.mark.usefixtures("both_fit_modes")
@pytest.mark.parametrize("method", ["mcd", "mve", "mvv"])
def test_robust_methods_flag_the_masked_outliers_of_hbk(con, get_reference_path, method):
    result = call_function(con, method, get_reference_path("hbk"), exclude="Y")
    assert get_flagged_indices(result) == list(range(14))


@pytest.mark.shared_data
def test_boq_is_an_exact_fit(con, get_reference_path):
    result = call_function(con, "mcd", get_reference_path("boq"))
    is_off_hyperplane = np.isinf(result.outlier_score)
    assert 0 < is_off_hyperplane.sum() <= 25 - 17
    assert result.outlier_reason[is_off_hyperplane].str.contains("exact fit").all()


def test_full_support_without_corrections_is_mahalanobis(con):
    x = make_correlated_rows()
    result = run_on_array(con, "mcd", x, support_fraction=1, raw=True, alpha=0.1)
    assert_allclose(result.outlier_score**2, compute_squared_distances(x))
    assert_allclose(result.outlier_cutoff**2, chi2.ppf(0.9, 4))


@pytest.mark.slow
def test_mcd_agrees_with_scikit_learn(con):
    x = make_correlated_rows(3000, 5, outlier_count=600)
    expected = MinCovDet(random_state=0).fit(x).dist_
    assert np.corrcoef(run_on_array(con, "mcd", x).outlier_score ** 2, expected)[0, 1] > 0.9999


@pytest.mark.newest_only
@pytest.mark.slow
@pytest.mark.parametrize("method", ["mcd", "mve", "mvv"])
@pytest.mark.parametrize(("row_count", "column_count"), [(300_000, 3), (6000, 40)])
def test_large_tables_flag_alpha_of_the_clean_rows(con, method, row_count, column_count):
    outlier_count = row_count // 10
    is_flagged = get_flag_mask(
        run_on_array(
            con, method, make_correlated_rows(row_count, column_count, outlier_count=outlier_count)
        )
    )
    assert is_flagged[:outlier_count].all()
    # MVE's consistency factor, as in R, treats rejected outliers as the tail of the clean rows.
    assert (0.003 if method == "mve" else 0.018) < is_flagged[outlier_count:].mean() < 0.035
