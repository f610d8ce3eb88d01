"""One text file that holds the poses of a directory of images, in any of the usual arrangements."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from scene4d.datamodules.indoor.formats.directories import FrameNumber
from scene4d.io.pose_convention import PoseConvention
from scene4d.io.text_tables import read_table
from scene4d.io.trajectory import (
    are_unit_quaternions,
    make_poses_from_vectors,
    parse_pose_matrix,
    read_trajectory,
    sample_poses,
)
from scene4d.io.trajectory_header import parse_quaternion_order
from scene4d.utils.errors import UserError

_STAMP_TOLERANCE = 0.08  # seconds between an image that is named by its stamp and a pose


def read_pose_table(
    path: Path, frame_numbers: Sequence[FrameNumber], quaternion_order: str | None
) -> tuple[list[np.ndarray | None], bool]:
    """Return the stored pose of each frame, and whether the file has columns of quaternions.

    A row is a 4x4 or 3x4 matrix, one row of such a matrix, `x y z qx qy qz qw`, or that after a time or an index.
    """
    header_lines, rows = read_table(path)
    column_counts = sorted({len(row) for row in rows})
    if len(column_counts) != 1 or column_counts[0] not in (4, 7, 8, 12, 16):
        raise UserError(f"{path} has rows of {column_counts or 'no'} numbers, but all must have 4, 7, 8, 12 or 16.")
    table = np.array(rows)
    if column_counts == [8]:
        return _read_labelled_poses(path, len(rows), frame_numbers, quaternion_order), True
    if column_counts == [7]:
        order = quaternion_order or parse_quaternion_order(header_lines, path)
        table[:, 3:] = table[:, [3 + order.index(axis) for axis in "xyzw"]]
        return assign_poses(parse_pose_vectors(table, path), frame_numbers, path), True
    if column_counts == [4]:
        row_count = 4 if (table[3::4] == [0, 0, 0, 1]).all(1).any() else 3
        if len(table) % row_count:
            raise UserError(f"{path} has {len(table)} rows of 4 numbers, which are not whole 4x4 or 3x4 matrices.")
        table = table.reshape(-1, 4 * row_count)
    poses = [parse_pose_matrix(row, f"Pose {number} of {path}") for number, row in enumerate(table.tolist(), 1)]
    return assign_poses(poses, frame_numbers, path), False


def parse_pose_vectors(vectors: np.ndarray, source: object) -> list[np.ndarray | None]:
    """Convert rows of (x, y, z, qx, qy, qz, qw). A row that is not finite, as for an untracked frame, gives None."""
    is_finite = np.isfinite(vectors).all(1)
    if not are_unit_quaternions(vectors[is_finite, 3:]):
        raise UserError(f"{source}: the columns qx qy qz qw are not unit quaternions.")
    poses = iter(make_poses_from_vectors(vectors[is_finite]))
    return [next(poses) if has_pose else None for has_pose in is_finite]


def assign_poses(
    poses: Sequence[np.ndarray | None], frame_numbers: Sequence[FrameNumber], source: object
) -> list[np.ndarray | None]:
    """Return a list's poses in order or, if images that are numbered from 0 were removed, by number."""
    if len(poses) == len(frame_numbers):
        return list(poses)
    numbers = [number[-1] for number in frame_numbers]
    if numbers[:1] == [0] and all(isinstance(number, int) and number < len(poses) for number in numbers):
        return [poses[int(number)] for number in numbers]
    raise UserError(f"{source} holds {len(poses)} poses, but there are {len(frame_numbers)} colour images.")


def _read_labelled_poses(
    path: Path, row_count: int, frame_numbers: Sequence[FrameNumber], quaternion_order: str | None
) -> list[np.ndarray | None]:
    """Match the first column with the numbers in the images' names, or else take the rows in order."""
    labels, poses = read_trajectory(path, PoseConvention(quaternion_order=quaternion_order))
    numbers = np.array([number[-1] for number in frame_numbers], float)
    is_stamped = any(isinstance(number[-1], float) for number in frame_numbers)
    if not is_stamped and len(poses) == row_count == len(numbers):
        return list(poses)
    matched_poses = sample_poses(labels, poses, numbers, _STAMP_TOLERANCE if is_stamped else 0)
    if (is_stamped or (labels == labels.round()).all()) and any(pose is not None for pose in matched_poses):
        return matched_poses
    return assign_poses(list(poses), frame_numbers, path)
