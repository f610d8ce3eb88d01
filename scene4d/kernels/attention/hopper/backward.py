# mypy: allow-untyped-defs
"""The backward kernel. A program takes 128 keys and loops over the query blocks.

Two warpgroups accumulate dK and dV for 64 keys each, and pass the score gradients dS through shared memory to a third.
That one also issues the TMA loads, and adds dS K to dQ with atomics.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from scene4d.kernels.attention.hopper.common import (
    DIM,
    MMA_LAYOUT,
    SCALE,
    allocate_barriers,
    allocate_ring_buffer,
    arrive_at_barrier,
    convert_to_operand,
    get_matrix,
    get_slot,
    make_column_indices,
    make_descriptor,
    make_row_indices,
    wait_barrier,
)
from scene4d.kernels.attention.triton_flash import QUERY_BLOCK
from scene4d.kernels.attention.triton_rope import get_packed_row

_BLOCK_SIZE = QUERY_BLOCK  # tokens per program, which is also the padding of `logsumexp`
_SLOT_COUNT = gl.constexpr(4)


def compute_gradients(
    grad_output: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, logsumexp: Tensor,
    tokens_per_image: int, image_stride: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Return the gradients of `q`, `k` and `v`. `output` and `grad_output` are in the packed layout."""
    _, group_size, head_count, head_dim = q.shape
    grad_q = q.new_empty(q.shape)
    grad_k = q.new_empty(q.shape)
    grad_v = q.new_empty(q.shape)
    deltas = torch.empty_like(logsumexp)
    grad_q_sums = logsumexp.new_empty(*logsumexp.shape, head_dim)
    grad_output = grad_output.contiguous()
    grid = (logsumexp.numel() // _BLOCK_SIZE.value,)
    # If `grad_output` must be reordered into groups, `grad_q` is the buffer: it is not written until the last kernel.
    grouped_grad_output = grad_q if image_stride > 1 else None
    _preprocess_kernel[grid](
        output, grad_output, grouped_grad_output, deltas, grad_q_sums,
        group_size, tokens_per_image, image_stride, head_count,
    )  # fmt: skip
    if grouped_grad_output is None:
        grouped_grad_output = grad_output.view(q.shape)
    vector_layout = gl.NVMMASharedLayout(0, 32, rank=1)
    _attention_backward_kernel[grid](
        make_descriptor(q, head_dim), make_descriptor(grouped_grad_output, head_dim),
        TensorDescriptor.from_tensor(logsumexp.view(-1), [head_dim], vector_layout),
        TensorDescriptor.from_tensor(deltas.view(-1), [head_dim], vector_layout),
        make_descriptor(k, _BLOCK_SIZE.value), make_descriptor(v, _BLOCK_SIZE.value),
        grad_q_sums, grad_k, grad_v, group_size, head_count, num_warps=4, maxnreg=168,
    )  # fmt: skip
    _postprocess_kernel[grid](grad_q_sums, grad_q, group_size, head_count)
    return grad_q, grad_k, grad_v


@triton.jit
def _locate_block(group_size, head_count):
    """Return the group, the first column and the first token of this program's block."""
    blocks_per_head = (group_size + _BLOCK_SIZE - 1) // _BLOCK_SIZE
    flat_head = tl.program_id(0) // blocks_per_head
    return flat_head // head_count, flat_head % head_count * DIM, tl.program_id(0) % blocks_per_head * _BLOCK_SIZE


@triton.jit(do_not_specialize=["group_size", "tokens_per_image", "image_stride", "head_count"])
def _preprocess_kernel(
    output, grad_output, grouped_grad_output, deltas, grad_q_sums,
    group_size, tokens_per_image, image_stride, head_count,
):  # fmt: skip
    """Store each query's delta = output . grad_output, zero `grad_q_sums`, and copy `grad_output` in group order."""
    group, first_column, first_token = _locate_block(group_size, head_count)
    token = first_token + tl.arange(0, _BLOCK_SIZE)[:, None]
    columns = first_column + tl.arange(0, DIM)[None, :]
    offsets = get_packed_row(group, token, group_size, tokens_per_image, image_stride) * head_count * DIM + columns
    block = tl.program_id(0).to(tl.int64)
    grad_block = tl.load(grad_output + offsets, token < group_size, 0.0)
    products = tl.load(output + offsets, token < group_size, 0.0).to(tl.float32) * grad_block
    tl.store(deltas + block * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE), tl.sum(products, 1))
    tl.store(grad_q_sums + block * _BLOCK_SIZE * DIM + tl.arange(0, _BLOCK_SIZE * DIM), 0.0)
    if grouped_grad_output is not None:
        target = grouped_grad_output + (group.to(tl.int64) * group_size + token) * head_count * DIM + columns
        tl.store(target, grad_block, token < group_size)


