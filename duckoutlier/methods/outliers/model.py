"""The fitted parameters of `outliers`."""

from typing import NamedTuple

from duckoutlier.methods.outliers.categories import CategoryModel
from duckoutlier.methods.outliers.cell_model import CellModel
from duckoutlier.methods.outliers.clock_times import ClockModel
from duckoutlier.methods.outliers.cluster_model import ClusterModel
from duckoutlier.methods.outliers.code_columns import CodeColumn
from duckoutlier.methods.outliers.constraints import Constraints
from duckoutlier.methods.outliers.dependencies import Dependency
from duckoutlier.methods.outliers.order import OrderRule
from duckoutlier.methods.outliers.ranking import RankingModel
from duckoutlier.numerics import Array


class OutliersFit(NamedTuple):
    """The fit of every group. The first four fields are scores of shape (group,)."""

    cutoff: Array
    """A row with a higher score is flagged."""
    ranking_threshold: Array
    """A -log10(p) up to this is ignored, and the row is scored by its ranking distance."""
    max_ranking_score: Array
    """The score that an infinite ranking distance gives."""
    max_score: Array
    """The upper bound of all scores."""
    categories: tuple[CategoryModel, ...] = ()
    numeric_indices: tuple[int, ...] = ()
    """The indices of the number and time columns. The fields below cover only these columns."""
    cell_model: CellModel | None = None
    """None without numeric columns, and in a model that was migrated from format 1."""
    constraints: tuple[Constraints, ...] = ()
    cluster_model: ClusterModel | None = None
    ranking: RankingModel | None = None
    identifier_indices: tuple[int, ...] = ()
    """The indices in `numeric_indices` of the columns that some group models only as digests."""
    clock_model: ClockModel | None = None
    """None without a time of day."""
    roles: Array | None = None
    """(group, column): each column's `Role`. None in a model of format 1 or 2."""
    code_columns: tuple[CodeColumn, ...] = ()
    dependencies: tuple[Dependency, ...] = ()
    order_rules: tuple[OrderRule, ...] = ()
    text_columns: tuple[CategoryModel, ...] = ()
    """The checked text columns that are not among `categories`, since they have no labels."""
    missing_codes: Array | None = None
    """(group, column): the number that counts as missing, or infinity. None without any."""
