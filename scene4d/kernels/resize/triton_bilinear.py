# mypy: allow-untyped-defs
"""Bilinear resizing and its adjoint as the same gather: in both, the weight is a triangle filter of the distance."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from scene4d.kernels.dispatch import ceil_divide

_ELEMENTS_PER_PROGRAM = 2048


def resize_bilinear(source: Tensor, height: int, width: int, adjoint: bool) -> Tensor:
    """Resize contiguous [n, source_height, source_width, d] to [n, height, width, d]. All four sizes exceed 1.

    With `adjoint`, apply the transpose of the resize in the opposite direction, which is that resize's gradient.
    """
    image_count, source_height, source_width, channel_count = source.shape
    target = source.new_empty(image_count, height, width, channel_count)
    # Target row i and source row j are |i * (source_height - 1) - j * (height - 1)| / radius_y filter radii apart.
    radius_y = (source_height if adjoint else height) - 1
    radius_x = (source_width if adjoint else width) - 1
    tap_count_y = ceil_divide(2 * radius_y, height - 1)
    tap_count_x = ceil_divide(2 * radius_x, width - 1)
    padded_channels = triton.next_power_of_2(channel_count)
    block_size = max(_ELEMENTS_PER_PROGRAM // padded_channels, 1)
    if target.numel():
        with torch.cuda.device_of(source):
            _resize_kernel[(image_count * height, ceil_divide(width, block_size))](
                source, target, source_height, source_width, height, width, radius_y, radius_x,
                tap_count_y, tap_count_x, channel_count, padded_channels, block_size,
            )  # fmt: skip
    return target


@triton.jit
def _compute_tap(target_index, tap, source_size, target_size, radius):
    """Return the `tap`-th source index within `radius` of each target, and its weight. Integers keep it exact."""
    position = target_index * (source_size - 1)
    source_index = tl.maximum(position - radius + target_size - 1, 0) // (target_size - 1) + tap
    distance = tl.abs(source_index * (target_size - 1) - position)
    is_valid = (source_index < source_size) & (distance < radius)
    return source_index, tl.where(is_valid, 1 - distance.to(tl.float32) / radius, 0.0)


@triton.jit(do_not_specialize=["source_height", "source_width", "height", "width", "radius_y", "radius_x"])
def _resize_kernel(
    source, target, source_height, source_width, height, width, radius_y, radius_x,
    TAP_COUNT_Y: tl.constexpr, TAP_COUNT_X: tl.constexpr,
    CHANNELS: tl.constexpr, PADDED_CHANNELS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    image = tl.program_id(0) // height
    y = tl.program_id(0) % height
    x = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[:, None]
    channel = tl.arange(0, PADDED_CHANNELS)[None, :]
    mask = (x < width) & (channel < CHANNELS)
    total = tl.zeros((BLOCK_SIZE, PADDED_CHANNELS), tl.float32)
    for tap_x in tl.static_range(TAP_COUNT_X):
        column, weight_x = _compute_tap(x, tap_x, source_width, width, radius_x)
        for tap_y in tl.static_range(TAP_COUNT_Y):
            row, weight_y = _compute_tap(y, tap_y, source_height, height, radius_y)
            source_row = source + (image * source_height + row).to(tl.int64) * source_width * CHANNELS
            weight = weight_x * weight_y
            values = tl.load(source_row + column * CHANNELS + channel, mask & (weight > 0), 0.0)
            total += weight * values.to(tl.float32)
    tl.store(target + tl.program_id(0).to(tl.int64) * width * CHANNELS + x * CHANNELS + channel, total, mask)
