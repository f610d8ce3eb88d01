"""The calibration files that lie in or beside a recording's directory."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from pydantic import ConfigDict, PositiveFloat, PositiveInt, model_validator

from scene4d.datamodules.indoor.formats.directories import find_child
from scene4d.datamodules.indoor.intrinsics import get_matrix_intrinsics
from scene4d.datamodules.indoor.manifest import Calibration, DepthCamera, Intrinsics, Manifest
from scene4d.io.files import read_json, wrap_read_errors
from scene4d.io.text_tables import read_rows
from scene4d.io.trajectory import parse_pose_matrix
from scene4d.utils.errors import UserError
from scene4d.utils.validation import Schema, validate_data


class FileSchema(Schema):
    """A mapping in another program's file, whose further keys are ignored."""

    model_config = ConfigDict(extra="ignore")


class PoseMatrix(FileSchema):
    """A row-major 3x4 or 4x4 matrix, as OpenCV and Kalibr write it in YAML."""

    data: list[float]

    def to_pose(self, source: object) -> np.ndarray:
        pose = parse_pose_matrix(self.data, source)
        assert pose is not None  # the schema admits only finite numbers
        return pose


class _CameraEntry(FileSchema):
    """The camera in Replica's `cam_params.json` or a RealSense export's `meta.json`."""

    fx: float | None = None
    fy: float | None = None
    cx: float | None = None
    cy: float | None = None
    w: PositiveInt | None = None
    h: PositiveInt | None = None
    scale: PositiveFloat | None = None  # stored depth units per metre

    @model_validator(mode="after")
    def _validate_groups(self) -> "_CameraEntry":
        if null_keys := [key for key in sorted(self.model_fields_set) if getattr(self, key) is None]:
            raise ValueError(f"must hold a number in {null_keys[0]}")
        if self.fx is not None and (None in (self.fy, self.cx, self.cy) or (self.w is None) != (self.h is None)):
            raise ValueError("must hold fy, cx and cy with fx, and either both or neither of w and h")
        return self


def read_calibration(directory: Path, manifest: Manifest) -> None:
    """Set what the calibration files state in `manifest`. The more specific file takes precedence."""
    for path, section in (
        (find_child(directory.resolve().parent, "cam_params.json"), "camera"),
        (find_child(directory, "cam_params.json"), "camera"),
        (find_child(directory, "meta.json"), "intrinsics"),
    ):
        if path is not None:
            _read_camera_entry(path, section, manifest)

    matrix_directory = find_child(directory, "intrinsic") or directory
    if path := find_child(matrix_directory, "intrinsic_color.txt"):
        intrinsics = read_camera_matrix(path)
        if manifest.calibration is None or not np.allclose(intrinsics, manifest.calibration.intrinsics[:4], atol=0.01):
            manifest.calibration = Calibration(intrinsics)
    if path := find_child(matrix_directory, "intrinsic_depth.txt"):
        extrinsic_paths = [find_child(matrix_directory, f"extrinsic_{name}.txt") for name in ("color", "depth")]
        poses = [parse_extrinsics(read_numbers(file) if file else [], file) for file in extrinsic_paths]
        set_depth_camera(manifest, read_camera_matrix(path), *poses)


def set_depth_camera(
    manifest: Manifest, intrinsics: Intrinsics, reference_from_colour: np.ndarray, reference_from_depth: np.ndarray
) -> None:
    """Set the depth camera as ScanNet describes it, unless it is the colour camera."""
    colour_from_depth = np.linalg.inv(reference_from_colour) @ reference_from_depth
    is_same_lens = manifest.calibration is not None and intrinsics == manifest.calibration.intrinsics
    if not (is_same_lens and np.allclose(colour_from_depth, np.eye(4))):
        manifest.depth_camera = DepthCamera(intrinsics, colour_from_depth, may_be_applied=True)


def read_opencv_yaml(path: Path) -> Any:
    """Parse a YAML file that may start with OpenCV's `%YAML:1.0`, which is not YAML."""
    with wrap_read_errors(path, "a YAML file"):
        text = path.read_text(encoding="utf-8-sig").removeprefix("%YAML:1.0")
        return yaml.safe_load(text.replace("!!opencv-matrix", ""))


def read_numbers(path: Path) -> list[float]:
    """Return all the numbers of a text file, row by row."""
    return [number for row in read_rows(path) for number in row]


def _read_camera_entry(path: Path, section: str, manifest: Manifest) -> None:
    content = read_json(path)
    has_section = isinstance(content, dict) and section in content
    entry = validate_data(_CameraEntry, content[section] if has_section else content, path, section * has_section)
    intrinsics = tuple(value for value in (entry.fx, entry.fy, entry.cx, entry.cy) if value is not None)
    if len(intrinsics) == 4:
        manifest.calibration = Calibration(intrinsics, (entry.w, entry.h) if entry.w and entry.h else None)
    if entry.scale is not None:
        manifest.depth_scale = entry.scale
        manifest.depth_scale_source = "file"


def read_camera_matrix(path: Path) -> Intrinsics:
    return parse_camera_matrix(read_numbers(path), path)


def parse_camera_matrix(numbers: Sequence[float], source: object) -> Intrinsics:
    """Return the intrinsics in a row-major camera matrix."""
    if len(numbers) not in (9, 12, 16):
        raise UserError(f"{source} holds {len(numbers)} numbers, but a camera matrix is 3x3, 3x4 or 4x4.")
    matrix = np.reshape(numbers, (-1, 3 if len(numbers) == 9 else 4))
    if matrix[1, 0] or matrix[2, :2].any():
        raise UserError(f"{source} is not a camera matrix: expected the rows [fx 0 cx], [0 fy cy] and [0 0 1].")
    return get_matrix_intrinsics(matrix)


def parse_extrinsics(numbers: Sequence[float], source: object) -> np.ndarray:
    """Return the identity where there are no numbers or, as in exports without extrinsics, only zeros."""
    pose = parse_pose_matrix(numbers, source) if any(numbers) else None
    return np.eye(4) if pose is None else pose
