"""Multi-view stereo: a plane sweep with semi-global matching (SGM), filtered by depth consistency between views."""

from concurrent.futures import Executor

import cv2
import numpy as np
from jaxtyping import Float32

from scene4d.freeocc.jit_options import kernel, transform_point
from scene4d.freeocc.slam.keyframes import SlamKeyframe, count_matches
from scene4d.geometry.se3 import compute_pose_distance, invert_pose
from scene4d.utils.errors import UserError

NO_PARALLAX_MESSAGE = (
    "The camera's motion gives no depth: with mode=mono the camera must translate past textured surfaces, and not "
    "only rotate or stand still. Record again while walking, or use a depth camera (mode=rgbd)."
)

_MIN_WIDTH = 112  # the sweep uses the smallest pyramid level with at least this width
_PLANE_COUNT = 64
_MAX_SOURCE_COUNT = 6
_MIN_PARALLAX = 0.03  # baseline / median depth
_SATURATED_PARALLAX = 0.15  # more does not improve a source's rank
_SPURIOUS_PARALLAX_PER_RADIAN = 0.1  # what rolling shutter or calibration error can produce under pure rotation
_SGM_STEP_PENALTY = 0.15  # P1
_SGM_JUMP_PENALTY = 1.5  # P2
_MAX_COST = 1.0
_RELATIVE_DEPTH_TOLERANCE = 0.03
_MIN_CONSISTENT_VIEW_COUNT = 2
_MIN_COVERAGE = 0.2  # fraction of all pixels


def compute_stereo_depths(keyframes: list[SlamKeyframe], executor: Executor) -> dict[SlamKeyframe, np.ndarray]:
    """Return each keyframe's z-depth at the frame's resolution, in world units; 0 where other views disagree.

    Raises:
        UserError: If less than `_MIN_COVERAGE` of the pixels have a depth.
    """
    widths = [image.shape[1] for image in keyframes[0].pyramid.images]
    level = max(sum(width >= _MIN_WIDTH for width in widths) - 1, 0)
    intrinsics = keyframes[0].pyramid.intrinsics / 2**level
    images = {keyframe: _normalise_contrast(keyframe.pyramid.images[level]) for keyframe in keyframes}
    sources = {keyframe: _select_source_keyframes(keyframe) for keyframe in keyframes}

    def sweep_planes(keyframe: SlamKeyframe) -> np.ndarray:
        point_inverse_depths = keyframe.points.coordinates[keyframe.points.is_converged, 3]
        if len(point_inverse_depths) < 10 or not sources[keyframe]:
            return np.zeros_like(images[keyframe])
        low, high = np.quantile(point_inverse_depths, [0.02, 0.98])
        planes = np.linspace(0.6 * low, 1.4 * high, _PLANE_COUNT, dtype=np.float32)
        best_sources = sources[keyframe][:_MAX_SOURCE_COUNT]
        sources_from_world = np.stack([source.camera_from_world for source in best_sources])
        sources_from_camera = sources_from_world @ invert_pose(keyframe.camera_from_world)
        source_images = np.stack([_compute_bilinear_coefficients(images[source]) for source in best_sources])
        costs = _compute_cost_volume(images[keyframe], source_images, intrinsics, sources_from_camera, planes)
        inverse_depth = _select_inverse_depth(_aggregate_costs_sgm(cv2.blur(costs, (3, 3))), planes)
        if keyframe.pyramid.motion_mask is not None:
            inverse_depth[
                cv2.resize(keyframe.pyramid.motion_mask.astype(np.float32), inverse_depth.shape[::-1]) > 0
            ] = 0
        return inverse_depth

    inverse_depths = dict(zip(keyframes, executor.map(sweep_planes, keyframes), strict=True))

    def filter_keyframe(keyframe: SlamKeyframe) -> np.ndarray:
        world_from_camera = invert_pose(keyframe.camera_from_world)
        views = [(inverse_depths[source], source.camera_from_world @ world_from_camera) for source in sources[keyframe]]
        return filter_by_consistency(inverse_depths[keyframe], views, intrinsics, _MIN_CONSISTENT_VIEW_COUNT)

    filtered = list(executor.map(filter_keyframe, keyframes))
    if np.mean([np.mean(inverse_depth > 0) for inverse_depth in filtered]) < _MIN_COVERAGE:
        raise UserError(NO_PARALLAX_MESSAGE)
    depths = executor.map(_upsample_to_depth, keyframes, filtered, [level] * len(keyframes))
    return dict(zip(keyframes, depths, strict=True))


