"""Pairs of overlapping frames, and the camera motion between them as the images show it."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import cv2
import numpy as np
from jaxtyping import Float, Float64

from scene4d.datamodules.indoor.checks.views import DownsampledView, ViewCache
from scene4d.geometry.se3 import transform_points

DEPTH_TOLERANCE = 0.05  # two depths agree if they differ by less than this fraction
_MIN_INLIER_COUNT = 20
_MIN_EPIPOLAR_INLIER_COUNT = 40  # an epipolar constraint admits more false matches than a reprojection
_RANSAC_THRESHOLD = 2.5  # pixels
_MAX_POINT_COUNT = 64
_TRIANGULATION_RANGE = (0.25, 60.0)  # metres
_BLOCK_COUNT = 8  # along each side of the image
_MIN_DISPLACEMENT = 0.1  # radians; a pair with less motion is widened
_GAP_FACTOR = 3
_MAX_GAP = 90  # frames; over longer gaps, the drift of valid odometry adds up
_MAX_ATTEMPTS = 3
_MAX_EXHAUSTIVE_FRAME_COUNT = 5  # up to this many frames, every pair is used


@dataclass(frozen=True)
class ObservedMotion:
    """The RANSAC inliers among the feature matches of two frames.

    With depth, the points are in metres in each camera's frame. Without, they are rays with z = 1.
    """

    source_points: Float64[np.ndarray, "n 3"]
    target_points: Float64[np.ndarray, "n 3"]
    target_from_source: Float64[np.ndarray, "4 4"] | None  # None without depth
    image_coverage: float  # the smaller of the fractions of the width and the height that the inliers span

    @property
    def displacement(self) -> float:
        """The median distance that a point moves, over its depth: roughly, radians."""
        return float(np.median(np.linalg.norm(self.target_points - self.source_points, axis=1) / self.depths))

    @property
    def depths(self) -> Float64[np.ndarray, " n"]:
        return self.source_points[:, 2]

    def compute_errors(self, target_from_source: Float[np.ndarray, "m 4 4"]) -> Float64[np.ndarray, " m"]:
        """Return the median of `compute_match_errors` for each relative pose."""
        return np.median(self.compute_match_errors(target_from_source), axis=1)

    def compute_match_errors(self, target_from_source: Float[np.ndarray, "m 4 4"]) -> Float64[np.ndarray, "m n"]:
        """Return the error of each match under each relative pose, in the unit of `displacement`."""
        rotated = self.source_points @ target_from_source[:, :3, :3].transpose(0, 2, 1)
        translations = target_from_source[:, None, :3, 3]
        if self.target_from_source is not None:
            return np.linalg.norm(rotated + translations - self.target_points, axis=-1) / self.depths
        predicted = rotated + translations / self.triangulate_depths(target_from_source)[..., None]
        return np.linalg.norm(_normalise(predicted) - _normalise(self.target_points), axis=-1)

    def triangulate_depths(self, target_from_source: Float[np.ndarray, "m 4 4"]) -> Float64[np.ndarray, "m n"]:
        """Return the depth of each source ray under each relative pose, limited to what is possible indoors."""
        # The target ray x' is parallel to R x + rho t. Solve x' x (R x + rho t) = 0 for the inverse depth rho.
        offsets = np.cross(self.target_points, self.source_points @ target_from_source[:, :3, :3].transpose(0, 2, 1))
        slopes = np.cross(self.target_points, target_from_source[:, None, :3, 3])
        inverse_depths = -(offsets * slopes).sum(-1) / np.maximum((slopes**2).sum(-1), 1e-18)
        return 1 / inverse_depths.clip(1 / _TRIANGULATION_RANGE[1], 1 / _TRIANGULATION_RANGE[0])


@dataclass(frozen=True)
class FramePair:
    source_index: int
    target_index: int
    source: DownsampledView
    target: DownsampledView
    motion: ObservedMotion | None  # None if too few features match

    def get_relative_pose(self, poses: Mapping[int, np.ndarray]) -> Float64[np.ndarray, "4 4"]:
        """Return `target_from_source` according to `poses`, which are `world_from_camera` by frame index."""
        return np.linalg.inv(poses[self.target_index]) @ poses[self.source_index]

    @property
    def observed_agreement(self) -> float | None:
        """The depth agreement under the observed motion."""
        if self.motion is None or self.motion.target_from_source is None or not self.has_depth:
            return None
        return float(self.compute_depth_agreement(self.motion.target_from_source[None])[0][0])

    @property
    def has_depth(self) -> bool:
        return self.source.depth is not None and self.target.depth is not None

    def compute_depth_agreement(
        self, target_from_source: Float[np.ndarray, "m 4 4"]
    ) -> tuple[Float64[np.ndarray, " m"], Float64[np.ndarray, " m"]]:
        """Warp the source's depth into the target by each relative pose.

        Returns:
            agreement: The fraction of the overlapping points that are within `DEPTH_TOLERANCE` of the target's depth.
            overlap: The fraction of the source's points that land on valid depth.
        """
        points = self.source.sample_points @ target_from_source[:, :3, :3].transpose(0, 2, 1)
        points += target_from_source[:, None, :3, 3]
        measured_depths = self.target.look_up_depth(self.target.project_points(points))
        overlap_counts = np.count_nonzero(measured_depths, axis=1)
        agreeing_counts = (np.abs(points[..., 2] - measured_depths) < DEPTH_TOLERANCE * measured_depths).sum(1)
        return agreeing_counts / np.maximum(overlap_counts, 1), overlap_counts / max(points.shape[1], 1)


def match_frames(views: ViewCache, source_index: int, target_index: int) -> FramePair | None:
    """Estimate the motion between two frames. Return None if either is unreadable."""
    source = views.get_view(source_index)
    target = views.get_view(target_index)
    if source is None or target is None:
        return None
    motion = estimate_motion(source, target)
    if motion is not None and motion.displacement > _MIN_DISPLACEMENT / 4 and _has_static_background(source, target):
        motion = None  # the matches lie on an object that moves in front of a stationary camera
    return FramePair(source_index, target_index, source, target, motion)


def sample_frame_pairs(
    views: ViewCache, frame_indices: Sequence[int], poses: Mapping[int, np.ndarray], pair_count: int
) -> list[FramePair]:
    """Choose up to `pair_count` pairs among `frame_indices` that overlap and, if possible, show clear motion.

    `poses` only spread the pairs over the parts where the camera moves. The gap within a pair is chosen from the
    images, since the poses are yet to be checked.
    """
    if len(frame_indices) <= _MAX_EXHAUSTIVE_FRAME_COUNT:
        return list(filter(None, (match_frames(views, *pair) for pair in itertools.combinations(frame_indices, 2))))
    pairs = []
    gap = max(min(len(frame_indices) // 12, 6), 1)
    for start in _choose_start_positions(frame_indices, poses, pair_count):
        chosen_pair = None
        tried_gaps = set()
        for _ in range(_MAX_ATTEMPTS):
            gap = min(gap, _MAX_GAP, len(frame_indices) - 1 - start)
            if gap in tried_gaps:
                break
            tried_gaps.add(gap)
            pair = match_frames(views, frame_indices[start], frame_indices[start + gap])
            if pair is None:
                break
            if chosen_pair is None or _rank_pair(pair) > _rank_pair(chosen_pair):
                chosen_pair = pair
            gap = _adapt_gap(pair, gap)
        if chosen_pair is not None:
            pairs.append(chosen_pair)
    return pairs


def _choose_start_positions(frame_indices: Sequence[int], poses: Mapping[int, np.ndarray], count: int) -> list[int]:
    """Return positions in `frame_indices`, evenly spaced in a mix of frame count and pose change."""
    weights = np.ones(len(frame_indices) - 1)
    if all(index in poses for index in frame_indices):
        changes = np.abs(np.diff([poses[index] for index in frame_indices], axis=0))
        for steps in (changes[:, :3, :3].sum((1, 2)), changes[:, :3, 3].sum(1)):
            steps = np.minimum(steps, np.quantile(steps, 0.98))  # an outlier must not attract all pairs
            weights += 2 * steps / max(steps.mean(), 1e-9)
    if len(weights) <= count:
        return list(range(len(weights)))
    return np.unique(np.searchsorted(weights.cumsum(), (np.arange(count) + 0.2) / count * weights.sum())).tolist()


def _compute_static_agreement(pair: FramePair) -> float:
    return float(pair.compute_depth_agreement(np.eye(4)[None])[0][0])


def _rank_pair(pair: FramePair) -> float:
    """Return a higher number for a more informative pair."""
    if pair.motion is not None and pair.motion.displacement > _MIN_DISPLACEMENT / 4:
        return 1 + min(pair.motion.displacement, 3 * _MIN_DISPLACEMENT)
    return -abs(_compute_static_agreement(pair) - 0.4)


def _adapt_gap(pair: FramePair, gap: int) -> int:
    """Return `gap` if the pair shows a useful amount of motion, else the gap to try next."""
    if pair.motion is not None:
        if pair.motion.displacement >= _MIN_DISPLACEMENT:
            return gap
        return gap * (2 if pair.motion.displacement > _MIN_DISPLACEMENT / 2 else _GAP_FACTOR)
    if _compute_static_agreement(pair) > 0.6:
        return gap * _GAP_FACTOR
    return max(gap // _GAP_FACTOR, 1)


def estimate_motion(source: DownsampledView, target: DownsampledView) -> ObservedMotion | None:
    """Match ORB features, and fit the motion by RANSAC: PnP with depth, else the epipolar geometry."""
    source_pixels, source_descriptors = source.features
    target_pixels, target_descriptors = target.features
    if min(len(source_pixels), len(target_pixels)) < _MIN_INLIER_COUNT:
        return None
    neighbours = cv2.BFMatcher(cv2.NORM_HAMMING).knnMatch(source_descriptors, target_descriptors, k=2)
    matches = [best for best, second in neighbours if best.distance < 0.8 * second.distance]  # Lowe's ratio test
    source_pixels = source_pixels[[match.queryIdx for match in matches]]
    target_pixels = target_pixels[[match.trainIdx for match in matches]]
    source_rays = source.unproject_pixels(source_pixels)
    target_rays = target.unproject_pixels(target_pixels)
    threshold = _RANSAC_THRESHOLD / target.focal_lengths.mean()

    if source.depth is None:
        target_from_source = None
        inliers = _find_epipolar_inliers(source_rays, target_rays, threshold)
        source_points = source_rays[inliers]
        target_points = target_rays[inliers]
    else:
        points = source_rays * source.look_up_depth(source_pixels)[:, None]
        target_from_source, inliers = _solve_pnp(points, target_rays, threshold)
        source_points = points[inliers]
        target_points = transform_points(target_from_source, source_points)
    if len(inliers) < _MIN_INLIER_COUNT or (target_points[:, 2] <= 0).any():
        return None
    extent = np.diff(np.quantile(source_pixels[inliers], [0.05, 0.95], axis=0), axis=0)[0] / source.grey.shape[::-1]
    stride = -(-len(inliers) // _MAX_POINT_COUNT)
    return ObservedMotion(source_points[::stride], target_points[::stride], target_from_source, float(extent.min()))


def _has_static_background(source: DownsampledView, target: DownsampledView) -> bool:
    """Return whether a quarter of the image's textured blocks are unchanged."""

    def average_blocks(image: np.ndarray) -> np.ndarray:
        return cv2.resize(np.abs(image), (_BLOCK_COUNT, _BLOCK_COUNT), interpolation=cv2.INTER_AREA)

    source_detail, target_detail = (
        cv2.blur(view.grey.astype(np.float32), (3, 3)) - cv2.blur(view.grey.astype(np.float32), (15, 15))
        for view in (source, target)
    )
    contrasts = average_blocks(source_detail)
    is_textured = contrasts > 1
    is_unchanged = is_textured & (average_blocks(source_detail - target_detail) < 0.4 * contrasts)
    return is_unchanged.sum() >= max(is_textured.sum() / 4, 3)


