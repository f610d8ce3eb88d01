"""ICL-NUIM's PNG release: `rgb/`, `depth/` and `*.gt.freiburg`, or a sequence directory that is named after it."""

import re
from pathlib import Path

from scene4d.datamodules.indoor.formats import sequence
from scene4d.datamodules.indoor.formats.directories import find_children
from scene4d.datamodules.indoor.manifest import Calibration, Manifest, ReaderOptions
from scene4d.io.pose_convention import PoseConvention
from scene4d.io.trajectory import read_trajectory, sample_poses

CALIBRATION = Calibration((481.2, -480.0, 319.5, 239.5), (640, 480))  # POV-Ray's y axis points up
_DEPTH_SCALE = 5000.0
_DIRECTORY_NAME = re.compile(r"icl[-_ ]?nuim|traj[0-9]n?_frei", re.IGNORECASE)
_TRAJECTORY_NAME = r".*\.gt\.freiburg"


def matches_path(path: Path) -> bool:
    is_named = _DIRECTORY_NAME.search(path.resolve().name) or find_children(path, _TRAJECTORY_NAME)
    return bool(is_named) and sequence.matches_path(path)


def read_manifest(path: Path, options: ReaderOptions) -> Manifest:
    manifest = Manifest("ICL-NUIM", [], CALIBRATION, _DEPTH_SCALE)
    sequence.read_sequence_calibration(path, manifest, options)
    colour_paths = sequence.list_colour_images(path)
    if trajectory_paths := find_children(path, _TRAJECTORY_NAME):
        convention = PoseConvention(quaternion_order=options.pose_convention.quaternion_order)
        pose_numbers, trajectory = read_trajectory(trajectory_paths[0], convention)  # its times are frame numbers
        poses = sample_poses(pose_numbers, trajectory, [number[-1] for number in colour_paths], 0)
        manifest.has_pose_quaternions = True
    else:
        poses = sequence.read_poses(path, manifest, colour_paths, options)
    return sequence.add_sequence_records(path, manifest, colour_paths, poses, options)
