"""An offline 3D multi-object tracker: frame-by-frame association, reconnection of fragments, then smoothing."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Float64, Int64
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from torch import Tensor

from scene4d.geometry.boxes import Boxes
from scene4d.tracking.initiation import MIN_CHAIN_LENGTH, find_fast_chains
from scene4d.tracking.kalman import KalmanStates, RowIndices, make_oriented_covariances
from scene4d.tracking.postprocess import fill_gaps, find_duplicate_boxes, smooth_tracks
from scene4d.utils.errors import UserError

# Both tables are keyed by the dimension of the measurement: a position, or a position and a velocity.
_CHI_SQUARED_GATES = {2: 9.21, 4: 13.28}  # at 99%
_CLUTTER_DENSITY = {2: 3e-3, 4: 6e-5}  # of new and false boxes, per m^2 and per m^2 (m/s)^2
# The prior speed of a new object grows with its length: 1.5 m/s for a person, 9 m/s for a car.
_SPEED_PER_LENGTH = 2.0
_MIN_PRIOR_SPEED = 1.5
_MAX_PRIOR_SPEED = 10.0
_ACCELERATION_RATIO = 0.2  # of the prior speed: the initial lateral speed, and the change of speed in a second
_BEARING_STD_RAD = 0.005
_POSITIVE_SETTINGS = ("position_noise", "velocity_noise", "max_distance")


@dataclass(frozen=True)
class _Detections:
    """The boxes of a clip as rows in time order, and the links between them."""

    states: KalmanStates
    labels: Int64[np.ndarray, "n"]
    yaw: Float64[np.ndarray, "n"]
    prior_speed: Float64[np.ndarray, "n"]
    predecessors: RowIndices  # -1 where a track starts
    rows_by_frame: list[RowIndices]
    frame_times: Float64[np.ndarray, "frames"]


@dataclass(frozen=True)
class MultiObjectTracker:
    """Links the boxes of one class into tracks. `configs/tracker/full.yaml` describes each setting."""

    kalman: bool = True
    hungarian: bool = True
    reconnect: bool = True
    interpolate: bool = True
    smooth: bool = True
    suppress: bool = True
    min_score: float = 0.3
    min_boxes: int = 3
    short_gap: float = 0.8  # seconds
    long_gap: float = 1.67  # seconds
    position_noise: float = 0.3  # metres
    range_noise: float = 0.02  # metres per metre of range
    velocity_noise: float | None = 1.5  # m/s
    max_distance: float = 4.0  # metres

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name == "velocity_noise" and value is None:
                continue
            if name in _POSITIVE_SETTINGS and (value is None or not value > 0):
                raise UserError(f"tracker.{name} must be > 0, got {value}.")
            if value is None or not value >= 0:
                raise UserError(f"tracker.{name} must be >= 0, got {value}.")

    def __call__(
        self,
        times: Sequence[float],
        boxes_by_frame: Sequence[Boxes],
        sensor_positions: Float[Tensor, "frames 3"] | None = None,
    ) -> list[Boxes]:
        """Return the tracked boxes of each frame, in float64, with track ids from 0.

        Args:
            times: Of each frame, in seconds, increasing.
            boxes_by_frame: The detections, all in one world frame with z up.
            sensor_positions: Where each frame was recorded, in that frame. Position noise grows with the range from it.
        """
        frame_times = np.asarray(times, np.float64)
        boxes, frame_indices = self._select_boxes(boxes_by_frame)
        frame_starts = np.searchsorted(frame_indices.numpy(), np.arange(1, len(frame_times)))
        box_sensor_positions = None if sensor_positions is None else sensor_positions[frame_indices]
        detections = _Detections(
            states=self._make_states(boxes, frame_times[frame_indices.numpy()], box_sensor_positions),
            labels=boxes.label.numpy(),
            yaw=boxes.yaw.numpy(),
            prior_speed=_compute_prior_speed(boxes),
            predecessors=np.full(len(frame_indices), -1),
            rows_by_frame=np.split(np.arange(len(frame_indices)), frame_starts),
            frame_times=frame_times,
        )
        self._estimate_tracks(detections)

        rows, track_ids = self._collect_tracks(detections)
        mean = torch.from_numpy(detections.states.mean[rows])
        boxes = boxes[torch.from_numpy(rows)]
        frame_indices = frame_indices[rows]
        centre = torch.cat([mean[:, :2], boxes.centre[:, 2:]], 1)
        boxes = boxes.replace(centre=centre, velocity=mean[:, 2:], track=torch.from_numpy(track_ids))
        if self.smooth:
            boxes = smooth_tracks(boxes, detections.states.times[rows])
        if self.interpolate:
            boxes, frame_indices = fill_gaps(boxes, frame_indices, torch.from_numpy(frame_times))

        box_counts = frame_indices.bincount(minlength=len(frame_times)).tolist()
        return [boxes[frame_rows] for frame_rows in frame_indices.argsort(stable=True).split(box_counts)]

    def _select_boxes(self, boxes_by_frame: Sequence[Boxes]) -> tuple[Boxes, Int64[Tensor, "n"]]:
        """Return the boxes to track and their frame indices, sorted by frame and then by falling score."""
        boxes = Boxes.cat(list(boxes_by_frame))
        boxes = boxes.map(lambda field: field.double() if field.is_floating_point() else field)
        frame_indices = torch.repeat_interleave(torch.tensor([len(item.label) for item in boxes_by_frame]))
        rows = (boxes.valid & (boxes.score >= self.min_score)).nonzero()[:, 0]
        rows = rows[np.lexsort((-boxes.score[rows].numpy(), frame_indices[rows].numpy()))]
        if self.suppress:
            rows = rows[~find_duplicate_boxes(boxes[rows], frame_indices[rows])]
        return boxes[rows], frame_indices[rows]

    def _make_states(self, boxes: Boxes, times: np.ndarray, sensor_positions: Tensor | None) -> KalmanStates:
        position = boxes.centre[:, :2].numpy()
        if sensor_positions is None:
            line_of_sight = np.zeros_like(position)
        else:
            line_of_sight = position - sensor_positions[:, :2].numpy()
        distance = np.hypot(*line_of_sight.T)
        position_covariance = make_oriented_covariances(
            np.arctan2(line_of_sight[:, 1], line_of_sight[:, 0]),
            longitudinal_std=np.hypot(self.position_noise, self.range_noise * distance),
            lateral_std=np.hypot(self.position_noise, _BEARING_STD_RAD * distance),
        )

        # Detectors that estimate no velocity write exact zeros, which are not a measurement.
        velocity = boxes.velocity.numpy()
        has_velocity = np.isfinite(velocity).all(1) & velocity.any(1) & (self.velocity_noise is not None)
        # A detector's velocity error is correlated in time, so the boxes of one second count as one measurement.
        frame_intervals = np.diff(np.unique(times))
        velocity_weight = min(float(np.median(frame_intervals)), 1.0) if len(frame_intervals) else 1.0

        prior_speed = _compute_prior_speed(boxes)
        lateral_speed = np.maximum(_ACCELERATION_RATIO * prior_speed, _MIN_PRIOR_SPEED)
        return KalmanStates(
            times,
            measurements=np.concatenate([position, np.where(has_velocity[:, None], velocity, 0)], 1),
            position_covariance=position_covariance,
            velocity_precision=has_velocity * velocity_weight / (self.velocity_noise or 1) ** 2,
            initial_velocity_covariance=make_oriented_covariances(boxes.yaw.numpy(), prior_speed, lateral_speed),
            acceleration_std=_ACCELERATION_RATIO * prior_speed,
        )

    def _estimate_tracks(self, detections: _Detections) -> None:
        """Set the predecessors and the states of `detections`."""
        states = detections.states
        self._associate_frames(detections)
        if self.reconnect:
            if self.kalman:
                states.smooth(detections.rows_by_frame, detections.predecessors)
            self._reconnect_fragments(detections)
            if self.kalman:
                _link_fast_objects(detections)
        needs_filtering = self.reconnect if self.kalman else self.smooth
        if needs_filtering:
            for rows in detections.rows_by_frame:
                states.update(rows, detections.predecessors[rows])
        if self.smooth:
            states.smooth(detections.rows_by_frame, detections.predecessors)

    def _associate_frames(self, detections: _Detections) -> None:
        """Link each frame's boxes, by position, to the tracks seen within `short_gap`."""
        states = detections.states
        tail_rows = np.zeros(0, np.int64)
        for rows, time in zip(detections.rows_by_frame, detections.frame_times, strict=True):
            positions = states.measurements[rows, :2]
            self._link_rows(detections, tail_rows, rows, time, positions, states.position_covariance[rows])
            if self.kalman:
                states.update(rows, detections.predecessors[rows])
            tail_rows = _update_tail_rows(detections, tail_rows, rows, min_time=time - self.short_gap)

    def _reconnect_fragments(self, detections: _Detections) -> None:
        """Link the tail of one fragment to the head of another within `long_gap`, by position and velocity."""
        states = detections.states
        has_predecessor = detections.predecessors >= 0
        has_successor = np.zeros(len(has_predecessor), bool)
        has_successor[detections.predecessors[has_predecessor]] = True
        is_head = has_successor & ~has_predecessor  # a single box is not a fragment
        is_tail = has_predecessor & ~has_successor
        dimension = 4 if self.kalman else 2

        tail_rows = np.zeros(0, np.int64)
        for rows, time in zip(detections.rows_by_frame, detections.frame_times, strict=True):
            head_rows = rows[is_head[rows]]
            mean = states.mean[head_rows, :dimension]
            covariance = states.covariance[head_rows, :dimension, :dimension]
            self._link_rows(detections, tail_rows, head_rows, time, mean, covariance)
            tail_rows = _update_tail_rows(detections, tail_rows, rows, min_time=time - self.long_gap)
            tail_rows = tail_rows[is_tail[tail_rows]]

    def _link_rows(
        self,
        detections: _Detections,
        tail_rows: RowIndices,
        rows: RowIndices,
        time: float,
        measurements: Float64[np.ndarray, "n d"],
        measurement_covariance: Float64[np.ndarray, "n d d"],
    ) -> None:
        """Assign each of `rows` the predecessor among `tail_rows` that predicts its measurement at `time`, if any."""
        if not len(tail_rows) or not len(rows):
            return
        mean, covariance = detections.states.predict(tail_rows, time)
        dimension = measurements.shape[1]
        distance = cdist(measurements[:, :2], mean[:, :2])
        max_distance = self.max_distance
        if self.kalman:  # a Euclidean bound on the Mahalanobis gate, which spares most pairs the exact test
            variance_bound = _compute_position_trace(covariance) + _compute_position_trace(measurement_covariance).max()
            max_distance = np.sqrt(_CHI_SQUARED_GATES[dimension] * variance_bound)
        is_same_class = detections.labels[rows, None] == detections.labels[tail_rows]
        row_indices, tail_indices = np.nonzero((distance < max_distance) & is_same_class)

        reward = np.zeros(distance.shape)
        if self.kalman:
            reward[row_indices, tail_indices] = _compute_gated_log_odds(
                measurements[row_indices] - mean[tail_indices, :dimension],
                covariance[tail_indices, :dimension, :dimension] + measurement_covariance[row_indices],
            )
        else:
            reward[row_indices, tail_indices] = self.max_distance - distance[row_indices, tail_indices]

        if self.hungarian:
            row_indices, tail_indices = linear_sum_assignment(reward, maximize=True)
        else:
            row_indices, tail_indices = _assign_greedily(reward)
        is_linked = reward[row_indices, tail_indices] > 0
        detections.predecessors[rows[row_indices[is_linked]]] = tail_rows[tail_indices[is_linked]]

    def _collect_tracks(self, detections: _Detections) -> tuple[RowIndices, Int64[np.ndarray, "n"]]:
        """Return the rows of the tracks with at least `min_boxes` boxes, sorted by track, and their track ids."""
        head_rows = _find_head_rows(detections)
        rows = np.argsort(head_rows, kind="stable")
        rows = rows[np.bincount(head_rows)[head_rows[rows]] >= self.min_boxes]
        return rows, np.unique(head_rows[rows], return_inverse=True)[1]


