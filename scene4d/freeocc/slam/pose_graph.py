"""Pose graph optimisation after a loop closure: over SE(3), or over Sim(3) if the scale can drift."""

import numpy as np
from scipy.spatial.transform import Rotation

from scene4d.freeocc.slam.keyframes import SlamKeyframe, count_matches
from scene4d.freeocc.slam.linear_solver import NormalBlocks, solve_normal_equations
from scene4d.geometry.se3 import compute_adjoints, invert_pose, make_pose_from_twist, scale_translation

_ITERATION_COUNT = 3
_LOOP_EDGE_WEIGHT = 1e4  # a covisibility edge weighs its number of matches plus `_MIN_EDGE_WEIGHT`
_MIN_EDGE_WEIGHT = 10.0
_SCALE_WEIGHT = 0.2  # relative to rotation: monocular scale drifts most


def optimise_pose_graph(
    keyframes: list[SlamKeyframe],
    query: SlamKeyframe,
    match: SlamKeyframe,
    query_from_world: np.ndarray,
    scale: float | None,
) -> None:
    """Distribute a loop's error over `keyframes` in place, by Gauss-Newton. `keyframes[0]` stays fixed.

    Args:
        keyframes: One submap.
        query: The keyframe that closed the loop.
        match: The earlier keyframe that it recognised.
        query_from_world: [4, 4] pose of `query` as localised against `match`.
        scale: The factor by which the depths of `query` must grow; None for an SE(3) graph.
    """
    node_indices = {keyframe: index for index, keyframe in enumerate(keyframes)}
    edges = [
        (
            node_indices[source],
            node_indices[target],
            count_matches(matches) + count_matches(target.covisibility_edges[source]) + _MIN_EDGE_WEIGHT,
        )
        for source in keyframes
        for target, matches in source.covisibility_edges.items()
        if node_indices[source] < node_indices[target]
    ]
    edges.append((node_indices[match], node_indices[query], _LOOP_EDGE_WEIGHT))
    sources, targets, edge_weights = (np.array(column) for column in zip(*edges, strict=True))

    # A node maps the world into its keyframe's current units: x -> (R x + t) / scale.
    nodes = np.stack([keyframe.camera_from_world for keyframe in keyframes])
    measurements = nodes[targets] @ np.linalg.inv(nodes[sources])
    measurements[-1] = query_from_world @ invert_pose(match.camera_from_world)
    measurements[-1, :3] /= scale or 1.0

    dof = 6 if scale is None else 7
    depths = np.array([keyframe.median_depth for keyframe in keyframes])[targets]
    axis_weights = np.ones((len(edges), 7))  # translation, rotation, log scale
    axis_weights[:, :3] = 0.5 / depths[:, None] ** 2
    axis_weights[:, 6] = _SCALE_WEIGHT
    weights = 100 * edge_weights[:, None] * axis_weights[:, :dof]
    unknown_count = dof * (len(keyframes) - 1)
    unknown_indices = np.concatenate([np.full(dof, unknown_count), np.arange(unknown_count)]).reshape(-1, dof)
    edge_indices = np.concatenate([unknown_indices[sources], unknown_indices[targets]], 1)

    for _ in range(_ITERATION_COUNT):
        residuals, jacobians = _linearise_edges(nodes[targets] @ np.linalg.inv(nodes[sources]), measurements, dof)
        weighted_jacobians = jacobians.transpose(0, 2, 1) * weights[:, None]
        gradients = (weighted_jacobians @ residuals[..., None])[..., 0]
        steps = solve_normal_equations(
            unknown_count, [NormalBlocks(edge_indices, weighted_jacobians @ jacobians, gradients)]
        )
        for node, step in zip(nodes[1:], steps.reshape(-1, dof), strict=True):
            increment = make_pose_from_twist(step)
            increment[:3, :3] *= np.exp(step[6:].sum())
            node[:] = increment @ node

    for keyframe, pose, node_scale in zip(keyframes, *_decompose_similarities(nodes), strict=True):
        depth_scale = 1.0 if scale is None else 1 / node_scale
        keyframe.set_pose_and_rescale(scale_translation(pose, depth_scale), depth_scale)


def _linearise_edges(estimates: np.ndarray, measurements: np.ndarray, dof: int) -> tuple[np.ndarray, np.ndarray]:
    """Return [E, dof] residuals of [E, 4, 4] `target_from_source`, and [E, dof, 2 dof] Jacobians by both nodes."""
    errors, error_scales = _decompose_similarities(measurements @ np.linalg.inv(estimates))
    rotation_errors = Rotation.from_matrix(errors[:, :3, :3]).as_rotvec()
    residuals = np.column_stack([errors[:, :3, 3], rotation_errors, np.log(error_scales)])[:, :dof]
    poses, scales = _decompose_similarities(estimates)
    # The adjoint of Sim(3): [[s R, [t]x R, -t], [0, R, 0], [0, 0, 1]].
    adjoints = np.tile(np.eye(7), (len(poses), 1, 1))
    adjoints[:, :6, :6] = compute_adjoints(poses)
    adjoints[:, :3, 6] = -poses[:, :3, 3]
    adjoints[:, :3, :3] *= scales[:, None, None]
    adjoints = adjoints[:, :dof, :dof]
    return residuals, np.concatenate([-adjoints, np.broadcast_to(np.eye(dof), adjoints.shape)], 2)


def _decompose_similarities(similarities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split [N, 4, 4] matrices [s R | t] into poses [R | t] and [N] scales s."""
    scales = np.cbrt(np.linalg.det(similarities[:, :3, :3]))
    poses = similarities.copy()
    poses[:, :3, :3] /= scales[:, None, None]
    return poses, scales
