"""Association of the images of unsynchronised cameras into frames."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Int64

from scene4d.datamodules.driving.timeline import PoseTimeline
from scene4d.io.trajectory import find_nearest_times

MAX_FRAME_OFFSET_US = 60_000  # between a frame and its scan or boxes
DEFAULT_PERIOD_US = 100_000.0
_MAX_CAMERA_OFFSET_PERIODS = 0.75


def compute_period(times_us: np.ndarray) -> float:
    """Return the median interval of sorted times, in microseconds."""
    return float(np.median(np.diff(times_us))) if len(times_us) > 1 else DEFAULT_PERIOD_US


def associate_images(
    camera_times_us: Sequence[Int64[np.ndarray, "images"]], poses: PoseTimeline | None, poses_name: str
) -> tuple[Int64[np.ndarray, "frames c"], dict[str, int]]:
    """Pair each image of the reference camera with the nearest image of every other camera.

    Args:
        camera_times_us: The increasing exposure times of each camera, the reference camera first.
        poses: A reference image that these do not cover makes no frame.
        poses_name: The name of their file, for the causes.

    Returns:
        image_indices: Indices into `camera_times_us`.
        left_out_counts: The number of reference images that make no frame, by cause.
    """
    reference_times_us = camera_times_us[0]
    tolerance_us = _MAX_CAMERA_OFFSET_PERIODS * compute_period(reference_times_us)
    image_indices = np.stack(
        [find_nearest_times(times, reference_times_us, tolerance_us) for times in camera_times_us], 1
    )
    causes = {"without an image from every camera": (image_indices < 0).any(1)}
    if poses:
        is_in_range = (reference_times_us >= poses.times_us[0]) & (reference_times_us <= poses.times_us[-1])
        lacks_pose = ~poses.covers_times(reference_times_us)
        causes[f"outside the time range of {poses_name}"] = lacks_pose & ~is_in_range
        causes[f"in a gap of {poses_name}"] = lacks_pose & is_in_range
    is_kept = np.ones(len(reference_times_us), bool)
    left_out_counts = {}
    for cause, is_affected in causes.items():
        if count := int((is_kept & is_affected).sum()):
            left_out_counts[cause] = count
        is_kept &= ~is_affected
    return image_indices[is_kept], left_out_counts


def describe_left_out_frames(left_out_counts: Mapping[str, int]) -> str:
    """Format the counts by cause, for the protocol and for messages."""
    return "; ".join(f"{count} {cause}" for cause, count in left_out_counts.items())
