"""Foundation4D's datamodule, model and LightningModule from the config of `scene4d train`, also for users' scripts."""

import dataclasses
import logging
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from scene4d.datamodules.driving.augment import Augmentation
from scene4d.datamodules.driving.datamodule import DrivingDataModule
from scene4d.datamodules.driving.mixing import merge_label_specs
from scene4d.datamodules.driving.source import DrivingSource
from scene4d.datamodules.driving.window_datasets import WeightedSources, find_max_window_length
from scene4d.experiments.config.composition import compose_jobs
from scene4d.experiments.config.groups import ConfigGroups
from scene4d.experiments.config.instantiate import instantiate_target
from scene4d.experiments.config.overrides import get_override_key
from scene4d.experiments.sources import make_source, make_sources
from scene4d.experiments.specs.base import matches_key
from scene4d.experiments.specs.train import TrainConfig
from scene4d.experiments.specs.trainer import TrainerCommandConfig
from scene4d.f4d.checkpoints import read_checkpoint
from scene4d.f4d.config import ModelConfig
from scene4d.f4d.evaluation import EvaluationConfig
from scene4d.f4d.finetuning import initialise_from_checkpoint
from scene4d.f4d.heads.extra import ExtraHeads
from scene4d.f4d.losses.weights import LossWeights
from scene4d.f4d.model import Foundation4D
from scene4d.f4d.module import Foundation4DModule
from scene4d.f4d.optimisation import OptimizerConfig, SchedulerConfig
from scene4d.f4d.stages import Stage
from scene4d.f4d.training_data import TrainingData
from scene4d.f4d.vggt import initialise_from_vggt
from scene4d.io.driving import LabelSpec
from scene4d.training.distributed import is_global_zero
from scene4d.utils.errors import UserError

logger = logging.getLogger(__name__)

_COMMAND_ONLY_KEYS = (
    "trainer",
    "callbacks",
    "logger",
    "out",
    "monitor",
    "monitor_mode",
    "checkpoint_every",
    "checkpoint_every_minutes",
    "save_pretrained",
    "loader.global_batch",
    "optimizer.ema_decay",
    "validation.baseline",
)


@dataclass(frozen=True)
class DrivingSplits:
    """The sources of a training run."""

    train: WeightedSources
    validation: DrivingSource

    @property
    def spec(self) -> LabelSpec:
        """The labels of the training sources, which size the model's heads."""
        return merge_label_specs([source.spec for source, _ in self.train])


@dataclass(frozen=True)
class TrainedModel:
    """A model, and the data that its weights have been trained on so far."""

    model: Foundation4D
    training_data: TrainingData


def compose_train_config(*overrides: str, config_dir: Path | str | None = None) -> TrainConfig:
    """Return the config that `scene4d train` has with these overrides, such as `"model=small"`.

    Raises:
        UserError: An override configures the command's own Trainer or run directory, which a script does not have.
    """
    for key in map(get_override_key, overrides):
        if matches_key(key, _COMMAND_ONLY_KEYS):
            raise UserError(f"{key} has no effect in a script, which builds its own Trainer. Leave it out.")
    job = compose_jobs("train", overrides, config_dir=Path(config_dir) if config_dir else None)[0]
    return cast(TrainConfig, job.command_config)


def build_splits(config: TrainConfig) -> DrivingSplits:
    """Open the training and validation splits of `config.data`."""
    return DrivingSplits(make_sources(config.data, "train"), make_source(config.data, "val"))


def build_stages(config: TrainConfig) -> list[Stage]:
    """Return the stages to run. `optimizer.lr` and `optimizer.weight_decay` replace the values of each."""
    overrides: dict[str, Any] = {"learning_rate": config.optimizer.lr, "weight_decay": config.optimizer.weight_decay}
    overrides = {name: value for name, value in overrides.items() if value is not None}
    return [Stage(**(stage.model_dump() | overrides)) for stage in config.get_stages()]


def shorten_default_window(config: TrainConfig, stage: Stage, splits: DrivingSplits) -> Stage:
    """Return `stage` with a window that the longest training clip can fill, unless the user has chosen the window."""
    hold_out = "gs" in stage.select_tasks(config.tasks)
    max_length = find_max_window_length([source for source, _ in splits.train], hold_out)
    if not 1 <= max_length < stage.window or stage.name not in ConfigGroups().list_options("stage"):
        return stage
    default_stage = compose_jobs("train", [f"stage={stage.name}"], complete=False)[0].config["stage"]
    if stage.window != default_stage.get("window"):
        return stage
    if is_global_zero():
        logger.warning(
            "Stage %s trains with stage.window=%d, which is what the longest clip gives.", stage.name, max_length
        )
    return dataclasses.replace(stage, window=max_length)


