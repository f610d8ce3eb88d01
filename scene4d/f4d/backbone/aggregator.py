"""Factorised attention over a window: within each image, then across cameras or across time."""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int64
from timm.layers import LayerScale, Mlp
from torch import Tensor, nn

from scene4d.f4d.backbone.conditioning import Conditioning, TimeEmbedding
from scene4d.f4d.backbone.fp8 import install_fp8_layers
from scene4d.f4d.config import ModelConfig
from scene4d.f4d.runtime import RuntimeConfigurable
from scene4d.geometry.cameras import Camera
from scene4d.kernels import rope_attention
from scene4d.utils.errors import UserError

# The tokens of an image, in order: rig, ego, four registers, patches.
RIG_TOKEN_INDEX = 0
EGO_TOKEN_INDEX = 1
SPECIAL_TOKEN_COUNT = 6

Tokens = Float[Tensor, "b t c tokens d"]
Positions = Int64[Tensor, "tokens 2"]  # row and column for the rotary embedding; (0, 0) for special tokens


class Attention(RuntimeConfigurable):
    """Multi-head self-attention with query-key LayerNorm and 2D rotary position embedding (RoPE)."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.qkv = nn.Linear(width, 3 * width)
        self.q_norm = nn.LayerNorm(width // head_count)
        self.k_norm = nn.LayerNorm(width // head_count)
        self.proj = nn.Linear(width, width)

    def forward(self, tokens: Tokens, positions: Positions, grouping: Any) -> Tokens:
        """Attend within each group of tokens: `grouping` is "image", "view" (one timestamp) or "time" (one camera)."""
        qkv = self.qkv(tokens).unflatten(-1, (3, self.head_count, -1))
        query_norm = (self.q_norm.weight, self.q_norm.bias)
        key_norm = (self.k_norm.weight, self.k_norm.bias)
        options: dict[str, Any] = {"backend": self.runtime.attention, "fp8": self.runtime.fp8}
        return self.proj(rope_attention(qkv, query_norm, key_norm, positions, grouping=grouping, **options))


class Block(RuntimeConfigurable):
    """A pre-norm transformer block. Its parameters have the names of VGGT's."""

    def __init__(self, width: int, head_count: int, layer_scale: float, grouping: str) -> None:
        super().__init__()
        self.grouping = grouping
        self.norm1 = nn.LayerNorm(width)
        self.attn = Attention(width, head_count)
        self.ls1 = LayerScale(width, layer_scale)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = Mlp(width, 4 * width)
        self.ls2 = LayerScale(width, layer_scale)
        install_fp8_layers(self)

    def forward(
        self, tokens: Tokens, positions: Positions, time_embedding: Float[Tensor, "b t c 1 d"] | None = None
    ) -> Tokens:
        """Update `tokens`. `time_embedding` is added to the attention's input only, not to the residual stream."""
        return self.runtime.run_block(Block._update_tokens, self, tokens, positions, time_embedding)

    def _update_tokens(self, tokens: Tokens, positions: Positions, time_embedding: Tensor | None) -> Tokens:
        normalised = self.norm1(tokens)
        if time_embedding is not None:
            normalised = normalised + time_embedding
        if self.grouping == "global":  # the whole window as one image
            image_count = tokens.shape[1] * tokens.shape[2]
            update = self.attn(normalised.flatten(1, 3)[:, None, None], positions.repeat(image_count, 1), "image")
        else:
            update = self.attn(normalised, positions, self.grouping)
        tokens = tokens + self.ls1(update.reshape_as(tokens))
        return tokens + self.ls2(self.mlp(self.norm2(tokens)))


class Aggregator(nn.Module):
    """Layers of one image block and one cross-image block, over patches of 2 x 2 encoder patches."""

    def __init__(self, width: int, config: ModelConfig) -> None:
        super().__init__()
        if width % config.heads:
            raise UserError(f"model.heads={config.heads} does not divide the encoder's width, {width}.")
        cross_groupings = ("view", "time") if config.cross_attention == "factorised" else ("global", "global")
        layer_indices = range(config.layers)

        def make_block(grouping: str) -> Block:
            return Block(width, config.heads, config.layer_scale, grouping)

        # One set of special tokens for the reference camera, and one for all others.
        self.special = nn.Parameter(torch.randn(2, SPECIAL_TOKEN_COUNT, width) * 0.1)
        self.conditioning = Conditioning(width, config.matching_levels)
        self.image_blocks = nn.ModuleList(make_block("image") for _ in layer_indices)
        self.cross_blocks = nn.ModuleList(make_block(cross_groupings[index % 2]) for index in layer_indices)
        self.time_embedding = TimeEmbedding(width) if config.time_embedding else None
        self.tap_layers = [max(quarter * config.layers // 4 - 1, 0) for quarter in (1, 2, 3, 4)]

    def forward(
        self,
        features: Float[Tensor, "b t c rows columns d"],
        motion_features: Float[Tensor, "b t c patches m"],
        camera: Camera,
        times: Float[Tensor, "b t c"],
    ) -> list[Float[Tensor, "b t c tokens 2*d"]]:
        """Return the taps: the image and cross blocks' outputs, concatenated, after each quarter of the layers.

        Args:
            features: The encoder's output.
            motion_features: The output of `compute_motion_features`.
            camera: [b, c] cameras, at any image size.
            times: Exposure times in seconds.
        """
        tokens = self._make_tokens(features, motion_features, camera, times)
        rows = torch.arange(1, features.shape[3] // 2 + 1, device=tokens.device)
        columns = torch.arange(1, features.shape[4] // 2 + 1, device=tokens.device)
        positions = F.pad(torch.cartesian_prod(rows, columns), (0, 0, SPECIAL_TOKEN_COUNT, 0))
        time_embedding = self.time_embedding(times) if self.time_embedding else None

        taps = {}
        for layer, (image_block, cross_block) in enumerate(zip(self.image_blocks, self.cross_blocks, strict=True)):
            tokens = image_block(tokens, positions)
            image_tokens = tokens.to(features.dtype) if layer in self.tap_layers else None
            tokens = cross_block(tokens, positions, None if cross_block.grouping == "view" else time_embedding)
            if image_tokens is not None:
                taps[layer] = torch.cat([image_tokens, tokens.to(features.dtype)], -1)
        return [taps[layer] for layer in self.tap_layers]

    def _make_tokens(self, features: Tensor, motion_features: Tensor, camera: Camera, times: Tensor) -> Tokens:
        batch_size, timestamp_count, camera_count, row_count, column_count, _ = features.shape
        patch_camera = camera.resize(column_count // 2, row_count // 2)
        image_embedding, patch_embedding = self.conditioning(motion_features, patch_camera, times)
        patches = F.avg_pool2d(features.flatten(0, 2).movedim(-1, 1), 2)  # equals bilinear halving
        patches = patches.movedim(1, -1).reshape_as(patch_embedding) + patch_embedding
        special = torch.cat([self.special[:1], self.special[1:].expand(camera_count - 1, -1, -1)])
        return torch.cat([special.expand(batch_size, timestamp_count, -1, -1, -1), patches], 3) + image_embedding
