"""Interpolation of poses and box tracks that were recorded at their own rates."""

from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Float64, Int64
from scipy.spatial.transform import Rotation, Slerp
from torch import Tensor

from scene4d.geometry.boxes import Boxes

_FINITE_DIFFERENCE_STEP_US = 10_000
_MAX_TRACK_INTERVAL_US = 1_500_000  # between two boxes of a track from which a velocity is derived

# An interval between two poses is a gap if it exceeds both of these, unless the vehicle stood still throughout.
_MIN_GAP_US = 500_000
_MIN_GAP_PERIODS = 2.5
_MAX_STATIONARY_DISTANCE_M = 0.1
_MAX_STATIONARY_ANGLE = np.radians(1)
_ROUNDING_TOLERANCE_US = 1


class PoseTimeline:
    """`global_from_vehicle` at increasing times, constant before the first and after the last."""

    def __init__(self, times_us: Int64[np.ndarray, "n"], global_from_vehicle: Float64[np.ndarray, "n 4 4"]) -> None:
        if len(times_us) == 1:  # interpolation needs an interval
            times_us = times_us + np.array([0, _ROUNDING_TOLERANCE_US])
            global_from_vehicle = global_from_vehicle[[0, 0]]
        self.times_us = times_us
        self.positions = global_from_vehicle[:, :3, 3]
        self._rotations = global_from_vehicle[:, :3, :3]
        intervals_us = np.diff(times_us)
        is_long = intervals_us > max(_MIN_GAP_US, _MIN_GAP_PERIODS * np.median(intervals_us))
        distances = np.linalg.norm(np.diff(self.positions, axis=0), axis=1)
        cosines = ((self._rotations[:-1] * self._rotations[1:]).sum((1, 2)) - 1) / 2  # trace(A^T B) = 1 + 2 cos(angle)
        self.is_gap = is_long & ((distances > _MAX_STATIONARY_DISTANCE_M) | (cosines < np.cos(_MAX_STATIONARY_ANGLE)))

    @cached_property
    def _slerp(self) -> Slerp:
        """Built on first use, since opening a split needs only `covers_times`."""
        return Slerp(self.times_us - self.times_us[0], Rotation.from_matrix(self._rotations))

    def __call__(self, times_us: np.ndarray | list[int]) -> Float64[Tensor, "k 4 4"]:
        """Return `global_from_vehicle` at `times_us`: linear in translation, SLERP in rotation."""
        clamped_us = np.clip(times_us, self.times_us[0], self.times_us[-1])
        poses = np.tile(np.eye(4), (len(clamped_us), 1, 1))
        if len(clamped_us):
            poses[:, :3, :3] = self._slerp(clamped_us - self.times_us[0]).as_matrix()
            for axis in range(3):
                poses[:, axis, 3] = np.interp(clamped_us, self.times_us, self.positions[:, axis])
        return torch.from_numpy(poses)

    def covers_times(
        self, times_us: Int64[np.ndarray, "*batch"], tolerance_us: float = _ROUNDING_TOLERANCE_US
    ) -> Bool[np.ndarray, "*batch"]:
        """Return whether each time lies between two poses without a gap, or within `tolerance_us` of a pose."""
        interval_indices = np.clip(np.searchsorted(self.times_us, times_us) - 1, 0, len(self.is_gap) - 1)
        after_start_us = times_us - self.times_us[interval_indices]
        before_end_us = self.times_us[interval_indices + 1] - times_us
        is_interpolated = (after_start_us >= 0) & (before_end_us >= 0) & ~self.is_gap[interval_indices]
        return is_interpolated | (np.minimum(np.abs(after_start_us), np.abs(before_end_us)) <= tolerance_us)

    def compute_twist(self, time_us: int) -> Float[Tensor, "2 3"]:
        """Return the linear (m/s) and angular (rad/s) velocity in the vehicle frame, by central differences."""
        bounds_us = [time_us - _FINITE_DIFFERENCE_STEP_US, time_us + _FINITE_DIFFERENCE_STEP_US]
        clamped_us = np.clip(bounds_us, self.times_us[0], self.times_us[-1])
        global_from_before, global_from_after = self(clamped_us).numpy()
        before_from_after = np.linalg.inv(global_from_before) @ global_from_after
        rotation_vector = Rotation.from_matrix(before_from_after[:3, :3]).as_rotvec()
        displacement = np.stack([before_from_after[:3, 3], rotation_vector])
        return torch.from_numpy(displacement * 1e6 / max(clamped_us[1] - clamped_us[0], 1)).float()


