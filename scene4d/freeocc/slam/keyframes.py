"""The SLAM keyframe: the points that it hosts, and its covisibility edges, which hold their matches."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from enum import IntEnum
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float32, Float64, Int, Int8
from scipy.spatial import KDTree

from scene4d.freeocc.slam.frame_pyramid import FramePyramid, sample_inverse_depth
from scene4d.freeocc.slam.icp import compute_overlap_ratio
from scene4d.freeocc.slam.match_filter import NEIGHBOUR_COUNT, find_supported_matches
from scene4d.freeocc.slam.object_segmentation import segment_foreground_objects
from scene4d.freeocc.slam.patch_matching import match_patches
from scene4d.freeocc.slam.reprojection import triangulate_matches
from scene4d.freeocc.surfels import compute_inverse_depth_std
from scene4d.geometry.se3 import compute_pose_distance, invert_pose, scale_translation
from scene4d.io.indoor import Frame

DEFAULT_DEPTH = 2.0  # metres, typical of a room; also the median depth of a monocular map without a scale
PRIOR_RELATIVE_STD = 1.5  # of an unmeasured inverse depth, relative to the keyframe's median inverse depth
# Ranks, by distance, of the keyframes to connect to: near ones match reliably, and far ones limit drift.
_CONNECTED_RANKS = (0, 1, 2, 3, 5, 8, 12, 17)
_MIN_EDGE_MATCH_COUNT = 12
_MIN_EDGE_OVERLAP_RATIO = 0.3  # an edge with fewer matches needs this much surface overlap
_MAX_COVISIBLE_DISTANCE = 1.0  # see `SlamKeyframe.compute_view_distance`
_MAX_CONVERGED_RELATIVE_STD = 0.15


class PointStatus(IntEnum):
    """What matching between keyframes has shown about a point without sensor depth."""

    UNTESTED = 0
    CONFIRMED = 1  # it has matched in another keyframe
    UNMATCHED = 2  # it never has, although its region was in view: it may be moving, so tracking does not use it


@dataclass(eq=False)
class InverseDepthPoints:
    """Points on rays of one camera, parameterised by inverse depth."""

    coordinates: Float64[np.ndarray, "n 4"]  # x, y, 1, inverse depth
    inverse_depth_std: Float64[np.ndarray, " n"]
    sensor_inverse_depth: Float64[np.ndarray, " n"]  # 0 without a measurement
    sensor_information: Float64[np.ndarray, " n"]  # 1 / variance of the measurement, or 0
    status: Int8[np.ndarray, " n"]  # `PointStatus`

    @classmethod
    def from_rays(cls, rays: np.ndarray, measurements: np.ndarray, median_depth: float) -> "InverseDepthPoints":
        """Create points on [N, 2] `rays`, at the `measurements` of `sample_inverse_depth` or else at `median_depth`."""
        sensor_inverse_depth, local_range = measurements.T
        is_measured = sensor_inverse_depth > 0
        sensor_std = np.hypot(compute_inverse_depth_std.py_func(sensor_inverse_depth), local_range / 3)
        inverse_depth = np.where(is_measured, sensor_inverse_depth, 1 / median_depth)
        return cls(
            coordinates=np.column_stack([rays, np.ones(len(rays)), inverse_depth]),
            inverse_depth_std=np.where(is_measured, sensor_std, PRIOR_RELATIVE_STD / median_depth),
            sensor_inverse_depth=sensor_inverse_depth,
            sensor_information=is_measured / sensor_std**2,
            status=np.full(len(rays), PointStatus.UNTESTED, np.int8),
        )

    @property
    def is_converged(self) -> Bool[np.ndarray, " n"]:
        return self.inverse_depth_std < _MAX_CONVERGED_RELATIVE_STD * self.coordinates[:, 3]

    @cached_property
    def neighbours(self) -> Int[np.ndarray, "n k"]:
        """The indices of each point's nearest neighbours in the image."""
        rays = self.coordinates[:, :2]
        return KDTree(rays).query(rays, range(2, NEIGHBOUR_COUNT + 2))[1]

    def select_points(self, mask: Bool[np.ndarray, " n"]) -> "InverseDepthPoints":
        return InverseDepthPoints(*(getattr(self, each.name)[mask] for each in fields(self)))

    def extrapolate_status(self) -> None:
        """Mark as unmatched the untested points whose nearest tested points are mostly unmatched."""
        is_tested = self.status != PointStatus.UNTESTED
        if is_tested.sum() > NEIGHBOUR_COUNT:
            rays = self.coordinates[:, :2]
            nearest = KDTree(rays[is_tested]).query(rays[~is_tested], NEIGHBOUR_COUNT)[1]
            unmatched_ratio = (self.status[is_tested] == PointStatus.UNMATCHED)[nearest].mean(1)
            self.status[np.flatnonzero(~is_tested)[unmatched_ratio > 0.5]] = PointStatus.UNMATCHED

    def compute_positions(self) -> Float64[np.ndarray, "n 3"]:
        """Return Euclidean positions in the camera frame."""
        return self.coordinates[:, :3] / self.coordinates[:, 3:].clip(min=1e-6)


