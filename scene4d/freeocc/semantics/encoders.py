"""The pretrained encoders: the text and image towers of CLIP or SigLIP, and DINO."""

from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Float32
from torch import Tensor

from scene4d.freeocc.semantics.cuda_graph import CudaGraphRunner
from scene4d.freeocc.semantics.patch_grids import GridShape, Window
from scene4d.freeocc.semantics.pretrained import (
    Image,
    ImagePreprocessor,
    get_inference_dtype,
    load_pretrained,
    resolve_model_name,
    wrap_load_errors,
)
from scene4d.freeocc.semantics.quantisation import quantise_linear_layers
from scene4d.utils.devices import Device, resolve_device

_TEXT_BATCH_SIZE = 16


class PatchFeatures(NamedTuple):
    """The inputs of an image tower's last attention, which pools the patches into one embedding."""

    values: Float32[Tensor, "windows rows columns channels"]
    attention_logits: Float32[Tensor, "windows rows columns heads"]  # 0 for CLIP, whose class token attends to outliers


class TextEncoder:
    """The text tower of the CLIP or SigLIP model `name`."""

    def __init__(self, name: str, device: Device) -> None:
        from transformers import AutoTokenizer

        self.device = resolve_device(device)
        self.model = load_pretrained(name, {"siglip": "SiglipTextModel", "clip": "CLIPModel"}, self.device)
        quantise_linear_layers(getattr(self.model, "text_model", self.model).encoder)
        with wrap_load_errors(name):
            self.tokenizer = AutoTokenizer.from_pretrained(resolve_model_name(name), trust_remote_code=False)

    def __call__(self, texts: list[str]) -> Float32[Tensor, "texts channels"]:
        """Return unit embeddings on the CPU."""
        is_clip = self.model.config.model_type == "clip"
        tower = self.model.text_model if is_clip else self.model
        # SigLIP pools the last position and attends to the padding, so it needs the full length.
        token_ids = self.tokenizer(
            texts,
            padding="longest" if is_clip else "max_length",
            max_length=tower.config.max_position_embeddings,
            truncation=True,
            return_tensors="pt",
        ).input_ids
        batches = token_ids.split(_TEXT_BATCH_SIZE)
        pooled = torch.cat([tower(input_ids=batch.to(self.device)).pooler_output for batch in batches])
        embeddings = self.model.text_projection(pooled) if is_clip else pooled
        return F.normalize(embeddings.float(), dim=1).cpu()


