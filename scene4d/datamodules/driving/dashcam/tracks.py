"""KLT tracks through short segments of a video, for `self_calibration`."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np
from jaxtyping import Float64, Int64, UInt8

from scene4d.datamodules.driving.frame_association import compute_period

_MAX_WIDTH_PX = 640
_FRAME_INTERVAL_US = 100_000  # at least, within a segment
_SEGMENT_LENGTH = 8  # frames
_MAX_SEGMENT_COUNT = 40
_CORNER_COUNT = 400
_MIN_CORNER_DISTANCE_PX = 8
_MAX_ROUND_TRIP_ERROR_PX = 0.5


def track_segments(
    read_image: Callable[[int], UInt8[np.ndarray, "height width 3"]], times_us: Int64[np.ndarray, "frames"]
) -> Float64[np.ndarray, "segments frames points 2"]:
    """Return tracks in evenly spaced segments, from the image centre in image widths, and NaN after their ends."""
    stride = max(round(_FRAME_INTERVAL_US / compute_period(times_us)), 1)
    frames = np.arange(0, len(times_us), stride)
    length = min(_SEGMENT_LENGTH, len(frames))
    segment_count = min(len(frames) // length, _MAX_SEGMENT_COUNT)
    starts = np.linspace(0, len(frames) - length, segment_count).astype(int)
    segments = [
        [_convert_to_grey(read_image(int(frame))) for frame in frames[start : start + length]] for start in starts
    ]
    height, width = segments[0][0].shape
    return (np.array([_track_corners(images) for images in segments]) - [(width - 1) / 2, (height - 1) / 2]) / width


def _convert_to_grey(image: UInt8[np.ndarray, "height width 3"]) -> UInt8[np.ndarray, "h w"]:
    scale = min(_MAX_WIDTH_PX / image.shape[1], 1)
    size = (round(scale * image.shape[1]), max(round(scale * image.shape[0]), 1))
    return cv2.resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), size, interpolation=cv2.INTER_AREA)


def _track_corners(images: Sequence[UInt8[np.ndarray, "h w"]]) -> Float64[np.ndarray, "frames points 2"]:
    tracks = np.full((len(images), _CORNER_COUNT, 2), np.nan)
    corners = cv2.goodFeaturesToTrack(images[0], _CORNER_COUNT, 0.003, _MIN_CORNER_DISTANCE_PX, blockSize=5)
    if corners is not None:
        tracks[0, : len(corners)] = corners.reshape(-1, 2)
    for frame in range(1, len(images)):
        (indices,) = np.nonzero(np.isfinite(tracks[frame - 1, :, 0]))
        if len(indices):
            start = tracks[frame - 1, indices].astype(np.float32)
            options = {"winSize": (11, 11), "maxLevel": 4}
            end, status, _ = cv2.calcOpticalFlowPyrLK(images[frame - 1], images[frame], start, None, **options)
            returned = cv2.calcOpticalFlowPyrLK(images[frame], images[frame - 1], end, None, **options)[0]
            is_kept = (status.ravel() > 0) & (np.linalg.norm(returned - start, axis=1) < _MAX_ROUND_TRIP_ERROR_PX)
            tracks[frame, indices[is_kept]] = end[is_kept]
    return tracks
