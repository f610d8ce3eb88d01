"""The ASL layout of the EuRoC MAV dataset: `mav0/` with `cam0/`, `cam1/`, `imu0/` and the ground truth."""

from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, PositiveInt

from scene4d.datamodules.indoor.formats.calibration import FileSchema, PoseMatrix, read_opencv_yaml
from scene4d.datamodules.indoor.formats.directories import (
    FrameFiles,
    add_records,
    convert_timed_poses,
    find_child,
    list_names,
    require_child,
)
from scene4d.datamodules.indoor.formats.pose_tables import parse_pose_vectors
from scene4d.datamodules.indoor.formats.tum import read_image_list
from scene4d.datamodules.indoor.manifest import Calibration, Manifest, ReaderOptions, RightCamera
from scene4d.io.indoor import ImuSamples
from scene4d.io.text_tables import read_rows
from scene4d.io.trajectory import find_nearest_times
from scene4d.utils.errors import UserError
from scene4d.utils.validation import validate_data

_LAYOUT = "EuRoC"
_SECONDS_PER_TICK = 1e-9
_STEREO_TOLERANCE = 0.002  # seconds between the two exposures
_POSE_TOLERANCE = 0.05  # seconds
_FourNumbers = Annotated[list[float], Field(min_length=4, max_length=4)]


class _Sensor(FileSchema):
    body_from_sensor: PoseMatrix = Field(alias="T_BS")


class _CameraSensor(_Sensor):
    resolution: tuple[PositiveInt, PositiveInt]
    camera_model: Literal["pinhole"]
    intrinsics: _FourNumbers
    distortion_model: Literal["radial-tangential", "radtan", "equidistant"]
    distortion_coefficients: _FourNumbers

    @property
    def calibration(self) -> Calibration:
        is_fisheye = self.distortion_model == "equidistant"
        return Calibration((*self.intrinsics, *self.distortion_coefficients), self.resolution, is_fisheye)


def matches_path(path: Path) -> bool:
    return find_child(find_child(find_child(path, "mav0") or path, "cam0"), "data.csv") is not None


def read_manifest(path: Path, options: ReaderOptions) -> Manifest:
    root = find_child(path, "mav0") or path
    left_directory = require_child(root, "cam0", _LAYOUT)
    left, body_from_left = _read_camera(left_directory)
    manifest = Manifest(_LAYOUT, [], left, is_colour_only=True)
    times, left_paths = _read_images(left_directory, manifest)
    right_paths: list[Path | None] = [None] * len(times)
    if right_directory := find_child(root, "cam1"):
        right, body_from_right = _read_camera(right_directory)
        manifest.right_camera = RightCamera(right, np.linalg.inv(body_from_left) @ body_from_right)
        manifest.is_colour_only = False
        right_times, paths = _read_images(right_directory, manifest)
        indices = find_nearest_times(right_times, times, _STEREO_TOLERANCE)
        right_paths = [paths[index] if index >= 0 else None for index in indices]

    if imu_directory := find_child(root, "imu0"):
        table, body_from_imu = _read_measurements(imu_directory, 7, times, manifest)
        if len(table):
            camera_from_imu = np.linalg.inv(body_from_left) @ body_from_imu
            manifest.imu = ImuSamples(table[:, 0], table[:, 1:4], table[:, 4:7], camera_from_imu)
    poses: list[np.ndarray | None] = [None] * len(times)
    if truth_directory := find_child(root, "state_groundtruth_estimate0"):
        table, body_from_sensor = _read_measurements(
            truth_directory, 8, times - options.pose_convention.time_offset, manifest
        )  # t x y z qw qx qy qz
        world_from_sensor = np.array(parse_pose_vectors(table[:, [1, 2, 3, 5, 6, 7, 4]], truth_directory / "data.csv"))
        trajectory = world_from_sensor.reshape(-1, 4, 4) @ np.linalg.inv(body_from_sensor) @ body_from_left
        poses = convert_timed_poses(table[:, 0], trajectory, options.pose_convention, times, _POSE_TOLERANCE)
    frames = [
        FrameFiles(time, left_path, world_from_camera=pose, right_path=right_path)
        for time, left_path, pose, right_path in zip(times, left_paths, poses, right_paths, strict=True)
    ]
    return add_records(manifest, frames, options)


def _read_camera(directory: Path) -> tuple[Calibration, np.ndarray]:
    """Return the calibration and `body_from_camera`."""
    path = require_child(directory, "sensor.yaml", _LAYOUT)
    sensor = validate_data(_CameraSensor, read_opencv_yaml(path), path)
    return sensor.calibration, sensor.body_from_sensor.to_pose(f"T_BS in {path}")


def _read_images(directory: Path, manifest: Manifest) -> tuple[np.ndarray, list[Path]]:
    list_path = require_child(directory, "data.csv", _LAYOUT)
    ticks, paths = read_image_list(list_path, manifest)
    paths = [directory / "data" / path.name for path in paths]
    names = set(list_names(directory / "data"))
    if unlisted_count := len(names - {path.name for path in paths}):
        manifest.left_out.append(f"{unlisted_count} files that {list_path} does not list are left out.")
    is_present = np.array([path.name in names for path in paths], bool)
    if not is_present.all():
        manifest.left_out.append(f"{(~is_present).sum()} images that {list_path} lists are missing, and are left out.")
    return ticks[is_present] * _SECONDS_PER_TICK, [paths[index] for index in np.flatnonzero(is_present)]


def _read_measurements(
    directory: Path, column_count: int, image_times: np.ndarray, manifest: Manifest
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first columns of the finite rows in order of time, which is in seconds, and `body_from_sensor`."""
    sensor_path = require_child(directory, "sensor.yaml", _LAYOUT)
    sensor = validate_data(_Sensor, read_opencv_yaml(sensor_path), sensor_path)
    path = require_child(directory, "data.csv", _LAYOUT)
    rows = read_rows(path)
    for row in rows:
        if len(row) < column_count or len(row) != len(rows[0]):
            raise UserError(f"{path} has a row of {len(row)} numbers; expected {max(column_count, len(rows[0]))}.")
    table = np.array([row[:column_count] for row in rows]).reshape(-1, column_count)
    table = table[np.isfinite(table).all(1)]
    table[:, 0] *= _SECONDS_PER_TICK
    if len(table) < len(rows):
        manifest.left_out.append(f"{len(rows) - len(table)} rows of {path} are not finite, and are left out.")
    if (find_nearest_times(np.sort(table[:, 0]), image_times, _POSE_TOLERANCE) < 0).all():
        manifest.left_out.append(f"{path} is left out, since its first column has no image's time in nanoseconds.")
        table = table[:0]
    return table[np.argsort(table[:, 0], kind="stable")], sensor.body_from_sensor.to_pose(f"T_BS in {sensor_path}")
