"""Lossless compression of image-like tensors: a predictive filter on their device, then Zstandard on the CPU."""

from collections.abc import Sequence

import numpy as np
import torch
import zstandard
from jaxtyping import UInt8
from torch import Tensor

_RESIDUAL_OFFSET = 128  # makes the high byte of a small 16-bit residual 0, whatever its sign
# Residuals are noise with a narrow distribution: entropy coding does the work, and a search for matches only costs.
_ZSTD_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6, write_checksum=True)


def compute_residuals(values: Tensor, dimensions: Sequence[int]) -> UInt8[Tensor, " bytes"]:
    """Difference `values` along each of `dimensions`, in wrapping integer arithmetic on their bit patterns.

    `values` has 8 or 16 bits per element. Of 16-bit residuals, all low bytes precede all high bytes.
    """
    is_single_byte = values.element_size() == 1
    residuals = values.view(torch.uint8 if is_single_byte else torch.int16)
    for dimension in dimensions:
        residuals = residuals.diff(dim=dimension, prepend=torch.zeros_like(residuals.narrow(dimension, 0, 1)))
    if is_single_byte:
        return residuals.flatten()
    return (residuals + _RESIDUAL_OFFSET).flatten().view(torch.uint8).view(-1, 2).T.flatten()


def integrate_residuals(
    residual_bytes: UInt8[Tensor, " bytes"], dimensions: Sequence[int], shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """Invert `compute_residuals`, on the device of `residual_bytes`."""
    values = residual_bytes
    if dtype.itemsize == 2:
        low_bytes, high_bytes = residual_bytes.view(2, -1).short()
        values = (high_bytes << 8 | low_bytes) - _RESIDUAL_OFFSET
    values = values.view(*shape)
    for dimension in dimensions:
        values = values.cumsum(dimension, dtype=values.dtype)
    return values.view(dtype)


def compress_bytes(content: UInt8[Tensor, " bytes"]) -> UInt8[Tensor, " compressed"]:
    """Return one Zstandard frame of a CPU tensor. The GIL is released meanwhile."""
    compressor = zstandard.ZstdCompressor(compression_params=_ZSTD_PARAMETERS)
    return _copy_to_tensor(compressor.compress(content.numpy().data))


def decompress_bytes(frame: UInt8[Tensor, " compressed"]) -> UInt8[Tensor, " bytes"]:
    """Invert `compress_bytes`, and check the frame's checksum."""
    return _copy_to_tensor(zstandard.decompress(frame.numpy().data))


def _copy_to_tensor(content: bytes) -> UInt8[Tensor, " bytes"]:
    return torch.from_numpy(np.frombuffer(content, np.uint8).copy())
