"""Image motion features from block matching against each camera's previous image. No weights are involved."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8
from torch import Tensor

from scene4d.f4d.config import PATCH_SIZE

_BLOCK_SIZE = 8  # pixels along the side of a matched block
_FINEST_STRIDE = 8  # pixels along the side of an aggregator patch at level 0; each further level halves it
_SEARCH_RANGE_X = 16  # pixels at each level, in both directions
_SEARCH_RANGE_Y = 4
_INVERSE_TEMPERATURE = 30.0
_CHUNK_PIXELS = 2**21
MOTION_FEATURES_PER_LEVEL = 2 * (_SEARCH_RANGE_X + _SEARCH_RANGE_Y + 1) + 6


@torch.no_grad()
def compute_motion_features(
    images: UInt8[Tensor, "b t c 3 height width"], level_count: int
) -> Float[Tensor, "b t c patches m"]:
    """Describe the displacement of each aggregator patch since the previous timestamp; zero at the first.

    For each pyramid level and image axis, the features are the displacement's distribution, its mean, a confidence,
    and the product of the last two. Level k searches 56 * 2^k input pixels horizontally and 14 * 2^k vertically.
    """
    window_shape = images.shape[:3]
    row_count, column_count = (side // (2 * PATCH_SIZE) for side in images.shape[-2:])
    feature_count = level_count * MOTION_FEATURES_PER_LEVEL
    features = images.new_zeros(*window_shape, row_count * column_count, feature_count, dtype=torch.float32)
    if images.shape[1] == 1:
        return features
    grey = _downsample_to_grey(images.flatten(0, 2), (row_count * _FINEST_STRIDE, column_count * _FINEST_STRIDE))
    level_features = []
    for level in range(level_count):
        level_images = F.avg_pool2d(grey, 2**level).unflatten(0, window_shape)
        chunk_size = max(_CHUNK_PIXELS // level_images[0, 0, 0].numel(), 1)
        current_chunks = level_images[:, 1:].flatten(0, 2).split(chunk_size)
        previous_chunks = level_images[:, :-1].flatten(0, 2).split(chunk_size)
        chunk_pairs = zip(current_chunks, previous_chunks, strict=True)
        probabilities = torch.cat([match_blocks(*pair, _FINEST_STRIDE // 2**level) for pair in chunk_pairs])
        level_features += _summarise_displacement(probabilities.sum(-2), _SEARCH_RANGE_X)
        level_features += _summarise_displacement(probabilities.sum(-1), _SEARCH_RANGE_Y)
    features[:, 1:] = torch.cat(level_features, -1).view_as(features[:, 1:])
    return features


def match_blocks(
    current: Float[Tensor, "n h w"], previous: Float[Tensor, "n h w"], stride: int
) -> Float[Tensor, "n h/stride w/stride dy dx"]:
    """Return a distribution over the displacement from each block of `current` to its position in `previous`.

    The cost is the mean absolute difference of grey values (0..255), divided by its mean over the displacements.
    """
    height = current.shape[1]
    previous = F.pad(previous, (_SEARCH_RANGE_X, _SEARCH_RANGE_X, _SEARCH_RANGE_Y, _SEARCH_RANGE_Y), mode="replicate")
    block_size = _BLOCK_SIZE + stride % 2  # a block is centred on its patch only if their sizes have the same parity
    row_costs = []
    for top in range(2 * _SEARCH_RANGE_Y + 1):
        shifted = previous[:, top : top + height].unfold(-1, 2 * _SEARCH_RANGE_X + 1, 1)
        differences = (current[..., None] - shifted).abs_().movedim(-1, 1)
        row_costs.append(F.avg_pool2d(differences, block_size, stride, (block_size - stride) // 2).movedim(1, -1))
    cost = torch.cat(row_costs, -1)
    logits = -_INVERSE_TEMPERATURE * cost / (cost.mean(-1, keepdim=True) + 0.5)
    return logits.softmax(-1).unflatten(-1, (len(row_costs), -1))


def _downsample_to_grey(images: UInt8[Tensor, "n 3 height width"], size: tuple[int, int]) -> Float[Tensor, "n h w"]:
    chunks = images.split(max(16 * _CHUNK_PIXELS // images[0, 0].numel(), 1))
    return torch.cat([F.adaptive_avg_pool2d(chunk.sum(1, dtype=torch.float32), size) for chunk in chunks]) / 3


def _summarise_displacement(probabilities: Float[Tensor, "*n displacements"], search_range: int) -> list[Tensor]:
    displacements = torch.arange(-search_range, search_range + 1, device=probabilities.device)
    mean = (probabilities * displacements).sum(-1, keepdim=True)
    variance = (probabilities * (displacements - mean) ** 2).sum(-1, keepdim=True)
    confidence = 1 / (1 + variance)
    return [probabilities, mean / search_range, confidence, 4 * confidence * mean / search_range]
