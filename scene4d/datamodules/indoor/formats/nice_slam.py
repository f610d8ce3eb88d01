"""Replica as NICE-SLAM distributes it: `results/frameN.jpg`, `results/depthN.png` and `traj.txt`."""

from pathlib import Path

from scene4d.datamodules.indoor.formats import directories
from scene4d.datamodules.indoor.formats.calibration import read_calibration
from scene4d.datamodules.indoor.formats.directories import FrameFiles, find_child, list_numbered_files
from scene4d.datamodules.indoor.manifest import Calibration, Manifest, ReaderOptions
from scene4d.io.text_tables import read_rows
from scene4d.io.trajectory import parse_pose_matrix

INTRINSICS = (600.0, 600.0, 599.5, 339.5)
DEPTH_SCALE = 6553.5
_IMAGE_SIZE = (1200, 680)


def matches_path(path: Path) -> bool:
    return directories.has_numbered_files(find_child(path, "results"), directories.COLOUR_SUFFIXES, "frame.*")


def read_manifest(path: Path, options: ReaderOptions) -> Manifest:
    manifest = Manifest("NICE-SLAM Replica", [], Calibration(INTRINSICS, _IMAGE_SIZE), DEPTH_SCALE)
    read_calibration(path, manifest)

    image_directory = find_child(path, "results")
    colour_paths = list_numbered_files(image_directory, directories.COLOUR_SUFFIXES, "frame.*")
    depth_paths = list_numbered_files(image_directory, directories.DEPTH_SUFFIXES, "depth.*")
    depth_paths = directories.match_numbering(depth_paths, colour_paths, f"The depth images in {path}")
    trajectory_path = find_child(path, "traj.txt")
    rows = read_rows(trajectory_path) if trajectory_path else []
    stored_poses = [parse_pose_matrix(row, f"Row {index} of {trajectory_path}") for index, row in enumerate(rows, 1)]
    # Poses are looked up by frame number, so that a dropped frame shifts nothing.
    poses = dict(enumerate(directories.convert_frame_poses(stored_poses, options.pose_convention)))
    frames = [
        FrameFiles(index, colour_path, depth_paths.get(number), poses.get(int(number[0])))
        for index, (number, colour_path) in enumerate(colour_paths.items())
    ]
    return directories.add_records(manifest, frames, options)