def _find_epipolar_inliers(source_rays: np.ndarray, target_rays: np.ndarray, threshold: float) -> np.ndarray:
    if len(source_rays) >= _MIN_EPIPOLAR_INLIER_COUNT:
        source_xy = source_rays[:, :2].copy()
        target_xy = target_rays[:, :2].copy()
        with suppress(cv2.error):  # a degenerate sample
            matrix, mask = cv2.findFundamentalMat(source_xy, target_xy, cv2.FM_RANSAC, threshold / 2, 0.99, 200)
            if matrix is not None and np.count_nonzero(mask) >= _MIN_EPIPOLAR_INLIER_COUNT:
                return np.flatnonzero(mask)
    return np.zeros(0, int)


def _solve_pnp(points: np.ndarray, target_rays: np.ndarray, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """Return `target_from_source` and the indices of its inliers, by RANSAC over the points that have depth."""
    target_from_source = np.eye(4)
    usable = np.flatnonzero(points[:, 2] > 0)
    if len(usable) < _MIN_INLIER_COUNT:
        return target_from_source, usable[:0]
    object_points = points[usable]
    image_points = target_rays[usable, :2].copy()
    options = {"iterationsCount": 150, "reprojectionError": threshold, "flags": cv2.SOLVEPNP_AP3P}
    try:
        is_solved, rotation, translation, inliers = cv2.solvePnPRansac(
            object_points, image_points, np.eye(3), None, **options
        )
        if not is_solved or inliers is None or len(inliers) < _MIN_INLIER_COUNT:
            return target_from_source, usable[:0]
        rotation, translation = cv2.solvePnPRefineLM(
            object_points[inliers.ravel()], image_points[inliers.ravel()], np.eye(3), np.zeros(4), rotation, translation
        )
    except cv2.error:  # degenerate points
        return target_from_source, usable[:0]
    target_from_source[:3, :3] = cv2.Rodrigues(rotation)[0]
    target_from_source[:3, 3] = translation.ravel()
    # OpenCV refits the inliers by EPnP, which can diverge on a plane. Count them again under the final pose.
    moved = transform_points(target_from_source, object_points)
    errors = np.linalg.norm(moved[:, :2] - image_points * moved[:, 2:], axis=1)
    return target_from_source, usable[errors < threshold * moved[:, 2]]


def _normalise(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
