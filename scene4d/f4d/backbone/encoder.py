"""The image encoder: a timm vision transformer (DINOv2), applied to each image separately."""

from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import Attention
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from scene4d.f4d.backbone.fp8 import install_fp8_layers
from scene4d.f4d.config import PATCH_SIZE
from scene4d.f4d.layers import initialise_near_zero
from scene4d.f4d.runtime import RuntimeConfigurable
from scene4d.kernels import packed_attention
from scene4d.utils.errors import UserError


class EncoderAttention(RuntimeConfigurable, Attention):
    """timm's attention, computed by the `packed_attention` kernel."""

    qkv: nn.Linear
    proj: nn.Linear
    proj_drop: nn.Dropout

    def forward(self, tokens: Float[Tensor, "n tokens d"], **_: Any) -> Float[Tensor, "n tokens d"]:
        backend: Any = self.runtime.attention
        qkv = self.qkv(tokens).unflatten(-1, (3, self.num_heads, -1))
        return self.proj_drop(self.proj(packed_attention(qkv, backend=backend)))


class EncoderBlock(RuntimeConfigurable, Block):
    """timm's block, compiled and checkpointed according to `runtime`."""

    def forward(self, tokens: Float[Tensor, "n tokens d"]) -> Float[Tensor, "n tokens d"]:
        return self.runtime.run_block(Block.forward, self, tokens)


class Encoder(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(
        self, name: str, options: dict[str, Any] | None = None, pretrained: bool | Path = False, tap_count: int = 0
    ) -> None:
        """Build the encoder.

        Args:
            name: A timm model name.
            options: Keyword arguments of `timm.create_model`.
            pretrained: True for the published weights, or a file that contains them.
            tap_count: Number of evenly spaced intermediate blocks whose projected outputs are added to the features.
        """
        super().__init__()
        self.vit = _create_vit(name, options or {}, pretrained)
        self.width: int = self.vit.embed_dim
        # Blocks with any other attention than DINOv2's keep timm's implementation.
        self.has_standard_blocks = all(_is_standard_block(block) for block in self.vit.blocks)
        if self.has_standard_blocks:
            for block in self.vit.blocks:
                block.__class__ = EncoderBlock
                block.attn.__class__ = EncoderAttention
                install_fp8_layers(block)
        block_count = len(self.vit.blocks)
        if tap_count >= block_count:
            raise UserError(f"model.encoder_taps must be below the encoder's {block_count} blocks, got {tap_count}.")
        self.tap_blocks = [block_count * (index + 1) // (tap_count + 1) - 1 for index in range(tap_count)]
        self.tap_projections = nn.ModuleList(
            initialise_near_zero(nn.Linear(self.width, self.width)) for _ in self.tap_blocks
        )
        self.register_buffer("mean", 255 * torch.tensor(IMAGENET_DEFAULT_MEAN)[:, None, None], persistent=False)
        self.register_buffer("std", 255 * torch.tensor(IMAGENET_DEFAULT_STD)[:, None, None], persistent=False)

    def forward(self, images: UInt8[Tensor, "n 3 height width"]) -> Float[Tensor, "n rows columns d"]:
        """Return one feature vector per patch of the RGB `images`."""
        tokens = self._compute_patch_tokens((images - self.mean) / self.std)
        device_type = images.device.type
        if torch.is_autocast_enabled(device_type):  # the final norm returns float32, which doubles a window's memory
            tokens = tokens.to(torch.get_autocast_dtype(device_type))
        return tokens.unflatten(1, (images.shape[-2] // PATCH_SIZE, -1))

    def _compute_patch_tokens(self, images: Tensor) -> Float[Tensor, "n patches d"]:
        if not self.tap_blocks:
            return self.vit.forward_features(images)[:, self.vit.num_prefix_tokens :]
        tokens, taps = self.vit.forward_intermediates(images, self.tap_blocks, output_fmt="NLC")
        tokens = tokens[:, self.vit.num_prefix_tokens :]
        for projection, tap in zip(self.tap_projections, taps, strict=True):
            tokens = tokens + projection(F.layer_norm(tap, (self.width,)))
        return tokens


def _create_vit(name: str, options: dict[str, Any], pretrained: bool | Path) -> Any:
    if not timm.is_model(name):
        raise UserError(f"model.encoder must name a timm model, got {name!r}.")
    overlay = {"file": str(pretrained)} if isinstance(pretrained, Path) else None
    try:
        return timm.create_model(
            name, bool(pretrained), pretrained_cfg_overlay=overlay, dynamic_img_size=True, **options
        )
    except Exception as error:
        if not pretrained:
            raise
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"Cannot load the weights of {name} ({cause}). Give a copy as model.encoder_file=FILE, "
            "or start from random weights with model.pretrained=false."
        ) from error


def _is_standard_block(block: Any) -> bool:
    """Return whether the block's attention is only two linear layers around a softmax."""
    if type(block) is not Block or type(block.attn) is not Attention or block.attn.attn_drop.p:
        return False
    return all(name.startswith(("qkv.", "proj.")) for name, _ in block.attn.named_parameters())
