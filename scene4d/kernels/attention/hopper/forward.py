# mypy: allow-untyped-defs
"""The persistent forward kernel. One producer warp loads keys and values for four consumer warpgroups of 64 queries.

As in `triton_flash`, each query subtracts the maximum of its first key block instead of a running maximum.
"""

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

from scene4d.kernels.attention.hopper.common import (
    DIM,
    MMA_LAYOUT,
    SCALE,
    allocate_barriers,
    allocate_ring_buffer,
    arrive_at_barrier,
    convert_to_operand,
    get_matrix,
    get_multiprocessor_count,
    get_slot,
    make_column_indices,
    make_descriptor,
    make_row_indices,
    wait_barrier,
)
from scene4d.kernels.attention.triton_flash import MAX_SAFE_SUM, QUERY_BLOCK
from scene4d.kernels.attention.triton_rope import get_packed_row
from scene4d.kernels.dispatch import ceil_divide

_QUERIES_PER_TILE = gl.constexpr(4 * DIM.value)
_SLOT_COUNT = gl.constexpr(8)


def launch_forward(
    q: Tensor, k: Tensor, v: Tensor, output: Tensor, logsumexp: Tensor, tokens_per_image: int, image_stride: int
) -> None:
    """Fill `output` and `logsumexp`. A query whose sums approach overflow gets an infinite `logsumexp`."""
    group_count, group_size, head_count, _ = q.shape
    tile_count = group_count * head_count * ceil_divide(group_size, _QUERIES_PER_TILE.value)
    _attention_forward_kernel[(min(tile_count, get_multiprocessor_count(q.device)),)](
        q, *q.stride()[:2], make_descriptor(k, DIM.value), make_descriptor(v, DIM.value), output, logsumexp,
        group_size, tokens_per_image, image_stride, head_count, tile_count, num_warps=4, maxnreg=96,
    )  # fmt: skip


@gluon.jit
def _run_producer(pipeline, k_descriptor, v_descriptor):
    """Load each tile's key and value blocks into the ring buffers by TMA."""
    keys, values, full_barriers, empty_barriers, group_size, head_count, tile_count = pipeline
    iteration = gl.to_tensor(0)
    for tile in range(gl.program_id(0), tile_count, gl.num_programs(0)):
        flat_head = tile // gl.cdiv(group_size, _QUERIES_PER_TILE)
        group = flat_head // head_count
        column = flat_head % head_count * DIM
        # The first block is the partial one: it starts at a negative index.
        for first_key in range(-(-group_size & (DIM - 1)), group_size, DIM):
            wait_barrier(empty_barriers, iteration - _SLOT_COUNT)
            slot = get_slot(full_barriers, iteration)
            mbarrier.expect(full_barriers.index(slot), k_descriptor.block_type.nbytes + v_descriptor.block_type.nbytes)
            tma.async_copy_global_to_shared(
                k_descriptor, [group, first_key, column], full_barriers.index(slot), keys.index(slot)
            )
            tma.async_copy_global_to_shared(
                v_descriptor, [group, first_key, column], full_barriers.index(slot), values.index(slot)
            )
            iteration += 1


