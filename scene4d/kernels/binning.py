# mypy: allow-untyped-defs
"""Tile binning for the Triton kernels: list the (Gaussian, tile) pairs, and sort them by tile."""

from collections.abc import Callable, Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from scene4d.kernels.counting_sort import bin_by_counting_sort
from scene4d.kernels.dispatch import ceil_divide
from scene4d.kernels.tile_boxes import get_tile_in_box

CHUNK_SIZE = 1 << 25  # pairs sorted at once, at about 35 bytes each
_BLOCK_SIZE = 512


class TileBins:
    """An iterable of chunks (tile_starts, members): tile t holds `members[tile_starts[t]:tile_starts[t + 1]]`.

    Members are Gaussian indices, ordered by depth and then by index. There is always at least one chunk. If there is
    only one, it is cached for the next iteration.

    Args:
        boxes: [4, n] int32, as written by `store_tile_box`.
        tile_count: The number of tiles.
        strides: The tile index's strides along the outer and the middle axis.
        depths: [n] positive sort keys, or None to order by index alone.
        cull_pairs: `cull_pairs(tile_keys, members)` may drop pairs that contribute nothing, by setting their keys to
            `tile_count`. The counting sort of small scenes does not call it.
        try_counting_sort: False if the scene is known to be too large for the counting sort.
    """

    def __init__(
        self,
        boxes: Tensor,
        tile_count: int,
        strides: tuple[int, int],
        depths: Tensor | None = None,
        cull_pairs: Callable[[Tensor, Tensor], None] | None = None,
        try_counting_sort: bool = True,
    ) -> None:
        self.tile_count = tile_count
        self._unsorted_pairs = None
        self._only_chunk = None
        if try_counting_sort:
            self._only_chunk = bin_by_counting_sort(boxes, tile_count, strides, depths, CHUNK_SIZE)
        if self._only_chunk:
            return
        self._boxes = boxes
        self._strides = strides
        self._cull_pairs = cull_pairs
        self._depth_order = None if depths is None else depths.argsort(stable=True)
        order = self._depth_order
        self._pair_ends = (boxes[0] if order is None else boxes[0].index_select(0, order)).cumsum(0)
        self._pair_count = int(self._pair_ends[-1]) if len(self._pair_ends) else 0
        if self._pair_count <= CHUNK_SIZE:
            # Sorted on first iteration, when the caller has released `boxes` too: this lowers the peak memory.
            self._unsorted_pairs = self._list_pairs(0)
            del self._boxes, self._pair_ends, self._depth_order

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        if self._unsorted_pairs:
            self._only_chunk = self._sort_pairs(*self._unsorted_pairs)
            self._unsorted_pairs = None
        if self._only_chunk:
            return iter([self._only_chunk])
        return (self._sort_pairs(*self._list_pairs(start)) for start in range(0, self._pair_count, CHUNK_SIZE))

    def _list_pairs(self, first_pair: int) -> tuple[Tensor, Tensor]:
        """Return the tile and the Gaussian of each pair in the chunk that begins at `first_pair`."""
        pair_count = min(CHUNK_SIZE, self._pair_count - first_pair)
        gaussian_count = len(self._pair_ends)
        key_dtype = torch.int16 if self.tile_count < 2**15 - 1 else torch.int32  # short keys halve the radix sort
        tile_keys = self._boxes.new_empty(pair_count, dtype=key_dtype)
        members = self._boxes.new_empty(pair_count)
        if pair_count:
            _list_pairs_kernel[(ceil_divide(pair_count, _BLOCK_SIZE),)](
                self._boxes, self._pair_ends, self._depth_order, tile_keys, members, first_pair, pair_count,
                gaussian_count, gaussian_count.bit_length(), *self._strides, BLOCK_SIZE=_BLOCK_SIZE,
            )  # fmt: skip
            if self._cull_pairs:
                self._cull_pairs(tile_keys, members)
        return tile_keys, members

    def _sort_pairs(self, tile_keys: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
        tile_keys, order = tile_keys.sort(stable=True)
        tiles = torch.arange(self.tile_count + 1, dtype=tile_keys.dtype, device=tile_keys.device)
        return torch.searchsorted(tile_keys, tiles, out_int32=True), members.index_select(0, order)


@triton.jit(
    do_not_specialize=["first_pair", "pair_count", "gaussian_count", "step_count", "outer_stride", "middle_stride"]
)
def _list_pairs_kernel(
    boxes, pair_ends, depth_order, tile_keys, members, first_pair, pair_count,
    gaussian_count, step_count, outer_stride, middle_stride, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    """One thread per pair finds its Gaussian by binary search, so that a huge Gaussian does not unbalance the load."""
    slot = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    pair = first_pair.to(tl.int64) + tl.minimum(slot, pair_count - 1)
    rank = tl.zeros((BLOCK_SIZE,), tl.int32)
    for step in range(step_count):
        probe = tl.minimum(rank + (1 << (step_count - 1 - step)), gaussian_count)
        rank = tl.where(tl.load(pair_ends + probe - 1) <= pair, probe, rank)
    gaussian = rank if depth_order is None else tl.load(depth_order + rank).to(tl.int32)
    index_in_box = (tl.load(pair_ends + rank) - 1 - pair).to(tl.int32)
    key_pointers = tile_keys + slot
    tile = get_tile_in_box(boxes, gaussian, gaussian_count, index_in_box, outer_stride, middle_stride)
    tl.store(key_pointers, tile, slot < pair_count)
    tl.store(members + slot, gaussian, slot < pair_count)
