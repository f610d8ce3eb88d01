import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation, Slerp

from scene4d.geometry import se3_torch
from scene4d.geometry.gaussians import Gaussians, compute_covariance

seeds = st.integers(0, 10_000)


def make_random_poses(count, seed):
    """Return SciPy rotations, and poses with those rotations."""
    rotations = Rotation.random(count, np.random.default_rng(seed))
    translations = torch.from_numpy(np.random.default_rng(seed).normal(size=(count, 3)))
    return rotations, se3_torch.make_pose(torch.from_numpy(rotations.as_matrix()), translations)


@given(seeds)
def test_pose_operations_equal_matrix_operations(seed):
    _, (first, second) = make_random_poses(2, seed)
    point = torch.tensor([1.0, -2.0, 3.0, 1.0]).double()
    torch.testing.assert_close(se3_torch.compose_poses(first, second), first @ second)
    torch.testing.assert_close(se3_torch.invert_pose(first), first.inverse())
    torch.testing.assert_close(se3_torch.transform_points(first, point[:3]), (first @ point)[:3])


@given(seeds)
def test_quaternions_equal_scipy_in_wxyz_order(seed):
    rotations, poses = make_random_poses(5, seed)
    matrices = poses[:, :3, :3]
    quaternions = torch.from_numpy(rotations.as_quat(canonical=True)).roll(1, -1)
    torch.testing.assert_close(se3_torch.rotation_to_quaternion(matrices), quaternions)
    torch.testing.assert_close(se3_torch.quaternion_to_rotation(3 * quaternions), matrices)
    products = se3_torch.multiply_quaternions(quaternions[0], quaternions)
    torch.testing.assert_close(se3_torch.quaternion_to_rotation(products), matrices[0] @ matrices)
    scales = torch.tensor([1.0, 2.0, 3.0]).double()
    expected_covariance = matrices[0] @ scales.square().diag() @ matrices[0].T
    torch.testing.assert_close(compute_covariance(scales, quaternions[0]), expected_covariance)


@pytest.mark.parametrize("axis", [(1, 0, 0), (0, 1, 0), (0, 0, 1), (0.6, 0, -0.8)])
def test_rotation_by_pi_round_trips_through_a_quaternion(axis):
    rotation = torch.from_numpy(Rotation.from_rotvec(np.pi * np.array(axis)).as_matrix())
    torch.testing.assert_close(se3_torch.quaternion_to_rotation(se3_torch.rotation_to_quaternion(rotation)), rotation)


@given(seeds)
def test_interpolation_equals_scipy_slerp(seed):
    rotations, poses = make_random_poses(4, seed)
    times = torch.tensor([0, 0.3, 1.0, 1.2]).double()
    query_times = torch.linspace(0, 1.2, 9).double().clamp(max=1.2)

    actual = se3_torch.interpolate_poses(poses, times, query_times)

    np.testing.assert_allclose(actual[:, :3, :3], Slerp(times, rotations)(query_times).as_matrix(), atol=1e-6)
    np.testing.assert_allclose(actual[:, 0, 3], np.interp(query_times, times, poses[:, 0, 3]), atol=1e-9)


def test_extrapolation_keeps_the_velocity_and_equal_poses_have_a_gradient():
    yaw = torch.tensor([0.0, 0.1, 0.1], requires_grad=True)
    poses = se3_torch.make_pose(se3_torch.yaw_to_rotation(yaw), torch.tensor([[0.0, 0, 0], [1, 0, 0], [1, 0, 0]]))

    extrapolated, stationary = se3_torch.interpolate_poses(poses, torch.arange(3.0), torch.tensor([-2.0, 1.5]))
    stationary[1, 0].backward()

    expected = se3_torch.make_pose(se3_torch.yaw_to_rotation(torch.tensor(-0.2)), torch.tensor([-2.0, 0, 0]))
    torch.testing.assert_close(extrapolated, expected)
    torch.testing.assert_close(yaw.grad, torch.tensor([0, 0.4975, 0.4975]), atol=1e-3, rtol=0)


@given(seeds)
def test_transformed_gaussians_have_rotated_covariances_and_normals(seed):
    _, poses = make_random_poses(2, seed)
    torch.manual_seed(seed)
    means, scales, colours, normals = torch.rand(4, 5, 3).double()
    gaussians = Gaussians(
        means=means,
        scales=scales,
        rotations=torch.randn(5, 4).double(),
        opacities=torch.ones(5),
        colours=colours,
        normals=normals,
    )
    pose_indices = torch.tensor([1, 0, 0, 1, 1])

    actual = gaussians.transform(poses, pose_indices)

    rotations = poses[pose_indices, :3, :3]
    expected_covariances = rotations @ compute_covariance(scales, gaussians.rotations) @ rotations.mT
    torch.testing.assert_close(compute_covariance(actual.scales, actual.rotations), expected_covariances)
    torch.testing.assert_close(actual.means, (rotations @ means[..., None])[..., 0] + poses[pose_indices, :3, 3])
    torch.testing.assert_close(actual.normals, (rotations @ normals[..., None])[..., 0])
