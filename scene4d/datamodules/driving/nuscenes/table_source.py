"""The base class of datasets in nuScenes' table schema: nuScenes itself, and Lyft Level 5."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float32, Float64, Int64, UInt8
from torch import Tensor

from scene4d.datamodules.driving.index_cache import ArrayIndex
from scene4d.datamodules.driving.lidar import Scan
from scene4d.datamodules.driving.nuscenes.tables import TableSchema
from scene4d.datamodules.driving.pixels import read_image
from scene4d.datamodules.driving.recorded import Frame, RecordedSource, Rig, find_boxes_in_view
from scene4d.datamodules.driving.selection import describe_selection, select_camera_names
from scene4d.datamodules.driving.source import CameraSelectingSource, Clip
from scene4d.geometry.boxes import Boxes
from scene4d.geometry.cameras import Camera
from scene4d.geometry.se3_torch import invert_pose, make_pose, quaternion_to_rotation, rotate_vectors, transform_points
from scene4d.io.provenance import fingerprint_values
from scene4d.utils.errors import UserError

LIDAR_CHANNEL = -1  # the last of the schema's channels, and of a frame's records
SCAN_COLUMN_COUNT = 5  # x, y, z, intensity, ring
_MAX_LISTED_SCENES = 5


@dataclass(frozen=True)
class VehicleGeometry:
    """What the tables do not state. The footprint is in metres in the vehicle frame, and includes a margin."""

    rear: float
    front: float
    half_width: float
    scan_duration_s: float
    scan_end_direction: tuple[int, int]  # (x, y) of the clockwise beams at the time with which a scan is stamped


class TableSource(RecordedSource, CameraSelectingSource):
    """A subclass sets the attributes below, and then calls `open_clips`.

    Attributes:
        schema: The sensors and classes of `index`.
        vehicle: The footprint and the LiDAR's timing.
        default_cameras: Those that cover the surroundings, the reference camera first.
        index: From `tables.open_tables`.
        scene_indices: The row of each clip in the index's `scenes`.
        sweeps: Whether the records between keyframes are frames and scans too.
    """

    schema: TableSchema
    vehicle: VehicleGeometry
    default_cameras: tuple[str, ...]
    index: ArrayIndex
    scene_indices: Int64[np.ndarray, "clips"]
    sweeps = False
    point_classes: tuple[str, ...] = ()
    max_fingerprinted_files = 8

    @abstractmethod
    def get_sensor_path(self, record: np.void) -> Path:
        """Return the file of a row of the index's `records`."""

    @property
    def has_all_views(self) -> bool:
        """Whether the cameras see all around, so that every box counts."""
        return set(self.default_cameras) <= set(self.camera_names)

    def open_clips(self, cameras: Sequence[str] | None) -> None:
        self.camera_names = self._select_cameras(cameras)
        self._channels = self._get_channels(self.camera_names)
        self._missing_files: dict[str, Path] | None = None
        self.clips = [self._make_clip(clip) for clip in range(len(self.scene_indices))]
        self.protocol = {key: value for key, value in self.protocol.items() if key not in ("cameras", "boxes")}
        self.protocol |= describe_selection(self.camera_names, [self.default_cameras])
        if not self.has_all_views:
            self.protocol["boxes"] = "those in view of a camera"

    def remove_incomplete_scenes(self, cameras: Sequence[str] | None) -> None:
        """Keep those of `scene_indices` whose LiDAR and `cameras` have their files."""
        channels = self._get_channels(self._select_cameras(cameras))
        is_complete = [self._find_missing_file(scene_index, channels) is None for scene_index in self.scene_indices]
        self.scene_indices = self.scene_indices[np.array(is_complete, bool)]

    def rig(self, clip: int) -> Rig:
        records = self.get_frame_records(clip, 0)
        calibrations = self.index["calibrations"][records["calibration"]]
        cameras = [
            Camera.pinhole(matrix[0, 0], matrix[1, 1], matrix[0, 2], matrix[1, 2], *size.tolist())
            for matrix, size in zip(calibrations["matrix"][:LIDAR_CHANNEL], records["size"], strict=False)
        ]
        vehicle_from_sensor = make_row_poses(calibrations)
        return Rig(cameras, vehicle_from_sensor[:LIDAR_CHANNEL], vehicle_from_lidar=vehicle_from_sensor[LIDAR_CHANNEL])

    def frame(self, clip: int, frame: int) -> Frame:
        records = self.get_frame_records(clip, frame)
        global_from_vehicle = make_row_poses(records)  # each at its own sensor's time
        vehicle_from_sensor = make_row_poses(self.index["calibrations"][records["calibration"]])
        times_us = torch.from_numpy(records["time"].copy())
        return Frame(
            exposures_us=times_us[:LIDAR_CHANNEL],
            label_us=int(times_us[LIDAR_CHANNEL]),
            global_from_camera=(global_from_vehicle @ vehicle_from_sensor)[:LIDAR_CHANNEL],
            global_from_vehicle=global_from_vehicle[LIDAR_CHANNEL],
        )

    def images(self, clip: int, frames: Sequence[int], size: tuple[int, int]) -> UInt8[Tensor, "t c 3 height width"]:
        self.validate_files()
        records = [record for frame in frames for record in self.get_frame_records(clip, frame)[:LIDAR_CHANNEL]]
        images = [read_image(self.get_sensor_path(record), size) for record in records]
        return torch.stack(images).unflatten(0, (len(frames), -1))

    def boxes(self, clip: int, frame: int) -> Boxes | None:
        """The scored classes, without boxes that no LiDAR or radar point hit, or that a camera subset does not see."""
        if not self.clips[clip].is_keyframe[frame]:
            return None
        record = self.get_frame_records(clip, frame)[LIDAR_CHANNEL:]
        rows = self._get_box_rows(record)
        is_scored = (rows["label"] < self.schema.other_label) & (rows["points"] != 0)  # -1 is an unknown count
        boxes = make_row_boxes(rows[is_scored], make_row_poses(record)[0])
        return boxes if self.has_all_views else boxes[find_boxes_in_view(boxes, self.rig(clip))]

    def frame_scan(self, clip: int, frame: int) -> Scan:
        return self._read_scan(self.get_frame_records(clip, frame)[LIDAR_CHANNEL:])

    def scan_times(self, clip: int) -> Int64[np.ndarray, "scans"]:
        """See `LidarSource`."""
        return self.index["record_times"][self._get_record_indices(clip, LIDAR_CHANNEL)]

    def scan(self, clip: int, index: int) -> Scan:
        """See `LidarSource`."""
        record = self.index["records"][self._get_record_indices(clip, LIDAR_CHANNEL)[[index]]]
        is_keyframe = record["is_key"][0]
        scan = self._read_scan(record, with_classes=bool(is_keyframe and self.point_classes))
        # A point's angle from the end direction, anticlockwise, is how far the sensor still had to turn.
        x, y = (scan.points - scan.origin)[:, :2].unbind(-1)
        end_x, end_y = self.vehicle.scan_end_direction
        angles = torch.atan2(end_x * y - end_y * x, end_x * x + end_y * y)
        scan.offsets = -self.vehicle.scan_duration_s * (angles / (2 * torch.pi) % 1)
        if is_keyframe and "boxes" in self.offers:
            rows = self._get_box_rows(record)
            scan.boxes = make_row_boxes(rows[rows["label"] <= self.schema.other_label], scan.global_from_vehicle)
        return scan

    def read_lidar_points(self, path: Path) -> Float32[np.ndarray, "n 3"]:
        """Read a scan in the LiDAR frame."""
        return read_raw_array(path, np.float32, SCAN_COLUMN_COUNT)[:, :3]

    def read_point_classes(self, record: np.void, point_count: int) -> UInt8[Tensor, "n"]:
        """Read the indices into `point_classes` of a keyframe's scan. A dataset that has any overrides this."""
        raise NotImplementedError

    def list_clip_files(self, clip: int) -> dict[str, list[Path]]:
        """Only the keyframes' files, so that labels that were made with `sweeps` can be used without."""
        records = self.index["records"][self.get_samples(clip)["records"][:, self._channels]]
        return {
            "images": [self.get_sensor_path(record) for record in records[:, :LIDAR_CHANNEL].ravel()],
            "lidar": [self.get_sensor_path(record) for record in records[:, LIDAR_CHANNEL]],
        }

    def compute_clip_fingerprint(self, clip: int) -> dict[str, str]:
        samples = self.get_samples(clip)
        boxes = self.index["boxes"][samples["boxes"][0, 0] : samples["boxes"][-1, 1]]
        return super().compute_clip_fingerprint(clip) | {
            "poses": fingerprint_values(self.index["records"][samples["records"][:, self._channels]]["pose"]),
            "boxes": fingerprint_values([np.sort(boxes[column], axis=0) for column in ("pose", "size", "label")]),
        }

    def validate_files(self) -> None:
        if self._missing_files is None:  # one missing file of each incomplete scene, by scene name
            paths = (self._find_missing_file(scene_index, self._channels) for scene_index in self.scene_indices)
            self._missing_files = {clip.name: path for clip, path in zip(self.clips, paths, strict=True) if path}
        if names := list(self._missing_files):
            listed_names = ", ".join(names[:_MAX_LISTED_SCENES]) + ", ..." * (len(names) > _MAX_LISTED_SCENES)
            raise UserError(
                f"{len(names)} of the {len(self.clips)} scenes of '{self.protocol['split']}' lack sensor files "
                f"({listed_names}), such as {self._missing_files[names[0]]}. "
                "Unpack the remaining archives, or set data.skip_missing=true to use the complete scenes."
            )

    def get_scene(self, clip: int) -> np.void:
        """Return a clip's row of the index's `scenes`."""
        return self.index["scenes"][self.scene_indices[clip]]

    def get_samples(self, clip: int) -> np.ndarray:
        """Return a clip's rows of the index's `samples`."""
        return self.index["samples"][slice(*self.get_scene(clip)["samples"])]

    def get_frame_records(self, clip: int, frame: int) -> np.ndarray:
        """Return the records of the cameras and the LiDAR. In a sweep, they keep the delays of the last keyframe."""
        clip_info = self.clips[clip]
        sample_index = max(int(clip_info.is_keyframe[: frame + 1].sum()) - 1, 0)
        record_indices = self.get_samples(clip)["records"][sample_index, self._channels]
        if clip_info.is_keyframe[frame]:
            return self.index["records"][record_indices]
        times_us = self.index["record_times"]
        target_times_us = times_us[record_indices] - times_us[record_indices[0]] + clip_info.times_us[frame]
        nearest_indices = []
        for channel, target_us in zip(self._channels, target_times_us, strict=True):
            candidates = self._get_record_indices(clip, channel)
            nearest_indices.append(candidates[np.abs(times_us[candidates] - target_us).argmin()])
        return self.index["records"][nearest_indices]

    def _select_cameras(self, cameras: Sequence[str] | None) -> tuple[str, ...]:
        available_names = self.schema.channels[:LIDAR_CHANNEL]
        return select_camera_names(self.default_cameras if cameras is None else cameras, available_names)

    def _get_channels(self, camera_names: Sequence[str]) -> list[int]:
        return [*map(self.schema.channels.index, camera_names), LIDAR_CHANNEL]

    def _find_missing_file(self, scene_index: np.integer, channels: list[int]) -> Path | None:
        """The archives hold whole scenes, so one keyframe and one sweep of each channel show whether it is present."""
        scene = self.index["scenes"][scene_index]
        record_indices = self.index["samples"][scene["samples"][0]]["records"][channels]
        if self.sweeps:
            record_indices = np.r_[record_indices, np.minimum(record_indices + 1, scene["records"][channels, 1] - 1)]
        paths = map(self.get_sensor_path, self.index["records"][record_indices])
        return next((path for path in paths if not path.is_file()), None)

    def _read_scan(self, record: np.ndarray, with_classes: bool = False) -> Scan:
        """`record` is a table of one row."""
        vehicle_from_lidar = make_row_poses(self.index["calibrations"][record["calibration"]])[0].float()
        lidar_points = self.read_lidar_points(self.get_sensor_path(record[0]))
        points = transform_points(vehicle_from_lidar, torch.from_numpy(lidar_points))
        x, y, _ = points.unbind(-1)
        is_outside_ego = (x < self.vehicle.rear) | (x > self.vehicle.front) | (y.abs() > self.vehicle.half_width)
        global_from_vehicle = make_row_poses(record)[0]
        scan = Scan(int(record["time"][0]), global_from_vehicle, vehicle_from_lidar[:3, 3], points[is_outside_ego])
        if with_classes:
            scan.classes = self.read_point_classes(record[0], len(points))[is_outside_ego]
        return scan

    def _make_clip(self, clip: int) -> Clip:
        record_indices = self._get_record_indices(clip, self._channels[0])
        is_keyframe = np.isin(record_indices, self.get_samples(clip)["records"][:, self._channels[0]])
        return Clip(self.get_scene(clip)["name"].decode(), self.index["record_times"][record_indices], is_keyframe)

    def _get_record_indices(self, clip: int, channel: int) -> np.ndarray:
        """Return the indices of a channel's keyframe records or, with `sweeps`, of all its records."""
        if self.sweeps:
            return np.arange(*self.get_scene(clip)["records"][channel])
        return self.get_samples(clip)["records"][:, channel]

    def _get_box_rows(self, record: np.ndarray) -> np.ndarray:
        return self.index["boxes"][slice(*self.index["samples"][record["sample"][0]]["boxes"])]


