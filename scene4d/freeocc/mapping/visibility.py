"""Projection of points into a depth map, and the tolerances within which the two agree."""

import numpy as np

from scene4d.freeocc.surfels import compute_inverse_depth_std
from scene4d.utils.jit import jit

Intrinsics = tuple[float, float, float, float]  # fx, fy, cx, cy in pixels
RELATIVE_DEPTH_TOLERANCE = 0.05  # depths that differ by more than this fraction lie on different surfaces
ANGULAR_TOLERANCE = 0.025  # radians of error in a pose's rotation, in calibration and in synchronisation
_POSITION_TOLERANCE_M = 0.03  # error in a pose's translation, plus the offset of a Gaussian within its voxel


@jit(inline="always")
def compute_depth_tolerance(depth: float) -> float:
    """Return the difference in z-depth beyond which a measurement at `depth` is of another surface, in metres."""
    # Three standard deviations of the sensor. Its noise is modelled in inverse depth, so sigma_z = sigma_rho * z^2.
    return _POSITION_TOLERANCE_M + 3 * compute_inverse_depth_std(1.0 / depth) * depth * depth


@jit(inline="always")
def compute_bias_tolerance(depth: float) -> float:
    """Return the difference in z-depth that also exceeds view-dependent bias, such as multipath, in metres."""
    return 0.1 + RELATIVE_DEPTH_TOLERANCE * depth


@jit(nogil=True, fastmath=False, error_model="numpy")
def project_points(
    points: np.ndarray, camera_from_points: np.ndarray, intrinsics: Intrinsics, image_shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Project points into a pinhole camera.

    Args:
        points: [N, 3] float32, in metres.
        camera_from_points: [3 or 4, 4] transform into the camera frame.
        intrinsics: (fx, fy, cx, cy) in pixels.
        image_shape: (height, width).

    Returns:
        in_view_indices: [M] indices of the points that lie within the image.
        pixel_indices: [N] row-major pixel index, or -1 outside the image.
        point_depths: [N] z-depth in the camera frame.
    """
    fx, fy, cx, cy = intrinsics
    height, width = image_shape
    # P = K [R | t], with the principal point shifted by half a pixel so that truncation gives the nearest pixel.
    matrix = np.empty((3, 4), np.float32)
    for column in range(4):
        matrix[0, column] = fx * camera_from_points[0, column] + (cx + 0.5) * camera_from_points[2, column]
        matrix[1, column] = fy * camera_from_points[1, column] + (cy + 0.5) * camera_from_points[2, column]
        matrix[2, column] = camera_from_points[2, column]
    coordinates = points.ravel()
    point_count = len(points)
    pixel_indices = np.empty(point_count, np.int32)
    point_depths = np.empty(point_count, np.float32)
    for index in range(point_count):  # no branch and no indirect load, so that the loop compiles to SIMD
        x = coordinates[3 * index]
        y = coordinates[3 * index + 1]
        z = coordinates[3 * index + 2]
        depth = matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2] * z + matrix[2, 3]
        u = (matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2] * z + matrix[0, 3]) / depth
        v = (matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2] * z + matrix[1, 3]) / depth
        is_in_view = (
            (depth > np.float32(1e-3)) & (u >= 0) & (u < np.float32(width)) & (v >= 0) & (v < np.float32(height))
        )
        pixel_indices[index] = np.int32(np.int32(v) * np.int32(width) + np.int32(u)) if is_in_view else np.int32(-1)
        point_depths[index] = depth
    in_view_indices = np.empty(point_count, np.uint32)
    in_view_count = 0
    for index in range(point_count):
        in_view_indices[np.uint64(in_view_count)] = index
        in_view_count += pixel_indices[index] >= 0
    return in_view_indices[:in_view_count], pixel_indices, point_depths


@jit(inline="always")
def is_box_in_view(
    box: np.ndarray, camera_from_box: np.ndarray, intrinsics: Intrinsics, image_shape: tuple[int, int]
) -> bool:
    """Return False if the axis-aligned `box` [2, 3] lies wholly outside one side of the view frustum."""
    fx, fy, cx, cy = intrinsics
    height, width = image_shape
    # a x + b y + c z is positive inside each side.
    for a, b, c in ((fx, 0.0, cx + 0.5), (-fx, 0.0, width - cx), (0.0, fy, cy + 0.5), (0.0, -fy, height - cy)):
        largest = a * camera_from_box[0, 3] + b * camera_from_box[1, 3] + c * camera_from_box[2, 3]
        for axis in range(3):
            slope = a * camera_from_box[0, axis] + b * camera_from_box[1, axis] + c * camera_from_box[2, axis]
            largest += max(slope * box[0, axis], slope * box[1, axis])
        if largest < 0:
            return False
    return True


@jit(nogil=True, fastmath=False, error_model="numpy")
def find_visible_points(
    points: np.ndarray,
    camera_from_points: np.ndarray,
    intrinsics: Intrinsics,
    depth_uint16: np.ndarray,
    depth_scale: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the points whose z-depth matches the depth map within `RELATIVE_DEPTH_TOLERANCE`.

    Args:
        points: [N, 3] float32, in metres.
        camera_from_points: [3 or 4, 4] transform into the camera frame.
        intrinsics: (fx, fy, cx, cy) of `depth_uint16`, in pixels.
        depth_uint16: [H, W] quantised z-depth; 0 is missing.
        depth_scale: Metres per unit of `depth_uint16`.

    Returns:
        visible_indices: [M] indices into `points`.
        pixel_indices: [N] row-major pixel index, or -1 if the point is not visible.
        point_depths: [N] z-depth in the camera frame.
    """
    indices, pixel_indices, point_depths = project_points(points, camera_from_points, intrinsics, depth_uint16.shape)
    flat_depth = depth_uint16.ravel()
    visible_count = 0
    for index in indices:
        measured_depth = flat_depth[np.uint32(pixel_indices[index])] * depth_scale
        is_visible = abs(measured_depth - point_depths[index]) < RELATIVE_DEPTH_TOLERANCE * point_depths[index]
        indices[np.uint64(visible_count)] = index
        pixel_indices[index] = pixel_indices[index] if is_visible else -1
        visible_count += is_visible
    return indices[:visible_count], pixel_indices, point_depths
