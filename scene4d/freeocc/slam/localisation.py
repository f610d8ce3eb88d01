"""Localisation of a frame against keyframes from an initial pose, and the tests that accept or reject the result."""

from dataclasses import dataclass

import cv2
import numpy as np
from jaxtyping import Float32, Float64

from scene4d.freeocc.slam.frame_pyramid import LEVEL_COUNT, FramePyramid
from scene4d.freeocc.slam.icp import EMPTY_SURFELS
from scene4d.freeocc.slam.keyframes import PointStatus, SlamKeyframe
from scene4d.freeocc.slam.pose_optimisation import optimise_pose, refit_pose
from scene4d.geometry.se3 import (
    compute_pose_distance,
    invert_pose,
    make_pose_from_twist,
    orthonormalise_pose,
    transform_points,
)

MAX_HOST_KEYFRAMES = 3  # keyframes whose points a frame is matched against
# Pyramid levels (coarsest, finest), and the robust scale of each Gauss-Newton iteration.
_COARSE_PASS = (LEVEL_COUNT - 1, 1), np.array([8.0, 8, 4, 2, 1])
_FINE_PASS = (1, 0), np.array([2, 1.5, 1, 1])
_REFIT_ROBUST_SCALES = np.array([8.0, 4, 2, 1, 1])
_COARSE_POINT_COUNT = 200
_FINE_POINT_COUNT = 600
_MAX_PREDICTION_ERROR = 0.15  # parallax plus rotation, in radians
_MIN_SURFACE_OVERLAP_RATIO = 0.4
_MAX_RESTART_COUNT = 4
_CONVERGED_STEP = 0.01  # parallax plus rotation, in radians
_MIN_OCCLUDED_DEPTH_RATIO = 1.1
_MIN_BRIGHTNESS_CORRELATION = 0.9
_MIN_BRIGHTNESS_STD = 5.0  # grey levels
_EMPTY_ICP_INPUTS = *EMPTY_SURFELS, np.zeros((0, 6), np.float32)


