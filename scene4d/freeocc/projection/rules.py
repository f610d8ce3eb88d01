"""The rules that decide which voxels Gaussians occupy, and the class scores there."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int64
from torch import Tensor

from scene4d.freeocc.mapping.gaussians import AnchoredGaussians
from scene4d.geometry.gaussians import compute_covariance
from scene4d.geometry.grids import VoxelGrid
from scene4d.geometry.voxel_hash import pack_voxel_keys
from scene4d.kernels import gaussians_to_voxels
from scene4d.utils.errors import UserError

Scores = Float[Tensor, "embeddings classes"]  # of each of the map's embeddings; no rows if nothing is to be labelled
_OCCUPANCY_THRESHOLD = 0.5
_CPU_CHUNK_SIZE = 2**14  # Gaussians whose intermediate tensors fit in the cache


class Occupied(NamedTuple):
    """The occupied voxels of a grid."""

    cells: Int64[Tensor, "m 3"]  # voxel indices
    scores: Float[Tensor, "m classes"]  # all zero where no Gaussian with an embedding contributes


class Rule(Hashable, Protocol):
    """A projection rule. It is called on one block of the grid at a time, with means in the frame of `grid`."""

    def reach(self, gaussians: AnchoredGaussians, grid: VoxelGrid) -> Float[Tensor, " n"]:
        """Return each Gaussian's support radius: how far outside a block it can still affect it, in metres."""

    def __call__(self, gaussians: AnchoredGaussians, scores: Scores, grid: VoxelGrid) -> Occupied:
        """Return the occupied voxels of `grid`, and their class scores."""


@dataclass(frozen=True)
class Widened:
    """The default: the paper's equations, made independent of the voxel size and of the density of Gaussians.

    The Gaussians of one voxel are merged by moment matching, and the covariance is widened by (`footprint` x voxel)².
    Beforehand each is shrunk to at most `longest` voxels. A voxel that holds a centre is always occupied, which keeps
    thin structures.
    """

    name: ClassVar[str] = "widened"
    footprint: float = 0.4
    longest: float = 0.1

    def __post_init__(self) -> None:
        _validate_positive("footprint", self.footprint)
        _validate_positive("longest", self.longest)

    def reach(self, gaussians: AnchoredGaussians, grid: VoxelGrid) -> Tensor:
        return torch.full_like(gaussians.opacities, 3 * grid.voxel_size)

    def __call__(self, gaussians: AnchoredGaussians, scores: Scores, grid: VoxelGrid) -> Occupied:
        voxel_size = grid.voxel_size
        origin = gaussians.means.new_tensor(grid.origin)
        voxel_indices, is_inside = grid.locate_points(gaussians.means)
        sorted_keys, order = pack_voxel_keys(voxel_indices).sort()
        counts = sorted_keys.unique_consecutive(return_counts=True)[1]
        group_starts = counts.cumsum(0) - counts
        representatives = order[group_starts]  # one Gaussian of each voxel

        def compute_voxel_means(values: Tensor) -> Tensor:
            return F.embedding_bag(order, values, group_starts, mode="mean")

        # Moment matching about the voxel's corner: mu = E[x], Sigma = E[Sigma_k + x x^T] - mu mu^T.
        offsets = gaussians.means - (origin + voxel_indices * voxel_size)
        second_moments = offsets.new_empty(len(offsets), 3, 3)
        chunk_size = _CPU_CHUNK_SIZE if offsets.is_cpu else max(len(offsets), 1)
        for start in range(0, len(offsets), chunk_size):
            rows = slice(start, start + chunk_size)
            scales = gaussians.scales[rows]
            scales = scales * (self.longest * voxel_size / scales.amax(1, keepdim=True)).clamp(max=1)
            outer_products = offsets[rows, :, None] * offsets[rows, None]
            second_moments[rows] = compute_covariance(scales, gaussians.rotations[rows]) + outer_products
        mean_offsets = compute_voxel_means(offsets)
        covariances = compute_voxel_means(second_moments.flatten(1)).view(-1, 3, 3)
        covariances = covariances - mean_offsets[:, :, None] * mean_offsets[:, None]
        covariances += (self.footprint * voxel_size) ** 2 * torch.eye(3, device=origin.device)
        means = origin + voxel_indices[representatives] * voxel_size + mean_offsets

        is_occupied = _compute_occupancy_probability(means, covariances, grid) > _OCCUPANCY_THRESHOLD
        is_occupied[voxel_indices[representatives][is_inside[representatives]].unbind(1)] = True
        occupied_indices = is_occupied.nonzero()
        if not len(scores):
            return Occupied(occupied_indices, scores.new_zeros(len(occupied_indices), 1))

        weights = (gaussians.weights * gaussians.opacities[:, None])[order]
        embedding_indices = gaussians.embedding_indices[order].long()
        score_sums = F.embedding_bag(
            embedding_indices.flatten(),
            scores,
            group_starts * embedding_indices.shape[1],
            mode="sum",
            per_sample_weights=weights.flatten(),
        )
        weight_sums = compute_voxel_means(gaussians.weights.sum(1, keepdim=True) * gaussians.opacities[:, None])
        weight_sums = weight_sums * counts[:, None]
        features = score_sums / weight_sums.clamp(min=1e-12)
        voxels = gaussians_to_voxels(means, covariances, weight_sums[:, 0], features, grid, at=occupied_indices)
        return Occupied(occupied_indices, voxels.features)


