"""The parts of a Supervisely project's JSON files that are read."""

from datetime import datetime
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat
from pydantic.alias_generators import to_camel

CUBOID = "cuboid_3d"


class _Node(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )


class ObjectClass(_Node):
    title: str
    shape: str


class ProjectMeta(_Node):
    """`meta.json`."""

    classes: list[ObjectClass] = []


class Vector(_Node):
    x: float
    y: float
    z: float


class Dimensions(_Node):
    x: PositiveFloat  # width
    y: PositiveFloat  # length
    z: PositiveFloat  # height


class Cuboid(_Node):
    """In the point cloud's frame. With `rotation.z` at 0, the object faces +y."""

    position: Vector
    rotation: Vector
    dimensions: Dimensions


class Figure(_Node):
    object_key: str
    geometry_type: str
    geometry: dict[str, Any]


class AnnotatedFrame(_Node):
    index: NonNegativeInt
    figures: list[Figure] = []


class TrackedObject(_Node):
    key: str
    class_title: str


class Annotation(_Node):
    """`annotation.json`. A frame without figures is not listed."""

    objects: list[TrackedObject] = []
    frames: list[AnnotatedFrame] = []


class SensorsData(_Node):
    extrinsic_matrix: Annotated[list[float], Field(min_length=12, max_length=12)]  # camera_from_cloud, 3x4 by rows
    intrinsic_matrix: Annotated[list[float], Field(min_length=9, max_length=9)]


class ImageMeta(_Node):
    sensors_data: SensorsData
    device_id: str | None = None
    timestamp: datetime | None = None


class ImageInfo(_Node):
    """`<image>.json`."""

    meta: ImageMeta
