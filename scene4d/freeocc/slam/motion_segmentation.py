"""Detection of moving objects without sensor depth, from the optical flow between consecutive frames.

A region of smooth flow is moving if no static point explains its flow: it leaves the epipolar lines, lies behind the
camera, or contradicts the depth that its flow implied one frame earlier. The label then follows the region for some
frames, because an object may move along the epipolar lines for a while.
"""

from dataclasses import dataclass, fields

import cv2
import numpy as np
from jaxtyping import Bool, Float64, Int
from scipy.spatial import KDTree

from scene4d.freeocc.slam.frame_pyramid import LEVEL_COUNT, FramePyramid
from scene4d.freeocc.slam.interface import SlamState
from scene4d.freeocc.slam.optical_flow import FlowField, compute_extent, compute_flow_field

_LABEL_LIFETIME = 5  # frames for which a region stays labelled after it last contradicted a static scene
_MIN_OBJECT_TRACK_COUNT = 12
_MIN_BACKGROUND_TRACK_COUNT = 15
_MIN_OUTLIER_RATIO = 0.6  # of a moving region's tracks
_CANDIDATE_REGION_COUNT = 3  # the largest regions, which are tested if the pose is unknown
_MAX_RELATIVE_INVERSE_DEPTH = 5.0  # of a static point, relative to the median
_DEPTH_RATIO_TOLERANCE = 1.3  # between the depths that the flows of consecutive frames imply
_UNKNOWN_BASELINE = 0.1  # relative to the median depth; the essential matrix has no scale
_RELATIVE_FLOW_TOLERANCE = 0.06  # covers the error of the pose, and rolling shutter
# Fractions of the longer image side.
_FLOW_TOLERANCE = 0.0046
_MAX_TRACK_DISTANCE = 0.028  # within which a track continues one of the previous frame
_MASK_RADIUS = 0.05  # around a moving track
_MASK_DISTANCE_RATIO = 1.3  # a masked pixel is at most this much farther from a moving track than from any track


@dataclass
class _LabelledFlow(FlowField):
    lifetimes: Int[np.ndarray, " n"]  # frames for which each track stays labelled as moving; 0 if it is static
    inverse_depth_bounds: Float64[np.ndarray, "n 2"]  # in the target frame, if the track is static; in world units


