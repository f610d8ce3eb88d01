"""The ground truth of the Eigen depth protocol: one Velodyne scan, projected as by Monodepth2."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float32, Float64
from torch import Tensor

from scene4d.datamodules.driving.kitti.calibration import CALIBRATION_FILES, CalibrationFile
from scene4d.datamodules.driving.kitti.source import Kitti
from scene4d.geometry.se3 import transform_point
from scene4d.io.files import wrap_read_errors
from scene4d.utils.jit import jit


def read_eigen_depth(reader: Kitti, clip: int, frame: int, camera_name: str) -> Float32[Tensor, "height width"]:
    """Return depth in metres at the calibrated image size, 0 where it is missing.

    With `depth_dir` it is the annotated map. Otherwise the protocol's conventions apply: depth is the distance along
    the Velodyne's forward axis, not the camera's, and pixel indices are one less than the rounded projection.
    """
    drive = reader.drives[clip]
    camera_index = reader.camera_names.index(camera_name)
    camera = drive.rig.cameras[camera_index]
    if reader.depth_directories:
        return reader.depth(clip, frame, (camera.height, camera.width))[camera_index]
    depth = torch.zeros(camera.height, camera.width)
    if drive.has_scan[frame]:
        with wrap_read_errors(path := drive.get_scan_path(frame), "a Velodyne scan"):
            records = np.frombuffer(path.read_bytes(), "<f4").reshape(-1, 4)
        _rasterise_scan(records, _read_lidar_projection(drive.path.parent, camera_name), depth.numpy())
    return depth


@jit(nogil=True, error_model="numpy")
def _rasterise_scan(records: np.ndarray, image_from_lidar: np.ndarray, depth: np.ndarray) -> None:
    """Keep the least x of the points in each pixel. A point that is not finite fails the tests of its bounds."""
    height, width = depth.shape
    for index in range(len(records)):
        x, y, z, _ = records[index]
        if x > 0:
            u, v, w = transform_point(image_from_lidar, x, y, z, 1.0)
            column = np.rint(u / w) - 1
            row = np.rint(v / w) - 1
            if 0 <= column < width and 0 <= row < height:
                pixel = int(row), int(column)
                if not 0 < depth[pixel] < x:
                    depth[pixel] = x


@lru_cache(maxsize=16)
def _read_lidar_projection(date_directory: Path, camera_name: str) -> Float64[np.ndarray, "3 4"]:
    """The rig's cameras are float32, with which a few points would round to another pixel."""
    camera_file, lidar_file = (CalibrationFile(date_directory / name) for name in CALIBRATION_FILES[:2])
    projection = camera_file.read_matrix(f"P_rect_{camera_name.removeprefix('image_')}", 3, 4)
    return projection @ camera_file.read_pose("R_rect_00", None) @ lidar_file.read_pose()
