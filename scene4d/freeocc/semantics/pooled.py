"""The default semantics: SigLIP 2's value vectors, pooled for each superpixel by DINOv2's patch similarity."""

from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from jaxtyping import Float32
from torch import Tensor

from scene4d.freeocc.semantics.encoders import DinoEncoder
from scene4d.freeocc.semantics.interface import ImageSemantics, Segments, validate_segmentation_settings
from scene4d.freeocc.semantics.language import Language
from scene4d.freeocc.semantics.patch_grids import (
    compute_grid_shape,
    compute_region_means,
    compute_tiled_grid_shape,
    make_sliding_windows,
    merge_windows,
    resample_grid,
)
from scene4d.freeocc.semantics.pretrained import Image
from scene4d.freeocc.semantics.superpixels import compute_superpixels
from scene4d.utils.devices import Device, resolve_device
from scene4d.utils.errors import UserError

_DINO_PATCH_COUNT = 972
_POOLING_TEMPERATURE = 0.1  # of the attention from superpixels to patches
_SMOOTHING_TEMPERATURE = 0.08  # of the attention between superpixels
_ATTENTION_WEIGHT = 0.4  # of the model's own pooling logits, which are low on patches that show little
# Every patch also encodes the kind of room, so that a bathroom's wall resembles "toilet". This fraction of each
# embedding's component in the span of the names of rooms is removed.
_CONTEXT_SUPPRESSION = 0.5
_ROOM_NAMES = (
    *("bathroom", "bedroom", "kitchen", "office", "living room"),
    *("dining room", "classroom", "hallway", "store", "room interior"),
)


class PooledSemantics(ImageSemantics):
    """Encodes the image in tiles at the encoder's training resolution, and pools them per superpixel.

    Args:
        model: A CLIP or fixed-resolution SigLIP model: its Hugging Face id, or a directory.
        dino: A timm ViT, likewise.
        templates: Prompt templates, in which `{}` stands for a class name.
        zoom: The image's area in tiles.
        segments: Superpixels per image.
        novelty: See `Semantics`.
        device: Where the networks run.
    """

    protocol_name = "PooledSemantics"

    def __init__(
        self,
        model: str = "google/siglip2-base-patch16-224",
        dino: str = "timm/vit_small_patch14_reg4_dinov2.lvd142m",
        templates: Sequence[str] = ("{} close-up",),
        zoom: float = 3.0,
        segments: int = 400,
        novelty: float = 0.35,
        device: Device = "auto",
    ) -> None:
        validate_segmentation_settings(segments, novelty)
        if not zoom > 0:
            raise UserError(f"semantics.zoom must be > 0, got {zoom!r}.")
        self.zoom = zoom
        self.segments = segments
        self.novelty = novelty
        self.language = Language.open(model, templates, device)
        self.encoder = self.language.image_encoder
        self.dino = DinoEncoder(dino, resolve_device(device))

    @cached_property
    def _context_basis(self) -> Float32[Tensor, "channels rooms"]:
        return torch.linalg.qr(self.language.embed_cached(_ROOM_NAMES).T).Q.to(self.encoder.device)

    @torch.no_grad()
    def segment_image(self, image: Image) -> Segments:
        tile_size = self.encoder.tile_size
        grid_shape = compute_tiled_grid_shape(image.shape, self.zoom, tile_size)
        windows = make_sliding_windows(grid_shape, tile_size, stride=tile_size)
        tiles = self.encoder.encode_windows(image, grid_shape, windows)
        values = merge_windows(tiles.values, windows, grid_shape).flatten(0, 1)
        attention_logits = merge_windows(tiles.attention_logits, windows, grid_shape).mean(2).flatten()

        dino_features = self.dino(image, compute_grid_shape(image.shape, _DINO_PATCH_COUNT))
        dino_features = dino_features - dino_features.mean((0, 1)) / 2  # the common component does not discriminate
        superpixel_ids = compute_superpixels(image, self.segments)
        queries = F.normalize(compute_region_means(dino_features, superpixel_ids), dim=1)
        keys = F.normalize(resample_grid(dino_features, grid_shape).flatten(0, 1), dim=1)

        pooling_logits = queries @ keys.T / _POOLING_TEMPERATURE + _ATTENTION_WEIGHT * attention_logits
        embeddings = self.encoder.project_values(pooling_logits.softmax(1) @ values)
        embeddings = (queries @ queries.T / _SMOOTHING_TEMPERATURE).softmax(1) @ embeddings
        embeddings = embeddings - _CONTEXT_SUPPRESSION * embeddings @ self._context_basis @ self._context_basis.T
        return Segments(superpixel_ids, F.normalize(embeddings, dim=1).cpu())
