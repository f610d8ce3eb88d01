"""Time and peak memory of Foundation4D with every head, on a generated street and random weights.

    python -m benchmarks.foundation4d --forward 4 48 --stages short long --modes default fp8 eager

`fp8` applies to the forward pass, and `compiled` compiles training at any size. `eager` is the same model in plain
PyTorch, without Triton or compilation; each mode's outputs and gradients are first checked against it. The labels have
the paper's sizes: 12 box classes, and 10 classes on a 600 x 300 x 40 grid.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.timing import print_profile
from scene4d.datamodules.driving.window_datasets import load_window, split_held_out_frames
from scene4d.datamodules.driving.windows import Window
from scene4d.datamodules.generated.street import Streets
from scene4d.experiments.config.composition import compose_jobs
from scene4d.f4d.config import TASKS, ModelConfig
from scene4d.f4d.losses.weights import LossWeights
from scene4d.f4d.model import Foundation4D
from scene4d.f4d.module import Foundation4DModule
from scene4d.f4d.prediction import Prediction
from scene4d.f4d.stages import Stage, get_required_labels
from scene4d.geometry.grids import VoxelGrid
from scene4d.io.driving import DrivingSample, LabelSpec
from scene4d.kernels import dispatch

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
SPEC = LabelSpec(
    box_classes=tuple(f"box {index}" for index in range(12)),
    box_range=(-108, -108, -3, 150, 108, 5),
    occupancy_classes=tuple(f"voxel {index}" for index in range(10)),
    grid=VoxelGrid((-20, -30, -3), 0.2, (600, 300, 40)),
)
TOLERANCES = {"default": 0.05, "compiled": 0.05, "fp8": 0.2}  # of the relative difference from `eager`
_GRADIENT_STRIDE = 101  # between the compared elements of each gradient
_TIMESTAMP_COUNT = 8


class TimedResult(NamedTuple):
    seconds: float
    result: Any


@contextmanager
def use_mode(mode: str, model: Foundation4D, config: dict) -> Iterator[None]:
    attention = "sdpa" if mode == "eager" else config["attention"]
    compile = {"eager": False, "compiled": True}.get(mode, config["model"]["compile"])
    model.set_runtime(attention, config["model"]["recompute"], compile, fp8=mode == "fp8")
    with patch.object(dispatch, "HAS_TRITON", dispatch.HAS_TRITON and mode != "eager"):
        yield


def time_call(function: Callable[[], object]) -> TimedResult:
    start = time.perf_counter()
    result = function()
    if HAS_GPU:
        torch.cuda.synchronize()
    return TimedResult(time.perf_counter() - start, result)


def print_timing(name: str, function: Callable[[], object], options: argparse.Namespace) -> None:
    """Print the median time and peak memory. The accuracy checks have already compiled what sizes share."""
    if HAS_GPU:
        torch.cuda.reset_peak_memory_stats()
    durations = [time_call(function).seconds for _ in range(options.repeats)]
    peak = f", peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB" if HAS_GPU else ""
    listed = " ".join(f"{seconds:.2f}" for seconds in durations)
    print(f"{name}: {statistics.median(durations):.2f} s ({listed}){peak}", flush=True)
    if options.profile and HAS_GPU:
        print_profile(function, options.profile)


def compare_with_eager(name: str, results: dict[str, TimedResult]) -> bool:
    """Print each mode's first call, which includes compiling, and its error. Return whether all are in tolerance."""
    expected = results["eager"].result
    are_all_close = True
    for mode, (seconds, actual) in results.items():
        if mode == "eager":
            continue
        errors = {key: ((actual[key] - value).norm() / value.norm()).item() for key, value in expected.items()}
        is_close = all(error <= TOLERANCES[mode] for error in errors.values())
        are_all_close &= is_close
        listed = ", ".join(f"{key} {error:.1e}" for key, error in errors.items())
        verdict = "" if is_close else " WRONG"
        print(f"{name}, {mode}: first call {seconds:.1f} s; from eager: {listed}{verdict}", flush=True)
    return are_all_close


def print_worst_gradients(parameters: dict[str, Tensor], gradients_by_mode: dict[str, Tensor]) -> None:
    sample_counts = [len(range(0, parameter.numel(), _GRADIENT_STRIDE)) for parameter in parameters.values()]
    expected = gradients_by_mode.pop("eager")
    for mode, actual in gradients_by_mode.items():
        errors = [(part.norm() / expected.norm()).item() for part in (actual - expected).split(sample_counts)]
        for error, name in sorted(zip(errors, parameters, strict=True), reverse=True)[:5]:
            print(f"  {mode}: {error:.1e} of the error is in {name}")


def make_street_window(size: tuple[int, int]) -> DrivingSample:
    window = Window(0, tuple(range(0, 2 * _TIMESTAMP_COUNT, 2)), held_out=(3, 2 * _TIMESTAMP_COUNT))
    sample = load_window(Streets(lens="ftheta"), window, size, get_required_labels(["gs"]))
    sample = split_held_out_frames(sample, window).to(DEVICE)
    labels = torch.randint(1, 11, (_TIMESTAMP_COUNT, *SPEC.grid.shape), dtype=torch.uint8, device=DEVICE)
    return sample.replace(occupancy=labels * (torch.rand(labels.shape, device=DEVICE) < 0.05))


