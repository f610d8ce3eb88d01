import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.box_data import generate_traffic, make_boxes
from scene4d.geometry.boxes import Boxes
from scene4d.metrics.tracking import TrackingMetric
from scene4d.tracking.kalman import KalmanStates, make_oriented_covariances
from scene4d.tracking.tracker import MultiObjectTracker
from scene4d.utils.errors import UserError

SPEED = 8  # m/s


def compute_hota(tracks, ground_truth):
    metric = TrackingMetric(["car"])
    for frame, (predicted, expected) in enumerate(zip(tracks, ground_truth, strict=True)):
        metric.update((0, frame), predicted, expected)
    return metric.compute()["tracking/HOTA"]


def make_moving_car(times, is_occluded=lambda time: False, **fields):
    return [Boxes.empty() if is_occluded(time) else make_boxes([SPEED * time, 0], **fields) for time in times]


def test_rts_smoother_equals_least_squares_solution_of_whole_track():
    rng = np.random.default_rng(0)
    count = 6
    times = rng.uniform(0.1, 1, count).cumsum()
    measurements = rng.normal(size=(count, 4))
    position_covariance = make_oriented_covariances(*rng.uniform(0.2, 2, (3, count)))
    initial_covariance = make_oriented_covariances(*rng.uniform(0.2, 2, (3, count)))
    velocity_precision = np.array([0, 1, 0, 2, 0, 1.0])
    acceleration_std = 1.5
    predecessors = np.arange(count) - 1
    rows_by_frame = list(np.arange(count)[:, None])

    states = KalmanStates(
        times,
        measurements,
        position_covariance,
        velocity_precision,
        initial_covariance,
        np.full(count, acceleration_std),
    )
    for rows in rows_by_frame:
        states.update(rows, predecessors[rows])
    states.smooth(rows_by_frame, predecessors)

    hessian = np.zeros((4 * count, 4 * count))
    gradient = np.zeros(4 * count)
    hessian[2:4, 2:4] = np.linalg.inv(initial_covariance[0])
    for index in range(count):
        information = np.diag([0, 0, velocity_precision[index], velocity_precision[index]])
        information[:2, :2] = np.linalg.inv(position_covariance[index])
        block = slice(4 * index, 4 * index + 4)
        hessian[block, block] += information
        gradient[block] = information @ measurements[index]
    for index, dt in enumerate(np.diff(times)):
        jacobian = np.hstack([-np.kron([[1, dt], [0, 1]], np.eye(2)), np.eye(4)])
        process_noise = acceleration_std**2 * np.kron([[dt**3 / 3, dt**2 / 2], [dt**2 / 2, dt]], np.eye(2))
        block = slice(4 * index, 4 * index + 8)
        hessian[block, block] += jacobian.T @ np.linalg.solve(process_noise, jacobian)
    np.testing.assert_allclose(states.mean.ravel(), np.linalg.solve(hessian, gradient), atol=1e-4)
    np.testing.assert_allclose(states.covariance[0], np.linalg.inv(hessian)[:4, :4], atol=1e-4)


def test_full_tracker_beats_each_ablation_on_noisy_traffic():
    times, detections, ground_truth = generate_traffic(40, 20, 10.0, 0.3, 0.15)

    full_hota = compute_hota(MultiObjectTracker()(times, detections), ground_truth)

    assert full_hota > 0.9
    for step in ("interpolate", "smooth"):
        assert compute_hota(MultiObjectTracker(**{step: False})(times, detections), ground_truth) < full_hota - 0.03


@pytest.mark.parametrize("rate", [2, 10, 30])
@pytest.mark.parametrize(
    ("gap", "reconnect", "track_count"), [(0.5, False, 1), (1.5, False, 2), (1.5, True, 1), (2.5, True, 2)]
)
def test_gaps_are_in_seconds(rate, gap, reconnect, track_count):
    times = np.arange(6 * rate + 1) / rate
    detections = make_moving_car(times, is_occluded=lambda time: 2 <= time < 2 + gap)

    tracks = Boxes.cat(MultiObjectTracker(reconnect=reconnect)(times, detections))

    assert len(tracks.track.unique()) == track_count
    if track_count == 1:
        np.testing.assert_allclose(tracks.centre[:, 0], SPEED * times, atol=0.05)


