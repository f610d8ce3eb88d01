"""Keyframe selection: the criteria by which keyframes are chosen.

`SlamKeyframeSelector` chooses the keyframes of the default SLAM. `MotionFilter` chooses the frames that a back end
publishes to the mapper, which then keeps only those that add to the map.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from scene4d.freeocc.slam.interface import SlamState
from scene4d.freeocc.slam.keyframes import SlamKeyframe
from scene4d.freeocc.slam.localisation import MAX_HOST_KEYFRAMES, TrackingResult
from scene4d.freeocc.slam.state import pack_poses
from scene4d.geometry.se3 import compute_pose_distance, invert_pose

_MIN_STRONG_INLIER_COUNT = 80
_WEAK_TRACKING_SCALE = 0.4  # multiplies both thresholds when there are fewer inliers, or a moving object without depth
_RECENT_KEYFRAME_COUNT = 128  # belong to the current visit
_DENSE_KEYFRAME_COUNT = 6  # of earlier visits, within `_DENSE_VIEW_DISTANCE`
_DENSE_VIEW_DISTANCE = 0.5  # see `SlamKeyframe.compute_view_distance`


@dataclass(frozen=True)
class SlamKeyframeSelector:
    min_parallax: float  # baseline / median depth
    min_rotation: float  # radians

    def needs_keyframe(self, result: TrackingResult, keyframes: Sequence[SlamKeyframe]) -> bool:
        """Return whether every nearby keyframe is beyond the parallax or the rotation threshold.

        The test covers all covisible keyframes, not only the latest, so revisiting a location adds no keyframes.
        With depth, neither does a new view of a location that earlier visits cover densely, which bounds the memory of
        a long stay. `keyframes` are all so far, in order of insertion.
        """
        reference = result.reference_keyframe
        is_weak = result.inlier_count < _MIN_STRONG_INLIER_COUNT or result.pyramid.motion_mask is not None
        threshold_scale = _WEAK_TRACKING_SCALE if is_weak else 1.0
        covisible = reference.find_covisible_keyframes(result.camera_from_world)
        for keyframe in covisible[:MAX_HOST_KEYFRAMES]:
            baseline, angle = compute_pose_distance(keyframe.camera_from_world, result.camera_from_world)
            parallax = baseline / reference.median_depth
            if max(parallax / self.min_parallax, angle / self.min_rotation) < threshold_scale:
                return False
        recent_keyframes = set(keyframes[-_RECENT_KEYFRAME_COUNT:])
        earlier = [keyframe for keyframe in covisible if keyframe not in recent_keyframes]
        if is_weak or reference.pyramid.surfel_map is None or len(earlier) < _DENSE_KEYFRAME_COUNT:
            return True
        return earlier[_DENSE_KEYFRAME_COUNT - 1].compute_view_distance(result.camera_from_world) > _DENSE_VIEW_DISTANCE


class MotionFilter:
    """Accepts a pose once the camera has moved `min_distance` metres or rotated `min_degrees` since the last one."""

    def __init__(self, min_distance: float, min_degrees: float) -> None:
        self.min_distance = min_distance
        self.min_rotation = np.radians(min_degrees)
        self.world_from_last: np.ndarray | None = None

    def accept_pose(self, world_from_camera: np.ndarray) -> bool:
        if self.world_from_last is not None:
            distance, angle = compute_pose_distance(invert_pose(world_from_camera), invert_pose(self.world_from_last))
            if distance < self.min_distance and angle < self.min_rotation:
                return False
        self.world_from_last = world_from_camera
        return True

    def get_state(self) -> dict[str, np.ndarray]:
        poses = [] if self.world_from_last is None else [self.world_from_last]
        return {"motion_filter/world_from_last": pack_poses(poses)}

    def set_state(self, state: SlamState) -> None:
        self.world_from_last = next(iter(state["motion_filter/world_from_last"].copy()), None)
