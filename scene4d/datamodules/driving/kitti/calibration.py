"""The three calibration files of a KITTI recording date."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float64

from scene4d.datamodules.driving.recorded import Rig
from scene4d.geometry.cameras import Camera
from scene4d.io.files import wrap_read_errors
from scene4d.utils.errors import UserError

CAMERA_NAMES = ("image_02", "image_03")  # left and right colour camera
CALIBRATION_FILES = ("calib_cam_to_cam.txt", "calib_velo_to_cam.txt", "calib_imu_to_velo.txt")

# The vehicle frame has the IMU's axes, and its origin is on the road below the IMU.
VEHICLE_FROM_IMU = np.eye(4)
VEHICLE_FROM_IMU[2, 3] = 0.93


class CalibrationFile:
    """Lines of the form `key: numbers`."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise UserError(f"{path} does not exist. Unpack {path.parent.name}_calib.zip into {path.parent.parent}.")
        self.path = path
        with wrap_read_errors(path, "a KITTI calibration file"):
            lines = path.read_text(encoding="utf-8-sig").splitlines()
        self.entries = {key.strip(): values for key, _, values in (line.partition(":") for line in lines)}

    def read_matrix(self, key: str, *shape: int) -> Float64[np.ndarray, "..."]:
        text = self.entries.get(key, "")
        try:
            return np.asarray_chkfinite(text.split(), np.float64).reshape(shape)
        except ValueError as error:
            raise UserError(f"{self.path}: {key} must be {np.prod(shape)} numbers, got {text.strip()!r}.") from error

    def read_pose(self, rotation_key: str = "R", translation_key: str | None = "T") -> Float64[np.ndarray, "4 4"]:
        pose = np.eye(4)
        pose[:3, :3] = self.read_matrix(rotation_key, 3, 3)
        if not np.allclose(pose[:3, :3] @ pose[:3, :3].T, np.eye(3), atol=1e-3):
            raise UserError(f"{self.path}: {rotation_key} is not a rotation matrix: {pose[:3, :3].tolist()}.")
        if translation_key:
            pose[:3, 3] = self.read_matrix(translation_key, 3)
        return pose


def read_rig(date_directory: Path, camera_names: Sequence[str]) -> Rig:
    """Return the rectified cameras and the Velodyne's pose."""
    camera_file, lidar_file, imu_file = (CalibrationFile(date_directory / name) for name in CALIBRATION_FILES)
    vehicle_from_lidar = VEHICLE_FROM_IMU @ np.linalg.inv(imu_file.read_pose())
    # Every camera's projection matrix applies to the rectified frame of camera 0.
    rectified_from_lidar = camera_file.read_pose("R_rect_00", None) @ lidar_file.read_pose()
    cameras = []
    vehicle_from_cameras = []
    for name in camera_names:
        index = name.removeprefix("image_")
        projection = camera_file.read_matrix(f"P_rect_{index}", 3, 4)
        width, height = camera_file.read_matrix(f"S_rect_{index}", 2).round().astype(int).tolist()
        fx, fy, cx, cy = projection[[0, 1, 0, 1], [0, 1, 2, 2]]
        if min(fx, fy, width, height, projection[2, 2]) <= 0:
            raise UserError(f"{camera_file.path}: P_rect_{index} and S_rect_{index} do not describe a camera.")
        cameras.append(Camera.pinhole(fx, fy, cx, cy, width, height))
        camera_from_rectified = np.eye(4)
        camera_from_rectified[:3, 3] = np.linalg.solve(projection[:, :3], projection[:, 3])  # P = K [I | t]
        vehicle_from_cameras.append(vehicle_from_lidar @ np.linalg.inv(camera_from_rectified @ rectified_from_lidar))
    vehicle_from_camera = torch.from_numpy(np.stack(vehicle_from_cameras))
    return Rig(cameras, vehicle_from_camera, vehicle_from_lidar=torch.from_numpy(vehicle_from_lidar))
