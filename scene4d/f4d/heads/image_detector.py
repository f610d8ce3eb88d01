"""The 2D detection head on the feature pyramid, and the 3D object proposals that it can give the decoder."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from scene4d.f4d.config import PATCH_SIZE, SCENE_SCALE_M
from scene4d.f4d.heads.depth_prior import compute_focal_scale
from scene4d.f4d.heads.pyramid import PyramidFeatures
from scene4d.f4d.layers import disable_autocast, initialise_near_zero, make_conv_block
from scene4d.geometry.se3_torch import transform_points
from scene4d.geometry.tensors import TensorFields

PRIOR_LOGIT = -math.log(99)  # a probability of 1%, the focal loss's usual initialisation
_STRIDES = (PATCH_SIZE, 2 * PATCH_SIZE)
_MAX_LOG_SIZE = 6
_MAX_LOG_DEPTH = 4


@dataclass
class ImageDetections(TensorFields):
    """One prediction per cell of `make_cell_centres`."""

    logits: Float[Tensor, "*n c cells 1+classes"]  # objectness, then classes
    boxes: Float[Tensor, "*n c cells 4"]  # x0, y0, x1, y1 in pixels
    centres: Float[Tensor, "*n c cells 3"] | None = None  # the 3D box's centre: pixel x, pixel y, log of z-depth


def make_cell_centres(image_size: tuple[int, int], device: torch.device) -> Float[Tensor, "cells 3"]:
    """Return (x, y, stride) in pixels for the cells of both levels, in row-major order."""
    levels = []
    for stride in _STRIDES:
        rows = torch.arange(image_size[0] // stride, device=device)
        columns = torch.arange(image_size[1] // stride, device=device)
        centres = (torch.cartesian_prod(rows, columns).flip(-1) + 0.5) * stride - 0.5
        levels.append(F.pad(centres, (0, 1), value=stride))
    return torch.cat(levels)


class ImageDetector(nn.Module):
    """YOLOX's decoupled head. Without `proposal_count` it only adds a training loss on the pyramid."""

    def __init__(self, width: int, class_count: int, proposal_count: int = 0) -> None:
        super().__init__()
        self.proposal_count = proposal_count

        def make_branch(output_channels: int, bias: float = 0.0) -> nn.Sequential:
            block = make_conv_block(width, width)
            return nn.Sequential(block, initialise_near_zero(nn.Conv2d(width, output_channels, 1), bias))

        self.classify = make_branch(class_count, PRIOR_LOGIT)
        self.locate = make_branch(5)
        self.regress_centre = make_branch(3) if proposal_count else None
        self.embed_proposal = nn.Linear(width, width) if proposal_count else None

    def forward(self, pyramid: PyramidFeatures) -> ImageDetections:
        levels = [level.flatten(0, 1).movedim(-1, 1) for level in pyramid.levels[1:]]

        def run_branch(branch: nn.Module) -> Float[Tensor, "n c cells channels"]:
            outputs = torch.cat([branch(level).flatten(2) for level in levels], 2)
            return outputs.mT.float().unflatten(0, pyramid.levels[0].shape[:2])

        cells = make_cell_centres((pyramid.camera.height, pyramid.camera.width), levels[0].device)
        cell_pixels, strides = cells.split([2, 1], -1)
        offsets, log_sizes, objectness = run_branch(self.locate).split([2, 2, 1], -1)
        box_centres = cell_pixels + offsets * strides
        half_sizes = log_sizes.clamp(max=_MAX_LOG_SIZE).exp() * strides / 2
        detections = ImageDetections(
            logits=torch.cat([objectness + PRIOR_LOGIT, run_branch(self.classify)], -1),
            boxes=torch.cat([box_centres - half_sizes, box_centres + half_sizes], -1),
        )
        if self.regress_centre:
            offsets, log_depth = run_branch(self.regress_centre).split([2, 1], -1)
            prior_depth = SCENE_SCALE_M / 2 * compute_focal_scale(pyramid.camera)[..., None, None]
            log_depth = log_depth.clamp(-_MAX_LOG_DEPTH, _MAX_LOG_DEPTH) + prior_depth.log()
            detections.centres = torch.cat([cell_pixels + offsets * strides, log_depth], -1)
        return detections

    def make_proposals(
        self, detections: ImageDetections, pyramid: PyramidFeatures
    ) -> tuple[Float[Tensor, "n k 3"], Float[Tensor, "n k d"]]:
        """Return the vehicle-frame centres and query features of the best local maxima of objectness."""
        assert detections.centres is not None and self.embed_proposal is not None
        with torch.no_grad(), disable_autocast(detections.centres):
            peak_scores = _suppress_non_maxima(detections.logits[..., 0].sigmoid(), pyramid).flatten(1)
            cell_indices = peak_scores.topk(min(self.proposal_count, peak_scores.shape[1])).indices[..., None]
            camera_points = pyramid.camera.unproject(detections.centres[..., :2]) * detections.centres[..., 2:].exp()
            points = transform_points(pyramid.vehicle_from_camera[:, :, None], camera_points)
        features = torch.cat([level.flatten(2, 3) for level in pyramid.levels[1:]], 2).flatten(1, 2)
        query_features = self.embed_proposal(features.take_along_dim(cell_indices, 1))
        return points.flatten(1, 2).take_along_dim(cell_indices, 1), query_features


def _suppress_non_maxima(scores: Float[Tensor, "n c cells"], pyramid: PyramidFeatures) -> Float[Tensor, "n c cells"]:
    """Scale down each score that is not the largest of its 3 x 3 neighbourhood. It may still be an adjacent object."""
    shapes = [level.shape[2:4] for level in pyramid.levels[1:]]
    levels = []
    for level_scores, shape in zip(scores.split([shape.numel() for shape in shapes], -1), shapes, strict=True):
        grid = level_scores.unflatten(-1, shape)
        levels.append(grid.where(grid == F.max_pool2d(grid, 3, 1, 1), 0.2 * grid).flatten(2))
    return torch.cat(levels, -1)
