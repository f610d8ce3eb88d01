"""A back end for any network that predicts depth and poses for a window of frames. Overlapping windows are aligned."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import cv2
import numpy as np
import torch
from jaxtyping import Float

from scene4d.freeocc.slam.interface import (
    SlamState,
    SlamUpdate,
    copy_frame,
    is_rgbd_mode,
    validate_non_negative,
    validate_positive,
)
from scene4d.freeocc.slam.keyframes import DEFAULT_DEPTH
from scene4d.freeocc.slam.state import pack_indices, pack_poses, select_state_frames
from scene4d.freeocc.slam.static_camera import MIN_PAUSE_LENGTH, PauseDetector
from scene4d.geometry.alignment import Similarity
from scene4d.geometry.se3 import interpolate_pose, invert_pose, scale_translation
from scene4d.geometry.stitching import align_point_maps
from scene4d.io.indoor import Frame
from scene4d.utils.devices import Device
from scene4d.utils.errors import UserError

_FLOW_IMAGE_SIZE = 160, 120
_ALIGNMENT_STRIDE = 4  # pixels of the prediction


class WindowPredictor(Protocol):
    """It may also define `set_device(device)`, to receive the command's `device=`."""

    def __call__(
        self, frames: Sequence[Frame]
    ) -> tuple[Float[np.ndarray, "t h w"], Float[np.ndarray, "t h w"], Float[np.ndarray, "t 4 4"]]:
        """Return z-depth over the whole image at any resolution, its confidence (0: none), and `world_from_camera`.

        Each window may have its own world frame and scale. `frames` carry neither depth nor poses.
        """


class _Overlap(NamedTuple):
    """The prediction for the last frames of the previous window, in the map's world frame and scale."""

    points: Float[torch.Tensor, "t rows columns 3"]
    confidence: Float[torch.Tensor, "t rows columns"]
    depth: Float[np.ndarray, "t h w"]


