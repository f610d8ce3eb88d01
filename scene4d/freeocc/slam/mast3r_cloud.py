"""Depth maps from MASt3R-SLAM's point cloud, which concatenates its keyframes' confident points in raster order."""

from itertools import pairwise

import cv2
import numpy as np
import torch
from jaxtyping import Float32, Float64
from scipy.ndimage import median_filter

from scene4d.geometry.cameras import Camera

_MAX_KEYFRAME_POINT_COUNT = 512 * 512
_MAX_CLOUD_POINT_COUNT = 3_000_000  # that are rendered if the cloud has lost its order
_RENDERED_DEPTH_WIDTH = 160
_MEDIAN_WINDOW = 15  # points
_MAX_ROW_DECREASE = 0.1  # within a keyframe, relative to the image height
_VIEW_MARGIN = 0.25  # relative to the image size; without a calibration, its rays differ from the recording's
_MIN_ASSIGNED_RATIO = 0.95


def split_cloud_by_keyframe(
    points: Float32[np.ndarray, "n 3"], world_from_cameras: Float64[np.ndarray, "k 4 4"], camera: Camera
) -> list[np.ndarray]:
    """Return each keyframe's own points; or for each the whole cloud, if another program has reordered it.

    With its own points alone, a keyframe sees through a person whom another keyframe saw, and the mapper removes them.
    """
    ends = [0]
    for world_from_camera in world_from_cameras:
        candidates = points[ends[-1] : ends[-1] + _MAX_KEYFRAME_POINT_COUNT]
        ends.append(ends[-1] + _count_raster_points(_transform_to_camera(candidates, world_from_camera), camera))
    if ends[-1] < _MIN_ASSIGNED_RATIO * len(points):
        return [points[:: len(points) // _MAX_CLOUD_POINT_COUNT + 1]] * len(world_from_cameras)
    return [points[start:end] for start, end in pairwise(ends)]


def render_cloud_depth(points: Float32[np.ndarray, "n 3"], world_from_camera: np.ndarray, camera: Camera) -> np.ndarray:
    """Z-buffer the points at a low resolution, which closes the gaps between them, and upsample to `camera`."""
    small = camera.resize(_RENDERED_DEPTH_WIDTH, round(_RENDERED_DEPTH_WIDTH * camera.height / camera.width))
    camera_points = _transform_to_camera(points, world_from_camera)
    pixels, is_visible = small.project(camera_points)
    x, y = (pixels[is_visible] + 0.5).long().unbind(-1)
    z_buffer = torch.zeros(small.height * small.width)
    z_buffer.scatter_reduce_(0, y * small.width + x, camera_points[is_visible, 2], "amin", include_self=False)
    depth = z_buffer.view(small.height, small.width).numpy()
    return cv2.resize(depth, (camera.width, camera.height), interpolation=cv2.INTER_NEAREST_EXACT)


def _transform_to_camera(points: np.ndarray, world_from_camera: np.ndarray) -> torch.Tensor:
    pose = world_from_camera.astype(np.float32)
    return torch.from_numpy((points - pose[:3, 3]) @ pose[:3, :3])


def _count_raster_points(camera_points: torch.Tensor, camera: Camera) -> int:
    """Return the length of the prefix that lies in the view, with rows that never decrease much."""
    positions = camera.project(camera_points)[0].numpy() / [camera.width, camera.height]
    is_in_view = (camera_points[:, 2].numpy() > 0) & (np.abs(positions - 0.5) < 0.5 + _VIEW_MARGIN).all(1)
    rows = median_filter(np.where(is_in_view, positions[:, 1], -1), _MEDIAN_WINDOW, mode="nearest")
    is_past_end = (rows == -1) | (rows < np.maximum.accumulate(rows) - _MAX_ROW_DECREASE)
    return int(np.append(is_past_end, True).argmax())
