"""Fusion of a whole clip into one point cloud, one set of Gaussians and one occupancy grid, each within a budget."""

import itertools
import math
from typing import NamedTuple

import torch
from jaxtyping import Float32, Int64, UInt8
from torch import Tensor

from scene4d.f4d.clips.clip import PredictedClip
from scene4d.f4d.clips.gaussian_scene import GaussianScene, assign_points_to_actors
from scene4d.f4d.clips.window import subsample_by_interval
from scene4d.geometry.gaussians import Gaussians
from scene4d.geometry.grids import VoxelGrid
from scene4d.geometry.se3_torch import invert_pose, transform_points
from scene4d.geometry.voxel_hash import pack_voxel_keys
from scene4d.io.driving import FREE_LABEL
from scene4d.io.occupancy import OCCUPIED, Occupancy

_MIN_VIEW_BASELINE_M = 2.0  # a vehicle that has moved less sees nothing new
_POINT_VOXEL_SIZE_M = 0.1
_MAX_POINT_DEPTH_M = 60.0
_MIN_CONFIDENCE_QUANTILE = 0.2
_MIN_VOTE_INTERVAL_S = 0.45
_MAX_VOXEL_COUNT = 2**25


class PointCloud(NamedTuple):
    """Points in the clip's world frame."""

    positions: Float32[Tensor, "n 3"]
    colours: UInt8[Tensor, "n 3"]


def fuse_points(clip: PredictedClip, budget: int) -> PointCloud:
    """Average the static points in 10 cm voxels, without the least confident fifth of each timestamp."""
    indices, stride = _select_views(clip, torch.arange(len(clip)), budget)
    values = torch.cat([_read_static_points(clip, index, stride) for index in indices])
    keys = pack_voxel_keys((values[:, :3] / _POINT_VOXEL_SIZE_M).floor().long())
    _, voxel_indices, counts = keys.unique(return_inverse=True, return_counts=True)
    means = values.new_zeros(len(counts), 6).index_add_(0, voxel_indices, values) / counts[:, None]
    return PointCloud(means[:, :3].float(), means[:, 3:].round().byte())


def fuse_gaussians(scene: GaussianScene, budget: int) -> Gaussians:
    """Return the static scene on the CPU, with the moving actors as they were at its first timestamp."""
    indices, stride = _select_views(scene.clip, scene.source_indices, budget)
    parts = []
    for index in indices:
        layer = scene.read_layer(index, stride)
        layer_parts = [layer.static, layer.dynamic] if index == indices[0] else [layer.static]
        parts += [part.replace(normals=None).to("cpu") for part in layer_parts]
    return Gaussians.cat(parts)


