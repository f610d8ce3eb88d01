"""Accumulated points, and the surfels (oriented discs) that close the gaps between them."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float32, Int64, UInt8
from scipy.spatial import KDTree

from scene4d.datamodules.driving.majority_vote import compute_majority_label
from scene4d.geometry.voxel_hash import compute_voxel_keys
from scene4d.io.driving import IGNORE_LABEL

Points = Float32[np.ndarray, "n 3"]

_SURFEL_VOXEL_M = 0.2  # one surfel stands for the points of one voxel
_NEIGHBOUR_COUNT = 16
_NEIGHBOUR_RADIUS_M = 1.5
_MAX_NORMAL_STD_M = 0.04  # of a planar neighbourhood, across its plane
_MIN_TANGENT_STD_M = 0.1  # and along both axes of its plane
_RADIUS_RATIO = 0.7  # of a planar surfel, to the distance of its furthest neighbour
_CHUNK_SIZE = 100_000


@dataclass
class SurfelCloud:
    """n points and m surfels, in metres. A surfel on no plane (foliage, a pole, one scan line) has a zero normal."""

    points: Points
    surfel_indices: Int64[np.ndarray, "n"]
    centres: Float32[np.ndarray, "m 3"]
    normals: Float32[np.ndarray, "m 3"]
    radii: Float32[np.ndarray, "m"]
    labels: UInt8[np.ndarray, "m"]  # occupancy class index, or IGNORE_LABEL
    velocities: Float32[np.ndarray, "m 3"]


def fit_surfels(points: Points, labels: UInt8[np.ndarray, "n"], velocities: Points | None = None) -> SurfelCloud:
    """Fit one surfel to each voxel's points, with their majority label and mean velocity."""
    voxel_keys = compute_voxel_keys(points, _SURFEL_VOXEL_M)
    _, surfel_indices, point_counts = np.unique(voxel_keys, return_inverse=True, return_counts=True)
    surfel_count = len(point_counts)

    def average_by_surfel(values: np.ndarray) -> np.ndarray:
        sums = np.stack([np.bincount(surfel_indices, column, surfel_count) for column in values.T], -1)
        return (sums / point_counts[:, None]).astype(np.float32)

    centres = average_by_surfel(points)
    has_label = labels != IGNORE_LABEL
    labelled_surfels, majority_labels = compute_majority_label(surfel_indices[has_label], labels[has_label])
    surfel_labels = np.full(surfel_count, IGNORE_LABEL, np.uint8)
    surfel_labels[labelled_surfels] = majority_labels
    normals, radii = _fit_planes(centres)
    surfel_velocities = np.zeros_like(centres) if velocities is None else average_by_surfel(velocities)
    return SurfelCloud(points, surfel_indices, centres, normals, radii, surfel_labels, surfel_velocities)


def _fit_planes(centres: Points) -> tuple[Points, Float32[np.ndarray, "n"]]:
    """Return normals and radii, by principal component analysis of each centre's nearest neighbours."""
    normals = np.zeros_like(centres)
    radii = np.full(len(centres), _SURFEL_VOXEL_M, np.float32)
    tree = KDTree(centres)
    for start in range(0, len(centres), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        distances, indices = tree.query(centres[chunk], _NEIGHBOUR_COUNT, distance_upper_bound=_NEIGHBOUR_RADIUS_M)
        is_found = np.isfinite(distances)
        neighbour_counts = is_found.sum(1)
        offsets = (centres[np.where(is_found, indices, 0)] - centres[chunk, None]) * is_found[..., None]
        means = offsets.sum(1, keepdims=True) / neighbour_counts[:, None, None]
        covariances = offsets.swapaxes(1, 2) @ offsets / neighbour_counts[:, None, None] - means.swapaxes(1, 2) @ means
        variances, axes = np.linalg.eigh(covariances)
        is_planar = (variances[:, 0] < _MAX_NORMAL_STD_M**2) & (variances[:, 1] > _MIN_TANGENT_STD_M**2)
        is_planar &= neighbour_counts >= _NEIGHBOUR_COUNT // 2
        normals[chunk] = axes[..., 0] * is_planar[:, None]
        radii[chunk] = np.where(is_planar, _RADIUS_RATIO * np.where(is_found, distances, 0).max(1), _SURFEL_VOXEL_M)
    return normals, radii
