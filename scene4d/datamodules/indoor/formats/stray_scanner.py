"""The Stray Scanner app for iOS: `rgb.mp4`, `depth/`, `confidence/`, `odometry.csv` and `camera_matrix.csv`."""

from functools import partial
from pathlib import Path

import numpy as np

from scene4d.datamodules.indoor.formats import directories
from scene4d.datamodules.indoor.formats.calibration import read_camera_matrix
from scene4d.datamodules.indoor.formats.directories import find_child, list_numbered_files, require_child
from scene4d.datamodules.indoor.formats.pose_tables import parse_pose_vectors
from scene4d.datamodules.indoor.formats.video import list_video_frames
from scene4d.datamodules.indoor.manifest import Calibration, Manifest, ReaderOptions
from scene4d.io.text_tables import read_rows
from scene4d.utils.errors import UserError

_LAYOUT = "Stray Scanner"
_POSE_COLUMN_COUNT = 9  # timestamp, frame, x, y, z, qx, qy, qz, qw
_INTRINSICS_COLUMN_COUNT = 13  # later versions append fx, fy, cx, cy, and a distortion centre that may be empty


def matches_path(path: Path) -> bool:
    return bool(find_child(path, "odometry.csv") and find_child(path, "rgb.mp4", "camera_matrix.csv"))


def read_manifest(path: Path, options: ReaderOptions) -> Manifest:
    # The app gives the first frame a negative time, so the edit list hides it, although it has depth and a pose.
    video_path = require_child(path, "rgb.mp4", _LAYOUT)
    records = list_video_frames(video_path, applies_edits=False)
    calibration = Calibration(read_camera_matrix(require_child(path, "camera_matrix.csv", _LAYOUT)))
    manifest = Manifest(_LAYOUT, [], calibration, depth_scale_source="file", world_up=(0, 1, 0), is_sequential=True)
    odometry_path = require_child(path, "odometry.csv", _LAYOUT)
    table = _read_odometry(odometry_path)
    if len(table) != len(records):
        manifest.left_out.append(
            f"{video_path} has {len(records)} frames and {odometry_path.name} {len(table)}. The surplus is left out."
        )
    # The app has already converted ARKit's axes to OpenCV's.
    poses = parse_pose_vectors(table[:, 2:_POSE_COLUMN_COUNT], odometry_path)
    poses = directories.convert_frame_poses(poses, options.pose_convention, table[:, 0].tolist())
    depth_paths = list_numbered_files(find_child(path, "depth"), directories.DEPTH_SUFFIXES)
    confidence_paths = list_numbered_files(find_child(path, "confidence"), (".png",))
    manifest.is_colour_only = not depth_paths  # a phone without LiDAR
    for row, pose in zip(table.tolist(), poses, strict=True):
        number = int(row[1])
        if number < len(records):
            record = records[number]
            record.time = row[0]
            record.world_from_camera = pose
            record.calibration = Calibration(tuple(row[_POSE_COLUMN_COUNT:])) if row[_POSE_COLUMN_COUNT:] else None
            if depth_path := depth_paths.get((number,)):
                record.read_depth = partial(directories.read_depth_files, depth_path, confidence_paths.get((number,)))
            manifest.records.append(record)
    return manifest


def _read_odometry(path: Path) -> np.ndarray:
    rows = [row[:_INTRINSICS_COLUMN_COUNT] for row in read_rows(path)]
    column_counts = sorted({len(row) for row in rows})
    if column_counts not in ([_POSE_COLUMN_COUNT], [_INTRINSICS_COLUMN_COUNT]):
        raise UserError(
            f"{path} has rows of {column_counts or 'no'} numbers. Expected timestamp, frame, x, y, z, qx, qy, qz, qw, "
            "and in all rows or in none fx, fy, cx, cy."
        )
    table = np.array(rows)
    if not (np.isfinite(table[:, :2]).all() and table[0, 1] >= 0 and (np.diff(table[:, :2], axis=0) > 0).all()):
        raise UserError(f"{path}: the columns timestamp and frame must ascend.")
    return table
