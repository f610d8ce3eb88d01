"""Fusion of keyframe depth into a truncated signed distance field (Curless and Levoy, 1996), in sparse blocks."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float32, Float64

from scene4d.freeocc.mapping.keyframes import MapKeyframe
from scene4d.freeocc.mapping.visibility import RELATIVE_DEPTH_TOLERANCE, Intrinsics
from scene4d.geometry.se3 import invert_pose, transform_points
from scene4d.utils.jit import jit

BLOCK_SIDE = 8  # voxels; a block holds the corners of its voxels, so it shares its faces with its neighbours
_TRUNCATION_VOXELS = 2.5
_NORMAL_BASELINE = 0.006  # radians either side of a pixel, over which its normal is measured
_MAX_RAY_STRETCH = 8.0  # along a grazing ray, a measurement reaches this many truncation distances


def fuse_keyframes(
    keyframes: Iterable[MapKeyframe], block_origins: Float64[np.ndarray, "blocks 3"], voxel_size: float
) -> Float32[np.ndarray, "blocks corners corners corners"]:
    """Return the signed distance in voxels at each voxel corner of each block, positive in free space; NaN if unseen.

    It is the weighted mean of the distances to the tangent planes at the pixels that the corner projects to. Space
    beyond the truncation distance is not carved, since earlier keyframes have seen through objects that arrived later.
    """
    sums = np.zeros((len(block_origins), *[BLOCK_SIDE + 1] * 3, 2), np.float32)
    for keyframe in keyframes:
        camera_from_world = invert_pose(keyframe.world_from_camera)
        step = max(round(_NORMAL_BASELINE * abs(keyframe.intrinsics[0])), 1)
        _integrate_planes(
            sums,
            transform_points(camera_from_world, block_origins).astype(np.float32),
            (camera_from_world[:3, :3].T * voxel_size).astype(np.float32),
            keyframe.intrinsics,
            _fit_tangent_planes(keyframe.depth, keyframe.intrinsics, step),
            np.float32(voxel_size),
        )
    with np.errstate(invalid="ignore"):
        return sums[..., 0] / sums[..., 1]


@jit(nogil=True, fastmath=True, error_model="numpy")
def _fit_tangent_planes(depth: np.ndarray, intrinsics: Intrinsics, step: int) -> np.ndarray:
    """Return [H, W, 6]: depth, weight, and (n, d) such that n . x + d is the distance from the pixel's plane."""
    fx, fy, cx, cy = intrinsics
    height, width = depth.shape
    planes = np.zeros((height, width, 6), np.float32)
    inverse_depth = np.zeros((height + 4 * step, width + 4 * step), np.float32)
    for row in range(height):
        for column in range(width):
            z = depth[row, column]
            inverse_depth[row + 2 * step, column + 2 * step] = 1 / z if z > 0 else 0
    for row in range(height):
        for column in range(width):
            if depth[row, column] == 0:
                continue
            slope_u = _compute_slope(inverse_depth, row + 2 * step, column + 2 * step, 0, step)
            slope_v = _compute_slope(inverse_depth, row + 2 * step, column + 2 * step, step, 0)
            # A plane's inverse depth is affine in the pixel: 1 / z = a x / z + b y / z + c, so a x + b y + c z = 1.
            rho = inverse_depth[row + 2 * step, column + 2 * step]
            a = slope_u * fx
            b = slope_v * fy
            c = rho - slope_u * (column - cx) - slope_v * (row - cy)
            distance = 1 / np.sqrt(a * a + b * b + c * c)  # of the plane from the camera
            planes[row, column, 0] = depth[row, column]
            planes[row, column, 1] = distance * rho * rho**2  # the cosine of incidence over z², as the noise grows
            planes[row, column, 2] = -a * distance
            planes[row, column, 3] = -b * distance
            planes[row, column, 4] = -c * distance
            planes[row, column, 5] = distance
    return planes


@jit(inline="always")
def _compute_slope(inverse_depth: np.ndarray, row: int, column: int, row_step: int, column_step: int) -> float:
    """Return the derivative per pixel, from the side that is more planar, so that edges and creases stay sharp."""
    centre = inverse_depth[row, column]
    best_curvature = 2 * RELATIVE_DEPTH_TOLERANCE * centre
    best_slope = 0.0
    for side in (-1, 1):
        near = inverse_depth[row + side * row_step, column + side * column_step]
        far = inverse_depth[row + 2 * side * row_step, column + 2 * side * column_step]
        curvature = abs(far - 2 * near + centre)
        if far > 0 and curvature < best_curvature:
            best_curvature = curvature
            best_slope = side * (far - centre) / (2 * (row_step + column_step))
    return best_slope


