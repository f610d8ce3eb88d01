"""The config of `scene4d query`."""

from typing import Annotated, Literal

from pydantic import Field, FiniteFloat

from scene4d.experiments.specs.base import CommandConfig, UserPath


class QueryConfig(CommandConfig):
    ALWAYS_RERUNS = True  # the result is printed
    RESUMABLE_KEYS = ("format", "device")
    DISPOSABLE_OUTPUTS = ("occupancy.npz",)  # not written if nothing is found
    OUT_OF_MEMORY_ADVICE = "Choose a larger voxel_size."

    out: UserPath | None
    map: UserPath
    text: str
    voxel_size: Annotated[float, Field(ge=0.005, le=2)]
    min_score: Annotated[float, Field(gt=0, lt=1)]
    robot_radius: Annotated[float, Field(ge=0, le=5)]
    start: Annotated[list[FiniteFloat], Field(min_length=2, max_length=2)] | None
    format: Literal["text", "json"]
    device: str

    def get_outputs(self) -> tuple[str, ...]:
        return ("instances.json", "occupancy.npz", "report.html")
