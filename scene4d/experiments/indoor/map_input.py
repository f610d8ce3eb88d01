"""Opens and checks the input of `scene4d map`."""

import logging

from scene4d.datamodules.generated.room import Room
from scene4d.datamodules.indoor.checks.pose_search import GivenTrajectory
from scene4d.datamodules.indoor.checks.recording_check import check_recording, check_trajectory
from scene4d.datamodules.indoor.checks.report import CheckReport
from scene4d.datamodules.indoor.recording_reader import Recording
from scene4d.datamodules.indoor.recordings import open_recording
from scene4d.experiments.specs.map import MapConfig
from scene4d.experiments.specs.recording import RecordingSettings
from scene4d.freeocc.slam.given import GivenPoses
from scene4d.freeocc.slam.interface import Slam
from scene4d.freeocc.slam.system import KeyframeSlam
from scene4d.io.pose_convention import PoseConvention
from scene4d.io.trajectory import read_trajectory, validate_pose_times
from scene4d.utils.errors import UserError

logger = logging.getLogger(__name__)

MapInput = Recording | Room


def open_input(config: MapConfig) -> MapInput:
    """Open `config.input` without checking it."""
    convention = PoseConvention.from_settings(config.poses.model_dump())
    if config.slam.get("trajectory_file"):  # then `poses` describes that file
        convention = PoseConvention()
    if config.is_generated_room:
        return Room(config.room.seed, config.room.frames, config.room.width)
    return open_configured_recording(config.input, config, convention)


def open_configured_recording(path: str, settings: RecordingSettings, convention: PoseConvention) -> Recording:
    """Open a recording without checking it, and refuse the settings that it would ignore."""
    recording = open_recording(
        path,
        settings.intrinsics,
        settings.depth_scale,
        topics=settings.topics.model_dump(),
        poses=convention,
        depth_intrinsics=settings.depth_intrinsics,
        depth_offset=settings.depth_offset or 0,
        frames=slice(settings.frames.start, settings.frames.stop, settings.frames.stride),
        odometry_file=settings.odometry_file,
        check=False,
    )
    _validate_settings_apply(path, settings, recording, convention)
    return recording


def check_input(config: MapConfig, frames: MapInput, slam: Slam, mode: str) -> MapInput:
    """Refuse an input that `slam` cannot map or whose frames contradict it, and return it as checked."""
    trajectory = _read_given_trajectory(config, frames, slam)
    if isinstance(frames, Room):
        if trajectory is not None and not config.skip_checks:
            check_trajectory(trajectory, frames.__getitem__)
        return frames
    if mode == "rgbd" and not frames.has_depth and isinstance(slam, KeyframeSlam | GivenPoses):
        raise UserError(f"{config.input} has no depth. For colour alone, set mode=mono.")
    requires_poses = isinstance(slam, GivenPoses) and trajectory is None
    if requires_poses and not frames.poses:
        if frames.manifest.has_topics and not config.topics.world_frame:
            raise UserError("slam=given needs a bag's poses: set topics.world_frame= to a frame of /tf, such as map.")
        raise UserError(f"slam=given needs poses, but {config.input} has none. Leave slam= out to estimate them.")
    if requires_poses and not frames.manifest.has_metric_poses and config.poses.units is None:
        slam.metric = False
    uses_depth = mode == "rgbd" and frames.has_depth
    if frames.baseline and not uses_depth:
        frames = frames.without_depth()  # which saves the stereo matching
    if config.skip_checks:
        depth_scale = frames.depth_scale if uses_depth else None
        report = CheckReport(depth_scale, frames.manifest.depth_scale_source, is_skipped=True)
        frames = frames.with_check_report(report)
    else:
        frames = check_recording(frames, trajectory=trajectory, requires_poses=requires_poses, uses_depth=uses_depth)
    if frames.check_report and (summary := frames.check_report.format_summary()):
        logger.info("%s", summary)
    if not _uses_saved_results(config):
        frames = frames.with_upright_images()
    if frames.quarter_turns:
        logger.info(
            "The images and their camera are rotated upright, %d degrees anticlockwise.", 90 * frames.quarter_turns
        )
    return frames


def _uses_saved_results(config: MapConfig) -> bool:
    """Return whether the SLAM or the semantics read files, which describe the images as they are stored."""
    entries = [*config.slam.items(), *(config.semantics or {}).items()]
    return any(value and key.endswith(("_dir", "_file", "_path")) for key, value in entries)


def _validate_settings_apply(
    path: str, config: RecordingSettings, recording: Recording, convention: PoseConvention
) -> None:
    reasons: dict[str, str] = {}
    if not recording.manifest.has_topics:
        reasons |= {f"topics.{key}={name}": "is not a bag" for key, name in config.topics if name}
    if recording.depth_size is None:
        keys = ("depth_scale", "depth_intrinsics", "depth_offset")
        reason = "has no depth images" if recording.baseline else "has no depth"
        reasons |= {f"{key}={getattr(config, key)}": reason for key in keys if getattr(config, key)}
    if config.odometry_file:  # then `poses` describes that file
        convention = PoseConvention()
    if not (recording.poses or recording.odometry_indices):
        reasons |= dict.fromkeys(convention.format_overrides(), "has no poses")
    elif convention.quaternion_order and not recording.manifest.has_pose_quaternions:
        reasons[f"poses.quaternion_order={convention.quaternion_order}"] = "has no columns of quaternions"
    for setting, reason in reasons.items():
        raise UserError(f"{setting} has no effect, since {path} {reason}.")


def _read_given_trajectory(config: MapConfig, frames: MapInput, slam: Slam) -> GivenTrajectory | None:
    """Return the poses that `slam=given` takes from `slam.trajectory_file`, after applying `config.poses` to it."""
    convention = PoseConvention.from_settings(config.poses.model_dump())
    if not isinstance(slam, GivenPoses) or slam.trajectory_file is None:
        if config.slam.get("trajectory_file") and (overrides := convention.format_overrides()):
            raise UserError(f"{overrides[0]} has no effect on slam.trajectory_file, except with slam=given.")
        return None
    validate_pose_times(*read_trajectory(slam.trajectory_file, convention), slam.trajectory_file)
    slam.set_pose_convention(convention)
    if isinstance(frames, Recording) and frames.manifest.is_live:  # its frames have no times yet
        return GivenTrajectory({}, frames.times, convention, True, str(slam.trajectory_file))
    poses = {index: pose for index, pose in enumerate(slam.find_poses(frames.times)) if pose is not None}
    if not poses:
        raise UserError(
            f"No time in {slam.trajectory_file} is a frame's time: the frames run from {frames.times[0]:.6f} to "
            f"{frames.times[-1]:.6f} (their indices, if the recording has no clock). poses.time_offset= shifts it."
        )
    return GivenTrajectory(poses, frames.times, convention, True, str(slam.trajectory_file))
