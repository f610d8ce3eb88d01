"""The SLAM front end: frame-to-keyframe tracking, keyframe insertion, and recovery from tracking loss."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from scene4d.freeocc.slam.dynamic_objects import localise_despite_occlusion, mask_new_keyframe, remove_moved_objects
from scene4d.freeocc.slam.frame_pyramid import FramePyramid
from scene4d.freeocc.slam.interface import SlamState
from scene4d.freeocc.slam.keyframe_graph import KeyframeGraph
from scene4d.freeocc.slam.keyframe_selection import SlamKeyframeSelector
from scene4d.freeocc.slam.keyframes import DEFAULT_DEPTH, RelativePose, SlamKeyframe
from scene4d.freeocc.slam.localisation import (
    TrackingResult,
    estimate_rotation,
    localise_frame,
    localise_until_converged,
)
from scene4d.freeocc.slam.mono_initialiser import MonoInitialiser
from scene4d.freeocc.slam.motion_segmentation import MotionSegmenter
from scene4d.freeocc.slam.place_recognition import get_sift_features
from scene4d.freeocc.slam.state import pack_indices, pack_poses
from scene4d.freeocc.slam.static_camera import StaticViewTest
from scene4d.geometry.se3 import compute_pose_distance, make_pose_from_twist, make_twist_from_pose
from scene4d.io.indoor import Frame

_MAX_LOST_FRAMES = 3  # consecutive lost frames after which a new submap starts
_ORBIT_ANGLES = np.radians([0, -7, 7, -15, 15])
_MIN_WIDE_STEP = 0.15  # parallax plus rotation, in radians; after such steps a new submap starts at once
_LOST_FRAME_CAPACITY = 120  # lost frames that are kept for backward tracking
_INITIAL_INLIER_RATIO = 0.7  # typical of an image without motion blur
_RELOCALISATION_SCORE_RATIO = 1.5  # by which a relocalisation must beat the tracked pose
# Without depth. With fewer inliers the scale can jump, and every later pose would be wrong.
_MIN_SCALE_INLIER_COUNT = 40
_MIN_UNOCCLUDED_INLIER_RATIO = 0.9  # below it, a frame without depth is searched for moving objects


class CameraTracker:
    def __init__(self, graph: KeyframeGraph, keyframe_selector: SlamKeyframeSelector) -> None:
        self.graph = graph
        self.keyframe_selector = keyframe_selector
        self.relative_poses: dict[int, RelativePose] = {}  # by frame index
        self.odometry_frame_count = 0  # frames whose pose comes from odometry alone
        self._recent_pyramids: deque[FramePyramid] = deque(maxlen=2)  # tracked frames, for the motion model
        self._lost_frames: deque[tuple[Frame, FramePyramid]] = deque(maxlen=_LOST_FRAME_CAPACITY)
        self._mean_inlier_ratio = _INITIAL_INLIER_RATIO  # exponential moving average
        self._initialiser = MonoInitialiser()
        self._motion_segmenter = MotionSegmenter()

    def track_frame(self, frame: Frame, pyramid: FramePyramid) -> list[Frame]:
        """Estimate the pose of the next frame. Return the frames that became keyframes, earlier lost ones included."""
        self.graph.motion_sensors.add_frame(frame)
        result = self._track_or_relocalise(pyramid) if self.graph.is_metric else self._track_without_depth(pyramid)
        if result:
            new_keyframes = self._record_tracked_frame(frame, result)
        elif self._is_camera_static(pyramid):  # an object fills most of the view
            self.relative_poses[frame.index] = self.relative_poses[self._recent_pyramids[-1].index]
            new_keyframes = []
        elif result := self._dead_reckon(pyramid):
            self.odometry_frame_count += 1
            new_keyframes = self._record_tracked_frame(frame, result)
        else:
            self._lost_frames.append((frame, pyramid))
            new_keyframes = self._start_submap(frame, pyramid)
            if not new_keyframes:
                return []
            self._recent_pyramids.clear()
        self._recent_pyramids.append(pyramid)
        self._initialiser = MonoInitialiser()
        return new_keyframes + self._track_lost_frames_backwards(pyramid)

    def find_largest_submap(self) -> int:
        """Return the id of the submap with the most tracked frames."""
        return Counter(pose.submap_id for pose in self.relative_poses.values()).most_common(1)[0][0]

    def compute_trajectory(self, submap_id: int) -> dict[int, np.ndarray]:
        """Return `world_from_camera` by frame index for one submap, in frame order."""
        poses = sorted(self.relative_poses.items())
        return {index: pose.world_from_camera for index, pose in poses if pose.submap_id == submap_id}

    def get_state(self) -> dict[str, np.ndarray]:
        poses = self.relative_poses.values()
        pyramids = [keyframe.pyramid for keyframe in self.graph.keyframes]
        pyramids += [*self._recent_pyramids, *(pyramid for _, pyramid in self._lost_frames)]
        pyramids += [self._initialiser.first_pyramid] if self._initialiser.first_pyramid else []
        state = {f"motion_masks/{each.index}": each.motion_mask for each in pyramids if each.motion_mask is not None}
        state |= self._initialiser.get_state() | self._motion_segmenter.get_state()
        return state | {
            "tracker/frame_index": pack_indices(self.relative_poses),
            "tracker/reference_index": pack_indices(pose.reference_keyframe.pyramid.index for pose in poses),
            "tracker/camera_from_reference": pack_poses(pose.camera_from_reference for pose in poses),
            "tracker/recent_frames": pack_indices(pyramid.index for pyramid in self._recent_pyramids),
            "tracker/lost_frames": pack_indices(frame.index for frame, _ in self._lost_frames),
            "tracker/odometry_frame_count": pack_indices([self.odometry_frame_count]),
            "tracker/mean_inlier_ratio": np.array([self._mean_inlier_ratio]),
        }

    def set_state(self, state: SlamState, frames: dict[int, Frame], pyramids: dict[int, FramePyramid]) -> None:
        """Call this after `graph.set_state`. `frames` and `pyramids` hold the recent and the lost frames by index."""
        keyframes = {keyframe.pyramid.index: keyframe for keyframe in self.graph.keyframes}
        for position, index in enumerate(state["tracker/frame_index"].tolist()):
            reference = keyframes[state["tracker/reference_index"][position]]
            self.relative_poses[index] = RelativePose(
                reference, state["tracker/camera_from_reference"][position].copy()
            )
        self._recent_pyramids.extend(pyramids[index] for index in state["tracker/recent_frames"])
        self._lost_frames.extend((frames[index], pyramids[index]) for index in state["tracker/lost_frames"])
        self._mean_inlier_ratio = state["tracker/mean_inlier_ratio"].item()
        self.odometry_frame_count = int(state.get("tracker/odometry_frame_count", np.zeros(1)).item())
        self._initialiser.set_state(state, frames, pyramids)
        self._motion_segmenter.set_state(state)
        for index, pyramid in pyramids.items():
            pyramid.motion_mask = state.get(f"motion_masks/{index}")

    def _track_without_depth(self, pyramid: FramePyramid) -> TrackingResult | None:
        """Run `_track_or_relocalise`, and mask moving objects in this frame and the previous one."""
        if not self._lost_frames and not self._recent_pyramids:
            return None
        previous = self._lost_frames[-1][1] if self._lost_frames else self._recent_pyramids[-1]
        segmenter = self._motion_segmenter
        had_objects = segmenter.has_objects
        if had_objects:
            segmenter.propagate_labels(previous, pyramid)
        result = self._track_or_relocalise(pyramid)
        if not had_objects:
            if result and result.inlier_ratio >= _MIN_UNOCCLUDED_INLIER_RATIO:
                segmenter.reset()
                return result
            segmenter.propagate_labels(previous, pyramid)
        previous_pose = self.relative_poses.get(previous.index)
        current_from_previous = None
        median_depth = result.reference_keyframe.median_depth if result else DEFAULT_DEPTH
        if result and previous_pose and previous_pose.submap_id == result.reference_keyframe.submap_id:
            current_from_previous = result.camera_from_world @ previous_pose.world_from_camera
        has_new_object = segmenter.detect_objects(previous, pyramid, current_from_previous, median_depth)
        if previous_pose and previous_pose.reference_keyframe.pyramid is previous and previous.motion_mask is not None:
            previous_pose.reference_keyframe.apply_motion_mask()
        return (self._track_or_relocalise(pyramid) or result) if has_new_object else result

    def _track_or_relocalise(self, pyramid: FramePyramid) -> TrackingResult | None:
        if not self._recent_pyramids:
            return None
        previous = self._recent_pyramids[-1]
        twist = self._predict_twist(self._recent_pyramids[0].index, previous.index, pyramid.index)
        result = self._track_from(pyramid, previous, twist)
        if result and result.is_confident(self._mean_inlier_ratio):
            return result
        relocalised = self.graph.relocalise(pyramid, get_sift_features(pyramid))
        if relocalised is None or (result and _RELOCALISATION_SCORE_RATIO * result.score > relocalised.score):
            return result
        self._recent_pyramids.clear()  # a discontinuity must not enter the velocity estimate
        return relocalised

    def _predict_twist(self, earlier_index: int, last_index: int, frame_index: int) -> np.ndarray | None:
        """Extrapolate the motion between two tracked frames at constant velocity; None if `last_index` is too far."""
        if abs(frame_index - last_index) > _MAX_LOST_FRAMES:
            return None
        last_from_world = self.relative_poses[last_index].camera_from_world
        twist = make_twist_from_pose(last_from_world @ self.relative_poses[earlier_index].world_from_camera)
        return twist * ((frame_index - last_index) / (last_index - earlier_index or 1))

    def _dead_reckon(self, pyramid: FramePyramid) -> TrackingResult | None:
        """Return the pose by odometry, unless that contradicted the motion between the last two tracked frames."""
        if not self._recent_pyramids:
            return None
        earlier = self._recent_pyramids[0]
        last = self._recent_pyramids[-1]
        last_pose = self.relative_poses[last.index]
        prior = self.graph.motion_sensors.get_prior(last, pyramid)
        if prior is None or not prior.has_translation:
            return None
        earlier_prior = self.graph.motion_sensors.get_prior(earlier, last)
        last_from_earlier = last_pose.camera_from_world @ self.relative_poses[earlier.index].world_from_camera
        if earlier_prior and not earlier_prior.is_consistent_with(last_from_earlier):
            return None
        camera_from_world = prior.target_from_source @ last_pose.camera_from_world
        result = localise_frame(pyramid, [last_pose.reference_keyframe], camera_from_world)
        return replace(result, camera_from_world=camera_from_world)

    def _track_from(
        self, pyramid: FramePyramid, previous: FramePyramid, predicted_twist: np.ndarray | None
    ) -> TrackingResult | None:
        """Try initial poses in order of cost until a result is confident. Return the best acceptable result."""
        reference = self.relative_poses[previous.index].reference_keyframe
        previous_from_world = self.relative_poses[previous.index].camera_from_world
        twist = np.zeros(6) if predicted_twist is None else predicted_twist
        predicted_from_world = make_pose_from_twist(twist) @ previous_from_world
        predictions = [] if predicted_twist is None else [predicted_from_world]
        if sensor_prior := self.graph.motion_sensors.get_prior(previous, pyramid):
            motion = sensor_prior.target_from_source.copy()
            motion[:3, 3] = motion[:3, 3] if sensor_prior.has_translation else twist[:3]
            predictions.insert(0, motion @ previous_from_world)
        best_result: TrackingResult | None = None

        def generate_initial_poses() -> Iterator[tuple[np.ndarray, bool]]:
            """Yield each pose, and whether it is a guess that nothing in the frames suggests."""
            for prediction in predictions or [predicted_from_world]:
                yield prediction, False
            translation = make_pose_from_twist(twist * [1, 1, 1, 0, 0, 0])
            yield estimate_rotation(previous, pyramid) @ translation @ previous_from_world, False
            pnp_pose = self.graph.keyframe_features[reference].estimate_pose(reference, get_sift_features(pyramid))
            if pnp_pose is not None:
                yield pnp_pose, False
            if self.graph.is_metric and (best_result is None or best_result.needs_convergence_test):
                # ICP converges from a few degrees only, and an orbit looks like no motion in the thumbnails.
                for orbit_pose in _generate_orbit_poses(previous, previous_from_world):
                    yield orbit_pose, True
            if best_result is not None:
                yield best_result.camera_from_world, False

        for initial_pose, is_guess in generate_initial_poses():
            hosts = reference.find_covisible_keyframes(initial_pose)
            result = localise_frame(pyramid, hosts, initial_pose)
            if not result.is_confident(self._mean_inlier_ratio):
                result = localise_despite_occlusion(result, hosts)
            if result.needs_convergence_test:
                is_guess |= not self._is_acceptable(result, predictions)
                result = localise_until_converged(result, hosts)
            if is_guess and not result.is_densely_aligned():  # of many guesses, one would pass on chance matches
                continue
            if self._is_acceptable(result, predictions) and (not best_result or result.score > best_result.score):
                best_result = result
            if best_result and best_result.is_confident(self._mean_inlier_ratio):
                break
        return best_result and remove_moved_objects(best_result, predicted_from_world)

    def _is_acceptable(self, result: TrackingResult, predictions: list[np.ndarray]) -> bool:
        if not self.graph.is_metric and result.inlier_count < _MIN_SCALE_INLIER_COUNT:
            return False
        return result.is_acceptable(None) or any(map(result.is_acceptable, predictions))

    def _is_camera_static(self, pyramid: FramePyramid) -> bool:
        if not self.graph.is_metric or not self._recent_pyramids:
            return False
        return StaticViewTest(self._recent_pyramids[-1].images[0]).is_static(pyramid.images[0])

    def _record_tracked_frame(self, frame: Frame, result: TrackingResult) -> list[Frame]:
        """Store the pose in `result`. Return `[frame]` if the frame became a keyframe, else `[]`."""
        reference = result.reference_keyframe
        self.relative_poses[frame.index] = RelativePose.from_absolute(result.camera_from_world, reference)
        self._mean_inlier_ratio = (self._mean_inlier_ratio + result.inlier_ratio) / 2
        if not self.keyframe_selector.needs_keyframe(result, self.graph.keyframes):
            return []
        keyframe = SlamKeyframe.from_frame(
            frame, result.pyramid, result.camera_from_world, reference.median_depth, reference.submap_id
        )
        mask_new_keyframe(keyframe, reference)
        self._insert_keyframe(keyframe, frame, reference)
        return [frame]

    def _start_submap(self, frame: Frame, pyramid: FramePyramid) -> list[Frame]:
        """Start a submap, whose id is the frame's index, if the lost frames allow it. Return its keyframes' frames."""
        if not self.graph.is_metric:
            initialisation = self._initialiser.add_frame(frame, pyramid)
            if initialisation is None:
                return []
            first_frame, first_keyframe, keyframe = initialisation
            self._insert_keyframe(first_keyframe, first_frame, None)
            self._insert_keyframe(keyframe, frame, first_keyframe)
            return [first_frame, frame]
        may_recover = self._recent_pyramids and len(self._lost_frames) < _MAX_LOST_FRAMES and not self._has_wide_steps()
        if pyramid.surfel_map is None or may_recover:
            return []
        keyframe = SlamKeyframe.from_frame(frame, pyramid, np.eye(4), DEFAULT_DEPTH, submap_id=frame.index)
        # A view of a blank wall is degenerate: it cannot even be localised against itself.
        if not localise_frame(pyramid, [keyframe], np.eye(4)).is_acceptable(np.eye(4)):
            return []
        self._insert_keyframe(keyframe, frame, None)
        return [frame]

    def _has_wide_steps(self) -> bool:
        """Return whether the latest consecutive frames of one submap were far apart, or there are none.

        A loss is then no passing blur, and the next frames will overlap the lost one rather than the tracked ones.
        """
        for index, pose in reversed(self.relative_poses.items()):
            previous = self.relative_poses.get(index - 1)
            if previous and previous.submap_id == pose.submap_id:
                baseline, angle = compute_pose_distance(previous.camera_from_world, pose.camera_from_world)
                return baseline / pose.reference_keyframe.median_depth + angle > _MIN_WIDE_STEP
        return True

    def _insert_keyframe(self, keyframe: SlamKeyframe, frame: Frame, reference: SlamKeyframe | None) -> None:
        self.relative_poses[frame.index] = RelativePose(keyframe, np.eye(4))
        self.graph.insert_keyframe(keyframe, frame, reference)

    def _track_lost_frames_backwards(self, tracked: FramePyramid) -> list[Frame]:
        """Track the lost frames before `tracked` in reverse order. Return those that became keyframes."""
        failure_count = 0
        new_keyframes = []
        later_index = tracked.index
        while self._lost_frames and failure_count < _MAX_LOST_FRAMES:
            frame, pyramid = self._lost_frames.pop()
            if pyramid.index not in self.relative_poses:
                twist = self._predict_twist(later_index, tracked.index, pyramid.index)
                result = self._track_from(pyramid, tracked, twist if later_index != tracked.index else None)
                if result is None or not result.is_confident(mean_inlier_ratio=0):
                    failure_count += 1
                    continue
                new_keyframes += self._record_tracked_frame(frame, result)
            later_index = tracked.index
            tracked = pyramid
            failure_count = 0
        self._lost_frames.clear()
        return new_keyframes


def _generate_orbit_poses(pyramid: FramePyramid, camera_from_world: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the poses after small orbits around the centre of the view, about its most frequent horizontal surface."""
    if pyramid.surfel_map is None:
        return
    positions, normals = np.split(pyramid.surfel_map.samples.astype(float), 2, axis=1)
    centre = np.array([0, 0, np.median(positions[:, 2])])
    floor_normals = normals[normals[:, 1] > 0.3]  # they point away from the camera, which is roughly upright
    axis = np.median(floor_normals, 0) if len(floor_normals) > 0.1 * len(normals) else np.array([0, 1.0, 0])
    for angle in _ORBIT_ANGLES:
        orbit = make_pose_from_twist(np.append(np.zeros(3), angle * axis / np.linalg.norm(axis)))
        orbit[:3, 3] = centre - orbit[:3, :3] @ centre
        yield orbit @ camera_from_world
