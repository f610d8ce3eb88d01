"""A 2D occupancy grid of a map, for a robot that drives on its floor."""

import dataclasses
import math
from collections.abc import Sequence
from itertools import dropwhile

import cv2
import numpy as np
from jaxtyping import Bool
from scipy import ndimage

from scene4d.freeocc.exports.ground import Ground
from scene4d.freeocc.exports.specks import find_specks
from scene4d.freeocc.mapping.bounding_boxes import compute_aabb, expand_aabb, merge_aabbs
from scene4d.freeocc.mapping.floor_detection import compute_floor_from_world, find_floor
from scene4d.freeocc.mapping.free_space import carve_free_space
from scene4d.freeocc.mapping.keyframes import MapKeyframe
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.projection.projector import grid_around
from scene4d.geometry.grids import VoxelGrid
from scene4d.geometry.se3 import transform_points
from scene4d.io.nav2 import FloorPlan
from scene4d.io.occupancy import FREE, OCCUPIED, UNKNOWN
from scene4d.utils.errors import UserError

SCALE_ADVICE = "Map again with slam.camera_height=, slam.known_distance= or, with slam=given, poses.units=."
_DEFAULT_RESOLUTION_M = 0.05
_MAX_RESOLUTION_M = 1.0
_MAX_FOOTPRINT_RADIUS_M = 2.0
_OVERHEAD_MARGIN_M = 0.3
_MIN_DROP_AREA_M2 = 0.05  # for lower ground to outweigh having walked there
_MIN_TRAVEL_M = 0.05  # a camera that never moved may stand on furniture
_MAX_STEP_M = 1.0  # a longer step is a gap in tracking or between visits, along which the path is unknown


def build_floor_plan(
    scene_map: SceneMap,
    resolution: float | None = None,
    min_height: float = 0.1,
    max_height: float = 1.5,
    up: Sequence[float] | None = None,
    camera_height: float | None = None,
    footprint_radius: float = 0.3,
) -> FloorPlan:
    """Project the map onto its floor, or raise `UserError` with the reason why that is impossible.

    A cell is occupied if it holds a surface between the two heights, or if the only ground in it is `min_height` below
    the floor. Otherwise it is free if its floor, or the space just above that, was observed, or if it was walked
    on. A ray that passed higher up leaves it unknown. Specks and reflections in the floor are no surfaces.
    Heights are measured from the local ground, which follows gentle slopes.

    Args:
        scene_map: A map with metric scale.
        resolution: Metres per cell; None is 0.05, or the map's spacing if that is coarser.
        min_height: Metres above the floor from which a surface is an obstacle.
        max_height: Metres above the floor up to which it is.
        up: As for `find_floor`.
        camera_height: As for `find_floor`.
        footprint_radius: Metres around the camera's path that its carrier has shown to be free; 0 clears nothing.
    """
    if not scene_map.metric:
        raise UserError(f"A Nav2 map needs metres, and this map's scale is arbitrary. {SCALE_ADVICE}")
    resolution = max(_DEFAULT_RESOLUTION_M, scene_map.spacing) if resolution is None else resolution
    if not isinstance(resolution, int | float) or not 0.99 * scene_map.spacing <= resolution <= _MAX_RESOLUTION_M:
        raise UserError(
            f"resolution must be from the map's spacing, {scene_map.spacing:g}, to {_MAX_RESOLUTION_M:g} metres, "
            f"got {resolution!r}."
        )
    if not 0 < (min_height or 0) < (max_height or 0):
        raise UserError(f"min_height must lie between 0 and max_height, got {min_height!r} and {max_height!r}.")
    if not isinstance(footprint_radius, int | float) or not 0 <= footprint_radius <= _MAX_FOOTPRINT_RADIUS_M:
        raise UserError(
            f"footprint_radius must be from 0 to {_MAX_FOOTPRINT_RADIUS_M:g} metres, got {footprint_radius!r}."
        )
    map_from_world = compute_floor_from_world(find_floor(scene_map, up, camera_height))
    map_from_cameras = map_from_world @ scene_map.world_from_cameras
    keyframes = [
        dataclasses.replace(keyframe, world_from_camera=map_from_camera)
        for keyframe, map_from_camera in zip(scene_map.keyframes, map_from_cameras, strict=True)
    ]
    points = scene_map.gaussians.compute_centres(map_from_cameras)
    anchors = scene_map.buffer.columns.keyframe_indices
    camera_path = transform_points(map_from_world, scene_map.get_camera_path())
    if not scene_map.camera_path:  # the straight line between two keyframes need not have been walked
        footprint_radius = 0
    ground = Ground(points, scene_map.spacing)
    heights = points[:, 2] - ground.get_offsets(points)
    # Surfaces above `max_height` are clustered too, so that the tip of a hanging lamp is not isolated.
    indices = ((np.abs(heights) >= min_height) & (heights <= max_height + _OVERHEAD_MARGIN_M)).nonzero()[0]
    is_relevant = heights <= max_height
    is_relevant[indices] &= ~find_specks(
        points.take(indices, 0),
        heights[indices] - min_height,
        anchors[indices],
        keyframes,
        scene_map.spacing,
        camera_path,
        footprint_radius,
    )
    points = points.compress(is_relevant, 0)
    points[:, 2] = heights[is_relevant]

    path_box = expand_aabb(compute_aabb(camera_path, np.eye(4)), footprint_radius)
    grid = grid_around(merge_aabbs(np.stack([compute_aabb(points, np.eye(4)), path_box])) * [1, 1, 0], resolution)
    state = np.full(grid.shape[:2], UNKNOWN, np.uint8)
    plan = FloorPlan(
        state, grid.origin[:2], grid.voxel_size, map_from_world, (min_height, max_height), camera_path[:, :2]
    )
    has_floor = _rasterise_points(plan, points.compress(np.abs(points[:, 2]) < min_height, 0))
    has_obstacle = _rasterise_points(plan, points.compress(points[:, 2] >= min_height, 0))
    is_lower = points[:, 2] <= -min_height
    cameras = map_from_cameras[anchors[is_relevant][is_lower], :3, 3]
    has_drop = _rasterise_points(plan, _remove_reflections(plan, has_floor, points[is_lower], cameras)) & ~has_floor
    drop_labels, _ = ndimage.label(has_drop, np.ones((3, 3)))
    has_large_drop = has_drop & (np.bincount(drop_labels.ravel())[drop_labels] * resolution**2 >= _MIN_DROP_AREA_M2)
    is_walked = _rasterise_footprint(plan, footprint_radius, has_obstacle | has_large_drop)

    lowest_layer = VoxelGrid((*plan.origin, float(min_height)), grid.voxel_size, (*grid.shape[:2], 1))
    layer_state = np.full(lowest_layer.shape, UNKNOWN, np.uint8)
    carve_free_space(layer_state, lowest_layer, keyframes)
    offsets = ground.get_offsets(plan.compute_centres(np.moveaxis(np.indices(state.shape), 0, -1)))
    is_clear = (layer_state[..., 0] == FREE) & (np.abs(offsets) < min_height / 2)  # where that layer is near the ground
    # The floor under an object that arrived later was observed, or walked on, before it did.
    is_interior = _find_object_interiors(lowest_layer, points[:, 2].max(initial=min_height), keyframes)
    state[(has_floor | is_clear | is_walked) & ~is_interior] = FREE
    state[has_obstacle | (has_drop & ~is_walked)] = OCCUPIED
    return plan


