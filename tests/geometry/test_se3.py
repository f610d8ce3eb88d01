import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation, Slerp

from scene4d.geometry import se3

rngs = st.integers(0, 10_000).map(np.random.default_rng)


def make_random_poses(rng, count):
    poses = np.tile(np.eye(4), (count, 1, 1))
    poses[:, :3, :3] = Rotation.random(count, rng).as_matrix()
    poses[:, :3, 3] = rng.normal(size=(count, 3))
    return poses


@given(rngs)
def test_point_transforms_equal_the_homogeneous_product(rng):
    poses = make_random_poses(rng, 3)
    points = rng.normal(size=(7, 3)).astype(np.float32)
    pose_indices = rng.integers(3, size=7, dtype=np.int32)
    expected = np.einsum("kij,nj->kni", poses, np.c_[points, np.ones(7)])[..., :3]

    np.testing.assert_allclose(se3.transform_points(poses[0], points), expected[0], atol=1e-12)
    np.testing.assert_allclose(se3.transform_points_float32(poses[0], points), expected[0], atol=1e-6)
    actual = se3.transform_points_by_index(poses, pose_indices, points, np.empty((7, 3)))
    np.testing.assert_allclose(actual, expected[pose_indices, np.arange(7)], atol=1e-12)


@given(rngs)
def test_quaternion_rotation_equals_scipy(rng):
    poses = make_random_poses(rng, 4)
    poses[0, :3, :3] = np.diag([1, -1, -1])  # w = 0, which the trace formula cannot handle
    rotations = Rotation.random(8, rng)
    pose_indices = np.arange(8, dtype=np.int32) % 4
    quaternions = np.roll(rotations.as_quat(), 1, -1).astype(np.float32)

    products = se3.rotate_quaternions_by_index(poses, pose_indices, quaternions)

    actual = Rotation.from_quat(np.roll(products, -1, -1)).as_matrix()
    np.testing.assert_allclose(actual, poses[pose_indices, :3, :3] @ rotations.as_matrix(), atol=1e-6)


@given(rngs, st.sampled_from([0, 1e-9, 0.3, 3.0]))
def test_twist_conversion_equals_scipy_and_round_trips(rng, angle):
    axis = Rotation.random(None, rng).apply([1, 0, 0])
    twist = np.r_[rng.normal(size=3), angle * axis]

    pose = se3.make_pose_from_twist(twist)

    np.testing.assert_allclose(pose[:3, :3], Rotation.from_rotvec(twist[3:]).as_matrix(), atol=1e-12)
    np.testing.assert_array_equal(pose[:3, 3], twist[:3])
    np.testing.assert_allclose(se3.make_twist_from_pose(pose), twist, atol=1e-12)


@given(rngs)
def test_inverse_is_exact_for_similarities(rng):
    [similarity] = make_random_poses(rng, 1)
    similarity[:3, :3] *= rng.uniform(0.2, 5)
    np.testing.assert_allclose(se3.invert_pose(similarity), np.linalg.inv(similarity), atol=1e-12)


@given(rngs)
def test_adjoint_moves_a_small_twist_from_right_to_left(rng):
    poses = make_random_poses(rng, 1)
    twist = 1e-6 * rng.normal(size=6)
    left_twist = se3.compute_adjoints(poses)[0] @ twist
    expected = poses[0] @ se3.make_pose_from_twist(twist)
    np.testing.assert_allclose(se3.make_pose_from_twist(left_twist) @ poses[0], expected, atol=1e-9)


@given(rngs)
def test_pose_distance_is_between_centres_and_orientations(rng):
    first, second = make_random_poses(rng, 2)  # world_from_camera
    distance, angle = se3.compute_pose_distance(np.linalg.inv(first), np.linalg.inv(second))
    assert distance == pytest.approx(np.linalg.norm(first[:3, 3] - second[:3, 3]))
    assert angle == pytest.approx(Rotation.from_matrix(first[:3, :3].T @ second[:3, :3]).magnitude())


@given(rngs)
def test_orthonormalisation_converges_quadratically(rng):
    [pose] = make_random_poses(rng, 1)
    pose[:3, :3] += 1e-6 * rng.normal(size=(3, 3))
    rotation = se3.orthonormalise_pose(pose)[:3, :3]
    np.testing.assert_allclose(rotation.T @ rotation, np.eye(3), atol=1e-10)


@given(rngs, st.floats(0, 1))
def test_interpolation_equals_scipy_slerp(rng, alpha):
    start, end = poses = make_random_poses(rng, 2)
    actual = se3.interpolate_pose(start, end, alpha)
    expected_rotation = Slerp([0, 1], Rotation.from_matrix(poses[:, :3, :3]))(alpha).as_matrix()
    np.testing.assert_allclose(actual[:3, :3], expected_rotation, atol=1e-12)
    np.testing.assert_allclose(actual[:, 3], (1 - alpha) * start[:, 3] + alpha * end[:, 3], atol=1e-12)
