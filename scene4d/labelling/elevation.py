"""Estimation of the elevation that a dataset's poses lack.

nuScenes' poses all have z = 0, which on a slope would stack one road surface above another.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float32, Float64, Int64
from torch import Tensor

from scene4d.datamodules.driving.lidar import Scan
from scene4d.geometry.se3 import transform_points_float32
from scene4d.geometry.voxel_hash import compute_voxel_keys

_GROUND_CELL_M = 0.5
_GROUND_RANGE_M = 25.0
_MIN_CELL_COUNT = 50
_REFERENCE_SPACING_M = 2.0  # the reference scan is replaced only this often, so that errors accumulate slowly


@dataclass(frozen=True)
class ElevationProfile:
    """The offsets in metres that a clip's poses need along the global z axis."""

    times_us: list[int]
    offsets: list[float]

    def correct_pose(self, global_from_local: Float64[Tensor, "4 4"], time_us: float) -> Float64[Tensor, "4 4"]:
        """Return a pose that was recorded at `time_us`, with its interpolated offset."""
        corrected = global_from_local.clone()
        corrected[2, 3] += float(np.interp(time_us, self.times_us, self.offsets))
        return corrected


@dataclass(frozen=True)
class _ReferenceScan:
    cell_keys: Int64[np.ndarray, "cells"]
    ground_heights: Float32[np.ndarray, "cells"]  # with `offset`
    position: Float64[np.ndarray, "2"]
    offset: float


def estimate_elevation(scans: Iterable[Scan]) -> ElevationProfile:
    """Offset each scan until its ground meets that of the scans before it. Poses that vary in z get no offset."""
    times_us = []
    offsets = []
    first_position = None
    reference: _ReferenceScan | None = None
    for scan in scans:
        local_from_vehicle = scan.global_from_vehicle.numpy().copy()
        if first_position is None:
            first_position = local_from_vehicle[:3, 3].copy()
        local_from_vehicle[:3, 3] -= first_position
        if local_from_vehicle[2, 3] != 0:
            return ElevationProfile([0], [0.0])
        cell_keys, ground_heights = _compute_ground_heights(scan.points.numpy(), local_from_vehicle)
        if len(cell_keys) < _MIN_CELL_COUNT:
            continue
        offset = 0.0 if reference is None else _align_ground(reference, cell_keys, ground_heights)
        times_us.append(scan.time_us)
        offsets.append(offset)
        position = local_from_vehicle[:2, 3]
        if reference is None or np.linalg.norm(position - reference.position) > _REFERENCE_SPACING_M:
            reference = _ReferenceScan(cell_keys, ground_heights + offset, position, offset)
    return ElevationProfile(times_us or [0], offsets or [0.0])


def _compute_ground_heights(
    points: Float32[np.ndarray, "n 3"], local_from_vehicle: Float64[np.ndarray, "4 4"]
) -> tuple[Int64[np.ndarray, "cells"], Float32[np.ndarray, "cells"]]:
    """Return the key and the lowest z of each horizontal cell that has points."""
    is_near = np.hypot(points[:, 0], points[:, 1]) < _GROUND_RANGE_M
    points = transform_points_float32(local_from_vehicle, points[is_near])
    points = points[points[:, 2].argsort()]
    cell_keys, lowest_indices = np.unique(compute_voxel_keys(points[:, :2], _GROUND_CELL_M), return_index=True)
    return cell_keys, points[lowest_indices, 2]


def _align_ground(
    reference: _ReferenceScan, cell_keys: Int64[np.ndarray, "cells"], ground_heights: Float32[np.ndarray, "cells"]
) -> float:
    """Return the median height difference over the common cells, or the reference's offset if there are too few."""
    _, reference_indices, indices = np.intersect1d(
        reference.cell_keys, cell_keys, assume_unique=True, return_indices=True
    )
    if len(indices) < _MIN_CELL_COUNT:
        return reference.offset
    return float(np.median(reference.ground_heights[reference_indices] - ground_heights[indices]))
