"""A manifest's frames, decoded on demand into a pinhole camera with registered depth in metres."""

import copy
import dataclasses
from collections.abc import Iterator
from operator import call
from pathlib import Path
from typing import Any, Self, overload

import numpy as np

from scene4d.datamodules.indoor.checks.depth_scale import DepthStatistics
from scene4d.datamodules.indoor.checks.report import CheckReport
from scene4d.datamodules.indoor.focal import estimate_focal_length
from scene4d.datamodules.indoor.images import convert_depth_to_metres
from scene4d.datamodules.indoor.intrinsics import (
    are_intrinsics_plausible,
    fit_calibration,
    make_pinhole_camera,
    validate_intrinsics,
)
from scene4d.datamodules.indoor.manifest import Calibration, DepthCamera, FrameRecord, Manifest, validate_image_size
from scene4d.datamodules.indoor.orientation import count_upright_turns, make_roll_pose, rotate_camera
from scene4d.datamodules.indoor.rectification import Rectifier, StereoRectification, rectify_stereo_pair
from scene4d.geometry.stereo_matching import compute_stereo_depth
from scene4d.io.indoor import Frame, ImuSamples, StereoView
from scene4d.utils.errors import UserError
from scene4d.utils.threads import READER_COUNT, map_in_threads

_MIN_DOWNSCALED_WIDTH = 640  # colour is downscaled to the width of its depth, but no further than this
_DEPTH_SAMPLE_COUNT = 5
_SAME_VIEW_TOLERANCE = 0.015  # image widths; ScanNet's colour and depth intrinsics differ by less


