"""Rejection of moving objects, such as a person who walks past, so that tracking uses only the static scene.

Robust kernels are not enough: a near, textured object can outweigh a distant background, and its motion resembles a
translation of the camera. So moving objects are masked, in the frame and in the keyframes, on either of two cues:

- Free space: the object lies where another view measured free space.
- Motion: the object is in the foreground, and its KLT matches contradict the pose that the background gives.

Both cues need sensor depth.
"""

from dataclasses import replace

import numpy as np

from scene4d.freeocc.slam.frame_pyramid import FramePyramid
from scene4d.freeocc.slam.keyframes import SlamKeyframe
from scene4d.freeocc.slam.localisation import MAX_HOST_KEYFRAMES, TrackingResult, localise_frame
from scene4d.freeocc.slam.object_segmentation import (
    MIN_OBJECT_POINT_COUNT,
    segment_free_space_violations,
)
from scene4d.freeocc.slam.patch_matching import match_patches
from scene4d.freeocc.slam.reprojection import (
    CAUCHY_SCALE,
    INLIER_THRESHOLD,
    linearise_reprojection,
    marginalise_inverse_depths,
)
from scene4d.geometry.se3 import invert_pose

_FREE_SPACE_RANKS = (0, 1, 2, 5)  # of the covisible keyframes, by distance, whose free space a frame is tested against
_MIN_CONFLICT_RATIO = 0.01  # from which the free-space cue is evaluated
_MAX_INLIER_RATIO = 0.7  # up to which the motion cue is evaluated
_MAX_RELATIVE_INLIER_RATIO = 0.4  # of a moving object's points, relative to the background's
_MIN_INLIER_GAIN = 1.2  # of the background's points, once a foreground object no longer biases the pose
_MIN_PRETEST_INLIER_GAIN = 1.1  # the same without matching again, which is much faster
_MIN_BACKGROUND_INLIER_COUNT = 30


def localise_despite_occlusion(result: TrackingResult, hosts: list[SlamKeyframe]) -> TrackingResult:
    """Mask the objects of the frame that lie in the free space of `hosts`, and if there are any, localise again."""
    if not _has_free_space_conflict(result):
        return result
    masked = _mask_entering_objects(result.pyramid, result.camera_from_world, hosts)
    return result if masked is result.pyramid else localise_frame(masked, hosts, result.camera_from_world)


def remove_moved_objects(result: TrackingResult, predicted_from_world: np.ndarray) -> TrackingResult:
    """Mask, in the keyframes near a tracked frame, the objects that have moved since. Return the corrected result.

    Args:
        result: The frame's accepted result.
        predicted_from_world: The motion model's pose, which no object in this frame has biased.
    """
    has_conflict = _has_free_space_conflict(result)
    has_outliers = result.inlier_ratio < _MAX_INLIER_RATIO
    if result.pyramid.surfel_map is None or not (has_conflict or has_outliers):
        return result
    background_pose = _find_background_pose(result, predicted_from_world) if has_outliers else None
    if background_pose is None and not has_conflict:
        return result
    pose = result.camera_from_world if background_pose is None else background_pose
    hosts = result.reference_keyframe.find_covisible_keyframes(pose)
    has_changed = False
    for keyframe in dict.fromkeys([result.reference_keyframe, *hosts[:MAX_HOST_KEYFRAMES]]):
        original_pyramid = keyframe.pyramid
        if background_pose is not None:
            _mask_mismatching_objects(keyframe, result.pyramid, pose)
        _mask_departed_objects(keyframe, result.pyramid, pose)
        has_changed |= keyframe.pyramid is not original_pyramid
        if keyframe.pyramid.dynamic_mask is None and not has_changed:  # the reference shows no moving object
            break
    if not has_changed:
        return result
    corrected = localise_despite_occlusion(localise_frame(result.pyramid, hosts, pose), hosts)
    return corrected if corrected.is_acceptable(pose) else result


def mask_new_keyframe(keyframe: SlamKeyframe, reference: SlamKeyframe) -> None:
    """Remove the moving objects from a keyframe that is not connected yet."""
    covisible = reference.find_covisible_keyframes(keyframe.camera_from_world)
    masked = _mask_entering_objects(keyframe.pyramid, keyframe.camera_from_world, covisible)
    if masked is not keyframe.pyramid and masked.dynamic_mask is not None:
        keyframe.mask_region(masked.dynamic_mask)
    if reference.pyramid.dynamic_mask is not None:  # the object may now be where no keyframe has seen free space
        _mask_mismatching_objects(keyframe, reference.pyramid, reference.camera_from_world)


def _has_free_space_conflict(result: TrackingResult) -> bool:
    """A masked region has no surfels, so ICP cannot count a conflict there."""
    has_mask = result.pyramid.dynamic_mask is not None or result.reference_keyframe.pyramid.dynamic_mask is not None
    return has_mask or result.conflict_ratio >= _MIN_CONFLICT_RATIO


