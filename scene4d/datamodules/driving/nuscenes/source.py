"""The reader of `data=nuscenes`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Bool, Float64, Int64, UInt8
from torch import Tensor

from scene4d.datamodules.driving.nuscenes import classes
from scene4d.datamodules.driving.nuscenes.classes import BICYCLE_RACK_LABEL
from scene4d.datamodules.driving.nuscenes.occupancy import BENCHMARKS, OccupancyKeyframe
from scene4d.datamodules.driving.nuscenes.table_source import (
    LIDAR_CHANNEL,
    TableSource,
    VehicleGeometry,
    make_row_boxes,
    make_row_poses,
    read_raw_array,
)
from scene4d.datamodules.driving.nuscenes.tables import open_tables, read_scene_names
from scene4d.datamodules.driving.recorded import Rig, find_boxes_in_view
from scene4d.datamodules.driving.selection import Split, describe_split, select_listed_clips, validate_clip_names
from scene4d.datamodules.driving.source import LabelKind
from scene4d.io.driving import IGNORE_LABEL, LabelSpec
from scene4d.utils.errors import UserError, make_unknown_choice_error


@dataclass(frozen=True)
class Annotations:
    """What the official evaluations read, in the global frame: s keyframes by clip and time, n boxes by keyframe."""

    tokens: list[str]
    clip: Int64[np.ndarray, "s"]
    frame: Int64[np.ndarray, "s"]
    times_us: Int64[np.ndarray, "s"]
    global_from_vehicle: Float64[np.ndarray, "s 4 4"]  # at the LiDAR's time
    sample_index: Int64[np.ndarray, "n"]  # into the keyframes
    centre: Float64[np.ndarray, "n 3"]
    size: Float64[np.ndarray, "n 3"]  # width, length, height, as in the tables and in submissions
    rotation: Float64[np.ndarray, "n 4"]  # wxyz
    velocity: Float64[np.ndarray, "n 2"]  # NaN where the benchmark leaves it undefined
    label: Int64[np.ndarray, "n"]  # into `spec.box_classes`; -1 for a bicycle rack
    attribute: Int64[np.ndarray, "n"]  # into `spec.attributes`, or -1
    track: Int64[np.ndarray, "n"]
    point_count: Int64[np.ndarray, "n"]  # LiDAR plus radar


class NuScenes(TableSource):
    """nuScenes in the layout of its archives. Opening it reads only the tables.

    Args:
        root: Holds `samples/` and the split's tables.
        split: One of the devkit's splits, "trainval", or a list of scene names.
        sweeps: Use every exposure of the reference camera as a frame, and every scan, instead of the 2 Hz keyframes.
        occupancy: "openoccupancy", "occ3d", or "none".
        occupancy_dir: The directory of those labels, if it is not under `root`.
        skip_missing: Leave out the scenes whose sensor files are absent.
        cameras: The cameras to read, the reference camera first; None reads all six.
    """

    schema = classes.SCHEMA
    default_cameras = classes.CAMERAS
    vehicle = VehicleGeometry(rear=-1.0, front=3.6, half_width=1.1, scan_duration_s=0.05, scan_end_direction=(0, 1))

    def __init__(
        self,
        root: str | Path,
        split: Split,
        sweeps: bool = False,
        occupancy: str | None = None,
        occupancy_dir: str | Path | None = None,
        skip_missing: bool = False,
        cameras: Sequence[str] | None = None,
    ) -> None:
        if occupancy not in (None, "none", *BENCHMARKS):
            raise make_unknown_choice_error("occupancy benchmark", occupancy, ["none", *BENCHMARKS])
        self.benchmark = BENCHMARKS.get(occupancy or "none")
        if occupancy_dir and not self.benchmark:
            raise UserError(f"data.occupancy_dir={occupancy_dir} needs data.occupancy={' or '.join(BENCHMARKS)}.")
        self.root = Path(root).expanduser().resolve()
        self.split = split
        self.sweeps = sweeps

        version, scene_names = _find_split_scenes(self.root, split)
        self.index = open_tables(self.root / version, self.schema)
        self.scene_indices = np.flatnonzero(np.isin(self.index["scenes"]["name"], np.array(scene_names, bytes)))
        if skip_missing:
            self.remove_incomplete_scenes(cameras)
        scene_count = len(self.scene_indices)
        if not scene_count:
            split_name = describe_split(split)["split"]
            raise UserError(f"{self.root} holds none of the {len(scene_names)} scenes of the split '{split_name}'.")

        label_kinds: list[LabelKind] = ["depth", "boxes"] if len(self.index["boxes"]) else ["depth"]
        self.protocol = {
            "dataset": "nuscenes",
            **describe_split(split),
            "scenes": scene_count,
            "scenes_in_split": len(scene_names),
            "keyframes": sum(len(self.get_samples(clip)) for clip in range(scene_count)),
            "sweeps": sweeps,
            "depth": "one LiDAR scan",
            "poses": "without elevation",
        }
        if scene_count < len(scene_names):
            self.protocol["subset"] = (
                f"{scene_count} of {len(scene_names)} scenes: not comparable with published scores"
            )
        if self.benchmark:
            directory = Path(occupancy_dir or self.root / self.benchmark.directory_name).expanduser().resolve()
            if not directory.is_dir():
                raise UserError(f"{directory} does not exist. Set data.occupancy_dir to the {occupancy} labels.")
            self.occupancy_directory = directory
            label_kinds.append("occupancy")
            self.protocol |= {"occupancy": occupancy, "occupancy_mask": self.benchmark.mask_description}
        self.offers = label_kinds
        self.point_classes = classes.POINT_CLASSES if self.index["samples"]["lidarseg"][0] else ()
        self.spec = LabelSpec(
            box_classes=classes.BOX_CLASSES,
            attributes=classes.ATTRIBUTES,
            class_attributes=classes.CLASS_ATTRIBUTES,
            occupancy_classes=self.benchmark.classes if self.benchmark else (),
            grid=self.benchmark.grid if self.benchmark else None,
        )
        self.open_clips(cameras)

    def read_annotations(self) -> Annotations:
        """Return the bicycle racks, and the ten classes' boxes; with a camera subset, only those in its view."""
        samples = np.concatenate([self.get_samples(clip) for clip in range(len(self.clips))])
        keyframes = [np.flatnonzero(clip.is_keyframe) for clip in self.clips]
        boxes = self.index["boxes"][np.concatenate([np.arange(*row_range) for row_range in samples["boxes"]])]
        sample_indices = np.repeat(np.arange(len(samples)), np.diff(samples["boxes"])[:, 0])
        is_evaluated = boxes["label"] != self.schema.other_label
        if not self.has_all_views:
            is_evaluated &= self._find_boxes_in_view() | (boxes["label"] == BICYCLE_RACK_LABEL)
        boxes = boxes[is_evaluated]
        return Annotations(
            tokens=[token.decode() for token in samples["token"]],
            clip=np.repeat(np.arange(len(keyframes)), [len(frames) for frames in keyframes]),
            frame=np.concatenate(keyframes),
            times_us=samples["time"].copy(),
            global_from_vehicle=make_row_poses(self.index["records"][samples["records"][:, LIDAR_CHANNEL]]).numpy(),
            sample_index=sample_indices[is_evaluated],
            centre=boxes["pose"][:, :3].copy(),
            size=boxes["size"].copy(),
            rotation=boxes["pose"][:, 3:].copy(),
            velocity=boxes["velocity"].copy(),
            label=np.where(boxes["label"] == BICYCLE_RACK_LABEL, -1, boxes["label"]).astype(np.int64),
            attribute=boxes["attribute"].astype(np.int64),
            track=boxes["track"].astype(np.int64),
            point_count=boxes["points"].astype(np.int64),
        )

    def rig(self, clip: int) -> Rig:
        rig = super().rig(clip)
        is_grid_in_lidar_frame = self.benchmark and self.benchmark.in_lidar_frame
        return replace(rig, vehicle_from_grid=rig.vehicle_from_lidar) if is_grid_in_lidar_frame else rig

    def occupancy(self, clip: int, frame: int) -> UInt8[Tensor, "x y z"]:
        assert self.benchmark is not None
        if not self.clips[clip].is_keyframe[frame]:
            return torch.full(self.benchmark.grid.shape, IGNORE_LABEL, dtype=torch.uint8)
        return torch.from_numpy(self.benchmark.read(self.get_occupancy_path(clip, frame)))

    def get_occupancy_path(self, clip: int, frame: int) -> Path:
        """Return the benchmark's label file of a keyframe."""
        assert self.benchmark is not None
        scene = self.get_scene(clip)
        record = self.get_frame_records(clip, frame)[LIDAR_CHANNEL]
        keyframe = OccupancyKeyframe(
            scene_name=scene["name"].decode(),
            scene_token=scene["token"].decode(),
            sample_token=self.index["samples"][record["sample"]]["token"].decode(),
            lidar_token=record["token"].decode(),
        )
        return self.occupancy_directory / self.benchmark.get_relative_path(keyframe)

    def get_sensor_path(self, record: np.void) -> Path:
        return self.root / record["file"].decode()

    def read_point_classes(self, record: np.void, point_count: int) -> UInt8[Tensor, "n"]:
        path = self.root / self.index["samples"][record["sample"]]["lidarseg"].decode()
        raw_classes = read_raw_array(path, np.uint8, 1)[:, 0]
        if len(raw_classes) != point_count:
            raise UserError(f"{path} labels {len(raw_classes)} points, but its scan has {point_count}.")
        return torch.from_numpy(self.index["point_class"][raw_classes])

    def _find_boxes_in_view(self) -> Bool[np.ndarray, "n"]:
        """Return a mask of all the split's boxes, in the order of its samples."""
        masks = []
        for clip in range(len(self.clips)):
            rig = self.rig(clip)
            samples = self.get_samples(clip)
            poses = make_row_poses(self.index["records"][samples["records"][:, LIDAR_CHANNEL]])
            for row_range, global_from_vehicle in zip(samples["boxes"], poses, strict=True):
                boxes = make_row_boxes(self.index["boxes"][slice(*row_range)], global_from_vehicle)
                masks.append(find_boxes_in_view(boxes, rig))
        return torch.cat(masks).numpy()


def _find_split_scenes(root: Path, split: Split) -> tuple[str, list[str]]:
    """Return the name of the tables' directory, and the names of the split's scenes."""
    if isinstance(split, str):
        return classes.get_split_version(split), classes.get_split_scene_names(split)
    listed_names = set(validate_clip_names(split))
    scene_names = {
        version: read_scene_names(root / version) for version in classes.VERSIONS if (root / version).is_dir()
    }
    if not scene_names:
        raise UserError(f"data.root={root} holds none of {', '.join(classes.VERSIONS)}.")
    version = max(scene_names, key=lambda version: len(scene_names[version] & listed_names))
    return version, select_listed_clips(split, scene_names[version], root / version)
