"""How the reference implementations enumerate the cells under each Gaussian: one axis at a time, in bounded chunks."""

from collections.abc import Iterator

import torch
from torch import Tensor

CHUNK_SIZE = 1 << 18  # cells; the arrays of one chunk fit in a CPU's cache


def iterate_cells_in_ranges(centres: Tensor, radii: Tensor, axis_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Enumerate the integers in [0, axis_size) that lie within `radii[i]` of `centres[i]`, for each range i.

    Args:
        centres: [n], in cells. A range with a NaN centre or radius is empty.
        radii: [n], in cells.
        axis_size: The number of cells along the axis.

    Yields:
        range_indices: [m] the range of each cell, ascending, with m at most `CHUNK_SIZE`.
        cells: [m] the cell's coordinate.
    """
    first_cells = (centres - radii).ceil().clamp(0, axis_size)
    last_cells = (centres + radii).floor().clamp(-1, axis_size - 1)
    counts = (last_cells - first_cells + 1).nan_to_num(0).clamp(min=0).long()
    ends = counts.cumsum(0)
    begins = ends - counts
    cell_offsets = first_cells.nan_to_num(0).long() - begins  # from a position in the enumeration to its cell
    total_count = int(ends[-1]) if len(ends) else 0
    for start in range(0, total_count, CHUNK_SIZE):
        stop = min(start + CHUNK_SIZE, total_count)
        first_range, last_range = torch.searchsorted(ends, ends.new_tensor([start, stop - 1]), right=True).tolist()
        in_chunk = slice(first_range, last_range + 1)
        lengths = ends[in_chunk].clamp(max=stop) - begins[in_chunk].clamp(min=start)
        range_indices = torch.repeat_interleave(lengths, output_size=stop - start).add_(first_range)
        positions = torch.arange(start, stop, device=ends.device)
        yield range_indices, cell_offsets.index_select(0, range_indices).add_(positions)


def select_rows(indices: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Return `tensor[indices]` for each tensor. On a CPU, `index_select` is several times faster than indexing."""
    return [tensor.index_select(0, indices) for tensor in tensors]
