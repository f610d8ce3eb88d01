import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scene4d.kernels.assignment.api import solve_assignment

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def compute_minimum_cost(costs):
    """Try every assignment."""
    costs = costs if costs.shape[0] <= costs.shape[1] else costs.T
    rows = range(costs.shape[0])
    permutations = itertools.permutations(range(costs.shape[1]), len(rows))
    return min(sum(costs[row, column] for row, column in zip(rows, columns, strict=True)) for columns in permutations)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@given(seed=st.integers(0, 10_000), row_count=st.integers(1, 5), column_count=st.integers(1, 6), has_ties=st.booleans())
def test_assignment_has_the_minimum_cost(backend, seed, row_count, column_count, has_ties):
    generator = torch.Generator().manual_seed(seed)
    costs = torch.randn(2, row_count, column_count, generator=generator)
    costs = costs.round() if has_ties else costs
    is_valid = torch.rand(2, row_count, generator=generator) < 0.8

    assigned = solve_assignment(costs.to(DEVICE), is_valid.to(DEVICE), backend=backend).cpu()

    for problem_costs, problem_is_valid, rows in zip(costs.double(), is_valid, assigned, strict=True):
        columns = (rows >= 0).nonzero()[:, 0]
        assert len(set(rows[columns].tolist())) == len(columns) == min(problem_is_valid.sum(), column_count)
        assert problem_is_valid[rows[columns]].all()
        expected = compute_minimum_cost(problem_costs[problem_is_valid].numpy())
        assert problem_costs[rows[columns], columns].sum().item() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("shape", [(1, 24, 40), pytest.param((96, 120, 900), marks=pytest.mark.gpu)])
def test_triton_equals_scipy_when_rows_compete_for_columns(shape):
    generator = torch.Generator().manual_seed(0)
    column_costs = 5 * torch.rand(shape[0], 1, shape[2], generator=generator)
    costs = (column_costs + torch.rand(shape, generator=generator)).to(DEVICE)
    is_valid = (torch.rand(shape[:2], generator=generator) < 0.9).to(DEVICE)

    actual = solve_assignment(costs, is_valid, backend="triton")

    assert torch.equal(actual, solve_assignment(costs, is_valid, backend="torch"))
