"""A scan of ARKitScenes, from its raw or its 3DOD release. The files are named `<video id>_<seconds>`."""

from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from scene4d.datamodules.indoor.formats import directories
from scene4d.datamodules.indoor.formats.calibration import read_numbers
from scene4d.datamodules.indoor.formats.directories import FrameFiles, find_child, find_children, list_numbered_files
from scene4d.datamodules.indoor.manifest import Calibration, Manifest, ReaderOptions
from scene4d.io.text_tables import read_rows
from scene4d.io.trajectory import find_nearest_times
from scene4d.utils.errors import UserError

_COLOUR_NAMES = ("vga_wide", "lowres_wide")  # one camera, at 640x480 and at the depth's 256x192
_NAME_TOLERANCE = 0.004  # seconds; the times in the names of one frame's files are rounded differently
_POSE_TOLERANCE = 0.12  # seconds; the trajectory has 10 poses per second


def matches_path(path: Path) -> bool:
    return find_child(_find_frame_directory(path), *_COLOUR_NAMES) is not None


def read_manifest(path: Path, options: ReaderOptions) -> Manifest:
    root = _find_frame_directory(path)
    colour_directory = find_child(root, *_COLOUR_NAMES) or root
    times, colour_paths = _list_timed_files(colour_directory, directories.COLOUR_SUFFIXES)
    depth_paths = _match_files(find_child(root, "lowres_depth"), ".png", times)
    confidence_paths = _match_files(find_child(root, "confidence"), ".png", times)
    calibration_paths = _match_files(find_child(root, f"{colour_directory.name.lower()}_intrinsics"), ".pincam", times)
    calibrations = [_read_calibration(file) if file else None for file in calibration_paths]
    stated_calibrations = sorted(filter(None, calibrations), key=lambda calibration: calibration.intrinsics)
    median_calibration = stated_calibrations[len(stated_calibrations) // 2] if stated_calibrations else None
    manifest = Manifest("ARKitScenes", [], median_calibration, depth_scale_source="file", world_up=(0, 0, 1))

    poses: list[np.ndarray | None] = [None] * len(times)
    if trajectory_path := find_child(root, "lowres_wide.traj"):
        pose_times, trajectory = _read_trajectory(trajectory_path)
        poses = directories.convert_timed_poses(pose_times, trajectory, options.pose_convention, times, _POSE_TOLERANCE)
        # The trajectory starts later than the images. The nearest pose would be too far off for those.
        end_times = pose_times[[pose_times.argmin(), pose_times.argmax()]] + options.pose_convention.time_offset
        is_tracked = (times > end_times[0] - _NAME_TOLERANCE) & (times < end_times[1] + _NAME_TOLERANCE)
        poses = [pose if has_pose else None for pose, has_pose in zip(poses, is_tracked, strict=True)]
    frames = [
        FrameFiles(
            time,
            colour_paths[index],
            depth_paths[index],
            poses[index],
            confidence_paths[index],
            calibration=calibrations[index],
        )
        for index, time in enumerate(times)
    ]
    return directories.add_records(manifest, frames, options)


def _find_frame_directory(path: Path) -> Path:
    return next(iter(find_children(path, r"[0-9]+_frames")), path)


def _list_timed_files(directory: Path | None, suffixes: tuple[str, ...]) -> tuple[np.ndarray, list[Path]]:
    files = sorted((number[-1], path) for number, path in list_numbered_files(directory, suffixes).items())
    return np.array([time for time, _ in files], float), [path for _, path in files]


def _match_files(directory: Path | None, suffix: str, times: np.ndarray) -> list[Path | None]:
    file_times, paths = _list_timed_files(directory, (suffix,))
    return [paths[index] if index >= 0 else None for index in find_nearest_times(file_times, times, _NAME_TOLERANCE)]


def _read_calibration(path: Path) -> Calibration:
    numbers = read_numbers(path)
    if len(numbers) != 6 or not np.isfinite(numbers).all():
        raise UserError(f"{path} must hold width, height, fx, fy, cx and cy, got {numbers[:8]}.")
    return Calibration(tuple(numbers[2:]), (round(numbers[0]), round(numbers[1])))


def _read_trajectory(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the times and `world_from_camera`. A row is a time, and the inverse's rotation vector and offset."""
    rows = read_rows(path)
    if not rows or any(len(row) != 7 for row in rows) or not (np.abs(rows) < 1e12).all():
        raise UserError(f"{path} must have rows of 7 finite numbers: a time, a rotation vector and a translation.")
    table = np.array(rows)
    camera_from_world = np.tile(np.eye(4), (len(table), 1, 1))
    camera_from_world[:, :3, :3] = Rotation.from_rotvec(table[:, 1:4]).as_matrix()
    camera_from_world[:, :3, 3] = table[:, 4:]
    return table[:, 0], np.linalg.inv(camera_from_world)
