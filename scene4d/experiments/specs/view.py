"""The config of `scene4d view`, which writes nothing."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat

from scene4d.experiments.specs.base import CommandConfig, UserPath


class ViewConfig(CommandConfig):
    run: UserPath
    port: Annotated[int, Field(ge=0, le=65535)] | None
    budget: Annotated[int, Field(ge=1000, le=10_000_000)]
    text: str | None
    voxel_size: PositiveFloat
    min_score: Annotated[float, Field(ge=0, lt=1)] | None
    robot_radius: NonNegativeFloat
    device: str
