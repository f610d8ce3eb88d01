"""The Record3D app for iOS: an `.r3d` archive, that archive unpacked, or the export "EXR + JPG sequence"."""

import io
import json
import math
import re
import weakref
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from scene4d.datamodules.indoor.formats.calibration import FileSchema, parse_camera_matrix
from scene4d.datamodules.indoor.formats.directories import convert_frame_poses, find_child, list_names
from scene4d.datamodules.indoor.formats.pose_tables import parse_pose_vectors
from scene4d.datamodules.indoor.images import decode_image, mask_unconfident_depth
from scene4d.datamodules.indoor.manifest import Calibration, FrameRecord, Manifest, ReaderOptions
from scene4d.io.files import wrap_read_errors
from scene4d.io.pose_convention import PoseConvention
from scene4d.utils.errors import UserError, import_extra
from scene4d.utils.validation import validate_data

_COLOUR_NAME = re.compile(r"(rgbd?)/([0-9]{1,9})\.jpg")
_FRAME_DIRECTORIES = ("rgbd", "rgb", "depth")


class _Metadata(FileSchema):
    w: PositiveInt
    h: PositiveInt
    matrix: Annotated[list[float], Field(alias="K", min_length=9, max_length=9)]  # column-major
    fps: PositiveFloat = 30.0
    # qx qy qz qw x y z, with OpenGL's axes
    poses: list[tuple[float, float, float, float, float, float, float]] = Field([])
    times: list[float] = Field([], alias="frameTimestamps")
    intrinsics: list[tuple[float, float, float, float]] = Field([], alias="perFrameIntrinsicCoeffs")


class _Files:
    """The files of the archive or the directory, by their names relative to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._archive = None
        if path.is_dir():
            frame_names = (f"{parent}/{name}" for parent in _FRAME_DIRECTORIES for name in list_names(path / parent))
            self.names = {*list_names(path), *frame_names}
            return
        with wrap_read_errors(path, "a Record3D archive"):
            self._archive = zipfile.ZipFile(path)
        weakref.finalize(self, self._archive.close)
        self.names = set(self._archive.namelist())

    def decode(self, name: str, decoder: Callable[[bytes], np.ndarray]) -> np.ndarray:
        with wrap_read_errors(self.path / name, "an image from Record3D"):
            return decoder(self.read_bytes(name))

    def read_bytes(self, name: str) -> bytes:
        return self._archive.read(name) if self._archive else (self.path / name).read_bytes()


def matches_path(path: Path) -> bool:
    if path.suffix.lower() == ".r3d" and path.is_file():
        return True
    has_frames = find_child(path, "rgbd") or any(name.endswith(".exr") for name in list_names(path / "depth"))
    return bool(has_frames and find_child(path, "metadata", "metadata.json"))


def read_manifest(path: Path, options: ReaderOptions) -> Manifest:
    files = _Files(path)
    metadata_name = "metadata" if "metadata" in files.names else "metadata.json"
    source = path / metadata_name
    with wrap_read_errors(source, "Record3D's metadata"):
        metadata = validate_data(_Metadata, json.loads(files.read_bytes(metadata_name)), source)
    size = (metadata.w, metadata.h)
    matrix = np.reshape(metadata.matrix, (3, 3)).T.ravel().tolist()
    calibration = Calibration(parse_camera_matrix(matrix, f"The transpose of K in {source}"), size)
    manifest = Manifest("Record3D", [], calibration, 1.0, "file", world_up=(0, 1, 0))

    matches = sorted(filter(None, map(_COLOUR_NAME.fullmatch, files.names)), key=lambda match: int(match[2]))
    numbers = [int(match[2]) for match in matches]
    entry_counts = {
        "poses": len(metadata.poses),
        "frameTimestamps": len(metadata.times),
        "perFrameIntrinsicCoeffs": len(metadata.intrinsics),
    }
    for key, count in entry_counts.items():
        if numbers and 0 < count <= numbers[-1]:
            raise UserError(f"{source} has {count} entries in {key}, but there is a frame {numbers[-1]}.")
    times = [metadata.times[number] if metadata.times else number / metadata.fps for number in numbers]
    if not (np.diff(times) > 0).all():
        raise UserError(f"{source}: frameTimestamps must ascend.")
    poses = convert_frame_poses(_parse_poses(metadata, numbers, source), options.pose_convention, times)
    for match, time, pose in zip(matches, times, poses, strict=True):
        read_colour = partial(files.decode, match[0], partial(_decode_colour, source=path / match[0]))
        record = FrameRecord(str(path / match[0]), match[2], time, read_colour, world_from_camera=pose)
        if f"rgbd/{match[2]}.depth" in files.names:
            record.read_depth = partial(_read_lzfse_depth, files, f"rgbd/{match[2]}", metadata.w / metadata.h)
        elif f"depth/{match[2]}.exr" in files.names:
            record.read_depth = partial(files.decode, f"depth/{match[2]}.exr", _decode_exr)
        if metadata.intrinsics:
            record.calibration = Calibration(metadata.intrinsics[int(match[2])], size)
        manifest.records.append(record)
    return manifest


def _parse_poses(metadata: _Metadata, numbers: list[int], source: Path) -> list[np.ndarray | None]:
    if len(set(metadata.poses)) <= 1:  # the front camera is not tracked
        return [None] * len(numbers)
    poses = parse_pose_vectors(np.roll(np.array(metadata.poses)[numbers], 3, axis=1), source)
    return list(PoseConvention(axes="opengl").convert_poses(np.array(poses)))


def _decode_colour(content: bytes, source: Path) -> np.ndarray:
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
    return cv2.cvtColor(decode_image(np.frombuffer(content, np.uint8), flags, source), cv2.COLOR_BGR2RGB)


def _read_lzfse_depth(files: _Files, stem: str, aspect_ratio: float) -> np.ndarray:
    def decode_array(content: bytes, dtype: str) -> np.ndarray:
        try:
            values = np.frombuffer(bytearray(import_extra("lzfse", "record3d").decompress(content)), dtype)
        except MemoryError:  # on an invalid stream, the library doubles its empty buffer until that fails
            raise ValueError("invalid LZFSE data") from None
        return values.reshape(round(math.sqrt(len(values) / aspect_ratio)), -1)  # early versions state no size

    depth = files.decode(f"{stem}.depth", partial(decode_array, dtype="<f4"))
    if f"{stem}.conf" not in files.names:
        return depth
    confidence = files.decode(f"{stem}.conf", partial(decode_array, dtype="u1"))
    return mask_unconfident_depth(depth, confidence, files.path / f"{stem}.conf")


def _decode_exr(content: bytes) -> np.ndarray:
    with import_extra("OpenEXR", "record3d").File(io.BytesIO(content), separate_channels=True) as image:
        channels = image.channels()
        return channels["R" if "R" in channels else next(iter(channels))].pixels.astype(np.float32)