def _compute_prior_speed(boxes: Boxes) -> np.ndarray:
    return (_SPEED_PER_LENGTH * boxes.size[:, 0].numpy()).clip(_MIN_PRIOR_SPEED, _MAX_PRIOR_SPEED)


def _link_fast_objects(detections: _Detections) -> None:
    """Link boxes without a measured velocity that are not yet in a track, where they form a fast, straight one."""
    states = detections.states
    predecessors = detections.predecessors
    head_rows = _find_head_rows(detections)
    is_candidate = (np.bincount(head_rows)[head_rows] < MIN_CHAIN_LENGTH) & ~states.measurements[:, 2:].any(1)
    if not is_candidate.any():
        return
    chains = find_fast_chains(
        states, detections.labels, detections.yaw, detections.prior_speed, is_candidate, detections.rows_by_frame
    )
    for chain in chains:
        predecessors[np.isin(predecessors, chain)] = -1
        predecessors[chain] = [-1, *chain[:-1]]


def _find_head_rows(detections: _Detections) -> RowIndices:
    """Return the first row of each row's track."""
    predecessors = detections.predecessors
    head_rows = np.arange(len(predecessors))
    for rows in detections.rows_by_frame:
        head_rows[rows] = head_rows[np.where(predecessors[rows] >= 0, predecessors[rows], rows)]
    return head_rows


