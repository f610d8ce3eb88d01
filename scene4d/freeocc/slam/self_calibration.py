"""The colour camera's residual calibration and rolling shutter, as unknowns of the global bundle adjustment.

Each observed ray (x, y) is corrected to that of an ideal camera: a global-shutter pinhole with the nominal intrinsics,
in the frame of the depth image. The correction is linear in the parameters. The depth images and ICP stay as they are,
so the optimised poses remain valid for the frames as the mapper receives them.
"""

from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float64

from scene4d.freeocc.jit_options import kernel, kernel_helper, transform_point
from scene4d.freeocc.slam.icp import linearise_icp
from scene4d.freeocc.slam.keyframes import RelativePose, SlamKeyframe
from scene4d.freeocc.slam.linear_solver import NormalBlocks
from scene4d.freeocc.slam.reprojection import CAUCHY_SCALE, linearise_reprojection
from scene4d.geometry.se3 import compute_adjoints, invert_pose, make_pose_from_twist, make_twist_from_pose

# Standard deviations of the parameters' priors, in their order.
_PRIOR_STD = {
    "focal_scale": 0.02,  # relative
    "aspect_scale": 0.005,  # relative, of x alone
    "offset_x": 0.01,  # radians between colour and depth, or an error of the principal point
    "offset_y": 0.01,
    "radial_distortion": 0.05,  # k1
    "row_delay": 1.0,  # frame intervals per unit of y: the rolling shutter
    "column_delay": 0.3,  # the same along x, for an image that was rotated
    "inverse_depth_offset": 0.02,  # 1/m, added to the measured inverse depths: a stereo rig's disparity offset
}
PARAMETER_COUNT = len(_PRIOR_STD)
DEPTH_OFFSET_INDEX = PARAMETER_COUNT - 1
_DELAY_INDICES = [index for index, name in enumerate(_PRIOR_STD) if name.endswith("_delay")]
_PRIOR_WEIGHT = 100.0  # the errors of the matches are correlated, so their sum overstates their information
_FIXED_INFORMATION = 1e16
_LINEAR_CAUCHY_SCALE = 1e12  # so large that no residual is downweighted
_POSE_DAMPING = 1e4


@dataclass
class SelfCalibration:
    velocities: dict[int, Float64[np.ndarray, "6"]]  # see `estimate_velocities`
    has_stereo_depth: bool = False  # if so, the depth offset is estimated, and ICP, which ignores it, is left out
    parameters: Float64[np.ndarray, " k"] = field(default_factory=lambda: np.zeros(PARAMETER_COUNT))

    def get_velocity(self, keyframe: SlamKeyframe) -> Float64[np.ndarray, "6"]:
        return self.velocities[keyframe.pyramid.index]

    def make_prior_term(self, indices: np.ndarray) -> NormalBlocks:
        information = _PRIOR_WEIGHT / np.array(list(_PRIOR_STD.values())) ** 2
        # Stereo rigs mostly have a global shutter, and on a road the delays would absorb the disparity offset.
        information[_DELAY_INDICES if self.has_stereo_depth else DEPTH_OFFSET_INDEX] = _FIXED_INFORMATION
        return NormalBlocks(indices, np.diag(information), -information * self.parameters)


def estimate_velocities(poses: dict[int, RelativePose], times: dict[int, float]) -> dict[int, Float64[np.ndarray, "6"]]:
    """Return each tracked frame's twist of `next_from_current` per median frame interval, by central differences."""
    cameras_from_world = {index: pose.camera_from_world for index, pose in poses.items()}
    times = dict.fromkeys(poses, np.nan) | times  # a state saved by an earlier version has no times
    intervals = [times[index + 1] - times[index] for index in poses if index + 1 in poses]
    intervals = [interval for interval in intervals if interval > 0]
    median_interval = np.median(intervals) if intervals else 0.0
    velocities = {}
    for index, pose in poses.items():
        first, last = (
            other if other in poses and poses[other].submap_id == pose.submap_id else index
            for other in (index - 1, index + 1)
        )
        duration = times[last] - times[first]
        twist = make_twist_from_pose(cameras_from_world[last] @ invert_pose(cameras_from_world[first]))
        velocities[index] = twist * (median_interval / duration if duration > 0 else 0.0)
    return velocities


