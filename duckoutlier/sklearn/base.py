"""The validation and the stored fit that both estimators share."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import duckdb
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from duckoutlier.core.columns import normalize_name
from duckoutlier.errors import InputError, strip_error_prefix
from duckoutlier.frontends.api.detection import fit_frame
from duckoutlier.io import frames
from duckoutlier.models.table import MODEL_COLUMNS
from duckoutlier.sklearn import containers

RESULT_PREFIX = "duckoutlier "
"""Keeps the names of a query's added columns apart from those of the features."""
# No method can fit one row, and scikit-learn's checks expect its own message for that.
MIN_SAMPLE_COUNT = 2
_COLUMN_OPTIONS = ("columns", "exclude", "group_by", "response", "categorical", "only")


@contextmanager
def translate_query_errors() -> Iterator[None]:
    """Raise a query's error about its input as an InputError, which is a ValueError."""
    try:
        yield
    except duckdb.InvalidInputException as error:
        raise InputError(strip_error_prefix(error)) from error


class StoredFitEstimator(BaseEstimator):
    """An estimator whose only state is `models_`, a result of `outlier_fit`."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        return tags

    def _fit_models(self, data: Any, method: str, options: Mapping[str, Any]) -> None:
        frame = containers.to_frame(self._validate(data, is_fit=True), self._get_column_names())
        options = self._resolve_options(options)
        key_names = (normalize_name(str(name)) for name in options.get("group_by", ()))
        if any(name in MODEL_COLUMNS for name in key_names):
            options["prefix"] = RESULT_PREFIX
        with translate_query_errors():
            models = fit_frame(frame, method, options)
        if not len(models):
            raise InputError("X has no rows to fit")
        self.models_ = models

    def _to_scored_frame(self, data: Any) -> Any:
        """Return validated `data` as a frame with the column names that the models have."""
        return containers.to_frame(data, self._get_column_names())

    def _validate(self, data: Any, is_fit: bool = False) -> Any:
        """Record or check the features of `data`. Return a frame as it is, or else a matrix."""
        if not is_fit:
            check_is_fitted(self, "models_")
        if containers.is_frame(data):
            # scikit-learn 1.6 finds the column names of an Arrow table, but not those of Polars 2.
            header = data.head(0).to_arrow() if frames.is_polars(data) else data
            validate_data(self, header, reset=is_fit, skip_check_array=True)
            return data
        return validate_data(
            self,
            data,
            reset=is_fit,
            # Without the type, numpy would convert a list's numbers to text beside a text.
            dtype=object if isinstance(data, list | tuple) and _has_text(data) else None,
            ensure_all_finite=False,
            ensure_min_samples=MIN_SAMPLE_COUNT if is_fit else 1,
        )

    def _get_column_names(self) -> list[str]:
        if hasattr(self, "feature_names_in_"):
            return list(self.feature_names_in_)
        return [f"x{index}" for index in range(self.n_features_in_)]

    def _resolve_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the `options` that are set, with each column index replaced by a name."""
        resolved = {name: value for name, value in options.items() if value is not None}
        column_names = self._get_column_names()
        for option in _COLUMN_OPTIONS:
            if option in resolved:
                names = containers.resolve_column_names(option, resolved[option], column_names)
                resolved[option] = names
        if isinstance(roles := resolved.get("roles"), Mapping):
            names = containers.resolve_column_names("roles", roles, column_names)
            resolved["roles"] = dict(zip(names, roles.values(), strict=True))
        return resolved


def _has_text(rows: Any) -> bool:
    nested_rows = (row for row in rows if isinstance(row, list | tuple))
    return any(isinstance(cell, str) for row in nested_rows for cell in row)
