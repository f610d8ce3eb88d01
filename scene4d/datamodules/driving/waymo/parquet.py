"""Waymo v2: one Parquet file per component and segment. Rows are joined by their keys, never by their order."""

import os
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from scene4d.datamodules.driving.waymo.segment import (
    BOX_DTYPE,
    CAMERA_DTYPE,
    CAMERAS,
    FRAME_DTYPE,
    IMAGE_DTYPE,
    LASER_DTYPE,
)
from scene4d.io.files import wrap_read_errors
from scene4d.utils.errors import UserError, import_extra

_COMPONENT_CLASSES = {
    "camera_image": "CameraImage",
    "camera_calibration": "CameraCalibration",
    "vehicle_pose": "VehiclePose",
    "lidar": "LiDAR",
    "lidar_pose": "LiDARPose",
    "lidar_calibration": "LiDARCalibration",
    "lidar_box": "LiDARBox",
    "lidar_camera_synced_box": "LiDARCameraSyncedBox",
}
_FIRST_RETURN_FIELDS = ("range_image_return1.values", "range_image_return1.shape")
_TIME_KEY = "key.frame_timestamp_micros"
_LASER_COUNT = 5


class ParquetSegment:
    """A `Segment` in the component directories of a split. LiDAR and boxes are optional, for the whole split."""

    def __init__(self, directory: Path, name: str) -> None:
        components = ["camera_image", "camera_calibration", "vehicle_pose"]
        if (directory / "lidar").is_dir():
            components += ["lidar", "lidar_pose", "lidar_calibration"]
        if (directory / "lidar_box").is_dir():
            components.append("lidar_box")
            if (directory / "lidar_camera_synced_box" / f"{name}.parquet").is_file():
                components.append("lidar_camera_synced_box")
        self.name = name
        self.paths = {component: directory / component / f"{name}.parquet" for component in components}
        self.files = list(self.paths.values())

    def build_index(self) -> dict[str, np.ndarray]:
        times_us, poses = self.read_columns("vehicle_pose", _TIME_KEY, "world_from_vehicle.transform")
        frames = _make_table(FRAME_DTYPE, time=times_us, pose=poses)[np.argsort(times_us)]
        return {
            "context_name": np.array(self.read_columns("vehicle_pose", "key.segment_context_name")[0][:1]),
            "cameras": self._build_camera_table(),
            "frames": frames,
            "images": self._build_image_table(frames["time"]),
            "boxes": self._build_box_table(frames["time"]),
            **self._build_laser_tables(frames["time"]),
        }

    def read_jpegs(self, locators: np.ndarray) -> Sequence[bytes]:
        rows = self._read_rows("camera_image", ("image",), locators)
        return [rows[locator][0].as_py() for locator in locators]

    def read_range_images(self, locators: np.ndarray) -> tuple[dict[int, np.ndarray], np.ndarray | None]:
        def read_arrays(component: str, row_indices: np.ndarray) -> dict[int, np.ndarray]:
            rows = self._read_rows(component, _FIRST_RETURN_FIELDS, row_indices[row_indices >= 0])
            return {index: values.values.to_numpy().reshape(shape.as_py()) for index, (values, shape) in rows.items()}

        laser_rows = locators[:_LASER_COUNT]
        ranges = read_arrays("lidar", laser_rows)
        pixel_poses = read_arrays("lidar_pose", locators[_LASER_COUNT:])
        return {name: ranges[row] for name, row in enumerate(laser_rows, 1) if row >= 0}, pixel_poses.get(locators[-1])

    def read_columns(self, component: str, *fields: str) -> list[Any]:
        """Return one Python list per field. Fields other than `key.*` are named without the component's prefix."""
        column_names = _get_column_names(component, fields)
        path = self.paths[component]
        try:
            table = _open_parquet_file(path).read(list(column_names), use_threads=False)
            return [table[name].to_pylist() for name in column_names]
        except (KeyError, ValueError, OSError) as error:
            raise UserError(f"Cannot read {path}: {error}") from error

    def _read_rows(self, component: str, fields: tuple[str, ...], row_indices: np.ndarray) -> dict[int, list[Any]]:
        path = self.paths[component]
        with wrap_read_errors(path, "a Parquet file"):
            return _get_cursor(path, _get_column_names(component, fields), os.getpid()).read_rows(row_indices.tolist())

    def _find_row_indices(self, component: str, sensor_key: str, times_us: np.ndarray, sensor_count: int) -> np.ndarray:
        """Return the [frames, sensors] row indices, or -1 where there is no row."""
        keys = zip(*self.read_columns(component, _TIME_KEY, sensor_key), strict=True)
        row_indices = {key: index for index, key in enumerate(keys)}
        sensor_names = range(1, sensor_count + 1)
        return np.array([[row_indices.get((time, name), -1) for name in sensor_names] for time in times_us.tolist()])

    def _build_camera_table(self) -> np.ndarray:
        intrinsic_fields = [f"intrinsic.{name}" for name in ("f_u", "f_v", "c_u", "c_v", "k1", "k2", "p1", "p2", "k3")]
        fields = ("key.camera_name", "extrinsic.transform", "rolling_shutter_direction", "width", "height")
        columns = self.read_columns("camera_calibration", *fields, *intrinsic_fields)
        names, extrinsics, directions, widths, heights, *intrinsics = columns
        cameras = _make_table(
            CAMERA_DTYPE, intrinsic=intrinsics, extrinsic=extrinsics, size=[widths, heights], direction=directions
        )
        return cameras[np.argsort(names)]

    def _build_image_table(self, times_us: np.ndarray) -> np.ndarray:
        row_indices = self._find_row_indices("camera_image", "key.camera_name", times_us, len(CAMERAS))
        if (row_indices < 0).any():
            frame, camera = np.argwhere(row_indices < 0)[0]
            raise UserError(f"{self.paths['camera_image']} has no {CAMERAS[camera]} image at {times_us[frame]}.")
        shutter_names = ("shutter", "camera_trigger_time", "camera_readout_done_time")
        shutter_fields = [f"rolling_shutter_params.{name}" for name in shutter_names]
        velocity_fields = [f"velocity.{kind}_velocity.{axis}" for kind in ("linear", "angular") for axis in "xyz"]
        poses, pose_times, shutters, trigger_times, readout_done_times, *velocities = self.read_columns(
            "camera_image", "pose.transform", "pose_timestamp", *shutter_fields, *velocity_fields
        )
        images = _make_table(
            IMAGE_DTYPE,
            pose=poses,
            velocity=velocities,
            pose_time=pose_times,
            shutter=shutters,
            trigger_time=trigger_times,
            readout_done_time=readout_done_times,
            locator=range(len(poses)),
        )
        return images[row_indices]

    def _build_box_table(self, times_us: np.ndarray) -> np.ndarray:
        if "lidar_box" not in self.paths:
            return np.zeros(0, BOX_DTYPE)
        vector_fields = [f"{vector}.{axis}" for vector in ("speed", "box.center", "box.size") for axis in "xyz"]
        fields = (_TIME_KEY, "key.laser_object_id", "type", "num_lidar_points_in_box", *vector_fields, "box.heading")
        box_times_us, object_ids, types, point_counts, *numbers = self.read_columns("lidar_box", *fields)
        boxes = _make_table(
            BOX_DTYPE,
            frame=np.searchsorted(times_us, box_times_us),
            box=numbers[3:],
            speed=numbers[:3],
            type=types,
            point_count=point_counts,
            id=object_ids,
        )
        boxes["synced_box"] = np.nan
        if "lidar_camera_synced_box" in self.paths:
            self._fill_synced_boxes(boxes, list(zip(box_times_us, object_ids, strict=True)))
        return np.sort(boxes[np.isin(box_times_us, times_us)], order=["frame", "id"])

    def _fill_synced_boxes(self, boxes: np.ndarray, box_keys: list[tuple[int, str]]) -> None:
        """`box_keys` are the time and object id of each row of `boxes`, which is in the order of its file."""
        names = [*(f"{vector}.{axis}" for vector in ("center", "size") for axis in "xyz"), "heading"]
        box_fields = [f"camera_synced_box.{name}" for name in names]
        fields = (_TIME_KEY, "key.laser_object_id", "most_visible_camera_name", *box_fields)
        rows = zip(*self.read_columns("lidar_camera_synced_box", *fields), strict=True)
        values_by_key = {(time_us, object_id): values for time_us, object_id, *values in rows}
        values = np.array([values_by_key.get(key, [0, *[np.nan] * 7]) for key in box_keys], np.float64).reshape(-1, 8)
        (top_point_counts,) = self.read_columns("lidar_box", "num_top_lidar_points_in_box")
        boxes["synced_camera"] = values[:, 0]
        boxes["synced_box"] = values[:, 1:]
        boxes["top_point_count"] = np.where(values[:, 0] > 0, [count or 0 for count in top_point_counts], 0)

    def _build_laser_tables(self, times_us: np.ndarray) -> dict[str, np.ndarray]:
        if "lidar" not in self.paths:
            scan_locators = np.full((len(times_us), 1), -1)
            return {"lasers": np.zeros(0, LASER_DTYPE), "inclinations": np.zeros(0), "scans": scan_locators}
        inclination_fields = [f"beam_inclination.{name}" for name in ("values", "min", "max")]
        names, extrinsics, inclinations, *inclination_range = self.read_columns(
            "lidar_calibration", "key.laser_name", "extrinsic.transform", *inclination_fields
        )
        beam_counts = [len(angles or ()) for angles in inclinations]
        lasers = _make_table(
            LASER_DTYPE, name=names, extrinsic=extrinsics, inclination_range=inclination_range, beam_count=beam_counts
        )
        range_rows = self._find_row_indices("lidar", "key.laser_name", times_us, _LASER_COUNT)
        pose_rows = self._find_row_indices("lidar_pose", "key.laser_name", times_us, 1)
        return {
            "lasers": lasers,
            "inclinations": np.array([angle for angles in inclinations for angle in angles or ()], np.float64),
            "scans": np.concatenate([range_rows, pose_rows], 1),
        }


