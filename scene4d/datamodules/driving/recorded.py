"""The base class of datasets on disk: it assembles a window's sample from global poses, scans and boxes."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, cast

import numpy as np
import torch
from jaxtyping import Bool, Float32, Float64, Int64, UInt8
from torch import Tensor

from scene4d.datamodules.driving.fingerprints import fingerprint_rounded, fingerprint_sensor_files
from scene4d.datamodules.driving.lidar import Scan
from scene4d.datamodules.driving.pixels import (
    compute_apparent_velocity,
    project_rolling_shutter,
    rasterise_nearest_depth,
)
from scene4d.datamodules.driving.source import ALL_LABEL_KINDS, DrivingSource, LabelKind, select_evenly_spaced
from scene4d.datamodules.driving.timeline import PoseTimeline
from scene4d.geometry.boxes import Boxes
from scene4d.geometry.cameras import Camera
from scene4d.geometry.se3_torch import invert_pose, transform_points
from scene4d.io.driving import DrivingSample
from scene4d.io.provenance import fingerprint_path, fingerprint_values

_SENSOR_FILE_KINDS = ("images", "lidar", "depth", "semantics")
_FINGERPRINT_FRAME_COUNT = 3
_FINGERPRINT_IMAGE_SIZE = (16, 16)
_VALIDATED_CLIP_COUNT = 3


@dataclass(frozen=True)
class Rig:
    """A clip's calibration."""

    cameras: Sequence[Camera]  # each at its recorded size
    vehicle_from_camera: Float64[Tensor, "c 4 4"]
    vehicle_from_grid: Float64[Tensor, "4 4"] | None = None  # None if occupancy lies in the vehicle frame
    vehicle_from_lidar: Float64[Tensor, "4 4"] | None = None  # optional; rig validation tests it against the scans

    def resize_cameras(self, size: tuple[int, int]) -> Camera:
        """Return the [c] cameras for images of `size` (height, width)."""
        return Camera.stack([camera.resize(size[1], size[0]) for camera in self.cameras])


@dataclass(frozen=True)
class Frame:
    """The times and poses of one timestamp. The poses are None in a recording without any."""

    exposures_us: Int64[Tensor, "c"]  # of each image's centre
    label_us: int  # the time of the boxes, the occupancy and `global_from_vehicle`
    global_from_camera: Float64[Tensor, "c 4 4"] | None
    global_from_vehicle: Float64[Tensor, "4 4"] | None
    motion: Float32[Tensor, "2 3"] | None = None  # linear and angular velocity in the vehicle frame

    @classmethod
    def from_pose_timeline(
        cls, poses: PoseTimeline | None, exposures_us: Int64[np.ndarray, "c"], rig: Rig, label_us: int | None = None
    ) -> Self:
        """Interpolate each camera's pose at its exposure. `label_us` defaults to the reference camera's exposure."""
        label_us = int(exposures_us[0]) if label_us is None else label_us
        if poses is None:
            return cls(torch.tensor(exposures_us), label_us, None, None)
        global_from_vehicle = poses(np.append(exposures_us, label_us))
        return cls(
            exposures_us=torch.tensor(exposures_us),
            label_us=label_us,
            global_from_camera=global_from_vehicle[:-1] @ rig.vehicle_from_camera,
            global_from_vehicle=global_from_vehicle[-1],
            motion=poses.compute_twist(label_us),
        )


