"""Time per step of a training config, through Lightning and with data loading, for each `--modes` override list.

python -m benchmarks.training_step experiment=kitti_mini data.root=DIR --modes "" model.cuda_graph=false
"""

import argparse
import time
from contextlib import ExitStack

import torch
from pytorch_lightning import Callback, Trainer

from scene4d.experiments.builders import build_datamodule, build_module, compose_train_config

HAS_GPU = torch.cuda.is_available()
_PROFILED_STEP_COUNT = 4


class StepTimer(Callback):
    """Measures the steps between `first_step` and `last_step`, and then optionally profiles a few more."""

    def __init__(self, first_step: int, last_step: int, profile_row_count: int) -> None:
        self.first_step = first_step
        self.last_step = last_step
        self.profile_row_count = profile_row_count
        self.times: list[float] = []
        self.image_count = 0
        self._exit_stack = ExitStack()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_index) -> None:
        self.image_count = batch.times.numel()
        if trainer.global_step in (self.first_step, self.last_step):
            if HAS_GPU:
                torch.cuda.synchronize()
            self.times.append(time.perf_counter())
        if self.profile_row_count and trainer.global_step == self.last_step:
            profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
            self._profile = self._exit_stack.enter_context(profile)

    def on_train_end(self, trainer, module) -> None:
        if not self.profile_row_count:
            return
        torch.cuda.synchronize()
        self._exit_stack.close()
        events = sorted(self._profile.key_averages(), key=lambda event: -event.self_device_time_total)
        scale = 1e-3 / _PROFILED_STEP_COUNT
        print(f"  GPU busy for {scale * sum(event.self_device_time_total for event in events):.1f} ms per step")
        for event in events[: self.profile_row_count]:
            call_count = event.count // _PROFILED_STEP_COUNT
            print(f"  {scale * event.self_device_time_total:6.2f} ms {call_count:4}x {event.key[:150]}")


def benchmark_mode(mode: str, options: argparse.Namespace) -> None:
    config = compose_train_config(*options.overrides, *mode.split())
    datamodule = build_datamodule(config)
    module = build_module(config, datamodule.spec)
    timer = StepTimer(options.warmup, options.warmup + options.steps, options.profile if HAS_GPU else 0)
    trainer = Trainer(
        devices=1,
        precision="bf16-mixed" if HAS_GPU else "32-true",
        max_steps=timer.last_step + _PROFILED_STEP_COUNT,
        gradient_clip_val=1.0,
        limit_val_batches=0,
        callbacks=[timer],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if HAS_GPU:
        torch.cuda.reset_peak_memory_stats()
    trainer.fit(module, datamodule)
    seconds = (timer.times[1] - timer.times[0]) / options.steps
    memory = f", {torch.cuda.max_memory_reserved() / 2**30:.1f} GiB reserved" if HAS_GPU else ""
    print(f"{mode or 'default'}: {seconds:.3f} s per step of {timer.image_count} images{memory}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="overrides of `scene4d train`")
    parser.add_argument("--modes", nargs="+", default=[""], help="further overrides for each measurement")
    parser.add_argument("--warmup", type=int, default=15, help="steps before the measurement")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--profile", type=int, default=0, metavar="ROWS", help="list the slowest GPU kernels")
    options = parser.parse_args()
    torch.set_float32_matmul_precision("high")
    for mode in options.modes:
        benchmark_mode(mode, options)


if __name__ == "__main__":
    main()
