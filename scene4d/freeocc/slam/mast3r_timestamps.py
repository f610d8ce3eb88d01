"""Association of MASt3R-SLAM's keyframe timestamps with the frames of a recording.

Its data loaders assign these timestamps to the i-th image that it processes:

| Input | Timestamp |
|---|---|
| TUM, ETH3D | the recording's own, in seconds |
| 7-Scenes | the frame's position |
| a directory of images | position / 30, rounded to float32 |
| a video | max(i - 1, 0) / fps, although the image is frame i * subsample |

The video loader appends a timestamp on every read, and frame 0 is read once beforehand to get the image size.
"""

import numpy as np
from jaxtyping import Float64

from scene4d.freeocc.slam.given import TIME_TOLERANCE
from scene4d.io.indoor import Frame
from scene4d.io.trajectory import find_nearest_times

_DIRECTORY_FRAME_RATE = 30.0
_VIDEO_FRAME_RATE_RANGE = 1.0, 1000.0


class Mast3rTimestamps:
    def __init__(self, timestamps: Float64[np.ndarray, " n"], subsample: int) -> None:
        self._timestamps = timestamps
        self._subsample = subsample
        self._video_rows: dict[int, int] | None = None  # by frame number
        self._has_clock = False
        self._has_fractions = bool(np.abs(timestamps - np.rint(timestamps)).max(initial=0) > 1e-3)
        exact_times = np.rint(timestamps * _DIRECTORY_FRAME_RATE) / _DIRECTORY_FRAME_RATE
        rounded_times = exact_times.astype(np.float32)
        # Float32 rounding identifies a run on extracted images, also if the recording itself has a clock.
        self._is_directory_run = bool((timestamps == rounded_times).all() and (timestamps != exact_times).any())

    def find_row(self, frame: Frame) -> int | None:
        """Return the index of the timestamp that stands for `frame`, if any. Frames must come in order."""
        self._has_clock |= not float(frame.time).is_integer()
        if self._is_directory_run:
            return self._find_nearest_row((frame.index if self._has_clock else frame.time) / _DIRECTORY_FRAME_RATE)
        if not self._has_clock:  # the time is the frame's position
            return self._find_nearest_row(frame.time / _DIRECTORY_FRAME_RATE if self._has_fractions else frame.time)
        if not _is_video_frame(frame):
            return self._find_nearest_row(frame.time)
        if self._video_rows is None:
            self._video_rows = self._compute_video_rows(int(frame.name) / frame.time)
        return self._video_rows.get(int(frame.name))

    def _find_nearest_row(self, time: float) -> int | None:
        if time == 0 and len(self._timestamps) and self._timestamps[0] == 0:
            return 0  # on a video, the keyframe after it may have the timestamp 0 too
        row = int(find_nearest_times(self._timestamps, np.array([time]), TIME_TOLERANCE)[0])
        return row if row >= 0 else None

    def _compute_video_rows(self, approximate_frame_rate: float) -> dict[int, int]:
        image_indices = np.rint(self._timestamps * self._fit_frame_rate(approximate_frame_rate)).astype(int) + 1
        image_indices[:1] = 0  # the first keyframe is always the first image
        return {index * self._subsample: row for row, index in enumerate(image_indices.tolist())}

    def _fit_frame_rate(self, approximate_frame_rate: float) -> float:
        """Return the nearest frame rate for which all timestamps are whole frames.

        MASt3R-SLAM uses the video's average rate, from which a variable frame rate or rounded frame times differ.
        """
        intervals = np.diff(np.unique(self._timestamps))
        if not len(intervals):
            return approximate_frame_rate
        duration = self._timestamps[-1]
        frame_counts = np.arange(1, 2 * approximate_frame_rate * duration + 2)
        frame_rates = frame_counts / duration
        for frame_rate in frame_rates[np.argsort(np.abs(frame_rates - approximate_frame_rate))]:
            positions = self._timestamps * frame_rate
            if np.abs(positions - np.rint(positions)).max() < 0.01:
                return float(frame_rate)
        return approximate_frame_rate


def _is_video_frame(frame: Frame) -> bool:
    """The video reader names a frame by its unpadded number, and counts seconds from the first frame."""
    if not frame.name.isdecimal() or frame.name != str(int(frame.name)) or frame.time <= 0:
        return False
    return _VIDEO_FRAME_RATE_RANGE[0] <= int(frame.name) / frame.time <= _VIDEO_FRAME_RATE_RANGE[1]
