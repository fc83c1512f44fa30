"""Reference implementations of each detector's flags, as speed baselines.

The implementation "library" uses the usual Python library. The implementation "numpy" is written
directly in numpy, and handles neither rank deficiency nor rounding errors. `x` has shape
(columns, rows), and the response of a regression is x[0]. A `flag_` function returns one boolean
for each row.

    python -m benchmarks.peers IMPLEMENTATION METHOD INPUT OUTPUT

is the baseline for the command line. Libraries are imported inside the functions, so that this
command's time includes only the imports that METHOD needs.
"""

import sys
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import chdtri, stdtrit


def compute_inlier_mask(x):
    """Return the mask of the rows whose values are all inside Tukey's fences."""
    q1, q3 = np.quantile(x, [0.25, 0.75], axis=1)[:, :, None]
    return ((x >= q1 - 1.5 * (q3 - q1)) & (x <= q3 + 1.5 * (q3 - q1))).all(0)


def flag_mlrsb(x):
    is_inlier = compute_inlier_mask(x)
    inliers = x[:, is_inlier]
    covariance = np.cov(inliers)
    precision = np.linalg.inv(covariance)
    inflation_factors = precision.diagonal() * covariance.diagonal()
    weights = precision[np.argmax(inflation_factors > inflation_factors.max() * (1 - 1e-9))]
    absolute_residuals = np.abs(weights @ x - weights @ inliers.mean(1))
    return absolute_residuals > absolute_residuals[is_inlier].max()


def orthonormalize_columns(x):
    """Return the centered columns in an orthonormal basis, and the change-of-basis matrix."""
    x = x - x.mean(1, keepdims=True)
    basis = np.linalg.inv(np.linalg.cholesky(x @ x.T))
    return basis @ x, basis


def compute_leverages(z):
    """Return the hat matrix's diagonal for the orthonormal columns `z` and an intercept."""
    return np.einsum("ij,ij->j", z, z) + 1 / z.shape[1]


def flag_mahalanobis(x):
    column_count, row_count = x.shape
    leverages = compute_leverages(orthonormalize_columns(x)[0])
    return (leverages - 1 / row_count) * (row_count - 1) > chdtri(column_count, 0.025)


def flag_leverage(x):
    return compute_leverages(orthonormalize_columns(x)[0]) > 2 * (len(x) + 1) / x.shape[1]


def flag_leverage_statsmodels(x):
    # Leverage does not depend on the response, so a copy of the first column serves as one.
    _, leverages, _ = compute_influence_statsmodels(np.vstack([x[0], x]))
    return leverages > 2 * (len(x) + 1) / x.shape[1]


def compute_residuals(x):
    centered = x - x.mean(1, keepdims=True)
    products = centered @ centered.T
    return np.append(1, -np.linalg.solve(products[1:, 1:], products[1:, 0])) @ centered


def compute_influence(x):
    """Return standardized residuals, leverages, and a function for the design's pseudo-inverse."""
    k, n = x.shape
    z, basis = orthonormalize_columns(x[1:])
    residuals = x[0] - x[0].mean() - (z @ x[0]) @ z
    leverages = compute_leverages(z)

    def compute_pseudo_inverse():
        return np.vstack([-basis @ x[1:].mean(1), basis.T]) @ z + np.eye(k, 1) / n

    standardized = residuals / np.sqrt(residuals @ residuals / (n - k) * (1 - leverages))
    return standardized, leverages, compute_pseudo_inverse


def fit_ols(x):
    from statsmodels.regression.linear_model import OLS

    return OLS(x[0], np.column_stack([np.ones(x.shape[1]), x[1:].T]), hasconst=True).fit()


def compute_influence_statsmodels(x):
    """Return the same as `compute_influence`, from statsmodels."""
    influence = fit_ols(x).get_influence()
    pseudo_inverse = influence.results.model.pinv_wexog
    return influence.resid_studentized_internal, influence.hat_matrix_diag, lambda: pseudo_inverse


def flag_diagnostic(method, influence_function, x):
    """Flag rows by the diagnostic `method`, in closed form: statsmodels would refit for each row.

    Args:
        influence_function: `compute_influence` or `compute_influence_statsmodels`.
    """
    k, n = x.shape
    r, h, compute_pseudo_inverse = influence_function(x)
    if method == "standardized_residuals":
        return np.abs(r) > 3
    if method == "cooks_distance":
        return r * r * h / (1 - h) / k > 1
    t = np.abs(r) * np.sqrt((n - k - 1) / (n - k - r * r))
    if method == "studentized_residuals":
        return t > 3
    if method == "dffits":
        return t * np.sqrt(h / (1 - h)) > 2 * np.sqrt(k / n)
    pseudo_inverse = compute_pseudo_inverse()
    norms = np.sqrt(np.einsum("ij,ij->i", pseudo_inverse, pseudo_inverse))
    sensitivities = np.abs(pseudo_inverse) / norms[:, None]
    return sensitivities.max(0) * t / np.sqrt(1 - h) > 2 / np.sqrt(n)


