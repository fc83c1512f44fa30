"""`OutlierRepairer`, which replaces wrong cells by a stored fit."""

from collections.abc import Mapping
from typing import Any, Self

from sklearn.base import OneToOneFeatureMixin, TransformerMixin

from duckoutlier.core.columns import Column
from duckoutlier.core.options import normalize_options
from duckoutlier.explanations.views import RepairPolicy
from duckoutlier.frontends.api.annotation import repair
from duckoutlier.sklearn import containers
from duckoutlier.sklearn.base import RESULT_PREFIX, StoredFitEstimator, translate_query_errors

_REPAIR_OPTIONS = ("fill", "all_suspects", "only")


class OutlierRepairer(OneToOneFeatureMixin, TransformerMixin, StoredFitEstimator):
    """A transformer that empties the clearly wrong cells, or sets them to their expected values.

    `fit` sets `models_`, the result of `outlier_fit` as an Arrow table. A column is given by its
    name or by its index.

    Args:
        fill: "null" to empty the wrong cells, or "expected" to set them to their expected values.
        all_suspects: Change every suspect cell, and not only those that are clearly wrong.
        only: The columns that may be changed. By default, all.
        columns: The columns to check. By default, all.
        exclude: Columns to leave out.
        group_by: Columns that split the rows into groups, each of which is fitted separately.
        roles: Roles by column, in place of the inferred ones.
        fdr: The target false discovery rate. By default, 0.01.

    >>> repairer = OutlierRepairer().fit([[3.1], [4.2], [5.0], [4.4], [3.7], [4.6]])
    >>> repairer.transform([[4.0], [9000.0]]).tolist()
    [[4.0], [nan]]
    """

    def __init__(
        self,
        fill: str = "null",
        *,
        all_suspects: bool = False,
        only: Any = None,
        columns: Any = None,
        exclude: Any = None,
        group_by: Any = None,
        roles: Mapping[Any, str] | None = None,
        fdr: float | None = None,
    ) -> None:
        self.fill = fill
        self.all_suspects = all_suspects
        self.only = only
        self.columns = columns
        self.exclude = exclude
        self.group_by = group_by
        self.roles = roles
        self.fdr = fdr

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit `outliers` to the rows of `X`, which may contain wrong cells. `y` is ignored."""
        parameters = self.get_params(deep=False)
        options = {name: parameters[name] for name in parameters if name not in _REPAIR_OPTIONS}
        self._fit_models(X, "auto", options)
        # scikit-learn's convention is to reject an invalid parameter in `fit`.
        columns = [Column(name, "") for name in self._get_column_names()]
        RepairPolicy.from_arguments(columns, normalize_options(self._get_repair_options()))
        return self

    def transform(self, X: Any) -> Any:
        """Return a repaired copy of `X`. A frame keeps its type, its index and its column types.

        A column of integers or booleans that gets a missing value becomes nullable in pandas, and
        such an array becomes float64.
        """
        data = self._validate(X)
        frame = containers.to_frame(data, self._get_column_names())
        options = self._get_repair_options()
        with translate_query_errors():
            with_reasons = repair(frame, models=self.models_, prefix=RESULT_PREFIX, **options)
        repaired = containers.drop_last_column(with_reasons)
        if containers.is_frame(data):
            return containers.to_frame(repaired, containers.get_column_labels(data))
        return containers.replace_changed_cells(data, frame, repaired)

    def _get_repair_options(self) -> dict[str, Any]:
        return self._resolve_options({name: getattr(self, name) for name in _REPAIR_OPTIONS})