def _rasterise_points(plan: FloorPlan, points: np.ndarray) -> Bool[np.ndarray, "x y"]:
    mask = np.zeros(plan.state.shape, bool)
    mask[*plan.locate_cells(points[:, :2]).T] = True
    return mask


def _remove_reflections(plan: FloorPlan, has_floor: np.ndarray, points: np.ndarray, cameras: np.ndarray) -> np.ndarray:
    """Return those `points` below the floor whose ray from its camera did not pass through observed floor."""
    alphas = (cameras[:, 2:] / (cameras[:, 2:] - points[:, 2:])).clip(0, 1)
    crossings = cameras[:, :2] + alphas * (points[:, :2] - cameras[:, :2])
    is_solid_floor = ndimage.binary_erosion(has_floor, iterations=2)  # a ray over the edge of a step is valid
    return points[~is_solid_floor[*plan.locate_cells(crossings).T]]


def _rasterise_footprint(plan: FloorPlan, radius: float, is_occupied: np.ndarray) -> Bool[np.ndarray, "x y"]:
    """Return the cells within `radius` of the camera's path that no obstacle separates from it."""
    is_on_path = np.zeros(plan.state.shape, np.uint8)
    if radius == 0 or np.ptp(plan.path, axis=0).max() < _MIN_TRAVEL_M:
        return is_on_path > 0
    pixels = plan.locate_cells(plan.path)[:, ::-1].astype(np.int32)
    gap_indices = (np.linalg.norm(np.diff(plan.path, axis=0), axis=1) > _MAX_STEP_M).nonzero()[0] + 1
    cv2.polylines(is_on_path, np.split(pixels, gap_indices), False, 1)
    is_on_path[pixels[:, 1], pixels[:, 0]] = 1
    cell_radius = radius / plan.resolution
    is_near = cv2.distanceTransform(1 - is_on_path, cv2.DIST_L2, cv2.DIST_MASK_PRECISE) <= cell_radius + 1e-3
    # Geodesic dilation. It is 4-connected, so it cannot cross a diagonal wall, and needs up to sqrt(2) r steps.
    step_count = math.ceil(math.sqrt(2) * cell_radius)
    return ndimage.binary_dilation((is_on_path > 0) & ~is_occupied, iterations=step_count, mask=is_near & ~is_occupied)


def _find_object_interiors(lowest_layer: VoxelGrid, top: float, keyframes: list[MapKeyframe]) -> np.ndarray:
    """Return the [X, Y] mask of the cells that hold the inside of a partial keyframe's object, up to height `top`."""
    recent_keyframes = list(dropwhile(lambda keyframe: not keyframe.is_partial, keyframes))
    if not recent_keyframes:
        return np.zeros(lowest_layer.shape[:2], bool)
    layer_count = int((top - lowest_layer.origin[2]) / lowest_layer.voxel_size) + 1
    grid = VoxelGrid(lowest_layer.origin, lowest_layer.voxel_size, (*lowest_layer.shape[:2], layer_count))
    state = np.full(grid.shape, FREE, np.uint8)
    carve_free_space(state, grid, recent_keyframes)
    return (state != FREE).any(2)
