"""Downsampled frames, which are all that the checks look at."""

import copy
from collections.abc import Callable
from functools import cached_property

import cv2
import numpy as np
from jaxtyping import Float, Float64, UInt8

from scene4d.io.indoor import Frame
from scene4d.utils.errors import UserError

_MAX_SIDE = 400  # pixels
_FEATURE_COUNT = 500
_DEPTH_SAMPLE_COUNT = 400


class DownsampledView:
    """A frame's grey image and depth, with features and depth samples that are computed on first use."""

    def __init__(self, frame: Frame) -> None:
        height, width = frame.image.shape[:2]
        factor = min(_MAX_SIDE / max(height, width), 1.0)
        size = (max(round(width * factor), 1), max(round(height * factor), 1))
        self.grey = cv2.resize(cv2.cvtColor(frame.image, cv2.COLOR_RGB2GRAY), size, interpolation=cv2.INTER_AREA)
        self.depth = None
        if frame.depth is not None and frame.depth.any():
            self.depth = cv2.resize(frame.depth, size, interpolation=cv2.INTER_NEAREST_EXACT)
        intrinsics = frame.camera.resize(*size).intrinsics.double().numpy()
        self.focal_lengths = intrinsics[:2]
        self.principal_point = intrinsics[2:4]

    @cached_property
    def features(self) -> tuple[Float64[np.ndarray, "n 2"], UInt8[np.ndarray, "n 32"]]:
        """The pixel positions and the descriptors of the ORB features."""
        if min(self.grey.shape) < 48:
            return np.zeros((0, 2)), np.zeros((0, 32), np.uint8)
        detector = cv2.ORB.create(_FEATURE_COUNT, 1.3, 3, edgeThreshold=16, patchSize=23, fastThreshold=6)
        keypoints, descriptors = detector.detectAndCompute(self.grey, None)
        if descriptors is None:
            return np.zeros((0, 2)), np.zeros((0, 32), np.uint8)
        return np.array([keypoint.pt for keypoint in keypoints]), np.asarray(descriptors, np.uint8)

    @cached_property
    def sample_points(self) -> Float64[np.ndarray, "n 3"]:
        """The valid depths on a regular pixel grid, as points in the camera frame."""
        if self.depth is None:
            return np.zeros((0, 3))
        stride = max(round(np.sqrt(np.count_nonzero(self.depth) / _DEPTH_SAMPLE_COUNT)), 1)
        rows, columns = np.nonzero(self.depth[::stride, ::stride])
        pixels = stride * np.column_stack([columns, rows])
        return self.unproject_pixels(pixels) * self.look_up_depth(pixels)[:, None]

    def with_depth(self, depth: np.ndarray) -> "DownsampledView":
        """Return a view with the same image and features, and other depth."""
        view = copy.copy(self)
        view.depth = depth
        vars(view).pop("sample_points", None)
        return view

    def unproject_pixels(self, pixels: Float[np.ndarray, "n 2"]) -> Float64[np.ndarray, "n 3"]:
        """Return the ray of each pixel (x, y), scaled to z = 1."""
        return np.column_stack([(pixels - self.principal_point) / self.focal_lengths, np.ones(len(pixels))])

    def project_points(self, points: Float[np.ndarray, "*batch 3"]) -> Float64[np.ndarray, "*batch 2"]:
        """Return the pixel (x, y) of each point in the camera frame; (-1, -1) for points behind the camera."""
        depths = points[..., 2:]
        pixels = points[..., :2] / np.maximum(depths, 1e-9) * self.focal_lengths + self.principal_point
        return np.where(depths > 0, pixels, -1.0)

    def look_up_depth(self, pixels: Float[np.ndarray, "*batch 2"]) -> Float[np.ndarray, "*batch"]:
        """Return the depth at the nearest pixel; 0 where it is missing or outside the image."""
        if self.depth is None:
            return np.zeros(pixels.shape[:-1])
        height, width = self.depth.shape
        columns = np.rint(pixels[..., 0].clip(-1, width)).astype(int)
        rows = np.rint(pixels[..., 1].clip(-1, height)).astype(int)
        is_inside = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
        return np.where(is_inside, self.depth[rows % height, columns % width], 0.0)


class ViewCache:
    """Decodes each requested frame once."""

    def __init__(self, read_frame: Callable[[int], Frame], frame_count: int) -> None:
        self.frame_count = frame_count
        self._read_frame = read_frame
        self._views: dict[int, DownsampledView | None] = {}

    def get_view(self, index: int) -> DownsampledView | None:
        """Return None if `index` is out of range or the frame is unreadable, which mapping reports when it is due."""
        if index not in self._views and 0 <= index < self.frame_count:
            try:
                self._views[index] = DownsampledView(self._read_frame(index))
            except UserError:
                self._views[index] = None
        return self._views.get(index)

    def get_decoded_views(self) -> dict[int, DownsampledView]:
        return {index: view for index, view in sorted(self._views.items()) if view is not None}
