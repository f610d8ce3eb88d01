"""What the calibration says about depth: the focal length's scale, and the distance to the ground plane."""

import torch
from jaxtyping import Float
from torch import Tensor

from scene4d.geometry.cameras import Camera
from scene4d.geometry.se3_torch import rotate_vectors

_CANONICAL_FOCAL_LENGTH = 360.0  # pixels of the input image
_MAX_GROUND_DEPTH_M = 120.0
_MIN_CAMERA_HEIGHT_M = 0.05


def compute_focal_scale(camera: Camera) -> Float[Tensor, "*n"]:
    """Return the factor from canonical depth to depth, for cameras at the input images' size.

    An object of height H that spans h pixels lies at depth f H / h. A network that predicts depth / f from apparent
    sizes is therefore valid for any focal length f (Metric3D, Yin et al., 2023).
    """
    return (camera.intrinsics[..., 0] * camera.intrinsics[..., 1]).sqrt() / _CANONICAL_FOCAL_LENGTH


def compute_ground_inverse_depth(camera: Camera, vehicle_from_camera: Float[Tensor, "n 4 4"]) -> Float[Tensor, "n h w"]:
    """Return 1 / z-depth, in 1/m, of the vehicle frame's plane z = 0 at each pixel; negative above the horizon."""
    rays = rotate_vectors(vehicle_from_camera[:, None, None, :3, :3], camera.compute_rays())
    camera_height = vehicle_from_camera[:, None, None, 2, 3].clamp(min=_MIN_CAMERA_HEIGHT_M)
    return -rays[..., 2] / camera_height


def blend_with_ground(
    depth: Float[Tensor, "n h w"], ground_inverse_depth: Float[Tensor, "n h w"], ground_logits: Float[Tensor, "n h w"]
) -> Float[Tensor, "n h w"]:
    """Interpolate in log space between `depth` and the ground plane's depth (after GEDepth, Yang et al., 2023)."""
    ground_log_depth = -ground_inverse_depth.clamp(min=1 / _MAX_GROUND_DEPTH_M).log()
    return torch.lerp(depth.log(), ground_log_depth, ground_logits.sigmoid()).exp()
