"""Removal of points on moving objects that have no box: other scans' beams pass through them."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

from scene4d.datamodules.driving.lidar import Scan
from scene4d.geometry.se3 import transform_points_float32
from scene4d.labelling.surfels import Points
from scene4d.utils.jit import jit

# A range image over the whole sphere.
_BIN_ANGLE = np.radians(0.5)
_ROW_COUNT = 360
_COLUMN_COUNT = 720
_MAX_BEAM_GAP_ROWS = 4  # beams further apart than this give no evidence about the space between them

_MAX_VISIBILITY_SCANS = 40
_MAX_VISIBILITY_RANGE_M = 50.0
_MIN_PASS_COUNT = 2
_RANGE_MARGIN_M = 0.5
_RANGE_MARGIN_RATIO = 0.03


def find_free_space_violations(
    points: Points, scans: Sequence[Scan], scene_from_scans: Sequence[np.ndarray]
) -> Bool[np.ndarray, "n"]:
    """Find the scene-frame `points` that at least two scans passed on every side, and more scans than hit them."""
    pass_counts = np.zeros(len(points), np.int32)
    hit_counts = np.zeros(len(points), np.int32)
    for index in np.unique(np.linspace(0, len(scans) - 1, _MAX_VISIBILITY_SCANS).round().astype(int)):
        origin = scans[index].origin.numpy()
        free_ranges = _compute_free_ranges(np.ascontiguousarray(scans[index].points.numpy() - origin))
        rays = transform_points_float32(np.linalg.inv(scene_from_scans[index]), points) - origin
        _count_visibility_votes(rays, free_ranges, pass_counts, hit_counts)
    return (pass_counts >= _MIN_PASS_COUNT) & (pass_counts > hit_counts)


@jit
def _compute_direction_bin(x: float, y: float, z: float) -> tuple[int, int]:
    row = int((np.arctan2(z, np.hypot(x, y)) + np.pi / 2) / _BIN_ANGLE)
    column = int((np.arctan2(y, x) + np.pi) / _BIN_ANGLE)
    return min(row, _ROW_COUNT - 1), column % _COLUMN_COUNT


@jit
def _compute_free_ranges(rays: np.ndarray) -> Float[np.ndarray, "rows columns"]:
    """Return, per direction, the shortest range of the beams around it; 0 without beams both above and below."""
    min_ranges = np.full((_ROW_COUNT, _COLUMN_COUNT), np.inf, np.float32)
    for index in range(len(rays)):
        x, y, z = rays[index]
        row, centre_column = _compute_direction_bin(x, y, z)
        for column_offset in (-1, 0, 1):
            column = (centre_column + column_offset) % _COLUMN_COUNT
            min_ranges[row, column] = min(min_ranges[row, column], np.sqrt(x * x + y * y + z * z))
    free_ranges = np.zeros_like(min_ranges)
    for row in range(_MAX_BEAM_GAP_ROWS, _ROW_COUNT - _MAX_BEAM_GAP_ROWS):
        for column in range(_COLUMN_COUNT):
            range_above = np.inf
            range_below = np.inf
            for row_offset in range(_MAX_BEAM_GAP_ROWS, 0, -1):  # the nearest beam is the last to be assigned
                if min_ranges[row + row_offset, column] < np.inf:
                    range_above = min_ranges[row + row_offset, column]
                if min_ranges[row - row_offset, column] < np.inf:
                    range_below = min_ranges[row - row_offset, column]
            if max(range_above, range_below) < np.inf:
                free_ranges[row, column] = min(range_above, range_below, min_ranges[row, column])
    return free_ranges


@jit
def _count_visibility_votes(
    rays: np.ndarray, free_ranges: np.ndarray, pass_counts: np.ndarray, hit_counts: np.ndarray
) -> None:
    for index in range(len(rays)):
        x, y, z = rays[index]
        distance = np.sqrt(x * x + y * y + z * z)
        if distance < _MAX_VISIBILITY_RANGE_M:
            range_difference = free_ranges[_compute_direction_bin(x, y, z)] - distance
            margin = _RANGE_MARGIN_M + _RANGE_MARGIN_RATIO * distance
            pass_counts[index] += range_difference > margin
            hit_counts[index] += abs(range_difference) <= margin
