"""The list of the table functions that `register` adds to a connection."""

from functools import partial

from duckoutlier.core.method import ACCEPTANCE_OPTIONS, COMMON_OPTIONS, NAMING_OPTIONS, Method
from duckoutlier.engines.duckdb import apply, planner
from duckoutlier.engines.duckdb.binding import BoundCall, TableFunction
from duckoutlier.engines.duckdb.summary import SUMMARY_FUNCTION
from duckoutlier.engines.duckdb.timeseries import series
from duckoutlier.engines.sql.quoting import join_commas, quote_string
from duckoutlier.explanations.views import CELLS_VIEW, REPAIR_VIEW, CellView
from duckoutlier.methods import ALL_DECLARATIONS, METHODS, VIEWS, get_method
from duckoutlier.methods.column_listing import COLUMN_LISTING
from duckoutlier.methods.regression.coefficients import COEFFICIENTS

_ALL_PARAMETERS = list(
    dict.fromkeys(name for method in METHODS.values() for name in method.parameter_names)
)


def _write_method_row(method: Method) -> str:
    """Return the VALUES row that describes `method` in `outlier_methods`."""
    method_options = {option.name: option for option in method.options}
    option_structs = []
    for name in method.parameter_names:
        if name in method_options:
            default, help_text = method_options[name].default, method_options[name].help
        else:
            default, help_text = None, (COMMON_OPTIONS | NAMING_OPTIONS)[name]
        default_sql = "NULL::VARCHAR" if default is None else quote_string(str(default).lower())
        help_sql = quote_string(help_text)
        option_structs.append(f"{{name: '{name}', \"default\": {default_sql}, help: {help_sql}}}")
    texts = map(quote_string, (method.name, method.public_name, method.description))
    option_list = f"[{join_commas(option_structs)}]"
    is_storable = not method.unstorable_reason
    return f"({join_commas(texts, option_list, str(is_storable))})"


def _write_methods_query(call: BoundCall) -> str:
    """Return the statement that answers a call of `outlier_methods`."""
    name = call.arguments["method"]
    methods = (
        ALL_DECLARATIONS.values()
        if name is None
        else [get_method(str(name), include_all_functions=True)]
    )
    rows = join_commas(map(_write_method_row, methods))
    return f'FROM (VALUES {rows}) AS methods("function", method, purpose, options, storable)'


def create_detector_function(method: Method) -> TableFunction:
    """Declare the table function that fits `method` and scores the source's rows."""
    return TableFunction(
        method.name,
        ["source"],
        method.parameter_names,
        partial(planner.write_detector_query, method),
    )


def _create_view_function(view: CellView) -> TableFunction:
    write_view = partial(planner.write_view_query, view, get_method("auto"))
    return TableFunction(view.name, ["source"], VIEWS[view.name].parameter_names, write_view)


TABLE_FUNCTIONS = (
    *map(create_detector_function, METHODS.values()),
    *map(_create_view_function, (CELLS_VIEW, REPAIR_VIEW)),
    TableFunction(
        COLUMN_LISTING.name, ["source"], COLUMN_LISTING.parameter_names, planner.write_columns_query
    ),
    TableFunction(
        COEFFICIENTS.name,
        ["source"],
        COEFFICIENTS.parameter_names,
        planner.write_coefficients_query,
    ),
    SUMMARY_FUNCTION,
    *series.TIME_SERIES_FUNCTIONS,
    TableFunction("outlier_fit", ["source"], ["method", *_ALL_PARAMETERS], planner.write_fit_query),
    TableFunction(
        planner.FINDINGS_FUNCTION,
        ["source"],
        list(dict.fromkeys(["method", *_ALL_PARAMETERS, *VIEWS[REPAIR_VIEW.name].parameter_names])),
        planner.write_findings_query,
    ),
    TableFunction(
        "outlier_apply",
        ["source", "models"],
        ["prefix", *ACCEPTANCE_OPTIONS],
        apply.write_apply_query,
    ),
    # Without a parameter, DuckDB 1.5 would run this macro on creation, which would import pandas.
    TableFunction("outlier_methods", [], ["method"], _write_methods_query),
)
