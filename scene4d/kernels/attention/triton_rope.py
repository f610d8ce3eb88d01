# mypy: allow-untyped-defs
"""QK LayerNorm, 2D RoPE and token grouping fused into one Triton kernel, and one for the backward pass."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from scene4d.kernels.attention.grouping import get_group_shape, get_image_stride
from scene4d.kernels.dispatch import ceil_divide

_SIZE_ARGUMENTS = ["row_count", "group_size", "tokens_per_image", "image_stride"]


def apply_norm_rope(
    qkv: Tensor, norm_parameters: list[Tensor], positions: Tensor, grouping: str, eps: float, base: float,
    alias_v: bool = False, fp8: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Return Q and K after LayerNorm and RoPE, and V, each as [group, token, heads, dim].

    With `alias_v`, V is a view of `qkv` if its tokens are already in group order. With `fp8`, Q and K are e4m3.
    """
    qkv = qkv.contiguous()
    shape = (*get_group_shape(qkv.shape, grouping), *qkv.shape[5:])
    program_count, options = _make_launch_config(qkv, grouping, eps, base)
    copy_v = not alias_v or options["image_stride"] > 1
    qk_dtype = torch.float8_e4m3fn if fp8 else qkv.dtype
    q = qkv.new_empty(shape, dtype=qk_dtype)
    k = qkv.new_empty(shape, dtype=qk_dtype)
    v = qkv.new_empty(shape) if copy_v else qkv.select(4, 2).view(shape)
    parameters = (tensor.contiguous() for tensor in (*norm_parameters, positions))
    with torch.cuda.device_of(qkv):
        _norm_rope_forward_kernel[(program_count,)](qkv, *parameters, q, k, v, COPY_V=copy_v, **options)
    return q, k, v


