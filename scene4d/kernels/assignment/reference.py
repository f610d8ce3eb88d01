"""The reference implementation of `solve_assignment`: SciPy's solver, one problem at a time."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor


def solve_assignment(costs: Tensor, is_valid_row: Tensor) -> Tensor:
    assigned_rows = np.full((len(costs), costs.shape[2]), -1)
    problems = zip(costs.detach().cpu().double().numpy(), is_valid_row.cpu().numpy(), strict=True)
    for problem_index, (problem_costs, is_valid) in enumerate(problems):
        valid_rows = np.flatnonzero(is_valid)
        rows, columns = linear_sum_assignment(problem_costs[valid_rows])
        assigned_rows[problem_index, columns] = valid_rows[rows]
    return torch.from_numpy(assigned_rows).to(costs.device)
