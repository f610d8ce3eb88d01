"""Denoising queries (DN-DETR and DINO): training queries near ground-truth boxes, which need no matching."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int64
from torch import Tensor

from scene4d.f4d.heads.deformable import rotate_from_radial_frame
from scene4d.geometry.boxes import Boxes
from scene4d.geometry.tensors import TensorFields

BACKGROUND_INDEX = -1  # in place of a box index: the query's target is "no object"
PADDING_INDEX = -2  # the query has no target


@dataclass
class DenoisingQueries(TensorFields):
    points: Float[Tensor, "n groups k 3"]  # in the vehicle frame, in metres
    box_index: Int64[Tensor, "n groups k"]  # the box to reconstruct, BACKGROUND_INDEX or PADDING_INDEX


def make_denoising_queries(boxes: Boxes, group_count: int) -> DenoisingQueries:
    """For each group and each of the [n, k] `boxes`, sample a positive query and a negative one.

    The positive lies within 2 m radially, 1.5 m tangentially and 0.5 m vertically. The negative lies in the same
    direction, 2.5 to 5 m from the centre.
    """
    centres = boxes.centre[:, None].expand(-1, group_count, -1, -1)
    is_valid = boxes.valid[:, None].expand(-1, group_count, -1)
    noise = torch.rand_like(centres) * 2 - 1
    positive_offsets = torch.stack([2 * noise[..., 0], 1.5 * noise[..., 1], 0.5 * noise[..., 2]], -1)
    negative_distances = 2.5 + 2.5 * torch.rand_like(positive_offsets[..., :1])
    negative_offsets = F.normalize(positive_offsets, dim=-1) * negative_distances
    points = [centres + rotate_from_radial_frame(offsets, centres) for offsets in (positive_offsets, negative_offsets)]
    box_indices = torch.arange(is_valid.shape[-1], device=is_valid.device)
    targets = [torch.where(is_valid, target, PADDING_INDEX) for target in (box_indices, BACKGROUND_INDEX)]
    return DenoisingQueries(torch.cat(points, 2), torch.cat(targets, 2))


def make_attention_mask(object_query_count: int, denoising: DenoisingQueries) -> Bool[Tensor, "n 1 q q"]:
    """Let every query attend to the object queries, but to a denoising query, which reveals a box, only its group."""
    group_count, group_size = denoising.box_index.shape[1:]
    groups = torch.arange(group_count * group_size, device=denoising.box_index.device) // group_size
    groups = F.pad(groups, (object_query_count, 0), value=-1)
    is_real = F.pad(denoising.box_index.flatten(1) != PADDING_INDEX, (object_query_count, 0), value=True)
    is_allowed = (groups[:, None] == groups) | (groups == -1)
    return (is_allowed & is_real[:, None])[:, None]
