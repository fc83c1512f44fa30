"""The key under which a stored model holds each attribute of a fit, as `attribute: key`.

The keys and their order are the file format: the checksum of every released model covers both.
Attributes and classes can be renamed freely, but a key must never change or move.
"""

from duckoutlier.core.factors import DigestedCodes, Factor
from duckoutlier.methods import boxplot, mlrsb
from duckoutlier.methods.distance import distance_fit
from duckoutlier.methods.outliers import (
    boosting,
    categories,
    cell_model,
    cluster_ellipsoid,
    cluster_model,
    conditional_model,
    constraints,
    fences,
    linear_model,
    model,
    numeric_categories,
    ranking,
    tails,
    transforms,
    trees,
)
from duckoutlier.methods.regression import (
    least_squares,
    leverage,
    residual_rules,
    robust_regression,
)
from duckoutlier.models.parameter_tree import KeyMap
from duckoutlier.numerics.regression_problem import RobustLinearModel
from duckoutlier.numerics.scatter import Scatter

KEY_MAPS: dict[type, KeyMap] = {
    boxplot.BoxplotFit: {"midhinge": "midhinge", "half_iqr": "half_iqr", "cutoff": "cutoff"},
    boxplot.BoxplotFitV2: {"quartiles": "box", "cutoff": "cutoff"},
    boxplot.Quartiles: {"lower_quartile": "lower_quartile", "upper_quartile": "upper_quartile"},
    mlrsb.MlrsbFit: {
        "fences": "fences",
        "inlier_count": "inliers",
        "center": "centre",
        "column_std": "spread",
        "residual_weights": "regressions",
        "best_regression": "best",
        "rounding_error": "noise",
        "cutoff": "cutoff",
    },
    mlrsb.BoxplotFences: {"lower_fence": "lower_fence", "upper_fence": "upper_fence"},
    mlrsb.BestRegression: {
        "response_index": "response",
        "r_squared": "r_squared",
        "weights": "weights",
        "intercept": "intercept",
        "is_exact": "exact",
    },
    distance_fit.DistanceFit: {"scatter": "scatter", "cutoff": "cutoff"},
    Scatter: {
        "center": "centre",
        "column_std": "spread",
        "weights": "weights",
        "residual_std": "deviation",
        "is_free": "free",
    },
    leverage.LeverageFit: {
        "scatter": "scatter",
        "row_count": "rows",
        "cutoff": "cutoff",
        "factors": "factors",
    },
    Factor: {"column_index": "position", "levels": "levels", "row_counts": "counts"},
    DigestedCodes: {"column_index": "position", "levels": "code_digests", "row_counts": "counts"},
    residual_rules.ResidualRuleFit: {
        "regression": "regression",
        "location": "location",
        "scale": "scale",
        "cutoff": "cutoff",
    },
    least_squares.LeastSquaresFit: {
        "scatter": "scatter",
        "row_count": "rows",
        "rounding_error": "noise",
        "factors": "factors",
    },
    robust_regression.RobustRegressionFit: {
        "model": "line",
        "scale": "scale",
        "cutoff": "cutoff",
        "sign": "sign",
        "factors": "factors",
    },
    RobustLinearModel: {
        "center": "centre",
        "weights": "weights",
        "column_scale": "unit",
        "rounding_error": "noise",
    },
    model.OutliersFit: {
        "cutoff": "cutoff",
        "ranking_threshold": "ranked_below",
        "max_ranking_score": "highest_rank",
        "max_score": "highest",
        "categories": "categories",
        "numeric_indices": "numbers",
        "cell_model": "cells",
        "constraints": "identities",
        "cluster_model": "clusters",
        "ranking": "remoteness",
        "identifier_indices": "identifiers",
        "roles": "roles",
    },
    categories.CategoryModel: {
        "column_index": "position",
        "vocabulary": "vocabulary",
        "labeled_level_count": "context",
        "is_flagged": "wrong",
        "corrections": "meant",
        "row_counts": None,
    },
    cell_model.CellModel: {
        "fences": "fences",
        "transform": "scale",
        "is_scored": "judged",
        "uses_log_scale": "bent",
        "marginal_tail": "tail",
        "conditional_model": "relations",
        "min_value": "lowest",
        "max_value": "highest",
        "is_integer": "whole",
    },
    fences.ColumnFences: {"lower": "low", "upper": "high"},
    transforms.ColumnTransform: {
        "origin": "origin",
        "unit": "unit",
        "rate": "rate",
        "is_mirrored": "mirrored",
        "lower_knot": "low",
        "upper_knot": "high",
        "gain": "gain",
    },
    tails.TailDistribution: {"base": "base", "power": "power", "curvature": "curvature"},
    conditional_model.ConditionalModel: {
        "uses_log_scale": "bent",
        "numeric_categories": "keys",
        "predictor": "predictor",
        "min_residual_scale": "least_spread",
        "tail": "tail",
        "correlation": "correlation",
    },
    numeric_categories.NumericCategories: {
        "time_indices": "times",
        "source_indices": "sources",
        "levels": "levels",
    },
    conditional_model.CellPredictor: {
        "linear_model": "line",
        "resolution": "grain",
        "trees": "trees",
    },
    linear_model.LinearModel: {
        "intercept": "intercept",
        "predictor_indices": "predictors",
        "slopes": "slopes",
        "effects": "effects",
        "residual_variance": "variance",
        "added_variance": "lost",
    },
    conditional_model.ResolutionModel: {
        "at_median": "at_median",
        "decay": "decay",
        "min_prediction": "lowest",
        "max_prediction": "highest",
    },
    boosting.BoostedTrees: {
        "mean_trees": "corrections",
        "scale_trees": "spreads",
        "exception_trees": "exceptions",
    },
    trees.ObliviousTree: {
        "input_indices": "inputs",
        "thresholds": "thresholds",
        "leaves": "leaves",
    },
    constraints.Constraints: {
        "weights": "weights",
        "constant": "constant",
        "tolerance": "tolerance",
        "is_product": "products",
    },
    cluster_model.ClusterModel: {
        "is_column_used": "used",
        "ellipsoids": "ellipsoids",
        "constant": "constant",
        "linear": "linear",
        "quadratic": "quadratic",
    },
    cluster_ellipsoid.ClusterEllipsoid: {
        "exists": "exists",
        "has_log_column": "curved",
        "transform": "scale",
        "center": "centre",
        "whitener": "whitener",
        "marginal_weights": "limit",
    },
    ranking.RankingModel: {
        "origin": "origin",
        "scale": "scale",
        "whitener": "whitener",
        "prototypes": "prototypes",
    },
}
