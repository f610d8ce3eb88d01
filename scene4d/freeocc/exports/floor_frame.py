"""A map in the gravity-aligned frame whose z is 0 on the floor."""

import numpy as np
import torch
from jaxtyping import Float64

from scene4d.freeocc.floor import FloorPlane
from scene4d.freeocc.mapping.floor_detection import compute_floor_from_world
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.geometry.alignment import Similarity


def transform_to_floor_frame(scene_map: SceneMap, floor: FloorPlane) -> tuple[SceneMap, Float64[np.ndarray, "4 4"]]:
    """Return a copy of the map in the frame of its Nav2 map, and `floor_from_world`."""
    floor_from_world = compute_floor_from_world(floor)
    aligned_map = scene_map.transform(Similarity.from_pose(torch.from_numpy(floor_from_world)))
    aligned_map.given_frame = False
    aligned_map.is_floor_aligned = True
    return aligned_map, floor_from_world
