"""KITTI raw as a driving source."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float32, Int64, UInt8
from PIL import Image
from torch import Tensor

from scene4d.datamodules.driving.kitti.calibration import CAMERA_NAMES, read_rig
from scene4d.datamodules.driving.kitti.drive import KittiDrive
from scene4d.datamodules.driving.kitti.splits import find_drives, select_drives
from scene4d.datamodules.driving.kitti.tracklets import OBJECT_TYPES
from scene4d.datamodules.driving.lidar import Scan
from scene4d.datamodules.driving.pixels import rasterise_nearest_depth, read_image
from scene4d.datamodules.driving.recorded import Frame, RecordedSource, Rig, find_boxes_in_view
from scene4d.datamodules.driving.selection import log_left_out, select_camera_names, validate_box_range
from scene4d.datamodules.driving.source import CameraSelectingSource, Clip, LabelKind
from scene4d.geometry.boxes import Boxes
from scene4d.geometry.se3_torch import transform_points
from scene4d.io.depth_png import decode_depth
from scene4d.io.driving import LabelSpec
from scene4d.io.files import wrap_read_errors
from scene4d.utils.errors import UserError, make_unknown_choice_error

_DEFAULT_CLASSES = {"car": ("Car", "Van")}
_REVOLUTION_S = 0.1
_MAX_ASPECT_RATIO_ERROR = 0.02


class Kitti(RecordedSource, CameraSelectingSource):
    """The reader of `data=kitti`.

    Args:
        root: Holds the date directories.
        split: "train", "val" (the Eigen split's test drives), "all", or a list of drives.
        cameras: `image_02` (left), `image_03` (right) or both. The first is the reference camera.
        classes: For each box class, the tracklet types that it includes.
        box_range: Minimum xyz and maximum xyz of the detection range, in metres in the vehicle frame.
        splits_dir: Holds `<split>_files.txt`, whose frames are then the split's keyframes.
        depth_dir: The depth benchmark's annotated maps, which then replace the projected scans.
    """

    point_classes: tuple[str, ...] = ()

    def __init__(
        self,
        root: str | Path,
        split: str | Sequence[str],
        cameras: Sequence[str] = CAMERA_NAMES[:1],
        classes: Mapping[str, Sequence[str]] = _DEFAULT_CLASSES,
        box_range: Sequence[float] = (0.0, -25.0, -3.0, 55.0, 25.0, 5.0),
        splits_dir: str | Path | None = None,
        depth_dir: str | Path | None = None,
    ) -> None:
        classes = {name: kinds for name, kinds in classes.items() if kinds}
        self.spec = LabelSpec(tuple(classes), validate_box_range(box_range))
        self._labels_by_type = _make_labels_by_type(classes)
        self._drive_paths = find_drives(Path(root).expanduser().resolve())
        splits_directory = Path(splits_dir).expanduser() if splits_dir else None
        self._selection = select_drives(list(self._drive_paths), split, splits_directory)
        self.protocol = {
            "dataset": "kitti",
            "split": split if isinstance(split, str) else ", ".join(self._selection),
            "clips": len(self._selection),
            "depth": "the depth benchmark's maps" if depth_dir else "one LiDAR scan",
            "boxes": "tracklets in view of a camera",
            "box_classes": "; ".join(f"{name}: {', '.join(kinds)}" for name, kinds in classes.items()),
        }
        self.open_clips(cameras)
        self.depth_directories = _find_depth_directories(Path(depth_dir).expanduser(), self.drives) if depth_dir else []
        is_present: dict[LabelKind, bool] = {
            "depth": bool(depth_dir) or any(drive.has_scan.any() for drive in self.drives),
            "boxes": any(drive.tracklet_path.is_file() for drive in self.drives),
        }
        self.offers = [kind for kind, is_kind_present in is_present.items() if is_kind_present]
        log_left_out(self.protocol)

    def open_clips(self, cameras: Sequence[str] | None) -> None:
        self.camera_names = select_camera_names(CAMERA_NAMES[:1] if cameras is None else cameras, CAMERA_NAMES)
        paths = [self._drive_paths[name] for name in self._selection]
        rigs = {date: read_rig(date, self.camera_names) for date in sorted({path.parent for path in paths})}
        other_label = len(self.spec.box_classes)
        self.drives = [
            KittiDrive(path, rigs[path.parent], self.camera_names, self._labels_by_type, other_label) for path in paths
        ]
        self.clips = [
            Clip(name, drive.times_us, _find_keyframes(drive, keyframe_numbers))
            for drive, (name, keyframe_numbers) in zip(self.drives, self._selection.items(), strict=True)
        ]
        for drive in self.drives:
            _validate_image_sizes(drive)
        self.protocol = self.protocol | {"cameras": ", ".join(self.camera_names)}
        self.protocol.pop("frames_left_out", None)
        if left_out_count := sum(drive.left_out_count for drive in self.drives):
            self.protocol["frames_left_out"] = f"{left_out_count} without OXTS or without an image from every camera"

    def rig(self, clip: int) -> Rig:
        return self.drives[clip].rig

    def frame(self, clip: int, frame: int) -> Frame:
        drive = self.drives[clip]
        time_us = int(drive.times_us[frame])
        global_from_vehicle = torch.from_numpy(drive.global_from_vehicle[frame])
        exposures_us = torch.full((len(self.camera_names),), time_us)
        return Frame(exposures_us, time_us, global_from_vehicle @ drive.rig.vehicle_from_camera, global_from_vehicle)

    def images(self, clip: int, frames: Sequence[int], size: tuple[int, int]) -> UInt8[Tensor, "t c 3 height width"]:
        cameras = range(len(self.camera_names))
        paths = [self.drives[clip].get_image_path(camera, frame) for frame in frames for camera in cameras]
        return torch.stack([read_image(path, size) for path in paths]).unflatten(0, (len(frames), -1))

    def depth(self, clip: int, frame: int, size: tuple[int, int]) -> Float32[Tensor, "c h w"]:
        if not self.depth_directories:
            return super().depth(clip, frame, size)
        name = f"{self.drives[clip].frame_numbers[frame]:010d}.png"
        paths = [self.depth_directories[clip] / camera_name / name for camera_name in self.camera_names]
        return torch.stack([_read_depth_map(path, size) if path.is_file() else torch.zeros(size) for path in paths])

    def boxes(self, clip: int, frame: int) -> Boxes | None:
        boxes = self._get_all_boxes(clip, frame)
        if boxes is None:
            return None
        return boxes[(boxes.label < len(self.spec.box_classes)) & find_boxes_in_view(boxes, self.rig(clip))]

    def frame_scan(self, clip: int, frame: int) -> Scan | None:
        """Return the scan without motion compensation, which is how KITTI's depth benchmarks project it."""
        drive = self.drives[clip]
        if not drive.has_scan[frame]:
            return None
        assert drive.rig.vehicle_from_lidar is not None
        vehicle_from_lidar = drive.rig.vehicle_from_lidar.float()
        return Scan(
            time_us=int(drive.times_us[frame]),
            global_from_vehicle=torch.from_numpy(drive.global_from_vehicle[frame]),
            origin=vehicle_from_lidar[:3, 3],
            points=transform_points(vehicle_from_lidar, torch.from_numpy(drive.read_scan_points(frame))),
        )

    def scan_times(self, clip: int) -> Int64[np.ndarray, "scans"]:
        """See `LidarSource`."""
        return self.drives[clip].times_us[self.drives[clip].has_scan]

    def scan(self, clip: int, index: int) -> Scan:
        """See `LidarSource`. The Velodyne turns clockwise, and triggers the cameras when it faces forward."""
        frame = int(np.flatnonzero(self.drives[clip].has_scan)[index])
        scan = self.frame_scan(clip, frame)
        assert scan is not None
        x, y, _ = (scan.points - scan.origin).unbind(-1)
        offsets = -torch.atan2(y, x) * (_REVOLUTION_S / math.tau)
        linear_velocity, angular_velocity = self.drives[clip].pose_timeline.compute_twist(scan.time_us)
        velocity = linear_velocity + torch.linalg.cross(angular_velocity[None], scan.points)
        points = scan.points + offsets[:, None] * velocity
        return scan.replace(points=points, offsets=offsets, boxes=self._get_all_boxes(clip, frame))

    def list_clip_files(self, clip: int) -> dict[str, list[Path]]:
        drive = self.drives[clip]
        frames = range(len(drive.times_us))
        cameras = range(len(self.camera_names))
        return {
            "images": [drive.get_image_path(camera, frame) for camera in cameras for frame in frames],
            "lidar": [drive.get_scan_path(frame) for frame in frames if drive.has_scan[frame]],
            "depth": sorted(self.depth_directories[clip].glob("*/*.png")) if self.depth_directories else [],
            "poses": drive.oxts_paths,
            "boxes": [drive.tracklet_path],
        }

    def _get_all_boxes(self, clip: int, frame: int) -> Boxes | None:
        """Return the frame's boxes of every type; those in no class have the label `len(spec.box_classes)`."""
        drive = self.drives[clip]
        if drive.box_timeline is None:
            return None
        global_from_vehicle = torch.from_numpy(drive.global_from_vehicle[frame])
        return drive.box_timeline.get_boxes_at(int(drive.times_us[frame]), 0, global_from_vehicle, extrapolate=False)


def _make_labels_by_type(classes: Mapping[str, Sequence[str]]) -> dict[str, int]:
    labels_by_type: dict[str, int] = {}
    for label, object_types in enumerate(classes.values()):
        for object_type in [object_types] if isinstance(object_types, str) else object_types:
            if object_type not in OBJECT_TYPES:
                raise make_unknown_choice_error("tracklet type in data.classes", object_type, OBJECT_TYPES)
            if labels_by_type.setdefault(object_type, label) != label:
                raise UserError(f"data.classes lists the type {object_type} in more than one class.")
    return labels_by_type


def _find_keyframes(drive: KittiDrive, keyframe_numbers: set[int] | None) -> np.ndarray:
    if keyframe_numbers is None:
        return np.ones(len(drive.frame_numbers), bool)
    if missing_numbers := sorted(keyframe_numbers.difference(drive.frame_numbers.tolist())):
        raise UserError(f"{drive.path} lacks {len(missing_numbers)} frames of the split, such as {missing_numbers[0]}.")
    return np.isin(drive.frame_numbers, list(keyframe_numbers))


def _validate_image_sizes(drive: KittiDrive) -> None:
    """Images may be scaled after calibration, but another aspect ratio means that they are cropped or unrectified."""
    for index, camera in enumerate(drive.rig.cameras):
        path = drive.get_image_path(index, 0)
        with wrap_read_errors(path, "an image"), Image.open(path) as image:
            width, height = image.size
        if abs(width * camera.height / (height * camera.width) - 1) > _MAX_ASPECT_RATIO_ERROR:
            raise UserError(f"{path} is {width}x{height}, but the calibration has {camera.width}x{camera.height}.")


def _find_depth_directories(root: Path, drives: Sequence[KittiDrive]) -> list[Path]:
    directories = []
    for drive in drives:
        candidates = [root / part / drive.path.name / "proj_depth" / "groundtruth" for part in ("train", "val", "")]
        existing = [path for path in candidates if path.is_dir()]
        if not existing:
            raise UserError(f"data.depth_dir={root} has no {{train,val}}/{drive.path.name}/proj_depth/groundtruth.")
        directories.append(existing[0])
    return directories


def _read_depth_map(path: Path, size: tuple[int, int]) -> Float32[Tensor, "h w"]:
    """Resize by z-buffering the measured pixels, since sampling would drop most of a sparse map."""
    with wrap_read_errors(path, "a depth map"), Image.open(path) as image:
        if image.mode not in ("I;16", "I"):
            raise UserError(f"{path} must be a 16-bit greyscale PNG, got the mode {image.mode}.")
        depth = torch.from_numpy(decode_depth(np.array(image, np.uint16)))
    rows, columns = depth.nonzero().T
    x = (columns + 0.5) * (size[1] / depth.shape[1]) - 0.5
    y = (rows + 0.5) * (size[0] / depth.shape[0]) - 0.5
    return rasterise_nearest_depth(torch.stack([x, y], -1), depth[rows, columns], size)
