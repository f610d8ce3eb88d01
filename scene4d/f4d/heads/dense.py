"""The dense heads: depth, the auxiliary pointmap and image semantics."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8
from torch import Tensor, nn

from scene4d.f4d.config import SCENE_SCALE_M, ModelConfig
from scene4d.f4d.heads.depth_prior import blend_with_ground, compute_focal_scale, compute_ground_inverse_depth
from scene4d.f4d.heads.dpt import Dpt
from scene4d.f4d.layers import encode_fourier, initialise_near_zero
from scene4d.geometry.cameras import Camera
from scene4d.geometry.tensors import TensorFields
from scene4d.io.driving import EGO_CLASS, IMAGE_CLASSES, SKY_CLASS

_MAX_LOGIT = 12
_GROUND_OCTAVES = 4
_GROUND_PRIOR_LOGIT = -2.0


@dataclass
class DensePrediction(TensorFields):
    """Per-pixel outputs at half the input images' size."""

    depth: Float[Tensor, "*n h w"]  # z-depth in metres
    confidence: Float[Tensor, "*n h w"]  # of `depth`; at least 1
    points: Float[Tensor, "*n h w 3"]  # metres, in the frame of the reference camera's first exposure
    point_confidence: Float[Tensor, "*n h w"]
    semantics: UInt8[Tensor, "*n h w"] | None = None  # indices into IMAGE_CLASSES
    foreground_probability: Float[Tensor, "*n h w"] | None = None  # of being neither sky nor the ego vehicle
    semantic_logits: Float[Tensor, "*n classes h w"] | None = None  # in training only


class DenseHeads(nn.Module):
    def __init__(self, encoder_width: int, config: ModelConfig) -> None:
        super().__init__()
        self.depth_parametrisation = config.depth_parametrisation
        uses_ground = config.depth_parametrisation == "ground"
        self.depth = Dpt(encoder_width, config.dpt_width, 3 if uses_ground else 2, 3 if config.image_skip else 0)
        self.points = Dpt(encoder_width, config.dpt_width, 4)
        self.semantics = Dpt(encoder_width, config.dpt_width, len(IMAGE_CLASSES)) if config.semantics else None
        self.ground = initialise_near_zero(nn.Linear(2 * _GROUND_OCTAVES, encoder_width)) if uses_ground else None

    def forward(
        self,
        taps: list[Float[Tensor, "n rows columns 2*d"]],
        encoder_features: Float[Tensor, "n 2*rows 2*columns d"],
        images: UInt8[Tensor, "n 3 height width"],
        camera: Camera,
        vehicle_from_camera: Float[Tensor, "n 4 4"],
    ) -> DensePrediction:
        """Decode n images. `camera` is [n], at the size of `images`."""
        size = (camera.height // 2, camera.width // 2)
        depth, confidence = self._predict_depth(taps, encoder_features, images, camera, vehicle_from_camera)
        raw_points = self.points(taps, encoder_features, size).clamp(-_MAX_LOGIT, _MAX_LOGIT)
        log_points = raw_points[:, :3].movedim(1, -1)
        prediction = DensePrediction(
            depth=depth,
            confidence=confidence,
            points=SCENE_SCALE_M * torch.where(log_points < 0, -(-log_points).expm1(), log_points.expm1()),
            point_confidence=1 + raw_points[:, 3].exp(),
        )
        if self.semantics:
            logits = self.semantics(taps, encoder_features, size)
            probabilities = logits.detach().softmax(1)
            foreground_probability = 1 - probabilities[:, SKY_CLASS] - probabilities[:, EGO_CLASS]
            prediction.semantics = probabilities.argmax(1).to(torch.uint8)
            prediction.foreground_probability = foreground_probability.clamp(min=0)
            prediction.semantic_logits = logits if self.training else None
        return prediction

    def _predict_depth(
        self, taps: list[Tensor], encoder_features: Tensor, images: Tensor, camera: Camera, vehicle_from_camera: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return z-depth in metres and its confidence."""
        dense_camera = camera.resize(camera.width // 2, camera.height // 2)
        if self.ground:
            patch_camera = camera.resize(encoder_features.shape[2], encoder_features.shape[1])
            inverse_depth = compute_ground_inverse_depth(patch_camera, vehicle_from_camera)
            canonical_inverse_depth = inverse_depth * compute_focal_scale(camera)[:, None, None]
            ground_embedding = self.ground(encode_fourier(8 * canonical_inverse_depth[..., None], _GROUND_OCTAVES))
            encoder_features = encoder_features + ground_embedding
        guide = F.avg_pool2d(images.float(), 2) / 64 - 2 if self.depth.guide else None
        raw = self.depth(taps, encoder_features, (dense_camera.height, dense_camera.width), guide)
        raw = raw.clamp(-_MAX_LOGIT, _MAX_LOGIT)
        depth = SCENE_SCALE_M * (raw[:, 0] - 1).exp()  # 15 m before training
        if self.depth_parametrisation != "direct":
            depth = depth * compute_focal_scale(camera)[:, None, None]
        if self.ground:
            inverse_depth = compute_ground_inverse_depth(dense_camera, vehicle_from_camera)
            depth = blend_with_ground(depth, inverse_depth, raw[:, 2] + _GROUND_PRIOR_LOGIT)
        return depth, 1 + raw[:, 1].exp()
