"""The back end for known poses: those of the recording, or those of a trajectory file."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from scene4d.freeocc.slam.frame_pyramid import FramePyramid
from scene4d.freeocc.slam.interface import SlamState, SlamUpdate, copy_frame, is_rgbd_mode, validate_non_negative
from scene4d.freeocc.slam.keyframe_selection import MotionFilter
from scene4d.freeocc.slam.keyframes import DEFAULT_DEPTH, SlamKeyframe
from scene4d.freeocc.slam.state import pack_indices, pack_poses, select_state_frames
from scene4d.freeocc.slam.stereo import compute_stereo_depths
from scene4d.geometry.se3 import invert_pose
from scene4d.io.indoor import Frame
from scene4d.io.pose_convention import PoseConvention
from scene4d.io.trajectory import read_trajectory, sample_poses
from scene4d.utils.errors import UserError
from scene4d.utils.threads import WORKER_COUNT

TIME_TOLERANCE = 0.015  # seconds: less than half a frame at 30 Hz
_DEFAULT_SPACING = 0.02  # metres
_DEFAULT_TURN_DEGREES = 1.0
_STEREO_SPACING = 0.1
_STEREO_TURN_DEGREES = 10.0


class GivenPoses:
    """Uses each frame's own pose, or the pose that a trajectory file has for the frame's time.

    Args:
        mode: "rgbd", or "mono": depth then comes from multi-view stereo, and all keyframes come from `finish`.
        spacing: Metres between keyframes. Stereo needs a baseline, so with "mono" the default means 0.1.
        turn_degrees: Rotation between keyframes. With "mono" the default means 10.
        trajectory_file: A TUM trajectory.
    """

    metric = True
    copies_frames = True

    def __init__(
        self,
        mode: str = "rgbd",
        spacing: float = _DEFAULT_SPACING,
        turn_degrees: float = _DEFAULT_TURN_DEGREES,
        trajectory_file: str | Path | None = None,
    ) -> None:
        validate_non_negative(spacing=spacing, turn_degrees=turn_degrees)
        self.trajectory_file = Path(trajectory_file).expanduser() if trajectory_file else None
        self._pose_source = str(trajectory_file or "the recording")
        self._is_rgbd = is_rgbd_mode(mode)
        if not self._is_rgbd:
            spacing = _STEREO_SPACING if spacing == _DEFAULT_SPACING else spacing
            turn_degrees = _STEREO_TURN_DEGREES if turn_degrees == _DEFAULT_TURN_DEGREES else turn_degrees
        self._motion_filter = MotionFilter(spacing, turn_degrees)
        self._file_trajectory = read_trajectory(self.trajectory_file) if self.trajectory_file else None
        self._trajectory: dict[int, np.ndarray] = {}
        self._stereo_frames: dict[SlamKeyframe, Frame] = {}

    @property
    def protocol(self) -> dict[str, Any]:
        return {"slam": f"poses given by {self._pose_source}", "scale": "as given"}

    def set_pose_convention(self, convention: PoseConvention) -> None:
        """Read `trajectory_file` again under `convention`. The frames' own poses are never converted here."""
        if self.trajectory_file:
            self._file_trajectory = read_trajectory(self.trajectory_file, convention)

    def find_poses(self, times: Sequence[float]) -> list[np.ndarray | None]:
        """Return the `world_from_camera` that `trajectory_file` has for each frame time, or None."""
        if self._file_trajectory is None:
            return [None] * len(times)
        return sample_poses(*self._file_trajectory, times, TIME_TOLERANCE)

    def track(self, frame: Frame) -> SlamUpdate:
        pose = self.find_poses([frame.time])[0] if self.trajectory_file else frame.world_from_camera
        if pose is None:
            return SlamUpdate()
        pose = np.array(pose, np.float64)
        self._trajectory[frame.index] = pose
        frame = replace(frame, world_from_camera=pose)
        if not self._is_rgbd:
            if self._motion_filter.accept_pose(pose):
                self._add_stereo_keyframe(copy_frame(replace(frame, depth=None)))
            return SlamUpdate()
        if frame.depth is None or not frame.depth.any():
            return SlamUpdate()
        if self._motion_filter.accept_pose(pose):
            return SlamUpdate(keyframes=[copy_frame(frame)])
        return SlamUpdate(observations=[copy_frame(frame)])

    def finish(self) -> SlamUpdate:
        if not self._trajectory and self.trajectory_file:
            raise UserError(
                f"No time in {self.trajectory_file} is a frame's time (or, without a clock, its 0-based position)."
            )
        if not self._trajectory:
            raise UserError("slam=given needs poses, but the recording has none. Leave slam= out to estimate them.")
        if self._is_rgbd and self._motion_filter.world_from_last is None:
            raise UserError("No frame of the recording has both a pose and depth. For colour alone, set mode=mono.")
        if not self._stereo_frames:
            return SlamUpdate()
        with ThreadPoolExecutor(WORKER_COUNT) as executor:
            depths = compute_stereo_depths(list(self._stereo_frames), executor)
        frames = [
            replace(self._stereo_frames[keyframe], depth=depth) for keyframe, depth in depths.items() if depth.any()
        ]
        self._stereo_frames = {}
        return SlamUpdate(frames)

    def trajectory(self) -> dict[int, np.ndarray]:
        return dict(self._trajectory)

    def close(self) -> None:
        """Do nothing: no thread outlives a call."""

    def get_state(self) -> dict[str, np.ndarray]:
        return self._motion_filter.get_state() | {
            "frame_indices": pack_indices(sorted(frame.index for frame in self._stereo_frames.values())),
            "trajectory/frame_index": pack_indices(self._trajectory),
            "trajectory/world_from_camera": pack_poses(self._trajectory.values()),
        }

    def set_state(self, state: SlamState, frames: Iterable[Frame]) -> None:
        self._motion_filter.set_state(state)
        poses = state["trajectory/world_from_camera"].copy()
        self._trajectory = dict(zip(state["trajectory/frame_index"].tolist(), poses, strict=True))
        for frame in select_state_frames(state, frames):
            self._add_stereo_keyframe(replace(frame, depth=None, world_from_camera=self._trajectory[frame.index]))

    def _add_stereo_keyframe(self, frame: Frame) -> None:
        """Triangulate sparse points, which give the plane sweep its depth range and its source views."""
        previous = next(reversed(self._stereo_frames), None)
        camera_from_world = invert_pose(self._trajectory[frame.index])
        median_depth = previous.median_depth if previous else DEFAULT_DEPTH
        pyramid = FramePyramid.from_frame(frame)
        keyframe = SlamKeyframe.from_frame(frame, pyramid, camera_from_world, median_depth, submap_id=0)
        if previous:
            keyframe.connect_to_neighbourhood(previous)
            keyframe.update_median_depth()
        self._stereo_frames[keyframe] = frame
