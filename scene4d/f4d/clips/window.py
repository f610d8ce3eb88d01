"""The windows of a clip, and the model's geometry for one window in that window's own world frame."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Bool, Float, Float64, UInt8
from torch import Tensor

from scene4d.datamodules.driving.source import Clip
from scene4d.f4d.causal import CAUSAL_CHUNK_LENGTH
from scene4d.f4d.prediction import PoseSource
from scene4d.geometry.cameras import Camera
from scene4d.geometry.se3_torch import transform_points
from scene4d.io.driving import EGO_CLASS, SKY_CLASS
from scene4d.utils.errors import UserError


def plan_windows(timestamp_count: int, length: int, overlap: int) -> list[range]:
    """Return windows that cover a clip. The last moves back to keep its `length`, so it may overlap by more."""
    if not 0 < overlap < length:
        raise UserError(f"Windows need 0 < overlap < window, got overlap={overlap} and window={length}.")
    last_start = max(timestamp_count - length, 0)
    starts = [*range(0, last_start, length - overlap), last_start]
    return [range(start, min(start + length, timestamp_count)) for start in starts]


def subsample_by_interval(values: Iterable[float], interval: float) -> list[int]:
    """Return the indices of increasing `values` that lie at least `interval` apart, starting with the first."""
    indices = []
    last_value = -math.inf
    for index, value in enumerate(values):
        if value - last_value >= interval:
            indices.append(index)
            last_value = value
    return indices


@dataclass(frozen=True)
class WindowOptions:
    """The settings of `configs/predict.yaml` that determine the stored windows. The field names are its keys."""

    window: int = 48
    overlap: int = 5
    frames: Literal["all", "keyframes"] = "all"
    stride: int = 1
    poses: PoseSource = "predicted"
    rig: PoseSource = "reference"
    gaussian_interval: float = 0.25
    score: bool = True
    causal: bool = False

    def select_frames(self, clip: Clip) -> list[int]:
        """Return the frames of `clip` that are predicted."""
        is_selected = clip.is_keyframe | (self.frames == "all")
        if not is_selected.any():
            raise UserError(f"The clip {clip.name} has no keyframes. Set frames=all.")
        return np.flatnonzero(is_selected)[:: self.stride].tolist()

    def plan_windows(self, clip: Clip) -> list[range]:
        """Return each stored window as indices into `select_frames`. Causal ones share a single timestamp."""
        timestamp_count = len(self.select_frames(clip))
        if not self.causal:
            return plan_windows(timestamp_count, self.window, self.overlap)
        starts = range(0, max(timestamp_count - 1, 1), CAUSAL_CHUNK_LENGTH)
        return [range(start, min(start + CAUSAL_CHUNK_LENGTH + 1, timestamp_count)) for start in starts]

    def to_dict(self) -> dict[str, Any]:
        """Return the settings for provenance and protocol. Stored records without `causal` mean False."""
        return {key: value for key, value in asdict(self).items() if key != ("overlap" if self.causal else "causal")}


@dataclass
class WindowPoses:
    """The camera poses of one window."""

    start: int  # the index of its first timestamp in the clip
    times: Float64[Tensor, "t c"]  # exposure times, in seconds from the clip's first
    world_from_camera: Float64[Tensor, "t c 4 4"]

    @property
    def stop(self) -> int:
        """The index in the clip after its last timestamp."""
        return self.start + len(self.times)


def compute_foreground_mask(semantics: UInt8[Tensor, "*pixels"]) -> Bool[Tensor, "*pixels"]:
    """Return the pixels whose image class is neither the sky nor the recording vehicle."""
    return (semantics != SKY_CLASS) & (semantics != EGO_CLASS)


@dataclass
class DepthMaps:
    """The dense geometry of a few timestamps."""

    camera: Camera  # [c]
    depth: Float[Tensor, "t c h w"]  # z-depth in metres
    confidence: Float[Tensor, "t c h w"]
    semantics: UInt8[Tensor, "t c h w"]  # into IMAGE_CLASSES

    def compute_foreground_mask(self) -> Bool[Tensor, "t c h w"]:
        """Return the pixels that show neither the sky nor the recording vehicle."""
        return compute_foreground_mask(self.semantics)

    def unproject(
        self, world_from_camera: Float[Tensor, "t c 4 4"], stride: int = 1
    ) -> Float[Tensor, "t c rows columns 3"]:
        """Return the world points of every `stride`-th row and column."""
        columns = torch.arange(0, self.camera.width, stride)
        rows = torch.arange(0, self.camera.height, stride)
        pixels = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).float()
        rays = self.camera.unproject(pixels.flatten(0, 1)).unflatten(-2, pixels.shape[:2])
        camera_points = rays * self.depth[..., ::stride, ::stride, None]
        return transform_points(world_from_camera[:, :, None, None], camera_points)