class _RowCursor:
    """Streams rows and keeps its position: Parquet cannot seek within a row group, and a group is too large to hold."""

    def __init__(self, path: Path, column_names: tuple[str, ...]) -> None:
        self.file = _open_parquet_file(path)
        self.column_names = list(column_names)
        row_counts = [self.file.metadata.row_group(group).num_rows for group in range(self.file.num_row_groups)]
        self.group_starts = np.cumsum([0, *row_counts])
        self.batches: Iterator[Any] = iter(())
        self.group_index = -1
        self.next_row_index = 0

    def read_rows(self, row_indices: list[int]) -> dict[int, list[Any]]:
        rows = {}
        for row_index in sorted(set(row_indices)):
            group_index = int(np.searchsorted(self.group_starts, row_index, "right")) - 1
            if group_index != self.group_index or row_index < self.next_row_index:
                self.batches = self.file.iter_batches(1, [group_index], self.column_names, use_threads=False)
                self.next_row_index = self.group_starts[group_index]
            self.group_index = -1  # so that the next call restarts if a corrupt page raises here
            while self.next_row_index <= row_index:
                batch = next(self.batches)
                self.next_row_index += 1
            self.group_index = group_index
            rows[row_index] = [batch.column(name)[0] for name in self.column_names]
        return rows


@lru_cache(maxsize=3)
def _get_cursor(path: Path, column_names: tuple[str, ...], process_id: int) -> _RowCursor:
    """`process_id` is part of the cache key, because a forked worker must not share an open file."""
    return _RowCursor(path, column_names)


def _open_parquet_file(path: Path) -> Any:
    parquet = import_extra("pyarrow.parquet", "waymo")
    return parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)


def _get_column_names(component: str, fields: tuple[str, ...]) -> tuple[str, ...]:
    prefix = f"[{_COMPONENT_CLASSES[component]}Component]"
    return tuple(field if field.startswith("key.") else f"{prefix}.{field}" for field in fields)


def _make_table(dtype: np.dtype, **columns: Any) -> np.ndarray:
    """Make a structured array. A pose is given as 16 values per row, and any other vector as a list of its columns."""
    arrays = {}
    for name, column in columns.items():
        shape = dtype[name].shape
        array = np.array(column, dtype[name].base)
        arrays[name] = (array if shape in ((), (4, 4)) else array.T).reshape(-1, *shape)
    table = np.zeros(len(next(iter(arrays.values()))), dtype)
    for name, array in arrays.items():
        table[name] = array
    return table
