# mypy: allow-untyped-defs
"""Tile binning for small scenes, which are bound by launch overhead: 3 launches replace the 30 of two radix sorts.

Atomics count each tile's pairs and then scatter them, in any order. A rank sort then orders each tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from scene4d.kernels.dispatch import ceil_divide
from scene4d.kernels.tile_boxes import get_tile_in_box

# Above any of these limits, the radix sorts are faster.
MAX_GAUSSIANS = 1 << 19
MAX_TILES = 1 << 14
MAX_MEMBERS = 1 << 13  # of one tile
MAX_COMPARISONS = 1 << 31  # of the rank sort
MAX_BLOCK_PAIRS = tl.constexpr(1 << 14)  # of the Gaussians of one program

BLOCK_SIZE = tl.constexpr(128)
COUNTER_STRIDE = tl.constexpr(8)  # atomics on the same 32-byte sector are serialised
_SIZE_ARGUMENTS = ["gaussian_count", "tile_count", "outer_stride", "middle_stride"]


def bin_by_counting_sort(
    boxes: Tensor, tile_count: int, strides: tuple[int, int], depths: Tensor | None, max_pairs: int
) -> tuple[Tensor, Tensor] | None:
    """Return (tile_starts, members) as `TileBins` defines them, or None if the scene exceeds a limit."""
    gaussian_count = boxes.shape[1]
    if not (0 < gaussian_count <= MAX_GAUSSIANS and tile_count <= MAX_TILES):
        return None
    counters = boxes.new_zeros((tile_count + 1) * COUNTER_STRIDE.value)
    tile_starts = boxes.new_empty(tile_count + 1)
    summary = boxes.new_empty(4, dtype=torch.int64)
    grid = (ceil_divide(gaussian_count, BLOCK_SIZE.value),)
    _count_pairs_kernel[grid](boxes, counters, tile_starts, summary, gaussian_count, tile_count, *strides)
    pair_count, max_member_count, comparison_count, has_skipped_block = summary.tolist()
    is_crowded = max_member_count > MAX_MEMBERS or comparison_count > MAX_COMPARISONS
    if has_skipped_block or pair_count > max_pairs or is_crowded:
        return None
    sort_keys = boxes.new_empty(pair_count, dtype=torch.int32 if depths is None else torch.int64)
    members = boxes.new_empty(pair_count)
    if pair_count:
        _scatter_pairs_kernel[grid](boxes, counters, depths, sort_keys, gaussian_count, tile_count, *strides)
        rank_grid = (tile_count, ceil_divide(max_member_count, BLOCK_SIZE.value))
        _rank_sort_kernel[rank_grid](tile_starts, sort_keys, members, num_warps=1)
    return tile_starts, members


@triton.jit
def _scan_pair_counts(boxes, gaussian_count):
    """Return the inclusive prefix sum of the pair counts of this program's Gaussians, and their total."""
    gaussian = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    counts = tl.load(boxes + gaussian, gaussian < gaussian_count, 0)
    return tl.cumsum(counts), tl.sum(counts)


