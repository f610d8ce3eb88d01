"""ScanNet's `.sens` container, version 4: a header, then each frame's pose, times and compressed images."""

import struct
import zlib
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np

from scene4d.datamodules.indoor.formats.calibration import parse_camera_matrix, parse_extrinsics, set_depth_camera
from scene4d.datamodules.indoor.formats.directories import convert_frame_poses, find_children
from scene4d.datamodules.indoor.images import decode_image
from scene4d.datamodules.indoor.manifest import Calibration, FrameRecord, Manifest, ReaderOptions, validate_image_size
from scene4d.io.files import wrap_read_errors
from scene4d.io.trajectory import parse_pose_matrix
from scene4d.utils.errors import UserError

_VERSION = 4
_PREFIX = struct.Struct("<IQ")  # the version, and the length of the sensor's name
_MATRIX = struct.Struct("<16f")  # row-major
_IMAGE_FORMATS = struct.Struct("<2i4IfQ")
_FRAME_HEADER = struct.Struct("<16f4Q")  # world_from_camera; the time (microseconds) and the size of colour and depth
_RAW = 0
_COLOUR_COMPRESSIONS = (_RAW, 1, 2)  # PNG and JPEG
_DEPTH_COMPRESSIONS = (_RAW, 1)  # zlib
_KIND = "a ScanNet .sens file"


class _Header(NamedTuple):
    colour_compression: int
    depth_compression: int
    colour_width: int
    colour_height: int
    depth_width: int
    depth_height: int
    depth_scale: float
    frame_count: int


def matches_path(path: Path) -> bool:
    return (path.suffix.lower() == ".sens" and path.is_file()) or len(find_children(path, r".*\.sens")) == 1


def read_manifest(path: Path, options: ReaderOptions) -> Manifest:
    path = path if path.is_file() else find_children(path, r".*\.sens")[0]
    manifest = Manifest("ScanNet .sens", [], depth_scale_source="file")
    stored_poses: list[np.ndarray | None] = []
    with wrap_read_errors(path, _KIND), path.open("rb") as file:
        file_size = path.stat().st_size
        header = _read_header(file, path, manifest)
        while len(stored_poses) < header.frame_count and file.tell() + _FRAME_HEADER.size <= file_size:
            *matrix, time_us, _, colour_size, depth_size = _FRAME_HEADER.unpack(file.read(_FRAME_HEADER.size))
            offset = file.tell()
            if offset + colour_size + depth_size > file_size:
                break
            file.seek(offset + colour_size + depth_size)
            name = str(len(stored_poses))
            source = f"frame {name} of {path}"
            stored_poses.append(parse_pose_matrix(matrix, f"The pose of {source}") if any(matrix) else None)
            read_colour = partial(_read_colour, path, offset, colour_size, header, source)
            read_depth = partial(_read_depth, path, offset + colour_size, depth_size, header, source)
            manifest.records.append(FrameRecord(source, name, time_us / 1e6, read_colour, read_depth))
    if len(stored_poses) < header.frame_count:
        manifest.left_out.append(
            f"{path} is cut off: {len(stored_poses)} of its {header.frame_count} frames are whole."
        )
    times = [record.time for record in manifest.records]
    if not (np.diff(times) > 0).all():  # many scans have no clock
        times = [float(index) for index in range(len(times))]
    poses = convert_frame_poses(stored_poses, options.pose_convention, times)
    for record, time, pose in zip(manifest.records, times, poses, strict=True):
        record.time = time
        record.world_from_camera = pose
    return manifest


def _read_header(file: BinaryIO, path: Path, manifest: Manifest) -> _Header:
    """Read up to the first frame, and set the calibration in `manifest`."""
    version, name_length = _PREFIX.unpack(file.read(_PREFIX.size))
    if version != _VERSION:
        raise UserError(f"{path} is not {_KIND} of version {_VERSION}: its version is {version}.")
    file.seek(name_length, 1)
    matrices = [_MATRIX.unpack(file.read(_MATRIX.size)) for _ in range(4)]  # intrinsics and extrinsics of each camera
    header = _Header(*_IMAGE_FORMATS.unpack(file.read(_IMAGE_FORMATS.size)))
    if header.colour_compression not in _COLOUR_COMPRESSIONS or header.depth_compression not in _DEPTH_COMPRESSIONS:
        raise UserError(
            f"{path} has the compression types {header.colour_compression} (colour) and {header.depth_compression} "
            "(depth). Supported are raw, PNG or JPEG colour, and raw or zlib depth."
        )
    if not 0 < header.depth_scale < np.inf:
        raise UserError(f"{path} is damaged: its depth shift is {header.depth_scale}.")
    validate_image_size(header.depth_width, header.depth_height, path)
    manifest.depth_scale = header.depth_scale
    manifest.calibration = Calibration(parse_camera_matrix(matrices[0], f"The colour calibration in {path}"))
    depth_intrinsics = parse_camera_matrix(matrices[2], f"The depth calibration in {path}")
    set_depth_camera(manifest, depth_intrinsics, *(parse_extrinsics(matrix, path) for matrix in matrices[1::2]))
    return header


def _read_colour(path: Path, offset: int, size: int, header: _Header, source: str) -> np.ndarray:
    with wrap_read_errors(source, "a colour image"):
        content = np.fromfile(path, np.uint8, size, offset=offset)
        if header.colour_compression == _RAW:
            return content.reshape(header.colour_height, header.colour_width, 3)
    return cv2.cvtColor(decode_image(content, cv2.IMREAD_COLOR, source), cv2.COLOR_BGR2RGB)


def _read_depth(path: Path, offset: int, size: int, header: _Header, source: str) -> np.ndarray:
    with wrap_read_errors(source, "a depth image"):
        content = np.fromfile(path, np.uint8, size, offset=offset).tobytes()
        if header.depth_compression != _RAW:
            content = zlib.decompressobj().decompress(content, 2 * header.depth_width * header.depth_height + 2)
        return np.frombuffer(bytearray(content), "<u2").reshape(header.depth_height, header.depth_width)
