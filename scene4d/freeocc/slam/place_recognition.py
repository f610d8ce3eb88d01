"""Place recognition without a pose prior: RootSIFT features, VLAD retrieval, and PnP with RANSAC."""

from collections.abc import Hashable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Generic, TypeVar

import cv2
import numpy as np
from jaxtyping import Float32, Float64

from scene4d.freeocc.jit_options import kernel
from scene4d.freeocc.slam.frame_pyramid import FramePyramid, sample_inverse_depth
from scene4d.freeocc.slam.keyframes import InverseDepthPoints, SlamKeyframe
from scene4d.geometry.se3 import make_pose_from_twist
from scene4d.io.indoor import Frame

Key = TypeVar("Key", bound=Hashable)

_MAX_FEATURE_COUNT = 500
_MAX_DENSE_FEATURE_COUNT = 2000
_DESCRIPTOR_SIZE = 128
_LOWE_RATIO = 0.8
_MIN_PNP_INLIER_COUNT = 8
_MAX_TRIANGULATION_KEYFRAMES = 8
_WORD_COUNT = 32
_KMEANS_SAMPLE_COUNT = 5000
_KMEANS_ITERATION_COUNT = 6


@dataclass
class SiftFeatures:
    pixels: Float64[np.ndarray, "n 2"]  # of pyramid level 0
    descriptors: Float32[np.ndarray, "n 128"]  # RootSIFT, of unit length

    @classmethod
    def detect(cls, pyramid: FramePyramid) -> "SiftFeatures":
        level = int(pyramid.images[0].shape[1] > 400)  # SIFT upsamples its input by 2
        return cls._detect_at_level(pyramid, level, _MAX_FEATURE_COUNT, min_contrast=0.01)

    @classmethod
    def detect_densely(cls, pyramid: FramePyramid) -> "SiftFeatures":
        """Detect about three times as many features as `detect`, in four times the time."""
        return cls._detect_at_level(pyramid, 0, _MAX_DENSE_FEATURE_COUNT, min_contrast=0.004)

    @classmethod
    def _detect_at_level(cls, pyramid: FramePyramid, level: int, max_count: int, min_contrast: float) -> "SiftFeatures":
        sift = cv2.SIFT_create(max_count, contrastThreshold=min_contrast, enable_precise_upscale=True)
        keypoints, descriptors = sift.detectAndCompute(pyramid.images[level], None)
        if not keypoints:
            return cls(np.zeros((0, 2)), np.zeros((0, _DESCRIPTOR_SIZE), np.float32))
        pixels = cv2.KeyPoint_convert(keypoints).astype(float) * 2**level
        order = np.lexsort([descriptors[:, :8].sum(1), *pixels.T])  # OpenCV's order depends on thread timing
        root_descriptors = np.sqrt(descriptors / descriptors.sum(1, keepdims=True).clip(min=1))
        return cls(pixels[order], root_descriptors[order])

    def match_features(self, target: "SiftFeatures") -> tuple[np.ndarray, np.ndarray]:
        """Return the indices, here and in `target`, of the mutual nearest neighbours that pass Lowe's ratio test."""
        if min(len(self.pixels), len(target.pixels)) < 2:
            return np.zeros(0, int), np.zeros(0, int)
        similarity = self.descriptors @ target.descriptors.T
        source_indices = np.arange(len(similarity))
        target_indices = similarity.argmax(1)
        best_similarity = similarity[source_indices, target_indices]
        is_mutual = best_similarity >= similarity.max(0)[target_indices]
        similarity[source_indices, target_indices] = -1
        # For unit vectors, the squared distance is 2 (1 - similarity).
        is_match = is_mutual & (1 - best_similarity < _LOWE_RATIO**2 * (1 - similarity.max(1)))
        return source_indices[is_match], target_indices[is_match]


class KeyframeFeatures:
    """A keyframe's SIFT features and their sensor depths, which `executor` computes in the background."""

    def __init__(self, pyramid: FramePyramid, frame: Frame, executor: Executor) -> None:
        self._future = executor.submit(_detect_features_with_depth, pyramid, frame)

    @property
    def features(self) -> SiftFeatures:
        return self._future.result()[0]

    def estimate_pose(self, keyframe: SlamKeyframe, query: SiftFeatures) -> Float64[np.ndarray, "4 4"] | None:
        """Return `camera_from_world` of the frame with the features `query`, by PnP with RANSAC; None on failure."""
        pyramid = keyframe.pyramid
        features, depth_measurements = self._future.result()
        query_indices, keyframe_indices = query.match_features(features)
        is_static = pyramid.compute_static_mask(pyramid.unproject_pixels(features.pixels[keyframe_indices]))
        query_indices = query_indices[is_static]
        keyframe_indices = keyframe_indices[is_static]
        if len(query_indices) < _MIN_PNP_INLIER_COUNT:
            return None
        rays = pyramid.unproject_pixels(features.pixels[keyframe_indices])
        points = InverseDepthPoints.from_rays(rays, depth_measurements[keyframe_indices], keyframe.median_depth)
        if points.is_converged.mean() < 0.7:
            for neighbour in list(keyframe.covisibility_edges)[:_MAX_TRIANGULATION_KEYFRAMES]:
                keyframe.match_and_triangulate(points, neighbour)
        is_usable = points.is_converged
        if is_usable.sum() < _MIN_PNP_INLIER_COUNT:
            return None
        is_solved, rotation, translation, inliers = cv2.solvePnPRansac(
            points.compute_positions()[is_usable],
            query.pixels[query_indices[is_usable]],
            pyramid.camera_matrix,
            None,
            iterationsCount=100,
            reprojectionError=0.012 * pyramid.intrinsics[0],
            flags=cv2.SOLVEPNP_AP3P,
        )
        if not is_solved or len(inliers) < _MIN_PNP_INLIER_COUNT or not np.isfinite([rotation, translation]).all():
            return None
        return make_pose_from_twist(np.append(translation, rotation)) @ keyframe.camera_from_world


