# mypy: allow-untyped-defs
"""The aggregation in Triton. A program takes a tile of 4x4x4 voxels, and mixes its Gaussians' features by a matmul."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from scene4d.kernels.binning import TileBins
from scene4d.kernels.dispatch import ceil_divide
from scene4d.kernels.voxels import problem as constants
from scene4d.kernels.voxels.problem import AggregationProblem, OutputGradients
from scene4d.kernels.voxels.triton_binning import RECORD_SIZE, TILE_SIZE, bin_gaussians

TILE_VOXELS = tl.constexpr(64)
BATCH_SIZE = tl.constexpr(32)  # Gaussians per loop iteration
MAX_SUPPORT = tl.constexpr(constants.MAX_SUPPORT)
MIN_TOTAL_WEIGHT = tl.constexpr(constants.MIN_TOTAL_WEIGHT)
PIPELINE_STAGES = tl.constexpr(5)  # of the forward loop, whose loads are indirect
SHARD_SIZE = 1 << 19  # Gaussians binned at once, at about 200 bytes each
_MAX_CHANNEL_BLOCK = 128  # channels per program
_SIZE_ARGUMENTS = ["size_x", "size_y", "size_z"]


def run_forward(problem: AggregationProblem) -> tuple[Tensor, Tensor, Tensor]:
    """Return the occupancy, the features and the total mixture weight of each output row."""
    table = problem.features
    channel_count = table.shape[1]
    channel_block = min(max(1 << (channel_count - 1).bit_length(), 16), _MAX_CHANNEL_BLOCK)
    block_count = max(ceil_divide(channel_count, channel_block), 1)
    # The backward pass subtracts nearly equal dot products of features, so plain TF32 is too coarse for it.
    precision = "tf32x3" if any(tensor.requires_grad for tensor in problem[:4]) else "tf32"
    previous_sums = None
    with torch.cuda.device_of(table):
        for shard in _split_into_shards(problem):
            bins, arguments = _bin_shard(problem, shard)
            for tile_starts, members in bins:
                if previous_sums is None:  # allocated after the sort has released its memory
                    features = table.new_empty(problem.output_size, channel_count)
                sums = table.new_empty(2 if channel_count else 1, problem.output_size)
                _aggregate_forward_kernel[(bins.tile_count * block_count,)](
                    tile_starts, members, previous_sums, sums, features, problem.output_size,
                    **arguments, CHANNEL_BLOCK=channel_block, BLOCK_COUNT=block_count, PRECISION=precision,
                )  # fmt: skip
                previous_sums = sums
            del bins, arguments, tile_starts, members  # before those of the next shard are allocated
    return sums[0], features, sums[-1]


def run_backward(problem: AggregationProblem, gradients: OutputGradients) -> tuple[Tensor, Tensor]:
    """Return the moments that `convert_moments` takes, and the gradient of the feature table."""
    table = problem.features
    moments = table.new_zeros(len(problem.means), 10)
    grad_table = torch.zeros_like(table)
    with torch.cuda.device_of(table):
        bins, arguments = _bin_shard(problem, slice(None))
        for tile_starts, members in bins:
            _aggregate_backward_kernel[(bins.tile_count,)](
                tile_starts, members, *gradients, moments, grad_table, **arguments, CHANNEL_BLOCK=16, num_stages=1
            )
    return moments.T, grad_table


def _split_into_shards(problem: AggregationProblem) -> list[slice]:
    """Split the Gaussians equally. Each shard costs a pass over the output, so a larger output gets larger shards."""
    gaussian_count = len(problem.means)
    output_elements = problem.grid.voxel_count + problem.output_size * problem.features.shape[1]
    shard_count = max(ceil_divide(gaussian_count, max(SHARD_SIZE, output_elements // 32)), 1)
    shard_size = max(ceil_divide(gaussian_count, 4 * shard_count) * 4, 4)  # a multiple of 4 keeps 16-byte alignment
    return [slice(start, start + shard_size) for start in range(0, max(gaussian_count, 1), shard_size)]


def _bin_shard(problem: AggregationProblem, shard: slice) -> tuple[TileBins, dict[str, Any]]:
    """Return the Gaussians of each tile, and the keyword arguments that both kernels take."""
    means = problem.means[shard]
    is_whole_scene = len(means) == len(problem.means)
    bins, records = bin_gaussians(
        means, problem.covariances[shard], problem.opacities[shard], problem.grid, problem.cutoff, is_whole_scene
    )
    return bins, {
        "records": records,
        "table": problem.features[shard] if problem.feature_indices is None else problem.features,
        "feature_indices": None if problem.feature_indices is None else problem.feature_indices[shard],
        "output_rows": problem.output_rows,
        **dict(zip(_SIZE_ARGUMENTS, problem.grid.shape, strict=True)),
        "cutoff": problem.cutoff,
        "CHANNELS": problem.features.shape[1],
    }


@triton.jit
def _get_tile_voxels(tile, output_rows, size_x, size_y, size_z):
    """Return a tile's voxel coordinates as three [64, 1] columns, their output rows, and the mask of those written.

    x varies fastest. A warp takes every fourth voxel, so the voxels of one thread share their terms in x.
    """
    tiles_y = tl.cdiv(size_y, TILE_SIZE)
    tiles_z = tl.cdiv(size_z, TILE_SIZE)
    index = tl.arange(0, TILE_VOXELS)
    x = tile // tiles_z // tiles_y * TILE_SIZE + index % TILE_SIZE
    y = tile // tiles_z % tiles_y * TILE_SIZE + index // TILE_SIZE % TILE_SIZE
    z = tile % tiles_z * TILE_SIZE + index // (TILE_SIZE * TILE_SIZE)
    row = (x.to(tl.int64) * size_y + y) * size_z + z
    row_mask = (x < size_x) & (y < size_y) & (z < size_z)
    if output_rows is not None:
        row = tl.load(output_rows + row, row_mask, -1).to(tl.int64)
        row_mask = row >= 0
    return (x.to(tl.float32)[:, None], y.to(tl.float32)[:, None], z.to(tl.float32)[:, None]), row, row_mask


@triton.jit
def _load_field(record, INDEX: tl.constexpr):
    return tl.load(record + INDEX)[None, :]


@triton.jit
def _compute_support(voxels, record, gaussian_mask, cutoff):
    """Return the support and the whitened offsets (ux, uy, uz) as [voxel, Gaussian], and the mixture weights."""
    dx = voxels[0] - _load_field(record, 0)
    dy = voxels[1] - _load_field(record, 1)
    dz = voxels[2] - _load_field(record, 2)
    ux = dx * _load_field(record, 3)
    uy = dx * _load_field(record, 4) + dy * _load_field(record, 5)
    uz = dx * _load_field(record, 6) + dy * _load_field(record, 7) + dz * _load_field(record, 8)
    distance = ux * ux + uy * uy + uz * uz
    is_inside = distance <= tl.where(gaussian_mask, cutoff, -1.0)[None, :]
    support = tl.where(is_inside, tl.exp2(-0.72134752 * distance), 0.0)  # exp(-distance / 2)
    return support, ux, uy, uz, _load_field(record, 9)


@triton.jit(do_not_specialize=["output_size", *_SIZE_ARGUMENTS])
def _aggregate_forward_kernel(
    tile_starts, members, previous_sums, sums, features, output_size,
    records, table, feature_indices, output_rows, size_x, size_y, size_z, cutoff,
    CHANNELS: tl.constexpr, CHANNEL_BLOCK: tl.constexpr, BLOCK_COUNT: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Add one chunk of pairs. `sums` is [occupancy, total weight]; `previous_sums` is that of the earlier chunks."""
    tile = tl.program_id(0) // BLOCK_COUNT
    block = tl.program_id(0) % BLOCK_COUNT
    voxels, row, row_mask = _get_tile_voxels(tile, output_rows, size_x, size_y, size_z)
    start = tl.load(tile_starts + tile)
    stop = tl.load(tile_starts + tile + 1)
    if output_rows is not None:
        stop = tl.where(tl.max(row) >= 0, stop, start)  # skip a tile that has no requested voxel
    channel = block * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)[:, None]
    partial_occupancy = tl.zeros((TILE_VOXELS, BATCH_SIZE), tl.float32)
    partial_weights = tl.zeros((TILE_VOXELS, BATCH_SIZE), tl.float32)
    feature_sums = tl.zeros((CHANNEL_BLOCK, TILE_VOXELS), tl.float32)
    for batch_start in tl.range(start, stop, BATCH_SIZE, num_stages=PIPELINE_STAGES):
        slot = batch_start + tl.arange(0, BATCH_SIZE)
        gaussian = tl.load(members + tl.minimum(slot, stop - 1)).to(tl.int64)
        support, _, _, _, weight = _compute_support(voxels, records + gaussian * RECORD_SIZE, slot < stop, cutoff)
        partial_occupancy += support * (1 - partial_occupancy)  # a product of (1 - support) would lose tiny supports
        if CHANNELS > 0:
            table_row = gaussian if feature_indices is None else tl.load(feature_indices + gaussian)
            values = tl.load(table + table_row[None, :] * CHANNELS + channel, channel < CHANNELS, 0.0)
            partial_weights += support * weight
            # As the weighted left operand, the values reach the tensor cores from registers. As the right operand,
            # they would be transposed in shared memory, with bank conflicts.
            feature_sums = tl.dot(values * weight, support.T, feature_sums, input_precision=PRECISION)

    occupancy = 1 - tl.exp(tl.sum(tl.log(1 - tl.minimum(partial_occupancy, MAX_SUPPORT)), 1))
    if previous_sums is not None:
        occupancy += tl.load(previous_sums + row, row_mask, 0.0) * (1 - occupancy)
    tl.store(sums + row, occupancy, row_mask & (block == 0))
    if CHANNELS > 0:
        total_weight = tl.sum(partial_weights, 1)
        target = features + row[None, :] * CHANNELS + channel
        mask = row_mask[None, :] & (channel < CHANNELS)
        if previous_sums is not None:
            previous_weight = tl.load(previous_sums + output_size + row, row_mask, 0.0)
            total_weight += previous_weight
            feature_sums += tl.load(target, mask, 0.0) * previous_weight[None, :]
        tl.store(sums + output_size + row, total_weight, row_mask & (block == 0))
        tl.store(target, feature_sums * (1 / tl.maximum(total_weight, MIN_TOTAL_WEIGHT))[None, :], mask)


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def _aggregate_backward_kernel(
    tile_starts, members, grad_occupancies, grad_features, feature_dots, moments, grad_table,
    records, table, feature_indices, output_rows, size_x, size_y, size_z, cutoff,
    CHANNELS: tl.constexpr, CHANNEL_BLOCK: tl.constexpr,
):  # fmt: skip
    """Add one chunk of pairs to `moments` [n, 10] and `grad_table`, from the fields of `OutputGradients`."""
    tile = tl.program_id(0)
    voxels, row, row_mask = _get_tile_voxels(tile, output_rows, size_x, size_y, size_z)
    start = tl.load(tile_starts + tile)
    stop = tl.load(tile_starts + tile + 1)
    if output_rows is not None:
        stop = tl.where(tl.max(row) >= 0, stop, start)  # skip a tile that has no requested voxel
    grad_occupancy = tl.load(grad_occupancies + row, row_mask, 0.0)[:, None]
    feature_dot = tl.load(feature_dots + row, row_mask, 0.0)[:, None]
    for batch_start in range(start, stop, BATCH_SIZE):
        slot = batch_start + tl.arange(0, BATCH_SIZE)
        gaussian = tl.load(members + tl.minimum(slot, stop - 1)).to(tl.int64)
        gaussian_mask = slot < stop
        support, ux, uy, uz, weight = _compute_support(voxels, records + gaussian * RECORD_SIZE, gaussian_mask, cutoff)
        grad_log_support = grad_occupancy * support / (1 - tl.minimum(support, MAX_SUPPORT))
        if CHANNELS > 0:
            table_row = gaussian if feature_indices is None else tl.load(feature_indices + gaussian)
            dots = tl.zeros((TILE_VOXELS, BATCH_SIZE), tl.float32)
            for first_channel in range(0, CHANNELS, CHANNEL_BLOCK):
                channel = first_channel + tl.arange(0, CHANNEL_BLOCK)[None, :]
                offsets = table_row[:, None] * CHANNELS + channel
                channel_mask = channel < CHANNELS
                grad_pointers = grad_features + row[:, None] * CHANNELS + channel
                grad_block = tl.load(grad_pointers, row_mask[:, None] & channel_mask, 0.0)
                values = tl.load(table + offsets, channel_mask, 0.0)
                dots = tl.dot(grad_block, values.T, dots, input_precision="tf32x3")
                grad_values = tl.dot((support * weight).T, grad_block, input_precision="tf32x3")
                tl.atomic_add(grad_table + offsets, grad_values, gaussian_mask[:, None] & channel_mask, sem="relaxed")
            grad_weight = (dots - feature_dot) * support
            tl.atomic_add(moments + 10 * gaussian + 9, tl.sum(grad_weight, 0), gaussian_mask, sem="relaxed")
            grad_log_support += grad_weight * weight
        term_x = grad_log_support * ux
        term_y = grad_log_support * uy
        term_z = grad_log_support * uz
        terms = (term_x, term_y, term_z, term_x * ux, term_y * ux, term_y * uy, term_z * ux, term_z * uy, term_z * uz)
        for index in tl.static_range(9):
            tl.atomic_add(moments + 10 * gaussian + index, tl.sum(terms[index], 0), gaussian_mask, sem="relaxed")
