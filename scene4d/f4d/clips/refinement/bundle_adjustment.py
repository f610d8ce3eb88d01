"""Bundle adjustment of one camera's poses and its features' depths, by iteratively reweighted Gauss-Newton.

A feature is a log depth along the ray of its first observation (its host). The residuals are:
- reprojection in each later image, with a Cauchy loss, which rejects mismatches and moving objects;
- each feature's log depth against the predicted depth, which gives the metric scale;
- each relative pose against the predicted one, which holds the trajectory where there are no features.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float64
from scipy import sparse
from scipy.spatial.transform import Rotation

from scene4d.f4d.clips.refinement.feature_tracks import Observations
from scene4d.geometry.sparse_solver import factorise_normal_matrix

_PIXEL_STD = 0.5
_LOG_DEPTH_STD = 0.5  # far above the error of one pixel's depth, because the errors within an image are correlated
_VELOCITY_STD_M_PER_S = 10.0  # weak enough that the predicted speed does not bias the scale
_ANGULAR_VELOCITY_STD_RAD_PER_S = 0.2
_CAUCHY_SCALES_PX = (16, 8, 4, 4, 2, 2, 1, 1, 1, *[0.5] * 9)  # one per iteration: graduated non-convexity
_MAX_LOG_DEPTH_STEP = 0.7
_MIN_DEPTH_RATIO = 0.05  # of a feature's depth in a later camera to that in its host


@dataclass(frozen=True)
class _Matches:
    """One row for each observation after the first of its track."""

    features: np.ndarray  # indices into the features
    hosts: np.ndarray  # timestamp indices
    targets: np.ndarray
    host_rays: Float64[np.ndarray, "m 3"]
    target_rays: Float64[np.ndarray, "m 3"]


def run_bundle_adjustment(
    world_from_camera: Float64[np.ndarray, "t 4 4"],
    times: Float64[np.ndarray, "t"],
    observations: Observations,
    focal_length: float,
) -> Float64[np.ndarray, "t 4 4"]:
    """Return refined poses, of which the first is unchanged.

    Args:
        world_from_camera: The predicted poses, in metres.
        times: Their times in seconds.
        observations: The feature tracks.
        focal_length: In pixels of the tracked images.
    """
    matches, prior_log_depths = _make_matches(observations)
    if not len(matches.features):
        return world_from_camera
    predicted_steps = np.linalg.inv(world_from_camera[:-1]) @ world_from_camera[1:]
    poses = world_from_camera.copy()
    log_depths = prior_log_depths.copy()
    for cauchy_scale in _CAUCHY_SCALES_PX:
        residuals, pose_jacobian, depth_jacobian = _linearise_reprojection(
            poses, log_depths, matches, focal_length, cauchy_scale
        )
        prior_residuals, prior_jacobian = _linearise_motion_prior(poses, predicted_steps, np.diff(times))
        pose_hessian = pose_jacobian.T @ pose_jacobian + prior_jacobian.T @ prior_jacobian
        pose_gradient = pose_jacobian.T @ residuals + prior_jacobian.T @ prior_residuals
        depth_errors = (log_depths - prior_log_depths) / _LOG_DEPTH_STD
        depth_prior_weights = 1 / (_LOG_DEPTH_STD**2 * np.maximum(4 * np.abs(depth_errors), 1))  # Huber
        depth_hessian = np.asarray(depth_jacobian.power(2).sum(0)).ravel() + depth_prior_weights
        depth_gradient = depth_jacobian.T @ residuals + depth_prior_weights * (log_depths - prior_log_depths)

        # The depths' Hessian is diagonal, so they are eliminated by the Schur complement.
        coupling = (pose_jacobian.T @ depth_jacobian).tocsr()
        scaled_coupling = coupling @ sparse.diags(1 / depth_hessian)
        schur_complement = (pose_hessian - scaled_coupling @ coupling.T).tocsc()
        reduced_gradient = pose_gradient - scaled_coupling @ depth_gradient
        pose_step = np.zeros(6 * len(poses))
        pose_step[6:] = -factorise_normal_matrix(schur_complement[6:, 6:]).solve(reduced_gradient[6:])
        depth_step = -(depth_gradient + coupling.T @ pose_step) / depth_hessian
        log_depths += depth_step.clip(-_MAX_LOG_DEPTH_STEP, _MAX_LOG_DEPTH_STEP)
        poses = _apply_pose_step(poses, pose_step.reshape(-1, 6))
    return poses


def _make_matches(observations: Observations) -> tuple[_Matches, Float64[np.ndarray, "features"]]:
    """Also return each feature's predicted log depth in its host."""
    _, first_rows, features = np.unique(observations.track_indices, return_index=True, return_inverse=True)
    (rows,) = np.nonzero(first_rows[features] != np.arange(len(features)))
    host_rows = first_rows[features[rows]]
    matches = _Matches(
        features=features[rows],
        hosts=observations.timestamp_indices[host_rows],
        targets=observations.timestamp_indices[rows],
        host_rays=observations.rays[host_rows],
        target_rays=observations.rays[rows],
    )
    return matches, np.log(observations.depths[first_rows])