def fuse_occupancy(clip: PredictedClip, device: torch.device | str = "cpu") -> Occupancy:
    """Take a majority vote of the timestamps, which also clears what moved. Voxels outside every grid are unknown."""
    model_grid = clip.spec.grid
    assert model_grid is not None
    indices = subsample_by_interval(clip.timeline.label_times.tolist(), _MIN_VOTE_INTERVAL_S)
    scales = clip.timeline.scale[indices]
    world_from_grids = clip.compute_world_from_grid()[indices]
    unit_corners = torch.tensor(list(itertools.product((0, 1), repeat=3)))
    grid_corners = unit_corners * torch.tensor(model_grid.extent) + torch.tensor(model_grid.origin)
    world_corners = transform_points(world_from_grids[:, None], grid_corners * scales[:, None, None])
    origin = world_corners.amin((0, 1))
    extent = world_corners.amax((0, 1)) - origin
    voxel_size = _choose_voxel_size(extent, model_grid.voxel_size)
    grid = _make_grid(origin, voxel_size, (extent / voxel_size - 1e-3).ceil())

    vote_counts = torch.zeros(grid.shape, dtype=torch.int16, device=device)
    occupied_counts = torch.zeros_like(vote_counts)
    label_margins = torch.zeros_like(vote_counts)
    labels = torch.zeros(grid.shape, dtype=torch.uint8, device=device)
    for index, scale, world_from_grid, corners in zip(indices, scales, world_from_grids, world_corners, strict=True):
        corner_coordinates = (corners - origin) / voxel_size
        start = corner_coordinates.amin(0).floor().long()
        stop = corner_coordinates.amax(0).ceil().long().minimum(torch.tensor(grid.shape))
        block = tuple(map(slice, start.tolist(), stop.tolist()))
        world_centres = _make_grid(origin + start * voxel_size, voxel_size, stop - start).compute_centres(device)
        grid_centres = transform_points(invert_pose(world_from_grid).float().to(device), world_centres) / float(scale)
        voxel_indices, is_inside = model_grid.locate_points(grid_centres)
        votes = clip.read_occupancy(index).to(device).flatten()[model_grid.flatten(voxel_indices) * is_inside]
        is_occupied = is_inside & (votes != FREE_LABEL)
        vote_counts[block] += is_inside
        occupied_counts[block] += is_occupied
        # The Boyer-Moore majority vote needs one counter per voxel, not one per class.
        labels[block] = votes.where(is_occupied & (label_margins[block] == 0), labels[block])
        label_margins[block] += is_occupied * (2 * (votes == labels[block]).short() - 1)

    is_occupied = occupied_counts > vote_counts - occupied_counts
    state = (vote_counts > 0).byte().masked_fill_(is_occupied, OCCUPIED)  # 0 is unknown and 1 is free
    return Occupancy(grid, state.cpu().numpy(), (labels * is_occupied).cpu().numpy(), clip.spec.occupancy_classes)


def _read_static_points(clip: PredictedClip, index: int, stride: int) -> Tensor:
    """Return rows of world position and colour."""

    def subsample(maps: Tensor) -> Tensor:
        return maps[:, ::stride, ::stride].flatten(1, 2)

    depth_maps = clip.read_depth_maps(index)
    points = depth_maps.unproject(clip.timeline.world_from_camera[index : index + 1], stride)[0].flatten(1, 2)
    _, actor_indices = assign_points_to_actors(clip, index, points)
    is_kept = subsample(depth_maps.compute_foreground_mask()[0]) & (actor_indices < 0)
    is_kept &= subsample(depth_maps.depth[0]) < _MAX_POINT_DEPTH_M
    if is_kept.any():
        confidence = subsample(depth_maps.confidence[0])
        is_kept &= confidence >= confidence[is_kept].quantile(_MIN_CONFIDENCE_QUANTILE)
    return torch.cat([points[is_kept], subsample(clip.read_images(index))[is_kept]], 1)


def _choose_voxel_size(extent: Tensor, min_voxel_size: float) -> float:
    """Return the smallest multiple of `min_voxel_size` at which `extent` has at most `_MAX_VOXEL_COUNT` voxels."""
    voxel_sizes = (multiple * min_voxel_size for multiple in itertools.count(1))
    return next(size for size in voxel_sizes if (extent / size).ceil().prod() <= _MAX_VOXEL_COUNT)


def _make_grid(origin: Tensor, voxel_size: float, shape: Tensor) -> VoxelGrid:
    x, y, z = origin.tolist()
    x_count, y_count, z_count = shape.long().tolist()
    return VoxelGrid((x, y, z), voxel_size, (x_count, y_count, z_count))


def _select_views(clip: PredictedClip, candidate_indices: Int64[Tensor, "k"], budget: int) -> tuple[list[int], int]:
    """Return timestamps that are spaced along the path, and the pixel stride at which they fit `budget` points."""
    positions = clip.timeline.world_from_vehicle[candidate_indices, :3, 3]
    selected = [0]
    for index in range(1, len(positions)):
        if (positions[index] - positions[selected[-1]]).norm() >= _MIN_VIEW_BASELINE_M:
            selected.append(index)
    pixel_count = len(selected) * len(clip.camera_names) * clip.camera.width * clip.camera.height
    return candidate_indices[selected].tolist(), math.ceil(math.sqrt(pixel_count / budget))
