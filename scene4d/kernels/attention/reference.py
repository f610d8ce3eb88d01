"""The reference implementation of QK LayerNorm, 2D RoPE and token grouping, and PyTorch's softmax attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from scene4d.kernels.attention.grouping import get_group_shape
from scene4d.kernels.dispatch import get_compute_dtype


def apply_norm_rope(
    qkv: Tensor, norm_parameters: list[Tensor], positions: Tensor, grouping: str, eps: float, base: float
) -> list[Tensor]:
    """Return Q, K and V as [group, token, heads, dim]. `norm_parameters` is Q's weight and bias, then K's."""
    head_count, head_dim = qkv.shape[-2:]
    dtype = get_compute_dtype(qkv)
    frequency_count = head_dim // 4
    frequencies = base ** (-torch.arange(frequency_count, device=qkv.device, dtype=dtype) / frequency_count)
    angles = positions[:, None, :, None] * frequencies
    cos = angles.cos()
    sin = angles.sin()

    def normalise_and_rotate(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        x = F.layer_norm(x.to(dtype), (head_dim,), weight.to(dtype), bias.to(dtype), eps)
        real, imaginary = x.unflatten(-1, (2, 2, frequency_count)).unbind(-2)
        return torch.stack([real * cos - imaginary * sin, imaginary * cos + real * sin], -2).to(qkv.dtype)

    q, k, v = (qkv.transpose(1, 2) if grouping == "time" else qkv).unbind(4)
    q = normalise_and_rotate(q, *norm_parameters[:2])
    k = normalise_and_rotate(k, *norm_parameters[2:])
    return [tensor.reshape(*get_group_shape(qkv.shape, grouping), head_count, head_dim) for tensor in (q, k, v)]


def run_sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Apply `scaled_dot_product_attention` to tensors of shape [group, token, heads, dim]."""
    return F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)