def build_datamodule(
    config: TrainConfig,
    stage: Stage | None = None,
    splits: DrivingSplits | None = None,
    worker_init_fn: Callable[[int], None] | None = None,
) -> DrivingDataModule:
    """Return the datamodule of `stage`, by default the config's only one, on `splits`, by default the config's."""
    stage = stage or _get_only_stage(config)
    splits = splits or build_splits(config)
    return DrivingDataModule(
        splits.train,
        splits.validation,
        batch_size=config.loader.batch_size,
        augmentation=Augmentation(**config.augmentation.model_dump()),
        seed=zlib.crc32(f"{config.seed} {stage.name}".encode()),  # no stage repeats another's windows
        class_balance=config.loader.class_balance,
        evaluation_window=config.validation.window,
        evaluation_overlap=config.validation.overlap,
        num_workers=config.loader.workers,
        worker_init_fn=worker_init_fn,
    )


def build_model(config: TrainConfig, spec: LabelSpec, load_initial_weights: bool = True) -> TrainedModel:
    """Return the model for the labels `spec`. Without `load_initial_weights` it is random, as for resuming."""
    options = config.model
    pretrained = options.encoder_file or options.pretrained
    if not load_initial_weights or config.checkpoint or config.vggt_file:
        pretrained = False
    architecture = ModelConfig.from_dict(options.model_dump())
    model = Foundation4D(architecture, spec, config.tasks, pretrained, config.seed, build_extra_heads(config))
    model.set_runtime(config.attention, options.recompute, options.compile, cuda_graph=options.cuda_graph)
    training_data = TrainingData()
    if not load_initial_weights:
        return TrainedModel(model, training_data)
    if config.checkpoint:
        checkpoint = read_checkpoint(config.checkpoint)
        training_data = checkpoint.training_data
        report = initialise_from_checkpoint(model, checkpoint, config.class_map)
        summary = f"Starting from {config.checkpoint}. {report}"
    elif config.vggt_file:
        summary = f"Starting from {config.vggt_file}. {initialise_from_vggt(model, config.vggt_file)}"
    elif pretrained:
        summary = f"Starting weights: the encoder from {options.encoder_file or options.encoder}, the rest random."
    else:
        summary = "Starting weights: all random."
    if is_global_zero():
        logger.info(summary)
    return TrainedModel(model, training_data)


def build_module(config: TrainConfig, spec: LabelSpec) -> Foundation4DModule:
    """Return the module of the config's only stage, with a new model for the labels `spec`."""
    return build_stage_module(config, _get_only_stage(config), build_model(config, spec))


def build_stage_module(
    config: TrainConfig,
    stage: Stage,
    initial: TrainedModel,
    module_class: type[Foundation4DModule] = Foundation4DModule,
) -> Foundation4DModule:
    """Return the module that trains `initial.model` in `stage`."""
    scheduler = config.scheduler
    return module_class(
        initial.model,
        build_evaluation_config(config),
        stage,
        LossWeights(**config.loss.model_dump()),
        config.task_weights,
        config.learn_task_weights,
        config.seed,
        OptimizerConfig(instantiate_target(config.optimizer.get_partial_node()), config.optimizer.layer_decay),
        SchedulerConfig(
            instantiate_target(scheduler.get_partial_node()), scheduler.interval, scheduler.frequency, scheduler.monitor
        ),
        initial.training_data,
    )


def build_evaluation_config(config: TrainerCommandConfig, **changes: Any) -> EvaluationConfig:
    """Return the evaluation settings of `train` or `eval`, with `changes` to its fields."""
    evaluation = EvaluationConfig(config.poses, config.tracks, config.rig, config.validation.lpips)
    return dataclasses.replace(evaluation, **changes)


def build_extra_heads(config: TrainerCommandConfig) -> ExtraHeads:
    """Return a factory for each of the user's own heads."""
    return {name: instantiate_target(node | {"_partial_": True}) for name, node in config.extra_heads.items()}


def _get_only_stage(config: TrainConfig) -> Stage:
    stages = build_stages(config)
    if len(stages) > 1:
        raise UserError(f"A module trains one stage, but the config has {[stage.name for stage in stages]}.")
    return stages[0]