@triton.jit(do_not_specialize=["group_size", "head_count"])
def _postprocess_kernel(grad_q_sums, grad_q, group_size, head_count):
    """Scale the accumulated dQ, and convert it from the register order of `_accumulate_query_gradients`."""
    group, first_column, first_token = _locate_block(group_size, head_count)
    sums = tl.load(grad_q_sums + tl.program_id(0).to(tl.int64) * _BLOCK_SIZE * DIM + tl.arange(0, _BLOCK_SIZE * DIM))
    sums = (sums * DIM**-0.5).to(grad_q.dtype.element_ty).reshape(_BLOCK_SIZE // 8, 4, 8, 4, 2, 2)
    token = first_token + tl.arange(0, _BLOCK_SIZE)[:, None]
    columns = first_column + tl.arange(0, DIM)[None, :]
    target = grad_q + (group.to(tl.int64) * group_size + token) * head_count * DIM + columns
    tl.store(target, sums.permute(0, 3, 5, 1, 4, 2).reshape(_BLOCK_SIZE, DIM), token < group_size)


@gluon.jit
def _load_query_block(descriptors, ring_buffers, full_barriers, group, column, head_offset, step, predicate):
    """Start the TMA loads of one step's (q, grad_output, logsumexp, delta)."""
    slot = get_slot(full_barriers, step)
    barrier = full_barriers.index(slot)
    mbarrier.expect(barrier, 2 * descriptors[0].block_type.nbytes + 2 * descriptors[2].block_type.nbytes, predicate)
    for index in gl.static_range(2):
        tma.async_copy_global_to_shared(
            descriptors[index], [group, step * DIM, column], barrier, ring_buffers[index].index(slot), predicate
        )
        tma.async_copy_global_to_shared(
            descriptors[2 + index], [head_offset + step * DIM], barrier, ring_buffers[2 + index].index(slot), predicate
        )


@gluon.jit
def _accumulate_query_gradients(buffers, barriers, sizes, descriptors, k_descriptor, v_descriptor, grad_q_sums):
    """Issue all loads, and add each query block's dQ^T = K^T dS to `grad_q_sums`."""
    keys, values, ring_buffers, grad_scores = buffers
    keys_loaded, queries_loaded, scores_written, scores_read = barriers
    group_size, head_count = sizes
    group, column, first_key = _locate_block(group_size, head_count)
    step_count = gl.cdiv(group_size, DIM)
    head_offset = gl.program_id(0) * _BLOCK_SIZE - first_key  # of this head's first query in `logsumexp`
    mbarrier.expect(keys_loaded.index(0), 2 * k_descriptor.block_type.nbytes)
    tma.async_copy_global_to_shared(k_descriptor, [group, first_key, column], keys_loaded.index(0), keys.index(0))
    tma.async_copy_global_to_shared(v_descriptor, [group, first_key, column], keys_loaded.index(0), values.index(0))
    for step in range(_SLOT_COUNT):
        _load_query_block(
            descriptors, ring_buffers, queries_loaded, group, column, head_offset, step, step < step_count
        )
    FLAT_LAYOUT: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
    zeros = gl.zeros([DIM, DIM], gl.float32, MMA_LAYOUT)
    target = grad_q_sums + head_offset.to(gl.int64) * DIM
    mbarrier.wait(keys_loaded.index(0), 0)
    for step in range(step_count):
        wait_barrier(scores_written, step)  # this implies that the previous step is complete and its slot is free
        prefetch_step = step - 1 + _SLOT_COUNT
        should_prefetch = (step > 0) & (prefetch_step < step_count)
        _load_query_block(
            descriptors, ring_buffers, queries_loaded, group, column, head_offset, prefetch_step, should_prefetch
        )
        transposed_keys = get_matrix(keys, 0).permute([1, 0])
        grad_q = warpgroup_mma(transposed_keys, grad_scores.index(get_slot(scores_read, step)), zeros, use_acc=False)
        arrive_at_barrier(scores_read, step)
        # The sums are stored in register order, so that each warp's atomic covers 512 contiguous bytes.
        grad_q = grad_q.reshape([4, 2, 8, DIM // 8, 4, 2]).permute([3, 0, 2, 4, 1, 5]).reshape([DIM * DIM])
        grad_q = gl.convert_layout(grad_q, FLAT_LAYOUT, assert_trivial=True)
        gl.atomic_add(target + step * (DIM * DIM) + gl.arange(0, DIM * DIM, FLAT_LAYOUT), grad_q, sem="relaxed")


@gluon.jit
def _accumulate_key_value_gradients(buffers, barriers, sizes, grad_k, grad_v, WARPGROUP: gl.constexpr):
    """Compute dV = P dO and dK = dS Q for 64 keys, with dS = P * (V dO^T - delta). P and dS are [key, query]."""
    keys, values, ring_buffers, grad_scores = buffers
    keys_loaded, queries_loaded, scores_written, scores_read = barriers
    group_size, head_count = sizes
    k = get_matrix(keys, 0).slice(WARPGROUP * DIM, DIM)
    v = get_matrix(values, 0).slice(WARPGROUP * DIM, DIM)
    COLUMN_LAYOUT: gl.constexpr = gl.SliceLayout(0, MMA_LAYOUT)
    zeros = gl.zeros([DIM, DIM], gl.float32, MMA_LAYOUT)
    grad_k_sum = zeros
    grad_v_sum = zeros
    mbarrier.wait(keys_loaded.index(0), 0)
    for step in range(gl.cdiv(group_size, DIM)):
        wait_barrier(queries_loaded, step)
        slot = get_slot(queries_loaded, step)
        q = get_matrix(ring_buffers[0], slot)
        grad_output = get_matrix(ring_buffers[1], slot)
        pending_scores = warpgroup_mma(k, q.permute([1, 0]), zeros, use_acc=False, is_async=True)
        pending_grad_weights = warpgroup_mma(v, grad_output.permute([1, 0]), zeros, use_acc=False, is_async=True)
        scores = warpgroup_mma_wait(1, deps=[pending_scores]) * SCALE
        log_weights = scores - ring_buffers[2].index(slot).load(COLUMN_LAYOUT)[None, :]
        weights = gl.exp2(gl.minimum(log_weights, 1.0))  # only the zero padding after the last key can exceed 1
        weight_operand = convert_to_operand(weights, keys.dtype)
        pending_grad_v = warpgroup_mma(weight_operand, grad_output, grad_v_sum, is_async=True)
        wait_barrier(scores_read, step - scores_read.shape[0])
        grad_weights = warpgroup_mma_wait(1, deps=[pending_grad_weights])
        delta = ring_buffers[3].index(slot).load(COLUMN_LAYOUT)[None, :]
        grad_score_block = (weights * (grad_weights - delta)).to(keys.dtype)
        grad_score_operand = convert_to_operand(grad_score_block, keys.dtype)
        pending_grad_k = warpgroup_mma(grad_score_operand, q, grad_k_sum, is_async=True)
        grad_scores.index(get_slot(scores_read, step)).slice(WARPGROUP * DIM, DIM).store(grad_score_block)
        fence_async_shared()
        arrive_at_barrier(scores_written, step)
        grad_v_sum, grad_k_sum, weight_operand, grad_score_operand = warpgroup_mma_wait(
            0, deps=[pending_grad_v, pending_grad_k, weight_operand, grad_score_operand]
        )

    group, column, first_key = _locate_block(group_size, head_count)
    key = make_row_indices(first_key + WARPGROUP * DIM, MMA_LAYOUT)[:, None]
    offsets = (group.to(gl.int64) * group_size + key) * head_count * DIM + make_column_indices(column, MMA_LAYOUT)
    gl.store(grad_k + offsets, (grad_k_sum * DIM**-0.5).to(keys.dtype), key < group_size)
    gl.store(grad_v + offsets, grad_v_sum.to(keys.dtype), key < group_size)


@gluon.jit(do_not_specialize=["group_size", "head_count"])
def _attention_backward_kernel(
    q_descriptor, grad_output_descriptor, logsumexp_descriptor, delta_descriptor, k_descriptor, v_descriptor,
    grad_q_sums, grad_k, grad_v, group_size, head_count,
):  # fmt: skip
    descriptors = (q_descriptor, grad_output_descriptor, logsumexp_descriptor, delta_descriptor)
    ring_buffers = (
        allocate_ring_buffer(q_descriptor, _SLOT_COUNT),
        allocate_ring_buffer(grad_output_descriptor, _SLOT_COUNT),
        allocate_ring_buffer(logsumexp_descriptor, _SLOT_COUNT),
        allocate_ring_buffer(delta_descriptor, _SLOT_COUNT),
    )
    grad_scores = gl.allocate_shared_memory(k_descriptor.dtype, [2, _BLOCK_SIZE, DIM], gl.NVMMASharedLayout(128, 16))
    keys_loaded = allocate_barriers(1, 1)
    queries_loaded = allocate_barriers(_SLOT_COUNT, 1)
    scores_written = allocate_barriers(2, 2)
    scores_read = allocate_barriers(2, 1)
    keys = allocate_ring_buffer(k_descriptor, 1)
    values = allocate_ring_buffer(v_descriptor, 1)
    buffers = (keys, values, ring_buffers, grad_scores)
    barriers = (keys_loaded, queries_loaded, scores_written, scores_read)
    sizes = (group_size, head_count)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_accumulate_key_value_gradients, (buffers, barriers, sizes, grad_k, grad_v, 0)),
            (_accumulate_key_value_gradients, (buffers, barriers, sizes, grad_k, grad_v, 1)),
            (
                _accumulate_query_gradients,
                (buffers, barriers, sizes, descriptors, k_descriptor, v_descriptor, grad_q_sums),
            ),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[200, 104],
    )
