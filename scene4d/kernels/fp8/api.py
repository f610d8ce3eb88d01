"""The public FP8 linear layer. Under `torch.compile`, quantising the inputs fuses into the preceding operation."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from scene4d.kernels.dispatch import Backend, should_use_triton
from scene4d.utils.errors import UserError

E4M3_MAX = torch.finfo(torch.float8_e4m3fn).max


def fp8_linear(
    inputs: Float[Tensor, "*batch k"],
    weight: Float[Tensor, "n k"],
    bias: Float[Tensor, " n"] | None = None,
    *,
    gelu_first: bool = False,
    backend: Backend = "auto",
) -> Float[Tensor, "*batch n"]:
    """Apply a linear layer with each token and each row of `weight` quantised to e4m3, for inference.

    The result is bfloat16 on a GPU. The CPU emulates the quantisation, slowly. With `gelu_first`, GELU is applied to
    `inputs` first, fused with their quantisation.
    """
    if inputs.is_cuda:
        capability = torch.cuda.get_device_capability(inputs.device)
        if capability < (8, 9) or any(size % 16 for size in weight.shape):
            raise UserError(
                "fp8 needs compute capability (8, 9) or later (Ada, Hopper) and widths that are multiples of 16; "
                f"got {capability} and a weight of shape {list(weight.shape)}."
            )
    tokens = inputs.flatten(0, -2)
    if gelu_first and should_use_triton(backend, inputs):
        tokens_fp8, token_scales = _quantise_gelu(tokens)
    else:
        tokens_fp8, token_scales = _quantise_rows(F.gelu(tokens) if gelu_first else tokens)
    weight_fp8, weight_scales = _quantise_rows(weight)
    if not inputs.is_cuda:
        dequantised_inputs = (tokens_fp8.float() * token_scales).view(inputs.shape)
        return F.linear(dequantised_inputs, weight_fp8.float() * weight_scales, bias)
    bias = None if bias is None else bias.bfloat16()
    product = torch._scaled_mm(
        tokens_fp8, weight_fp8.T, token_scales, weight_scales.T, bias, out_dtype=torch.bfloat16, use_fast_accum=True
    )
    return product.unflatten(0, inputs.shape[:-1])


def _quantise_rows(matrix: Float[Tensor, "rows k"]) -> tuple[Tensor, Float[Tensor, "rows 1"]]:
    """Return e4m3 values and float32 scales, whose product approximates `matrix`."""
    scales = matrix.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / E4M3_MAX
    return (matrix * scales.reciprocal()).to(torch.float8_e4m3fn), scales


@torch.library.custom_op("scene4d::rounded_gelu", mutates_args=())
def _quantise_gelu(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """`_quantise_rows(F.gelu(matrix))` in one Triton kernel."""
    from scene4d.kernels.fp8.triton_gelu import launch_quantise_gelu

    outputs = _allocate_outputs(matrix)
    launch_quantise_gelu(matrix.contiguous(), *outputs, E4M3_MAX)
    return outputs


def _allocate_outputs(matrix: Tensor) -> tuple[Tensor, Tensor]:
    quantised = matrix.new_empty(matrix.shape, dtype=torch.float8_e4m3fn)
    scales = matrix.new_empty(matrix.shape[0], 1, dtype=torch.float32)
    return quantised, scales


_quantise_gelu.register_fake(_allocate_outputs)
