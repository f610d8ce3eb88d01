"""Initialising Foundation4D from a VGGT checkpoint."""

import re
from pathlib import Path

import torch
from timm.models.vision_transformer import checkpoint_filter_fn
from torch import Tensor

from scene4d.f4d.checkpoints import read_tensors
from scene4d.f4d.finetuning import LoadReport, load_matching_weights
from scene4d.f4d.model import Foundation4D
from scene4d.utils.errors import UserError

_ENCODER_PREFIX = "aggregator.patch_embed."
_DEPTH_BIAS = "dense.depth.output.bias"
_DPT_RENAMES = (
    (r"scratch\.layer(\d)_rn", lambda match: f"levels.{int(match[1]) - 1}"),
    (r"scratch\.refinenet(\d)", lambda match: f"fusions.{int(match[1]) - 1}"),
    (r"resConfUnit1", "side"),
    (r"resConfUnit2", "main"),
    (r"scratch\.output_conv1", "narrow"),
    (r"scratch\.output_conv2\.0", "hidden"),
    (r"scratch\.output_conv2\.2", "output"),
)
# Additive branches that VGGT lacks. At zero they leave its features unchanged.
_ZERO_INITIALISED = re.compile(r"aggregator\.conditioning|dense\.(depth|points)\.skip|poses\.\w+\.read_summary\.1")


def initialise_from_vggt(model: Foundation4D, path: Path) -> LoadReport:
    """Load VGGT's encoder, aggregator, dense heads and camera trunk from the file `path`.

    Evenly spaced frame and global blocks become the image and cross blocks, and the camera head's trunk initialises
    both pose heads. The pose heads' input and output layers are not loaded, since they predict metric increments.
    """
    stored = read_tensors(path)
    vggt_weights: dict[str, Tensor] = stored.get("model", stored)
    if "aggregator.camera_token" not in vggt_weights:
        raise UserError(f"vggt_file={path} is not a VGGT checkpoint: it has no aggregator.camera_token.")
    block_count = len({name.split(".")[2] for name in vggt_weights if name.startswith("aggregator.frame_blocks.")})
    block_indices = torch.linspace(0, block_count - 1, model.architecture.layers).round().long().tolist()
    weights = {
        new_name: tensor for name, tensor in vggt_weights.items() for new_name in _convert_name(name, block_indices)
    }
    weights |= _convert_encoder(vggt_weights, model, path)
    camera_token = vggt_weights["aggregator.camera_token"][0]
    register_tokens = vggt_weights["aggregator.register_token"][0]
    weights["aggregator.special"] = torch.cat([camera_token, camera_token, register_tokens], 1)  # rig, ego, registers
    if _DEPTH_BIAS in weights:
        # VGGT's depth is exp(x) in the unit of its points, and `DenseHeads` computes exp(x - 1) in that unit.
        weights[_DEPTH_BIAS] = weights[_DEPTH_BIAS].float().clone()
        weights[_DEPTH_BIAS][0] += 1

    report = load_matching_weights(model, weights)
    for name, parameter in model.named_parameters():
        if _ZERO_INITIALISED.match(name):
            parameter.data.zero_()
    return report


def _convert_encoder(vggt_weights: dict[str, Tensor], model: Foundation4D, path: Path) -> dict[str, Tensor]:
    dino_weights = {
        name.removeprefix(_ENCODER_PREFIX): tensor
        for name, tensor in vggt_weights.items()
        if name.startswith(_ENCODER_PREFIX)
    }
    width = dino_weights["cls_token"].shape[-1]
    if width != model.encoder.width:
        raise UserError(
            f"The encoder in vggt_file={path} has width {width}, and the model's has {model.encoder.width}. "
            "VGGT-1B needs model=paper."
        )
    timm_weights = checkpoint_filter_fn(dino_weights, model.encoder.vit)
    return {f"encoder.vit.{name}": tensor for name, tensor in timm_weights.items()}


def _convert_name(name: str, block_indices: list[int]) -> list[str]:
    """Return the model's names for a VGGT tensor. `block_indices` gives the VGGT block of each aggregator layer."""
    if name.startswith((_ENCODER_PREFIX, "aggregator.camera_token", "aggregator.register_token")):
        return []
    if match := re.fullmatch(r"aggregator\.(frame|global)_blocks\.(\d+)\.(.*)", name):
        block_kind = "image" if match[1] == "frame" else "cross"
        layers = [layer for layer, block_index in enumerate(block_indices) if block_index == int(match[2])]
        return [f"aggregator.{block_kind}_blocks.{layer}.{match[3]}" for layer in layers] or [name]
    if match := re.fullmatch(r"camera_head\.((token_norm|trunk|poseLN_modulation|pose_branch\.fc1).*)", name):
        return [f"poses.{head}.{match[1].replace('poseLN_', '')}" for head in ("rig", "ego")]
    if match := re.fullmatch(r"(depth|point)_head\.(.*)", name):
        suffix = match[2]
        for pattern, replacement in _DPT_RENAMES:
            suffix = re.sub(pattern, replacement, suffix)  # type: ignore[call-overload]
        return [f"dense.{'depth' if match[1] == 'depth' else 'points'}.{suffix}"]
    return [name]
