"""The Triton sampling as PyTorch custom operators, so that `torch.compile` can trace it. All tensors are contiguous."""

from typing import Any

import torch
from torch import Tensor


def _allocate_output(features: Tensor, camera_indices: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    return weights.new_empty(*camera_indices.shape[:3], features.shape[-1])


def _allocate_gradients(
    grad_output: Tensor, features: Tensor, camera_indices: Tensor, positions: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return weights.new_zeros(features.shape), torch.empty_like(positions), torch.empty_like(weights)


@torch.library.custom_op("scene4d::lookup", mutates_args=())
def sample_features(features: Tensor, camera_indices: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    """`sample_cameras` on checked arguments."""
    from scene4d.kernels.sampling.triton_lookup import launch_sampling

    inputs = (features, camera_indices, positions, weights)
    output = _allocate_output(*inputs)
    launch_sampling(inputs, output)
    return output


@torch.library.custom_op("scene4d::lookup_backward", mutates_args=())
def _compute_gradients(
    grad_output: Tensor, features: Tensor, camera_indices: Tensor, positions: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    from scene4d.kernels.sampling.triton_lookup import launch_sampling

    inputs = (features, camera_indices, positions, weights)
    gradients = _allocate_gradients(grad_output, *inputs)
    launch_sampling(inputs, grad_output.contiguous(), gradients)
    return gradients


def _setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad_output: Tensor) -> tuple:
    inputs = ctx.saved_tensors
    grad_features, grad_positions, grad_weights = _compute_gradients(grad_output, *inputs)
    return grad_features.to(inputs[0].dtype), None, grad_positions, grad_weights


sample_features.register_fake(_allocate_output)
_compute_gradients.register_fake(_allocate_gradients)
sample_features.register_autograd(_backward, setup_context=_setup_context)
