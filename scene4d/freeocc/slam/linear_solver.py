"""Assembly and solution of the block-sparse normal equations of bundle adjustment and the pose graph."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Float64, Int

from scene4d.geometry.sparse_solver import factorise_normal_matrix
from scene4d.utils.jit import jit

_RELATIVE_DAMPING = 1e-8
_ABSOLUTE_DAMPING = 1e-2


class NormalBlocks(NamedTuple):
    """Terms of H step = g, each over k of the unknowns."""

    indices: Int[np.ndarray, "*batch k"]
    hessians: Float64[np.ndarray, "*batch k k"]
    gradients: Float64[np.ndarray, "*batch k"]


def solve_normal_equations(unknown_count: int, terms: list[NormalBlocks]) -> Float64[np.ndarray, " unknown_count"]:
    """Sum `terms` and solve with slight damping. The index `unknown_count` stands for a fixed variable."""
    if unknown_count**2 < 3 * sum(term.hessians.size for term in terms):
        return _solve_dense(unknown_count, terms)
    return _solve_sparse(unknown_count, terms)


def _solve_dense(unknown_count: int, terms: list[NormalBlocks]) -> np.ndarray:
    system = np.zeros((unknown_count + 1, unknown_count + 2))
    for indices, hessians, gradients in terms:
        _scatter_add_blocks(system, indices.reshape(-1, indices.shape[-1]), hessians.ravel(), gradients.ravel())
    np.fill_diagonal(system, (1 + _RELATIVE_DAMPING) * system.diagonal() + _ABSOLUTE_DAMPING)
    return np.linalg.solve(system[:unknown_count, :unknown_count], system[:unknown_count, -1])


def _solve_sparse(unknown_count: int, terms: list[NormalBlocks]) -> np.ndarray:
    size = unknown_count + 1
    all_indices = [term.indices for term in terms]
    gradient_indices = np.concatenate([indices.ravel() for indices in all_indices])
    gradient = np.bincount(gradient_indices, np.concatenate([term.gradients.ravel() for term in terms]), size)
    rows = np.concatenate([np.repeat(indices, indices.shape[-1]) for indices in all_indices], dtype=np.int32)
    columns = np.concatenate([np.tile(indices, indices.shape[-1]).ravel() for indices in all_indices], dtype=np.int32)
    values = np.concatenate([term.hessians.ravel() for term in terms])
    hessian = scipy.sparse.coo_array((values, (rows, columns)), (size, size)).tocsc()[:-1, :-1]
    hessian += scipy.sparse.diags_array(_RELATIVE_DAMPING * hessian.diagonal() + _ABSOLUTE_DAMPING)
    return factorise_normal_matrix(hessian).solve(gradient[:-1])


@jit
def _scatter_add_blocks(system: np.ndarray, indices: np.ndarray, hessians: np.ndarray, gradients: np.ndarray) -> None:
    """Add flattened `hessians` and `gradients` to `system` = [H | g], at [B, k] `indices`."""
    block_size = indices.shape[1]
    for flat_index in range(indices.size):
        block, i = divmod(flat_index, block_size)
        row = system[indices[block, i]]
        row[-1] += gradients[flat_index]
        for j in range(block_size):
            row[indices[block, j]] += hessians[flat_index * block_size + j]
