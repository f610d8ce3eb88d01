"""PAI-Foundation4D: dense depth and occupancy, through the official readers."""

import os
import tarfile
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Float32, Float64, UInt8
from torch import Tensor

from scene4d.datamodules.driving.majority_vote import compute_majority_label
from scene4d.datamodules.driving.pai.clip import PaiClip
from scene4d.datamodules.driving.pai.snapshot import import_devkit_module
from scene4d.datamodules.driving.pixels import resize_labels
from scene4d.geometry.cameras import Camera
from scene4d.geometry.grids import VoxelGrid
from scene4d.geometry.se3_torch import invert_pose, transform_points
from scene4d.io.driving import FREE_LABEL, IGNORE_LABEL
from scene4d.io.files import wrap_read_errors
from scene4d.io.trajectory import find_nearest_times
from scene4d.utils.errors import UserError

# The paper's 600x300x40 voxels of 0.2 m reach 100 m ahead. It does not give the other bounds.
GRID = VoxelGrid((-20.0, -30.0, -3.0), 0.2, (600, 300, 40))
HALF_FRAME_PERIOD_US = 16_000
_HALF_SCAN_PERIOD_US = 50_000

ArchiveKind = Literal["depth", "occupancy"]


class Foundation4DLabels:
    """A local copy of the labels' repository."""

    def __init__(self, root: Path) -> None:
        split_path = root / "splits/test-total.txt"
        if not split_path.is_file():
            raise UserError(f"{split_path} does not exist. data.f4d_root must be a copy of the labels' repository.")
        self.root = root
        with wrap_read_errors(split_path, "a list of clips"):
            names = split_path.read_text(encoding="utf-8-sig").split()
        if invalid_names := [name for name in names if not name.replace("-", "").replace("_", "").isalnum()]:
            raise UserError(f"{split_path} must list one clip id per line, got '{invalid_names[0][:60]}'.")
        self.clip_ids = list(dict.fromkeys(name.removeprefix("pai_") for name in names))

    def get_archive_path(self, clip_id: str, kind: ArchiveKind) -> Path:
        """Return the path of a clip's labels, which need not exist."""
        return self.root / f"clips/pai_{clip_id}/pai_{clip_id}.aux.{kind}.zarr.itar"

    def open_reader(self, clip_id: str, kind: ArchiveKind) -> Any:
        """Return the official reader, or None for a clip without this label."""
        path = self.get_archive_path(clip_id, kind)
        return _open_reader(path, kind, os.getpid()) if path.exists() else None

    def read_depth(self, clip_id: str, camera_name: str, timestamp_us: int, camera: Camera) -> Float32[Tensor, "h w"]:
        """Return z-depth at the size of `camera` for the video frame at `timestamp_us`; 0 is missing."""
        size = (camera.height, camera.width)
        reader = self.open_reader(clip_id, "depth")
        # The reader's own look-up by time would return an earlier frame's depth for a frame without labels.
        label_times_us = np.asarray(reader.timestamps.get(camera_name, []) if reader else [])
        (index,) = find_nearest_times(label_times_us, np.array([timestamp_us]), HALF_FRAME_PERIOD_US)
        if index < 0:
            return torch.zeros(size)
        with wrap_read_errors(self.get_archive_path(clip_id, "depth"), "an archive of depth labels"):
            frame = reader.get_frame(camera_name, frame_index=int(index))
        ray_distance = torch.from_numpy(np.where(frame.valid_mask, frame.depth, np.float32(0)))
        return resize_labels(ray_distance, size) / camera.compute_rays().norm(dim=-1)

    def read_occupancy(self, clip: PaiClip, time_us: int, classes: tuple[str, ...]) -> UInt8[Tensor, "x y z"]:
        """Return the nearest labelled time on `GRID`, in the vehicle frame of `time_us`. Unlisted voxels are free."""
        path = self.get_archive_path(clip.clip_id, "occupancy")
        reader = self.open_reader(clip.clip_id, "occupancy")
        label_times_us = reader.timestamps if reader else np.zeros(0)
        (index,) = find_nearest_times(label_times_us, np.array([time_us]), _HALF_SCAN_PERIOD_US)
        if index < 0:
            return torch.full(GRID.shape, IGNORE_LABEL, dtype=torch.uint8)
        if tuple(reader.semantic_class_names or ()) != classes:
            raise UserError(f"{path} lists other classes than the split's first clip.")
        with wrap_read_errors(path, "an archive of occupancy labels"):
            frame = reader.get_frame(frame_index=int(index))
        global_from_frames = _get_coordinate_frames(clip, frame.timestamp_us)
        if frame.coordinate_frame not in global_from_frames:
            raise UserError(f"{path} is in an unknown frame, '{frame.coordinate_frame}'.")
        vehicle_from_labels = invert_pose(clip.poses([time_us])[0]) @ global_from_frames[frame.coordinate_frame]
        centres = transform_points(vehicle_from_labels, torch.from_numpy(frame.voxel_centers))
        cells, is_inside = GRID.locate_points(centres)
        class_indices = frame.semantic_labels[is_inside.numpy()]
        votes = np.where(class_indices < len(classes), class_indices + np.uint8(1), np.uint8(IGNORE_LABEL))
        voxel_indices, majority_labels = compute_majority_label(GRID.flatten(cells[is_inside]).numpy(), votes)
        labels = np.full(GRID.voxel_count, FREE_LABEL, np.uint8)
        labels[voxel_indices] = majority_labels
        return torch.from_numpy(labels).view(GRID.shape)


def _get_coordinate_frames(clip: PaiClip, time_us: int) -> dict[str | None, Float64[Tensor, "4 4"]]:
    """Return `global_from_frame` at `time_us` for each name that `coordinate_frame` may hold."""
    global_from_vehicle = clip.poses([time_us])[0]
    poses: dict[str | None, Tensor] = dict.fromkeys([None, "rig", "vehicle", "ego"], global_from_vehicle)
    poses |= {name: global_from_vehicle @ pose for name, pose in clip.vehicle_from_sensors.items()}
    # The archives are named like NCore sequences, whose "world" is the first pose with a time that is not negative.
    pose_times_us = clip.poses.times_us
    poses["world"] = clip.poses(pose_times_us[[(pose_times_us >= 0).argmax()]])[0]
    poses["world_global"] = torch.eye(4, dtype=torch.float64)
    return poses


@lru_cache(maxsize=4)
def _open_reader(path: Path, kind: ArchiveKind, process_id: int) -> Any:
    """`process_id` is part of the cache key, because a forked worker must not share an open file."""
    try:
        return getattr(import_devkit_module(kind), f"{kind.title()}Reader")(path)
    except (OSError, KeyError, ValueError, tarfile.TarError) as error:
        raise UserError(f"Cannot read {path}: {error}. Download it again.") from error
