"""Axis-aligned voxel grids."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor

from scene4d.geometry.tensors import make_constant_vector


@dataclass(frozen=True)
class VoxelGrid:
    """A dense grid of cubic voxels, indexed [x, y, z]."""

    origin: tuple[float, float, float]  # metres; the minimum corner of voxel (0, 0, 0), not its centre
    voxel_size: float  # metres
    shape: tuple[int, int, int]

    @property
    def voxel_count(self) -> int:
        """The total number of voxels."""
        return self.shape[0] * self.shape[1] * self.shape[2]

    @property
    def extent(self) -> tuple[float, float, float]:
        """The side lengths of the grid, in metres."""
        x, y, z = (size * self.voxel_size for size in self.shape)
        return x, y, z

    def compute_centres(
        self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
    ) -> Float[Tensor, "x y z 3"]:
        """Return the centre of every voxel, in metres."""
        axes = [
            start + (torch.arange(size, device=device, dtype=dtype) + 0.5) * self.voxel_size
            for start, size in zip(self.origin, self.shape, strict=True)
        ]
        return torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)

    def locate_points(
        self, points: Float[Tensor, "*batch 3"]
    ) -> tuple[Int64[Tensor, "*batch 3"], Bool[Tensor, "*batch"]]:
        """Return the index of the voxel that contains each point, and whether that index is inside the grid."""
        indices = ((points - make_constant_vector(points, self.origin)) / self.voxel_size).floor().long()
        return indices, ((indices >= 0) & (indices < make_constant_vector(indices, self.shape))).all(-1)

    def flatten(self, indices: Int64[Tensor, "*batch 3"]) -> Int64[Tensor, "*batch"]:
        """Convert (x, y, z) voxel indices to row-major flat indices."""
        return (indices[..., 0] * self.shape[1] + indices[..., 1]) * self.shape[2] + indices[..., 2]
