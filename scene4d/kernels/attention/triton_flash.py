# mypy: allow-untyped-defs
"""FlashAttention's forward pass in Triton. It loads through tensor descriptors and stores in the packed layout.

With a head dimension of 64, the softmax costs as much as the matmuls. The running maximum of online softmax only keeps
the exponentials in range, and bfloat16 has the range of float32. So each query subtracts a fixed maximum, that of its
first key block, which saves a reduction and a rescaling per block. A program whose sums approach overflow runs again
with the running maximum.
"""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from scene4d.kernels.attention.grouping import QUERY_BLOCK_SIZE
from scene4d.kernels.attention.triton_rope import get_packed_row

QUERY_BLOCK = tl.constexpr(QUERY_BLOCK_SIZE)
MAX_SAFE_SUM = tl.constexpr(2.0**80)
_KEY_BLOCK_SIZE = 64


def launch_forward(
    q: Tensor, k: Tensor, v: Tensor, output: Tensor, logsumexp: Tensor,
    tokens_per_image: int, image_stride: int, only_overflowed: bool = False,
) -> None:  # fmt: skip
    """Fill `output` and `logsumexp`, which `backends.run_attention` describes.

    With `only_overflowed`, recompute only the query blocks in which `logsumexp` is already infinite.
    """
    group_count, group_size, head_count, head_dim = q.shape

    def make_descriptor(tensor: Tensor, block_size: int) -> TensorDescriptor:
        shape = [group_count, group_size, head_count * head_dim]
        return TensorDescriptor(tensor, shape, [*tensor.stride()[:2], 1], [1, block_size, head_dim])

    _attention_forward_kernel[(logsumexp.numel() // QUERY_BLOCK_SIZE,)](
        make_descriptor(q, QUERY_BLOCK_SIZE), make_descriptor(k, _KEY_BLOCK_SIZE), make_descriptor(v, _KEY_BLOCK_SIZE),
        output, logsumexp, group_size, tokens_per_image, image_stride, head_count,
        SCALE=math.log2(math.e) / math.sqrt(head_dim), DIM=head_dim, KEY_BLOCK=_KEY_BLOCK_SIZE,
        ONLY_OVERFLOWED=only_overflowed, num_warps=4 if head_dim <= 64 else 8, num_stages=3,
        maxnreg=168,  # three programs per multiprocessor
    )  # fmt: skip


@triton.jit
def _compute_scores(q, k_descriptor, group, first_key, column, group_size, MASKED: tl.constexpr):
    keys = k_descriptor.load([group, first_key, column])
    scores = tl.dot(q, keys.reshape(keys.shape[1], keys.shape[2]).T)
    if MASKED:
        scores = tl.where(first_key + tl.arange(0, keys.shape[1])[None, :] < group_size, scores, -float("inf"))
    return scores


@triton.jit
def _accumulate_block(scores, v, row_max, row_sum, value_sum, SCALE: tl.constexpr, FIXED_MAX: tl.constexpr):
    """One step of online softmax. With `FIXED_MAX`, `row_max` is not updated and nothing is rescaled."""
    if not FIXED_MAX:
        new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
        rescale = tl.exp2(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * rescale
        value_sum = value_sum * rescale[:, None]
    weights = tl.exp2(scores * SCALE - row_max[:, None])
    row_sum += tl.sum(weights, 1)
    return row_max, row_sum, tl.dot(weights.to(v.dtype), v.reshape(v.shape[1], v.shape[2]), value_sum)


@triton.jit
def _accumulate_all_keys(
    q, k_descriptor, v_descriptor, group, column, group_size,
    SCALE: tl.constexpr, KEY_BLOCK: tl.constexpr, FIXED_MAX: tl.constexpr,
):  # fmt: skip
    """Return each query's subtracted maximum, sum of weights and sum of weighted values."""
    if FIXED_MAX:
        row_max = tl.max(_compute_scores(q, k_descriptor, group, 0, column, group_size, True), 1) * SCALE
    else:
        row_max = tl.full((q.shape[0],), -float("inf"), tl.float32)
    row_sum = tl.zeros((q.shape[0],), tl.float32)
    value_sum = tl.zeros(q.shape, tl.float32)
    last_block_start = (group_size - 1) // KEY_BLOCK * KEY_BLOCK  # only the last block needs a mask
    for first_key in range(0, last_block_start, KEY_BLOCK):
        scores = _compute_scores(q, k_descriptor, group, first_key, column, group_size, False)
        v = v_descriptor.load([group, first_key, column])
        row_max, row_sum, value_sum = _accumulate_block(scores, v, row_max, row_sum, value_sum, SCALE, FIXED_MAX)
    scores = _compute_scores(q, k_descriptor, group, last_block_start, column, group_size, True)
    v = v_descriptor.load([group, last_block_start, column])
    return _accumulate_block(scores, v, row_max, row_sum, value_sum, SCALE, FIXED_MAX)


@triton.jit(do_not_specialize=["group_size", "tokens_per_image", "image_stride", "head_count"])
def _attention_forward_kernel(
    q_descriptor, k_descriptor, v_descriptor, output, logsumexp, group_size, tokens_per_image, image_stride, head_count,
    SCALE: tl.constexpr, DIM: tl.constexpr, KEY_BLOCK: tl.constexpr, ONLY_OVERFLOWED: tl.constexpr,
):  # fmt: skip
    logsumexp += tl.program_id(0).to(tl.int64) * QUERY_BLOCK + tl.arange(0, QUERY_BLOCK)
    if ONLY_OVERFLOWED:  # noqa: SIM102, since only this condition is a compile-time constant
        if tl.max(tl.load(logsumexp), 0) < float("inf"):
            return
    blocks_per_head = tl.cdiv(group_size, QUERY_BLOCK)
    first_query = tl.program_id(0) % blocks_per_head * QUERY_BLOCK
    flat_head = tl.program_id(0) // blocks_per_head
    group = flat_head // head_count
    column = flat_head % head_count * DIM
    q = q_descriptor.load([group, first_query, column]).reshape(QUERY_BLOCK, DIM)
    row_max, row_sum, value_sum = _accumulate_all_keys(
        q, k_descriptor, v_descriptor, group, column, group_size, SCALE, KEY_BLOCK, not ONLY_OVERFLOWED
    )
    if not ONLY_OVERFLOWED:
        has_overflowed = ~(row_sum + tl.sum(tl.abs(value_sum), 1) < MAX_SAFE_SUM)
        if tl.max(has_overflowed.to(tl.int32), 0):
            row_max, row_sum, value_sum = _accumulate_all_keys(
                q, k_descriptor, v_descriptor, group, column, group_size, SCALE, KEY_BLOCK, False
            )

    tl.store(logsumexp, row_max + tl.log2(row_sum))
    query = first_query + tl.arange(0, QUERY_BLOCK)[:, None]
    packed_row = get_packed_row(group, query, group_size, tokens_per_image, image_stride)
    offsets = packed_row * head_count * DIM + column + tl.arange(0, DIM)[None, :]
    tl.store(output + offsets, value_sum * (1 / row_sum)[:, None], query < group_size)
