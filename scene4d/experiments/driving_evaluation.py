"""Scoring a Foundation4D model and writing its results: the end of `train`, and all of `eval` on a driving dataset."""

import dataclasses
import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from pytorch_lightning import Trainer
from pytorch_lightning.loggers import Logger

from scene4d.datamodules.driving.augment import Augmentation
from scene4d.datamodules.driving.camera_order import select_cameras
from scene4d.datamodules.driving.datamodule import DrivingDataModule
from scene4d.datamodules.driving.image_fit import fit_images
from scene4d.datamodules.driving.source import DrivingSource
from scene4d.datamodules.driving.window_datasets import (
    READ_ERRORS,
    TrainingBatchDataset,
    ValidationWindowDataset,
    find_max_window_length,
)
from scene4d.experiments.builders import TrainedModel, build_evaluation_config
from scene4d.experiments.sources import make_source
from scene4d.experiments.specs.trainer import TrainerCommandConfig
from scene4d.experiments.trainer_factory import build_trainer
from scene4d.f4d.baseline import DatasetPriorBaseline
from scene4d.f4d.causal_evaluation import CausalEvaluator
from scene4d.f4d.config import ModelConfig
from scene4d.f4d.evaluation import EvaluationConfig, Evaluator, select_scorable_tasks
from scene4d.f4d.model import Foundation4D
from scene4d.f4d.module import Foundation4DModule
from scene4d.f4d.stages import Stage
from scene4d.io.files import write_metrics
from scene4d.metrics.rendering import load_lpips
from scene4d.report.console import print_metrics
from scene4d.report.page import FigureImage, write_report
from scene4d.training.callbacks.report import FirstWindowFigures
from scene4d.training.distributed import is_global_zero
from scene4d.training.loggers import set_step_offset
from scene4d.training.trainer import translate_trainer_errors
from scene4d.utils.errors import UserError

logger = logging.getLogger(__name__)

_BASELINE_WINDOW_COUNT = 64


class _EvaluationModule(Foundation4DModule):
    """The module of a command's last validation."""

    def on_validation_start(self) -> None:
        super().on_validation_start()
        if self.evaluation.causal and self.evaluator is not None:
            source = self.evaluator.source
            self.evaluator = CausalEvaluator(source, self.evaluation, self.training_data, self.stage.window)

    def cpu(self) -> Self:
        """Stay on the device. Lightning calls this at the end, and would copy every weight to the host."""
        return self


def validate_evaluation_setup(config: TrainerCommandConfig, model: Foundation4D, source: DrivingSource) -> None:
    """Raise now for what would make the evaluation of `model` on `source` fail."""
    if not select_scorable_tasks(model, source.spec):
        raise UserError(
            f"None of the model's tasks {list(model.tasks)} can be scored: its box classes and occupancy grid are not "
            "this dataset's. Rename the classes with data.class_map, or fine-tune it first."
        )
    if config.validation.lpips:
        load_lpips(config.validation.lpips, next(model.parameters()).device)


def evaluate_model(
    config: TrainerCommandConfig,
    output_directory: Path,
    trained: TrainedModel,
    datamodule: DrivingDataModule,
    window_length: int,
    loggers: Sequence[Logger] | None = None,
    step: int = 0,
    figures: Mapping[str, FigureImage] | None = None,
    skip_unreadable: bool = False,
    causal: bool = False,
) -> Foundation4DModule:
    """Validate a model, write `metrics.json` and `report.html`, and return the module, which holds the metrics.

    Args:
        config: The command's config.
        output_directory: The run's directory.
        trained: The model and its training data.
        datamodule: Has the validation source.
        window_length: The window length that the model was trained on.
        loggers: The run's loggers, if it has opened them.
        step: The step at which the metrics are logged.
        figures: Further figures for the report, by caption.
        skip_unreadable: Whether to skip a window with an unreadable file rather than fail.
        causal: Whether each keyframe is predicted from the `window_length` keyframes that end with it. The datamodule's
            windows must then overlap by as many.
    """
    submission_directory = output_directory if is_global_zero() else None
    evaluation = build_evaluation_config(
        config, submission_directory=submission_directory, skip_unreadable=skip_unreadable, causal=causal
    )
    stage = Stage(trains="all", window=window_length)
    module = _EvaluationModule(trained.model, evaluation, stage, training_data=trained.training_data)
    first_window = FirstWindowFigures()
    # The schedule of validations during training does not apply to this Trainer.
    trainer = build_trainer(
        config, output_directory, [first_window], loggers, val_check_interval=None, check_val_every_n_epoch=1
    )
    set_step_offset(trainer.loggers, step)
    with translate_trainer_errors():
        trainer.validate(module, datamodule, verbose=False)

    windows = datamodule.validation_dataset
    assert windows is not None
    scored_tasks = select_scorable_tasks(trained.model, windows.source.spec)
    baseline_metrics = {}
    if config.validation.baseline:
        baseline_metrics = _compute_baseline_metrics(
            config, windows, scored_tasks, trained.model.architecture, trainer, skip_unreadable
        )
    if not trainer.is_global_zero:
        return module
    for trainer_logger in trainer.loggers if baseline_metrics else ():
        trainer_logger.log_metrics(baseline_metrics, 0)
        trainer_logger.save()
    metrics = module.metrics | baseline_metrics
    protocol = _make_protocol(module, windows, scored_tasks)
    write_metrics(output_directory, metrics, protocol)
    title = f"Foundation4D on {protocol.get('dataset', 'driving data')}"
    write_report(output_directory, title, metrics, protocol, {**first_window.figures, **(figures or {})})
    print_metrics(output_directory, metrics)
    return module


