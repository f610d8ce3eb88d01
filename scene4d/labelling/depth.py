"""Dense depth: the accumulated points that a camera sees, with occlusion by surfels and boxes."""

import numpy as np
from jaxtyping import Bool, Float32, Float64

from scene4d.labelling.camera_view import MIN_DEPTH_M, CameraView
from scene4d.labelling.scene import AccumulatedScene, ActorSnapshot
from scene4d.labelling.surfels import Points, SurfelCloud
from scene4d.utils.jit import jit

# A point is occluded if its depth exceeds that of the nearest surfel times the ratio, plus the margin.
_OCCLUSION_RATIO = 1.04
_OCCLUSION_MARGIN_M = 0.25
_IMAGE_MARGIN = 0.25  # a surfel whose centre is this fraction of the image's size outside it can still cover pixels
_EXTENT_SCALE = 1.1
_ALL_QUADRANTS = 0b1111


def render_depth(
    scene: AccumulatedScene, actors: ActorSnapshot, view: CameraView, fill: bool = True
) -> Float32[np.ndarray, "h w"]:
    """Return z-depth in metres, 0 where there is none.

    A pixel takes its nearest unoccluded point. With `fill`, a pixel without one takes the surfels that surround it.
    """
    rays = view.camera.compute_rays().numpy()
    layers = [(scene.static_surfels, None), (actors.surfels, actors.surfels.velocities)]
    delay = view.time - actors.time
    layer_surfels = [_project_surfels(view, surfels, velocities, delay) for surfels, velocities in layers]
    surfel_arrays = [np.concatenate(arrays) for arrays in zip(*layer_surfels, strict=True)]
    front_depth, blended_depth = _rasterise_surfels(*surfel_arrays, rays, view.camera.intrinsics.numpy())
    # Dark paint and glass return few points, so without the boxes the street would show through a car.
    exit_depth = compute_box_exit_depth(view, rays, actors.extrapolate_boxes(view.time), actors.box_sizes)
    max_depth = np.minimum(front_depth * _OCCLUSION_RATIO, exit_depth).ravel() + _OCCLUSION_MARGIN_M

    depth = np.full(max_depth.shape, np.inf, np.float32)
    for surfels, velocities in layers:
        point_velocities = None if velocities is None else velocities[surfels.surfel_indices]
        _, pixels, camera_points = view.project_points(surfels.points, point_velocities, delay)
        np.minimum.at(depth, view.compute_pixel_indices(pixels), camera_points[:, 2])
    if fill:
        depth = np.where(depth <= max_depth, depth, blended_depth.ravel())
    return np.where(np.isfinite(depth) & (depth <= max_depth), depth, 0).reshape(view.size)


def compute_box_exit_depth(
    view: CameraView,
    rays: Float32[np.ndarray, "h w 3"],
    scene_from_boxes: Float64[np.ndarray, "b 4 4"],
    sizes: Float32[np.ndarray, "b 3"],
) -> Float32[np.ndarray, "h w"]:
    """Return the z-depth at which each of `rays` (z = 1) first leaves a box, or infinity."""
    exit_depth = np.full(view.size, np.inf, np.float32)
    boxes_from_camera = np.linalg.inv(scene_from_boxes) @ view.scene_from_camera
    _intersect_boxes(boxes_from_camera, sizes.astype(np.float64) / 2, rays, exit_depth)
    return exit_depth


def matches_depth_map(
    point_depth: Float32[np.ndarray, "k"], map_depth: Float32[np.ndarray, "k"]
) -> Bool[np.ndarray, "k"]:
    """Return whether points at `point_depth` are the surface that a depth map shows at their pixels."""
    tolerance = map_depth * (_OCCLUSION_RATIO - 1) + _OCCLUSION_MARGIN_M
    return (map_depth > 0) & (np.abs(point_depth - map_depth) <= tolerance)


def _project_surfels(
    view: CameraView, surfels: SurfelCloud, velocities: Points | None, delay: float
) -> tuple[np.ndarray, ...]:
    """Return pixels, and camera-frame centres, normals and radii. A surfel without a normal faces the camera."""
    indices, pixels, centres = view.project_points(surfels.centres, velocities, delay, _IMAGE_MARGIN)
    normals = surfels.normals[indices] @ view.scene_from_camera[:3, :3].astype(np.float32)
    view_directions = centres / np.linalg.norm(centres, axis=1, keepdims=True)
    return pixels, centres, np.where(normals.any(1, keepdims=True), normals, view_directions), surfels.radii[indices]


