"""Monocular initialisation: KLT tracks corners until two views have enough parallax to triangulate them."""

from collections.abc import Iterator

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from scene4d.freeocc.slam.bundle_adjustment import run_bundle_adjustment
from scene4d.freeocc.slam.frame_pyramid import FramePyramid
from scene4d.freeocc.slam.interface import SlamState
from scene4d.freeocc.slam.keyframes import DEFAULT_DEPTH, PointStatus, SlamKeyframe
from scene4d.freeocc.slam.optical_flow import compute_extent, segment_flow, track_pixels
from scene4d.freeocc.slam.state import pack_indices
from scene4d.geometry.se3 import make_pose_from_twist, scale_translation, transform_points
from scene4d.io.indoor import Frame

_MIN_TRACK_COUNT = 40
_MAX_TRACK_LENGTH = 64  # longer tracks, as from a static camera, are decimated
_INLIER_THRESHOLD = 1.5  # pixels
_MAX_FORWARD_BACKWARD_ERROR = 0.7  # pixels
# Either suffices, as the median flow that no rotation explains.
_MIN_RESIDUAL_FLOW = 3.0  # pixels
_MIN_RESIDUAL_ANGLE = 0.014  # radians; the smaller of the two in a small image
_MIN_PARALLAX = 0.04  # baseline / median depth
_CORNER_SPACING = 1 / 34  # of the image width; wide enough that one textured object cannot take all corners
_MIN_EXTENT_RATIO = 0.7  # of the matched points, relative to all points that both views see
_MIN_REGION_RATIO = 0.2  # of the tracks, for a foreground and for a background


