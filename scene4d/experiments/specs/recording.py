"""The keys that describe a recording, which `map` and `inspect` share."""

from pydantic import PositiveFloat, PositiveInt

from scene4d.experiments.specs.base import UserPath
from scene4d.utils.validation import Schema


class FrameSettings(Schema):
    """The arguments of a slice."""

    start: int | None
    stop: int | None
    stride: PositiveInt | None


class PoseSettings(Schema):
    """The arguments of `PoseConvention`, which validates the names. None is its default."""

    axes: str | None
    direction: str | None
    units: PositiveFloat | str | None
    quaternion_order: str | None
    mount: list[float] | None
    time_offset: float | None


class TopicSettings(Schema):
    colour: str | None
    depth: str | None
    right: str | None
    imu: str | None
    world_frame: str | None
    odometry_frame: str | None


class RecordingSettings(Schema):
    """The arguments of `open_recording`."""

    frames: FrameSettings
    intrinsics: list[float] | None
    depth_scale: PositiveFloat | None
    depth_intrinsics: list[float] | None
    depth_offset: int | None
    odometry_file: UserPath | None
    poses: PoseSettings
    topics: TopicSettings
