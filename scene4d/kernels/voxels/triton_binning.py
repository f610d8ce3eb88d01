# mypy: allow-untyped-defs
"""The Triton aggregation's first stage: each Gaussian's record, and the Gaussians of each tile of 4x4x4 voxels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from scene4d.geometry.grids import VoxelGrid
from scene4d.kernels.binning import TileBins
from scene4d.kernels.dispatch import ceil_divide
from scene4d.kernels.tile_boxes import compute_tile_range, load_float4, store_float4, store_tile_box
from scene4d.kernels.voxels import problem

TILE_SIZE = tl.constexpr(4)
# Floats per Gaussian, in voxel units: the centre, the lower triangle of W = L^-1, the mixture weight, and padding.
RECORD_SIZE = tl.constexpr(12)
MIN_PIVOT_RATIO = tl.constexpr(problem.MIN_PIVOT_RATIO)
MIN_VARIANCE = tl.constexpr(problem.MIN_VARIANCE)
_BLOCK_SIZE = 128


def bin_gaussians(
    means: Tensor, covariances: Tensor, opacities: Tensor, grid: VoxelGrid, cutoff: float, try_counting_sort: bool
) -> tuple[TileBins, Tensor]:
    """Return the bins of the Gaussians within squared Mahalanobis distance `cutoff`, and their records."""
    gaussian_count = len(means)
    tiles_x, tiles_y, tiles_z = (ceil_divide(size, TILE_SIZE.value) for size in grid.shape)
    records = means.new_empty(gaussian_count, RECORD_SIZE.value)
    boxes = means.new_empty(4, gaussian_count, dtype=torch.int32)
    if gaussian_count:
        _prepare_gaussians_kernel[(ceil_divide(gaussian_count, _BLOCK_SIZE),)](
            means, covariances, opacities, records, boxes, gaussian_count,
            *map(float, (*grid.origin, grid.voxel_size)), cutoff, *grid.shape, BLOCK_SIZE=_BLOCK_SIZE,
        )  # fmt: skip

    def cull_pairs(tile_keys: Tensor, members: Tensor) -> None:
        _cull_pairs_kernel[(ceil_divide(len(tile_keys), _BLOCK_SIZE),)](
            tile_keys, members, records, len(tile_keys), tiles_x, tiles_y, tiles_z, cutoff, BLOCK_SIZE=_BLOCK_SIZE
        )

    tile_count = tiles_x * tiles_y * tiles_z
    strides = (tiles_y * tiles_z, tiles_z)
    return TileBins(boxes, tile_count, strides, cull_pairs=cull_pairs, try_counting_sort=try_counting_sort), records


@triton.jit
def _compute_pivot(variance, explained_variance):
    return tl.sqrt(tl.maximum(tl.maximum(variance - explained_variance, variance * MIN_PIVOT_RATIO), MIN_VARIANCE))


@triton.jit(do_not_specialize=["gaussian_count", "size_x", "size_y", "size_z"])
def _prepare_gaussians_kernel(
    means, covariances, opacities, records, boxes, gaussian_count, origin_x, origin_y, origin_z, voxel_size, cutoff,
    size_x, size_y, size_z, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    """Store each Gaussian's record and box of tiles. L is the Cholesky factor of its covariance."""
    gaussian = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    source = tl.minimum(gaussian, gaussian_count - 1)
    variance_scale = 1 / (voxel_size * voxel_size)
    mean = means + 3 * source
    covariance = covariances + 9 * source
    x = (tl.load(mean) - origin_x) / voxel_size - 0.5
    y = (tl.load(mean + 1) - origin_y) / voxel_size - 0.5
    z = (tl.load(mean + 2) - origin_z) / voxel_size - 0.5
    variance_x = tl.load(covariance) * variance_scale
    variance_y = tl.load(covariance + 4) * variance_scale
    variance_z = tl.load(covariance + 8) * variance_scale
    l_xx = _compute_pivot(variance_x, 0.0)
    l_yx = tl.load(covariance + 3) * variance_scale / l_xx
    l_zx = tl.load(covariance + 6) * variance_scale / l_xx
    l_yy = _compute_pivot(variance_y, l_yx * l_yx)
    l_zy = (tl.load(covariance + 7) * variance_scale - l_zx * l_yx) / l_yy
    l_zz = _compute_pivot(variance_z, l_zx * l_zx + l_zy * l_zy)

    record = records + gaussian * RECORD_SIZE
    mask = gaussian < gaussian_count
    weight = tl.load(opacities + source) / (l_xx * l_yy * l_zz)
    store_float4(record, x, y, z, 1 / l_xx, mask)
    store_float4(
        record + 4,
        -l_yx / (l_xx * l_yy),
        1 / l_yy,
        (l_yx * l_zy / l_yy - l_zx) / (l_xx * l_zz),
        -l_zy / (l_yy * l_zz),
        mask,
    )
    store_float4(record + 8, 1 / l_zz, weight, weight, weight, mask)

    radius_x = tl.sqrt(cutoff) * l_xx
    first_x, count_x = compute_tile_range(x, radius_x, size_x, TILE_SIZE)
    radius_y = tl.sqrt(cutoff * (l_yx * l_yx + l_yy * l_yy))
    first_y, count_y = compute_tile_range(y, radius_y, size_y, TILE_SIZE)
    radius_z = tl.sqrt(cutoff * (l_zx * l_zx + l_zy * l_zy + l_zz * l_zz))
    first_z, count_z = compute_tile_range(z, radius_z, size_z, TILE_SIZE)
    # tl.maximum in `_compute_pivot` does not propagate NaN, so a NaN variance is tested here.
    count_x = tl.where(variance_x + variance_y + variance_z < float("inf"), count_x, 0)
    first_tile = (first_x * tl.cdiv(size_y, TILE_SIZE) + first_y) * tl.cdiv(size_z, TILE_SIZE) + first_z
    store_tile_box(boxes, gaussian, gaussian_count, first_tile, count_x, count_y, count_z)


