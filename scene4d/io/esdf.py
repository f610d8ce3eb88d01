"""`esdf.npz`: a Euclidean signed distance field on a voxel grid."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
from jaxtyping import Float, Float32, Float64

from scene4d.geometry.grids import VoxelGrid
from scene4d.io.files import atomic_write, wrap_read_errors
from scene4d.utils.errors import UserError

FILE_NAME = "esdf.npz"
VERSION = 1


@dataclass
class DistanceField:
    """The distance from each voxel's centre to the boundary of the occupied voxels, in metres.

    It is positive in free space, negative inside obstacles, NaN where unknown, and infinite if nothing is occupied.
    """

    grid: VoxelGrid
    distance: Float32[np.ndarray, "x y z"]

    def sample_distances(self, points: Float[np.ndarray, "n 3"]) -> Float64[np.ndarray, " n"]:
        """Interpolate trilinearly between the known voxels. A point in an unknown voxel or off the grid gives NaN."""
        coordinates = (np.reshape(points, (-1, 3)) - self.grid.origin) / self.grid.voxel_size
        is_inside = ((coordinates >= 0) & (coordinates < self.grid.shape)).all(1)
        coordinates[~is_inside] = 0
        is_known = is_inside & ~np.isnan(self.distance[*coordinates.astype(int).T])
        lower_indices, alphas = np.divmod(coordinates - 0.5, 1)
        weighted_sum = np.zeros(len(coordinates))
        weight_sum = np.zeros(len(coordinates))
        for offset in product((0, 1), repeat=3):
            indices = (lower_indices.astype(int) + offset).clip(0, np.subtract(self.grid.shape, 1))
            values = self.distance[*indices.T]
            weights = np.where(offset, alphas, 1 - alphas).prod(1) * ~np.isnan(values)
            weighted_sum += weights * np.where(weights > 0, values, 0)
            weight_sum += weights
        return np.divide(weighted_sum, weight_sum, out=np.full(len(coordinates), np.nan), where=is_known)


def read_esdf(path: Path) -> DistanceField:
    """Read a file of `write_esdf`."""
    with wrap_read_errors(path, "a distance field"), np.load(path) as file:
        if file["version"] > VERSION:
            raise UserError(f"{path} has version {file['version']} of its format. Update scene4d.")
        distance = file["distance"]
        grid = VoxelGrid(tuple(file["origin"].tolist()), float(file["voxel_size"]), distance.shape)
        return DistanceField(grid, distance)


def write_esdf(path: Path, field: DistanceField) -> None:
    """Write atomically."""
    with atomic_write(path) as temporary_path:
        np.savez_compressed(
            temporary_path,
            version=VERSION,
            distance=field.distance,
            origin=np.array(field.grid.origin, np.float64),
            voxel_size=np.float64(field.grid.voxel_size),
        )