def filter_by_consistency(
    inverse_depth: Float32[np.ndarray, "height width"],
    views: list[tuple[np.ndarray, np.ndarray]],
    intrinsics: np.ndarray,
    min_view_count: int,
) -> Float32[np.ndarray, "height width"]:
    """Return the mean inverse depth of the consistent views, or 0 where fewer than `min_view_count` are consistent.

    Args:
        inverse_depth: Of the camera; 0 is missing.
        views: For each other view, its inverse depth map and `view_from_camera`.
        intrinsics: (fx, fy, cx, cy) of all the inverse depth maps.
        min_view_count: Not counting the camera itself.
    """
    accumulators = np.zeros((2, *inverse_depth.shape), np.float32)
    for view_inverse_depth, view_from_camera in views:
        _accumulate_consistent_view(inverse_depth, view_inverse_depth, intrinsics, view_from_camera, accumulators)
    counts, sums = accumulators
    return np.where(counts >= min_view_count, (inverse_depth + sums) / (1 + counts), np.float32(0))


def _normalise_contrast(image: np.ndarray) -> np.ndarray:
    """Apply local contrast normalisation, for invariance to exposure."""
    high_pass = image.astype(np.float32)
    high_pass -= cv2.GaussianBlur(high_pass, (0, 0), 2.0)
    return high_pass / np.sqrt(cv2.GaussianBlur(high_pass * high_pass, (0, 0), 2.0) + 2.0)


def _compute_bilinear_coefficients(image: np.ndarray) -> np.ndarray:
    """Return [H * W, 4]: each pixel's value and its u, v and mixed differences, so that one gather interpolates."""
    du = np.diff(image, axis=1, append=image[:, -1:])
    dv = np.diff(image, axis=0, append=image[-1:])
    duv = np.diff(du, axis=0, append=du[-1:])
    return np.stack([image, du, dv, duv], -1).reshape(-1, 4)


def _select_source_keyframes(keyframe: SlamKeyframe) -> list[SlamKeyframe]:
    """Return the connected keyframes that have parallax, best first."""
    scores = {}
    for source, matches in keyframe.covisibility_edges.items():
        baseline, angle = compute_pose_distance(source.camera_from_world, keyframe.camera_from_world)
        parallax = baseline / keyframe.median_depth
        if parallax >= _MIN_PARALLAX + _SPURIOUS_PARALLAX_PER_RADIAN * angle:
            scores[source] = count_matches(matches) * min(parallax, _SATURATED_PARALLAX)
    return sorted(scores, key=lambda source: -scores[source])


def _upsample_to_depth(keyframe: SlamKeyframe, inverse_depth: np.ndarray, level: int) -> np.ndarray:
    """Return depth at the frame's resolution: bilinear within a surface, and nearest neighbour at depth edges."""
    height, width = keyframe.pyramid.frame_shape
    scale_x, scale_y = np.divide(keyframe.pyramid.images[0].shape[::-1], (width, height))
    level_from_frame = np.array([[scale_x, 0, (scale_x - 1) / 2], [0, scale_y, (scale_y - 1) / 2]]) / 2**level
    bilinear, nearest = (
        cv2.warpAffine(inverse_depth, level_from_frame, (width, height), flags=interpolation | cv2.WARP_INVERSE_MAP)
        for interpolation in (cv2.INTER_LINEAR, cv2.INTER_NEAREST)
    )
    upsampled = np.where(np.abs(bilinear - nearest) < _RELATIVE_DEPTH_TOLERANCE * nearest, bilinear, nearest)
    return np.divide(1, upsampled, out=np.zeros_like(upsampled), where=upsampled > 0)


@kernel
def _compute_cost_volume(
    image: np.ndarray,
    source_images: np.ndarray,
    intrinsics: np.ndarray,
    sources_from_camera: np.ndarray,
    planes: np.ndarray,
) -> np.ndarray:
    """Return [H, W, planes] truncated absolute differences, averaged over the sources in which the point is visible."""
    fx, fy, cx, cy = intrinsics
    height, width = image.shape
    f32 = np.float32
    plane_count = len(planes)
    costs = np.empty((height, width, plane_count), f32)
    view_counts = np.empty(plane_count, f32)
    pixel_indices = np.empty(plane_count, np.int32)
    alphas_u = np.empty(plane_count, f32)
    alphas_v = np.empty(plane_count, f32)
    for row in range(height):
        for column in range(width):
            for plane in range(plane_count):  # a prior, which is the cost of a point that no source sees
                costs[row, column, plane] = 0.6 * _MAX_COST
                view_counts[plane] = 1
            for source in range(len(source_images)):
                x, y, z = transform_point(sources_from_camera[source], (column - cx) / fx, (row - cy) / fy, 1.0, 0.0)
                tx = sources_from_camera[source, 0, 3]
                ty = sources_from_camera[source, 1, 3]
                tz = sources_from_camera[source, 2, 3]
                # The homogeneous source pixel is K R ray + K t * inverse depth.
                ray_u = f32(fx * x + cx * z)
                ray_v = f32(fy * y + cy * z)
                epipole_u = f32(fx * tx + cx * tz)
                epipole_v = f32(fy * ty + cy * tz)
                for plane in range(plane_count):  # separate from the gathers, so that it is vectorised
                    inverse_z = f32(1) / max(f32(z) + f32(tz) * planes[plane], f32(1e-3))
                    u = (ray_u + epipole_u * planes[plane]) * inverse_z
                    v = (ray_v + epipole_v * planes[plane]) * inverse_z
                    inside = (u >= 0) & (u < f32(width - 1)) & (v >= 0) & (v < f32(height - 1))
                    pixel_indices[plane] = np.int32(np.floor(v) * f32(width) + np.floor(u)) if inside else np.int32(-1)
                    alphas_u[plane] = u - np.floor(u)
                    alphas_v[plane] = v - np.floor(v)
                for plane in range(plane_count):
                    if pixel_indices[plane] >= 0:
                        pixel = np.uint32(pixel_indices[plane])
                        du = alphas_u[plane]
                        dv = alphas_v[plane]
                        value = source_images[source, pixel, 0] + source_images[source, pixel, 1] * du
                        value += (source_images[source, pixel, 2] + source_images[source, pixel, 3] * du) * dv
                        costs[row, column, plane] += min(abs(value - image[row, column]), f32(_MAX_COST))
                        view_counts[plane] += f32(1)
            for plane in range(plane_count):
                costs[row, column, plane] /= view_counts[plane]
    return costs


