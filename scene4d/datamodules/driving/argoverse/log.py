"""The files of one Argoverse 2 log. Names and tables give nanoseconds; every time here is in microseconds."""

import os
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float64, Int64

from scene4d.datamodules.driving.lidar import Scan
from scene4d.datamodules.driving.recorded import Rig
from scene4d.datamodules.driving.timeline import BoxTimeline, PoseTimeline
from scene4d.geometry.cameras import Camera
from scene4d.io.files import wrap_read_errors
from scene4d.io.trajectory import make_poses_from_vectors
from scene4d.utils.errors import UserError, import_extra

# The 26 categories of the detection benchmark, of the 30 that are annotated.
BOX_CLASSES = (
    *("REGULAR_VEHICLE", "LARGE_VEHICLE", "BUS", "SCHOOL_BUS", "ARTICULATED_BUS", "BOX_TRUCK", "TRUCK", "TRUCK_CAB"),
    *("VEHICULAR_TRAILER", "PEDESTRIAN", "STROLLER", "WHEELCHAIR", "DOG", "BICYCLE", "BICYCLIST", "MOTORCYCLE"),
    *("MOTORCYCLIST", "WHEELED_DEVICE", "WHEELED_RIDER", "BOLLARD", "CONSTRUCTION_CONE", "CONSTRUCTION_BARREL"),
    *("SIGN", "STOP_SIGN", "MOBILE_PEDESTRIAN_CROSSING_SIGN", "MESSAGE_BOARD_TRAILER"),
)
POSES_FILE = "city_SE3_egovehicle.feather"
ANNOTATIONS_FILE = "annotations.feather"
INTRINSICS_FILE = "calibration/intrinsics.feather"
EXTRINSICS_FILE = "calibration/egovehicle_SE3_sensor.feather"

_POSE_COLUMNS = ("tx_m", "ty_m", "tz_m", "qx", "qy", "qz", "qw")
_SIZE_COLUMNS = ("length_m", "width_m", "height_m")
_INTRINSICS_COLUMNS = ("fx_px", "fy_px", "cx_px", "cy_px", "width_px", "height_px")
_TIMESTAMP = "[1-9][0-9]{0,17}|[1-8][0-9]{18}"  # within int64


