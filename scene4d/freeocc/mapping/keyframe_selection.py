"""Keyframe selection for the map: which frames it stores, whole or in part.

The SLAM back end chooses its own keyframes for tracking, and publishes frames to the map at a finer spacing.
"""

import dataclasses
from collections import deque
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Int64, UInt8

from scene4d.freeocc.mapping.clearing import MIN_OBJECT_AREA_M2
from scene4d.freeocc.mapping.gaussian_buffer import CONFIRMED_HIT_COUNT
from scene4d.freeocc.mapping.keyframes import SAMPLE_STRIDE, MapKeyframe, encode_jpeg
from scene4d.freeocc.mapping.observations import Observation
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.mapping.view_comparison import (
    IN_VIEW,
    NEAR_SURFACE,
    OBSERVED,
    SEEN_THROUGH,
    classify_points,
    find_neighbour_keyframes,
)
from scene4d.freeocc.mapping.visibility import ANGULAR_TOLERANCE
from scene4d.geometry.se3 import compute_pose_distance, invert_pose, transform_points
from scene4d.geometry.voxel_hash import compute_voxel_keys

_SAME_POSITION_M = 0.01
_SAME_ORIENTATION_RAD = np.radians(0.5)
_MIN_OBJECT_SAMPLE_COUNT = 4
_PERSISTENCE_VOXEL_SIZE_M = 0.1
_RELATIVE_OUTLINE_DEPTH = 0.1  # a pixel next to an object belongs to it if their depths differ by less


class Selection(NamedTuple):
    """A keyframe to insert, and the number of frames that have shown its depth."""

    keyframe: MapKeyframe
    hit_count: int


class MapKeyframeSelector:
    """Keeps a frame whole if it shows new surface, and in part if it shows a change in a view that the map has."""

    def __init__(self, novelty: float) -> None:
        """`novelty` is the fraction of a frame's depth that must be new for the frame to be kept whole."""
        self.novelty = novelty
        self._recent_change_keys: deque[np.ndarray] = deque(maxlen=CONFIRMED_HIT_COUNT - 1)
        self._previous_pose: np.ndarray | None = None

    def select_keyframe(self, scene_map: SceneMap, observation: Observation) -> Selection | None:
        """Return what to add to `scene_map` of the next frame, or None. The map's voxel hash must be up to date."""
        keyframe = observation.keyframe
        points = observation.sample_points
        if not len(points):
            return None
        neighbours = find_neighbour_keyframes(scene_map, keyframe, float(points[:, 2].mean()))
        flags = classify_points(points, keyframe.world_from_camera, neighbours)
        is_unexplained = flags & (OBSERVED | NEAR_SURFACE) == 0
        is_intruding = is_unexplained & (flags & SEEN_THROUGH > 0)  # in space that was free
        min_novel_count = self.novelty * len(points)
        is_stationary = self._is_camera_stationary(observation, neighbours)

        # For a stationary camera, surface that was occluded or gave no depth before is a change too. For a moving
        # camera it counts towards the novelty, and so enters the map with a whole keyframe.
        is_changed = is_unexplained & (flags & IN_VIEW > 0) if is_stationary else is_intruding.copy()
        is_changed &= keyframe.rotation_error <= ANGULAR_TOLERANCE
        if is_changed.sum() >= _MIN_OBJECT_SAMPLE_COUNT:
            is_changed[is_changed] = scene_map.find_gaussians(points[is_changed], keyframe.world_from_camera) < 0
        labels = _label_objects(observation, is_changed)
        is_large = (labels > 0) & (np.bincount(labels, is_intruding)[labels] >= max(min_novel_count, 1))

        if observation.is_slam_keyframe or not neighbours:
            is_novel = flags & OBSERVED == 0
            # An intruding object does not count as novel: a whole keyframe would stay after a passer-by has left.
            if is_large.any() or any(neighbour.is_partial for neighbour in neighbours):
                is_novel &= flags & SEEN_THROUGH == 0
            if is_stationary and self.novelty > 0:  # from the same pose, scattered differences are noise
                is_novel = _label_objects(observation, is_unexplained & ~is_intruding) > 0
            if is_novel.sum() >= min_novel_count:
                self._recent_change_keys.clear()
                return Selection(_ensure_image_is_encoded(observation), 1)

        is_persistent = self._find_persistent_objects(observation, labels)
        is_selected = is_persistent | is_large
        if not is_selected.any():
            return None
        hit_count = CONFIRMED_HIT_COUNT if is_persistent[is_selected].all() else 1
        return Selection(_make_partial_keyframe(observation, is_selected, neighbours), hit_count)

    def _is_camera_stationary(self, observation: Observation, neighbours: list[MapKeyframe]) -> bool:
        """Return whether the pose equals the previous frame's and a keyframe's, even if SLAM published the frame."""
        pose = observation.keyframe.world_from_camera
        previous_pose = pose if self._previous_pose is None else self._previous_pose
        self._previous_pose = pose
        if not neighbours:
            return False
        if not observation.is_slam_keyframe:
            return True
        return _is_same_pose(pose, previous_pose) and _is_same_pose(pose, neighbours[0].world_from_camera)

    def _find_persistent_objects(
        self, observation: Observation, labels: Int64[np.ndarray, " n"]
    ) -> Bool[np.ndarray, " n"]:
        """Return the mask of samples whose object overlaps a change in each of the preceding frames."""
        positions = labels.nonzero()[0]
        world_points = transform_points(observation.keyframe.world_from_camera, observation.sample_points[positions])
        keys = compute_voxel_keys(world_points, _PERSISTENCE_VOXEL_SIZE_M)
        has_full_history = len(self._recent_change_keys) == self._recent_change_keys.maxlen
        is_label_persistent = np.full(labels.max() + 1, has_full_history)
        is_label_persistent[0] = False
        for earlier_keys in self._recent_change_keys if len(keys) else ():
            overlap_counts = np.bincount(labels[positions], np.isin(keys, earlier_keys), len(is_label_persistent))
            is_label_persistent &= overlap_counts > 0
        self._recent_change_keys.append(keys)
        return is_label_persistent[labels]


