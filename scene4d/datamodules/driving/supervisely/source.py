"""The reader of `data=supervisely`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float64, Int64, UInt8
from torch import Tensor

from scene4d.datamodules.driving.lidar import Scan
from scene4d.datamodules.driving.pixels import read_image
from scene4d.datamodules.driving.recorded import Frame, RecordedSource, Rig, find_boxes_in_view
from scene4d.datamodules.driving.selection import (
    Split,
    describe_selection,
    describe_split,
    log_left_out,
    select_listed_clips,
    select_rig_cameras,
    validate_box_range,
)
from scene4d.datamodules.driving.source import CameraSelectingSource, Clip, LabelKind
from scene4d.datamodules.driving.supervisely import schema
from scene4d.datamodules.driving.supervisely.episode import ANNOTATION_FILE, FRAME_MAP_FILE, Episode, RelatedImage
from scene4d.datamodules.driving.timeline import BoxTimeline
from scene4d.geometry.boxes import Boxes
from scene4d.geometry.se3_torch import transform_points
from scene4d.io.driving import LabelSpec
from scene4d.io.files import read_json
from scene4d.utils.errors import UserError
from scene4d.utils.validation import validate_data

_DEFAULT_FRAME_RATE = 10.0  # Hz, that of most LiDARs


@dataclass(frozen=True)
class _EpisodeView:
    """An episode with some of its cameras."""

    episode: Episode
    boxes: BoxTimeline | None
    camera_names: tuple[str, ...]
    frames: Int64[np.ndarray, "frames"]  # those that have an image from each camera
    rig: Rig


class SuperviselyEpisodes(RecordedSource, CameraSelectingSource):
    """A Supervisely project of point cloud episodes. The format has no poses.

    Args:
        root: The project's directory, which holds `meta.json` and a directory for each episode.
        split: "all", or a list of episodes.
        box_range: Minimum xyz and maximum xyz of the detection range, in metres in the vehicle frame.
        frame_rate: Frames per second. None takes the images' timestamps, or 10 where they have none.
        cameras: Each episode is read with those of these cameras that it has, the reference first; None reads all.
    """

    def __init__(
        self,
        root: str | Path,
        split: Split,
        box_range: Sequence[float] = LabelSpec.box_range,
        frame_rate: float | None = None,
        cameras: Sequence[str] | None = None,
    ) -> None:
        if frame_rate is not None and not 0.01 <= frame_rate <= 1000:
            raise UserError(f"data.frame_rate must be between 0.01 and 1000 frames per second, got {frame_rate}.")
        self.split = split
        self.frame_rate = frame_rate
        root = Path(root).expanduser().resolve()
        episode_paths = _select_episode_paths(root, split)
        meta = validate_data(schema.ProjectMeta, read_json(root / "meta.json"), root / "meta.json")
        box_classes = tuple(dict.fromkeys(item.title for item in meta.classes if item.shape in (schema.CUBOID, "any")))
        self.spec = LabelSpec(box_classes, validate_box_range(box_range))
        self.episodes = [Episode(path) for path in episode_paths]
        self._box_timelines = [episode.read_boxes(box_classes) for episode in self.episodes]
        self.open_clips(cameras)
        log_left_out(self.protocol)

    def open_clips(self, cameras: Sequence[str] | None) -> None:
        rigs = [episode.camera_names for episode in self.episodes]
        self.camera_names, selected_rigs = select_rig_cameras(cameras, rigs)
        selections = zip(self.episodes, self._box_timelines, selected_rigs, strict=True)
        self._views = [_make_view(episode, boxes, names) for episode, boxes, names in selections if names]
        self.clips = [self._make_clip(view) for view in self._views]
        label_kinds: list[LabelKind] = ["depth", "boxes"] if any(view.boxes for view in self._views) else ["depth"]
        self.offers = label_kinds
        self.protocol = {"dataset": "supervisely", **describe_split(self.split), "episodes": len(self._views)}
        self.protocol |= {"depth": "one point cloud", "poses": "none"} | describe_selection(self.camera_names, rigs)
        if "boxes" in self.offers:
            self.protocol["boxes"] = "those in view of a camera"
        if self.frame_rate is None and any(view.episode.times_us is None for view in self._views):
            self.protocol["times"] = f"{_DEFAULT_FRAME_RATE:g} Hz assumed, for lack of timestamps"
        if left_out_count := sum(len(view.episode.images) - len(view.frames) for view in self._views):
            self.protocol["frames_left_out"] = f"{left_out_count} without an image from every camera"

    def get_camera_names(self, clip: int) -> tuple[str, ...]:
        return self._views[clip].camera_names

    def rig(self, clip: int) -> Rig:
        return self._views[clip].rig

    def frame(self, clip: int, frame: int) -> Frame:
        time_us = int(self.clips[clip].times_us[frame])
        return Frame(torch.full((len(self.get_camera_names(clip)),), time_us), time_us, None, None)

    def images(self, clip: int, frames: Sequence[int], size: tuple[int, int]) -> UInt8[Tensor, "t c 3 height width"]:
        images = [read_image(image.path, size) for frame in frames for image in self._get_images(clip, frame)]
        return torch.stack(images).unflatten(0, (len(frames), -1))

    def boxes(self, clip: int, frame: int) -> Boxes | None:
        view = self._views[clip]
        if view.boxes is None or not self.clips[clip].is_keyframe[frame]:
            return None
        frame_number = int(view.episode.frame_numbers[view.frames[frame]])
        boxes = view.boxes.get_boxes_at(frame_number, 0, torch.eye(4, dtype=torch.float64), extrapolate=False)
        return boxes[find_boxes_in_view(boxes, view.rig)]

    def frame_scan(self, clip: int, frame: int) -> Scan:
        view = self._views[clip]
        vehicle_from_cloud = torch.from_numpy(view.episode.vehicle_from_cloud).float()
        return Scan(
            time_us=int(self.clips[clip].times_us[frame]),
            global_from_vehicle=torch.eye(4, dtype=torch.float64),
            origin=vehicle_from_cloud[:3, 3],
            points=transform_points(vehicle_from_cloud, torch.from_numpy(view.episode.read_points(view.frames[frame]))),
        )

    def compute_cameras_from_scan(self, clip: int, frame: int, scan: Scan) -> Float64[Tensor, "c 4 4"]:
        cameras_from_cloud = np.array([image.camera_from_cloud for image in self._get_images(clip, frame)])
        return torch.from_numpy(cameras_from_cloud @ np.linalg.inv(self._views[clip].episode.vehicle_from_cloud))

    def list_clip_files(self, clip: int) -> dict[str, list[Path]]:
        view = self._views[clip]
        return {
            "images": [image.path for frame in range(len(view.frames)) for image in self._get_images(clip, frame)],
            "lidar": [view.episode.cloud_paths[frame] for frame in view.frames],
            "boxes": [view.episode.path / ANNOTATION_FILE],
        }

    def _get_images(self, clip: int, frame: int) -> list[RelatedImage]:
        view = self._views[clip]
        return [view.episode.images[view.frames[frame]][name] for name in view.camera_names]

    def _make_clip(self, view: _EpisodeView) -> Clip:
        """A frame without cuboids may be empty or not yet annotated, so only the others are keyframes."""
        episode = view.episode
        frame_numbers = episode.frame_numbers[view.frames]
        if self.frame_rate is None and episode.times_us is not None:
            times_us = episode.times_us[view.frames]
        else:
            times_us = np.round(frame_numbers * 1e6 / (self.frame_rate or _DEFAULT_FRAME_RATE)).astype(np.int64)
        is_keyframe = np.isin(frame_numbers, frame_numbers if view.boxes is None else view.boxes.times_us)
        return Clip(episode.path.name, times_us, is_keyframe, "all")


def _select_episode_paths(root: Path, split: Split) -> list[Path]:
    paths = {path.parent.name: path.parent for path in sorted(root.glob(f"[!.]*/{FRAME_MAP_FILE}"))}
    if not paths:
        raise UserError(f"data.root={root} holds no <episode>/{FRAME_MAP_FILE}. It must be the directory of meta.json.")
    if split == "all":
        return list(paths.values())
    return [paths[name] for name in select_listed_clips([split] if isinstance(split, str) else split, paths, root)]


def _make_view(episode: Episode, boxes: BoxTimeline | None, camera_names: tuple[str, ...]) -> _EpisodeView:
    frames = np.flatnonzero([images.keys() >= set(camera_names) for images in episode.images])
    if not len(frames):
        raise UserError(f"No frame of {episode.path} has an image from each of {', '.join(camera_names)}.")
    cloud_from_camera = np.array([episode.compute_cloud_from_camera(name) for name in camera_names])
    rig = Rig(
        cameras=[episode.read_camera(name) for name in camera_names],
        vehicle_from_camera=torch.from_numpy(episode.vehicle_from_cloud @ cloud_from_camera),
    )
    return _EpisodeView(episode, boxes, camera_names, frames, rig)