class FeedForwardSlam:
    """Selects keyframes by optical flow, predicts them in windows, and interpolates the poses in between.

    There is no loop closure.

    Args:
        predictor: The network.
        mode: "mono", or "rgbd": each window is then scaled to the sensor's depth, which is the depth published.
        window: Keyframes per window.
        overlap: Keyframes that consecutive windows share.
        flow: Mean optical flow between keyframes, as a fraction of the image width.
        unsure_share: The fraction of a window's predicted depths, the least confident, that is dropped.
    """

    copies_frames = True

    def __init__(
        self,
        predictor: WindowPredictor,
        mode: str = "rgbd",
        window: int = 16,
        overlap: int = 2,
        flow: float = 0.04,
        unsure_share: float = 0.25,
    ) -> None:
        validate_positive(window=window, overlap=overlap)
        validate_non_negative(flow=flow, unsure_share=unsure_share)
        if overlap >= window:
            raise UserError(f"slam.overlap must be less than slam.window={window}, got {overlap}.")
        if unsure_share >= 1:
            raise UserError(f"slam.unsure_share must be in [0, 1), got {unsure_share}.")
        self.predictor = predictor
        self.metric = is_rgbd_mode(mode)
        self.window = window
        self.overlap = overlap
        self.flow = flow
        self.unsure_share = unsure_share
        self._window_frames: list[Frame] = []  # starts with the previous window's overlap
        self._skipped_frame: Frame | None = None  # the newest frame, if it has no pose and is in no window
        self._keyframe_thumbnail: np.ndarray | None = None
        self._previous_overlap: _Overlap | None = None
        self._poses: dict[int, np.ndarray] = {}
        self._window_count = 0
        self._pause_detector = PauseDetector()
        self._static_frames: list[Frame] = []  # not published yet

    @property
    def protocol(self) -> dict[str, Any]:
        predictor_name = vars(type(self.predictor)).get("protocol_name", type(self.predictor).__name__)
        scale = "fitted to the sensor's depth" if self.metric else "arbitrary"
        return {"slam": f"windows of {predictor_name}", "scale": scale, "windows": self._window_count}

    def set_device(self, device: Device) -> None:
        """Pass the command's `device=` to the predictor."""
        if hasattr(self.predictor, "set_device"):
            self.predictor.set_device(device)

    def track(self, frame: Frame) -> SlamUpdate:
        frame = copy_frame(frame)
        self._skipped_frame = frame
        if self.metric and self._pause_detector.add_frame(frame):
            return self._track_static_frame(frame)
        self._static_frames = []
        if not self._needs_keyframe(frame):
            return SlamUpdate()
        self._skipped_frame = None
        self._add_keyframe(frame)
        return self._predict_window() if len(self._window_frames) == self.window else SlamUpdate()

    def finish(self) -> SlamUpdate:
        if self._skipped_frame is not None:
            self._add_keyframe(self._skipped_frame)
            self._skipped_frame = None
        has_unpredicted_frames = any(frame.index not in self._poses for frame in self._window_frames)
        return self._predict_window() if has_unpredicted_frames else SlamUpdate()

    def trajectory(self) -> dict[int, np.ndarray]:
        poses = dict(self._poses)
        for start, end in pairwise(sorted(self._poses)):
            for index in range(start + 1, end):
                poses[index] = interpolate_pose(poses[start], poses[end], (index - start) / (end - start))
        return dict(sorted(poses.items()))

    def close(self) -> None:
        """Do nothing: no thread outlives a call."""

    def get_state(self) -> dict[str, np.ndarray]:
        frame_lists = {
            "window": self._window_frames,
            "skipped": [self._skipped_frame] if self._skipped_frame else [],
            "anchor": [self._pause_detector.anchor] if self._pause_detector.anchor else [],
            "static": self._static_frames,
        }
        state = {
            f"frames/{name}": pack_indices(frame.index for frame in frames) for name, frames in frame_lists.items()
        }
        state["frame_indices"] = np.unique(np.concatenate(list(state.values())))
        state["counts"] = pack_indices([self._window_count, self._pause_detector.static_frame_count])
        state["trajectory/frame_index"] = pack_indices(self._poses)
        state["trajectory/world_from_camera"] = pack_poses(self._poses.values())
        if self._previous_overlap is not None:
            state["overlap/points"] = self._previous_overlap.points.numpy().copy()
            state["overlap/confidence"] = self._previous_overlap.confidence.numpy().copy()
            state["overlap/depth"] = self._previous_overlap.depth
        return state

    def set_state(self, state: SlamState, frames: Iterable[Frame]) -> None:
        frames_by_index = {frame.index: frame for frame in select_state_frames(state, frames)}
        for index in state["frames/window"]:
            self._add_keyframe(frames_by_index[index])
        for index in state["frames/skipped"]:
            self._skipped_frame = frames_by_index[index]
        for index in state["frames/anchor"]:
            self._pause_detector.add_frame(frames_by_index[index])
        self._static_frames = [frames_by_index[index] for index in state["frames/static"]]
        self._window_count, self._pause_detector.static_frame_count = state["counts"].tolist()
        poses = state["trajectory/world_from_camera"].copy()
        self._poses = dict(zip(state["trajectory/frame_index"].tolist(), poses, strict=True))
        if "overlap/points" in state:
            self._previous_overlap = _Overlap(
                torch.tensor(state["overlap/points"]), torch.tensor(state["overlap/confidence"]), state["overlap/depth"]
            )

    def _needs_keyframe(self, frame: Frame) -> bool:
        if self._keyframe_thumbnail is None:
            return True
        estimator = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
        flow = estimator.calc(self._keyframe_thumbnail, _make_thumbnail(frame), None)
        return bool(np.linalg.norm(flow, axis=2).mean() >= self.flow * _FLOW_IMAGE_SIZE[0])

    def _add_keyframe(self, frame: Frame) -> None:
        self._window_frames.append(frame)
        self._keyframe_thumbnail = _make_thumbnail(frame)

    def _track_static_frame(self, frame: Frame) -> SlamUpdate:
        """During a pause, publish frames as observations at the anchor's pose, without waiting for a full window."""
        self._static_frames.append(frame)
        anchor = self._pause_detector.anchor
        if anchor is None or self._pause_detector.static_frame_count < MIN_PAUSE_LENGTH:
            return SlamUpdate()
        update = SlamUpdate()
        if anchor.index not in self._poses:
            if self._window_frames[-1].index != anchor.index:
                self._add_keyframe(anchor)
            update = self._predict_window()
        for static_frame in self._static_frames:
            self._poses[static_frame.index] = self._poses[anchor.index]
            if static_frame.depth is not None:
                update.observations.append(replace(static_frame, world_from_camera=self._poses[anchor.index]))
        self._static_frames = []
        self._skipped_frame = None
        return update

    def _predict_window(self) -> SlamUpdate:
        frames = self._window_frames
        depth, confidence, poses = self.predictor(
            [replace(each, depth=None, world_from_camera=None) for each in frames]
        )
        is_valid = np.isfinite(depth) & (depth > 0) & (confidence > 0)
        if not np.isfinite(poses).all() or not is_valid.any():
            raise UserError(f"slam.predictor gave no finite poses and depth for {self._describe_window()}.")
        depth = np.where(is_valid, depth, 0).astype(np.float32)
        confidence = np.where(is_valid, confidence, 0).astype(np.float32)
        scale = self._estimate_scale(depth)
        depth = scale * depth
        first_from_cameras = invert_pose(poses[0].astype(float)) @ poses.astype(float)
        world_from_cameras = self._align_window(
            depth, confidence, np.stack([scale_translation(pose, scale) for pose in first_from_cameras])
        )
        self._window_frames = frames[-self.overlap :]
        self._window_count += 1

        update = SlamUpdate()
        depth = depth * (confidence >= np.quantile(confidence[is_valid], self.unsure_share))
        for frame, predicted_depth, world_from_camera in zip(frames, depth, world_from_cameras, strict=True):
            if frame.index not in self._poses:
                self._poses[frame.index] = world_from_camera
                frame_depth = frame.depth if self.metric else _resize_depth(predicted_depth, frame.image.shape)
                if frame_depth is not None and frame_depth.any():
                    update.keyframes.append(replace(frame, depth=frame_depth, world_from_camera=world_from_camera))
        return update

    def _estimate_scale(self, depth: np.ndarray) -> float:
        """Return the median ratio to the sensor's or the overlap's depth; least squares would be biased by outliers."""
        if self.metric:
            shape = depth.shape[1:]
            sensor_depths = [frame.depth for frame in self._window_frames]
            target = np.stack(
                [np.zeros(shape) if each is None else _resize_depth(each, shape) for each in sensor_depths]
            )
        elif self._previous_overlap is None:
            target = np.full_like(depth, DEFAULT_DEPTH)
        else:
            target = self._previous_overlap.depth
        source = depth[: len(target)]
        is_valid = (target > 0) & (source > 0)
        if not is_valid.any():
            advice = " For colour alone, set mode=mono." if self.metric else ""
            raise UserError(f"There is no depth from which to estimate the scale of {self._describe_window()}.{advice}")
        return float(np.median(target[is_valid] / source[is_valid]))

    def _align_window(self, depth: np.ndarray, confidence: np.ndarray, window_from_cameras: np.ndarray) -> np.ndarray:
        """Return [T, 4, 4] `world_from_camera`, by a robust rigid fit to the stored overlap, and replace that."""
        stride = _ALIGNMENT_STRIDE
        poses = torch.from_numpy(window_from_cameras)
        camera = self._window_frames[0].camera.resize(depth.shape[2], depth.shape[1])
        rays = camera.compute_rays()[..., ::stride, ::stride, :].double()
        camera_points = rays * torch.from_numpy(depth[:, ::stride, ::stride])[..., None]
        points = camera_points @ poses[:, None, :3, :3].mT + poses[:, None, None, :3, 3]
        weights = torch.from_numpy(confidence[:, ::stride, ::stride])
        world_from_window: Similarity | None = Similarity.identity()
        if (previous := self._previous_overlap) is not None:
            count = len(previous.points)
            world_from_window = align_point_maps(
                points[:count], previous.points, weights[:count], previous.confidence, with_scale=False
            )
        if world_from_window is None:
            raise UserError(
                f"slam.predictor gave no depth where {self._describe_window()} overlap the previous window, "
                "so the windows cannot be aligned."
            )
        overlap = slice(-self.overlap, None)
        world_points = world_from_window.transform_points(points[overlap])
        self._previous_overlap = _Overlap(world_points, weights[overlap], depth[overlap])
        return world_from_window.transform_poses(poses).numpy()

    def _describe_window(self) -> str:
        return f"frames {self._window_frames[0].index} to {self._window_frames[-1].index}"


def _make_thumbnail(frame: Frame) -> np.ndarray:
    return cv2.resize(cv2.cvtColor(frame.image, cv2.COLOR_RGB2GRAY), _FLOW_IMAGE_SIZE, interpolation=cv2.INTER_AREA)


def _resize_depth(depth: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return cv2.resize(depth, (shape[1], shape[0]), interpolation=cv2.INTER_NEAREST_EXACT)
