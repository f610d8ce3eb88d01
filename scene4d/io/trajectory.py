"""Trajectories in the TUM format (`t x y z qx qy qz qw`), pose matrices, and poses at given times."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float, Float64, Int64
from scipy.spatial.transform import Rotation

from scene4d.geometry.se3 import interpolate_pose
from scene4d.io.files import write_text
from scene4d.io.pose_convention import PoseConvention
from scene4d.io.text_tables import read_table
from scene4d.io.trajectory_header import parse_column_order
from scene4d.utils.errors import UserError

_HEADER = "# scene4d trajectory, version 1: t x y z qx qy qz qw (world_from_camera)\n"
_UNIT_TOLERANCE = 0.02  # of a quaternion's norm, and of the entries of R R^T - I
MAX_DUPLICATE_FRACTION = 0.02  # of timestamps; real drivers repeat one now and then


def read_trajectory(
    path: Path, convention: PoseConvention | None = None
) -> tuple[Float64[np.ndarray, " n"], Float64[np.ndarray, "n 4 4"]]:
    """Read a TUM trajectory. A header or a leading comment that names the columns gives their order.

    Args:
        path: The text file.
        convention: How the file stores its poses; by default, as they are returned.

    Returns:
        The times in ascending order, and `world_from_camera` in metres with OpenCV's axes. Rows that are not
        finite are left out.
    """
    header_lines, rows = read_table(path)
    for row in rows:
        if len(row) != 8:
            raise UserError(f"{path} has a row of {len(row)} numbers, but a TUM trajectory has t x y z qx qy qz qw.")
    column_order = parse_column_order(header_lines, convention.quaternion_order if convention else None, path)
    table = np.array(rows).reshape(-1, 8)[:, column_order]
    table = table[np.isfinite(table).all(1)]
    if not are_unit_quaternions(table[:, 4:]):
        raise UserError(f"{path}: the columns qx qy qz qw are not unit quaternions (expected t x y z qx qy qz qw).")
    table = table[np.argsort(table[:, 0], kind="stable")]
    poses = make_poses_from_vectors(table[:, 1:])
    if convention is None:
        return table[:, 0], poses
    return table[:, 0] + convention.time_offset, convention.convert_poses(poses)


def write_trajectory(
    path: Path, times: Sequence[float] | np.ndarray, world_from_camera: Sequence[np.ndarray] | np.ndarray
) -> None:
    """Write [4, 4] poses and their times in the TUM format, atomically."""
    poses = np.asarray(world_from_camera, np.float64).reshape(-1, 4, 4)
    quaternions = Rotation.from_matrix(poses[:, :3, :3]).as_quat(canonical=True) if len(poses) else np.zeros((0, 4))
    lines = [_HEADER]
    for time, vector in zip(times, np.hstack([poses[:, :3, 3], quaternions]).tolist(), strict=True):
        lines.append(f"{time:.6f} " + " ".join(f"{value:.9f}" for value in vector) + "\n")
    write_text(path, "".join(lines))


def validate_pose_times(times: Float[np.ndarray, " n"], poses: Float[np.ndarray, "n 4 4"], source: object) -> None:
    """Refuse ascending `times` that are too coarse to tell different poses apart."""
    is_conflict = (np.diff(times) == 0) & (np.abs(np.diff(poses, axis=0)).max((1, 2), initial=0) > 0.005)
    if is_conflict.sum() > MAX_DUPLICATE_FRACTION * len(times):
        raise UserError(
            f"{source} has {is_conflict.sum()} duplicate timestamps with different poses, the first at "
            f"{times[is_conflict.argmax()]:.6f}. Write the timestamps with more digits."
        )


def are_unit_quaternions(quaternions: Float[np.ndarray, "n 4"]) -> bool:
    return bool((np.abs(np.linalg.norm(quaternions, axis=1) - 1) <= _UNIT_TOLERANCE).all())


def parse_pose_matrix(numbers: Sequence[float], source: object) -> Float64[np.ndarray, "4 4"] | None:
    """Return a row-major 4x4 or 3x4 matrix as a rigid pose; None if it is not finite, as for an untracked frame."""
    if len(numbers) not in (12, 16):
        raise UserError(f"{source} holds {len(numbers)} numbers, but a pose is a 4x4 or 3x4 matrix.")
    if not np.isfinite(numbers).all():
        return None
    pose = np.eye(4)
    pose.flat[: len(numbers)] = numbers
    rotation = pose[:3, :3]
    is_rotation = np.abs(rotation @ rotation.T - np.eye(3)).max() < _UNIT_TOLERANCE and np.linalg.det(rotation) > 0
    if not is_rotation or np.abs(pose[3] - [0, 0, 0, 1]).max() > 1e-3:
        raise UserError(f"{source} is not a rigid pose: expected a rotation, with the translation in the last column.")
    left, _, right = np.linalg.svd(rotation)  # the nearest rotation undoes the rounding of the text
    pose[:3, :3] = left @ right
    return pose


def make_poses_from_vectors(vectors: Float[np.ndarray, "n 7"]) -> Float64[np.ndarray, "n 4 4"]:
    """Convert rows of (x, y, z, qx, qy, qz, qw) to matrices."""
    poses = np.tile(np.eye(4), (len(vectors), 1, 1))
    if len(vectors):
        poses[:, :3, :3] = Rotation.from_quat(vectors[:, 3:]).as_matrix()
        poses[:, :3, 3] = vectors[:, :3]
    return poses


def find_nearest_times(
    times: Float[np.ndarray, " n"], queries: Float[np.ndarray, " m"], tolerance: float
) -> Int64[np.ndarray, " m"]:
    """Return for each query the index of the nearest of the ascending `times`, or -1 if none is within `tolerance`."""
    if not len(times):
        return np.full(len(queries), -1)
    nearest_indices = np.searchsorted((times[1:] + times[:-1]) / 2, queries)
    return np.where(np.abs(times[nearest_indices] - queries) <= tolerance, nearest_indices, -1)


def sample_poses(
    times: Float[np.ndarray, " n"],
    poses: Float[np.ndarray, "n 4 4"],
    queries: Sequence[float] | np.ndarray,
    tolerance: float,
) -> list[np.ndarray | None]:
    """Return the pose at each query time, given poses at the ascending `times`.

    A pose is interpolated if both neighbours lie within `tolerance`, is the nearest if only that does, and is
    otherwise None.
    """
    sampled_poses: list[np.ndarray | None] = []
    for query, nearest_index in zip(queries, find_nearest_times(times, np.asarray(queries), tolerance), strict=True):
        after = int(np.searchsorted(times, query))
        if 0 < after < len(times) and max(query - times[after - 1], times[after] - query) <= tolerance:
            alpha = (query - times[after - 1]) / (times[after] - times[after - 1])
            sampled_poses.append(interpolate_pose(poses[after - 1], poses[after], alpha))
        else:
            sampled_poses.append(poses[nearest_index] if nearest_index >= 0 else None)
    return sampled_poses
