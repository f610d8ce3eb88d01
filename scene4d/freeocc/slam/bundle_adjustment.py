"""Bundle adjustment of keyframe poses and inverse depths, over reprojection errors, depth priors and ICP errors.

Each Gauss-Newton step eliminates the inverse depths by the Schur complement, solves the reduced camera system, and
recovers the inverse depths by back-substitution.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from scene4d.freeocc.jit_options import kernel
from scene4d.freeocc.slam.icp import EMPTY_SURFELS, linearise_icp
from scene4d.freeocc.slam.keyframes import PRIOR_RELATIVE_STD, SlamKeyframe
from scene4d.freeocc.slam.linear_solver import NormalBlocks, solve_normal_equations
from scene4d.freeocc.slam.motion_priors import MotionEdge
from scene4d.freeocc.slam.reprojection import CAUCHY_SCALE, linearise_reprojection
from scene4d.freeocc.slam.self_calibration import (
    DEPTH_OFFSET_INDEX,
    PARAMETER_COUNT,
    SelfCalibration,
    linearise_calibration,
)
from scene4d.geometry.se3 import compute_adjoints, invert_pose, make_pose_from_twist
from scene4d.utils.jit import jit

_ICP_BATCH_SIZE = 8  # surfel maps per kernel call; fixed, because numba compiles once per tuple length
_SHARD_COUNT = 6  # groups of hosts, one per thread; more threads would only contend for the GIL
_SCALE_GAUGE_WEIGHT = 1e8


def run_bundle_adjustment(
    keyframes: list[SlamKeyframe],
    iteration_count: int,
    fixed_keyframe: SlamKeyframe | None = None,
    parallel_map: Callable = map,
    calibration: SelfCalibration | None = None,
    motion_edges: Sequence[MotionEdge] = (),
) -> None:
    """Optimise the poses and points of `keyframes` in place. Other keyframes that are connected to them stay fixed.

    Args:
        keyframes: The keyframes to optimise.
        iteration_count: Gauss-Newton steps.
        fixed_keyframe: A keyframe whose pose stays fixed, to remove the gauge freedom.
        parallel_map: A `map` that may use other threads.
        calibration: If given, it is applied to the points and matches, and its parameters are optimised in place too.
        motion_edges: Priors on relative poses.
    """
    free_keyframes = [keyframe for keyframe in keyframes if keyframe is not fixed_keyframe]
    twist_count = 6 * len(free_keyframes)
    unknown_count = twist_count + (PARAMETER_COUNT if calibration else 0)
    twist_indices = dict(zip(free_keyframes, np.arange(twist_count).reshape(-1, 6), strict=True))
    parameter_indices = np.arange(twist_count, unknown_count)
    fixed_indices = np.full(6, unknown_count)

    def get_indices(*keyframes: SlamKeyframe) -> np.ndarray:
        return np.concatenate([twist_indices.get(keyframe, fixed_indices) for keyframe in keyframes])

    optimised = set(keyframes)
    hosts = [
        _HostProblem(
            host, targets, np.append(get_indices(host, *targets), parameter_indices), host in optimised, calibration
        )
        for host, targets in _find_edges(keyframes).items()
    ]
    if not hosts or not free_keyframes:
        return
    has_free_scale = all(host.is_optimised and host.keyframe.pyramid.surfel_map is None for host in hosts)
    shards = np.array_split(np.array(hosts), _SHARD_COUNT)
    for _ in range(iteration_count):
        terms = [term for shard_terms in parallel_map(_linearise_shard, shards) for term in shard_terms]
        terms += [edge.linearise(get_indices(edge.source, edge.target)) for edge in motion_edges]
        if has_free_scale and fixed_keyframe is not None:
            terms.append(_make_scale_gauge_term(fixed_keyframe, twist_indices))
        if calibration:
            terms.append(calibration.make_prior_term(parameter_indices))
        step = np.append(solve_normal_equations(unknown_count, terms), 0)
        if calibration:
            calibration.parameters += step[parameter_indices]
        for host in hosts:
            if host.is_optimised:
                host.back_substitute(step)
        for keyframe, indices in twist_indices.items():
            keyframe.camera_from_world = make_pose_from_twist(step[indices]) @ keyframe.camera_from_world
    for keyframe in keyframes:
        keyframe.update_median_depth()


class _HostProblem:
    """The residuals of one keyframe's points and surfels in `targets`.

    `indices` locates the twists of the keyframe and of each target among the unknowns, then the parameters of
    `calibration`. If `is_optimised` is False, the inverse depths stay fixed, and their standard deviations summarise
    the edges that are not in `targets`.
    """

    def __init__(
        self,
        keyframe: SlamKeyframe,
        targets: list[SlamKeyframe],
        indices: np.ndarray,
        is_optimised: bool,
        calibration: SelfCalibration | None,
    ) -> None:
        self.keyframe = keyframe
        self.targets = targets
        self.indices = indices
        self.is_optimised = is_optimised
        self.calibration = calibration
        # Unlike np.stack, this does not release the GIL.
        buffer = bytearray().join(keyframe.covisibility_edges[target].data for target in targets)
        self._matches = np.frombuffer(buffer, np.float32).reshape(len(targets), len(keyframe.points.coordinates), 5)
        surfel_maps = [target.pyramid.surfel_map for target in targets]
        arrays = [(each.surfels, each.intrinsics) if each else EMPTY_SURFELS for each in surfel_maps]
        self._surfel_batches = [
            tuple((arrays[start : start + _ICP_BATCH_SIZE] * _ICP_BATCH_SIZE)[:_ICP_BATCH_SIZE])
            for start in range(0, len(arrays), _ICP_BATCH_SIZE)
        ]

    def linearise(self) -> NormalBlocks:
        """Return this host's term of the reduced camera system."""
        keyframe = self.keyframe
        points = keyframe.points
        targets_from_world = np.array([target.camera_from_world for target in self.targets])
        targets_from_host = targets_from_world @ invert_pose(keyframe.camera_from_world)
        geometry = (keyframe.pyramid.intrinsics, targets_from_host)
        coordinates = points.coordinates
        matches = self._matches
        if self.calibration:
            velocities = np.array([self.calibration.get_velocity(each) for each in (keyframe, *self.targets)])
            coordinates, matches, calibration_rows, self._calibration_coupling = linearise_calibration(
                *geometry, coordinates, matches, velocities, self.calibration.parameters
            )
        pose_blocks, self._coupling, depth_blocks, _ = linearise_reprojection(
            *geometry, coordinates, matches, CAUCHY_SCALE
        )
        surfel_map = keyframe.pyramid.surfel_map
        if surfel_map is not None and not (self.calibration and self.calibration.has_stereo_depth):
            for batch_index, surfel_batch in enumerate(self._surfel_batches):
                edges = slice(batch_index * _ICP_BATCH_SIZE, (batch_index + 1) * _ICP_BATCH_SIZE)
                _add_icp_terms(pose_blocks[edges], surfel_batch, surfel_map.samples, targets_from_host[edges])

        if self.is_optimised:  # the sensor's depth is a Cauchy-weighted prior
            offset = self.calibration.parameters[DEPTH_OFFSET_INDEX] if self.calibration else 0.0
            residual = points.sensor_inverse_depth + offset - points.coordinates[:, 3]
            weight = points.sensor_information / (1 + points.sensor_information * residual**2 / CAUCHY_SCALE)
            self._depth_information = depth_blocks[:, 0] + weight
            self._depth_gradient = depth_blocks[:, 1] + weight * residual
            if self.calibration:
                self._calibration_coupling[:, DEPTH_OFFSET_INDEX] = -weight
                calibration_rows[-2:, DEPTH_OFFSET_INDEX] = weight.sum(), -weight @ residual
        else:
            self._depth_information = depth_blocks[:, 0] + points.inverse_depth_std**-2
            self._depth_gradient = depth_blocks[:, 1].copy()
        # The lower bound damps points without parallax.
        self._depth_variance = 1 / np.maximum(self._depth_information, (4 * keyframe.median_depth) ** 2)
        self._edge_jacobian, hessian, gradient = _compute_schur_complement(
            pose_blocks, self._coupling, self._depth_variance, self._depth_gradient, targets_from_host
        )
        if self.calibration:
            hessian, gradient = self._append_calibration_rows(hessian, gradient, calibration_rows)
        return NormalBlocks(self.indices, hessian, gradient)

    def back_substitute(self, step: np.ndarray) -> None:
        """Update the inverse depths and their standard deviations, given the `step` of all twists."""
        points = self.keyframe.points
        median_depth = self.keyframe.median_depth
        twist_count = self._edge_jacobian.shape[1]
        gradient = self._depth_gradient - self._coupling @ (self._edge_jacobian @ step[self.indices[:twist_count]])
        if self.calibration:
            gradient -= self._calibration_coupling @ step[self.indices[twist_count:]]
        depth_step = gradient * self._depth_variance
        points.coordinates[:, 3] = (points.coordinates[:, 3] + depth_step).clip(0, 20 / median_depth)
        # Matches count a quarter, as in `triangulate_matches`, because the poses are uncertain too.
        information = (self._depth_information + 3 * points.sensor_information) / 4
        points.inverse_depth_std = (information + (median_depth / PRIOR_RELATIVE_STD) ** 2) ** -0.5

    def _append_calibration_rows(
        self, hessian: np.ndarray, gradient: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Eliminate the inverse depths from the `rows` of `linearise_calibration`, and add them to the twists' term."""
        depth_rows = np.column_stack([self._coupling, self._calibration_coupling, self._depth_gradient])
        rows = rows - depth_rows.T @ (self._depth_variance[:, None] * self._calibration_coupling)
        twist_count = len(gradient)
        extended = np.empty((len(self.indices), len(self.indices)))
        extended[:twist_count, :twist_count] = hessian
        extended[:twist_count, twist_count:] = self._edge_jacobian.T @ rows[: self._coupling.shape[1]]
        extended[twist_count:, twist_count:] = rows[self._coupling.shape[1] : -1]
        extended[twist_count:, :twist_count] = extended[:twist_count, twist_count:].T
        return extended, np.append(gradient, rows[-1])


def _find_edges(keyframes: list[SlamKeyframe]) -> dict[SlamKeyframe, list[SlamKeyframe]]:
    """Return the targets of each host, over every covisibility edge that starts or ends at one of `keyframes`."""
    optimised = set(keyframes)
    neighbours = [neighbour for keyframe in keyframes for neighbour in keyframe.covisibility_edges]
    edges = {
        host: [target for target in host.covisibility_edges if host in optimised or target in optimised]
        for host in dict.fromkeys([*keyframes, *neighbours])
    }
    return {host: targets for host, targets in edges.items() if targets}


def _linearise_shard(hosts: Iterable[_HostProblem]) -> list[NormalBlocks]:
    return [host.linearise() for host in hosts]


def _make_scale_gauge_term(fixed_keyframe: SlamKeyframe, twist_indices: dict[SlamKeyframe, np.ndarray]) -> NormalBlocks:
    """Fix the unobservable monocular scale by a prior on the distance to the keyframe farthest from the fixed one."""
    world_from_fixed = invert_pose(fixed_keyframe.camera_from_world)
    offsets = {keyframe: (keyframe.camera_from_world @ world_from_fixed)[:3, 3] for keyframe in twist_indices}
    farthest = max(offsets, key=lambda keyframe: float(np.linalg.norm(offsets[keyframe])))
    jacobian = offsets[farthest] / max(offsets[farthest] @ offsets[farthest], 1e-9)  # of log(distance)
    return NormalBlocks(twist_indices[farthest][:3], _SCALE_GAUGE_WEIGHT * np.outer(jacobian, jacobian), np.zeros(3))


@kernel
def _add_icp_terms(
    pose_blocks: np.ndarray, surfel_batch: tuple, samples: np.ndarray, targets_from_host: np.ndarray
) -> None:
    for edge in range(len(pose_blocks)):
        surfels, intrinsics = surfel_batch[edge]
        icp_block = linearise_icp(surfels, intrinsics, samples, targets_from_host[edge], 1.0)[0]
        for i in range(6):
            for j in range(7):
                pose_blocks[edge, i, j] += icp_block[i, j]


@jit(nogil=True)
def _compute_schur_complement(
    pose_blocks: np.ndarray,
    coupling: np.ndarray,
    depth_variance: np.ndarray,
    depth_gradient: np.ndarray,
    targets_from_host: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Eliminate the inverse depths: H = B - E^T C^-1 E and g = v - E^T C^-1 w, where C is diagonal.

    Returns:
        edge_jacobian: [6 E, 6 + 6 E], which maps the twists of the host and the targets to those of the edges.
        hessian: [6 + 6 E, 6 + 6 E] over the twists of the host and the targets.
        gradient: [6 + 6 E].
    """
    size = coupling.shape[1]
    adjoints = compute_adjoints(targets_from_host)
    weighted_coupling = np.empty_like(coupling)
    edge_jacobian = np.zeros((size, size + 6))
    gradient = np.zeros((1, size))
    for point in range(len(coupling)):
        for i in range(size):
            weighted_coupling[point, i] = -depth_variance[point] * coupling[point, i]
            gradient[0, i] += depth_gradient[point] * weighted_coupling[point, i]
    hessian = weighted_coupling.T @ coupling
    for i in range(size):
        edge, row = divmod(i, 6)
        gradient[0, i] += pose_blocks[edge, row, 6]
        edge_jacobian[i, 6 + i] = 1
        for j in range(6):
            hessian[i, 6 * edge + j] += pose_blocks[edge, row, j]
            edge_jacobian[i, j] = -adjoints[edge, row, j]
    return edge_jacobian, edge_jacobian.T @ (hessian @ edge_jacobian), (gradient @ edge_jacobian)[0]
