"""7-Scenes, 3DMatch and BundleFusion: `frame-N.color.png`, `frame-N.depth.png` and `frame-N.pose.txt` side by side."""

from pathlib import Path

import numpy as np

from scene4d.datamodules.indoor.formats import directories
from scene4d.datamodules.indoor.formats.calibration import parse_camera_matrix, read_camera_matrix, set_depth_camera
from scene4d.datamodules.indoor.formats.directories import FrameFiles, find_child, find_children, list_numbered_files
from scene4d.datamodules.indoor.formats.sequence import read_pose_files
from scene4d.datamodules.indoor.manifest import Calibration, DepthCamera, Manifest, ReaderOptions
from scene4d.io.files import wrap_read_errors
from scene4d.io.text_tables import read_raw_lines
from scene4d.io.trajectory import make_poses_from_vectors

_COLOUR_STEM = r".*[._]colou?r"
# 7-Scenes states only its depth camera, and its images are not registered. The colour camera and the offset are a
# Kinect's usual ones, as DSAC* uses them; the offset is from the Kinect calibration of the LIRIS activities dataset.
_KINECT_SIZE = (640, 480)
_KINECT_DEPTH_INTRINSICS = (585.0, 585.0, 320.0, 240.0)
_KINECT_COLOUR_INTRINSICS = (525.0, 525.0, 320.0, 240.0)
_KINECT_COLOUR_FROM_DEPTH = (-0.02556, 0.0001, 0.00203, 0.00408, -0.00395, -0.00135, 0.99998)  # x y z qx qy qz qw


def matches_path(path: Path) -> bool:
    return _find_frame_directory(path) is not None


def read_manifest(path: Path, options: ReaderOptions) -> Manifest:
    directory = _find_frame_directory(path) or path
    colour_paths = list_numbered_files(directory, directories.COLOUR_SUFFIXES, _COLOUR_STEM)
    depth_paths = list_numbered_files(directory, directories.DEPTH_SUFFIXES, r".*[._]depth")
    poses = read_pose_files(list_numbered_files(directory, (".txt",), r".*[._]pose"), colour_paths)

    manifest = Manifest("3DMatch", [])
    _read_calibration(directory, manifest)
    is_kinect = manifest.calibration is None or manifest.calibration.intrinsics == _KINECT_DEPTH_INTRINSICS
    if is_kinect and directories.read_image_size(next(iter(colour_paths.values()))) == _KINECT_SIZE:
        colour_from_depth = make_poses_from_vectors(np.array([_KINECT_COLOUR_FROM_DEPTH]))[0]
        depth_camera = DepthCamera(_KINECT_DEPTH_INTRINSICS, colour_from_depth, may_be_applied=True)
        manifest = Manifest("7-Scenes", [], Calibration(_KINECT_COLOUR_INTRINSICS), depth_camera=depth_camera)
        depth_from_colour = np.linalg.inv(colour_from_depth)  # KinectFusion tracked the depth camera
        poses = [None if pose is None else pose @ depth_from_colour for pose in poses]
    poses = directories.convert_frame_poses(poses, options.pose_convention)
    frames = [
        FrameFiles(index, colour_path, depth_paths.get(number), poses[index])
        for index, (number, colour_path) in enumerate(colour_paths.items())
    ]
    return directories.add_records(manifest, frames, options)


def _find_frame_directory(path: Path) -> Path | None:
    """Return `path`, or the only sequence of the scene at `path`."""
    children = [child for child in find_children(path, r"seq-[0-9]+|data") if child.is_dir()]
    for directory in (path, *(children if len(children) == 1 else ())):
        has_colour = directories.has_numbered_files(directory, directories.COLOUR_SUFFIXES, _COLOUR_STEM)
        if has_colour and directories.has_numbered_files(directory, (".png", ".txt"), r".*[._](depth|pose)"):
            return directory
    return None


def _read_calibration(directory: Path, manifest: Manifest) -> None:
    for parent in (directory, directory.resolve().parent):
        if path := find_child(parent, "camera-intrinsics.txt"):
            manifest.calibration = Calibration(read_camera_matrix(path))
            return
        if path := find_child(parent, "info.txt"):
            _read_sensor_info(path, manifest)
            return


def _read_sensor_info(path: Path, manifest: Manifest) -> None:
    """Read the `key = values` lines that BundleFusion's sensor data is exported with."""
    entries = {key.strip(): values.split() for key, _, values in (line.partition("=") for line in read_raw_lines(path))}
    if "m_calibrationColorIntrinsic" not in entries:
        return
    with wrap_read_errors(path, "a BundleFusion info file"):
        colour_intrinsics, depth_intrinsics = (
            parse_camera_matrix([float(value) for value in entries[key]], f"{key} in {path}")
            for key in ("m_calibrationColorIntrinsic", "m_calibrationDepthIntrinsic")
        )
    manifest.layout = "BundleFusion"
    manifest.calibration = Calibration(colour_intrinsics)
    set_depth_camera(manifest, depth_intrinsics, np.eye(4), np.eye(4))
