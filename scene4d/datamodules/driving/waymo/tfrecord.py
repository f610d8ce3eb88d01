"""Waymo v1: one TFRecord of `Frame` messages per segment."""

import zlib
from collections.abc import Sequence
from functools import cache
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
    TOP_LASER,
)
from scene4d.io.protobuf import build_message_classes
from scene4d.io.waymo_submission import BOX_MESSAGE, get_box_geometry
from scene4d.utils.errors import UserError, import_extra

# The protobuf fields that are read. A packed array of floats is declared as bytes, which is its wire format.
_MESSAGES = {
    "Frame": "context:1:Context time_us:2:int64 pose:3:Pose images:4:Image* lasers:5:Laser* labels:6:Label*",
    "Context": "name:1:string cameras:2:CameraCalibration* lasers:3:LaserCalibration*",
    "Pose": "values:1:double*",
    "CameraCalibration": "name:1:int32 intrinsic:2:double* extrinsic:3:Pose width:4:int32 height:5:int32 "
    "direction:6:int32",
    "LaserCalibration": "name:1:int32 inclinations:2:double* min_inclination:3:double max_inclination:4:double "
    "extrinsic:5:Pose",
    "Image": "name:1:int32 jpeg:2:bytes pose:3:Pose velocity:4:Velocity pose_time:5:double shutter:6:double "
    "trigger_time:7:double readout_done_time:8:double",
    "Velocity": "vx:1:float vy:2:float vz:3:float wx:4:double wy:5:double wz:6:double",
    "Laser": "name:1:int32 first_return:2:RangeImage",
    "RangeImage": "ranges:2:bytes poses:4:bytes",
    "Matrix": "data:1:bytes shape:2:Shape",
    "Shape": "dims:1:int32*",
    "Label": "box:1:Box speed:2:Speed type:3:int32 id:4:bytes point_count:7:int32 "
    "synced_camera:11:string synced_box:12:Box top_point_count:13:int32",
    "Box": BOX_MESSAGE,
    "Speed": "x:1:double y:2:double z:5:double",
}
# A record is its length, the checksum of that length, the data, and the checksum of the data.
_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 4
_CHECKSUM_MASK_DELTA = 0xA282EAD8


