"""The config of `scene4d predict`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt, StrictInt, model_validator

from scene4d.experiments.specs.base import CommandConfig, Node, UserPath
from scene4d.f4d.checkpoint_paths import resolve_checkpoint_path
from scene4d.f4d.clips.export.kinds import EXPORT_KINDS, USUAL_EXPORTS
from scene4d.utils.errors import UserError, make_unknown_choice_error
from scene4d.utils.validation import Schema


def _wrap_in_list(value: Any) -> Any:
    """Let `key=a` stand for `key=[a]`."""
    return value if value is None or isinstance(value, list | tuple) else [value]


ImageSide = Annotated[int, Field(ge=2, le=8192)]

_CLIP_OUTPUTS = ("clip.safetensors", "trajectory.txt", "cameras", "actors.json")
_ONLINE_TRACKER_SETTINGS = {"reconnect": False, "interpolate": False, "smooth": False, "min_boxes": 1}


class RenderConfig(Schema):
    cameras: Annotated[list[str] | None, BeforeValidator(_wrap_in_list)]
    times: Annotated[Annotated[list[float], Field(min_length=1)] | None, BeforeValidator(_wrap_in_list)]
    fps: Annotated[float, Field(ge=0.1, le=120)] | None
    shift: tuple[float, float, float]
    zoom: Annotated[float, Field(ge=0.1, le=16)]
    sources: Annotated[int, Field(ge=1, le=64)]


class PredictConfig(CommandConfig):
    RESUMABLE_KEYS = ("device", "compile", "attention")
    # Each clip's windows have fingerprints of their own, so repairing one clip does not invalidate the others.
    RESUMABLE_INPUTS = ("data", "input")
    DISPOSABLE_OUTPUTS = ("stream",)
    OUT_OF_MEMORY_ADVICE = "Lower window or export_points, or raise gaussian_interval, in a new run."

    out: UserPath | None
    checkpoint: UserPath
    data: Node
    tracker: Node
    attention: Literal["auto", "triton", "sdpa", "xformers"]
    device: Annotated[list[str], Field(min_length=1), BeforeValidator(_wrap_in_list)]
    image_size: tuple[PositiveInt, PositiveInt] | None
    compile: bool | Literal["auto"]
    fp8: bool
    clips: Annotated[Annotated[list[StrictInt | str], Field(min_length=1)] | None, BeforeValidator(_wrap_in_list)]
    input: UserPath | None
    camera_height: Annotated[float, Field(gt=0, le=10)]
    field_of_view: Annotated[float, Field(ge=5, le=160)] | None
    input_fps: Annotated[float, Field(ge=0.01, le=1000)] | None
    window: PositiveInt
    overlap: int
    causal: bool
    frames: Literal["all", "keyframes"]
    stride: PositiveInt
    poses: Literal["predicted", "reference"]
    rig: Literal["predicted", "reference"]
    gaussian_interval: NonNegativeFloat
    score: bool
    windows_dir: UserPath | None
    stream: bool
    assembly: Literal["stitch", "stitch_masked", "pose_graph", "pose_graph_motion"]
    motion_weight: NonNegativeFloat | None
    factors_file: UserPath | None
    bundle_adjustment: bool
    export: Annotated[list[str], BeforeValidator(lambda value: _wrap_in_list(value) or [])]
    export_size: tuple[ImageSide, ImageSide] | None
    export_points: PositiveInt
    render: RenderConfig

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        if unknown_names := set(self.export) - {"usual", *EXPORT_KINDS}:
            raise make_unknown_choice_error("export", min(unknown_names), ["usual", *EXPORT_KINDS])
        if self.causal and self.window < 2 and self.poses == "predicted":
            raise UserError(f"causal=true needs window >= 2 to predict motion, got window={self.window}.")
        if not self.causal and not 0 < self.overlap < self.window:
            raise UserError(f"Windows need 0 < overlap < window, got overlap={self.overlap} and window={self.window}.")
        if self.factors_file and self.assembly.startswith("stitch"):
            raise UserError(f"factors_file needs assembly=pose_graph or pose_graph_motion, got {self.assembly}.")
        if self.bundle_adjustment and (self.factors_file or self.assembly.startswith("stitch")):
            raise UserError(
                "bundle_adjustment=true needs assembly=pose_graph or pose_graph_motion, and no factors_file."
            )
        return self

    def get_data_node(self, public: bool = False) -> Node:
        """Return `data`, or the node that reads `input`. With `public`, it is as in `to_public_dict`."""
        if self.input is None:
            return self.to_public_dict()["data"] if public else self.data
        return {
            "domain": "driving",
            "split": "all",
            "_target_": "scene4d.datamodules.driving.dashcam.source.Dashcam",
            "root": self.to_public_dict()["input"] if public else str(self.input),
            "camera_height": self.camera_height,
            "field_of_view": self.field_of_view,
            "frame_rate": self.input_fps,
        }

    def get_tracker_node(self) -> Node:
        """Return `tracker`; with `causal`, without the steps that use later frames."""
        online_settings = _ONLINE_TRACKER_SETTINGS if self.causal else {}
        return {key: online_settings.get(key, value) for key, value in self.tracker.items()}

    def get_inputs(self) -> dict[str, Path]:
        return super().get_inputs() | {"checkpoint": resolve_checkpoint_path(self.checkpoint)}

    def get_outputs(self) -> list[str]:
        outputs = [
            "metrics.json",
            "report.html",
            "detections.json",
            "detections.bin",
            "tracks.json",
            "clips",
            *_CLIP_OUTPUTS,
        ]
        for name in self.export:
            outputs += [EXPORT_KINDS[kind].output_name for kind in (USUAL_EXPORTS if name == "usual" else [name])]
        if self.windows_dir is None:
            outputs.append("windows")
        if self.stream:
            outputs.append("stream")
        return outputs

    def get_unused_keys(self) -> dict[str, str]:
        unused_keys: dict[str, str] = {}
        if self.input is None:
            unused_keys |= dict.fromkeys(("camera_height", "field_of_view", "input_fps"), "without input=")
        else:
            unused_keys |= dict.fromkeys(("data", "score", "frames"), "with input=")
        exports = set(self.export)
        if not exports & {"video", "images"}:
            view_keys = ("render.cameras", "render.times", "render.fps", "render.shift", "render.zoom")
            unused_keys |= dict.fromkeys(view_keys, "without export=[video] or export=[images]")
        elif "video" not in exports and self.render.times:
            unused_keys["render.fps"] = "with render.times and without export=[video]"
        if not exports & {"colmap", "ncore"}:
            unused_keys["export_size"] = "without export=[colmap] or export=[ncore]"
        if not exports & {"usual", "points", "gaussians", "colmap", "ncore"}:
            unused_keys["export_points"] = "without an export of points or Gaussians"
        if self.poses == "reference":
            unused_keys |= dict.fromkeys(
                ("rig", "bundle_adjustment"), "with poses=reference, which places every camera"
            )
        if self.causal:
            offline_keys = ["overlap", "assembly", "motion_weight", "factors_file", "bundle_adjustment"]
            offline_keys += [f"tracker.{name}" for name in (*_ONLINE_TRACKER_SETTINGS, "long_gap")]
            unused_keys |= dict.fromkeys(offline_keys, "with causal=true, which uses no later frame")
        return unused_keys
