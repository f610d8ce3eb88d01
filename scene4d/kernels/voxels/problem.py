"""What both implementations of the aggregation share: their arguments, the cut-off and the per-Gaussian algebra."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from scene4d.geometry.grids import VoxelGrid

OCCUPANCY_TOLERANCE = 0.009  # the most that the cut-off can remove from a voxel's occupancy
MAX_SUPPORT = 1 - 1e-6  # keeps 1 / (1 - support) finite
MIN_VARIANCE = 1e-8  # voxels squared; with MIN_PIVOT_RATIO, it regularises a singular covariance
MIN_PIVOT_RATIO = 1e-6  # float32 cannot resolve a Cholesky pivot below this fraction of its variance
MIN_TOTAL_WEIGHT = 1e-30  # a voxel with less mixture weight has zero features


class AggregationProblem(NamedTuple):
    """The checked, contiguous arguments of `gaussians_to_voxels`."""

    means: Tensor
    covariances: Tensor
    opacities: Tensor
    features: Tensor
    feature_indices: Tensor | None  # each Gaussian's row of `features`; None is the identity
    output_rows: Tensor | None  # each voxel's row of the output, or -1; None is all voxels in order
    grid: VoxelGrid
    output_size: int  # the number of output rows

    @property
    def cutoff(self) -> float:
        """The squared Mahalanobis distance beyond which all Gaussians together add less than the tolerance."""
        return 2 * math.log(max(len(self.means), 1000) / OCCUPANCY_TOLERANCE)


class OutputGradients(NamedTuple):
    """The per-row factors of the backward pass."""

    occupancy: Tensor  # d loss / d occupancy * (1 - occupancy)
    features: Tensor  # d loss / d features / total weight
    feature_dot: Tensor  # the dot product of `features` above with the output features


def compute_cholesky(problem: AggregationProblem) -> tuple[Tensor, ...]:
    """Return the Cholesky factor L of each covariance in voxel units, as its entries (xx, yx, yy, zx, zy, zz)."""
    xx, _, _, yx, yy, _, zx, zy, zz = (problem.covariances / problem.grid.voxel_size**2).flatten(1).T

    def compute_pivot(variance: Tensor, explained_variance: Tensor | float) -> Tensor:
        return torch.maximum(variance - explained_variance, MIN_PIVOT_RATIO * variance).clamp(min=MIN_VARIANCE).sqrt()

    l_xx = compute_pivot(xx, 0)
    l_yx = yx / l_xx
    l_zx = zx / l_xx
    l_yy = compute_pivot(yy, l_yx * l_yx)
    l_zy = (zy - l_zx * l_yx) / l_yy
    l_zz = compute_pivot(zz, l_zx * l_zx + l_zy * l_zy)
    return l_xx, l_yx, l_yy, l_zx, l_zy, l_zz


def convert_moments(problem: AggregationProblem, moments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Convert `moments` [10, n] to the gradients of the means, covariances and opacities.

    With u = L^-1 (voxel - mean) and h = support * d loss / d support, the rows are the sums over voxels of
    h * (x, y, z, xx, yx, yy, zx, zy, zz) of u, followed by d loss / d mixture weight.
    """
    l_xx, l_yx, l_yy, l_zx, l_zy, l_zz = compute_cholesky(problem)

    def back_substitute(vectors: Tensor) -> Tensor:
        """Solve L^T result = vectors, and convert the result from per voxel to per metre."""
        z = vectors[2] / l_zz
        y = (vectors[1] - l_zy * z) / l_yy
        x = (vectors[0] - l_yx * y - l_zx * z) / l_xx
        return torch.stack([x, y, z]) / problem.grid.voxel_size

    grad_opacities = moments[9] / (l_xx * l_yy * l_zz)
    second_moments = moments[[3, 4, 6, 4, 5, 7, 6, 7, 8]]
    second_moments[::4] -= grad_opacities * problem.opacities  # on the diagonal: the term of 1 / sqrt(det)
    grad_covariances = back_substitute(back_substitute(second_moments.unflatten(0, (3, 3))).transpose(0, 1)) / 2
    return back_substitute(moments[:3]).T, grad_covariances.permute(2, 0, 1), grad_opacities
