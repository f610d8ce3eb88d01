"""Free space: the voxels that keyframes have seen through."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby

import cv2
import numpy as np
from jaxtyping import UInt8

from scene4d.freeocc.mapping.keyframes import MapKeyframe
from scene4d.freeocc.mapping.visibility import Intrinsics
from scene4d.geometry.grids import VoxelGrid
from scene4d.geometry.se3 import transform_points
from scene4d.io.occupancy import FREE, UNKNOWN
from scene4d.utils.jit import jit
from scene4d.utils.threads import map_in_threads

MAX_OBJECT_THICKNESS_M = 0.5  # the most that is assumed to lie behind the visible face of a new object


def carve_free_space(state: UInt8[np.ndarray, "x y z"], grid: VoxelGrid, keyframes: Sequence[MapKeyframe]) -> None:
    """Mark as free the unknown voxels of `state` that lie wholly in front of the depth of any of `keyframes`.

    `keyframes` are in order of insertion. The interior of an object that a partial keyframe added was free in earlier
    keyframes, and becomes unknown again.
    """
    for is_partial, group in groupby(keyframes, lambda keyframe: keyframe.is_partial):
        if is_partial:
            for keyframe in group:
                _reset_object_interior(state, grid, keyframe)
                carve_keyframe(state, grid, keyframe)
        else:  # every thread writes the same value, so their order does not matter
            list(map_in_threads(partial(carve_keyframe, state, grid), group))


def carve_keyframe(state: np.ndarray, grid: VoxelGrid, keyframe: MapKeyframe) -> None:
    """Mark as free the unknown voxels of `state` that one keyframe sees through."""
    world_from_voxel_index = np.diag([*[grid.voxel_size] * 3, 1.0])
    world_from_voxel_index[:3, 3] = np.add(grid.origin, grid.voxel_size / 2)
    index_box = (keyframe.compute_frustum_box() - grid.origin) / grid.voxel_size + [[0], [1]]
    start_indices, stop_indices = index_box.clip(0, grid.shape).astype(np.int64)
    _carve_voxels(
        state,
        start_indices,
        stop_indices,
        np.linalg.solve(keyframe.world_from_camera, world_from_voxel_index),
        grid.voxel_size / 2,
        keyframe.intrinsics,
        keyframe.depth_uint16,
        np.float32(keyframe.depth_scale),
        keyframe.frustum_corners[1, 2],
    )


def _reset_object_interior(state: np.ndarray, grid: VoxelGrid, keyframe: MapKeyframe) -> None:
    """Set to unknown the free voxels behind the keyframe's depth, taking each object to be as thick as it is wide."""
    points, pixel_indices = keyframe.unproject()
    if not len(points):
        return
    mask = np.pad((keyframe.depth_uint16 > 0).astype(np.uint8), 1)
    label_count, labels = cv2.connectedComponents(mask)
    labels = labels[1:-1, 1:-1].ravel()[pixel_indices]
    inradii = np.zeros(label_count, np.float32)  # in pixels
    np.maximum.at(inradii, labels, cv2.distanceTransform(mask, cv2.DIST_C, 3)[1:-1, 1:-1].ravel()[pixel_indices])
    thicknesses = np.minimum(2 * inradii[labels] * points[:, 2] / abs(keyframe.intrinsics[0]), MAX_OBJECT_THICKNESS_M)
    grid_from_camera = keyframe.world_from_camera[:3].copy()
    grid_from_camera[:, 3] -= grid.origin
    grid_from_camera /= grid.voxel_size
    directions = (points / np.linalg.norm(points, axis=1, keepdims=True)) @ keyframe.world_from_camera[:3, :3].T
    _reset_along_rays(state, transform_points(grid_from_camera, points), directions, thicknesses / grid.voxel_size)


@jit(nogil=True)
def _reset_along_rays(state: np.ndarray, starts: np.ndarray, directions: np.ndarray, lengths: np.ndarray) -> None:
    """Set to unknown the free voxels along line segments, which are in units of voxels."""
    for ray in range(len(starts)):
        for step in range(1, int(2 * lengths[ray]) + 1):  # half a voxel at a time
            i = int(np.floor(starts[ray, 0] + directions[ray, 0] * step / 2))
            j = int(np.floor(starts[ray, 1] + directions[ray, 1] * step / 2))
            k = int(np.floor(starts[ray, 2] + directions[ray, 2] * step / 2))
            is_inside = 0 <= i < state.shape[0] and 0 <= j < state.shape[1] and 0 <= k < state.shape[2]
            if is_inside and state[i, j, k] == FREE:
                state[i, j, k] = UNKNOWN


@jit(nogil=True, fastmath=True, error_model="numpy")
def _carve_voxels(
    state: np.ndarray,
    start_indices: np.ndarray,
    stop_indices: np.ndarray,
    camera_from_voxel_index: np.ndarray,
    half_voxel: float,
    intrinsics: Intrinsics,
    depth_uint16: np.ndarray,
    depth_scale: np.float32,
    max_depth: float,
) -> None:
    fx, fy, cx, cy = intrinsics
    height, width = depth_uint16.shape
    pose = camera_from_voxel_index
    frustum_planes = (  # a x + b y + c z + d is positive inside
        (fx, 0.0, cx + 0.5, 0.0),
        (-fx, 0.0, width - cx - 0.5, 0.0),
        (0.0, fy, cy + 0.5, 0.0),
        (0.0, -fy, height - cy - 0.5, 0.0),
        (0.0, 0.0, -1.0, max_depth),
    )
    for i in range(start_indices[0], stop_indices[0]):
        for j in range(start_indices[1], stop_indices[1]):
            base_x = pose[0, 0] * i + pose[0, 1] * j + pose[0, 3]
            base_y = pose[1, 0] * i + pose[1, 1] * j + pose[1, 3]
            base_z = pose[2, 0] * i + pose[2, 1] * j + pose[2, 3]
            # Clip the column of voxels (i, j, :) to the frustum.
            first_k = float(start_indices[2])
            stop_k = float(stop_indices[2])
            for a, b, c, d in frustum_planes:
                slope = a * pose[0, 2] + b * pose[1, 2] + c * pose[2, 2]
                intercept = a * base_x + b * base_y + c * base_z + d
                if slope > 1e-9:
                    first_k = max(first_k, min(-intercept / slope, stop_k))
                elif slope < -1e-9:
                    stop_k = min(stop_k, max(-intercept / slope + 2, first_k))
            for k in range(int(first_k), int(stop_k)):
                z = base_z + pose[2, 2] * k
                if state[i, j, k] != UNKNOWN or not 0 < z < max_depth:
                    continue
                u = (base_x + pose[0, 2] * k) / z * fx + cx + 0.5
                v = (base_y + pose[1, 2] * k) / z * fy + cy + 0.5
                if not (0 <= u < width and 0 <= v < height):
                    continue
                if depth_uint16[int(v), int(u)] * depth_scale <= z + half_voxel:
                    continue
                # The rays past the voxel's corners must pass too, or a grazing ray would free a voxel in the floor.
                radius = max(half_voxel * fx / z, 1.0)
                is_free = True
                for column in (max(u - radius, 0.0), min(u + radius, width - 1.0)):
                    for row in (max(v - radius, 0.0), min(v + radius, height - 1.0)):
                        is_free &= not 0 < depth_uint16[int(row), int(column)] * depth_scale <= z
                if is_free:
                    state[i, j, k] = FREE
