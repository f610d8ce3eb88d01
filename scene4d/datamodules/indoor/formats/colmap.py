"""A sparse COLMAP model, binary or text, with its `images/` directory."""

import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from scene4d.datamodules.indoor.formats.directories import FrameFiles, find_child, find_children, require_child
from scene4d.datamodules.indoor.formats.pose_tables import parse_pose_vectors
from scene4d.datamodules.indoor.formats.posed_images import add_posed_images, make_centred_calibration
from scene4d.datamodules.indoor.manifest import Calibration, Manifest, ReaderOptions
from scene4d.io.files import wrap_read_errors
from scene4d.io.text_tables import read_lines, read_raw_lines
from scene4d.utils.errors import UserError

_MODEL_DIRECTORIES = (".", "sparse/0", "sparse", "colmap/sparse/0")
_CAMERA_MODELS = {  # by id: the name, and the parameters in their order
    0: ("SIMPLE_PINHOLE", "f cx cy"),
    1: ("PINHOLE", "fx fy cx cy"),
    2: ("SIMPLE_RADIAL", "f cx cy k1"),
    3: ("RADIAL", "f cx cy k1 k2"),
    4: ("OPENCV", "fx fy cx cy k1 k2 p1 p2"),
    5: ("OPENCV_FISHEYE", "fx fy cx cy k1 k2 k3 k4"),
    6: ("FULL_OPENCV", "fx fy cx cy k1 k2 p1 p2 k3 k4 k5 k6"),
    8: ("SIMPLE_RADIAL_FISHEYE", "f cx cy k1"),
    9: ("RADIAL_FISHEYE", "f cx cy k1 k2"),
}
_PARAMETER_NAMES = {model: names.split() for model, names in _CAMERA_MODELS.values()}
_OBSERVATION_BYTES = 24  # x, y and the id of a 3D point
_KIND = "a part of a COLMAP model"


class _Image(NamedTuple):
    name: str
    camera_id: int
    camera_from_world: Sequence[float]  # qw qx qy qz x y z


def matches_path(path: Path) -> bool:
    return _find_camera_file(path) is not None


def read_manifest(path: Path, options: ReaderOptions) -> Manifest:
    camera_path = _find_camera_file(path) or path
    model_directory = camera_path.parent
    image_path = require_child(model_directory, f"images{camera_path.suffix}", "a COLMAP model")
    is_binary = camera_path.suffix.lower() == ".bin"
    with wrap_read_errors(camera_path, _KIND):
        cameras = dict((_read_binary_cameras if is_binary else _read_text_cameras)(camera_path))
    with wrap_read_errors(image_path, _KIND):
        images = list((_read_binary_images if is_binary else _read_text_images)(image_path))
    directories = (model_directory.absolute(), *model_directory.absolute().parents[:3])
    image_directory = next(filter(None, (find_child(directory, "images") for directory in directories)), None)
    if image_directory is None:
        raise UserError(f"The COLMAP model in {model_directory} has no images/ directory beside or above it.")

    manifest = Manifest("COLMAP", [])
    if model_directory != path and model_directory.name == "0":
        for other in find_children(model_directory.parent, "[1-9][0-9]*"):
            manifest.left_out.append(f"The further model {other} is left out. Set input= to it to map that one.")
    vectors = np.array([image.camera_from_world for image in images]).reshape(-1, 7)
    frames = []
    for image, inverse_pose in zip(
        images, parse_pose_vectors(vectors[:, [4, 5, 6, 1, 2, 3, 0]], image_path), strict=True
    ):
        if image.camera_id not in cameras:
            raise UserError(f"{image_path}: {image.name} has the camera {image.camera_id}, which is not in the model.")
        pose = None if inverse_pose is None else np.linalg.inv(inverse_pose)
        colour_path = image_directory / image.name.replace("\\", "/")
        frames.append(FrameFiles(0, colour_path, world_from_camera=pose, calibration=cameras[image.camera_id]))
    return add_posed_images(manifest, frames, image_path, options)


def _find_camera_file(path: Path) -> Path | None:
    for name in _MODEL_DIRECTORIES:
        camera_path = find_child(path / name, "cameras.bin", "cameras.txt")
        if camera_path and (name != "." or find_child(path, "images.bin", "images.txt")):
            return camera_path
    return None


def _make_calibration(model: str, width: int, height: int, values: Sequence[float]) -> Calibration:
    parameters = dict(zip(_PARAMETER_NAMES[model], values, strict=True))
    parameters |= dict.fromkeys(("fx", "fy"), parameters["f"]) if "f" in parameters else {}
    is_fisheye = "FISHEYE" in model
    names = _PARAMETER_NAMES["OPENCV_FISHEYE" if is_fisheye else "FULL_OPENCV"]
    return make_centred_calibration([parameters.get(name, 0.0) for name in names], (width, height), is_fisheye)


def _make_model_error(path: Path, model: object) -> UserError:
    return UserError(f"{path} has the camera model {model}, which is not supported. Run colmap image_undistorter.")


def _unpack(file: BinaryIO, layout: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{layout}", file.read(struct.calcsize(f"<{layout}")))


def _read_binary_cameras(path: Path) -> Iterator[tuple[int, Calibration]]:
    with path.open("rb") as file:
        for _ in range(_unpack(file, "Q")[0]):
            camera_id, model_id, width, height = _unpack(file, "IiQQ")
            if model_id not in _CAMERA_MODELS:
                raise _make_model_error(path, model_id)
            model = _CAMERA_MODELS[model_id][0]
            yield camera_id, _make_calibration(model, width, height, _unpack(file, f"{len(_PARAMETER_NAMES[model])}d"))


def _read_binary_images(path: Path) -> Iterator[_Image]:
    with path.open("rb") as file:
        for _ in range(_unpack(file, "Q")[0]):
            _, *pose, camera_id = _unpack(file, "I7dI")
            name = b"".join(iter(lambda: _unpack(file, "c")[0], b"\0")).decode()
            file.seek(_OBSERVATION_BYTES * _unpack(file, "Q")[0], 1)
            yield _Image(name, camera_id, pose)


def _read_text_cameras(path: Path) -> Iterator[tuple[int, Calibration]]:
    for _, line in read_lines(path):
        camera_id, model, width, height, *values = line.split()
        if model not in _PARAMETER_NAMES:
            raise _make_model_error(path, model)
        yield int(camera_id), _make_calibration(model, int(width), int(height), [float(value) for value in values])


def _read_text_images(path: Path) -> Iterator[_Image]:
    """Each image's line is followed by one of its observations, which may be empty and ends in a number."""
    is_image_line = True
    for line in map(str.strip, read_raw_lines(path)):
        if line.startswith("#") or (is_image_line and not line):
            continue
        is_image_line = is_image_line or line[-1:].isalpha()  # models written by hand may lack the empty lines
        if is_image_line:
            _, *pose, camera_id, name = line.split(maxsplit=9)
            if len(pose) != 7:
                raise UserError(f"{path}: expected IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID NAME, found '{line[:60]}'.")
            yield _Image(name, int(camera_id), [float(value) for value in pose])
        is_image_line = not is_image_line