class MotionSegmenter:
    """Sets `FramePyramid.motion_mask`. For each frame, call `propagate_labels` then `detect_objects`, or `reset`."""

    def __init__(self) -> None:
        self._flow: _LabelledFlow | None = None  # ends in the latest frame
        self._is_verified = False  # whether the labels rest on a tracked pose, or only on the regions' extents

    @property
    def has_objects(self) -> bool:
        return self._flow is not None and bool(self._flow.lifetimes.any())

    def reset(self) -> None:
        self._flow = None
        self._is_verified = False

    def propagate_labels(self, previous: FramePyramid, current: FramePyramid) -> None:
        """Compute the flow into `current`, and mask there the objects that were moving in `previous`."""
        earlier = self._flow
        flow = compute_flow_field(previous, current, earlier)
        if flow is None:
            self.reset()
            return
        lifetimes = np.zeros(len(flow.sources), int)
        bounds = np.tile([0, np.inf], (len(flow.sources), 1))
        if earlier is not None:
            distances, nearest = KDTree(earlier.targets).query(flow.sources)
            is_continued = distances < _MAX_TRACK_DISTANCE * max(current.images[0].shape)
            bounds[is_continued] = earlier.inverse_depth_bounds[nearest[is_continued]]
            inherited = earlier.lifetimes[nearest] * is_continued
            labelled_ratio = flow.compute_region_means(inherited > 0)
            mean_lifetime = flow.compute_region_means(inherited) / labelled_ratio.clip(min=0.5)
            lifetimes = np.where(labelled_ratio > 0.5, np.rint(mean_lifetime) - 1, 0).astype(int)
            lifetimes[is_continued & (inherited == 0)] = 0  # the background, if its flow now resembles the object's
        self._flow = _LabelledFlow(flow.sources, flow.targets, flow.regions, lifetimes, bounds)
        _add_mask(current, flow.targets, lifetimes > 0)

    def detect_objects(
        self,
        previous: FramePyramid,
        current: FramePyramid,
        current_from_previous: np.ndarray | None,
        median_depth: float,
    ) -> bool:
        """Mask the moving regions in both frames. Return whether one of them was not labelled before.

        Args:
            previous: As passed to `propagate_labels`.
            current: As passed to `propagate_labels`.
            current_from_previous: [4, 4] motion of the camera, or None if tracking failed.
            median_depth: Of the scene, in the units of that motion.
        """
        flow = self._flow
        if flow is None:
            return False
        if current_from_previous is None:
            is_outlier = _find_outliers_without_pose(flow, current, (flow.lifetimes > 0) & self._is_verified)
            flow.inverse_depth_bounds[:] = 0, np.inf
        else:
            bounds = flow.inverse_depth_bounds.clip(max=_MAX_RELATIVE_INVERSE_DEPTH / median_depth)
            is_outlier, flow.inverse_depth_bounds = _triangulate_flow(flow, current, current_from_previous, bounds)
            if np.count_nonzero(~is_outlier & (flow.lifetimes == 0)) < _MIN_BACKGROUND_TRACK_COUNT:
                is_outlier[:] = False  # the pose explains nothing, so it is no evidence
        is_moving = flow.compute_region_means(is_outlier) > _MIN_OUTLIER_RATIO
        is_moving &= np.bincount(flow.regions)[flow.regions] >= _MIN_OBJECT_TRACK_COUNT
        has_new_object = bool((flow.lifetimes[is_moving] == 0).any())
        if has_new_object and not self._is_verified:  # the earlier labels may have been those of the background
            flow.lifetimes[:] = 0
            current.motion_mask = None
        flow.lifetimes[is_moving] = _LABEL_LIFETIME
        self._is_verified |= current_from_previous is not None and bool(is_moving.any())
        self._is_verified &= self.has_objects
        _add_mask(previous, flow.sources, flow.lifetimes > 0)
        if has_new_object:
            _add_mask(current, flow.targets, flow.lifetimes > 0)
        return has_new_object

    def get_state(self) -> dict[str, np.ndarray]:
        if self._flow is None:
            return {}
        state = {f"flow/{name}": array.copy() for name, array in vars(self._flow).items()}
        return state | {"flow/is_verified": np.array([self._is_verified])}

    def set_state(self, state: SlamState) -> None:
        if "flow/sources" in state:
            self._flow = _LabelledFlow(*(state[f"flow/{field.name}"].copy() for field in fields(_LabelledFlow)))
            self._is_verified = bool(state["flow/is_verified"].item())


def _triangulate_flow(
    flow: FlowField, pyramid: FramePyramid, target_from_source: np.ndarray, inverse_depth_bounds: np.ndarray
) -> tuple[Bool[np.ndarray, " n"], Float64[np.ndarray, "n 2"]]:
    """Return which tracks end off the epipolar segment between [N, 2] bounds, and new bounds in the target frame."""
    rays = np.column_stack([pyramid.unproject_pixels(flow.sources), np.ones(len(flow.sources))])
    rotated = rays @ target_from_source[:3, :3].T
    translation = target_from_source[:3, 3]
    far, near = (rotated + bound[:, None] * translation for bound in inverse_depth_bounds.T)
    far_pixels, near_pixels = (pyramid.project_rays(end / end[:, 2:].clip(min=0.2)) for end in (far, near))
    segments = near_pixels - far_pixels
    offsets = flow.targets - far_pixels
    alpha = ((offsets * segments).sum(1) / (segments**2).sum(1).clip(min=1e-9)).clip(0, 1)
    errors = np.linalg.norm(offsets - alpha[:, None] * segments, axis=1)
    flow_lengths = np.linalg.norm(flow.targets - flow.sources, axis=1)
    tolerance = _FLOW_TOLERANCE * max(pyramid.images[0].shape) + _RELATIVE_FLOW_TOLERANCE * flow_lengths

    # With r the rotated ray, the target ray is x = r / r_z + (t_xy - r / r_z * t_z) * (inverse depth in the target).
    infinite_rays = rotated[:, :2] / rotated[:, 2:].clip(min=0.2)
    slopes = (translation[:2] - infinite_rays * translation[2]) * pyramid.intrinsics[:2]
    slope_lengths = np.linalg.norm(slopes, axis=1).clip(min=1e-9)
    parallax = ((flow.targets - pyramid.project_rays(infinite_rays)) * slopes).sum(1) / slope_lengths
    lower = (parallax - tolerance).clip(min=0) / _DEPTH_RATIO_TOLERANCE
    upper = (parallax.clip(min=0) + tolerance) * _DEPTH_RATIO_TOLERANCE
    return errors > tolerance, np.column_stack([lower, upper]) / slope_lengths[:, None]


