"""Compiles the Triton kernels for other GPUs than Hopper without having one, and prints their shared memory as JSON.

python -m tests.support.ahead_of_time CAPABILITY ...

The public functions run on CPU tensors with the settings that need the most shared memory. Their launches are recorded
instead of run, so the arguments and launch options are the real ones.
"""

import json
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from scene4d import kernels
from scene4d.geometry.cameras import Camera
from scene4d.geometry.grids import VoxelGrid
from scene4d.kernels import counting_sort, dispatch

GAUSSIAN_COUNT = 32
FP8_KERNEL = "fp8.triton_gelu._quantise_gelu_kernel"  # `fp8_linear` refuses a GPU before Ada
MIN_FP8_CAPABILITY = 89


def make_ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, requires_grad=dtype.is_floating_point)


def call_every_function():
    qkv = make_ones(1, 2, 2, 16, 3, 16, 128)
    norm = (make_ones(128), make_ones(128))
    positions = make_ones(16, 2, dtype=torch.int64)
    kernels.rope_attention(qkv, norm, norm, positions, grouping="time", backend="triton").sum().backward()

    kernels.resize_features(make_ones(1, 256, 8, 8, dtype=torch.bfloat16), (16, 16), backend="triton")
    samples = (make_ones(1, 16, 8, 4, dtype=torch.int64), make_ones(1, 16, 8, 4, 2), make_ones(1, 16, 8, 4))
    kernels.sample_cameras(make_ones(1, 2, 4, 4, 8, 32), *samples, backend="triton").sum().backward()
    kernels.solve_assignment(make_ones(2, 16, 2048), make_ones(2, 16, dtype=torch.bool), backend="triton")
    with torch.no_grad():
        kernels.fp8_linear(
            make_ones(2, 4096, dtype=torch.bfloat16), make_ones(16, 4096), gelu_first=True, backend="triton"
        )

    means, quaternions, scales = (make_ones(GAUSSIAN_COUNT, size) for size in (3, 4, 3))
    geometry = (means, quaternions, scales, make_ones(GAUSSIAN_COUNT))
    camera = Camera.pinhole(16, 16, 8, 8, 16, 16)
    targets = (torch.ones(16, 16, 3), torch.ones(16, 16))
    fitting = kernels.Fitting(1, (0, 1, 1, 1, 1))
    kernels.fit_gaussians(*geometry, make_ones(GAUSSIAN_COUNT, 3), camera, *targets, fitting, backend="triton")

    with patch.object(counting_sort, "MAX_GAUSSIANS", 0):  # the path of large scenes
        values = make_ones(GAUSSIAN_COUNT, 3)  # more channels cost registers, not shared memory
        kernels.render_gaussians(
            *geometry, values, camera, torch.eye(4)[None], backend="triton"
        ).colour.sum().backward()
        covariances = torch.eye(3).expand(GAUSSIAN_COUNT, 3, 3)
        grid = VoxelGrid((0, 0, 0), 1, (4, 4, 4))
        features = make_ones(GAUSSIAN_COUNT, 512)
        voxels = kernels.gaussians_to_voxels(means, covariances, geometry[3], features, grid, backend="triton")
        voxels.features.sum().backward()


def record_launches():
    """Return the last launch of each kernel, by its name below `scene4d.kernels`."""
    launches = {}

    def make_recorder(function, grid):
        def record(*arguments, **options):
            name = f"{function.fn.__module__}.{function.fn.__name__}".removeprefix("scene4d.kernels.")
            launches[name] = function, grid, arguments, options
            if name == "counting_sort._count_pairs_kernel":
                arguments[3][-1] = 0  # in its summary: no program has skipped its Gaussians

        return record

    with (
        patch.object(JITFunction, "__getitem__", make_recorder),
        patch.object(dispatch, "INTERPRETED", True),  # admits CPU tensors
        patch.object(torch.Tensor, "new_empty", lambda self, *size, **options: self.new_ones(*size, **options)),
    ):
        call_every_function()
    return launches


def compile_launches(launches, capability):
    """Return each kernel's shared memory per block, in bytes."""
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: capability, get_current_stream=id
    )
    triton.runtime.driver.set_active(driver)
    shared_bytes = {}
    for name, (function, grid, arguments, options) in launches.items():
        if name != FP8_KERNEL or capability >= MIN_FP8_CAPABILITY:
            kernel = function.warmup(*arguments, grid=grid, **options)
            assert kernel.metadata.target == target and kernel.asm["cubin"]
            shared_bytes[name] = kernel.metadata.shared
    return shared_bytes


if __name__ == "__main__":
    recorded_launches = record_launches()
    print(json.dumps({capability: compile_launches(recorded_launches, int(capability)) for capability in sys.argv[1:]}))
