"""What the formats that are directories of image files share."""

import os
import re
import warnings
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from scene4d.datamodules.indoor.images import mask_unconfident_depth, read_colour, read_depth, read_image
from scene4d.datamodules.indoor.manifest import (
    MAX_IMAGE_SIDE,
    Calibration,
    FrameRecord,
    Manifest,
    ReaderOptions,
    validate_image_size,
)
from scene4d.io.pose_convention import PoseConvention
from scene4d.io.trajectory import sample_poses
from scene4d.utils.errors import UserError

COLOUR_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
DEPTH_SUFFIXES = (".png", ".npy", ".tif", ".tiff", ".pgm")
_NUMBER = re.compile(r"[0-9]+\.[0-9]+|[0-9]+")
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # EXIF

FrameNumber = tuple[float, ...]
"""All the numbers in a file's name."""


class FrameFiles(NamedTuple):
    time: float
    colour_path: Path
    depth_path: Path | None = None
    world_from_camera: np.ndarray | None = None
    confidence_path: Path | None = None  # an image that is 0 where the depth is unreliable
    right_path: Path | None = None
    calibration: Calibration | None = None


def list_names(directory: Path | None) -> list[str]:
    """Return the names in `directory` that are not hidden, in no order; none if it is not a directory."""
    try:
        return [name for name in os.listdir(directory) if not name.startswith(".")] if directory else []  # noqa: PTH208
    except (NotADirectoryError, FileNotFoundError):
        return []
    except OSError as error:
        raise UserError(f"Cannot read {directory}: {error.strerror}.") from error


def find_child(directory: Path | None, *names: str) -> Path | None:
    """Return the first of the lower-case `names` that `directory` holds in any letter case."""
    entries = {name.lower(): name for name in sorted(name for name in list_names(directory) if name.lower() in names)}
    return next((directory / entries[name] for name in names if directory and name in entries), None)


def find_children(directory: Path, pattern: str) -> list[Path]:
    """Return the sorted entries whose whole name matches the regular expression `pattern`, in any letter case."""
    expression = re.compile(pattern, re.IGNORECASE)
    return [directory / name for name in sorted(filter(expression.fullmatch, list_names(directory)))]


def require_child(directory: Path, name: str, layout: str) -> Path:
    """Return `find_child`, or refuse `directory`, which is otherwise in the format `layout`."""
    path = find_child(directory, name.lower())
    if path is None:
        raise UserError(f"{directory} has the layout of {layout}, but {name} is missing.")
    return path


def parse_frame_number(stem: str) -> FrameNumber:
    return tuple(float(number) if "." in number else int(number) for number in _NUMBER.findall(stem))


def list_numbered_files(
    directory: Path | None, suffixes: Collection[str], stem_pattern: str = ".*"
) -> dict[FrameNumber, Path]:
    """Return files keyed and sorted by the numbers in their names, so that `7.jpg` pairs with `depth_0007.png`."""
    files: dict[FrameNumber, Path] = {}
    for path in find_children(directory, _make_name_pattern(suffixes, stem_pattern)) if directory else []:
        if key := parse_frame_number(path.stem):
            if key in files:
                raise UserError(
                    f"{files[key]} and {path.name} have the same frame number, so the order of the frames is unknown. "
                    "Give each kind of image its own directory, such as color/ and depth/."
                )
            files[key] = path
    return dict(sorted(files.items()))


def has_numbered_files(directory: Path | None, suffixes: Collection[str], stem_pattern: str = ".*") -> bool:
    expression = re.compile(rf"(?=.*[0-9].*\.){_make_name_pattern(suffixes, stem_pattern)}", re.IGNORECASE)
    return any(map(expression.fullmatch, list_names(directory)))


def _make_name_pattern(suffixes: Collection[str], stem_pattern: str) -> str:
    return f"(?:{stem_pattern})(?:{'|'.join(map(re.escape, suffixes))})"


def match_numbering(
    files: dict[FrameNumber, Path], colour_paths: dict[FrameNumber, Path], description: str
) -> dict[FrameNumber, Path]:
    """Return `files` under the numbers of the colour images that they belong to.

    If both their first and their last number are one above or below the colour's, they are counted from another base.
    """
    if not (files and colour_paths):
        return files
    for shift in (1, -1):
        shifted = {(*number[:-1], number[-1] + shift): path for number, path in files.items()}
        if min(shifted) == min(colour_paths) and max(shifted) == max(colour_paths):
            return shifted
    if not files.keys() & colour_paths.keys():
        raise UserError(f"{description} are not numbered like the colour images.")
    return files


