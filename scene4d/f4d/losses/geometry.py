"""The loss terms of the geometry task: depth, pointmap, image semantics, rig and trajectory."""

import torch
import torch.nn.functional as F
from torch import Tensor

from scene4d.f4d.config import SCENE_SCALE_M
from scene4d.f4d.heads.dense import DensePrediction
from scene4d.f4d.heads.poses import PoseEstimates
from scene4d.f4d.losses.common import LossTerms, compute_masked_mean, make_zero_loss
from scene4d.f4d.losses.depth import compute_depth_loss, compute_log_depth_loss, compute_pointmap_loss
from scene4d.f4d.losses.poses import compute_pose_loss, compute_trajectory_losses
from scene4d.f4d.losses.weights import LossWeights
from scene4d.geometry.se3_torch import compose_poses, invert_pose, transform_points
from scene4d.io.driving import IGNORE_LABEL, DrivingSample


def compute_geometry_losses(
    dense: DensePrediction, estimates: PoseEstimates, batch: DrivingSample, weights: LossWeights
) -> LossTerms:
    """Return the weighted terms for [b, t, c] predictions."""
    depth = torch.zeros_like(dense.depth) if batch.depth is None else batch.depth
    valid_mask = depth > 0
    points = batch.dense_camera.compute_rays()[:, None] * depth[..., None]
    start_from_camera = None
    if batch.world_from_camera is not None:
        start_from_camera = compose_poses(invert_pose(batch.world_from_camera[:, :1, :1]), batch.world_from_camera)
        points = transform_points(start_from_camera[..., None, None, :, :], points)
    scene_scale = depth.new_full((len(depth),), SCENE_SCALE_M)
    if not weights.metric_scale:
        pixel_counts = valid_mask.flatten(1).sum(1)
        mean_distances = (points.norm(dim=-1) * valid_mask).flatten(1).sum(1) / pixel_counts
        scene_scale = mean_distances.where(pixel_counts > 0, scene_scale)

    pixel_scale = scene_scale[:, None, None, None, None]
    predicted_depth = dense.depth / SCENE_SCALE_M
    true_depth = depth / pixel_scale
    terms = {"depth": weights.depth * compute_depth_loss(predicted_depth, dense.confidence, true_depth)}
    if weights.log_depth:
        terms["log_depth"] = weights.log_depth * compute_log_depth_loss(predicted_depth, true_depth)
    if start_from_camera is None:
        terms["poses"] = make_zero_loss(dense.points, dense.point_confidence, estimates.start_from_moving)
    else:
        true_points = points / pixel_scale[..., None]
        loss = compute_pointmap_loss(dense.points / SCENE_SCALE_M, dense.point_confidence, true_points, valid_mask)
        terms["points"] = weights.points * loss
        terms |= compute_trajectory_losses(estimates.start_from_moving, start_from_camera, scene_scale, weights)

    true_rig = compose_poses(invert_pose(batch.vehicle_from_camera[:, :1]), batch.vehicle_from_camera)
    if estimates.start_from_moving.shape[2] > 1 and start_from_camera is not None:
        true_rig = start_from_camera[:, 0]  # per-image poses have no rig, only each camera's first pose
    rig_weights = (weights.rig_rotation, weights.rig_translation)
    terms["rig"] = compute_pose_loss(estimates.reference_from_camera, true_rig, scene_scale, *rig_weights)
    if dense.semantic_logits is not None:
        terms["semantics"] = weights.semantics * _compute_semantic_loss(dense.semantic_logits, batch.semantics)
    return terms


def _compute_semantic_loss(logits: Tensor, labels: Tensor | None) -> Tensor:
    if labels is None:
        return make_zero_loss(logits)
    labels = labels.flatten(0, 2).long()
    cross_entropy = F.cross_entropy(logits.flatten(0, 2), labels, ignore_index=IGNORE_LABEL, reduction="none")
    return compute_masked_mean(cross_entropy, labels != IGNORE_LABEL)