@gluon.jit
def _sum_rows_per_thread(x):
    """Sum each row into four partial sums, one per thread that holds a part of it, so that no shuffle is needed."""
    return gl.sum(gl.sum(x.reshape([DIM, DIM // 8, 4, 2]), 1), 2)


@gluon.jit
def _accumulate_all_keys(pipeline, q, iteration):
    """Return each query's subtracted maximum, sum of weights and sum of weighted values, and the next iteration.

    The exponentials of one key block overlap the value matmul of the previous one.
    """
    keys, values, full_barriers, empty_barriers, group_size, _, _ = pipeline
    SCORE_LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 256 // q.dtype.primitive_bitwidth])
    zeros = gl.zeros([DIM, DIM], gl.float32, SCORE_LAYOUT)
    accumulator = gl.zeros([DIM, DIM], gl.float32, MMA_LAYOUT)
    wait_barrier(full_barriers, iteration)
    first_keys = get_matrix(keys, get_slot(full_barriers, iteration)).permute([1, 0])
    scores = warpgroup_mma(q, first_keys, zeros, use_acc=False)
    scores = gl.where(make_column_indices(0, SCORE_LAYOUT) >= (-group_size & (DIM - 1)), scores, -float("inf"))
    row_max = gl.max(scores, 1) * SCALE
    first_weights = gl.exp2(scores * SCALE - row_max[:, None])
    partial_sums = _sum_rows_per_thread(first_weights)
    weights = convert_to_operand(first_weights, values.dtype)
    wait_barrier(full_barriers, iteration + 1, group_size > DIM)
    for remaining_blocks in range((group_size - 1) // DIM, 0, -1):
        next_keys = get_matrix(keys, get_slot(full_barriers, iteration + 1)).permute([1, 0])
        pending_scores = warpgroup_mma(q, next_keys, zeros, use_acc=False, is_async=True)
        value_block = get_matrix(values, get_slot(full_barriers, iteration))
        pending_accumulator = warpgroup_mma(weights, value_block, accumulator, is_async=True)
        next_weights = gl.exp2(warpgroup_mma_wait(1, deps=[pending_scores]) * SCALE - row_max[:, None])
        partial_sums += _sum_rows_per_thread(next_weights)
        # In this position, the barrier keeps ptxas from hoisting the next WGMMA wait above the exponentials.
        wait_barrier(full_barriers, iteration + 2, remaining_blocks > 1)
        accumulator, weights = warpgroup_mma_wait(0, deps=[pending_accumulator, weights])
        arrive_at_barrier(empty_barriers, iteration)
        weights = convert_to_operand(next_weights, values.dtype)
        iteration += 1
    accumulator = warpgroup_mma(weights, get_matrix(values, get_slot(full_barriers, iteration)), accumulator)
    arrive_at_barrier(empty_barriers, iteration)
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, MMA_LAYOUT)
    row_max = gl.convert_layout(row_max, ROW_LAYOUT)
    row_sum = gl.convert_layout(gl.sum(partial_sums, 1), ROW_LAYOUT)
    return row_max, row_sum, accumulator, iteration + 1


@gluon.jit
def _run_consumer(pipeline, arguments, WARPGROUP: gl.constexpr):
    """Attend with 64 queries of each tile, and store their results."""
    group_size = pipeline[4]
    head_count = pipeline[5]
    tile_count = pipeline[6]
    q, group_stride, token_stride, queries, output, logsumexp, tokens_per_image, image_stride = arguments
    LOAD_LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    tiles_per_head = gl.cdiv(group_size, _QUERIES_PER_TILE)
    padded_size = gl.cdiv(group_size, QUERY_BLOCK) * QUERY_BLOCK
    iteration = gl.to_tensor(0)
    for tile in range(gl.program_id(0), tile_count, gl.num_programs(0)):
        flat_head = tile // tiles_per_head
        first_query = tile % tiles_per_head * _QUERIES_PER_TILE + WARPGROUP * DIM
        group = flat_head // head_count
        column = flat_head % head_count * DIM
        clamped_query = gl.minimum(make_row_indices(first_query, LOAD_LAYOUT), group_size - 1)
        row_offsets = clamped_query.to(gl.int64)[:, None] * token_stride
        queries.index(WARPGROUP).store(
            gl.load(q + group.to(gl.int64) * group_stride + row_offsets + make_column_indices(column, LOAD_LAYOUT))
        )
        fence_async_shared()
        row_max, row_sum, value_sum, iteration = _accumulate_all_keys(pipeline, queries.index(WARPGROUP), iteration)

        query = make_row_indices(first_query, MMA_LAYOUT)
        is_in_range = row_sum + gl.sum(gl.abs(value_sum), 1) < MAX_SAFE_SUM
        row_logsumexp = gl.where(is_in_range, row_max + gl.log2(row_sum), float("inf"))
        gl.store(logsumexp + flat_head.to(gl.int64) * padded_size + query, row_logsumexp, query < padded_size)
        output_offsets = get_packed_row(group, query, group_size, tokens_per_image, image_stride) * head_count * DIM
        result = (value_sum * (1 / row_sum)[:, None]).to(output.dtype.element_ty)
        output_pointers = output + output_offsets[:, None] + make_column_indices(column, MMA_LAYOUT)
        gl.store(output_pointers, result, (query < group_size)[:, None])


@gluon.jit(do_not_specialize=["group_size", "tokens_per_image", "image_stride", "head_count", "tile_count"])
def _attention_forward_kernel(
    q, group_stride, token_stride, k_descriptor, v_descriptor, output, logsumexp,
    group_size, tokens_per_image, image_stride, head_count, tile_count,
):  # fmt: skip
    BITS: gl.constexpr = k_descriptor.dtype.primitive_bitwidth
    queries = gl.allocate_shared_memory(k_descriptor.dtype, [4, DIM, DIM], gl.NVMMASharedLayout(DIM * BITS // 8, BITS))
    keys = allocate_ring_buffer(k_descriptor, _SLOT_COUNT)
    values = allocate_ring_buffer(v_descriptor, _SLOT_COUNT)
    full_barriers = allocate_barriers(_SLOT_COUNT, 1)  # the producer's TMA has filled the slot
    empty_barriers = allocate_barriers(_SLOT_COUNT, 4)  # all four consumers have released it
    pipeline = (keys, values, full_barriers, empty_barriers, group_size, head_count, tile_count)
    arguments = (q, group_stride, token_stride, queries, output, logsumexp, tokens_per_image, image_stride)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_run_consumer, (pipeline, arguments, 0)),
            (_run_consumer, (pipeline, arguments, 1)),
            (_run_consumer, (pipeline, arguments, 2)),
            (_run_consumer, (pipeline, arguments, 3)),
            (_run_producer, (pipeline, k_descriptor, v_descriptor)),
        ],
        worker_num_warps=[4, 4, 4, 1],
        worker_num_regs=[112, 112, 112, 32],
    )
