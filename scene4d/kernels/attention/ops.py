"""The Triton attention as PyTorch custom operators, so that autograd, checkpointing and `torch.compile` can trace it.

Triton is imported only when an operator runs.
"""

from typing import Any

import torch
from torch import Tensor

from scene4d.kernels.attention import backends
from scene4d.kernels.attention.grouping import get_group_shape, ungroup_tokens
from scene4d.kernels.attention.reference import run_sdpa

_MIN_FP8_HEAD_DIM = 32


@torch.library.custom_op("scene4d::rope_attention", mutates_args=())
def infer_rope_attention(
    qkv: Tensor, q_weight: Tensor, q_bias: Tensor, k_weight: Tensor, k_bias: Tensor,
    positions: Tensor, grouping: str, eps: float, base: float, fp8: bool,
) -> Tensor:  # fmt: skip
    """`rope_attention` in half precision, without gradients."""
    from scene4d.kernels.attention import triton_rope

    norm_parameters = [q_weight, q_bias, k_weight, k_bias]
    fp8 = fp8 and backends.supports_inference(qkv) and qkv.shape[-1] >= _MIN_FP8_HEAD_DIM
    q, k, v = triton_rope.apply_norm_rope(qkv, norm_parameters, positions, grouping, eps, base, alias_v=True, fp8=fp8)
    return _infer_attention(q, k, v, qkv.shape, grouping)


@torch.library.custom_op("scene4d::packed_attention", mutates_args=())
def infer_packed_attention(qkv: Tensor) -> Tensor:
    """`infer_rope_attention` within each image, without LayerNorm or RoPE."""
    q, k, v = qkv.contiguous().flatten(0, 2).unbind(2)
    return _infer_attention(q, k, v, qkv.shape, "image")


def _infer_attention(q: Tensor, k: Tensor, v: Tensor, qkv_shape: torch.Size, grouping: str) -> Tensor:
    if not backends.supports_inference(v):
        return ungroup_tokens(run_sdpa(q, k, v), qkv_shape, grouping).to(v.dtype).contiguous()
    return backends.run_attention(q, k, v, qkv_shape, grouping)[0]


@torch.library.custom_op("scene4d::norm_rope", mutates_args=())
def apply_norm_rope(
    qkv: Tensor, q_weight: Tensor, q_bias: Tensor, k_weight: Tensor, k_bias: Tensor,
    positions: Tensor, grouping: str, eps: float, base: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Return Q and K after LayerNorm and RoPE, and V, each as [group, token, heads, dim]."""
    from scene4d.kernels.attention import triton_rope

    return triton_rope.apply_norm_rope(qkv, [q_weight, q_bias, k_weight, k_bias], positions, grouping, eps, base)


@torch.library.custom_op("scene4d::norm_rope_backward", mutates_args=())
def _compute_norm_rope_gradients(
    grad_q: Tensor, grad_k: Tensor, grad_v: Tensor, qkv: Tensor, q_weight: Tensor, k_weight: Tensor,
    positions: Tensor, grouping: str, eps: float, base: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    from scene4d.kernels.attention import triton_rope

    grad_outputs = [grad_q, grad_k, grad_v]
    return triton_rope.compute_gradients(grad_outputs, qkv, q_weight, k_weight, positions, grouping, eps, base)


@infer_rope_attention.register_fake
@infer_packed_attention.register_fake
def _(qkv: Tensor, *_: Any) -> Tensor:
    return qkv.new_empty(*qkv.shape[:4], qkv.shape[5] * qkv.shape[6])


@apply_norm_rope.register_fake
def _(qkv: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    grouping = arguments[5]
    return tuple(qkv.new_empty(*get_group_shape(qkv.shape, grouping), *qkv.shape[5:]) for _ in range(3))


@_compute_norm_rope_gradients.register_fake
def _(grad_q: Tensor, grad_k: Tensor, grad_v: Tensor, qkv: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return qkv.new_empty(qkv.shape), qkv.new_empty(4, qkv.shape[6], dtype=torch.float32)


def _setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
    qkv, q_weight, _, k_weight, _, positions, *ctx.options = inputs
    ctx.save_for_backward(qkv, q_weight, k_weight, positions)


def _backward(ctx: Any, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor) -> tuple:
    grad_qkv, grad_norms = _compute_norm_rope_gradients(grad_q, grad_k, grad_v, *ctx.saved_tensors, *ctx.options)
    return grad_qkv, *grad_norms.unbind(), None, None, None, None


apply_norm_rope.register_autograd(_backward, setup_context=_setup_context)
