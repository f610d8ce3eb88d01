"""The losses on the Gaussians, rendered at held-out timestamps with reference poses and tracks."""

import torch
from torch import Tensor

from scene4d.f4d.heads.gaussians import downsample_colours
from scene4d.f4d.losses.common import LossTerms, compute_masked_mean
from scene4d.f4d.losses.depth import compute_surface_normals
from scene4d.f4d.losses.weights import LossWeights
from scene4d.f4d.prediction import Prediction
from scene4d.f4d.rendering import render_held_out
from scene4d.geometry.cubemaps import sample_cubemap
from scene4d.geometry.se3_torch import rotate_vectors
from scene4d.io.driving import EGO_CLASS, IGNORE_LABEL, SKY_CLASS, DrivingSample
from scene4d.metrics.rendering import compute_lpips

_MIN_DEPTH_M = 0.5  # bounds the inverse depth


def compute_rendering_losses(prediction: Prediction, batch: DrivingSample, weights: LossWeights) -> LossTerms:
    """Return the weighted terms. `prediction` was made with `poses="reference"`."""
    held_out = batch.held_out
    gaussians = prediction.gaussians
    response = prediction.colour_response
    assert held_out is not None and held_out.world_from_camera is not None
    assert gaussians is not None and gaussians.normals is not None
    assert response is not None and prediction.sky is not None
    colour, depth, alpha = _render_batch(prediction, batch)
    true_colour = downsample_colours(held_out.images)
    true_depth = torch.zeros_like(depth) if held_out.depth is None else held_out.depth
    labels = torch.full_like(depth, IGNORE_LABEL) if held_out.semantics is None else held_out.semantics
    is_sky = labels == SKY_CLASS
    is_scene = labels != EGO_CLASS
    if held_out.is_padding is not None:
        is_scene &= ~held_out.is_padding
    has_depth = true_depth > 0
    is_foreground = (has_depth | (labels != IGNORE_LABEL)) & is_scene & ~is_sky

    rays = batch.dense_camera.compute_rays()[:, None]
    inverse_depth = alpha / depth.clamp(min=_MIN_DEPTH_M * alpha + 1e-3)  # the rendered depth is weighted by alpha
    inverse_distance_error = (inverse_depth - 1 / true_depth.clamp(min=_MIN_DEPTH_M)) / rays.norm(dim=-1)
    directions = rotate_vectors(held_out.world_from_camera[..., None, None, :3, :3], rays)
    sky_colour = torch.stack([sample_cubemap(*pair) for pair in zip(prediction.sky, directions, strict=True)])
    opacity_error = (alpha - is_foreground.float()).square()
    terms = {
        "rgb": weights.rgb * compute_masked_mean((colour - true_colour).abs(), is_scene[..., None]),
        "inverse_distance": weights.inverse_distance * compute_masked_mean(inverse_distance_error.abs(), has_depth),
        "opacity": weights.opacity * compute_masked_mean(opacity_error, is_foreground | is_sky),
        "sky": weights.sky * compute_masked_mean((sky_colour - true_colour).abs(), is_sky[..., None]),
        "source_rgb": weights.source_rgb * (gaussians.colours - downsample_colours(batch.images)).abs().mean(),
        "colour_response": weights.colour_response * (response - torch.eye(3, 4, device=response.device)).abs().mean(),
    }
    if batch.depth is not None:
        true_normals, has_normal = compute_surface_normals(rays * batch.depth[..., None], batch.depth > 0)
        cosine = (gaussians.normals[..., :-1, :-1, :] * true_normals).sum(-1)
        terms["normals"] = weights.normals * compute_masked_mean(1 - cosine, has_normal)
    if weights.lpips:
        masked_colour = colour.where(is_scene[..., None], true_colour)
        terms["lpips"] = weights.lpips * compute_lpips(_to_nchw(masked_colour), _to_nchw(true_colour)).mean()
    return terms


def _render_batch(prediction: Prediction, batch: DrivingSample) -> list[Tensor]:
    """Return the colour, depth and alpha of every held-out image, each with leading dimensions [b, v, c]."""
    prediction = prediction.replace(detections=None, occupancy=None, denoising=None, pose_estimates=None)
    window_count = len(batch.images)
    renderings = [
        rendering
        for index in range(window_count)
        for rendering in render_held_out(prediction[index], batch[index], "reference")
    ]
    return [
        torch.stack([getattr(rendering, name) for rendering in renderings]).unflatten(0, (window_count, -1))
        for name in ("colour", "depth", "alpha")
    ]


def _to_nchw(images: Tensor) -> Tensor:
    return images.flatten(0, -4).movedim(-1, 1)