class Recording:
    """A sequence of `Frame`s. A slice is again a recording, whose frames keep their times.

    Attributes:
        camera: The pinhole camera of every frame.
        stored_size: The width and height of the stored colour images.
        calibration: The colour camera at that size.
        depth_scale: Stored depth units per metre.
        depth_size: The width and height of the stored depth images; None without depth.
        depth_camera: The calibration by which depth is registered; None if it is stored registered.
        depth_statistics: Of a few frames; None without valid stored depth.
        quarter_turns: By which `with_upright_images` has rotated the stored images anticlockwise.
        check_report: What the checks found; None if they were not run.
    """

    def __init__(self, path: Path, manifest: Manifest, max_width: int) -> None:
        self.path = path
        self.manifest = manifest
        self.layout = manifest.layout
        self.check_report: CheckReport | None = None
        self._records = manifest.records
        self._worker_count = 1 if manifest.is_sequential else READER_COUNT
        common_records = (record for record in self._records if record.calibration in (None, manifest.calibration))
        first_record = self._records[0] if manifest.is_sequential else next(common_records, self._records[0])
        height, width = first_record.read_colour().shape[:2]
        validate_image_size(width, height, path)
        self.stored_size = (width, height)

        sampled_records = self._records[:1] if manifest.is_live else self._records
        depth_readers = [record.read_depth for record in sampled_records if record.read_depth]
        depth_readers = depth_readers[:: len(depth_readers) // _DEPTH_SAMPLE_COUNT + 1]
        depth_samples = list(map_in_threads(call, depth_readers, self._worker_count))
        is_float = bool(depth_samples) and depth_samples[0].dtype.kind == "f"
        self.depth_scale = manifest.depth_scale or (1.0 if is_float else 1000.0)
        self.depth_statistics = DepthStatistics.from_images(depth_samples, self.depth_scale)
        self.depth_size = depth_samples[0].shape[::-1] if depth_samples else None

        self.calibration = fit_calibration(manifest.calibration or self._estimate_calibration(), self.stored_size, path)
        self._width = min(width, max_width)
        if self.depth_size:
            self._width = min(self._width, max(self.depth_size[0], _MIN_DOWNSCALED_WIDTH))
        self.quarter_turns = 0
        self._stereo: StereoRectification | None = None
        self._source_from_camera = np.eye(4)  # the calibrated camera, from that of the frames
        self._set_depth_camera(manifest.depth_camera if self._needs_registration(manifest.depth_camera) else None)
        if manifest.right_camera:
            right_calibration = fit_calibration(manifest.right_camera.calibration, self.stored_size, path)
            left_from_right = manifest.right_camera.left_from_right
            self._stereo = rectify_stereo_pair(self.calibration, right_calibration, left_from_right, self._width)
            self._source_from_camera = self._stereo.source_from_camera
            self._rectifier = self._stereo.left
            self.camera = self._rectifier.camera

    @property
    def has_depth(self) -> bool:
        """Whether any frame has stored depth, or a stereo pair from which it is computed."""
        return any(record.read_depth or record.read_right for record in self._records)

    @property
    def baseline(self) -> float | None:
        """The distance between the cameras of a stereo recording, in metres."""
        return self._stereo.baseline if self._stereo else None

    @property
    def odometry_indices(self) -> list[int]:
        return [index for index, record in enumerate(self._records) if record.odometry_from_camera is not None]

    @property
    def depth_indices(self) -> list[int]:
        """The indices of the frames that have depth."""
        return [index for index, record in enumerate(self._records) if record.read_depth or record.read_right]

    @property
    def times(self) -> list[float]:
        return [record.time for record in self._records]

    @property
    def poses(self) -> dict[int, np.ndarray]:
        """The recording's own `world_from_camera` by frame index, where it has one."""
        poses = (self._convert_pose(record.world_from_camera) for record in self._records)
        return {index: pose for index, pose in enumerate(poses) if pose is not None}

    def get_source(self, index: int) -> str:
        """Return the file or message that a frame comes from."""
        return self._records[index].source

    def __len__(self) -> int:
        return len(self._records)

    @overload
    def __getitem__(self, index: int) -> Frame: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Frame | Self:
        if isinstance(index, slice):
            return self._replace(_records=self._records[index])
        record = self._records[index]
        index %= len(self)
        image = record.read_colour()
        rectifier = self._get_rectifier(record, image)
        image = rectifier.rectify_colour(image)
        depth = None
        stereo = None
        if record.read_depth:
            depth = rectifier.rectify_depth(convert_depth_to_metres(record.read_depth(), self.depth_scale))
        elif record.read_right and self._stereo:
            right_image = record.read_right()
            self._validate_size(right_image, f"the right image of {record.source}")
            stereo = StereoView(self._stereo.right.rectify_colour(right_image), self._stereo.baseline)
            depth = compute_stereo_depth(image, stereo.image, float(self.camera.intrinsics[0]), stereo.baseline)
        if self.quarter_turns:
            image = np.rot90(image, self.quarter_turns).copy()
            depth = None if depth is None else np.rot90(depth, self.quarter_turns).copy()
        return Frame(
            index,
            record.time,
            image,
            self.camera,
            depth,
            self._convert_pose(record.world_from_camera),
            name=record.name,
            stereo=stereo,
            odometry_from_camera=self._convert_pose(record.odometry_from_camera),
            imu=self._select_imu_samples(index),
        )

    def __iter__(self) -> Iterator[Frame]:
        return self.iterate_from(0)

    def iterate_from(self, start_index: int) -> Iterator[Frame]:
        """Yield the frames from `start_index` on with their own indices, decoding ahead on threads."""
        return map_in_threads(lambda index: self[index], range(start_index, len(self)), self._worker_count)

    def with_check_report(self, check_report: CheckReport) -> Self:
        return self._replace(check_report=check_report)

    def with_depth_scale(self, depth_scale: float) -> Self:
        statistics = self.depth_statistics and self.depth_statistics.rescale(depth_scale)
        return self._replace(depth_scale=depth_scale, depth_statistics=statistics)

    def with_registered_depth(self) -> Self:
        """Return this recording without `depth_camera`, taking its depth to be stored registered."""
        recording = self._replace()
        recording._set_depth_camera(None)
        return recording

    def with_upright_images(self) -> Self:
        """Return this recording rotated by quarter turns so that up is at the top, if its poses or its IMU tell."""
        quarter_turns = 0
        if self.manifest.world_up and (poses := list(self.poses.values())):
            quarter_turns = count_upright_turns(np.array(self.manifest.world_up) @ np.array(poses)[:, :3, :3])
        elif imu := self.manifest.imu:  # on average, an accelerometer measures only the reaction to gravity
            quarter_turns = count_upright_turns(imu.acceleration @ imu.camera_from_imu[:3, :3].T)
        if not quarter_turns or self.quarter_turns or self._stereo:
            return self
        camera = rotate_camera(self.camera, quarter_turns)
        roll = make_roll_pose(quarter_turns)
        return self._replace(quarter_turns=quarter_turns, camera=camera, _source_from_camera=roll)

    def without_depth(self) -> Self:
        records = [dataclasses.replace(record, read_depth=None, read_right=None) for record in self._records]
        return self._replace(_records=records, depth_statistics=None)

    def without_poses(self) -> Self:
        return self._replace(_records=[dataclasses.replace(record, world_from_camera=None) for record in self._records])

    def _replace(self, **attributes: Any) -> Self:
        recording = copy.copy(self)
        vars(recording).update(attributes)
        return recording

    def _set_depth_camera(self, depth_camera: DepthCamera | None) -> None:
        self.depth_camera = depth_camera
        self._rectifier = Rectifier.from_calibration(self.calibration, self._width, depth_camera)
        self.camera = self._rectifier.camera

    def _needs_registration(self, depth_camera: DepthCamera | None) -> bool:
        if depth_camera is None or self.depth_size is None:
            return False
        if not depth_camera.may_be_applied:
            validate_intrinsics("depth_intrinsics", depth_camera.intrinsics, self.depth_size, self.path)
            return True
        if not are_intrinsics_plausible(depth_camera.intrinsics, self.depth_size, max_offset=0.1):
            return False  # they are for another size, so the images were resampled after calibration
        colour_intrinsics = make_pinhole_camera(self.calibration).resize(*self.depth_size).intrinsics.numpy()[:4]
        is_same_lens = np.abs(colour_intrinsics - depth_camera.intrinsics[:4]).max() < (
            _SAME_VIEW_TOLERANCE * self.depth_size[0]
        )
        return not (is_same_lens and np.allclose(depth_camera.colour_from_depth, np.eye(4), atol=0.005))

    def _estimate_calibration(self) -> Calibration:
        focal_length = estimate_focal_length([record.read_colour for record in self._records])
        if focal_length is None:
            raise UserError(
                f"{self.path} does not state its intrinsics, and its motion does not determine the focal length. "
                "Set intrinsics=[fx,fy,cx,cy]."
            )
        self.layout += f", focal length estimated as {focal_length:.0f} px"
        width, height = self.stored_size
        return Calibration((focal_length, focal_length, (width - 1) / 2, (height - 1) / 2))

    def _get_rectifier(self, record: FrameRecord, image: np.ndarray) -> Rectifier:
        calibration = record.calibration
        if calibration is None or calibration == self.manifest.calibration:
            self._validate_size(image, record.source)
            return self._rectifier
        calibration = fit_calibration(calibration, (image.shape[1], image.shape[0]), record.source)
        return Rectifier(calibration, self._rectifier.camera, self.depth_camera)

    def _validate_size(self, image: np.ndarray, source: str) -> None:
        if image.shape[1::-1] != self.stored_size:
            actual, expected = (f"{width}x{height}" for width, height in (image.shape[1::-1], self.stored_size))
            raise UserError(f"The size of {source} is {actual}, but that of the first image is {expected}.")

    def _convert_pose(self, world_from_source: np.ndarray | None) -> np.ndarray | None:
        return None if world_from_source is None else world_from_source @ self._source_from_camera

    def _select_imu_samples(self, index: int) -> ImuSamples | None:
        imu = self.manifest.imu
        if imu is None:
            return None
        start = max(np.searchsorted(imu.times, self._records[max(index - 1, 0)].time, "right") - 1, 0)
        rows = slice(start, np.searchsorted(imu.times, self._records[index].time) + 1)
        camera_from_imu = self._source_from_camera.T @ imu.camera_from_imu  # the former is a pure rotation
        return ImuSamples(imu.times[rows], imu.angular_velocity[rows], imu.acceleration[rows], camera_from_imu)
