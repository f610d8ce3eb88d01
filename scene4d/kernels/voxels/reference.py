"""The reference aggregation. It visits exactly the voxels inside each Gaussian's cut-off ellipsoid."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from scene4d.kernels.cell_ranges import CHUNK_SIZE, iterate_cells_in_ranges, select_rows
from scene4d.kernels.voxels.problem import (
    MAX_SUPPORT,
    MIN_TOTAL_WEIGHT,
    AggregationProblem,
    OutputGradients,
    compute_cholesky,
)

_MAX_NARROW_CHANNELS = 128  # with more, merging duplicate (output row, table row) pairs saves time


class _VoxelPairs(NamedTuple):
    """A chunk of (Gaussian, voxel) pairs. A span is one Gaussian's voxels along z at one (x, y)."""

    span: Tensor  # [pairs]
    output_row: Tensor  # [pairs]
    support: Tensor  # [pairs]
    uz: Tensor  # [pairs] whitened offset
    span_ux: Tensor  # [spans]
    span_uy: Tensor  # [spans]
    span_gaussian: Tensor  # [spans]
    span_weight: Tensor  # [spans] mixture weight
    span_feature_index: Tensor  # [spans]


def run_forward(problem: AggregationProblem) -> tuple[Tensor, Tensor, Tensor]:
    """Return the occupancy, the features and the total mixture weight of each output row."""
    table = problem.features
    channel_count = table.shape[1]
    log_free_probability = table.new_zeros(problem.output_size)
    total_weight = table.new_zeros(problem.output_size if channel_count else 0)
    features = table.new_zeros(problem.output_size, channel_count)
    for pairs in _iterate_pairs(problem):
        log_free_probability.scatter_add_(0, pairs.output_row, pairs.support.neg().log1p_())
        if channel_count:
            weight, feature_index = select_rows(pairs.span, pairs.span_weight, pairs.span_feature_index)
            total_weight.scatter_add_(0, pairs.output_row, weight.mul_(pairs.support))
            _add_weighted_rows(features, pairs.output_row, table, feature_index, weight)
    if channel_count:
        features /= total_weight.clamp(min=MIN_TOTAL_WEIGHT)[:, None]
    return log_free_probability.expm1_().abs_(), features, total_weight


