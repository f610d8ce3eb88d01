"""Axis-aligned bounding boxes (AABBs)."""

import numpy as np
from jaxtyping import Float64

from scene4d.utils.jit import jit

Box = Float64[np.ndarray, "2 3"]  # the minimum and the maximum corner


@jit
def intersect_aabbs(boxes: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return the [N] mask of `boxes` [N, 2, 3] that intersect `box` [2, 3]."""
    mask = np.ones(len(boxes), np.bool_)
    for index in range(len(boxes)):
        for axis in range(3):
            mask[index] &= boxes[index, 0, axis] <= box[1, axis] and boxes[index, 1, axis] >= box[0, axis]
    return mask


@jit
def compute_aabb(points: np.ndarray, target_from_points: np.ndarray) -> np.ndarray:
    """Return the [2, 3] box of `points` [N, 3] in the target frame."""
    box = np.empty((2, 3))
    for axis in range(3):
        row = target_from_points[axis]
        low = np.inf
        high = -np.inf
        for index in range(len(points)):
            coordinate = row[0] * points[index, 0] + row[1] * points[index, 1] + row[2] * points[index, 2]
            low = min(low, coordinate)
            high = max(high, coordinate)
        box[0, axis] = low + row[3]
        box[1, axis] = high + row[3]
    return box


@jit
def find_points_in_aabb(points: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return the [N] mask of `points` [N, 3] that lie within `box` [2, 3]."""
    mask = np.ones(len(points), np.bool_)
    for index in range(len(points)):
        for axis in range(3):
            mask[index] &= (box[0, axis] <= points[index, axis]) & (points[index, axis] <= box[1, axis])
    return mask


def merge_aabbs(boxes: Float64[np.ndarray, "n 2 3"]) -> Box:
    """Return the smallest box that contains all `boxes`, of which there must be at least one."""
    return np.stack([boxes[:, 0].min(0), boxes[:, 1].max(0)])


def expand_aabb(box: Float64[np.ndarray, "*batch 2 3"], margin: float) -> Float64[np.ndarray, "*batch 2 3"]:
    """Return `box` with each face moved outwards by `margin`."""
    return box + np.array([[-margin], [margin]])