def convert_frame_poses(
    stored_poses: Sequence[np.ndarray | None], convention: PoseConvention, times: Sequence[float] | None = None
) -> list[np.ndarray | None]:
    """Convert one stored pose per frame. Without `times`, `convention.time_offset` is in frames."""
    indices = [index for index, pose in enumerate(stored_poses) if pose is not None]
    poses = convention.convert_poses(np.array([stored_poses[index] for index in indices]))
    if convention.time_offset and len(stored_poses) > 1:
        frame_times = np.arange(len(stored_poses), dtype=float) if times is None else np.array(times)
        period = float(np.median(np.diff(frame_times)))
        return sample_poses(frame_times[indices] + convention.time_offset, poses, frame_times, 0.999 * period)
    poses_by_index = dict(zip(indices, poses, strict=True))
    return [poses_by_index.get(index) for index in range(len(stored_poses))]


def convert_timed_poses(
    pose_times: np.ndarray, stored_poses: np.ndarray, convention: PoseConvention, times: np.ndarray, tolerance: float
) -> list[np.ndarray | None]:
    """Convert a trajectory in any order, and return its pose at each of `times` as `sample_poses` does."""
    order = np.argsort(pose_times, kind="stable")
    poses = convention.convert_poses(stored_poses[order])
    return sample_poses(pose_times[order] + convention.time_offset, poses, times, tolerance)


def add_records(manifest: Manifest, frames: Sequence[FrameFiles], options: ReaderOptions) -> Manifest:
    """Return `manifest` with records that decode the files on demand."""
    intrinsics = options.intrinsics or (manifest.calibration.intrinsics if manifest.calibration else None)
    apply_orientation = bool(frames) and _needs_exif_orientation(frames, intrinsics)
    manifest.records = [
        FrameRecord(
            source=str(frame.colour_path),
            name=frame.colour_path.stem,
            time=float(frame.time),
            read_colour=partial(read_colour, frame.colour_path, apply_orientation),
            read_depth=partial(read_depth_files, frame.depth_path, frame.confidence_path) if frame.depth_path else None,
            world_from_camera=frame.world_from_camera,
            read_right=partial(read_colour, frame.right_path, apply_orientation) if frame.right_path else None,
            calibration=frame.calibration,
        )
        for frame in frames
    ]
    return manifest


def read_depth_files(depth_path: Path, confidence_path: Path | None) -> np.ndarray:
    """Return the stored depth, without the pixels whose confidence is 0."""
    depth = read_depth(depth_path)
    return mask_unconfident_depth(depth, read_image(confidence_path), confidence_path) if confidence_path else depth


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the width and the height from the file's header; zeros if it is unreadable."""
    return _read_image_header(path)[:2]


def _needs_exif_orientation(frames: Sequence[FrameFiles], intrinsics: Sequence[float] | None) -> bool:
    """Return whether to rotate the colour images as a viewer would.

    Depth, intrinsics and poses describe the sensor's pixels, which are the stored ones, unless their shape shows
    that they were made from the rotated images.
    """
    width, height, orientation = _read_image_header(frames[0].colour_path)
    depth_path = next((frame.depth_path for frame in frames if frame.depth_path), None)
    if orientation in _TRANSPOSING_ORIENTATIONS and (depth_path or intrinsics):
        calibrated_size = read_depth(depth_path).shape[::-1] if depth_path else (intrinsics or ())[2:4]
        return width != height and (calibrated_size[0] > calibrated_size[1]) != (width > height)
    return depth_path is None and all(frame.world_from_camera is None for frame in frames)


def _read_image_header(path: Path) -> tuple[int, int, int]:
    """Return the width, the height and the EXIF orientation, and refuse an oversized image before it is decoded.

    The decoder reports whatever else is wrong with the file.
    """
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as header:
            validate_image_size(*header.size, path.parent)
            return (*header.size, header.getexif().get(ExifTags.Base.Orientation, 1))
    except Image.DecompressionBombError as error:
        raise UserError(f"{path} exceeds the limit of {MAX_IMAGE_SIDE} pixels a side. Downscale the images.") from error
    except (OSError, ValueError, SyntaxError):
        return 0, 0, 1
