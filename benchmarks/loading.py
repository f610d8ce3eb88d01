"""The time that training waits for nuScenes windows of the paper's size.

    python -m benchmarks.loading DIR [--step SECONDS]

The loader, its workers and the copy to the device are the real ones. A sleep replaces the model's step.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import torch
from pytorch_lightning import LightningModule

from scene4d.datamodules.driving.datamodule import DataRequirements
from scene4d.datamodules.driving.window_datasets import WindowConfig
from scene4d.experiments.builders import build_datamodule, compose_train_config
from scene4d.experiments.trainer_factory import build_trainer
from scene4d.f4d.stages import get_required_labels


class SleepingModule(LightningModule):
    """Records when each batch arrives."""

    def __init__(self, step_seconds):
        super().__init__()
        self.step_seconds = step_seconds
        self.arrival_times = []
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_index):
        if not batch.images[..., ::64, ::64].any() or not batch.depth.any():  # this also waits for the copy
            raise SystemExit(f"WRONG: batch {batch_index} has no images or no depth.")
        self.arrival_times.append(time.perf_counter())
        time.sleep(self.step_seconds)
        return self.weight.square()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root")
    parser.add_argument("--split", default="mini_val")
    parser.add_argument("--step", type=float, default=0.25, help="shorter than a real step, to drain the prefetch")
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()
    data_overrides = ["data=nuscenes", f"data.root={options.root}", f"data.split={options.split}"]
    config = compose_train_config("model=paper", "tasks=geo_det", *data_overrides)
    windows = WindowConfig(config.model.image_size, config.stage.window, labels=get_required_labels(["geo", "det"]))
    datamodule = build_datamodule(config)
    datamodule.configure(DataRequirements(windows, windows))
    module = SleepingModule(options.step)
    with tempfile.TemporaryDirectory() as directory:
        trainer = build_trainer(
            config,
            Path(directory),
            max_steps=options.steps,
            max_epochs=-1,
            limit_val_batches=0,
            enable_progress_bar=False,
        )
        start = time.perf_counter()
        trainer.fit(module, datamodule)
    wait_seconds = (module.arrival_times[-1] - module.arrival_times[0]) / (options.steps - 1) - options.step
    height, width = config.model.image_size
    print(
        f"{len(os.sched_getaffinity(0))} cores, windows of 6 x {windows.length} at {width} x {height}: the first after "
        f"{module.arrival_times[0] - start:.1f} s, then {1e3 * wait_seconds:.1f} ms between steps of {options.step} s"
    )


if __name__ == "__main__":
    main()
