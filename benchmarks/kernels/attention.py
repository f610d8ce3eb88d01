"""`rope_attention` beside LayerNorm and RoPE in PyTorch followed by each library's attention."""

import importlib
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.kernels.case import (
    DEVICE,
    HAS_GPU,
    BenchmarkCase,
    MinimumWork,
    compute_relative_error,
    count_bytes,
    is_peer_available,
    randn,
    run_passes,
)
from scene4d.kernels import rope_attention
from scene4d.kernels.attention.api import load_xformers_ops

CAMERA_COUNT = 6
SPECIAL_TOKEN_COUNT = 6
HEAD_DIM = 64


def apply_norm_rope(qkv, norm_parameters, cos, sin):
    """Apply LayerNorm in float32 and RoPE from tables, as VGGT does."""

    def normalise_and_rotate(x, weight, bias):
        x = F.layer_norm(x.float(), x.shape[-1:], weight, bias)
        a, b, c, d = x.chunk(4, -1)
        return (x * cos + torch.cat([-b, a, -d, c], -1) * sin).to(qkv.dtype)

    q, k, v = qkv.unbind(2)
    return normalise_and_rotate(q, *norm_parameters[:2]), normalise_and_rotate(k, *norm_parameters[2:]), v


def run_sdpa(backend, *qkv):
    with sdpa_kernel(backend if HAS_GPU else SDPBackend.FLASH_ATTENTION):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)


def run_xformers(q, k, v):
    return load_xformers_ops().memory_efficient_attention(q, k, v)


def run_flash_attention_4(q, k, v):
    result = importlib.import_module("flash_attn.cute").flash_attn_func(q, k, v)
    return result[0] if isinstance(result, tuple) else result


def make_attention_case(grouping, time_count, with_backward, patches_per_side=37, head_count=16):
    token_count = patches_per_side**2 + SPECIAL_TOKEN_COUNT
    dtype = torch.bfloat16 if HAS_GPU else torch.float32
    group_count = {"image": CAMERA_COUNT * time_count, "view": time_count, "time": CAMERA_COUNT}[grouping]
    group_shape = (group_count, -1, head_count, HEAD_DIM)

    def to_group_order(x):
        return x.transpose(1, 2) if grouping == "time" else x

    qkv = randn(1, time_count, CAMERA_COUNT, token_count, 3, head_count, HEAD_DIM, dtype=dtype).requires_grad_()
    # The peers get their tokens already in group order, and restoring the order is not timed.
    grouped_qkv = to_group_order(qkv.detach()).flatten(0, 2).requires_grad_()
    norm_parameters = [(offset + 0.1 * randn(HEAD_DIM)).requires_grad_() for offset in (1, 0, 1, 0)]
    coordinates = torch.arange(1, patches_per_side + 1, device=DEVICE)
    positions = F.pad(torch.cartesian_prod(coordinates, coordinates), (0, 0, SPECIAL_TOKEN_COUNT, 0))
    frequencies = 100 ** (-torch.arange(16, device=DEVICE) / 16)
    angles = (positions[..., None] * frequencies).repeat(1, 1, 2).view(token_count, 1, HEAD_DIM)
    cos = angles.cos()
    sin = angles.sin()
    grad_output = randn(1, time_count, CAMERA_COUNT, token_count, head_count * HEAD_DIM, dtype=dtype)
    grouped_grad_output = to_group_order(grad_output).reshape(group_shape)

    def run_scene4d():
        def run_forward():
            return [rope_attention(qkv, norm_parameters[:2], norm_parameters[2:], positions, grouping=grouping)]

        outputs = run_passes(run_forward, [qkv, *norm_parameters], [grad_output] if with_backward else None)
        return [to_group_order(output) for output in outputs[:2]]

    def make_peer(norm_rope, attention):
        def run_forward():
            return [attention(*(x.view(group_shape) for x in norm_rope(grouped_qkv, norm_parameters, cos, sin)))]

        grad_outputs = [grouped_grad_output] if with_backward else None
        return lambda: run_passes(run_forward, [grouped_qkv, *norm_parameters], grad_outputs)[:2]

    run_cudnn = partial(run_sdpa, SDPBackend.CUDNN_ATTENTION)
    make_compiled_peer = partial(make_peer, torch.compile(apply_norm_rope, dynamic=False))
    implementations = {"scene4d": run_scene4d, "eager": make_peer(apply_norm_rope, run_cudnn)}
    if HAS_GPU:
        implementations["compiled + cuDNN"] = make_compiled_peer(run_cudnn)
        run_flash_attention_2 = partial(run_sdpa, SDPBackend.FLASH_ATTENTION)
        implementations["compiled + FlashAttention-2"] = make_compiled_peer(run_flash_attention_2)
    if is_peer_available("xformers"):
        implementations["compiled + xformers"] = make_compiled_peer(run_xformers)
    if is_peer_available("flash_attn") and is_peer_available("flash_attn.cute"):
        implementations["compiled + FlashAttention-4"] = make_compiled_peer(run_flash_attention_4)
    expected = [x.flatten() for x in implementations["eager"]()]

    def compute_error(result):
        return compute_relative_error([x.flatten() for x in result], expected)

    group_size = CAMERA_COUNT * time_count * token_count // group_count
    flop_count = 4 * group_count * group_size**2 * head_count * HEAD_DIM * (3.5 if with_backward else 1)
    byte_count = count_bytes(qkv, grad_output) * (3 if with_backward else 1)
    return BenchmarkCase(implementations, compute_error, 0.02, MinimumWork(flop_count, byte_count, "bfloat16"))


def iterate_cases():
    size = {} if HAS_GPU else {"patches_per_side": 8, "head_count": 2}
    for with_backward, passes in ((False, "forward"), (True, "with backward")):
        workloads = [("image", 4), ("view", 4), ("time", 4)]
        if HAS_GPU and not with_backward:
            workloads.append(("time", 48))
        for grouping, time_count in workloads:
            make_case = partial(make_attention_case, grouping, time_count, with_backward, **size)
            yield f"attention {grouping}, T={time_count}, {passes}", make_case
        if HAS_GPU:  # a size that played no part in tuning
            make_case = partial(make_attention_case, "time", 11, with_backward, patches_per_side=25)
            yield f"attention time, T=11 at 700 px, {passes}", make_case
