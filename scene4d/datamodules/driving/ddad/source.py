"""The reader of `data=ddad`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Int64, UInt8
from torch import Tensor
from tqdm import tqdm

from scene4d.datamodules.driving.ddad import schema
from scene4d.datamodules.driving.ddad.scene import DgpScene, SensorTrack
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
from scene4d.geometry.boxes import Boxes
from scene4d.geometry.se3_torch import transform_points
from scene4d.io.driving import LabelSpec
from scene4d.utils.errors import UserError, make_unknown_choice_error

_SPLIT_KEYS = {"train": "0", "val": "1", "test": "2", "train_overfit": "3"}  # DGP's enum


@dataclass(frozen=True)
class _SceneView:
    """A scene with some of its cameras."""

    scene: DgpScene
    cameras: dict[str, SensorTrack]
    samples: Int64[np.ndarray, "frames"]  # those that have an image from each of `cameras`


class Ddad(RecordedSource, CameraSelectingSource):
    """DDAD, or another scene dataset of DGP.

    Args:
        root: The dataset's JSON file, or the directory that holds it.
        split: "train", "val", "test", or a list of the scenes' directory names.
        box_range: Minimum xyz and maximum xyz of the detection range, in metres in the vehicle frame.
        cameras: Each scene is read with those of these cameras that it has, the reference first; None reads all.
    """

    point_classes: tuple[str, ...] = ()

    def __init__(
        self,
        root: str | Path,
        split: Split,
        box_range: Sequence[float] = LabelSpec.box_range,
        cameras: Sequence[str] | None = None,
    ) -> None:
        self.split = split
        scene_paths = _select_scene_paths(_find_dataset_file(Path(root).expanduser().resolve()), split)
        self.scenes = [DgpScene(path) for path in tqdm(scene_paths, "Indexing DDAD", unit="scene", delay=3)]
        box_classes = dict.fromkeys(name for scene in self.scenes for _, name in sorted(scene.class_names.items()))
        self.spec = LabelSpec(tuple(box_classes), validate_box_range(box_range))
        self.open_clips(cameras)
        log_left_out(self.protocol)

    def open_clips(self, cameras: Sequence[str] | None) -> None:
        rigs = [tuple(scene.cameras) for scene in self.scenes]
        self.camera_names, selected_rigs = select_rig_cameras(cameras, rigs)
        self._views = []
        left_out_count = 0
        for scene, names in zip(self.scenes, selected_rigs, strict=True):
            tracks = {name: scene.cameras[name] for name in names}
            if tracks:
                is_complete = np.all([track.is_present for track in tracks.values()], 0)
                left_out_count += int((~is_complete).sum())
                if is_complete.any():
                    self._views.append(_SceneView(scene, tracks, np.flatnonzero(is_complete)))
        self.protocol = {"dataset": "ddad", **describe_split(self.split), "scenes": len(self._views)}
        if not self._views:
            raise UserError(f"No sample of the split '{self.protocol['split']}' has an image from every camera.")
        self.clips = [_make_clip(view) for view in self._views]
        is_present: dict[LabelKind, bool] = {
            "depth": any(view.scene.lidar for view in self._views),
            "boxes": any(view.scene.class_names for view in self._views),
        }
        self.offers = [kind for kind, is_kind_present in is_present.items() if is_kind_present]
        self.protocol |= {"depth": "one point cloud"} | describe_selection(self.camera_names, rigs)
        if "boxes" in self.offers:
            self.protocol["boxes"] = "those in view of a camera"
        if left_out_count:
            self.protocol["frames_left_out"] = f"{left_out_count} without an image from every camera"

    def get_camera_names(self, clip: int) -> tuple[str, ...]:
        return tuple(self._views[clip].cameras)

    def rig(self, clip: int) -> Rig:
        return self._views[clip].scene.get_rig(self.get_camera_names(clip))

    def frame(self, clip: int, frame: int) -> Frame:
        view = self._views[clip]
        sample = view.samples[frame]
        tracks = list(view.cameras.values())
        lidar = view.scene.lidar
        label_track = lidar if lidar is not None and lidar.is_present[sample] else tracks[0]
        return Frame(
            exposures_us=torch.tensor([int(track.times_us[sample]) for track in tracks]),
            label_us=int(label_track.times_us[sample]),
            global_from_camera=torch.from_numpy(np.array([track.global_from_sensor[sample] for track in tracks])),
            global_from_vehicle=_get_vehicle_pose(label_track, sample),
        )

    def images(self, clip: int, frames: Sequence[int], size: tuple[int, int]) -> UInt8[Tensor, "t c 3 height width"]:
        images = [read_image(path, size) for path in self._list_image_paths(clip, list(frames))]
        return torch.stack(images).unflatten(0, (len(frames), -1))

    def boxes(self, clip: int, frame: int) -> Boxes | None:
        boxes = self._read_all_boxes(self._views[clip].scene, self._views[clip].samples[frame])
        return None if boxes is None else boxes[find_boxes_in_view(boxes, self.rig(clip))]

    def frame_scan(self, clip: int, frame: int) -> Scan | None:
        scene = self._views[clip].scene
        sample = self._views[clip].samples[frame]
        return _read_scan(scene, sample) if scene.lidar is not None and scene.lidar.is_present[sample] else None

    def scan_times(self, clip: int) -> Int64[np.ndarray, "scans"]:
        """See `LidarSource`."""
        lidar = self._views[clip].scene.lidar
        return np.zeros(0, np.int64) if lidar is None else lidar.times_us[lidar.is_present]

    def scan(self, clip: int, index: int) -> Scan:
        """See `LidarSource`."""
        scene = self._views[clip].scene
        assert scene.lidar is not None
        sample = int(np.flatnonzero(scene.lidar.is_present)[index])
        return _read_scan(scene, sample).replace(boxes=self._read_all_boxes(scene, sample))

    def list_clip_files(self, clip: int) -> dict[str, list[Path]]:
        scene = self._views[clip].scene
        paths = {"images": self._list_image_paths(clip, slice(None)), "poses": [scene.path]}
        if scene.lidar is not None:
            paths["lidar"] = scene.list_paths(scene.lidar.file_names)
            paths["boxes"] = scene.list_paths(scene.lidar.box_file_names)
        return paths

    def _list_image_paths(self, clip: int, frames: list[int] | slice) -> list[Path]:
        view = self._views[clip]
        names = [track.file_names[sample] for sample in view.samples[frames] for track in view.cameras.values()]
        return view.scene.list_paths(names)

    def _read_all_boxes(self, scene: DgpScene, sample: int) -> Boxes | None:
        timeline = scene.read_boxes_around(sample, self.spec.box_classes)
        if timeline is None or scene.lidar is None:
            return None
        global_from_vehicle = _get_vehicle_pose(scene.lidar, sample)
        return timeline.get_boxes_at(int(scene.lidar.times_us[sample]), 0, global_from_vehicle, extrapolate=False)


def _find_dataset_files(directory: Path) -> list[Path]:
    """Return the JSON files in `directory`, or in the directory that DDAD's archive makes there, that list scenes."""
    patterns = ("ddad.json", "ddad_train_val/ddad.json", "scene_dataset*.json")
    return next(filter(None, (sorted(directory.glob(pattern)) for pattern in patterns)), [])


