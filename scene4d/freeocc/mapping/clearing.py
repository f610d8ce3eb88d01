"""Removal of the objects that later frames see through: things that were moved, and people who walked by."""

from collections import Counter

import numpy as np
from jaxtyping import Bool, Float, Float64, Int, Int64

from scene4d.freeocc.mapping.bounding_boxes import compute_aabb, expand_aabb, find_points_in_aabb
from scene4d.freeocc.mapping.depth_maps import erase_depth_near_points
from scene4d.freeocc.mapping.evidence import REQUIRED_MISS_COUNT, Misses, update_evidence
from scene4d.freeocc.mapping.foreground import find_foreground_points
from scene4d.freeocc.mapping.gaussian_buffer import (
    CONFIRMED_HIT_COUNT,
    CONSECUTIVE_MISS_COUNT,
    HIT_COUNT,
    LAST_HIT_TIME,
    SUSPECT_HIT_COUNT,
)
from scene4d.freeocc.mapping.keyframes import MapKeyframe
from scene4d.freeocc.mapping.observations import Observation
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.mapping.view_comparison import NEAR_SURFACE, OBSERVED, classify_points, find_neighbour_keyframes
from scene4d.freeocc.mapping.visibility import ANGULAR_TOLERANCE, project_points
from scene4d.freeocc.mapping.voxel_hash_map import NEIGHBOUR_OFFSETS, VoxelHashMap, label_connected_components
from scene4d.geometry.se3 import invert_pose, transform_points

MIN_OBJECT_AREA_M2 = 0.005  # a smaller change is not distinguished from noise
_MIN_SEEN_THROUGH_FRACTION = 1 / 3  # of a connected component, for all of it to be removed
_MIN_SUSPECT_FRACTION = 0.05  # of a connected component, for one miss to remove any other part of it
_MIN_DEEP_OBJECT_AREA_M2 = 0.01  # of solid surface that has gone
_MIN_SHALLOW_OBJECT_AREA_M2 = 0.1  # of an object that is within the sensor's bias of its background
_MAX_EXTENT_RATIO = 2  # untested parts are looked for within this many diagonals of the vacated ones,
_MAX_OBJECT_RADIUS_M = 1.5  # and within this distance
_REMNANT_DISTANCE_M = 0.15
_CLUSTER_VOXEL_SPACINGS = 4  # the side of the voxels in which Gaussians are clustered, in units of the map's spacing
_RELATIVE_CLUSTER_DEPTH = 0.1  # their length along the ray as a fraction of the depth, since noise grows with it
_MIN_OBJECT_FRACTION = 0.25  # of a vacated component, that is solid and confirmed
_MAX_DARK_RATIO = 0.4  # of the mean brightness of the image
_MAX_SEGMENTED_ANCHOR_COUNT = 4
_MIN_SURFACE_COVERAGE = 0.75  # of a voxel's cross-section; scattered outliers cover less


def clear_vacated_space(scene_map: SceneMap, observation: Observation) -> Bool[np.ndarray, " keyframes"]:
    """Test the map against one frame, and remove the objects that have gone.

    Returns:
        The mask of the partial keyframes that this has emptied, for the caller to remove.
    """
    misses = update_evidence(scene_map, observation)
    is_partial = np.array([keyframe.is_partial for keyframe in scene_map.keyframes], bool)
    is_emptied = np.zeros_like(is_partial)
    evidence = scene_map.buffer.columns.evidence
    indices = misses.indices[evidence[misses.indices, HIT_COUNT] == SUSPECT_HIT_COUNT]
    object_indices = _find_vacated_objects(scene_map, misses, observation, is_partial)
    if len(object_indices):
        # Hysteresis: the misses next to an object are its base and its outline, which are too near the background to
        # be told from pose error on their own.
        is_adjacent = find_adjacent_points(
            scene_map.buffer.compute_centres(scene_map.world_from_cameras, misses.indices),
            scene_map.buffer.compute_centres(scene_map.world_from_cameras, object_indices),
            _CLUSTER_VOXEL_SPACINGS * scene_map.spacing,
        )
        scene_map.departure_times.update(np.unique(evidence[object_indices, LAST_HIT_TIME]).tolist())
        completed_indices, suspect_indices = _complete_objects(scene_map, object_indices, observation)
        evidence[suspect_indices, HIT_COUNT] = SUSPECT_HIT_COUNT
        indices = np.unique(np.concatenate([indices, misses.indices[is_adjacent], completed_indices]))
    elif len(indices) * scene_map.spacing**2 < MIN_OBJECT_AREA_M2:
        return is_emptied
    anchors = np.unique(scene_map.buffer.columns.keyframe_indices[indices])
    _unlabel_remnants(scene_map, indices)
    remove_gaussians_with_depth(scene_map, indices, keeps_measured_depth=True)
    for anchor in anchors[is_partial[anchors]]:
        is_emptied[anchor] = not _has_object(scene_map, anchor)
    return is_emptied


