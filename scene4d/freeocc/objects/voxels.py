"""A map's Gaussians grouped into voxels, with the weight of each embedding in each voxel."""

import numpy as np
import scipy.sparse
from jaxtyping import Float

from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.mapping.voxel_hash_map import VoxelHashMap, compute_group_means


class LabelledVoxels:
    """The occupied voxels of a map at one revision.

    Attributes:
        voxel_indices: [gaussians] the voxel of each Gaussian.
        weights: Sparse [voxels, embeddings]. A row sums to 1, or to 0 if the voxel has no embedding.
        points: [voxels, 3] the mean of each voxel's Gaussians, in the world frame.
        colours: [voxels, 3] their mean RGB colour, 0..1.
        areas: [voxels] the area of those that have an embedding, in square metres.
    """

    def __init__(self, scene_map: SceneMap, voxel_size: float) -> None:
        self.voxel_size = voxel_size
        gaussians = scene_map.gaussians
        centres = gaussians.compute_centres(scene_map.world_from_cameras)
        voxels = VoxelHashMap(voxel_size)
        self.voxel_indices = voxels.insert_points(centres)
        weights = gaussians.weights.numpy()
        gaussian_indices, slots = weights.nonzero()
        rows = self.voxel_indices[gaussian_indices]
        columns = gaussians.embedding_indices.numpy()[gaussian_indices, slots]
        values = weights[gaussian_indices, slots]
        values /= np.bincount(rows, values, voxels.count)[rows]
        self.weights = scipy.sparse.csr_array((values, (rows, columns)), (voxels.count, len(scene_map.embeddings)))
        self.points = compute_group_means(self.voxel_indices, centres, voxels.count)
        colours = compute_group_means(self.voxel_indices, gaussians.colours.numpy(), voxels.count)
        self.colours = colours.astype(np.float32)
        self.areas = np.bincount(self.voxel_indices, weights.any(1), voxels.count) * scene_map.spacing**2

    def compute_mean_weights(self, groups: list[np.ndarray]) -> Float[scipy.sparse.csr_array, "groups embeddings"]:
        """Return the mean row of `weights` for each of `groups`, which are arrays of voxel indices."""
        sizes = np.array([len(group) for group in groups], int)
        columns = np.concatenate([np.zeros(0, int), *groups])
        entries = ((1 / sizes).astype(np.float32).repeat(sizes), columns, np.append(0, sizes.cumsum()))
        return scipy.sparse.csr_array(entries, (len(groups), len(self.points))) @ self.weights


def split_by_label(indices: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """Return one array of `indices` for each distinct value of `labels`, in ascending order of the value."""
    order = labels.argsort(kind="stable")
    return np.split(indices[order], np.diff(labels[order]).nonzero()[0] + 1) if len(indices) else []
