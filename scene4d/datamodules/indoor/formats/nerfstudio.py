"""The `transforms.json` of nerfstudio, Instant NGP and NeRF, whose poses have OpenGL's axes."""

import math
import re
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, PositiveFloat

from scene4d.datamodules.indoor.formats.calibration import FileSchema
from scene4d.datamodules.indoor.formats.directories import COLOUR_SUFFIXES, FrameFiles, find_child, read_image_size
from scene4d.datamodules.indoor.formats.posed_images import add_posed_images, make_centred_calibration
from scene4d.datamodules.indoor.manifest import Calibration, Manifest, ReaderOptions
from scene4d.io.files import read_json
from scene4d.io.pose_convention import PoseConvention
from scene4d.io.trajectory import parse_pose_matrix
from scene4d.utils.errors import UserError
from scene4d.utils.validation import validate_data

_FILE_NAMES = ("transforms.json", "transforms_train.json")
_Side = Annotated[float, Field(ge=1, le=1e6)]


class _CameraKeys(FileSchema):
    """They stand at the top of the file or in each frame."""

    camera_model: Literal["OPENCV", "OPENCV_FISHEYE", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL"] = "OPENCV"
    is_fisheye: bool = False
    w: _Side | None = None
    h: _Side | None = None
    fl_x: PositiveFloat | None = None
    fl_y: PositiveFloat | None = None
    camera_angle_x: Annotated[float, Field(gt=0.01, lt=math.pi)] | None = None
    cx: float | None = None
    cy: float | None = None
    k1: float = 0.0
    k2: float = 0.0
    k3: float = 0.0
    k4: float = 0.0
    p1: float = 0.0
    p2: float = 0.0
    distortion_params: tuple[float, float, float, float, float, float] | None = None  # k1, k2, k3, k4, p1, p2


class _Frame(_CameraKeys):
    file_path: Annotated[str, Field(pattern=r"^[^\x00]+$")]
    transform_matrix: list[tuple[float, float, float, float]]
    depth_file_path: str | None = None
    depth_path: str | None = None  # Instant NGP's name


class _Transforms(_CameraKeys):
    frames: list[_Frame]
    integer_depth_scale: PositiveFloat | None = None  # Instant NGP's metres per unit; nerfstudio has millimetres


def matches_path(path: Path) -> bool:
    return (path.suffix.lower() == ".json" and path.is_file()) or find_child(path, *_FILE_NAMES) is not None


def has_depth(directory: Path) -> bool:
    """Return whether the directory's file names depth images."""
    path = find_child(directory, *_FILE_NAMES)
    return path is not None and re.search(rb'"depth_(file_)?path"', path.read_bytes()) is not None


def read_manifest(path: Path, options: ReaderOptions) -> Manifest:
    path = find_child(path, *_FILE_NAMES) or path
    transforms = validate_data(_Transforms, read_json(path), path)
    manifest = Manifest("nerfstudio", [])
    if transforms.integer_depth_scale:
        manifest.depth_scale = 1 / transforms.integer_depth_scale
        manifest.depth_scale_source = "file"
    frames = []
    for index, frame in enumerate(transforms.frames):
        source = f"frames[{index}] in {path}"
        colour_path = _find_file(path.parent, frame.file_path)
        depth_name = frame.depth_file_path or frame.depth_path
        pose = parse_pose_matrix(np.ravel(frame.transform_matrix).tolist(), f"The transform_matrix of {source}")
        if pose is not None:
            pose = PoseConvention(axes="opengl").convert_poses(pose)[0]
        keys = transforms.model_copy(update={key: getattr(frame, key) for key in frame.model_fields_set})
        calibration = _make_calibration(keys, colour_path, source)
        depth_path = _find_file(path.parent, depth_name) if depth_name else None
        frames.append(FrameFiles(index, colour_path, depth_path, pose, calibration=calibration))
    return add_posed_images(manifest, frames, path, options)


def _find_file(directory: Path, name: str) -> Path:
    """NeRF's own files leave out the suffix."""
    path = directory / name.replace("\\", "/")
    candidates = (Path(f"{path}{suffix}") for suffix in ("", *COLOUR_SUFFIXES))
    return next((candidate for candidate in candidates if candidate.is_file()), path)


def _make_calibration(keys: _CameraKeys, colour_path: Path, source: str) -> Calibration:
    width, height = (round(keys.w), round(keys.h)) if keys.w and keys.h else read_image_size(colour_path)
    fx = keys.fl_x
    if fx is None:
        if keys.camera_angle_x is None:
            raise UserError(f"Neither {source} nor the top of that file has fl_x or camera_angle_x.")
        fx = width / 2 / math.tan(keys.camera_angle_x / 2)
    k1, k2, k3, k4, p1, p2 = keys.distortion_params or (keys.k1, keys.k2, keys.k3, keys.k4, keys.p1, keys.p2)
    is_fisheye = keys.is_fisheye or keys.camera_model == "OPENCV_FISHEYE"
    if k4 and not is_fisheye:
        raise UserError(f"{source} has k4={k4}, which is supported only with camera_model OPENCV_FISHEYE.")
    centre = (width / 2 if keys.cx is None else keys.cx, height / 2 if keys.cy is None else keys.cy)
    distortion = (k1, k2, k3, k4) if is_fisheye else (k1, k2, p1, p2, k3)
    return make_centred_calibration((fx, keys.fl_y or fx, *centre, *distortion), (width, height), is_fisheye)
