"""The complete occupancy of a generated room, as an oracle that does not depend on what a camera observes."""

import numpy as np

from scene4d.datamodules.generated import raycast
from scene4d.datamodules.indoor.benchmarks import Truth


def compute_solid_ground_truth(room, voxel_size=0.08):
    """Label each voxel that a wall or a piece of furniture intersects, whether or not it is visible."""
    grid = room.make_grid(voxel_size)
    shape_indices = raycast.voxelise_scene(room.scene, np.eye(4), grid.origin, voxel_size, grid.shape)
    shape_labels = np.append(room.scene[:, raycast.LABEL] + 1, 0).astype(np.uint8)
    return Truth(grid, shape_labels[shape_indices])
