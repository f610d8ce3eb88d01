"""Priors on the camera's motion from odometry or a gyroscope: as an initial pose, and as bundle adjustment terms."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from jaxtyping import Float64

from scene4d.freeocc.slam.frame_pyramid import FramePyramid
from scene4d.freeocc.slam.interface import SlamState
from scene4d.freeocc.slam.keyframes import SlamKeyframe
from scene4d.freeocc.slam.linear_solver import NormalBlocks
from scene4d.geometry.se3 import compute_adjoints, invert_pose, make_pose_from_twist, make_twist_from_pose
from scene4d.io.indoor import Frame, ImuSamples

# Standard deviations are a constant plus a fraction of the motion. They are loose, so that the images dominate.
_TRANSLATION_STD = 0.01  # metres
_ROTATION_STD = 0.01  # radians
_RELATIVE_STD = 0.05
_ODOMETRY_ROTATION_STD_PER_METRE = 0.03  # radians
_GYROSCOPE_BIAS_STD = 0.05  # rad/s; the bias is not estimated
_MAX_IMU_GAP = 0.1  # seconds without a sample, beyond which the rotation is unknown
_CAUCHY_SCALE = 6.0  # of the squared Mahalanobis error
_MAX_CONSISTENT_ERROR = 36.0  # likewise


@dataclass
class MotionPrior:
    target_from_source: Float64[np.ndarray, "4 4"]
    information: Float64[np.ndarray, "6"]  # 1 / variance of each twist coordinate; 0 for an unknown translation

    @property
    def has_translation(self) -> bool:
        return bool(self.information[0] > 0)

    def compute_residual(self, target_from_source: np.ndarray) -> Float64[np.ndarray, "6"]:
        """Return the twist that moves an estimated relative pose to this one."""
        return make_twist_from_pose(self.target_from_source @ invert_pose(target_from_source))

    def is_consistent_with(self, target_from_source: np.ndarray) -> bool:
        return bool(self.information @ self.compute_residual(target_from_source) ** 2 < _MAX_CONSISTENT_ERROR)


class MotionSensors:
    """The odometry poses and the integrated gyroscope of all frames so far.

    Args:
        is_metric: Whether the map is in metres. If not, only the odometry's rotation is used.
    """

    def __init__(self, is_metric: bool) -> None:
        self.times: dict[int, float] = {}  # by frame index, like the following
        self._is_metric = is_metric
        self._odometry_poses: dict[int, np.ndarray] = {}
        self._gyroscope_poses: dict[int, np.ndarray] = {}  # origin_from_camera, without translation
        self._gyroscope_origins: dict[int, int] = {}  # the frame since which the samples have no gap

    def add_frame(self, frame: Frame) -> None:
        previous_index = next(reversed(self.times), None)
        self.times[frame.index] = frame.time
        if frame.odometry_from_camera is not None and np.isfinite(frame.odometry_from_camera).all():
            self._odometry_poses[frame.index] = frame.odometry_from_camera.astype(float)
        if frame.imu is None:
            return
        self._gyroscope_poses[frame.index] = np.eye(4)
        self._gyroscope_origins[frame.index] = frame.index
        if previous_index is None or previous_index not in self._gyroscope_poses:
            return
        previous_from_current = integrate_gyroscope(frame.imu, self.times[previous_index], frame.time)
        if previous_from_current is not None:
            self._gyroscope_poses[frame.index] = self._gyroscope_poses[previous_index] @ previous_from_current
            self._gyroscope_origins[frame.index] = self._gyroscope_origins[previous_index]

    def get_prior(self, source: FramePyramid, target: FramePyramid) -> MotionPrior | None:
        """Return the motion by odometry if both frames have it, else by the gyroscope, else None."""
        if source.index in self._odometry_poses and target.index in self._odometry_poses:
            motion = invert_pose(self._odometry_poses[target.index]) @ self._odometry_poses[source.index]
            distance = np.linalg.norm(motion[:3, 3])
            translation_std = _TRANSLATION_STD + _RELATIVE_STD * distance if self._is_metric else np.inf
            drift_std = _ODOMETRY_ROTATION_STD_PER_METRE * distance
        elif self._gyroscope_origins.get(source.index, -1) == self._gyroscope_origins.get(target.index):
            motion = invert_pose(self._gyroscope_poses[target.index]) @ self._gyroscope_poses[source.index]
            translation_std = np.inf
            drift_std = _GYROSCOPE_BIAS_STD * abs(self.times[target.index] - self.times[source.index])
        else:
            return None
        rotation_std = _ROTATION_STD + _RELATIVE_STD * np.linalg.norm(make_twist_from_pose(motion)[3:]) + drift_std
        return MotionPrior(motion, np.repeat([translation_std, rotation_std], 3) ** -2)

    def create_edges(self, keyframes: list[SlamKeyframe]) -> list["MotionEdge"]:
        """Return the priors between the keyframes of one submap that are consecutive in time."""
        if not self._odometry_poses and not self._gyroscope_poses:
            return []
        pairs = pairwise(sorted(keyframes, key=lambda keyframe: keyframe.pyramid.index))
        priors = [(source, target, self.get_prior(source.pyramid, target.pyramid)) for source, target in pairs]
        return [MotionEdge(source, target, prior) for source, target, prior in priors if prior]

    def get_state(self) -> dict[str, np.ndarray]:
        tables: dict[str, dict] = {name: getattr(self, attribute) for name, attribute in _STATE_ATTRIBUTES.items()}
        state = {f"sensors/{name}/indices": np.array(list(table), np.int64) for name, table in tables.items()}
        return state | {f"sensors/{name}/values": np.array(list(table.values())) for name, table in tables.items()}

    def set_state(self, state: SlamState) -> None:
        for name, attribute in _STATE_ATTRIBUTES.items():
            if f"sensors/{name}/indices" in state:
                values = state[f"sensors/{name}/values"].copy()
                setattr(self, attribute, dict(zip(state[f"sensors/{name}/indices"].tolist(), values, strict=True)))


_STATE_ATTRIBUTES = {
    "times": "times",
    "odometry": "_odometry_poses",
    "gyroscope": "_gyroscope_poses",
    "origins": "_gyroscope_origins",
}


@dataclass
class MotionEdge:
    source: SlamKeyframe
    target: SlamKeyframe
    prior: MotionPrior

    def linearise(self, indices: np.ndarray) -> NormalBlocks:
        """Return the Cauchy-weighted term over the twists of `source` and `target`, which have the [12] `indices`."""
        target_from_source = self.target.camera_from_world @ invert_pose(self.source.camera_from_world)
        residual = self.prior.compute_residual(target_from_source)
        weights = self.prior.information / (1 + self.prior.information @ residual**2 / _CAUCHY_SCALE)
        jacobian = np.hstack([-compute_adjoints(target_from_source[None])[0], np.eye(6)])
        return NormalBlocks(indices, jacobian.T @ (weights[:, None] * jacobian), jacobian.T @ (weights * residual))


def integrate_gyroscope(imu: ImuSamples, start_time: float, end_time: float) -> Float64[np.ndarray, "4 4"] | None:
    """Return the camera's rotation `start_from_end` by the midpoint rule; None if the samples leave a gap."""
    times = np.concatenate([[start_time], imu.times[(imu.times > start_time) & (imu.times < end_time)], [end_time]])
    midpoints = (times[1:] + times[:-1]) / 2
    if not len(imu.times) or np.abs(midpoints[:, None] - imu.times).min(1).max() > _MAX_IMU_GAP / 2:
        return None
    angular_velocities = np.column_stack([np.interp(midpoints, imu.times, axis) for axis in imu.angular_velocity.T])
    rotation_vectors = np.diff(times)[:, None] * angular_velocities @ imu.camera_from_imu[:3, :3].T
    if not np.isfinite(rotation_vectors).all():
        return None
    start_from_end = np.eye(4)
    for rotation_vector in rotation_vectors:
        start_from_end = start_from_end @ make_pose_from_twist(np.append(np.zeros(3), rotation_vector))
    return start_from_end