class ArgoverseLog:
    """Reads each table when it is first used."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def poses(self) -> PoseTimeline:
        """`city_from_vehicle`."""
        path = self.path / POSES_FILE
        with wrap_read_errors(path, "a table of poses"):
            table = _read_table(path, ("timestamp_ns", *_POSE_COLUMNS))
            times_us, rows = np.unique(convert_to_microseconds(table["timestamp_ns"]), return_index=True)
            if not len(rows):
                raise UserError(f"{path} has no rows.")
            return PoseTimeline(times_us, _make_poses(table)[rows])

    @cached_property
    def vehicle_from_sensors(self) -> dict[str, Float64[np.ndarray, "4 4"]]:
        """The extrinsics, by sensor name."""
        path = self.path / EXTRINSICS_FILE
        with wrap_read_errors(path, "a table of extrinsics"):
            table = _read_table(path, ("sensor_name", *_POSE_COLUMNS))
            return dict(zip(table["sensor_name"], _make_poses(table), strict=True))

    @cached_property
    def cameras(self) -> dict[str, Camera]:
        """The lenses, by sensor name. The published images are undistorted, so k1, k2 and k3 do not apply."""
        path = self.path / INTRINSICS_FILE
        with wrap_read_errors(path, "a table of intrinsics"):
            table = _read_table(path, ("sensor_name", *_INTRINSICS_COLUMNS))
            if any((table[name] <= 0).any() for name in _INTRINSICS_COLUMNS):
                raise UserError(f"{path} must have positive values in {', '.join(_INTRINSICS_COLUMNS)}.")
            rows = zip(*(table[name].tolist() for name in _INTRINSICS_COLUMNS), strict=True)
            return {name: Camera.pinhole(*row) for name, row in zip(table["sensor_name"], rows, strict=True)}

    @cached_property
    def boxes(self) -> BoxTimeline | None:
        """Every cuboid, or None in a log without annotations. One that is not scored has the label after the last."""
        path = self.path / ANNOTATIONS_FILE
        if not path.is_file():
            return None
        with wrap_read_errors(path, "a table of cuboids"):
            columns = ("timestamp_ns", "track_uuid", "category", "num_interior_pts", *_SIZE_COLUMNS, *_POSE_COLUMNS)
            table = _read_table(path, columns)
            times_us = convert_to_microseconds(table["timestamp_ns"])
            label_by_category = {name: label for label, name in enumerate(BOX_CLASSES)}
            labels = np.array([label_by_category.get(name, len(BOX_CLASSES)) for name in table["category"]], np.int64)
            labels[table["num_interior_pts"] == 0] = len(BOX_CLASSES)
            sizes = np.stack([table[name] for name in _SIZE_COLUMNS], -1)
            if (sizes <= 0).any():
                raise UserError(f"{path} must have positive values in {', '.join(_SIZE_COLUMNS)}.")
            tracks = np.unique(table["track_uuid"].astype(str), return_inverse=True)[1]
            return BoxTimeline(times_us, self.poses(times_us).numpy() @ _make_poses(table), sizes, labels, tracks)

    def read_annotated_times(self) -> Int64[np.ndarray, "times"]:
        """Return the distinct times of the cuboids, without reading the rest of their table."""
        path = self.path / ANNOTATIONS_FILE
        with wrap_read_errors(path, "a table of cuboids"):
            return np.unique(convert_to_microseconds(_read_table(path, ("timestamp_ns",))["timestamp_ns"]))

    def get_rig(self, camera_names: Sequence[str]) -> Rig:
        """Return the calibration of those cameras."""
        for name in camera_names:
            if name not in self.cameras or name not in self.vehicle_from_sensors:
                raise UserError(f"The tables in {self.path / 'calibration'} lack the camera {name}.")
        vehicle_from_camera = np.array([self.vehicle_from_sensors[name] for name in camera_names])
        return Rig([self.cameras[name] for name in camera_names], torch.from_numpy(vehicle_from_camera))

    def get_image_path(self, camera_name: str, time_ns: int) -> Path:
        """Return the path of the image that is stamped `time_ns`."""
        return self.path / "sensors/cameras" / camera_name / f"{time_ns}.jpg"

    def get_scan_path(self, time_ns: int) -> Path:
        """Return the path of the sweep that is stamped `time_ns`."""
        return self.path / "sensors/lidar" / f"{time_ns}.feather"

    def list_image_times(self, camera_name: str) -> Int64[np.ndarray, "images"]:
        """Return the increasing stamps of a camera's images, in nanoseconds."""
        return _list_file_times(self.get_image_path(camera_name, 0))

    def list_scan_times(self) -> Int64[np.ndarray, "scans"]:
        """Return the increasing stamps of the sweeps, in nanoseconds."""
        return _list_file_times(self.get_scan_path(0))

    def read_scan(self, time_ns: int) -> Scan:
        """Read a sweep of both LiDARs. Its points are stored in the vehicle frame of its start, `time_ns`."""
        if "up_lidar" not in self.vehicle_from_sensors:
            raise UserError(f"{self.path / EXTRINSICS_FILE} lacks the sensor up_lidar.")
        path = self.get_scan_path(time_ns)
        with wrap_read_errors(path, "a LiDAR sweep"):
            table = _read_table(path, ("x", "y", "z", "offset_ns"))
            points = np.stack([table[axis] for axis in "xyz"], -1).astype(np.float32)
        time_us = int(convert_to_microseconds(np.array(time_ns)))
        return Scan(
            time_us=time_us,
            global_from_vehicle=self.poses([time_us])[0],
            origin=torch.tensor(self.vehicle_from_sensors["up_lidar"][:3, 3], dtype=torch.float32),
            points=torch.from_numpy(points),
            offsets=torch.from_numpy(table["offset_ns"] / 1e9).float(),
        )


def convert_to_microseconds(times_ns: Int64[np.ndarray, "*shape"]) -> Int64[np.ndarray, "*shape"]:
    """Round down, in integers: the stamps exceed the precision of float64."""
    return times_ns.astype(np.int64) // 1000


def _list_file_times(example_path: Path) -> Int64[np.ndarray, "files"]:
    """Return the sorted numbers of the files that are named like `example_path`."""
    directory = example_path.parent
    names = os.listdir(directory) if directory.is_dir() else []  # noqa: PTH208 (a Path for each takes ten times as long)
    stems = re.findall(rf"^({_TIMESTAMP}){re.escape(example_path.suffix)}$", "\n".join(names), re.MULTILINE)
    return np.sort(np.array(list(map(int, stems)), np.int64))


def _read_table(path: Path, columns: Sequence[str]) -> dict[str, np.ndarray]:
    feather = import_extra("pyarrow.feather", "argoverse")
    try:
        with path.open("rb") as file:
            table = feather.read_table(file, columns=list(columns), use_threads=False)
    except MemoryError as error:  # a damaged length; the largest table has a few megabytes
        raise UserError(f"{path} is damaged ({error}).") from error
    table.validate(full=True)  # the format has no checksum, and a damaged offset would be read out of bounds
    arrays = {name: table[name].to_numpy() for name in columns}
    for name, array in arrays.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise UserError(f"{path} has a value in the column {name} that is missing or not finite.")
    return arrays


def _make_poses(table: dict[str, np.ndarray]) -> Float64[np.ndarray, "n 4 4"]:
    return make_poses_from_vectors(np.stack([table[name] for name in _POSE_COLUMNS], -1))
