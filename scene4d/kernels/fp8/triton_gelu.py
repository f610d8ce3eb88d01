# mypy: allow-untyped-defs
"""GELU, the row scale and FP8 quantisation in one pass. Inductor's version takes two, and evaluates erf in both."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def launch_quantise_gelu(matrix: Tensor, quantised: Tensor, scales: Tensor, max_value: float) -> None:
    """Fill `quantised` [rows, k] and `scales` [rows, 1] from GELU of `matrix`; each row peaks at `max_value`."""
    row_count, width = matrix.shape
    if row_count:
        padded_width = triton.next_power_of_2(width)
        with torch.cuda.device_of(matrix):
            _quantise_gelu_kernel[(row_count,)](matrix, quantised, scales, max_value, width, padded_width)


@triton.jit
def _quantise_gelu_kernel(
    matrix, quantised, scales, MAX_VALUE: tl.constexpr, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, PADDED_WIDTH)
    x = tl.load(matrix + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    # GELU(x) = max(x, 0) - |x| Q(|x|), with Q the normal tail. The quartic fit of log2 Q keeps GELU within 2e-5.
    abs_x = tl.minimum(tl.abs(x), 6.0)
    tail = tl.exp2((((0.003865298 * abs_x - 0.04407453) * abs_x - 0.4680225) * abs_x - 1.147368) * abs_x - 1.00048)
    gelu = tl.maximum(x, 0.0) - abs_x * tail
    scale = tl.maximum(tl.max(tl.abs(gelu), 0), 1e-12) / MAX_VALUE
    tl.store(quantised + row * WIDTH + column, gelu * (1 / scale), column < WIDTH)
    tl.store(scales + row, scale)
