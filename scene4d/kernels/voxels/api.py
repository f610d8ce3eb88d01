"""The public Gaussian-to-voxel aggregation, and its autograd function."""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.autograd.function import once_differentiable

from scene4d.geometry.grids import VoxelGrid
from scene4d.kernels.dispatch import Backend, check_shape, get_compute_dtype, should_use_triton
from scene4d.kernels.voxels import reference
from scene4d.kernels.voxels.problem import MIN_TOTAL_WEIGHT, AggregationProblem, OutputGradients, convert_moments


class Voxels(NamedTuple):
    """The occupancy probability and the mixed features of each voxel."""

    occupancy: Float[Tensor, "*voxels"]
    features: Float[Tensor, "*voxels channels"]


def gaussians_to_voxels(
    means: Float[Tensor, "n 3"],
    covariances: Float[Tensor, "n 3 3"],
    opacities: Float[Tensor, " n"],
    features: Float[Tensor, "rows channels"],
    grid: VoxelGrid,
    *,
    index: Int[Tensor, " n"] | None = None,
    at: Int[Tensor, "m 3"] | None = None,
    backend: Backend = "auto",
) -> Voxels:
    """Evaluate occupancy 1 - prod(1 - support) and posterior-weighted features at the voxel centres.

    Args:
        means: In the frame of `grid`, in metres.
        covariances: In square metres.
        opacities: Mixture weights. They affect the features only.
        features: One row per Gaussian, or a table that `index` refers to.
        grid: The voxels. The results are [X, Y, Z, ...], and features are zero outside every Gaussian's cut-off.
        index: Gaussian i has the features `features[index[i]]`.
        at: Voxel indices. If given, only those voxels are returned, as [m, ...].
        backend: `auto`, `triton` or `torch`.
    """
    check_shape("means", means, "n", 3)
    check_shape("covariances", covariances, len(means), 3, 3)
    check_shape("opacities", opacities, len(means))
    check_shape("features", features, len(means) if index is None else "rows", "channels")
    if index is not None:
        check_shape("index", index, len(means))
        index = index.long().contiguous()
        is_invalid = (index < 0) | (index >= len(features))
        if is_invalid.any():
            raise ValueError(f"index must refer to the {len(features)} rows of features, got {index[is_invalid][0]}.")
    implementation: ModuleType = reference
    if should_use_triton(backend, means):
        from scene4d.kernels.voxels import triton_aggregate

        implementation = triton_aggregate
    dtype = get_compute_dtype(means)
    tensors = [tensor.to(dtype).contiguous() for tensor in (means, covariances, opacities, features)]
    if at is None:
        occupancy, mixed = _AggregateFunction.apply(*tensors, index, None, grid, grid.voxel_count, implementation)
        return Voxels(occupancy.view(grid.shape), mixed.view(*grid.shape, features.shape[1]))

    check_shape("at", at, "m", 3)
    is_outside = (at < 0) | (at >= at.new_tensor(grid.shape))
    if is_outside.any():
        raise ValueError(f"at must index a grid of shape {grid.shape}, got {at[is_outside.any(1)][0].tolist()}.")
    flat_indices = grid.flatten(at.long())
    query_rows = torch.arange(len(at), dtype=torch.int32, device=means.device)
    output_rows = query_rows.new_full((grid.voxel_count,), -1).index_put_((flat_indices,), query_rows)
    occupancy, mixed = _AggregateFunction.apply(*tensors, index, output_rows, grid, len(at), implementation)
    written_rows = output_rows[flat_indices]  # for a voxel that `at` repeats, only one row was written
    if torch.equal(written_rows, query_rows):
        return Voxels(occupancy, mixed)
    return Voxels(occupancy[written_rows], mixed[written_rows])


class _AggregateFunction(torch.autograd.Function):
    """Takes the fields of `AggregationProblem` and the implementation. The backward pass recomputes the pairs."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        problem = AggregationProblem(*arguments[:-1])
        ctx.implementation = arguments[-1]
        with torch.autocast(problem.means.device.type, enabled=False):
            occupancy, features, total_weight = ctx.implementation.run_forward(problem)
        *tensors, ctx.grid, ctx.output_size = problem
        ctx.save_for_backward(occupancy, features, total_weight, *tensors)
        return occupancy, features

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_occupancy: Tensor, grad_features: Tensor) -> tuple:
        occupancy, features, total_weight, *tensors = ctx.saved_tensors
        problem = AggregationProblem._make([*tensors, ctx.grid, ctx.output_size])
        if features.shape[1]:
            inverse_weight = torch.where(total_weight > MIN_TOTAL_WEIGHT, 1 / total_weight, 0)
            grad_features = (grad_features * inverse_weight[:, None]).contiguous()
        gradients = OutputGradients(grad_occupancy * (1 - occupancy), grad_features, (grad_features * features).sum(1))
        moments, grad_table = ctx.implementation.run_backward(problem, gradients)
        return *convert_moments(problem, moments), grad_table, None, None, None, None, None
