"""Argument checks, and the choice between a kernel's Triton and reference implementations."""

import importlib.util
import os
from typing import Literal

import torch
from torch import Tensor

from scene4d.utils.errors import UserError, make_unknown_choice_error

Backend = Literal["auto", "triton", "torch"]
HAS_TRITON = importlib.util.find_spec("triton") is not None
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_BACKENDS = ("auto", "triton", "torch")


def should_use_triton(backend: str, tensor: Tensor) -> bool:
    """Return whether `backend` selects Triton for `tensor`. `auto` does wherever Triton can run compiled."""
    if backend not in _BACKENDS:
        raise make_unknown_choice_error("kernel backend", backend, _BACKENDS)
    is_supported = HAS_TRITON and tensor.dtype != torch.float64
    if backend == "triton" and not (is_supported and (tensor.is_cuda or INTERPRETED)):
        raise UserError(
            "backend=triton needs Triton installed, a CUDA device, and float32 or half precision; "
            f"got {tensor.dtype} on {tensor.device}, and Triton is {'' if HAS_TRITON else 'not '}installed."
        )
    return backend == "triton" or (backend == "auto" and is_supported and tensor.is_cuda)


def get_compute_dtype(tensor: Tensor) -> torch.dtype:
    """Return float64 for a float64 `tensor`, and float32 otherwise."""
    return torch.promote_types(tensor.dtype, torch.float32)


def check_shape(name: str, tensor: Tensor, *shape: int | str) -> None:
    """Raise ValueError unless the argument `name` has `shape`, in which a string matches any size."""
    if tensor.shape == shape:
        return
    size_pairs = zip(tensor.shape, shape, strict=False)
    fixed_sizes = [(actual, expected) for actual, expected in size_pairs if not isinstance(expected, str)]
    if tensor.ndim != len(shape) or any(actual != expected for actual, expected in fixed_sizes):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(tensor.shape)}.")


def ceil_divide(numerator: int, denominator: int) -> int:
    """`triton.cdiv` for host code, without importing Triton or paying for its constexpr wrapper on each launch."""
    return -(-numerator // denominator)
