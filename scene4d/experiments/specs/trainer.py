"""The config groups that `train` and `eval` share: `trainer`, `callbacks`, `logger` and `validation`."""

from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, StrictBool, StrictInt, field_validator

from scene4d.experiments.specs.base import CommandConfig, Node, UserPath
from scene4d.f4d.checkpoint_paths import resolve_checkpoint_path
from scene4d.utils.validation import Schema

AttentionBackend = Literal["auto", "triton", "sdpa", "xformers"]
PoseSource = Literal["predicted", "reference"]
BatchLimit = Annotated[StrictInt, Field(ge=0)] | NonNegativeFloat  # a count, or a fraction of the batches
StepLimit = Annotated[int, Field(ge=-1)]
Duration = str | dict[str, float]  # DD:HH:MM:SS, or the arguments of a timedelta


def parse_duration(duration: Duration) -> timedelta:
    """Convert a duration in one of Lightning's formats. Raise `ValueError` for any other."""
    try:
        if isinstance(duration, dict):
            return timedelta(**duration)
        days, hours, minutes, seconds = map(int, duration.split(":"))
        return timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
    except (TypeError, ValueError, OverflowError):
        raise ValueError("must be DD:HH:MM:SS or a mapping such as {hours: 12}") from None


class TrainerConfig(Schema):
    """The arguments of Lightning's Trainer. The defaults are Lightning's, and apply to a key deleted with `~`."""

    accelerator: str | Node = "auto"
    strategy: str | Node = "auto"
    devices: StrictInt | list[int] | str = "auto"
    num_nodes: PositiveInt = 1
    precision: StrictInt | str | None = None
    logger: StrictBool | Node | list[Node] | None = None
    callbacks: Node | list[Node] | None = None
    fast_dev_run: StrictBool | NonNegativeInt = False
    max_epochs: StepLimit | None = None
    min_epochs: NonNegativeInt | None = None
    max_steps: StepLimit = -1
    min_steps: NonNegativeInt | None = None
    max_time: Duration | None = None
    limit_train_batches: BatchLimit | None = None
    limit_val_batches: BatchLimit | None = None
    limit_test_batches: BatchLimit | None = None
    limit_predict_batches: BatchLimit | None = None
    overfit_batches: BatchLimit = 0.0
    val_check_interval: BatchLimit | Duration | None = None
    check_val_every_n_epoch: PositiveInt | None = None
    num_sanity_val_steps: StepLimit = 2
    log_every_n_steps: NonNegativeInt = 50
    enable_checkpointing: bool = True
    enable_progress_bar: bool = True
    enable_model_summary: bool = True
    accumulate_grad_batches: PositiveInt = 1
    gradient_clip_val: NonNegativeFloat | None = None
    gradient_clip_algorithm: Literal["norm", "value"] | None = None
    deterministic: bool | Literal["warn"] | None = None
    benchmark: bool | None = None
    inference_mode: bool = True
    use_distributed_sampler: bool = True
    profiler: Literal["simple", "advanced", "pytorch"] | Node | None = None
    detect_anomaly: bool = False
    barebones: bool = False
    plugins: Node | list[Node] | None = None
    sync_batchnorm: bool = False
    reload_dataloaders_every_n_epochs: NonNegativeInt = 0
    default_root_dir: UserPath | None = None
    enable_autolog_hparams: bool = True
    model_registry: str | None = None

    @field_validator("max_time")
    @classmethod
    def _validate_duration(cls, duration: Duration | None) -> Duration | None:
        if duration is not None:
            parse_duration(duration)
        return duration


class LoggerConfig(Schema):
    """The `logger` group. Only `wandb` has keys besides the name."""

    name: Literal["csv", "tensorboard", "wandb"]
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    tags: tuple[str, ...] = ()
    offline: bool = False
    log_model: bool = False


class ValidationConfig(Schema):
    """The key `validation`."""

    window: PositiveInt | None
    overlap: PositiveInt
    lpips: Literal["alex", "vgg"] | None
    baseline: bool


class TrainerCommandConfig(CommandConfig):
    """The keys of every command that runs a Trainer."""

    RESUMABLE_KEYS: ClassVar[tuple[str, ...]] = (
        "loader.workers",
        "trainer.enable_progress_bar",
        "trainer.enable_model_summary",
        "trainer.log_every_n_steps",
        "trainer.profiler",
        "trainer.detect_anomaly",
    )
    DISPOSABLE_OUTPUTS: ClassVar[tuple[str, ...]] = ("logs",)

    out: UserPath | None
    checkpoint: UserPath | None
    data: Node
    attention: AttentionBackend
    extra_heads: dict[str, Node]
    trainer: TrainerConfig
    callbacks: dict[str, Node | None]
    logger: LoggerConfig
    poses: PoseSource
    tracks: PoseSource
    rig: PoseSource
    validation: ValidationConfig

    def get_inputs(self) -> dict[str, Path]:
        inputs = super().get_inputs()
        if self.checkpoint is not None:  # a Hugging Face name stands for its current snapshot
            inputs["checkpoint"] = resolve_checkpoint_path(self.checkpoint)
        return inputs

    @field_validator("extra_heads", "callbacks", mode="before")
    @classmethod
    def _validate_targets(cls, nodes: Any) -> Any:
        if nodes is None:
            return {}
        is_mapping = isinstance(nodes, dict)
        if not is_mapping or not all(
            node is None or (isinstance(node, dict) and "_target_" in node) for node in nodes.values()
        ):
            raise ValueError("must give each name a _target_, as in NAME._target_=MODULE.CLASS")
        return nodes
