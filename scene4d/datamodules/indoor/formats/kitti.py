"""A drive of KITTI raw (`*_sync`), or a sequence of KITTI's odometry benchmark, as a stereo recording."""

from pathlib import Path

import numpy as np

from scene4d.datamodules.driving.kitti.calibration import CalibrationFile, read_rig
from scene4d.datamodules.driving.kitti.drive import KittiDrive
from scene4d.datamodules.indoor.formats import directories
from scene4d.datamodules.indoor.formats.calibration import parse_camera_matrix, read_numbers
from scene4d.datamodules.indoor.formats.directories import FrameFiles, find_child, list_numbered_files, require_child
from scene4d.datamodules.indoor.formats.pose_tables import read_pose_table
from scene4d.datamodules.indoor.manifest import Calibration, Manifest, ReaderOptions, RightCamera
from scene4d.utils.errors import UserError

_CAMERA_PAIRS = ((2, 3), (0, 1))  # the left and the right colour camera, and the grey ones
_RAW_NAME = "image_0{}"
_ODOMETRY_NAME = "image_{}"


def matches_path(path: Path) -> bool:
    return bool(_find_cameras(path, _RAW_NAME) or _find_cameras(path, _ODOMETRY_NAME))


def read_manifest(path: Path, options: ReaderOptions) -> Manifest:
    if cameras := _find_cameras(path, _RAW_NAME):
        manifest, frames = _read_raw_drive(path, cameras)
    else:
        manifest, frames = _read_odometry_sequence(path, _find_cameras(path, _ODOMETRY_NAME))
    manifest.is_colour_only = manifest.right_camera is None
    stored_poses = [frame.world_from_camera for frame in frames]
    poses = directories.convert_frame_poses(stored_poses, options.pose_convention, [frame.time for frame in frames])
    frames = [frame._replace(world_from_camera=pose) for frame, pose in zip(frames, poses, strict=True)]
    return directories.add_records(manifest, frames, options)


def _find_cameras(directory: Path, name_format: str) -> list[int]:
    """Return the index of the left camera, and that of its right camera if it is there."""
    for pair in _CAMERA_PAIRS:
        if (directory / name_format.format(pair[0])).is_dir():
            return [index for index in pair if (directory / name_format.format(index)).is_dir()]
    return []


def _read_raw_drive(path: Path, cameras: list[int]) -> tuple[Manifest, list[FrameFiles]]:
    names = [_RAW_NAME.format(index) for index in cameras]
    rig = read_rig(path.absolute().parent, names)
    drive = KittiDrive(path, rig, names, {}, 0)
    camera = rig.cameras[0]
    calibration = Calibration(tuple(camera.intrinsics.tolist()), (camera.width, camera.height))
    manifest = Manifest("KITTI raw", [], calibration)
    vehicle_from_camera = np.asarray(rig.vehicle_from_camera)
    if len(cameras) == 2:
        left_from_right = np.linalg.inv(vehicle_from_camera[0]) @ vehicle_from_camera[1]
        manifest.right_camera = RightCamera.from_baseline(calibration, left_from_right[0, 3])
    if drive.left_out_count:
        manifest.left_out.append(f"{drive.left_out_count} frames of {path} lack an image or OXTS, and are left out.")
    frames = [
        FrameFiles(
            time_us / 1e6,
            drive.get_image_path(0, index),
            world_from_camera=drive.global_from_vehicle[index] @ vehicle_from_camera[0],
            right_path=drive.get_image_path(1, index) if len(cameras) == 2 else None,
        )
        for index, time_us in enumerate(drive.times_us.tolist())
    ]
    return manifest, frames


def _read_odometry_sequence(path: Path, cameras: list[int]) -> tuple[Manifest, list[FrameFiles]]:
    layout = "KITTI odometry"
    calibration_file = CalibrationFile(require_child(path, "calib.txt", layout))
    projections = [calibration_file.read_matrix(f"P{index}", 3, 4) for index in cameras]
    calibration = Calibration(parse_camera_matrix(projections[0].ravel().tolist(), calibration_file.path))
    if min(np.linalg.det(projection[:, :3]) for projection in projections) <= 0:
        raise UserError(f"{calibration_file.path}: P{cameras[0]} or P{cameras[-1]} does not describe a camera.")
    # P = K [I | t], where t is the position of camera 0 in this camera's frame.
    positions = [-np.linalg.solve(projection[:, :3], projection[:, 3]) for projection in projections]
    manifest = Manifest(layout, [], calibration)
    left_paths, *other_paths = (
        list_numbered_files(path / _ODOMETRY_NAME.format(index), directories.COLOUR_SUFFIXES) for index in cameras
    )
    right_paths = other_paths[0] if other_paths else {}
    if right_paths:
        manifest.right_camera = RightCamera.from_baseline(calibration, positions[1][0] - positions[0][0])

    times_path = require_child(path, "times.txt", layout)
    times = np.array(read_numbers(times_path))
    frame_count = int(max((number[-1] for number in left_paths), default=-1)) + 1
    if len(times) < frame_count or not (np.isfinite(times).all() and (np.diff(times) > 0).all()):
        raise UserError(f"{times_path} must hold {frame_count} ascending times, got {len(times)} numbers.")
    poses: list[np.ndarray | None] = [None] * len(times)
    sequence_path = path.absolute()
    poses_path = find_child(path, "poses.txt") or sequence_path.parent.parent / "poses" / f"{sequence_path.name}.txt"
    if poses_path.is_file():
        reference_from_left = np.eye(4)
        reference_from_left[:3, 3] = positions[0]
        reference_poses = read_pose_table(poses_path, [(index,) for index in range(len(times))], None)[0]
        poses = [None if pose is None else pose @ reference_from_left for pose in reference_poses]
    frames = [
        FrameFiles(times[int(number[-1])], left_path, None, poses[int(number[-1])], right_path=right_paths.get(number))
        for number, left_path in left_paths.items()
    ]
    return manifest, frames
