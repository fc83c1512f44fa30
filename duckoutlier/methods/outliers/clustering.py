"""Divisive clustering: rows are split repeatedly at the deepest gap in their density."""

import numpy as np

from duckoutlier.methods.outliers.arrays import SortedValues, compute_weighted_mean
from duckoutlier.numerics import Array, ensure_positive

# A cluster holds at least this fraction and this number of the rows.
MIN_CLUSTER_FRACTION = 0.08
MIN_CLUSTER_ROW_COUNT = 20
# If one cluster holds this fraction of the rows, the others are not treated as inliers.
MIN_DOMINANT_FRACTION = 0.755
MAX_CLUSTER_COUNT = 6
# In a density gap, the spacing of the rows is this many times that in the clusters on both sides.
MIN_SPACING_RATIO = 4.0
# This many cuts are tried along each column and each of the leading principal axes.
CUT_COUNT = 94
PRINCIPAL_AXIS_COUNT = 3
# Values are clipped at this many interdecile ranges, so that outliers do not rotate the axes.
MAX_INTERDECILE_RANGES = 3.0
# The spacing at a cut is measured over this fraction of the rows on each side, or this many rows.
WINDOW_RADIUS_FRACTION = 0.01
MIN_WINDOW_RADIUS_ROWS = 4


def find_clusters(z: Array, row_mask: Array) -> Array:
    """Partition each group's rows into up to `MAX_CLUSTER_COUNT` clusters.

    Args:
        z: (group, column, row), centered on the medians. Columns with frequent ties must be set to
            0, because they have density gaps between their levels.
        row_mask: (group, row): the rows to cluster.

    Returns:
        Masks of shape (group, cluster, row), the largest cluster first. Unused ones are empty.
    """
    row_count = row_mask.sum(1)
    dimension = z.any(2).sum(1)
    min_size = np.maximum(
        MIN_CLUSTER_FRACTION * row_count, np.maximum(MIN_CLUSTER_ROW_COUNT, dimension)
    )
    sorted_cells = SortedValues(z, row_mask[:, None])
    z = (
        z
        / ensure_positive(sorted_cells.get_quantile(0.9) - sorted_cells.get_quantile(0.1))[
            ..., None
        ]
    )

    assignments = np.where(row_mask, 0, -1)
    cluster_counts = np.ones(len(z), int)
    for cluster_index in range(MAX_CLUSTER_COUNT - 1):
        # `groups` holds the indices of the groups in which this cluster may split again.
        groups = np.flatnonzero(cluster_counts > cluster_index)
        while len(groups):
            is_member = assignments[groups] == cluster_index
            is_above_cut, should_split = _find_best_split(z[groups], is_member, min_size[groups])
            should_split &= cluster_counts[groups] < MAX_CLUSTER_COUNT
            groups = groups[should_split]
            is_moved = (is_member & is_above_cut)[should_split]
            new_indices = cluster_counts[groups, None]
            assignments[groups] = np.where(is_moved, new_indices, assignments[groups])
            cluster_counts[groups] += 1

    masks = assignments[:, None] == np.arange(MAX_CLUSTER_COUNT)[:, None]
    size_order = np.argsort(-masks.sum(2), kind="stable")
    masks = np.take_along_axis(masks, size_order[..., None], 1)
    has_dominant_cluster = masks[:, 0].sum(1) >= MIN_DOMINANT_FRACTION * row_count
    masks[has_dominant_cluster, 1:] = False
    return masks


def _find_best_split(z: Array, is_member: Array, min_size: Array) -> tuple[Array, Array]:
    """Find the deepest density gap of one cluster, along a column or a principal axis.

    Args:
        z: (group, column, row), in interdecile ranges.
        is_member: (group, row): the cluster's rows.
        min_size: (group,): the minimum number of rows on each side of the gap.

    Returns:
        A (group, row) mask of the rows above the gap, and for each group whether to split there.
    """
    member_count = is_member.sum(1)[:, None, None]
    clipped = np.clip(z, -MAX_INTERDECILE_RANGES, MAX_INTERDECILE_RANGES)
    centered = (
        clipped - compute_weighted_mean(clipped, is_member[:, None])[..., None]
    ) * is_member[:, None]
    _, eigenvectors = np.linalg.eigh(centered @ centered.swapaxes(1, 2))
    principal_axes = eigenvectors[..., -PRINCIPAL_AXIS_COUNT:]
    projections = np.concatenate([principal_axes.swapaxes(1, 2) @ z, z], axis=1)
    sorted_projections = np.sort(np.where(is_member[:, None], projections, np.inf))

    def get_values(ranks: Array) -> Array:
        ranks = np.clip(ranks, 0, member_count - 1).astype(np.intp)
        return np.take_along_axis(sorted_projections, ranks, 2)

    def measure_span(lower_ranks: Array, upper_ranks: Array) -> Array:
        return get_values(upper_ranks) - get_values(lower_ranks)

    radius = np.maximum(np.floor(member_count * WINDOW_RADIUS_FRACTION), MIN_WINDOW_RADIUS_ROWS)
    margin = min_size[:, None, None]
    cuts = (margin + (member_count - 2 * margin) * np.linspace(0, 1, CUT_COUNT)).astype(np.intp)
    gap_spacing = measure_span(cuts - radius, cuts + radius) / (2 * radius)

    # The spacing on each side is the smaller of two estimates: over the adjacent rows, as many as
    # a cluster must have, and over the interquartile range of the whole side.
    near, far = radius + margin // 4, radius + margin
    right_count = member_count - cuts
    left_spacing = np.minimum(
        measure_span(cuts - far, cuts - near) / (far - near),
        measure_span(cuts * 0.25, cuts * 0.75) / (cuts / 2),
    )
    right_spacing = np.minimum(
        measure_span(cuts + near, cuts + far) / (far - near),
        measure_span(cuts + right_count * 0.25, cuts + right_count * 0.75) / (right_count / 2),
    )
    spacing_ratios = np.nan_to_num(gap_spacing / np.maximum(left_spacing, right_spacing), posinf=0)
    spacing_ratios = spacing_ratios.reshape(len(z), -1)

    groups = np.arange(len(z))
    best_axis, best_cut = np.divmod(spacing_ratios.argmax(1), cuts.shape[2])
    midpoints = (get_values(cuts + radius) + get_values(cuts - radius)) / 2
    threshold = midpoints[groups, best_axis, best_cut]
    is_deep = spacing_ratios.max(1) > MIN_SPACING_RATIO * (1 + 1 / radius[:, 0, 0])
    has_enough_rows = member_count[:, 0, 0] >= 2 * min_size
    return projections[groups, best_axis] > threshold[:, None], is_deep & has_enough_rows
