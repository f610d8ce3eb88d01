# mypy: allow-untyped-defs
"""The layouts, ring buffers and barriers of the forward and the backward kernel."""

import math

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

DIM = gl.constexpr(64)  # the head dimension, and both sides of every WGMMA result
SCALE = gl.constexpr(math.log2(math.e) / math.sqrt(DIM.value))  # from q . k to the argument of exp2
MMA_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM.value, 16]))
OPERAND_LAYOUT = gl.constexpr(gl.DotOperandLayout(0, MMA_LAYOUT.value, 2))


def make_descriptor(tensor: Tensor, block_size: int) -> TensorDescriptor:
    """Make the TMA descriptor for `block_size` tokens of one head of [group, token, heads, dim].

    Tokens outside the group load as zeros.
    """
    group_count, group_size, head_count, head_dim = tensor.shape
    layout = gl.NVMMASharedLayout(head_dim * tensor.element_size(), 8 * tensor.element_size(), rank=3)
    shape = [group_count, group_size, head_count * head_dim]
    return TensorDescriptor(tensor, shape, [*tensor.stride()[:2], 1], [1, block_size, head_dim], layout)


def get_multiprocessor_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@gluon.jit
def allocate_ring_buffer(descriptor, SLOT_COUNT: gl.constexpr):
    """Allocate shared memory for `SLOT_COUNT` blocks of `descriptor`."""
    return gl.allocate_shared_memory(descriptor.dtype, [SLOT_COUNT] + descriptor.block_type.shape, descriptor.layout)  # noqa: RUF005


@gluon.jit
def get_matrix(ring_buffer, slot):
    """View one slot of a ring buffer as a [token, dim] matrix."""
    block = ring_buffer.index(slot)
    return block.reshape([block.shape[1], block.shape[2]])


@gluon.jit
def allocate_barriers(SLOT_COUNT: gl.constexpr, ARRIVAL_COUNT: gl.constexpr):
    """Allocate one mbarrier per slot, whose phase completes after `ARRIVAL_COUNT` arrivals."""
    barriers = gl.allocate_shared_memory(gl.int64, [SLOT_COUNT, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOT_COUNT):
        mbarrier.init(barriers.index(slot), ARRIVAL_COUNT)
    return barriers


@gluon.jit
def get_slot(barriers, iteration):
    """Return the ring slot of a pipeline iteration. The slot count is a power of two."""
    return iteration & (barriers.shape[0] - 1)


@gluon.jit
def wait_barrier(barriers, iteration, predicate=True):
    """Wait until the barrier of `iteration` completes. The iterations in [-slot count, 0) count as complete."""
    barrier = barriers.index(get_slot(barriers, iteration))
    phase = ((iteration & barriers.shape[0]) != 0).to(gl.int32)
    mbarrier.wait(barrier, phase, predicate)


@gluon.jit
def arrive_at_barrier(barriers, iteration):
    mbarrier.arrive(barriers.index(get_slot(barriers, iteration)))


@gluon.jit
def convert_to_operand(x, dtype: gl.constexpr):
    """Convert a WGMMA result to the register layout of a left operand, which moves no data."""
    return gl.convert_layout(x.to(dtype), OPERAND_LAYOUT, assert_trivial=True)


@gluon.jit
def make_row_indices(first_row, layout: gl.constexpr):
    return first_row + gl.arange(0, DIM, gl.SliceLayout(1, layout))


@gluon.jit
def make_column_indices(first_column, layout: gl.constexpr):
    return (first_column + gl.arange(0, DIM, gl.SliceLayout(0, layout)))[None, :]
