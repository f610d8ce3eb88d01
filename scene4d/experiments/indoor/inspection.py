"""`scene4d inspect` on a recording."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from scene4d.datamodules.indoor.checks.recording_check import check_recording
from scene4d.datamodules.indoor.recording_reader import Recording
from scene4d.experiments.indoor.map_input import open_configured_recording
from scene4d.experiments.specs.recording import RecordingSettings
from scene4d.geometry.se3 import transform_points
from scene4d.io.indoor import Frame
from scene4d.io.inspection import Inspection
from scene4d.io.pose_convention import PoseConvention
from scene4d.report.overlays import draw_depth_overlay
from scene4d.report.page import FigureImage
from scene4d.utils.errors import UserError

_NEIGHBOUR_GAP = 10  # frames, at most, to the one whose depth is warped by the poses
_WARP_SAMPLE_COUNT = 6000
_MIN_WARPED_FRACTION = 0.3  # of the points; with fewer in view, a nearer frame is tried


@contextmanager
def _suppress_reader_warnings() -> Iterator[None]:
    """The inspection lists what they say."""
    reader_logger = logging.getLogger("scene4d.datamodules.indoor")
    previous_level = reader_logger.level
    reader_logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        reader_logger.setLevel(previous_level)


@_suppress_reader_warnings()
def inspect_recording(path: str, settings: RecordingSettings, sample_count: int) -> Inspection:
    """Open and check a recording as `map` does with `slam=given`, and draw `sample_count` of its frames."""
    recording = open_configured_recording(path, settings, PoseConvention.from_settings(settings.poses.model_dump()))
    inspection = Inspection()
    try:
        checked = check_recording(recording)
    except UserError as error:
        inspection.problems.append(str(error))
    else:
        report = checked.check_report
        assert report is not None
        inspection.checks += filter(None, [report.format_summary()])
        if report.pose_error:  # the overlays show these poses, so that the error can be seen
            inspection.problems.append(report.pose_error)
            recording = recording.with_depth_scale(checked.depth_scale)
        else:
            recording = checked.with_upright_images()
        if recording.poses and not (report.are_poses_tested or report.pose_error):
            inspection.checks.append("The poses are not tested, since too few frames could be compared.")
    inspection.found = _describe_recording(recording)
    inspection.left_out = _list_left_out(recording)
    _draw_overlays(recording, sample_count, inspection)
    return inspection


def _describe_recording(recording: Recording) -> dict[str, str]:
    manifest = recording.manifest
    times = np.array(recording.times)
    found = {"format": recording.layout, "frames": str(len(recording))}
    if not manifest.is_live and np.ptp(times) > 0 and not np.array_equal(times, times.round()):
        found["frames"] += f" in {np.ptp(times):.1f} s, at {(len(times) - 1) / np.ptp(times):.3g} Hz"
    camera = recording.camera
    found["colour"] = "{}x{}".format(*recording.stored_size) + f", used at {camera.width}x{camera.height}"
    if recording.quarter_turns:
        found["colour"] += f", rotated upright by {90 * recording.quarter_turns} degrees anticlockwise"
    found["camera"] = "fx {:.1f}, fy {:.1f}, cx {:.1f}, cy {:.1f}".format(*recording.calibration.intrinsics[:4])
    if recording.calibration.is_fisheye or any(recording.calibration.intrinsics[4:]):
        found["camera"] += f", with {'fisheye' if recording.calibration.is_fisheye else 'radial-tangential'} distortion"
    found["depth"] = _describe_depth(recording)
    found["poses"] = "none"
    if poses := recording.poses:
        length = np.linalg.norm(np.diff([pose[:3, 3] for pose in poses.values()], axis=0), axis=1).sum()
        unit = "m" if manifest.has_metric_poses else "units of an arbitrary scale"
        found["poses"] = f"{len(poses)} frames, along {length:.2f} {unit}"
    if recording.odometry_indices:
        found["odometry"] = f"{len(recording.odometry_indices)} frames"
    if manifest.imu:
        found["IMU"] = f"{len(manifest.imu.times)} samples in {np.ptp(manifest.imu.times):.1f} s"
    return found


def _describe_depth(recording: Recording) -> str:
    frame_count = len(recording.depth_indices)
    if recording.baseline:
        return f"{frame_count} stereo pairs, with a baseline of {recording.baseline:.3f} m"
    if recording.depth_size is None:
        return "none, so it needs mode=mono" if not recording.manifest.is_colour_only else "none"
    description = "{} images of {}x{}".format(frame_count, *recording.depth_size)
    description += f", {recording.depth_scale:g} units per metre"
    if statistics := recording.depth_statistics:
        description += f", median {statistics.median:.2f} m"
    return description + ", registered to the colour by its calibration" * (recording.depth_camera is not None)


def _list_left_out(recording: Recording) -> list[str]:
    manifest = recording.manifest
    sentences = list(manifest.left_out)
    if manifest.unused_topics:
        sentences.append(f"These topics of images are not used: {', '.join(manifest.unused_topics)}.")
    if manifest.has_topics and not recording.poses:
        sentences.append("Poses are read from /tf only with topics.world_frame=.")
    for part, indices in (("depth", set(recording.depth_indices)), ("a pose", set(recording.poses))):
        missing_indices = [index for index in range(len(recording)) if index not in indices]
        if indices and missing_indices:
            first_source = recording.get_source(missing_indices[0])
            sentences.append(f"Frames without {part}: {len(missing_indices)}. The first is {first_source}.")
    return sentences


def _draw_overlays(recording: Recording, sample_count: int, inspection: Inspection) -> None:
    """Add an overlay for each sampled frame, and a problem for each that cannot be read."""
    candidates = [0] if recording.manifest.is_live else recording.depth_indices or range(len(recording))
    poses = recording.poses
    for position in np.unique(np.linspace(0, len(candidates) - 1, sample_count).round().astype(int)):
        try:
            frame = recording[candidates[position]]
            caption, image = _draw_frame(recording, frame, poses)
        except UserError as error:
            inspection.problems += [str(error)] * (str(error) not in inspection.problems)
        else:
            inspection.overlays[caption] = image


def _draw_frame(recording: Recording, frame: Frame, poses: dict[int, np.ndarray]) -> tuple[str, FigureImage]:
    caption = f"Frame {frame.index} ({frame.name})"
    if frame.depth is None or not frame.depth.any():
        return f"{caption}, which has no depth", frame.image
    near, far = np.quantile(frame.depth[frame.depth > 0], [0.01, 0.99]).tolist()
    depth_range = (0.95 * near, 1.05 * far)
    overlay = draw_depth_overlay(frame.image, frame.depth, depth_range)
    for gap in (_NEIGHBOUR_GAP, -_NEIGHBOUR_GAP, 3, -3, 1, -1):
        if frame.index in poses and frame.index + gap in poses:
            warped_depth = _warp_depth(recording[frame.index + gap], frame)
            min_count = _MIN_WARPED_FRACTION * _WARP_SAMPLE_COUNT * (frame.depth > 0).mean()
            if np.count_nonzero(warped_depth) >= (min_count if abs(gap) > 1 else 1):
                caption += f": its depth (left), and that of frame {frame.index + gap} moved by the poses (right)"
                return caption, np.hstack([overlay, draw_depth_overlay(frame.image, warped_depth, depth_range)])
    return f"{caption} with its depth", overlay


def _warp_depth(source: Frame, target: Frame) -> np.ndarray:
    """Return a grid of the depths of `source` as a sparse depth image of `target`."""
    warped_depth = np.zeros(target.image.shape[:2], np.float32)
    if source.depth is None or source.world_from_camera is None or target.world_from_camera is None:
        return warped_depth
    stride = max(round(np.sqrt(source.depth.size / _WARP_SAMPLE_COUNT)), 1)
    depths = source.depth[::stride, ::stride]
    points = (source.camera.compute_rays().numpy()[::stride, ::stride] * depths[..., None])[depths > 0]
    points = transform_points(np.linalg.inv(target.world_from_camera) @ source.world_from_camera, points)
    points = points[np.argsort(-points[:, 2])]  # the nearest point is written last
    pixels, is_visible = (tensor.numpy() for tensor in target.camera.project(torch.from_numpy(points).float()))
    columns, rows = np.floor(pixels[is_visible] + 0.5).astype(int).T
    warped_depth[rows.clip(max=target.camera.height - 1), columns.clip(max=target.camera.width - 1)] = points[
        is_visible, 2
    ]
    return warped_depth
