"""`scene4d train`: fit Foundation4D stage by stage, then validate it."""

from pathlib import Path

from scene4d.experiments.builders import (
    build_datamodule,
    build_model,
    build_splits,
    build_stage_module,
    build_stages,
    shorten_default_window,
)
from scene4d.experiments.driving_evaluation import evaluate_model, validate_evaluation_setup
from scene4d.experiments.specs.train import TrainConfig
from scene4d.experiments.stage_runner import StageRunner, get_checkpoint_paths
from scene4d.f4d.module import Foundation4DModule
from scene4d.metrics.rendering import load_lpips
from scene4d.training.callbacks.report import plot_training_curves
from scene4d.training.distributed import is_global_zero
from scene4d.utils.signals import ignore_signals_except_from_parent


def run(config: TrainConfig, output_directory: Path) -> None:
    stages = build_stages(config)
    checkpoint_paths = get_checkpoint_paths(output_directory, stages)
    is_resuming = any(path.exists() for path in checkpoint_paths.values())

    splits = build_splits(config)
    stages = [shorten_default_window(config, stage, splits) for stage in stages]
    datamodules = [build_datamodule(config, stage, splits, ignore_signals_except_from_parent) for stage in stages]

    initial = build_model(config, splits.spec, load_initial_weights=not is_resuming)
    validate_evaluation_setup(config, initial.model, splits.validation)
    for stage, datamodule in zip(stages, datamodules, strict=True):  # any stage's error comes before the first step
        module = build_stage_module(config, stage, initial)
        datamodule.configure(module.get_data_requirements())
        _load_loss_networks(module)

    runner = StageRunner(config, output_directory, checkpoint_paths, initial)
    for stage, datamodule in zip(stages, datamodules, strict=True):
        trainer = runner.build_trainer(stage, datamodule)
        runner.fit(stage, trainer, datamodule)

    module = evaluate_model(
        config,
        output_directory,
        runner.trained,
        datamodules[-1],
        stages[-1].window,
        loggers=runner.loggers,
        step=runner.step_count,
        figures=plot_training_curves(runner.history),
        skip_unreadable=True,
    )
    if is_global_zero() and runner.best_checkpoint:
        runner.best_checkpoint.add_final_result(module.metrics, checkpoint_paths[stages[-1].name])
    if is_global_zero() and config.save_pretrained:
        module.save_pretrained(output_directory / "pretrained")


def _load_loss_networks(module: Foundation4DModule) -> None:
    if "gs" in module.tasks and module.loss_weights.lpips:
        load_lpips("vgg", module.device)
