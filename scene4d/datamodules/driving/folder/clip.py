"""One clip's files, associated into frames by the times in their names."""

from decimal import Decimal
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Bool, Float64, Int64
from PIL import Image
from torch import Tensor

from scene4d.datamodules.driving.folder.arrays import validate_column_count
from scene4d.datamodules.driving.folder.box_table import BoxTable, read_box_table
from scene4d.datamodules.driving.folder.rig import RigFile
from scene4d.datamodules.driving.folder.timestamps import (
    FileStream,
    convert_to_microseconds,
    validate_clock,
)
from scene4d.datamodules.driving.frame_association import (
    MAX_FRAME_OFFSET_US,
    associate_images,
    describe_left_out_frames,
)
from scene4d.datamodules.driving.timeline import PoseTimeline
from scene4d.geometry.boxes import Boxes
from scene4d.geometry.cameras import Camera
from scene4d.io.trajectory import find_nearest_times, read_trajectory
from scene4d.utils.errors import UserError

MAX_LABEL_OFFSET_US = 1_000  # between an image and its depth map or mask
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp")
_MAX_ASPECT_RATIO_ERROR = 0.02


class ClipDirectory:
    """The files of one clip.

    A frame is a reference image with the nearest image of every other camera. It is left out if it lacks a camera,
    or if it lies outside the poses or in a gap between them.

    Attributes:
        image_indices: [frames, c] indices into `image_streams`.
        exposures_us: [frames, c] times of those images.
        is_keyframe: [frames] with boxes, whether the frame is the nearest to an annotated time; otherwise True.
        left_out_counts: The number of reference images that make no frame, by cause.
    """

    def __init__(self, path: Path, rig: RigFile) -> None:
        self.path = path
        self.rig = rig
        self.image_streams = self._open_image_streams()
        reference_times_us = self.image_streams[0].times_us
        self.depth_streams = self._open_label_streams("depth", ".npy")
        self.semantics_streams = self._open_label_streams("semantics", ".png")
        self.poses = self._read_poses(reference_times_us)
        self.lidar_stream = self._open_lidar_stream(reference_times_us)

        self.image_indices, self.left_out_counts = self._associate_images()
        self.exposures_us = self._get_exposure_times(self.image_indices)
        self.box_table: BoxTable | None = None
        if (path / "boxes.csv").is_file():
            self.box_table = read_box_table(path / "boxes.csv", rig, self.poses, reference_times_us)
        self.is_keyframe = self._select_keyframes()

    def get_vehicle_pose(self, time_us: int) -> Float64[Tensor, "4 4"]:
        """Return `global_from_vehicle`, or the identity in a clip without poses."""
        return self.poses([time_us])[0] if self.poses else torch.eye(4, dtype=torch.float64)

    def get_boxes_at(self, time_us: int) -> Boxes | None:
        """Return the boxes of the nearest annotated time, moved to `time_us` and in its vehicle frame, or None."""
        if self.box_table is None:
            return None
        annotated_times_us = self.box_table.annotated_times_us
        (index,) = find_nearest_times(annotated_times_us, np.array([time_us]), MAX_FRAME_OFFSET_US)
        if index < 0:
            return None
        global_from_vehicle = self.get_vehicle_pose(time_us)
        tolerance_us = abs(annotated_times_us[index] - time_us)
        return self.box_table.timeline.get_boxes_at(time_us, tolerance_us, global_from_vehicle, extrapolate=True)

    def _open_image_streams(self) -> list[FileStream]:
        streams: list[FileStream] = []
        for name, camera in self.rig.cameras.items():
            reference_times_us = streams[0].times_us if streams else None
            stream = FileStream(self.path / "images" / name, _IMAGE_SUFFIXES, self.rig, reference_times_us)
            if not len(stream):
                raise UserError(f"{stream.directory} has no images ({', '.join(_IMAGE_SUFFIXES)}).")
            _validate_aspect_ratio(stream, camera, self.rig)
            streams.append(stream)
        return streams

    def _open_label_streams(self, kind: str, suffix: str) -> list[FileStream]:
        streams = []
        for name, images in zip(self.rig.cameras, self.image_streams, strict=True):
            stream = FileStream(self.path / kind / name, (suffix,), self.rig, images.times_us)
            if len(stream) and (find_nearest_times(images.times_us, stream.times_us, MAX_LABEL_OFFSET_US) < 0).all():
                raise UserError(f"No file in {stream.directory} has the time of an image in {images.directory}.")
            streams.append(stream)
        has_unlisted_cameras_only = any((self.path / kind).glob(f"*/*{suffix}"))
        if not any(map(len, streams)) and not has_unlisted_cameras_only:
            _validate_no_files_are_ignored(self.path / kind, f"<camera>/<time>{suffix}")
        return streams

    def _read_poses(self, frame_times_us: Int64[np.ndarray, "frames"]) -> PoseTimeline | None:
        path = self.path / "poses.txt"
        if not path.is_file():
            return None
        times, global_from_vehicle = read_trajectory(path)
        if len(times):
            validate_clock(times, self.rig, frame_times_us, path)
            convert_to_microseconds([Decimal(times[0]), Decimal(times[-1])], self.rig, path)  # checks their range
        times_us = np.round(times * float(self.rig.microseconds_per_unit[self.rig.time_unit])).astype(np.int64)
        times_us, first_indices = np.unique(times_us, return_index=True)
        if len(times_us) < min(len(frame_times_us), 2):
            raise UserError(
                f"{path} has poses at {len(times_us)} different times, but the clip has {len(frame_times_us)} frames."
            )
        return PoseTimeline(times_us, global_from_vehicle[first_indices])

    def _open_lidar_stream(self, frame_times_us: Int64[np.ndarray, "frames"]) -> FileStream:
        stream = FileStream(self.path / "lidar", (".npy", ".bin", ".pcd"), self.rig, frame_times_us)
        if not len(stream):
            _validate_no_files_are_ignored(stream.directory, "<time>.npy, <time>.bin or <time>.pcd")
            return stream
        if self.rig.vehicle_from_lidar is None:
            raise UserError(f"{stream.directory} needs a `lidar` entry in {self.rig.path}.")
        if self.rig.check_calibration:
            validate_column_count(stream.get_path(len(stream) // 2), self.rig)
        if self.poses:
            stream.retain(self.poses.covers_times(stream.times_us, MAX_FRAME_OFFSET_US))
        return stream

    def _associate_images(self) -> tuple[Int64[np.ndarray, "frames c"], dict[str, int]]:
        camera_times_us = [stream.times_us for stream in self.image_streams]
        image_indices, left_out_counts = associate_images(camera_times_us, self.poses, "poses.txt")
        if not len(image_indices):
            raise UserError(
                f"{self.path} has no usable frame: {describe_left_out_frames(left_out_counts)}. "
                "All sensors' clocks must agree."
            )
        return image_indices, left_out_counts

    def _get_exposure_times(self, image_indices: Int64[np.ndarray, "frames c"]) -> Int64[np.ndarray, "frames c"]:
        columns = zip(self.image_streams, image_indices.T, strict=True)
        return np.stack([stream.times_us[indices] for stream, indices in columns], 1)

    def _select_keyframes(self) -> Bool[np.ndarray, "frames"]:
        times_us = self.exposures_us[:, 0]
        if self.box_table is None:
            return np.ones(len(times_us), bool)
        nearest_frames = find_nearest_times(times_us, self.box_table.annotated_times_us, MAX_FRAME_OFFSET_US)
        is_keyframe = np.isin(np.arange(len(times_us)), nearest_frames)
        if not is_keyframe.any():
            raise UserError(
                f"No time in {self.path / 'boxes.csv'} is within {MAX_FRAME_OFFSET_US // 1000} ms of a frame. "
                "All sensors' clocks must agree."
            )
        return is_keyframe


def _validate_no_files_are_ignored(directory: Path, expected_pattern: str) -> None:
    """For a label directory in which no file matched, so that another format does not pass as having no labels."""
    if path := next(directory.rglob("[0-9]*.*"), None):
        raise UserError(f"{path} would be ignored: the files in {directory} must be {expected_pattern}.")


def _validate_aspect_ratio(stream: FileStream, camera: Camera, rig: RigFile) -> None:
    """Images may be scaled after calibration, but another aspect ratio means a crop, or width and height swapped."""
    for index in range(len(stream)):
        try:
            with Image.open(stream.get_path(index)) as image:
                width, height = image.size
        except OSError:  # a corrupt image is reported when it is loaded
            continue
        if abs(width * camera.height / (height * camera.width) - 1) > _MAX_ASPECT_RATIO_ERROR:
            raise UserError(
                f"{stream.get_path(index)} is {width}x{height}, "
                f"but {rig.path} has size: [{camera.width}, {camera.height}]."
            )
        return
    raise UserError(f"None of the images in {stream.directory} can be read, such as {stream.get_path(0)}.")
