"""The floor of a map: which way is up, and whether the lowest horizontal plane is the floor, a table or the ceiling."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Float64

from scene4d.freeocc.floor import FloorPlane, SurfaceSamples, estimate_up_direction, fit_floor_plane, sample_surfaces
from scene4d.freeocc.mapping.keyframes import MapKeyframe
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.geometry.voxel_hash import compute_voxel_keys
from scene4d.utils.errors import UserError

_MAX_VIEW_COUNT = 100
_MIN_LABELLED_SAMPLE_COUNT = 200
_MAX_HEIGHT_RANGE_M = 1.2  # of a camera on one storey
_AREA_CELL_SIZE_M = 0.2
_ON_PLANE_DISTANCE_M = 0.06
_MIN_HORIZONTAL_COSINE = 0.94  # between a normal and the vertical
_FURNITURE_HEIGHTS_M = (0.25, 1.2)  # of seats, tables and counters
_MIN_FURNITURE_AREA_M2 = 0.5
_MIN_CEILING_BRIGHTNESS_RATIO = 1.2  # EN 12464-1 gives ceilings a reflectance of 0.7 to 0.9, and floors 0.2 to 0.4
_MAX_TABLE_AREA_M2 = 4.0
_MAX_HEIGHT_ABOVE_TABLE_M = 1.2  # of a camera that is held or mounted indoors
_UP_ADVICE = "Give the approximate up direction in the trajectory's frame, as in `scene4d nav2 map=DIR up=[0,0,1]`."


def find_floor(
    scene_map: SceneMap, up: Sequence[float] | None = None, camera_height: float | None = None
) -> FloorPlane:
    """Return the map's floor plane, or raise `UserError` with the reason why there is none.

    Args:
        scene_map: In a map without metric scale, a table or the ceiling is not told from the floor.
        up: Approximately, in the map's world frame. None takes it from the labels, or from upright images.
        camera_height: The cameras' median height above the floor in metres, for a floor that was not in view.
    """
    if not scene_map.keyframes:
        raise UserError("No floor was found, because the map has no keyframes.")
    if scene_map.is_floor_aligned and up is None and camera_height is None:
        return FloorPlane(np.array([0.0, 0.0, 1.0]), 0.0)
    samples = sample_surfaces(_subsample([keyframe for keyframe in scene_map.keyframes if not keyframe.is_partial]))
    labelled_samples = _sample_labelled_floor(scene_map)
    positions = scene_map.world_from_cameras[:, :3, 3]
    up = (0.0, 0.0, 1.0) if scene_map.is_floor_aligned and up is None else up
    if up is not None:
        floor = fit_floor_plane(samples, positions, _validate_direction(up))
    else:
        floor = _fit_floor_of_unknown_direction(scene_map, samples, labelled_samples)
    if floor is None:
        raise UserError(f"No floor was found in the map. Was it in view, and the camera upright? {_UP_ADVICE}")
    heights = floor.compute_heights(positions)
    if camera_height is not None:
        return FloorPlane(floor.up, floor.level + float(np.median(heights)) - camera_height)
    if not scene_map.metric:
        return floor
    height_range = np.ptp(np.quantile(heights, [0.05, 0.95]))
    if up is None and height_range > _MAX_HEIGHT_RANGE_M:
        raise UserError(
            f"The camera's height varies by {height_range:.1f} m over what looks like the floor, so that may be a "
            f"wall, or the lowest of several storeys. {_UP_ADVICE}"
        )
    _refuse_table_top(scene_map, floor, samples, labelled_samples)
    return floor


def estimate_camera_height(scene_map: SceneMap) -> float:
    """Return the keyframes' median height above the floor, in the map's unit. Raises `UserError` as `find_floor`."""
    return float(np.median(find_floor(scene_map).compute_heights(scene_map.world_from_cameras[:, :3, 3])))


def fit_labelled_floor(scene_map: SceneMap) -> FloorPlane | None:
    """Return the plane of the surfaces whose best word is `floor`, or None if there are too few."""
    samples = _sample_labelled_floor(scene_map)
    return fit_floor_plane(samples, scene_map.world_from_cameras[:, :3, 3], _get_median_normal(samples))


def compute_floor_from_world(floor: FloorPlane) -> Float64[np.ndarray, "4 4"]:
    """Return the pose into a frame whose z is up and 0 on the floor, with its origin below the world's.

    Its x axis is the world's x if the world's z is up, and points ahead if the world frame is a camera's.
    """
    forward = np.roll(np.eye(3)[np.abs(floor.up).argmax()], 1)
    left = np.cross(floor.up, forward)
    left /= np.linalg.norm(left)
    floor_from_world = np.eye(4)
    floor_from_world[:3, :3] = [np.cross(left, floor.up), left, floor.up]
    floor_from_world[2, 3] = -floor.level
    return floor_from_world


def _fit_floor_of_unknown_direction(
    scene_map: SceneMap, samples: SurfaceSamples, labelled_samples: SurfaceSamples
) -> FloorPlane | None:
    """Try the side from which the labelled floor was seen, which holds for any mount, and then upright images."""
    positions = scene_map.world_from_cameras[:, :3, 3]
    floor = fit_floor_plane(samples, positions, _get_median_normal(labelled_samples))
    label_vote = -1 if floor else 0
    floor = floor or fit_floor_plane(samples, positions, estimate_up_direction(scene_map.world_from_cameras))
    if floor is None or not scene_map.metric:
        return floor
    votes = _count_ceiling_votes(scene_map, floor, samples) + label_vote
    if votes <= 0:
        return floor
    opposite = fit_floor_plane(samples, positions, -floor.up)
    if votes >= 2 and opposite and _count_ceiling_votes(scene_map, opposite, samples) < 0:
        return opposite
    raise UserError(
        f"No floor was found: the surface {np.median(floor.compute_heights(positions)):.2f} m below the image looks "
        f"like the ceiling, so the camera may be upside down. {_UP_ADVICE}"
    )


def _count_ceiling_votes(scene_map: SceneMap, plane: FloorPlane, samples: SurfaceSamples) -> int:
    """Return the number of independent cues for `plane` being the ceiling, minus those for it being the floor."""
    heights = plane.compute_heights(samples.points)
    is_horizontal = np.abs(samples.normals @ plane.up) > _MIN_HORIZONTAL_COSINE
    low, high = _FURNITURE_HEIGHTS_M
    opposite_height = np.quantile(heights, 0.99)
    near_area = _compute_area(plane, samples.points[is_horizontal & (heights > low) & (heights < high)])
    far_area = _compute_area(
        plane, samples.points[is_horizontal & (heights > high) & (heights < opposite_height - low)]
    )
    pitch_degrees = _compute_mean_pitch_degrees(scene_map, plane)
    camera_height = np.median(plane.compute_heights(scene_map.world_from_cameras[:, :3, 3]))
    z_cosine = plane.up[2] if scene_map.given_frame else 0.0
    cues = [  # (for the ceiling, for the floor)
        # Furniture stands near the floor.
        (far_area > max(_MIN_FURNITURE_AREA_M2, 3 * near_area), near_area > max(_MIN_FURNITURE_AREA_M2, far_area)),
        # Cameras look down more often than up, and are seldom above head height.
        (pitch_degrees > 8, pitch_degrees < -8),
        (camera_height > 2.0, camera_height < 1.0),
        # Given poses usually have z up (ROS REP 103).
        (z_cosine < -0.99, z_cosine > 0.99),
    ]
    if not any(is_ceiling or is_floor for is_ceiling, is_floor in cues):
        return _compare_brightness(scene_map, plane)
    return sum(int(is_ceiling) - int(is_floor) for is_ceiling, is_floor in cues)


def _compare_brightness(scene_map: SceneMap, plane: FloorPlane) -> int:
    """Return 1 if `plane` is much lighter than the highest surface above it, as a ceiling is beside a floor; else 0."""
    gaussians = scene_map.gaussians
    heights = plane.compute_heights(gaussians.compute_centres(scene_map.world_from_cameras))
    brightness = gaussians.colours.numpy().mean(1)
    is_on_plane = np.abs(heights) < _ON_PLANE_DISTANCE_M
    is_opposite = heights > np.quantile(heights, 0.99) - _ON_PLANE_DISTANCE_M
    if not is_on_plane.any() or is_opposite.sum() < is_on_plane.sum() / 4:  # the top of a wall is no plane
        return 0
    return int(np.median(brightness[is_on_plane]) > _MIN_CEILING_BRIGHTNESS_RATIO * np.median(brightness[is_opposite]))


def _refuse_table_top(
    scene_map: SceneMap, plane: FloorPlane, samples: SurfaceSamples, labelled_samples: SurfaceSamples
) -> None:
    """Raise `UserError` unless something shows that `plane`, the lowest horizontal surface in view, is the floor."""
    positions = scene_map.world_from_cameras[:, :3, 3]
    camera_height = float(np.median(plane.compute_heights(positions)))
    plane_points = _select_plane_points(plane, samples)
    area = _compute_area(plane, plane_points)
    is_over_plane = np.isin(_compute_cell_keys(plane, positions), _compute_cell_keys(plane, plane_points))
    has_travelled_over = is_over_plane.any() and np.linalg.norm(np.ptp(positions[is_over_plane], axis=0)) > 2.0
    is_labelled = _compute_area(plane, _select_plane_points(plane, labelled_samples)) > area / 2
    if camera_height > _MAX_HEIGHT_ABOVE_TABLE_M or has_travelled_over or is_labelled or area > 2 * _MAX_TABLE_AREA_M2:
        return
    has_edge = (plane.compute_heights(samples.points) < -_FURNITURE_HEIGHTS_M[0]).mean() > 0.005
    # A table top is recorded from above, whereas a robot's camera is level or has its odometry's z = 0 on the floor.
    is_level = abs(_compute_mean_pitch_degrees(scene_map, plane)) < 20
    is_odometry_plane = scene_map.given_frame and plane.up[2] > 0.99 and abs(plane.level) < 0.15
    if is_odometry_plane or (not has_edge and (area > _MAX_TABLE_AREA_M2 or is_level)):
        return
    raise UserError(
        f"No floor was found: the lowest horizontal surface covers {area:.1f} m², {camera_height:.2f} m below the "
        "camera, and may be a table. Record the floor, or give the camera's height above it in metres, as in "
        "`scene4d nav2 map=DIR camera_height=1.5`."
    )


def _compute_mean_pitch_degrees(scene_map: SceneMap, plane: FloorPlane) -> float:
    """Return the elevation of the optical axes above `plane`."""
    return float(np.degrees(np.arcsin(np.clip((scene_map.world_from_cameras[:, :3, 2] @ plane.up).mean(), -1, 1))))


def _select_plane_points(plane: FloorPlane, samples: SurfaceSamples) -> Float64[np.ndarray, "n 3"]:
    is_on_plane = np.abs(plane.compute_heights(samples.points)) < _ON_PLANE_DISTANCE_M
    return samples.points[is_on_plane & (samples.normals @ plane.up > _MIN_HORIZONTAL_COSINE)]


def _compute_cell_keys(plane: FloorPlane, points: Float[np.ndarray, "n 3"]) -> np.ndarray:
    """Return the key of the square of `plane` that each point projects into."""
    return compute_voxel_keys(points @ compute_floor_from_world(plane)[:2, :3].T, _AREA_CELL_SIZE_M)


def _compute_area(plane: FloorPlane, points: Float[np.ndarray, "n 3"]) -> float:
    """Return the area in square metres that `points` cover when projected onto `plane`."""
    return len(np.unique(_compute_cell_keys(plane, points))) * _AREA_CELL_SIZE_M**2


def _sample_labelled_floor(scene_map: SceneMap) -> SurfaceSamples:
    """Sample the surfaces whose best word is `floor`."""
    language = scene_map.language
    if language is None or "floor" not in language.names:
        return sample_surfaces([])
    is_floor = (scene_map.compute_similarities(language.embeddings).argmax(1) == language.names.index("floor")).numpy()
    views = []
    for keyframe in _subsample([keyframe for keyframe in scene_map.keyframes if keyframe.segments is not None]):
        is_floor_segment = is_floor[keyframe.embedding_offset : keyframe.embedding_offset + keyframe.embedding_count]
        mask = np.append(is_floor_segment, False)[keyframe.segments]  # the last entry is for segment -1
        views.append(dataclasses.replace(keyframe, depth_uint16=keyframe.depth_uint16 * mask))
    return sample_surfaces(views)


def _get_median_normal(samples: SurfaceSamples) -> Float64[np.ndarray, "3"] | None:
    return np.median(samples.normals, 0) if len(samples.normals) >= _MIN_LABELLED_SAMPLE_COUNT else None


def _subsample(keyframes: list[MapKeyframe]) -> list[MapKeyframe]:
    return keyframes[:: len(keyframes) // _MAX_VIEW_COUNT + 1]


def _validate_direction(up: Sequence[float]) -> Float64[np.ndarray, "3"]:
    direction = np.ravel(up)
    if direction.dtype.kind not in "if" or len(direction) != 3 or not 0 < np.linalg.norm(direction) < np.inf:
        raise UserError(f"up must be a direction in the trajectory's frame, such as [0,0,1], got {up!r}.")
    return direction.astype(float)