def _find_outliers_without_pose(flow: FlowField, pyramid: FramePyramid, is_known_object: np.ndarray) -> np.ndarray:
    """Return which tracks contradict the rigid motion that spans the most of the image, outside `is_known_object`.

    One essential matrix can nearly fit both an object and a part of the background. So one hypothesis is fitted without
    each of the largest regions, and one to all tracks.
    """
    best_outliers = np.zeros(len(flow.regions), bool)
    best_score = 0.0
    region_sizes = np.bincount(flow.regions)
    largest_regions = np.argsort(-region_sizes, kind="stable")[:_CANDIDATE_REGION_COUNT]
    candidates = largest_regions[region_sizes[largest_regions] >= _MIN_OBJECT_TRACK_COUNT]
    bounds = np.tile([0, _MAX_RELATIVE_INVERSE_DEPTH], (len(flow.regions), 1))
    for left_out_region in [-1, *candidates] if len(candidates) > 1 else []:
        is_fitted = (flow.regions != left_out_region) & ~is_known_object
        if is_fitted.sum() < _MIN_BACKGROUND_TRACK_COUNT:
            continue
        pose = _estimate_pose_from_flow(flow.sources[is_fitted], flow.targets[is_fitted], pyramid)
        if pose is None:
            continue
        is_outlier, _ = _triangulate_flow(flow, pyramid, pose, bounds)
        is_background = ~is_outlier & ~is_known_object & (flow.compute_region_means(is_outlier) <= _MIN_OUTLIER_RATIO)
        score = compute_extent(flow.sources[is_background]) * np.sqrt(is_background.sum())
        if is_background.sum() >= _MIN_BACKGROUND_TRACK_COUNT and score > best_score:
            best_outliers = is_outlier
            best_score = score
    return best_outliers


def _estimate_pose_from_flow(sources: np.ndarray, targets: np.ndarray, pyramid: FramePyramid) -> np.ndarray | None:
    """Return `target_from_source` from the essential matrix by RANSAC, with a translation of `_UNKNOWN_BASELINE`."""
    arguments = (sources, targets, pyramid.camera_matrix)
    essential, inliers = cv2.findEssentialMat(*arguments, cv2.USAC_ACCURATE, 0.999, 1.0)
    if essential is None:
        return None
    rotation, translation = cv2.recoverPose(essential[:3], *arguments, distanceThresh=1e6, mask=inliers)[1:3]
    return np.block([[rotation, _UNKNOWN_BASELINE * translation], [np.eye(4)[3:]]])


def _add_mask(pyramid: FramePyramid, pixels: np.ndarray, is_moving: np.ndarray) -> None:
    """Add the slightly dilated Voronoi cells of the moving tracks at [N, 2] `pixels` to `pyramid.motion_mask`."""
    if not is_moving.any():
        return
    shape = pyramid.images[-1].shape
    grid = np.moveaxis(np.indices(shape)[::-1], 0, -1) * 2 ** (LEVEL_COUNT - 1)
    moving_distances = KDTree(pixels[is_moving]).query(grid)[0]
    mask = moving_distances < _MASK_RADIUS * max(pyramid.images[0].shape)
    mask[mask] = moving_distances[mask] <= _MASK_DISTANCE_RATIO * KDTree(pixels).query(grid[mask])[0]
    pyramid.motion_mask = mask if pyramid.motion_mask is None else mask | pyramid.motion_mask
