"""The final removal of unconfirmed Gaussians that other keyframes see through: artefacts, and traces of motion."""

from collections.abc import Sequence
from functools import reduce
from operator import iadd

import cv2
import numpy as np
from jaxtyping import Int64

from scene4d.freeocc.mapping.clearing import remove_gaussians_with_depth
from scene4d.freeocc.mapping.gaussian_buffer import (
    CONFIRMED_HIT_COUNT,
    CONSECUTIVE_MISS_COUNT,
    HIT_COUNT,
    LAST_HIT_TIME,
)
from scene4d.freeocc.mapping.keyframes import MapKeyframe
from scene4d.freeocc.mapping.observations import make_tolerance_window
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.mapping.visibility import Intrinsics, compute_bias_tolerance, project_points
from scene4d.utils.jit import jit
from scene4d.utils.threads import WORKER_COUNT, map_in_threads

_MIN_MISS_COUNT = 4  # keyframes that see through an outlier
_MIN_MISSES_PER_HIT = 5
_MOTION_TIME_OFFSETS = np.arange(-3, 4)  # frames around the departure of an object, in which others may be moving too


def remove_outliers(scene_map: SceneMap) -> None:
    """Remove the Gaussians that `find_free_space_violations` finds, and the keyframes' depth at their positions."""
    remove_gaussians_with_depth(scene_map, find_free_space_violations(scene_map))


def find_free_space_violations(scene_map: SceneMap) -> Int64[np.ndarray, " n"]:
    """Return the indices of the Gaussians that a large majority of keyframes see through.

    A Gaussian that several frames have hit, the latest that tested it among them, is exempt. It belongs to an object
    that arrived after the keyframes that saw through its position.
    """
    columns = scene_map.buffer.columns
    is_unconfirmed = columns.evidence[:, HIT_COUNT] < CONFIRMED_HIT_COUNT
    indices = (is_unconfirmed | (columns.evidence[:, CONSECUTIVE_MISS_COUNT] > 0)).nonzero()[0]
    indices = indices[columns.keyframe_indices[indices].argsort(kind="stable")]
    anchor_bounds = np.searchsorted(columns.keyframe_indices[indices], np.arange(len(scene_map.keyframes) + 1))
    means = columns.means.take(indices, 0)

    def count_votes(keyframes: Sequence[MapKeyframe]) -> np.ndarray:
        votes = np.zeros((len(indices), 2), np.int32)
        for keyframe in keyframes:
            min_depth = keyframe.depth_uint16 - np.uint16(1)  # missing depth wraps round to the largest value
            min_depth = cv2.erode(min_depth, make_tolerance_window(keyframe), min_depth)
            anchors = scene_map.find_keyframes_near(keyframe.compute_frustum_box())
            _add_votes(
                votes,
                means,
                anchor_bounds,
                anchors,
                np.linalg.inv(keyframe.world_from_camera) @ scene_map.world_from_cameras[anchors],
                keyframe.intrinsics,
                keyframe.depth_uint16,
                np.float32(keyframe.depth_scale),
                min_depth,
            )
        return votes

    shards = [scene_map.keyframes[first::WORKER_COUNT] for first in range(WORKER_COUNT)]
    hit_counts, miss_counts = reduce(iadd, map_in_threads(count_votes, shards)).T
    is_outlier = miss_counts >= np.maximum(_MIN_MISSES_PER_HIT * hit_counts, _MIN_MISS_COUNT)
    evidence = columns.evidence[indices]
    is_seen_through = (miss_counts > 0) | (evidence[:, CONSECUTIVE_MISS_COUNT] > 0)
    # Earlier keyframes also see through an obstacle that arrived and stayed, so there must be a sign of motion too.
    motion_times = np.add.outer(np.array(list(scene_map.departure_times), int), _MOTION_TIME_OFFSETS)
    is_near_departure = np.isin(evidence[:, LAST_HIT_TIME], motion_times)
    has_motion = is_near_departure | (evidence[:, CONSECUTIVE_MISS_COUNT] > 0)
    is_partial = np.array([keyframe.is_partial for keyframe in scene_map.keyframes])[columns.keyframe_indices[indices]]
    is_outlier |= is_partial & is_seen_through & has_motion & is_unconfirmed[indices]
    return indices[is_outlier]


@jit(nogil=True)
def _add_votes(
    votes: np.ndarray,
    means: np.ndarray,
    anchor_bounds: np.ndarray,
    anchors: np.ndarray,
    camera_from_anchors: np.ndarray,
    intrinsics: Intrinsics,
    depth_uint16: np.ndarray,
    depth_scale: np.float32,
    min_depth_minus_one: np.ndarray,
) -> None:
    """Add one keyframe's hits to column 0 of `votes`, and its misses to column 1. `means` are sorted by anchor."""
    flat_depth = depth_uint16.ravel()
    flat_min_depth = min_depth_minus_one.ravel()
    for position, anchor in enumerate(anchors):
        start = anchor_bounds[anchor]
        stop = anchor_bounds[anchor + 1]
        anchor_votes = votes[start:stop]
        offsets, pixel_indices, point_depths = project_points(
            means[start:stop], camera_from_anchors[position], intrinsics, depth_uint16.shape
        )
        for offset in offsets:
            pixel_index = np.uint32(pixel_indices[offset])
            z = point_depths[offset]
            is_valid = flat_depth[pixel_index] > 0
            clearance = compute_bias_tolerance(z)
            is_hit = abs(np.float32(flat_depth[pixel_index]) * depth_scale - z) < clearance
            is_miss = np.float32(flat_min_depth[pixel_index] + 1) * depth_scale > z + clearance
            anchor_votes[offset, 0] += is_valid & is_hit
            anchor_votes[offset, 1] += is_valid & is_miss
