"""The config of `scene4d map`."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, StrictBool, model_validator

from scene4d.experiments.specs.base import CommandConfig, UserPath
from scene4d.experiments.specs.freeocc import FreeOccSettings
from scene4d.experiments.specs.recording import RecordingSettings
from scene4d.utils.errors import UserError
from scene4d.utils.validation import Schema

SNAPSHOT_FILE = "snapshot.safetensors"
TRAJECTORY_FILE = "trajectory.txt"
_DEPTH_KEYS = ("depth_scale", "depth_intrinsics", "depth_offset", "topics.depth", "topics.right")
_PRIOR_KEYS = ("odometry_file", "topics.odometry_frame", "topics.imu")


class RoomSettings(Schema):
    seed: NonNegativeInt
    frames: PositiveInt
    width: Annotated[int, Field(ge=16)]


class MapConfig(CommandConfig, FreeOccSettings, RecordingSettings):
    RESUMABLE_KEYS: ClassVar[tuple[str, ...]] = ("view", "save_interval")
    DISPOSABLE_OUTPUTS: ClassVar[tuple[str, ...]] = (SNAPSHOT_FILE,)
    OUT_OF_MEMORY_ADVICE: ClassVar[str] = (
        "Raise mapper.spacing or voxel_size, or lower mapper.pixels; if it is the GPU's, set device=cpu."
    )

    input: str
    out: UserPath | None
    map: UserPath | None
    view: StrictBool | Annotated[int, Field(ge=0, le=65535)] | None
    save_interval: NonNegativeFloat | None
    voxel_size: float
    frame: Literal["trajectory", "floor"]
    classes: list[str] | Literal["all"] | None
    vlm: str | None
    skip_checks: bool
    room: RoomSettings

    @model_validator(mode="after")
    def _validate_label_source(self) -> Self:
        if self.vlm and self.classes is not None:
            raise UserError(f"Set classes={self.classes} or vlm={self.vlm}, not both.")
        return self

    @property
    def is_generated_room(self) -> bool:
        """Whether `input` is the generated room. A directory named `room` takes precedence, unless it is a run's."""
        is_output = Path("room", "config.yaml").exists() or (self.out and self.out.resolve() == Path("room").resolve())
        return self.input == "room" and (bool(is_output) or not Path("room").exists())

    def get_outputs(self) -> tuple[str, ...]:
        exports = ("occupancy.npz", "gaussians.ply", "nav2.pgm", "nav2.yaml", "metrics.json", "report.html")
        return ("map.safetensors", TRAJECTORY_FILE, SNAPSHOT_FILE, *exports)

    def get_inputs(self) -> dict[str, Path]:
        return {key: path for key, path in super().get_inputs().items() if key != "input" or not self.is_generated_room}

    def get_unused_keys(self) -> dict[str, str]:
        unused = self.get_unused_slam_keys()
        if self.is_generated_room:
            pose_keys = () if self.slam.get("trajectory_file") else ("poses", "skip_checks")
            unused |= dict.fromkeys(
                ("frames", "intrinsics", "odometry_file", "topics", *_DEPTH_KEYS, *pose_keys), "with input=room"
            )
        else:
            unused["room"] = "unless input=room"
        slam_class = str(self.slam.get("_target_"))
        if slam_class.startswith("scene4d.") and not slam_class.endswith(".KeyframeSlam"):
            unused |= dict.fromkeys(_PRIOR_KEYS, "unless slam=default")
        if self.mode == "mono":
            unused |= dict.fromkeys(_DEPTH_KEYS, "with mode=mono")
        if not self.semantics and self.map is None:
            unused["classes"] = "with semantics=none"
        return unused
