"""The parts of DGP's JSON files that are read. They are protobuf messages, which may omit a field that is zero."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from jaxtyping import Float64
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator
from pydantic.alias_generators import to_camel

from scene4d.io.files import read_json
from scene4d.io.trajectory import make_poses_from_vectors
from scene4d.utils.validation import validate_data

BOX_ANNOTATION_KEY = "1"  # BOUNDING_BOX_3D in DGP's enum of annotation types
_UNIT_TOLERANCE = 0.01


class Message(BaseModel):
    """Protobuf's JSON accepts a field's own name and its camelCase form."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, allow_inf_nan=False, defer_build=True)


M = TypeVar("M", bound=Message)


class Vector(Message):
    x: float = 0
    y: float = 0
    z: float = 0


class Quaternion(Message):
    qx: float = 0
    qy: float = 0
    qz: float = 0
    qw: float = 0

    @model_validator(mode="after")
    def _validate_norm(self) -> "Quaternion":
        if abs(math.hypot(self.qx, self.qy, self.qz, self.qw) - 1) > _UNIT_TOLERANCE:
            raise ValueError("must be a unit quaternion")
        return self


class Pose(Message):
    translation: Vector = Field(default_factory=Vector)
    rotation: Quaternion


class SplitFiles(Message):
    filenames: list[str] = []


class Dataset(Message):
    """`ddad.json`. The keys of `scene_splits` are 0 for train, 1 for val and 2 for test."""

    scene_splits: dict[str, SplitFiles]


class SensorFile(Message):
    filename: str = Field(min_length=1)
    pose: Pose  # global_from_sensor
    annotations: dict[str, str] = Field(default_factory=dict)


class ImageFile(SensorFile):
    width: PositiveInt
    height: PositiveInt


class DatumValue(Message):
    image: ImageFile | None = None
    point_cloud: SensorFile | None = None


class DatumId(Message):
    name: str
    timestamp: AwareDatetime


class Datum(Message):
    key: str
    id: DatumId
    datum: DatumValue


class Sample(Message):
    datum_keys: list[str]
    calibration_key: str


class Scene(Message):
    """`scene_<hash>.json`."""

    samples: list[Sample] = Field(min_length=1)
    data: list[Datum]
    ontologies: dict[str, str] = {}


class Intrinsics(Message):
    """The fields that are not declared are the parameters of other lens models."""

    model_config = ConfigDict(extra="allow")

    fx: float = 0
    fy: float = 0
    cx: float = 0
    cy: float = 0
    k1: float = 0
    k2: float = 0
    p1: float = 0
    p2: float = 0
    k3: float = 0


class Calibration(Message):
    """`calibration/<key>.json`. The three lists have one entry per sensor."""

    names: list[str]
    extrinsics: list[Pose]  # vehicle_from_sensor
    intrinsics: list[Intrinsics]

    @model_validator(mode="after")
    def _validate_lengths(self) -> "Calibration":
        if not len(self.names) == len(self.extrinsics) == len(self.intrinsics):
            raise ValueError("names, extrinsics and intrinsics must have the same length")
        return self


class OntologyItem(Message):
    id: int = 0
    name: str


class Ontology(Message):
    """`ontology/<key>.json`."""

    items: list[OntologyItem]


class Cuboid(Message):
    pose: Pose  # sensor_from_box
    length: PositiveFloat
    width: PositiveFloat
    height: PositiveFloat


class BoxAnnotation(Message):
    box: Cuboid
    class_id: int = 0
    instance_id: int = Field(0, ge=0, lt=2**32)


class BoxAnnotations(Message):
    """`bounding_box_3d/<sensor>/<time>.json`."""

    annotations: list[BoxAnnotation] = []


def read_message(path: Path, message_class: type[M]) -> M:
    """Read and validate one of the files above."""
    return validate_data(message_class, read_json(path), path)


def convert_poses(poses: Sequence[Pose]) -> Float64[np.ndarray, "n 4 4"]:
    """Return the poses as matrices."""
    rows = [(*vars(pose.translation).values(), *vars(pose.rotation).values()) for pose in poses]
    return make_poses_from_vectors(np.array(rows, np.float64).reshape(-1, 7))
