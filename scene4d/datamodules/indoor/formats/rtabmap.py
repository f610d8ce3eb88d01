"""The images, calibrations and poses that `rtabmap-export` or RTAB-Map's database viewer writes.

The directories are `rgb/` with `depth/`, or `left/` with `right/`, and `calib/`; `rtabmap-export` puts the database's
name before each. The files are named by their stamps or their node ids.
"""

import re
from functools import cache
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveInt

from scene4d.datamodules.indoor.formats import directories
from scene4d.datamodules.indoor.formats.calibration import FileSchema, PoseMatrix, parse_camera_matrix, read_opencv_yaml
from scene4d.datamodules.indoor.formats.directories import (
    FrameFiles,
    FrameNumber,
    find_child,
    find_children,
    list_numbered_files,
)
from scene4d.datamodules.indoor.formats.pose_tables import parse_pose_vectors, read_pose_table
from scene4d.datamodules.indoor.manifest import Calibration, Manifest, ReaderOptions, RightCamera
from scene4d.io.pose_convention import PoseConvention
from scene4d.io.text_tables import read_rows
from scene4d.io.trajectory import find_nearest_times
from scene4d.utils.errors import UserError
from scene4d.utils.validation import validate_data

_CAMERA_STEM = r"[0-9][0-9._]*(left)?"
_STAMP_TOLERANCE = 0.001  # seconds; names and poses have the same stamps


class _Matrix(FileSchema):
    data: Annotated[list[float], Field(min_length=9, max_length=12)]


class _CameraFile(FileSchema):
    image_width: PositiveInt | None = None
    image_height: PositiveInt | None = None
    camera_matrix: _Matrix
    projection_matrix: _Matrix | None = None  # of the images, which are stored rectified
    local_transform: PoseMatrix | None = None  # base_from_camera

    def make_calibration(self, path: Path) -> Calibration:
        size = (self.image_width, self.image_height) if self.image_width and self.image_height else None
        return Calibration(parse_camera_matrix((self.projection_matrix or self.camera_matrix).data, path), size)


def matches_path(path: Path) -> bool:
    return bool(_list_prefixes(path))