@dataclass
class TrackingResult:
    """An estimated pose, with the statistics that support it."""

    pyramid: FramePyramid  # with the mask of moving objects under which it was localised, if any
    camera_from_world: Float64[np.ndarray, "4 4"]
    reference_keyframe: SlamKeyframe
    inlier_count: int
    visible_count: int  # host points that project into the frame
    overlap_ratio: float  # fraction of the frame's surfel samples that lie on the reference's surface
    conflict_ratio: float  # fraction of the samples in the reference's view that lie in its free space
    pose_std: float  # along the least constrained direction; radians, with translation divided by the median depth
    points: Float64[np.ndarray, "n 4"]  # of all hosts; homogeneous, in the reference's camera frame
    matches: Float32[np.ndarray, "n 5"]

    @property
    def inlier_ratio(self) -> float:
        return self.inlier_count / max(self.visible_count, 1)

    @property
    def score(self) -> float:
        """Ranks the results for one frame; higher is better."""
        return (self.inlier_count / (self.visible_count + 100) + 0.3 * self.overlap_ratio) * (1 - self.conflict_ratio)

    @property
    def needs_convergence_test(self) -> bool:
        """Whether the pose rests on ICP, which may still be on its way: the surfaces overlap, but few patches match."""
        return self.overlap_ratio >= _MIN_SURFACE_OVERLAP_RATIO and self.inlier_ratio < 0.25

    def compute_inlier_gain(self, point_mask: np.ndarray) -> float:
        """Return the factor by which the inliers among some `points` increase if the pose is fitted to them alone."""
        reference = self.reference_keyframe
        camera_from_reference = self.camera_from_world @ invert_pose(reference.camera_from_world)
        arguments = (self.pyramid.intrinsics, self.points[point_mask], self.matches[point_mask], _EMPTY_ICP_INPUTS)
        # Each count is that of the pose before the last step.
        initial_count = refit_pose(camera_from_reference, *arguments, reference.median_depth, np.ones(1))[1]
        final_count = refit_pose(camera_from_reference, *arguments, reference.median_depth, _REFIT_ROBUST_SCALES)[1]
        return final_count / max(initial_count, 1)

    def is_confident(self, mean_inlier_ratio: float) -> bool:
        """Return whether no other initial pose needs trying.

        The threshold follows `mean_inlier_ratio`, that of recent frames, because motion blur lowers it gradually.
        """
        min_inlier_ratio = max(0.75 * mean_inlier_ratio, 0.25)
        return self.inlier_count >= 50 and self.inlier_ratio >= min_inlier_ratio and self.conflict_ratio < 0.1

    def is_acceptable(self, predicted_from_world: np.ndarray | None) -> bool:
        """Return whether tracking may continue from this result.

        The corners of a room have the same shape, and a sixth of the patches can match by chance. Weak evidence
        therefore counts only near `predicted_from_world`, the motion model's pose.
        """
        if self.conflict_ratio >= 0.25 or self.pose_std >= 0.03:
            return False
        if self.inlier_count >= 20 and self.inlier_ratio >= 0.25:
            return True
        if self.is_densely_aligned():
            return True
        if predicted_from_world is None:
            return False
        baseline, angle = compute_pose_distance(self.camera_from_world, predicted_from_world)
        if baseline / self.reference_keyframe.median_depth + angle > _MAX_PREDICTION_ERROR:
            return False
        is_textureless = not (self.pyramid.is_textured and self.reference_keyframe.pyramid.is_textured)
        is_depth_consistent = self.overlap_ratio >= _MIN_SURFACE_OVERLAP_RATIO and self.conflict_ratio < 0.1
        if is_depth_consistent and (is_textureless or self.inlier_ratio >= 0.12):
            return True
        return self.inlier_count >= 20 and self.inlier_ratio >= 0.18

    def is_densely_aligned(self) -> bool:
        """Return whether most surfaces coincide with the reference's, and have the same brightness pattern.

        This needs no corners. In a textureless view most points lie on noise, so their inlier ratio means little.
        """
        if self.overlap_ratio < 0.5 or self.conflict_ratio >= 0.02 or self.pose_std >= 0.015:
            return False
        reference = self.reference_keyframe
        assert self.pyramid.surfel_map is not None and reference.pyramid.surfel_map is not None
        points = self.pyramid.surfel_map.samples[:, :3].astype(float)
        reference_points = transform_points(reference.camera_from_world @ invert_pose(self.camera_from_world), points)
        brightness = np.array(
            [self.pyramid.sample_brightness(points), reference.pyramid.sample_brightness(reference_points)]
        )
        depths = reference_points[:, 2].clip(min=1e-3)
        pixels = reference.pyramid.surfel_map.find_pixels(reference_points[:, :2] / depths[:, None])
        is_occluded = depths * reference.pyramid.surfel_map.inverse_depth[pixels] > _MIN_OCCLUDED_DEPTH_RATIO
        covariance = np.cov(brightness[:, np.isfinite(brightness).all(0) & ~is_occluded])
        variance_product = max(covariance[0, 0] * covariance[1, 1], _MIN_BRIGHTNESS_STD**4)
        return bool(covariance[0, 1] > _MIN_BRIGHTNESS_CORRELATION * np.sqrt(variance_product))


