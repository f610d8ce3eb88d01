"""The config of `scene4d label`."""

import math
from collections.abc import Iterable
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from scene4d.experiments.specs.base import CommandConfig, Node, UserPath
from scene4d.utils.errors import UserError
from scene4d.utils.validation import Schema

_MAX_VOXEL_COUNT = 500_000_000
_MAX_IMAGE_SIDE = 4096

_ImageSide = Annotated[int, Field(ge=2)]


class GridConfig(Schema):
    """The occupancy grid, in the vehicle frame."""

    origin: tuple[float, float, float]
    voxel_size: PositiveFloat
    shape: tuple[PositiveInt, PositiveInt, PositiveInt]

    @field_validator("shape")
    @classmethod
    def _validate_voxel_count(cls, shape: tuple[int, int, int]) -> tuple[int, int, int]:
        if math.prod(shape) > _MAX_VOXEL_COUNT:
            raise ValueError(f"must have at most {_MAX_VOXEL_COUNT:,} voxels")
        return shape


class LabelConfig(CommandConfig):
    RESUMABLE_KEYS = ("workers",)
    RESUMABLE_INPUTS = ("data", "masks_dir")  # each clip's own provenance record refuses a change to a started clip
    OUT_OF_MEMORY_ADVICE = "Lower workers, size or grid.shape."

    data: Node
    out: UserPath | None
    size: tuple[_ImageSide, _ImageSide]
    frames: Literal["keyframes", "all"]
    fill: bool
    actor_scans: PositiveInt
    sam: str | None
    grid: GridConfig | None
    workers: PositiveInt
    checks: NonNegativeInt
    masks_dir: UserPath | None
    segmenter: Node | None
    prompts: dict[str, list[str]] | None

    @field_validator("size")
    @classmethod
    def _validate_pixel_count(cls, size: tuple[int, int]) -> tuple[int, int]:
        if math.prod(size) > _MAX_IMAGE_SIDE**2:
            raise ValueError(f"must be [height, width], of at most {_MAX_IMAGE_SIDE}x{_MAX_IMAGE_SIDE} pixels")
        return size

    @model_validator(mode="after")
    def _validate_data_and_prompts(self) -> Self:
        if "sources" in self.data:
            raise UserError("`scene4d label` takes one dataset at a time, but data.sources lists a mix.")
        if self.data.get("labels_dir"):
            raise UserError(f"`scene4d label` writes to out=, so remove data.labels_dir={self.data['labels_dir']}.")
        if self.segmenter and not self.masks_dir and not any((self.prompts or {}).values()):
            raise UserError(f"The segmenter needs at least one phrase, got prompts={self.prompts}.")
        return self

    def get_outputs(self) -> Iterable[str]:
        return ("labels.json", "clips", "metrics.json", "report.html")

    def get_unused_keys(self) -> dict[str, str]:
        unused_keys = {"data.levelled": "in `scene4d label`, which always estimates the elevation"}
        unused_keys["data.class_map"] = "in `scene4d label`, whose labels keep the dataset's own classes"
        if self.data.get("split"):
            unused_keys |= dict.fromkeys(("data.train_split", "data.val_split"), "with data.split")
        if self.masks_dir:
            unused_keys |= dict.fromkeys(("prompts", "segmenter") if self.segmenter else ("prompts",), "with masks_dir")
        elif not self.segmenter:
            unused_keys["prompts"] = "with segmenter=null"
        return unused_keys
