"""A frame as the tracker uses it: a grey image pyramid and a surfel map."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from jaxtyping import Bool, Float64, UInt8
from scipy.ndimage import map_coordinates

from scene4d.freeocc.slam.corners import detect_corners
from scene4d.freeocc.surfels import SurfelMap
from scene4d.io.indoor import Frame
from scene4d.utils.jit import jit

LEVEL_COUNT = 4
_MAX_IMAGE_SIZE = 640  # pixels on the longer side of level 0
_MIN_DEPTH_SAMPLE_COUNT = 8  # of the 25 around a point


@dataclass
class FramePyramid:
    """Pixel u of level l is pixel u * 2^l of level 0."""

    index: int
    time: float
    intrinsics: Float64[np.ndarray, "4"]  # fx, fy, cx, cy of level 0
    images: tuple[UInt8[np.ndarray, "height width"], ...]  # finest first
    surfel_map: SurfelMap | None  # None without depth
    frame_shape: tuple[int, ...]  # height and width of the original frame
    sift_features: Any = field(default=None, repr=False)  # the cache of `place_recognition.get_sift_features`
    # Moving objects of a frame without depth, at the resolution of `images[-1]`. `MotionSegmenter` sets it.
    motion_mask: Bool[np.ndarray, "height width"] | None = field(default=None, repr=False)

    @classmethod
    def from_frame(cls, frame: Frame) -> "FramePyramid":
        # Outputs are preallocated, because OpenCV would reacquire the GIL to allocate them.
        grey = cv2.cvtColor(frame.image, cv2.COLOR_RGB2GRAY, np.empty(frame.image.shape[:2], frame.image.dtype))
        camera = frame.camera
        scale = _MAX_IMAGE_SIZE / max(grey.shape)
        if scale < 1:
            camera = camera.resize(round(camera.width * scale), round(camera.height * scale))
            grey = cv2.resize(grey, (camera.width, camera.height), interpolation=cv2.INTER_AREA)
        images = [grey]
        for _ in range(LEVEL_COUNT - 1):
            output = np.empty([(side + 1) // 2 for side in images[-1].shape], grey.dtype)
            images.append(cv2.pyrDown(images[-1], output))
        surfel_map = None
        if frame.depth is not None:
            depth = np.ascontiguousarray(frame.depth, np.float32)
            surfel_map = SurfelMap.from_depth(depth, np.array(frame.camera.intrinsics.tolist()))
        intrinsics = np.array(camera.intrinsics.tolist())
        return cls(frame.index, frame.time, intrinsics, tuple(images), surfel_map, frame.image.shape[:2])

    @property
    def camera_matrix(self) -> Float64[np.ndarray, "3 3"]:
        fx, fy, cx, cy = self.intrinsics
        return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])

    @cached_property
    def is_textured(self) -> bool:
        """Whether the image has enough texture for a low inlier ratio to indicate a wrong pose."""
        return bool((np.abs(cv2.Laplacian(self.images[2], cv2.CV_16S)) > 8).mean() > 0.1)

    @property
    def dynamic_mask(self) -> Bool[np.ndarray, "height width"] | None:
        """Moving objects, at the resolution of `surfel_map`."""
        return self.surfel_map.dynamic_mask if self.surfel_map else None

    @property
    def has_moving_objects(self) -> bool:
        return self.dynamic_mask is not None or self.motion_mask is not None

    @property
    def corner_level(self) -> int:
        """The pyramid level at which corners are detected."""
        return int(self.images[0].shape[1] > _MAX_IMAGE_SIZE / 2)

    def mask_region(self, mask: Bool[np.ndarray, "height width"] | None) -> "FramePyramid":
        """Return a copy with `mask` added to `dynamic_mask`; or `self`, if `mask` is None or leaves too few surfels."""
        if mask is None or self.surfel_map is None:
            return self
        surfel_map = self.surfel_map.remove_region(mask)
        return replace(self, surfel_map=surfel_map) if surfel_map else self

    def compute_static_mask(self, rays: Float64[np.ndarray, "n 2"]) -> Bool[np.ndarray, " n"]:
        """Return whether each ray passes outside `dynamic_mask` or `motion_mask`."""
        if self.motion_mask is not None:
            pixels = np.rint(self.project_rays(rays) / 2 ** (LEVEL_COUNT - 1))
            columns, rows = pixels.clip(0, np.subtract(self.motion_mask.shape[::-1], 1)).astype(int).T
            return ~self.motion_mask[rows, columns]
        return self.surfel_map.compute_static_mask(rays) if self.surfel_map else np.ones(len(rays), bool)

    def unproject_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Convert [..., 2] pixels of level 0 to rays: (x, y) at z = 1."""
        return (pixels - self.intrinsics[2:]) / self.intrinsics[:2]

    def project_rays(self, rays: np.ndarray) -> np.ndarray:
        """Convert [N, 2] rays to pixels of level 0. Further columns of `rays` are ignored."""
        return rays[:, :2] * self.intrinsics[:2] + self.intrinsics[2:]

    def sample_brightness(self, points: Float64[np.ndarray, "n 3"]) -> Float64[np.ndarray, " n"]:
        """Return the grey level of pyramid level 2 at points in the camera frame; NaN outside the image."""
        pixels = self.project_rays(points / points[:, 2:].clip(min=1e-3)) / 4
        return map_coordinates(self.images[2], pixels.T[::-1], float, order=1, cval=np.nan)

    def detect_corners(self) -> Float64[np.ndarray, "n 2"]:
        """Return the pixels of level 0 that a keyframe should track."""
        return detect_corners(self.images[self.corner_level], 2.0**self.corner_level)


def sample_inverse_depth(frame: Frame, rays: Float64[np.ndarray, "n 2"]) -> Float64[np.ndarray, "n 2"]:
    """Return the sensor's inverse depth along each ray (0 if it has none), and its range among nearby pixels."""
    if frame.depth is None:
        return np.zeros((len(rays), 2))
    depth = np.ascontiguousarray(frame.depth, np.float32)
    intrinsics = np.array(frame.camera.intrinsics.tolist())
    return _sample_median_and_range(depth, intrinsics, rays, max(round(depth.shape[1] / 400), 1))


@jit(error_model="numpy")
def _sample_median_and_range(depth: np.ndarray, intrinsics: np.ndarray, rays: np.ndarray, stride: int) -> np.ndarray:
    """Return the median and the range of the valid inverse depths in a 5 x 5 window around each ray."""
    height, width = depth.shape
    measurements = np.zeros((len(rays), 2))
    sorted_depths = np.empty(25, np.float32)
    for index in range(len(rays)):
        x = int(np.rint(rays[index, 0] * intrinsics[0] + intrinsics[2]))
        y = int(np.rint(rays[index, 1] * intrinsics[1] + intrinsics[3]))
        valid_count = 0
        for row in range(y - 2 * stride, y + 3 * stride, stride):
            for column in range(x - 2 * stride, x + 3 * stride, stride):
                value = depth[min(max(row, 0), height - 1), min(max(column, 0), width - 1)]
                if value > 0:  # insertion sort
                    position = valid_count
                    while position and sorted_depths[position - 1] > value:
                        sorted_depths[position] = sorted_depths[position - 1]
                        position -= 1
                    sorted_depths[position] = value
                    valid_count += 1
        if valid_count:
            one = np.float32(1)
            if valid_count >= _MIN_DEPTH_SAMPLE_COUNT:
                measurements[index, 0] = one / sorted_depths[valid_count // 2]
            measurements[index, 1] = one / sorted_depths[0] - one / sorted_depths[valid_count - 1]
    return measurements
