"""Specks: small, isolated clusters of Gaussians that the keyframes' depth does not support."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float64, Integer
from scipy.spatial import KDTree

from scene4d.freeocc.mapping.keyframes import MapKeyframe
from scene4d.freeocc.mapping.visibility import (
    ANGULAR_TOLERANCE,
    RELATIVE_DEPTH_TOLERANCE,
    compute_depth_tolerance,
    project_points,
)
from scene4d.freeocc.mapping.voxel_hash_map import label_connected_components
from scene4d.geometry.se3 import invert_pose, transform_points
from scene4d.utils.jit import jit

_MAX_SPECK_AREA_M2 = 0.06  # a larger cluster is never tested
_MIN_LEG_LENGTH_M = 0.15
_MIN_PATCH_SOLID_ANGLE = 0.03**2  # steradians of continuous depth, for one view to be sufficient evidence
_MIN_CONTRADICTING_COUNT = 3
_HIT, _PATCH_HIT, _MISS = range(3)  # the columns of the votes


def find_specks(
    points: Float64[np.ndarray, "n 3"],
    heights: Float64[np.ndarray, " n"],
    anchors: Integer[np.ndarray, " n"],
    keyframes: Sequence[MapKeyframe],
    spacing: float,
    camera_path: Float64[np.ndarray, "poses 3"],
    footprint_radius: float,
) -> Bool[np.ndarray, " n"]:
    """Return the mask of the points that are depth artefacts.

    A point of a small cluster is kept if two keyframes measured it, or one did as part of a continuous patch of depth,
    unless most later keyframes see through it. A cluster that rises from the floor like a leg is always kept,
    because a sensor sees through thin objects from afar. One that floats where the camera's carrier has been is not.

    Args:
        points: The centres of Gaussians, in the keyframes' world frame, whose z is up.
        heights: Of each point above the level at which the floor's points were cut off.
        anchors: The index into `keyframes` of the one that created each point.
        keyframes: In order of insertion.
        spacing: The map's.
        camera_path: The camera's positions.
        footprint_radius: Of the cylinder below the camera that its carrier fills.
    """
    is_speck = np.zeros(len(points), bool)
    if not len(points):
        return is_speck
    labels = label_connected_components(points, 2 * spacing)
    indices = (np.bincount(labels)[labels] * spacing**2 < _MAX_SPECK_AREA_M2).nonzero()[0]
    has_base = np.bincount(labels[indices], np.abs(heights[indices]) < 2 * spacing) > 0
    is_leg = has_base & (np.bincount(labels[indices], heights[indices] > _MIN_LEG_LENGTH_M) > 0)
    indices = indices[~is_leg[labels[indices]]]
    points = points[indices]

    hit_counts, patch_hit_counts, miss_counts = _count_votes(points, anchors[indices], keyframes).T
    is_supported = (hit_counts >= 2) | (patch_hit_counts >= 1)
    is_contradicted = miss_counts >= np.maximum(2 * hit_counts, _MIN_CONTRADICTING_COUNT)
    path_distances, pose_indices = KDTree(camera_path[:, :2]).query(points[:, :2])
    is_below_camera = (heights[indices] > 0) & (points[:, 2] < camera_path[pose_indices, 2])
    is_walked_through = (path_distances < footprint_radius) & is_below_camera & ~has_base[labels[indices]]
    is_speck[indices] = ~is_supported | is_contradicted | is_walked_through
    return is_speck


def _count_votes(points: np.ndarray, anchors: np.ndarray, keyframes: Sequence[MapKeyframe]) -> np.ndarray:
    """Return [n, 3] counts of keyframes. Those before a point's anchor are no misses: its object may have arrived."""
    order = points[:, 0].argsort()
    points = points[order]
    anchors = anchors[order]
    votes = np.zeros((len(points), 3), np.int32)
    for keyframe_index, keyframe in enumerate(keyframes):
        rows = slice(*np.searchsorted(points[:, 0], keyframe.compute_frustum_box()[:, 0]))
        camera_from_world = invert_pose(keyframe.world_from_camera)
        camera_points = transform_points(camera_from_world, points[rows]).astype(np.float32)
        fx, fy, _, _ = keyframe.intrinsics
        _add_votes(
            votes[rows],
            *project_points(camera_points, np.eye(4), keyframe.intrinsics, keyframe.depth_uint16.shape),
            anchors[rows] < keyframe_index,
            keyframe.depth_uint16,
            keyframe.depth_scale,
            round((ANGULAR_TOLERANCE + keyframe.rotation_error) * abs(fx)),
            max(round(_MIN_PATCH_SOLID_ANGLE * abs(fx * fy)), 4),
        )
    return votes[order.argsort()]


@jit(nogil=True, error_model="numpy")
def _add_votes(
    votes: np.ndarray,
    in_view_indices: np.ndarray,
    pixel_indices: np.ndarray,
    point_depths: np.ndarray,
    may_miss: np.ndarray,
    depth_uint16: np.ndarray,
    depth_scale: float,
    window_radius: int,
    min_patch_size: int,
) -> None:
    height, width = depth_uint16.shape
    for index in in_view_indices:
        row, column = divmod(np.int64(pixel_indices[index]), width)
        if depth_uint16[row, column] == 0:
            continue
        z = point_depths[index]
        tolerance = compute_depth_tolerance(z)
        residual = depth_uint16[row, column] * depth_scale - z
        if abs(residual) <= tolerance:
            votes[index, _HIT] += 1
            if votes[index, _HIT] == 1:  # a second hit makes the patch irrelevant
                votes[index, _PATCH_HIT] += _has_patch(depth_uint16, row, column, min_patch_size)
        elif residual > 0 and may_miss[index]:
            # Every ray of the window must pass the point, so that an error in the pose is no miss.
            is_miss = True
            for other_row in range(max(row - window_radius, 0), min(row + window_radius + 1, height)):
                for other_column in range(max(column - window_radius, 0), min(column + window_radius + 1, width)):
                    is_miss &= not 0 < depth_uint16[other_row, other_column] * depth_scale <= z + tolerance
                if not is_miss:
                    break
            votes[index, _MISS] += is_miss


@jit(inline="always")
def _has_patch(depth_uint16: np.ndarray, row: int, column: int, min_size: int) -> bool:
    """Return whether a flood fill over continuous depth, which bridges gaps of one pixel, reaches `min_size` pixels."""
    height, width = depth_uint16.shape
    queue = np.empty(min_size, np.int64)
    queue[0] = row * width + column
    size = 1
    head = 0
    while head < size:
        centre_row, centre_column = divmod(queue[head], width)
        head += 1
        centre_depth = float(depth_uint16[centre_row, centre_column])
        for other_row in range(max(centre_row - 2, 0), min(centre_row + 3, height)):
            for other_column in range(max(centre_column - 2, 0), min(centre_column + 3, width)):
                is_new = abs(depth_uint16[other_row, other_column] - centre_depth) < (
                    RELATIVE_DEPTH_TOLERANCE * centre_depth
                )
                for position in range(size if is_new else 0):
                    is_new &= queue[position] != other_row * width + other_column
                if is_new:
                    queue[size] = other_row * width + other_column
                    size += 1
                    if size == min_size:
                        return True
    return False
