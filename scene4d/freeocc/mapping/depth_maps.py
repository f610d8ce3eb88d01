"""Resampling, filtering, quantisation and unprojection of z-depth maps, in which 0 is missing."""

import numpy as np

from scene4d.freeocc.mapping.visibility import RELATIVE_DEPTH_TOLERANCE, Intrinsics, project_points
from scene4d.utils.jit import jit

_MAX_UINT16 = 65535


@jit(nogil=True)
def unproject_depth(depth: np.ndarray, intrinsics: Intrinsics) -> tuple[np.ndarray, np.ndarray]:
    """Return the camera-frame points [N, 3] and row-major pixel indices [N] of the valid pixels of `depth` [H, W]."""
    fx, fy, cx, cy = intrinsics
    height, width = depth.shape
    points = np.empty((depth.size, 3), np.float32)
    pixel_indices = np.empty(depth.size, np.int64)
    ray_xs = (np.arange(width) - cx) / fx
    count = 0
    for row in range(height):
        ray_y = (row - cy) / fy
        for column in range(width):
            z = depth[row, column]
            if z != 0:
                points[count, 0] = ray_xs[column] * z
                points[count, 1] = ray_y * z
                points[count, 2] = z
                pixel_indices[count] = row * width + column
                count += 1
    return points[:count], pixel_indices[:count]