def test_zero_velocity_is_not_a_measurement():
    times = np.arange(8) / 2
    tracks = Boxes.cat(MultiObjectTracker()(times, make_moving_car(times, velocity=[0, 0])))
    assert tracks.track.tolist() == [0] * 8
    np.testing.assert_allclose(tracks.velocity, [[SPEED, 0]] * 8, atol=0.2)


@pytest.mark.parametrize("rate", [10, 30])
def test_biased_velocity_does_not_split_the_track(rate):
    times = np.arange(4 * rate) / rate
    tracks = Boxes.cat(MultiObjectTracker(reconnect=False)(times, make_moving_car(times, velocity=[-2, 0])))
    assert tracks.track.tolist() == [0] * len(times)
    np.testing.assert_allclose(tracks.centre[:, 0], SPEED * times, atol=0.5)


@pytest.mark.parametrize("has_velocity", [True, False])
@pytest.mark.parametrize("speed", [15, 22, 25, 30, 40, -50])
def test_fast_car_is_tracked_at_2_hz(speed, has_velocity):
    times = np.arange(6) / 2
    positions = np.random.default_rng(0).normal(np.c_[speed * times, 0 * times], 0.15)
    detections = [make_boxes(position, [speed, 0] if has_velocity else None) for position in positions]

    tracks = Boxes.cat(MultiObjectTracker()(times, detections))

    assert tracks.track.tolist() == [0] * 6
    np.testing.assert_allclose(tracks.centre[:, 0], speed * times, atol=0.5)
    np.testing.assert_allclose(tracks.velocity[:, 0], speed, atol=1)


def test_isolated_boxes_that_do_not_move_along_their_heading_form_no_track():
    times = np.arange(6) / 2
    sideways = [make_boxes([0, 30 * time]) for time in times]
    erratic = [make_boxes([x, 0]) for x in (0, 15, 42, 56, 82, 95)]
    for detections in sideways, erratic:
        assert len(Boxes.cat(MultiObjectTracker()(times, detections)).track) == 0


def test_duplicates_low_scores_and_short_tracks_are_dropped_within_each_class():
    positions = [[0, 0], [0.5, 0], [0.5, 0], [20, 0], [40, 0]]
    boxes = make_boxes(positions, label=[0, 0, 1, 0, 0], score=[0.9, 0.8, 0.8, 0.1, 0.9])
    detections = [boxes, boxes, boxes[:4], boxes[:4], boxes[:4]]

    for tracks in MultiObjectTracker()(np.arange(5) / 10, detections):
        assert (tracks.label.tolist(), tracks.track.tolist()) == ([0, 1], [0, 1])


def test_flipped_heading_and_outlier_size_are_corrected():
    times = np.arange(9) / 2
    detections = make_moving_car(times, yaw=3.1)
    detections[4].yaw -= torch.pi
    detections[5].size *= 2

    tracks = Boxes.cat(MultiObjectTracker()(times, detections))

    assert tracks.yaw.tolist() == pytest.approx([3.1] * 9)
    assert tracks.size[:, 0].tolist() == [4.5] * 9


@given(st.lists(st.booleans(), min_size=6, max_size=6), st.integers(0, 99), st.integers(1, 7))
def test_any_combination_of_steps_gives_well_formed_tracks(switches, seed, frame_count):
    rng = np.random.default_rng(seed)
    detections = [make_boxes(rng.uniform(0, 6, (rng.integers(0, 4), 2))) for _ in range(frame_count)]

    tracks = MultiObjectTracker(*switches)(np.arange(frame_count) / 2, detections, torch.zeros(frame_count, 3))

    assert len(tracks) == frame_count
    assert all(len(boxes.track.unique()) == len(boxes.track) for boxes in tracks)
    all_boxes = Boxes.cat(tracks)
    assert (all_boxes.track.bincount() >= 3).all()
    assert all(field.isfinite().all() for field in vars(all_boxes).values())


def test_invalid_setting_is_named():
    with pytest.raises(UserError, match=r"tracker\.position_noise must be > 0, got 0"):
        MultiObjectTracker(position_noise=0)
