"""Back ends that read the keyframes which DROID-SLAM or MASt3R-SLAM saved for the same recording."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch

from scene4d.freeocc.slam.interface import SlamUpdate, copy_frame, is_rgbd_mode, validate_positive
from scene4d.freeocc.slam.keyframes import DEFAULT_DEPTH
from scene4d.freeocc.slam.mast3r_cloud import render_cloud_depth, split_cloud_by_keyframe
from scene4d.freeocc.slam.mast3r_timestamps import Mast3rTimestamps
from scene4d.freeocc.slam.pauses import PauseRecorder
from scene4d.freeocc.slam.stereo import filter_by_consistency
from scene4d.geometry.se3 import invert_pose, scale_translation
from scene4d.io.files import wrap_read_errors
from scene4d.io.indoor import Frame
from scene4d.io.ply import read_vertices
from scene4d.io.trajectory import make_poses_from_vectors, read_trajectory
from scene4d.utils.errors import UserError

_DROID_KEYS = ("tstamps", "images", "disps", "poses", "intrinsics")
_DROID_FEATURE_STRIDE = 8  # it stores the intrinsics of its feature maps
_DROID_NEIGHBOUR_COUNT = 3  # keyframes on either side against which a depth is checked
_THUMBNAIL_SIZE = 64, 48
_MIN_IMAGE_CORRELATION = 0.7  # between a keyframe image of MASt3R-SLAM and its frame; the median counts


class SavedKeyframe(NamedTuple):
    frame: Frame
    world_from_camera: np.ndarray  # in the saved run's units
    depth: np.ndarray  # likewise, at the frame's resolution; 0 is missing


class SavedRun(ABC):
    """A saved run has an arbitrary scale. With `mode="rgbd"` it is fitted to the sensor's depth, which is published.

    All keyframes come from `finish`.
    """

    name: str

    def __init__(self, mode: str, path: Path) -> None:
        self.metric = is_rgbd_mode(mode)
        self.path = path
        self._trajectory: dict[int, np.ndarray] = {}
        self._pause_recorder = PauseRecorder()

    @property
    def protocol(self) -> dict[str, Any]:
        scale = "fitted to the sensor's depth" if self.metric else "arbitrary"
        return {"slam": f"keyframes saved by {self.name} in {self.path}", "scale": scale}

    def track(self, frame: Frame) -> SlamUpdate:
        frame = copy_frame(frame if self.metric else replace(frame, depth=None))
        self._match_frame(frame)
        if self.metric:
            self._pause_recorder.add_frame(frame)
        return SlamUpdate()

    def finish(self) -> SlamUpdate:
        if self._trajectory:
            return SlamUpdate()
        poses = {}
        frames = []
        depth_ratios = []
        for frame, world_from_camera, depth in self._iterate_keyframes():
            poses[frame.index] = world_from_camera
            target_depth = frame.depth if self.metric else np.full_like(depth, DEFAULT_DEPTH)
            if target_depth is not None and (is_valid := (depth > 0) & (target_depth > 0)).any():
                depth_ratios.append(float(np.median(target_depth[is_valid] / depth[is_valid])))
                frames.append(frame if self.metric else replace(frame, depth=depth))
        if not poses:
            raise UserError(f"No keyframe in {self.path} has the time of a frame of this recording.")
        if not frames:
            raise UserError(f"No keyframe in {self.path} has depth in the recording. For colour alone, set mode=mono.")
        scale = float(np.median(depth_ratios))
        depth_scale = np.float32(1 if self.metric else scale)
        self._trajectory = {index: scale_translation(poses[index], scale) for index in sorted(poses)}
        keyframes = [
            replace(frame, depth=depth_scale * np.asarray(frame.depth), world_from_camera=self._trajectory[frame.index])
            for frame in sorted(frames, key=lambda frame: frame.index)
        ]
        return SlamUpdate(keyframes, observations=self._pause_recorder.localise_observations(keyframes))

    def trajectory(self) -> dict[int, np.ndarray]:
        return dict(self._trajectory)

    def close(self) -> None:  # noqa: B027
        """Do nothing: no thread outlives a call."""

    @abstractmethod
    def _match_frame(self, frame: Frame) -> None:
        """Keep the frame if it may be one of the run's keyframes."""

    @abstractmethod
    def _iterate_keyframes(self) -> Iterator[SavedKeyframe]:
        """Yield the run's keyframes that are among the frames seen."""


