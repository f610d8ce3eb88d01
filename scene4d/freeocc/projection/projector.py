"""Projection of a map onto a voxel grid: at once, or incrementally while the map changes."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float, Int64
from torch import Tensor

from scene4d.freeocc.mapping.bounding_boxes import Box, expand_aabb
from scene4d.freeocc.mapping.free_space import MAX_OBJECT_THICKNESS_M, carve_free_space
from scene4d.freeocc.mapping.gaussians import AnchoredGaussians
from scene4d.freeocc.mapping.refinement import refine_map
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.projection.rules import Rule, Scores, Widened
from scene4d.geometry.grids import VoxelGrid
from scene4d.io.occupancy import OCCUPIED, Occupancy
from scene4d.utils.devices import Device, resolve_device
from scene4d.utils.errors import UserError

MAX_VOXELS = 1_000_000_000
MIN_VOXEL_SIZE = 0.005
MAX_VOXEL_SIZE = 2.0
_MAX_BLOCK_VOXELS = 2**22  # a block is split while it has more voxels than this,
_MAX_BLOCK_SCORES = 2**26  # or more Gaussians x classes than this
_INFLUENCE_MARGIN = 4  # voxels beyond a keyframe's frustum that its Gaussians can affect


def validate_voxel_size(voxel_size: float) -> float:
    """Return `voxel_size` as a float, or raise `UserError` if it is out of range."""
    if not isinstance(voxel_size, int | float) or not MIN_VOXEL_SIZE <= voxel_size <= MAX_VOXEL_SIZE:
        raise UserError(f"voxel_size must be from {MIN_VOXEL_SIZE} to {MAX_VOXEL_SIZE} metres, got {voxel_size!r}.")
    return float(voxel_size)


def grid_around(box: Box, voxel_size: float, margin: int = 1) -> VoxelGrid:
    """Return the grid that covers `box` plus `margin` voxels, on the lattice with a corner at the world origin."""
    start, stop = np.floor(box / validate_voxel_size(voxel_size)) + np.array([[-margin], [margin + 1]])
    voxel_count = math.prod(map(float, stop - start))
    if not voxel_count <= MAX_VOXELS:
        raise UserError(
            f"A grid of {' x '.join(f'{side:.4g}' for side in box[1] - box[0])} m with voxel_size={voxel_size:g} would "
            f"have {voxel_count:.2g} voxels; the limit is {MAX_VOXELS:.0e}. Choose a larger voxel_size or, if the "
            "scene is not that large, look for an outlier pose."
        )
    origin = tuple((start * voxel_size).tolist())
    return VoxelGrid(origin, float(voxel_size), tuple((stop - start).astype(int).tolist()))


def project(
    scene_map: SceneMap,
    grid: VoxelGrid,
    names: Sequence[str] | None = None,
    rule: Rule | None = None,
    device: Device = "auto",
) -> Occupancy:
    """Return the occupied, free and unknown voxels of a map.

    Args:
        scene_map: The map.
        grid: In the map's world frame. If it is finer than the map's spacing, finer Gaussians are created for it.
        names: The classes to label with; None is the map's vocabulary.
        rule: Decides which voxels are occupied; None is `Widened()`.
        device: Where `rule` runs.
    """
    names, scores = compute_class_scores(scene_map, names)
    box = np.array([grid.origin, np.add(grid.origin, grid.extent)])
    influence_box = expand_aabb(box, _INFLUENCE_MARGIN * grid.voxel_size)
    if grid.voxel_size < scene_map.spacing * 0.99:
        scene_map = refine_map(scene_map, grid.voxel_size, influence_box[None])
    gaussians = scene_map.get_world_gaussians(box[0], influence_box)
    occupancy = project_gaussians(gaussians, scores, grid, names, rule, device)
    keyframe_indices = scene_map.find_keyframes_near(expand_aabb(box, MAX_OBJECT_THICKNESS_M))
    carve_free_space(occupancy.state, grid, [scene_map.keyframes[index] for index in keyframe_indices])
    return occupancy


def compute_class_scores(scene_map: SceneMap, names: Sequence[str] | None) -> tuple[tuple[str, ...], Scores]:
    """Return `names` or else the map's vocabulary, and the cosine of each of the map's embeddings with each name."""
    language = scene_map.language
    if language is None:
        if names:
            raise UserError(
                f"This map has no semantics, so it cannot be labelled with classes={list(names)}. "
                "Map without semantics=none."
            )
        return (), torch.zeros(0, 0)
    if names is None or tuple(names) == language.names:
        return language.names, scene_map.compute_similarities(language.embeddings)
    return tuple(names), scene_map.compute_similarities(language.embed(names))


@torch.no_grad()
def project_gaussians(
    gaussians: AnchoredGaussians,
    scores: Scores,
    grid: VoxelGrid,
    names: tuple[str, ...] = (),
    rule: Rule | None = None,
    device: Device = "auto",
) -> Occupancy:
    """Return occupied and unknown voxels, from `gaussians` in the grid's axes with means relative to its origin."""
    rule = rule or Widened()
    device = resolve_device(device)
    occupancy = _make_unknown_occupancy(grid, names)
    scores = scores.to(device)
    gaussians = gaussians.to(device)
    local_grid = VoxelGrid((0, 0, 0), grid.voxel_size, grid.shape)
    radii = rule.reach(gaussians, local_grid)[:, None]
    all_indices = torch.arange(len(gaussians), device=device)
    blocks = _split_grid(local_grid, all_indices, gaussians.means - radii, gaussians.means + radii, scores.shape[1])
    for block, gaussian_indices in blocks:
        voxel_indices, voxel_scores = rule(gaussians.take(gaussian_indices), scores, block)
        block_offset = np.rint(np.divide(block.origin, grid.voxel_size)).astype(int)
        index = tuple((voxel_indices.cpu().numpy() + block_offset).T)
        occupancy.state[index] = OCCUPIED
        occupancy.label[index] = ((voxel_scores.argmax(1) + 1) * voxel_scores.ne(0).any(1)).cpu().numpy()
    return occupancy