class RecordedSource(DrivingSource):
    """A dataset on disk. A subclass reads single records, and overrides the readers of the labels in `offers`.

    In every method `clip` is an index into `clips`, `frame` an index into that clip, and `size` is (height, width).
    """

    offers: Collection[LabelKind] = ()
    max_fingerprinted_files = 64  # per clip and sensor kind; of the other files, only the size is hashed

    @abstractmethod
    def rig(self, clip: int) -> Rig:
        """Return the calibration."""

    @abstractmethod
    def frame(self, clip: int, frame: int) -> Frame:
        """Return the times and poses."""

    @abstractmethod
    def images(self, clip: int, frames: Sequence[int], size: tuple[int, int]) -> UInt8[Tensor, "t c 3 height width"]:
        """Read RGB images, resized to `size`."""

    def readout(self, clip: int) -> Float32[Tensor, "c 2"]:
        """Return the rolling shutter: seconds from each image's left edge to its right, and from top to bottom."""
        return torch.zeros(len(self.get_camera_names(clip)), 2)

    def get_image_sizes(self, clip: int) -> list[tuple[int, int]]:
        return [(camera.height, camera.width) for camera in self.rig(clip).cameras]

    def frame_scan(self, clip: int, frame: int) -> Scan | None:
        """Read the LiDAR scan from which `depth` is projected, or return None if the frame has none."""
        return None

    def boxes(self, clip: int, frame: int) -> Boxes | None:
        """Read the ground-truth boxes in the vehicle frame, or return None if the frame is not annotated."""
        return None

    def semantics(self, clip: int, frame: int, size: tuple[int, int]) -> UInt8[Tensor, "c h w"]:
        """Read indices into `IMAGE_CLASSES`, or `IGNORE_LABEL`."""
        raise NotImplementedError

    def occupancy(self, clip: int, frame: int) -> UInt8[Tensor, "x y z"]:
        """Read `FREE_LABEL`, class + 1 or `IGNORE_LABEL` for each voxel of `spec.grid`."""
        raise NotImplementedError

    def depth(self, clip: int, frame: int, size: tuple[int, int]) -> Float32[Tensor, "c h w"]:
        """Return z-depth in metres, 0 where it is missing. By default it is projected from `frame_scan`."""
        return self.project_scan(clip, frame, self.frame_scan(clip, frame), size)

    def project_scan(self, clip: int, frame: int, scan: Scan | None, size: tuple[int, int]) -> Float32[Tensor, "c h w"]:
        """Return the sparse z-depth of `scan`, with each camera's pose at its own exposure time."""
        depth = torch.zeros(len(self.get_camera_names(clip)), *size)
        if scan is None:
            return depth
        record = self.frame(clip, frame)
        rig = self.rig(clip)
        cameras = rig.resize_cameras(size)
        readout = self.readout(clip)
        camera_from_vehicle = invert_pose(rig.vehicle_from_camera).float()
        cameras_from_scan = self.compute_cameras_from_scan(clip, frame, scan).float()
        for index, camera_from_scan in enumerate(cameras_from_scan):
            is_in_front = scan.points @ camera_from_scan[2, :3] + camera_from_scan[2, 3] > 0
            points = transform_points(camera_from_scan, scan.points[is_in_front])
            velocity = torch.zeros_like(points)
            if record.motion is not None:
                velocity = compute_apparent_velocity(points, record.motion, camera_from_vehicle[index])
            pixels, points, is_visible = project_rolling_shutter(cameras[index], points, velocity, readout[index])
            depth[index] = rasterise_nearest_depth(pixels[is_visible], points[is_visible, 2], size)
        return depth

    def compute_cameras_from_scan(self, clip: int, frame: int, scan: Scan) -> Float64[Tensor, "c 4 4"]:
        """Return the transform of `scan.points` into each camera. Without poses, the vehicle is taken as static."""
        global_from_camera = self.frame(clip, frame).global_from_camera
        if global_from_camera is None:
            return invert_pose(self.rig(clip).vehicle_from_camera)
        return invert_pose(global_from_camera) @ scan.global_from_vehicle

    def load(
        self, clip: int, frames: Sequence[int], size: tuple[int, int], labels: Collection[LabelKind] = ALL_LABEL_KINDS
    ) -> DrivingSample:
        frames = [int(frame) for frame in frames]
        rig = self.rig(clip)
        records = [self.frame(clip, frame) for frame in frames]
        exposures_us = torch.stack([record.exposures_us for record in records])
        start_us = exposures_us[0, 0]
        sample = DrivingSample(
            images=self.images(clip, frames, size),
            camera=rig.resize_cameras(size),
            vehicle_from_camera=rig.vehicle_from_camera.float(),
            times=(exposures_us - start_us) / 1e6,
            label_times=(torch.tensor([record.label_us for record in records]) - start_us) / 1e6,
            start_us=start_us,
            clip=torch.tensor(clip),
            frames=torch.tensor(frames),
        )
        if (global_from_world := records[0].global_from_vehicle) is not None:
            world_from_global = invert_pose(global_from_world)
            global_from_camera = torch.stack([cast(Tensor, record.global_from_camera) for record in records])
            global_from_vehicle = torch.stack([cast(Tensor, record.global_from_vehicle) for record in records])
            sample.global_from_world = global_from_world
            sample.world_from_camera = (world_from_global @ global_from_camera).float()
            sample.world_from_vehicle = (world_from_global @ global_from_vehicle).float()
        if rig.vehicle_from_grid is not None:
            sample.vehicle_from_grid = rig.vehicle_from_grid.float()

        enabled_labels = set(labels) & set(self.offers)
        dense_size = (size[0] // 2, size[1] // 2)
        if "depth" in enabled_labels:
            sample.depth = torch.stack([self.depth(clip, frame, dense_size) for frame in frames])
        if "semantics" in enabled_labels:
            sample.semantics = torch.stack([self.semantics(clip, frame, dense_size) for frame in frames])
        if "boxes" in enabled_labels:
            frame_boxes = [self.boxes(clip, frame) for frame in frames]
            sample.has_boxes = torch.tensor([boxes is not None for boxes in frame_boxes])
            sample.boxes = Boxes.stack([Boxes.empty() if boxes is None else boxes for boxes in frame_boxes])
        if "occupancy" in enabled_labels:
            sample.occupancy = torch.stack([self.occupancy(clip, frame) for frame in frames])
        return sample

    def list_clip_files(self, clip: int) -> dict[str, list[Path]]:
        """Return a clip's files by kind, for its fingerprint.

        The kinds "images", "lidar", "depth" and "semantics" are sampled. Others, such as "poses", "boxes" and
        "calibration", are read in full. Without an override, the fingerprint decodes three frames instead.
        """
        return {}

    def compute_clip_fingerprint(self, clip: int) -> dict[str, str]:
        fingerprints = {}
        for kind, paths in self.list_clip_files(clip).items():
            if kind in _SENSOR_FILE_KINDS:
                fingerprints[kind] = fingerprint_sensor_files(paths, self.max_fingerprinted_files)
            else:
                fingerprints[kind] = fingerprint_values([fingerprint_path(path) for path in paths])
        fingerprints = fingerprints or self._fingerprint_decoded_frames(clip)
        clip_info = self.clips[clip]
        fingerprints["timestamps"] = fingerprint_values(np.asarray(clip_info.times_us)[clip_info.is_keyframe])
        fingerprints["calibration"] = fingerprint_values(self.fingerprint_rig(clip), fingerprints.get("calibration"))
        return fingerprints

    def fingerprint_rig(self, clip: int) -> str:
        """Hash the camera names, lenses, extrinsics and rolling shutter."""
        rig = self.rig(clip)
        lenses = [(camera.lens, int(camera.width), int(camera.height)) for camera in rig.cameras]
        parameters = [torch.cat([camera.intrinsics, camera.distortion]) for camera in rig.cameras]
        numbers = fingerprint_rounded(*parameters, rig.vehicle_from_camera, rig.vehicle_from_lidar, self.readout(clip))
        return fingerprint_values(self.get_camera_names(clip), lenses, numbers)

    def select_clips_to_validate(self) -> list[int]:
        """Return the clips whose calibration `validate_sources` tests against their data."""
        first_clips = [group[0] for group in self.group_clips_by_rig()]
        return sorted({*select_evenly_spaced(len(self.clips), _VALIDATED_CLIP_COUNT), *first_clips})

    def validate_files(self) -> None:
        """Raise a `UserError` if the download is incomplete in a way that opening the source does not detect."""

    def _fingerprint_decoded_frames(self, clip: int) -> dict[str, str]:
        frames = select_evenly_spaced(len(self.clips[clip].times_us), _FINGERPRINT_FRAME_COUNT)
        scans = [self.frame_scan(clip, frame) for frame in frames]
        frame_boxes = [self.boxes(clip, frame) for frame in frames]
        return {
            "images": fingerprint_values(self.images(clip, frames, _FINGERPRINT_IMAGE_SIZE)),
            "poses": fingerprint_rounded(*(self.frame(clip, frame).global_from_vehicle for frame in frames)),
            "lidar": fingerprint_values([len(scan.points) for scan in scans if scan is not None]),
            "boxes": fingerprint_rounded(*(boxes.size for boxes in frame_boxes if boxes is not None)),
        }


def find_boxes_in_view(boxes: Boxes, rig: Rig) -> Bool[Tensor, "n"]:
    """Return whether each of the [n] vehicle-frame `boxes` has a corner or its centre in any camera's image."""
    keypoints = torch.cat([boxes.compute_corners(), boxes.centre[:, None]], 1)
    is_in_view = torch.zeros(len(keypoints), dtype=torch.bool)
    for camera, camera_from_vehicle in zip(rig.cameras, invert_pose(rig.vehicle_from_camera).float(), strict=True):
        _, is_keypoint_visible = camera.project(transform_points(camera_from_vehicle, keypoints))
        is_in_view |= is_keypoint_visible.any(-1)
    return is_in_view
