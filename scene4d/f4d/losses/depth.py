"""The depth loss and the pointmap loss. Their inputs are already divided by the scene's scale."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from scene4d.f4d.losses.common import compute_masked_mean

_CONFIDENCE_REGULARISATION = 0.2
_INLIER_QUANTILE = 0.98
_QUANTILE_SAMPLE_COUNT = 1_000_000


def compute_depth_loss(
    predicted: Float[Tensor, "*n h w"], confidence: Float[Tensor, "*n h w"], ground_truth: Float[Tensor, "*n h w"]
) -> Float[Tensor, ""]:
    """Return the confidence-weighted L1 loss plus the multi-scale gradient loss. A `ground_truth` of 0 is missing."""
    valid_mask = ground_truth > 0
    error = predicted - ground_truth
    return compute_confidence_loss(error.abs(), confidence, valid_mask) + _compute_gradient_loss(error, valid_mask)


def compute_log_depth_loss(
    predicted: Float[Tensor, "*n h w"], ground_truth: Float[Tensor, "*n h w"]
) -> Float[Tensor, ""]:
    """Return mean |log(predicted / ground_truth)|. Like AbsRel, it weighs near and far pixels equally."""
    valid_mask = ground_truth > 0
    return compute_masked_mean((predicted / ground_truth.where(valid_mask, 1)).log().abs(), valid_mask)


def compute_pointmap_loss(
    predicted: Float[Tensor, "*n h w 3"],
    confidence: Float[Tensor, "*n h w"],
    ground_truth: Float[Tensor, "*n h w 3"],
    valid_mask: Bool[Tensor, "*n h w"],
) -> Float[Tensor, ""]:
    """Return the confidence-weighted Euclidean loss plus the multi-scale point-to-plane loss."""
    distance_loss = compute_confidence_loss((predicted - ground_truth).norm(dim=-1), confidence, valid_mask)
    return distance_loss + _compute_point_to_plane_loss(predicted, ground_truth, valid_mask)


def compute_confidence_loss(
    error: Float[Tensor, "*shape"], confidence: Float[Tensor, "*shape"], valid_mask: Bool[Tensor, "*shape"]
) -> Float[Tensor, ""]:
    """Return the confidence-weighted regression loss, without the errors above `_INLIER_QUANTILE`.

    Args:
        error: Non-negative error per pixel.
        confidence: Predicted confidence per pixel, at least 1.
        valid_mask: True where ground truth exists.
    """
    stride = (error.numel() // _QUANTILE_SAMPLE_COUNT) | 1  # odd, so never 0
    sampled_error = error.detach().flatten()[::stride].where(valid_mask.flatten()[::stride], torch.nan)
    inlier_mask = valid_mask & ~(error > sampled_error.nanquantile(_INLIER_QUANTILE))
    # DUSt3R's loss c e - alpha log(c) (Wang et al., 2024), plus the unweighted error e, as in VGGT.
    pixel_loss = (confidence + 1) * error - _CONFIDENCE_REGULARISATION * confidence.log()
    return compute_masked_mean(pixel_loss, inlier_mask)


def compute_surface_normals(
    points: Float[Tensor, "*n h w 3"], valid_mask: Bool[Tensor, "*n h w"]
) -> tuple[Float[Tensor, "*n h-1 w-1 3"], Bool[Tensor, "*n h-1 w-1"]]:
    """Return unit normals that face the camera, and where a pixel and its right and lower neighbours are valid."""
    rightward, downward = _compute_tangents(points)
    normals = F.normalize(torch.linalg.cross(downward, rightward), dim=-1, eps=1e-9)
    return normals, valid_mask[..., :-1, :-1] & valid_mask[..., 1:, :-1] & valid_mask[..., :-1, 1:]


def _compute_tangents(points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the vectors from each pixel's point to those of its right and its lower neighbour."""
    origins = points[..., :-1, :-1, :]
    return points[..., :-1, 1:, :] - origins, points[..., 1:, :-1, :] - origins


def _compute_gradient_loss(error: Tensor, valid_mask: Tensor) -> Tensor:
    """Return the L1 norm of the error's finite differences, averaged over four scales."""
    strides = (1, 2, 4, 8)
    losses = []
    for stride in strides:
        sampled_error = error[..., ::stride, ::stride]
        mask = valid_mask[..., ::stride, ::stride]
        losses.append(compute_masked_mean(sampled_error.diff(dim=-1).abs(), mask[..., 1:] & mask[..., :-1]))
        losses.append(compute_masked_mean(sampled_error.diff(dim=-2).abs(), mask[..., 1:, :] & mask[..., :-1, :]))
    return torch.stack(losses).sum() / len(strides)


def _compute_point_to_plane_loss(predicted: Tensor, ground_truth: Tensor, valid_mask: Tensor) -> Tensor:
    """Return |predicted tangent . true normal|. Unlike the angle between normals, it is smooth at zero tangents."""
    losses = []
    for stride in (1, 2, 4):
        sampled_truth = ground_truth[..., ::stride, ::stride, :]
        normals, mask = compute_surface_normals(sampled_truth, valid_mask[..., ::stride, ::stride])
        rightward, downward = _compute_tangents(predicted[..., ::stride, ::stride, :])
        plane_distances = (rightward * normals).sum(-1).abs() + (downward * normals).sum(-1).abs()
        losses.append(compute_masked_mean(plane_distances, mask))
    return torch.stack(losses).mean()