def run_backward(problem: AggregationProblem, gradients: OutputGradients) -> tuple[Tensor, Tensor]:
    """Return the moments that `convert_moments` takes, and the gradient of the feature table."""
    table = problem.features
    channel_count = table.shape[1]
    moments = table.new_zeros(10, len(problem.means))
    grad_table = torch.zeros_like(table)
    for span, output_row, support, uz, *span_fields in _iterate_pairs(problem):
        ux, uy, gaussian, weight, feature_index = select_rows(span, *span_fields)
        grad_log_support = gradients.occupancy.index_select(0, output_row) * support / (1 - support)
        if channel_count:
            batch_size = max(4 * CHUNK_SIZE // channel_count, 1)
            dots = [
                (gradients.features.index_select(0, rows) * table.index_select(0, indices)).sum(1)
                for rows, indices in zip(output_row.split(batch_size), feature_index.split(batch_size), strict=True)
            ]
            grad_weight = (torch.cat(dots) - gradients.feature_dot.index_select(0, output_row)) * support
            moments[9].scatter_add_(0, gaussian, grad_weight)
            grad_log_support += grad_weight * weight
            _add_weighted_rows(grad_table, feature_index, gradients.features, output_row, weight * support)
        term_x = grad_log_support * ux
        term_y = grad_log_support * uy
        term_z = grad_log_support * uz
        terms = (term_x, term_y, term_z, term_x * ux, term_y * ux, term_y * uy, term_z * ux, term_z * uy, term_z * uz)
        for index, term in enumerate(terms):
            moments[index].scatter_add_(0, gaussian, term)
    return moments, grad_table


def _add_weighted_rows(target: Tensor, target_rows: Tensor, table: Tensor, table_rows: Tensor, weights: Tensor) -> None:
    """Compute `target[target_rows] += weights * table[table_rows]` without a [pairs, channels] intermediate."""
    if table.shape[1] > _MAX_NARROW_CHANNELS:
        keys, inverse = (target_rows * len(table) + table_rows).unique(return_inverse=True)
        target_rows = keys // len(table)
        table_rows = keys % len(table)
        weights = weights.new_zeros(len(keys)).scatter_add_(0, inverse, weights)
    else:
        target_rows, order = (target_rows.int() if len(target) < 2**31 else target_rows).sort(stable=True)
        table_rows, weights = select_rows(order, table_rows, weights)
    unique_rows, counts = target_rows.unique_consecutive(return_counts=True)
    offsets = counts.cumsum(0) - counts
    sums = F.embedding_bag(table_rows, table.detach(), offsets, mode="sum", per_sample_weights=weights)
    target.index_add_(0, unique_rows.long(), sums)


def _iterate_pairs(problem: AggregationProblem) -> Iterator[_VoxelPairs]:
    """Rasterise the ellipsoids. The Cholesky factor gives the range of x, of y given x, and of z given (x, y)."""
    grid = problem.grid
    cutoff = problem.cutoff
    size_x, size_y, size_z = grid.shape
    centres = (problem.means - problem.means.new_tensor(grid.origin)) / grid.voxel_size - 0.5
    parameters = (*centres.T.contiguous(), *compute_cholesky(problem))
    centres_x, _, _, stds_x, _, stds_y, _, _, stds_z = parameters
    mixture_weights = problem.opacities / (stds_x * stds_y * stds_z)
    order = torch.arange(len(centres), device=centres.device)
    if problem.features.shape[1]:  # a spatial order makes a chunk's Gaussians share voxels, which saves memory traffic
        order = grid.flatten((centres.nan_to_num().clamp(0, max(grid.shape)) / 4).long()).argsort(stable=True)
    # A slice is one Gaussian at one x.
    for rank, slice_x in iterate_cells_in_ranges(centres_x[order], stds_x[order] * cutoff**0.5, size_x):
        slice_gaussian = order.index_select(0, rank)
        mean_x, mean_y, mean_z, l_xx, l_yx, l_yy, l_zx, l_zy, l_zz = select_rows(slice_gaussian, *parameters)
        slice_ux = (slice_x - mean_x) / l_xx
        slice_centre_y = mean_y + l_yx * slice_ux
        slice_centre_z = mean_z + l_zx * slice_ux
        slice_fields = (slice_gaussian, slice_x, slice_ux, slice_centre_y, l_yy, slice_centre_z, l_zy, l_zz)
        radius_y = l_yy * (cutoff - slice_ux.square()).sqrt()
        for slice_index, y in iterate_cells_in_ranges(slice_centre_y, radius_y, size_y):
            gaussian, x, ux, centre_y, std_y, centre_z, shear_zy, std_z = select_rows(slice_index, *slice_fields)
            uy = (y - centre_y) / std_y
            centre_z = centre_z + shear_zy * uy
            distance_xy = ux.square() + uy.square()  # squared Mahalanobis distance
            first_voxel = (x * size_y + y) * size_z
            feature_index = gaussian
            if problem.feature_indices is not None:
                feature_index = problem.feature_indices.index_select(0, gaussian)
            weight = mixture_weights.index_select(0, gaussian)
            for span, z in iterate_cells_in_ranges(centre_z, std_z * (cutoff - distance_xy).sqrt(), size_z):
                output_row = first_voxel.index_select(0, span).add_(z)
                if problem.output_rows is not None:
                    output_row = problem.output_rows.index_select(0, output_row).long()
                    span, z, output_row = select_rows((output_row >= 0).nonzero()[:, 0], span, z, output_row)
                centre, std, distance = select_rows(span, centre_z, std_z, distance_xy)
                uz = z.to(centre.dtype).sub_(centre).div_(std)
                support = distance.addcmul_(uz, uz).mul_(-0.5).exp_().clamp_(max=MAX_SUPPORT)
                yield _VoxelPairs(span, output_row, support, uz, ux, uy, gaussian, weight, feature_index)
