"""A last attempt to join the RGB-D submaps that no loop closure has merged, by views with little overlap.

Such links are too weak for online loop closure. Here the strongest are taken first, and each merge must leave the free
space of all keyframes of both submaps intact.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import islice, pairwise

import numpy as np

from scene4d.freeocc.slam.feature_registration import FeaturePoints, PointMatches
from scene4d.freeocc.slam.icp import count_icp_samples
from scene4d.freeocc.slam.keyframe_graph import KeyframeGraph
from scene4d.freeocc.slam.keyframes import SlamKeyframe
from scene4d.freeocc.slam.localisation import localise_frame
from scene4d.freeocc.slam.motion_priors import MotionEdge, MotionPrior
from scene4d.freeocc.slam.place_recognition import SiftFeatures
from scene4d.geometry.se3 import invert_pose

# These bound the time, whatever the number of keyframes.
_MAX_PAIR_COUNT = 800
_MAX_CANDIDATE_COUNT = 48  # per keyframe
_DENSE_ROUND_COUNT = 4
_MAX_DENSE_PAIR_COUNT = 120  # per round
_MAX_DENSE_KEYFRAME_COUNT = 64
_MAX_CHECKED_KEYFRAME_COUNT = 64  # per submap, in the test of free space

# A link needs either many feature inliers, or a few and patch matches.
_MIN_FEATURE_COUNT = 12
_MIN_SUPPORTED_FEATURE_COUNT = 6
_MIN_PATCH_COUNT = 18
_MIN_PATCH_RATIO = 0.28
_MAX_CONFLICT_RATIO = 0.05  # of a link's two keyframes
_MAX_SUBMAP_CONFLICT_RATIO = 0.3  # of the samples that conflict or agree; generous, because the submaps have drifted
_LINK_INFORMATION = np.repeat([0.02, 0.01], 3) ** -2  # metres and radians

_Pair = tuple[SlamKeyframe, SlamKeyframe]


@dataclass
class _Link:
    source: SlamKeyframe
    target: SlamKeyframe
    target_from_source: np.ndarray
    score: float


def merge_remaining_submaps(graph: KeyframeGraph) -> list[MotionEdge]:
    """Merge submaps in place. Return the links, which bundle adjustment needs because they may have no matches."""

    @cache
    def get_points(keyframe: SlamKeyframe) -> FeaturePoints:
        return FeaturePoints.from_features(graph.keyframe_features[keyframe].features, keyframe.pyramid)

    @cache
    def get_dense_points(keyframe: SlamKeyframe) -> FeaturePoints:
        return FeaturePoints.from_features(SiftFeatures.detect_densely(keyframe.pyramid), keyframe.pyramid)

    edges = _apply_links(graph, _select_pairs(graph)[:_MAX_PAIR_COUNT], get_points)
    tested_pairs: set[frozenset[SlamKeyframe]] = set()
    dense_keyframes: set[SlamKeyframe] = set()
    for _ in range(_DENSE_ROUND_COUNT):  # each merge removes pairs, which leaves more of the next round to the others
        pairs: list[_Pair] = []
        for pair in _select_pairs(graph):
            is_affordable = len(dense_keyframes.union(pair)) <= _MAX_DENSE_KEYFRAME_COUNT
            if is_affordable and len(pairs) < _MAX_DENSE_PAIR_COUNT and frozenset(pair) not in tested_pairs:
                pairs.append(pair)
                tested_pairs.add(frozenset(pair))
                dense_keyframes.update(pair)
        edges += _apply_links(graph, pairs, get_dense_points)
    return edges


def _select_pairs(graph: KeyframeGraph) -> list[_Pair]:
    """Return keyframes of different submaps: those that are consecutive in time, then those that look most alike."""
    keyframes = [keyframe for keyframe in graph.keyframes if keyframe.pyramid.surfel_map]
    sizes = Counter(keyframe.submap_id for keyframe in keyframes)
    if len(sizes) < 2:
        return []
    largest_id = sizes.most_common(1)[0][0]
    keyframes.sort(key=lambda keyframe: keyframe.pyramid.index)
    ranked_pairs = [(-1, pair) for pair in pairwise(keyframes) if pair[0].submap_id != pair[1].submap_id]
    for query in (keyframe for keyframe in keyframes if keyframe.submap_id != largest_id):
        others = (
            other
            for other in graph.rank_keyframes(query)
            if other.submap_id != query.submap_id and other.pyramid.surfel_map
        )
        ranked_pairs += [(rank, (other, query)) for rank, other in enumerate(islice(others, _MAX_CANDIDATE_COUNT))]
    ranked_pairs.sort(key=lambda item: item[0])
    unique_pairs = {frozenset(pair): pair for _, pair in ranked_pairs}
    return list(unique_pairs.values())


def _apply_links(
    graph: KeyframeGraph, pairs: list[_Pair], get_points: Callable[[SlamKeyframe], FeaturePoints]
) -> list[MotionEdge]:
    links = (_find_link(source, target, get_points) for source, target in pairs)
    edges = []
    for link in sorted(filter(None, links), key=lambda link: -link.score):
        target_from_world = link.target_from_source @ link.source.camera_from_world
        if link.source.submap_id == link.target.submap_id:
            is_valid = graph.loop_closure and graph.is_within_drift_bound(link.target, link.source, target_from_world)
        else:
            is_valid = _preserves_free_space(graph, link)
        if is_valid:
            graph.close_loop(link.target, link.source, target_from_world)
            edges.append(MotionEdge(link.source, link.target, MotionPrior(link.target_from_source, _LINK_INFORMATION)))
    return edges


def _find_link(
    source: SlamKeyframe, target: SlamKeyframe, get_points: Callable[[SlamKeyframe], FeaturePoints]
) -> _Link | None:
    matches = PointMatches.from_points(get_points(source), get_points(target))
    pose = matches.estimate_pose()
    feature_count = 0 if pose is None else int(matches.find_inliers(pose).sum())
    if pose is None or feature_count < _MIN_SUPPORTED_FEATURE_COUNT:
        return None
    result = localise_frame(target.pyramid, [source], pose @ source.camera_from_world, use_all_points=True)
    refined_pose = result.camera_from_world @ invert_pose(source.camera_from_world)
    has_patches = result.inlier_count >= _MIN_PATCH_COUNT and result.inlier_ratio >= _MIN_PATCH_RATIO
    # Without patches, ICP can slide along the surfaces.
    if has_patches and 2 * matches.find_inliers(refined_pose).sum() >= feature_count:
        link = _Link(source, target, refined_pose, feature_count + result.inlier_count)
    elif feature_count >= _MIN_FEATURE_COUNT:
        link = _Link(source, target, pose, feature_count)
    else:
        return None
    projected_count, _, conflict_count = _count_samples(source, target, link.target_from_source)
    return link if conflict_count <= _MAX_CONFLICT_RATIO * projected_count else None


def _preserves_free_space(graph: KeyframeGraph, link: _Link) -> bool:
    """Return whether few surfaces of either submap lie in the other's free space after a merge by `link`."""
    target_world_from_source_world = (
        invert_pose(link.target.camera_from_world) @ link.target_from_source @ link.source.camera_from_world
    )
    sources, targets = (
        sorted(graph.get_submap(end.submap_id), key=lambda each: each.compute_view_distance(end.camera_from_world))
        for end in (link.source, link.target)
    )
    counts = np.zeros(3)
    for source in sources[:_MAX_CHECKED_KEYFRAME_COUNT]:
        target_world_from_source = target_world_from_source_world @ invert_pose(source.camera_from_world)
        for target in targets[:_MAX_CHECKED_KEYFRAME_COUNT]:
            counts += _count_samples(source, target, target.camera_from_world @ target_world_from_source)
    _, overlap_count, conflict_count = counts
    return bool(conflict_count <= _MAX_SUBMAP_CONFLICT_RATIO * (conflict_count + overlap_count))


def _count_samples(source: SlamKeyframe, target: SlamKeyframe, target_from_source: np.ndarray) -> np.ndarray:
    """Return the counts of `count_icp_samples`, summed over both directions."""
    source_map = source.pyramid.surfel_map
    target_map = target.pyramid.surfel_map
    forward_counts = count_icp_samples(source_map, target_map, target_from_source)
    return forward_counts + count_icp_samples(target_map, source_map, invert_pose(target_from_source))
