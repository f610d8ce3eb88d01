"""`rig.yaml`: the cameras, the LiDAR, the box classes and the units."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import torch
import yaml
from jaxtyping import Float64
from pydantic import BeforeValidator, Field, PositiveInt, field_validator, model_validator

from scene4d.geometry.cameras import Camera, Lens
from scene4d.io.trajectory import parse_pose_matrix
from scene4d.utils.errors import UserError
from scene4d.utils.validation import Schema, validate_data

VERSION = 1
_MICROSECONDS_PER_UNIT = {"s": "1e6", "ms": "1e3", "us": "1", "ns": "1e-3"}  # as text, for exact decimal arithmetic
_DISTORTION_COUNT = 5


def _flatten_rows(value: Any) -> Any:
    """Accept a matrix as a list of rows, and one number in place of a list."""
    if not isinstance(value, list):
        return [] if value is None else [value]
    return [number for row in value for number in (row if isinstance(row, list) else [row])]


_Numbers = Annotated[list[float], BeforeValidator(_flatten_rows)]


class _CameraSchema(Schema):
    size: tuple[PositiveInt, PositiveInt]
    intrinsics: _Numbers
    vehicle_from_camera: _Numbers
    lens: Lens | None = None
    distortion: Annotated[_Numbers, Field(max_length=_DISTORTION_COUNT)] | None = None
    readout: tuple[float, float] = (0.0, 0.0)

    @field_validator("intrinsics")
    @classmethod
    def _validate_intrinsics(cls, intrinsics: list[float]) -> list[float]:
        if len(intrinsics) != 4 or min(intrinsics[:2]) <= 0:
            raise ValueError("must be [fx, fy, cx, cy] in pixels, with positive focal lengths")
        return intrinsics

    @model_validator(mode="after")
    def _validate_lens(self) -> Self:
        if self.lens == "pinhole" and any(self.distortion or ()):
            raise ValueError(f"lens: pinhole has no distortion, got {self.distortion}. Did you mean lens: radtan")
        return self

    def get_lens(self) -> Lens:
        return self.lens or ("pinhole" if self.distortion is None else "radtan")


class _LidarSchema(Schema):
    vehicle_from_lidar: _Numbers
    columns: int = Field(4, ge=3)


class _RigSchema(Schema):
    cameras: dict[str, _CameraSchema] = Field(min_length=1)
    version: int | None = VERSION
    time_unit: Literal["s", "ms", "us", "ns"] | None = None
    frame_rate: Annotated[float, Field(ge=0.02, le=1000)] | None = None
    yaw_unit: Literal["rad", "deg"] | None = None
    classes: tuple[str, ...] | None = None
    lidar: Annotated[_LidarSchema | None, BeforeValidator(lambda value: value or None)] = None
    check_calibration: bool = True

    @field_validator("classes")
    @classmethod
    def _validate_classes(cls, classes: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if classes and len({name.casefold() for name in classes}) < len(classes):
            raise ValueError("must be distinct names")
        return classes

    @model_validator(mode="after")
    def _validate_time_unit(self) -> Self:
        if self.frame_rate is not None and self.time_unit is not None:
            raise ValueError("frame_rate makes every time a frame number, so remove time_unit or frame_rate")
        return self


class _RigLoader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to convert, and refuses duplicate keys.

    YAML 1.1 would read a camera named `010` as 8 and a class named `on` as True, and keep the last of two equal keys.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first_character: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        keys = set()
        for key_node, _ in node.value:
            if isinstance(key_node, yaml.ScalarNode) and key_node.value != "<<":
                if key_node.value in keys:
                    raise yaml.YAMLError(f"line {key_node.start_mark.line + 1} repeats the key '{key_node.value}'")
                keys.add(key_node.value)
        return node


@dataclass(frozen=True)
class RigFile:
    """The content of `rig.yaml`. Lengths are in metres."""

    path: Path
    cameras: dict[str, Camera]  # the reference camera first
    vehicle_from_camera: Float64[np.ndarray, "c 4 4"]
    readout: Float64[np.ndarray, "c 2"]
    vehicle_from_lidar: Float64[np.ndarray, "4 4"] | None
    lidar_column_count: int
    classes: tuple[str, ...]
    time_unit: str
    microseconds_per_unit: dict[str, str]  # of `time_unit`, and of each other unit that a file might be in
    is_time_unit_explicit: bool
    yaw_unit: Literal["rad", "deg"] | None  # None: radians, and the values are checked for degrees
    check_calibration: bool

    def select_cameras(self, names: tuple[str, ...]) -> Self:
        """Return the rig with only the cameras `names`, in that order."""
        indices = [list(self.cameras).index(name) for name in names]
        cameras = {name: self.cameras[name] for name in names}
        return replace(
            self, cameras=cameras, vehicle_from_camera=self.vehicle_from_camera[indices], readout=self.readout[indices]
        )


def read_rig(path: Path) -> RigFile:
    """Read and validate `rig.yaml`."""
    try:
        content = yaml.load(path.read_text(encoding="utf-8-sig"), _RigLoader)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read {path}: {' '.join(str(error).split())}") from error
    if isinstance(content, dict) and (content.get("version") or str(VERSION)) not in (str(VERSION), f"{VERSION}.0"):
        raise UserError(f"{path} has version {content['version']}, but this scene4d reads version {VERSION}.")
    schema = validate_data(_RigSchema, content, path)

    entries = schema.cameras
    lenses = {entry.get_lens() for entry in entries.values()}
    if "ftheta" in lenses and len(lenses) > 1:
        raise UserError(f"{path}: cameras with lens: ftheta cannot share a rig with other lenses.")
    lens: Lens = "radtan" if "radtan" in lenses else lenses.pop()  # a batch of cameras has one lens family

    vehicle_from_camera = [
        _parse_pose(entry.vehicle_from_camera, f"{path}: cameras.{name}.vehicle_from_camera")
        for name, entry in entries.items()
    ]
    vehicle_from_lidar = None
    if schema.lidar:
        vehicle_from_lidar = _parse_pose(schema.lidar.vehicle_from_lidar, f"{path}: lidar.vehicle_from_lidar")
    frame_units = {} if schema.frame_rate is None else {"frames": str(1e6 / schema.frame_rate)}
    return RigFile(
        path=path,
        cameras={name: _make_camera(entry, lens) for name, entry in entries.items()},
        vehicle_from_camera=np.array(vehicle_from_camera),
        readout=np.array([entry.readout for entry in entries.values()]),
        vehicle_from_lidar=vehicle_from_lidar,
        lidar_column_count=schema.lidar.columns if schema.lidar else 4,
        classes=schema.classes or (),
        time_unit="frames" if frame_units else schema.time_unit or "s",
        microseconds_per_unit=_MICROSECONDS_PER_UNIT | frame_units,
        is_time_unit_explicit=bool(schema.time_unit or frame_units),
        yaw_unit=schema.yaw_unit,
        check_calibration=schema.check_calibration,
    )


def _make_camera(entry: _CameraSchema, lens: Lens) -> Camera:
    coefficients = entry.distortion or []
    distortion = torch.tensor(coefficients + [0.0] * (_DISTORTION_COUNT - len(coefficients)), dtype=torch.float64)
    intrinsics = torch.tensor(entry.intrinsics, dtype=torch.float64)
    width, height = entry.size
    return Camera(intrinsics.float(), distortion.float(), width, height, lens)


def _parse_pose(numbers: list[float], location: str) -> Float64[np.ndarray, "4 4"]:
    pose = parse_pose_matrix(numbers, location)
    assert pose is not None  # the schema admits only finite numbers
    return pose
