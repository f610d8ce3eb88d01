"""The pose heads: camera poses factorised into a static rig and one ego trajectory."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float
from timm.layers import Mlp
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from scene4d.f4d.backbone.aggregator import EGO_TOKEN_INDEX, RIG_TOKEN_INDEX, SPECIAL_TOKEN_COUNT
from scene4d.f4d.backbone.conditioning import INTERVAL_FEATURE_COUNT, encode_frame_intervals
from scene4d.f4d.backbone.motion import MOTION_FEATURES_PER_LEVEL
from scene4d.f4d.config import ModelConfig
from scene4d.f4d.layers import disable_autocast, make_mlp
from scene4d.geometry.se3_torch import compose_poses, interpolate_poses, make_pose, quaternion_to_rotation
from scene4d.geometry.tensors import TensorFields

# The translation in metres, and the change of the quaternion, that a network output of 1 stands for.
_RIG_UNITS = (2.0, 1.0)
_EGO_UNITS_PER_S = (10.0, 0.1)
_SUMMARY_WIDTH = 256


@dataclass
class PoseEstimates(TensorFields):
    """One estimate per refinement pass, the final one last. "Start" is the reference camera at its first exposure."""

    reference_from_camera: Float[Tensor, "b passes c 4 4"]
    # The reference camera's trajectory, or with pose_layout=per_image that of each camera.
    start_from_moving: Float[Tensor, "b passes trajectories t 4 4"]

    def interpolate_reference_poses(
        self, times: Float[Tensor, "b t c"], query_times: Float[Tensor, "b n"]
    ) -> Float[Tensor, "b n 4 4"]:
        """Return `start_from_reference` at `query_times`, given the window's exposure `times`, all in seconds."""
        return interpolate_poses(self.start_from_moving[:, -1, 0], times[..., 0], query_times)

    def interpolate_camera_poses(
        self,
        times: Float[Tensor, "b t c"],
        query_times: Float[Tensor, "b n c"],
        reference_from_camera: Float[Tensor, "b c 4 4"],
    ) -> Float[Tensor, "b n c 4 4"]:
        """Return `start_from_camera` for each camera at its own `query_times`."""
        if self.start_from_moving.shape[2] > 1:
            return interpolate_poses(self.start_from_moving[:, -1], times.mT, query_times.mT).transpose(1, 2)
        start_from_reference = self.interpolate_reference_poses(times, query_times.flatten(1))
        return compose_poses(start_from_reference.unflatten(1, query_times.shape[1:]), reference_from_camera[:, None])


