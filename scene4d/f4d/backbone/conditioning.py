"""Embeddings that give the aggregator each image's lens, camera index, time and image motion."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from scene4d.f4d.backbone.motion import MOTION_FEATURES_PER_LEVEL
from scene4d.f4d.layers import encode_fourier
from scene4d.geometry.cameras import Camera

_RAY_OCTAVES = 3
_CAMERA_INDEX_OCTAVES = 5
_INTERVAL_OCTAVES = 3
INTERVAL_FEATURE_COUNT = 2 * _INTERVAL_OCTAVES
_TIME_OCTAVES = 8
_LONGEST_PERIOD_S = 51.2  # the shortest is then 0.4 s


class Conditioning(nn.Module):
    """Time enters only as the interval since the previous image, and as the patches' motion since that image.

    No timestamp index is encoded, so a long window contains no input value that a short one lacks.
    """

    def __init__(self, width: int, matching_levels: int) -> None:
        super().__init__()
        self.rays = nn.Linear(3 * 2 * _RAY_OCTAVES, width, bias=False)
        self.slot = nn.Linear(2 * _CAMERA_INDEX_OCTAVES, width, bias=False)  # embeds the camera's index in the rig
        self.gap = nn.Linear(INTERVAL_FEATURE_COUNT, width, bias=False)  # embeds the frame interval
        self.motion = nn.Linear(matching_levels * MOTION_FEATURES_PER_LEVEL, width, bias=False)
        nn.init.normal_(self.motion.weight, std=0.1)

    def forward(
        self, motion_features: Float[Tensor, "b t c patches m"], camera: Camera, times: Float[Tensor, "b t c"]
    ) -> tuple[Float[Tensor, "b t c 1 d"], Float[Tensor, "b t c patches d"]]:
        """Return the embedding of each image and of each patch. `camera` is [b, c], with one pixel per patch."""
        camera_indices = torch.arange(times.shape[2], device=times.device)[:, None]
        camera_embedding = self.slot(encode_fourier(camera_indices / 8, _CAMERA_INDEX_OCTAVES))
        image_embedding = camera_embedding + self.gap(encode_frame_intervals(times))
        rays = F.normalize(camera.compute_rays(), dim=-1).flatten(2, 3)
        patch_embedding = self.rays(encode_fourier(rays, _RAY_OCTAVES))[:, None] + self.motion(motion_features)
        return image_embedding[..., None, :], patch_embedding


class TimeEmbedding(nn.Module):
    """Sinusoids of the exposure time, which give attention over time the order and distance of its frames.

    Training adds a random offset to each window's clock. Only time differences then carry information, and a long
    window contains no phase that training did not.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.projection = nn.Linear(2 * _TIME_OCTAVES, width, bias=False)

    def forward(self, times: Float[Tensor, "b t c"]) -> Float[Tensor, "b t c 1 d"]:
        """Embed `times`, in seconds."""
        cycles = times / _LONGEST_PERIOD_S
        if self.training:
            cycles = cycles + torch.rand_like(cycles[:, :1, :1])
        return self.projection(encode_fourier(2 * torch.pi * cycles[..., None, None], _TIME_OCTAVES))


def encode_frame_intervals(times: Float[Tensor, "b t c"]) -> Float[Tensor, "b t c 6"]:
    """Return Fourier features of the log of the seconds since each camera's previous image; zero for its first."""
    log_intervals = times.diff(dim=1).clamp(min=1e-3).log()
    features = encode_fourier(log_intervals[..., None] / 2, _INTERVAL_OCTAVES)
    return F.pad(features, (0, 0, 0, 0, 1, 0))
