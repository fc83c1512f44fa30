"""`OutlierDetector`, which flags rows by a stored fit."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn.base import OutlierMixin

from duckoutlier.frontends.api.detection import run_on_frame
from duckoutlier.numerics import Array
from duckoutlier.sklearn import containers
from duckoutlier.sklearn.base import RESULT_PREFIX, StoredFitEstimator, translate_query_errors

# Metrics reject an infinite score. This bound also fits the float32 input of a tree.
MAX_MARGIN = 1e38


class OutlierDetector(OutlierMixin, StoredFitEstimator):
    """An outlier detector for arrays and for frames with text, dates and missing values.

    `fit` sets `models_`, the result of `outlier_fit` as an Arrow table, and `offset_`, the negated
    cutoff. A column is given by its name or by its index.

    Args:
        method: "auto" for the recommended detector, or a storable method such as "mcd".
        columns: The columns to check. By default, all that the method reads.
        exclude: Columns to leave out.
        group_by: Columns that split the rows into groups, each of which is fitted separately.
        response: The column to predict, for the regression methods.
        roles: For "auto", roles by column, in place of the inferred ones.
        fdr: For "auto", the target false discovery rate. By default, 0.01.
        method_options: The method's other options, such as `{"alpha": 0.001}`.

    >>> detector = OutlierDetector("boxplot").fit([[3.0], [4.0], [5.0], [4.0], [3.0]])
    >>> detector.predict([[4.0], [90.0]]).tolist()
    [1, -1]
    """

    def __init__(
        self,
        method: str = "auto",
        *,
        columns: Any = None,
        exclude: Any = None,
        group_by: Any = None,
        response: str | int | None = None,
        roles: Mapping[Any, str] | None = None,
        fdr: float | None = None,
        method_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.method = method
        self.columns = columns
        self.exclude = exclude
        self.group_by = group_by
        self.response = response
        self.roles = roles
        self.fdr = fdr
        self.method_options = method_options

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the method to the rows of `X`, which may contain outliers. `y` is ignored."""
        options = self.get_params(deep=False)
        method, method_options = options.pop("method"), options.pop("method_options")
        self._fit_models(X, str(method), {**options, **(method_options or {})})
        *_, cutoff_column, _ = self.models_.columns
        cutoffs = cutoff_column.to_numpy()
        finite_cutoffs = cutoffs[np.isfinite(cutoffs)]
        self.offset_ = -float(np.median(finite_cutoffs)) if len(finite_cutoffs) else 0.0
        return self

    def score_samples(self, X: Any) -> Array:
        """Return each row's negated `outlier_score`, so that a lower value is more abnormal.

        With `group_by`, each group's scores are shifted so that its cutoff is at `offset_`. A row
        that cannot be scored gets `offset_`.
        """
        frame = containers.to_frame(self._validate(X), self._get_column_names())
        margin_sql = f'"{RESULT_PREFIX}outlier_cutoff" - "{RESULT_PREFIX}outlier_score"'
        with translate_query_errors():
            options = {"models": self.models_, "prefix": RESULT_PREFIX}
            result = run_on_frame(frame, "auto", options).result
            margins = result.select(margin_sql).to_arrow_table()[0].to_numpy()
        return self.offset_ + np.clip(np.nan_to_num(margins), -MAX_MARGIN, MAX_MARGIN)

    def decision_function(self, X: Any) -> Array:
        """Return `score_samples(X) - offset_`, which is negative for an outlier."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> Array:
        """Return -1 for each outlier, and 1 for each other row."""
        return np.where(self.decision_function(X) < 0, -1, 1)
