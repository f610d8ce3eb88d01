"""Motion-only optimisation of one frame's pose: KLT matching, then Gauss-Newton on reprojection and ICP errors.

It is one kernel, so that the tracking thread seldom needs the GIL.
"""

import numpy as np

from scene4d.freeocc.jit_options import inline_helper, kernel, transform_point
from scene4d.freeocc.slam.icp import linearise_icp
from scene4d.freeocc.slam.patch_matching import match_patches
from scene4d.freeocc.slam.reprojection import (
    CAUCHY_SCALE,
    INLIER_THRESHOLD,
    linearise_reprojection,
    marginalise_inverse_depths,
)
from scene4d.geometry.se3 import compute_adjoints, invert_pose, make_pose_from_twist

_DAMPING = 100.0  # added to the Hessian's diagonal, so that unobservable directions keep their initial value


@kernel
def optimise_pose(
    camera_from_world: np.ndarray,
    images: tuple,
    intrinsics: np.ndarray,
    hosts: tuple,
    icp_inputs: tuple,
    median_depth: float,
    passes: tuple,
) -> tuple[np.ndarray, int, np.ndarray, int, np.ndarray, np.ndarray, np.ndarray]:
    """Refine a frame's pose, coarse to fine.

    Args:
        camera_from_world: [4, 4] initial estimate.
        images: The frame's grey pyramid.
        intrinsics: (fx, fy, cx, cy) of `images[0]`.
        hosts: Per keyframe (camera_from_world, images, points, inverse_depth_std). The first is the reference.
        icp_inputs: The reference's surfels, their intrinsics, and the frame's surfel samples.
        median_depth: Of the reference. Translations are divided by it, to be comparable with rotations in radians.
        passes: Per pass (hosts to use, points to match, (coarsest, finest) level, robust scale of each iteration).

    Returns:
        Of the last pass: camera_from_world, the number of visible points, the [6, 6] Hessian, the number of inliers,
        the counts of `linearise_icp`, [N, 4] points in the reference's camera frame, and their [N, 5] matches.
    """
    for host_count, max_point_count, levels, robust_scales in passes:
        camera_from_reference = _multiply_poses(camera_from_world, invert_pose(hosts[0][0]))
        points, matches, visible_count = _match_host_points(
            camera_from_world, images, intrinsics, hosts, host_count, max_point_count, levels
        )
        camera_from_reference, hessian, inlier_count, icp_counts = _run_gauss_newton(
            camera_from_reference, intrinsics, points, matches, icp_inputs, median_depth, robust_scales
        )
        camera_from_world = _multiply_poses(camera_from_reference, hosts[0][0])
    return camera_from_world, visible_count, hessian, inlier_count, icp_counts, points, matches[0]


@kernel
def refit_pose(
    camera_from_reference: np.ndarray,
    intrinsics: np.ndarray,
    points: np.ndarray,
    matches: np.ndarray,
    icp_inputs: tuple,
    median_depth: float,
    robust_scales: np.ndarray,
) -> tuple[np.ndarray, int]:
    """Fit the pose to some of the points and matches of `optimise_pose`. Return it with its number of inliers."""
    all_matches = matches.reshape(1, len(matches), 5)
    camera_from_reference, _, inlier_count, _ = _run_gauss_newton(
        camera_from_reference, intrinsics, points, all_matches, icp_inputs, median_depth, robust_scales
    )
    return camera_from_reference, inlier_count


