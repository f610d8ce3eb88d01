"""Tests of a new recording's frames against a saved map: by appearance, and by depth under an assumed pose."""

import dataclasses
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
import torch
from jaxtyping import Float, Float64

from scene4d.freeocc.mapping.depth_maps import unproject_depth
from scene4d.freeocc.mapping.keyframes import MapKeyframe
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.mapping.view_comparison import (
    NEAR_SURFACE,
    OBSERVED,
    SEEN_THROUGH,
    classify_points,
    compute_view_distances,
    find_neighbour_keyframes,
)
from scene4d.freeocc.slam.frame_pyramid import FramePyramid
from scene4d.freeocc.slam.keyframes import DEFAULT_DEPTH, SlamKeyframe
from scene4d.freeocc.slam.localisation import localise_frame
from scene4d.freeocc.slam.place_recognition import KeyframeDatabase, SiftFeatures
from scene4d.geometry.alignment import Similarity, fit_umeyama
from scene4d.geometry.cameras import Camera
from scene4d.geometry.se3 import invert_pose, transform_points
from scene4d.io.indoor import Frame

_CANDIDATE_COUNT = 3
_RANSAC_ITERATIONS = 40
_MIN_INLIER_COUNT = 15
_RELATIVE_INLIER_DISTANCE = 0.02  # of the depth
_MIN_OVERLAP = 0.3  # the fraction of a frame's depth that must agree with the recognised keyframe's
_HOST_COUNT = 2
_MAX_HOST_DISTANCE_M = 1.5  # see `compute_view_distances`
_MAX_CACHED_HOST_COUNT = 64
_MAX_POSE_STD = 0.01  # see `TrackingResult.pose_std`
_COMPARISON_PIXEL_COUNT = 160 * 120
_COMPARISON_MAX_DEPTH_M = 8.0


class PointMatches(NamedTuple):
    """Corresponding 3D points."""

    camera_points: Float64[np.ndarray, "n 3"]  # in the new frame's camera frame
    map_points: Float64[np.ndarray, "n 3"]  # in the saved map's world frame


class DepthAgreement(NamedTuple):
    """How a frame's depth compares with the saved map's, as fractions of a view."""

    agreeing_fraction: float
    conflicting_fraction: float  # a surface of one lies in space that the other has seen through
    relief_m: float  # the standard deviation of the agreeing points about their best plane


