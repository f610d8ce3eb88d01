"""Decoding of the ROS messages that a recording consists of: images, camera calibrations and transforms."""

import re
from typing import Any

import cv2
import numpy as np

from scene4d.datamodules.indoor.formats.rvl import decode_rvl
from scene4d.datamodules.indoor.images import decode_image, validate_depth_image
from scene4d.datamodules.indoor.manifest import Calibration
from scene4d.io.trajectory import parse_pose_matrix
from scene4d.utils.errors import UserError

_DEPTH_DTYPES = {"16UC1": "u2", "mono16": "u2", "32FC1": "f4"}
_COLOUR_ENCODINGS = {  # bytes per pixel, and the conversion to RGB
    "rgb8": (3, None),
    "bgr8": (3, cv2.COLOR_BGR2RGB),
    "8UC3": (3, cv2.COLOR_BGR2RGB),
    "rgba8": (4, cv2.COLOR_RGBA2RGB),
    "bgra8": (4, cv2.COLOR_BGRA2RGB),
    "mono8": (1, cv2.COLOR_GRAY2RGB),
    "8UC1": (1, cv2.COLOR_GRAY2RGB),
    "yuv422": (2, cv2.COLOR_YUV2RGB_UYVY),
    "uyvy": (2, cv2.COLOR_YUV2RGB_UYVY),
    "yuv422_yuy2": (2, cv2.COLOR_YUV2RGB_YUY2),
    "yuyv": (2, cv2.COLOR_YUV2RGB_YUY2),
}
# ROS names a Bayer pattern by its first two rows. OpenCV's names of the same four letters agree with that.
_BAYER_CONVERSIONS = {
    "rggb": cv2.COLOR_BayerRGGB2RGB,
    "bggr": cv2.COLOR_BayerBGGR2RGB,
    "gbrg": cv2.COLOR_BayerGBRG2RGB,
    "grbg": cv2.COLOR_BayerGRBG2RGB,
}
_BAYER_ENCODING = re.compile(r"bayer_(rggb|bggr|gbrg|grbg)(8|16)")
_FISHEYE_MODEL = re.compile("equidistant|fisheye|kannala", re.IGNORECASE)
_RADIAL_TANGENTIAL_MODEL = re.compile("plumb_bob|rational_polynomial|brown|radtan|radial-tangential", re.IGNORECASE)
_COMPRESSED_DEPTH_HEADER_BYTES = 12  # the format, and two floats that quantise inverse depth


def get_stamp_seconds(message: Any) -> float:
    return message.header.stamp.sec + message.header.stamp.nanosec * 1e-9


def is_depth_message(message: Any) -> bool:
    """Return whether an Image or a CompressedImage has a depth encoding."""
    encoding = message.encoding if hasattr(message, "encoding") else message.format.split(";")[0]
    return encoding in _DEPTH_DTYPES


def decode_image_message(message: Any, source: str) -> np.ndarray:
    """Return RGB, or depth as stored, from an Image or a CompressedImage. `source` names it in errors."""
    if not hasattr(message, "encoding"):
        return _decode_compressed_image(message, source)
    if message.encoding in _DEPTH_DTYPES:
        return _read_pixels(message, _DEPTH_DTYPES[message.encoding], 1, source)[..., 0]
    if bayer := _BAYER_ENCODING.fullmatch(message.encoding):
        return _demosaic(_read_pixels(message, f"u{int(bayer[2]) // 8}", 1, source)[..., 0], bayer[1], source)
    if message.encoding not in _COLOUR_ENCODINGS:
        raise UserError(f"The encoding {message.encoding} of {source} is not supported.")
    channel_count, conversion = _COLOUR_ENCODINGS[message.encoding]
    pixels = _read_pixels(message, "u1", channel_count, source)
    return pixels if conversion is None else cv2.cvtColor(pixels, conversion)


def _read_pixels(message: Any, dtype: str, channel_count: int, source: str) -> np.ndarray:
    row_bytes = message.width * channel_count * int(dtype[1])
    is_complete = 0 < len(message.data) == message.height * message.step and 0 < row_bytes <= message.step
    if not is_complete or (channel_count == 2 and message.width % 2):  # YUV pixels come in pairs
        raise UserError(
            f"Cannot read {source}: its {len(message.data)} bytes do not fit width={message.width}, "
            f"height={message.height} and step={message.step}."
        )
    rows = message.data.reshape(message.height, message.step)[:, :row_bytes].copy()
    values = rows.view((">" if message.is_bigendian else "<") + dtype).astype(dtype, copy=False)
    return values.reshape(message.height, message.width, channel_count)


