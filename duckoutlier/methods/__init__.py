"""The registry of detection methods. To add one, declare a `Method` and list it in `METHODS`."""

from duckoutlier.core.method import Method
from duckoutlier.errors import InputError, format_suggestion
from duckoutlier.explanations.views import CELLS_VIEW, REPAIR_VIEW
from duckoutlier.methods import series
from duckoutlier.methods.boxplot import BOXPLOT
from duckoutlier.methods.column_listing import COLUMN_LISTING
from duckoutlier.methods.distance.mahalanobis import MAHALANOBIS
from duckoutlier.methods.distance.mcd import MCD
from duckoutlier.methods.distance.mve import MVE
from duckoutlier.methods.distance.mvv import MVV
from duckoutlier.methods.mlrsb import MLRSB
from duckoutlier.methods.outliers import OUTLIERS
from duckoutlier.methods.problem_summary import PROBLEM_SUMMARY
from duckoutlier.methods.regression.coefficients import COEFFICIENTS
from duckoutlier.methods.regression.diagnostics import (
    COOKS_DISTANCE,
    DFBETAS,
    DFFITS,
    INFLUENCE,
    STANDARDIZED_RESIDUALS,
    STUDENTIZED_RESIDUALS,
)
from duckoutlier.methods.regression.leverage import LEVERAGE
from duckoutlier.methods.regression.lts import LTS_RESIDUALS
from duckoutlier.methods.regression.mm import MM_RESIDUALS
from duckoutlier.methods.regression.residual_rules import RESIDUAL_HM, RESIDUAL_MAD
from duckoutlier.methods.stored_keys import KEY_MAPS
from duckoutlier.models.parameter_tree import register_key_maps

register_key_maps(KEY_MAPS)

METHODS = {
    method.name: method
    for method in (
        OUTLIERS,
        MLRSB,
        BOXPLOT,
        MAHALANOBIS,
        MCD,
        MVE,
        MVV,
        LEVERAGE,
        STANDARDIZED_RESIDUALS,
        STUDENTIZED_RESIDUALS,
        DFFITS,
        DFBETAS,
        COOKS_DISTANCE,
        RESIDUAL_MAD,
        RESIDUAL_HM,
        LTS_RESIDUALS,
        MM_RESIDUALS,
        INFLUENCE,
    )
}


VIEWS = {view.name: view.derive_method(OUTLIERS) for view in (CELLS_VIEW, REPAIR_VIEW)}
TIME_SERIES_METHODS = {method.name: method for method in series.DECLARATIONS}
ALL_DECLARATIONS = (
    METHODS
    | VIEWS
    | {PROBLEM_SUMMARY.name: PROBLEM_SUMMARY}
    | {COLUMN_LISTING.name: COLUMN_LISTING}
    | {COEFFICIENTS.name: COEFFICIENTS}
    | TIME_SERIES_METHODS
)
"""Every declaration that `outlier_methods()` lists, by the name of its SQL function."""


def get_method(name: str, include_all_functions: bool = False) -> Method:
    """Return the method with the given SQL name or alias, ignoring letter case.

    Args:
        name: A function name such as "mcd", or an alias such as "auto" (for `outliers`).
        include_all_functions: Also accept the cell views, `regression_coefficients` and the
            time series functions.

    Raises:
        InputError: If `name` is not among the accepted methods.
    """
    functions = METHODS | ALL_DECLARATIONS if include_all_functions else METHODS
    methods_by_name = {method.public_name: method for method in functions.values()} | functions
    lowercase_name = name.lower()
    if lowercase_name in methods_by_name:
        return methods_by_name[lowercase_name]
    for method in TIME_SERIES_METHODS.values():
        if lowercase_name in (method.name, method.alias):
            raise InputError(f"{method.name} cannot be used here: {method.unstorable_reason}")
    raise InputError(f'there is no method "{name}".{format_suggestion(name, methods_by_name)}')