class Relocaliser:
    """Holds a saved map's keyframes as they were, while another thread continues the map."""

    def __init__(self, scene_map: SceneMap, with_scale: bool) -> None:
        """`with_scale` fits Sim(3) in place of SE(3), for when either side has an arbitrary unit."""
        self._map = SceneMap(keyframes=[dataclasses.replace(keyframe) for keyframe in scene_map.keyframes])
        self.with_scale = with_scale
        self._is_whole = np.array([not keyframe.is_partial for keyframe in scene_map.keyframes])
        self._hosts: dict[int, SlamKeyframe] = {}  # by keyframe index, the most recently used last

    def fit_transform(self, source: Float[np.ndarray, "n 3"], target: Float[np.ndarray, "n 3"]) -> Similarity:
        """Return the least-squares `target_from_source`."""
        return fit_umeyama(torch.from_numpy(source), torch.from_numpy(target), with_scale=self.with_scale)

    def match_frame(self, frame: Frame) -> PointMatches | None:
        """Recognise the place by SIFT features, and verify it by RANSAC and by depth. `frame` needs no pose."""
        features, points = _detect_features(frame)
        for keyframe_index in self._database.rank_keyframes(features)[:_CANDIDATE_COUNT]:
            keyframe_features, keyframe_points = self._keyframe_features[keyframe_index]
            source_indices, target_indices = features.match_features(keyframe_features)
            source = points[source_indices]
            target = keyframe_points[target_indices]
            if len(source) < _MIN_INLIER_COUNT:
                continue
            inliers = self._run_ransac(source, target)
            if inliers.sum() < _MIN_INLIER_COUNT:
                continue
            keyframe = self._map.keyframes[keyframe_index]
            keyframe_from_camera = self.fit_transform(source[inliers], target[inliers])
            surface, _ = unproject_depth(np.array(frame.depth, np.float32), tuple(frame.camera.intrinsics.tolist()))
            surface = keyframe_from_camera.transform_points(torch.from_numpy(surface[::64])).float().numpy()
            _, pixel_indices = keyframe.find_visible_pixels(surface, keyframe.world_from_camera)
            if (pixel_indices >= 0).mean() >= _MIN_OVERLAP:
                return PointMatches(source[inliers], transform_points(keyframe.world_from_camera, target[inliers]))
        return None

    def localise_frame(
        self, frame: Frame, predicted_pose: Float64[np.ndarray, "4 4"]
    ) -> Float64[np.ndarray, "4 4"] | None:
        """Refine a predicted `map_from_camera` by KLT and ICP against the nearest keyframes; None if that fails."""
        indices = self._is_whole.nonzero()[0]
        distances = compute_view_distances(self._map.world_from_cameras[indices], predicted_pose, DEFAULT_DEPTH)
        nearest = [
            int(indices[each]) for each in distances.argsort()[:_HOST_COUNT] if distances[each] < _MAX_HOST_DISTANCE_M
        ]
        if not nearest:
            return None
        predicted_from_map = invert_pose(predicted_pose)
        hosts = [self._get_host(index, frame.camera) for index in nearest]
        result = localise_frame(FramePyramid.from_frame(frame), hosts, predicted_from_map)
        is_accepted = result.is_acceptable(predicted_from_map) and result.pose_std < _MAX_POSE_STD
        return invert_pose(result.camera_from_world) if is_accepted else None

    def _get_host(self, keyframe_index: int, camera: Camera) -> SlamKeyframe:
        """Return a keyframe for tracking, resampled into the new recording's `camera`."""
        host = self._hosts.pop(keyframe_index, None)
        if host is None:
            keyframe = self._map.keyframes[keyframe_index]
            frame = keyframe.to_frame()
            assert frame.depth is not None
            new_from_old = (camera.compute_matrix() @ frame.camera.compute_matrix().inverse())[:2].double().numpy()
            size = (camera.width, camera.height)
            image = cv2.warpAffine(frame.image, new_from_old, size, borderMode=cv2.BORDER_REPLICATE)
            depth = cv2.warpAffine(frame.depth, new_from_old, size, flags=cv2.INTER_NEAREST)
            frame = dataclasses.replace(frame, image=image, depth=depth, camera=camera)
            camera_from_map = invert_pose(keyframe.world_from_camera)
            host = SlamKeyframe.from_frame(frame, FramePyramid.from_frame(frame), camera_from_map, DEFAULT_DEPTH, 0)
        self._hosts[keyframe_index] = host
        if len(self._hosts) > _MAX_CACHED_HOST_COUNT:
            del self._hosts[next(iter(self._hosts))]
        return host

    def compare_depth(self, frame: Frame) -> DepthAgreement:
        """Compare the depth of `frame` with the map's, taking its pose to be in the map's world frame."""
        view = MapKeyframe.from_frame(frame, _COMPARISON_PIXEL_COUNT, _COMPARISON_MAX_DEPTH_M, with_image=False)
        points = view.sample_points()
        neighbours = find_neighbour_keyframes(self._map, view, float(points[:, 2].mean())) if len(points) else []
        if not neighbours:
            return DepthAgreement(0.0, 0.0, 0.0)
        flags = classify_points(points, view.world_from_camera, neighbours)
        agreeing_points = points[flags & (OBSERVED | NEAR_SURFACE) > 0]
        reverse_flags = classify_points(neighbours[0].sample_points(), neighbours[0].world_from_camera, [view])
        conflicting_fraction = sum(
            float((each & (OBSERVED | NEAR_SURFACE | SEEN_THROUGH) == SEEN_THROUGH).sum()) / max(len(each), 1)
            for each in (flags, reverse_flags)
        )
        variance = np.linalg.eigvalsh(np.cov(agreeing_points.T))[0] if len(agreeing_points) > 3 else 0.0
        return DepthAgreement(len(agreeing_points) / len(points), conflicting_fraction, float(max(variance, 0)) ** 0.5)

    @cached_property
    def _keyframe_features(self) -> list[tuple[SiftFeatures, np.ndarray]]:
        return [_detect_features(keyframe.to_frame()) for keyframe in self._map.keyframes]

    @cached_property
    def _database(self) -> KeyframeDatabase[int]:
        database = KeyframeDatabase[int]()
        for keyframe_index, (features, _) in enumerate(self._keyframe_features):
            database.add_keyframe(keyframe_index, features)
        return database

    def _run_ransac(self, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Return the largest inlier mask over minimal samples of three matches. `target` is in a camera frame."""
        best_inliers = np.zeros(len(source), bool)
        for sample in np.random.default_rng(0).integers(len(source), size=(_RANSAC_ITERATIONS, 3)):
            target_from_source = self.fit_transform(source[sample], target[sample])
            predicted = target_from_source.transform_points(torch.from_numpy(source)).numpy()
            inliers = np.linalg.norm(predicted - target, axis=1) < _RELATIVE_INLIER_DISTANCE * target[:, 2]
            best_inliers = max(best_inliers, inliers, key=np.count_nonzero)
        return best_inliers


def _detect_features(frame: Frame) -> tuple[SiftFeatures, Float64[np.ndarray, "n 3"]]:
    """Return the features that have depth, and their points in the camera frame."""
    assert frame.depth is not None
    pyramid = FramePyramid.from_frame(dataclasses.replace(frame, depth=None))
    features = SiftFeatures.detect(pyramid)
    rays = pyramid.unproject_pixels(features.pixels)
    intrinsics = frame.camera.intrinsics.numpy()
    pixels = np.rint(rays * intrinsics[:2] + intrinsics[2:]).clip(0, np.subtract(frame.depth.shape[::-1], 1))
    columns, rows = pixels.astype(int).T
    depth = frame.depth[rows, columns]
    has_depth = depth > 0
    points = np.column_stack([rays, np.ones(len(rays))]) * depth[:, None]
    return SiftFeatures(features.pixels[has_depth], features.descriptors[has_depth]), points[has_depth]
