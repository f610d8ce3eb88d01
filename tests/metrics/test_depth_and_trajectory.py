import numpy as np
import pytest
import roma
import torch
from evo.core.metrics import PoseRelation
from evo.core.trajectory import PosePath3D
from evo.main_ape import ape
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.window_data import VEHICLE_FROM_CAMERA, make_winding_road
from scene4d.geometry.se3_torch import invert_pose, make_pose, yaw_to_rotation
from scene4d.metrics.depth import DepthMetric
from scene4d.metrics.trajectory import RigMetric, TrajectoryMetric, trajectory_scores

EVO_ALIGNMENTS = {
    "ate_cm": {"align": True, "correct_scale": True},
    "ate_rigid_cm": {"align": True},
    "ate_unaligned_cm": {"align_origin": True},
}


def test_depth_pools_pixels_within_a_clip_and_averages_clips():
    metric = DepthMetric()
    metric.update(0, torch.tensor([11.0, 11, 99]), torch.tensor([10.0, 10, 0]))
    metric.update(0, torch.tensor([42.0]), torch.tensor([30.0]))
    metric.update(1, torch.tensor([5.0, 5, 10]), torch.tensor([10.0, 10, 10]))
    metric.update(2, torch.ones(3), torch.zeros(3))

    metrics = metric.compute()

    assert metrics["depth/abs_rel"] == pytest.approx((0.6 / 3 + 1 / 3) / 2)
    assert metrics["depth/delta_1.25"] == pytest.approx((2 / 3 + 1 / 3) / 2)
    assert metrics["depth/abs_rel_aligned"] == pytest.approx((0 + 1 / 3) / 2)
    assert metrics["depth/abs_rel/0-20m"] == pytest.approx((0.1 + 1 / 3) / 2)
    assert metrics["depth/abs_rel/20-40m"] == pytest.approx(0.4)
    assert "depth/abs_rel/over_60m" not in metrics


def test_depth_with_a_trailing_channel_is_refused_not_broadcast():
    with pytest.raises(ValueError, match=r"shape \[4, 4, 1\], but truth has \[4, 4\]"):
        DepthMetric().update(0, torch.ones(4, 4, 1), torch.ones(4, 4))


@given(st.integers(0, 999))
def test_ate_equals_evo(seed):
    rng = np.random.default_rng(seed)
    _, truth = make_winding_road(30)
    rotation_vectors, translations = torch.from_numpy(rng.normal(size=(2, 31, 3)))
    perturbations = make_pose(roma.rotvec_to_rotmat(rotation_vectors), translations)
    predicted = perturbations[0] @ truth @ perturbations[1:]
    predicted[:, :3, 3] *= rng.uniform(0.5, 2)

    metrics = trajectory_scores(predicted.numpy(), truth)

    for name, options in EVO_ALIGNMENTS.items():
        paths = (PosePath3D(poses_se3=list(poses.numpy().copy())) for poses in (truth, predicted))
        expected = ape(*paths, PoseRelation.translation_part, **options).stats["rmse"]
        assert metrics[f"trajectory/{name}"] == pytest.approx(100 * expected, rel=1e-7)


def test_stationary_or_nan_estimate_gives_a_value_not_an_error():
    _, truth = make_winding_road(30)
    position_std = float(truth[:, :3, 3].var(0, correction=0).sum().sqrt())
    stationary = torch.eye(4).expand(30, 4, 4)
    assert trajectory_scores(stationary, truth)["trajectory/ate_cm"] == pytest.approx(100 * position_std)
    assert np.isnan(trajectory_scores(truth * torch.nan, truth)["trajectory/ate_cm"])


def test_windows_are_chained_before_a_single_alignment():
    _, truth = make_winding_road(9)
    metric = TrajectoryMetric()
    for frames, scale in ((range(5), 1), (range(4, 9), 2)):
        window_truth = invert_pose(truth[frames[0]]) @ truth[frames]
        metric.update(0, frames, make_pose(window_truth[:, :3, :3], window_truth[:, :3, 3] * scale), window_truth)
    chained = truth.clone()
    chained[5:, :3, 3] += truth[5:, :3, 3] - truth[4, :3, 3]

    metrics = metric.compute()

    assert metrics["trajectory/ate_cm"] == pytest.approx(trajectory_scores(chained, truth)["trajectory/ate_cm"])
    assert metrics["trajectory/window_ate_cm"] < 1e-4
    assert metrics["trajectory/stretches"] == 1


def test_rig_errors_are_relative_to_the_first_camera():
    truth = VEHICLE_FROM_CAMERA[:3]
    predicted = truth.clone()
    predicted[2, :3, :3] = yaw_to_rotation(torch.tensor(5.5).double().deg2rad()) @ truth[2, :3, :3]
    predicted[1, :3, 3] += 0.001 * (truth[1, :3, 3] - truth[0, :3, 3])  # the cameras are 1 m apart
    metric = RigMetric()
    metric.update(0, invert_pose(predicted[0]) @ predicted, truth)
    metric.update(1, truth[:1], truth[:1])

    expected = {"rig/translation_cm": 0.1 / 2, "rig/rotation_deg": 5.5 / 2, "rig/mAA@15": (1 + 2 * 10 / 15) / 3}
    assert metric.compute() == pytest.approx(expected, rel=1e-5)
