"""The TUM RGB-D layout: `rgb.txt`, `depth.txt` and optionally `groundtruth.txt`."""

import re
from pathlib import Path

import numpy as np

from scene4d.datamodules.indoor.formats.directories import FrameFiles, add_records, find_child
from scene4d.datamodules.indoor.formats.pairing import PAIRING_TOLERANCE, has_distinct_times, pair_by_time
from scene4d.datamodules.indoor.formats.sequence import read_sequence_calibration
from scene4d.datamodules.indoor.manifest import Calibration, Manifest, ReaderOptions
from scene4d.io.text_tables import read_lines, read_raw_lines
from scene4d.io.trajectory import read_trajectory, sample_poses, validate_pose_times
from scene4d.utils.errors import UserError

_POSE_TOLERANCE = 0.08  # seconds between an image and a pose
_DEPTH_SCALE = 5000.0
_IMAGE_SIZE = (640, 480)
_FREIBURG_INTRINSICS = {
    "1": (517.3, 516.5, 318.6, 255.3, 0.2624, -0.9531, -0.0054, 0.0026, 1.1633),
    "2": (520.9, 521.0, 325.1, 249.7, 0.2312, -0.7849, -0.0033, -0.0001, 0.9172),
    "3": (535.4, 539.2, 320.1, 247.6),
}
_LIST_ROW = re.compile(r'"?([0-9]+(?:\.[0-9]*)?)"?[\s,;]+"?([^\0"]+?)"?[\s,;]*')


def matches_path(path: Path) -> bool:
    return find_child(path, "rgb.txt") is not None


def read_manifest(path: Path, options: ReaderOptions) -> Manifest:
    colour_list_path = find_child(path, "rgb.txt")
    trajectory_path = find_child(path, "groundtruth.txt")
    manifest = Manifest("TUM", [], depth_scale=_DEPTH_SCALE, has_pose_quaternions=trajectory_path is not None)
    # The camera is named by the directory or, if that was renamed, by the comments at the top of the lists.
    headers = [line for file in (colour_list_path, trajectory_path) if file for line in read_raw_lines(file)[:4]]
    if match := re.search(r"(?:freiburg|\bfr)([123])", " ".join([*headers, path.resolve().name]), re.IGNORECASE):
        manifest.calibration = Calibration(_FREIBURG_INTRINSICS[match[1]], _IMAGE_SIZE)
    read_sequence_calibration(path, manifest, options)

    times, colour_paths = read_image_list(colour_list_path, manifest)
    depth_times, depth_paths = read_image_list(find_child(path, "depth.txt"), manifest)
    depth_indices = pair_by_time(times, depth_times, PAIRING_TOLERANCE)
    poses: list[np.ndarray | None] = [None] * len(times)
    if trajectory_path:
        pose_times, trajectory = read_trajectory(trajectory_path, options.pose_convention)
        validate_pose_times(pose_times, trajectory, trajectory_path)
        poses = sample_poses(pose_times, trajectory, times, _POSE_TOLERANCE)
    frames = [
        FrameFiles(time, colour_path, depth_paths[depth_index] if depth_index >= 0 else None, pose)
        for time, colour_path, depth_index, pose in zip(times, colour_paths, depth_indices, poses, strict=True)
    ]
    return add_records(manifest, frames, options)


def read_image_list(path: Path | None, manifest: Manifest) -> tuple[np.ndarray, list[Path]]:
    """Return the times and the files of a list, in order of time. Images that share a timestamp are left out."""
    if path is None:
        return np.zeros(0), []
    rows = set()
    for line_number, line in read_lines(path):
        match = _LIST_ROW.fullmatch(line)
        if match is None or re.match(r"[0-9]+[\s,;]", match[2]):  # the latter is the rest of a decimal comma
            raise UserError(f"{path}, line {line_number}: expected a time and a file name, found '{line[:60]}'.")
        rows.add((float(match[1]), path.parent / match[2].replace("\\", "/")))
    sorted_rows = sorted(rows)
    times = np.array([time for time, _ in sorted_rows])
    distinct_times, counts = np.unique(times, return_counts=True)
    is_ambiguous = np.isin(times, distinct_times[counts > 1])
    if is_ambiguous.any():
        summary = f"{path} lists {is_ambiguous.sum()} images with duplicate timestamps, the first at "
        summary += f"{times[is_ambiguous][0]:.6f}"
        if not has_distinct_times(times):
            raise UserError(f"{summary}, so colour, depth and poses cannot be paired. Write distinct timestamps.")
        manifest.left_out.append(f"{summary}. They are left out.")
    return times[~is_ambiguous], [sorted_rows[index][1] for index in np.flatnonzero(~is_ambiguous)]