def compute_gradients(
    grad_outputs: list[Tensor], qkv: Tensor, q_weight: Tensor, k_weight: Tensor,
    positions: Tensor, grouping: str, eps: float, base: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """From the gradients of Q, K and V, return that of `qkv` and those of the four norm parameters as [4, dim]."""
    program_count, options = _make_launch_config(qkv, grouping, eps, base)
    grad_qkv = qkv.new_empty(qkv.shape)
    grad_norms = qkv.new_empty(program_count, 4, qkv.shape[6], dtype=torch.float32)
    inputs = (tensor.contiguous() for tensor in (*grad_outputs, qkv, q_weight, k_weight, positions))
    with torch.cuda.device_of(qkv):
        _norm_rope_backward_kernel[(program_count,)](*inputs, grad_qkv, grad_norms, **options)
    return grad_qkv, grad_norms.sum(0)


def _make_launch_config(qkv: Tensor, grouping: str, eps: float, base: float) -> tuple[int, dict[str, Any]]:
    """Return the program count and the shared kernel arguments.

    A program takes a few tokens and loops over their heads, so that it evaluates each sine once.
    """
    head_count, head_dim = qkv.shape[5:]
    heads_per_step = math.gcd(head_count, 2)
    group_count, group_size = get_group_shape(qkv.shape, grouping)
    row_count = group_count * group_size
    block_size = 1024 // head_dim  # 16 bytes per thread
    options = {
        "row_count": row_count,
        "group_size": group_size,
        "tokens_per_image": qkv.shape[3],
        "image_stride": get_image_stride(qkv.shape, grouping),
        "eps": eps,
        "log2_base": math.log2(base),
        "HEADS": head_count,
        "DIM": head_dim,
        "HEADS_PER_STEP": heads_per_step,
        "BLOCK_SIZE": block_size,
    }
    return ceil_divide(row_count * heads_per_step, block_size), options


@triton.jit
def get_packed_row(group, index, group_size, tokens_per_image, image_stride):
    """Return the flat [batch, time, camera, token] index of token `index` of `group`."""
    image = (group // image_stride * (group_size // tokens_per_image) + index // tokens_per_image) * image_stride
    image += group % image_stride
    return image.to(tl.int64) * tokens_per_image + index % tokens_per_image


@triton.jit
def _prepare_block(
    positions, row_count, group_size, tokens_per_image, image_stride, log2_base,
    HEADS: tl.constexpr, DIM: tl.constexpr, HEADS_PER_STEP: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    """Return this program's offsets into the packed and the grouped layout, its mask, and RoPE's cos and signed sin."""
    vector_index = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[:, None]
    row = vector_index // HEADS_PER_STEP
    channel = tl.arange(0, DIM)[None, :]
    column = vector_index % HEADS_PER_STEP * DIM + channel
    packed_row = get_packed_row(row // group_size, row % group_size, group_size, tokens_per_image, image_stride)
    packed_offsets = packed_row * (3 * HEADS * DIM) + column
    position = positions + row % tokens_per_image * 2
    coordinate = tl.where(channel < DIM // 2, tl.load(position).to(tl.float32), tl.load(position + 1).to(tl.float32))
    angle = coordinate * tl.exp2((channel % (DIM // 4)).to(tl.float32) * (log2_base * (-4.0 / DIM)))
    sin = tl.where(channel % (DIM // 2) < DIM // 4, -1.0, 1.0) * tl.sin(angle)
    return packed_offsets, row.to(tl.int64) * (HEADS * DIM) + column, row < row_count, tl.cos(angle), sin


@triton.jit
def _swap_rope_pairs(x):
    """Swap each channel with the one that RoPE pairs it with, a quarter of the head away."""
    pairs = tl.reshape(x, (x.shape[0], 2, 2, x.shape[1] // 4))
    return tl.reshape(tl.sum(pairs, 2, keep_dims=True) - pairs, x.shape)


@triton.jit
def _standardise_rows(x, eps):
    """Return LayerNorm of `x` without its affine part, and the inverse standard deviation."""
    x = x.to(tl.float32)
    x -= tl.sum(x, 1, keep_dims=True) * (1.0 / x.shape[1])
    inverse_std = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) * (1.0 / x.shape[1]) + eps)
    return x * inverse_std, inverse_std


@triton.jit
def _load_norm_parameter(pointer, DIM: tl.constexpr):
    return tl.load(pointer + tl.arange(0, DIM)[None, :]).to(tl.float32)


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def _norm_rope_forward_kernel(
    qkv, q_weight, q_bias, k_weight, k_bias, positions, q_output, k_output, v_output,
    row_count, group_size, tokens_per_image, image_stride, eps, log2_base,
    HEADS: tl.constexpr, DIM: tl.constexpr, HEADS_PER_STEP: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    COPY_V: tl.constexpr,
):  # fmt: skip
    packed_offsets, grouped_offsets, mask, cos, sin = _prepare_block(
        positions, row_count, group_size, tokens_per_image, image_stride, log2_base,
        HEADS, DIM, HEADS_PER_STEP, BLOCK_SIZE,
    )  # fmt: skip
    q_gamma = _load_norm_parameter(q_weight, DIM)
    q_beta = _load_norm_parameter(q_bias, DIM)
    k_gamma = _load_norm_parameter(k_weight, DIM)
    k_beta = _load_norm_parameter(k_bias, DIM)
    for step in tl.range(0, HEADS // HEADS_PER_STEP, num_stages=3):
        source = qkv + packed_offsets + step * (HEADS_PER_STEP * DIM)
        target_offsets = grouped_offsets + step * (HEADS_PER_STEP * DIM)
        q = tl.load(source, mask, 0.0)
        k = tl.load(source + HEADS * DIM, mask, 0.0)
        if COPY_V:
            tl.store(v_output + target_offsets, tl.load(source + 2 * HEADS * DIM, mask, 0.0), mask)
        q = _standardise_rows(q, eps)[0] * q_gamma + q_beta
        k = _standardise_rows(k, eps)[0] * k_gamma + k_beta
        tl.store(q_output + target_offsets, q * cos + _swap_rope_pairs(q) * sin, mask)
        tl.store(k_output + target_offsets, k * cos + _swap_rope_pairs(k) * sin, mask)


@triton.jit
def _backpropagate_norm_rope(grad_output, x, gamma, cos, sin, eps):
    """Return the gradient of `x`, and each token's term of the gradients of the norm's weight and bias."""
    grad_output = grad_output.to(tl.float32)
    grad_normalised = grad_output * cos - _swap_rope_pairs(grad_output) * sin
    x_hat, inverse_std = _standardise_rows(x, eps)
    # LayerNorm: dx = (g - mean(g) - x_hat * mean(g * x_hat)) / std, where g is the gradient of x_hat.
    grad_x_hat = grad_normalised * gamma
    correction = tl.sum(grad_x_hat, 1, keep_dims=True) + x_hat * tl.sum(grad_x_hat * x_hat, 1, keep_dims=True)
    grad_x = (grad_x_hat - correction * (1.0 / x.shape[1])) * inverse_std
    return grad_x, grad_normalised * x_hat, grad_normalised


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def _norm_rope_backward_kernel(
    grad_q, grad_k, grad_v, qkv, q_weight, k_weight, positions, grad_qkv, grad_norms,
    row_count, group_size, tokens_per_image, image_stride, eps, log2_base,
    HEADS: tl.constexpr, DIM: tl.constexpr, HEADS_PER_STEP: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    packed_offsets, grouped_offsets, mask, cos, sin = _prepare_block(
        positions, row_count, group_size, tokens_per_image, image_stride, log2_base,
        HEADS, DIM, HEADS_PER_STEP, BLOCK_SIZE,
    )  # fmt: skip
    for qk_index in tl.static_range(2):  # Q, then K
        grad_outputs = grad_q if qk_index == 0 else grad_k
        gamma = _load_norm_parameter(q_weight if qk_index == 0 else k_weight, DIM)
        grad_gamma = tl.zeros((BLOCK_SIZE, DIM), tl.float32)
        grad_beta = tl.zeros((BLOCK_SIZE, DIM), tl.float32)
        for step in tl.range(0, HEADS // HEADS_PER_STEP, num_stages=3):
            source_offsets = grouped_offsets + step * (HEADS_PER_STEP * DIM)
            target_offsets = packed_offsets + (qk_index * HEADS + step * HEADS_PER_STEP) * DIM
            grad_output = tl.load(grad_outputs + source_offsets, mask, 0.0)
            x = tl.load(qkv + target_offsets, mask, 0.0)
            if qk_index == 1:
                tl.store(grad_qkv + target_offsets + HEADS * DIM, tl.load(grad_v + source_offsets, mask, 0.0), mask)
            grad_x, gamma_terms, beta_terms = _backpropagate_norm_rope(grad_output, x, gamma, cos, sin, eps)
            tl.store(grad_qkv + target_offsets, grad_x, mask)
            grad_gamma += gamma_terms
            grad_beta += beta_terms
        partial_sums = grad_norms + (tl.program_id(0).to(tl.int64) * 4 + 2 * qk_index) * DIM + tl.arange(0, DIM)
        tl.store(partial_sums, tl.sum(grad_gamma, 0))
        tl.store(partial_sums + DIM, tl.sum(grad_beta, 0))
