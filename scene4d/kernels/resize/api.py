"""The public bilinear resize. PyTorch's backward pass scatters with atomics, slowly on large maps; this one gathers."""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from scene4d.kernels.dispatch import Backend, should_use_triton


def resize_features(
    features: Float[Tensor, "n d rows columns"], size: tuple[int, int], *, backend: Backend = "auto"
) -> Float[Tensor, "n d height width"]:
    """Resize bilinearly to `size` = (height, width) with `align_corners=True`. The dtype is kept under autocast."""
    if should_use_triton(backend, features) and min(*size, *features.shape[2:]) > 1:
        return _resize_channels_last(features.movedim(1, -1), *size, False).movedim(-1, 1)
    with torch.autocast(features.device.type, enabled=False):
        return F.interpolate(features, size, mode="bilinear", align_corners=True)


@torch.library.custom_op("scene4d::resize", mutates_args=())
def _resize_channels_last(source: Tensor, height: int, width: int, adjoint: bool) -> Tensor:
    from scene4d.kernels.resize.triton_bilinear import resize_bilinear

    return resize_bilinear(source.contiguous(), height, width, adjoint)


@_resize_channels_last.register_fake
def _(source: Tensor, height: int, width: int, adjoint: bool) -> Tensor:
    return source.new_empty(source.shape[0], height, width, source.shape[3])


def _setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
    source, _, _, adjoint = inputs
    ctx.backward_arguments = (*source.shape[1:3], not adjoint)


def _backward(ctx: Any, grad_output: Tensor) -> tuple:
    return _resize_channels_last(grad_output, *ctx.backward_arguments), None, None, None


_resize_channels_last.register_autograd(_backward, setup_context=_setup_context)
