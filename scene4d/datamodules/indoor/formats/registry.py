"""The recording formats, and the choice among them."""

from pathlib import Path
from typing import Protocol

from scene4d.datamodules.indoor.formats import (
    arkit_scenes,
    bag,
    colmap,
    euroc,
    icl_nuim,
    kitti,
    nerfstudio,
    nice_slam,
    open3d,
    realsense,
    record3d,
    rtabmap,
    scannet_sens,
    sequence,
    seven_scenes,
    stray_scanner,
    tum,
    video,
)
from scene4d.datamodules.indoor.formats.diagnosis import describe_unrecognised_directory
from scene4d.datamodules.indoor.formats.directories import find_child
from scene4d.datamodules.indoor.manifest import Manifest, ReaderOptions
from scene4d.utils.errors import UserError


class RecordingFormat(Protocol):
    """A module that reads one format. To add a format, write such a module and list it in `FORMATS`."""

    def matches_path(self, path: Path) -> bool:
        """Return whether `path`, which need not exist, is in this format."""

    def read_manifest(self, path: Path, options: ReaderOptions) -> Manifest:
        """List the frames and read the calibration and the poses, without decoding images."""


FORMATS: tuple[RecordingFormat, ...] = (  # the first match is used, so the less specific layouts come later
    realsense,
    bag,
    video,
    tum,
    nice_slam,
    euroc,
    kitti,
    stray_scanner,
    record3d,
    arkit_scenes,
    rtabmap,
    nerfstudio,
    colmap,
    seven_scenes,
    icl_nuim,
    open3d,
    sequence,
    scannet_sens,
)
_FILE_SUFFIXES = (*video.SUFFIXES, *bag.SUFFIXES, ".sens", ".r3d", ".json")


def find_format(path: Path) -> RecordingFormat | None:
    formats = [recording_format for recording_format in FORMATS if recording_format.matches_path(path)]
    if sequence in formats and find_child(path, *sequence.DEPTH_DIRECTORY_NAMES):
        # A reconstruction that was made from an RGB-D sequence must not hide its depth and its metric poses.
        formats = [
            each for each in formats if each is not colmap and (each is not nerfstudio or nerfstudio.has_depth(path))
        ]
    return formats[0] if formats else None


def read_manifest(path: Path, options: ReaderOptions) -> Manifest:
    """Read the manifest of the recording at `path`, in whichever format it has."""
    if recording_format := find_format(path):
        return recording_format.read_manifest(path, options)
    if not path.exists():
        raise UserError(f"The recording {path} does not exist.")
    if path.is_dir():
        raise UserError(describe_unrecognised_directory(path, lambda child: find_format(child) is not None))
    raise UserError(f"{path} is not a recording: expected a directory or {', '.join(_FILE_SUFFIXES)}.")
