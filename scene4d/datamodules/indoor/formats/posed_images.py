"""What the results of structure from motion share: images in any order, each with its own camera and pose."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from scene4d.datamodules.indoor.formats import directories
from scene4d.datamodules.indoor.formats.directories import FrameFiles, parse_frame_number
from scene4d.datamodules.indoor.manifest import Calibration, Manifest, ReaderOptions

_MIN_VIEW_RATIO = 0.87  # a frame with less of the common camera's width or height would have a wide, empty border


def make_centred_calibration(intrinsics: Sequence[float], size: tuple[int, int], is_fisheye: bool) -> Calibration:
    """Convert intrinsics in which the centre of the first pixel is (0.5, 0.5)."""
    fx, fy, cx, cy, *distortion = intrinsics
    return Calibration((fx, fy, cx - 0.5, cy - 0.5, *distortion), size, is_fisheye)


def add_posed_images(
    manifest: Manifest, frames: Sequence[FrameFiles], source: Path, options: ReaderOptions
) -> Manifest:
    """Return `manifest` with the frames that exist and cover one common camera, in the order of their names."""
    present_frames = [frame for frame in frames if frame.colour_path.is_file()]
    if missing_count := len(frames) - len(present_frames):
        example = next(frame.colour_path for frame in frames if not frame.colour_path.is_file())
        manifest.left_out.append(
            f"{missing_count} images of {source}, such as {example}, are missing and are left out."
        )
    calibrations = [frame.calibration for frame in present_frames if frame.calibration]
    if not calibrations:
        return manifest
    views = np.array([_measure_view(calibration) for calibration in calibrations])
    common_index = np.abs(views - np.median(views, axis=0)).sum(1).argmin()
    manifest.calibration = calibrations[common_index]
    is_kept = (views >= _MIN_VIEW_RATIO * views[common_index]).all(1)
    kept_frames = list(itertools.compress(present_frames, is_kept))
    if other_count := len(present_frames) - len(kept_frames):
        manifest.left_out.append(
            f"{other_count} images of {source} have a narrower view than most, as when zoomed in or turned to "
            "portrait, and are left out."
        )
    kept_frames.sort(
        key=lambda frame: (frame.colour_path.parent, parse_frame_number(frame.colour_path.stem), frame.colour_path)
    )
    poses = directories.convert_frame_poses([frame.world_from_camera for frame in kept_frames], options.pose_convention)
    kept_frames = [
        frame._replace(time=index, world_from_camera=poses[index]) for index, frame in enumerate(kept_frames)
    ]
    manifest.is_colour_only = not any(frame.depth_path for frame in kept_frames)
    manifest.has_metric_poses = not manifest.is_colour_only
    return directories.add_records(manifest, kept_frames, options)


def _measure_view(calibration: Calibration) -> np.ndarray:
    """Return the width and the height of the image in focal lengths; zeros if the calibration is invalid."""
    with np.errstate(all="ignore"):
        view = np.divide(np.array(calibration.size, float), calibration.intrinsics[:2])
    return np.where(np.isfinite(view) & (view > 0), view, 0)