class RecordSegment:
    """A `Segment` in one TFRecord file. Every read verifies the record's checksums."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files = [path]
        self.name = path.stem.removeprefix("segment-").removesuffix("_with_camera_labels")

    def build_index(self) -> dict[str, np.ndarray]:
        try:
            return self._build_tables()
        except ValueError as error:
            raise UserError(f"{self.path} holds a frame that is incomplete ({error}). Download it again.") from error

    def read_jpegs(self, locators: np.ndarray) -> Sequence[bytes]:
        offsets, camera_indices = np.divmod(locators, len(CAMERAS))
        jpegs = {}
        for offset in set(offsets.tolist()):
            frame, _ = self._read_frame(offset)
            jpegs[offset] = {image.name: image.jpeg for image in frame.images}
        return [jpegs[offset][index + 1] for offset, index in zip(offsets, camera_indices, strict=True)]

    def read_range_images(self, locators: np.ndarray) -> tuple[dict[int, np.ndarray], np.ndarray | None]:
        frame, _ = self._read_frame(int(locators[0]))
        returns = {laser.name: laser.first_return for laser in frame.lasers if laser.first_return.ranges}
        try:
            has_pixel_poses = TOP_LASER in returns and returns[TOP_LASER].poses
            pixel_poses = _decompress_matrix(returns[TOP_LASER].poses) if has_pixel_poses else None
            return {name: _decompress_matrix(image.ranges) for name, image in returns.items()}, pixel_poses
        except zlib.error as error:
            raise UserError(f"{self.path} holds a corrupt range image ({error}). Download it again.") from error

    def _build_tables(self) -> dict[str, np.ndarray]:
        frame_rows: list[tuple[int, np.ndarray]] = []
        image_rows = []
        box_rows = []
        scan_locators = []
        offset = 0
        while True:
            frame, next_offset = self._read_frame(offset)
            images = sorted(frame.images, key=lambda image: image.name)
            if len(images) != len(CAMERAS):
                raise UserError(f"{self.path}: frame {len(frame_rows)} has {len(images)} images, not {len(CAMERAS)}.")
            first_locator = offset * len(CAMERAS)
            image_rows.append([_make_image_row(image, first_locator + index) for index, image in enumerate(images)])
            box_rows += [_make_box_row(label, len(frame_rows)) for label in frame.labels]
            frame_rows.append((frame.time_us, _convert_pose(frame.pose)))
            scan_locators.append([offset if any(laser.first_return.ranges for laser in frame.lasers) else -1])
            offset = next_offset
            if offset == self.path.stat().st_size:
                break
        cameras = sorted(frame.context.cameras, key=lambda camera: camera.name)
        lasers = frame.context.lasers
        return {
            "context_name": np.array([frame.context.name]),
            "cameras": np.array([_make_camera_row(camera) for camera in cameras], CAMERA_DTYPE),
            "lasers": np.array([_make_laser_row(laser) for laser in lasers], LASER_DTYPE),
            "inclinations": np.array([angle for laser in lasers for angle in laser.inclinations], np.float64),
            "frames": np.array(frame_rows, FRAME_DTYPE),
            "images": np.array(image_rows, IMAGE_DTYPE),
            "boxes": np.array(box_rows, BOX_DTYPE),
            "scans": np.array(scan_locators),
        }

    def _read_frame(self, offset: int) -> tuple[Any, int]:
        """Return the frame at the byte `offset`, and the offset of the next one."""
        with self.path.open("rb") as file:
            file.seek(offset)
            length_bytes = file.read(_LENGTH_BYTES)
            length = int.from_bytes(length_bytes, "little")
            next_offset = offset + _LENGTH_BYTES + length + 2 * _CHECKSUM_BYTES
            if next_offset > self.path.stat().st_size:
                raise UserError(f"{self.path} is truncated, or is not an uncompressed TFRecord. Download it again.")
            self._validate_checksum(length_bytes, file.read(_CHECKSUM_BYTES), offset)
            data = file.read(length)
            self._validate_checksum(data, file.read(_CHECKSUM_BYTES), offset)
        try:
            return _get_message_classes()["Frame"].FromString(data), next_offset
        except import_extra("google.protobuf.message", "waymo").DecodeError as error:
            raise UserError(f"{self.path} does not hold Waymo frames: {error}.") from error

    def _validate_checksum(self, data: bytes, stored_checksum: bytes, offset: int) -> None:
        """TFRecord stores the CRC-32C rotated right by 15 bits, plus a constant."""
        crc = import_extra("google_crc32c", "waymo").value(data)
        masked_crc = ((crc >> 15 | crc << 17) + _CHECKSUM_MASK_DELTA) & 0xFFFFFFFF
        if masked_crc != int.from_bytes(stored_checksum, "little"):
            raise UserError(
                f"{self.path} is corrupt: the record at byte {offset} fails its checksum. Download it again."
            )


def _convert_pose(pose: Any) -> np.ndarray:
    return np.reshape(pose.values, (4, 4))


def _make_camera_row(camera: Any) -> tuple[Any, ...]:
    return list(camera.intrinsic), _convert_pose(camera.extrinsic), (camera.width, camera.height), camera.direction


def _make_laser_row(laser: Any) -> tuple[Any, ...]:
    inclination_range = (laser.min_inclination, laser.max_inclination)
    return laser.name, _convert_pose(laser.extrinsic), inclination_range, len(laser.inclinations)


def _make_image_row(image: Any, locator: int) -> tuple[Any, ...]:
    linear_velocity = (image.velocity.vx, image.velocity.vy, image.velocity.vz)
    angular_velocity = (image.velocity.wx, image.velocity.wy, image.velocity.wz)
    times = (image.pose_time, image.shutter, image.trigger_time, image.readout_done_time)
    return _convert_pose(image.pose), (linear_velocity, angular_velocity), *times, locator


def _make_box_row(label: Any, frame_index: int) -> tuple[Any, ...]:
    speed = (label.speed.x, label.speed.y, label.speed.z) if label.HasField("speed") else np.nan
    synced_fields: tuple[Any, ...] = (np.nan, 0, 0)
    if label.synced_camera in CAMERAS:
        camera_number = CAMERAS.index(label.synced_camera) + 1
        synced_fields = get_box_geometry(label.synced_box), camera_number, label.top_point_count
    return frame_index, get_box_geometry(label.box), speed, label.type, label.point_count, label.id, *synced_fields


def _decompress_matrix(compressed: bytes) -> np.ndarray:
    matrix = _get_message_classes()["Matrix"].FromString(zlib.decompress(compressed))
    return np.frombuffer(matrix.data, "<f4").reshape(tuple(matrix.shape.dims))


@cache
def _get_message_classes() -> dict[str, Any]:
    return build_message_classes(_MESSAGES)
