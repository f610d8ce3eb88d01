"""The deformable decoder layer through which object queries and BEV cells sample the cameras' features."""

import math

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from scene4d.f4d.config import SCENE_SCALE_M
from scene4d.f4d.heads.pyramid import LEVEL_COUNT, PyramidFeatures
from scene4d.f4d.layers import disable_autocast, encode_fourier, initialise_near_zero, make_mlp
from scene4d.f4d.runtime import RuntimeConfigurable
from scene4d.kernels import sample_cameras

_POSITION_OCTAVES = 6
_HEAD_WIDTH = 32
_GOLDEN_ANGLE_RATIO = 3 - math.sqrt(5)  # times pi


def rotate_from_radial_frame(
    vectors: Float[Tensor, "*batch 3"], positions: Float[Tensor, "*batch 3"]
) -> Float[Tensor, "*batch 3"]:
    """Rotate (radial, tangential, up) vectors at vehicle-frame `positions` into the vehicle's axes.

    A camera measures the tangential and vertical components of a position well, and the radial one poorly.
    """
    cos, sin = F.normalize(positions[..., :2], dim=-1).unbind(-1)
    radial, tangential, up = vectors.unbind(-1)
    return torch.stack([cos * radial - sin * tangential, sin * radial + cos * tangential, up], -1)


class PositionEmbedding(nn.Module):
    """A perceptron over Fourier features of a point's Cartesian and polar coordinates."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = make_mlp(6 * 2 * _POSITION_OCTAVES, width, width)

    def forward(self, points: Float[Tensor, "*batch 3"]) -> Float[Tensor, "*batch d"]:
        """Embed vehicle-frame `points`, in metres."""
        distance = points[..., :2].norm(dim=-1, keepdim=True) + 1
        polar = torch.cat([points[..., :2] / distance, distance.log() / 3], -1)
        return self.mlp(encode_fourier(torch.cat([points / SCENE_SCALE_M, polar], -1), _POSITION_OCTAVES))


class DeformableAttention(nn.Module):
    """Each head adds learned 3D offsets to each anchor, and samples the features where those points project."""

    def __init__(self, width: int, anchor_count: int, offset_count: int, initial_radius: float) -> None:
        """Build the attention.

        Args:
            width: Channels of the queries and features.
            anchor_count: Anchors per query.
            offset_count: Offsets per head and anchor. With 0, the anchors themselves are sampled.
            initial_radius: Length of the longest initial offset, in metres.
        """
        super().__init__()
        self.head_count = max(width // _HEAD_WIDTH, 1)
        point_count = anchor_count * max(offset_count, 1)
        self.offsets = None
        if offset_count:
            self.offsets = nn.Linear(width, self.head_count * point_count * 3)
            initialise_near_zero(self.offsets)
            spiral = _make_vogel_spiral(self.head_count * point_count, initial_radius)
            self.offsets.bias.data = spiral.view(point_count, self.head_count, 3).transpose(0, 1).flatten()
        self.weights = initialise_near_zero(nn.Linear(width, self.head_count * point_count * LEVEL_COUNT))
        self.output = nn.Linear(width, width)

    def forward(
        self, queries: Float[Tensor, "n q d"], anchors: Float[Tensor, "n q a 3"], pyramid: PyramidFeatures
    ) -> Float[Tensor, "n q d"]:
        """Sample `pyramid` around `anchors`, which are in the vehicle frame, in metres."""
        head_shape = (*queries.shape[:2], self.head_count)
        anchor_centres = anchors.mean(2)
        points = anchors[:, :, None, :, None].expand(-1, -1, self.head_count, -1, -1, -1)
        if self.offsets:
            offsets = self.offsets(queries).float().view(*head_shape, anchors.shape[2], -1, 3)
            points = points + rotate_from_radial_frame(offsets, anchor_centres[:, :, None, None, None])
        attention = self.weights(queries).float().view(*head_shape, 1, -1).softmax(-1)

        with disable_autocast(queries):
            camera_indices = pyramid.select_cameras(anchor_centres)
            coordinates, is_visible = pyramid.project_points(points.flatten(3, 4), camera_indices)
            camera_weights = is_visible / is_visible.sum(3, keepdim=True).clamp(min=1)  # the mean over the cameras
            weights = (camera_weights[..., None] * attention.unflatten(-1, (-1, LEVEL_COUNT))).flatten(3, 4)
            camera_indices = camera_indices[:, :, None, :, None].where(is_visible, -1).flatten(3)
            coordinates = coordinates.flatten(3, 4)
            samples = [
                sample_cameras(level.unflatten(-1, (self.head_count, -1)), camera_indices, coordinates, level_weights)
                for level, level_weights in zip(pyramid.levels, weights.unbind(-1), strict=True)
            ]
        return self.output(sum(samples[1:], samples[0]).flatten(2))


class DecoderLayer(RuntimeConfigurable):
    """Self-attention, deformable cross-attention and a feed-forward network, each pre-norm and residual."""

    def __init__(self, width: int, anchor_count: int, offset_count: int, initial_radius: float) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.cross = DeformableAttention(width, anchor_count, offset_count, initial_radius)
        self.mlp = make_mlp(width, 4 * width, width)

    def forward(
        self,
        queries: Float[Tensor, "n q d"],
        position_embedding: Float[Tensor, "n q d"],
        anchors: Float[Tensor, "n q a 3"],
        pyramid: PyramidFeatures,
        attention_mask: Bool[Tensor, "n 1 q q"] | None = None,
    ) -> Float[Tensor, "n q d"]:
        """Update `queries`. `attention_mask` is True where self-attention is allowed."""
        if attention_mask is not None:  # the number of denoising queries varies, and each would be compiled again
            return self._update_queries(queries, position_embedding, anchors, pyramid, attention_mask)
        inputs = (queries.contiguous(), position_embedding, anchors, pyramid, None)
        return self.runtime.run_function(DecoderLayer._update_queries, self, *inputs)

    def _update_queries(
        self,
        queries: Tensor,
        position_embedding: Tensor,
        anchors: Tensor,
        pyramid: PyramidFeatures,
        attention_mask: Tensor | None,
    ) -> Tensor:
        qkv = self.qkv(self.norms[0](queries) + position_embedding)
        qkv = qkv.unflatten(-1, (3, self.cross.head_count, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], attention_mask)
        queries = queries + self.proj(attended.transpose(1, 2).flatten(2))
        queries = queries + self.cross(self.norms[1](queries) + position_embedding, anchors, pyramid)
        return queries + self.mlp(self.norms[2](queries) + position_embedding)


def _make_vogel_spiral(point_count: int, max_radius: float) -> Float[Tensor, "points 3"]:
    """Return points that evenly cover a flat ellipse in the tangential-up plane."""
    angles = torch.arange(point_count) * math.pi * _GOLDEN_ANGLE_RATIO
    radii = max_radius * torch.linspace(0.02, 1, point_count).sqrt()
    return torch.stack([torch.zeros(point_count), radii * angles.cos(), 0.4 * radii * angles.sin()], -1)