def read_manifest(path: Path, options: ReaderOptions) -> Manifest:
    prefix, *other_prefixes = _list_prefixes(path)
    if other_prefixes:
        raise UserError(f"{path} holds several RTAB-Map exports ({prefix}*, {other_prefixes[0]}*). Separate them.")

    def list_files(name: str, suffixes: tuple[str, ...], stem_pattern: str = ".*") -> dict[FrameNumber, Path]:
        return list_numbered_files(find_child(path, prefix + name), suffixes, stem_pattern)

    colour_paths = list_files("rgb", directories.COLOUR_SUFFIXES) or list_files("left", directories.COLOUR_SUFFIXES)
    camera_paths = list_files("calib", (".yaml",), r"[0-9.]+(_left)?")
    if shared_path := _find_shared_camera_file(path, prefix):
        camera_paths = dict.fromkeys(colour_paths, shared_path)
    if missing_paths := [colour_path for number, colour_path in colour_paths.items() if number not in camera_paths]:
        raise UserError(f"{path / f'{prefix}calib'} has no calibration of one camera for {missing_paths[0].name}.")
    manifest = Manifest("RTAB-Map", [], depth_scale_source="file", world_up=(0, 0, 1))
    if not colour_paths:
        return manifest
    read_camera_file = cache(_read_camera_file)
    cameras = [read_camera_file(camera_paths[number]) for number in colour_paths]
    calibrations = [
        camera.make_calibration(camera_paths[number]) for number, camera in zip(colour_paths, cameras, strict=True)
    ]
    manifest.calibration = sorted(calibrations, key=lambda each: each.intrinsics)[len(calibrations) // 2]
    right_paths = list_files("right", directories.COLOUR_SUFFIXES)
    if right_paths:
        manifest.right_camera = _read_right_camera(camera_paths[next(iter(colour_paths))])

    is_stamped = all(isinstance(number[0], float) for number in colour_paths)
    times = [float(number[0] if is_stamped else index) for index, number in enumerate(colour_paths)]
    stored_poses = _read_camera_poses(path, prefix, list(colour_paths), cameras, is_stamped)
    poses = directories.convert_frame_poses(stored_poses, options.pose_convention, times)
    depth_paths = list_files("depth", directories.DEPTH_SUFFIXES)
    confidence_paths = list_files("confidence", (".png",))
    frames = [
        FrameFiles(
            times[index],
            colour_path,
            depth_paths.get(number),
            poses[index],
            confidence_paths.get(number),
            right_paths.get(number),
            None if right_paths else calibrations[index],
        )
        for index, (number, colour_path) in enumerate(colour_paths.items())
    ]
    return directories.add_records(manifest, frames, options)


def _list_prefixes(directory: Path) -> list[str]:
    prefixes = [re.sub("(rgb|left)$", "", child.name.lower()) for child in find_children(directory, "(.*_)?(rgb|left)")]
    return [
        prefix
        for prefix in prefixes
        if directories.has_numbered_files(find_child(directory, f"{prefix}calib"), (".yaml",), _CAMERA_STEM)
        or _find_shared_camera_file(directory, prefix)
    ]


def _find_shared_camera_file(directory: Path, prefix: str) -> Path | None:
    """Return the one calibration of all images, as earlier versions write it. `local_transform` marks it as theirs."""
    parent = find_child(directory, f"{prefix}calib") or directory
    paths = find_children(parent, r".*(?<!_right)(?<!_pose)\.yaml")
    is_shared = len(paths) == 1 and not re.fullmatch(_CAMERA_STEM, paths[0].stem)
    return paths[0] if is_shared and b"local_transform" in paths[0].read_bytes() else None


def _find_pose_file(directory: Path, prefix: str, name: str) -> Path | None:
    """The database viewer puts no prefix before its directories, while the user names the pose file."""
    paths = find_children(directory, rf"(.*_)?(?<!camera_)(?<!scan_)(?<!gps_)(?<!gt_)(?<!landmark_){name}\.txt")
    return find_child(directory, f"{prefix}{name}.txt") or (paths[0] if len(paths) == 1 else None)


def _read_camera_file(path: Path) -> _CameraFile:
    return validate_data(_CameraFile, read_opencv_yaml(path), path)


def _read_right_camera(left_path: Path) -> RightCamera:
    path = left_path.with_name(left_path.name.replace("_left", "_right"))
    camera = _read_camera_file(path)
    projection = camera.projection_matrix.data if camera.projection_matrix else []
    if len(projection) != 12 or not projection[0]:
        raise UserError(f"{path} has no 3x4 projection_matrix, which states the baseline.")
    return RightCamera.from_baseline(camera.make_calibration(path), -projection[3] / projection[0])


def _read_camera_poses(
    directory: Path, prefix: str, numbers: list[FrameNumber], cameras: list[_CameraFile], is_stamped: bool
) -> list[np.ndarray | None]:
    """Read the poses of the camera's optical frame, or else those of the robot's base."""
    if path := _find_pose_file(directory, prefix, "camera_poses"):
        return _read_poses(path, numbers, is_stamped)
    if not (path := _find_pose_file(directory, prefix, "poses")):
        return [None] * len(numbers)
    default_mount = PoseConvention(axes="ros").convert_poses(np.eye(4))[0]
    mounts = [
        camera.local_transform.to_pose(f"A local_transform in {directory}") if camera.local_transform else default_mount
        for camera in cameras
    ]
    poses = _read_poses(path, numbers, is_stamped)
    return [None if pose is None else pose @ mount for pose, mount in zip(poses, mounts, strict=True)]


def _read_poses(path: Path, numbers: list[FrameNumber], is_stamped: bool) -> list[np.ndarray | None]:
    """Read RTAB-Map's format 11 (`stamp x y z qx qy qz qw id`), 10 (without the id) or 0 (3x4 matrices)."""
    rows = read_rows(path)
    column_counts = {len(row) for row in rows}
    if column_counts != {9} and not (column_counts == {8} and is_stamped):
        return read_pose_table(path, numbers, None)[0]
    table = np.array([row for row in rows if len(row) == 8 or row[8] > 0]).reshape(-1, len(rows[0]))  # not landmarks
    labels = table[:, 0 if is_stamped else 8]
    order = np.argsort(labels, kind="stable")
    poses = parse_pose_vectors(table[order, 1:8], path)
    indices = find_nearest_times(labels[order], np.array([number[0] for number in numbers], float), _STAMP_TOLERANCE)
    return [poses[index] if index >= 0 else None for index in indices]