class MonoInitialiser:
    def __init__(self) -> None:
        self._first: tuple[Frame, FramePyramid] | None = None
        self._tracks = np.zeros((0, 0, 2), np.float32)  # [frames, corners, 2] in pixels
        self._previous_image = np.zeros((0, 0), np.uint8)

    @property
    def first_pyramid(self) -> FramePyramid | None:
        return self._first[1] if self._first else None

    def add_frame(self, frame: Frame, pyramid: FramePyramid) -> tuple[Frame, SlamKeyframe, SlamKeyframe] | None:
        """On success, return the first frame, its keyframe, and the connected keyframe of `frame`."""
        image = pyramid.images[0]
        if self._tracks.shape[1] >= _MIN_TRACK_COUNT:
            self._track_corners(pyramid)
        self._previous_image = image
        if self._first is None or self._tracks.shape[1] < _MIN_TRACK_COUNT:
            self._restart_tracks(frame, pyramid)
            return None
        rays = pyramid.unproject_pixels(self._tracks[[0, len(self._tracks) // 2, -1]])
        last_from_first = _estimate_relative_pose(rays, 1 / pyramid.intrinsics[0])
        if last_from_first is not None and (is_background := self._find_background_tracks(pyramid)) is not None:
            self._tracks = self._tracks[:, is_background]
            last_from_first = _estimate_relative_pose(rays[:, is_background], 1 / pyramid.intrinsics[0])
        if last_from_first is None:
            return None
        last_from_first = scale_translation(last_from_first, DEFAULT_DEPTH)
        first_keyframe = SlamKeyframe.from_frame(*self._first, np.eye(4), DEFAULT_DEPTH, submap_id=frame.index)
        last_keyframe = SlamKeyframe.from_frame(frame, pyramid, last_from_first, DEFAULT_DEPTH, submap_id=frame.index)
        last_keyframe.connect_keyframes([first_keyframe])
        run_bundle_adjustment([first_keyframe, last_keyframe], 5, fixed_keyframe=first_keyframe)
        is_converged = last_keyframe.points.is_converged  # under a wrong pose, few patches match on epipolar lines
        if is_converged.sum() < max(_MIN_TRACK_COUNT, 0.3 * len(is_converged)):
            return None
        if _is_confined_to_object(last_keyframe):
            self._restart_tracks(frame, pyramid)
            return None
        return self._first[0], first_keyframe, last_keyframe

    def get_state(self) -> dict[str, np.ndarray]:
        return {
            "initialiser/first_frame": pack_indices([self._first[0].index] if self._first else []),
            "initialiser/tracks": self._tracks,
            "initialiser/previous_image": self._previous_image,
        }

    def set_state(self, state: SlamState, frames: dict[int, Frame], pyramids: dict[int, FramePyramid]) -> None:
        for index in state["initialiser/first_frame"]:
            self._first = (frames[index], pyramids[index])
        self._tracks = state["initialiser/tracks"].copy()
        self._previous_image = state["initialiser/previous_image"].copy()

    def _find_background_tracks(self, pyramid: FramePyramid) -> np.ndarray | None:
        """Return the mask of the tracks outside a compact region with a flow of its own; None if there is none.

        A moving object before a distant background looks like a static one before a translating camera.
        """
        previous_pixels, pixels = self._tracks[-2:] / 2**pyramid.corner_level
        regions = segment_flow(pixels, pixels - previous_pixels)
        candidates = np.flatnonzero(np.bincount(regions) >= _MIN_REGION_RATIO * len(regions))
        extents = {region: compute_extent(pixels[regions == region]) for region in candidates}
        for region in sorted(extents, key=lambda region: -np.count_nonzero(regions == region)):
            is_background = regions != region
            has_background = is_background.mean() >= _MIN_REGION_RATIO
            if has_background and compute_extent(pixels[is_background]) > extents[region]:
                return is_background
        return None

    def _restart_tracks(self, frame: Frame, pyramid: FramePyramid) -> None:
        image = pyramid.images[0]
        corners = cv2.goodFeaturesToTrack(image, 500, 0.002, max(_CORNER_SPACING * image.shape[1], 3), blockSize=5)
        self._first = (frame, pyramid)
        self._tracks = np.reshape([] if corners is None else corners, (1, -1, 2))

    def _track_corners(self, pyramid: FramePyramid) -> None:
        """Extend the tracks by pyramidal KLT, and drop those that fail or end on a moving object."""
        end, is_valid = track_pixels(
            self._previous_image,
            pyramid.images[0],
            np.ascontiguousarray(self._tracks[-1]),
            window_size=17,
            coarsest_level=4,
            max_forward_backward_error=_MAX_FORWARD_BACKWARD_ERROR,
        )
        is_valid[is_valid] = pyramid.compute_static_mask(pyramid.unproject_pixels(end[is_valid]))
        self._tracks = np.concatenate([self._tracks, end[None]])[:, is_valid]
        if len(self._tracks) > _MAX_TRACK_LENGTH:
            self._tracks = np.delete(self._tracks, np.s_[1:-1:2], axis=0)


def _is_confined_to_object(keyframe: SlamKeyframe) -> bool:
    """Return whether the matched points span only a part of the common view, as those of one moving object do."""
    rays = keyframe.points.coordinates[:, :2]
    status = keyframe.points.status
    matched_extent = compute_extent(rays[status == PointStatus.CONFIRMED])
    return matched_extent < _MIN_EXTENT_RATIO * compute_extent(rays[status != PointStatus.UNTESTED])


def _estimate_relative_pose(rays: np.ndarray, pixel_size: float) -> np.ndarray | None:
    """Return `last_from_first`, scaled to a median depth of 1, or None if it is ambiguous or lacks parallax.

    Args:
        rays: [3, N, 2] in the first, a middle and the last view. The middle one resolves the planar ambiguity.
        pixel_size: 1 / focal length.
    """
    first_rays, middle_rays, last_rays = rays
    min_residual_flow = min(_MIN_RESIDUAL_FLOW * pixel_size, _MIN_RESIDUAL_ANGLE)
    if len(first_rays) < _MIN_TRACK_COUNT or _compute_residual_flow(first_rays, last_rays) < min_residual_flow:
        return None
    threshold = _INLIER_THRESHOLD * pixel_size
    hypotheses = []
    for pose in _generate_pose_hypotheses(first_rays, last_rays, threshold):
        homogeneous_points = cv2.triangulatePoints(np.eye(4)[:3], pose[:3], first_rays.T, last_rays.T)
        with np.errstate(divide="ignore", invalid="ignore"):
            points = (homogeneous_points[:3] / homogeneous_points[3]).T
            errors = _compute_reprojection_errors(points, pose, last_rays) / threshold
        is_inlier = (points[:, 2] > 0) & (errors < 1)
        if is_inlier.sum() < max(_MIN_TRACK_COUNT, 0.6 * len(is_inlier)):
            continue
        points = points[is_inlier]
        inlier_rays = middle_rays[is_inlier]
        rotation, translation = cv2.solvePnPRefineLM(points, inlier_rays, np.eye(3), None, *np.zeros((2, 3, 1)))
        middle_from_first = make_pose_from_twist(np.append(translation, rotation))
        middle_errors = _compute_reprojection_errors(points, middle_from_first, inlier_rays) / threshold
        cost = (errors[is_inlier] ** 2 + middle_errors.clip(max=1) ** 2).sum() + 2 * (~is_inlier).sum()  # MSAC
        hypotheses.append((cost, scale_translation(pose, 1 / np.median(points[:, 2]))))
    if not hypotheses:
        return None
    min_cost, best_pose = min(hypotheses, key=lambda hypothesis: hypothesis[0])
    baseline = np.linalg.norm(best_pose[:3, 3])
    is_ambiguous = any(
        cost < 1.5 * min_cost and np.linalg.norm((pose - best_pose)[:3, 3]) > 0.5 * baseline
        for cost, pose in hypotheses
    )
    return best_pose if baseline >= _MIN_PARALLAX and not is_ambiguous else None


def _compute_residual_flow(first_rays: np.ndarray, last_rays: np.ndarray) -> float:
    """Return the median angle between corresponding rays after the best rotation (Kabsch), in radians."""
    first_bearings = _compute_bearings(first_rays)
    last_bearings = _compute_bearings(last_rays)
    rotation = Rotation.align_vectors(last_bearings, first_bearings)[0]
    return float(np.median(np.linalg.norm(rotation.apply(first_bearings) - last_bearings, axis=1)))


def _compute_bearings(rays: np.ndarray) -> np.ndarray:
    directions = np.column_stack([rays, np.ones(len(rays))])
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def _generate_pose_hypotheses(first_rays: np.ndarray, last_rays: np.ndarray, threshold: float) -> Iterator[np.ndarray]:
    """Yield `last_from_first` from the essential matrix and from the dominant plane's homography, both by RANSAC."""
    solutions = []
    essential, inliers = cv2.findEssentialMat(first_rays, last_rays, np.eye(3), cv2.USAC_ACCURATE, 0.999, threshold)
    if essential is not None:
        solutions.append(cv2.recoverPose(essential[:3], first_rays, last_rays, np.eye(3), mask=inliers)[1:3])
    homography, _ = cv2.findHomography(first_rays, last_rays, cv2.RANSAC, threshold, maxIters=200)
    if homography is not None:
        solutions += zip(*cv2.decomposeHomographyMat(homography, np.eye(3))[1:3], strict=True)
    for rotation, translation in solutions:
        yield np.block([[rotation, translation], [np.eye(4)[3:]]])


def _compute_reprojection_errors(points: np.ndarray, camera_from_points: np.ndarray, rays: np.ndarray) -> np.ndarray:
    camera_points = transform_points(camera_from_points, points)
    errors = np.linalg.norm(camera_points[:, :2] / camera_points[:, 2:] - rays, axis=1)
    return np.where(camera_points[:, 2] > 0, errors, np.inf)
