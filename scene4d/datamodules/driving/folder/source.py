"""A user's own recordings: `<root>/<split>/<clip>/`, with any number of cameras and every label optional."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float32, Int64, UInt8
from torch import Tensor

from scene4d.datamodules.driving.folder.arrays import read_array, read_scan_points
from scene4d.datamodules.driving.folder.clip import MAX_LABEL_OFFSET_US, ClipDirectory
from scene4d.datamodules.driving.folder.rig import read_rig
from scene4d.datamodules.driving.folder.timestamps import FileStream
from scene4d.datamodules.driving.frame_association import MAX_FRAME_OFFSET_US, describe_left_out_frames
from scene4d.datamodules.driving.lidar import Scan
from scene4d.datamodules.driving.pixels import read_image, read_mask, resize_labels
from scene4d.datamodules.driving.recorded import Frame, RecordedSource, Rig, find_boxes_in_view
from scene4d.datamodules.driving.selection import (
    Split,
    describe_selection,
    describe_split,
    find_split_clips,
    log_left_out,
    select_rig_cameras,
    validate_box_range,
)
from scene4d.datamodules.driving.source import CameraSelectingSource, Clip, LabelKind, select_evenly_spaced
from scene4d.geometry.boxes import Boxes
from scene4d.geometry.se3_torch import transform_points
from scene4d.io.driving import IGNORE_LABEL, LabelSpec
from scene4d.io.provenance import fingerprint_values
from scene4d.utils.errors import UserError

_MAX_VALIDATED_CLIP_COUNT = 32


class RigFolder(RecordedSource, CameraSelectingSource):
    """The reader of `data=folder`.

    Args:
        root: Holds `rig.yaml` and a directory for each split.
        split: The name of one of those directories, or a list of clips.
        box_range: Minimum xyz and maximum xyz of the detection range, in metres in the vehicle frame.
        cameras: Each clip is read with those of these cameras that it has, the reference first; None reads all.
    """

    point_classes: tuple[str, ...] = ()
    max_fingerprinted_files = 1024

    def __init__(
        self,
        root: str | Path,
        split: Split,
        box_range: Sequence[float] = LabelSpec.box_range,
        cameras: Sequence[str] | None = None,
    ) -> None:
        self.box_range = validate_box_range(box_range)
        self.root = Path(root).expanduser().resolve()
        self.split = split
        self.open_clips(cameras)
        log_left_out(self.protocol)

    def open_clips(self, cameras: Sequence[str] | None) -> None:
        clip_paths = find_split_clips(self.root, self.split, _find_clip_paths)
        if not clip_paths:
            raise UserError(
                f"{self.root}/{self.split} must hold a directory for each clip, with images/<camera>/ inside."
            )
        rig_paths = [(path if (path / "rig.yaml").is_file() else self.root) / "rig.yaml" for path in clip_paths]
        rig_files = {path: read_rig(path) for path in dict.fromkeys(rig_paths)}
        rigs = [tuple(rig_files[path].cameras) for path in rig_paths]
        self.camera_names, selected_rigs = select_rig_cameras(cameras, rigs)
        self.clip_directories = []
        for clip_path, rig_path, names in zip(clip_paths, rig_paths, selected_rigs, strict=True):
            if names:
                self.clip_directories.append(ClipDirectory(clip_path, rig_files[rig_path].select_cameras(names)))
                _validate_clips_match(self.clip_directories[0], self.clip_directories[-1])
        self.spec = LabelSpec(self.clip_directories[0].rig.classes, self.box_range)
        self.clips = [_make_clip(directory) for directory in self.clip_directories]
        self.offers = _find_label_kinds(self.clip_directories)
        self.protocol = self._describe_protocol() | describe_selection(self.camera_names, rigs)

    def get_camera_names(self, clip: int) -> tuple[str, ...]:
        return tuple(self.clip_directories[clip].rig.cameras)

    def group_clips_by_rig(self) -> list[list[int]]:
        """A batch also has one lens model."""
        groups: dict[tuple[str, ...], list[int]] = {}
        for clip, directory in enumerate(self.clip_directories):
            lens = next(iter(directory.rig.cameras.values())).lens
            groups.setdefault((lens, *directory.rig.cameras), []).append(clip)
        return list(groups.values())

    def rig(self, clip: int) -> Rig:
        rig_file = self.clip_directories[clip].rig
        vehicle_from_lidar = rig_file.vehicle_from_lidar
        return Rig(
            cameras=list(rig_file.cameras.values()),
            vehicle_from_camera=torch.from_numpy(rig_file.vehicle_from_camera),
            vehicle_from_lidar=None if vehicle_from_lidar is None else torch.from_numpy(vehicle_from_lidar),
        )

    def readout(self, clip: int) -> Float32[Tensor, "c 2"]:
        return torch.from_numpy(self.clip_directories[clip].rig.readout).float()

    def frame(self, clip: int, frame: int) -> Frame:
        directory = self.clip_directories[clip]
        return Frame.from_pose_timeline(directory.poses, directory.exposures_us[frame], self.rig(clip))

    def images(self, clip: int, frames: Sequence[int], size: tuple[int, int]) -> UInt8[Tensor, "t c 3 height width"]:
        directory = self.clip_directories[clip]
        paths = [
            stream.get_path(index)
            for frame in frames
            for stream, index in zip(directory.image_streams, directory.image_indices[frame], strict=True)
        ]
        return torch.stack([read_image(path, size) for path in paths]).unflatten(0, (len(frames), -1))

    def depth(self, clip: int, frame: int, size: tuple[int, int]) -> Float32[Tensor, "c h w"]:
        """A camera's depth map overrides the projected scan."""
        depth = super().depth(clip, frame, size)
        for camera, path in self._find_label_files(clip, frame, self.clip_directories[clip].depth_streams).items():
            depth[camera] = resize_labels(torch.from_numpy(read_array(path)), size).nan_to_num(0, 0, 0).clamp(min=0)
        return depth

    def semantics(self, clip: int, frame: int, size: tuple[int, int]) -> UInt8[Tensor, "c h w"]:
        semantics = torch.full((len(self.get_camera_names(clip)), *size), IGNORE_LABEL, dtype=torch.uint8)
        for camera, path in self._find_label_files(clip, frame, self.clip_directories[clip].semantics_streams).items():
            semantics[camera] = read_mask(path, size)
        return semantics

    def boxes(self, clip: int, frame: int) -> Boxes | None:
        """Boxes outside every camera's image are left out, since no prediction could find them."""
        if not self.clips[clip].is_keyframe[frame]:
            return None
        boxes = self.clip_directories[clip].get_boxes_at(int(self.clips[clip].times_us[frame]))
        return None if boxes is None else boxes[find_boxes_in_view(boxes, self.rig(clip))]

    def frame_scan(self, clip: int, frame: int) -> Scan | None:
        stream = self.clip_directories[clip].lidar_stream
        index = stream.find_nearest(self.clips[clip].times_us[frame], MAX_FRAME_OFFSET_US)
        return None if index is None else self._read_scan(clip, index)

    def scan_times(self, clip: int) -> Int64[np.ndarray, "scans"]:
        """See `LidarSource`."""
        return self.clip_directories[clip].lidar_stream.times_us

    def scan(self, clip: int, index: int) -> Scan:
        """See `LidarSource`."""
        if self.clip_directories[clip].poses is None:
            raise UserError(f"Accumulating the scans of {self.clip_directories[clip].path} needs poses.txt.")
        return self._read_scan(clip, index)

    def list_clip_files(self, clip: int) -> dict[str, list[Path]]:
        directory = self.clip_directories[clip]
        streams = {
            "images": directory.image_streams,
            "lidar": [directory.lidar_stream],
            "depth": directory.depth_streams,
            "semantics": directory.semantics_streams,
        }
        paths = {kind: [path for stream in group for path in stream.list_paths()] for kind, group in streams.items()}
        return paths | {"poses": [directory.path / "poses.txt"], "boxes": [directory.path / "boxes.csv"]}

    def fingerprint_rig(self, clip: int) -> str:
        rig_file = self.clip_directories[clip].rig
        settings = (rig_file.lidar_column_count, rig_file.classes, rig_file.yaw_unit or "rad")
        return fingerprint_values(super().fingerprint_rig(clip), settings)

    def select_clips_to_validate(self) -> list[int]:
        """Evenly spaced clips, and the first clip with each distinct calibration."""
        first_clips: dict[str, int] = {}
        for clip in range(len(self.clips)):
            first_clips.setdefault(self.fingerprint_rig(clip), clip)
        clips = sorted({*super().select_clips_to_validate(), *first_clips.values()})
        clips = [clip for clip in clips if self.clip_directories[clip].rig.check_calibration]
        return [clips[index] for index in select_evenly_spaced(len(clips), _MAX_VALIDATED_CLIP_COUNT)]

    def _read_scan(self, clip: int, index: int) -> Scan:
        directory = self.clip_directories[clip]
        time_us = int(directory.lidar_stream.times_us[index])
        vehicle_from_lidar = torch.tensor(directory.rig.vehicle_from_lidar).float()
        lidar_points = torch.from_numpy(read_scan_points(directory.lidar_stream.get_path(index), directory.rig))
        return Scan(
            time_us=time_us,
            global_from_vehicle=directory.get_vehicle_pose(time_us),
            origin=vehicle_from_lidar[:3, 3],
            points=transform_points(vehicle_from_lidar, lidar_points),
            boxes=directory.get_boxes_at(time_us),
        )

    def _describe_protocol(self) -> dict[str, Any]:
        directories = self.clip_directories
        protocol: dict[str, Any] = {"dataset": "folder", **describe_split(self.split), "clips": len(self.clips)}
        if "boxes" in self.offers:
            protocol["boxes"] = "those in view of a camera"
        if any(len(directory.lidar_stream) and directory.poses is None for directory in directories):
            protocol["depth"] = "one LiDAR scan, without motion compensation"
        left_out_counts = sum((Counter(directory.left_out_counts) for directory in directories), Counter())
        if left_out_counts:
            protocol["frames_left_out"] = describe_left_out_frames(left_out_counts)
        if not all(directory.rig.check_calibration for directory in directories):
            protocol["check_calibration"] = False
        return protocol

    def _find_label_files(self, clip: int, frame: int, streams: list[FileStream]) -> dict[int, Path]:
        """Return the frame's file in each camera's stream, by camera index, where it has one."""
        paths = {}
        for camera, exposure_us in enumerate(self.clip_directories[clip].exposures_us[frame]):
            index = streams[camera].find_nearest(exposure_us, MAX_LABEL_OFFSET_US)
            if index is not None:
                paths[camera] = streams[camera].get_path(index)
        return paths