def correct_tracked_poses(poses: dict[int, RelativePose], calibration: SelfCalibration) -> dict[int, RelativePose]:
    """Return `poses` without the bias that tracking under the nominal calibration gave the frames between keyframes.

    Their matches are not kept. To first order, a pose moves by H^-1 J^T W dr, where dr is the change of the residuals.
    So the reference's points, projected with the tracked pose, stand for the matches.
    """
    corrected = dict(poses)
    references = {pose.reference_keyframe for pose in poses.values()}
    information = {keyframe: _summarise_information(keyframe) for keyframe in references if keyframe.covisibility_edges}
    for index, pose in poses.items():
        reference = pose.reference_keyframe
        if index == reference.pyramid.index or reference not in information:
            continue
        match_information, icp_hessian = information[reference]
        camera_from_reference = pose.camera_from_reference
        points = reference.points.coordinates
        camera_points = points @ camera_from_reference.T
        pixels = reference.pyramid.project_rays(camera_points / camera_points[:, 2:3].clip(min=1e-2))
        is_visible = ((pixels > 0) & (pixels < reference.pyramid.images[0].shape[::-1])).all(1, keepdims=True)
        matches = np.column_stack([pixels, match_information * is_visible]).astype(np.float32)[None]
        velocities = np.array([calibration.get_velocity(reference), calibration.velocities[index]])
        geometry = (reference.pyramid.intrinsics, camera_from_reference[None])
        points, matches, _, _ = linearise_calibration(*geometry, points, matches, velocities, calibration.parameters)
        block = linearise_reprojection(*geometry, points, matches, _LINEAR_CAUCHY_SCALE)[0][0]
        adjoint = compute_adjoints(invert_pose(camera_from_reference)[None])[0]
        twist = np.linalg.solve(block[:, :6] + adjoint.T @ icp_hessian @ adjoint, block[:, 6])
        corrected[index] = RelativePose(reference, make_pose_from_twist(twist) @ camera_from_reference)
    return corrected


def _summarise_information(keyframe: SlamKeyframe) -> tuple[np.ndarray, np.ndarray]:
    """Return the [N, 3] mean information of the points' matches, and the damped [6, 6] Hessian of ICP."""
    matches = np.array(list(keyframe.covisibility_edges.values()))
    match_information = matches[..., 2:].sum(0) / np.count_nonzero(matches[..., 2], axis=0).clip(min=1)[:, None]
    hessian = _POSE_DAMPING * np.eye(6)
    if (surfel_map := keyframe.pyramid.surfel_map) is not None:
        hessian += linearise_icp(surfel_map.surfels, surfel_map.intrinsics, surfel_map.samples, np.eye(4), 1.0)[0][
            :, :6
        ]
    return match_information * keyframe.points.is_converged[:, None], hessian


@kernel_helper
def _fill_pose_jacobian(x: float, y: float, inverse_depth: float, jacobian: np.ndarray) -> None:
    """Fill [2, 6] d(x, y) / d(twist) of a point in the camera frame."""
    jacobian[0, 0] = jacobian[1, 1] = inverse_depth
    jacobian[0, 1] = jacobian[1, 0] = 0
    jacobian[0, 2] = -inverse_depth * x
    jacobian[1, 2] = -inverse_depth * y
    jacobian[0, 3] = -x * y
    jacobian[1, 3] = -1 - y * y
    jacobian[0, 4] = 1 + x * x
    jacobian[1, 4] = x * y
    jacobian[0, 5] = -y
    jacobian[1, 5] = x


@kernel_helper
def _fill_basis(x: float, y: float, pose_jacobian: np.ndarray, velocity: np.ndarray, basis: np.ndarray) -> None:
    """Fill [2, K] d(corrected x, y) / d(parameters). A pixel that is exposed later has moved by the optical flow."""
    for axis in range(2):
        coordinate = y if axis else x
        flow = 0.0
        for i in range(6):
            flow += pose_jacobian[axis, i] * velocity[i]
        basis[axis, 0] = coordinate
        basis[axis, 1] = 0 if axis else x
        basis[axis, 2] = 1 - axis
        basis[axis, 3] = axis
        basis[axis, 4] = coordinate * (x * x + y * y)
        basis[axis, 5] = -y * flow
        basis[axis, 6] = -x * flow
        basis[axis, DEPTH_OFFSET_INDEX] = 0


@kernel_helper
def _apply_basis(basis: np.ndarray, parameters: np.ndarray) -> tuple[float, float]:
    dx = dy = 0.0
    for k in range(PARAMETER_COUNT):
        dx += basis[0, k] * parameters[k]
        dy += basis[1, k] * parameters[k]
    return dx, dy


