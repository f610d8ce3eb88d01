"""Applies a SLAM back end's updates to a map, in order and on one thread."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import compress

import numpy as np
import torch
from jaxtyping import Float64

from scene4d.freeocc.mapping.bounding_boxes import Box, compute_aabb
from scene4d.freeocc.mapping.clearing import clear_vacated_space
from scene4d.freeocc.mapping.gaussian_optimiser import AnchoredUpdate
from scene4d.freeocc.mapping.keyframe_culling import MIN_KEYFRAME_COUNT, cull_keyframes
from scene4d.freeocc.mapping.keyframe_selection import MapKeyframeSelector
from scene4d.freeocc.mapping.keyframes import MapKeyframe
from scene4d.freeocc.mapping.moving_objects import has_motion_just_ended, remove_moving_objects
from scene4d.freeocc.mapping.observations import Observation
from scene4d.freeocc.mapping.outlier_removal import remove_outliers
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.semantics.interface import Semantics
from scene4d.freeocc.slam.interface import SlamUpdate
from scene4d.geometry.se3 import invert_pose
from scene4d.io.indoor import Frame
from scene4d.utils.errors import UserError
from scene4d.utils.threads import map_in_threads

_MIN_VIEW_QUALITY = 0.3  # of the best weight that a view could give, what a Gaussian needs for that view to add nothing
_TIMESTAMP_ERROR_S = 0.03  # between depth and its pose: an unsynchronised 30 Hz sensor with a rolling shutter
# Keyframes are culled whenever their number has grown by this factor and this interval, which keeps the cost linear.
_CULLING_GROWTH = 1.5
_CULLING_INTERVAL = 400
_RECENT_KEYFRAME_COUNT = 32  # are not culled while mapping, because moving objects are tracked through them

IndexedPose = tuple[int, Float64[np.ndarray, "4 4"]]  # a frame index and a pose


@dataclass
class SessionState:
    """How the keyframes of the current recording relate to the frames that the SLAM back end has published."""

    first_keyframe: int = 0  # the keyframes before this index come from a saved map, and never move
    first_path_point: int = 0  # likewise, in the map's `camera_path`
    culled_length: int = 0  # the number of this session's keyframes after they were last culled
    latest_slam_keyframe: IndexedPose | None = None  # with its current `world_from_camera`
    # For each keyframe that the back end did not publish as one, by frame index: the SLAM keyframe that it moves
    # with, and `slam_keyframe_from_camera`.
    attachments: dict[int, IndexedPose] = field(default_factory=dict)


class MapBuilder:
    """For each frame: clear what it sees through, insert what is new, optimise the Gaussians, and segment."""

    def __init__(
        self,
        scene_map: SceneMap,
        semantics: Semantics | None,
        optimiser: AnchoredUpdate,
        novelty: float,
        device: torch.device,
        validate_extent: Callable[[Box], object],
    ) -> None:
        """`validate_extent` raises `UserError` if a map with that world-frame box would be too large."""
        self.scene_map = scene_map
        self.session = SessionState(len(scene_map.keyframes), len(scene_map.camera_path))
        self._semantics = semantics
        self._optimiser = optimiser
        self._selector = MapKeyframeSelector(novelty)
        self._device = device
        self._validate_extent = validate_extent
        self._previous_pose: tuple[float, np.ndarray] | None = None  # the time and rotation of the previous frame

    def apply_update(self, update: SlamUpdate, observations: Iterable[Observation]) -> None:
        """Apply the restart and the pose corrections of `update`, and then its frames as `observations`, in order."""
        scene_map = self.scene_map
        if update.restart:
            scene_map.camera_path = scene_map.camera_path[: self.session.first_path_point]
            self._remove_keyframes(np.arange(len(scene_map.keyframes)) >= self.session.first_keyframe)
            self.session = SessionState(self.session.first_keyframe, self.session.first_path_point)
        if update.moved:
            self._move_keyframes(update.moved)
        for observation in observations:
            keyframe = observation.keyframe
            if observation.is_slam_keyframe:
                keyframe.world_from_camera = update.moved.get(keyframe.index, keyframe.world_from_camera)
                self.session.latest_slam_keyframe = (keyframe.index, keyframe.world_from_camera)
            self._integrate_observation(observation)
            position = keyframe.world_from_camera[:3, 3]
            scene_map.camera_path = scene_map.camera_path.append_position(position, scene_map.world_from_cameras)

    def finish(self, segment_remaining: bool) -> None:
        """Merge after pose corrections and remove outliers. Segment unlabelled keyframes if requested, and cull."""
        remove_moving_objects(self.scene_map, self.session.first_keyframe)
        self.scene_map.merge_and_refill()
        remove_outliers(self.scene_map)
        if segment_remaining and self._semantics and self._semantics.novelty > 0:
            self._segment_unlabelled_keyframes(self._semantics.novelty / 2)
        if len(self.scene_map.keyframes) - self.session.first_keyframe >= MIN_KEYFRAME_COUNT:
            self._cull_keyframes(len(self.scene_map.keyframes))

    def _cull_keyframes(self, stop: int) -> None:
        self._remove_keyframes(cull_keyframes(self.scene_map, self.session.first_keyframe, stop))
        self.session.culled_length = len(self.scene_map.keyframes) - self.session.first_keyframe

    def _move_keyframes(self, moved: Mapping[int, np.ndarray]) -> None:
        """`moved` holds the corrected `world_from_camera` of SLAM keyframes, by frame index."""
        session = self.session
        if session.latest_slam_keyframe and (frame_index := session.latest_slam_keyframe[0]) in moved:
            session.latest_slam_keyframe = (frame_index, moved[frame_index])
        world_from_cameras = {}
        for index in range(session.first_keyframe, len(self.scene_map.keyframes)):
            frame_index = self.scene_map.keyframes[index].index
            if frame_index in moved:
                world_from_cameras[index] = moved[frame_index]
            elif (attachment := session.attachments.get(frame_index)) and attachment[0] in moved:
                world_from_cameras[index] = moved[attachment[0]] @ attachment[1]
        self.scene_map.move_keyframes(world_from_cameras)

    def _integrate_observation(self, observation: Observation) -> None:
        scene_map = self.scene_map
        session_length = len(scene_map.keyframes) - self.session.first_keyframe
        if session_length >= _CULLING_GROWTH * self.session.culled_length + _CULLING_INTERVAL:
            remove_outliers(scene_map)  # they would accumulate too
            self._cull_keyframes(len(scene_map.keyframes) - _RECENT_KEYFRAME_COUNT)
        scene_map.merge_duplicates()
        observation.keyframe.rotation_error = self._estimate_rotation_error(observation.frame)
        self._remove_keyframes(clear_vacated_space(scene_map, observation))
        if has_motion_just_ended(scene_map):
            remove_moving_objects(scene_map, self.session.first_keyframe)
        observation.keyframe.observation_time = scene_map.observation_count
        selection = self._selector.select_keyframe(scene_map, observation)
        if selection is None:
            return
        keyframe = selection.keyframe
        self._validate_keyframe(keyframe, observation.sample_points)
        if not observation.is_slam_keyframe and self.session.latest_slam_keyframe:
            frame_index, world_from_slam_keyframe = self.session.latest_slam_keyframe
            slam_keyframe_from_camera = invert_pose(np.array(world_from_slam_keyframe)) @ keyframe.world_from_camera
            self.session.attachments[keyframe.index] = (frame_index, slam_keyframe_from_camera)
        gaussian_indices = scene_map.add_keyframe(keyframe, observation.frame.image, selection.hit_count)
        if not keyframe.is_partial:
            self._optimiser.optimise_gaussians(scene_map, gaussian_indices, self._device)
        if self._semantics:
            keyframe_index = len(scene_map.keyframes) - 1
            points = keyframe.sample_points() if keyframe.is_partial else observation.sample_points
            unlabelled_count = scene_map.count_unlabelled_points(keyframe_index, points, _MIN_VIEW_QUALITY)
            if unlabelled_count / len(observation.sample_points) >= self._semantics.novelty:
                self._segment_keyframe(keyframe_index, observation.frame)

    def _estimate_rotation_error(self, frame: Frame) -> float:
        """Return the angle in radians that the camera turns within `_TIMESTAMP_ERROR_S` of this frame."""
        previous = self._previous_pose
        rotation = np.asarray(frame.world_from_camera)[:3, :3]
        self._previous_pose = (frame.time, rotation)
        if previous is None or not frame.time > previous[0]:
            return 0.0
        angle = np.arccos(np.clip(((rotation * previous[1]).sum() - 1) / 2, -1, 1))
        return float(angle * min(_TIMESTAMP_ERROR_S / (frame.time - previous[0]), 1))

    def _remove_keyframes(self, remove_mask: np.ndarray) -> None:
        if not remove_mask.any():
            return
        first_keyframe = self.session.first_keyframe
        for keyframe in compress(self.scene_map.keyframes[first_keyframe:], remove_mask[first_keyframe:]):
            self.session.attachments.pop(keyframe.index, None)
        self.session.first_keyframe -= int(remove_mask[:first_keyframe].sum())
        self.scene_map.remove_keyframes(remove_mask)

    def _validate_keyframe(self, keyframe: MapKeyframe, sample_points: np.ndarray) -> None:
        """Refuse a keyframe that would make the occupancy grid too large, as an outlier pose does."""
        surface_box = compute_aabb(sample_points[::16], keyframe.world_from_camera)
        camera_positions = [keyframe.world_from_camera[None, :3, 3], self.scene_map.world_from_cameras[:, :3, 3]]
        try:
            self._validate_extent(compute_aabb(np.concatenate([surface_box, *camera_positions]), np.eye(4)))
        except UserError as error:
            raise UserError(f"At frame {keyframe.index}: {error}") from None

    def _segment_keyframe(self, keyframe_index: int, frame: Frame) -> None:
        if self._semantics and (segments := self._semantics.segment(frame)):
            self.scene_map.add_segments(keyframe_index, segments)

    def _segment_unlabelled_keyframes(self, min_fraction: float) -> None:
        """Segment this recording's keyframes in which over `min_fraction` of the surface has no embedding."""
        scene_map = self.scene_map

        def needs_segments(keyframe_index: int) -> bool:
            points = scene_map.keyframes[keyframe_index].sample_points()
            return scene_map.count_unlabelled_points(keyframe_index, points, 0) > len(points) * min_fraction

        scene_map.merge_duplicates()
        session_indices = range(self.session.first_keyframe, len(scene_map.keyframes))
        candidates = [index for index in session_indices if scene_map.keyframes[index].segments is None]
        for index in compress(candidates, list(map_in_threads(needs_segments, candidates))):
            if needs_segments(index):  # tested again, since the keyframes before it may have covered its surface
                self._segment_keyframe(index, scene_map.keyframes[index].to_frame())