class DroidRun(SavedRun):
    """Reads what `demo.py --reconstruction_path` wrote: one torch file, or in older versions a directory of .npy files.

    Its timestamp t stands for `sorted(file_names)[t * stride]`. That order is lexicographic (10.jpg before 2.jpg), and
    is known only after the last frame. Until then, each keyframe retains the frame that its image resembles most.
    """

    name = "DROID-SLAM"

    def __init__(self, reconstruction_path: str | Path, stride: int = 3, mode: str = "rgbd") -> None:
        super().__init__(mode, Path(reconstruction_path).expanduser())
        validate_positive(stride=stride)
        self.stride = stride
        with wrap_read_errors(self.path, f"a DROID-SLAM reconstruction with {', '.join(_DROID_KEYS)}"):
            if self.path.is_dir():
                arrays = [np.load(self.path / f"{key}.npy", mmap_mode="r") for key in _DROID_KEYS]
            else:
                tensors = torch.load(self.path, map_location="cpu", weights_only=True)
                arrays = [tensors[key].numpy() for key in _DROID_KEYS]
            timestamps, images, self._inverse_depths, pose_vectors, intrinsics = arrays
            self._cameras_from_world = make_poses_from_vectors(np.array(pose_vectors, float))
            self._intrinsics = _DROID_FEATURE_STRIDE * np.array(intrinsics, float)
            self._file_positions = [round(float(timestamp) * stride) for timestamp in timestamps]
            self._image_size = images.shape[:1:-1]
            self._thumbnails = np.stack([_make_thumbnail(image[1]) for image in images])  # green, of BGR or RGB
            lengths = {len(array) for array in arrays}
        if len(lengths) > 1:
            raise UserError(f"The arrays in {self.path} must have one row per keyframe, got lengths {sorted(lengths)}.")
        self._max_errors = 0.6 * self._thumbnails.std((1, 2)) + 4  # mean absolute difference, in grey levels
        self._min_errors = np.full(len(self._thumbnails), np.inf)
        self._most_similar_frames: dict[int, Frame] = {}  # by row
        self._frames_at_file_positions: dict[int, Frame] = {}  # by index; the keyframes if names sort numerically
        self._frame_names: dict[int, str] = {}
        self._similar_rows: dict[int, np.ndarray] = {}  # by frame index

    def _match_frame(self, frame: Frame) -> None:
        saved_from_frame = self._compute_saved_from_frame(frame, 0)
        green = np.ascontiguousarray(frame.image[..., 1])
        image = cv2.warpAffine(green, saved_from_frame, self._image_size, borderMode=cv2.BORDER_REPLICATE)
        errors = np.abs(self._thumbnails - _make_thumbnail(image)).mean((1, 2))
        self._frame_names[frame.index] = frame.name
        self._similar_rows[frame.index] = np.flatnonzero(errors <= self._max_errors)
        for row in np.flatnonzero(errors < self._min_errors).tolist():
            self._min_errors[row] = errors[row]
            self._most_similar_frames[row] = frame
        if frame.index in self._file_positions:
            self._frames_at_file_positions[frame.index] = frame

    def _iterate_keyframes(self) -> Iterator[SavedKeyframe]:
        for row, frame in self._associate_frames().items():
            world_from_camera = invert_pose(self._cameras_from_world[row])
            yield SavedKeyframe(frame, world_from_camera, self._compute_depth(row, frame))

    def _associate_frames(self) -> dict[int, Frame]:
        """Return each keyframe's frame by row, under the first file order that the saved images confirm."""
        numeric_order = {index: index for index in self._frame_names}
        # The dot stands for the file extension, which takes part in the comparison.
        text_order = dict(enumerate(sorted(self._frame_names, key=lambda index: self._frame_names[index] + ".")))
        mismatches = []
        for order in (text_order, numeric_order):  # the second: the files were renamed for DROID-SLAM
            indices = {row: order[position] for row, position in enumerate(self._file_positions) if position in order}
            mismatches += [(row, index) for row, index in indices.items() if row not in self._similar_rows[index]]
            frames = {row: self._get_retained_frame(row, index) for row, index in indices.items()}
            if all(row in self._similar_rows[index] for row, index in indices.items()):
                return frames
        # A run that stopped early has only some of the names, and so a different lexicographic order.
        if max(self._file_positions) >= len(self._frame_names) and text_order != numeric_order:
            is_identical = self._min_errors < self._max_errors / 8
            if is_identical.any():
                return {row: frame for row, frame in self._most_similar_frames.items() if is_identical[row]}
        row, index = mismatches[0]
        raise UserError(
            f"Keyframe {row} of {self.path} does not show frame {index} of this recording. "
            f"Set slam.stride to the --stride that DROID-SLAM ran with, got {self.stride}."
        )

    def _get_retained_frame(self, row: int, index: int) -> Frame:
        return self._frames_at_file_positions.get(index, self._most_similar_frames[row])

    def _compute_depth(self, row: int, frame: Frame) -> np.ndarray:
        """Return the keyframe's depth in the camera of `frame`, where a neighbouring keyframe is consistent with it."""
        world_from_camera = invert_pose(self._cameras_from_world[row])
        views = [
            (np.array(self._inverse_depths[other]), self._cameras_from_world[other] @ world_from_camera)
            for other in range(len(self._inverse_depths))
            if 0 < abs(other - row) <= _DROID_NEIGHBOUR_COUNT
        ]
        inverse_depth = np.array(self._inverse_depths[row])
        inverse_depth = filter_by_consistency(inverse_depth, views, self._intrinsics[row], min(len(views), 1))
        inverse_depth = cv2.warpAffine(
            inverse_depth.astype(np.float32),
            self._compute_saved_from_frame(frame, row),
            frame.image.shape[1::-1],
            flags=cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP,
        )
        return np.divide(1, inverse_depth, out=np.zeros_like(inverse_depth), where=inverse_depth > 0)

    def _compute_saved_from_frame(self, frame: Frame, row: int) -> np.ndarray:
        """Return the [2, 3] affine map from the pixels of `frame` to those of the resized and cropped saved image."""
        frame_intrinsics = frame.camera.intrinsics.numpy()
        scale = self._intrinsics[row, :2] / frame_intrinsics[:2]
        return np.column_stack([np.diag(scale), self._intrinsics[row, 2:] - scale * frame_intrinsics[2:]])


