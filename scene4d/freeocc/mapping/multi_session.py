"""Continuation of a saved map with another recording, whose poses may be in a world frame of their own."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from scene4d.freeocc.mapping.drift_correction import correct_drift
from scene4d.freeocc.mapping.relocalisation import PointMatches, Relocaliser
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.slam.interface import Slam, SlamUpdate, close_slam, flush_slam, track_frame
from scene4d.freeocc.slam.keyframes import DEFAULT_DEPTH
from scene4d.geometry.alignment import Similarity
from scene4d.geometry.se3 import compute_pose_distance, invert_pose, transform_points
from scene4d.io.indoor import Frame
from scene4d.utils.errors import UserError

logger = logging.getLogger(__name__)

_MIN_AGREEING_FRACTION = 0.3  # of a frame's depth, for a comparison with the saved map to be conclusive
_MAX_CONSISTENT_CONFLICT_RATIO = 0.1  # conflicting over agreeing depth, for a frame that fits the saved map
_MAX_PLAUSIBLE_CONFLICT_RATIO = 0.67  # the same over all frames so far; a changed scene stays below it
_MIN_RELIEF_M = 0.1  # a plane alone, such as the floor, agrees under any displacement along it
_SAME_POINT_DISTANCE_M = 0.05  # plus `_SAME_POINT_RELATIVE_DISTANCE` of the depth
_SAME_POINT_RELATIVE_DISTANCE = 0.02
_FIX_INTERVAL = 3  # keyframes
_MIN_DRIFT = 0.04  # of given poses: the translation over `DEFAULT_DEPTH`, plus the rotation in radians
_DRIFTING_FIX_COUNT = 3  # consecutive fixes that must show it
_MAX_WAITING_FRAME_COUNT = 512  # beyond it, every second one is dropped


class MultiSessionSlam:
    """Wraps a SLAM back end, and transforms its updates into the world frame of a saved map.

    Keyframes wait until one of them recognises a stored one, which gives a transform between the two world frames.
    From then on, every few keyframes are localised in the saved map. Those fixes remove the recording's drift.

    If both sessions have given poses, the transform is assumed to be the identity, and that is tested against the
    map: a recognised place overrides it, and frames that contradict the map wait for one. Such poses stay
    exactly as given, unless consecutive fixes show that they drift.
    """

    copies_frames = True

    def __init__(
        self, slam: Slam, scene_map: SceneMap, assume_shared_frame: bool = False, read_only: bool = False
    ) -> None:
        """With `read_only`, updates hold only the latest frames and no corrections of earlier ones."""
        self._read_only = read_only
        self.slam = slam
        self.metric = scene_map.metric
        self._assume_shared_frame = assume_shared_frame
        self._relocaliser = Relocaliser(scene_map, with_scale=not (slam.metric and scene_map.metric))
        self._reset()

    def _reset(self) -> None:
        self._slam_from_cameras: dict[int, np.ndarray] = {}  # of the back end's keyframes, by frame index
        self._waiting_frames: list[Frame] = []
        self._matches: dict[int, PointMatches] = {}  # by frame index
        self._fixes: dict[int, np.ndarray] = {}  # `map_from_camera` by frame index
        self._fix_indices = np.zeros(0, np.int64)  # its keys
        self._keyframes_until_fix = 0
        self._drifting_fix_count = 0
        self._is_frame_shared = self._assume_shared_frame
        self._is_verified = False  # True once the shared frame is confirmed
        self._agreement_sum = 0.0
        self._conflict_sum = 0.0
        self._map_from_slam = Similarity.identity() if self._is_frame_shared else None

    @property
    def protocol(self) -> dict[str, Any]:
        """The back end's protocol, with the number of recognised keyframes unless the world frame is shared."""
        if self._is_frame_shared:
            return self.slam.protocol
        return self.slam.protocol | {"keyframes that recognised the saved map": len(self._matches.keys() | self._fixes)}

    def track(self, frame: Frame) -> SlamUpdate:
        """Track the next frame."""
        return self._transform_update(track_frame(self.slam, frame), is_final=False)

    def flush(self) -> list[SlamUpdate]:
        """Return the updates of the frames that the back end still has in flight."""
        return [self._transform_update(update, is_final=False) for update in flush_slam(self.slam)]

    def finish(self) -> SlamUpdate:
        """Return the last update, or refuse the recording if it cannot be related to the saved map."""
        update = self._transform_update(self.slam.finish(), is_final=True)
        if self._is_frame_shared and self._waiting_frames:
            ratio = self._conflict_sum / (self._conflict_sum + self._agreement_sum)
            raise UserError(
                f"The recording's poses are not in the saved map's world frame: {ratio:.0%} of the depth that both "
                "observe is contradictory, and no place in the map was recognised. If the odometry was restarted, "
                "record a textured part of the map from a viewpoint of the first visit."
            )
        if self._map_from_slam is None:
            raise UserError("The recording shows no place that the saved map knows, so it cannot continue that map.")
        return update

    def close(self) -> None:
        """Close the back end."""
        close_slam(self.slam)

    def trajectory(self) -> dict[int, np.ndarray]:
        """Return `world_from_camera` in the saved map's frame, by frame index; nothing until that frame is known."""
        return self._transform_poses(self.slam.trajectory()) if self._map_from_slam else {}

    def get_alignment_state(self) -> dict[str, np.ndarray]:
        """Return this wrapper's state, without the back end's. The keys are part of the snapshot format."""
        state = {
            "flags": np.array([self._is_frame_shared, self._is_verified], np.uint8),
            "sums": np.array([self._agreement_sum, self._conflict_sum]),
            "frame_indices": np.array(list(self._slam_from_cameras), np.int64),
            "slam_from_cameras": np.array(list(self._slam_from_cameras.values())).reshape(-1, 4, 4),
            "waiting_frame_indices": np.array([frame.index for frame in self._waiting_frames], np.int64),
            "fix_indices": self._fix_indices,
            "fixes": np.array(list(self._fixes.values())).reshape(-1, 4, 4),
            "fix_counters": np.array([self._keyframes_until_fix, self._drifting_fix_count]),
        }
        if fit := self._map_from_slam:
            state["map_from_slam"] = np.concatenate([fit.rotation.numpy().ravel(), fit.translation, [fit.scale]])
        return state | {f"matches/{index}": np.stack(matches) for index, matches in self._matches.items()}

    def set_alignment_state(self, state: Mapping[str, np.ndarray], frames: Mapping[int, Frame]) -> None:
        """Restore what `get_alignment_state` returned. `frames` holds those of its `waiting_frame_indices`."""
        self._is_frame_shared, self._is_verified = state["flags"].astype(bool).tolist()
        self._agreement_sum, self._conflict_sum = state["sums"].tolist()
        self._slam_from_cameras = dict(zip(state["frame_indices"].tolist(), state["slam_from_cameras"], strict=True))
        match_indices = sorted(int(key.partition("/")[2]) for key in state if key.startswith("matches/"))
        self._matches = {index: PointMatches(*state[f"matches/{index}"]) for index in match_indices}
        if "fixes" in state:
            self._fix_indices = state["fix_indices"]
            self._fixes = dict(zip(self._fix_indices.tolist(), state["fixes"], strict=True))
            self._keyframes_until_fix, self._drifting_fix_count = state["fix_counters"].tolist()
        if "map_from_slam" in state:
            values = torch.from_numpy(state["map_from_slam"])
            self._map_from_slam = Similarity(values[:9].view(3, 3), values[9:12], float(values[12]))
        # Depth that a back end estimated is not in the recording, so such frames cannot be read again.
        indices = state["waiting_frame_indices"].tolist() if self.slam.metric else []
        self._waiting_frames = [frames[index] for index in indices if frames[index].depth is not None]

    def _transform_update(self, update: SlamUpdate, is_final: bool) -> SlamUpdate:
        if update.restart:
            self._reset()
        had_matches = bool(self._matches)
        for frame in update.keyframes:
            assert frame.world_from_camera is not None
            self._slam_from_cameras[frame.index] = frame.world_from_camera
            self._waiting_frames.append(frame)
            if self._is_frame_shared:
                self._test_shared_frame(frame)
            elif self._needs_matches() and (matches := self._relocaliser.match_frame(frame)):
                self._matches[frame.index] = matches
        self._slam_from_cameras |= update.moved

        if self._is_frame_shared:
            is_aligned = self._is_verified or self._conflict_sum <= _MAX_PLAUSIBLE_CONFLICT_RATIO * self._agreement_sum
        else:
            is_aligned = bool(self._matches or self._fixes)
        if not is_aligned:
            if len(self._waiting_frames) > (1 if self._read_only else _MAX_WAITING_FRAME_COUNT):
                self._waiting_frames = self._waiting_frames[::-2][::-1]
            return SlamUpdate(restart=update.restart)
        has_new_transform = bool(self._matches) and (is_final or bool(update.moved) or not had_matches)
        if has_new_transform:
            self._fit_map_from_slam()
        latest_fix_index = self._fix_indices[-1] if self._fixes else -1
        frames, self._waiting_frames = self._waiting_frames, []
        for frame in frames:
            self._add_fix(frame)

        moved_indices: Iterable[int] = ()
        if has_new_transform or update.moved:
            moved_indices = self._slam_from_cameras
        elif self._fixes and self._fix_indices[-1] > latest_fix_index:
            moved_indices = takewhile(lambda index: index > latest_fix_index, reversed(self._slam_from_cameras))
        moved = {} if self._read_only else {index: self._slam_from_cameras[index] for index in moved_indices}
        frames = [dataclasses.replace(each, world_from_camera=self._slam_from_cameras[each.index]) for each in frames]
        return SlamUpdate(
            keyframes=[self._transform_frame(frame) for frame in frames],
            moved=self._transform_poses(moved),
            restart=update.restart,
            observations=[self._transform_frame(frame) for frame in update.observations],
        )

    def _needs_matches(self) -> bool:
        """One recognised place gives a rigid transform, whereas a scale is fitted to all of them."""
        return self._relocaliser.with_scale or not (self._matches or self._fixes)

    def _add_fix(self, frame: Frame) -> None:
        """Localise a keyframe in the saved map, if that is due. Keyframes come in ascending order."""
        self._keyframes_until_fix -= 1
        is_due = self._keyframes_until_fix <= 0 or frame.index in self._matches
        if not is_due or (self._fixes and frame.index <= self._fix_indices[-1]):
            return
        self._keyframes_until_fix = _FIX_INTERVAL
        frame = self._transform_frame(
            dataclasses.replace(frame, world_from_camera=self._slam_from_cameras[frame.index])
        )
        assert frame.world_from_camera is not None
        fix = self._relocaliser.localise_frame(frame, frame.world_from_camera)
        if fix is None and (matches := self._relocaliser.match_frame(frame)):  # the drift may exceed KLT's range
            fit = self._relocaliser.fit_transform(*matches)
            fix = self._relocaliser.localise_frame(frame, fit.transform_poses(torch.eye(4)).numpy())
        if fix is None:
            return
        if self._is_frame_shared:
            distance, angle = compute_pose_distance(invert_pose(fix), invert_pose(frame.world_from_camera))
            is_drifting = distance / DEFAULT_DEPTH + angle > _MIN_DRIFT
            self._drifting_fix_count = self._drifting_fix_count + 1 if is_drifting else 0
            if self._drifting_fix_count < _DRIFTING_FIX_COUNT:
                return
            logger.info(
                "At frame %d the given poses are %.2f m off the saved map, so they are corrected.",
                frame.index,
                distance,
            )
            self._is_frame_shared = False
            self._append_fix(*next(iter(self._slam_from_cameras.items())))  # where they had not drifted yet
        self._append_fix(frame.index, fix)

    def _append_fix(self, frame_index: int, map_from_camera: np.ndarray) -> None:
        self._fixes[frame_index] = map_from_camera
        self._fix_indices = np.append(self._fix_indices, frame_index)

    def _test_shared_frame(self, frame: Frame) -> None:
        """Confirm or refute, by one keyframe, that its pose is already in the saved map's world frame."""
        if self._is_verified:
            return
        agreement = self._relocaliser.compare_depth(frame)
        if agreement.agreeing_fraction + agreement.conflicting_fraction >= _MIN_AGREEING_FRACTION:
            self._agreement_sum += agreement.agreeing_fraction
            self._conflict_sum += agreement.conflicting_fraction
        if (
            agreement.agreeing_fraction >= _MIN_AGREEING_FRACTION
            and agreement.conflicting_fraction <= _MAX_CONSISTENT_CONFLICT_RATIO * agreement.agreeing_fraction
            and agreement.relief_m >= _MIN_RELIEF_M
        ):
            self._is_verified = True
            return
        if (matches := self._relocaliser.match_frame(frame)) is None:
            return
        world_points = transform_points(self._slam_from_cameras[frame.index], matches.camera_points)
        distances = np.linalg.norm(world_points - matches.map_points, axis=1)
        tolerances = _SAME_POINT_DISTANCE_M + _SAME_POINT_RELATIVE_DISTANCE * matches.camera_points[:, 2]
        if (distances < tolerances).mean() > 0.5:
            self._is_verified = True
            return
        logger.warning(
            "Frame %d shows a place of the saved map, which its pose puts %.2f m away. The recording's world frame "
            "differs from the map's, so the recording is registered to the map.",
            frame.index,
            np.median(distances),
        )
        self._is_frame_shared = False
        self._matches[frame.index] = matches

    def _fit_map_from_slam(self) -> None:
        slam_points = [
            transform_points(self._slam_from_cameras[index], matches.camera_points)
            for index, matches in self._matches.items()
        ]
        map_points = [matches.map_points for matches in self._matches.values()]
        self._map_from_slam = self._relocaliser.fit_transform(np.concatenate(slam_points), np.concatenate(map_points))

    def _transform_frame(self, frame: Frame) -> Frame:
        """Return a frame with a pose of the back end in the saved map's frame and scale."""
        assert self._map_from_slam is not None and frame.world_from_camera is not None and frame.depth is not None
        scale = self._map_from_slam.scale
        depth = frame.depth if scale == 1 else np.float32(scale) * frame.depth
        pose = self._transform_poses({frame.index: frame.world_from_camera})[frame.index]
        return dataclasses.replace(frame, depth=depth, world_from_camera=pose)

    def _transform_poses(self, slam_from_cameras: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
        assert self._map_from_slam is not None
        if self._is_frame_shared or not slam_from_cameras:
            return slam_from_cameras
        if self._fixes:
            scale = self._map_from_slam.scale
            return correct_drift(slam_from_cameras, self._fix_indices, self._fixes, self._slam_from_cameras, scale)
        poses = self._map_from_slam.transform_poses(torch.from_numpy(np.array(list(slam_from_cameras.values()))))
        return dict(zip(slam_from_cameras, poses.numpy(), strict=True))
