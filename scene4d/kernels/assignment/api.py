"""The public function for batched linear assignment."""

import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor

from scene4d.kernels.assignment import reference
from scene4d.kernels.dispatch import Backend, check_shape, should_use_triton


def solve_assignment(
    costs: Float[Tensor, "n rows columns"], is_valid_row: Bool[Tensor, "n rows"], *, backend: Backend = "auto"
) -> Int64[Tensor, "n columns"]:
    """Solve n minimum-cost assignments of the valid rows to distinct columns. `costs` must be finite.

    Returns each column's row, or -1. With more valid rows than columns, every column gets a row.
    The Triton implementation does not synchronise with the host, so it can be captured in a CUDA graph.
    """
    check_shape("costs", costs, "n", "rows", "columns")
    check_shape("is_valid_row", is_valid_row, *costs.shape[:2])
    if not costs.numel() or not should_use_triton(backend, costs):
        return reference.solve_assignment(costs, is_valid_row)
    from scene4d.kernels.assignment.triton_assignment import launch_assignment

    _, row_count, column_count = costs.shape
    if row_count > column_count:  # surplus rows take dummy columns, which cost more than any real one
        dummy_costs = 2 * costs.abs().amax((1, 2), keepdim=True) + 1
        costs = torch.cat([costs, dummy_costs.expand(-1, row_count, row_count - column_count)], 2)
    return launch_assignment(costs.contiguous(), is_valid_row.contiguous())[:, :column_count]