@dataclass(eq=False)
class SlamKeyframe:
    pyramid: FramePyramid
    camera_from_world: Float64[np.ndarray, "4 4"]
    points: InverseDepthPoints
    median_depth: float
    submap_id: int  # the keyframes of one submap share a world frame
    scale: float = 1.0  # the product of all scale corrections since its creation
    # For each connected keyframe, the matches of `points` in its image.
    covisibility_edges: dict["SlamKeyframe", Float32[np.ndarray, "n 5"]] = field(default_factory=dict, repr=False)
    _foreground_masks: list[np.ndarray] | None = field(default=None, init=False, repr=False)

    @classmethod
    def from_frame(
        cls, frame: Frame, pyramid: FramePyramid, camera_from_world: np.ndarray, median_depth: float, submap_id: int
    ) -> "SlamKeyframe":
        """Create a keyframe with new points. `median_depth` is used only if the frame has no depth."""
        if pyramid.surfel_map is not None:
            median_depth = float(np.median(pyramid.surfel_map.samples[:, 2]))
        rays = pyramid.unproject_pixels(pyramid.detect_corners())
        rays = rays[pyramid.compute_static_mask(rays)]
        points = InverseDepthPoints.from_rays(rays, sample_inverse_depth(frame, rays), median_depth)
        return cls(pyramid, camera_from_world, points, median_depth, submap_id)

    def match_and_triangulate(self, points: InverseDepthPoints, target: "SlamKeyframe") -> np.ndarray:
        """Return the [N, 5] matches in `target` of `points` of this keyframe, and refine their depths in place."""
        target_from_source = target.camera_from_world @ invert_pose(self.camera_from_world)
        arguments = (self.pyramid.intrinsics, target_from_source, points.coordinates, points.inverse_depth_std)
        matches, _ = match_patches(self.pyramid.images, target.pyramid.images, *arguments, 1, 0)
        _delete_masked_matches(matches, target.pyramid)
        triangulate_matches(*arguments, matches)
        return matches

    def connect_keyframes(self, candidates: Iterable["SlamKeyframe"], parallel_map: Callable = map) -> None:
        """Match in both directions with each candidate, and add a covisibility edge if the views overlap.

        Args:
            candidates: Nearest first, because each match narrows the epipolar search in the next candidate.
            parallel_map: A `map` that may use other threads. The candidates' own points are independent.
        """
        targets = [
            other for other in dict.fromkeys(candidates) if other is not self and other not in self.covisibility_edges
        ]
        all_backward_matches = parallel_map(lambda target: target._match_own_points(self), targets)
        all_forward_matches = [self._match_own_points(target) for target in targets]
        if self.pyramid.surfel_map is None:
            self.points.extrapolate_status()
        for target, forward, backward in zip(targets, all_forward_matches, all_backward_matches, strict=True):
            if count_matches(forward) + count_matches(backward) >= _MIN_EDGE_MATCH_COUNT or self._has_overlap(target):
                self.covisibility_edges[target] = forward
                target.covisibility_edges[self] = backward

    def connect_to_neighbourhood(self, reference: "SlamKeyframe", parallel_map: Callable = map) -> None:
        """Connect to `reference` and to a selection of the keyframes that are covisible with it."""
        covisible = [other for other in reference.find_covisible_keyframes(self.camera_from_world) if other is not self]
        selected = [covisible[rank] for rank in _CONNECTED_RANKS if rank < len(covisible)]
        self.connect_keyframes([reference, *selected], parallel_map)

    def connect_without_matches(self, other: "SlamKeyframe") -> None:
        """Add a covisibility edge that constrains nothing in bundle adjustment, and little in the pose graph."""
        self.covisibility_edges[other] = np.zeros((len(self.points.coordinates), 5), np.float32)
        other.covisibility_edges[self] = np.zeros((len(other.points.coordinates), 5), np.float32)

    def get_foreground_masks(self) -> list[Bool[np.ndarray, "height width"]]:
        """Return the masks of the foreground objects that hold many of the points. They are computed once."""
        if self.pyramid.surfel_map is None:
            return []
        if self._foreground_masks is None:
            measured = self.points.select_points(self.points.sensor_inverse_depth > 0)
            self._foreground_masks = segment_foreground_objects(
                self.pyramid.surfel_map, measured.coordinates[:, :2], 1 / measured.sensor_inverse_depth
            )
        return self._foreground_masks

    def mask_region(self, mask: Bool[np.ndarray, "height width"]) -> None:
        """Delete the surfels, points and matches of an object that has moved since this keyframe."""
        self.pyramid = self.pyramid.mask_region(mask)
        self._delete_masked_points()

    def apply_motion_mask(self) -> None:
        """Delete the points in `pyramid.motion_mask`, and the matches of other keyframes that end in it."""
        self._delete_masked_points()
        for neighbour in self.covisibility_edges:
            _delete_masked_matches(neighbour.covisibility_edges[self], self.pyramid)

    def update_median_depth(self) -> None:
        """Recompute `median_depth` from the converged points, if the keyframe has no sensor depth."""
        if self.pyramid.surfel_map is None and (is_converged := self.points.is_converged).sum() >= 10:
            self.median_depth = float(1 / np.median(self.points.coordinates[is_converged, 3]))

    def set_pose_and_rescale(self, camera_from_world: np.ndarray, scale: float) -> None:
        """Set the pose, and multiply all depths by `scale`."""
        self.camera_from_world = camera_from_world
        self.median_depth *= scale
        self.scale *= scale
        self.points.coordinates[:, 3] /= scale
        self.points.inverse_depth_std /= scale

    def transform_world(self, old_world_from_new_world: np.ndarray, scale: float) -> None:
        """Scale the world about its origin, then change the world frame."""
        self.set_pose_and_rescale(scale_translation(self.camera_from_world, scale) @ old_world_from_new_world, scale)

    def find_covisible_keyframes(self, camera_from_world: np.ndarray) -> list["SlamKeyframe"]:
        """Return the keyframes within two edges that may overlap the given view, nearest first; else `[self]`."""
        candidates = {self: None} | dict.fromkeys(self.covisibility_edges)
        for neighbour in self.covisibility_edges:
            candidates |= dict.fromkeys(neighbour.covisibility_edges)
        distances = {keyframe: keyframe.compute_view_distance(camera_from_world) for keyframe in candidates}
        nearest_first = sorted(distances, key=distances.__getitem__)
        return [keyframe for keyframe in nearest_first if distances[keyframe] < _MAX_COVISIBLE_DISTANCE] or [self]

    def compute_view_distance(self, camera_from_world: np.ndarray) -> float:
        """Return the parallax (baseline / median depth) plus the rotation angle to the given pose, in radians."""
        baseline, angle = compute_pose_distance(self.camera_from_world, camera_from_world)
        return baseline / self.median_depth + angle

    def _delete_masked_points(self) -> None:
        is_static = self.pyramid.compute_static_mask(self.points.coordinates[:, :2])
        self.points = self.points.select_points(is_static)
        self._foreground_masks = None
        self.covisibility_edges = {target: matches[is_static] for target, matches in self.covisibility_edges.items()}

    def _match_own_points(self, target: "SlamKeyframe") -> np.ndarray:
        """Run `match_and_triangulate` on `points`. Without sensor depth, undo the matches that have no support."""
        points = self.points
        if self.pyramid.surfel_map is not None or len(points.coordinates) <= NEIGHBOUR_COUNT:
            return self.match_and_triangulate(points, target)
        previous_inverse_depth = points.coordinates[:, 3].copy()
        previous_std = points.inverse_depth_std.copy()
        matches = self.match_and_triangulate(points, target)
        is_supported, is_visible = find_supported_matches(
            self.pyramid.intrinsics,
            target.pyramid.images[0].shape,
            target.camera_from_world @ invert_pose(self.camera_from_world),
            points.coordinates,
            points.inverse_depth_std,
            float(self.median_depth),
            points.neighbours,
            matches,
        )
        matches[~is_supported, 2:] = 0
        points.coordinates[:, 3] = np.where(is_supported, points.coordinates[:, 3], previous_inverse_depth)
        points.inverse_depth_std = np.where(is_supported, points.inverse_depth_std, previous_std)
        points.status[is_visible & (points.status == PointStatus.UNTESTED)] = PointStatus.UNMATCHED
        points.status[is_supported] = PointStatus.CONFIRMED
        return matches

    def _has_overlap(self, target: "SlamKeyframe") -> bool:
        if self.pyramid.surfel_map is None or target.pyramid.surfel_map is None:
            return False
        target_from_source = target.camera_from_world @ invert_pose(self.camera_from_world)
        overlap_ratio = compute_overlap_ratio(self.pyramid.surfel_map, target.pyramid.surfel_map, target_from_source)
        return overlap_ratio > _MIN_EDGE_OVERLAP_RATIO


