"""One clip's calibration, egomotion, boxes and LiDAR."""

import json
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Float64, Int64
from torch import Tensor

from scene4d.datamodules.driving.lidar import Scan
from scene4d.datamodules.driving.pai.lenses import convert_offline_lens, convert_raw_lens
from scene4d.datamodules.driving.pai.snapshot import DatasetSnapshot, import_devkit_module
from scene4d.datamodules.driving.timeline import BoxTimeline, PoseTimeline
from scene4d.geometry.cameras import Camera
from scene4d.geometry.se3_torch import invert_pose, transform_points
from scene4d.io.files import wrap_read_errors
from scene4d.io.trajectory import make_poses_from_vectors
from scene4d.utils.errors import UserError, import_extra

LIDAR_FEATURE = "lidar_top_360fov"
OBSTACLE_FEATURE = "obstacle.offline"
RAW_CALIBRATION_FEATURES = ("egomotion", "camera_intrinsics", "sensor_extrinsics")
OFFLINE_CALIBRATION_FEATURES = tuple(f"{feature}.offline" for feature in RAW_CALIBRATION_FEATURES)
BOX_CLASSES = (
    *("automobile", "heavy_truck", "bus", "train_or_tram_car", "trolley_bus", "other_vehicle"),
    *("trailer", "person", "stroller", "rider", "animal", "protruding_object"),
)
_READOUT_AXES = {
    "ROLLING_TOP_TO_BOTTOM": (0, 1),
    "ROLLING_LEFT_TO_RIGHT": (1, 0),
    "ROLLING_BOTTOM_TO_TOP": (0, -1),
    "ROLLING_RIGHT_TO_LEFT": (-1, 0),
    "GLOBAL": (0, 0),
}
_POSE_COLUMNS = ["x", "y", "z", "qx", "qy", "qz", "qw"]
_SPIN_COLUMNS = ["spin_start_timestamp", "spin_end_timestamp"]
_SCAN_DURATION_US = 100_000
_DESKEW_POSE_COUNT = 101
_EGO_MARGIN_M = 0.3


