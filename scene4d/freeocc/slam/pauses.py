"""Observations for back ends that have poses only for keyframes: what changed while the camera stood still."""

from collections import deque
from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from scene4d.freeocc.slam.frame_pyramid import FramePyramid
from scene4d.freeocc.slam.keyframes import DEFAULT_DEPTH, SlamKeyframe
from scene4d.freeocc.slam.localisation import estimate_rotation, localise_frame
from scene4d.freeocc.slam.place_recognition import KeyframeFeatures, SiftFeatures
from scene4d.freeocc.slam.static_camera import MIN_PAUSE_LENGTH, PauseDetector
from scene4d.freeocc.slam.threads import LazyThreadPool
from scene4d.geometry.se3 import invert_pose
from scene4d.io.indoor import Frame

_OBSERVATION_COUNT = 8  # the last frames of a pause; only its final state matters to a map that is built at the end
_MIN_RELATIVE_DEPTH_CHANGE = 0.05
_CHANGE_KERNEL = np.ones((5, 5), np.uint8)  # a change must fill this, unlike the noise at depth edges


@dataclass
class _Pause:
    anchor: Frame
    last_frames: deque[Frame] = field(default_factory=lambda: deque(maxlen=_OBSERVATION_COUNT))


class PauseRecorder:
    """Retains the last frames of each pause that ends with another depth image than it began with."""

    def __init__(self) -> None:
        self._detector = PauseDetector()
        self._current_pause: _Pause | None = None
        self._pauses: list[_Pause] = []

    def add_frame(self, frame: Frame) -> None:
        if not self._detector.add_frame(frame):
            self._end_pause()
            self._current_pause = _Pause(frame)
        elif self._current_pause is not None and frame.depth is not None:
            self._current_pause.last_frames.append(frame)

    def localise_observations(self, keyframes: list[Frame]) -> list[Frame]:
        """Return the retained frames that are not `keyframes`, with poses from the keyframe before or after them.

        `keyframes` are in frame order, with sensor depth and metric poses.
        """
        self._end_pause()
        keyframe_indices = [keyframe.index for keyframe in keyframes]
        observations = []
        for pause in self._pauses:
            position = int(np.searchsorted(keyframe_indices, pause.anchor.index, "right"))
            candidates = (_localise(pause.anchor, each) for each in keyframes[max(position - 1, 0) : position + 1])
            world_from_camera = next((pose for pose in candidates if pose is not None), None)
            if world_from_camera is not None:
                frames = [frame for frame in pause.last_frames if frame.index not in keyframe_indices]
                observations += [replace(frame, world_from_camera=world_from_camera) for frame in frames]
        self._pauses = []
        return observations

    def _end_pause(self) -> None:
        pause = self._current_pause
        if pause and len(pause.last_frames) >= MIN_PAUSE_LENGTH and _has_changed(pause.anchor, pause.last_frames[-1]):
            self._pauses.append(pause)
        self._current_pause = None


def _has_changed(first: Frame, last: Frame) -> bool:
    if first.depth is None or last.depth is None:
        return True
    is_changed = (last.depth > 0) & (np.abs(last.depth - first.depth) > _MIN_RELATIVE_DEPTH_CHANGE * last.depth)
    return bool(cv2.erode(is_changed.astype(np.uint8), _CHANGE_KERNEL).any())


def _localise(frame: Frame, reference: Frame) -> np.ndarray | None:
    """Return `world_from_camera` of `frame` by tracking it against the posed `reference`, or None on failure."""
    if frame.index == reference.index:
        return reference.world_from_camera
    pyramid = FramePyramid.from_frame(frame)
    keyframe = SlamKeyframe.from_frame(reference, FramePyramid.from_frame(reference), np.eye(4), DEFAULT_DEPTH, 0)
    with LazyThreadPool(1, "slam-worker") as executor:
        features = KeyframeFeatures(keyframe.pyramid, reference, executor)
        pnp_pose = features.estimate_pose(keyframe, SiftFeatures.detect(pyramid))
    initial_poses = [
        pose for pose in (np.eye(4), estimate_rotation(keyframe.pyramid, pyramid), pnp_pose) if pose is not None
    ]
    results = [localise_frame(pyramid, [keyframe], pose, use_all_points=True) for pose in initial_poses]
    best = max(results, key=lambda result: result.score)
    if not best.is_acceptable(None):
        return None
    return np.asarray(reference.world_from_camera) @ invert_pose(best.camera_from_world)
