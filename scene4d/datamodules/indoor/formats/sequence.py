"""ScanNet's export layout (`color/`, `depth/`, `pose/`), its variant with `K.txt` and `poses.txt`, and plain images."""

import re
from pathlib import Path

import numpy as np

from scene4d.datamodules.indoor.formats import directories, nice_slam
from scene4d.datamodules.indoor.formats.calibration import parse_camera_matrix, read_calibration, read_numbers
from scene4d.datamodules.indoor.formats.directories import FrameFiles, FrameNumber, find_child, list_numbered_files
from scene4d.datamodules.indoor.formats.pairing import PAIRING_TOLERANCE, pair_by_time
from scene4d.datamodules.indoor.formats.pose_tables import read_pose_table
from scene4d.datamodules.indoor.manifest import Calibration, Manifest, ReaderOptions
from scene4d.io.trajectory import parse_pose_matrix
from scene4d.utils.errors import UserError

COLOUR_DIRECTORY_NAMES = ("color", "colour", "rgb", "images", "image")
DEPTH_DIRECTORY_NAMES = ("depth", "depths")
_CAMERA_MATRIX_NAMES = ("k.txt", "cam_k.txt", "intrinsics.txt", "camera-intrinsics.txt")


def matches_path(path: Path) -> bool:
    return directories.has_numbered_files(find_colour_directory(path), directories.COLOUR_SUFFIXES)


def read_manifest(path: Path, options: ReaderOptions) -> Manifest:
    manifest = Manifest("sequence folder", [])
    read_sequence_calibration(path, manifest, options)
    is_replica = manifest.calibration is not None and manifest.calibration.intrinsics == nice_slam.INTRINSICS
    if is_replica and re.fullmatch(r"(office|room)_?\d", path.resolve().name) and manifest.depth_scale is None:
        manifest.depth_scale = nice_slam.DEPTH_SCALE
    colour_paths = list_colour_images(path)
    return add_sequence_records(
        path, manifest, colour_paths, read_poses(path, manifest, colour_paths, options), options
    )


def find_colour_directory(directory: Path) -> Path:
    return find_child(directory, *COLOUR_DIRECTORY_NAMES) or directory


def list_colour_images(directory: Path) -> dict[FrameNumber, Path]:
    return list_numbered_files(find_colour_directory(directory), directories.COLOUR_SUFFIXES)


def read_sequence_calibration(directory: Path, manifest: Manifest, options: ReaderOptions) -> None:
    """Set what `K.txt` or the like states, unless the files of `read_calibration` or the user state it too."""
    default_calibration = manifest.calibration
    read_calibration(directory, manifest)
    path = find_child(directory, *_CAMERA_MATRIX_NAMES)
    if path and manifest.calibration is default_calibration and options.intrinsics is None:
        numbers = read_numbers(path)
        manifest.calibration = Calibration(tuple(numbers) if len(numbers) == 4 else parse_camera_matrix(numbers, path))


def read_poses(
    directory: Path, manifest: Manifest, colour_paths: dict[FrameNumber, Path], options: ReaderOptions
) -> list[np.ndarray | None]:
    """Return the stored pose of each image, from one file per frame or from one table."""
    paths = list_numbered_files(find_child(directory, "pose", "poses"), (".txt", ".csv"))
    poses = read_pose_files(directories.match_numbering(paths, colour_paths, f"The poses in {directory}"), colour_paths)
    table_path = find_child(directory, "pose.txt", "poses.txt", "poses.csv")
    if table_path and all(pose is None for pose in poses):
        try:
            quaternion_order = options.pose_convention.quaternion_order
            poses, manifest.has_pose_quaternions = read_pose_table(table_path, list(colour_paths), quaternion_order)
        except UserError as error:  # the images can still be mapped
            manifest.left_out.append(f"{error} Its poses are left out.")
    return poses


def read_pose_files(paths: dict[FrameNumber, Path], colour_paths: dict[FrameNumber, Path]) -> list[np.ndarray | None]:
    return [
        parse_pose_matrix(read_numbers(paths[number]), paths[number]) if number in paths else None
        for number in colour_paths
    ]


def add_sequence_records(
    directory: Path,
    manifest: Manifest,
    colour_paths: dict[FrameNumber, Path],
    stored_poses: list[np.ndarray | None],
    options: ReaderOptions,
) -> Manifest:
    """Return `manifest` with a record for each colour image, and the depth image that belongs to it."""
    depth_paths = list_numbered_files(find_child(directory, *DEPTH_DIRECTORY_NAMES), directories.DEPTH_SUFFIXES)
    if all(len(number) == 1 and number[0] > 1e6 and isinstance(number[0], float) for number in depth_paths):
        depth_paths = _match_stamps(depth_paths, colour_paths) or depth_paths
    depth_paths = directories.match_numbering(depth_paths, colour_paths, f"The depth images in {directory}")
    poses = directories.convert_frame_poses(stored_poses, options.pose_convention)
    frames = [
        FrameFiles(index, colour_path, depth_paths.get(number), poses[index])
        for index, (number, colour_path) in enumerate(colour_paths.items())
    ]
    return directories.add_records(manifest, frames, options)


def _match_stamps(
    depth_paths: dict[FrameNumber, Path], colour_paths: dict[FrameNumber, Path]
) -> dict[FrameNumber, Path]:
    """Return depth images that are named by their Unix times under the names of the nearest colour images."""
    colour_times, depth_times = (
        np.array([number[-1] for number in paths], float) for paths in (colour_paths, depth_paths)
    )
    paths = list(depth_paths.values())
    indices = pair_by_time(colour_times, depth_times, PAIRING_TOLERANCE)
    return {number: paths[index] for number, index in zip(colour_paths, indices, strict=True) if index >= 0}
