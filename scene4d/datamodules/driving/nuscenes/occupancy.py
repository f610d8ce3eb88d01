"""The two occupancy benchmarks on nuScenes keyframes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import UInt8

from scene4d.datamodules.driving.majority_vote import compute_majority_label
from scene4d.datamodules.driving.nuscenes.classes import POINT_CLASSES
from scene4d.geometry.grids import VoxelGrid
from scene4d.io.driving import FREE_LABEL, IGNORE_LABEL
from scene4d.io.files import wrap_read_errors


@dataclass(frozen=True)
class OccupancyKeyframe:
    """The identifiers from which the benchmarks form a keyframe's file name."""

    scene_name: str
    scene_token: str
    sample_token: str
    lidar_token: str


class OpenOccupancy:
    """OpenOccupancy v0.1."""

    directory_name = "nuScenes-Occupancy"
    classes = POINT_CLASSES
    grid = VoxelGrid((-51.2, -51.2, -5.0), 0.2, (512, 512, 40))
    in_lidar_frame = True
    mask_description = "none; noise voxels are ignored"

    def get_relative_path(self, keyframe: OccupancyKeyframe) -> str:
        """Return the path of a keyframe's labels below `directory_name`."""
        return f"scene_{keyframe.scene_token}/occupancy/{keyframe.lidar_token}.npy"

    def read(self, path: Path) -> UInt8[np.ndarray, "x y z"]:
        """Read sparse rows of z, y, x, ..., class. Class 0 is noise, and a repeated voxel takes its majority class."""
        with wrap_read_errors(path, "a file of OpenOccupancy labels"):
            rows = np.load(path).astype(np.int64)
            row_voxels = np.ravel_multi_index((rows[:, 2], rows[:, 1], rows[:, 0]), self.grid.shape)
        row_labels = np.where(rows[:, -1] == 0, IGNORE_LABEL, rows[:, -1])
        voxel_indices, majority_labels = compute_majority_label(row_voxels, row_labels)
        labels = np.full(self.grid.voxel_count, FREE_LABEL, np.uint8)
        labels[voxel_indices] = majority_labels
        return labels.reshape(self.grid.shape)


class Occ3D:
    """Occ3D-nuScenes."""

    directory_name = "gts"
    classes = ("others", *POINT_CLASSES)
    grid = VoxelGrid((-40.0, -40.0, -1.0), 0.4, (200, 200, 16))
    in_lidar_frame = False
    mask_description = "mask_camera, in training and in scoring"

    def get_relative_path(self, keyframe: OccupancyKeyframe) -> str:
        """Return the path of a keyframe's labels below `directory_name`."""
        return f"{keyframe.scene_name}/{keyframe.sample_token}/labels.npz"

    def read(self, path: Path, masked: bool = True) -> UInt8[np.ndarray, "x y z"]:
        """Read dense class indices, of which the one after the last class is free. `masked` applies `mask_camera`."""
        with wrap_read_errors(path, "a file of Occ3D labels"), np.load(path) as stored:
            semantics = stored["semantics"].reshape(self.grid.shape)
            is_visible = stored["mask_camera"].reshape(self.grid.shape)
        labels = np.where(semantics == len(self.classes), FREE_LABEL, semantics + 1)
        return (np.where(is_visible, labels, IGNORE_LABEL) if masked else labels).astype(np.uint8)


BENCHMARKS: dict[str, OpenOccupancy | Occ3D] = {"openoccupancy": OpenOccupancy(), "occ3d": Occ3D()}
