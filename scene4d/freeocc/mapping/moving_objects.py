"""Removal of every position of a moving object, including those that no frame sees through.

An object is a foreground segment of a keyframe's depth. One that later frames see through seeds a track, which is
extended through the adjacent segments of the neighbouring keyframes for as long as those show motion too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float32, Float64

from scene4d.freeocc.mapping.clearing import find_adjacent_points, remove_gaussians_with_depth
from scene4d.freeocc.mapping.depth_maps import unproject_depth
from scene4d.freeocc.mapping.foreground import SampledView, segment_foreground
from scene4d.freeocc.mapping.gaussian_buffer import CONSECUTIVE_MISS_COUNT, LAST_HIT_TIME
from scene4d.freeocc.mapping.keyframes import SAMPLE_STRIDE, MapKeyframe
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.geometry.se3 import transform_points

_MIN_SEED_AREA_M2 = 0.02  # that later frames see through,
_MIN_SEED_FRACTION = 0.15  # and its fraction of the segment
_MIN_MOTION_FRACTION = 0.1  # of a segment that extends a track
_WITNESS_OFFSETS = (1, 2, 4, 8)  # keyframes before and after a segment's that it is compared with
_MAX_WITNESS_DELAY = 30  # frames
_LINK_OFFSETS = (-2, -1, 1, 2)  # keyframes in which a track may continue
_LINK_VOXEL_SIZE_M = 0.2
_MIN_STANDING_FRAME_COUNT = 4  # a surface that is hit this long after its track's last motion has stopped there
_QUIET_FRAME_COUNT = 10


@dataclass(eq=False)
class _Segment:
    """A foreground object in one keyframe."""

    keyframe_index: int
    mask: Bool[np.ndarray, "rows columns"]  # of the keyframe's samples
    world_points: Float64[np.ndarray, "n 3"]
    is_seed: bool  # later frames see through it
    has_motion: bool  # earlier or later keyframes lack a part of it
    motion_time: int  # the latest `observation_time` at or after which it is known to have moved; else 0


class _SegmentFinder:
    """Segments the keyframes of one session on demand."""

    def __init__(self, keyframes: Sequence[MapKeyframe], first_keyframe: int) -> None:
        self._views = {index: SampledView(keyframes[index]) for index in range(first_keyframe, len(keyframes))}
        self._segments: dict[int, list[_Segment]] = {}

    def get_segments(self, keyframe_index: int) -> list[_Segment]:
        """Return the segments of a keyframe; none if it is not of this session."""
        if keyframe_index in self._views and keyframe_index not in self._segments:
            view = self._views[keyframe_index]
            self._segments[keyframe_index] = [
                self._describe_segment(keyframe_index, mask) for mask in segment_foreground(view)
            ]
        return self._segments.get(keyframe_index, [])

    def find_absent_points(self, keyframe_index: int, points: Float32[np.ndarray, "n 3"]) -> Bool[np.ndarray, " n"]:
        """Return the mask of a keyframe's camera-frame `points` that any keyframe shortly before or after it lacks."""
        is_absent = np.zeros(len(points), bool)
        for witness in self._iterate_witnesses(keyframe_index):
            is_absent |= witness.compare_points(points, self._views[keyframe_index].keyframe)[0]
        return is_absent

    def _iterate_witnesses(self, keyframe_index: int) -> Iterator[SampledView]:
        time = self._views[keyframe_index].keyframe.observation_time
        for offset in (sign * offset for offset in _WITNESS_OFFSETS for sign in (-1, 1)):
            witness = self._views.get(keyframe_index + offset)
            if witness is None or witness.keyframe.is_partial:
                continue
            if abs(witness.keyframe.observation_time - time) <= _MAX_WITNESS_DELAY:
                yield witness

    def _describe_segment(self, keyframe_index: int, mask: Bool[np.ndarray, "rows columns"]) -> _Segment:
        view = self._views[keyframe_index]
        keyframe = view.keyframe
        points, _ = unproject_depth(np.where(mask, view.depth, np.float32(0)), view.intrinsics)
        has_departed = np.zeros(len(points), bool)
        if keyframe.measured_depth is not None:
            has_departed = (keyframe.measured_depth > keyframe.depth_uint16)[::SAMPLE_STRIDE, ::SAMPLE_STRIDE][mask]
        has_moved = has_departed.copy()
        motion_time = keyframe.observation_time if has_departed.mean() >= _MIN_MOTION_FRACTION else 0
        for witness in self._iterate_witnesses(keyframe_index):
            is_absent, is_seen_through = witness.compare_points(points, keyframe)
            has_moved |= is_absent
            witness_time = witness.keyframe.observation_time
            if is_absent.mean() >= _MIN_MOTION_FRACTION:
                motion_time = max(motion_time, min(keyframe.observation_time, witness_time + 1))
            has_departed |= is_seen_through & (witness_time > keyframe.observation_time)
        departed_area = np.square(points[has_departed, 2] / view.intrinsics[0]).sum()
        return _Segment(
            keyframe_index,
            mask,
            transform_points(keyframe.world_from_camera, points),
            is_seed=departed_area >= _MIN_SEED_AREA_M2 and has_departed.mean() >= _MIN_SEED_FRACTION,
            has_motion=has_moved.mean() >= _MIN_MOTION_FRACTION,
            motion_time=motion_time,
        )


