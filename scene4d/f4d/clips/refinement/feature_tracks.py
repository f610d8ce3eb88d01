"""Kanade-Lucas-Tomasi (KLT) feature tracks through one camera's images."""

from dataclasses import dataclass

import cv2
import numpy as np
import torch
from jaxtyping import Float32, Float64, Int64, UInt8

from scene4d.geometry.cameras import Camera
from scene4d.geometry.se3 import transform_points

_MAX_FEATURE_COUNT = 600
_CORNER_QUALITY = 0.003  # relative to the image's best corner
_MAX_ROUND_TRIP_ERROR_PX = 0.5
_MAX_TRACK_LENGTH = 20  # KLT drifts along a track, and longer tracks widen the band of the normal equations
_KLT_OPTIONS = {
    "winSize": (11, 11),
    "maxLevel": 3,
    "criteria": (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 20, 0.01),
    "flags": cv2.OPTFLOW_USE_INITIAL_FLOW,
}


@dataclass(frozen=True)
class Observations:
    """One row for each sighting of a feature, ordered by timestamp."""

    timestamp_indices: Int64[np.ndarray, "n"]
    track_indices: Int64[np.ndarray, "n"]
    rays: Float64[np.ndarray, "n 3"]  # undistorted, with z = 1
    depths: Float64[np.ndarray, "n"]  # the predicted z-depth at the feature, in metres


class FeatureTracker:
    """Follows Shi-Tomasi corners from image to image. `camera` is unbatched, at the images' size."""

    def __init__(self, camera: Camera) -> None:
        self.camera = camera
        self._spacing = max(round(0.5 * (camera.width * camera.height / _MAX_FEATURE_COUNT) ** 0.5), 3)
        self._image: UInt8[np.ndarray, "height width"] | None = None
        self._pixels = np.zeros((0, 2), np.float32)
        self._track_indices = np.zeros(0, np.int64)
        self._track_lengths = np.zeros(0, np.int64)
        self._track_count = 0
        self._observations: list[Observations] = []

    def add_image(
        self,
        image: UInt8[np.ndarray, "height width"],
        depth: Float32[np.ndarray, "h w"],
        current_from_previous: Float64[np.ndarray, "4 4"],
    ) -> None:
        """Track into the next grey `image`, and start new tracks in it.

        Args:
            image: The timestamp's image.
            depth: Its predicted z-depth at any size; 0 where no feature may lie, such as the sky.
            current_from_previous: The predicted camera motion, which initialises the search.
        """
        depth = cv2.resize(depth, image.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        if len(self._pixels):
            self._track_features(image, current_from_previous)
            self._keep_features(_sample_nearest(depth, self._pixels) > 0)
        self._detect_features(image, depth > 0)
        self._image = image
        self._observations.append(
            Observations(
                timestamp_indices=np.full(len(self._pixels), len(self._observations)),
                track_indices=self._track_indices,
                rays=self.camera.unproject(torch.from_numpy(self._pixels)).double().numpy(),
                depths=_sample_nearest(depth, self._pixels).astype(np.float64),
            )
        )

    def get_observations(self) -> Observations:
        fields = vars(self._observations[0])
        return Observations(
            **{name: np.concatenate([vars(part)[name] for part in self._observations]) for name in fields}
        )

    def _track_features(self, image: np.ndarray, current_from_previous: np.ndarray) -> None:
        previous = self._observations[-1]
        points = transform_points(current_from_previous, previous.rays * previous.depths[:, None])
        projected, is_visible = self.camera.project(torch.from_numpy(points).float())
        guesses = np.where(is_visible.numpy()[:, None], projected.numpy(), self._pixels)
        pixels, is_found, _ = cv2.calcOpticalFlowPyrLK(self._image, image, self._pixels, guesses.copy(), **_KLT_OPTIONS)
        return_guesses = pixels - (guesses - self._pixels)
        returned, has_returned, _ = cv2.calcOpticalFlowPyrLK(image, self._image, pixels, return_guesses, **_KLT_OPTIONS)
        is_consistent = np.linalg.norm(returned - self._pixels, axis=1) < _MAX_ROUND_TRIP_ERROR_PX
        is_inside = ((pixels >= 0) & (pixels <= np.subtract(image.shape[::-1], 1))).all(1)
        self._pixels = pixels
        self._track_lengths = self._track_lengths + 1
        is_tracked = (is_found & has_returned)[:, 0].astype(bool)
        self._keep_features(is_tracked & is_consistent & is_inside & (self._track_lengths <= _MAX_TRACK_LENGTH))

    def _keep_features(self, is_kept: np.ndarray) -> None:
        self._pixels = self._pixels[is_kept]
        self._track_indices = self._track_indices[is_kept]
        self._track_lengths = self._track_lengths[is_kept]

    def _detect_features(self, image: np.ndarray, is_allowed: np.ndarray) -> None:
        missing_count = _MAX_FEATURE_COUNT - len(self._pixels)
        if missing_count <= 0:
            return
        is_near_feature = np.zeros(image.shape, np.uint8)
        columns, rows = self._pixels.round().astype(int).T
        is_near_feature[rows, columns] = 1
        is_near_feature = cv2.dilate(is_near_feature, np.ones((2 * self._spacing - 1,) * 2, np.uint8))
        mask = (is_allowed & (is_near_feature == 0)).astype(np.uint8)
        corners = cv2.goodFeaturesToTrack(image, missing_count, _CORNER_QUALITY, self._spacing, mask=mask)
        if corners is None:
            return
        # Staggered initial lengths keep the first image's tracks from all ending at once.
        initial_lengths = 1 + np.arange(len(corners)) % (_MAX_TRACK_LENGTH // 2)
        self._pixels = np.concatenate([self._pixels, corners.reshape(-1, 2)])
        self._track_indices = np.r_[self._track_indices, self._track_count + np.arange(len(corners))]
        self._track_lengths = np.r_[self._track_lengths, initial_lengths]
        self._track_count += len(corners)


def _sample_nearest(image: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    columns, rows = pixels.round().astype(int).T
    return image[rows, columns]