def _split_grid(
    grid: VoxelGrid,
    indices: Int64[Tensor, " n"],
    box_minima: Float[Tensor, "n 3"],
    box_maxima: Float[Tensor, "n 3"],
    class_count: int,
) -> Iterator[tuple[VoxelGrid, Tensor]]:
    """Bisect `grid` into blocks that bound the memory. Yield each with the `indices` whose boxes intersect it."""
    origin = box_minima.new_tensor(grid.origin)
    positions = ((box_maxima >= origin) & (box_minima < origin + origin.new_tensor(grid.extent))).all(1).nonzero()[:, 0]
    if not len(positions):
        return
    scores_fit = len(positions) * max(class_count, 32) <= _MAX_BLOCK_SCORES or max(grid.shape) <= 16
    if grid.voxel_count <= _MAX_BLOCK_VOXELS and scores_fit:
        yield grid, indices[positions]
        return
    indices, box_minima, box_maxima = (each.index_select(0, positions) for each in (indices, box_minima, box_maxima))
    half = np.eye(3, dtype=int)[np.argmax(grid.shape)] * (max(grid.shape) // 2)
    for offset, shape in ((0 * half, np.where(half, half, grid.shape)), (half, grid.shape - half)):
        block_origin = tuple((grid.origin + offset * grid.voxel_size).tolist())
        block = VoxelGrid(block_origin, grid.voxel_size, tuple(shape.tolist()))
        yield from _split_grid(block, indices, box_minima, box_maxima, class_count)


def _make_unknown_occupancy(grid: VoxelGrid, names: tuple[str, ...]) -> Occupancy:
    label = np.zeros(grid.shape, np.min_scalar_type(len(names)))
    return Occupancy(grid, np.zeros(grid.shape, np.uint8), label, names)


class IncrementalProjector:
    """Caches the occupancy of one changing map, and projects again only the region that has changed."""

    def __init__(
        self,
        scene_map: SceneMap,
        voxel_size: float = 0.08,
        names: Sequence[str] | None = None,
        rule: Rule | None = None,
        device: Device = "auto",
    ) -> None:
        """The arguments are those of `project`. `names` are validated against the map's semantics at once."""
        self._scene_map = scene_map
        self._voxel_size = validate_voxel_size(voxel_size)
        self._names = None if names is None else compute_class_scores(scene_map, names)[0]
        self._rule = rule
        self._device = device
        self._cached: Occupancy | None = None
        self._cached_revision = 0

    def project_map(self) -> Occupancy:
        """Return the map's current occupancy, in arrays that the caller owns."""
        scene_map = self._scene_map
        if not scene_map.keyframes:  # SLAM publishes its first keyframe a few frames late
            return self._project(grid_around(np.zeros((2, 3)), self._voxel_size))
        if self._cached is None or self._cached_revision != scene_map.revision:
            self._cached = self._update_occupancy(grid_around(scene_map.extent(), self._voxel_size))
            self._cached_revision = scene_map.revision
        return Occupancy(self._cached.grid, self._cached.state.copy(), self._cached.label.copy(), self._cached.names)

    def _update_occupancy(self, grid: VoxelGrid) -> Occupancy:
        if self._cached is None or (box := self._scene_map.get_changed_box(self._cached_revision)) is None:
            return self._project(grid)
        occupancy = _make_unknown_occupancy(grid, self._cached.names)
        _copy_overlap(self._cached, occupancy)
        box = expand_aabb(box, MAX_OBJECT_THICKNESS_M + _INFLUENCE_MARGIN * self._voxel_size)
        box = box.clip(grid.origin, np.add(grid.origin, grid.extent))
        _copy_overlap(self._project(grid_around(box, self._voxel_size, margin=0)), occupancy)
        return occupancy

    def _project(self, grid: VoxelGrid) -> Occupancy:
        return project(self._scene_map, grid, self._names, self._rule, self._device)


def _copy_overlap(source: Occupancy, target: Occupancy) -> None:
    """Copy the voxels that two grids on the same lattice share."""
    offset = np.rint(np.subtract(source.grid.origin, target.grid.origin) / target.grid.voxel_size).astype(int)
    start = np.maximum(offset, 0)
    stop = np.maximum(np.minimum(offset + source.grid.shape, target.grid.shape), start)
    target_index = tuple(map(slice, start, stop))
    source_index = tuple(map(slice, start - offset, stop - offset))
    target.state[target_index] = source.state[source_index]
    target.label[target_index] = source.label[source_index]
