"""The config of `scene4d train`."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    ConfigDict,
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    model_validator,
)

from scene4d.experiments.specs.base import Node, UserPath
from scene4d.experiments.specs.model import AugmentationConfig, LossConfig, ModelGroupConfig
from scene4d.experiments.specs.trainer import TrainerCommandConfig
from scene4d.training.monitor import TASK_BY_METRIC_PREFIX, resolve_monitor_mode
from scene4d.utils.errors import UserError, make_unknown_choice_error
from scene4d.utils.validation import Schema

_TASKS = ("geo", "det", "occ", "gs")
_RESERVED_STAGE_NAMES = ("last", "best", "latest")


class StageConfig(Schema):
    """One stage of the `stage` group."""

    name: Annotated[str, Field(pattern=r"^[\w-]+$")]
    trains: Literal["perception", "gaussians", "all"]
    steps: NonNegativeInt
    learning_rate: PositiveFloat
    encoder_rate: NonNegativeFloat
    weight_decay: NonNegativeFloat
    window: PositiveInt
    max_stride: NonNegativeFloat


Stages = Annotated[
    Annotated[StageConfig, Tag("one stage")] | Annotated[dict[str, StageConfig], Tag("several stages")],
    Discriminator(lambda value: "several stages" if isinstance(value, dict) and "name" not in value else "one stage"),
]


class TargetConfig(Schema):
    """A `_target_` whose arguments are the keys that the subclass does not declare."""

    model_config = ConfigDict(extra="allow")

    target: str = Field(alias="_target_")

    def get_partial_node(self) -> Node:
        """Return the node that `instantiate_target` turns into a factory."""
        return {"_target_": self.target, **(self.model_extra or {}), "_partial_": True}


class OptimizerGroupConfig(TargetConfig):
    """The `optimizer` group."""

    lr: PositiveFloat | None = None
    weight_decay: NonNegativeFloat | None = None
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    ema_decay: Annotated[float, Field(gt=0, lt=1)] | None = None


class SchedulerGroupConfig(TargetConfig):
    """The `scheduler` group."""

    interval: Literal["step", "epoch"] = "step"
    frequency: PositiveInt = 1
    monitor: str | None = None


class TrainLoaderConfig(Schema):
    """The key `loader`."""

    batch_size: PositiveInt
    global_batch: PositiveInt | None
    workers: NonNegativeInt | None
    class_balance: Annotated[float, Field(ge=0, le=1)] = 0.0


class TrainConfig(TrainerCommandConfig):
    """See `configs/train.yaml`."""

    RESUMABLE_KEYS: ClassVar[tuple[str, ...]] = (
        *TrainerCommandConfig.RESUMABLE_KEYS,
        "model.compile",
        "model.cuda_graph",
        "model.recompute",
        "checkpoint_every",
        "checkpoint_every_minutes",
        "trainer.max_time",
        "monitor",
        "monitor_mode",
    )
    # A corrupt image may be replaced, and a resumed run does not read its initial weights again.
    RESUMABLE_INPUTS: ClassVar[tuple[str, ...]] = ("data", "checkpoint", "vggt_file", "model")
    DISPOSABLE_OUTPUTS: ClassVar[tuple[str, ...]] = ("logs", "checkpoints")
    OUT_OF_MEMORY_ADVICE: ClassVar[str] = (
        "Run it again with model.recompute=true model.compile=false, which resumes; or start a new run from "
        "checkpoint=RUN with a lower loader.batch_size, stage.window or model.image_size."
    )

    seed: int
    class_map: dict[str, str | None] | None
    vggt_file: UserPath | None
    model: ModelGroupConfig
    tasks: list[str]
    stage: Stages
    optimizer: OptimizerGroupConfig
    scheduler: SchedulerGroupConfig
    checkpoint_every: NonNegativeInt
    checkpoint_every_minutes: NonNegativeFloat | None
    monitor: str | None
    monitor_mode: Literal["auto", "min", "max"]
    save_pretrained: bool
    loader: TrainLoaderConfig
    augmentation: AugmentationConfig
    task_weights: dict[str, NonNegativeFloat]
    learn_task_weights: bool
    loss: LossConfig

    @model_validator(mode="before")
    @classmethod
    def _refuse_ckpt_path(cls, values: Any) -> Any:
        if isinstance(values, dict) and "ckpt_path" in values:
            raise UserError(
                f"Unknown key 'ckpt_path' ({values['ckpt_path']}). The same command with the same out= resumes a run, "
                "and checkpoint=FILE starts a new one from its weights."
            )
        return values

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        if self.checkpoint and self.vggt_file:
            raise UserError(f"Give checkpoint= or vggt_file=, not both; got {self.checkpoint} and {self.vggt_file}.")
        for task in self.task_weights.keys() - {*_TASKS, *self.extra_heads}:
            raise make_unknown_choice_error("key of task_weights", task, [*_TASKS, *self.extra_heads])
        names = [stage.name for stage in self.get_stages()]
        if not names:
            raise UserError(f"stage holds no stage that trains tasks={self.tasks}.")
        if len(set(names)) < len(names) or set(names[:-1]) & set(_RESERVED_STAGE_NAMES):
            raise UserError(f"Stages need different names, other than {', '.join(_RESERVED_STAGE_NAMES)}; got {names}.")
        if self.monitor is not None:
            self._validate_monitor(self.monitor)
        return self

    def get_stages(self) -> list[StageConfig]:
        """Return the stages to run. Of several, those that exist only for Gaussians need that task."""
        if isinstance(self.stage, StageConfig):
            return [self.stage]
        return [stage for stage in self.stage.values() if "gs" in self.tasks or stage.trains == "perception"]

    def get_outputs(self) -> Iterable[str]:
        outputs = ["metrics.json", "report.html", "checkpoints", "logs"]
        outputs += ["detections.json", "detections.bin"] if "det" in self.tasks else []
        return outputs + (["pretrained"] if self.save_pretrained else [])

    def get_unused_keys(self) -> dict[str, str]:
        unused_keys = dict.fromkeys(("trainer.limit_test_batches", "trainer.limit_predict_batches"), "in training")
        if self.monitor is None:
            unused_keys["monitor_mode"] = "without monitor="
        if self.checkpoint is None:
            unused_keys["class_map"] = "without checkpoint="
        if self.checkpoint or self.vggt_file:
            unused_keys["model.encoder_file"] = "with checkpoint= or vggt_file="
        if self.optimizer.lr is not None:
            unused_keys |= dict.fromkeys(("stage.learning_rate", "stage.*.learning_rate"), "with optimizer.lr")
        return unused_keys

    def is_extension(self, key: str, old_value: Any, new_value: Any) -> bool:
        """A higher limit extends the last stage. An earlier stage cannot grow, since later ones started from it."""
        last_stage = self.get_stages()[-1]
        if not isinstance(self.stage, StageConfig):
            is_last_stage = any(
                key == f"stage.{name}.steps" and stage is last_stage for name, stage in self.stage.items()
            )
            return is_last_stage and new_value > old_value
        if key == "trainer.max_steps":
            old_value, new_value = (last_stage.steps if value < 0 else value for value in (old_value, new_value))
        is_limit = key in ("stage.steps", "trainer.max_steps", "trainer.max_epochs")
        return is_limit and old_value is not None and new_value is not None and 0 <= old_value < new_value

    def _validate_monitor(self, metric: str) -> None:
        prefix = metric.partition("/")[0]
        if not self.trainer.enable_checkpointing or self.trainer.limit_val_batches == 0:
            raise UserError(
                f"monitor={metric} needs trainer.enable_checkpointing=true and trainer.limit_val_batches > 0."
            )
        if prefix not in self.extra_heads and TASK_BY_METRIC_PREFIX.get(prefix) not in self.tasks:
            prefixes = [name for name, task in TASK_BY_METRIC_PREFIX.items() if task in self.tasks]
            raise UserError(
                f"monitor={metric} is not a validation metric of tasks={self.tasks}, whose names start with "
                f"{', '.join(f'{name}/' for name in [*prefixes, *self.extra_heads])}."
            )
        resolve_monitor_mode(metric, self.monitor_mode, "monitor_mode")