def _make_clip(directory: ClipDirectory) -> Clip:
    split = directory.path.parent.name
    return Clip(f"{split}/{directory.path.name}", directory.exposures_us[:, 0], directory.is_keyframe, split)


def _find_label_kinds(directories: list[ClipDirectory]) -> list[LabelKind]:
    is_present: dict[LabelKind, bool] = {
        "depth": any(len(stream) for clip in directories for stream in (clip.lidar_stream, *clip.depth_streams)),
        "semantics": any(len(stream) for clip in directories for stream in clip.semantics_streams),
        "boxes": any(clip.box_table for clip in directories),
    }
    return [kind for kind, is_kind_present in is_present.items() if is_kind_present]


def _find_clip_paths(directory: Path) -> dict[str, Path]:
    if (directory / "images").is_dir():  # a clip, not a split
        return {}
    return {path.name: path for path in sorted(directory.glob("[!.]*")) if path.is_dir()}


def _validate_clips_match(first: ClipDirectory, other: ClipDirectory) -> None:
    """The clips of a split have the same kinds of label."""

    def describe_clip(directory: ClipDirectory) -> dict[str, object]:
        return {
            "classes": list(directory.rig.classes),
            "poses.txt": "absent" if directory.poses is None else "present",
        }

    expected = describe_clip(first)
    for key, value in describe_clip(other).items():
        if value != expected[key]:
            raise UserError(f"The clips differ in {key}: {value} in {other.path}, but {expected[key]} in {first.path}.")
