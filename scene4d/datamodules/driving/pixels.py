"""Decoding and resizing of images and masks, and projection of LiDAR points to depth pixels."""

import io
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float32, Int64, UInt8
from PIL import Image
from torch import Tensor

from scene4d.geometry.cameras import Camera
from scene4d.geometry.se3_torch import rotate_vectors
from scene4d.io.driving import IGNORE_LABEL, IMAGE_CLASSES
from scene4d.io.files import wrap_read_errors
from scene4d.utils.errors import UserError

_JPEG_SCALE_DIVISORS = (8, 4, 2)
_ROLLING_SHUTTER_ITERATIONS = 2


def read_image(file: Path | bytes, size: tuple[int, int], name: str = "") -> UInt8[Tensor, "3 height width"]:
    """Decode an image to RGB. A JPEG is decoded at the smallest exact fraction of its size that covers `size`.

    Args:
        file: A path, or the encoded image.
        size: Height and width of the result.
        name: Identifies an encoded image in the error message.

    Raises:
        UserError: The image is missing or corrupt.
    """
    with (
        wrap_read_errors(name or file, "an image"),
        Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as image,
    ):
        width, height = image.size
        for divisor in _JPEG_SCALE_DIVISORS:
            is_exact = height % divisor == 0 and width % divisor == 0
            if is_exact and height // divisor >= size[0] and width // divisor >= size[1]:
                image.draft("RGB", (width // divisor, height // divisor))
                break
        if image.mode.startswith("I"):  # 16-bit greyscale, which Pillow's conversion would clip at 255
            pixels = (np.array(image) >> 8).astype(np.uint8)[..., None].repeat(3, -1)
        else:
            pixels = np.array(image if image.mode == "RGB" else image.convert("RGB"))
    return resize_image(pixels, size)


def resize_image(image: UInt8[np.ndarray, "h w 3"], size: tuple[int, int]) -> UInt8[Tensor, "3 height width"]:
    """Resize to `size` (height, width), bilinearly and with antialiasing."""
    return F.interpolate(torch.from_numpy(image)[None].permute(0, 3, 1, 2), size, mode="bilinear", antialias=True)[0]


def resize_labels(labels: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize the last two dimensions to `size` by nearest-neighbour sampling at the new pixel centres."""
    height, width = labels.shape[-2:]
    rows = ((torch.arange(size[0]) + 0.5) * (height / size[0])).long()
    columns = ((torch.arange(size[1]) + 0.5) * (width / size[1])).long()
    return labels[..., rows, :][..., columns]


def read_mask(file: Path, size: tuple[int, int]) -> UInt8[Tensor, "h w"]:
    """Read a greyscale or palette PNG of indices into `IMAGE_CLASSES`, resized to `size` (height, width)."""
    with wrap_read_errors(file, "a mask image"), Image.open(file) as image:
        mask = np.array(image)
    if mask.ndim != 2 or ((mask >= len(IMAGE_CLASSES)) & (mask != IGNORE_LABEL)).any():
        raise UserError(
            f"{file} must have one channel of class indices, 0 to {len(IMAGE_CLASSES) - 1} or {IGNORE_LABEL}; "
            f"got the shape {mask.shape} and values up to {mask.max()}."
        )
    return resize_labels(torch.from_numpy(mask.astype(np.uint8)), size)


def project_rolling_shutter(
    camera: Camera, points: Float32[Tensor, "n 3"], velocity: Float32[Tensor, "n 3"], readout: Float32[Tensor, "2"]
) -> tuple[Float32[Tensor, "n 2"], Float32[Tensor, "n 3"], Bool[Tensor, "n"]]:
    """Project each point at the time when its own pixel is read out.

    Args:
        camera: One camera.
        points: In the camera frame, at the exposure time of the image's centre.
        velocity: Of the points relative to the camera, in metres per second.
        readout: Seconds from the image's left edge to its right, and from its top to its bottom.

    Returns:
        pixels: (x, y) of each point.
        readout_points: The points in the camera frame at their readout times.
        is_visible: Whether each point is in front of the camera and inside the image.
    """
    pixels, is_visible = camera.project(points)
    readout_points = points
    if readout.any():
        image_size = pixels.new_tensor([camera.width, camera.height])
        # Fixed-point iteration. It contracts by the fraction of the image that a point crosses during one readout.
        for _ in range(_ROLLING_SHUTTER_ITERATIONS):
            delay = (((pixels + 0.5) / image_size).clamp(0, 1) - 0.5) @ readout
            readout_points = points + delay[:, None] * velocity
            pixels, is_visible = camera.project(readout_points)
    return pixels, readout_points, is_visible


def compute_apparent_velocity(
    points: Float32[Tensor, "n 3"], vehicle_twist: Float32[Tensor, "2 3"], camera_from_vehicle: Float32[Tensor, "4 4"]
) -> Float32[Tensor, "n 3"]:
    """Return the camera-frame velocity of static points: -v - w x (p - vehicle origin).

    Args:
        points: In the camera frame.
        vehicle_twist: Linear velocity v (m/s) and angular velocity w (rad/s), in the vehicle frame.
        camera_from_vehicle: The camera's extrinsics.
    """
    linear_velocity, angular_velocity = rotate_vectors(camera_from_vehicle[:3, :3], vehicle_twist)
    return -linear_velocity - torch.linalg.cross(angular_velocity[None], points - camera_from_vehicle[:3, 3])


def rasterise_nearest_depth(
    pixels: Float32[Tensor, "n 2"], depth: Float32[Tensor, "n"], size: tuple[int, int]
) -> Float32[Tensor, "h w"]:
    """Z-buffer points at `pixels` (x, y) into an image of `size` (height, width). Empty pixels are 0."""
    depth_buffer = torch.zeros(size[0] * size[1])
    depth_buffer.scatter_reduce_(0, compute_pixel_indices(pixels, size), depth, "amin", include_self=False)
    return depth_buffer.view(size)


def compute_pixel_indices(pixels: Float32[Tensor, "n 2"], size: tuple[int, int]) -> Int64[Tensor, "n"]:
    """Return the row-major index of the pixel nearest to each (x, y), in an image of `size` (height, width)."""
    x, y = (pixels + 0.5).long().unbind(-1)
    return y.clamp(0, size[0] - 1) * size[1] + x.clamp(0, size[1] - 1)
