"""Fitting one stage of `scene4d train`: its Trainer, its step limit, and resuming or extending its checkpoint."""

import math
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.loggers import Logger

from scene4d.datamodules.driving.datamodule import DrivingDataModule
from scene4d.datamodules.driving.loaders import count_epoch_batches
from scene4d.experiments.builders import TrainedModel, build_stage_module
from scene4d.experiments.specs.train import TrainConfig
from scene4d.experiments.specs.trainer import parse_duration
from scene4d.experiments.trainer_factory import build_trainer
from scene4d.f4d.checkpoints import parse_lightning_checkpoint, read_tensors
from scene4d.f4d.module import Foundation4DModule
from scene4d.f4d.stages import Stage
from scene4d.training.callbacks.best_checkpoint import BestCheckpoint
from scene4d.training.callbacks.ema import ExponentialMovingAverage
from scene4d.training.callbacks.latest_checkpoint import LatestCheckpoint, TimeLimit, is_stage_complete
from scene4d.training.callbacks.report import History, TrainingHistory, get_stored_history
from scene4d.training.fsdp import ShardedModule, ShardedStrategy
from scene4d.training.loggers import build_loggers, set_step_offset
from scene4d.training.monitor import resolve_monitor_mode
from scene4d.training.trainer import translate_trainer_errors
from scene4d.utils.errors import UserError

_MAX_MONITOR_INTERVAL_STEPS = 1000


def get_checkpoint_paths(output_directory: Path, stages: list[Stage]) -> dict[str, Path]:
    """Return each stage's checkpoint by the stage's name. The last stage's is the run's `last.ckpt`."""
    paths = {stage.name: output_directory / "checkpoints" / f"{stage.name}.ckpt" for stage in stages}
    return paths | {stages[-1].name: output_directory / "checkpoints" / "last.ckpt"}


