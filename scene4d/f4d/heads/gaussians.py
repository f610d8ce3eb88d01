"""The Gaussian head: one Gaussian per dense pixel, a sky cubemap, and each camera's colour response."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8
from torch import Tensor, nn

from scene4d.f4d.config import ModelConfig
from scene4d.f4d.heads.dense import DensePrediction
from scene4d.f4d.heads.dpt import Dpt
from scene4d.f4d.layers import disable_autocast, initialise_near_zero, make_mlp
from scene4d.geometry.cameras import Camera
from scene4d.geometry.cubemaps import splat_cubemap
from scene4d.geometry.gaussians import GaussianAttributes
from scene4d.geometry.se3_torch import rotate_vectors

_MAX_COLOUR_RESIDUAL = 0.2  # the largest difference between a Gaussian's colour and its pixel's
_INITIAL_SCALE_PIXELS = 0.4  # the standard deviation of a Gaussian before training
_COARSE_LEVEL_WEIGHT = 0.1  # of the next coarser cubemap level in push-pull hole filling


def downsample_colours(images: UInt8[Tensor, "*n 3 height width"]) -> Float[Tensor, "*n h w 3"]:
    """Return RGB in 0..1 at half the size, which is that of the dense outputs."""
    colours = F.avg_pool2d(images.flatten(0, -4).float(), 2)
    return colours.unflatten(0, images.shape[:-3]).movedim(-3, -1) / 255


class GaussianHead(nn.Module):
    def __init__(self, encoder_width: int, config: ModelConfig) -> None:
        super().__init__()
        self.cubemap_size = config.cubemap_size
        self.dpt = Dpt(encoder_width, config.dpt_width, 14)
        token_width = 2 * encoder_width
        self.response = nn.Sequential(nn.LayerNorm(token_width), make_mlp(token_width, 64, 12, near_zero=True))
        self.inpaint = nn.Sequential(
            nn.Conv2d(4, 32, 3, padding=1, padding_mode="replicate"),
            nn.GELU(),
            initialise_near_zero(nn.Conv2d(32, 3, 3, padding=1, padding_mode="replicate")),
        )

    def forward(
        self,
        taps: list[Float[Tensor, "n rows columns 2*d"]],
        encoder_features: Float[Tensor, "n 2*rows 2*columns d"],
        images: UInt8[Tensor, "n 3 height width"],
        dense: DensePrediction,
        camera: Camera,
    ) -> GaussianAttributes:
        """Return [n, h, w] Gaussians in their camera's frame. The mean of each is its pixel's ray times its depth.

        `camera` is [n], at the size of the dense outputs.
        """
        raw = self.dpt(taps, encoder_features, (camera.height, camera.width)).movedim(1, -1)
        raw_scales, raw_rotations, raw_opacities, raw_colours, raw_normals = raw.split([3, 4, 1, 3, 3], -1)
        focal_length = camera.intrinsics[:, :2].mean(-1)[:, None, None]
        initial_scale = _INITIAL_SCALE_PIXELS * dense.depth / focal_length
        opacities = (raw_opacities[..., 0] + 2).sigmoid()
        if dense.foreground_probability is not None:
            opacities = opacities * dense.foreground_probability
        return GaussianAttributes(
            scales=initial_scale[..., None] * (2 * raw_scales.tanh()).exp(),
            rotations=F.normalize(torch.cat([raw_rotations[..., :1] + 1, raw_rotations[..., 1:]], -1), dim=-1),
            opacities=opacities,
            colours=downsample_colours(images) + _MAX_COLOUR_RESIDUAL * raw_colours.tanh(),
            normals=F.normalize(torch.cat([raw_normals[..., :2], raw_normals[..., 2:] - 1], -1), dim=-1),
        )

    def predict_colour_response(self, rig_tokens: Float[Tensor, "b t c d"]) -> Float[Tensor, "b c 3 4"]:
        """Return the affine map [M | b] by which each camera records the scene's colour x as M x + b."""
        with disable_autocast(rig_tokens):
            residual = self.response(rig_tokens.float().mean(1)).unflatten(-1, (3, 4))
        return torch.eye(3, 4, device=residual.device) + 0.1 * residual

    def predict_sky(
        self,
        images: UInt8[Tensor, "b t c 3 height width"],
        sky_weights: Float[Tensor, "b t c h w"],
        camera: Camera,
        world_from_camera: Float[Tensor, "b t c 4 4"],
    ) -> Float[Tensor, "b 6 3 size size"]:
        """Splat the pixels onto a world-aligned cubemap by `sky_weights`, fill its holes by push-pull, and refine it.

        `camera` is [b, c], at the size of the dense outputs.
        """
        cubemap_sums = self._splat_pixels(images, sky_weights, camera, world_from_camera)
        face_sums = cubemap_sums.flatten(0, 1)
        total = cubemap_sums.sum((1, 3, 4), keepdim=True).expand(-1, 6, -1, -1, -1).flatten(0, 1)
        colour = total[:, :3] / total[:, 3:].clamp(min=1e-12)
        for level in range(self.cubemap_size.bit_length()):
            side = 2**level
            level_sums = F.adaptive_avg_pool2d(face_sums, side) * (self.cubemap_size / side) ** 2
            coarse_colour = _COARSE_LEVEL_WEIGHT * F.interpolate(colour, side, mode="bilinear")
            colour = (level_sums[:, :3] + coarse_colour) / (level_sums[:, 3:] + _COARSE_LEVEL_WEIGHT)
        colour = colour + self.inpaint(torch.cat([colour, level_sums[:, 3:].tanh()], 1))
        return colour.unflatten(0, (-1, 6))

    @torch.no_grad()
    def _splat_pixels(
        self, images: Tensor, sky_weights: Tensor, camera: Camera, world_from_camera: Tensor
    ) -> Float[Tensor, "b 6 4 size size"]:
        """Return each texel's weighted sum of RGB, and its sum of weights."""
        rays = camera.compute_rays()
        sums = rays.new_zeros(())
        for timestamp in range(images.shape[1]):
            directions = rotate_vectors(world_from_camera[:, timestamp, :, None, None, :3, :3], rays)
            values = F.pad(downsample_colours(images[:, timestamp]), (0, 1), value=1)
            values = values * sky_weights[:, timestamp, ..., None]
            sums = sums + splat_cubemap(directions.flatten(1, 3), values.flatten(1, 3), self.cubemap_size)
        return sums
