"""The default back end: keyframe SLAM on RGB-D or monocular images."""

import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import reduce
from typing import Any, Self

import numpy as np

from scene4d.freeocc.slam.bundle_adjustment import run_bundle_adjustment
from scene4d.freeocc.slam.frame_pyramid import FramePyramid
from scene4d.freeocc.slam.interface import (
    SlamState,
    SlamUpdate,
    copy_frame,
    is_rgbd_mode,
    validate_non_negative,
    validate_positive,
)
from scene4d.freeocc.slam.keyframe_graph import KeyframeGraph
from scene4d.freeocc.slam.keyframe_publisher import KeyframePublisher
from scene4d.freeocc.slam.keyframe_selection import MotionFilter, SlamKeyframeSelector
from scene4d.freeocc.slam.keyframes import DEFAULT_DEPTH, SlamKeyframe
from scene4d.freeocc.slam.motion_priors import MotionEdge
from scene4d.freeocc.slam.place_recognition import KeyframeFeatures
from scene4d.freeocc.slam.scale import estimate_scale_from_distance, estimate_scale_from_height
from scene4d.freeocc.slam.self_calibration import SelfCalibration, correct_tracked_poses, estimate_velocities
from scene4d.freeocc.slam.state import select_state_frames
from scene4d.freeocc.slam.stereo import NO_PARALLAX_MESSAGE, compute_stereo_depths
from scene4d.freeocc.slam.submap_merging import merge_remaining_submaps
from scene4d.freeocc.slam.threads import BlasThreadLimit, LazyThreadPool
from scene4d.freeocc.slam.tracker import CameraTracker
from scene4d.geometry.se3 import invert_pose
from scene4d.io.indoor import Frame
from scene4d.utils.errors import UserError
from scene4d.utils.threads import READER_COUNT, WORKER_COUNT

_MIN_TRACKED_FRAMES = 10  # before anything is published, so that a failed initialisation does not become the map
# The keys of the state that list frames whose images `set_state` keeps, besides the keyframes' pyramids.
_BUFFERED_FRAME_KEYS = (
    "initialiser/first_frame",
    "publisher/pending_keyframes",
    "publisher/pending_observations",
    "tracker/lost_frames",
    "tracker/recent_frames",
)
_NO_TRACKING_MESSAGE = (
    "No frame of the recording has both depth and enough texture or structure to track. "
    "For colour alone, set mode=mono."
)


