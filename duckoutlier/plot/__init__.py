"""Plots of a table and its outliers. Each function returns a matplotlib figure.

They take the data and the options that `duckoutlier.detect` takes. A large table is drawn from a
sample, together with its most extreme rows.
"""

from importlib.util import find_spec

if not find_spec("matplotlib"):
    raise ModuleNotFoundError('pictures need matplotlib: install duckoutlier\'s extra "plot"')

from duckoutlier.plot.by_column import boxes, scatter_matrix
from duckoutlier.plot.by_score import distances, scores
from duckoutlier.plot.regression import diagnostics
from duckoutlier.plot.robust import outlier_map
from duckoutlier.plot.series import series

__all__ = ["boxes", "diagnostics", "distances", "outlier_map", "scatter_matrix", "scores", "series"]
