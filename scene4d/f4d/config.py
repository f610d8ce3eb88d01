"""The settings that determine the shape of a Foundation4D model."""

from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from scene4d.utils.errors import UserError, make_unknown_choice_error

TASKS = ("geo", "det", "occ", "gs")
PATCH_SIZE = 14  # pixels along the side of an encoder patch; an aggregator patch is twice as large
SCENE_SCALE_M = 40.0  # the paper's fixed unit for depths, points and translations
_MAX_IMAGE_SIDE = 4200
_MAX_MATCHING_LEVELS = 4
_OPTIONAL_COUNTS = ("denoising_groups", "image_queries", "encoder_taps")  # 0 disables these
_CHOICES = {
    "image_fit": ("stretch", "crop", "pad"),
    "cross_attention": ("factorised", "global"),
    "pose_layout": ("rig_ego", "per_image"),
    "lifting": ("deformable", "lss"),
    "depth_parametrisation": ("direct", "focal", "ground"),
}


@dataclass(frozen=True)
class ModelConfig:
    """The architecture. The defaults are the paper's, and `configs/model/paper.yaml` describes each field.

    Field names are keys in checkpoints. A new field must default to the behaviour of checkpoints that lack it.
    """

    image_size: tuple[int, int] = (1036, 1036)  # height, width
    encoder: str = "vit_large_patch14_reg4_dinov2.lvd142m"
    encoder_options: dict[str, Any] | None = None  # keyword arguments of timm.create_model
    layers: int = 16  # each is an image block followed by a view or time block
    heads: int = 16
    layer_scale: float = 0.01
    cross_attention: str = "factorised"
    pose_layout: str = "rig_ego"
    pose_width: int = 2048
    pose_blocks: int = 4
    pose_passes: int = 4
    dpt_width: int = 256
    semantics: bool = True
    decoder_width: int = 256  # of the FPN and of the detection and occupancy decoders
    deformable: bool = True
    queries: int = 900
    detection_layers: int = 6
    denoising_groups: int = 5
    detection_2d: bool = True
    lifting: str = "deformable"
    bev_layers: int = 3
    cubemap_size: int = 256

    encoder_taps: int = 0
    time_embedding: bool = False
    matching_levels: int = 2
    depth_parametrisation: str = "direct"
    image_skip: bool = False
    image_queries: int = 0
    radial_heading: bool = False
    ego_motion: bool = False
    image_fit: str = "stretch"

    def __post_init__(self) -> None:
        self._validate_image_size()
        for field in fields(self):
            if field.type is int:
                self._validate_count(field.name)
        if self.layers % 2:
            raise UserError(f"model.layers must be even, since view and time layers alternate, got {self.layers}.")
        if self.matching_levels > _MAX_MATCHING_LEVELS:
            raise UserError(f"model.matching_levels must be <= {_MAX_MATCHING_LEVELS}, got {self.matching_levels}.")
        if self.image_queries and not self.detection_2d:
            raise UserError(f"model.image_queries={self.image_queries} needs model.detection_2d=true.")
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise make_unknown_choice_error(f"model.{name}", getattr(self, name), choices)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Build from the `model` config group or a checkpoint's entry, ignoring keys that are not fields."""
        field_values = {field.name: values[field.name] for field in fields(cls) if field.name in values}
        field_values["image_size"] = tuple(field_values["image_size"])
        return cls(**field_values)

    def _validate_image_size(self) -> None:
        multiple = 2 * PATCH_SIZE
        has_invalid_side = any(side % multiple or not 0 < side <= _MAX_IMAGE_SIDE for side in self.image_size)
        if len(self.image_size) != 2 or has_invalid_side:
            raise UserError(
                f"model.image_size must be [height,width] in multiples of {multiple} up to {_MAX_IMAGE_SIDE}, "
                f"got {list(self.image_size)}."
            )

    def _validate_count(self, name: str) -> None:
        value = getattr(self, name)
        minimum = 0 if name in _OPTIONAL_COUNTS else 1
        if not isinstance(value, int) or value < minimum:
            raise UserError(f"model.{name} must be an integer >= {minimum}, got {value!r}.")
        multiple = 16 if name == "dpt_width" else 32
        if name.endswith("_width") and value % multiple:
            raise UserError(f"model.{name} must be a multiple of {multiple}, got {value}.")


def validate_tasks(tasks: tuple[str, ...]) -> None:
    """Raise `UserError` unless `tasks` is a non-empty subset of `TASKS` that can be built together."""
    for task in tasks:
        if task not in TASKS:
            raise make_unknown_choice_error("task", task, TASKS)
    if not tasks:
        raise UserError(f"tasks must name at least one of {', '.join(TASKS)}, got none.")
    if "gs" in tasks and "geo" not in tasks:
        raise UserError(f"The task gs needs the task geo, got tasks={list(tasks)}.")
