"""Removes the drift of a new recording's poses, by localising some of its frames in a saved map."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float64

Poses = Mapping[int, Float64[np.ndarray, "4 4"]]  # by frame index


def correct_drift(
    poses: Poses, fix_indices: np.ndarray, map_from_fixes: Poses, odometry_from_fixes: Poses, scale: float = 1.0
) -> dict[int, np.ndarray]:
    """Return `map_from_camera` for drifting `odometry_from_camera` poses.

    A fix is a frame whose pose in the map is known. A frame's pose is propagated by odometry from the fix before it
    and from the fix after it, and the two are blended by their distance in frames.

    Args:
        poses: The `odometry_from_camera` to correct.
        fix_indices: [F] ascending frame indices, with F >= 1.
        map_from_fixes: The pose of each fix in the map.
        odometry_from_fixes: Its drifting pose.
        scale: Units of the map per unit of the odometry.
    """
    indices = np.fromiter(poses, np.int64, len(poses))
    positions = np.searchsorted(fix_indices, indices, side="right")
    neighbours = fix_indices[np.clip([positions - 1, positions], 0, len(fix_indices) - 1)]  # [2, N]
    used_indices, inverse = np.unique(neighbours, return_inverse=True)
    map_from_used = np.array([map_from_fixes[index] for index in used_indices.tolist()])
    odometry_from_used = np.array([odometry_from_fixes[index] for index in used_indices.tolist()])
    odometry_from_cameras = np.array(list(poses.values()))
    odometry_from_cameras[:, :3, 3] *= scale
    odometry_from_used[:, :3, 3] *= scale
    map_from_odometry = (map_from_used @ np.linalg.inv(odometry_from_used))[inverse.reshape(neighbours.shape)]
    before, after = map_from_odometry @ odometry_from_cameras
    alpha = (indices - neighbours[0]) / np.maximum(neighbours[1] - neighbours[0], 1)
    blended = before + alpha.clip(0, 1)[:, None, None] * (after - before)
    left, _, right = np.linalg.svd(blended[:, :3, :3])  # the chordal mean: the nearest rotation to the blend
    blended[:, :3, :3] = left @ right
    return dict(zip(poses, blended, strict=True))
