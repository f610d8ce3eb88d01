from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from scene4d.freeocc.slam.bundle_adjustment import run_bundle_adjustment
from scene4d.freeocc.slam.frame_pyramid import FramePyramid
from scene4d.freeocc.slam.keyframes import SlamKeyframe
from scene4d.freeocc.slam.linear_solver import NormalBlocks, solve_normal_equations
from scene4d.freeocc.slam.pose_graph import optimise_pose_graph
from scene4d.freeocc.slam.reprojection import linearise_reprojection
from scene4d.geometry.se3 import invert_pose, make_pose_from_twist, scale_translation
from tests.support.slam import get_room_lap


def make_ground_truth_keyframes(frames):
    return [
        SlamKeyframe.from_frame(frame, FramePyramid.from_frame(frame), invert_pose(frame.world_from_camera), 2.0, 0)
        for frame in frames
    ]


def test_normal_equations_match_finite_differences():
    rng = np.random.default_rng(0)
    intrinsics = np.array([400.0, 420, 310, 250])
    target_from_source = make_pose_from_twist(rng.normal(0, 0.1, 6))
    points = np.column_stack([rng.uniform(-0.5, 0.5, (9, 2)), np.ones(9), rng.uniform(0.2, 1, 9)])
    matches = np.column_stack([rng.uniform(100, 400, (9, 2)), np.tile([3, 0.5, 1], (9, 1))]).astype(np.float32)

    def project_points(step):
        pose = make_pose_from_twist(step[:6]) @ target_from_source
        target_points = (points + np.outer(step[6:], [0, 0, 0, 1])) @ pose.T
        return (target_points[:, :2] / target_points[:, 2:3] * intrinsics[:2] + intrinsics[2:]).ravel()

    jacobian = np.stack([(project_points(step) - project_points(-step)) / 2e-6 for step in 1e-6 * np.eye(15)], 1)
    weighted_jacobian = jacobian.T @ np.kron(np.eye(9), [[3, 0.5], [0.5, 1]])
    hessian = weighted_jacobian @ jacobian
    gradient = weighted_jacobian @ (matches[:, :2].ravel() - project_points(np.zeros(15)))

    (pose_block,), coupling, depth_blocks, _ = linearise_reprojection(
        intrinsics, target_from_source[None], points, matches[None], 1e30
    )

    np.testing.assert_allclose(pose_block, np.column_stack([hessian[:6, :6], gradient[:6]]), rtol=1e-5)
    np.testing.assert_allclose(coupling, hessian[6:, :6], rtol=1e-5, atol=1e-3)
    np.testing.assert_allclose(depth_blocks, np.column_stack([hessian.diagonal()[6:], gradient[6:]]), rtol=1e-5)


@pytest.mark.parametrize("unknown_count", [4, 200], ids=["dense", "sparse"])
def test_solver_sums_blocks_and_excludes_the_fixed_index(unknown_count):
    indices = np.column_stack([np.arange(unknown_count), np.arange(1, unknown_count + 1)])
    hessians = np.tile([[2e5, -1e5], [-1e5, 2e5]], (unknown_count, 1, 1))
    gradients = np.random.default_rng(0).normal(0, 1e5, (unknown_count, 2))
    matrix = np.zeros((unknown_count + 1, unknown_count + 1))
    vector = np.zeros(unknown_count + 1)
    for pair, hessian, gradient in zip(indices, hessians, gradients, strict=True):
        matrix[np.ix_(pair, pair)] += hessian
        vector[pair] += gradient

    step = solve_normal_equations(unknown_count, [NormalBlocks(indices, hessians, gradients)])

    np.testing.assert_allclose(step, np.linalg.solve(matrix[:-1, :-1], vector[:-1]), atol=1e-5)


def test_bundle_adjustment_recovers_perturbed_poses():
    rng = np.random.default_rng(0)
    keyframes = make_ground_truth_keyframes(get_room_lap()[:6])
    for previous, keyframe in pairwise(keyframes):
        keyframe.connect_to_neighbourhood(previous)
    expected = [keyframe.camera_from_world for keyframe in keyframes]
    for keyframe in keyframes[1:]:
        perturbation = make_pose_from_twist(rng.normal(0, [0.03] * 3 + [0.01] * 3))
        keyframe.camera_from_world = perturbation @ keyframe.camera_from_world

    run_bundle_adjustment(keyframes, 8, fixed_keyframe=keyframes[0])

    np.testing.assert_allclose([keyframe.camera_from_world for keyframe in keyframes], expected, atol=0.01)


@pytest.mark.parametrize("scale_drift", [None, 1.01], ids=["se3", "sim3"])
def test_pose_graph_removes_constant_drift(scale_drift):
    keyframes = make_ground_truth_keyframes([replace(frame, depth=None) for frame in get_room_lap()[::4]])
    expected = np.stack([keyframe.camera_from_world for keyframe in keyframes])
    rotation_drift = make_pose_from_twist(np.array([0, 0, 0, 0, 0.01, 0]))
    for index, (previous, keyframe) in enumerate(pairwise(keyframes), 1):
        scale = (scale_drift or 1) ** index
        odometry = rotation_drift @ scale_translation(expected[index] @ invert_pose(expected[index - 1]), scale)
        keyframe.set_pose_and_rescale(odometry @ previous.camera_from_world, scale)
        keyframe.covisibility_edges[previous] = previous.covisibility_edges[keyframe] = np.ones((100, 5))

    def compute_max_error():
        actual = [keyframe.camera_from_world for keyframe in keyframes]
        return np.abs(np.linalg.inv(actual) - np.linalg.inv(expected)).max()

    initial_error = compute_max_error()
    optimise_pose_graph(keyframes, keyframes[-1], keyframes[0], expected[-1], scale_drift and 1 / keyframes[-1].scale)

    assert compute_max_error() < initial_error / 4
    np.testing.assert_allclose([keyframe.scale for keyframe in keyframes], 1, atol=0.03)
