# mypy: allow-untyped-defs
"""3-vector algebra for Triton kernels. A vector is a tuple of three components, each a scalar or a block."""

import triton
import triton.language as tl


@triton.jit
def load_vector(pointer):
    return tl.load(pointer), tl.load(pointer + 1), tl.load(pointer + 2)


@triton.jit
def dot(a, b):
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@triton.jit
def cross(a, b):
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@triton.jit
def multiply_elementwise(a, b):
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@triton.jit
def scale_vector(s, a):
    return s * a[0], s * a[1], s * a[2]


@triton.jit
def add_scaled(s, a, t, b):
    """Return the linear combination s a + t b."""
    return s * a[0] + t * b[0], s * a[1] + t * b[1], s * a[2] + t * b[2]