class KeyframeSlam:
    """Keyframe SLAM with bundle adjustment, loop closure and relocalisation. It never reads the frames' own poses.

    Tracking runs on its own thread, and the result does not depend on timing. After a lasting tracking loss a new
    submap starts, which is published only once a loop closure merges it with the first. `finish` and `close`
    stop the threads; the object is also a context manager.

    Args:
        mode: "rgbd", or "mono": depth then comes from multi-view stereo, and all keyframes come from `finish`.
        parallax: Baseline between keyframes, as a fraction of the median depth.
        turn_degrees: Rotation between keyframes.
        window: Keyframes in the local bundle adjustment.
        loop_closure: Whether to close loops.
        final_iterations: Of the global bundle adjustment in `finish`.
        handover_spacing: Metres between the frames that are published as keyframes.
        handover_degrees: Rotation between those frames.
        lag: `track` returns the update of the frame this many calls earlier.
        camera_height: Median height above the floor in metres, which makes a monocular map metric.
        known_distance: Two frame indices and the metres between their cameras, to the same effect.
    """

    copies_frames = True

    def __init__(
        self,
        mode: str = "rgbd",
        parallax: float = 0.05,
        turn_degrees: float = 10.0,
        window: int = 6,
        loop_closure: bool = True,
        final_iterations: int = 3,
        handover_spacing: float = 0.02,
        handover_degrees: float = 1.0,
        lag: int = 8,
        camera_height: float | None = None,
        known_distance: Sequence[float] | None = None,
    ) -> None:
        validate_positive(parallax=parallax, turn_degrees=turn_degrees, window=window)
        validate_non_negative(
            final_iterations=final_iterations,
            handover_spacing=handover_spacing,
            handover_degrees=handover_degrees,
            lag=lag,
        )
        _validate_scale_source(mode, camera_height, known_distance)
        self.final_iterations = final_iterations
        self.lag = lag
        self.camera_height = camera_height
        self.known_distance = known_distance
        self._is_rgbd = is_rgbd_mode(mode)
        self.metric = self._is_rgbd or camera_height is not None or known_distance is not None
        self._tracking_executor = LazyThreadPool(1, "slam-tracking")
        self._worker_executor = LazyThreadPool(WORKER_COUNT, "slam-worker")
        # A separate pool, so that no pyramid waits behind feature detection.
        self._pyramid_executor = LazyThreadPool(min(READER_COUNT, 2), "slam-pyramid")
        self.graph = KeyframeGraph(self._worker_executor, self._is_rgbd, window, loop_closure)
        self._tracker = CameraTracker(self.graph, SlamKeyframeSelector(parallax, np.radians(turn_degrees)))
        self._publisher = KeyframePublisher(self._tracker.relative_poses)
        self._motion_filter = MotionFilter(handover_spacing, handover_degrees)
        self._futures: deque[Future[SlamUpdate]] = deque()
        self._is_finished = False
        self._has_stereo_depth = False
        self._last_corrected_index = -1  # tracking may continue after `finish`
        # The matrices are small, and idle BLAS threads would spin on the cores that the mapper needs.
        self._blas_limit = BlasThreadLimit()
        weakref.finalize(self, self._blas_limit.release)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception_info: object) -> None:
        self.close()

    @property
    def protocol(self) -> dict[str, Any]:
        wait(self._futures)
        return {
            "slam": "keyframe SLAM",
            "scale": "metric" if self.metric else "arbitrary",
            "slam_keyframes": len(self.graph.keyframes),
            "loops": self.graph.loop_count,
            "segments": len({keyframe.submap_id for keyframe in self.graph.keyframes}),
            **({"odometry_frames": self._tracker.odometry_frame_count} if self._tracker.odometry_frame_count else {}),
        }

    def track(self, frame: Frame) -> SlamUpdate:
        self._blas_limit.acquire()
        self._is_finished = False
        self._has_stereo_depth |= frame.stereo is not None
        frame = copy_frame(self._remove_unused_inputs(frame))
        pyramid_future = self._pyramid_executor.submit(FramePyramid.from_frame, frame)
        self._futures.append(self._tracking_executor.submit(self._process_frame, frame, pyramid_future))
        if len(self._futures) <= self.lag:
            return SlamUpdate()
        wait([self._futures[0]])  # before popleft, so that an interrupt loses no update
        return self._futures.popleft().result()

    def flush(self) -> list[SlamUpdate]:
        """Wait for the frames in flight, and return their updates in order. The poses do not depend on this call."""
        updates = [future.result() for future in self._futures]
        self._futures.clear()
        return updates

    def finish(self) -> SlamUpdate:
        if self._is_finished:
            return SlamUpdate()
        with self:
            self._blas_limit.acquire()
            update = reduce(SlamUpdate.merge_with, self.flush(), SlamUpdate())
            if not self._tracker.relative_poses:
                raise UserError(_NO_TRACKING_MESSAGE if self._is_rgbd else NO_PARALLAX_MESSAGE)
            self.graph.detect_loops()
            links = merge_remaining_submaps(self.graph)
            submap_id = self._tracker.find_largest_submap()
            keyframes = self.graph.get_submap(submap_id)
            self._run_global_bundle_adjustment(keyframes, links)
            if not self._is_rgbd:
                self._add_stereo_depth(keyframes)
        self._is_finished = True
        update = update.merge_with(self._publisher.publish(submap_id, include_moved=True))
        update.observations = [
            replace(frame, world_from_camera=self._tracker.relative_poses[frame.index].world_from_camera)
            for frame in update.observations
        ]
        return update

    def trajectory(self) -> dict[int, np.ndarray]:
        wait(self._futures)
        return self._tracker.compute_trajectory(self._get_mapped_submap()) if self._tracker.relative_poses else {}

    def close(self) -> None:
        """Wait for the frames in flight, stop all threads, and restore the BLAS thread count. `track` restarts them."""
        try:
            for executor in (self._tracking_executor, self._pyramid_executor, self._worker_executor):
                executor.shutdown()
        finally:
            self._blas_limit.release()

    def get_state(self) -> dict[str, np.ndarray]:
        if self._futures:
            raise RuntimeError(f"{len(self._futures)} frames are in flight: call flush() before get_state().")
        state = self.graph.get_state() | self._tracker.get_state()
        state |= self._publisher.get_state() | self._motion_filter.get_state()
        state["system/has_stereo_depth"] = np.array([self._has_stereo_depth])
        required_indices = [state[key] for key in ("keyframes/frame_index", *_BUFFERED_FRAME_KEYS)]
        return state | {"frame_indices": np.unique(np.concatenate(required_indices))}

    def set_state(self, state: SlamState, frames: Iterable[Frame]) -> None:
        keyframe_indices = set(state["keyframes/frame_index"].tolist())
        buffered_indices = {index for key in _BUFFERED_FRAME_KEYS for index in state[key].tolist()}
        buffered_frames = {}
        pyramids = {}
        features = {}
        for frame in select_state_frames(state, map(self._remove_unused_inputs, frames)):
            pyramids[frame.index] = FramePyramid.from_frame(frame)
            if frame.index in keyframe_indices:
                features[frame.index] = KeyframeFeatures(pyramids[frame.index], frame, self._worker_executor)
            if frame.index in buffered_indices:
                buffered_frames[frame.index] = frame
        self._blas_limit.acquire()
        self.graph.set_state(state, pyramids, features)
        self._tracker.set_state(state, buffered_frames, pyramids)
        self._publisher.set_state(state, buffered_frames)
        self._motion_filter.set_state(state)
        self._has_stereo_depth = bool(np.any(state.get("system/has_stereo_depth", False)))

    def _remove_unused_inputs(self, frame: Frame) -> Frame:
        return replace(frame, world_from_camera=None, depth=frame.depth if self._is_rgbd else None, stereo=None)

    def _process_frame(self, frame: Frame, pyramid_future: Future[FramePyramid]) -> SlamUpdate:
        """Runs on the tracking thread."""
        previous_correction_count = self.graph.correction_count
        for keyframe in self._tracker.track_frame(frame, pyramid_future.result()):
            self._publisher.pending_keyframes[keyframe.index] = keyframe
        pose = self._tracker.relative_poses.get(frame.index)
        if not self._is_rgbd or pose is None:
            return SlamUpdate()
        submap_id = self._get_mapped_submap()
        if pose.submap_id == submap_id and self._motion_filter.accept_pose(pose.world_from_camera):
            self._publisher.pending_keyframes[frame.index] = frame  # frames between SLAM keyframes densify the map
        elif pose.submap_id == submap_id and frame.index not in self._publisher.pending_keyframes:
            self._publisher.pending_observations[frame.index] = frame
        if len(self._tracker.relative_poses) < _MIN_TRACKED_FRAMES:
            return SlamUpdate()
        return self._publisher.publish(submap_id, include_moved=self.graph.correction_count > previous_correction_count)

    def _run_global_bundle_adjustment(self, keyframes: list[SlamKeyframe], links: list[MotionEdge]) -> None:
        """With depth, also refine the colour camera's calibration, and correct the frames between keyframes for it."""
        poses = self._tracker.relative_poses
        sensors = self.graph.motion_sensors
        calibration = None
        if self._is_rgbd:
            calibration = SelfCalibration(estimate_velocities(poses, sensors.times), self._has_stereo_depth)
        motion_edges = sensors.create_edges(keyframes) + links
        run_bundle_adjustment(
            keyframes, self.final_iterations, keyframes[0], self.graph.parallel_map, calibration, motion_edges
        )
        if calibration:
            uncorrected = {index: pose for index, pose in poses.items() if index > self._last_corrected_index}
            poses |= correct_tracked_poses(uncorrected, calibration)
            self._last_corrected_index = max(poses)

    def _add_stereo_depth(self, keyframes: list[SlamKeyframe]) -> None:
        """Give the pending frames their stereo depth, and scale the world."""
        pending = self._publisher.pending_keyframes
        depths = compute_stereo_depths(keyframes, self._worker_executor)
        frames = [
            replace(
                pending[keyframe.pyramid.index], depth=depth, world_from_camera=invert_pose(keyframe.camera_from_world)
            )
            for keyframe, depth in depths.items()
        ]
        if self.camera_height is not None:
            scale = estimate_scale_from_height(frames, self.camera_height)
        elif self.known_distance is not None:
            scale = estimate_scale_from_distance(self.trajectory(), *self.known_distance)
        else:
            scale = DEFAULT_DEPTH / float(np.median([keyframe.median_depth for keyframe in keyframes]))
        for keyframe, depth in depths.items():
            keyframe.transform_world(np.eye(4), scale)
            depth *= scale
        pending |= {frame.index: frame for frame in frames}

    def _get_mapped_submap(self) -> int:
        submap_id = self._publisher.submap_id
        return self._tracker.find_largest_submap() if submap_id is None else submap_id


def _validate_scale_source(mode: str, camera_height: float | None, known_distance: Sequence[float] | None) -> None:
    if is_rgbd_mode(mode) + (camera_height is not None) + (known_distance is not None) > 1:
        raise UserError(
            "Give one source of scale: depth (mode=rgbd), slam.camera_height or slam.known_distance. "
            f"Got mode={mode}, slam.camera_height={camera_height} and slam.known_distance={known_distance}."
        )
    if camera_height is not None:
        validate_positive(camera_height=camera_height)
    if known_distance is not None:
        if np.shape(known_distance) != (3,):
            raise UserError(f"slam.known_distance must be [frame,frame,metres], got {known_distance}.")
        validate_positive(known_distance=known_distance[2])
