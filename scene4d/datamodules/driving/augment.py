"""Training augmentation. Calibration and labels stay consistent with the images."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import UInt8
from torch import Tensor

from scene4d.datamodules.driving.window_transforms import (
    keep_cameras,
    mask_unseen_labels,
    mirror_window,
    reverse_time,
    rotate_and_scale_scene,
)
from scene4d.geometry.grids import VoxelGrid
from scene4d.io.driving import IGNORE_LABEL, DrivingSample

_PADDING_GREY = 114


@dataclass(frozen=True)
class Augmentation:
    """`configs/augmentation/default.yaml` describes each field. One that is 0 draws no random numbers."""

    zoom: float = 0.1
    colour: float = 0.1
    zoom_out: float = 0.0
    saturation: float = 0.0
    flip: float = 0.0
    rotation: float = 0.0
    scale: float = 0.0
    reverse: float = 0.0
    cameras: int = 0
    mask_unseen: bool = False

    def sample_load_size(self, size: tuple[int, int], random: np.random.Generator) -> tuple[int, int]:
        """Return the even height and width at which to load a window that is then cropped or padded to `size`."""
        scale = 1 + max(random.uniform(-self.zoom, self.zoom), 0)
        if self.zoom_out and scale == 1:
            scale -= max(random.uniform(-self.zoom_out, self.zoom_out), 0)
        return 2 * max(round(size[0] * scale / 2), 1), 2 * max(round(size[1] * scale / 2), 1)

    def __call__(self, sample: DrivingSample, size: tuple[int, int], random: np.random.Generator) -> DrivingSample:
        """Crop or pad an unbatched window to `size` at a random offset, and jitter each camera's colours."""
        top = _sample_offset(sample.camera.height // 2 - size[0] // 2, random)
        left = _sample_offset(sample.camera.width // 2 - size[1] // 2, random)
        sample = crop_window(sample, 2 * top, 2 * left, size)
        for camera_images in sample.images.numpy().swapaxes(0, 1):
            if self.colour:
                self._jitter_tone_curves(camera_images, random)
            if self.saturation:
                self._jitter_saturation(camera_images, random)
        return sample

    def transform_window(
        self, window: DrivingSample, grid: VoxelGrid | None, random: np.random.Generator
    ) -> DrivingSample:
        """Apply the geometric augmentations to an unbatched window and its held-out frames."""
        camera_count = window.images.shape[1]
        drops_cameras = 0 < self.cameras < camera_count
        if drops_cameras:
            window = keep_cameras(window, sorted(random.choice(camera_count, self.cameras, replace=False).tolist()))
        if self.flip and random.random() < self.flip:
            window = mirror_window(window, grid)
        if self.rotation or self.scale:
            yaw = random.uniform(-self.rotation, self.rotation)
            window = rotate_and_scale_scene(window, grid, yaw, math.exp(random.uniform(-self.scale, self.scale)))
        if self.reverse and random.random() < self.reverse:
            window = reverse_time(window)
        return mask_unseen_labels(window, grid) if drops_cameras or self.mask_unseen else window

    def _jitter_tone_curves(self, images: UInt8[np.ndarray, "t 3 height width"], random: np.random.Generator) -> None:
        """Apply one random gamma, gain and white balance to all of a camera's images, in place."""
        gamma, gain = 1 + random.uniform(-self.colour, self.colour, 2)
        for channel, channel_gain in enumerate(1 + random.uniform(-self.colour, self.colour, 3) / 3):
            curve = np.linspace(0, 1, 256) ** gamma * gain * channel_gain * 255
            lookup_table = curve.round().clip(0, 255).astype(np.uint8)
            for plane in images[:, channel]:
                cv2.LUT(plane, lookup_table, dst=plane)

    def _jitter_saturation(self, images: UInt8[np.ndarray, "t 3 height width"], random: np.random.Generator) -> None:
        factor = 1 + random.uniform(-self.saturation, self.saturation)
        for image in images:
            for plane in image[::2]:  # red and blue move towards or away from green, which stands for the luminance
                cv2.addWeighted(plane, factor, image[1], 1 - factor, 0, dst=plane)


def crop_window(sample: DrivingSample, top: int, left: int, size: tuple[int, int]) -> DrivingSample:
    """Crop the images, dense labels and cameras to `size` (height, width) at an even offset, padding where needed."""

    def crop_maps(maps: Tensor | None, stride: int, fill_value: int) -> Tensor | None:
        if maps is None:
            return None
        right = (left + size[1]) // stride - maps.shape[-1]
        bottom = (top + size[0]) // stride - maps.shape[-2]
        padded = F.pad(maps, (-left // stride, right, -top // stride, bottom), value=fill_value)
        return padded.contiguous(memory_format=torch.contiguous_format)

    return sample.replace(
        images=crop_maps(sample.images, 1, _PADDING_GREY),
        depth=crop_maps(sample.depth, 2, 0),
        semantics=crop_maps(sample.semantics, 2, IGNORE_LABEL),
        is_padding=crop_maps(sample.is_padding, 2, True),
        camera=sample.camera.crop(left, top, size[1], size[0]),
    )


def _sample_offset(surplus: int, random: np.random.Generator) -> int:
    """Return a uniform integer between 0 and `surplus`, which is negative for an image that needs padding."""
    return min(surplus, 0) + int(random.integers(abs(surplus) + 1))