class PaiClip:
    """Reads a clip's tables when they are first needed.

    The `.offline` egomotion, intrinsics and extrinsics, which NVIDIA's NCore converter requires, are used if the clip
    has all three. Otherwise all three are the raw ones, so that the two calibrations are never mixed.
    """

    def __init__(self, snapshot: DatasetSnapshot, chunk: int, clip_id: str) -> None:
        self.snapshot = snapshot
        self.chunk = chunk
        self.clip_id = clip_id
        self._calibration_tables: dict[str, Any] = {}
        self._offline_cameras: dict[str, Camera] = {}

    def read_table(self, feature: str, alias: str | None = None) -> Any:
        """Return the clip's rows of `feature`, or None."""
        return self.snapshot.read_table(feature, self.chunk, self.clip_id, alias)

    @cached_property
    def has_offline_calibration(self) -> bool:
        return all(self._get_calibration_table(feature) is not None for feature in OFFLINE_CALIBRATION_FEATURES)

    @cached_property
    def poses(self) -> PoseTimeline:
        rows = self._select_calibration_table("egomotion").drop_duplicates("timestamp").sort_values("timestamp")
        global_from_vehicle = make_poses_from_vectors(rows[_POSE_COLUMNS].to_numpy(np.float64, copy=True))
        return PoseTimeline(rows["timestamp"].to_numpy(np.int64), global_from_vehicle)

    @cached_property
    def vehicle_from_sensors(self) -> dict[str, Float64[Tensor, "4 4"]]:
        rows = self._select_calibration_table("sensor_extrinsics")
        poses = make_poses_from_vectors(rows[_POSE_COLUMNS].to_numpy(np.float64, copy=True))
        return dict(zip(rows.index, torch.from_numpy(poses), strict=True))

    def get_camera(self, name: str) -> Camera:
        """Return the lens of the camera `name`, at its recorded size."""
        rows = self._select_calibration_table("camera_intrinsics")
        if name not in rows.index or name not in self.vehicle_from_sensors:
            raise UserError(f"Clip {self.clip_id} has no calibration for {name}.")
        if not self.has_offline_calibration:
            return self._raw_cameras[name]
        if name not in self._offline_cameras:
            parameters = json.loads(rows.loc[name, "model_parameters"])
            description = f"{name} in clip {self.clip_id}"
            self._offline_cameras[name] = convert_offline_lens(rows.loc[name, "model_type"], parameters, description)
        return self._offline_cameras[name]

    @cached_property
    def readouts_us(self) -> dict[str, Int64[np.ndarray, "2"]]:
        """Left-to-right and top-to-bottom readout time by camera. Only the offline intrinsics give it."""
        rows = self._get_calibration_table("camera_intrinsics.offline")
        readouts_us = {}
        for name, text in () if rows is None else rows["model_parameters"].items():
            parameters = json.loads(text)
            axes = _READOUT_AXES[parameters.get("shutter_type", "ROLLING_TOP_TO_BOTTOM")]
            readouts_us[name] = parameters["shutter_delay_us"] * np.array(axes)
        return readouts_us

    @cached_property
    def boxes(self) -> BoxTimeline | None:
        """The obstacles. A class outside `BOX_CLASSES` has the label `len(BOX_CLASSES)`."""
        rows = self.read_table(OBSTACLE_FEATURE)
        if rows is None:
            return None
        vehicle_from_frames = {"rig": np.eye(4)}
        vehicle_from_frames |= {name: pose.numpy() for name, pose in self.vehicle_from_sensors.items()}
        if unknown_frames := set(rows["reference_frame"]) - set(vehicle_from_frames):
            raise UserError(f"The obstacles of clip {self.clip_id} are in an unknown frame, '{unknown_frames.pop()}'.")
        pose_columns = [*(f"center_{axis}" for axis in "xyz"), *(f"orientation_{axis}" for axis in "xyzw")]
        frame_from_box = make_poses_from_vectors(rows[pose_columns].to_numpy(np.float64, copy=True))
        vehicle_from_frame = np.array([vehicle_from_frames[name] for name in rows["reference_frame"]]).reshape(-1, 4, 4)
        global_from_vehicle = self.poses(rows["reference_frame_timestamp_us"].to_numpy(np.int64)).numpy()
        labels = [BOX_CLASSES.index(name) if name in BOX_CLASSES else len(BOX_CLASSES) for name in rows["label_class"]]
        return BoxTimeline(
            times_us=rows["timestamp_us"].to_numpy(np.int64),
            global_from_box=global_from_vehicle @ (vehicle_from_frame @ frame_from_box),
            size=rows[[f"size_{axis}" for axis in "xyz"]].to_numpy(),
            label=np.array(labels, np.int64),
            track=rows["track_id"].factorize()[0].astype(np.int64),
        )

    @property
    def scan_times_us(self) -> Int64[np.ndarray, "scans"]:
        """The middle of each spin, or its `reference_timestamp` in a revision that stores no start and end."""
        return np.zeros(0, np.int64) if self._spins is None else _get_spin_bounds(self._spins).sum(1) // 2

    def read_scan(self, index: int) -> Scan:
        """Decode a spin, whose points are each in the sensor's frame at their own time, and deskew it."""
        spin = self._spins.iloc[index]
        time_us = int(self.scan_times_us[index])
        with wrap_read_errors(self.snapshot.get_chunk_path(LIDAR_FEATURE, self.chunk), "Draco point clouds"):
            cloud = import_extra("DracoPy", "pai").decode(spin["draco_encoded_pointcloud"])
        attributes = {attribute["name"]: attribute["data"] for attribute in cloud.attributes}
        point_times_us = np.full(len(cloud.points), time_us)
        if "timestamp" in attributes:
            point_times_us = attributes["timestamp"].ravel().astype(np.int64)
        start_us, end_us = _get_spin_bounds(self._spins)[index].tolist()
        if start_us == end_us:  # the dataset does not say where in the spin `reference_timestamp` lies
            start_us = int(point_times_us.min(initial=time_us))
            end_us = int(point_times_us.max(initial=time_us))

        vehicle_from_lidar = self.vehicle_from_sensors[LIDAR_FEATURE].float()
        points = transform_points(vehicle_from_lidar, torch.tensor(cloud.points, dtype=torch.float32))
        is_outside_ego = self._find_points_outside_ego(points)
        global_from_vehicle = self.poses([time_us])[0]
        global_from_slices = self.poses(np.linspace(start_us, end_us, _DESKEW_POSE_COUNT))
        vehicle_from_slices = (invert_pose(global_from_vehicle) @ global_from_slices).float()
        spin_fractions = (point_times_us - start_us) / max(end_us - start_us, 1)
        slice_indices = np.round(spin_fractions * (_DESKEW_POSE_COUNT - 1)).astype(int).clip(0, _DESKEW_POSE_COUNT - 1)
        boxes = None
        if self.boxes:  # each obstacle is stamped with the time at which the spin swept it
            tolerance_us = max(end_us - start_us, _SCAN_DURATION_US) / 2
            boxes = self.boxes.get_boxes_at((start_us + end_us) // 2, tolerance_us, global_from_vehicle, False)
        return Scan(
            time_us=time_us,
            global_from_vehicle=global_from_vehicle,
            origin=vehicle_from_lidar[:3, 3],
            points=transform_points(vehicle_from_slices[slice_indices], points)[is_outside_ego],
            offsets=torch.from_numpy((point_times_us - time_us) / 1e6).float()[is_outside_ego],
            boxes=boxes,
        )

    @cached_property
    def _raw_cameras(self) -> dict[str, Camera]:
        rows = self._select_calibration_table("camera_intrinsics")
        intrinsics = import_devkit_module("calibration").CameraIntrinsics.from_intrinsics_df(rows)
        return {name: convert_raw_lens(lens) for name, lens in intrinsics.camera_models.items()}

    @cached_property
    def _spins(self) -> Any:
        """The LiDAR's rows for which there are poses, or None."""
        rows = self.read_table(LIDAR_FEATURE)
        if rows is None:
            return None
        if not (set(_SPIN_COLUMNS) <= set(rows.columns) or "reference_timestamp" in rows.columns):
            raise UserError(
                f"The LiDAR table of clip {self.clip_id} has neither {' and '.join(_SPIN_COLUMNS)} nor "
                f"reference_timestamp. Its columns: {', '.join(rows.columns)}."
            )
        bounds_us = _get_spin_bounds(rows)
        if "spin_start_timestamp" not in rows.columns:
            bounds_us = bounds_us + np.array([-_SCAN_DURATION_US, _SCAN_DURATION_US])
        return rows[self.poses.covers_times(bounds_us).all(1)]

    def _find_points_outside_ego(self, points: Tensor) -> Tensor:
        rows = self._require_table("vehicle_dimensions")
        ego = import_devkit_module("calibration").VehicleDimensions.from_dimensions_df(rows)
        distances = (points[:, :2] - torch.tensor([ego.rear_axle_to_bbox_center, 0])).abs() - _EGO_MARGIN_M
        return (distances > torch.tensor([ego.length, ego.width]) / 2).any(-1)

    def _get_calibration_table(self, feature: str) -> Any:
        if feature not in self._calibration_tables:
            self._calibration_tables[feature] = self.read_table(feature)
        return self._calibration_tables[feature]

    def _select_calibration_table(self, raw_feature: str) -> Any:
        return self._require_table(f"{raw_feature}.offline" if self.has_offline_calibration else raw_feature)

    def _require_table(self, feature: str) -> Any:
        rows = self._get_calibration_table(feature)
        if rows is None:
            path = self.snapshot.get_chunk_path(feature, self.chunk)
            raise UserError(f"Clip {self.clip_id} needs {feature}: download {path}.")
        return rows


def _get_spin_bounds(rows: Any) -> Int64[np.ndarray, "spins 2"]:
    """Return each spin's start and end. In a revision with `reference_timestamp`, both are that time."""
    columns = _SPIN_COLUMNS if set(_SPIN_COLUMNS) <= set(rows.columns) else ["reference_timestamp"] * 2
    return rows[columns].to_numpy(np.int64)