@jit(nogil=True, fastmath=True, error_model="numpy")
def _integrate_planes(
    sums: np.ndarray,
    block_origins: np.ndarray,
    voxel_axes: np.ndarray,
    intrinsics: Intrinsics,
    planes: np.ndarray,
    voxel_size: np.float32,
) -> None:
    """Add w * distance and w to `sums`. `block_origins` and the rows of `voxel_axes` are in the camera frame."""
    fx = np.float32(intrinsics[0])
    fy = np.float32(intrinsics[1])
    cx = np.float32(intrinsics[2] + 0.5)
    cy = np.float32(intrinsics[3] + 0.5)
    height, width = planes.shape[:2]
    flat_planes = planes.reshape(-1, 6)
    corner_count = (BLOCK_SIDE + 1) ** 3
    flat_sums = sums.reshape(-1, corner_count, 2)
    offsets = np.empty((3, corner_count), np.float32)
    for corner in range(corner_count):
        i, remainder = divmod(corner, (BLOCK_SIDE + 1) ** 2)
        j, k = divmod(remainder, BLOCK_SIDE + 1)
        for axis in range(3):
            offsets[axis, corner] = i * voxel_axes[0, axis] + j * voxel_axes[1, axis] + k * voxel_axes[2, axis]
    truncation = np.float32(_TRUNCATION_VOXELS) * voxel_size
    radius = np.sqrt(3) / 2 * BLOCK_SIDE * voxel_size
    pixel_indices = np.empty(corner_count, np.int32)
    for block in range(len(block_origins)):
        origin_x, origin_y, origin_z = block_origins[block]
        centre_x = origin_x + offsets[0, corner_count // 2]
        centre_y = origin_y + offsets[1, corner_count // 2]
        centre_z = origin_z + offsets[2, corner_count // 2]
        if not _is_near_depth(planes, centre_x, centre_y, centre_z, radius, truncation, fx, fy, cx, cy):
            continue
        for corner in range(corner_count):  # no branch and no indirect load, so that the loop compiles to SIMD
            z = origin_z + offsets[2, corner]
            u = (origin_x + offsets[0, corner]) / z * fx + cx
            v = (origin_y + offsets[1, corner]) / z * fy + cy
            is_in_view = (z > 0) & (u >= 0) & (u < np.float32(width)) & (v >= 0) & (v < np.float32(height))
            pixel_indices[corner] = np.int32(v) * np.int32(width) + np.int32(u) if is_in_view else np.int32(-1)
        for corner in range(corner_count):
            if pixel_indices[corner] < 0:
                continue
            pixel = np.uint32(pixel_indices[corner])
            z = origin_z + offsets[2, corner]
            x = origin_x + offsets[0, corner]
            y = origin_y + offsets[1, corner]
            ray_distance = (flat_planes[pixel, 0] - z) / truncation
            distance = flat_planes[pixel, 2] * x + flat_planes[pixel, 3] * y + flat_planes[pixel, 4] * z
            distance = (distance + flat_planes[pixel, 5]) / truncation
            is_near = (abs(distance) < 1) & (abs(ray_distance) < np.float32(_MAX_RAY_STRETCH))
            # Geman-McClure weights, so that at an edge a corner takes the distance of the nearer surface.
            falloff = np.float32(1) + ray_distance * ray_distance
            weight = flat_planes[pixel, 1] * np.float32(is_near) / (falloff * falloff)
            flat_sums[block, corner, 0] += weight * distance * np.float32(_TRUNCATION_VOXELS)
            flat_sums[block, corner, 1] += weight


@jit(inline="always")
def _is_near_depth(
    planes: np.ndarray,
    x: float,
    y: float,
    z: float,
    radius: float,
    margin: float,
    fx: float,
    fy: float,
    cx: float,
    cy: float,
) -> bool:
    """Return whether any of 5 x 5 pixels across a sphere's image has a depth within `margin` of the sphere."""
    if z <= radius:
        return z > -radius and max(abs(x), abs(y)) < 4 * radius
    height, width = planes.shape[:2]
    left = max((x - radius) / z * fx + cx, 0.0)
    right = min((x + radius) / z * fx + cx, width - 1.0)
    top = max((y - radius) / z * fy + cy, 0.0)
    bottom = min((y + radius) / z * fy + cy, height - 1.0)
    if left > right or top > bottom:
        return False
    for row in range(5):
        for column in range(5):
            depth = planes[int(top + (bottom - top) * row / 4), int(left + (right - left) * column / 4), 0]
            if depth > 0 and abs(depth - z) < radius + margin:
                return True
    return False
