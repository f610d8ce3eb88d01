"""`monitor=`: the checkpoint with the best value of a validation metric."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from scene4d.f4d.checkpoints import read_tensors
from scene4d.io.files import atomic_write
from scene4d.training.monitor import MonitorMode
from scene4d.utils.errors import make_unknown_choice_error

logger = logging.getLogger(__name__)

_MONITOR_KEY = "monitor"  # the checkpoint's entry that holds the metric's name and value


class BestCheckpoint(Callback):
    """Saves `path` after each validation that improves `metric`.

    The best value is stored in that file, so it carries over stages, restarts and moved directories.
    """

    def __init__(self, path: Path, metric: str, mode: MonitorMode) -> None:
        self.path = path
        self.metric = metric
        self.mode = mode
        self._best_value = math.inf if mode == "min" else -math.inf
        self._is_saving = False
        stored = read_tensors(path).get(_MONITOR_KEY, {}) if path.exists() else {}
        if stored.get("metric") == metric and stored.get("mode") == mode:
            self._best_value = stored["value"]

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or not self._record_improvement(trainer.callback_metrics):
            return
        self._is_saving = True
        try:
            trainer.save_checkpoint(self.path)
        finally:
            self._is_saving = False

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._is_saving:
            checkpoint[_MONITOR_KEY] = self._get_record()

    def add_final_result(self, metrics: Mapping[str, float], last_path: Path) -> None:
        """Copy the checkpoint `last_path` if its `metrics` are the best. Call it on the first rank only."""
        if self._record_improvement(metrics):
            checkpoint = read_tensors(last_path) | {_MONITOR_KEY: self._get_record()}
            with atomic_write(self.path) as temporary_path, temporary_path.open("wb") as file:
                torch.save(checkpoint, file)
        if self.path.exists():
            logger.info("The best %s, %.4g, is that of %s.", self.metric, self._best_value, self.path)

    def _record_improvement(self, metrics: Mapping[str, Any]) -> bool:
        if self.metric not in metrics:
            raise make_unknown_choice_error("monitor", self.metric, metrics)
        value = float(metrics[self.metric])
        is_better = value < self._best_value if self.mode == "min" else value > self._best_value
        if is_better:
            self._best_value = value
        return is_better

    def _get_record(self) -> dict[str, Any]:
        return {"metric": self.metric, "mode": self.mode, "value": self._best_value}