@dataclass(frozen=True)
class Paper:
    """The paper's equations unchanged, evaluated at the voxel centres. A surface between two centres can be missed."""

    name: ClassVar[str] = "paper"

    def reach(self, gaussians: AnchoredGaussians, grid: VoxelGrid) -> Tensor:
        return 6 * gaussians.scales.amax(1)

    def __call__(self, gaussians: AnchoredGaussians, scores: Scores, grid: VoxelGrid) -> Occupied:
        means = gaussians.means
        covariances = compute_covariance(gaussians.scales, gaussians.rotations)
        occupied_indices = (_compute_occupancy_probability(means, covariances, grid) > _OCCUPANCY_THRESHOLD).nonzero()
        features = _fuse_view_scores(gaussians, scores)
        voxels = gaussians_to_voxels(means, covariances, gaussians.opacities, features, grid, at=occupied_indices)
        return Occupied(occupied_indices, voxels.features)


@dataclass(frozen=True)
class Released:
    """What FreeOcc's released code computes, and so what its published figures are likely to mean.

    That code never inverts the covariance. A Gaussian adds its whole opacity to a cube of voxels, whose radius is 3 of
    its largest scales but at most `max_radius` voxels, and the occupancy is 1 - exp(-sum).

    Attributes:
        scale: Replaces all scales, which are 1 cm in that code. None keeps each Gaussian's own.
        max_radius: In voxels.
        shift: In voxels. That code takes the first voxel's centre for the grid's corner, which 0.5 reproduces.
    """

    name: ClassVar[str] = "released"
    scale: float | None = 0.01
    max_radius: int = 2
    shift: float = 0.5

    def __post_init__(self) -> None:
        if self.scale is not None:
            _validate_positive("scale", self.scale)
        if not isinstance(self.max_radius, int) or self.max_radius < 1:
            raise UserError(f"projection.max_radius must be an integer >= 1, got {self.max_radius!r}.")

    def reach(self, gaussians: AnchoredGaussians, grid: VoxelGrid) -> Tensor:
        _, is_inside = grid.locate_points(gaussians.means - self.shift * grid.voxel_size)  # that code drops the others
        return torch.where(is_inside, (self.max_radius + 1) * grid.voxel_size, -torch.inf)

    def __call__(self, gaussians: AnchoredGaussians, scores: Scores, grid: VoxelGrid) -> Occupied:
        scales = gaussians.scales.amax(1) if self.scale is None else torch.full_like(gaussians.opacities, self.scale)
        radii = (3 * scales / grid.voxel_size).ceil().clamp(1, self.max_radius).long()
        voxel_indices, _ = grid.locate_points(gaussians.means - self.shift * grid.voxel_size)
        # Column 0 is the opacity, and the others are the opacity-weighted scores.
        values = F.pad(_fuse_view_scores(gaussians, scores), (1, 0), value=1.0) * gaussians.opacities[:, None]

        # Gaussians with the same voxel and radius cover the same cube, so they are summed first.
        _, voxel_groups = pack_voxel_keys(voxel_indices).unique(return_inverse=True)
        cube_keys, cube_indices = (voxel_groups * self.max_radius + radii).unique(return_inverse=True)
        cubes = voxel_indices.new_empty(len(cube_keys), 4)  # the centre voxel and the radius
        cubes.index_put_((cube_indices,), torch.cat([voxel_indices, radii[:, None]], 1))
        cube_values = values.new_zeros(len(cubes), values.shape[1]).index_add_(0, cube_indices, values)

        target_voxels = []
        source_cubes = []
        for radius in range(1, self.max_radius + 1):
            selected = (cubes[:, 3] == radius).nonzero()
            offsets = torch.cartesian_prod(*[torch.arange(-radius, radius + 1, device=cubes.device)] * 3)
            covered = cubes[selected, :3] + offsets
            is_inside = ((covered >= 0) & (covered < covered.new_tensor(grid.shape))).all(-1)
            target_voxels.append(grid.flatten(covered[is_inside]))
            source_cubes.append(selected.expand_as(is_inside)[is_inside])
        flat_indices, order = torch.cat(target_voxels).sort()
        flat_indices, counts = flat_indices.unique_consecutive(return_counts=True)
        sums = F.embedding_bag(torch.cat(source_cubes)[order], cube_values, counts.cumsum(0) - counts, mode="sum")
        is_occupied = 1 - (-sums[:, 0]).exp() > _OCCUPANCY_THRESHOLD
        occupied_indices = torch.stack(torch.unravel_index(flat_indices[is_occupied], grid.shape), 1)
        return Occupied(occupied_indices, sums[is_occupied, 1:] / sums[is_occupied, :1])


def _validate_positive(name: str, value: float) -> None:
    if not isinstance(value, int | float) or not value > 0:
        raise UserError(f"projection.{name} must be a positive number, got {value!r}.")


def _compute_occupancy_probability(means: Tensor, covariances: Tensor, grid: VoxelGrid) -> Float[Tensor, "x y z"]:
    """Evaluate the paper's exclusion rule, 1 - prod_k (1 - exp(-d_k^2 / 2)), at the voxel centres."""
    return gaussians_to_voxels(means, covariances, means.new_ones(len(means)), means[:, :0], grid).occupancy


def _fuse_view_scores(gaussians: AnchoredGaussians, scores: Scores) -> Float[Tensor, "n classes"]:
    """Return each Gaussian's weighted mean over its views. Cosines are linear, so this scores its mean embedding."""
    if not len(scores):
        return scores.new_zeros(len(gaussians), 1)
    normalised_weights = F.normalize(gaussians.weights, p=1, dim=1)
    return F.embedding_bag(gaussians.embedding_indices, scores, mode="sum", per_sample_weights=normalised_weights)
