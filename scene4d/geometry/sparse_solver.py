"""The sparse linear algebra behind pose graph optimisation and bundle adjustment."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, SuperLU, cg, splu


def factorise_normal_matrix(normal_matrix: sparse.csc_matrix | sparse.csc_array) -> SuperLU:
    """Factorise a symmetric positive definite J^T J. It needs no pivoting, so the minimum-degree ordering holds."""
    return splu(normal_matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})


def solve_least_squares(
    jacobian: sparse.spmatrix, residuals: np.ndarray, preconditioner: SuperLU | None = None
) -> tuple[np.ndarray, SuperLU]:
    """Solve the normal equations of `jacobian @ step = residuals`.

    Args:
        jacobian: [m, n], of full column rank.
        residuals: [m] or, without a preconditioner, [m, k].
        preconditioner: The factorisation from an earlier Gauss-Newton iteration. Conjugate gradients then usually
            converge in a few iterations, which saves a new factorisation.

    Returns:
        The step, and the factorisation to pass to the next call.
    """
    gradient = jacobian.T @ residuals
    if preconditioner is not None:
        normal_operator = LinearOperator(preconditioner.shape, lambda x: jacobian.T @ (jacobian @ x), dtype=float)
        inverse_operator = LinearOperator(preconditioner.shape, preconditioner.solve, dtype=float)
        step, has_failed = cg(normal_operator, gradient, rtol=1e-3, maxiter=8, M=inverse_operator)
        if not has_failed:
            return step, preconditioner
    factorisation = factorise_normal_matrix((jacobian.T @ jacobian).tocsc())
    return factorisation.solve(gradient), factorisation
