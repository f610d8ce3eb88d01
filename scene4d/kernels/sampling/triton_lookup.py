# mypy: allow-untyped-defs
"""`sample_cameras` in Triton. A row is one head of one query; its channels are contiguous, so that loads coalesce."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from scene4d.kernels.dispatch import ceil_divide

_ROWS_PER_PROGRAM = 16


def launch_sampling(
    inputs: Sequence[Tensor], output: Tensor, gradients: Sequence[Tensor | None] = (None, None, None)
) -> None:
    """Run the forward pass or, if `gradients` are given, the backward pass.

    Args:
        inputs: (features, camera_indices, positions, weights), as for `sample_cameras`.
        output: The result to fill; in the backward pass, the gradient of the result.
        gradients: The gradients to fill, of (features, positions, weights). The first must be zeroed.
    """
    features, camera_indices = inputs[:2]
    _, camera_count, height, width, head_count, head_dim = features.shape
    frame_count, query_count, _, point_count = camera_indices.shape
    rows_per_frame = query_count * head_count
    row_count = frame_count * rows_per_frame
    if row_count:
        with torch.cuda.device_of(features):
            _sample_kernel[(ceil_divide(row_count, _ROWS_PER_PROGRAM),)](
                *inputs, output, *gradients, row_count, rows_per_frame, point_count, camera_count, height, width,
                head_count, head_dim, triton.next_power_of_2(head_dim), _ROWS_PER_PROGRAM, gradients[0] is not None,
            )  # fmt: skip


@triton.jit
def _locate_cells(coordinate, size):
    """Return the two cells around a normalised coordinate, the second's weight, and that weight's derivative."""
    position = ((coordinate + 1) * size - 1) / 2
    clamped = tl.where(position > 0, tl.minimum(position, size - 1), 0.0)  # NaN becomes 0, never out of bounds
    low = clamped.to(tl.int32)
    return low, tl.minimum(low + 1, size - 1), clamped - low, tl.where(clamped == position, size / 2, 0.0)


@triton.jit(do_not_specialize=["row_count", "rows_per_frame", "point_count", "camera_count", "height", "width"])
def _sample_kernel(
    features, camera_indices, positions, weights, output, grad_features, grad_positions, grad_weights,
    row_count, rows_per_frame, point_count, camera_count, height, width,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, ROWS: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    channel = tl.arange(0, PADDED_DIM)[None, :]
    row_mask = row < row_count
    output_pointers = output + row[:, None] * DIM + channel
    output_mask = row_mask[:, None] & (channel < DIM)
    # The accumulator of the forward pass, or the output's gradient in the backward pass.
    result = tl.load(output_pointers, output_mask, 0.0) if BACKWARD else tl.zeros((ROWS, PADDED_DIM), tl.float32)
    for point in range(point_count):
        index = row * point_count + point
        camera = tl.load(camera_indices + index, row_mask, -1)
        is_used = (camera >= 0) & (camera < camera_count)
        weight = tl.load(weights + index, is_used, 0.0)[:, None]
        left, right, fraction_x, slope_x = _locate_cells(tl.load(positions + 2 * index, is_used, 0.0), width)
        top, bottom, fraction_y, slope_y = _locate_cells(tl.load(positions + 2 * index + 1, is_used, 0.0), height)
        first_image_row = (row // rows_per_frame * camera_count + camera) * height
        top_start = (first_image_row + top) * width
        bottom_start = (first_image_row + bottom) * width
        head_offset = (row % HEADS)[:, None] * DIM + channel
        mask = is_used[:, None] & (channel < DIM)
        offset_00 = (top_start + left)[:, None] * (HEADS * DIM) + head_offset
        offset_01 = (top_start + right)[:, None] * (HEADS * DIM) + head_offset
        offset_10 = (bottom_start + left)[:, None] * (HEADS * DIM) + head_offset
        offset_11 = (bottom_start + right)[:, None] * (HEADS * DIM) + head_offset
        value_00 = tl.load(features + offset_00, mask, 0.0).to(tl.float32)
        value_01 = tl.load(features + offset_01, mask, 0.0).to(tl.float32)
        value_10 = tl.load(features + offset_10, mask, 0.0).to(tl.float32)
        value_11 = tl.load(features + offset_11, mask, 0.0).to(tl.float32)
        alpha_x = fraction_x[:, None]
        alpha_y = fraction_y[:, None]
        top_value = value_00 + alpha_x * (value_01 - value_00)
        bottom_value = value_10 + alpha_x * (value_11 - value_10)
        sample = top_value + alpha_y * (bottom_value - top_value)
        if BACKWARD:
            grad_sample = result * weight
            tl.store(grad_weights + index, tl.sum(result * sample, 1), row_mask)
            grad_x_pointers = grad_positions + 2 * index
            difference_x = (1 - alpha_y) * (value_01 - value_00) + alpha_y * (value_11 - value_10)
            tl.store(grad_x_pointers, tl.sum(grad_sample * difference_x, 1) * slope_x, row_mask)
            tl.store(grad_x_pointers + 1, tl.sum(grad_sample * (bottom_value - top_value), 1) * slope_y, row_mask)
            tl.atomic_add(grad_features + offset_00, grad_sample * (1 - alpha_x) * (1 - alpha_y), mask, sem="relaxed")
            tl.atomic_add(grad_features + offset_01, grad_sample * alpha_x * (1 - alpha_y), mask, sem="relaxed")
            tl.atomic_add(grad_features + offset_10, grad_sample * (1 - alpha_x) * alpha_y, mask, sem="relaxed")
            tl.atomic_add(grad_features + offset_11, grad_sample * alpha_x * alpha_y, mask, sem="relaxed")
        else:
            result += weight * sample
    if not BACKWARD:
        tl.store(output_pointers, result, output_mask)