def make_unlabelled_batch(sample: DrivingSample, timestamp_count: int) -> DrivingSample:
    window = sample.replace(depth=None, semantics=None, boxes=None, occupancy=None, held_out=None)
    window = window.select_timestamps([index % _TIMESTAMP_COUNT for index in range(timestamp_count)])
    window.label_times = 0.2 * torch.arange(timestamp_count, device=DEVICE)
    window.times = window.label_times[:, None] + sample.times[0]
    return DrivingSample.stack([window])


def run_forward(model: Foundation4D, batch: DrivingSample) -> Prediction:
    with torch.inference_mode(), torch.autocast(DEVICE, torch.bfloat16, HAS_GPU):
        return model.eval()(batch)


def compute_checked_outputs(model: Foundation4D, batch: DrivingSample) -> dict[str, Tensor]:
    """Return the outputs that depend on the input even in an untrained model."""
    tokens = []
    with model.aggregator.register_forward_hook(lambda *call: tokens.append(call[2][-1][..., ::16, :].float())):
        dense = run_forward(model, batch).dense
    return {"tokens": tokens[0], "log depth": dense.depth.log() - dense.depth.log().mean(), "points": dense.points}


def benchmark_forward(model: Foundation4D, sample: DrivingSample, config: dict, options: argparse.Namespace) -> bool:
    modes = [mode for mode in options.modes if mode != "compiled"]
    results = {}
    for mode in dict.fromkeys([*modes, "eager"]):
        with use_mode(mode, model, config):
            results[mode] = time_call(partial(compute_checked_outputs, model, make_unlabelled_batch(sample, 4)))
    is_correct = compare_with_eager("forward, 6 x 4", results)
    del results
    for mode in modes:
        with use_mode(mode, model, config):
            for timestamp_count in options.forward:
                forward = partial(run_forward, model, make_unlabelled_batch(sample, timestamp_count))
                print_timing(f"forward, 6 x {timestamp_count}, {mode}", forward, options)
    return is_correct


def benchmark_stage(
    model: Foundation4D, sample: DrivingSample, stage: Stage, config: dict, options: argparse.Namespace
) -> bool:
    module = Foundation4DModule(model, None, stage, LossWeights(lpips=0)).train()
    named_parameters = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    parameters = list(named_parameters.values())
    window = sample.select_timestamps(list(range(stage.window)))
    batch = DrivingSample.stack([window] * config["loader"]["batch_size"])
    name = f"training step, stage {stage.name}, 6 x {stage.window}"
    modes = [mode for mode in options.modes if mode != "fp8"]

    def run_backward() -> Tensor:
        torch.manual_seed(0)
        module.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, HAS_GPU):
            loss = module.balance(module.compute_losses(batch))
        loss.backward()
        return loss.detach()

    def sample_gradients() -> dict[str, Tensor]:
        loss = run_backward()
        gradients = torch.cat([parameter.grad.flatten()[::_GRADIENT_STRIDE] for parameter in parameters])
        return {"loss": loss, "gradients": gradients}

    results = {}
    for mode in dict.fromkeys([*modes, "eager"]):
        with use_mode(mode, model, config):
            results[mode] = time_call(sample_gradients)
    is_correct = compare_with_eager(name, results)
    if not is_correct:
        print_worst_gradients(named_parameters, {mode: timed.result["gradients"] for mode, timed in results.items()})
    optimizer = torch.optim.AdamW(parameters, 1e-6, fused=True)
    optimizer.step()  # allocates its state

    def run_step() -> None:
        run_backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, error_if_nonfinite=True)
        optimizer.step()

    for mode in modes:
        with use_mode(mode, model, config):
            print_timing(f"{name}, {mode}", run_step, options)
    module.zero_grad()
    return is_correct


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--forward", type=int, nargs="*", default=[], metavar="TIMESTAMPS")
    parser.add_argument("--stages", nargs="*", default=[])
    parser.add_argument("--modes", nargs="+", default=["default"], choices=[*TOLERANCES, "eager"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--profile", type=int, default=0, metavar="ROWS", help="list the slowest GPU kernels")
    parser.add_argument("--memory", type=float, metavar="GIB", help="limit PyTorch's GPU memory")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="overrides of `scene4d train`")
    options = parser.parse_args()
    config = compose_jobs("train", ["model=paper", "stage=all", *options.set])[0].config
    torch.set_float32_matmul_precision("high")
    if options.memory:
        torch.cuda.set_per_process_memory_fraction(options.memory * 2**30 / torch.cuda.mem_get_info()[1])
    model = Foundation4D(ModelConfig.from_dict(config["model"]), SPEC, TASKS).to(DEVICE)
    for name, parameter in model.named_parameters():
        if name.endswith("gamma"):  # at its initial LayerScale, an error in a block would go unnoticed
            parameter.data.fill_(0.3)
    sample = make_street_window(model.architecture.image_size)
    device_name = torch.cuda.get_device_name() if HAS_GPU else "CPU"
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    print(f"{device_name}, torch {torch.__version__}, {parameter_count / 1e6:.0f}M parameters")
    checks = [benchmark_forward(model, sample, config, options)] if options.forward else []
    checks += [
        benchmark_stage(model, sample, Stage(**config["stage"][name]), config, options) for name in options.stages
    ]
    return int(not all(checks))


if __name__ == "__main__":
    sys.exit(main())
