"""The graph of all keyframes: local bundle adjustment, relocalisation, loop closure and submap merging."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor

import numpy as np

from scene4d.freeocc.slam.bundle_adjustment import run_bundle_adjustment
from scene4d.freeocc.slam.frame_pyramid import FramePyramid
from scene4d.freeocc.slam.interface import SlamState
from scene4d.freeocc.slam.keyframes import SlamKeyframe
from scene4d.freeocc.slam.localisation import TrackingResult, localise_frame
from scene4d.freeocc.slam.motion_priors import MotionSensors
from scene4d.freeocc.slam.place_recognition import KeyframeDatabase, KeyframeFeatures, SiftFeatures
from scene4d.freeocc.slam.pose_graph import optimise_pose_graph
from scene4d.freeocc.slam.state import pack_indices, pack_keyframes, unpack_keyframes
from scene4d.geometry.se3 import compute_pose_distance, invert_pose, scale_translation
from scene4d.io.indoor import Frame
from scene4d.utils.threads import HAS_SPARE_CORES

# Keyframes by which loop detection lags. Meanwhile another thread detects their features, and their depths converge.
_LOOP_DETECTION_LAG = 2
_LOOP_CANDIDATE_COUNT = 2
_RELOCALISATION_CANDIDATE_COUNT = 4
_MIN_SCALE_POINT_COUNT = 10
# View distances: parallax plus rotation, in radians.
_MAX_PROXIMITY_CANDIDATE_DISTANCE = 0.7
_MAX_DRIFT_PER_EDGE = 0.04
_MIN_POSE_GRAPH_ERROR = 0.005  # a loop with a smaller error only adds covisibility edges


class KeyframeGraph:
    """Holds the keyframes of all submaps.

    Args:
        executor: Runs feature detection and, if cores are spare, matching and linearisation.
        is_metric: Whether sensor depth fixes the scale.
        window_size: Keyframes in the local bundle adjustment.
        loop_closure: Whether to close loops within a submap. Submaps are merged in either case.
    """

    def __init__(self, executor: Executor, is_metric: bool, window_size: int, loop_closure: bool) -> None:
        self.is_metric = is_metric
        self.window_size = window_size
        self.loop_closure = loop_closure
        self.keyframes: list[SlamKeyframe] = []
        self.keyframe_features: dict[SlamKeyframe, KeyframeFeatures] = {}
        self.motion_sensors = MotionSensors(is_metric)
        self.loop_count = 0
        self.correction_count = 0  # loops that moved keyframes
        self.parallel_map: Callable = executor.map if HAS_SPARE_CORES else map
        self._executor = executor
        self._database = KeyframeDatabase[SlamKeyframe]()
        self._unindexed_keyframes: deque[SlamKeyframe] = deque()

    def get_submap(self, submap_id: int) -> list[SlamKeyframe]:
        return [keyframe for keyframe in self.keyframes if keyframe.submap_id == submap_id]

    def insert_keyframe(self, keyframe: SlamKeyframe, frame: Frame, reference: SlamKeyframe | None) -> None:
        """Add a keyframe that was tracked against `reference`, which is None for the first of a submap."""
        self.keyframes.append(keyframe)
        self._unindexed_keyframes.append(keyframe)
        self.keyframe_features[keyframe] = KeyframeFeatures(keyframe.pyramid, frame, self._executor)
        if reference is not None:
            keyframe.connect_to_neighbourhood(reference, self.parallel_map)
            if not keyframe.covisibility_edges:  # odometry gave its pose; the pose graph must still reach it
                keyframe.connect_without_matches(reference)
            self._run_local_bundle_adjustment(keyframe.submap_id)
        self.detect_loops(_LOOP_DETECTION_LAG)

    def detect_loops(self, lag: int = 0) -> None:
        """Run loop detection for all but the last `lag` keyframes, and add them to the database."""
        while len(self._unindexed_keyframes) > lag:
            keyframe = self._unindexed_keyframes.popleft()
            features = self.keyframe_features[keyframe].features
            self._detect_loop(keyframe, features)
            self._database.add_keyframe(keyframe, features)

    def relocalise(self, pyramid: FramePyramid, features: SiftFeatures) -> TrackingResult | None:
        """Localise a frame among all keyframes, without a pose prior."""
        candidates = self._database.rank_keyframes(features)[:_RELOCALISATION_CANDIDATE_COUNT]
        return next(self._verify_candidates(pyramid, features, candidates), None)

    def rank_keyframes(self, keyframe: SlamKeyframe) -> list[SlamKeyframe]:
        """Return the keyframes that have passed loop detection, most similar to `keyframe` first."""
        return self._database.rank_keyframes(self.keyframe_features[keyframe].features)

    def is_within_drift_bound(self, keyframe: SlamKeyframe, match: SlamKeyframe, camera_from_world: np.ndarray) -> bool:
        """Reject perceptual aliasing, such as two copies of a poster: a correction larger than any possible drift."""
        edge_count = _compute_graph_distance(keyframe, match)
        if edge_count is None:
            return True
        baseline, angle = compute_pose_distance(camera_from_world, keyframe.camera_from_world)
        max_drift = _MAX_DRIFT_PER_EDGE * (edge_count + 2) * (1 if self.is_metric else 3)
        return bool(baseline / match.median_depth + angle < max_drift)

    def close_loop(
        self, keyframe: SlamKeyframe, match: SlamKeyframe, camera_from_world: np.ndarray, scale: float | None = None
    ) -> None:
        """Move `keyframe` to `camera_from_world`, its pose in the world of `match`, and connect the two.

        `scale` is the factor by which the depths of a monocular `keyframe` must grow.
        """
        depth_scale = scale or 1.0
        baseline, angle = compute_pose_distance(camera_from_world, keyframe.camera_from_world)
        if match.submap_id != keyframe.submap_id:
            query_world_from_camera = invert_pose(scale_translation(keyframe.camera_from_world, depth_scale))
            query_world_from_match_world = query_world_from_camera @ camera_from_world
            if match.submap_id < keyframe.submap_id:  # the older submap keeps its world frame
                self._merge_submap(keyframe.submap_id, match.submap_id, query_world_from_match_world, depth_scale)
            else:
                inverse_transform = scale_translation(invert_pose(query_world_from_match_world), 1 / depth_scale)
                self._merge_submap(match.submap_id, keyframe.submap_id, inverse_transform, 1 / depth_scale)
        elif baseline / match.median_depth + angle + abs(np.log(depth_scale)) / 4 > _MIN_POSE_GRAPH_ERROR:
            optimise_pose_graph(self.get_submap(match.submap_id), keyframe, match, camera_from_world, scale)
            self.correction_count += 1
        self.loop_count += 1
        keyframe.connect_to_neighbourhood(match, self.parallel_map)
        if match not in keyframe.covisibility_edges:
            keyframe.connect_without_matches(match)

    def get_state(self) -> dict[str, np.ndarray]:
        counts = [self.loop_count, self.correction_count, len(self._unindexed_keyframes)]
        return pack_keyframes(self.keyframes) | self.motion_sensors.get_state() | {"graph/counts": pack_indices(counts)}

    def set_state(
        self, state: SlamState, pyramids: dict[int, FramePyramid], features: dict[int, KeyframeFeatures]
    ) -> None:
        """`pyramids` and `features` hold those of each keyframe, by frame index."""
        self.loop_count, self.correction_count, unindexed_count = state["graph/counts"].tolist()
        self.motion_sensors.set_state(state)
        self.keyframes = unpack_keyframes(state, pyramids)
        self.keyframe_features = {keyframe: features[keyframe.pyramid.index] for keyframe in self.keyframes}
        indexed_count = len(self.keyframes) - unindexed_count
        for keyframe in self.keyframes[:indexed_count]:
            self._database.add_keyframe(keyframe, self.keyframe_features[keyframe].features)
        self._unindexed_keyframes = deque(self.keyframes[indexed_count:])

    def _run_local_bundle_adjustment(self, submap_id: int) -> None:
        window = [keyframe for keyframe in self.keyframes[-self.window_size :] if keyframe.submap_id == submap_id]
        has_fixed_neighbour = any(
            neighbour not in window for keyframe in window for neighbour in keyframe.covisibility_edges
        )
        submap_origin = next(keyframe for keyframe in self.keyframes if keyframe.submap_id == submap_id)
        fixed_keyframe = submap_origin if has_fixed_neighbour else window[0]
        recent = [keyframe for keyframe in self.keyframes[-self.window_size - 1 :] if keyframe.submap_id == submap_id]
        motion_edges = self.motion_sensors.create_edges(recent)
        iteration_count = 1 if self.is_metric else 2
        run_bundle_adjustment(window, iteration_count, fixed_keyframe, self.parallel_map, motion_edges=motion_edges)

    def _verify_candidates(
        self, pyramid: FramePyramid, features: SiftFeatures, candidates: list[SlamKeyframe]
    ) -> Iterator[TrackingResult]:
        """Yield the results of the candidates that pass geometric verification, in order."""

        def verify_candidate(candidate: SlamKeyframe) -> TrackingResult | None:
            initial_pose = self.keyframe_features[candidate].estimate_pose(candidate, features)
            if initial_pose is None:
                return None
            hosts = [
                host
                for host in candidate.find_covisible_keyframes(initial_pose)
                if host is candidate or host in candidate.covisibility_edges
            ]
            result = localise_frame(pyramid, hosts or [candidate], initial_pose, use_all_points=True)
            has_inliers = result.inlier_count >= 80 and result.inlier_ratio >= 0.25
            return result if has_inliers and result.conflict_ratio < 0.1 and result.pose_std < 0.01 else None

        if HAS_SPARE_CORES:  # wait for all: the caller modifies the keyframes that they read
            return filter(None, list(self._executor.map(verify_candidate, candidates)))
        return filter(None, map(verify_candidate, candidates))

    def _detect_loop(self, keyframe: SlamKeyframe, features: SiftFeatures) -> None:
        for result in self._verify_candidates(keyframe.pyramid, features, self._find_candidates(keyframe, features)):
            scale = None if self.is_metric else _estimate_loop_scale(keyframe, result)
            loop = (keyframe, result.reference_keyframe, result.camera_from_world)
            if (self.is_metric or scale is not None) and self.is_within_drift_bound(*loop):
                self.close_loop(*loop, scale)
                return

    def _find_candidates(self, keyframe: SlamKeyframe, features: SiftFeatures) -> list[SlamKeyframe]:
        """Return loop candidates more than two edges away: the most similar, then the nearest in the same submap."""
        neighbours = keyframe.covisibility_edges
        local_keyframes = {keyframe, *neighbours, *(other for each in neighbours for other in each.covisibility_edges)}
        ranked = [
            other
            for other in self._database.rank_keyframes(features)
            if other not in local_keyframes and (self.loop_closure or other.submap_id != keyframe.submap_id)
        ]
        candidates = ranked[:_LOOP_CANDIDATE_COUNT]
        same_submap = [other for other in ranked[_LOOP_CANDIDATE_COUNT:] if other.submap_id == keyframe.submap_id]
        if same_submap:
            nearest = min(same_submap, key=lambda other: other.compute_view_distance(keyframe.camera_from_world))
            if nearest.compute_view_distance(keyframe.camera_from_world) < _MAX_PROXIMITY_CANDIDATE_DISTANCE:
                candidates.append(nearest)
        return candidates

    def _merge_submap(self, source_id: int, target_id: int, source_from_target: np.ndarray, scale: float) -> None:
        self.correction_count += 1
        for keyframe in self.get_submap(source_id):
            keyframe.transform_world(source_from_target, scale)
            keyframe.submap_id = target_id


def _compute_graph_distance(start: SlamKeyframe, goal: SlamKeyframe) -> int | None:
    """Return the number of covisibility edges between two keyframes, by breadth-first search; None if unconnected."""
    visited = {start}
    frontier = {start}
    edge_count = 0
    while goal not in visited:
        frontier = {neighbour for keyframe in frontier for neighbour in keyframe.covisibility_edges} - visited
        if not frontier:
            return None
        visited |= frontier
        edge_count += 1
    return edge_count


def _estimate_loop_scale(query: SlamKeyframe, result: TrackingResult) -> float | None:
    """Return the median ratio of the matched keyframe's depths to those of `query`; None if it is inconsistent."""
    match = result.reference_keyframe
    query_from_match = result.camera_from_world @ invert_pose(match.camera_from_world)
    match_points = match.points.coordinates[match.points.is_converged] @ query_from_match.T
    match_points = match_points[match_points[:, 2] > 0.1]
    query_points = query.points.coordinates[query.points.is_converged]
    if min(len(match_points), len(query_points)) < _MIN_SCALE_POINT_COUNT:
        return None
    match_rays = match_points[:, None, :2] / match_points[:, None, 2:3]
    ray_distances = np.linalg.norm(match_rays - query_points[:, :2], axis=2)
    is_paired = ray_distances.min(1) < 0.025
    query_inverse_depths = query_points[ray_distances.argmin(1)[is_paired], 3]
    ratios = query_inverse_depths * match_points[is_paired, 2] / match_points[is_paired, 3]
    if len(ratios) < _MIN_SCALE_POINT_COUNT:
        return None
    scale = float(np.median(ratios))
    return scale if np.median(np.abs(ratios / scale - 1)) < 0.1 else None
