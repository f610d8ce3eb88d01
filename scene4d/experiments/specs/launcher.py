"""The `launcher` and `search` config groups, which every command has."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt, field_validator

from scene4d.utils.validation import Schema


class LocalLauncherConfig(Schema):
    name: Literal["local"]
    gpus: list[NonNegativeInt] | None = None
    jobs: PositiveInt | None = None

    @field_validator("gpus")
    @classmethod
    def _validate_gpus(cls, gpus: list[int] | None) -> list[int] | None:
        if gpus and len(set(gpus)) < len(gpus):
            raise ValueError("must be a list of distinct GPU indices")
        return gpus


class SlurmLauncherConfig(Schema):
    """Further keys are parameters of submitit's `SlurmExecutor`, which validates them."""

    model_config = ConfigDict(extra="allow")

    name: Literal["slurm"]
    max_requeues: NonNegativeInt
    sbatch: dict[str, Any]
    signal_delay_s: NonNegativeInt | None = None
    cpus_per_task: PositiveInt | None = None
    setup: list[str] | None = None


LauncherConfig = Annotated[LocalLauncherConfig | SlurmLauncherConfig, Field(discriminator="name")]


class SearchConfig(Schema):
    sampler: Literal["tpe", "random"]
    metric: str | None = None
    direction: Literal["minimize", "maximize"] | None = None
    trials: Annotated[int, Field(ge=1, le=10_000)]
    parallel: PositiveInt | None = None
    seed: NonNegativeInt