@jit(error_model="numpy")
def _rasterise_surfels(
    pixels: np.ndarray,
    centres: np.ndarray,
    normals: np.ndarray,
    radii: np.ndarray,
    rays: np.ndarray,
    intrinsics: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Two-pass surface splatting. Return each pixel's nearest surfel depth, and the blend of the front surfels.

    The blend is infinite unless the pixel has surfel centres in all four quadrants, so that a surface does not grow
    past its last point.
    """
    height, width = rays.shape[:2]
    front_depth = np.full((height, width), np.inf, np.float32)
    depth_sums = np.zeros((height, width), np.float32)
    weight_sums = np.zeros((height, width), np.float32)
    quadrants = np.zeros((height, width), np.uint8)
    for is_blend_pass in (False, True):
        for surfel in range(len(radii)):
            u, v = pixels[surfel]
            x, y, z = centres[surfel]
            nx, ny, nz = normals[surfel]
            radius = radii[surfel]
            # The disc's half extents in a pinhole image, which no other lens exceeds by much.
            scale = _EXTENT_SCALE * radius / max(z - radius, 0.5 * z)
            extent_u = scale * intrinsics[0] * np.sqrt(max(1 + (x / z) ** 2 - (nx - nz * x / z) ** 2, 0)) + 0.5
            extent_v = scale * intrinsics[1] * np.sqrt(max(1 + (y / z) ** 2 - (ny - nz * y / z) ** 2, 0)) + 0.5
            plane_offset = nx * x + ny * y + nz * z
            for row in range(max(int(np.ceil(v - extent_v)), 0), min(int(np.floor(v + extent_v)) + 1, height)):
                for column in range(max(int(np.ceil(u - extent_u)), 0), min(int(np.floor(u + extent_u)) + 1, width)):
                    ray_x = rays[row, column, 0]
                    ray_y = rays[row, column, 1]
                    depth = plane_offset / (nx * ray_x + ny * ray_y + nz)
                    squared_distance = (depth * ray_x - x) ** 2 + (depth * ray_y - y) ** 2 + (depth - z) ** 2
                    falloff = 1 - squared_distance / radius**2
                    if not falloff > 0 or depth < MIN_DEPTH_M:
                        continue
                    if not is_blend_pass:
                        front_depth[row, column] = min(front_depth[row, column], depth)
                    elif depth <= front_depth[row, column] * _OCCLUSION_RATIO + _OCCLUSION_MARGIN_M:
                        depth_sums[row, column] += falloff * falloff * depth
                        weight_sums[row, column] += falloff * falloff
                        quadrants[row, column] |= 1 << (2 * (v > row) + (u > column))
    return front_depth, np.where(quadrants == _ALL_QUADRANTS, depth_sums / weight_sums, np.float32(np.inf))


@jit(error_model="numpy")
def _intersect_boxes(
    boxes_from_camera: np.ndarray, half_sizes: np.ndarray, rays: np.ndarray, exit_depth: np.ndarray
) -> None:
    """Ray-box intersection by the slab method, after a bounding-sphere test."""
    for box in range(len(half_sizes)):
        box_from_camera = boxes_from_camera[box]
        half_size = half_sizes[box]
        cx, cy, cz = [-(box_from_camera[:3, axis] * box_from_camera[:3, 3]).sum() for axis in range(3)]
        # The power of the camera with respect to the bounding sphere: positive if it lies outside.
        sphere_power = cx * cx + cy * cy + cz * cz - (half_size * half_size).sum()
        for row in range(rays.shape[0]):
            for column in range(rays.shape[1]):
                x = rays[row, column, 0]
                y = rays[row, column, 1]
                projection = cx * x + cy * y + cz
                if projection * abs(projection) < sphere_power * (x * x + y * y + 1) and sphere_power > 0:
                    continue
                entry = -np.inf
                exit_ = np.inf
                for axis in range(3):
                    direction = box_from_camera[axis, 0] * x + box_from_camera[axis, 1] * y + box_from_camera[axis, 2]
                    low = (-half_size[axis] - box_from_camera[axis, 3]) / direction
                    high = (half_size[axis] - box_from_camera[axis, 3]) / direction
                    entry = max(entry, min(low, high))
                    exit_ = min(exit_, max(low, high))
                if 0 < entry < exit_:
                    exit_depth[row, column] = min(exit_depth[row, column], exit_)
