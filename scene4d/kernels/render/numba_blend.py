"""`reference_blend` in numba, for fitting and for RGB without gradients on a CPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from scene4d.kernels.render.constants import MAX_ALPHA, MIN_ALPHA, MIN_TRANSMITTANCE
from scene4d.utils.jit import jit

_CHANNEL_COUNT = 4  # RGB and depth. A constant lets the compiler unroll the loops over it.


class NumbaBlendFunction(torch.autograd.Function):
    """`reference_blend.BlendFunction` for `_CHANNEL_COUNT` channels of CPU tensors."""

    @staticmethod
    def forward(ctx: Any, splats: Tensor, values: Tensor, width: int, height: int) -> Tensor:
        ctx.inputs = (splats.detach().contiguous().numpy(), values.detach().contiguous().numpy(), width, height)
        ctx.image = np.zeros((height * width, _CHANNEL_COUNT + 1), ctx.inputs[1].dtype)
        unused = ctx.image[:0]
        _blend_splats(*ctx.inputs, False, ctx.image, unused, unused)
        return torch.from_numpy(ctx.image.T.copy())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_image: Tensor) -> tuple:
        splats, values, *_ = ctx.inputs
        gradients = np.zeros((len(splats) + len(values), splats.shape[1]), splats.dtype)
        _blend_splats(*ctx.inputs, True, ctx.image, grad_image.T.contiguous().numpy(), gradients)
        grad_splats, grad_values = torch.from_numpy(gradients).split([len(splats), len(values)])
        return grad_splats, grad_values, None, None


@jit(nogil=True, fastmath={"contract", "reassoc", "arcp", "nsz"}, error_model="numpy")
def _blend_splats(
    splats: np.ndarray,
    values: np.ndarray,
    width: int,
    height: int,
    is_backward: bool,
    image: np.ndarray,
    grad_image: np.ndarray,
    gradients: np.ndarray,
) -> None:
    """Visit each (splat, pixel) pair front to back.

    The forward pass adds to `image` [pixels, 5]. The backward pass reads it and `grad_image`, and writes `gradients`
    [10, n]: those of the rows of `splats`, then of `values`.
    """
    transmittances = np.ones(height * width)
    # Per pixel, the dot product of its gradient with the contribution of the splats not yet visited.
    remainders = np.zeros(height * width)
    for index in range(len(grad_image)):
        for channel in range(_CHANNEL_COUNT + 1):
            remainders[index] += np.float64(grad_image[index, channel]) * image[index, channel]
    for splat in range(splats.shape[1]):
        mean_x = splats[0, splat]
        mean_y = splats[1, splat]
        inverse_std_y = splats[2, splat]
        inverse_std_x = splats[3, splat]
        slope = splats[4, splat]
        opacity = splats[5, splat]
        value = (values[0, splat], values[1, splat], values[2, splat], values[3, splat])
        cutoff = 2 * np.log(opacity / MIN_ALPHA)  # a squared Mahalanobis distance
        first_row, stop_row = _clip_range(mean_y, np.sqrt(cutoff) / inverse_std_y, height)
        for row in range(first_row, stop_row):
            dy = row - mean_y
            uy_squared = (dy * inverse_std_y) ** 2
            centre = mean_x + slope * dy
            first_column, stop_column = _clip_range(centre, np.sqrt(cutoff - uy_squared) / inverse_std_x, width)
            moment_0 = moment_1 = moment_2 = 0.0  # of d loss / d log alpha, in ux
            for column in range(first_column, stop_column):
                pixel = np.uint64(row * width + column)
                transmittance = transmittances[pixel]
                if transmittance <= MIN_TRANSMITTANCE:
                    continue
                ux = (column - centre) * inverse_std_x
                alpha = min(opacity * np.exp(np.float32(-0.5 * (ux * ux + uy_squared))), MAX_ALPHA)
                transmittances[pixel] = transmittance * (1 - alpha)
                if transmittances[pixel] <= MIN_TRANSMITTANCE:
                    continue
                weight = alpha * transmittance
                if not is_backward:
                    for channel in range(_CHANNEL_COUNT):
                        image[pixel, channel] += weight * value[channel]
                    image[pixel, _CHANNEL_COUNT] += weight
                    continue
                contribution = weight * grad_image[pixel, _CHANNEL_COUNT]
                for channel in range(_CHANNEL_COUNT):
                    contribution += weight * grad_image[pixel, channel] * value[channel]
                    gradients[6 + channel, splat] += weight * grad_image[pixel, channel]
                remainders[pixel] -= contribution
                if alpha < MAX_ALPHA:
                    # The pair's own contribution, minus its occlusion of the pairs behind it.
                    grad_log_alpha = contribution - remainders[pixel] * alpha / (1 - alpha)
                    moment_0 += grad_log_alpha
                    moment_1 += grad_log_alpha * ux
                    moment_2 += grad_log_alpha * ux * ux
            if is_backward:  # the chain rule for log alpha = log opacity - (ux^2 + uy^2) / 2
                grad_x = moment_1 * inverse_std_x
                moment_uy = moment_0 * inverse_std_y * dy
                gradients[0, splat] += grad_x
                gradients[1, splat] += moment_uy * inverse_std_y - grad_x * slope
                gradients[2, splat] -= moment_uy * dy
                gradients[3, splat] -= moment_2 / inverse_std_x
                gradients[4, splat] += grad_x * dy
                gradients[5, splat] += moment_0 / opacity


@jit(inline="always")
def _clip_range(centre: float, radius: float, size: int) -> tuple[int, int]:
    """Return the range of the integers in [0, size) within `radius` of `centre`. It is empty if either is NaN."""
    if not centre - radius <= centre + radius:
        return 0, 0
    return int(min(max(np.ceil(centre - radius), 0), size)), int(min(max(np.floor(centre + radius) + 1, 0), size))