@kernel
def _aggregate_costs_sgm(costs: np.ndarray) -> np.ndarray:
    """Sum the semi-global matching path costs (Hirschmueller, 2008) over the four axis directions."""
    height, width, plane_count = costs.shape
    total_costs = np.zeros_like(costs)
    path_costs = np.empty(plane_count, np.float32)
    previous_costs = np.empty(plane_count + 2, np.float32)  # padded by one plane at either end
    previous_costs[0] = previous_costs[-1] = _SGM_JUMP_PENALTY
    for direction in range(4):
        line_count, line_length = (height, width) if direction < 2 else (width, height)
        for line in range(line_count):
            path_costs[:] = 0
            min_cost = np.float32(0)
            for step in range(line_length):
                position = step if direction % 2 else line_length - 1 - step
                row, column = (line, position) if direction < 2 else (position, line)
                for plane in range(plane_count):
                    previous_costs[plane + 1] = path_costs[plane] - min_cost
                min_cost = np.float32(1e9)
                for plane in range(plane_count):
                    step_cost = min(previous_costs[plane], previous_costs[plane + 2]) + np.float32(_SGM_STEP_PENALTY)
                    path_costs[plane] = costs[row, column, plane] + min(
                        previous_costs[plane + 1], step_cost, np.float32(_SGM_JUMP_PENALTY)
                    )
                    total_costs[row, column, plane] += path_costs[plane]
                    min_cost = min(min_cost, path_costs[plane])
    return total_costs


def _select_inverse_depth(costs: np.ndarray, planes: np.ndarray) -> np.ndarray:
    """Winner-take-all with parabolic sub-plane refinement; 0 where the minimum is at the first or the last plane."""
    best_plane = costs.argmin(2)
    inner_plane = best_plane.clip(1, len(planes) - 2)
    previous_cost, best_cost, next_cost = (
        np.take_along_axis(costs, inner_plane[..., None] + offset, 2)[..., 0] for offset in (-1, 0, 1)
    )
    subplane_offset = (previous_cost - next_cost) / (2 * (previous_cost + next_cost - 2 * best_cost)).clip(min=1e-6)
    spacing = float(planes[1] - planes[0])
    inverse_depth = np.where(best_plane == inner_plane, planes[inner_plane] + subplane_offset * spacing, np.float32(0))
    inverse_depth = cv2.medianBlur(inverse_depth, 3)
    smoothed = cv2.bilateralFilter(inverse_depth, 7, 1.5 * spacing, 3)  # removes the quantisation steps
    return np.where(inverse_depth > 0, smoothed, np.float32(0))


@kernel
def _accumulate_consistent_view(
    inverse_depth: np.ndarray,
    view_inverse_depth: np.ndarray,
    intrinsics: np.ndarray,
    view_from_camera: np.ndarray,
    accumulators: np.ndarray,
) -> None:
    """Where the view is consistent, add 1 to `accumulators[0]` and its inverse depth to `accumulators[1]`."""
    fx, fy, cx, cy = intrinsics
    height, width = inverse_depth.shape
    for row in range(height):
        for column in range(width):
            x, y, z = transform_point(
                view_from_camera, (column - cx) / fx, (row - cy) / fy, 1.0, float(inverse_depth[row, column])
            )
            if inverse_depth[row, column] > 0 and z > 0.1:
                u = fx * x / z + cx + 0.5
                v = fy * y / z + cy + 0.5
                if 0 <= u < width and 0 <= v < height:
                    measured = view_inverse_depth[int(v), int(u)] * z  # converted to this camera's inverse depth
                    if abs(measured / inverse_depth[row, column] - 1) < _RELATIVE_DEPTH_TOLERANCE:
                        accumulators[0, row, column] += 1
                        accumulators[1, row, column] += measured