def _is_same_pose(world_from_first: np.ndarray, world_from_second: np.ndarray) -> bool:
    distance, angle = compute_pose_distance(invert_pose(world_from_first), invert_pose(world_from_second))
    return bool(distance < _SAME_POSITION_M and angle < _SAME_ORIENTATION_RAD)


def _ensure_image_is_encoded(observation: Observation) -> MapKeyframe:
    if not len(observation.keyframe.jpeg):
        observation.keyframe.jpeg = encode_jpeg(observation.frame.image)
    return observation.keyframe


def _make_sample_mask(observation: Observation, is_set: Bool[np.ndarray, " n"]) -> UInt8[np.ndarray, "rows columns"]:
    """Return the grid of every `SAMPLE_STRIDE`-th pixel, with 1 at the samples for which `is_set`."""
    mask = np.zeros(observation.depth[::SAMPLE_STRIDE, ::SAMPLE_STRIDE].shape, np.uint8)
    mask.ravel()[observation.sample_pixel_indices[is_set]] = 1
    return mask


def _label_objects(observation: Observation, is_member: Bool[np.ndarray, " n"]) -> Int64[np.ndarray, " n"]:
    """Label the samples by their 8-connected component of `is_member`; 0 for others and for too small components."""
    if is_member.sum() < _MIN_OBJECT_SAMPLE_COUNT:
        return np.zeros(len(is_member), np.int64)
    _, label_image = cv2.connectedComponents(_make_sample_mask(observation, is_member))
    labels = label_image.ravel()[observation.sample_pixel_indices].astype(np.int64)
    sample_areas = (observation.sample_points[:, 2] * SAMPLE_STRIDE / observation.keyframe.intrinsics[0]) ** 2
    is_object = np.bincount(labels) >= _MIN_OBJECT_SAMPLE_COUNT
    is_object &= np.bincount(labels, sample_areas) >= MIN_OBJECT_AREA_M2
    return labels * is_object[labels]


def _make_partial_keyframe(
    observation: Observation, is_selected: Bool[np.ndarray, " n"], neighbours: list[MapKeyframe]
) -> MapKeyframe:
    """Return a keyframe with only the pixels around the selected samples that no neighbour has observed."""
    keyframe = _ensure_image_is_encoded(observation)
    # The dilation recovers an object's outline and base, whose samples are within tolerance of the background.
    radius = round(ANGULAR_TOLERANCE * abs(keyframe.intrinsics[0]) / SAMPLE_STRIDE) + 1
    window = np.ones((2 * radius + 1,) * 2, np.uint8)
    sample_depths = keyframe.depth[::SAMPLE_STRIDE, ::SAMPLE_STRIDE] * _make_sample_mask(observation, is_selected)
    nearest = cv2.erode(np.where(sample_depths > 0, sample_depths, np.float32(np.inf)), window)
    farthest = cv2.dilate(sample_depths, window)
    height, width = keyframe.depth_uint16.shape
    nearest, farthest = (
        each.repeat(SAMPLE_STRIDE, 0).repeat(SAMPLE_STRIDE, 1)[:height, :width] for each in (nearest, farthest)
    )
    depth = keyframe.depth
    mask = (depth > nearest * (1 - _RELATIVE_OUTLINE_DEPTH)) & (depth < farthest * (1 + _RELATIVE_OUTLINE_DEPTH))
    partial = dataclasses.replace(keyframe, depth_uint16=keyframe.depth_uint16 * mask, is_partial=True)
    points, pixel_indices = partial.unproject()
    flags = classify_points(points, keyframe.world_from_camera, neighbours)
    partial.depth_uint16.ravel()[pixel_indices[flags & OBSERVED > 0]] = 0
    return partial