def _demosaic(mosaic: np.ndarray, pattern: str, source: str) -> np.ndarray:
    if min(mosaic.shape) < 3:
        raise UserError(f"Cannot read {source}: a Bayer image of shape {mosaic.shape} is too small.")
    image = cv2.cvtColor(mosaic, _BAYER_CONVERSIONS[pattern])
    if image.dtype == np.uint8:
        return image
    # A sensor of 10, 12 or 14 bits may fill the low bits of the 16.
    bit_count = next(count for count in (10, 12, 14, 16) if mosaic.max() < 2**count)
    return (image >> (bit_count - 8)).astype(np.uint8)


def _decode_compressed_image(message: Any, source: str) -> np.ndarray:
    if bayer := _BAYER_ENCODING.match(message.format):  # compressed_image_transport encodes the mosaic as grey
        stored = decode_image(message.data, cv2.IMREAD_UNCHANGED, source)
        if stored.ndim == 2:
            return _demosaic(stored, bayer[1], source)
    if not is_depth_message(message):
        return cv2.cvtColor(decode_image(message.data, cv2.IMREAD_COLOR, source), cv2.COLOR_BGR2RGB)
    header_bytes = _COMPRESSED_DEPTH_HEADER_BYTES if "compressedDepth" in message.format else 0
    if "compressedDepth rvl" in message.format:
        stored = decode_rvl(message.data[header_bytes:].tobytes(), source)
    else:
        stored = decode_image(message.data[header_bytes:], cv2.IMREAD_UNCHANGED, source)
    if stored.dtype == np.uint8:
        raise UserError(
            f"The depth in {source} was compressed to 8 bits (format '{message.format}'), which loses the distances. "
            "Record the raw topic or its compressedDepth transport."
        )
    validate_depth_image(stored, source)
    if not (header_bytes and message.format.startswith("32FC1")):
        return stored
    # compressed_depth_image_transport stores scale / depth + offset.
    scale, offset = np.frombuffer(message.data[4:header_bytes].tobytes(), "<f4")
    return np.divide(scale, stored - offset, out=np.zeros(stored.shape, np.float32), where=stored > 0)


def parse_camera_info(info: Any, is_rectified: bool) -> Calibration | None:
    """Return the calibration of the raw or the rectified image; None for a camera that was never calibrated."""
    distortion, matrix, projection = (_get_info_field(info, name) for name in "dkp")
    size = (info.width, info.height) if info.width and info.height else None
    if is_rectified and projection[0]:
        return Calibration(tuple(projection[[0, 5, 2, 6]].tolist()), size)
    if not matrix[0]:
        return None
    intrinsics = tuple(matrix[[0, 4, 2, 5]].tolist())
    model = info.distortion_model
    if _FISHEYE_MODEL.search(model):  # some drivers pad the four coefficients to five
        return Calibration((*intrinsics, *[*distortion.tolist(), 0.0, 0.0, 0.0, 0.0][:4]), size, is_fisheye=True)
    if not distortion.any():
        return Calibration(intrinsics, size)
    if not _RADIAL_TANGENTIAL_MODEL.search(model):
        raise UserError(f"The distortion_model '{model}' is not supported: record a rectified image topic.")
    return Calibration((*intrinsics, *distortion.tolist()), size)


def parse_stereo_baseline(right_info: Any) -> float:
    """Return the metres by which a rectified right camera is offset, from P[0, 3] = -fx * baseline; 0 if unset."""
    projection = _get_info_field(right_info, "p")
    return float(-projection[3] / projection[0]) if projection[0] else 0.0


def parse_rectifying_rotation(info: Any) -> np.ndarray:
    """Return `rectified_from_raw` as a [4, 4] pose; the identity if R is unset."""
    rotation = _get_info_field(info, "r").reshape(3, 3)
    pose = (
        parse_pose_matrix(np.pad(rotation, ((0, 0), (0, 1))).ravel().tolist(), "R in camera_info")
        if rotation.any()
        else None
    )
    return np.eye(4) if pose is None else pose


def _get_info_field(info: Any, name: str) -> np.ndarray:
    return getattr(info, name if hasattr(info, name) else name.upper())  # ROS 1 spells the fields in capitals


def parse_transform(transform: Any) -> list[float]:
    """Return a geometry_msgs/Transform as (x, y, z, qx, qy, qz, qw)."""
    translation = transform.translation
    rotation = transform.rotation
    return [translation.x, translation.y, translation.z, rotation.x, rotation.y, rotation.z, rotation.w]
