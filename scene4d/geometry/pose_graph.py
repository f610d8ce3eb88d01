"""SE(3) pose graph optimisation of a trajectory, with sparse factorisations.

As in Foundation4D, rotations are solved first (rotation averaging in the Frobenius norm), and then translations, which
is a linear problem. Loop closures and position priors must also correct the heading, so they add a joint Gauss-Newton
refinement.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from jaxtyping import Float, Float64, Int64
from scipy import sparse
from scipy.spatial.transform import Rotation
from torch import Tensor

from scene4d.geometry.se3_torch import invert_pose, make_pose
from scene4d.geometry.sparse_solver import factorise_normal_matrix, solve_least_squares
from scene4d.geometry.tensors import TensorFields

EDGE_SPANS = (1, 2, 4, 8)  # the index differences that a window's edges connect
_TYPICAL_ACCELERATION = 1.0  # m/s^2
# The standard deviations of an edge of weight 1. They set its weight against the position priors.
_EDGE_TRANSLATION_STD_M = 0.2
_EDGE_ROTATION_STD_RAD = 0.005
_FIRST_ROTATION_STD_RAD = 0.1  # a prior on the first pose: along a straight road, position priors leave its roll free
_HUBER_THRESHOLD_SIGMAS = 3.0
_MAX_ITERATIONS = 50
_ROTATION_TOLERANCE_RAD = 1e-6
_POSITION_TOLERANCE_M = 1e-3

_Term = tuple[
    sparse.spmatrix | None, sparse.spmatrix | None, np.ndarray
]  # Jacobians by rotation and position; residual


@dataclass
class PoseGraphEdges(TensorFields):
    """Relative pose measurements, each between the nodes with the indices `first` and `second`."""

    first: Int64[Tensor, "e"]
    second: Int64[Tensor, "e"]
    first_from_second: Float64[Tensor, "e 4 4"]
    weight: Float64[Tensor, "e"]

    @classmethod
    def from_window(
        cls, nodes: Int64[Tensor, "t"], poses: Float[Tensor, "t 4 4"], spans: Sequence[int] = EDGE_SPANS
    ) -> Self:
        """Connect the `nodes` of a window that are `spans` apart. Weights fall along it from 1 to 0.1."""
        starts = [torch.arange(max(len(nodes) - span, 0)) for span in spans]
        first = torch.cat(starts)
        second = torch.cat([start + span for start, span in zip(starts, spans, strict=True)])
        weight = 1 - 0.9 * (first + second).double() / (2 * max(len(nodes) - 1, 1))
        return cls(nodes[first], nodes[second], invert_pose(poses.double())[first] @ poses.double()[second], weight)


@dataclass
class PositionPriors(TensorFields):
    """Measured positions, such as GNSS, at any times within the trajectory. Both frames must have z up."""

    times: Float64[Tensor, "k"]  # seconds
    positions: Float64[Tensor, "k 3"]  # metres
    sigmas: Float64[Tensor, "k 3"]  # standard deviations, in metres


def estimate_motion_weight(edges: PoseGraphEdges, times: Float64[Tensor, "n"]) -> float:
    """Estimate the weight of the constant-velocity prior: the edges' variance over that of a typical acceleration.

    The variance comes from edges that two windows both measured. If those agree, or there are none, the weight is 0.
    """
    node_pairs, order = (edges.first * len(times) + edges.second).sort(stable=True)
    differences = edges.first_from_second[order, :3, 3].diff(dim=0)[node_pairs.diff() == 0]
    if not len(differences):
        return 0.0
    return float(differences.square().mean() / 2 / (_TYPICAL_ACCELERATION * times.diff().median() ** 2) ** 2)


def solve_pose_graph(
    initial_poses: Float[Tensor, "n 4 4"],
    times: Float64[Tensor, "n"],
    edges: PoseGraphEdges,
    motion_weight: float = 0.0,
    loop_edges: PoseGraphEdges | None = None,
    position_priors: PositionPriors | None = None,
) -> Float64[Tensor, "n 4 4"]:
    """Return the `world_from_node` poses that best fit the edges.

    Args:
        initial_poses: The initial estimate. The first pose is fixed, unless there are `position_priors`.
        times: Increasing, in seconds.
        edges: Odometry edges, which must connect all the poses.
        motion_weight: The weight of each squared change in velocity, measured in metres per median interval.
        loop_edges: Loop closures.
        position_priors: If given, the result is in their frame.
    """
    if len(initial_poses) < 2:
        return initial_poses.double()
    all_edges = PoseGraphEdges.cat([edges, loop_edges]) if loop_edges else edges
    solver = _PoseGraphSolver(initial_poses, times, all_edges, motion_weight)
    solver.solve_rotations()
    solver.solve_translations()
    if loop_edges or position_priors:
        solver.refine_jointly(position_priors)
    return make_pose(torch.from_numpy(solver.rotations), torch.from_numpy(solver.positions))


class _PoseGraphSolver:
    """Rotations are updated in world axes, R <- exp(step) R, so their Jacobian is the weighted incidence matrix."""

    def __init__(self, initial_poses: Tensor, times: Tensor, edges: PoseGraphEdges, motion_weight: float) -> None:
        poses = initial_poses.double().numpy()
        self.rotations = Rotation.from_matrix(poses[:, :3, :3]).as_matrix()
        self.positions = poses[:, :3, 3].copy()
        self._times = times.numpy()
        first_from_second = edges.first_from_second.numpy()
        self._edge_rotations = first_from_second[:, :3, :3].copy()
        self._edge_translations = first_from_second[:, :3, 3:].copy()
        self._first = edges.first.numpy()
        self._second = edges.second.numpy()
        self._sqrt_weights = edges.weight.sqrt().numpy()[:, None]
        self._identity = identity = sparse.identity(len(poses), format="csr")
        self._incidence = sparse.diags(self._sqrt_weights[:, 0]) @ (identity[self._second] - identity[self._first])
        intervals = np.diff(self._times)
        velocity_operator = sparse.diags(np.median(intervals) / intervals) @ (identity[1:] - identity[:-1])
        self._motion_prior = motion_weight**0.5 * (velocity_operator[1:] - velocity_operator[:-1])

    def solve_rotations(self) -> None:
        """Minimise the rotation residuals. The Jacobian is constant, so one factorisation serves every iteration."""
        jacobian = self._incidence[:, 1:]
        factorisation = factorise_normal_matrix((jacobian.T @ jacobian).tocsc())
        for _ in range(_MAX_ITERATIONS):
            step = factorisation.solve(jacobian.T @ self._compute_rotation_residuals())
            self.rotations[1:] = Rotation.from_rotvec(step).as_matrix() @ self.rotations[1:]
            if np.abs(step).max() < _ROTATION_TOLERANCE_RAD:
                break

    def solve_translations(self) -> None:
        """Solve the linear problem for the positions, with the rotations fixed."""
        jacobian = sparse.vstack([self._incidence, self._motion_prior], "csr")[:, 1:]
        edge_residuals = self._compute_world_translations() - self._incidence @ self.positions
        residuals = np.concatenate([edge_residuals, -self._motion_prior @ self.positions])
        self.positions[1:] += solve_least_squares(jacobian, residuals)[0]

    def refine_jointly(self, priors: PositionPriors | None) -> None:
        """Run Gauss-Newton on rotations and positions together, with a Huber loss on the position priors."""
        if priors:
            interpolation = self._make_interpolation_matrix(priors.times.numpy())
            self._align_to_priors(interpolation @ self.positions, priors.positions.numpy())
            first_rotation = self.rotations[0].copy()
        incidence = _expand_to_xyz(self._incidence)
        first_node_selector = _expand_to_xyz(self._identity[self._first])
        pose_count = len(self._times)
        fixed_count = 0 if priors else 6
        # Ordering the unknowns pose by pose makes the normal matrix banded.
        unknowns = np.arange(6 * pose_count).reshape(2, pose_count, 3).swapaxes(0, 1).ravel()[fixed_count:]
        factorisation = None
        for _ in range(_MAX_ITERATIONS):
            terms = self._linearise_edges(incidence, first_node_selector)
            if priors:
                terms += self._linearise_priors(priors, interpolation, first_rotation)
            jacobian = sparse.bmat([term[:2] for term in terms], "csc")[:, unknowns]
            residuals = np.concatenate([term[2].ravel() for term in terms])
            step = np.zeros(6 * pose_count)
            step[unknowns], factorisation = solve_least_squares(jacobian, residuals, factorisation)
            rotation_steps, position_steps = step.reshape(2, pose_count, 3)
            self.rotations = Rotation.from_rotvec(rotation_steps).as_matrix() @ self.rotations
            self.positions = self.positions + position_steps
            if np.abs(position_steps).max() < _POSITION_TOLERANCE_M:
                break

    def _linearise_edges(self, incidence: sparse.spmatrix, first_node_selector: sparse.spmatrix) -> list[_Term]:
        """Return the whitened terms of the edges' rotations, of their translations, and of the motion prior."""
        translations = self._compute_world_translations()
        edge_indices = np.arange(len(translations) + 1)
        cross_matrices = np.cross(np.eye(3), translations[:, None])  # [t]x of each edge
        lever_arm = sparse.bsr_matrix((cross_matrices, edge_indices[:-1], edge_indices)) @ first_node_selector
        translation_residuals = translations - self._incidence @ self.positions
        rotation_std = _EDGE_ROTATION_STD_RAD
        translation_std = _EDGE_TRANSLATION_STD_M
        motion_residuals = -self._motion_prior @ self.positions
        return [
            (incidence / rotation_std, None, self._compute_rotation_residuals() / rotation_std),
            (lever_arm / translation_std, incidence / translation_std, translation_residuals / translation_std),
            (None, _expand_to_xyz(self._motion_prior) / translation_std, motion_residuals / translation_std),
        ]

    def _linearise_priors(
        self, priors: PositionPriors, interpolation: sparse.spmatrix, first_rotation: np.ndarray
    ) -> list[_Term]:
        """Return the whitened terms of the position priors, reweighted for Huber, and of the first rotation's prior."""
        sigmas = priors.sigmas.numpy()
        residuals = priors.positions.numpy() - interpolation @ self.positions
        huber_ratio = np.linalg.norm(residuals / sigmas, axis=1, keepdims=True) / _HUBER_THRESHOLD_SIGMAS
        sqrt_weights = 1 / (sigmas * huber_ratio.clip(min=1) ** 0.5)
        rotation_residual = Rotation.from_matrix(first_rotation @ self.rotations[0].T).as_rotvec()
        rotation_jacobian = _expand_to_xyz(self._identity[0])
        return [
            (None, sparse.diags(sqrt_weights.ravel()) @ _expand_to_xyz(interpolation), sqrt_weights * residuals),
            (rotation_jacobian / _FIRST_ROTATION_STD_RAD, None, rotation_residual / _FIRST_ROTATION_STD_RAD),
        ]

    def _compute_rotation_residuals(self) -> np.ndarray:
        """Return axis * sin(angle) of each edge's error, weighted. This is the gradient of the Frobenius norm."""
        error = self.rotations[self._first] @ self._edge_rotations @ self.rotations[self._second].swapaxes(1, 2)
        return self._sqrt_weights * (error[:, [2, 0, 1], [1, 2, 0]] - error[:, [1, 2, 0], [2, 0, 1]]) / 2

    def _compute_world_translations(self) -> np.ndarray:
        """Return each edge's measured translation in world axes, weighted."""
        return self._sqrt_weights * (self.rotations[self._first] @ self._edge_translations)[..., 0]

    def _make_interpolation_matrix(self, query_times: np.ndarray) -> sparse.csr_matrix:
        """Return the matrix that interpolates the positions linearly at `query_times`."""
        next_indices = np.searchsorted(self._times, query_times).clip(1, len(self._times) - 1)
        start_times = self._times[next_indices - 1]
        alpha = (query_times - start_times) / (self._times[next_indices] - start_times)
        start_weights = sparse.diags(1 - alpha) @ self._identity[next_indices - 1]
        return start_weights + sparse.diags(alpha) @ self._identity[next_indices]

    def _align_to_priors(self, estimated: np.ndarray, measured: np.ndarray) -> None:
        """Initialise by the yaw and translation that best map the `estimated` positions to the `measured` ones."""
        source_xy, target_xy = ((points - points.mean(0)) @ [1, 1j, 0] for points in (estimated, measured))
        rotation = Rotation.from_rotvec([0, 0, np.angle(np.vdot(source_xy, target_xy))]).as_matrix()
        self.rotations = rotation @ self.rotations
        self.positions = (self.positions - estimated.mean(0)) @ rotation.T + measured.mean(0)


def _expand_to_xyz(matrix: sparse.spmatrix) -> sparse.csr_matrix:
    """Return the Kronecker product with I3, which applies `matrix` to each axis of flattened [n, 3] unknowns."""
    return sparse.kron(matrix, sparse.identity(3), "csr")
