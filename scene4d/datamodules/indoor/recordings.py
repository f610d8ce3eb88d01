"""Opens any indoor recording as a sequence of `Frame`s with a pinhole camera and depth in metres."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import PositiveFloat

from scene4d.datamodules.indoor.checks.recording_check import check_recording
from scene4d.datamodules.indoor.formats.registry import read_manifest
from scene4d.datamodules.indoor.intrinsics import validate_intrinsics_length
from scene4d.datamodules.indoor.manifest import Calibration, DepthCamera, Intrinsics, Manifest, ReaderOptions
from scene4d.datamodules.indoor.recording_reader import Recording
from scene4d.io.pose_convention import PoseConvention
from scene4d.io.trajectory import read_trajectory, sample_poses, validate_pose_times
from scene4d.utils.errors import UserError
from scene4d.utils.validation import validate_data

logger = logging.getLogger(__name__)

_ODOMETRY_TOLERANCE = 0.25  # seconds between an image and the poses around it


def open_recording(
    path: str | Path,
    intrinsics: Sequence[float] | None = None,
    depth_scale: float | None = None,
    max_width: int = 1280,
    topics: Mapping[str, str | None] | None = None,
    *,
    poses: PoseConvention | None = None,
    depth_intrinsics: Sequence[float] | None = None,
    depth_offset: int = 0,
    frames: slice | None = None,
    odometry_file: str | Path | None = None,
    check: bool = True,
) -> Recording:
    """Open a recording in any supported format, or the live camera `realsense` or `realsense:FRAMES`.

    Args:
        path: A directory or a file.
        intrinsics: fx, fy, cx, cy of the colour images as stored, optionally followed by OpenCV's k1, k2, p1, p2, k3.
            They replace the recording's own. A negative fy, as ICL-NUIM states, implies `axes="unity"`.
        depth_scale: Stored depth units per metre, which replace the recording's own.
        max_width: Wider images are downscaled to this many pixels.
        topics: For a bag, the `colour`, `depth`, `right` and `imu` topics, and the `world_frame` and the
            `odometry_frame` of /tf to take poses in.
        poses: The convention of `odometry_file` if that is given, and else of the recording's poses after the format's
            own convention is applied. By default `world_from_camera` in metres with OpenCV's axes.
        depth_intrinsics: Those of the depth images as stored, if they are not registered to the colour images.
        depth_offset: Frame i takes the depth that would be paired with frame i + `depth_offset`.
        frames: The frames to keep. The others are never decoded.
        odometry_file: A TUM trajectory that gives each frame's `odometry_from_camera`.
        check: Whether to test the recording against its own frames with `check_recording`, and then to rotate it
            upright. Faulty depth is refused, and poses that contradict the frames are left out with a warning.
    """
    path = Path(path).expanduser()
    if depth_scale is not None:
        depth_scale = validate_data(PositiveFloat, depth_scale, prefix="depth_scale")
    options = ReaderOptions(
        _parse_intrinsics("intrinsics", intrinsics),
        _parse_intrinsics("depth_intrinsics", depth_intrinsics),
        topics or {},
        PoseConvention() if odometry_file or poses is None else poses,
    )
    manifest = _read_calibrated_manifest(path, options)
    for sentence in manifest.left_out:
        logger.warning("%s", sentence)
    if not manifest.records:
        raise UserError(" ".join([f"The recording {path} has no frames.", *manifest.left_out]))
    _apply_depth_overrides(manifest, options.depth_intrinsics, depth_scale, depth_offset)
    if frames is not None and frames != slice(None):
        _select_frames(manifest, frames, path)
    if odometry_file:
        _read_odometry(manifest, Path(odometry_file).expanduser(), poses)
    recording = Recording(path, manifest, max_width)
    return check_recording(recording).with_upright_images() if check else recording


def _parse_intrinsics(key: str, values: Sequence[float] | None) -> Intrinsics | None:
    if values is None:
        return None
    intrinsics = validate_data(tuple[float, ...], values.tolist() if hasattr(values, "tolist") else values, prefix=key)
    validate_intrinsics_length(key, intrinsics)
    return intrinsics


def _read_calibrated_manifest(path: Path, options: ReaderOptions) -> Manifest:
    """Read the manifest with the user's intrinsics. A negative fy, from either, means that y points up."""
    manifest = read_manifest(path, options)
    calibrations = [manifest.calibration, options.intrinsics and Calibration(options.intrinsics)]
    is_left_handed = any(calibration.intrinsics[1] < 0 for calibration in calibrations if calibration)
    if is_left_handed and options.pose_convention.axes == "opencv":
        options = replace(options, pose_convention=replace(options.pose_convention, axes="unity"))
        manifest = manifest if manifest.is_live else read_manifest(path, options)
    manifest.pose_convention = options.pose_convention
    if options.intrinsics is not None:
        manifest.calibration = Calibration(options.intrinsics)
        for record in manifest.records:
            record.calibration = None
    if manifest.calibration is not None:
        fx, fy, *others = manifest.calibration.intrinsics
        manifest.calibration = replace(manifest.calibration, intrinsics=(fx, abs(fy), *others))
    return manifest


def _apply_depth_overrides(
    manifest: Manifest, depth_intrinsics: Intrinsics | None, depth_scale: float | None, depth_offset: int
) -> None:
    if depth_intrinsics is not None:
        depth_camera = manifest.depth_camera or DepthCamera(depth_intrinsics)
        manifest.depth_camera = DepthCamera(depth_intrinsics, depth_camera.colour_from_depth)
    if depth_scale is not None:
        manifest.depth_scale = depth_scale
        manifest.depth_scale_source = "setting"
    if depth_offset:
        if manifest.is_live:
            raise UserError(f"depth_offset={depth_offset} is not possible with a live camera.")
        manifest.depth_offset = depth_offset
        depth_readers = dict(enumerate(record.read_depth for record in manifest.records))
        for index, record in enumerate(manifest.records):
            record.read_depth = depth_readers.get(index + depth_offset)


def _select_frames(manifest: Manifest, frames: slice, path: Path) -> None:
    values = {"start": frames.start, "stop": frames.stop, "stride": frames.step}
    settings = " ".join(f"frames.{key}={value}" for key, value in values.items() if value is not None)
    if manifest.is_live:
        raise UserError(f"{settings} is not possible with a live camera. Set input=realsense:FRAMES.")
    if frames.step is not None and frames.step < 1:
        raise UserError(f"frames.stride must be >= 1, got {frames.step}.")
    if not manifest.records[frames]:
        raise UserError(f"{settings} selects none of the {len(manifest.records)} frames of {path}.")
    manifest.records = manifest.records[frames]
    manifest.stride = frames.step or 1


def _read_odometry(manifest: Manifest, path: Path, convention: PoseConvention | None) -> None:
    if manifest.is_live:
        raise UserError(f"odometry_file={path} is not possible with a live camera.")
    pose_times, trajectory = read_trajectory(path, convention)
    validate_pose_times(pose_times, trajectory, path)
    times = [record.time for record in manifest.records]
    poses = sample_poses(pose_times, trajectory, times, _ODOMETRY_TOLERANCE)
    if all(pose is None for pose in poses):
        raise UserError(
            f"No time in odometry_file={path} is a frame's time: the frames run from {times[0]:.6f} to "
            f"{times[-1]:.6f} (their indices, if the recording has no clock). poses.time_offset= shifts it."
        )
    for record, pose in zip(manifest.records, poses, strict=True):
        record.odometry_from_camera = pose
