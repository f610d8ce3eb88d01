"""Check the kernels' results, then time them beside the peer implementations that are installed.

python -m benchmarks.kernel_speed [KERNEL ...] [--only TEXT ...] [--profile]

All inputs are generated. Without a GPU, smaller workloads run on the reference implementations. The exit status is 1
if a scene4d kernel raises an error or exceeds its tolerance.
"""

import argparse
import importlib
import sys
import traceback
from pathlib import Path

import torch

from benchmarks.kernels.case import HAS_GPU
from benchmarks.timing import measure_call, measure_matmul_throughput, measure_memory_bandwidth, print_profile

KERNELS = sorted(path.stem for path in Path(__file__).with_name("kernels").glob("*.py") if path.stem != "case")


def print_roofline(work, baseline_ms):
    """Print the lower bound on the time: the larger of the memory time and the arithmetic time."""
    bandwidth = measure_memory_bandwidth()
    throughput = measure_matmul_throughput(work.precision)
    bound_ms = 1e3 * max(work.byte_count / bandwidth, work.flop_count / throughput)
    memory = f"{work.byte_count / 1e6:.0f} MB at {bandwidth / 1e9:.0f} GB/s"
    arithmetic = f"{work.flop_count / 1e9:.2f} GFLOP at {throughput / 1e12:.3g} TFLOP/s ({work.precision})"
    print(f"  {'roofline':28}{bound_ms:9.3f} {bound_ms / baseline_ms:6.2f}   {memory}, {arithmetic}")


def run_case(case, profile):
    """Print one line per implementation, and return whether those of scene4d were correct."""
    has_passed = True
    baseline_ms = float("nan")
    for index, (name, function) in enumerate(case.implementations.items()):
        is_scene4d = name.startswith("scene4d")
        try:
            timing = measure_call(function)
            error = case.compute_error(timing.result)
        except Exception as exception:
            print(f"  {name:28} FAILED: {exception!r:.300}")
            has_passed &= not is_scene4d
            continue
        if index == 0:
            baseline_ms = timing.median_ms
        if is_scene4d and not error <= case.tolerance:
            has_passed = False
            name += " (WRONG)"
        figures = f"{timing.median_ms:9.3f} {timing.median_ms / baseline_ms:6.2f} {timing.peak_mib:7.0f}"
        print(f"  {name:28}{figures} {timing.first_s:6.1f} {error:8.1e}")
        if is_scene4d and profile and HAS_GPU:
            print_profile(function)
    print_roofline(case.work, baseline_ms)
    return has_passed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernels", nargs="*", help=f"any of {', '.join(KERNELS)}; all by default")
    parser.add_argument("--only", nargs="+", default=[""], help="only the cases whose title contains one of these")
    parser.add_argument("--profile", action="store_true", help="list scene4d's slowest GPU kernels in each case")
    options = parser.parse_args()
    if unknown_names := set(options.kernels) - set(KERNELS):
        parser.error(f"unknown kernel '{unknown_names.pop()}'; choose from {', '.join(KERNELS)}")
    cases = [
        (title, make_case)
        for name in options.kernels or KERNELS
        for title, make_case in importlib.import_module(f"benchmarks.kernels.{name}").iterate_cases()
        if any(text in title for text in options.only)
    ]
    if not cases:
        parser.error(f"no case matches --only {' '.join(options.only)}")
    sys.stdout.reconfigure(line_buffering=True)
    hardware = torch.cuda.get_device_name() if HAS_GPU else f"CPU, {torch.get_num_threads()} threads"
    print(hardware, "torch", torch.__version__)
    print(f"{'ms':>39} {'ratio':>6} {'MiB':>7} {'1st s':>6} {'error':>8}")
    has_passed = True
    for title, make_case in cases:
        print(title)
        torch.manual_seed(0)
        try:
            has_passed &= run_case(make_case(), options.profile)
        except Exception:
            traceback.print_exc(limit=-3)
            has_passed = False
    return int(not has_passed)


if __name__ == "__main__":
    sys.exit(main())
