"""Fitting Gaussians to one view's colour and depth by a few steps of Adam."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.optim.adam import adam

from scene4d.geometry.cameras import Camera
from scene4d.kernels.dispatch import Backend, check_shape, should_use_triton
from scene4d.kernels.render.api import prepare_inputs, render_gaussians
from scene4d.kernels.render.constants import MIN_OPACITY
from scene4d.kernels.render.fit_settings import Fitting
from scene4d.kernels.render.reference import render_views


def fit_gaussians(
    means: Float[Tensor, "n 3"],
    quaternions: Float[Tensor, "n 4"],
    scales: Float[Tensor, "n 3"],
    opacities: Float[Tensor, " n"],
    colours: Float[Tensor, "n 3"],
    camera: Camera,
    image: Float[Tensor, "height width 3"],
    depth: Float[Tensor, "height width"],
    fitting: Fitting,
    *,
    backend: Backend = "auto",
) -> list[Tensor]:
    """Return (means, quaternions, scales, opacities, colours) after fitting. The inputs are not modified.

    The Gaussians are in the camera frame, `image` is in the range of `colours`, and `depth` is z-depth in metres.
    The loss sums |colour - image|^2 + depth_weight * (rendered depth - alpha * depth)^2 where `depth` is positive.
    """
    check_shape("colours", colours, len(means), 3)
    check_shape("image", image, camera.height, camera.width, 3)
    check_shape("depth", depth, camera.height, camera.width)
    detached = tuple(tensor.detach() for tensor in (means, quaternions, scales, opacities, colours))
    gaussians, camera, identity_pose = prepare_inputs(detached, camera, torch.eye(4, device=means.device)[None])
    image = image.to(identity_pose).contiguous()
    depth = depth.to(identity_pose).contiguous()
    if should_use_triton(backend, means) and not fitting.rates[0]:
        from scene4d.kernels.render.triton_fit import fit_with_fixed_means

        return fit_with_fixed_means(gaussians, camera, identity_pose, image, depth, fitting)

    def render(*parameters: Tensor) -> tuple:
        if backend == "auto" and image.is_cpu:
            from scene4d.kernels.render.numba_blend import NumbaBlendFunction

            return render_views(list(parameters), camera, identity_pose, NumbaBlendFunction.apply)
        means, quaternions, scales, opacities, colours = parameters
        return render_gaussians(means, quaternions, scales, opacities, colours, camera, identity_pose, backend=backend)

    return fit_with_autograd(render, gaussians, image, depth, fitting)


@torch.enable_grad()
def fit_with_autograd(
    render: Callable, gaussians: list[Tensor], image: Tensor, depth: Tensor, fitting: Fitting
) -> list[Tensor]:
    """`fit_gaussians` through any differentiable `render`: five tensors to one view's (colour, depth, alpha)."""
    means, quaternions, scales, opacities, colours = gaussians
    scaled_means = means / fitting.unit
    quaternions = quaternions.clone()
    log_scales = scales.log()
    opacity_logits = opacities.logit(MIN_OPACITY)
    colours = colours.clone()
    parameters = (scaled_means, quaternions, log_scales, opacity_logits, colours)
    trainable = [(each.requires_grad_(), rate) for each, rate in zip(parameters, fitting.rates, strict=True) if rate]
    states = [(torch.zeros_like(each), torch.zeros_like(each), each.new_zeros(()).float()) for each, _ in trainable]
    settings: dict[str, Any] = {"beta1": fitting.betas[0], "beta2": fitting.betas[1], "eps": fitting.eps}
    settings |= {"fused": True, "amsgrad": False, "weight_decay": 0.0, "maximize": False}

    def activate_parameters() -> list[Tensor]:
        current_means = scaled_means * fitting.unit if fitting.rates[0] else means
        return [current_means, quaternions, log_scales.exp(), opacity_logits.sigmoid(), colours]

    for _ in range(fitting.steps):
        colour, rendered_depth, alpha = (output[0] for output in render(*activate_parameters())[:3])
        colour_loss = (colour - image).square().sum(-1)
        pixel_loss = colour_loss + fitting.depth_weight * (rendered_depth - alpha * depth).square()
        gradients = torch.autograd.grad((pixel_loss * (depth > 0)).sum(), [each for each, _ in trainable])
        # The functional form, because `torch.optim.Adam` imports torch._dynamo, which takes over a second.
        for (parameter, rate), gradient, (mean, square, step) in zip(trainable, gradients, states, strict=True):
            adam([parameter.detach()], [gradient.contiguous()], [mean], [square], [], [step], lr=rate, **settings)
    return [tensor.detach() for tensor in activate_parameters()]
