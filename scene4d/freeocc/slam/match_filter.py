"""Rejection of chance matches by their neighbourhood, for points without sensor depth.

An epipolar search in a textured region finds a match for about a quarter of the points that are occluded or have moved.
Such a match gives the point an arbitrary depth, and a near point dominates the translation. True matches come in
groups with similar depths, as in grid-based motion statistics (Bian et al., 2017).
"""

import numpy as np

from scene4d.freeocc.jit_options import kernel, transform_point
from scene4d.freeocc.slam.patch_matching import PATCH_SIZE

NEIGHBOUR_COUNT = 10
_MIN_SIMILAR_NEIGHBOUR_COUNT = 2
_MIN_SUPPORT_RATIO = 0.35  # of the visible points in a neighbourhood
_RELATIVE_DEPTH_TOLERANCE = 0.15
_MAX_RELATIVE_STD = 0.2  # of the inverse depth, relative to the median; a larger one does not widen the tolerance


@kernel
def find_supported_matches(
    intrinsics: np.ndarray,
    image_shape: tuple[int, int],
    target_from_source: np.ndarray,
    points: np.ndarray,
    inverse_depth_std: np.ndarray,
    median_depth: float,
    neighbours: np.ndarray,
    matches: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Find the matches around which enough visible points have matched at similar depths.

    Args:
        intrinsics: (fx, fy, cx, cy) in pixels.
        image_shape: Height and width of the target image.
        target_from_source: [4, 4] relative pose.
        points: [N, 4] in the source camera frame, already triangulated with `matches`.
        inverse_depth_std: [N] standard deviations.
        median_depth: Of the source keyframe.
        neighbours: [N, K] indices of each point's nearest neighbours in the source image.
        matches: [N, 5] in the target image.

    Returns:
        is_supported: [N] whether the point has a match to keep.
        is_visible: [N] whether it projects into the target image.
    """
    fx, fy, cx, cy = intrinsics
    height, width = image_shape
    is_visible = np.zeros(len(points), np.bool_)
    is_coherent = np.zeros(len(points), np.bool_)
    for index in range(len(points)):
        inverse_depth = points[index, 3]
        if matches[index, 2] + matches[index, 4] <= 0:
            x, y, z = transform_point(target_from_source, points[index, 0], points[index, 1], 1.0, inverse_depth)
            if 0.5 < z < 2:  # as in `match_patches`, which needs a similar scale
                is_inside = PATCH_SIZE < fx * x / z + cx < width - PATCH_SIZE
                is_visible[index] = is_inside and PATCH_SIZE < fy * y / z + cy < height - PATCH_SIZE
            continue
        is_visible[index] = True
        similar_count = 0
        for other in neighbours[index]:
            std = min(max(inverse_depth_std[index], inverse_depth_std[other]), _MAX_RELATIVE_STD / median_depth)
            tolerance = _RELATIVE_DEPTH_TOLERANCE * min(inverse_depth, points[other, 3]) + std
            has_match = matches[other, 2] + matches[other, 4] > 0
            similar_count += has_match and abs(points[other, 3] - inverse_depth) < tolerance
        is_coherent[index] = similar_count >= _MIN_SIMILAR_NEIGHBOUR_COUNT
    is_supported = np.zeros(len(points), np.bool_)
    for index in range(len(points)):
        if matches[index, 2] + matches[index, 4] > 0:
            coherent_count = int(is_coherent[index])
            visible_count = 1
            for other in neighbours[index]:
                coherent_count += is_coherent[other]
                visible_count += is_visible[other]
            is_supported[index] = coherent_count >= _MIN_SUPPORT_RATIO * visible_count
    return is_supported, is_visible
