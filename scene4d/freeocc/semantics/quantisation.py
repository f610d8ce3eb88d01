"""Dynamic int8 quantisation of a transformer's linear layers, for x86 CPUs.

oneDNN's int8 matrix product has over twice the throughput of float32 with AVX2, and more with VNNI or AMX. bfloat16
would help only the few CPUs that have instructions for it.
"""

import numpy as np
import torch
from torch import Tensor, nn

from scene4d.utils.jit import jit

# Without VNNI, pairs of uint8 x int8 products are summed in int16, which 2 * 255 * 64 does not saturate.
_MAX_WEIGHT = 63
_MAX_ACTIVATION = 127
_ZERO_POINT = 128
_MIN_CHANNEL_COUNT = 256  # a smaller layer takes less time than quantising its input
_MIN_SCALE = 1e-12


class Int8Linear(nn.Module):
    """A linear layer with a scale per output channel for the weights, and a scale per token for the input.

    A few tokens of a vision transformer have far larger activations than the rest, so one scale for the whole input,
    as in torch's own dynamic quantisation, would round the others to zero.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.bias = linear.bias
        weight = linear.weight.detach()
        # Columns are equalised first, so that one with large weights does not set the scale of every row.
        self._column_scales = weight.square().mean(0).sqrt().clamp(min=_MIN_SCALE)
        weight = weight / self._column_scales
        self._row_scales = weight.abs().amax(1).clamp(min=_MIN_SCALE) / _MAX_WEIGHT
        quantised = weight.div_(self._row_scales[:, None]).round_().to(torch.int8)
        self._packed_weight = torch.ops.onednn.qlinear_prepack(quantised, None)
        self._zero_points = torch.zeros(len(weight), dtype=torch.long)
        # (x + z) W - z sum(W) = x W. Given the input's zero point z, oneDNN would compute this sum in every call.
        self._zero_point_correction = -_ZERO_POINT * weight.sum(1) * self._row_scales

    def forward(self, inputs: Tensor) -> Tensor:
        tokens = inputs.detach().flatten(0, -2).contiguous()
        quantised = torch.empty(tokens.shape, dtype=torch.uint8)
        token_scales = torch.empty(len(tokens), 1)
        _quantise_rows(tokens.numpy(), self._column_scales.numpy(), quantised.numpy(), token_scales.numpy())
        outputs = torch.ops.onednn.qlinear_pointwise(
            quantised, 1.0, 0, self._packed_weight, self._row_scales, self._zero_points,
            self._zero_point_correction, 1.0, 0, torch.float32, "none", [], "",
        )  # fmt: skip
        if self.bias is None:
            outputs.mul_(token_scales)
        else:
            torch.addcmul(self.bias, outputs, token_scales, out=outputs)
        return outputs.unflatten(0, inputs.shape[:-1])


def quantise_linear_layers(module: nn.Module) -> None:
    """Replace the large linear layers within `module` by `Int8Linear`, if they are on an x86 CPU with AVX2."""
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return
    has_int8_layer = any(map(_is_quantisable, module.children()))
    for name, child in module.named_children():
        if type(child).__name__ == "GELUTanh" and has_int8_layer:
            setattr(module, name, nn.GELU())  # six times as fast here, and within 0.0005, far below int8's rounding
        elif not isinstance(child, nn.Linear):
            quantise_linear_layers(child)
        elif _is_quantisable(child):
            setattr(module, name, Int8Linear(child))


def _is_quantisable(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and module.weight.is_cpu and min(module.weight.shape) >= _MIN_CHANNEL_COUNT


@jit(nogil=True, fastmath=True)
def _quantise_rows(rows: np.ndarray, column_scales: np.ndarray, quantised: np.ndarray, row_scales: np.ndarray) -> None:
    """Write uint8 `quantised` [N, C] and `row_scales` [N, 1] for `rows * column_scales`, in one pass over memory."""
    scaled = np.empty(rows.shape[1], np.float32)
    scaled_bits = scaled.view(np.int32)
    for row in range(len(rows)):
        for column in range(len(scaled)):
            scaled[column] = rows[row, column] * column_scales[column]
        max_bits = np.int32(0)
        for column in range(len(scaled)):  # magnitudes order like their bit patterns, and this loop compiles to SIMD
            max_bits = max(max_bits, np.int32(scaled_bits[column] & 0x7FFFFFFF))
        scale = np.float32((np.int32(max_bits).view(np.float32) + _MIN_SCALE) / _MAX_ACTIVATION)
        row_scales[row, 0] = scale
        for column in range(len(scaled)):
            quantised[row, column] = np.int32(scaled[column] * (np.float32(1) / scale) + np.float32(_ZERO_POINT + 0.5))
