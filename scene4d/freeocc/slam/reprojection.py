"""Reprojection errors of matches, and their normal equations. `patch_matching` defines points and matches."""

import numpy as np

from scene4d.freeocc.jit_options import kernel, kernel_with_gil, transform_point

# Thresholds on the squared Mahalanobis reprojection error.
CAUCHY_SCALE = 4.0  # the Cauchy kernel halves a match's weight here
INLIER_THRESHOLD = 9.0
_OUTLIER_THRESHOLD = 40.0  # triangulation deletes matches above this


@kernel
def _project_point(
    intrinsics: np.ndarray, target_from_source: np.ndarray, x: float, y: float, z: float, inverse_depth: float
) -> tuple:
    """Return the pixel (u, v), its derivative by `inverse_depth`, the normalised coordinates, and 1 / z."""
    qx, qy, qz = transform_point(target_from_source, x, y, z, inverse_depth)
    inverse_z = 1 / max(qz, 1e-2)
    fx = intrinsics[0]
    fy = intrinsics[1]
    x = qx * inverse_z
    y = qy * inverse_z
    slope_u = fx * inverse_z * (target_from_source[0, 3] - x * target_from_source[2, 3])
    slope_v = fy * inverse_z * (target_from_source[1, 3] - y * target_from_source[2, 3])
    return fx * x + intrinsics[2], fy * y + intrinsics[3], slope_u, slope_v, x, y, inverse_z


@kernel_with_gil
def triangulate_matches(
    intrinsics: np.ndarray,
    target_from_source: np.ndarray,
    points: np.ndarray,
    inverse_depth_std: np.ndarray,
    matches: np.ndarray,
) -> None:
    """Update [N, 4] `points` and [N] `inverse_depth_std` in place by an iterated Kalman filter on the inverse depth.

    Those of the [N, 5] `matches` that no inverse depth explains get zero information.
    """
    for index in range(len(points)):
        wuu = matches[index, 2]
        wuv = matches[index, 3]
        wvv = matches[index, 4]
        if wuu + wvv == 0:
            continue
        inverse_depth = points[index, 3]
        prior_information = inverse_depth_std[index] ** -2
        for _ in range(3):
            u, v, slope_u, slope_v, _, _, _ = _project_point(
                intrinsics, target_from_source, points[index, 0], points[index, 1], 1.0, inverse_depth
            )
            du = matches[index, 0] - u
            dv = matches[index, 1] - v
            weighted_u = wuu * slope_u + wuv * slope_v
            weighted_v = wuv * slope_u + wvv * slope_v
            information = weighted_u * slope_u + weighted_v * slope_v
            error = wuu * du * du + 2 * wuv * du * dv + wvv * dv * dv
            error += prior_information * (inverse_depth - points[index, 3]) ** 2
            gradient = weighted_u * du + weighted_v * dv + prior_information * (points[index, 3] - inverse_depth)
            inverse_depth = max(inverse_depth + gradient / (information + prior_information), 0.0)
        if error > _OUTLIER_THRESHOLD:
            matches[index, 2] = matches[index, 3] = matches[index, 4] = 0
        elif error < INLIER_THRESHOLD:
            points[index, 3] = inverse_depth
            inverse_depth_std[index] = (prior_information + information / 4) ** -0.5  # 1/4: the poses are uncertain too


@kernel
def marginalise_inverse_depths(
    intrinsics: np.ndarray,
    target_from_source: np.ndarray,
    points: np.ndarray,
    inverse_depth_std: np.ndarray,
    matches: np.ndarray,
) -> None:
    """Reduce the information W of [N, 5] `matches` in place, to account for the uncertain depth of [N, 4] `points`.

    With s = d(pixel) / d(inverse depth), the Schur complement is W - W s s^T W / (1 / std^2 + s^T W s).
    """
    for index in range(len(points)):
        _, _, slope_u, slope_v, _, _, _ = _project_point(
            intrinsics, target_from_source, points[index, 0], points[index, 1], 1.0, points[index, 3]
        )
        weighted_u = matches[index, 2] * slope_u + matches[index, 3] * slope_v
        weighted_v = matches[index, 3] * slope_u + matches[index, 4] * slope_v
        variance = 1 / (inverse_depth_std[index] ** -2 + weighted_u * slope_u + weighted_v * slope_v)
        matches[index, 2] -= variance * weighted_u * weighted_u
        matches[index, 3] -= variance * weighted_u * weighted_v
        matches[index, 4] -= variance * weighted_v * weighted_v