class Mast3rRun(SavedRun):
    """Reads `<sequence>.txt`, the keyframe trajectory, and renders depth from `<sequence>.ply` beside it.

    If `keyframes/<sequence>/` is beside them too, its images verify the association of keyframes with frames.

    Args:
        trajectory_file: `<sequence>.txt`.
        mode: "rgbd" or "mono".
        subsample: `dataset.subsample` of its config. It matters only for a video, whose timestamps ignore it.
    """

    name = "MASt3R-SLAM"

    def __init__(self, trajectory_file: str | Path, mode: str = "rgbd", subsample: int = 1) -> None:
        super().__init__(mode, Path(trajectory_file).expanduser())
        validate_positive(subsample=subsample)
        self.subsample = subsample
        self._times, self._world_from_cameras = read_trajectory(self.path)
        self._timestamps = Mast3rTimestamps(self._times, subsample)
        cloud_path = self.path.with_suffix(".ply")
        vertices = read_vertices(cloud_path)
        if not {"x", "y", "z"} <= set(vertices.dtype.names or ()):
            raise UserError(f"{cloud_path} must have the properties x, y and z, got {vertices.dtype.names}.")
        self._points = np.column_stack([vertices[axis] for axis in "xyz"]).astype(np.float32, copy=False)
        self._frames: dict[int, Frame] = {}  # by row

    def _match_frame(self, frame: Frame) -> None:
        if (row := self._timestamps.find_row(frame)) is not None:
            self._frames.setdefault(row, frame)

    def _iterate_keyframes(self) -> Iterator[SavedKeyframe]:
        if not self._frames:
            return
        self._verify_images()
        camera = next(iter(self._frames.values())).camera
        clouds = split_cloud_by_keyframe(self._points, self._world_from_cameras, camera)
        for row, frame in self._frames.items():
            world_from_camera = self._world_from_cameras[row]
            depth = render_cloud_depth(clouds[row], world_from_camera, frame.camera)
            yield SavedKeyframe(frame, world_from_camera, depth)

    def _verify_images(self) -> None:
        image_paths = {}
        for path in (self.path.parent / "keyframes" / self.path.stem).glob("*.png"):
            if path.stem.replace(".", "", 1).isdecimal():
                image_paths[round(float(path.stem), 4)] = path
        correlations = []
        for row, frame in self._frames.items():
            image_path = image_paths.get(round(float(self._times[row]), 4))
            if row > 0 and image_path and (image := cv2.imread(str(image_path))) is not None:
                thumbnails = (_make_thumbnail(each[..., 1]) for each in (image, frame.image))
                correlations.append(cv2.matchTemplate(*thumbnails, cv2.TM_CCOEFF_NORMED).item())
        if correlations and np.median(correlations) < _MIN_IMAGE_CORRELATION:
            raise UserError(
                f"The keyframe images of {self.path} do not show the frames at their timestamps (median correlation "
                f"{np.median(correlations):.2f}). For a video, set slam.subsample to the dataset.subsample that "
                f"MASt3R-SLAM ran with, got {self.subsample}."
            )


def _make_thumbnail(channel: np.ndarray) -> np.ndarray:
    return cv2.resize(np.array(channel, np.float32), _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