def flag_residual_mad(residual_function, x):
    absolute_residuals = np.abs(residual_function(x))
    deviations = absolute_residuals - np.median(absolute_residuals)
    return deviations * 0.6745 / np.median(np.abs(deviations)) > np.sqrt(chdtri(1, 0.025))


def flag_residual_hm(residual_function, x):
    n = x.shape[1]
    absolute_residuals = np.abs(residual_function(x))
    deviations = absolute_residuals - 1 / np.mean(1 / absolute_residuals)
    return deviations / np.sqrt(deviations @ deviations / (n - 1)) > stdtrit(n - 1, 0.975)


def flag_empirical_covariance(x):
    from sklearn.covariance import EmpiricalCovariance

    n = x.shape[1]
    return EmpiricalCovariance().fit(x.T).mahalanobis(x.T) * (n - 1) / n > chdtri(len(x), 0.025)


def flag_min_cov_det(x):
    from sklearn.covariance import MinCovDet

    return MinCovDet(random_state=0).fit(x.T).dist_ > chdtri(len(x), 0.025)


def flag_isolation_forest(x):
    from sklearn.ensemble import IsolationForest

    return IsolationForest(random_state=0).fit_predict(x.T) < 0


def flag_robust_linear_model(x):
    """Flag rows by an M-estimate, since statsmodels has no LTS.

    It does less work than `lts_residuals` and `mm_residuals`, which search over random subsets.
    """
    from statsmodels.robust.norms import TukeyBiweight
    from statsmodels.robust.robust_linear_model import RLM

    fit = RLM(x[0], np.column_stack([np.ones(x.shape[1]), x[1:].T]), TukeyBiweight()).fit()
    return np.abs(fit.resid) > 2.2414 * fit.scale


DIAGNOSTICS = (
    "standardized_residuals",
    "studentized_residuals",
    "dffits",
    "dfbetas",
    "cooks_distance",
)
NUMPY_PEERS = {
    "mlrsb": flag_mlrsb,
    "boxplot": lambda x: ~compute_inlier_mask(x),
    "mahalanobis": flag_mahalanobis,
    "leverage": flag_leverage,
    **{name: partial(flag_diagnostic, name, compute_influence) for name in DIAGNOSTICS},
    "residual_mad": partial(flag_residual_mad, compute_residuals),
    "residual_hm": partial(flag_residual_hm, compute_residuals),
}
LIBRARY_PEERS = {
    "outliers": flag_isolation_forest,
    **dict.fromkeys(["mcd", "mve", "mvv"], flag_min_cov_det),
    # numpy is the usual library for mlrsb and boxplot.
    "mlrsb": flag_mlrsb,
    "boxplot": NUMPY_PEERS["boxplot"],
    "mahalanobis": flag_empirical_covariance,
    "leverage": flag_leverage_statsmodels,
    **{name: partial(flag_diagnostic, name, compute_influence_statsmodels) for name in DIAGNOSTICS},
    "residual_mad": partial(flag_residual_mad, lambda x: fit_ols(x).resid),
    "residual_hm": partial(flag_residual_hm, lambda x: fit_ols(x).resid),
    **dict.fromkeys(["lts_residuals", "mm_residuals"], flag_robust_linear_model),
}
IMPLEMENTATIONS = {"library": LIBRARY_PEERS, "numpy": NUMPY_PEERS}


def flag_frame(implementation, method, frame):
    """Flag the rows of `frame` by its columns x0, x1, .... Rows with a null are not flagged.

    The rows are grouped by `store_id` if that column exists. The peer of `outliers` also reads
    `kind` and `day`, as `outliers` does.
    """
    x = frame.filter(regex=r"^x\d").to_numpy(float, na_value=np.nan).T
    is_complete = ~np.isnan(x).any(0)
    if method == "outliers" and "kind" in frame:
        days = pd.to_datetime(frame["day"]).to_numpy().astype(float)
        x = np.vstack([x, pd.factorize(frame["kind"])[0], days])
    if "store_id" in frame:
        groups = [rows[is_complete[rows]] for rows in frame.groupby("store_id").indices.values()]
    else:
        groups = [slice(None) if is_complete.all() else is_complete]
    is_flagged = np.zeros(len(frame), bool)
    for rows in groups:
        is_flagged[rows] = IMPLEMENTATIONS[implementation][method](x[:, rows])
    return is_flagged


def main(implementation, method, input_path, output_path):
    if input_path.endswith("csv"):
        frame = pd.read_csv(input_path, engine="pyarrow")
    else:
        frame = pd.read_parquet(input_path)
    frame.assign(is_outlier=flag_frame(implementation, method, frame)).to_parquet(output_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
