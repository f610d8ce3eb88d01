"""The reference implementation of `sample_cameras`."""

import torch
import torch.nn.functional as F
from torch import Tensor


def sample_features(features: Tensor, camera_indices: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    """Stack the cameras vertically into one image, so that a single `grid_sample` serves all of them."""
    frame_count, camera_count, row_count, _, head_count, _ = features.shape
    stacked = (
        features.permute(0, 4, 5, 1, 2, 3).flatten(3, 4).flatten(0, 1)
    )  # [n * heads, dim, cameras * rows, columns]
    x, y = positions.unbind(-1)
    y = y.clamp(1 / row_count - 1, 1 - 1 / row_count)  # so that no sample blends two cameras
    y = (y + 1 + 2 * camera_indices) / camera_count - 1
    grid = torch.stack([x, y], -1).transpose(1, 2).flatten(0, 1)
    weights = (weights * (camera_indices >= 0)).transpose(1, 2).flatten(0, 1)
    samples = F.grid_sample(stacked, grid, padding_mode="border", align_corners=False)
    return (samples * weights[:, None]).sum(-1).unflatten(0, (frame_count, head_count)).permute(0, 3, 1, 2)
