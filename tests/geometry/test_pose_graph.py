import numpy as np
import pytest
import roma
import torch
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from benchmarks.window_data import make_winding_road
from scene4d.geometry.pose_graph import PoseGraphEdges, PositionPriors, estimate_motion_weight, solve_pose_graph
from scene4d.geometry.se3_torch import invert_pose, make_pose, yaw_to_rotation


def add_yaw_drift(poses, degrees_per_step):
    bias = make_pose(yaw_to_rotation(torch.tensor(degrees_per_step).double().deg2rad()), torch.zeros(3).double())
    drifted = [poses[0]]
    for step in invert_pose(poses[:-1]) @ poses[1:]:
        drifted.append(drifted[-1] @ step @ bias)
    return torch.stack(drifted)


def compute_max_position_error(actual, expected):
    return float((actual - expected)[:, :3, 3].norm(dim=-1).max())


def test_solution_minimises_the_rotation_and_translation_costs():
    rng = np.random.default_rng(0)
    _, poses = make_winding_road(10)
    times = torch.from_numpy(rng.uniform(0.05, 0.2, 10).cumsum())
    edges = PoseGraphEdges.from_window(torch.arange(10), poses)
    rotation_noise, translation_noise = torch.from_numpy(rng.normal(0, 0.05, (2, len(edges.weight), 3)))
    noise = make_pose(roma.rotvec_to_rotmat(rotation_noise), translation_noise)
    edges.first_from_second = edges.first_from_second @ noise

    actual = solve_pose_graph(poses, times, edges, motion_weight=30).numpy()

    first = edges.first.numpy()
    second = edges.second.numpy()
    measured = edges.first_from_second.numpy()
    sqrt_weights = edges.weight.numpy()[:, None] ** 0.5
    fixed_pose = poses[0].numpy()
    intervals = np.diff(times.numpy())[:, None]

    def make_rotations(parameters):
        return np.concatenate([fixed_pose[None, :3, :3], Rotation.from_rotvec(parameters.reshape(-1, 3)).as_matrix()])

    def compute_frobenius_residuals(parameters):
        rotations = make_rotations(parameters)
        residuals = rotations[first].swapaxes(1, 2) @ rotations[second] - measured[:, :3, :3]
        return (residuals * sqrt_weights[..., None]).ravel()

    solution = least_squares(compute_frobenius_residuals, np.zeros(27), ftol=1e-14, xtol=1e-14)
    expected_rotations = make_rotations(solution.x)

    def compute_translation_residuals(parameters):
        positions = np.vstack([fixed_pose[:3, 3], parameters.reshape(-1, 3)])
        relative = np.einsum("eji,ej->ei", expected_rotations[first], positions[second] - positions[first])
        velocity_changes = np.diff(np.diff(positions, axis=0) / intervals, axis=0)
        edge_residuals = (relative - measured[:, :3, 3]) * sqrt_weights
        return np.vstack([edge_residuals, 30**0.5 * np.median(intervals) * velocity_changes]).ravel()

    expected_positions = least_squares(compute_translation_residuals, np.zeros(27)).x
    np.testing.assert_allclose(actual[:, :3, :3], expected_rotations, atol=1e-5)
    np.testing.assert_allclose(actual[1:, :3, 3].ravel(), expected_positions, atol=1e-4)


def test_loop_closure_removes_drift():
    angles = torch.linspace(0, 2 * torch.pi, 200).double()
    poses = make_pose(yaw_to_rotation(angles), 30 * torch.stack([angles.sin(), 1 - angles.cos(), 0 * angles], -1))
    drifted = add_yaw_drift(poses, 0.05)
    odometry = PoseGraphEdges.from_window(torch.arange(200), drifted, spans=[1])
    odometry.weight = torch.ones(199).double()
    first_from_last = invert_pose(poses[:1]) @ poses[-1:]
    loop = PoseGraphEdges(torch.tensor([0]), torch.tensor([199]), first_from_last, torch.tensor([10.0]).double())

    solved = solve_pose_graph(drifted, angles, odometry, loop_edges=loop)

    assert compute_max_position_error(drifted, poses) > 4
    assert compute_max_position_error(solved, poses) < 0.02
    assert torch.allclose(solved[0], poses[0])


def test_position_priors_georeference_and_remove_drift_despite_an_outlier():
    times, poses = make_winding_road(400)
    global_from_world = make_pose(yaw_to_rotation(torch.tensor(2.5).double()), torch.tensor([500.0, -200, 30]).double())
    expected = global_from_world @ poses
    midpoints = (expected[:-1:10, :3, 3] + expected[1::10, :3, 3]) / 2
    positions = midpoints + torch.from_numpy(np.random.default_rng(0).normal(0, 0.1, (40, 3)))
    positions[17] += 50
    priors = PositionPriors(times[::10] + 0.05, positions, torch.full((40, 3), 0.1).double())
    drifted = add_yaw_drift(poses, 0.005)
    edges = PoseGraphEdges.from_window(torch.arange(400), drifted)

    solved = solve_pose_graph(drifted, times, edges, position_priors=priors)

    assert compute_max_position_error(drifted, poses) > 4
    assert compute_max_position_error(solved, expected) < 0.4
    assert solved[:, 2, 2].min() > 0.999


def test_motion_weight_follows_the_disagreement_of_overlapping_windows():
    times, poses = make_winding_road(9)
    edges = PoseGraphEdges.from_window(torch.arange(9), poses)
    biased_edges = edges.map(torch.clone)
    biased_edges.first_from_second[:, :3, 3] += 0.02

    assert estimate_motion_weight(edges, times) == 0
    assert estimate_motion_weight(PoseGraphEdges.cat([edges, edges]), times) == 0
    weight = estimate_motion_weight(PoseGraphEdges.cat([edges, biased_edges]), times)
    assert weight == pytest.approx(0.02**2 / 2 / 0.1**4)
