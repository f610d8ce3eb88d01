# mypy: allow-untyped-defs
"""Linear assignment in Triton by shortest augmenting paths (Jonker-Volgenant), with one program per problem."""

import torch
import triton
import triton.language as tl


@triton.jit
def _get_element(values, columns, index):
    return tl.sum(tl.where(columns == index, values, 0))


@triton.jit(do_not_specialize=["row_count", "column_count"])
def _solve_assignment(costs, is_valid_row, output, row_count, column_count, BLOCK: tl.constexpr):
    problem = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    is_column = columns < column_count
    # Only the columns' dual variables v are stored: a matched row's is u[i] = cost[i, j] - v[j] for its column j.
    column_duals = tl.zeros((BLOCK,), tl.float64)
    assigned_rows = tl.full((BLOCK,), -1, tl.int32)
    for new_row in range(row_count):
        if tl.load(is_valid_row + problem * row_count + new_row):
            # Dijkstra's search over reduced costs, from the new row to the nearest free column.
            distances = tl.full((BLOCK,), float("inf"), tl.float64)
            predecessors = tl.full((BLOCK,), -1, tl.int32)
            is_open = is_column
            column = tl.full((), -1, tl.int32)
            row = column + 1 + new_row
            path_length = tl.zeros((), tl.float64)
            while row >= 0:
                row_costs = tl.load(costs + (problem * row_count + row) * column_count + columns, is_column, 0.0)
                reduced_costs = row_costs.to(tl.float64) - column_duals
                candidates = path_length + reduced_costs - _get_element(reduced_costs, columns, column)
                is_shorter = is_open & (candidates < distances)
                distances = tl.where(is_shorter, candidates, distances)
                predecessors = tl.where(is_shorter, column, predecessors)
                path_length = tl.min(tl.where(is_open, distances, float("inf")))
                # An open column is chosen even if a cost is NaN, so the loop ends within `column_count` steps.
                column = tl.min(tl.where(is_open & ~(distances > path_length), columns, BLOCK))
                is_open = is_open & (columns != column)
                row = _get_element(assigned_rows, columns, column)
            column_duals = tl.where(is_column & ~is_open, column_duals + distances - path_length, column_duals)
            while column >= 0:  # augment: each column on the path takes the row of its predecessor
                predecessor = _get_element(predecessors, columns, column)
                row = tl.where(predecessor < 0, new_row, _get_element(assigned_rows, columns, predecessor))
                assigned_rows = tl.where(columns == column, row, assigned_rows)
                column = predecessor
    tl.store(output + problem * column_count + columns, assigned_rows.to(tl.int64), is_column)


def launch_assignment(costs, is_valid_row):
    """Solve contiguous [n, rows, columns] problems with rows <= columns."""
    problem_count, row_count, column_count = costs.shape
    output = torch.empty(problem_count, column_count, dtype=torch.int64, device=costs.device)
    block = triton.next_power_of_2(column_count)
    with torch.cuda.device_of(costs):
        _solve_assignment[(problem_count,)](costs, is_valid_row, output, row_count, column_count, block, num_warps=4)
    return output