@triton.jit(do_not_specialize=["pair_count", "tiles_x", "tiles_y", "tiles_z"])
def _cull_pairs_kernel(
    tile_keys, members, records, pair_count, tiles_x, tiles_y, tiles_z, cutoff, BLOCK_SIZE: tl.constexpr
):
    """Drop the pairs with no voxel inside the cut-off, which are most of an oblique Gaussian's box.

    Of each column of voxels along z, only the one nearest to the Gaussian is tested.
    """
    slot = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    tile = tl.load(tile_keys + slot, slot < pair_count, 0).to(tl.int32)
    record = records + tl.load(members + slot, slot < pair_count, 0).to(tl.int64) * RECORD_SIZE
    x, y, z, w_xx = load_float4(record)
    w_yx, w_yy, w_zx, w_zy = load_float4(record + 4)
    w_zz = tl.load(record + 8)
    corner_dx = tile // tiles_z // tiles_y * TILE_SIZE - x
    corner_dy = tile // tiles_z % tiles_y * TILE_SIZE - y
    corner_dz = tile % tiles_z * TILE_SIZE - z
    min_distance = tl.full((BLOCK_SIZE,), float("inf"), tl.float32)
    std_z = 1 / w_zz
    for i in tl.static_range(TILE_SIZE):
        for j in tl.static_range(TILE_SIZE):
            dx = corner_dx + i
            dy = corner_dy + j
            ux = dx * w_xx
            uy = dx * w_yx + dy * w_yy
            uz = dx * w_zx + dy * w_zy + corner_dz * w_zz
            uz += tl.minimum(tl.maximum(tl.floor(0.5 - uz * std_z), 0.0), TILE_SIZE - 1.0) * w_zz
            min_distance = tl.minimum(min_distance, ux * ux + uy * uy + uz * uz)
    tl.store(tile_keys + slot, tiles_x * tiles_y * tiles_z, (slot < pair_count) & (min_distance > cutoff))
