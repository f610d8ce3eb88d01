"""The public attention functions, and the choice of implementation for each call."""

import ctypes
from functools import cache
from types import ModuleType
from typing import Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from scene4d.kernels.attention import backends, ops, reference
from scene4d.kernels.attention.grouping import ungroup_tokens
from scene4d.kernels.dispatch import check_shape, should_use_triton
from scene4d.utils.errors import UserError, import_extra, make_unknown_choice_error

Grouping = Literal["image", "view", "time"]
AttentionBackend = Literal["auto", "triton", "sdpa", "xformers"]
Norm = tuple[Float[Tensor, " dim"], Float[Tensor, " dim"]]

_GROUPINGS = ("image", "view", "time")
_BACKENDS = ("auto", "triton", "sdpa", "xformers")
_TRITON_HEAD_DIMS = (16, 32, 64, 128)
_NORM_PARAMETER_NAMES = ("q_norm's weight", "q_norm's bias", "k_norm's weight", "k_norm's bias")


def rope_attention(
    qkv: Float[Tensor, "batch time camera token 3 heads dim"],
    q_norm: Norm,
    k_norm: Norm,
    positions: Int[Tensor, "token 2"],
    *,
    grouping: Grouping = "image",
    backend: AttentionBackend = "auto",
    eps: float = 1e-5,
    base: float = 100.0,
    fp8: bool = False,
) -> Float[Tensor, "batch time camera token heads*dim"]:
    """Apply VGGT's attention: LayerNorm of Q and K, 2D rotary position embedding (RoPE), then softmax attention.

    Args:
        qkv: Packed queries, keys and values.
        q_norm: (weight, bias) of the queries' LayerNorm.
        k_norm: (weight, bias) of the keys' LayerNorm.
        positions: (row, column) of each token of an image.
        grouping: A token attends to its own `image`, to all cameras at its time (`view`), or to all times of its
            camera (`time`).
        backend: `auto`, `triton`, `sdpa` or `xformers`.
        eps: Epsilon of the LayerNorms.
        base: Base of the RoPE frequencies.
        fp8: Multiply Q and K in e4m3, in the Triton and Gluon kernels at inference.
    """
    norm_parameters = [*q_norm, *k_norm]
    _check_arguments(qkv, norm_parameters, positions, grouping, backend)
    if qkv.numel() == 0:
        return qkv.select(4, 2).flatten(4)
    if _should_use_inference_op(backend, qkv, *norm_parameters):
        return ops.infer_rope_attention(qkv, *norm_parameters, positions, grouping, eps, base, fp8)
    if _should_use_triton(backend, qkv):
        q, k, v = ops.apply_norm_rope(qkv, *norm_parameters, positions, grouping, eps, base)
    else:
        q, k, v = reference.apply_norm_rope(qkv, norm_parameters, positions, grouping, eps, base)
    return _run_differentiable_attention(q, k, v, qkv.shape, grouping, backend)


def packed_attention(
    qkv: Float[Tensor, "batch token 3 heads dim"], *, backend: AttentionBackend = "auto"
) -> Float[Tensor, "batch token heads*dim"]:
    """Apply softmax attention with the kernels of `rope_attention`, without LayerNorm, RoPE or grouping."""
    check_shape("qkv", qkv, "batch", "token", 3, "heads", "dim")
    _check_backend(backend, qkv)
    if qkv.numel() and _should_use_inference_op(backend, qkv):
        return ops.infer_packed_attention(qkv[None, None])[0, 0]
    q, k, v = qkv.contiguous().unbind(2)
    return _run_differentiable_attention(q, k, v, qkv[None, None].shape, "image", backend).flatten(0, 2)


@cache
def load_xformers_ops() -> ModuleType:
    """Import `xformers.ops` after the CUDA 12 runtime, which its wheels link and a torch for CUDA 13 does not load."""
    runtime = import_extra("nvidia.cuda_runtime", "xformers")
    ctypes.CDLL(f"{runtime.__path__[0]}/lib/libcudart.so.12")
    return import_extra("xformers.ops", "xformers")


def _should_use_triton(backend: str, qkv: Tensor) -> bool:
    kernel_backend = {"sdpa": "torch", "triton": "triton"}.get(backend, "auto")
    return should_use_triton(kernel_backend, qkv) and qkv.shape[-1] in _TRITON_HEAD_DIMS


def _should_use_inference_op(backend: str, qkv: Tensor, *norm_parameters: Tensor) -> bool:
    needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (qkv, *norm_parameters))
    return _should_use_triton(backend, qkv) and backend != "xformers" and not needs_grad and qkv.dtype != torch.float32


def _run_differentiable_attention(
    q: Tensor, k: Tensor, v: Tensor, qkv_shape: torch.Size, grouping: str, backend: str
) -> Tensor:
    """Attend within the groups of [group, token, heads, dim], and return the result in the packed layout."""
    if backend != "xformers" and _should_use_triton(backend, q) and q.numel() and backends.supports_training(q):
        return backends.run_differentiable_attention(q, k, v, qkv_shape, grouping)[0]
    return ungroup_tokens(_run_library_attention(q, k, v, backend), qkv_shape, grouping)


def _run_library_attention(q: Tensor, k: Tensor, v: Tensor, backend: str) -> Tensor:
    if backend == "xformers":
        return load_xformers_ops().memory_efficient_attention(q, k, v)
    if backend == "sdpa":
        return reference.run_sdpa(q, k, v)
    fused_backends = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    with sdpa_kernel([*fused_backends, SDPBackend.MATH], set_priority=True):
        return reference.run_sdpa(q, k, v)


def _check_arguments(
    qkv: Tensor, norm_parameters: list[Tensor], positions: Tensor, grouping: str, backend: str
) -> None:
    if grouping not in _GROUPINGS:
        raise make_unknown_choice_error("grouping", grouping, _GROUPINGS)
    check_shape("qkv", qkv, "batch", "time", "camera", "token", 3, "heads", "dim")
    check_shape("positions", positions, qkv.shape[3], 2)
    head_dim = qkv.shape[-1]
    for name, parameter in zip(_NORM_PARAMETER_NAMES, norm_parameters, strict=True):
        check_shape(name, parameter, head_dim)
    if head_dim % 4:
        raise UserError(f"2D RoPE needs a head dimension that is a multiple of 4, got {head_dim}.")
    if backend == "triton" and head_dim not in _TRITON_HEAD_DIMS:
        raise UserError(f"Attention with backend=triton needs a head dimension of 16, 32, 64 or 128, got {head_dim}.")
    _check_backend(backend, qkv)


def _check_backend(backend: str, qkv: Tensor) -> None:
    if backend not in _BACKENDS:
        raise make_unknown_choice_error("attention backend", backend, _BACKENDS)
    if backend == "xformers" and not qkv.is_cuda:
        raise UserError(f"xformers attention needs a CUDA device, got {qkv.device}. attention=auto runs on any device.")
