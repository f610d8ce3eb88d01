"""Tests a recording's depth and poses against its own frames, before any time is spent on mapping."""

import dataclasses
import logging
from collections.abc import Callable, Sequence

import numpy as np

from scene4d.datamodules.indoor.checks.depth_scale import (
    CONFIRMED_MEDIAN_RANGE,
    PLAUSIBLE_MEDIAN_RANGE,
    DepthStatistics,
)
from scene4d.datamodules.indoor.checks.depth_timing import find_offset_by_agreement, is_offset_contradicted
from scene4d.datamodules.indoor.checks.frame_pairs import FramePair, sample_frame_pairs
from scene4d.datamodules.indoor.checks.inverse_depth import is_depth_inverted
from scene4d.datamodules.indoor.checks.pose_search import GivenTrajectory
from scene4d.datamodules.indoor.checks.registration import MAX_SENSOR_SKEW, find_misregistration, score_registration
from scene4d.datamodules.indoor.checks.report import CheckReport
from scene4d.datamodules.indoor.checks.trajectory_check import TrajectoryVerdict, assess_trajectory
from scene4d.datamodules.indoor.checks.views import ViewCache
from scene4d.datamodules.indoor.recording_reader import Recording
from scene4d.io.indoor import Frame
from scene4d.utils.errors import UserError

logger = logging.getLogger(__name__)

_PAIR_COUNT = 8
_MIN_OBSERVED_AGREEMENT = 0.3
_MIN_AGREEMENT_WITHOUT_EDGES = 0.6  # if the edges of depth and colour do not coincide either
_USUAL_AGREEMENT = 0.85
_MAX_CHANCE_EDGE_SCORE = 0.04
_MIN_AGREEMENT_PAIR_COUNT = 4


def check_recording(
    recording: Recording,
    *,
    trajectory: GivenTrajectory | None = None,
    requires_poses: bool = False,
    uses_depth: bool = True,
) -> Recording:
    """Return the recording with its `check_report`, and with another depth scale if the poses determine one.

    Args:
        recording: As `open_recording(..., check=False)` returns it.
        trajectory: Poses from another file that will be mapped with. They must match the frames.
        requires_poses: Whether the recording's own poses must match the frames. If not, such poses are left out.
        uses_depth: Whether the depth will be used. If not, it is neither checked nor used to check the poses.

    Raises:
        UserError: The frames contradict the depth or the required poses. It names the setting that fits, if any.
    """
    if recording.manifest.is_live:  # it cannot be read ahead, and its SDK supplies the calibration
        depth_scale = recording.depth_scale if uses_depth else None
        return recording.with_check_report(CheckReport(depth_scale, recording.manifest.depth_scale_source))
    if not uses_depth:
        report = _check_frames(recording.without_depth(), trajectory, requires_poses)[1]
    else:
        recording, report = _check_frames(_drop_applied_calibration(recording), trajectory, requires_poses)
    if report.pose_error:
        logger.warning("The recording's poses are not used. %s", report.pose_error)
        recording = recording.without_poses()
    return recording.with_check_report(report)


def check_trajectory(trajectory: GivenTrajectory, read_frame: Callable[[int], Frame]) -> None:
    """Refuse poses that contradict frames whose depth is known to be right."""
    views = ViewCache(read_frame, len(trajectory.times))
    frame_indices = sorted(trajectory.poses)
    pairs = sample_frame_pairs(views, frame_indices, trajectory.poses, _PAIR_COUNT)
    depth_images = [view.depth for view in views.get_decoded_views().values() if view.depth is not None]
    depth = DepthStatistics.from_images(depth_images, 1.0)
    verdict = assess_trajectory(trajectory, views, pairs, frame_indices, depth, "frame {}".format)
    if verdict.error:
        raise UserError(verdict.error)