@kernel
def linearise_calibration(
    intrinsics: np.ndarray,
    targets_from_host: np.ndarray,
    points: np.ndarray,
    matches: np.ndarray,
    velocities: np.ndarray,
    parameters: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Correct one keyframe's points and matches, and build the parameters' rows of the normal equations.

    Args:
        intrinsics: Nominal (fx, fy, cx, cy) in pixels.
        targets_from_host: [E, 4, 4] relative pose of each edge.
        points: [N, 4] as observed in the host.
        matches: [E, N, 5] as observed in the targets.
        velocities: [1 + E, 6] of the host and the targets.
        parameters: [K] current estimate.

    Returns:
        corrected_points: [N, 4], for `linearise_reprojection`.
        corrected_matches: [E, N, 5], likewise.
        rows: [6 E + K + 1, K]: H between the edges' twists and the parameters, H of the parameters, and their g.
        coupling: [N, K] block of H between the inverse depths and the parameters.
    """
    fx, fy, cx, cy = intrinsics
    twist_count = 6 * len(targets_from_host)
    corrected_points = points.copy()
    corrected_matches = matches.copy()
    rows = np.zeros((twist_count + PARAMETER_COUNT + 1, PARAMETER_COUNT))
    coupling = np.zeros((len(points), PARAMETER_COUNT))
    pose_jacobian = np.empty((2, 6))
    host_basis = np.empty((2, PARAMETER_COUNT))
    jacobian = np.empty((2, PARAMETER_COUNT))
    for index in range(len(points)):
        host_x = points[index, 0]
        host_y = points[index, 1]
        inverse_depth = points[index, 3]
        _fill_pose_jacobian(host_x, host_y, inverse_depth, pose_jacobian)
        _fill_basis(host_x, host_y, pose_jacobian, velocities[0], host_basis)
        dx, dy = _apply_basis(host_basis, parameters)
        host_x = corrected_points[index, 0] = host_x + dx
        host_y = corrected_points[index, 1] = host_y + dy
        for edge in range(len(targets_from_host)):
            if matches[edge, index, 2] + matches[edge, index, 4] <= 0:
                continue
            pose = targets_from_host[edge]
            qx, qy, qz = transform_point(pose, host_x, host_y, 1.0, inverse_depth)
            inverse_z = 1 / max(qz, 1e-2)
            x = qx * inverse_z
            y = qy * inverse_z
            observed_x = (matches[edge, index, 0] - cx) / fx
            observed_y = (matches[edge, index, 1] - cy) / fy
            _fill_pose_jacobian(x, y, inverse_depth * inverse_z, pose_jacobian)
            _fill_basis(observed_x, observed_y, pose_jacobian, velocities[1 + edge], jacobian)
            dx, dy = _apply_basis(jacobian, parameters)
            corrected_matches[edge, index, 0] += fx * dx
            corrected_matches[edge, index, 1] += fy * dy

            # The residual and its information are in units of the focal length here.
            residual_x = observed_x + dx - x
            residual_y = observed_y + dy - y
            wxx = matches[edge, index, 2] * fx * fx
            wxy = matches[edge, index, 3] * fx * fy
            wyy = matches[edge, index, 4] * fy * fy
            error = wxx * residual_x**2 + 2 * wxy * residual_x * residual_y + wyy * residual_y**2
            weight = 1 / (1 + max(error, 0.0) / CAUCHY_SCALE)
            # At the observed position the basis would correlate with the residual, which shrinks the focal length.
            _fill_basis(x - dx, y - dy, pose_jacobian, velocities[1 + edge], jacobian)
            for axis in range(2):  # d(projection) / d(parameters) through the host's ray, minus that of the match
                coordinate = y if axis else x
                by_host_x = inverse_z * (pose[axis, 0] - coordinate * pose[2, 0])
                by_host_y = inverse_z * (pose[axis, 1] - coordinate * pose[2, 1])
                for k in range(PARAMETER_COUNT):
                    jacobian[axis, k] = by_host_x * host_basis[0, k] + by_host_y * host_basis[1, k] - jacobian[axis, k]
            slope_x = inverse_z * (pose[0, 3] - x * pose[2, 3])
            slope_y = inverse_z * (pose[1, 3] - y * pose[2, 3])
            for k in range(PARAMETER_COUNT):
                weighted_x = weight * (wxx * jacobian[0, k] + wxy * jacobian[1, k])
                weighted_y = weight * (wxy * jacobian[0, k] + wyy * jacobian[1, k])
                for i in range(6):
                    rows[6 * edge + i, k] += weighted_x * pose_jacobian[0, i] + weighted_y * pose_jacobian[1, i]
                for i in range(PARAMETER_COUNT):
                    rows[twist_count + i, k] += weighted_x * jacobian[0, i] + weighted_y * jacobian[1, i]
                rows[-1, k] += weighted_x * residual_x + weighted_y * residual_y
                coupling[index, k] += weighted_x * slope_x + weighted_y * slope_y
    return corrected_points, corrected_matches, rows, coupling
