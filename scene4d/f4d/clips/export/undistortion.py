"""Resampling of images to pinhole cameras whose principal point is the image centre."""

import math

import cv2
import numpy as np
import torch
from jaxtyping import UInt8

from scene4d.geometry.cameras import Camera

_MAX_HALF_FOV_RAD = math.radians(60)  # beyond it, a pinhole spends most of its pixels on the periphery
_MAX_ZOOM = 64.0
_BISECTION_STEPS = 24
_BORDER_SAMPLES_PER_SIDE = 65
_CENTRE_TOLERANCE_PX = 0.01


class Undistorter:
    """Maps one unbatched camera's images to the widest centred pinhole of the same size that has no empty pixel.

    Attributes:
        pinhole: The camera of the output images.
    """

    def __init__(self, camera: Camera) -> None:
        self.pinhole = _make_centred_pinhole(camera, zoom=1.0)
        self._source_pixels: np.ndarray | None = None
        is_centred = (camera.intrinsics - self.pinhole.intrinsics).abs().max() < _CENTRE_TOLERANCE_PX
        if is_centred and camera.lens != "ftheta" and not camera.distortion.any():
            return
        self.pinhole = _make_centred_pinhole(camera, _find_min_zoom(camera))
        pixels, _ = camera.project(self.pinhole.compute_rays().flatten(0, 1))
        self._source_pixels = pixels.view(camera.height, camera.width, 2).contiguous().numpy()

    def undistort(self, image: UInt8[np.ndarray, "height width 3"]) -> UInt8[np.ndarray, "height width 3"]:
        """Resample `image` bilinearly. That of a centred pinhole is returned unchanged."""
        if self._source_pixels is None:
            return image
        image = np.ascontiguousarray(image)
        return cv2.remap(image, self._source_pixels, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def _make_centred_pinhole(camera: Camera, zoom: float) -> Camera:
    fx, fy = (camera.intrinsics[:2] * zoom).tolist()
    return Camera.pinhole(fx, fy, (camera.width - 1) / 2, (camera.height - 1) / 2, camera.width, camera.height)


def _find_min_zoom(camera: Camera) -> float:
    """Bisect for the least factor on the focal lengths at which the output's border lies within the input image."""
    fractions = torch.linspace(0, 1, _BORDER_SAMPLES_PER_SIDE)
    ends = torch.tensor([0.0, 1.0])
    border = torch.cat([torch.cartesian_prod(fractions, ends), torch.cartesian_prod(ends, fractions)])
    image_size = torch.tensor([camera.width, camera.height])
    border_pixels = border * (image_size - 1)

    low = float((image_size / 2 / camera.intrinsics[:2]).max()) / math.tan(_MAX_HALF_FOV_RAD)
    high = _MAX_ZOOM
    for _ in range(_BISECTION_STEPS):
        zoom = (low + high) / 2
        _, is_inside = camera.project(_make_centred_pinhole(camera, zoom).unproject(border_pixels))
        if is_inside.all():
            high = zoom
        else:
            low = zoom
    return high