def _has_object(scene_map: SceneMap, keyframe_index: int) -> bool:
    """Return whether a partial keyframe's Gaussians still hold an object that no earlier whole keyframe explains."""
    keyframe = scene_map.keyframes[keyframe_index]
    means = scene_map.buffer.columns.means[scene_map.buffer.find_by_keyframe(keyframe_index)]
    if not len(means):
        return False
    neighbours = find_neighbour_keyframes(scene_map, keyframe, float(means[:, 2].mean()))
    later_keyframes = set(scene_map.keyframes[keyframe_index:])  # they may show the object itself
    background = [each for each in neighbours if not each.is_partial and each not in later_keyframes]
    flags = classify_points(means, keyframe.world_from_camera, background)
    points = means[flags & (OBSERVED | NEAR_SURFACE) == 0].astype(np.float64)
    areas = _compute_gaussian_areas(points[:, 2], keyframe, scene_map.spacing)
    voxel_size = _CLUSTER_VOXEL_SPACINGS * scene_map.spacing
    labels = label_connected_components(_warp_depth(points, voxel_size), voxel_size)
    return bool(np.bincount(labels, areas).max(initial=0) >= MIN_OBJECT_AREA_M2)


def _measure_solid_area(
    points: Float64[np.ndarray, "n 3"], areas: Float[np.ndarray, " n"], groups: Int[np.ndarray, " n"], spacing: float
) -> Float64[np.ndarray, " n"]:
    """Return `areas`, with 0 for the camera-frame `points` that form no solid surface with others of their group."""
    voxel_size = _CLUSTER_VOXEL_SPACINGS * spacing
    voxel_indices = VoxelHashMap(voxel_size).insert_points(_warp_depth(points, voxel_size))
    _, bins = np.unique(voxel_indices * (groups.max(initial=0) + 2) + groups, return_inverse=True)
    return areas * (np.bincount(bins, areas)[bins] >= _MIN_SURFACE_COVERAGE * voxel_size**2)


def _compute_gaussian_areas(depths: Float[np.ndarray, " n"], keyframe: MapKeyframe, spacing: float) -> np.ndarray:
    """Return the area in square metres that Gaussians created at `depths` stand for: a voxel's face, or a pixel."""
    return np.maximum(depths / abs(keyframe.intrinsics[0]), spacing) ** 2


def _warp_depth(points: Float64[np.ndarray, "n 3"], voxel_size: float) -> Float64[np.ndarray, "n 3"]:
    """Return camera-frame `points` with a logarithmic z, so that a voxel spans `_RELATIVE_CLUSTER_DEPTH`."""
    return np.column_stack([points[:, :2], np.log(points[:, 2].clip(min=1e-3)) * voxel_size / _RELATIVE_CLUSTER_DEPTH])


def _find_vacated_objects(
    scene_map: SceneMap, misses: Misses, observation: Observation, is_anchor_partial: Bool[np.ndarray, " keyframes"]
) -> Int64[np.ndarray, " n"]:
    """Return the vacated Gaussians that were added as an object, or whose connected component is a solid surface."""
    view = observation.keyframe
    columns = scene_map.buffer.columns
    indices = misses.indices[misses.is_vacated]
    anchors = columns.keyframe_indices[indices]
    is_object = is_anchor_partial[anchors]
    areas = _compute_gaussian_areas(columns.means[indices, 2], view, scene_map.spacing)
    if areas.sum() < MIN_OBJECT_AREA_M2:
        return indices[is_object]
    camera_from_anchors = invert_pose(view.world_from_camera) @ scene_map.world_from_cameras
    points = scene_map.buffer.compute_centres(camera_from_anchors, indices)
    # A surface is solid in one keyframe, or confirmed. An artefact that follows the camera leaves neither.
    groups = np.where(columns.evidence[indices, HIT_COUNT] >= CONFIRMED_HIT_COUNT, -1, anchors)
    solid_areas = _measure_solid_area(points, areas, groups, scene_map.spacing)
    if solid_areas.any():
        voxel_size = _CLUSTER_VOXEL_SPACINGS * scene_map.spacing
        labels = label_connected_components(_warp_depth(points, voxel_size), voxel_size)
        deep_areas = np.bincount(labels, solid_areas * misses.is_beyond_bias[misses.is_vacated])[labels]
        total_areas = np.bincount(labels, solid_areas)[labels]
        # From afar, pose error and mixed pixels hide a small object, so it must fill the window of that tolerance.
        min_areas = np.maximum((2 * ANGULAR_TOLERANCE * points[:, 2]) ** 2, _MIN_DEEP_OBJECT_AREA_M2)
        is_large = (deep_areas >= min_areas) | (total_areas >= np.maximum(min_areas, _MIN_SHALLOW_OBJECT_AREA_M2))
        # Phase wrapping gives clouds with a few solid parts. An object is largely a confirmed surface, or else stood
        # out from its background.
        confirmed_areas = np.bincount(labels, solid_areas * (groups < 0))
        is_confirmed = confirmed_areas >= _MIN_OBJECT_FRACTION * np.bincount(labels, areas)
        for label in np.unique(labels[is_large]):
            is_member = labels == label
            if _is_still_dark(columns.colours[indices[is_member]], points[is_member], observation):
                continue
            if is_confirmed[label] or _is_foreground(scene_map, indices[is_member]):
                is_object[is_member] = True
    return indices[is_object]


