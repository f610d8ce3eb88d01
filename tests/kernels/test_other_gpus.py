"""Every kernel that runs on other GPUs than Hopper compiles for them, and fits their shared memory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from scene4d import kernels

pytest.importorskip("triton")
# Per block, from the technical specifications in the CUDA programming guide: A100, RTX 30, RTX 40, RTX 50.
MAX_SHARED_KIB = {80: 163, 86: 99, 89: 99, 120: 99}
HOPPER_MODULES = ("attention.hopper.", "attention.triton_flash.")  # see `backends.supports_inference`


def list_launched_kernels():
    root = Path(kernels.__file__).parent
    sources = {".".join(path.relative_to(root).with_suffix("").parts): path.read_text() for path in root.rglob("*.py")}
    launched_names = set(re.findall(r"(\w+)\[.*\]\(", "\n".join(sources.values())))
    return {
        f"{module}.{name}"
        for module, source in sources.items()
        for name in re.findall(r"@triton\.jit[^@]*?def (\w+)", source)
        if name in launched_names and not f"{module}.".startswith(HOPPER_MODULES)
    }


def test_every_kernel_compiles_and_fits_shared_memory():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}  # faster, with the same shared memory
    command = [sys.executable, "-m", "tests.support.ahead_of_time", *map(str, MAX_SHARED_KIB)]

    output = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2])

    for capability, shared_bytes in json.loads(output).items():
        expected_names = {name for name in list_launched_kernels() if int(capability) >= 89 or "fp8" not in name}
        assert shared_bytes.keys() == expected_names
        max_bytes = 1024 * MAX_SHARED_KIB[int(capability)]
        assert not {name: size for name, size in shared_bytes.items() if size > max_bytes}, f"on sm{capability}"
