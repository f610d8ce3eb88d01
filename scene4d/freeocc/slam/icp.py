"""Point-to-plane ICP between surfel maps, with projective data association."""

import numpy as np

from scene4d.freeocc.jit_options import kernel, transform_point
from scene4d.freeocc.slam.reprojection import CAUCHY_SCALE
from scene4d.freeocc.surfels import SurfelMap, compute_inverse_depth_std

# Surfels and intrinsics onto which no sample projects: the kernel argument for a frame without depth.
EMPTY_SURFELS = np.zeros((0, 0, 4), np.float32), np.ones(4)
_SAMPLE_WEIGHT = 0.5  # below 1, because the errors of neighbouring depth pixels are correlated
_MIN_NORMAL_COSINE = 0.7


def compute_overlap_ratio(source: SurfelMap, target: SurfelMap, target_from_source: np.ndarray) -> float:
    """Return the fraction of the samples of `source` that lie on the surface of `target`."""
    return float(count_icp_samples(source, target, target_from_source)[1] / len(source.samples))


def count_icp_samples(source: SurfelMap | None, target: SurfelMap | None, target_from_source: np.ndarray) -> np.ndarray:
    """Return how many samples of `source` project onto `target`, agree with it, and lie in front of it."""
    if source is None or target is None:
        return np.zeros(3)
    return linearise_icp(target.surfels, target.intrinsics, source.samples, target_from_source, 1.0)[1]


@kernel
def linearise_icp(
    surfels: np.ndarray,
    intrinsics: np.ndarray,
    samples: np.ndarray,
    target_from_source: np.ndarray,
    robust_scale: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Build the Cauchy-weighted normal equations of one point-to-plane ICP step.

    Args:
        surfels: [H, W, 4] `SurfelMap.surfels` of the target.
        intrinsics: (fx, fy, cx, cy) of `surfels`.
        samples: [N, 6] `SurfelMap.samples` of the source.
        target_from_source: [4, 4] current estimate.
        robust_scale: Multiplies the outlier threshold and the width of the Cauchy kernel.

    Returns:
        normal_equations: [6, 7] as [H | g], for a twist applied to the left of `target_from_source`.
        counts: [3] samples that project onto a valid surfel, that agree with it, and that lie in front of it.
    """
    fx, fy, cx, cy = intrinsics
    weighted_rows = np.empty((7, len(samples)))  # Jacobian and residual, each times the square root of the weight
    row_count = 0
    counts = np.zeros(3)
    for index in range(len(samples)):
        x, y, z = transform_point(
            target_from_source, float(samples[index, 0]), float(samples[index, 1]), float(samples[index, 2]), 1.0
        )
        if z < 0.05:
            continue
        u = int(fx * x / z + cx + 0.5)
        v = int(fy * y / z + cy + 0.5)
        if not (0 <= u < surfels.shape[1] and 0 <= v < surfels.shape[0]) or surfels[v, u, 0] == 0:
            continue
        depth = surfels[v, u, 0]
        nx = surfels[v, u, 1]
        ny = surfels[v, u, 2]
        nz = surfels[v, u, 3]
        residual = nx * ((u - cx) / fx * depth - x) + ny * ((v - cy) / fy * depth - y) + nz * (depth - z)
        max_depth = float(max(depth, samples[index, 2]))
        depth_std = compute_inverse_depth_std(1 / max_depth) * max_depth * max_depth  # dz = z^2 d(1 / z)
        counts[0] += 1
        counts[1] += abs(residual) < 3 * depth_std
        counts[2] += residual > 6 * depth_std and depth > z
        source_nx, source_ny, source_nz = transform_point(
            target_from_source, float(samples[index, 3]), float(samples[index, 4]), float(samples[index, 5]), 0.0
        )
        if (
            abs(residual) > 6 * depth_std * robust_scale
            or source_nx * nx + source_ny * ny + source_nz * nz < _MIN_NORMAL_COSINE
        ):
            continue
        variance = depth_std * depth_std + residual * residual / (CAUCHY_SCALE * robust_scale * robust_scale)
        sqrt_weight = np.sqrt(_SAMPLE_WEIGHT / variance)
        # The Jacobian is [n, p x n].
        jx = nx * sqrt_weight
        jy = ny * sqrt_weight
        jz = nz * sqrt_weight
        weighted_rows[0, row_count] = jx
        weighted_rows[1, row_count] = jy
        weighted_rows[2, row_count] = jz
        weighted_rows[6, row_count] = residual * sqrt_weight
        weighted_rows[3, row_count] = y * jz - z * jy
        weighted_rows[4, row_count] = z * jx - x * jz
        weighted_rows[5, row_count] = x * jy - y * jx
        row_count += 1
    normal_equations = np.empty((6, 7))
    for i in range(6):
        for j in range(7):
            total = 0.0
            for index in range(row_count):
                total += weighted_rows[i, index] * weighted_rows[j, index]
            normal_equations[i, j] = total
    return normal_equations, counts