def _check_frames(
    recording: Recording, trajectory: GivenTrajectory | None, requires_poses: bool, scale_source: str | None = None
) -> tuple[Recording, CheckReport]:
    manifest = recording.manifest
    scale_source = scale_source or manifest.depth_scale_source
    own_trajectory = GivenTrajectory(
        recording.poses, recording.times, manifest.pose_convention, manifest.has_pose_quaternions, str(recording.path)
    )
    tested_trajectory = trajectory or own_trajectory
    depth = recording.depth_statistics
    views = ViewCache(recording.__getitem__, len(recording))
    frame_indices = _select_frames(recording, tested_trajectory)
    pairs = sample_frame_pairs(views, frame_indices, tested_trajectory.poses, _PAIR_COUNT)
    if depth is not None and scale_source != "poses":  # else it was checked under the previous scale
        _check_depth_against_colour(recording, views, pairs)

    verdict = assess_trajectory(tested_trajectory, views, pairs, frame_indices, depth, recording.get_source)
    is_required = requires_poses or trajectory is not None
    if verdict.depth_scale is not None:
        if scale_source == "layout" and depth is not None and depth.prefers_scale(verdict.depth_scale):
            return _check_frames(recording.with_depth_scale(verdict.depth_scale), trajectory, requires_poses, "poses")
        verdict = _report_depth_scale_conflict(recording, tested_trajectory, verdict, scale_source, is_required)
    if verdict.error and is_required:
        raise UserError(verdict.error)
    _check_depth_scale(recording, scale_source, verdict.is_scale_confirmed)

    pose_error = verdict.error
    if trajectory is not None:  # then the recording's own poses are the reference for it
        own_indices = _select_frames(recording, own_trajectory)
        own_verdict = assess_trajectory(own_trajectory, views, pairs, own_indices, depth, recording.get_source)
        pose_error = own_verdict.error or ("Their scale is not the depth's." if own_verdict.depth_scale else None)
    depth_scale = depth.scale if depth else None
    report = CheckReport(depth_scale, scale_source, verdict.is_scale_confirmed, pose_error=pose_error)
    if verdict.pair_count and not verdict.error:
        return recording, dataclasses.replace(
            report, depth_agreement=verdict.depth_agreement, pair_count=verdict.pair_count, are_poses_tested=True
        )
    agreements = _list_observed_agreements(pairs)
    agreement = float(np.median(agreements)) if agreements else None
    return recording, dataclasses.replace(report, depth_agreement=agreement, pair_count=len(agreements))


def _select_frames(recording: Recording, trajectory: GivenTrajectory) -> list[int]:
    """Return the frames that have all that is to be checked, or else as much as possible."""
    depth_indices = recording.depth_indices if recording.depth_statistics else []
    complete_indices = [index for index in depth_indices if index in trajectory.poses]
    return complete_indices if len(complete_indices) > 1 else depth_indices or sorted(trajectory.poses)


def _list_observed_agreements(pairs: Sequence[FramePair]) -> list[float]:
    return [agreement for pair in pairs if (agreement := pair.observed_agreement) is not None]


