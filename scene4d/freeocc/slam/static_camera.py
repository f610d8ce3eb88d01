"""Detection of a camera that does not move, from the images alone. Parts of the scene may change meanwhile."""

import cv2
import numpy as np
from jaxtyping import UInt8

from scene4d.freeocc.slam.optical_flow import track_pixels
from scene4d.io.indoor import Frame

MIN_PAUSE_LENGTH = 3  # static frames after the anchor that make a pause
_IMAGE_WIDTH = 320
_MAX_CORNER_COUNT = 150
_MAX_STATIC_FLOW = 0.3  # pixels
_MAX_FORWARD_BACKWARD_ERROR = 0.3  # pixels
_MAX_PHOTOMETRIC_ERROR = 8.0  # mean absolute difference in a KLT window, in grey levels
_MIN_STATIC_CORNER_COUNT = 8
_MIN_STATIC_RATIO = 0.5  # of the corners that could be tracked


class StaticViewTest:
    """Tests whether an image was taken from the pose of a reference image, by the KLT flow of the reference's corners.

    Corners that are occluded cannot be tracked, and do not count.
    """

    def __init__(self, reference: UInt8[np.ndarray, "height width *channels"]) -> None:
        self._reference = _make_thumbnail(reference)
        self._corners = cv2.goodFeaturesToTrack(self._reference, _MAX_CORNER_COUNT, 0.002, _IMAGE_WIDTH / 25)

    def is_static(self, image: UInt8[np.ndarray, "height width *channels"]) -> bool:
        """`image` is RGB or grey, with the reference's size."""
        if self._corners is None:
            return False
        start = self._corners[:, 0]
        end, is_tracked = track_pixels(
            self._reference,
            _make_thumbnail(image),
            start,
            window_size=13,
            coarsest_level=2,
            max_forward_backward_error=_MAX_FORWARD_BACKWARD_ERROR,
            max_photometric_error=_MAX_PHOTOMETRIC_ERROR,
        )
        static_count = np.count_nonzero(is_tracked & (np.linalg.norm(end - start, axis=1) < _MAX_STATIC_FLOW))
        return bool(static_count >= max(_MIN_STATIC_CORNER_COUNT, _MIN_STATIC_RATIO * is_tracked.sum()))


class PauseDetector:
    """Splits a stream of frames into runs that share the pose of their first frame, the anchor."""

    def __init__(self) -> None:
        self.anchor: Frame | None = None
        self.static_frame_count = 0  # since the anchor
        self._test: StaticViewTest | None = None

    def add_frame(self, frame: Frame) -> bool:
        """Return True if `frame` has the anchor's pose. Otherwise it becomes the anchor."""
        if self._test is not None and self._test.is_static(frame.image):
            self.static_frame_count += 1
            return True
        self.anchor = frame
        self.static_frame_count = 0
        self._test = StaticViewTest(frame.image)
        return False


def _make_thumbnail(image: np.ndarray) -> np.ndarray:
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) if image.ndim == 3 else image
    height = max(round(grey.shape[0] * _IMAGE_WIDTH / grey.shape[1]), 1)
    interpolation = cv2.INTER_AREA if grey.shape[1] > _IMAGE_WIDTH else cv2.INTER_LINEAR
    return cv2.resize(grey, (_IMAGE_WIDTH, height), interpolation=interpolation)