class BoxTimeline:
    """Observations of boxes in the global frame. `size` is length, width and height; track -1 is untracked."""

    def __init__(
        self,
        times_us: Int64[np.ndarray, "n"],
        global_from_box: Float64[np.ndarray, "n 4 4"],
        size: Float[np.ndarray, "n 3"],
        label: Int64[np.ndarray, "n"],
        track: Int64[np.ndarray, "n"],
    ) -> None:
        self.times_us = times_us
        self.global_from_box = global_from_box
        self.size = size
        self.label = label
        self.track = track
        self.velocity = compute_track_velocity(times_us, global_from_box[:, :3, 3], track)

    def get_boxes_at(
        self, time_us: int, tolerance_us: float, global_from_vehicle: Float64[Tensor, "4 4"], extrapolate: bool
    ) -> Boxes:
        """Return each track's observation nearest to `time_us`, in the vehicle frame.

        Args:
            time_us: The query time.
            tolerance_us: Observations further from `time_us` are ignored.
            global_from_vehicle: The pose at `time_us`.
            extrapolate: Move each box to `time_us` at its track's velocity.
        """
        (rows,) = np.nonzero(np.abs(self.times_us - time_us) <= tolerance_us)
        rows = rows[np.argsort(np.abs(self.times_us[rows] - time_us), kind="stable")]
        object_ids = np.where(self.track[rows] < 0, -1 - rows, self.track[rows])
        rows = rows[np.unique(object_ids, return_index=True)[1]]

        global_from_box = self.global_from_box[rows]
        if extrapolate:
            delays_us = time_us - self.times_us[rows, None]
            global_from_box[:, :3, 3] += np.nan_to_num(self.velocity[rows]) * delays_us / 1e6
        vehicle_from_global = np.linalg.inv(global_from_vehicle.numpy())
        vehicle_from_box = vehicle_from_global @ global_from_box
        yaw = np.arctan2(vehicle_from_box[:, 1, 0], vehicle_from_box[:, 0, 0])
        return Boxes(
            centre=torch.tensor(vehicle_from_box[:, :3, 3], dtype=torch.float32),
            size=torch.tensor(self.size[rows], dtype=torch.float32),
            yaw=torch.tensor(yaw, dtype=torch.float32),
            velocity=torch.tensor(self.velocity[rows] @ vehicle_from_global[:2, :3].T, dtype=torch.float32),
            label=torch.from_numpy(self.label[rows]),
            attribute=torch.full((len(rows),), -1),
            track=torch.from_numpy(self.track[rows]),
            score=torch.ones(len(rows)),
        )


def compute_track_velocity(
    times_us: Int64[np.ndarray, "n"], centres: Float64[np.ndarray, "n 3"], track: Int64[np.ndarray, "n"]
) -> Float64[np.ndarray, "n 3"]:
    """Return metres per second by central differences within each track: one-sided at its ends, NaN if isolated."""
    order = np.lexsort((times_us, track))
    sorted_track = track[order]
    is_same_track = (np.diff(sorted_track) == 0) & (sorted_track[1:] >= 0)
    is_linked = is_same_track & (np.diff(times_us[order]) <= _MAX_TRACK_INTERVAL_US)
    ranks = np.arange(len(track))
    previous_rows = order[ranks - np.r_[False, is_linked][ranks]]
    next_rows = order[ranks + np.r_[is_linked, False][ranks]]
    durations = (times_us[next_rows] - times_us[previous_rows]) / 1e6
    sorted_velocity = (centres[next_rows] - centres[previous_rows]) / np.where(durations, durations, np.nan)[:, None]
    return sorted_velocity[np.argsort(order)]
