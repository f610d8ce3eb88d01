"""What the kernel benchmarks share. Each has an `iterate_cases()` that yields (title, `BenchmarkCase` factory)."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
UNTUNED = "not tuned on"  # in the title of each size that played no part in choosing the kernels' parameters
rand = partial(torch.rand, device=DEVICE)
randn = partial(torch.randn, device=DEVICE)
tensor = partial(torch.tensor, device=DEVICE)


class MinimumWork(NamedTuple):
    """The least that any implementation must do, for the roofline bound."""

    flop_count: float
    byte_count: float  # each input read once, and each output written once
    precision: str = "float32"  # the fastest arithmetic that is allowed: float32, tf32 or bfloat16


class BenchmarkCase(NamedTuple):
    implementations: dict[str, Callable]  # the first is the baseline; only names that start with "scene4d" can fail
    compute_error: Callable  # of an implementation's result
    tolerance: float  # for scene4d's error
    work: MinimumWork


def count_bytes(*tensors):
    return sum(item.nbytes for item in tensors)


def is_peer_available(module_name):
    return HAS_GPU and importlib.util.find_spec(module_name) is not None


def compute_relative_error(actual_tensors, expected_tensors):
    """Return the largest relative L2 error among the pairs of tensors."""
    errors = [
        (actual.float() - expected.float()).norm() / expected.float().norm()
        for actual, expected in zip(actual_tensors, expected_tensors, strict=True)
    ]
    return torch.stack(errors).max().item()


def run_passes(function, inputs, grad_outputs):
    """Return the outputs of `function()`, followed by the gradients of `inputs` if `grad_outputs` is given."""
    with torch.set_grad_enabled(grad_outputs is not None):
        outputs = list(function())
    return outputs + list(torch.autograd.grad(outputs, inputs, grad_outputs)) if grad_outputs else outputs
