"""Segmentation of a keyframe's depth into foreground objects, such as a person."""

from collections.abc import Iterator
from functools import cached_property, reduce
from operator import or_

import cv2
import numpy as np
from jaxtyping import Bool, Float32

from scene4d.freeocc.mapping.keyframes import SAMPLE_STRIDE, MapKeyframe
from scene4d.freeocc.mapping.visibility import ANGULAR_TOLERANCE, compute_bias_tolerance, project_points
from scene4d.geometry.se3 import invert_pose

_MIN_SEGMENT_AREA_M2 = 0.02
_MAX_SEGMENT_DEPTH_RANGE_M = 0.8
_MAX_RELATIVE_NOISE = 0.01  # of the depth, between adjacent samples
_RIM_WIDTH = 4  # samples around a segment's core, where the surface turns away from the camera
_RIM_DEPTH_M = 0.2
_MIN_OCCLUDING_FRACTION = 0.5  # of a segment's outline
_BLOCK = np.ones((3, 3), np.uint8)


class SampledView:
    """Every `SAMPLE_STRIDE`-th depth of a keyframe as it was measured, with single missing pixels filled."""

    def __init__(self, keyframe: MapKeyframe) -> None:
        self.keyframe = keyframe
        self.intrinsics = tuple(value / SAMPLE_STRIDE for value in keyframe.intrinsics)

    @cached_property
    def depth(self) -> Float32[np.ndarray, "rows columns"]:
        """In metres; inf is missing."""
        keyframe = self.keyframe
        depth_uint16 = keyframe.depth_uint16 if keyframe.measured_depth is None else keyframe.measured_depth
        # Missing depth wraps round to the largest value.
        nearest = cv2.erode(depth_uint16 - np.uint16(1), _BLOCK)[::SAMPLE_STRIDE, ::SAMPLE_STRIDE] + np.uint16(1)
        return np.where(nearest > 0, nearest * np.float32(keyframe.depth_scale), np.float32(np.inf))

    def compare_points(self, points: Float32[np.ndarray, "n 3"], source: MapKeyframe) -> tuple[np.ndarray, np.ndarray]:
        """Return the masks of `source`'s camera-frame `points` that this view lacks, and that it sees through."""
        camera_from_source = invert_pose(self.keyframe.world_from_camera) @ source.world_from_camera
        _, pixel_indices, depths = project_points(points, camera_from_source, self.intrinsics, self.depth.shape)
        angle = ANGULAR_TOLERANCE + self.keyframe.rotation_error + source.rotation_error
        side = 2 * round(angle * abs(self.intrinsics[0])) + 1
        min_depth = cv2.erode(self.depth, np.ones((side, side), np.uint8)).ravel()[pixel_indices]
        is_absent = (pixel_indices >= 0) & (min_depth > depths + compute_bias_tolerance(depths))
        return is_absent, is_absent & np.isfinite(self.depth.ravel()[pixel_indices])


def find_foreground_points(keyframe: MapKeyframe, points: Float32[np.ndarray, "n 3"]) -> Bool[np.ndarray, " n"]:
    """Return the mask of the camera-frame `points` that project into a foreground object of `keyframe`."""
    view = SampledView(keyframe)
    if keyframe.foreground_mask is None:
        keyframe.foreground_mask = reduce(or_, segment_foreground(view), np.zeros(view.depth.shape, bool))
    _, pixel_indices, _ = project_points(points, np.eye(4), view.intrinsics, keyframe.foreground_mask.shape)
    return (pixel_indices >= 0) & keyframe.foreground_mask.ravel()[pixel_indices]


def segment_foreground(view: SampledView) -> Iterator[Bool[np.ndarray, "rows columns"]]:
    """Yield the masks of the compact surfaces that face the camera and lie in front of their surroundings."""
    depth = view.depth
    sample_size = depth / abs(view.intrinsics[0])
    # Within 45 degrees of facing the camera, which separates a person from the floor.
    with np.errstate(invalid="ignore"):
        is_core = cv2.dilate(depth, _BLOCK) - cv2.erode(depth, _BLOCK) < 2 * sample_size + _MAX_RELATIVE_NOISE * depth
    label_count, labels = cv2.connectedComponents(is_core.astype(np.uint8), connectivity=4)
    core_areas = np.bincount(labels[is_core], np.square(sample_size[is_core]), label_count)
    for label in np.flatnonzero(core_areas >= _MIN_SEGMENT_AREA_M2 / 2):
        mask = labels == label
        nearest, farthest = depth[mask].min(), depth[mask].max()
        if farthest - nearest > _MAX_SEGMENT_DEPTH_RANGE_M:
            continue
        is_in_layer = (depth > nearest - _RIM_DEPTH_M) & (depth < farthest + _RIM_DEPTH_M)
        for _ in range(_RIM_WIDTH):
            mask = _dilate(mask) & is_in_layer
        outline_depths = depth[_dilate(mask) & ~mask]
        is_occluded = outline_depths > farthest + _RIM_DEPTH_M
        is_large = np.square(sample_size[mask]).sum() >= _MIN_SEGMENT_AREA_M2
        if is_large and len(is_occluded) and is_occluded.mean() >= _MIN_OCCLUDING_FRACTION:
            yield mask


def _dilate(mask: Bool[np.ndarray, "rows columns"]) -> Bool[np.ndarray, "rows columns"]:
    return cv2.dilate(mask.view(np.uint8), _BLOCK).view(bool)