@jit(nogil=True)
def unproject_quantised_depth(
    depth_uint16: np.ndarray, depth_scale: np.float32, intrinsics: Intrinsics, stride: int
) -> tuple[np.ndarray, np.ndarray]:
    """Apply `unproject_depth` to `depth_uint16[::stride, ::stride] * depth_scale`."""
    fx, fy, cx, cy = intrinsics
    height, width = depth_uint16.shape
    depth = np.empty((-(-height // stride), -(-width // stride)), np.float32)
    for row in range(depth.shape[0]):
        for column in range(depth.shape[1]):
            value = depth_uint16[np.uint64(row * stride), np.uint64(column * stride)]
            depth[row, column] = np.float32(value) * depth_scale
    return unproject_depth(depth, (fx / stride, fy / stride, cx / stride, cy / stride))


@jit(nogil=True, error_model="numpy")
def resample_depth(
    depth: np.ndarray, height: int, width: int, top: int, bottom: int, left: int, right: int
) -> np.ndarray:
    """Return `[top:bottom, left:right]` of `depth` resized to `height` x `width`.

    Interpolation is bilinear in inverse depth, which is exact on planes, and nearest across edges and holes.
    """
    source_height, source_width = depth.shape
    output = np.zeros((bottom - top, right - left), np.float32)
    for row in range(top, bottom):
        y = (row + 0.5) * source_height / height - 0.5
        y0 = max(min(int(y), source_height - 2), 0)
        y1 = min(y0 + 1, source_height - 1)
        alpha_y = y - y0
        for column in range(left, right):
            x = (column + 0.5) * source_width / width - 0.5
            x0 = max(min(int(x), source_width - 2), 0)
            x1 = min(x0 + 1, source_width - 1)
            alpha_x = x - x0
            z00 = depth[y0, x0]
            z01 = depth[y0, x1]
            z10 = depth[y1, x0]
            z11 = depth[y1, x1]
            if max(z00, z01, z10, z11) < min(z00, z01, z10, z11) * (1 + RELATIVE_DEPTH_TOLERANCE):
                upper_inverse_depth = (1 - alpha_x) / z00 + alpha_x / z01
                lower_inverse_depth = (1 - alpha_x) / z10 + alpha_x / z11
                value = 1 / ((1 - alpha_y) * upper_inverse_depth + alpha_y * lower_inverse_depth)
            else:
                value = depth[y1 if alpha_y > 0.5 else y0, x1 if alpha_x > 0.5 else x0]
            output[row - top, column - left] = value
    return output


@jit(nogil=True, error_model="numpy")
def quantise_depth(depth: np.ndarray, max_depth: np.float32, height: int, width: int) -> tuple[np.ndarray, float]:
    """Resize float32 `depth`, and remove its flying pixels and its values outside (0, `max_depth`].

    Returns:
        depth_uint16: [height, width], which spans the full range of uint16.
        depth_scale: Metres per unit of `depth_uint16`.
    """
    zero = np.int64(0)  # a literal would compile a second specialisation of `resample_depth`
    resized = resample_depth(_mask_depth_range(depth, max_depth), height, width, zero, height, zero, width)
    filtered = _remove_flying_pixels(resized).ravel()
    largest_depth = 1e-3
    for value in filtered:
        largest_depth = max(largest_depth, value)
    depth_scale = largest_depth / _MAX_UINT16
    depth_uint16 = np.empty(len(filtered), np.uint16)
    for index in range(len(filtered)):
        depth_uint16[index] = np.rint(filtered[index] / np.float32(depth_scale))
    return depth_uint16.reshape(height, width), depth_scale


@jit(nogil=True, error_model="numpy")
def erase_depth_near_points(
    depth_uint16: np.ndarray,
    depth_scale: float,
    intrinsics: Intrinsics,
    points: np.ndarray,
    camera_from_points: np.ndarray,
    radius: float,
) -> tuple[np.ndarray, int]:
    """Set to 0 the pixels whose 3D point is within `radius` of any of `points` [N, 3], measured along each axis.

    Returns:
        A modified copy of `depth_uint16`, or the array itself if no pixel changes; and the number of erased pixels.
    """
    height, width = depth_uint16.shape
    indices, pixel_indices, point_depths = project_points(points, camera_from_points, intrinsics, (height, width))
    output = depth_uint16
    erased_count = 0
    for index in indices:
        z = point_depths[index]
        centre_row, centre_column = divmod(pixel_indices[index], width)
        pixel_radius = int(radius * abs(intrinsics[0]) / max(z, radius)) + 1
        lowest_value = max((z - radius) / depth_scale, 1.0)
        highest_value = (z + radius) / depth_scale
        # Most keyframes measured something else along this ray, which nine probes show sooner than the whole window.
        step = (pixel_radius + 1) // 2
        is_near = False
        for row in (max(centre_row - step, 0), centre_row + 0, min(centre_row + step, height - 1)):
            for column in (max(centre_column - step, 0), centre_column + 0, min(centre_column + step, width - 1)):
                is_near |= abs(depth_uint16[np.uint64(row), np.uint64(column)] * depth_scale - z) < 2 * radius
        if not is_near:
            continue
        for row in range(max(centre_row - pixel_radius, 0), min(centre_row + pixel_radius + 1, height)):
            for column in range(max(centre_column - pixel_radius, 0), min(centre_column + pixel_radius + 1, width)):
                if lowest_value <= output[np.uint64(row), np.uint64(column)] <= highest_value:
                    if erased_count == 0:
                        output = depth_uint16.copy()
                    output[row, column] = 0
                    erased_count += 1
    return output, erased_count


@jit(inline="always")
def _mask_depth_range(depth: np.ndarray, max_depth: np.float32) -> np.ndarray:
    output = np.empty(depth.shape, np.float32)
    for row in range(depth.shape[0]):
        for column in range(depth.shape[1]):
            output[row, column] = depth[row, column] if 0 < depth[row, column] <= max_depth else np.float32(0)
    return output


@jit(inline="always")
def _remove_flying_pixels(depth: np.ndarray) -> np.ndarray:
    """Remove pixels that lie between a nearer and a farther surface, unless the slope continues as on a plane."""
    output = depth.copy()
    for row in range(2, depth.shape[0] - 2):
        for column in range(2, depth.shape[1] - 2):
            z = depth[row, column]
            farthest_z = max(
                depth[row, column - 1], depth[row, column + 1], depth[row - 1, column], depth[row + 1, column]
            )
            if (z == 0) | (farthest_z <= z * (1 + RELATIVE_DEPTH_TOLERANCE)):  # true of nearly every pixel
                continue
            for row_step, column_step in ((0, 1), (1, 0), (0, -1), (-1, 0)):
                previous_z = depth[row - row_step, column - column_step]
                next_z = depth[row + row_step, column + column_step]
                second_next_z = depth[row + 2 * row_step, column + 2 * column_step]
                is_behind_previous = 0 < previous_z < z * (1 - RELATIVE_DEPTH_TOLERANCE)
                is_before_next = next_z > z * (1 + RELATIVE_DEPTH_TOLERANCE)
                if is_behind_previous and is_before_next and second_next_z - next_z < (next_z - z) / 2:
                    output[row, column] = 0
    return output