def _drop_applied_calibration(recording: Recording) -> Recording:
    """Ignore a depth calibration file if the depth fits the colour clearly better without it."""
    if recording.depth_camera is None or not recording.depth_camera.may_be_applied:
        return recording
    as_stored = recording.with_registered_depth()
    frame_indices = recording.depth_indices[:: len(recording.depth_indices) // 5 + 1]
    calibrated_score, stored_score = (
        score_registration(ViewCache(candidate.__getitem__, len(candidate)), frame_indices)
        for candidate in (recording, as_stored)
    )
    return as_stored if stored_score > max(1.3 * calibrated_score, _MAX_CHANCE_EDGE_SCORE) else recording


def _check_depth_against_colour(recording: Recording, views: ViewCache, pairs: Sequence[FramePair]) -> None:
    assert recording.depth_size is not None
    frame_indices = list(views.get_decoded_views()) or recording.depth_indices
    if is_depth_inverted(pairs, filter(None, map(views.get_view, frame_indices[:: len(frame_indices) // 6 + 1]))):
        raise UserError(
            f"The depth images of {recording.path} hold disparity or inverse depth: the reciprocals of their values "
            "describe a rigid scene, and the values do not. Convert them to z-depth (for stereo, fx * baseline / "
            "disparity), or set mode=mono."
        )
    camera = recording.camera
    stretch = 1.0
    if recording.depth_camera is None:  # the depth was resized to the colour's aspect ratio
        stretch = (recording.depth_size[0] / recording.depth_size[1]) / (camera.width / camera.height)
    frame_period = float(np.ptp(recording.times)) / max(len(recording) - 1, 1)
    agreements = _list_observed_agreements(pairs)
    agreement = float(np.median(agreements)) if len(agreements) >= _MIN_AGREEMENT_PAIR_COUNT else 1.0
    misregistration = find_misregistration(views, frame_indices, stretch, frame_period, agreement < _USUAL_AGREEMENT)
    frame_offset = misregistration and misregistration.frame_offset
    if frame_offset and is_offset_contradicted(views, pairs, frame_offset):
        frame_offset = None  # smooth depth, as a phone's is, has few edges, and they can fit another frame by chance
    if misregistration is None and agreement < _USUAL_AGREEMENT:
        frame_offset = find_offset_by_agreement(views, pairs)
    if frame_offset and abs(frame_offset) * frame_period >= MAX_SENSOR_SKEW:
        offset = frame_offset * recording.manifest.stride
        raise UserError(
            f"The depth of {recording.path} is not synchronised with its colour: each colour image matches "
            f"the depth {abs(offset)} frame{'s' * (abs(offset) > 1)} {'later' if offset > 0 else 'earlier'}. "
            f"Set depth_offset={recording.manifest.depth_offset + offset}."
        )
    if misregistration and misregistration.warp:
        raise UserError(
            f"The depth of {recording.path} is not registered to its colour: their edges do not coincide. Register "
            "it, or set the depth camera's intrinsics; the edges suggest "
            f"depth_intrinsics={_estimate_depth_intrinsics(recording, misregistration.warp)}."
        )
    if agreement >= _MIN_AGREEMENT_WITHOUT_EDGES:
        return
    edge_score = score_registration(views, frame_indices)
    if np.quantile(agreements, 0.75) < _MIN_OBSERVED_AGREEMENT or (edge_score and edge_score < _MAX_CHANCE_EDGE_SCORE):
        raise UserError(
            f"The depth of {recording.path} does not match its colour: under the motion that the images show, "
            f"{agreement:.0%} of it agrees between overlapping views. Check that it is z-depth of the same "
            "frames and that the intrinsics are right, or set mode=mono."
        )


def _estimate_depth_intrinsics(recording: Recording, warp: Sequence[float]) -> str:
    """Return the intrinsics of the stored depth images under which the depth is displaced by `warp`."""
    assert recording.depth_size is not None
    size = np.array([recording.camera.width, recording.camera.height])
    zooms = np.array(warp[:2])
    focal_lengths, principal_point = recording.camera.intrinsics.double().numpy()[:4].reshape(2, 2)
    # The optical axis is at the pixel p for which centre + zoom (p - centre) + shift is the principal point.
    centre = (size - 1) / 2
    axis_pixel = centre + (principal_point - centre - np.array(warp[2:]) * size[0]) / zooms
    current = recording.camera.resize(*recording.depth_size).intrinsics.double().numpy()[:4]
    if recording.depth_camera is not None:
        current = np.array(recording.depth_camera.intrinsics[:4])
    estimate = [*current[:2] / zooms, *current[2:] + current[:2] * (axis_pixel - principal_point) / focal_lengths]
    return "[" + ",".join(f"{value:.0f}" for value in estimate) + "]"


def _report_depth_scale_conflict(
    recording: Recording, trajectory: GivenTrajectory, verdict: TrajectoryVerdict, scale_source: str, is_required: bool
) -> TrajectoryVerdict:
    """Raise, unless a stated depth scale is the more credible and the poses are optional; then blame the poses."""
    depth = recording.depth_statistics
    assert depth is not None and verdict.depth_scale is not None
    factor = verdict.depth_scale / depth.scale
    message = (
        f"With a depth scale of {depth.scale:g} units per metre, the camera of {recording.path} moves {factor:.3g} "
        f"times as far as its poses say. Set depth_scale={verdict.depth_scale:g} (a median depth of "
        f"{depth.compute_median(verdict.depth_scale):.2g} m) if the poses are right, or depth_scale={depth.scale:g} "
        f"poses.units={trajectory.convention.metres_per_unit * factor:.3g} ({depth.median:.2g} m) if the depth is."
    )
    if is_required or scale_source == "layout" or depth.prefers_scale(verdict.depth_scale):
        raise UserError(message)
    return TrajectoryVerdict(error=message)


def _check_depth_scale(recording: Recording, scale_source: str, is_confirmed: bool) -> None:
    depth = recording.depth_statistics
    if depth is None:
        return
    is_assumed = scale_source == "layout" and not is_confirmed
    lowest, highest = PLAUSIBLE_MEDIAN_RANGE if is_assumed else CONFIRMED_MEDIAN_RANGE
    summary = f"With a depth scale of {depth.scale:g}, the median depth in {recording.path} is {depth.median:.3g} m"
    if is_assumed and (suspected_scale := depth.find_suspected_scale()):
        raise UserError(
            f"{summary}, and with {suspected_scale:g} it is {depth.compute_median(suspected_scale):.3g} m. Neither "
            f"the files nor poses tell which is right. Set depth_scale={suspected_scale:g} or "
            f"depth_scale={depth.scale:g}, the stored units per metre."
        )
    if not lowest <= depth.median <= highest:
        raise UserError(
            f"{summary}, which is implausible indoors. Set depth_scale= to the stored units per metre "
            "(1000 for millimetres)."
        )
