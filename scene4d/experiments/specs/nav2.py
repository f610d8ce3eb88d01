"""The config of `scene4d nav2`."""

from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, model_validator

from scene4d.experiments.specs.base import CommandConfig, UserPath
from scene4d.utils.errors import UserError
from scene4d.utils.validation import Schema


class FloorPlanSettings(Schema):
    """The keys that `nav2` and `ros2` share."""

    resolution: Annotated[float, Field(gt=0, le=1)] | None
    min_height: PositiveFloat
    max_height: PositiveFloat
    footprint_radius: Annotated[float, Field(ge=0, le=2)]
    robot_radius: Annotated[float, Field(ge=0, le=5)]
    camera_height: PositiveFloat | None

    @model_validator(mode="after")
    def _validate_heights(self) -> Self:
        if self.min_height >= self.max_height:
            raise UserError(f"min_height must be below max_height={self.max_height}, got {self.min_height}.")
        return self

    def get_plan_settings(self) -> dict[str, Any]:
        """Return the arguments of `build_floor_plan`, without those that locate the floor."""
        return self.model_dump(include={"resolution", "min_height", "max_height", "footprint_radius"})


class Nav2Config(CommandConfig, FloorPlanSettings):
    out: UserPath | None
    map: UserPath
    up: Annotated[list[float], Field(min_length=3, max_length=3)] | None

    def get_outputs(self) -> tuple[str, ...]:
        return ("nav2.yaml", "nav2.pgm", "frontiers.json", "report.html")