@dataclass
class StageRunner:
    """Fits the stages of a run in turn, and holds what they share.

    Attributes:
        config: The run's config.
        output_directory: The run's directory.
        checkpoint_paths: From `get_checkpoint_paths`.
        trained: The model, which every stage updates in place, and the data that it has been trained on.
        step_count: Optimizer steps of the stages so far.
        history: Losses and validation metrics of the stages so far.
    """

    config: TrainConfig
    output_directory: Path
    checkpoint_paths: dict[str, Path]
    trained: TrainedModel
    step_count: int = 0
    history: History = field(default_factory=list)

    def __post_init__(self) -> None:
        config = self.config
        self.loggers: list[Logger] = build_loggers(config.logger.name, self.output_directory)
        self.saves_checkpoints = config.trainer.enable_checkpointing and not config.trainer.fast_dev_run
        max_time = config.trainer.max_time
        self._time_limit = None if max_time is None else TimeLimit(parse_duration(max_time).total_seconds())
        self.best_checkpoint = None
        if config.monitor and self.saves_checkpoints:
            mode = resolve_monitor_mode(config.monitor, config.monitor_mode, "monitor_mode")
            self.best_checkpoint = BestCheckpoint(self.output_directory / "checkpoints/best.ckpt", config.monitor, mode)

    def build_trainer(self, stage: Stage, datamodule: DrivingDataModule) -> Trainer:
        """Return the stage's Trainer. Without `trainer.max_steps` or `trainer.max_epochs`, it runs `stage.steps`."""
        options = self.config.trainer
        has_epoch_limit = options.max_epochs is not None and options.max_epochs >= 0
        overrides: dict[str, Any] = {"max_time": None, "max_epochs": options.max_epochs if has_epoch_limit else -1}
        if options.max_steps < 0 and not has_epoch_limit:
            overrides["max_steps"] = stage.steps
        if isinstance(options.val_check_interval, float) and options.val_check_interval > 0:  # a fraction of an epoch
            overrides["check_val_every_n_epoch"] = options.check_val_every_n_epoch or 1
        has_validation_schedule = bool(options.val_check_interval or options.check_val_every_n_epoch)
        if not has_validation_schedule:
            overrides["val_check_interval"] = 1  # replaced below; Lightning refuses None without an epoch interval
        callbacks = self._build_callbacks(stage)
        trainer = build_trainer(self.config, self.output_directory, callbacks, self.loggers, True, **overrides)
        if isinstance(options.val_check_interval, str | dict) and trainer.world_size > 1:
            raise UserError(
                f"trainer.val_check_interval={options.val_check_interval} is a duration, which each rank would measure "
                "on its own clock, and so deadlock. Give a number of batches or a fraction of an epoch."
            )
        trainer.accumulate_grad_batches = self._count_batches_per_step(trainer)
        if not has_validation_schedule and not options.fast_dev_run:
            self._set_default_validation_schedule(trainer, datamodule)
        return trainer

    def fit(self, stage: Stage, trainer: Trainer, datamodule: DrivingDataModule) -> None:
        """Train `stage`, from its checkpoint if there is one. A complete stage is only loaded."""
        path = self.checkpoint_paths[stage.name]
        step_limit = _count_steps(trainer, datamodule)
        stored = read_tensors(path) if path.exists() else None
        if stored is not None:
            self._restore_model(stored, path)
            if stored["global_step"] > step_limit:
                raise UserError(
                    f"{path} is at step {stored['global_step']}, beyond this config's limit of {step_limit} steps."
                )
        if self._has_later_checkpoint(stage) or (stored is not None and is_stage_complete(stored, step_limit)):
            self.step_count += step_limit if stored is None else stored["global_step"]
            self.history += get_stored_history(stored or {})
            self.trained = _add_training_data(self.trained, datamodule)
            return

        module_class = ShardedModule if isinstance(trainer.strategy, ShardedStrategy) else Foundation4DModule
        module = build_stage_module(self.config, stage, self.trained, module_class)
        set_step_offset(self.loggers, self.step_count + 1)  # Lightning logs the first update as step 0
        with translate_trainer_errors():
            trainer.fit(module, datamodule, ckpt_path=None if stored is None else path)
        if self.saves_checkpoints and not trainer.global_step:  # Lightning calls no training hook for 0 steps
            trainer.save_checkpoint(path)
        self.trained = TrainedModel(self.trained.model, module.training_data)
        self.step_count += trainer.global_step
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, TrainingHistory):
                self.history += callback.history

    def _build_callbacks(self, stage: Stage) -> list[Callback]:
        config = self.config
        path = self.checkpoint_paths[stage.name] if self.saves_checkpoints else None
        minutes = config.checkpoint_every_minutes
        callbacks: list[Callback] = [TrainingHistory(self.step_count)]
        if config.optimizer.ema_decay is not None:
            callbacks.append(ExponentialMovingAverage(config.optimizer.ema_decay))
        callbacks.append(
            LatestCheckpoint(path, config.checkpoint_every, 60 * minutes if minutes else None, self._time_limit)
        )
        return callbacks + ([self.best_checkpoint] if self.best_checkpoint else [])

    def _count_batches_per_step(self, trainer: Trainer) -> int:
        global_batch = self.config.loader.global_batch
        configured_count = self.config.trainer.accumulate_grad_batches
        if global_batch is None:
            return configured_count
        windows_per_batch = self.config.loader.batch_size * trainer.world_size
        batch_count, remainder = divmod(global_batch, windows_per_batch)
        if remainder:
            raise UserError(
                f"loader.global_batch={global_batch} is no multiple of loader.batch_size x ranks, {windows_per_batch}."
            )
        if configured_count not in (1, batch_count):
            raise UserError(
                f"loader.global_batch={global_batch} accumulates {batch_count} batches, but "
                f"trainer.accumulate_grad_batches={configured_count}. Set only one of them."
            )
        return batch_count

    def _set_default_validation_schedule(self, trainer: Trainer, datamodule: DrivingDataModule) -> None:
        """Validate during training only if something monitors a metric: each epoch, or more often if that is long."""
        batches_per_step = trainer.accumulate_grad_batches
        interval = min(_count_epoch_batches(trainer, datamodule), _MAX_MONITOR_INTERVAL_STEPS * batches_per_step)
        if any(getattr(callback, "monitor", None) for callback in trainer.callbacks):  # type: ignore[attr-defined]
            # A stock callback does not see the validation after training, so it needs one within the stage.
            trainer.val_check_interval = max(min(interval, _count_steps(trainer, datamodule) * batches_per_step), 1)
        elif self.config.monitor or self.config.scheduler.monitor:
            trainer.val_check_interval = max(interval, 1)
        elif trainer.num_sanity_val_steps:
            trainer.val_check_interval = sys.maxsize  # never, but validation stays enabled for the sanity check
        else:
            trainer.limit_val_batches = 0
            trainer.check_val_every_n_epoch = 1  # with any other value, a ModelCheckpoint waits for a validation

    def _has_later_checkpoint(self, stage: Stage) -> bool:
        names = list(self.checkpoint_paths)
        return any(self.checkpoint_paths[name].exists() for name in names[names.index(stage.name) + 1 :])

    def _restore_model(self, stored: dict[str, Any], path: Path) -> None:
        checkpoint = parse_lightning_checkpoint(stored, path)
        checkpoint.validate_labels(self.trained.model.spec, path)
        self.trained.model.load_state_dict(checkpoint.weights)
        self.trained = TrainedModel(self.trained.model, checkpoint.training_data)


def _count_epoch_batches(trainer: Trainer, datamodule: DrivingDataModule) -> int:
    assert datamodule.train_dataset is not None
    return count_epoch_batches(datamodule.train_dataset, trainer)


def _count_steps(trainer: Trainer, datamodule: DrivingDataModule) -> int:
    """Return what `trainer.estimated_stepping_batches` will be once the Trainer has its data."""
    if trainer.limit_train_batches == 0:
        return 0
    limits = [trainer.max_steps] if trainer.max_steps >= 0 else []
    if trainer.max_epochs is not None and trainer.max_epochs >= 0:
        steps_per_epoch = math.ceil(_count_epoch_batches(trainer, datamodule) / trainer.accumulate_grad_batches)
        limits.append(trainer.max_epochs * steps_per_epoch)
    return min(limits)


def _add_training_data(trained: TrainedModel, datamodule: DrivingDataModule) -> TrainedModel:
    assert datamodule.train_dataset is not None
    return TrainedModel(trained.model, trained.training_data.add_sources(datamodule.train_dataset.sampled_sources))