def localise_frame(
    pyramid: FramePyramid, hosts: list[SlamKeyframe], initial_from_world: np.ndarray, use_all_points: bool = False
) -> TrackingResult:
    """Refine a frame's pose by KLT matches and point-to-plane ICP, in one robust least-squares problem.

    Args:
        pyramid: The frame.
        hosts: Keyframes, nearest first. The first is the reference, and only `MAX_HOST_KEYFRAMES` are used.
        initial_from_world: [4, 4] initial `camera_from_world`.
        use_all_points: Match every point of the hosts instead of a subsample.
    """
    reference = hosts[0]
    reference_surfels = reference.pyramid.surfel_map
    icp_inputs = _EMPTY_ICP_INPUTS
    if pyramid.surfel_map and reference_surfels:
        icp_inputs = (reference_surfels.surfels, reference_surfels.intrinsics, pyramid.surfel_map.samples)
    padded_hosts = (hosts * MAX_HOST_KEYFRAMES)[:MAX_HOST_KEYFRAMES]  # numba compiles once per tuple length
    host_arrays = tuple(_get_host_arrays(host, pyramid, initial_from_world) for host in padded_hosts)
    passes = (
        (1, _COARSE_POINT_COUNT, *_COARSE_PASS),
        (min(len(hosts), MAX_HOST_KEYFRAMES), 10**6 if use_all_points else _FINE_POINT_COUNT, *_FINE_PASS),
    )
    camera_from_world, visible_count, hessian, inlier_count, icp_counts, points, matches = optimise_pose(
        orthonormalise_pose(initial_from_world),
        pyramid.images,
        pyramid.intrinsics,
        host_arrays,
        icp_inputs,
        float(reference.median_depth),
        passes,
    )
    projected_count, overlap_count, conflict_count = icp_counts
    return TrackingResult(
        pyramid=pyramid,
        camera_from_world=orthonormalise_pose(camera_from_world),
        reference_keyframe=reference,
        inlier_count=inlier_count,
        visible_count=visible_count,
        overlap_ratio=overlap_count / max(len(icp_inputs[2]), 1),
        conflict_ratio=conflict_count / max(projected_count, 50),
        pose_std=float(np.linalg.eigvalsh(hessian)[0] ** -0.5),
        points=points,
        matches=matches,
    )


def localise_until_converged(result: TrackingResult, hosts: list[SlamKeyframe]) -> TrackingResult:
    """Repeat `localise_frame` from its own result until the pose stops moving."""
    for _ in range(_MAX_RESTART_COUNT):
        previous_from_world = result.camera_from_world
        result = localise_frame(result.pyramid, hosts, previous_from_world)
        baseline, angle = compute_pose_distance(previous_from_world, result.camera_from_world)
        if baseline / result.reference_keyframe.median_depth + angle < _CONVERGED_STEP:
            break
    return result


def _get_host_arrays(host: SlamKeyframe, pyramid: FramePyramid, camera_from_world: np.ndarray) -> tuple:
    """Return one entry of the `hosts` of `optimise_pose`, without the points that may be moving or occluded."""
    points = host.points
    if host.pyramid.surfel_map is None:
        points = points.select_points(points.status != PointStatus.UNMATCHED)
    if pyramid.has_moving_objects:
        camera_points = points.coordinates @ (camera_from_world @ invert_pose(host.camera_from_world)).T
        rays = camera_points[:, :2] / camera_points[:, 2:3].clip(min=1e-3)
        points = points.select_points(pyramid.compute_static_mask(rays))
    return host.camera_from_world, host.pyramid.images, points.coordinates, points.inverse_depth_std


def estimate_rotation(previous: FramePyramid, current: FramePyramid) -> Float64[np.ndarray, "4 4"]:
    """Return `current_from_previous` as the pan and tilt that best align the coarsest pyramid levels.

    Template matching at this resolution tolerates motion blur and sudden rotations.
    """
    height, width = previous.images[-1].shape
    top = height // 4
    left = width // 3
    template = previous.images[-1][top : height - top, left : width - left]
    x, y = cv2.minMaxLoc(cv2.matchTemplate(current.images[-1], template, cv2.TM_CCOEFF_NORMED))[3]
    pan, tilt = np.arctan(np.array([x - left, y - top]) * 2 ** (LEVEL_COUNT - 1) / current.intrinsics[:2])
    return make_pose_from_twist(np.array([0, 0, 0, -tilt, pan, 0]))