@inline_helper
def _match_host_points(
    camera_from_world: np.ndarray,
    images: tuple,
    intrinsics: np.ndarray,
    hosts: tuple,
    host_count: int,
    max_point_count: int,
    levels: tuple[int, int],
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return [N, 4] points in the reference's camera frame, their [1, N, 5] matches, and the number visible."""
    total_count = point_count = visible_count = 0
    for host in range(host_count):
        total_count += len(hosts[host][3])
    stride = max(int(np.rint(total_count / max_point_count)), 1)
    capacity = total_count // stride + host_count
    points = np.empty((capacity, 4))
    matches = np.empty((capacity, 5), np.float32)
    for host in range(host_count):
        host_from_world, host_images, all_points, all_stds = hosts[host]
        host_points = all_points[::stride].copy()
        host_stds = all_stds[::stride].copy()
        world_from_host = invert_pose(host_from_world)
        camera_from_host = _multiply_poses(camera_from_world, world_from_host)
        reference_from_host = _multiply_poses(hosts[0][0], world_from_host)
        host_matches, host_visible_count = match_patches(
            host_images, images, intrinsics, camera_from_host, host_points, host_stds, levels[0], levels[1]
        )
        marginalise_inverse_depths(intrinsics, camera_from_host, host_points, host_stds, host_matches)
        for index in range(len(host_points)):
            inverse_depth = host_points[index, 3]
            points[point_count, 0], points[point_count, 1], points[point_count, 2] = transform_point(
                reference_from_host, host_points[index, 0], host_points[index, 1], host_points[index, 2], inverse_depth
            )
            points[point_count, 3] = inverse_depth
            for column in range(5):
                matches[point_count, column] = host_matches[index, column]
            point_count += 1
        visible_count += host_visible_count
    return points[:point_count], matches[:point_count].reshape(1, point_count, 5), visible_count


@inline_helper
def _run_gauss_newton(
    camera_from_reference: np.ndarray,
    intrinsics: np.ndarray,
    points: np.ndarray,
    matches: np.ndarray,
    icp_inputs: tuple,
    median_depth: float,
    robust_scales: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, int, np.ndarray]:
    """Take one step per robust scale. Return the pose, and the last step's Hessian, inlier count and ICP counts."""
    hessian = np.empty((6, 6))
    gradient = np.empty(6)
    inlier_count = 0
    icp_counts = np.zeros(3)
    for robust_scale in robust_scales:
        pose_blocks, _, _, errors = linearise_reprojection(
            intrinsics, camera_from_reference.reshape(1, 4, 4), points, matches, CAUCHY_SCALE * robust_scale**2
        )
        inlier_count = 0
        for error in errors[0]:
            inlier_count += error < INLIER_THRESHOLD
        reference_from_camera = invert_pose(camera_from_reference)
        icp_block, icp_counts = linearise_icp(
            icp_inputs[0], icp_inputs[1], icp_inputs[2], reference_from_camera, robust_scale
        )
        # A twist t on camera_from_reference is the twist -adjoint @ t on reference_from_camera.
        adjoint = compute_adjoints(reference_from_camera.reshape(1, 4, 4))[0]
        for i in range(6):
            gradient[i] = pose_blocks[0, i, 6]
            for j in range(6):
                gradient[i] -= icp_block[j, 6] * adjoint[j, i]
                total = pose_blocks[0, i, j]
                for row in range(6):
                    for column in range(6):
                        total += adjoint[row, i] * icp_block[row, column] * adjoint[column, j]
                hessian[i, j] = total * (median_depth if i < 3 else 1.0) * (median_depth if j < 3 else 1.0)
            hessian[i, i] += _DAMPING
            gradient[i] *= median_depth if i < 3 else 1.0
        twist = _solve_gauss_jordan(hessian.copy(), gradient)
        for i in range(3):
            twist[i] *= median_depth
        camera_from_reference = _multiply_poses(make_pose_from_twist(twist), camera_from_reference)
    return camera_from_reference, hessian, inlier_count, icp_counts


@kernel
def _multiply_poses(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return `left @ right` without the overhead of a BLAS call."""
    product = np.zeros((4, 4))
    for i in range(4):
        for j in range(4):
            for k in range(4):
                product[i, j] += left[i, k] * right[k, j]
    return product


@kernel
def _solve_gauss_jordan(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Solve in place, overwriting both arguments. `matrix` is positive definite, so no pivoting is needed."""
    for pivot in range(len(vector)):
        for i in range(len(vector)):
            if i != pivot:
                factor = matrix[i, pivot] / matrix[pivot, pivot]
                vector[i] -= factor * vector[pivot]
                for j in range(len(vector)):
                    matrix[i, j] -= factor * matrix[pivot, j]
    for i in range(len(vector)):
        vector[i] /= matrix[i, i]
    return vector
