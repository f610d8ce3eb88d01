"""The numba decorators of the SLAM and surfel kernels."""

from functools import partial

from scene4d.geometry import se3
from scene4d.utils.jit import jit

# Without `forceinline`, the process that compiles a kernel links other copies of its callees than a process that loads
# it from the cache, and the two round differently.
_jit_fastmath = partial(jit, fastmath=True, error_model="numpy", forceinline=True, no_cfunc_wrapper=True)

kernel = _jit_fastmath(nogil=True)
# For calls that are shorter than releasing and reacquiring the GIL.
kernel_with_gil = _jit_fastmath()
# For functions that only kernels call and that allocate nothing: reference counting would add atomics to inner loops.
kernel_helper = _jit_fastmath(no_cpython_wrapper=True, _nrt=False)
# For a part of a single kernel, so that it is not also compiled on its own.
inline_helper = jit(inline="always")

# `se3.transform_point` as a typed function: the kernels call it so often that inlining its source slows compilation.
transform_point = kernel(getattr(se3.transform_point, "py_func", se3.transform_point))