@kernel
def linearise_reprojection(
    intrinsics: np.ndarray,
    targets_from_source: np.ndarray,
    points: np.ndarray,
    matches: np.ndarray,
    cauchy_scale: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Build the Cauchy-weighted Gauss-Newton normal equations H step = g of one keyframe's matches.

    Args:
        intrinsics: (fx, fy, cx, cy) in pixels.
        targets_from_source: [E, 4, 4] relative pose of each edge. The unknowns are twists applied to their left.
        points: [N, 4] homogeneous points in the source camera frame. Their inverse depths are unknowns too.
        matches: [E, N, 5] in the target images.
        cauchy_scale: The squared error at which a match's weight is halved.

    Returns:
        pose_blocks: [E, 6, 7] as [H | g].
        coupling: [N, 6 E] off-diagonal block of H, between inverse depths and twists.
        depth_blocks: [N, 2] as [h, g].
        errors: [E, N] squared Mahalanobis errors; 1e30 where there is no match.
    """
    edge_count = len(targets_from_source)
    point_count = len(points)
    pose_blocks = np.zeros((edge_count, 6, 7))
    coupling = np.zeros((point_count, edge_count * 6))
    depth_blocks = np.zeros((point_count, 2))
    errors = np.full((edge_count, point_count), 1e30)
    row_u = np.zeros(7)  # d(u) / d(twist), then the residual
    row_v = np.zeros(7)
    for edge in range(edge_count):
        target_from_source = targets_from_source[edge]
        for index in range(point_count):
            wuu = float(matches[edge, index, 2])
            wuv = float(matches[edge, index, 3])
            wvv = float(matches[edge, index, 4])
            if wuu + wvv <= 0:
                continue
            inverse_depth = points[index, 3]
            u, v, slope_u, slope_v, x, y, inverse_z = _project_point(
                intrinsics, target_from_source, points[index, 0], points[index, 1], points[index, 2], inverse_depth
            )
            du = matches[edge, index, 0] - u
            dv = matches[edge, index, 1] - v
            errors[edge, index] = max(wuu * du * du + 2 * wuv * du * dv + wvv * dv * dv, 0.0)
            weight = 1 / (1 + errors[edge, index] / cauchy_scale)
            wuu *= weight
            wuv *= weight
            wvv *= weight
            fx = intrinsics[0]
            fy = intrinsics[1]
            target_inverse_depth = inverse_z * inverse_depth
            row_u[0] = fx * target_inverse_depth
            row_u[2] = -fx * target_inverse_depth * x
            row_u[3] = -fx * x * y
            row_u[4] = fx * (1 + x * x)
            row_u[5] = -fx * y
            row_v[1] = fy * target_inverse_depth
            row_v[2] = -fy * target_inverse_depth * y
            row_v[3] = -fy * (1 + y * y)
            row_v[4] = fy * x * y
            row_v[5] = fy * x
            row_u[6] = du
            row_v[6] = dv
            for i in range(6):
                weighted_u = wuu * row_u[i] + wuv * row_v[i]
                weighted_v = wuv * row_u[i] + wvv * row_v[i]
                coupling[index, edge * 6 + i] = weighted_u * slope_u + weighted_v * slope_v
                for j in range(7):
                    pose_blocks[edge, i, j] += weighted_u * row_u[j] + weighted_v * row_v[j]
            weighted_u = wuu * slope_u + wuv * slope_v
            weighted_v = wuv * slope_u + wvv * slope_v
            depth_blocks[index, 0] += weighted_u * slope_u + weighted_v * slope_v
            depth_blocks[index, 1] += weighted_u * du + weighted_v * dv
    return pose_blocks, coupling, depth_blocks, errors
