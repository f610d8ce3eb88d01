"""Occupancy around the vehicle: occupied where there are points, free where beams passed, otherwise unobserved."""

import numpy as np
from jaxtyping import Bool, Float32, Float64, Int64, UInt8

from scene4d.datamodules.driving.majority_vote import compute_majority_label
from scene4d.datamodules.driving.source import select_evenly_spaced
from scene4d.geometry.grids import VoxelGrid
from scene4d.geometry.se3 import transform_points_float32
from scene4d.io.driving import FREE_LABEL, IGNORE_LABEL
from scene4d.labelling.scene import AccumulatedScene, ActorSnapshot
from scene4d.labelling.surfels import Points, SurfelCloud
from scene4d.labelling.tracks import find_enclosing_boxes
from scene4d.utils.jit import jit

_MAX_CARVING_SCANS = 16
_MAX_GROUND_HEIGHT_M = 0.5  # a beam that ends below this z in the vehicle frame counts as a ground return
_MIN_HORIZONTAL_NORMAL_Z = 0.95
_PATCH_CORNERS = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]], np.float32)


def label_occupancy(
    scene: AccumulatedScene, actors: ActorSnapshot, scene_from_vehicle: Float64[np.ndarray, "4 4"], grid: VoxelGrid
) -> tuple[UInt8[np.ndarray, "x y z"], Float32[np.ndarray, "occupied 3"]]:
    """Voxelise the scene on `grid`, which lies in the vehicle frame.

    Returns:
        labels: `FREE_LABEL`, class + 1 or `IGNORE_LABEL`.
        velocities: Over the ground, in metres per second in the grid's axes; one row per occupied voxel in C order.
    """
    grid_from_scene = np.diag([1 / grid.voxel_size] * 3 + [1]) @ np.linalg.inv(scene_from_vehicle)  # in voxel units
    grid_from_scene[:3, 3] -= np.array(grid.origin) / grid.voxel_size
    is_free = _carve_free_space(scene, actors, grid_from_scene, grid)
    labels = np.where(is_free, np.uint8(FREE_LABEL), np.uint8(IGNORE_LABEL)).ravel()

    static_points, static_labels = _densify_horizontal_surfels(scene.static_surfels, grid.voxel_size)
    voxel_indices, point_indices = _locate_points(transform_points_float32(grid_from_scene, static_points), grid)
    labels[voxel_indices] = scene.classes.other_index + 1
    votes = static_labels[point_indices]
    has_vote = votes != IGNORE_LABEL
    labelled_voxels, majority_labels = compute_majority_label(voxel_indices[has_vote], votes[has_vote])
    labels[labelled_voxels] = majority_labels + 1

    # An actor overrides any static class except the ground.
    actor_points = transform_points_float32(grid_from_scene, actors.surfels.points)
    voxel_indices, point_indices = _locate_points(actor_points, grid)
    is_off_ground = ~scene.classes.is_ground[labels[voxel_indices] - np.uint8(1)]
    voxel_indices = voxel_indices[is_off_ground]
    surfel_indices = actors.surfels.surfel_indices[point_indices][is_off_ground]
    actor_voxels, majority_labels = compute_majority_label(voxel_indices, actors.surfels.labels[surfel_indices])
    labels[actor_voxels] = majority_labels + 1

    (occupied_voxels,) = np.nonzero((labels != FREE_LABEL) & (labels != IGNORE_LABEL))
    rows = np.searchsorted(occupied_voxels, voxel_indices)
    point_velocities = actors.surfels.velocities[surfel_indices] @ scene_from_vehicle[:3, :3].astype(np.float32)
    velocities = np.zeros((len(occupied_voxels), 3), np.float32)
    np.add.at(velocities, rows, point_velocities)
    velocities /= np.bincount(rows, minlength=len(occupied_voxels)).clip(1)[:, None]
    return labels.reshape(grid.shape), velocities


