"""Callbacks that collect the figures of `report.html`."""

from typing import Any

import numpy as np
from pytorch_lightning import Callback, Trainer

from scene4d.f4d.step_metrics import sum_losses_by_task
from scene4d.report.driving import draw_window_figures
from scene4d.report.page import FigureImage
from scene4d.report.plots import draw_line_plot

History = list[dict[str, float]]

_STATE_KEY = "Progress"  # stored in checkpoints; Lightning's default would be the class name
_PLOTTED_METRICS = ("depth/abs_rel", "detection/mAP", "detection/NDS", "occupancy/iou", "occupancy/miou", "render/ssim")


class TrainingHistory(Callback):
    """Records each task's loss and the main validation metrics of a stage, which starts after step `first_step`."""

    def __init__(self, first_step: int = 0) -> None:
        self.first_step = first_step
        self.history: History = []

    @property
    def state_key(self) -> str:
        return _STATE_KEY

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = state_dict["history"]

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *arguments: Any, **keywords: Any) -> None:
        if pl_module.step_metrics.is_logging_step(trainer):
            task_losses = sum_losses_by_task(pl_module.step_metrics.reduce(trainer))
            self.history.append({"step": self.first_step + trainer.global_step, **task_losses})

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            metrics = {name: float(pl_module.metrics[name]) for name in _PLOTTED_METRICS if name in pl_module.metrics}
            self.history.append({"step": self.first_step + trainer.global_step, **metrics})


class FirstWindowFigures(Callback):
    """Draws the first validation window that the first rank scores."""

    def __init__(self) -> None:
        self.figures: dict[str, FigureImage] = {}

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, *arguments: Any, **keywords: Any
    ) -> None:
        if outputs is not None and not self.figures and trainer.is_global_zero:
            self.figures = draw_window_figures(outputs, pl_module.model.spec.occupancy_classes)


def get_stored_history(checkpoint: dict[str, Any]) -> History:
    """Return the rows that `TrainingHistory` stored in a Lightning checkpoint."""
    return checkpoint.get("callbacks", {}).get(_STATE_KEY, {}).get("history", [])


def plot_training_curves(history: History) -> dict[str, FigureImage]:
    """Return plots of the losses and of the validation metrics, by caption."""
    names = dict.fromkeys(name for row in history for name in row if name != "step")
    curves = {name: np.array([(row["step"], row[name]) for row in history if name in row]).T for name in names}
    metric_curves = {name: curves.pop(name) for name in _PLOTTED_METRICS if name in curves}
    figures = {}
    if curves:
        figures["Training loss by task"] = draw_line_plot(curves, "step", "loss")
    if metric_curves:
        figures["Validation during training"] = draw_line_plot(metric_curves, "step", "fraction")
    return figures