def _make_protocol(
    module: Foundation4DModule, windows: ValidationWindowDataset, scored_tasks: Collection[str]
) -> dict[str, Any]:
    model = module.model
    protocol = module.protocol or windows.source.protocol | {"samples": 0}  # empty with trainer.limit_val_batches=0
    protocol = protocol | {
        "tasks": list(scored_tasks),
        "window": windows.window_config.length,
        "overlap": windows.window_config.overlap,
        "image_size": list(model.architecture.image_size),
    }
    if module.evaluation.causal:
        del protocol["overlap"]
        protocol |= {"causal": True, "window": module.stage.window}
    if model.runtime.fp8:
        protocol["fp8"] = True
    if module.evaluation.lpips and "gs" in scored_tasks:
        protocol["lpips"] = module.evaluation.lpips
    if unscored_tasks := [task for task in model.tasks if task not in scored_tasks]:
        protocol["not_scored"] = f"{', '.join(unscored_tasks)}: the dataset's labels are not the model's"
    return protocol


def _fit_baselines(
    config: TrainerCommandConfig, windows: ValidationWindowDataset, tasks: Collection[str], architecture: ModelConfig
) -> dict[tuple[str, ...], DatasetPriorBaseline]:
    """Return a baseline for each set of validation cameras, or none if the training split lacks one of the sets."""
    source = fit_images(make_source(config.data, "train"), architecture.image_fit, architecture.image_size)
    length = min(find_max_window_length([source], hold_out=False), 2)
    window_config = dataclasses.replace(windows.window_config, length=length, hold_out=False)
    batches = TrainingBatchDataset([(source, 1.0)], window_config, augmentation=Augmentation(0, 0))
    samples = [batches[index][0] for index in range(_BASELINE_WINDOW_COUNT)]
    baselines = {}
    for clips in windows.source.group_clips_by_rig():
        names = windows.source.get_camera_names(clips[0])
        matching_samples = []
        for sample in samples:
            sample_names = source.get_camera_names(int(sample.clip))
            if set(names) <= set(sample_names):
                matching_samples.append(select_cameras(sample, [sample_names.index(name) for name in names]))
            elif len(names) == len(sample_names) and set(names).isdisjoint(sample_names):  # another rig's names
                matching_samples.append(sample)
        matching_samples = [item for item in matching_samples if item.camera.lens == matching_samples[0].camera.lens]
        if not matching_samples:
            return {}
        baselines[names] = DatasetPriorBaseline(matching_samples, tasks, config.rig)
    return baselines


def _compute_baseline_metrics(
    config: TrainerCommandConfig,
    windows: ValidationWindowDataset,
    tasks: Collection[str],
    architecture: ModelConfig,
    trainer: Trainer,
    skip_unreadable: bool,
) -> dict[str, float]:
    """Fit `DatasetPriorBaseline` on the training split, and score it on the windows that the model was scored on."""
    baselines = _fit_baselines(config, windows, tasks, architecture)
    if not baselines:
        logger.warning("There is no baseline, since no training clip has the cameras of every validation clip.")
        return {}
    evaluator = Evaluator(windows.source, EvaluationConfig(rig=config.rig))
    scored_window_count = int(sum(trainer.num_val_batches))  # type: ignore[arg-type]
    for index in range(trainer.global_rank, len(windows), trainer.world_size)[:scored_window_count]:
        try:
            batch = windows[index]
        except READ_ERRORS:
            if not skip_unreadable:
                raise
        else:
            evaluator.add_output(baselines[windows.source.get_camera_names(int(batch.clip))].predict_window(batch))
    metrics = evaluator.compute_metrics()
    return {f"baseline_{name}": value for name, value in metrics.items() if name.count("/") == 1}
