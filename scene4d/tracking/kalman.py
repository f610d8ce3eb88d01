"""A constant-velocity Kalman filter and Rauch-Tung-Striebel (RTS) smoother on (x, y, vx, vy), for all tracks at once.

Every box of a clip is one row, in time order. A track is a linked list of rows: `predecessors` holds the index of each
row's previous row, or -1.
"""

import numpy as np
from jaxtyping import Float64, Int64

RowIndices = Int64[np.ndarray, "n"]
Means = Float64[np.ndarray, "n 4"]
Covariances = Float64[np.ndarray, "n 4 4"]

_INITIAL_POSITION_VARIANCE = 1e6  # m^2: an uninformative prior
_IDENTITY = np.eye(4)
_DYNAMICS = np.eye(4, k=2)  # A, in the transition matrix F = I + dt A
# White-noise acceleration: Q = sigma^2 (dt^3 A A^T / 3 + dt^2 (A + A^T) / 2 + dt A^T A). One row for each power of dt.
_PROCESS_NOISE_BASIS = np.stack(
    [_DYNAMICS @ _DYNAMICS.T / 3, (_DYNAMICS + _DYNAMICS.T) / 2, _DYNAMICS.T @ _DYNAMICS]
).reshape(3, 16)


def make_oriented_covariances(
    angle: Float64[np.ndarray, "n"], longitudinal_std: Float64[np.ndarray, "n"], lateral_std: Float64[np.ndarray, "n"]
) -> Float64[np.ndarray, "n 2 2"]:
    """Return planar covariances from the standard deviations along and across the direction `angle`, in radians."""
    axis = np.stack([np.cos(angle), np.sin(angle)], -1)
    projection = axis[:, :, None] * axis[:, None]
    excess_variance = longitudinal_std**2 - lateral_std**2
    return excess_variance[:, None, None] * projection + (lateral_std**2)[:, None, None] * np.eye(2)


class KalmanStates:
    """The state estimate of every row: filtered after `update`, and smoothed after `smooth`."""

    def __init__(
        self,
        times: Float64[np.ndarray, "n"],
        measurements: Means,
        position_covariance: Float64[np.ndarray, "n 2 2"],
        velocity_precision: Float64[np.ndarray, "n"],
        initial_velocity_covariance: Float64[np.ndarray, "n 2 2"],
        acceleration_std: Float64[np.ndarray, "n"],
    ) -> None:
        """Store the measurements and their noise.

        Args:
            times: In seconds.
            measurements: (x, y, vx, vy) in the world frame, in metres and m/s.
            position_covariance: Of the measured position.
            velocity_precision: The inverse variance of the measured velocity; 0 where none was measured.
            initial_velocity_covariance: The prior on the velocity of a track that starts at this row.
            acceleration_std: The standard deviation of the change in velocity over one second.
        """
        self.times = times
        self.measurements = measurements
        self.position_covariance = position_covariance
        self.initial_velocity_covariance = initial_velocity_covariance
        self.acceleration_std = acceleration_std
        self.measurement_information = np.zeros((len(times), 4, 4))
        self.measurement_information[:, :2, :2] = np.linalg.inv(position_covariance)
        self.measurement_information[:, 2, 2] = velocity_precision
        self.measurement_information[:, 3, 3] = velocity_precision
        self.mean = measurements.copy()
        self.covariance = np.zeros((len(times), 4, 4))

    def predict(self, rows: RowIndices, time: float | np.ndarray) -> tuple[Means, Covariances]:
        """Propagate the states of `rows` to `time`: x' = F x and P' = F P F^T + Q."""
        interval = (time - self.times[rows])[:, None]
        mean = self.mean[rows]
        mean[:, :2] += interval * mean[:, 2:]
        covariance = self.covariance[rows]
        covariance[:, :2] += interval[..., None] * covariance[:, 2:]
        covariance[:, :, :2] += interval[..., None] * covariance[:, :, 2:]
        interval_powers = np.hstack([interval * interval * interval, interval * interval, interval])
        process_noise = (interval_powers * self.acceleration_std[rows, None] ** 2) @ _PROCESS_NOISE_BASIS
        return mean, covariance + process_noise.reshape(-1, 4, 4)

    def update(self, rows: RowIndices, predecessors: RowIndices) -> None:
        """Filter the `rows` of one frame, each from its predecessor. A row without one (-1) starts a track."""
        mean = self.measurements[rows] * [1, 1, 0, 0]
        covariance = np.tile(_INITIAL_POSITION_VARIANCE * _IDENTITY, (len(rows), 1, 1))
        covariance[:, 2:, 2:] = self.initial_velocity_covariance[rows]
        is_linked = predecessors >= 0
        mean[is_linked], covariance[is_linked] = self.predict(predecessors[is_linked], self.times[rows[is_linked]])

        # In information form, P = (I + P' R^-1)^-1 P', so that R^-1 may be singular where no velocity was measured.
        information = self.measurement_information[rows]
        covariance = np.linalg.solve(_IDENTITY + covariance @ information, covariance)
        innovation = self.measurements[rows] - mean
        self.covariance[rows] = covariance
        self.mean[rows] = mean + (covariance @ (information @ innovation[..., None]))[..., 0]

    def smooth(self, rows_by_frame: list[RowIndices], predecessors: RowIndices) -> None:
        """Run the backward RTS pass over filtered states."""
        for frame_rows in reversed(rows_by_frame):
            rows = frame_rows[predecessors[frame_rows] >= 0]
            previous_rows = predecessors[rows]
            mean, covariance = self.predict(previous_rows, self.times[rows])
            transition = _IDENTITY + (self.times[rows] - self.times[previous_rows])[:, None, None] * _DYNAMICS
            # The smoother gain is G = P F^T P'^-1.
            gain = np.linalg.solve(covariance, transition @ self.covariance[previous_rows]).swapaxes(1, 2)
            self.mean[previous_rows] += (gain @ (self.mean[rows] - mean)[..., None])[..., 0]
            self.covariance[previous_rows] += gain @ (self.covariance[rows] - covariance) @ gain.swapaxes(1, 2)
