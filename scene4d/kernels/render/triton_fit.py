# mypy: allow-untyped-defs
"""`fit_gaussians` with fixed means, without autograd: the loss gradient and the Adam update are one kernel each."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from scene4d.geometry.cameras import Camera
from scene4d.kernels.dispatch import ceil_divide
from scene4d.kernels.render import triton_render
from scene4d.kernels.render.constants import MIN_OPACITY
from scene4d.kernels.render.fit_settings import Fitting

BLOCK_SIZE = tl.constexpr(256)


def fit_with_fixed_means(
    gaussians: list[Tensor], camera: Camera, camera_from_world: Tensor, image: Tensor, depth: Tensor, fitting: Fitting
) -> list[Tensor]:
    """Return the five fitted tensors, from arguments that `prepare_inputs` has prepared."""
    means, quaternions, scales, opacities, colours = gaussians
    parameters = [quaternions.clone(), scales.clone(), opacities.clamp(MIN_OPACITY, 1 - MIN_OPACITY), colours.clone()]
    states = [tensor.new_empty(3, *tensor.shape) for tensor in parameters]  # gradient, first and second moment
    torch._foreach_zero_(states)
    gaussians = [means, *parameters]
    gaussian_count = means.shape[0]
    if not gaussian_count:
        return gaussians
    pixel_count = depth.numel()
    grad_images = [torch.empty_like(target) for target in (image, depth, depth)]
    beta1, beta2 = map(float, fitting.betas)
    learning_rates = [float(rate) for rate in fitting.rates[1:]]
    with torch.cuda.device_of(means):
        for step in range(1, fitting.steps + 1):
            splats = triton_render.project_and_bin(gaussians[:4], camera, camera_from_world)
            images = triton_render.blend_splats(splats, gaussians[4])
            _loss_gradient_kernel[(ceil_divide(pixel_count, BLOCK_SIZE.value),)](
                *images, image, depth, *grad_images, float(fitting.depth_weight), pixel_count
            )
            triton_render.accumulate_gradients(splats, gaussians, images, grad_images, [None, *states])
            _adam_kernel[(ceil_divide(4 * gaussian_count, BLOCK_SIZE.value),)](
                *parameters, *states, *learning_rates,
                beta1, beta2, 1 - beta1**step, 1 - beta2**step, float(fitting.eps), gaussian_count,
            )  # fmt: skip
    return gaussians


@triton.jit(do_not_specialize=["pixel_count"])
def _loss_gradient_kernel(
    colours, depths, alphas, target_image, target_depths, grad_colours, grad_depths, grad_alphas,
    depth_weight, pixel_count,
):  # fmt: skip
    pixel = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = pixel < pixel_count
    target_depth = tl.load(target_depths + pixel, mask, 0.0)
    is_valid = target_depth > 0
    depth_residual = tl.load(depths + pixel, is_valid, 0.0) - tl.load(alphas + pixel, is_valid, 0.0) * target_depth
    grad_depth = 2 * depth_weight * depth_residual
    tl.store(grad_depths + pixel, grad_depth, mask)
    tl.store(grad_alphas + pixel, -grad_depth * target_depth, mask)
    for channel in tl.static_range(3):
        offset = 3 * pixel + channel
        colour_residual = tl.load(colours + offset, is_valid, 0.0) - tl.load(target_image + offset, is_valid, 0.0)
        tl.store(grad_colours + offset, 2 * colour_residual, mask)


@triton.jit
def _apply_adam_step(values, state, size, learning_rate, settings, SPACE: tl.constexpr):
    """Update activated `values` by an Adam step in `SPACE` (linear, log or logit), and zero their gradient."""
    beta1, beta2, bias_correction1, bias_correction2, eps = settings
    index = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = index < size
    value = tl.load(values + index, mask, 1.0)
    gradient = tl.load(state + index, mask, 0.0)
    if SPACE != "linear":
        gradient *= value if SPACE == "log" else value * (1 - value)  # the derivative of exp or sigmoid
    first_moment = beta1 * tl.load(state + size + index, mask, 0.0) + (1 - beta1) * gradient
    second_moment = beta2 * tl.load(state + 2 * size + index, mask, 0.0) + (1 - beta2) * gradient * gradient
    update = -learning_rate * first_moment / bias_correction1 / (tl.sqrt(second_moment / bias_correction2) + eps)
    if SPACE == "linear":
        value += update
    elif SPACE == "log":
        value *= tl.exp(update)
    else:
        value /= value + (1 - value) * tl.exp(-update)  # sigmoid(logit(value) + update)
    tl.store(values + index, value, mask)
    tl.store(state + index, 0.0, mask)
    tl.store(state + size + index, first_moment, mask)
    tl.store(state + 2 * size + index, second_moment, mask)


@triton.jit(do_not_specialize=["gaussian_count"])
def _adam_kernel(
    quaternions, scales, opacities, colours, quaternion_state, scale_state, opacity_state, colour_state,
    quaternion_rate, scale_rate, opacity_rate, colour_rate,
    beta1, beta2, bias_correction1, bias_correction2, eps, gaussian_count,
):  # fmt: skip
    settings = (beta1, beta2, bias_correction1, bias_correction2, eps)
    count = gaussian_count.to(tl.int64)
    _apply_adam_step(quaternions, quaternion_state, 4 * count, quaternion_rate, settings, "linear")
    _apply_adam_step(scales, scale_state, 3 * count, scale_rate, settings, "log")
    _apply_adam_step(opacities, opacity_state, count, opacity_rate, settings, "logit")
    _apply_adam_step(colours, colour_state, 3 * count, colour_rate, settings, "linear")