def make_row_poses(rows: np.ndarray) -> Float64[Tensor, "n 4 4"]:
    """Convert the column `pose` of one of the index's tables."""
    vectors = torch.from_numpy(rows["pose"].copy())
    return make_pose(quaternion_to_rotation(vectors[:, 3:]), vectors[:, :3])


def make_row_boxes(rows: np.ndarray, global_from_vehicle: Float64[Tensor, "4 4"]) -> Boxes:
    """Convert rows of the index's `boxes` to the vehicle frame."""
    vehicle_from_global = invert_pose(global_from_vehicle)
    vehicle_from_box = vehicle_from_global @ make_row_poses(rows)
    global_velocity = torch.from_numpy(np.pad(rows["velocity"], ((0, 0), (0, 1))))
    return Boxes(
        centre=vehicle_from_box[:, :3, 3].float(),
        size=torch.from_numpy(rows["size"][:, [1, 0, 2]]).float(),
        yaw=torch.atan2(vehicle_from_box[:, 1, 0], vehicle_from_box[:, 0, 0]).float(),
        velocity=rotate_vectors(vehicle_from_global[:3, :3], global_velocity)[:, :2].float(),
        label=torch.from_numpy(rows["label"].astype(np.int64)),
        attribute=torch.from_numpy(rows["attribute"].astype(np.int64)),
        track=torch.from_numpy(rows["track"].astype(np.int64)),
        score=torch.ones(len(rows)),
    )


def read_raw_array(path: Path, dtype: type, column_count: int) -> np.ndarray:
    """Read a file of rows without a header."""
    try:
        return np.fromfile(path, dtype).reshape(-1, column_count)
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is missing or truncated ({error}). Unpack its archive again.") from error