def _densify_horizontal_surfels(surfels: SurfelCloud, voxel_size: float) -> tuple[Points, UInt8[np.ndarray, "n"]]:
    """Return the points and their labels, plus four on each horizontal surfel, to close the ground between rings."""
    (indices,) = np.nonzero(np.abs(surfels.normals[:, 2]) > _MIN_HORIZONTAL_NORMAL_Z)
    offsets_xy = _PATCH_CORNERS * np.minimum(surfels.radii[indices, None, None], voxel_size) / 2
    offsets_z = -(offsets_xy * surfels.normals[indices, None, :2]).sum(-1) / surfels.normals[indices, None, 2]
    patch_points = surfels.centres[indices, None] + np.concatenate([offsets_xy, offsets_z[..., None]], -1)
    points = np.concatenate([surfels.points, patch_points.reshape(-1, 3)])
    patch_labels = surfels.labels[indices].repeat(len(_PATCH_CORNERS))
    return points, np.concatenate([surfels.labels[surfels.surfel_indices], patch_labels])


def _locate_points(grid_points: Points, grid: VoxelGrid) -> tuple[Int64[np.ndarray, "k"], Int64[np.ndarray, "k"]]:
    """Return the flat voxel index of those points (in voxel units) that lie in the grid, and their indices."""
    (point_indices,) = np.nonzero(((grid_points >= 0) & (grid_points < grid.shape)).all(1))
    return np.ravel_multi_index(tuple(grid_points[point_indices].astype(np.int64).T), grid.shape), point_indices


def _carve_free_space(
    scene: AccumulatedScene, actors: ActorSnapshot, grid_from_scene: np.ndarray, grid: VoxelGrid
) -> Bool[np.ndarray, "x y z"]:
    """Ray-cast the scan nearest in time, and others from all the time that the vehicle spent inside the grid."""
    is_free = np.zeros(grid.shape, np.bool_)

    def cast_scan(index: int) -> None:
        grid_from_scan = grid_from_scene @ scene.scene_from_scans[index]
        points = scene.scans[index].points.numpy()
        origin = transform_points_float32(grid_from_scan, scene.scans[index].origin.numpy()[None])[0]
        end_points = transform_points_float32(grid_from_scan, points)
        _mark_free_voxels(is_free, origin, end_points, points[:, 2] < _MAX_GROUND_HEIGHT_M)

    scan_positions = transform_points_float32(grid_from_scene, np.array(scene.scene_from_scans)[:, :3, 3])[:, :2]
    (scans_in_grid,) = np.nonzero(((scan_positions >= 0) & (scan_positions < grid.shape[:2])).all(1))
    for index in scans_in_grid[select_evenly_spaced(len(scans_in_grid), _MAX_CARVING_SCANS)]:
        cast_scan(index)
    # What was free at another time may now be the inside of an actor.
    is_moving = actors.box_velocities.any(1)
    free_voxels = np.argwhere(is_free)
    centres = transform_points_float32(np.linalg.inv(grid_from_scene), free_voxels.astype(np.float32) + 0.5)
    box_indices = find_enclosing_boxes(centres, actors.scene_from_boxes[is_moving], actors.box_sizes[is_moving])
    is_free[tuple(free_voxels[box_indices >= 0].T)] = False
    cast_scan(int(np.abs(np.array(scene.scan_times) - actors.time).argmin()))
    return is_free


@jit(error_model="numpy")
def _mark_free_voxels(is_free: np.ndarray, origin: np.ndarray, end_points: np.ndarray, is_ground: np.ndarray) -> None:
    """March along each beam in steps of half a voxel, up to one voxel before its end. Coordinates are in voxels.

    A ground return stops one voxel above its end, or it would erase the ground between the scan's rings.
    """
    for beam in range(len(end_points)):
        dx = end_points[beam, 0] - origin[0]
        dy = end_points[beam, 1] - origin[1]
        dz = end_points[beam, 2] - origin[2]
        length = np.sqrt(dx * dx + dy * dy + dz * dz)
        free_length = length - (length / abs(dz) if is_ground[beam] else 1.0)
        has_entered_grid = False
        for step in range(int(2 * free_length) if free_length > 0 else 0):
            fraction = 0.5 * step / length
            x = origin[0] + fraction * dx
            y = origin[1] + fraction * dy
            z = origin[2] + fraction * dz
            if 0 <= x < is_free.shape[0] and 0 <= y < is_free.shape[1] and 0 <= z < is_free.shape[2]:
                is_free[int(x), int(y), int(z)] = True
                has_entered_grid = True
            elif has_entered_grid:
                break
