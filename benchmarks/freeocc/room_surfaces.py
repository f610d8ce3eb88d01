"""Exact distances to the shapes of a generated room, as the ground truth of meshes and distance fields."""

import numpy as np

from scene4d.datamodules.generated import raycast


def compute_shape_distances(scene: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the [shapes, points] signed distances. They are exact for boxes, and to first order for ellipsoids."""
    distances = []
    for shape in scene.astype(float):
        cosine, sine = np.cos(shape[raycast.YAW]), np.sin(shape[raycast.YAW])
        local_points = (points - shape[:3]) @ np.array([[cosine, -sine, 0], [sine, cosine, 0], [0, 0, 1]])
        half_size = shape[3:6]
        if shape[raycast.KIND] == raycast.BOX:
            excess = np.abs(local_points) - half_size
            distances.append(np.linalg.norm(excess.clip(0), axis=1) + excess.max(1).clip(max=0))
        else:
            radius = np.linalg.norm(local_points / half_size, axis=1)
            distances.append(radius * (radius - 1) / np.linalg.norm(local_points / half_size**2, axis=1))
    return np.array(distances)