def has_motion_just_ended(scene_map: SceneMap) -> bool:
    """Return whether the latest departure of an object was exactly `_QUIET_FRAME_COUNT` frames ago."""
    time = scene_map.observation_count - _QUIET_FRAME_COUNT
    later_times = range(time + 1, scene_map.observation_count + 1)
    return time in scene_map.departure_times and scene_map.departure_times.isdisjoint(later_times)


def remove_moving_objects(scene_map: SceneMap, first_keyframe: int) -> None:
    """Remove the moving objects of the keyframes from `first_keyframe` on, except where they have come to rest."""
    keyframes = scene_map.keyframes
    columns = scene_map.buffer.columns
    missed_anchors = columns.keyframe_indices[columns.evidence[:, CONSECUTIVE_MISS_COUNT] > 0]
    missed_areas = np.bincount(missed_anchors, minlength=len(keyframes)) * scene_map.spacing**2
    finder = _SegmentFinder(keyframes, first_keyframe)
    seeds = [
        segment
        for index, keyframe in enumerate(keyframes)
        if keyframe.measured_depth is not None or missed_areas[index] >= _MIN_SEED_AREA_M2
        for segment in finder.get_segments(index)
        if segment.is_seed
    ]
    removed_indices = [np.zeros(0, np.int64)]
    for track in _link_tracks(seeds, finder):
        last_motion_time = max(segment.motion_time for segment in track)
        track_indices = {segment.keyframe_index + offset for segment in track for offset in (0, *_LINK_OFFSETS)}
        for index in track_indices.intersection(range(first_keyframe, len(keyframes))):
            indices = _find_track_gaussians(scene_map, index, track, finder)
            is_standing = columns.evidence[indices, LAST_HIT_TIME] >= last_motion_time + _MIN_STANDING_FRAME_COUNT
            removed_indices.append(indices[~is_standing])
    for keyframe in keyframes:
        keyframe.measured_depth = None
        keyframe.foreground_mask = None
    remove_gaussians_with_depth(scene_map, np.unique(np.concatenate(removed_indices)))


def _link_tracks(seeds: list[_Segment], finder: _SegmentFinder) -> Iterator[list[_Segment]]:
    """Yield the connected components of moving segments that contain a seed, by breadth-first search."""
    visited = set()
    for seed in seeds:
        if seed in visited:
            continue
        visited.add(seed)
        track = [seed]
        for segment in track:
            for offset in _LINK_OFFSETS:
                for other in finder.get_segments(segment.keyframe_index + offset):
                    if other in visited or not other.has_motion:
                        continue
                    if find_adjacent_points(other.world_points, segment.world_points, _LINK_VOXEL_SIZE_M).mean() > 0.5:
                        visited.add(other)
                        track.append(other)
        yield track


def _find_track_gaussians(
    scene_map: SceneMap, keyframe_index: int, track: list[_Segment], finder: _SegmentFinder
) -> np.ndarray:
    """Return the indices of a keyframe's Gaussians that lie on the track, or beside it and are absent from other views.

    The latter are fragments too small for a segment, such as a shoulder at the border of the image.
    """
    indices = scene_map.buffer.find_by_keyframe(keyframe_index)
    centres = scene_map.buffer.compute_centres(scene_map.world_from_cameras, indices)
    nearby_segments = [each for each in track if each.keyframe_index - keyframe_index in (0, *_LINK_OFFSETS)]
    nearby_points = np.concatenate([segment.world_points for segment in nearby_segments])
    is_member = find_adjacent_points(centres, nearby_points, _LINK_VOXEL_SIZE_M)
    is_member[is_member] = finder.find_absent_points(keyframe_index, scene_map.buffer.columns.means[indices[is_member]])
    for segment in nearby_segments:
        if segment.keyframe_index == keyframe_index:
            is_member |= find_adjacent_points(centres, segment.world_points, 3 * scene_map.spacing)
    return indices[is_member]