def _linearise_reprojection(
    poses: np.ndarray, log_depths: np.ndarray, matches: _Matches, focal_length: float, cauchy_scale: float
) -> tuple[np.ndarray, sparse.bsr_matrix, sparse.csr_matrix]:
    """Return the whitened, robustly weighted residuals, and their Jacobians by the poses and by the log depths.

    A pose's increment is a translation and a rotation vector in its own camera's frame.
    """
    target_from_host = np.linalg.inv(poses)[matches.targets] @ poses[matches.hosts]
    rotation = target_from_host[:, :3, :3]
    host_points = matches.host_rays * np.exp(log_depths)[matches.features, None]
    rotated_points = np.einsum("mij,mj->mi", rotation, host_points)
    points = rotated_points + target_from_host[:, :3, 3]
    is_in_front = points[:, 2] > _MIN_DEPTH_RATIO * host_points[:, 2]
    inverse_depth = 1 / np.where(is_in_front, points[:, 2], 1)
    projected = points[:, :2] * inverse_depth[:, None]
    errors = focal_length * (projected - matches.target_rays[:, :2])
    # A whole track shares one weight, since a moving object can agree with a static point in single images.
    squared_errors = np.bincount(matches.features, np.square(errors).sum(1), len(log_depths))
    mean_squared_errors = squared_errors / np.bincount(matches.features, minlength=len(log_depths)).clip(min=1)
    weights = is_in_front / np.sqrt(1 + mean_squared_errors[matches.features] / cauchy_scale**2) / _PIXEL_STD

    projection_jacobian = np.concatenate([np.broadcast_to(np.eye(2), (len(points), 2, 2)), -projected[..., None]], -1)
    projection_jacobian *= (focal_length * inverse_depth * weights)[:, None, None]
    host_translation = projection_jacobian @ rotation
    host_blocks = np.concatenate([host_translation, np.cross(host_points[:, None], host_translation)], -1)
    target_blocks = -np.concatenate([projection_jacobian, np.cross(points[:, None], projection_jacobian)], -1)
    pose_jacobian = _make_pair_jacobian(host_blocks, target_blocks, matches.hosts, matches.targets, len(poses))
    depth_derivatives = np.einsum("mij,mj->mi", projection_jacobian, rotated_points).ravel()
    row_starts = np.arange(len(depth_derivatives) + 1)
    depth_jacobian = sparse.csr_matrix(
        (depth_derivatives, matches.features.repeat(2), row_starts), (len(depth_derivatives), len(log_depths))
    )
    return (errors * weights[:, None]).ravel(), pose_jacobian, depth_jacobian


def _linearise_motion_prior(
    poses: np.ndarray, predicted_steps: np.ndarray, intervals: np.ndarray
) -> tuple[np.ndarray, sparse.bsr_matrix]:
    """Return the whitened errors of consecutive relative poses, and their Jacobian for small rotations."""
    steps = np.linalg.inv(poses[:-1]) @ poses[1:]
    rotation = steps[:, :3, :3]
    translation = steps[:, :3, 3]
    rotation_errors = Rotation.from_matrix(rotation @ predicted_steps[:, :3, :3].swapaxes(1, 2)).as_rotvec()
    errors = np.concatenate([translation - predicted_steps[:, :3, 3], rotation_errors], -1)
    previous_blocks = -np.tile(np.eye(6), (len(steps), 1, 1))
    previous_blocks[:, :3, 3:] = np.cross(np.eye(3), translation[:, None])
    current_blocks = np.zeros((len(steps), 6, 6))
    current_blocks[:, :3, :3] = rotation
    current_blocks[:, 3:, 3:] = rotation
    weights = 1 / np.outer(intervals, np.repeat([_VELOCITY_STD_M_PER_S, _ANGULAR_VELOCITY_STD_RAD_PER_S], 3))
    indices = np.arange(len(steps))
    jacobian = _make_pair_jacobian(
        previous_blocks * weights[..., None], current_blocks * weights[..., None], indices, indices + 1, len(poses)
    )
    return (errors * weights).ravel(), jacobian


def _make_pair_jacobian(
    first_blocks: np.ndarray, second_blocks: np.ndarray, first: np.ndarray, second: np.ndarray, pose_count: int
) -> sparse.bsr_matrix:
    """Assemble [m, rows, 6] blocks of residuals that each depend on the two poses `first` and `second`."""
    residual_count, row_count, _ = first_blocks.shape
    blocks = np.stack([first_blocks, second_blocks], 1).reshape(-1, row_count, 6)
    structure = (blocks, np.stack([first, second], 1).ravel(), 2 * np.arange(residual_count + 1))
    return sparse.bsr_matrix(structure, (row_count * residual_count, 6 * pose_count))


def _apply_pose_step(poses: np.ndarray, step: Float64[np.ndarray, "t 6"]) -> np.ndarray:
    increments = np.tile(np.eye(4), (len(poses), 1, 1))
    increments[:, :3, :3] = Rotation.from_rotvec(step[:, 3:]).as_matrix()
    increments[:, :3, 3] = step[:, :3]
    return poses @ increments
