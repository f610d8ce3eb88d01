"""`occupancy.npz`: a grid of unknown, free and occupied voxels with their labels."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import UInt, UInt8

from scene4d.geometry.grids import VoxelGrid
from scene4d.io.files import atomic_write, wrap_read_errors
from scene4d.utils.errors import UserError

VERSION = 1
UNKNOWN, FREE, OCCUPIED = range(3)
UNLABELLED = "unlabelled"


@dataclass
class Occupancy:
    """A voxel grid whose `state` is `UNKNOWN`, `FREE` or `OCCUPIED`."""

    grid: VoxelGrid
    state: UInt8[np.ndarray, "x y z"]
    label: UInt[np.ndarray, "x y z"]  # class index + 1; 0 if the voxel is not occupied or has no class
    names: tuple[str, ...]  # the classes


def read_occupancy(path: Path) -> Occupancy:
    """Read a file of `write_occupancy`."""
    with wrap_read_errors(path, "an occupancy grid"), np.load(path) as file:
        if file["version"] > VERSION:
            raise UserError(f"{path} has version {file['version']} of its format. Update scene4d.")
        if "velocity" in file:  # it has the same file name and version, but its labels start at 0
            raise UserError(f"{path} is an occupancy label of `scene4d label`, not the occupancy.npz of a map.")
        state = file["state"]
        grid = VoxelGrid(tuple(file["origin"].tolist()), float(file["voxel_size"]), state.shape)
        return Occupancy(grid, state, file["label"], tuple(file["names"][1:].tolist()))


def write_occupancy(path: Path, occupancy: Occupancy) -> None:
    """Write atomically. The file's `names` start with `UNLABELLED`, so that `names[label]` names every voxel."""
    with atomic_write(path) as temporary_path:
        np.savez_compressed(
            temporary_path,
            version=VERSION,
            state=occupancy.state,
            label=occupancy.label,
            names=np.array([UNLABELLED, *occupancy.names]),
            origin=np.array(occupancy.grid.origin, np.float64),
            voxel_size=np.float64(occupancy.grid.voxel_size),
        )
