# mypy: allow-untyped-defs
"""What the Triton kernels store for each Gaussian: its bounding box in tiles, and a record of float4 vectors."""

import triton
import triton.language as tl


@triton.jit
def compute_tile_range(centre, radius, axis_size, TILE_SIZE: tl.constexpr):
    """Return the first tile and the tile count over the cells of [0, axis_size) within `radius`. NaN gives none."""
    first_cell = tl.ceil(centre - radius)
    last_cell = tl.floor(centre + radius)
    is_nonempty = (first_cell <= last_cell) & (last_cell >= 0) & (first_cell < axis_size)
    first_tile = tl.where(is_nonempty, tl.maximum(first_cell, 0.0), 0.0).to(tl.int32) // TILE_SIZE
    last_tile = tl.where(is_nonempty, tl.minimum(last_cell, axis_size - 1.0), 0.0).to(tl.int32) // TILE_SIZE
    return first_tile, tl.where(is_nonempty, last_tile - first_tile + 1, 0)


@triton.jit
def store_tile_box(boxes, gaussian, gaussian_count, first_tile, outer_size, middle_size, inner_size):
    """Store a box of outer x middle x inner tiles in `boxes` [4, n], as (tile count, first tile, middle, inner).

    Counting and listing the pairs both read this one record, so they cannot disagree.
    """
    mask = gaussian < gaussian_count
    stride = gaussian_count.to(tl.int64)
    tl.store(boxes + gaussian, outer_size * middle_size * inner_size, mask)
    tl.store(boxes + stride + gaussian, first_tile, mask)
    tl.store(boxes + 2 * stride + gaussian, middle_size, mask)
    tl.store(boxes + 3 * stride + gaussian, inner_size, mask)


@triton.jit
def get_tile_in_box(boxes, gaussian, gaussian_count, index, outer_stride, middle_stride):
    """Return the tile at row-major `index` within the box of `gaussian`."""
    box = boxes + gaussian
    stride = gaussian_count.to(tl.int64)
    middle_size = tl.load(box + 2 * stride)
    inner_size = tl.load(box + 3 * stride)
    outer_offset = index // inner_size // middle_size * outer_stride
    offset = outer_offset + index // inner_size % middle_size * middle_stride + index % inner_size
    return tl.load(box + stride) + offset


@triton.jit
def load_float4(pointers):
    """Load four consecutive floats from each 16-byte aligned pointer, in one access."""
    values = tl.load(pointers[:, None] + tl.arange(0, 4)[None, :])
    even, odd = tl.split(tl.reshape(values, (pointers.shape[0], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def store_float4(pointers, first, second, third, fourth, mask):
    """Store four consecutive floats at each 16-byte aligned pointer, in one access."""
    values = tl.reshape(tl.join(tl.join(first, third), tl.join(second, fourth)), (pointers.shape[0], 4))
    tl.store(pointers[:, None] + tl.arange(0, 4)[None, :], values, mask[:, None])
