"""RayIoU (Liu et al., 2024), computed as in SparseOcc: the IoU of the first voxels that LiDAR-like rays hit."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from jaxtyping import Float32, Float64, UInt8
from torch import Tensor

from scene4d.geometry.grids import VoxelGrid
from scene4d.geometry.se3 import transform_points
from scene4d.metrics.accumulator import SummedMetric, check_same_shape
from scene4d.utils.jit import jit

RANGE_THRESHOLDS_M = (1, 2, 4)
MAX_ORIGIN_COUNT = 8
_MAX_ORIGIN_OFFSET_M = 39  # along x and y
_MAX_PITCH = 0.21  # radians; the top of the nuScenes LiDAR's field of view
_MAX_STEP_COUNT = 1001  # ends a ray that never enters the grid
_LABEL_COUNT = 256


class RayIouMetric(SummedMetric):
    """A ray is a true positive if it hits the same class in both grids, at ranges that differ by under a threshold.

    Rays that hit nothing in the ground truth are skipped. A label is 0 for free, or the class index + 1.
    """

    def __init__(self, classes: Sequence[str], grid: VoxelGrid) -> None:
        super().__init__()
        self.classes = tuple(classes)
        self.grid = grid

    def update(
        self, predicted: UInt8[Tensor, "x y z"], truth: UInt8[Tensor, "x y z"], origins: Float64[np.ndarray, "n 3"]
    ) -> None:
        """Add one sample. `truth` has no visibility mask, and `origins` are in the grid's frame, in metres."""
        check_same_shape(predicted.shape, truth.shape)
        check_same_shape(predicted.shape, self.grid.shape)
        label_pairs = truth.cpu().numpy().astype(np.uint16) << 8 | predicted.cpu().numpy().astype(np.uint16)
        # The reference rounds both ends of each unit ray to float32, which decides the voxel for a grazing ray.
        voxel_size = np.float32(self.grid.voxel_size)
        points = np.concatenate([origins[:, None], origins[:, None] + make_ray_directions()], 1)
        voxel_points = ((points - np.array(self.grid.origin, np.float32)) / voxel_size).astype(np.float32)
        self.add("counts", _count_rays(np.ascontiguousarray(label_pairs), voxel_points.astype(np.float64), voxel_size))

    def compute(self) -> dict[str, float]:
        """Return RayIoU: overall, per threshold and per class. Classes that no ray hits in either grid are left out."""
        if not self.state:
            return {}
        counts = self.state["counts"][:, 1 : len(self.classes) + 1]
        hit_counts = counts[0] + counts[1]
        if not (is_hit := hit_counts > 0).any():
            return {}
        ious = counts[2:, is_hit] / (hit_counts - counts[2:])[:, is_hit]
        metrics = {"": ious.mean()}
        metrics |= {f"@{threshold}": row.mean() for threshold, row in zip(RANGE_THRESHOLDS_M, ious, strict=True)}
        metrics |= {f"/{name}": iou for name, iou in zip(np.array(self.classes)[is_hit], ious.mean(0), strict=True)}
        return {f"occupancy/ray_iou{suffix}": float(value) for suffix, value in metrics.items()}


@cache
def make_ray_directions() -> Float32[np.ndarray, "rays 3"]:
    """Return unit vectors at every degree of azimuth. The lowest beams hit the ground at 1, 2, ... sensor heights."""
    pitches = [math.atan(distance) - math.pi / 2 for distance in range(1, 11)]
    while pitches[-1] < _MAX_PITCH:
        pitches.append(pitches[-1] + (pitches[-1] - pitches[-2]))
    pitch, azimuth = np.meshgrid(pitches, np.deg2rad(np.arange(360)), indexing="ij")
    directions = np.stack([np.cos(pitch) * np.cos(azimuth), np.cos(pitch) * np.sin(azimuth), np.sin(pitch)], -1)
    return directions.reshape(-1, 3).astype(np.float32)


