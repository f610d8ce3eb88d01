"""Comparison of a frame's depth points with the depth maps of neighbouring keyframes."""

import numpy as np
from jaxtyping import Float32, Float64, UInt8

from scene4d.freeocc.mapping.keyframes import MapKeyframe
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.mapping.visibility import (
    ANGULAR_TOLERANCE,
    RELATIVE_DEPTH_TOLERANCE,
    Intrinsics,
    compute_depth_tolerance,
    project_points,
)
from scene4d.geometry.se3 import invert_pose
from scene4d.utils.jit import jit

_NEIGHBOUR_COUNT = 12  # the nearest whole keyframes, with which a frame is compared
_MAX_DISTANCE_RATIO = 1.5  # a point that was observed only from this many times as far counts as new

# Flags of a point, each set if it holds for any neighbouring keyframe.
IN_VIEW = 1
OBSERVED = 2  # its pixel has its depth, from a comparable distance
NEAR_SURFACE = 4  # a pixel within `ANGULAR_TOLERANCE` has its depth
SEEN_THROUGH = 8  # all depth within `ANGULAR_TOLERANCE` lies beyond it


def find_neighbour_keyframes(scene_map: SceneMap, keyframe: MapKeyframe, mean_depth: float) -> list[MapKeyframe]:
    """Return the nearest whole keyframes with an overlapping view, nearest first, and then all such partial ones."""
    indices = scene_map.find_keyframes_near(keyframe.compute_frustum_box())
    distances = compute_view_distances(scene_map.world_from_cameras[indices], keyframe.world_from_camera, mean_depth)
    keyframes = [scene_map.keyframes[index] for index in indices[distances.argsort()].tolist()]
    whole_keyframes = [each for each in keyframes if not each.is_partial]
    return whole_keyframes[:_NEIGHBOUR_COUNT] + [each for each in keyframes if each.is_partial]


def compute_view_distances(
    world_from_views: Float64[np.ndarray, "n 4 4"], world_from_camera: Float64[np.ndarray, "4 4"], depth: float
) -> Float64[np.ndarray, " n"]:
    """Return each view's baseline to the camera, plus the displacement of its optical axis at `depth`, in metres."""
    differences = (world_from_views - world_from_camera)[:, :3]
    return np.linalg.norm(differences[..., 3], axis=1) + np.linalg.norm(differences[..., 2], axis=1) * depth


def classify_points(
    points: Float32[np.ndarray, "n 3"], world_from_camera: Float64[np.ndarray, "4 4"], neighbours: list[MapKeyframe]
) -> UInt8[np.ndarray, " n"]:
    """Return the flags of each camera-frame point. Once a point is `OBSERVED`, its other flags are meaningless."""
    flags = np.zeros(len(points), np.uint8)
    for neighbour in neighbours:
        neighbour_from_camera = invert_pose(neighbour.world_from_camera) @ world_from_camera
        if not _update_flags(
            flags, points, neighbour_from_camera, neighbour.intrinsics, neighbour.depth_uint16, neighbour.depth_scale
        ):
            break
    return flags


@jit(error_model="numpy")  # too short to gain from releasing the GIL
def _update_flags(
    flags: np.ndarray,
    points: np.ndarray,
    neighbour_from_camera: np.ndarray,
    intrinsics: Intrinsics,
    depth_uint16: np.ndarray,
    depth_scale: float,
) -> int:
    """Set the flags that hold for one neighbouring keyframe. Return the number of points that are still unobserved."""
    height, width = depth_uint16.shape
    indices, pixel_indices, point_depths = project_points(points, neighbour_from_camera, intrinsics, (height, width))
    radius = max(round(ANGULAR_TOLERANCE * abs(intrinsics[0])), 1)
    flat_depth = depth_uint16.ravel()
    for index in indices:
        if flags[index] & OBSERVED:
            continue
        z = point_depths[index]
        measured_depth = flat_depth[np.uint32(pixel_indices[index])] * depth_scale
        if abs(measured_depth - z) < RELATIVE_DEPTH_TOLERANCE * z:
            flags[index] |= NEAR_SURFACE if z > _MAX_DISTANCE_RATIO * points[index, 2] else OBSERVED
            continue
        flags[index] |= IN_VIEW
        if flags[index] & NEAR_SURFACE:
            continue
        tolerance = compute_depth_tolerance(z)
        centre_row, centre_column = divmod(pixel_indices[index], width)
        is_near_surface = False
        is_seen_through = measured_depth > 0
        for row in (max(centre_row - radius, 0), centre_row + 0, min(centre_row + radius, height - 1)):
            for column in (max(centre_column - radius, 0), centre_column + 0, min(centre_column + radius, width - 1)):
                value = depth_uint16[np.uint64(row), np.uint64(column)] * depth_scale
                is_near_surface |= (value > 0) & (abs(value - z) <= tolerance)
                is_seen_through &= (value == 0) | (value > z + tolerance)
        flags[index] |= NEAR_SURFACE * is_near_surface | SEEN_THROUGH * is_seen_through
    unobserved_count = 0
    for index in range(len(flags)):
        unobserved_count += flags[index] & OBSERVED == 0
    return unobserved_count
