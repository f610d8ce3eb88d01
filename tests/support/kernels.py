"""Marks and helpers of the kernel tests."""

import pytest
import torch

from scene4d.kernels.dispatch import HAS_TRITON, INTERPRETED

requires_interpreter = pytest.mark.skipif(not (HAS_TRITON and INTERPRETED), reason="needs Triton's interpreter")
parametrize_backends = pytest.mark.parametrize(
    ("backend", "device"),
    [
        pytest.param("torch", "cpu", id="reference"),
        pytest.param("triton", "cpu", id="interpreted", marks=requires_interpreter),
        pytest.param("triton", "cuda", id="compiled", marks=pytest.mark.gpu),
    ],
)


def make_leaf_tensors(tensors, device="cpu", dtype=torch.float32):
    return [tensor.detach().to(device, dtype).requires_grad_() for tensor in tensors]


def compute_gradients(outputs, inputs):
    """Return the gradients of a seeded random projection of `outputs`."""
    generator = torch.Generator().manual_seed(0)
    loss = sum((output * torch.randn(output.shape, generator=generator).to(output.device)).sum() for output in outputs)
    return torch.autograd.grad(loss, inputs, materialize_grads=True)


def assert_close(actual_tensors, expected_tensors, tolerance):
    """Assert that each tensor's error, relative to its norm, is within `tolerance`. NaN fails."""
    for index, (actual, expected) in enumerate(zip(actual_tensors, expected_tensors, strict=True)):
        assert actual.shape == expected.shape
        actual = actual.detach().cpu().double()
        expected = expected.detach().cpu().double()
        error = float((actual - expected).norm() / expected.norm().clamp(min=0.1))
        assert error <= tolerance, f"tensor {index} has a relative error of {error:.2g}"
