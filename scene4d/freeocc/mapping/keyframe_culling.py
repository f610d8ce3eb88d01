"""Keyframe culling: a camera that stays near one position adds keyframes whose content the others already hold."""

from functools import cached_property, partial

import numpy as np
from jaxtyping import Bool, Float32, Float64, Int64

from scene4d.freeocc.mapping.free_space import carve_keyframe
from scene4d.freeocc.mapping.keyframes import MapKeyframe
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.mapping.view_comparison import NEAR_SURFACE, OBSERVED, classify_points, compute_view_distances
from scene4d.freeocc.mapping.visibility import project_points
from scene4d.freeocc.mapping.voxel_hash_map import VoxelHashMap
from scene4d.geometry.grids import VoxelGrid
from scene4d.geometry.se3 import invert_pose
from scene4d.utils.threads import map_in_threads

MIN_KEYFRAME_COUNT = 32  # a smaller map is not worth culling
_MAX_PARALLAX = 0.1  # baseline over depth, within which two keyframes also see through the same space
_MIN_VIEW_COUNT = 3  # other keyframes that must observe a point, so that meshing and outlier tests keep a majority
_MIN_REDUNDANT_FRACTION = 0.9  # of a keyframe's points, that have `_MIN_VIEW_COUNT`
_MAX_UNIQUE_FRACTION = 0.01  # of its points, that no other keyframe observes
_MAX_UNIQUE_FREE_FRACTION = 0.003  # of the voxels that it sees through, that no other keyframe does
_VOXEL_SPACINGS = 4  # the side of those voxels, in units of the map's spacing
_MAX_WITNESS_COUNT = 12
_POINT_STRIDE = 3  # of the keyframe's samples


class _FreeSpaceCounter:
    """Counts the whole keyframes that see through each unoccupied voxel."""

    def __init__(self, scene_map: SceneMap) -> None:
        self._scene_map = scene_map

    def release_keyframe(self, keyframe_index: int) -> bool:
        """Remove a keyframe from the counts and return True, unless it alone sees through too many voxels."""
        voxel_indices, counts = self._voxel_indices_and_counts
        own_indices = voxel_indices[keyframe_index]
        if np.count_nonzero(counts[own_indices] == 1) > _MAX_UNIQUE_FREE_FRACTION * len(own_indices):
            return False
        counts[own_indices] -= 1
        return True

    @cached_property
    def _voxel_indices_and_counts(self) -> tuple[list[np.ndarray], np.ndarray]:
        scene_map = self._scene_map
        voxels = VoxelHashMap(_VOXEL_SPACINGS * scene_map.spacing)
        for centres in scene_map.buffer.iterate_centres(scene_map.world_from_cameras):
            voxels.insert_points(centres)
        occupied_count = voxels.count
        voxel_indices = []
        for centres in map_in_threads(partial(_find_free_voxels, voxel_size=voxels.voxel_size), scene_map.keyframes):
            indices = voxels.insert_points(centres)
            voxel_indices.append(indices[indices >= occupied_count].astype(np.int32))
        return voxel_indices, np.bincount(np.concatenate(voxel_indices), minlength=voxels.count)


def _find_free_voxels(keyframe: MapKeyframe, voxel_size: float) -> Float64[np.ndarray, "n 3"]:
    """Return the world-frame centres of the voxels that a whole keyframe sees through."""
    start, stop = np.floor(keyframe.compute_frustum_box() / voxel_size) + np.array([[0], [1]])
    grid = VoxelGrid(tuple((start * voxel_size).tolist()), voxel_size, tuple((stop - start).astype(int).tolist()))
    state = np.zeros(grid.shape, np.uint8)
    if not keyframe.is_partial:
        carve_keyframe(state, grid, keyframe)
    return (np.column_stack(np.unravel_index(np.flatnonzero(state.view(bool)), grid.shape)) + start + 0.5) * voxel_size


