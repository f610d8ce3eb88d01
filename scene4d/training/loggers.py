"""The `logger` config group. The CSV logger is always on."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger

from scene4d.utils import signals
from scene4d.utils.errors import import_extra


class _RunLogger(Logger):
    """A logger that serves all the Trainers of a run, one for each stage and one for the last validation."""

    step_offset = 0

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        super().log_metrics(metrics, None if step is None else step + self.step_offset)  # type: ignore[arg-type,safe-super]

    def log_hyperparams(self, *arguments: Any, **keywords: Any) -> None:
        """Ignore the hyperparameters of one stage, since the run's whole config is stored."""


class _CsvLogger(_RunLogger, CSVLogger):  # type: ignore[misc]
    pass


class _TensorBoardLogger(_RunLogger, TensorBoardLogger):  # type: ignore[misc]
    pass


class _WandbLogger(_RunLogger, WandbLogger):  # type: ignore[misc]
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        try:
            super().log_metrics(metrics, step)
        except Exception:
            # Slurm's SIGTERM also ends W&B's service process, which must not prevent saving the checkpoint.
            if not signals.stop_requested.is_set():
                raise


def build_loggers(name: str, output_directory: Path) -> list[Logger]:
    """Return the CSV logger, and the one called `name` if that is `tensorboard` or `wandb`."""
    loggers: list[Logger] = [_CsvLogger(output_directory, name="logs")]
    if name == "tensorboard":
        import_extra("tensorboard", "tensorboard")
        loggers.append(_TensorBoardLogger(output_directory, name="logs", version="", default_hp_metric=False))
    if name == "wandb":  # the job has opened its run, on the first rank
        loggers.append(_WandbLogger(save_dir=output_directory, experiment=import_extra("wandb", "wandb").run))
    return loggers


def set_step_offset(loggers: Iterable[Logger], step_offset: int) -> None:
    """Make the loggers of `build_loggers` add `step_offset` to each step, so that steps count on across stages."""
    for logger in loggers:
        if isinstance(logger, _RunLogger):
            logger.step_offset = step_offset