def _is_still_dark(
    colours: Float[np.ndarray, "n 3"], points: Float64[np.ndarray, "n 3"], observation: Observation
) -> bool:
    """Return whether most Gaussians at the camera-frame `points` were dark, and many are dark in the image too.

    The depth of such a surface is biased by multipath, so another viewpoint sees through it although it is there.
    """
    image = observation.frame.image
    height, width = observation.depth.shape
    _, pixel_indices, _ = project_points(
        points.astype(np.float32), np.eye(4), observation.keyframe.intrinsics, (height, width)
    )
    rows, columns = np.divmod(pixel_indices.clip(min=0), width)
    current_colours = image[rows * image.shape[0] // height, columns * image.shape[1] // width]
    max_brightness = _MAX_DARK_RATIO * image[::16, ::16].mean()
    was_dark = 255 * colours.mean(1) < max_brightness
    is_dark = current_colours.mean(1) < max_brightness  # the bias moves many points off the surface in this view
    return bool(was_dark.mean() > 0.5 and is_dark.mean() > 0.25)


def _is_foreground(scene_map: SceneMap, indices: Int64[np.ndarray, " n"]) -> bool:
    """Return whether the Gaussians lie on foreground objects of the keyframes that created most of them."""
    columns = scene_map.buffer.columns
    anchors = columns.keyframe_indices[indices]
    masks = [
        find_foreground_points(scene_map.keyframes[anchor], columns.means[indices[anchors == anchor]])
        for anchor, _ in Counter(anchors.tolist()).most_common(_MAX_SEGMENTED_ANCHOR_COUNT)
    ]
    return bool(np.concatenate(masks).mean() >= 0.5)


def _complete_objects(
    scene_map: SceneMap, vacated_indices: Int64[np.ndarray, " n"], observation: Observation
) -> tuple[Int64[np.ndarray, " m"], Int64[np.ndarray, " k"]]:
    """Extend vacated objects by their parts that are out of view, occluded, or in front of missing depth.

    The candidates are the Gaussians that were missed, or that are unconfirmed or no older than the vacated ones
    and were not hit while those were being missed.

    Returns:
        removed_indices: The unoccluded components of which `_MIN_SEEN_THROUGH_FRACTION` has been seen through.
        suspect_indices: The other Gaussians of the components of which `_MIN_SUSPECT_FRACTION` is vacated.
    """
    buffer = scene_map.buffer
    columns = buffer.columns
    vacated_box = compute_aabb(buffer.compute_centres(scene_map.world_from_cameras, vacated_indices), np.eye(4))
    diagonal = float(np.linalg.norm(vacated_box[1] - vacated_box[0]))
    box = expand_aabb(vacated_box, min(_MAX_EXTENT_RATIO * diagonal, _MAX_OBJECT_RADIUS_M))
    indices = buffer.find_near_box(scene_map.world_from_cameras, box)
    last_hit_time = columns.evidence[vacated_indices, LAST_HIT_TIME].max()
    last_hit_time = max(last_hit_time, scene_map.observation_count - REQUIRED_MISS_COUNT)
    is_contemporary = columns.keyframe_indices[indices] >= columns.keyframe_indices[vacated_indices].min()
    is_contemporary |= columns.evidence[indices, HIT_COUNT] < CONFIRMED_HIT_COUNT
    is_contemporary &= columns.evidence[indices, LAST_HIT_TIME] <= last_hit_time
    indices = indices[is_contemporary | (columns.evidence[indices, CONSECUTIVE_MISS_COUNT] > 0)]
    centres = buffer.compute_centres(scene_map.world_from_cameras, indices)
    is_inside = find_points_in_aabb(centres, box)
    indices = indices[is_inside]
    centres = centres.compress(is_inside, 0)

    labels = label_connected_components(centres, 2 * scene_map.spacing)
    sizes = np.bincount(labels)
    vacated_counts = np.bincount(labels, np.isin(indices, vacated_indices))
    missed_counts = np.bincount(labels, columns.evidence[indices, CONSECUTIVE_MISS_COUNT] > 0)
    is_removed = ((vacated_counts > 0) & (missed_counts >= _MIN_SEEN_THROUGH_FRACTION * sizes))[labels]
    is_removed[is_removed] = ~_find_occluded_points(centres[is_removed], observation)
    is_suspect = (vacated_counts >= _MIN_SUSPECT_FRACTION * sizes)[labels] & ~is_removed
    return indices[is_removed], indices[is_suspect]


def _find_occluded_points(points: Float64[np.ndarray, "n 3"], observation: Observation) -> Bool[np.ndarray, " n"]:
    """Return the mask of world-frame `points` that lie on or behind the observation's depth."""
    keyframe = observation.keyframe
    camera_points = transform_points(invert_pose(keyframe.world_from_camera), points).astype(np.float32)
    _, pixel_indices, depths = project_points(camera_points, np.eye(4), keyframe.intrinsics, observation.depth.shape)
    return (pixel_indices >= 0) & (observation.depth.ravel()[pixel_indices] <= depths)


def find_adjacent_points(
    points: Float64[np.ndarray, "n 3"], targets: Float64[np.ndarray, "m 3"], voxel_size: float
) -> Bool[np.ndarray, " n"]:
    """Return the mask of `points` whose voxel holds one of `targets`, or touches a voxel that does."""
    first_positions = np.unique(VoxelHashMap(voxel_size).insert_points(targets), return_index=True)[1]
    dilated = VoxelHashMap(voxel_size)
    dilated.insert_points((targets[first_positions, None] + NEIGHBOUR_OFFSETS * voxel_size).reshape(-1, 3))
    return dilated.find_points(points) >= 0


def _unlabel_remnants(scene_map: SceneMap, removed_indices: Int64[np.ndarray, " n"]) -> None:
    """Unassign a removed object's embeddings from the Gaussians around it, such as the floor at its base."""
    if not len(scene_map.embeddings):
        return
    columns = scene_map.buffer.columns
    removed_centres = scene_map.buffer.compute_centres(scene_map.world_from_cameras, removed_indices)
    box = expand_aabb(compute_aabb(removed_centres, np.eye(4)), _REMNANT_DISTANCE_M)
    indices = np.setdiff1d(scene_map.buffer.find_near_box(scene_map.world_from_cameras, box), removed_indices, True)
    centres = scene_map.buffer.compute_centres(scene_map.world_from_cameras, indices)
    indices = indices[find_points_in_aabb(centres, box)]
    removed_counts, remaining_counts = (
        np.bincount(columns.embedding_indices[each][columns.weights[each] > 0], minlength=len(scene_map.embeddings))
        for each in (removed_indices, indices)
    )
    columns.weights[indices] *= (removed_counts <= remaining_counts)[columns.embedding_indices[indices]]
    scene_map.record_change(box)


def remove_gaussians_with_depth(
    scene_map: SceneMap, indices: Int64[np.ndarray, " n"], keeps_measured_depth: bool = False
) -> None:
    """Remove Gaussians, and the keyframes' depth at their positions, from which they would be created again.

    With `keeps_measured_depth`, each such keyframe keeps its earlier depth for `remove_moving_objects`.
    """
    if not len(indices):
        return
    centres = scene_map.buffer.compute_centres(scene_map.world_from_cameras, indices)
    scene_map.remove_gaussians(indices)
    world_from_local = np.eye(4)  # keeps georeferenced coordinates exact in float32
    world_from_local[:3, 3] = centres[0]
    local_centres = (centres - centres[0]).astype(np.float32)
    radius = np.sqrt(3) * scene_map.spacing  # a voxel's diagonal
    for index in scene_map.find_keyframes_near(compute_aabb(centres, np.eye(4))).tolist():
        keyframe = scene_map.keyframes[index]
        camera_from_local = invert_pose(keyframe.world_from_camera) @ world_from_local
        depth_uint16, erased_count = erase_depth_near_points(
            keyframe.depth_uint16, keyframe.depth_scale, keyframe.intrinsics, local_centres, camera_from_local, radius
        )
        if erased_count:
            if keeps_measured_depth and keyframe.measured_depth is None:
                keyframe.measured_depth = keyframe.depth_uint16
            scene_map.replace_depth(index, depth_uint16)
