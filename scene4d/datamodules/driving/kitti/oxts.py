"""Vehicle poses from KITTI's OXTS (GNSS and IMU) records."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float64
from scipy.spatial.transform import Rotation

from scene4d.datamodules.driving.kitti.calibration import VEHICLE_FROM_IMU
from scene4d.io.files import wrap_read_errors
from scene4d.utils.errors import UserError

_EARTH_RADIUS_M = 6_378_137
_FIELD_COUNT = 30


def read_vehicle_poses(paths: Sequence[Path]) -> Float64[np.ndarray, "n 4 4"]:
    """Return `global_from_vehicle` for each file. The global frame is east, north, up at the first IMU position.

    Positions follow the devkit: a Mercator projection whose scale is exact at the first latitude.
    """
    records = np.stack([_read_record(path) for path in paths])
    latitude, longitude = np.radians(records[:, :2]).T
    radius = _EARTH_RADIUS_M * np.cos(latitude[0])
    positions = np.stack([radius * longitude, radius * np.log(np.tan(np.pi / 4 + latitude / 2)), records[:, 2]], -1)
    global_from_imu = np.tile(np.eye(4), (len(records), 1, 1))
    global_from_imu[:, :3, :3] = Rotation.from_euler("xyz", records[:, 3:6]).as_matrix()  # roll, pitch, yaw
    global_from_imu[:, :3, 3] = positions - positions[0]
    return global_from_imu @ np.linalg.inv(VEHICLE_FROM_IMU)


def _read_record(path: Path) -> Float64[np.ndarray, "30"]:
    with wrap_read_errors(path, "an OXTS record"):
        record = np.array(path.read_text(encoding="utf-8-sig").split(), np.float64)
    if len(record) != _FIELD_COUNT or not np.isfinite(record[:6]).all() or abs(record[0]) >= 90:
        raise UserError(
            f"{path} must hold {_FIELD_COUNT} numbers that start with latitude, longitude, altitude, roll, pitch "
            f"and yaw, got {len(record)} that start with {record[:6].tolist()}."
        )
    return record
