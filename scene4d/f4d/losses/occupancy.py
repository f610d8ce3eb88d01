"""The losses on binary and semantic occupancy."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, UInt8
from torch import Tensor

from scene4d.f4d.heads.occupancy import OccupancyPrediction
from scene4d.f4d.losses.common import LossTerms, compute_masked_mean, make_zero_loss
from scene4d.f4d.losses.weights import LossWeights
from scene4d.f4d.runtime import is_static_shape_required
from scene4d.io.driving import FREE_LABEL, IGNORE_LABEL


def compute_occupancy_losses(
    prediction: OccupancyPrediction, labels: UInt8[Tensor, "b t x y z"] | None, weights: LossWeights
) -> LossTerms:
    """Return the weighted terms. `labels` holds `FREE_LABEL`, class index + 1, or `IGNORE_LABEL`."""
    if labels is None:
        return {"occupied": make_zero_loss(*vars(prediction).values())}
    assert prediction.occupied_logits is not None
    assert prediction.class_logits is not None and prediction.bev_logits is not None
    is_labelled = labels != IGNORE_LABEL
    is_occupied = is_labelled & (labels != FREE_LABEL)
    logits = prediction.occupied_logits.float()
    occupied_loss = F.binary_cross_entropy_with_logits(logits, is_occupied.float(), reduction="none")
    lovasz_loss = compute_lovasz_hinge(*(grid.flatten(2).flatten(0, 1) for grid in (logits, is_occupied, is_labelled)))

    class_count = prediction.class_logits.shape[-1]
    class_labels = torch.arange(1, class_count + 1, device=labels.device)
    class_logits = prediction.class_logits.flatten(0, -2)
    voxel_labels = labels.flatten()
    if not is_static_shape_required():  # selecting the occupied voxels saves time, but reads their count on the host
        voxel_indices = is_occupied.flatten().nonzero()[:, 0]
        class_logits = class_logits[voxel_indices]
        voxel_labels = voxel_labels[voxel_indices]
    one_hot = voxel_labels[:, None] == class_labels
    log_probabilities = class_logits.float().log_softmax(-1)
    probabilities = log_probabilities.exp() * one_hot.any(-1, keepdim=True)
    voxel_counts = one_hot.sum(0)
    dice_loss = 1 - (2 * (probabilities * one_hot).sum(0) + 1) / (probabilities.sum(0) + voxel_counts + 1)

    is_in_column = torch.stack([(labels == label).any(-1) for label in range(1, class_count + 1)], -1)
    bev_loss = F.binary_cross_entropy_with_logits(prediction.bev_logits.float(), is_in_column.float(), reduction="none")
    return {
        "occupied": weights.occupied * compute_masked_mean(occupied_loss, is_labelled),
        "lovasz": weights.lovasz * lovasz_loss,
        "voxel_class": weights.voxel_class * compute_masked_mean(-log_probabilities, one_hot),
        "dice": weights.dice * compute_masked_mean(dice_loss, voxel_counts > 0),
        "bev": weights.bev * compute_masked_mean(bev_loss, is_labelled.any(-1, keepdim=True)),
    }


def compute_lovasz_hinge(
    logits: Float[Tensor, "n voxels"], targets: Bool[Tensor, "n voxels"], is_labelled: Bool[Tensor, "n voxels"]
) -> Float[Tensor, ""]:
    """Return the Lovász extension of 1 - IoU (Berman et al., 2018), averaged over the grids that have labels."""
    errors = (1 - logits.where(targets, -logits)).relu() * is_labelled
    with torch.no_grad():
        order = errors.argsort(descending=True)
        sorted_targets = targets.gather(1, order)
        target_counts = sorted_targets.sum(1, keepdim=True)
        # A per-row cumsum, computed over the flattened tensor because a GPU scans one long row far faster.
        preceding_counts = target_counts.cumsum(0) - target_counts
        false_negatives = sorted_targets.flatten().cumsum(0).view_as(sorted_targets) - preceding_counts
        ranks = torch.arange(1, errors.shape[1] + 1, device=errors.device)
        jaccard_loss = 1 - (target_counts - false_negatives) / (target_counts + ranks - false_negatives)
        increments = jaccard_loss.diff(prepend=torch.zeros_like(jaccard_loss[:, :1])).to(errors.dtype)
        error_weights = torch.empty_like(errors).scatter_(1, order, increments)
    return compute_masked_mean((errors * error_weights).sum(1), is_labelled.any(1))