class PatchEncoder:
    """The image tower of the CLIP or SigLIP model `name`, split at its last attention layer, as in MaskCLIP.

    `encode_windows` returns that layer's value vectors. `project_values` maps any weighted mean of them to text space.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        self.device = device
        self.model = load_pretrained(name, {"siglip": "SiglipVisionModel", "clip": "CLIPModel"}, device)
        self.is_clip = self.model.config.model_type == "clip"
        self.tower = getattr(self.model, "vision_model", self.model)
        quantise_linear_layers(self.tower.encoder)
        self.head_count = self.tower.config.num_attention_heads
        self.patch_size = self.tower.config.patch_size
        self.tile_size = self.tower.config.image_size // self.patch_size  # patches a side at the training resolution
        self.preprocessor = ImagePreprocessor.from_pretrained(name, "clip" if self.is_clip else "siglip", device)
        self._graph_runner = CudaGraphRunner()

    def encode_windows(self, image: Image, grid_shape: GridShape, windows: list[Window]) -> PatchFeatures:
        """Resize the image to `grid_shape` patches, and encode each window of that grid separately."""
        resized = self.preprocessor.resize(image, grid_shape[0] * self.patch_size, grid_shape[1] * self.patch_size)
        features = self._graph_runner(self._run_tower, resized, windows)
        return PatchFeatures(features[..., : -self.head_count], features[..., -self.head_count :])

    def embed_region(self, image: Image, mask: Float32[Tensor, "rows columns"]) -> Float32[Tensor, " channels"]:
        """Return the model's own embedding of `image`, with its pooling attention weighted by a positive `mask`.

        The image is resized to the training resolution, at which `mask` has one entry per patch.
        """
        features = self.encode_windows(image, (self.tile_size,) * 2, [(slice(self.tile_size),) * 2])
        weights = (features.attention_logits.flatten(0, 2) + mask.to(self.device).log().view(-1, 1)).softmax(0)
        values = features.values.flatten(0, 2).unflatten(1, (self.head_count, -1))
        return self.project_values((weights[..., None] * values).sum(0).view(1, -1))[0].cpu()

    def project_values(self, values: Float[Tensor, "n value_channels"]) -> Float32[Tensor, "n channels"]:
        """Apply the layers after the last attention. Return unit embeddings."""
        values = values.to(get_inference_dtype(self.device))
        if self.is_clip:
            attended = self.tower.encoder.layers[-1].self_attn.out_proj(values)
            embeddings = self.model.visual_projection(self.tower.post_layernorm(attended))
        else:
            head = self.tower.head
            attended = head.attention.out_proj(values)
            embeddings = attended + head.mlp(head.layernorm(attended))
        return F.normalize(embeddings.float(), dim=-1)

    def _run_tower(self, image: Tensor, windows: list[Window]) -> Tensor:
        """Return the two fields of `PatchFeatures` concatenated, since a CUDA graph has one output."""
        pixels = self.preprocessor.normalise(image)[0]
        patches = pixels.unflatten(1, (-1, self.patch_size)).unflatten(3, (-1, self.patch_size))
        tiles = torch.stack([patches[:, rows, :, columns] for rows, columns in windows])
        hidden = self.tower.embeddings(tiles.flatten(4).flatten(2, 3), interpolate_pos_encoding=True)
        if self.is_clip:
            hidden = self.tower.pre_layrnorm(hidden)
        *layers, last_layer = self.tower.encoder.layers
        for layer in layers:
            hidden = layer(hidden, None)
        if self.is_clip:
            values = last_layer.self_attn.v_proj(last_layer.layer_norm1(hidden[:, 1:]))  # without the class token
            logits = torch.zeros_like(values[..., : self.head_count])
        else:  # SigLIP's last attention is that of its pooling head
            hidden = self.tower.post_layernorm(last_layer(hidden, None))
            attention = self.tower.head.attention
            query_weight, key_weight, value_weight = attention.in_proj_weight.chunk(3)
            query_bias, _, value_bias = attention.in_proj_bias.chunk(3)  # the key's bias cancels in the softmax
            values = F.linear(hidden, value_weight, value_bias)
            query = F.linear(self.tower.head.probe[0, 0], query_weight, query_bias) * attention.head_dim**-0.5
            logits = F.linear(hidden, (query[:, None] * key_weight).unflatten(0, (self.head_count, -1)).sum(1))
        return torch.cat([values, logits], -1).float().unflatten(1, (tiles.shape[2], tiles.shape[4]))


class DinoEncoder:
    """The self-supervised timm ViT `name`. The similarity of its features indicates which patches form one object."""

    def __init__(self, name: str, device: torch.device) -> None:
        import timm

        path = Path(name).expanduser()
        source = f"local-dir:{path}" if path.is_dir() else f"hf-hub:{name}"
        with wrap_load_errors(name):
            model = timm.create_model(source, pretrained=True, dynamic_img_size=True)
        self.model = model.to(device, get_inference_dtype(device)).eval().requires_grad_(False)
        quantise_linear_layers(self.model.blocks)
        self.preprocessor = ImagePreprocessor(model.pretrained_cfg["mean"], model.pretrained_cfg["std"], device)
        self._graph_runner = CudaGraphRunner()

    def __call__(self, image: Image, grid_shape: GridShape) -> Float32[Tensor, "rows columns channels"]:
        """Resize the image to `grid_shape` patches, and return their features."""
        patch_size = self.model.patch_embed.patch_size[0]
        resized = self.preprocessor.resize(image, grid_shape[0] * patch_size, grid_shape[1] * patch_size)
        return self._graph_runner(self._encode_patches, resized).unflatten(0, grid_shape)

    def _encode_patches(self, image: Tensor) -> Tensor:
        tokens = self.model.forward_features(self.preprocessor.normalise(image))
        return tokens[0, self.model.num_prefix_tokens :].float()