def select_ray_origins(
    global_from_vehicle: Float64[np.ndarray, "keyframes 4 4"],
    vehicle_from_lidar: Float64[np.ndarray, "4 4"],
    index: int,
) -> Float64[np.ndarray, "n 3"]:
    """Return the LiDAR's position at up to 8 nearby keyframes of a scene, in the vehicle frame of keyframe `index`."""
    global_from_lidar = global_from_vehicle @ vehicle_from_lidar
    lidar_positions = (np.linalg.inv(global_from_lidar[index]) @ global_from_lidar)[:, :3, 3].astype(np.float32)
    lidar_positions[index] = 0
    origins = transform_points(vehicle_from_lidar, lidar_positions.astype(np.float64))
    origins = origins[(np.abs(origins[:, :2]) < _MAX_ORIGIN_OFFSET_M).all(1)]
    return origins[np.linspace(0, len(origins) - 1, min(len(origins), MAX_ORIGIN_COUNT)).round().astype(int)]


@jit(nogil=True, error_model="numpy")
def _count_rays(label_pairs: np.ndarray, points: np.ndarray, voxel_size: np.float32) -> np.ndarray:
    """Return by label the counts of true hits, of predicted hits, and of true positives at each threshold.

    Args:
        label_pairs: [x, y, z] uint16, the true label times 256 plus the predicted label.
        points: [origins, 1 + rays, 3], in voxels: each origin, then a point on each of its rays.
        voxel_size: In metres.
    """
    counts = np.zeros((2 + len(RANGE_THRESHOLDS_M), _LABEL_COUNT), np.int64)
    for origin_points in points:
        for ray in range(1, len(origin_points)):
            truth, predicted, truth_range, predicted_range = _cast_ray(label_pairs, origin_points, ray)
            if truth:
                counts[0, truth] += 1
                counts[1, predicted] += 1
                error = abs(np.float32(truth_range) * voxel_size - np.float32(predicted_range) * voxel_size)
                for level, threshold in enumerate(RANGE_THRESHOLDS_M):
                    counts[2 + level, truth] += truth == predicted and error < threshold
    return counts


@jit(error_model="numpy")
def _start_axis(start: float, direction: float) -> tuple[int, int, float, float]:
    """Return the first voxel index, its increment, the range of the first boundary, and the boundaries' spacing."""
    index = int(start)
    step = 1 if direction >= 0 else -1
    if direction == 0:
        return index, step, np.inf, np.inf
    return index, step, (index + (step > 0) - start) / direction, step / direction


@jit(error_model="numpy")
def _cast_ray(label_pairs: np.ndarray, points: np.ndarray, ray: int) -> tuple[np.int64, np.int64, float, float]:
    """Traverse both grids at once (Amanatides and Woo, 1987) from `points[0]` through `points[ray]`.

    Returns:
        The first true and the first predicted label, or 0, and the ranges in voxels at which the ray leaves them.
    """
    dx = points[ray, 0] - points[0, 0]
    dy = points[ray, 1] - points[0, 1]
    dz = points[ray, 2] - points[0, 2]
    length = math.sqrt(dx * dx + dy * dy + dz * dz)
    x, step_x, next_x, spacing_x = _start_axis(points[0, 0], dx / length)
    y, step_y, next_y, spacing_y = _start_axis(points[0, 1], dy / length)
    z, step_z, next_z, spacing_z = _start_axis(points[0, 2], dz / length)
    size_x, size_y, size_z = label_pairs.shape
    truth = predicted = np.int64(0)
    truth_range = predicted_range = 0.0
    has_entered = False
    for _ in range(_MAX_STEP_COUNT):
        pair = np.int64(0)
        if 0 <= x < size_x and 0 <= y < size_y and 0 <= z < size_z:
            has_entered = True
            pair = np.int64(label_pairs[np.uint64(x), np.uint64(y), np.uint64(z)])
        elif has_entered:
            break
        if next_x < next_y and next_x < next_z:
            exit_range = next_x
            x += step_x
            next_x += spacing_x
        elif next_y < next_z:
            exit_range = next_y
            y += step_y
            next_y += spacing_y
        else:
            exit_range = next_z
            z += step_z
            next_z += spacing_z
        if pair:
            if not truth:
                truth = pair >> 8
                truth_range = exit_range
            if not predicted:
                predicted = pair & 255
                predicted_range = exit_range
            if truth and predicted:
                break
    if not has_entered:  # the reference then reads the grid's first voxel
        pair = np.int64(label_pairs[0, 0, 0])
        return pair >> 8, pair & 255, 0.0, 0.0
    return truth, predicted, truth_range, predicted_range
