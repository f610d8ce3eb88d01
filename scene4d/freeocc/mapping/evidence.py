"""Hits and misses: whether a depth frame confirms each Gaussian in its view, or sees through it."""

from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Int64

from scene4d.freeocc.mapping.gaussian_buffer import CONSECUTIVE_MISS_COUNT, HIT_COUNT, LAST_HIT_TIME
from scene4d.freeocc.mapping.observations import Observation, make_tolerance_window
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.mapping.visibility import (
    ANGULAR_TOLERANCE,
    Intrinsics,
    compute_bias_tolerance,
    compute_depth_tolerance,
    is_box_in_view,
    project_points,
)
from scene4d.geometry.se3 import invert_pose
from scene4d.utils.jit import jit

REQUIRED_MISS_COUNT = 3  # consecutive ones, for a Gaussian to be vacated; one with a single hit needs two
_WIDE_ANGULAR_TOLERANCE = 4 * ANGULAR_TOLERANCE
_SAME_VIEWPOINT_PARALLAX = 0.25  # baseline over depth, within which a sensor that measured a surface would again

# A frame sees through a Gaussian if all its depth within a window lies beyond it. The window depends on the anchor.
_NORMAL_TEST = 0  # `Observation.min_depth`
_WIDE_TEST = 1  # `_WIDE_ANGULAR_TOLERANCE`, if either camera was turning fast
_PARTIAL_TEST = 2  # holes count as far, since the sensor has measured the object of a partial keyframe


class Misses(NamedTuple):
    """The Gaussians in front of a frame's depth that neither it nor the previous frame has hit."""

    indices: Int64[np.ndarray, " n"]
    is_vacated: Bool[np.ndarray, " n"]  # enough consecutive frames have seen through it, despite any pose error
    is_beyond_bias: Bool[np.ndarray, " n"]  # this frame sees through it by more than `compute_bias_tolerance`


def update_evidence(scene_map: SceneMap, observation: Observation) -> Misses:
    """Count one frame as a hit or a miss of each Gaussian that it can test.

    A hit resets the count of consecutive misses, so a few recent frames outweigh any number of earlier ones, and
    isolated errors vacate nothing.
    """
    scene_map.observation_count += 1
    keyframe = observation.keyframe
    if keyframe.rotation_error > _WIDE_ANGULAR_TOLERANCE / 2:  # its pose is too uncertain to test anything
        return Misses(np.zeros(0, np.int64), np.zeros(0, bool), np.zeros(0, bool))
    columns = scene_map.buffer.columns
    rotation_errors = keyframe.rotation_error + np.array([each.rotation_error for each in scene_map.keyframes])
    tests = np.where(rotation_errors > ANGULAR_TOLERANCE, _WIDE_TEST, _NORMAL_TEST)
    tests[[each.is_partial for each in scene_map.keyframes]] = _PARTIAL_TEST
    min_depths = [observation.min_depth] * 3
    if (tests == _WIDE_TEST).any():
        window = make_tolerance_window(keyframe, _WIDE_ANGULAR_TOLERANCE - ANGULAR_TOLERANCE)
        min_depths[_WIDE_TEST] = cv2.erode(observation.min_depth, window)
    if (tests == _PARTIAL_TEST).any():
        window = make_tolerance_window(keyframe, ANGULAR_TOLERANCE + keyframe.rotation_error)
        min_depths[_PARTIAL_TEST] = cv2.erode(observation.depth, window)
    indices, is_vacated, is_beyond_bias = _count_hits_and_misses(
        columns.means,
        columns.keyframe_indices,
        columns.evidence,
        scene_map.buffer.run_bounds,
        scene_map.buffer.run_boxes,
        tests,
        invert_pose(keyframe.world_from_camera) @ scene_map.world_from_cameras,
        keyframe.intrinsics,
        observation.depth,
        tuple(min_depths),
        scene_map.observation_count,
    )
    return Misses(indices, is_vacated, is_beyond_bias)


@jit(nogil=True, error_model="numpy")
def _count_hits_and_misses(
    means: np.ndarray,
    keyframe_indices: np.ndarray,
    evidence: np.ndarray,
    run_bounds: np.ndarray,
    run_boxes: np.ndarray,
    anchor_tests: np.ndarray,
    camera_from_anchors: np.ndarray,
    intrinsics: Intrinsics,
    depth: np.ndarray,
    min_depths: tuple[np.ndarray, np.ndarray, np.ndarray],
    time: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    flat_depth = depth.ravel()
    missed_indices = np.empty(len(means), np.int64)
    is_vacated = np.empty(len(means), np.bool_)
    is_beyond_bias = np.empty(len(means), np.bool_)
    missed_count = 0
    for run in range(len(run_bounds) - 1):
        start = run_bounds[run]
        anchor = keyframe_indices[start]
        pose = camera_from_anchors[anchor]
        if not is_box_in_view(run_boxes[run], pose, intrinsics, depth.shape):
            continue
        baseline = np.sqrt(pose[0, 3] ** 2 + pose[1, 3] ** 2 + pose[2, 3] ** 2)
        flat_min_depth = min_depths[anchor_tests[anchor]].ravel()
        is_anchor_partial = anchor_tests[anchor] == _PARTIAL_TEST
        offsets, pixel_indices, point_depths = project_points(
            means[start : run_bounds[run + 1]], pose, intrinsics, depth.shape
        )
        run_evidence = evidence[start : run_bounds[run + 1]]
        # Most Gaussians are hit or occluded, in no predictable order, so this loop has no branch.
        passed_count = 0
        for offset in offsets:
            z = point_depths[offset]
            residual = flat_depth[np.uint32(pixel_indices[offset])] - z
            tolerance = compute_depth_tolerance(z)
            is_hit = np.int32(abs(residual) <= tolerance)
            miss_count = run_evidence[offset, CONSECUTIVE_MISS_COUNT]
            run_evidence[offset, HIT_COUNT] += is_hit
            run_evidence[offset, CONSECUTIVE_MISS_COUNT] = miss_count * (1 - is_hit)
            run_evidence[offset, LAST_HIT_TIME] = max(run_evidence[offset, LAST_HIT_TIME], time * is_hit)
            offsets[np.uint64(passed_count)] = offset
            passed_count += (residual > tolerance) & ((residual < np.inf) | is_anchor_partial | (miss_count > 0))
        for offset in offsets[:passed_count]:
            z = point_depths[offset]
            pixel_index = np.uint32(pixel_indices[offset])
            clearance = flat_min_depth[pixel_index] - z
            # Missing depth is no evidence, since dark and grazing surfaces give none. The exception is a surface that
            # appeared in a known view and was measured from here: no return then means that it has gone.
            is_tested = flat_depth[pixel_index] < np.inf
            is_tested |= is_anchor_partial and baseline < _SAME_VIEWPOINT_PARALLAX * z
            if is_tested and clearance > compute_depth_tolerance(z):
                run_evidence[offset, CONSECUTIVE_MISS_COUNT] += 1
            miss_count = run_evidence[offset, CONSECUTIVE_MISS_COUNT]
            if (is_tested or miss_count > 0) and run_evidence[offset, LAST_HIT_TIME] < time - 1:
                missed_indices[missed_count] = start + offset
                is_vacated[missed_count] = miss_count >= min(run_evidence[offset, HIT_COUNT] + 1, REQUIRED_MISS_COUNT)
                is_beyond_bias[missed_count] = clearance > compute_bias_tolerance(z)
                missed_count += 1
    return missed_indices[:missed_count], is_vacated[:missed_count], is_beyond_bias[:missed_count]
