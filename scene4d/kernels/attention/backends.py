"""The Triton and Gluon softmax attention: which one runs a call, and the custom operators that differentiate it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scene4d.kernels.attention.grouping import QUERY_BLOCK_SIZE, get_image_stride

_MIN_GLUON_GROUP_SIZE = 1024  # tokens; for fewer, the additional launches cost more than Gluon saves


def supports_inference(tensor: Tensor) -> bool:
    """Return whether the forward kernels run on the device of `tensor`: Hopper, or Triton's interpreter on a CPU."""
    if not tensor.is_cuda:
        return True
    is_nvidia = torch.version.hip is None  # AMD's gfx9 also reports major version 9
    return is_nvidia and torch.cuda.get_device_capability(tensor.device)[0] == 9


def supports_training(q: Tensor) -> bool:
    """Return whether the Gluon backward pass may run. It accumulates dQ with atomics, so it is not deterministic."""
    return _should_use_gluon(q) and not torch.are_deterministic_algorithms_enabled()


def _should_use_gluon(q: Tensor) -> bool:
    if not (q.is_cuda and supports_inference(q)):
        return False
    return q.element_size() <= 2 and q.shape[3] == 64 and q.shape[1] >= _MIN_GLUON_GROUP_SIZE


def run_attention(q: Tensor, k: Tensor, v: Tensor, qkv_shape: Sequence[int], grouping: str) -> tuple[Tensor, Tensor]:
    """Attend within the groups of `q`, `k` and `v`, each [group, token, heads, dim].

    Returns:
        output: [batch, time, camera, token, heads * dim], with the first four sizes from `qkv_shape`.
        logsumexp: [group, heads, padded token] base-2 log-sum-exp of each query's scores.
    """
    from scene4d.kernels.attention import triton_flash

    results = _allocate_results(q, k, v, qkv_shape, grouping)
    use_gluon = _should_use_gluon(q)
    image_stride = get_image_stride(qkv_shape, grouping)
    with torch.cuda.device_of(q):
        if use_gluon:
            from scene4d.kernels.attention.hopper.forward import launch_forward

            launch_forward(q, k, v, *results, qkv_shape[3], image_stride)
        triton_flash.launch_forward(q, k, v, *results, qkv_shape[3], image_stride, only_overflowed=use_gluon)
    return results


def _allocate_results(
    q: Tensor, k: Tensor, v: Tensor, qkv_shape: Sequence[int], grouping: str
) -> tuple[Tensor, Tensor]:
    group_count, group_size, head_count, head_dim = q.shape
    padded_size = (group_size + QUERY_BLOCK_SIZE - 1) // QUERY_BLOCK_SIZE * QUERY_BLOCK_SIZE
    output = v.new_empty(*qkv_shape[:4], head_count * head_dim)
    logsumexp = v.new_empty(group_count, head_count, padded_size, dtype=torch.float32)
    return output, logsumexp


run_differentiable_attention = torch.library.custom_op("scene4d::attend", run_attention, mutates_args=())
run_differentiable_attention.register_fake(_allocate_results)


@torch.library.custom_op("scene4d::attend_backward", mutates_args=())
def _compute_gradients(
    grad_output: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, logsumexp: Tensor, grouping: str
) -> tuple[Tensor, Tensor, Tensor]:
    from scene4d.kernels.attention.hopper.backward import compute_gradients

    image_stride = get_image_stride(output.shape, grouping)
    with torch.cuda.device_of(q):
        return compute_gradients(grad_output, q, k, v, output, logsumexp, output.shape[3], image_stride)


@_compute_gradients.register_fake
def _(grad_output: Tensor, q: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(q.new_empty(q.shape) for _ in range(3))


def _setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    q, k, v, _, ctx.grouping = inputs
    ctx.save_for_backward(q, k, v, *output)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple:
    return *_compute_gradients(grad_output, *ctx.saved_tensors, ctx.grouping), None, None


run_differentiable_attention.register_autograd(_backward, setup_context=_setup_context)
