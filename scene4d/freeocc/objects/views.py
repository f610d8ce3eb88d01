"""The keyframes that show a set of surface points."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float64

from scene4d.freeocc.mapping.keyframes import MapKeyframe
from scene4d.freeocc.mapping.scene_map import SceneMap

_MAX_SAMPLE_COUNT = 400


class View(NamedTuple):
    """What one keyframe shows of the points."""

    keyframe: MapKeyframe
    visible_fraction: float
    pixels: Float64[np.ndarray, "n 2"]  # the column and row in the depth map of a sample of the visible points


def find_views(scene_map: SceneMap, points: Float64[np.ndarray, "n 3"]) -> list[View]:
    """Return the keyframes whose depth has measured any of the world-frame `points`."""
    world_from_samples = np.eye(4)
    world_from_samples[:3, 3] = points.mean(0)  # keeps georeferenced points exact in float32
    samples = (points[:: len(points) // _MAX_SAMPLE_COUNT + 1] - points.mean(0)).astype(np.float32)
    views = []
    for keyframe_index in scene_map.find_keyframes_near(np.stack([points.min(0), points.max(0)])).tolist():
        keyframe = scene_map.keyframes[keyframe_index]
        _, pixel_indices = keyframe.find_visible_pixels(samples, world_from_samples)
        rows, columns = np.divmod(pixel_indices[pixel_indices >= 0], keyframe.camera.width)
        if len(rows):
            views.append(View(keyframe, len(rows) / len(samples), np.column_stack([columns, rows]).astype(float)))
    return views