def cull_keyframes(scene_map: SceneMap, first: int, stop: int) -> Bool[np.ndarray, " keyframes"]:
    """Anchor the Gaussians of the redundant keyframes from `first` up to `stop` to others of that range.

    Segmented and partial keyframes are never redundant. No Gaussian is removed, or moves in the world frame.

    Returns:
        The mask of the keyframes that now hold no Gaussians, for the caller to remove.
    """
    keyframes = scene_map.keyframes
    is_whole = np.array([not keyframe.is_partial for keyframe in keyframes])
    is_culled = np.zeros(len(keyframes), bool)
    candidates = [index for index in range(first + 1, stop) if is_whole[index] and keyframes[index].segments is None]
    # Those taken while turning fast go first, since their depth is displaced and their images are blurred.
    free_space = _FreeSpaceCounter(scene_map)
    for index in sorted(candidates, key=lambda index: -keyframes[index].rotation_error):
        is_culled[index] = _is_redundant(scene_map, index, is_whole & ~is_culled) and free_space.release_keyframe(index)
    if not is_culled.any():
        return is_culled

    is_in_range = (np.arange(len(keyframes)) >= first) & (np.arange(len(keyframes)) < stop)
    anchors = scene_map.buffer.columns.keyframe_indices.copy()
    for index in is_culled.nonzero()[0].tolist():
        gaussian_indices = scene_map.buffer.find_by_keyframe(index)
        means = scene_map.buffer.columns.means[gaussian_indices]
        hosts = _find_hosts(scene_map, index, means, is_whole & is_in_range & ~is_culled)
        if (hosts >= 0).all():
            anchors[gaussian_indices] = hosts
        else:
            is_culled[index] = False
    scene_map.set_anchors(anchors)
    return is_culled


def _is_redundant(scene_map: SceneMap, keyframe_index: int, is_witness: Bool[np.ndarray, " keyframes"]) -> bool:
    """Return whether other keyframes observe nearly all of a keyframe's surface from about its position."""
    keyframe = scene_map.keyframes[keyframe_index]
    points = np.ascontiguousarray(keyframe.sample_points()[::_POINT_STRIDE])
    if not len(points):
        return False
    depth = float(np.median(points[:, 2]))
    baselines = np.linalg.norm(scene_map.world_from_cameras[:, :3, 3] - keyframe.world_from_camera[:3, 3], axis=1)
    is_witness = is_witness & (baselines < _MAX_PARALLAX * depth)
    is_witness[keyframe_index] = False
    if is_witness.sum() < _MIN_VIEW_COUNT:
        return False
    view_counts = np.zeros(len(points), np.uint8)
    for index in _sort_by_view_distance(scene_map, keyframe, is_witness, depth)[:_MAX_WITNESS_COUNT]:
        flags = classify_points(points, keyframe.world_from_camera, [scene_map.keyframes[index]])
        view_counts += flags & (OBSERVED | NEAR_SURFACE) > 0
    is_covered = (view_counts >= _MIN_VIEW_COUNT).mean() >= _MIN_REDUNDANT_FRACTION
    return bool(is_covered and (view_counts == 0).mean() <= _MAX_UNIQUE_FRACTION)


def _find_hosts(
    scene_map: SceneMap, keyframe_index: int, means: Float32[np.ndarray, "n 3"], is_host: Bool[np.ndarray, " keyframes"]
) -> Int64[np.ndarray, " n"]:
    """Return for each of a keyframe's camera-frame `means` the nearest host whose frustum contains it, or -1."""
    keyframe = scene_map.keyframes[keyframe_index]
    hosts = np.full(len(means), -1)
    if not len(means):
        return hosts
    for index in _sort_by_view_distance(scene_map, keyframe, is_host, float(means[:, 2].mean()))[:_MAX_WITNESS_COUNT]:
        host = scene_map.keyframes[index]
        host_from_camera = invert_pose(host.world_from_camera) @ keyframe.world_from_camera
        _, pixel_indices, depths = project_points(means, host_from_camera, host.intrinsics, host.depth_uint16.shape)
        hosts[(hosts < 0) & (pixel_indices >= 0) & (depths <= host.frustum_corners[1, 2])] = index
        if (hosts >= 0).all():
            break
    return hosts


def _sort_by_view_distance(
    scene_map: SceneMap, keyframe: MapKeyframe, mask: Bool[np.ndarray, " keyframes"], depth: float
) -> list[int]:
    indices = mask.nonzero()[0]
    distances = compute_view_distances(scene_map.world_from_cameras[indices], keyframe.world_from_camera, depth)
    return indices[distances.argsort()].tolist()
