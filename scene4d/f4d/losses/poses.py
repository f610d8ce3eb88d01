"""The losses on the rig and the ego trajectory."""

import torch
from jaxtyping import Float
from torch import Tensor

from scene4d.f4d.config import SCENE_SCALE_M
from scene4d.f4d.losses.common import LossTerms
from scene4d.f4d.losses.weights import LossWeights
from scene4d.geometry.se3_torch import compose_poses, invert_pose, rotation_to_quaternion

_PASS_DECAY = 0.6
_MAX_RELATIVE_SPAN = 4  # timestamps between the poses of a pair


def compute_pose_loss(
    predicted: Float[Tensor, "b passes *n 4 4"],
    ground_truth: Float[Tensor, "b *n 4 4"],
    scene_scale: Float[Tensor, " b"],
    rotation_weight: float,
    translation_weight: float,
) -> Float[Tensor, ""]:
    """Return the L1 loss on quaternion and translation, in which each pass weighs 0.6 times the next.

    `scene_scale` is the ground-truth length that corresponds to a predicted `SCENE_SCALE_M`, in metres.
    """
    predicted = predicted.flatten(2, -3)
    ground_truth = ground_truth.flatten(1, -3)[:, None]
    predicted_quaternions = rotation_to_quaternion(predicted[..., :3, :3])
    true_quaternions = rotation_to_quaternion(ground_truth[..., :3, :3])
    # q and -q are the same rotation, and a rear camera's quaternion lies where w changes sign.
    rotation_error = torch.minimum(
        (predicted_quaternions - true_quaternions).abs().mean(-1),
        (predicted_quaternions + true_quaternions).abs().mean(-1),
    )
    true_translations = ground_truth[..., :3, 3] / scene_scale[:, None, None, None]
    translation_error = (predicted[..., :3, 3] / SCENE_SCALE_M - true_translations).abs().mean(-1)
    pass_losses = (rotation_weight * rotation_error + translation_weight * translation_error).mean((0, 2))
    pass_weights = _PASS_DECAY ** torch.arange(predicted.shape[1] - 1, -1, -1, device=predicted.device)
    return (pass_losses * pass_weights).mean()


def compute_trajectory_losses(
    predicted: Float[Tensor, "b passes trajectories t 4 4"],
    start_from_camera: Float[Tensor, "b t c 4 4"],
    scene_scale: Float[Tensor, " b"],
    weights: LossWeights,
) -> LossTerms:
    """Return the losses on absolute poses ("ego") and on relative poses between nearby timestamps ("relative")."""
    ground_truth = start_from_camera[:, :, : predicted.shape[2]].transpose(1, 2)
    options = (scene_scale, weights.ego_rotation, weights.ego_translation)
    terms = {"ego": compute_pose_loss(predicted, ground_truth, *options)}
    if predicted.shape[3] > 1 and weights.relative:
        loss = compute_pose_loss(_compute_relative_poses(predicted), _compute_relative_poses(ground_truth), *options)
        terms["relative"] = weights.relative * loss
    return terms


def _compute_relative_poses(start_from_camera: Float[Tensor, "*n t 4 4"]) -> Float[Tensor, "*n pairs 4 4"]:
    camera_from_start = invert_pose(start_from_camera)
    spans = range(1, min(_MAX_RELATIVE_SPAN + 1, start_from_camera.shape[-3]))
    later_from_earlier = [
        compose_poses(camera_from_start[..., span:, :, :], start_from_camera[..., :-span, :, :]) for span in spans
    ]
    return torch.cat(later_from_earlier, -3)
