"""The migration of stored models of format 1, which have no cell model.

The keys of `parameters` belong to that file format, and must never be renamed.
"""

import numpy as np

from duckoutlier.methods.outliers.cluster_ellipsoid import ClusterEllipsoid
from duckoutlier.methods.outliers.cluster_model import ClusterModel
from duckoutlier.methods.outliers.constraints import Constraints
from duckoutlier.methods.outliers.model import OutliersFit
from duckoutlier.methods.outliers.ranking import RankingModel
from duckoutlier.methods.outliers.transforms import ColumnTransform
from duckoutlier.numerics import Array


def from_format_1(parameters: dict[str, Array]) -> OutliersFit:
    """Convert the stored `parameters` to a fit. Its scores remain distances instead of -log10(p),
    so it reproduces the scores and flags of the release that stored it."""
    cutoff = parameters["cutoff"]
    group_count, column_count = parameters["rank_origin"].shape
    has_cluster = parameters["cluster_share"] > 0
    cluster_count = max(has_cluster.sum(1).max(initial=0), 1)
    ellipsoids = tuple(
        ClusterEllipsoid(
            exists=has_cluster[:, index],
            has_log_column=has_cluster[:, index],
            transform=_read_transform(parameters, index),
            center=parameters["centre"][:, index],
            whitener=parameters["whitener"][:, index],
            marginal_weights=cutoff[:, None] / parameters["reach"][:, index],
        )
        for index in range(cluster_count)
    )
    constraints = tuple(
        Constraints(
            weights=parameters[f"{kind}_weights"],
            constant=parameters[f"{kind}_constant"],
            tolerance=parameters[f"{kind}_tolerance"],
            is_product=kind == "product",
        )
        for kind in ("sum", "product")
    )
    return OutliersFit(
        cutoff=cutoff,
        ranking_threshold=cutoff,
        max_ranking_score=cutoff,
        max_score=np.full(group_count, np.inf),
        numeric_indices=tuple(range(column_count)),
        constraints=constraints,
        cluster_model=ClusterModel(
            is_column_used=np.ones((group_count, column_count), bool),
            ellipsoids=ellipsoids,
            constant=np.zeros(group_count),
            linear=np.ones(group_count),
            quadratic=np.zeros(group_count),
        ),
        ranking=RankingModel(
            origin=parameters["rank_origin"],
            scale=parameters["rank_scale"],
            whitener=parameters["rank_whitener"],
            prototypes=parameters["rank_prototypes"],
        ),
    )


def _read_transform(parameters: dict[str, Array], cluster_index: int) -> ColumnTransform:
    """Return one cluster's transform. Format 1 has a rate for each side of the origin: they are
    opposite for a mirrored transform, and otherwise equal."""

    def get_parameter(key: str) -> Array:
        return parameters[key][:, cluster_index]

    return ColumnTransform(
        origin=get_parameter("origin"),
        unit=get_parameter("unit"),
        rate=get_parameter("rate_above"),
        is_mirrored=get_parameter("rate_below") != get_parameter("rate_above"),
        lower_knot=get_parameter("low"),
        upper_knot=get_parameter("high"),
        gain=get_parameter("gain"),
    )