def _compute_position_trace(covariance: np.ndarray) -> np.ndarray:
    return covariance[:, 0, 0] + covariance[:, 1, 1]


def _compute_gated_log_odds(
    innovation: Float64[np.ndarray, "n d"], innovation_covariance: Float64[np.ndarray, "n d d"]
) -> Float64[np.ndarray, "n"]:
    """Return log(N(innovation; 0, covariance) / clutter density), or 0 where it is negative or outside the gate."""
    dimension = innovation.shape[1]
    squared_mahalanobis = (innovation * np.linalg.solve(innovation_covariance, innovation[..., None])[..., 0]).sum(1)
    log_likelihood = -(squared_mahalanobis + np.linalg.slogdet(2 * np.pi * innovation_covariance)[1]) / 2
    log_odds = log_likelihood - np.log(_CLUTTER_DENSITY[dimension])
    return log_odds.clip(min=0) * (squared_mahalanobis < _CHI_SQUARED_GATES[dimension])


def _update_tail_rows(
    detections: _Detections, tail_rows: RowIndices, new_rows: RowIndices, min_time: float
) -> RowIndices:
    """Return the last row of each track that a later frame may still continue."""
    is_continued = np.isin(tail_rows, detections.predecessors[new_rows], kind="table")
    is_recent = detections.states.times[tail_rows] >= min_time - 1e-6
    return np.concatenate([tail_rows[~is_continued & is_recent], new_rows])


def _assign_greedily(reward: Float64[np.ndarray, "rows columns"]) -> tuple[RowIndices, RowIndices]:
    """Give each row in turn its best remaining column, and return the row and column indices of the pairs."""
    remaining_reward = reward.copy()
    pairs = []
    for row, row_reward in enumerate(remaining_reward):
        column = row_reward.argmax()
        if row_reward[column] > 0:
            pairs.append((row, column))
            remaining_reward[:, column] = 0
    rows, columns = np.array(pairs, np.int64).reshape(-1, 2).T
    return rows, columns