def _find_dataset_file(root: Path) -> Path:
    paths = [root] if root.is_file() else _find_dataset_files(root)
    if not paths:
        raise UserError(f"data.root={root} holds neither ddad.json nor scene_dataset*.json.")
    if len(paths) > 1:
        raise UserError(f"data.root={root} holds {', '.join(path.name for path in paths)}. Give one as data.root.")
    return paths[0]


def _select_scene_paths(dataset_path: Path, split: Split) -> list[Path]:
    splits = schema.read_message(dataset_path, schema.Dataset).scene_splits
    paths_by_key = {key: [dataset_path.parent / name for name in files.filenames] for key, files in splits.items()}
    if not isinstance(split, str):
        paths = {path.parent.name: path for split_paths in paths_by_key.values() for path in split_paths}
        return [paths[name] for name in select_listed_clips(split, paths, dataset_path)]
    split_names = [name for name, key in _SPLIT_KEYS.items() if paths_by_key.get(key)]
    if split not in split_names:
        raise make_unknown_choice_error(f"split of {dataset_path}", split, split_names)
    return sorted(set(paths_by_key[_SPLIT_KEYS[split]]))


def _make_clip(view: _SceneView) -> Clip:
    reference_track = next(iter(view.cameras.values()))
    return Clip(view.scene.name, reference_track.times_us[view.samples], np.ones(len(view.samples), bool))


def _get_vehicle_pose(track: SensorTrack, sample: int) -> Tensor:
    """Return `global_from_vehicle` at the time of one sensor's file."""
    return torch.from_numpy(track.global_from_sensor[sample] @ np.linalg.inv(track.vehicle_from_sensor))


def _read_scan(scene: DgpScene, sample: int) -> Scan:
    lidar = scene.lidar
    assert lidar is not None
    vehicle_from_lidar = torch.from_numpy(lidar.vehicle_from_sensor).float()
    # DDAD merges four LiDARs into a cloud whose origin is on the road. They are mounted beside the cameras.
    is_merged = not vehicle_from_lidar[:3, 3].any() and scene.cameras
    camera_positions = [track.vehicle_from_sensor[:3, 3] for track in scene.cameras.values()]
    return Scan(
        time_us=int(lidar.times_us[sample]),
        global_from_vehicle=_get_vehicle_pose(lidar, sample),
        origin=torch.from_numpy(np.mean(camera_positions, 0)).float() if is_merged else vehicle_from_lidar[:3, 3],
        points=transform_points(vehicle_from_lidar, torch.from_numpy(scene.read_points(sample))),
    )
