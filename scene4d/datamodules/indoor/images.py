"""Decoding of colour and depth images."""

from pathlib import Path

import cv2
import numpy as np
from jaxtyping import Float32, UInt8

from scene4d.io.files import wrap_read_errors
from scene4d.utils.errors import UserError
from scene4d.utils.jit import jit


def decode_image(content: np.ndarray, flags: int, source: object) -> np.ndarray:
    """Decode the bytes of an image file with OpenCV's `flags`. `source` names it in the error."""
    try:
        image = cv2.imdecode(content, flags)
    except cv2.error:
        image = None
    if image is None:
        raise UserError(f"Cannot read {source}: it is damaged or not an image.")
    return image


def read_colour(path: Path, apply_orientation: bool = True) -> UInt8[np.ndarray, "height width 3"]:
    """Return an RGB image, rotated by its EXIF orientation if `apply_orientation`."""
    image = _decode_file(path, cv2.IMREAD_COLOR | (0 if apply_orientation else cv2.IMREAD_IGNORE_ORIENTATION))
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB, image)


def read_image(path: Path) -> np.ndarray:
    """Return the channels and the values of an image as they are stored."""
    return _decode_file(path, cv2.IMREAD_UNCHANGED)


def read_depth(path: Path) -> np.ndarray:
    """Return the stored values of a 16-bit or float image, or of a `.npy` array."""
    if path.suffix.lower() == ".npy":
        with wrap_read_errors(path, "a NumPy array"):
            stored_depth = np.load(path).squeeze()
    else:
        stored_depth = read_image(path)
    return validate_depth_image(stored_depth, path)


def validate_depth_image(image: np.ndarray, source: object) -> np.ndarray:
    """Return `image` if it can hold metric depth. An 8-bit or colour image is only a visualisation of depth."""
    if image.ndim != 2 or image.dtype.kind not in "uif" or image.dtype.itemsize < 2 or not image.size:
        raise UserError(
            f"{source} is not a depth image: expected one channel of 16-bit or float values, "
            f"got {image.dtype} values of shape {image.shape}."
        )
    return image


def mask_unconfident_depth(stored_depth: np.ndarray, confidence: np.ndarray, source: object) -> np.ndarray:
    """Return the depth without the pixels of confidence 0, which a phone's LiDAR only interpolates."""
    if confidence.shape != stored_depth.shape:
        raise UserError(f"The confidence in {source} has shape {confidence.shape}, but the depth {stored_depth.shape}.")
    return np.where(confidence > 0, stored_depth, 0).astype(stored_depth.dtype)


def convert_depth_to_metres(stored_depth: np.ndarray, scale: float) -> Float32[np.ndarray, "height width"]:
    """Divide by `scale`, the stored units per metre. Missing values (0, 65535, NaN, infinite, negative) become 0."""
    values = np.ascontiguousarray(stored_depth, np.uint16 if stored_depth.dtype == np.uint16 else np.float32)
    return _scale_valid_values(values.ravel(), np.float32(1 / scale)).reshape(stored_depth.shape)


@jit(nogil=True)
def _scale_valid_values(values: np.ndarray, metres_per_unit: np.float32) -> np.ndarray:
    depth = np.empty(len(values), np.float32)
    for index in range(len(values)):
        depth[index] = np.float32(values[index]) * metres_per_unit if 0 < values[index] < 65535 else np.float32(0)
    return depth


def _decode_file(path: Path, flags: int) -> np.ndarray:
    # cv2.imread cannot open non-ASCII names on Windows. Unbuffered reading releases the GIL fewer times.
    with wrap_read_errors(path, "an image"), path.open("rb", buffering=0) as file:
        return decode_image(np.frombuffer(file.read(), np.uint8), flags, path)
