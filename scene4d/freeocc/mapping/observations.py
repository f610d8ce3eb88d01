"""A posed depth frame, prepared for comparison with the map."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from jaxtyping import Float32, Int64

from scene4d.freeocc.mapping.keyframes import SAMPLE_STRIDE, MapKeyframe
from scene4d.freeocc.mapping.visibility import ANGULAR_TOLERANCE
from scene4d.io.indoor import Frame
from scene4d.utils.jit import jit

_MIN_HOLE = np.ones((3, 3), np.uint8)
_MAX_FINITE_DEPTH = 1e30


@dataclass
class Observation:
    """Everything about a frame that does not depend on the map, so that frames can be prepared in parallel."""

    frame: Frame
    keyframe: MapKeyframe  # the frame as the map would store it
    is_slam_keyframe: bool  # False if the camera has not moved since the SLAM back end's last keyframe
    sample_points: Float32[np.ndarray, "n 3"]  # in the camera frame
    sample_pixel_indices: Int64[np.ndarray, " n"]  # row-major, in the grid of every `SAMPLE_STRIDE`-th pixel
    depth: Float32[np.ndarray, "height width"]  # also beyond `max_depth`; inf is missing
    min_depth: Float32[np.ndarray, "height width"]  # the minimum of `depth` within `ANGULAR_TOLERANCE`; 0 near a hole

    @classmethod
    def from_frame(cls, frame: Frame, max_pixel_count: int, max_depth: float, is_slam_keyframe: bool = True) -> Self:
        """Prepare `frame`, which needs depth and a pose. Only a SLAM keyframe's image is encoded."""
        keyframe = MapKeyframe.from_frame(frame, max_pixel_count, max_depth, with_image=is_slam_keyframe)
        sensor_depth = np.ascontiguousarray(frame.depth, np.float32)
        depth = _restore_far_depth(keyframe.depth_uint16, keyframe.depth_scale, sensor_depth, float(max_depth))
        # A hole may be a dark or thin surface, so nothing near it is seen through. Single missing pixels are ignored.
        is_hole = cv2.erode(cv2.compare(depth, _MAX_FINITE_DEPTH, cv2.CMP_GT), _MIN_HOLE)
        min_depth = cv2.copyTo(depth, cv2.bitwise_not(is_hole))  # zero-initialised
        min_depth = cv2.erode(min_depth, make_tolerance_window(keyframe), min_depth)
        return cls(frame, keyframe, is_slam_keyframe, *keyframe.unproject(SAMPLE_STRIDE), depth, min_depth)


def make_tolerance_window(keyframe: MapKeyframe, angle: float = ANGULAR_TOLERANCE) -> np.ndarray:
    """Return the square structuring element that spans `angle` radians either side of a pixel."""
    side = 2 * round(angle * abs(keyframe.intrinsics[0])) + 1
    return np.ones((side, side), np.uint8)


@jit(nogil=True, error_model="numpy")
def _restore_far_depth(
    depth_uint16: np.ndarray, depth_scale: float, sensor_depth: np.ndarray, max_depth: float
) -> np.ndarray:
    """Dequantise a keyframe's depth, with inf for missing. Depth beyond `max_depth` also shows space to be free."""
    height, width = depth_uint16.shape
    depth = np.empty((height, width), np.float32)
    sensor_columns = ((np.arange(width) + 0.5) * sensor_depth.shape[1] / width).astype(np.uint64)
    for row in range(height):
        sensor_row = sensor_depth[np.uint64((row + 0.5) * sensor_depth.shape[0] / height)]
        for column in range(width):
            value = sensor_row[sensor_columns[column]]
            depth[row, column] = value if value > max_depth else np.float32(np.inf)
        for column in range(width):  # a separate loop, which compiles to SIMD
            value = np.float32(depth_uint16[row, column]) * np.float32(depth_scale)
            depth[row, column] = value if value > 0 else depth[row, column]
    return depth