def _mask_entering_objects(
    pyramid: FramePyramid, camera_from_world: np.ndarray, covisible: list[SlamKeyframe]
) -> FramePyramid:
    if pyramid.surfel_map is None:
        return pyramid
    world_from_camera = invert_pose(camera_from_world)
    views = [
        (keyframe.pyramid.surfel_map, keyframe.camera_from_world @ world_from_camera)
        for rank, keyframe in enumerate(covisible)
        if rank in _FREE_SPACE_RANKS and keyframe.pyramid.surfel_map
    ]
    return pyramid.mask_region(segment_free_space_violations(pyramid.surfel_map, views))


def _mask_departed_objects(keyframe: SlamKeyframe, pyramid: FramePyramid, camera_from_world: np.ndarray) -> None:
    if pyramid.surfel_map is None or keyframe.pyramid.surfel_map is None:
        return
    camera_from_keyframe = camera_from_world @ invert_pose(keyframe.camera_from_world)
    mask = segment_free_space_violations(keyframe.pyramid.surfel_map, [(pyramid.surfel_map, camera_from_keyframe)])
    # Depth that lags behind colour during a fast rotation violates free space too, but its points still match.
    if mask is not None and _is_mismatching(keyframe, mask, pyramid, camera_from_world):
        keyframe.mask_region(mask)


def _find_background_pose(result: TrackingResult, predicted_from_world: np.ndarray) -> np.ndarray | None:
    """Leave out each foreground object of the reference in turn. Return the pose if the rest then fits better."""
    reference = result.reference_keyframe
    surfel_map = reference.pyramid.surfel_map
    if surfel_map is None or not reference.get_foreground_masks():
        return None
    pixels = surfel_map.find_pixels(result.points[:, :2] / result.points[:, 2:3].clip(min=1e-3))
    for mask in reference.get_foreground_masks():
        pretest_gain = result.compute_inlier_gain(~mask[pixels])
        if pretest_gain < _MIN_PRETEST_INLIER_GAIN:
            continue
        background = replace(reference, covisibility_edges={})
        background.mask_region(mask)
        if len(background.points.coordinates) < _MIN_BACKGROUND_INLIER_COUNT:
            continue
        initial_poses = [result.camera_from_world]
        if pretest_gain >= _MIN_INLIER_GAIN:  # the bias may exceed the convergence radius
            initial_poses.append(predicted_from_world)
        for initial_pose in initial_poses:
            pose = localise_frame(result.pyramid, [background], initial_pose).camera_from_world
            inlier_count, visible_count = _count_inliers(background, result.pyramid, pose)
            if inlier_count < max(visible_count / 2, _MIN_BACKGROUND_INLIER_COUNT):
                continue
            biased_count, _ = _count_inliers(background, result.pyramid, result.camera_from_world)
            has_gain = inlier_count >= _MIN_INLIER_GAIN * biased_count
            if has_gain and _is_mismatching(reference, mask, result.pyramid, pose):
                return pose
    return None


def _mask_mismatching_objects(keyframe: SlamKeyframe, pyramid: FramePyramid, camera_from_world: np.ndarray) -> None:
    for mask in keyframe.get_foreground_masks():
        if _is_mismatching(keyframe, mask, pyramid, camera_from_world):
            keyframe.mask_region(mask)


def _is_mismatching(
    keyframe: SlamKeyframe, mask: np.ndarray, pyramid: FramePyramid, camera_from_world: np.ndarray
) -> bool:
    """Return whether the keyframe's points in `mask` match in the other frame far less often than its other points.

    The comparison is relative, because motion blur lowers both ratios.
    """
    assert keyframe.pyramid.surfel_map is not None
    is_on_object = mask[keyframe.pyramid.surfel_map.find_pixels(keyframe.points.coordinates[:, :2])]
    object_keyframe = replace(keyframe, points=keyframe.points.select_points(is_on_object))
    inlier_count, visible_count = _count_inliers(object_keyframe, pyramid, camera_from_world)
    if visible_count < MIN_OBJECT_POINT_COUNT:
        return False
    background = replace(keyframe, points=keyframe.points.select_points(~is_on_object))
    background_inlier_count, background_visible_count = _count_inliers(background, pyramid, camera_from_world)
    if background_inlier_count < _MIN_BACKGROUND_INLIER_COUNT:
        return False
    background_ratio = background_inlier_count / background_visible_count
    return inlier_count / visible_count < _MAX_RELATIVE_INLIER_RATIO * background_ratio


def _count_inliers(keyframe: SlamKeyframe, pyramid: FramePyramid, camera_from_world: np.ndarray) -> tuple[int, int]:
    """Return how many of the keyframe's points match in the frame at a fixed pose, and how many are visible."""
    camera_from_keyframe = camera_from_world @ invert_pose(keyframe.camera_from_world)
    points = keyframe.points
    arguments = (pyramid.intrinsics, camera_from_keyframe, points.coordinates, points.inverse_depth_std)
    matches, visible_count = match_patches(keyframe.pyramid.images, pyramid.images, *arguments, 1, 0)
    marginalise_inverse_depths(*arguments, matches)
    errors = linearise_reprojection(
        pyramid.intrinsics, camera_from_keyframe[None], points.coordinates, matches[None], CAUCHY_SCALE
    )[3]
    return int(np.count_nonzero(errors < INLIER_THRESHOLD)), visible_count
