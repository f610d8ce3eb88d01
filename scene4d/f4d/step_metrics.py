"""The losses and throughput of an optimizer step. They stay on the device until a step is logged."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from scene4d.metrics.accumulator import average_metrics


class StepMetrics:
    """Collects the scalars of the batches of one optimizer step, and averages them over batches and ranks."""

    def __init__(self) -> None:
        self.start(0)

    def start(self, global_step: int) -> None:
        """Reset at the start of training."""
        self._image_count = 0
        self._interval_start = time.perf_counter()
        self._logged_names: set[str] = set()
        self.start_next_step(global_step)

    def start_next_step(self, global_step: int) -> None:
        """Discard the batches of the step that ended at `global_step`."""
        self._previous_step = global_step
        self._batches: list[tuple[tuple[str, ...], Tensor]] = []
        self._step_values: dict[str, Tensor] = {}
        self._reduced: dict[str, float] | None = None

    def add_batch(self, values: Mapping[str, Tensor], image_count: int) -> None:
        """Record the scalars of one batch on this rank."""
        self._batches.append((tuple(values), torch.stack([value.detach().float() for value in values.values()])))
        self._image_count += image_count

    def set_step_values(self, values: dict[str, Tensor]) -> None:
        """Record scalars that exist once per step and are equal on all ranks."""
        self._step_values = values

    def is_step_complete(self, trainer: Trainer) -> bool:
        """Return whether the optimizer has stepped since `start_next_step`, as opposed to accumulating gradients."""
        return trainer.global_step > self._previous_step

    def is_lightning_logging_step(self, trainer: Trainer) -> bool:
        """Return whether Lightning sends the values of `self.log` to the loggers after this step."""
        interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        return interval > 0 and (trainer.global_step % interval == 0 or trainer.should_stop)

    def is_logging_step(self, trainer: Trainer) -> bool:
        """Return whether a step has just ended that Lightning logs, or that is the last."""
        if not self.is_step_complete(trainer) or not trainer.log_every_n_steps:  # type: ignore[attr-defined]
            return False
        return self.is_lightning_logging_step(trainer) or trainer.global_step == trainer.estimated_stepping_batches

    def reduce(self, trainer: Trainer) -> dict[str, float]:
        """Return the step's means, which do not depend on the number of ranks. Every rank must call it."""
        if self._reduced is not None:
            return self._reduced
        local_rows = [dict(zip(names, values.tolist(), strict=True)) for names, values in self._batches]
        rows_by_rank: list[Any] = [local_rows] * trainer.world_size
        if trainer.world_size > 1:  # as objects, since batches of different datasets can have different terms
            torch.distributed.all_gather_object(rows_by_rank, local_rows)
        values = average_metrics(row for rows in rows_by_rank for row in rows)
        values |= {name: float(value) for name, value in self._step_values.items()}

        now = time.perf_counter()
        values["train/images_per_second"] = self._image_count * trainer.world_size / (now - self._interval_start)
        values["train/learning_rate"] = max(group["lr"] for group in trainer.optimizers[0].param_groups)
        self._image_count = 0
        self._interval_start = now
        # Lightning would log the previous value of a term that this step lacks.
        self._reduced = dict.fromkeys(self._logged_names, math.nan) | values
        self._logged_names.update(values)
        return self._reduced


def sum_losses_by_task(values: Mapping[str, float]) -> dict[str, float]:
    """Sum the values named `loss/<task>/<term>` by task."""
    totals: dict[str, float] = defaultdict(float)
    for name, value in values.items():
        if name.startswith("loss/") and name.count("/") == 2 and not math.isnan(value):
            totals[name.split("/")[1]] += value
    return dict(totals)
