"""Compiles the Gluon attention for Hopper without a GPU, and prints each kernel's machine code (SASS) as JSON."""

import json
import subprocess
import tempfile
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from scene4d.kernels.attention.hopper import backward, forward


def disassemble_kernel(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)


def main():
    fake_driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=lambda: 0, get_current_stream=id
    )
    triton.runtime.driver.set_active(fake_driver)
    compiled_kernels = {}
    machine_code = {}

    def make_compile_only_launcher(function, grid):
        def compile_kernel(*arguments, **options):
            compiled_kernels[function] = function.warmup(*arguments, grid=grid, **options)

        return compile_kernel

    with (
        patch.object(JITFunction, "__getitem__", make_compile_only_launcher),
        patch.object(forward, "get_multiprocessor_count", lambda _: 1),
    ):
        for dtype in (torch.bfloat16, torch.float16, torch.float8_e4m3fn):
            is_half_precision = dtype.itemsize == 2
            v = torch.zeros(2, 200, 2, 64, dtype=dtype if is_half_precision else torch.bfloat16)
            q = v.to(dtype)
            logsumexp = torch.zeros(2, 2, 256)
            forward.launch_forward(q, q, v, v, logsumexp, tokens_per_image=100, image_stride=2)
            machine_code[f"forward, {dtype}"] = disassemble_kernel(compiled_kernels[forward._attention_forward_kernel])
            if is_half_precision:
                backward.compute_gradients(v, q, q, v, v, logsumexp, tokens_per_image=100, image_stride=2)
                kernel = compiled_kernels[backward._attention_backward_kernel]
                machine_code[f"backward, {dtype}"] = disassemble_kernel(kernel)
    print(json.dumps(machine_code))


if __name__ == "__main__":
    main()
