"""Open3D's layout: `image/` or `color/`, `depth/`, a `.log` trajectory, and a camera or camera trajectory in JSON."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from scene4d.datamodules.indoor.formats import directories, sequence
from scene4d.datamodules.indoor.formats.calibration import FileSchema, parse_camera_matrix
from scene4d.datamodules.indoor.formats.directories import FrameNumber, find_child, find_children
from scene4d.datamodules.indoor.formats.pose_tables import assign_poses
from scene4d.datamodules.indoor.manifest import Calibration, Manifest, ReaderOptions
from scene4d.io.files import read_json
from scene4d.io.text_tables import read_rows
from scene4d.io.trajectory import parse_pose_matrix
from scene4d.utils.errors import UserError
from scene4d.utils.validation import validate_data

_PRIMESENSE = Calibration((525.0, 525.0, 319.5, 239.5), (640, 480))  # Open3D's default camera
_JSON_NAME = r".*(camera|intrinsic|trajectory).*\.json"
_LOG_NAME = r".*(traj|odometry|pose).*\.log|.*-traj\.txt"


class _Intrinsic(FileSchema):
    width: PositiveInt
    height: PositiveInt
    intrinsic_matrix: Annotated[list[float], Field(min_length=9, max_length=9)]  # column-major
    depth_scale: PositiveFloat | None = None  # written by Open3D's RealSense recorder


class _Parameters(FileSchema):
    extrinsic: Annotated[list[float], Field(min_length=16, max_length=16)]  # camera_from_world, column-major
    intrinsic: _Intrinsic


class _Trajectory(FileSchema):
    parameters: Annotated[list[_Parameters], Field(min_length=1)]


def matches_path(path: Path) -> bool:
    if not (find_child(path, "depth") and sequence.matches_path(path)):
        return False
    has_camera = any(b'"intrinsic_matrix"' in file.read_bytes() for file in find_children(path, _JSON_NAME))
    return has_camera or bool(find_child(path, "image") or _find_log(path))


def read_manifest(path: Path, options: ReaderOptions) -> Manifest:
    manifest = Manifest("Open3D", [])
    colour_paths = sequence.list_colour_images(path)
    stated_poses: list[np.ndarray | None] = []
    for json_path in find_children(path, _JSON_NAME):
        stated_poses = _read_camera_json(json_path, read_json(json_path), manifest) or stated_poses
    sequence.read_sequence_calibration(path, manifest, options)
    is_default_size = directories.read_image_size(next(iter(colour_paths.values()))) == _PRIMESENSE.size
    if manifest.calibration is None and options.intrinsics is None and is_default_size:
        manifest.calibration = _PRIMESENSE
        manifest.layout += ", with its default PrimeSense camera"
    poses = sequence.read_poses(path, manifest, colour_paths, options)
    if all(pose is None for pose in poses):
        try:
            poses = _read_trajectory(path, stated_poses, list(colour_paths)) or poses
        except UserError as error:  # the images can still be mapped
            manifest.left_out.append(f"{error} Its poses are left out.")
    return sequence.add_sequence_records(path, manifest, colour_paths, poses, options)


def _find_log(directory: Path) -> Path | None:
    """Prefer the optimised trajectory, which the reconstruction system writes into `scene/`, to the odometry."""
    optimised_path = find_child(directory, "trajectory.log") or find_child(directory / "scene", "trajectory.log")
    return optimised_path or next(iter(find_children(directory, _LOG_NAME)), None)


def _read_trajectory(
    directory: Path, json_poses: list[np.ndarray | None], frame_numbers: list[FrameNumber]
) -> list[np.ndarray | None]:
    path = _find_log(directory)
    if path is None:
        return json_poses and assign_poses(json_poses, frame_numbers, f"The camera trajectory in {directory}")
    rows = read_rows(path)
    if not rows or [len(row) for row in rows] != [3, 4, 4, 4, 4] * (len(rows) // 5):
        raise UserError(f"{path} is not a .log trajectory: expected 3 integers and then a 4x4 matrix for each frame.")
    matrices = (np.ravel(rows[start + 1 : start + 5]).tolist() for start in range(0, len(rows), 5))
    poses = [parse_pose_matrix(matrix, f"Pose {number} of {path}") for number, matrix in enumerate(matrices, 1)]
    return assign_poses(poses, frame_numbers, path)


def _read_camera_json(path: Path, content: Any, manifest: Manifest) -> list[np.ndarray | None]:
    """Set the calibration from a PinholeCameraIntrinsic or PinholeCameraTrajectory, and return the latter's poses."""
    poses: list[np.ndarray | None] = []
    if isinstance(content, dict) and "parameters" in content:
        parameters = validate_data(_Trajectory, content, path).parameters
        intrinsic = parameters[0].intrinsic
        for index, entry in enumerate(parameters):
            matrix = np.reshape(entry.extrinsic, (4, 4)).T.ravel().tolist()
            camera_from_world = parse_pose_matrix(matrix, f"parameters[{index}].extrinsic in {path}")
            poses.append(None if camera_from_world is None else np.linalg.inv(camera_from_world))
    elif isinstance(content, dict) and "intrinsic_matrix" in content:
        intrinsic = validate_data(_Intrinsic, content, path)
    else:
        manifest.left_out.append(f"{path} is left out, since it has no intrinsic_matrix.")
        return poses
    matrix = np.reshape(intrinsic.intrinsic_matrix, (3, 3)).T.ravel().tolist()
    intrinsics = parse_camera_matrix(matrix, f"The transpose of intrinsic_matrix in {path}")
    manifest.calibration = Calibration(intrinsics, (intrinsic.width, intrinsic.height))
    if intrinsic.depth_scale:
        manifest.depth_scale = round(intrinsic.depth_scale, 2)
        manifest.depth_scale_source = "file"
    return poses
