"""Wall-clock timing that synchronises with the GPU, so that launch overhead and host synchronisations count."""

import statistics
import time
from functools import cache, partial
from typing import NamedTuple

import torch

_BATCH_COUNT = 5


class Timing(NamedTuple):
    result: object
    first_s: float  # includes any compilation
    median_ms: float
    peak_mib: float  # GPU memory in addition to what was allocated before, results included


def _synchronise():
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def _time_calls(function, call_count=1):
    """Return the mean seconds per call."""
    _synchronise()
    start = time.perf_counter()
    for _ in range(call_count):
        function()
    _synchronise()
    return (time.perf_counter() - start) / call_count


def measure_call(function, seconds=0.3):
    """Time `function` by the median of five batches that take about `seconds` in all, or of three slower calls."""
    first_s = _time_calls(function)
    results = []
    peak_mib = float("nan")
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
    second_s = _time_calls(lambda: results.append(function()))
    if torch.cuda.is_available():
        peak_mib = (torch.cuda.max_memory_allocated() - initial_bytes) / 2**20
    if second_s > seconds:
        times = [second_s, _time_calls(function), _time_calls(function)]
    else:
        batch_size = max(int(seconds / _BATCH_COUNT / second_s), 1)
        times = [_time_calls(function, batch_size) for _ in range(_BATCH_COUNT)]
    return Timing(results[0], first_s, statistics.median(times) * 1e3, peak_mib)


@cache
def measure_memory_bandwidth():
    """Return the bytes per second that a copy far larger than any cache reads and writes."""
    source = torch.rand(1 << 28, device="cuda") if torch.cuda.is_available() else torch.rand(1 << 26)
    return 2e3 * source.nbytes / measure_call(partial(torch.empty_like(source).copy_, source), 0.05).median_ms


@cache
def measure_matmul_throughput(precision):
    """Return the FLOP/s of a large matmul in `precision`: float32, tf32 or bfloat16. A CPU always uses float32."""
    if torch.cuda.is_available():
        dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
        matrix = torch.randn(8192, 8192, device="cuda", dtype=dtype)
    else:
        matrix = torch.randn(1024, 1024)
    previous_precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if precision == "tf32" and matrix.is_cuda else "highest")
    milliseconds = measure_call(lambda: matrix @ matrix, 0.05).median_ms
    torch.set_float32_matmul_precision(previous_precision)
    return 2e3 * len(matrix) ** 3 / milliseconds


def print_profile(function, rows=8):
    """Print the `rows` GPU kernels that take the most time in one call of `function`."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _time_calls(function)
    events = sorted(profile.key_averages(), key=lambda event: -event.self_device_time_total)
    print(f"      GPU busy for {sum(event.self_device_time_total for event in events) / 1e3:.3f} ms")
    for event in events[:rows]:
        print(f"      {event.self_device_time_total / 1e3:8.3f} ms {event.count:3}x {event.key[:60]}")