class KeyframeDatabase(Generic[Key]):
    """Retrieves keyframes by their VLAD descriptors.

    The visual vocabulary is trained on the keyframes themselves, by k-means, whenever their number has quadrupled.
    """

    def __init__(self) -> None:
        self._features: dict[Key, SiftFeatures] = {}
        self._words = np.zeros((1, _DESCRIPTOR_SIZE), np.float32)
        self._vlad_descriptors = np.zeros((0, _WORD_COUNT * _DESCRIPTOR_SIZE), np.float32)  # has spare capacity

    def add_keyframe(self, key: Key, features: SiftFeatures) -> None:
        self._features[key] = features
        keyframe_count = len(self._features)
        if keyframe_count <= len(self._vlad_descriptors):
            self._vlad_descriptors[keyframe_count - 1] = compute_vlad(features.descriptors, self._words)
            return
        self._train_vocabulary()
        self._vlad_descriptors = np.zeros((4 * keyframe_count, _WORD_COUNT * _DESCRIPTOR_SIZE), np.float32)
        for index, stored_features in enumerate(self._features.values()):
            self._vlad_descriptors[index] = compute_vlad(stored_features.descriptors, self._words)

    def rank_keyframes(self, query: SiftFeatures) -> list[Key]:
        """Return the keys of all keyframes, most similar first."""
        keys = list(self._features)
        similarity = self._vlad_descriptors[: len(keys)] @ compute_vlad(query.descriptors, self._words)
        return [keys[index] for index in np.argsort(-similarity, kind="stable")]

    def _train_vocabulary(self) -> None:
        descriptors = np.concatenate([features.descriptors for features in self._features.values()])
        if len(descriptors) < _WORD_COUNT:
            return
        sample = descriptors[np.random.default_rng(0).permutation(len(descriptors))[:_KMEANS_SAMPLE_COUNT]]
        self._words = sample[:_WORD_COUNT]
        for _ in range(_KMEANS_ITERATION_COUNT):
            sums, counts = _accumulate_by_nearest_word(sample, self._words)
            self._words = sums / counts.clip(min=1)


def get_sift_features(pyramid: FramePyramid) -> SiftFeatures:
    """Return the frame's features. They are detected once: a frame that was hard to track often becomes a keyframe."""
    if pyramid.sift_features is None:
        pyramid.sift_features = SiftFeatures.detect(pyramid)
    return pyramid.sift_features


def _detect_features_with_depth(pyramid: FramePyramid, frame: Frame) -> tuple[SiftFeatures, np.ndarray]:
    features = get_sift_features(pyramid)
    return features, sample_inverse_depth(frame, pyramid.unproject_pixels(features.pixels))


@kernel
def _accumulate_by_nearest_word(descriptors: np.ndarray, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum and the count of the descriptors that are assigned to each word."""
    sums = np.zeros((_WORD_COUNT, _DESCRIPTOR_SIZE), np.float32)
    counts = np.zeros((_WORD_COUNT, 1), np.float32)
    for index in range(len(descriptors)):
        nearest_word = 0
        min_distance = np.float32(1e30)
        for word in range(len(words)):
            distance = np.float32(0)
            for i in range(_DESCRIPTOR_SIZE):
                difference = descriptors[index, i] - words[word, i]
                distance += difference * difference
            if distance < min_distance:
                nearest_word = word
                min_distance = distance
        counts[nearest_word, 0] += 1
        for i in range(_DESCRIPTOR_SIZE):
            sums[nearest_word, i] += descriptors[index, i]
    return sums, counts


@kernel
def compute_vlad(descriptors: np.ndarray, words: np.ndarray) -> np.ndarray:
    """Return the flat, intra-normalised VLAD vector of float32 [N, 128] `descriptors` for [K, 128] `words`."""
    residuals, counts = _accumulate_by_nearest_word(descriptors, words)
    for word in range(len(words)):
        squared_norm = 0.0
        for i in range(_DESCRIPTOR_SIZE):
            residuals[word, i] -= counts[word, 0] * words[word, i]
            squared_norm += residuals[word, i] ** 2
        for i in range(_DESCRIPTOR_SIZE):
            residuals[word, i] /= max(np.sqrt(squared_norm), 1e-6)
    return residuals.ravel()