class PoseRegressor(nn.Module):
    """VGGT's camera head: a trunk over one token per pose, iterated with adaptive LayerNorm on the last estimate."""

    def __init__(self, token_width: int, config: ModelConfig) -> None:
        super().__init__()
        width = config.pose_width
        self.pass_count = config.pose_passes
        self.token_norm = nn.LayerNorm(token_width)
        self.narrow = nn.Linear(token_width, width) if width != token_width else nn.Identity()
        self.read_summary = nn.Sequential(nn.LayerNorm(_SUMMARY_WIDTH), nn.Linear(_SUMMARY_WIDTH, width))
        self.first_estimate = nn.Parameter(torch.zeros(7))
        self.embed_estimate = nn.Linear(7, width)
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 3 * width))
        head_count = min(16, width // 16)
        blocks = [Block(width, head_count, qkv_bias=True, init_values=0.01) for _ in range(config.pose_blocks)]
        self.trunk = nn.Sequential(*blocks)
        self.trunk_norm = nn.LayerNorm(width)
        self.pose_branch = Mlp(width, width // 2, 7)
        nn.init.normal_(self.pose_branch.fc2.weight, std=0.01)
        nn.init.zeros_(self.pose_branch.fc2.bias)

    def forward(self, tokens: Float[Tensor, "b n d"], summary: Float[Tensor, "b n k"]) -> Float[Tensor, "b passes n 7"]:
        """Return each pass's raw translation and wxyz quaternion offset."""
        tokens = self.narrow(self.token_norm(tokens)) + self.read_summary(summary)
        normalised = F.layer_norm(tokens, tokens.shape[-1:], eps=1e-6)
        estimates: list[Tensor] = []
        for _ in range(self.pass_count):
            previous = estimates[-1].detach() if estimates else self.first_estimate
            shift, scale, gate = self.modulation(self.embed_estimate(previous)).chunk(3, -1)
            modulated = tokens + gate * (normalised * (1 + scale) + shift)
            increment = self.pose_branch(self.trunk_norm(self.trunk(modulated)))
            estimates.append(previous + increment if estimates else increment)
        return torch.stack(estimates, 1)


class PoseHeads(nn.Module):
    """The rig head and the ego head. The latter predicts velocity, whose range is independent of the window length.

    Besides its token, each head reads a summary of the patches through weights of its own. The shared weights are
    dominated by the dense losses, and are slow to carry pose information into the tokens.
    """

    def __init__(self, token_width: int, config: ModelConfig) -> None:
        super().__init__()
        self.is_per_image = config.pose_layout == "per_image"
        self.rig = PoseRegressor(token_width, config)
        self.ego = PoseRegressor(token_width, config)
        self.summarise = nn.Sequential(
            nn.LayerNorm(token_width), make_mlp(token_width, 2 * _SUMMARY_WIDTH, 3 * _SUMMARY_WIDTH)
        )
        self.motion = nn.Linear(config.matching_levels * MOTION_FEATURES_PER_LEVEL, _SUMMARY_WIDTH)
        self.gap = nn.Linear(INTERVAL_FEATURE_COUNT, _SUMMARY_WIDTH)  # embeds the frame interval

    def forward(
        self,
        context: Float[Tensor, "b t c tokens d"],
        motion_features: Float[Tensor, "b t c patches m"],
        times: Float[Tensor, "b t c"],
    ) -> PoseEstimates:
        """Predict from the aggregator's last tap, `context`. `times` are exposure times in seconds."""
        trajectory_count = context.shape[2] if self.is_per_image else 1
        rig_features, scene_features, motion_gain = self.summarise(context[..., SPECIAL_TOKEN_COUNT:, :]).chunk(3, -1)
        # Ego motion is image motion times a gain that depends on the patch's depth and direction.
        ego_summary = (scene_features + 8 * motion_gain * self.motion(motion_features)).mean(3, dtype=torch.float32)
        with disable_autocast(context):
            ego_summary = ego_summary + self.gap(encode_frame_intervals(times))
            if not self.is_per_image:
                ego_summary = ego_summary.mean(2, keepdim=True)
            rig_summary = rig_features.mean((1, 3), dtype=torch.float32)
            raw_rig = self.rig(context[:, 0, :, RIG_TOKEN_INDEX].float(), rig_summary)
            ego_tokens = context[:, :, :trajectory_count, EGO_TOKEN_INDEX].float()
            raw_velocity = self.ego(ego_tokens.transpose(1, 2).flatten(0, 1), ego_summary.transpose(1, 2).flatten(0, 1))
            raw_velocity = raw_velocity.unflatten(0, (-1, trajectory_count)).transpose(1, 2)

            is_not_reference = torch.arange(context.shape[2], device=context.device)[:, None] > 0
            reference_from_camera = _decode_pose(raw_rig * is_not_reference, *_RIG_UNITS)
            intervals = times.diff(dim=1, prepend=times[:, :1])[..., :trajectory_count].mT
            previous_from_current = _decode_pose(raw_velocity * intervals[:, None, ..., None], *_EGO_UNITS_PER_S)
            start_from_moving = _accumulate_poses(previous_from_current)
            if self.is_per_image:
                start_from_moving = compose_poses(reference_from_camera[:, :, :, None], start_from_moving)
            return PoseEstimates(reference_from_camera, start_from_moving)


def _decode_pose(
    raw: Float[Tensor, "*batch 7"], translation_unit: float, quaternion_unit: float
) -> Float[Tensor, "*batch 4 4"]:
    """Map network outputs to a pose; zero gives the identity."""
    quaternion = torch.cat([1 + raw[..., 3:4] * quaternion_unit, raw[..., 4:] * quaternion_unit], -1)
    return make_pose(quaternion_to_rotation(quaternion), raw[..., :3] * translation_unit)


def _accumulate_poses(poses: Float[Tensor, "*batch t 4 4"]) -> Float[Tensor, "*batch t 4 4"]:
    """Return the cumulative products over t, by a Hillis-Steele scan."""
    span = 1
    while span < poses.shape[-3]:
        products = compose_poses(poses[..., :-span, :, :], poses[..., span:, :, :])
        poses = torch.cat([poses[..., :span, :, :], products], -3)
        span *= 2
    return poses