@triton.jit
def _get_pairs(boxes, pair_ends, first_pair, pair_count, gaussian_count, outer_stride, middle_stride):
    """Return the Gaussian, the tile and the validity mask of this program's pairs from `first_pair` on."""
    slot = first_pair + tl.arange(0, BLOCK_SIZE)
    pair = tl.minimum(slot, pair_count - 1)
    rank = tl.zeros((BLOCK_SIZE,), tl.int32)
    for step in tl.static_range(6, -1, -1):  # binary search over the 2^7 Gaussians
        rank += tl.where(tl.gather(pair_ends, rank + ((1 << step) - 1), 0) <= pair, 1 << step, 0)
    gaussian = tl.program_id(0) * BLOCK_SIZE + rank
    index_in_box = tl.gather(pair_ends, rank, 0) - 1 - pair
    tile = get_tile_in_box(boxes, gaussian, gaussian_count, index_in_box, outer_stride, middle_stride)
    return gaussian, tile, slot < pair_count


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def _count_pairs_kernel(boxes, counters, tile_starts, summary, gaussian_count, tile_count, outer_stride, middle_stride):
    """Count each tile's pairs. The last program to finish scans the counts into `tile_starts` and `counters`.

    It also writes `summary`: the pair count, the largest member count, the comparison count, and whether a program
    skipped its Gaussians for exceeding `MAX_BLOCK_PAIRS`.
    """
    pair_ends, block_pair_count = _scan_pair_counts(boxes, gaussian_count)
    finished_count = counters + tile_count * COUNTER_STRIDE  # the next word is the flag for a skipped block
    if block_pair_count > MAX_BLOCK_PAIRS:
        tl.store(finished_count + 1, 1)
    else:
        for first_pair in range(0, block_pair_count, BLOCK_SIZE):
            _, tile, mask = _get_pairs(
                boxes, pair_ends, first_pair, block_pair_count, gaussian_count, outer_stride, middle_stride
            )
            tl.atomic_add(counters + tile * COUNTER_STRIDE, 1, mask, sem="relaxed")
    tl.debug_barrier()
    if tl.atomic_add(finished_count, 1, sem="acq_rel") == tl.num_programs(0) - 1:
        pair_count = 0
        max_counts = tl.zeros((8 * BLOCK_SIZE,), tl.int32)
        squared_counts = tl.zeros((8 * BLOCK_SIZE,), tl.int64)
        for first_tile in range(0, tile_count, 8 * BLOCK_SIZE):
            tiles = first_tile + tl.arange(0, 8 * BLOCK_SIZE)
            counts = tl.load(counters + tiles * COUNTER_STRIDE, tiles < tile_count, 0, cache_modifier=".cg")
            starts = pair_count + tl.cumsum(counts) - counts
            tl.store(tile_starts + tiles, starts, tiles < tile_count)
            tl.store(counters + tiles * COUNTER_STRIDE, starts, tiles < tile_count)
            pair_count += tl.sum(counts)
            max_counts = tl.maximum(max_counts, counts)
            squared_counts += counts.to(tl.int64) * counts
        tl.store(tile_starts + tile_count, pair_count)
        tl.store(summary, pair_count)
        tl.store(summary + 1, tl.max(max_counts))
        tl.store(summary + 2, tl.sum(squared_counts))
        tl.store(summary + 3, tl.load(finished_count + 1, cache_modifier=".cg"))


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def _scatter_pairs_kernel(boxes, counters, depths, sort_keys, gaussian_count, tile_count, outer_stride, middle_stride):
    """Append each pair's key to its tile. A key is `depth_bits << 32 | gaussian`: positive floats sort as bits."""
    pair_ends, pair_count = _scan_pair_counts(boxes, gaussian_count)
    for first_pair in range(0, pair_count, BLOCK_SIZE):
        key, tile, mask = _get_pairs(
            boxes, pair_ends, first_pair, pair_count, gaussian_count, outer_stride, middle_stride
        )
        if depths is not None:
            key = (tl.load(depths + key).to(tl.int32, bitcast=True).to(tl.int64) << 32) + key
        slot = tl.atomic_add(counters + tile * COUNTER_STRIDE, 1, mask, sem="relaxed")
        tl.store(sort_keys + slot, key, mask)


@triton.jit
def _rank_sort_kernel(tile_starts, sort_keys, members):
    """Write each Gaussian to the position given by the number of smaller keys in its tile."""
    start = tl.load(tile_starts + tl.program_id(0))
    stop = tl.load(tile_starts + tl.program_id(0) + 1)
    block_start = start + tl.program_id(1) * BLOCK_SIZE
    if block_start < stop:
        slot = block_start + tl.arange(0, BLOCK_SIZE)
        key = tl.load(sort_keys + slot, slot < stop, 0)
        rank = tl.zeros((BLOCK_SIZE,), tl.float32)
        MAX_KEY: tl.constexpr = (1 << (key.dtype.primitive_bitwidth - 1)) - 1
        for first_other in range(start, stop, 32):
            other_slot = first_other + tl.arange(0, 32)
            other_keys = tl.load(sort_keys + other_slot, other_slot < stop, MAX_KEY)
            rank += tl.sum((other_keys[:, None] < key[None, :]).to(tl.float32), 0)
        tl.store(members + start + rank.to(tl.int32), key.to(tl.int32), slot < stop)
