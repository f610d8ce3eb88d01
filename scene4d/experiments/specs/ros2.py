"""The config of `scene4d ros2`."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from scene4d.experiments.specs.base import CommandConfig, UserPath
from scene4d.experiments.specs.freeocc import FreeOccSettings
from scene4d.experiments.specs.map import TRAJECTORY_FILE
from scene4d.experiments.specs.nav2 import FloorPlanSettings
from scene4d.utils.errors import UserError
from scene4d.utils.validation import Schema

_TOKEN = "[A-Za-z_][A-Za-z0-9_]*"  # of a ROS 2 name


def _make_name_validator(pattern: str, example: str) -> AfterValidator:
    def validate_name(name: str) -> str:
        if not re.fullmatch(pattern, name):
            raise ValueError(f"must be a ROS 2 name such as {example}")
        return name

    return AfterValidator(validate_name)


TopicName = Annotated[str, _make_name_validator(f"(~?/)?{_TOKEN}(/{_TOKEN})*", "/camera/image_raw")]
FrameName = Annotated[str, _make_name_validator(r"[^/\s]\S*", "robot1/odom")]


class Ros2Topics(Schema):
    colour: TopicName
    depth: TopicName
    colour_info: TopicName | None
    depth_info: TopicName | None


class Ros2Frames(Schema):
    map: FrameName
    odom: FrameName


class Ros2Config(CommandConfig, FreeOccSettings, FloorPlanSettings):
    OUT_OF_MEMORY_ADVICE = "Raise mapper.spacing, or lower mapper.pixels; if it is the GPU's, set device=cpu."

    out: UserPath | None
    map: UserPath | None
    duration: PositiveFloat | None
    topics: Ros2Topics
    depth_scale: PositiveFloat | None
    depth_registered: bool | None
    frames: Ros2Frames
    node_name: Annotated[str, _make_name_validator(_TOKEN, "scene4d")]
    namespace: Annotated[str, _make_name_validator(f"/|/?{_TOKEN}(/{_TOKEN})*", "/robot1")]
    domain_id: Annotated[int, Field(ge=0, le=232)]  # the ports of a larger one exceed 65535
    distribution: Literal["humble", "iron", "jazzy", "kilted", "lyrical", "rolling"]
    discovery: Literal["localhost", "subnet"]
    publish_interval: NonNegativeFloat
    save_interval: NonNegativeFloat

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.mode != "rgbd":
            raise UserError(f"The ROS 2 node needs depth, so mode must be rgbd, got {self.mode}.")
        if self.frames.map == self.frames.odom:
            raise UserError(f"frames.map and frames.odom must differ, got {self.frames.map} for both.")
        return self

    @property
    def is_read_only(self) -> bool:
        return bool(self.mapper.get("read_only"))

    def get_outputs(self) -> tuple[str, ...]:
        return ("map.safetensors", TRAJECTORY_FILE, "nav2.pgm", "nav2.yaml", "metrics.json", "report.html")

    def get_unused_keys(self) -> dict[str, str]:
        unused = {
            "projection": "in the ROS 2 node, which publishes no voxels",
            "slam.lag": "in the ROS 2 node, which always uses 0",
        }
        if self.is_read_only:
            unused |= dict.fromkeys(("save_interval", "publish_interval", "semantics"), "with mapper.read_only=true")
        if self.depth_registered:
            unused["topics.depth_info"] = "with depth_registered=true"
        return unused