@dataclass
class RelativePose:
    """A frame's pose relative to a keyframe, so that it follows each correction of that keyframe."""

    reference_keyframe: SlamKeyframe
    camera_from_reference: Float64[np.ndarray, "4 4"]  # in the units of the keyframe at its creation

    @classmethod
    def from_absolute(cls, camera_from_world: np.ndarray, reference_keyframe: SlamKeyframe) -> "RelativePose":
        camera_from_reference = camera_from_world @ invert_pose(reference_keyframe.camera_from_world)
        return cls(reference_keyframe, scale_translation(camera_from_reference, 1 / reference_keyframe.scale))

    @property
    def submap_id(self) -> int:
        return self.reference_keyframe.submap_id

    @property
    def camera_from_world(self) -> Float64[np.ndarray, "4 4"]:
        reference = self.reference_keyframe
        return scale_translation(self.camera_from_reference, reference.scale) @ reference.camera_from_world

    @property
    def world_from_camera(self) -> Float64[np.ndarray, "4 4"]:
        return invert_pose(self.camera_from_world)


def count_matches(matches: Float32[np.ndarray, "n 5"]) -> int:
    """Return the number of rows with non-zero information."""
    return int(np.count_nonzero(matches[:, 2]))


def _delete_masked_matches(matches: Float32[np.ndarray, "n 5"], target: FramePyramid) -> None:
    """Zero the information of the matches that end in `target.motion_mask`."""
    if target.motion_mask is not None:
        matches[~target.compute_static_mask(target.unproject_pixels(matches[:, :2])), 2:] = 0
