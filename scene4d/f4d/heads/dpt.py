"""VGGT's dense prediction transformer (DPT), with a skip connection from the encoder's finer grid."""

from functools import cache

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from scene4d.f4d.layers import disable_autocast, initialise_near_zero
from scene4d.f4d.runtime import RuntimeConfigurable
from scene4d.kernels import resize_features

_HIDDEN_WIDTH = 32


class ResidualUnit(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(width, width, 3, padding=1)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        features = F.relu(features)  # VGGT's ReLU is in place, so its weights expect it on the skip connection too
        return features + self.conv2(F.relu(self.conv1(features)))


class FusionBlock(nn.Module):
    """Adds a lateral level to the top-down path, and upsamples the result."""

    def __init__(self, width: int, has_lateral_input: bool) -> None:
        super().__init__()
        self.side = ResidualUnit(width) if has_lateral_input else None
        self.main = ResidualUnit(width)
        self.out_conv = nn.Conv2d(width, width, 1)

    def forward(self, features: Tensor, lateral: Tensor, output_size: tuple[int, int]) -> Tensor:
        if self.side:
            features = features + self.side(lateral)
        # A 1x1 convolution commutes with bilinear resizing, and is cheaper before it.
        return resize_features(self.out_conv(self.main(features)), output_size)


class Dpt(RuntimeConfigurable):
    def __init__(self, encoder_width: int, width: int, output_channels: int, guide_channels: int = 0) -> None:
        """With `guide_channels`, the last layers also read per-pixel inputs at the output size."""
        super().__init__()
        level_channels = (width, 2 * width, 4 * width, 4 * width)
        self.norm = nn.LayerNorm(2 * encoder_width)
        self.projects = nn.ModuleList(nn.Conv2d(2 * encoder_width, channels, 1) for channels in level_channels)
        self.resize_layers = nn.ModuleList(
            [
                nn.ConvTranspose2d(level_channels[0], level_channels[0], 4, 4),
                nn.ConvTranspose2d(level_channels[1], level_channels[1], 2, 2),
                nn.Identity(),
                nn.Conv2d(level_channels[3], level_channels[3], 3, 2, 1),
            ]
        )
        self.levels = nn.ModuleList(nn.Conv2d(channels, width, 3, padding=1, bias=False) for channels in level_channels)
        self.skip = nn.ConvTranspose2d(encoder_width, width, 2, 2, bias=False)
        self.fusions = nn.ModuleList(FusionBlock(width, has_lateral_input=level < 3) for level in range(4))
        self.narrow = nn.Conv2d(width, width // 2, 3, padding=1)
        self.hidden = nn.Conv2d(width // 2, _HIDDEN_WIDTH, 3, padding=1)
        self.output = initialise_near_zero(nn.Conv2d(_HIDDEN_WIDTH, output_channels, 1))
        self.guide = nn.Conv2d(guide_channels, width // 2, 3, padding=1) if guide_channels else None
        self.refine = ResidualUnit(width // 2) if guide_channels else None

    def forward(
        self,
        taps: list[Float[Tensor, "n rows columns 2*d"]],
        encoder_features: Float[Tensor, "n 2*rows 2*columns d"],
        size: tuple[int, int],
        guide: Float[Tensor, "n guide_channels height width"] | None = None,
    ) -> Float[Tensor, "n output_channels height width"]:
        """Decode the aggregator's four `taps` to float32 maps of `size` (height, width)."""
        shapes = [(project.out_channels, *taps[0].shape[1:3]) for project in self.projects]
        shapes.append((self.narrow.out_channels, *size))
        options = (size[1] / size[0], encoder_features.device, encoder_features.dtype)
        position_embeddings = [_make_position_embedding(*shape, *options) for shape in shapes]
        inputs = (taps, encoder_features, position_embeddings, guide)
        hidden = self.runtime.run_function(Dpt._compute_hidden_features, self, *inputs)
        with disable_autocast(hidden):
            return self.output(hidden)

    def _compute_hidden_features(
        self, taps: list[Tensor], encoder_features: Tensor, position_embeddings: list[Tensor], guide: Tensor | None
    ) -> Tensor:
        """Run all layers but the last. The heads differ only in that one, so they share this compiled graph."""
        levels = []
        for index, tap in enumerate(taps):
            projected = self.projects[index](self.norm(tap).movedim(-1, 1)) + position_embeddings[index]
            levels.append(self.levels[index](self.resize_layers[index](projected)))
        levels[0] = levels[0] + self.skip(encoder_features.movedim(-1, 1))
        fusion_sizes = [(2 * levels[0].shape[2], 2 * levels[0].shape[3])]
        fusion_sizes += [(level.shape[2], level.shape[3]) for level in levels]
        features = levels[3]
        for index in (3, 2, 1, 0):
            features = self.fusions[index](features, levels[index], fusion_sizes[index])

        position_embedding = position_embeddings[-1]
        features = resize_features(self.narrow(features), (position_embedding.shape[1], position_embedding.shape[2]))
        if self.guide and self.refine:
            features = self.refine(features + self.guide(guide))
        if torch.is_grad_enabled():  # Inductor (torch 2.11) confuses memory layouts in the gradient of the form below
            return F.relu(self.hidden(features + position_embedding)).float()
        # conv(x + p) = conv(x) + conv(p), so the embedding is convolved once instead of being added to every image.
        return F.relu(F.conv2d(features, self.hidden.weight, padding=1) + self.hidden(position_embedding[None])).float()


@cache  # never evicted, since a captured CUDA graph holds the addresses of these tensors
@torch.inference_mode(False)
def _make_position_embedding(
    channel_count: int, height: int, width: int, aspect_ratio: float, device: torch.device, dtype: torch.dtype
) -> Float[Tensor, "channels height width"]:
    """Return 0.1 times the sinusoidal embedding of image coordinates that are normalised by the diagonal."""
    frequency_count = channel_count // 4
    frequencies = 100.0 ** (-torch.arange(frequency_count, device=device) / frequency_count)

    def embed_axis(cell_count: int, relative_length: float) -> Tensor:
        limit = relative_length / (aspect_ratio**2 + 1) ** 0.5 * (cell_count - 1) / cell_count
        angles = torch.linspace(-limit, limit, cell_count, device=device)[:, None] * frequencies
        return torch.cat([angles.sin(), angles.cos()], -1)

    x_embedding = embed_axis(width, aspect_ratio).expand(height, -1, -1)
    y_embedding = embed_axis(height, 1.0)[:, None].expand(-1, width, -1)
    return (0.1 * torch.cat([x_embedding, y_embedding], -1)).to(dtype).movedim(-1, 0)
